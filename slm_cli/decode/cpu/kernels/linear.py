"""A linear layer as a tiled GEMM: `pack_inputs` prepares the rows, and `matmul` multiplies them.

A few rows are bound by memory, so the threads divide the matrix. Many rows are bound by arithmetic,
so the threads divide the rows into shards, which then stay in one core's cache from layer to layer.

Both kernels take the buffer of packed inputs and a stride. If that is 0 the threads share the buffer, each
packing some of the rows, and must wait for each other. Otherwise each packs all the rows for itself.
"""

from slm_cli.decode.cpu.kernels.bf12 import unpack_bf12  # noqa: I001
from slm_cli.decode.cpu.kernels.formats import PANEL
from slm_cli.decode.cpu.kernels.inputs import packer
from slm_cli.decode.cpu.kernels.rowwise import apply_epilogue, is_gated, normalize
from slm_cli.decode.cpu.kernels.simd import (
    LANES, Bytes, Floats, Kernel, as_bytes, ceil_div, first_lanes, fma, inline, load, prefetch, reduce_sum,
    splat, store,
)  # fmt: skip
from slm_cli.decode.cpu.kernels.tile import MAX_STREAMED_ROWS, TILE, streams_for, tile_for
from slm_cli.decode.cpu.layout import GROUP, GROUP_BYTES, INPUT_BYTES, INPUT_FORMATS, NormKind

_PREFETCH_DISTANCE = 8192  # bytes between the weights being read and those being prefetched
_STREAM_DISTANCE = 768  # the same, in each of several streams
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
def _shard_areas(buffer: Floats, all_rows: int, first: int, row_bytes: int) -> tuple[Floats, Bytes]:
    """The number to add to each row's outputs, and the shard's packed inputs as [group, row]."""
    return buffer + first, as_bytes(buffer + ceil_div(all_rows, GROUP) * GROUP) + first * row_bytes


def pack_inputs(format: str) -> Kernel:
    pack, input_bytes, is_int8 = packer(format), INPUT_BYTES[format], format == "int8"

    def kernel(
        part: int, parts: int, all_rows: int, scratch: Floats, scratch_stride: int, buffer: Floats,
        buffer_stride: int, source: Floats, stride: int, width: int, norm: int, gain: Floats, bias: Floats,
        eps: Floats, inv_factors: Floats, offsets: Floats,
    ) -> None:  # fmt: skip
        """`inv_factors` and `offsets` undo the scaling of an int8 matrix's columns (see `ColumnScaling`)."""
        first, rows, threads = _partition(part, parts, all_rows)
        thread, threads = (0, 1) if buffer_stride else (part % threads, threads)
        groups, staged = ceil_div(width, GROUP), scratch + part * scratch_stride
        addends, packed = _shard_areas(buffer + part * buffer_stride, all_rows, first, groups * input_bytes)
        start, stop = rows * thread // threads, rows * (thread + 1) // threads
        for row in range(start, stop):
            x = source + (first + row) * stride
            # Other threads wrote parts of the input, so prefetch one row ahead (and at first, this one).
            for i in range(0 if row == start else stride, stride + width, _LINE_FLOATS):
                prefetch(x + i)
            if norm != NormKind.none.value:
                normalize(x, staged, width, norm == NormKind.layer.value, gain, bias, eps[0])
                x = staged
            if width % GROUP:
                for i in range(0, groups * GROUP, LANES):
                    store(staged + i, first_lanes(load(x + i), width - i, 0.0))
                x = staged
            addend = splat(0.0)
            if is_int8:
                for group in range(0, groups * GROUP, GROUP):
                    products = splat(0.0)
                    for i in range(group, group + GROUP, LANES):
                        value = load(x + i) * load(inv_factors + i)
                        store(staged + i, value)
                        products = fma(value, load(offsets + i), products)
                    addend = addend + products
                x = staged
            addends[row] = reduce_sum(addend)
            pack(packed + row * input_bytes, rows * input_bytes, x, GROUP, groups)

    return kernel


@inline
def _write_outputs(
    sums: Floats, rows: int, addends: Floats, panel: int, outputs: int, bias: Floats, epilogue: int,
    out: Floats, stride: int,
) -> None:  # fmt: skip
    """Add the bias to a tile's sums and apply the epilogue.

    A panel is two vectors of outputs. If gated, they are LANES gates and then their LANES values.
    """
    gated = is_gated(epilogue)
    column = panel * (LANES if gated else PANEL)
    low_bias = load(bias + column)
    high_bias = load(bias + (column + (outputs if gated else LANES)))
    for row in range(rows):
        cell, target = sums + row * GROUP, out + (row * stride + column)
        low = load(cell) + (low_bias + addends[row])
        high = load(cell + LANES) + (high_bias + addends[row])
        store(target, apply_epilogue(epilogue, low, high if gated else load(target)))
        if not gated:
            store(target + LANES, apply_epilogue(epilogue, high, load(target + LANES)))


def matmul(format: str) -> Kernel:
    is_bf12 = format == "bf12"
    # bf12 is unpacked in registers if there is one tile of rows, and otherwise once for all of them.
    max_streamed_rows, tile_format = (TILE, "int16") if is_bf12 else (MAX_STREAMED_ROWS, format)
    tile, multi_stream_tile = tile_for(tile_format), tile_for(format, max_streamed_rows, multi_stream=True)
    stored_bytes, tile_bytes = PANEL * GROUP_BYTES[format], PANEL * GROUP_BYTES[tile_format]  # of a group
    input_bytes = INPUT_BYTES[INPUT_FORMATS[format]]

    def kernel(
        part: int, parts: int, all_rows: int, scratch: Floats, scratch_stride: int, buffer: Floats,
        buffer_stride: int, out: Floats, stride: int, weights: Bytes, outputs: int, groups: int, bias: Floats,
        epilogue: int,
    ) -> None:  # fmt: skip
        """For each weight panel, loop over the input rows in tiles, keeping the accumulators in registers."""
        first, rows, threads = _partition(part, parts, all_rows)
        thread, out = part % threads, out + first * stride
        addends, packed = _shard_areas(buffer + part * buffer_stride, all_rows, first, groups * input_bytes)
        sums = scratch + part * scratch_stride
        panels = ceil_div(2 * outputs if is_gated(epilogue) else outputs, PANEL)
        # Threads divide the pairs of a panel and a tile of rows, as a narrow matrix has few panels to share.
        tiles = ceil_div(rows, TILE)
        first_pair, end_pair = panels * tiles * thread // threads, panels * tiles * (thread + 1) // threads
        start, stop = first_pair // tiles, ceil_div(end_pair, tiles)
        panel_bytes, x_step = groups * stored_bytes, rows * input_bytes

        # A core fetches several distant streams from memory half again as fast as a single one. So with few
        # rows, a thread cuts its panels into equal runs, and takes a panel from every run at once.
        streams = streams_for(rows)
        run = (stop - start) // streams if rows <= max_streamed_rows else 0
        aliases = run * panel_bytes % _ALIASING_BYTES == 0 and panel_bytes % (2 * _ALIASING_BYTES)
        if streams > 1 and run > 2 and aliases:
            run -= 1
        for panel in range(start, start + run):
            w = weights + panel * panel_bytes
            ahead = w + (_STREAM_DISTANCE if streams > 1 else _PREFETCH_DISTANCE)
            multi_stream_tile(
                rows, sums, groups, w, stored_bytes, packed, x_step, ahead, stored_bytes, 1, run * panel_bytes
            )
            for stream in range(streams):
                cells = sums + stream * PANEL
                _write_outputs(
                    cells, rows, addends, panel + stream * run, outputs, bias, epilogue, out, stride
                )

        tile_rows, larger_tiles = divmod(rows, tiles)
        # The tiles share the prefetching of the next weights, so that the memory bus is never idle.
        share = ceil_div(stored_bytes, tiles)
        distance = _PREFETCH_DISTANCE if tiles == 1 else max(_PREFETCH_DISTANCE, panel_bytes)
        for panel in range(start + streams * run, stop):
            w = weights + panel * panel_bytes
            ahead = w + distance
            if is_bf12:
                unpacked = as_bytes(sums + TILE * GROUP)
                unpack_bf12(w, unpacked, groups)
                w = unpacked
            for index in range(max(0, first_pair - panel * tiles), min(tiles, end_pair - panel * tiles)):
                row = index * tile_rows + min(index, larger_tiles)
                count = tile_rows + 1 if index < larger_tiles else tile_rows
                x, target = packed + row * input_bytes, out + row * stride
                tile(count, sums, groups, w, tile_bytes, x, x_step, ahead, share, tiles)
                _write_outputs(sums, count, addends + row, panel, outputs, bias, epilogue, target, stride)
                ahead = ahead + groups * share

    return kernel
