"""Attention: `remember` caches each row's keys and values, and `attend` reads the cache.

A sequence's cache is a row of blocks of GROUP positions. For each layer and KV head, a block holds
its keys as a [position, channel] matrix and then its values as a [channel, position] one, both in
panels, so that the scores and the weighted sum are both ordinary tiles.

`heads` counts KV heads, `sharing` the query heads on each, and `offset` is the layer's place in a block.
"""

import math  # noqa: I001

from slm_cli.decode.cpu.kernels.formats import PANEL, store_fp16
from slm_cli.decode.cpu.kernels.rowwise import normalize, rotate
from slm_cli.decode.cpu.kernels.simd import (
    LANES, Floats, Kernel, Words, as_bytes, as_floats, as_halves, at_least, exp, inline, keep, largest,
    load, splat, sqrt, store, store_some, total,
)  # fmt: skip
from slm_cli.decode.cpu.kernels.tile import TILE, tile_for
from slm_cli.decode.cpu.layout import GROUP, GROUP_BYTES


@inline
def _divide(part: int, parts: int, rows: int, heads: int, positions: Words) -> tuple[int, int]:
    """This thread's range of the pairs `row * heads + head`, so that all have about the same work."""
    whole = done = start = stop = 0
    for row in range(rows):
        whole += (positions[row] + GROUP) * heads
    for row in range(rows):
        for _ in range(heads):
            middle = (done + (positions[row] + GROUP) // 2) * parts
            start, stop = start + (middle < whole * part), stop + (middle < whole * (part + 1))
            done += positions[row] + GROUP
    return start, stop


def remember(format: str) -> Kernel:
    item = GROUP_BYTES[format] // GROUP
    put, as_items = (store_fp16, as_halves) if format == "fp16" else (store, as_floats)

    def kernel(
        part: int, parts: int, rows: int, scratch: Floats, scratch_stride: int,
        positions: Words, caches: Words, offset: int, block_bytes: int, heads: int, sharing: int, dim: int,
        queries: Floats, qkv: Floats, stride: int,
        normed: int, gains: Floats, eps: Floats, rotated: int, angles: Floats,
    ) -> None:  # fmt: skip
        """Queries go to [KV head, group, row * sharing, GROUP]. `gains` is Q's, K's and zeros, padded."""
        whole = (dim + GROUP - 1) // GROUP * GROUP
        first = scratch + part * scratch_stride
        second, staged = first + whole, as_items(first + 2 * whole)
        start, stop = _divide(part, parts, rows, heads, positions)
        for pair in range(start, stop):
            row, head = divmod(pair, heads)
            block, place = divmod(positions[row], GROUP)
            keys = as_items(caches[row] + block * block_bytes + offset + head * 2 * GROUP * whole * item)
            for member in range(sharing + 2):  # the queries that share this head, its key, its value
                is_query, is_value = member < sharing, member > sharing
                index = head * sharing + member if is_query else member * heads + head
                x = qkv + (row * stride + index * dim)
                if normed and not is_value:
                    gain, no_bias = gains + (0 if is_query else whole), gains + 2 * whole
                    normalize(x, first, dim, False, gain, no_bias, eps[0])
                    x = first
                if rotated and not is_value:
                    rotate(x, second, dim // 2, angles + positions[row] * dim)
                    x = second
                for i in range(0, whole, LANES):
                    value = keep(load(x + i), dim - i, 0.0)
                    if is_query:
                        query = ((head * whole + i) // GROUP * rows + row) * sharing + member
                        store(queries + (query * GROUP + i % GROUP), value / sqrt(dim * 1.0))
                    elif is_value:
                        put(keys + (GROUP * whole + (i // PANEL * GROUP + place) * PANEL + i % PANEL), value)
                    else:
                        put(staged, value)
                        for lane in range(LANES):
                            keys[(place // PANEL * whole + i + lane) * PANEL + place % PANEL] = staged[lane]

    return kernel


@inline
def _soften(scores: Floats, visible: int, blocks: int) -> float:
    """Turn one query's scores into weights, zero past the `visible` ones, and return their sum."""
    for i in range(visible // LANES * LANES, blocks * GROUP, LANES):
        cell = scores + (i // GROUP * TILE * GROUP + i % GROUP)
        store(cell, keep(load(cell), visible - i, -math.inf))
    peak = splat(-math.inf)
    for block in range(blocks):
        best = splat(-math.inf)
        for i in range(0, GROUP, LANES):
            best = at_least(load(scores + (block * TILE * GROUP + i)), best)
        peak = at_least(best, peak)
    peak, sums = splat(largest(peak)), splat(0.0)
    for block in range(blocks):
        for i in range(0, GROUP, LANES):
            cell = scores + (block * TILE * GROUP + i)
            weight = exp(load(cell) - peak)
            store(cell, weight)
            sums = sums + weight
    return total(sums)


def attend(format: str) -> Kernel:
    tile = tile_for(format)
    step = PANEL * GROUP_BYTES[format]

    def kernel(
        part: int, parts: int, rows: int, scratch: Floats, scratch_stride: int,
        positions: Words, caches: Words, offset: int, block_bytes: int, heads: int, sharing: int, dim: int,
        queries: Floats, out: Floats, stride: int,
    ) -> None:  # fmt: skip
        """Each tile holds queries of one sequence that share a KV head, and reads that head once."""
        groups = (dim + GROUP - 1) // GROUP
        matrix = groups * step * (GROUP // PANEL)
        norms = scratch + part * scratch_stride
        sums, scores = norms + GROUP, norms + (1 + TILE) * GROUP
        start, stop = _divide(part, parts, rows, heads, positions)
        for head in range(heads):
            first = (start - head + heads - 1) // heads * sharing  # counted in this head's queries
            end = (stop - head + heads - 1) // heads * sharing
            while first < end:
                cache, count = caches[first // sharing], 1
                while count < min(TILE, end - first) and caches[(first + count) // sharing] == cache:
                    count += 1
                keys = as_bytes(cache + offset + head * 2 * matrix)
                length = positions[(first + count - 1) // sharing] + 1
                blocks = (length + GROUP - 1) // GROUP
                x = queries + (head * groups * rows * sharing + first) * GROUP
                for panel in range((length + PANEL - 1) // PANEL):
                    block, place = divmod(panel * PANEL, GROUP)
                    w = keys + (block * block_bytes + place // PANEL * groups * step)
                    ahead = w + (block_bytes if block + 1 < blocks else matrix - block * block_bytes)
                    target = scores + (block * TILE * GROUP + place)
                    tile(count, target, False, groups, w, step, x, rows * sharing * GROUP * 4, ahead, step, 1)
                for query in range(count):
                    visible = positions[(first + query) // sharing] + 1
                    norms[query] = 1 / _soften(scores + query * GROUP, visible, blocks)
                for channel in range(0, dim, PANEL):
                    w = keys + (matrix + channel // PANEL * step)
                    ahead, apart = w + block_bytes, TILE * GROUP * 4
                    tile(count, sums, False, blocks, w, block_bytes, scores, apart, ahead, block_bytes, 1)
                    for query in range(count):
                        row, member = divmod(first + query, sharing)
                        target = out + (row * stride + (head * sharing + member) * dim + channel)
                        for i in range(0, PANEL, LANES):
                            value = load(sums + (query * GROUP + i)) * norms[query]
                            store_some(target + i, value, dim - channel - i)
                first += count

    return kernel
