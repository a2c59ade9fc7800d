"""Attention: `write_kv` caches each row's key and value, and `attend` reads the cache.

A sequence's cache is a row of blocks of GROUP positions. For each layer and KV head, a block holds
its keys as a [position, channel] matrix and then its values as a [channel, position] one, both in
panels, so that the scores and the weighted sum are both ordinary tiles of a matrix product.

`q_per_kv` counts the query heads on each KV head, and `layer_offset` is the layer's place in a block.
"""

import math  # noqa: I001

from slm_cli.decode.cpu.kernels.formats import PANEL, store_fp16
from slm_cli.decode.cpu.kernels.rowwise import apply_rope, normalize
from slm_cli.decode.cpu.kernels.simd import (
    LANES, Floats, Kernel, Words, as_bytes, as_floats, as_halves, ceil_div, exp, first_lanes, inline, load,
    maximum, reduce_max, reduce_sum, splat, store, store_first,
)  # fmt: skip
from slm_cli.decode.cpu.kernels.tile import TILE, tile_for
from slm_cli.decode.cpu.layout import GROUP, GROUP_BYTES


@inline
def _partition(part: int, parts: int, rows: int, kv_heads: int, positions: Words) -> tuple[int, int]:
    """This thread's range of the pairs `row * kv_heads + head`, balanced by the length of their pasts."""
    total_cost = 0
    for row in range(rows):
        total_cost += (positions[row] + GROUP) * kv_heads
    cost_so_far = start = stop = 0
    for row in range(rows):
        cost = positions[row] + GROUP
        for _ in range(kv_heads):
            midpoint = (cost_so_far + cost // 2) * parts  # a pair goes to the thread that its middle falls in
            if midpoint < total_cost * part:
                start += 1
            if midpoint < total_cost * (part + 1):
                stop += 1
            cost_so_far += cost
    return start, stop


def write_kv(format: str) -> Kernel:
    itemsize = GROUP_BYTES[format] // GROUP
    store_items, as_items = (store_fp16, as_halves) if format == "fp16" else (store, as_floats)

    def kernel(
        part: int, parts: int, rows: int, scratch: Floats, scratch_stride: int,
        positions: Words, caches: Words, layer_offset: int, block_bytes: int,
        kv_heads: int, q_per_kv: int, head_dim: int, queries: Floats, qkv: Floats, stride: int,
        qk_norm: int, gains: Floats, eps: Floats, rope_dim: int, rope_table: Floats, inv_scale: Floats,
    ) -> None:  # fmt: skip
        """Apply QK-norm and RoPE, cache keys and values, and pack the scaled queries for `attend`.

        Queries go to [KV head, group of channels, row * q_per_kv, GROUP]. `gains` is Q's, K's and zeros.
        """
        padded_dim = ceil_div(head_dim, GROUP) * GROUP
        matrix_items = GROUP * padded_dim
        normed = scratch + part * scratch_stride
        rotated, converted = normed + padded_dim, as_items(normed + 2 * padded_dim)
        start, stop = _partition(part, parts, rows, kv_heads, positions)
        for pair in range(start, stop):
            row, head = divmod(pair, kv_heads)
            block, place = divmod(positions[row], GROUP)
            head_offset = layer_offset + head * 2 * matrix_items * itemsize
            keys = as_items(caches[row] + block * block_bytes + head_offset)
            values = keys + matrix_items
            for member in range(q_per_kv + 2):  # the queries that share this KV head, its key, its value
                is_query, is_value = member < q_per_kv, member > q_per_kv
                index = head * q_per_kv + member if is_query else member * kv_heads + head
                x = qkv + (row * stride + index * head_dim)
                if qk_norm and not is_value:
                    gain, no_bias = gains + (0 if is_query else padded_dim), gains + 2 * padded_dim
                    normalize(x, normed, head_dim, False, gain, no_bias, eps[0])
                    x = normed
                if rope_dim and not is_value:
                    apply_rope(x, rotated, head_dim, rope_dim // 2, rope_table + positions[row] * rope_dim)
                    x = rotated
                for i in range(0, padded_dim, LANES):
                    vector = first_lanes(load(x + i), head_dim - i, 0.0)
                    if is_query:
                        channel_group = (head * padded_dim + i) // GROUP
                        query = (channel_group * rows + row) * q_per_kv + member
                        store(queries + (query * GROUP + i % GROUP), vector / inv_scale[0])
                    elif is_value:
                        column = i // PANEL * GROUP + place
                        store_items(values + (column * PANEL + i % PANEL), vector)
                    else:  # a key's channels lie a column apart, so they are scattered one by one
                        store_items(converted, vector)
                        column = place // PANEL * padded_dim + i
                        for lane in range(LANES):
                            keys[(column + lane) * PANEL + place % PANEL] = converted[lane]

    return kernel


@inline
def _score_at(scores: Floats, position: int) -> Floats:
    """A tile's scores lie as [block, query, GROUP], and `scores` points at one query's first."""
    return scores + (position // GROUP * TILE * GROUP + position % GROUP)


@inline
def _softmax(scores: Floats, start: int, stop: int, blocks: int) -> float:
    """Exponentiate one query's scores in place, with zeros outside start..stop, and return their sum."""
    for i in range(0, start, LANES):  # the sliding window
        cell = _score_at(scores, i)
        store(cell, first_lanes(splat(-math.inf), start - i, load(cell)))
    for i in range(stop // LANES * LANES, blocks * GROUP, LANES):  # the causal mask
        cell = _score_at(scores, i)
        store(cell, first_lanes(load(cell), stop - i, -math.inf))
    peak = splat(-math.inf)
    for block in range(blocks):
        block_peak = splat(-math.inf)
        for i in range(0, GROUP, LANES):
            block_peak = maximum(load(scores + (block * TILE * GROUP + i)), block_peak)
        peak = maximum(block_peak, peak)
    peak, sums = splat(reduce_max(peak)), splat(0.0)
    for block in range(blocks):
        for i in range(0, GROUP, LANES):
            cell = scores + (block * TILE * GROUP + i)
            weight = exp(load(cell) - peak)
            store(cell, weight)
            sums = sums + weight
    return reduce_sum(sums)


def attend(format: str) -> Kernel:
    tile = tile_for(format)
    group_bytes = PANEL * GROUP_BYTES[format]

    def kernel(
        part: int, parts: int, rows: int, scratch: Floats, scratch_stride: int,
        positions: Words, caches: Words, layer_offset: int, block_bytes: int,
        kv_heads: int, q_per_kv: int, head_dim: int, queries: Floats, out: Floats, stride: int, window: int,
    ) -> None:  # fmt: skip
        """softmax(Q K') V. A tile holds queries of one sequence on one KV head, and reads that head once."""
        groups = ceil_div(head_dim, GROUP)
        matrix_bytes = groups * group_bytes * (GROUP // PANEL)
        query_step, score_step = rows * q_per_kv * GROUP * 4, TILE * GROUP * 4  # bytes between groups
        inv_totals = scratch + part * scratch_stride
        sums, scores = inv_totals + GROUP, inv_totals + (1 + TILE) * GROUP
        start, stop = _partition(part, parts, rows, kv_heads, positions)
        for head in range(kv_heads):
            # This thread's queries on this KV head, numbered as row * q_per_kv + member.
            first = ceil_div(start - head, kv_heads) * q_per_kv
            end = ceil_div(stop - head, kv_heads) * q_per_kv
            while first < end:
                cache, count = caches[first // q_per_kv], 1
                while count < min(TILE, end - first) and caches[(first + count) // q_per_kv] == cache:
                    count += 1
                # Blocks before the first query's window are skipped, and positions count from there on.
                first_block = max(0, positions[first // q_per_kv] + 1 - window) // GROUP
                keys = as_bytes(cache + first_block * block_bytes + layer_offset + head * 2 * matrix_bytes)
                length = positions[(first + count - 1) // q_per_kv] + 1 - first_block * GROUP
                blocks = ceil_div(length, GROUP)

                q = queries + (head * groups * rows * q_per_kv + first) * GROUP
                for panel in range(ceil_div(length, PANEL)):
                    block, place = divmod(panel * PANEL, GROUP)
                    k = keys + (block * block_bytes + place // PANEL * groups * group_bytes)
                    # Prefetch the next block's keys, or after the last block, the first one's values.
                    ahead = k + (block_bytes if block + 1 < blocks else matrix_bytes - block * block_bytes)
                    target = scores + (block * TILE * GROUP + place)
                    tile(count, target, False, groups, k, group_bytes, q, query_step, ahead, group_bytes, 1)

                for query in range(count):
                    visible = positions[(first + query) // q_per_kv] + 1 - first_block * GROUP
                    total = _softmax(scores + query * GROUP, max(0, visible - window), visible, blocks)
                    inv_totals[query] = 1 / total

                for channel in range(0, head_dim, PANEL):
                    v = keys + (matrix_bytes + channel // PANEL * group_bytes)
                    ahead = v + block_bytes
                    tile(
                        count, sums, False, blocks, v, block_bytes, scores, score_step, ahead, block_bytes, 1
                    )
                    for query in range(count):
                        row, member = divmod(first + query, q_per_kv)
                        target = out + (row * stride + (head * q_per_kv + member) * head_dim + channel)
                        for i in range(0, PANEL, LANES):
                            vector = load(sums + (query * GROUP + i)) * inv_totals[query]
                            store_first(target + i, vector, head_dim - channel - i)
                first += count

    return kernel
