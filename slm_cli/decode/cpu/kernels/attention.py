"""Attention in two steps: `remember` caches each row's key and value, and `attend` reads the cache.

A sequence's cache is a row of blocks of GROUP positions. For each layer and KV head, a block holds
its keys as a [position, channel] matrix and then its values as a [channel, position] one, both in
panels, so that the scores and the weighted sum are both ordinary tiles.
"""

import math

from slm_cli.decode.cpu.kernels.formats import PANEL, store_fp16
from slm_cli.decode.cpu.kernels.linear import normalize
from slm_cli.decode.cpu.kernels.simd import (
    LANES, Floats, Halves, Kernel, Words,
    as_bytes, at_least, at_most, exp, fma, inline, keep, largest, load, primitive, splat, store, store_some,
    total,
)  # fmt: skip
from slm_cli.decode.cpu.kernels.tile import TILE, tile_for
from slm_cli.decode.cpu.layout import GROUP, GROUP_BYTES

_pointer_like = primitive(None)(lambda b, other, address: b.inttoptr(address, other.type))


@inline
def _rotate(x: Floats, out: Floats, half: int, angles: Floats) -> None:
    """RoPE. `angles` holds the cosines and then the sines."""
    for i in range(0, half, LANES):
        low, high = load(x + i), load(x + (half + i))
        cos, sin = load(angles + i), load(angles + (half + i))
        store_some(out + i, low * cos - high * sin, half - i)
        store_some(out + (half + i), fma(low, sin, high * cos), half - i)


def remember(format: str) -> Kernel:
    item = GROUP_BYTES[format] // GROUP
    narrow = format == "fp16"

    def kernel(
        part: int, parts: int, rows: int, positions: Words, caches: Words, offset: int, block_bytes: int,
        kv_heads: int, sharing: int, dim: int, queries: Floats, qkv: Floats, stride: int,
        normed: int, gains: Floats, eps: Floats, rotated: int, angles: Floats,
        scratch: Floats, halves: Halves, scratch_stride: int,
    ) -> None:  # fmt: skip
        """Norm and rotate queries and keys. Queries go to [KV head, group, row * sharing, GROUP]."""
        whole = (dim + GROUP - 1) // GROUP * GROUP
        first, second = scratch + part * scratch_stride, scratch + (part * scratch_stride + whole + GROUP)
        key = halves + part * scratch_stride * 2
        for task in range(rows * kv_heads * part // parts, rows * kv_heads * (part + 1) // parts):
            head, row = task // rows, task % rows
            position = positions[row]
            keys = caches[row] + position // GROUP * block_bytes + offset + head * 2 * GROUP * whole * item
            place = position % GROUP
            for member in range(sharing + 2):  # the queries that share this head, its key, its value
                is_query, is_value = member < sharing, member > sharing
                index = head * sharing + member if is_query else member * kv_heads + head
                x = qkv + (row * stride + index * dim)
                if normed and not is_value:
                    normalize(x, first, dim, False, gains + (0 if is_query else whole), eps[0])
                    x = first
                if rotated and not is_value:
                    _rotate(x, second, dim // 2, angles + position * dim)
                    x = second
                for i in range(0, whole, LANES):
                    value = keep(load(x + i), dim - i, 0.0)
                    if is_query:
                        query = ((head * whole + i) // GROUP * rows + row) * sharing + member
                        store(queries + (query * GROUP + i % GROUP), value * (1 / math.sqrt(dim)))
                        continue
                    if is_value:
                        cell = GROUP * whole + (i // PANEL * GROUP + place) * PANEL + i % PANEL
                    else:
                        cell = (place // PANEL * whole + i) * PANEL + place % PANEL
                    address = keys + cell * item
                    if narrow:
                        value = at_most(at_least(value, -65504.0), 65504.0)
                        target, staged = _pointer_like(key, address), key
                        store_fp16(target if is_value else staged, value)
                    else:
                        target, staged = _pointer_like(first, address), second + (whole + GROUP)
                        store(target if is_value else staged, value)
                    if not is_value:
                        for lane in range(LANES):
                            target[lane * PANEL] = staged[lane]

    return kernel


@inline
def _soften(scores: Floats, visible: int, blocks: int) -> float:
    """Turn one query's scores into weights, zero past the `visible` ones, and return their sum."""
    peak = splat(-math.inf)
    for block in range(blocks):
        for i in range(0, GROUP, LANES):
            value = load(scores + (block * TILE * GROUP + i))
            peak = at_least(peak, keep(value, visible - block * GROUP - i, -math.inf))
    peak, sums = splat(largest(peak)), splat(0.0)
    for block in range(blocks):
        for i in range(0, GROUP, LANES):
            cell = scores + (block * TILE * GROUP + i)
            weight = keep(exp(load(cell) - peak), visible - block * GROUP - i, 0.0)
            store(cell, weight)
            sums = sums + weight
    return total(sums)


def attend(format: str) -> Kernel:
    tile = tile_for(format)
    step = PANEL * GROUP_BYTES[format]

    def kernel(
        part: int, parts: int, rows: int, positions: Words, caches: Words, offset: int, block_bytes: int,
        kv_heads: int, sharing: int, dim: int, queries: Floats, out: Floats, stride: int,
        scratch: Floats, scratch_stride: int,
    ) -> None:  # fmt: skip
        """A task is a tile of one sequence's queries that share a KV head, which it reads once."""
        groups = (dim + GROUP - 1) // GROUP
        matrix = groups * step * (GROUP // PANEL)
        norms = scratch + part * scratch_stride
        sums, scores = norms + GROUP, norms + (1 + TILE) * GROUP
        all_queries = rows * sharing
        most = min(TILE, (all_queries * kv_heads + parts - 1) // parts)
        task = start = 0
        for end in range(1, rows + 1):
            if end < rows and caches[end] == caches[start]:
                continue
            for head in range(kv_heads):
                keys = as_bytes(caches[start] + offset + head * 2 * matrix)
                following = start * sharing
                while following < end * sharing:
                    first, count = following, min(most, end * sharing - following)
                    following += count
                    task += 1
                    if (task - 1) % parts != part:
                        continue
                    length = positions[(following - 1) // sharing] + 1
                    blocks = (length + GROUP - 1) // GROUP
                    x = queries + (head * groups * all_queries + first) * GROUP
                    for panel in range((length + PANEL - 1) // PANEL):
                        block, lane = panel * PANEL // GROUP, panel * PANEL % GROUP
                        w = keys + (block * block_bytes + lane // PANEL * groups * step)
                        ahead = w + (block_bytes if block + 1 < blocks else matrix - block * block_bytes)
                        target = scores + (block * TILE * GROUP + lane)
                        tile(count, target, groups, w, step, x, all_queries * GROUP * 4, ahead, step, 1)
                    for query in range(count):
                        visible = positions[(first + query) // sharing] + 1
                        norms[query] = 1 / _soften(scores + query * GROUP, visible, blocks)
                    for channel in range(0, dim, PANEL):
                        w = keys + (matrix + channel // PANEL * step)
                        tile(
                            count,
                            sums,
                            blocks,
                            w,
                            block_bytes,
                            scores,
                            TILE * GROUP * 4,
                            w + block_bytes,
                            block_bytes,
                            1,
                        )
                        for query in range(count):
                            row, member = divmod(first + query, sharing)
                            target = out + (row * stride + (head * sharing + member) * dim + channel)
                            for i in range(0, PANEL, LANES):
                                value = load(sums + (query * GROUP + i)) * norms[query]
                                store_some(target + i, value, dim - channel - i)
            start = end

    return kernel
