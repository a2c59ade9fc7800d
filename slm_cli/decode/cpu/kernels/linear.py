"""A linear layer as a tiled GEMM: `pack_inputs` prepares a thread's rows, and `matmul` multiplies them.

A few rows are bound by memory, so the threads divide the matrix. Many rows are bound by arithmetic,
so the threads divide the rows, which then stay in one core's cache from layer to layer.
"""

from slm_cli.decode.cpu.kernels.bf12 import unpack_bf12  # noqa: I001
from slm_cli.decode.cpu.kernels.formats import PANEL, store_int16
from slm_cli.decode.cpu.kernels.rowwise import apply_epilogue, is_gated, normalize
from slm_cli.decode.cpu.kernels.simd import (
    LANES, Bytes, Floats, Kernel, absolute, as_bytes, as_halves, ceil_div, first_lanes, fma, inline, load,
    maximum, prefetch, reduce_max, reduce_sum, splat, store,
)  # fmt: skip
from slm_cli.decode.cpu.kernels.tile import TILE, streams_for, tile_for
from slm_cli.decode.cpu.layout import GROUP, GROUP_BYTES, NormKind

_PREFETCH_DISTANCE = 8192  # bytes between the weights being read and those being prefetched
_STREAM_DISTANCE = 1024  # the same, in each of several streams
_ALIASING_BYTES = 2048  # streams a multiple of this apart compete for the same sets of the cache
_MIN_SHARD_ROWS = 24  # the fewest rows that repay reading the whole matrix
_LINE_FLOATS = 16  # in a cache line


@inline
def _partition(part: int, parts: int, rows: int) -> tuple[int, int, int]:
    """Split the rows into shards. Returns this thread's first row and count, and the threads on a shard."""
    shards = min(parts, max(1, rows // _MIN_SHARD_ROWS))
    while parts % shards:
        shards -= 1
    threads_per_shard = parts // shards
    shard = part // threads_per_shard
    first, end = rows * shard // shards, rows * (shard + 1) // shards
    return first, end - first, threads_per_shard


@inline
def _scratch_areas(scratch: Floats, rows: int) -> tuple[Floats, Floats, Floats]:
    """Each row's scale and offset for dequantising, its sums, and the packed rows as [group, row, GROUP]."""
    sums = scratch + (2 * rows // GROUP + 1) * GROUP
    return scratch, sums, sums + rows * GROUP


def pack_inputs(quantized: bool) -> Kernel:
    def kernel(
        part: int, parts: int, rows: int, scratch: Floats, scratch_stride: int, source: Floats, stride: int,
        width: int, norm: int, gain: Floats, bias: Floats, eps: Floats, inv_factors: Floats, offsets: Floats,
    ) -> None:  # fmt: skip
        """For int8 weights the rows become int16, which is enough to carry outliers beside ordinary values.

        `inv_factors` and `offsets` undo the scaling of the matrix's columns (see `weights.ColumnScaling`).
        """
        first, rows, _ = _partition(part, parts, rows)
        dequantize, _, packed = _scratch_areas(scratch + part * scratch_stride, rows)
        padded_width = ceil_div(width, GROUP) * GROUP
        staged = packed + rows * padded_width
        for row in range(rows):
            x = source + (first + row) * stride
            # Other threads wrote parts of the input, so prefetch one row ahead (and at first, this one).
            for i in range(0 if row == 0 else stride, stride + width, _LINE_FLOATS):
                prefetch(x + i)
            if norm != NormKind.none.value:
                normalize(x, staged, width, norm == NormKind.layer.value, gain, bias, eps[0])
                x = staged
            scale, offset = 1.0, 0.0
            if quantized:  # absmax quantisation, with one scale for the row
                peak, product = splat(1e-30), splat(0.0)
                for i in range(0, width, LANES):
                    value = first_lanes(load(x + i) * load(inv_factors + i), width - i, 0.0)
                    store(staged + i, value)
                    peak = maximum(peak, absolute(value))
                    product = fma(value, load(offsets + i), product)
                # A NaN among the inputs lives on in the offset.
                x, scale, offset = staged, reduce_max(peak) / 32767, reduce_sum(product)
            dequantize[2 * row], dequantize[2 * row + 1] = scale, offset
            for i in range(0, padded_width, LANES):
                value = first_lanes(load(x + i), width - i, 0.0)
                cell = (i // GROUP * rows + row) * GROUP + i % GROUP
                if quantized:
                    store_int16(as_halves(packed) + cell, value * (1 / scale))
                else:
                    store(packed + cell, value)

    return kernel


@inline
def _write_outputs(
    sums: Floats, rows: int, dequantize: Floats, panel: int, outputs: int, bias: Floats, epilogue: int,
    out: Floats, stride: int,
) -> None:  # fmt: skip
    """Scale a tile's sums, add the bias and apply the epilogue.

    A panel is two vectors of outputs. If gated, they are LANES gates and then their LANES values.
    """
    gated = is_gated(epilogue)
    column = panel * (LANES if gated else PANEL)
    low_bias = load(bias + column)
    high_bias = load(bias + (column + (outputs if gated else LANES)))
    for row in range(rows):
        scale, offset = dequantize[2 * row], dequantize[2 * row + 1]
        cell, target = sums + row * GROUP, out + (row * stride + column)
        low = fma(load(cell), scale, low_bias + offset)
        store(cell, fma(load(cell + LANES), scale, high_bias + offset))  # `cell` now holds the high vector
        store(target, apply_epilogue(epilogue, low, cell if gated else target))
        if not gated:
            store(target + LANES, apply_epilogue(epilogue, load(cell), target + LANES))


def matmul(format: str) -> Kernel:
    is_bf12 = format == "bf12"
    tile_format = "bf16" if is_bf12 else format
    tile, multi_stream_tile = tile_for(tile_format), tile_for(tile_format, multi_stream=True)
    # Bytes of one group of a panel: as stored, as the tiles read it, and how many the tiles prefetch.
    stored_bytes = PANEL * GROUP_BYTES[format]
    tile_bytes = PANEL * GROUP_BYTES["bf16"] if is_bf12 else stored_bytes
    prefetched_bytes = tile_bytes // 2 if is_bf12 else stored_bytes  # `unpack_bf12` prefetches the rest
    row_bytes = GROUP * (2 if format == "int8" else 4)

    def kernel(
        part: int, parts: int, rows: int, scratch: Floats, scratch_stride: int, out: Floats, stride: int,
        weights: Bytes, outputs: int, groups: int, bias: Floats, epilogue: int,
    ) -> None:  # fmt: skip
        """For each weight panel, loop over the input rows in tiles, keeping the accumulators in registers.

        bf12 is unpacked one group at a time, so its sums wait in memory between groups.
        """
        first, rows, threads = _partition(part, parts, rows)
        thread = part % threads
        dequantize, sums, packed = _scratch_areas(scratch + part * scratch_stride, rows)
        unpacked = as_bytes(packed + rows * groups * GROUP)
        panels = ceil_div(2 * outputs if is_gated(epilogue) else outputs, PANEL)
        span = 1 if is_bf12 else groups  # groups in one call of `tile`
        tiles = ceil_div(rows, TILE)
        tile_rows, larger_tiles = divmod(rows, tiles)
        # The tiles share the prefetching of the next weights, so that the memory bus is never idle.
        share, slowdown = prefetched_bytes // tiles, tiles * tile_bytes // prefetched_bytes
        distance = _PREFETCH_DISTANCE if tiles == 1 else max(_PREFETCH_DISTANCE, span * stored_bytes)
        start, stop = panels * thread // threads, panels * (thread + 1) // threads

        # A core fetches several distant streams from memory half again as fast as a single one. So with few
        # rows, a thread cuts its panels into equal runs, and takes a panel from every run at once.
        streams = streams_for(rows)
        run = (stop - start) // streams if streams > 1 else 0
        panel_bytes = groups * stored_bytes
        if run > 2 and run * panel_bytes % _ALIASING_BYTES == 0 and panel_bytes % (2 * _ALIASING_BYTES):
            run -= 1
        gap = run * panel_bytes
        for panel in range(start, start + run):
            for group in range(groups if is_bf12 else 1):
                w, w_gap = weights + (panel * groups + group) * stored_bytes, gap
                ahead = w + (_STREAM_DISTANCE + stored_bytes - prefetched_bytes)
                if is_bf12:
                    for stream in range(streams):
                        packed_group = w + stream * gap
                        unpack_bf12(
                            packed_group, unpacked + stream * tile_bytes, packed_group + _STREAM_DISTANCE
                        )
                    w, w_gap = unpacked, tile_bytes
                x = as_bytes(packed) + group * rows * row_bytes
                multi_stream_tile(
                    rows, sums, group > 0, span, w, tile_bytes, x, rows * row_bytes, ahead, share, slowdown,
                    w_gap, gap,
                )  # fmt: skip
            for stream in range(streams):
                cells, target = sums + stream * PANEL, out + first * stride
                _write_outputs(
                    cells, rows, dequantize, panel + stream * run, outputs, bias, epilogue, target, stride
                )

        for panel in range(start + streams * run, stop):
            for group in range(groups if is_bf12 else 1):
                w = weights + (panel * groups + group) * stored_bytes
                ahead = w + (distance + stored_bytes - prefetched_bytes)
                if is_bf12:
                    unpack_bf12(w, unpacked, w + distance)
                    w = unpacked
                row = 0
                for index in range(tiles):
                    count = tile_rows + 1 if index < larger_tiles else tile_rows
                    x = as_bytes(packed) + (group * rows + row) * row_bytes
                    cells = sums + (row * GROUP if is_bf12 else 0)
                    tile(
                        count, cells, group > 0, span, w, tile_bytes, x, rows * row_bytes, ahead, share,
                        slowdown,
                    )  # fmt: skip
                    if group + span == groups:
                        target = out + (first + row) * stride
                        _write_outputs(
                            cells, count, dequantize + 2 * row, panel, outputs, bias, epilogue, target, stride
                        )
                    ahead = ahead + span * share
                    row += count

    return kernel
