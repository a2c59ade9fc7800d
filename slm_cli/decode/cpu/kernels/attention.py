"""Attention: `write_kv` caches each row's key and value, and `attend` reads the cache.

A sequence's cache is a row of blocks of GROUP positions. For each layer and KV head, a block holds
its keys as a [position, channel] matrix and then its values as a [channel, position] one, both in
panels, so that the scores and the weighted sum are both ordinary tiles of a matrix product.

In int16, a position has a scale for each group of its key, and one for its whole value. That one multiplies
the position's attention weight, and is stored where the first panels of values have room for scales.

`q_per_kv` counts the query heads on each KV head, and `layer_offset` is the layer's place in a block.
"""

import math  # noqa: I001

from slm_cli.decode.cpu.kernels.dot import INT16_WEIGHT_NORM
from slm_cli.decode.cpu.kernels.formats import PAIRS, PANEL
from slm_cli.decode.cpu.kernels.inputs import packer
from slm_cli.decode.cpu.kernels.rowwise import apply_rope, normalize
from slm_cli.decode.cpu.kernels.simd import (
    LANES, LOG2_E, Bytes, Floats, Kernel, Words, absolute, as_bytes, as_floats, as_ints, as_shorts, ceil_div,
    exp2, first_lanes, fma, inline, load, maximum, reduce_max, reduce_sum, splat, store, store_first,
    store_rounded,
)  # fmt: skip
from slm_cli.decode.cpu.kernels.tile import TILE, tile_for
from slm_cli.decode.cpu.layout import GROUP, GROUP_BYTES, INPUT_BYTES

_VALUE_LIMIT = INT16_WEIGHT_NORM // math.isqrt(GROUP)  # keeps a channel's norm over a block within its limit
# The 32-bit words in one group of a panel.
_INT16_WORDS, _FP32_WORDS = (PANEL * GROUP_BYTES[format] // 4 for format in ("int16", "fp32"))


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


_pack_int16 = packer("int16")


@inline
def _store_fp32_key(keys: Floats, place: int, key: Floats, groups: int) -> None:
    """A key's channels lie a column apart, so they are scattered one by one."""
    lane = keys + (place // PANEL * groups * _FP32_WORDS + place % PANEL)
    for channel in range(groups * GROUP):
        lane[channel * PANEL] = key[channel]


@inline
def _store_fp32_value(values: Floats, place: int, value: Floats, groups: int) -> None:
    for i in range(0, groups * GROUP, LANES):
        store(values + (i // PANEL * _FP32_WORDS + place * PANEL + i % PANEL), load(value + i))


@inline
def _store_int16_key(keys: Floats, place: int, key: Floats, groups: int) -> None:
    """It is packed like an input, in the scratch memory after it, and its pairs and scale are scattered."""
    packed = as_ints(key + groups * GROUP)
    for group in range(groups):
        _pack_int16(as_bytes(packed), 0, key + group * GROUP, 0, 1)
        lane = as_ints(keys) + ((place // PANEL * groups + group) * _INT16_WORDS + place % PANEL)
        lane[0] = packed[PAIRS]
        for pair in range(PAIRS):
            lane[(1 + pair) * PANEL] = packed[pair]


@inline
def _value_scale_at(values: Floats, place: int) -> Floats:
    return values + (place // PANEL * _INT16_WORDS + place % PANEL)


@inline
def _store_int16_value(values: Floats, place: int, value: Floats, groups: int) -> None:
    """The other half of each pair is another position's, and may be another thread's to write."""
    peaks, poison = splat(1e-30), splat(0.0)
    for i in range(0, groups * GROUP, LANES):
        peaks, poison = maximum(peaks, absolute(load(value + i))), fma(load(value + i), 0.0, poison)
    peak = reduce_max(peaks)
    _value_scale_at(values, place)[0] = peak + reduce_sum(poison)  # NaN if any channel is
    integers = as_ints(value + groups * GROUP)
    for first in range(0, groups * GROUP, PANEL):
        store_rounded(integers, load(value + first), _VALUE_LIMIT / peak)
        store_rounded(integers + LANES, load(value + (first + LANES)), _VALUE_LIMIT / peak)
        step = values + (first // PANEL * _INT16_WORDS + (1 + place % PAIRS) * PANEL)
        for lane in range(PANEL):
            as_shorts(step)[2 * lane + place // PAIRS] = integers[lane]


def write_kv(format: str) -> Kernel:
    pack, input_bytes = packer(format), INPUT_BYTES[format]
    store_key = _store_int16_key if format == "int16" else _store_fp32_key
    store_value = _store_int16_value if format == "int16" else _store_fp32_value
    group_bytes = GROUP * GROUP_BYTES[format]  # of channels, at all the positions of a block

    def kernel(
        part: int, parts: int, rows: int, scratch: Floats, scratch_stride: int,
        positions: Words, caches: Words, layer_offset: int, block_bytes: int,
        kv_heads: int, q_per_kv: int, head_dim: int, queries: Bytes, qkv: Floats, stride: int,
        qk_norm: int, gains: Floats, eps: Floats, rope_dim: int, rope_table: Floats, scale: Floats,
    ) -> None:  # fmt: skip
        """Apply QK-norm and RoPE, cache keys and values, and pack the scaled queries for `attend`.

        Queries go to [KV head, group of channels, row * q_per_kv], and their scale includes log2(e), since
        softmax works in base 2. `gains` is Q's, K's and zeros.
        """
        groups = ceil_div(head_dim, GROUP)
        padded_dim, matrix_bytes = groups * GROUP, groups * group_bytes
        normed = scratch + part * scratch_stride
        rotated, ready = normed + padded_dim, normed + 2 * padded_dim
        start, stop = _partition(part, parts, rows, kv_heads, positions)
        for pair in range(start, stop):
            row, head = divmod(pair, kv_heads)
            block, place = divmod(positions[row], GROUP)
            keys = caches[row] + block * block_bytes + layer_offset + head * 2 * matrix_bytes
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
                factor = splat(scale[0] * LOG2_E if is_query else 1.0)
                for i in range(0, padded_dim, LANES):
                    store(ready + i, first_lanes(load(x + i) * factor, head_dim - i, 0.0))
                if is_query:
                    query = (head * groups * rows + row) * q_per_kv + member
                    pack(queries + query * input_bytes, rows * q_per_kv * input_bytes, ready, GROUP, groups)
                elif is_value:
                    store_value(as_floats(keys + matrix_bytes), place, ready, groups)
                else:
                    store_key(as_floats(keys), place, ready, groups)

    return kernel


@inline
def _score_at(scores: Floats, position: int) -> Floats:
    """A tile's scores lie as [block, query, GROUP], and `scores` points at one query's first."""
    return scores + (position // GROUP * TILE * GROUP + position % GROUP)


@inline
def _mask(scores: Floats, start: int, stop: int, blocks: int) -> float:
    """Set one query's scores outside start..stop to minus infinity, and return the largest."""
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
    return reduce_max(peak)


def attend(format: str) -> Kernel:
    score_tile, value_tile, is_int16 = tile_for(format), tile_for(format, scaled=False), format == "int16"
    pack, input_bytes = packer(format), INPUT_BYTES[format]
    group_bytes = PANEL * GROUP_BYTES[format]
    value_unit = 1 / _VALUE_LIMIT if is_int16 else 1.0

    @inline
    def softmax(scores: Floats, peak: float, blocks: int, values: Bytes, block_bytes: int) -> float:
        """Turn one query's scores into weights for the values, in place, and return the denominator."""
        sums = splat(0.0)
        for block in range(blocks):
            for i in range(0, GROUP, LANES):
                cell = scores + (block * TILE * GROUP + i)
                weight = exp2(load(cell) - peak)
                sums = sums + weight
                if is_int16:
                    weight = weight * load(_value_scale_at(as_floats(values + block * block_bytes), i))
                store(cell, weight)
        return reduce_sum(sums)

    def kernel(
        part: int, parts: int, rows: int, scratch: Floats, scratch_stride: int,
        positions: Words, caches: Words, layer_offset: int, block_bytes: int,
        kv_heads: int, q_per_kv: int, head_dim: int, queries: Bytes, out: Floats, stride: int, window: int,
    ) -> None:  # fmt: skip
        """softmax(Q K') V. A tile holds queries of one sequence on one KV head, and reads that head once."""
        groups = ceil_div(head_dim, GROUP)
        matrix_bytes = groups * group_bytes * (GROUP // PANEL)
        query_step, weight_step = rows * q_per_kv * input_bytes, TILE * input_bytes  # bytes between groups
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
                values = keys + matrix_bytes
                length = positions[(first + count - 1) // q_per_kv] + 1 - first_block * GROUP
                blocks = ceil_div(length, GROUP)

                q = queries + (head * groups * rows * q_per_kv + first) * input_bytes
                for panel in range(ceil_div(length, PANEL)):
                    block, place = divmod(panel * PANEL, GROUP)
                    k = keys + (block * block_bytes + place // PANEL * groups * group_bytes)
                    # Prefetch the next block's keys, or after the last block, the first one's values.
                    ahead = k + (block_bytes if block + 1 < blocks else matrix_bytes - block * block_bytes)
                    target = scores + (block * TILE * GROUP + place)
                    score_tile(count, target, groups, k, group_bytes, q, query_step, ahead, group_bytes, 1)

                weights = as_bytes(scores + blocks * TILE * GROUP if is_int16 else scores)
                for query in range(count):
                    visible = positions[(first + query) // q_per_kv] + 1 - first_block * GROUP
                    own = scores + query * GROUP
                    peak = _mask(own, max(0, visible - window), visible, blocks)
                    inv_totals[query] = value_unit / softmax(own, peak, blocks, values, block_bytes)
                    if is_int16:
                        pack(weights + query * input_bytes, weight_step, own, TILE * GROUP, blocks)

                for channel in range(0, head_dim, PANEL):
                    v = values + channel // PANEL * group_bytes
                    ahead = v + block_bytes
                    value_tile(
                        count, sums, blocks, v, block_bytes, weights, weight_step, ahead, block_bytes, 1
                    )
                    for query in range(count):
                        row, member = divmod(first + query, q_per_kv)
                        target = out + (row * stride + (head * q_per_kv + member) * head_dim + channel)
                        for i in range(0, PANEL, LANES):
                            vector = load(sums + (query * GROUP + i)) * inv_totals[query]
                            store_first(target + i, vector, head_dim - channel - i)
                first += count

    return kernel
