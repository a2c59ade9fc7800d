"""The GEMM microkernel: a panel of weights times a few rows, with its accumulators in registers.

Matrices and attention both use it, for one token or for many. A lane owns one output and adds its
terms in a fixed order, so the result for a row is the same in a tile of any size.
"""

from collections.abc import Callable  # noqa: I001
from functools import partial
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from slm_cli.decode.cpu.kernels import dot
from slm_cli.decode.cpu.kernels.bf12 import TWO_STEPS_BYTES, read_bf12_step
from slm_cli.decode.cpu.kernels.formats import (
    COLUMN_BYTES, PAIRS, PANEL, SCALE_FORMATS, STEP_BYTES, read_column,
)  # fmt: skip
from slm_cli.decode.cpu.kernels.inputs import scale_offset
from slm_cli.decode.cpu.kernels.int8 import SEGMENT_STEPS
from slm_cli.decode.cpu.kernels.simd import (
    FLOATS, I32, I64, INTS, LANES, REGISTERS, broadcast, emit_prefetch, inline, multiply_add, offset,
    primitive, read, stack_vectors,
)  # fmt: skip
from slm_cli.decode.cpu.layout import GROUP, INPUT_BYTES, INPUT_FORMATS, MAX_TILE

TILE = MAX_TILE if REGISTERS == 32 else 6
"""The most rows in a tile: two sums each, with registers left for the weights and an input."""

_MAX_STREAMS = min(4, GROUP // PANEL)  # a row of `out` has room for no more

_FEW_ROWS = 2  # too few accumulators to hide the FMA latency, so a tile runs two dependency chains

Cells = list[ir.Value]
"""Variables for one panel's sums, two for each row."""

_Add = Callable[[ir.IRBuilder, ir.Value, ir.Value, ir.Value], ir.Value]  # (b, sums, weights, inputs)


class _Stream(NamedTuple):
    """One panel's group of columns, by byte pointers."""

    weights: ir.Value
    ahead: ir.Value
    pace: ir.Value  # bytes to prefetch for every 64 that are read
    spacing: int  # bytes between the addresses that are prefetched
    totals: Cells


@inline
def streams_for(rows: int) -> int:
    """How many panels a multi-stream tile reads at once. Its sums take about half of the registers."""
    return max(1, min(_MAX_STREAMS, REGISTERS // 4 // rows))


MAX_STREAMED_ROWS = REGISTERS // 8
"""The most rows for which that is several panels."""


def tile_for(format: str, max_rows: int = TILE, multi_stream: bool = False, scaled: bool = True) -> Any:
    """The microkernel for one format of weights. Unless they are `scaled`, their scales are ignored.

    tile(count, out, groups, weights, w_step, inputs, x_step, ahead, ahead_step, slowdown)

    It sets out[row, :PANEL] for `count` rows, at most `max_rows`. `out` is aligned, as [row, GROUP], and each
    group of the inputs has its rows one after another (see `inputs`). The steps are the bytes from one group
    to the next. Meanwhile it prefetches from `ahead`, at 1 / `slowdown` of the pace of reading.

    With `multi_stream` it multiplies `streams_for(count)` panels, and puts their sums side by side in `out`.
    One more argument gives the bytes between the panels.
    """
    add_group = partial(_add_integer_group, scaled=scaled) if format in SCALE_FORMATS else _add_float_group

    def emit(b: ir.IRBuilder, count: ir.Value, out: ir.Value, groups: ir.Value, *operands: ir.Value) -> None:
        weights, weight_step, inputs, input_step, ahead, ahead_step, slowdown, *gap = operands
        pace = b.zext(b.udiv(I32(64), b.trunc(slowdown, I32)), I64)
        # Bound by memory, int8 measures 7% faster with a prefetch for every vector than for every line.
        spacing = max(32, 4 * LANES) if multi_stream and format == "int8" else 64
        # An unrolled copy for each count, so that sums stay in registers.
        for rows in range(1, max_rows + 1):
            panels = streams_for.py_func(rows) if multi_stream else 1
            with b.if_then(b.icmp_signed("==", count, I64(rows))):
                totals = [_output_cells(b, out, panel, rows) for panel in range(panels)]
                with cgutils.for_range(b, groups) as loop:
                    starts = ((weights, weight_step), (inputs, input_step), (ahead, ahead_step))
                    w, x, a = (offset(b, start, b.mul(loop.index, step)) for start, step in starts)
                    streams = [_Stream(w, a, pace, spacing, totals[0])]
                    for panel_totals in totals[1:]:
                        w, a = offset(b, w, gap[0]), offset(b, a, gap[0])
                        streams.append(_Stream(w, a, pace, spacing, panel_totals))
                    add_group(b, format, rows, x, streams)

    return primitive(types.void)(emit)


def _output_cells(b: ir.IRBuilder, out: ir.Value, panel: int, rows: int) -> Cells:
    """A panel's totals, zeroed. They change only once a group, so they stay in memory."""
    places = (4 * (row * GROUP + panel * PANEL + half * LANES) for row in range(rows) for half in range(2))
    cells = [b.bitcast(offset(b, out, place), FLOATS.as_pointer()) for place in places]
    for cell in cells:
        b.store(FLOATS(None), cell)
    return cells


def _add_float_group(
    b: ir.IRBuilder, format: str, rows: int, inputs: ir.Value, streams: list[_Stream]
) -> None:
    """Each half of the group is summed by itself, and then joins the total."""
    size, half = COLUMN_BYTES[format], GROUP // 2
    chains = 2 if rows * len(streams) <= _FEW_ROWS else 1
    with cgutils.for_range(b, I64(2 // chains)) as outer:
        first = b.mul(outer.index, I64(half))
        sums = [_accumulators(b, FLOATS, chains, rows, in_memory=False) for _ in streams]
        with cgutils.for_range(b, I64(half)) as loop:
            column = b.add(first, loop.index)
            x = _nth(b, inputs, column, 4)
            for stream, stream_sums in zip(streams, sums, strict=True):
                _prefetch(b, stream, column, chains * size)
                w = _nth(b, stream.weights, column, size)
                for chain, cells in enumerate(stream_sums):
                    weights = read_column(b, format, offset(b, w, chain * half * size))
                    _step(b, _add_product, cells, weights, offset(b, x, 4 * chain * half), "fp32")
        for stream, stream_sums in zip(streams, sums, strict=True):
            for cells in stream_sums:
                for total, cell in zip(stream.totals, cells, strict=True):
                    b.store(b.fadd(b.load(total), b.load(cell)), total)


def _add_product(b: ir.IRBuilder, sums: ir.Value, weights: ir.Value, inputs: ir.Value) -> ir.Value:
    return multiply_add(b, weights, b.bitcast(inputs, FLOATS), sums)


def _add_integer_group(
    b: ir.IRBuilder, format: str, rows: int, inputs: ir.Value, streams: list[_Stream], scaled: bool
) -> None:
    """The group is summed exactly, in integers, and then scaled."""
    input_format, scales_bytes = INPUT_FORMATS[format], COLUMN_BYTES[SCALE_FORMATS[format]]
    has_inner_sums = format == "int8" and dot.SUMS_IN_INT16
    sums = _accumulators(b, INTS, len(streams), rows, in_memory=has_inner_sums and rows * len(streams) > 2)
    for stream in streams:
        _prefetch(b, stream, I64(0), scales_bytes)
    steps = [
        stream._replace(
            weights=offset(b, stream.weights, scales_bytes),
            ahead=offset(b, stream.ahead, _paced(b, stream, scales_bytes)),
            totals=cells,
        )
        for stream, cells in zip(streams, sums, strict=True)
    ]
    if format == "int8":
        _sum_int8(b, inputs, steps)
    else:
        _sum_int16(b, format, inputs, steps)
    for stream, cells in zip(streams, sums, strict=True):
        weight_scales = read_column(b, SCALE_FORMATS[format], stream.weights)
        for index, (total, cell) in enumerate(zip(stream.totals, cells, strict=True)):
            row, half = divmod(index, 2)
            place = offset(b, inputs, row * INPUT_BYTES[input_format] + scale_offset(input_format))
            scale = broadcast(b, read(b, place, ir.FloatType()))
            exact = b.sitofp(b.load(cell), FLOATS)
            product = b.fmul(exact, weight_scales[half]) if scaled else exact
            b.store(multiply_add(b, product, scale, b.load(total)), total)


def _sum_int16(b: ir.IRBuilder, format: str, inputs: ir.Value, streams: list[_Stream]) -> None:
    """Two steps at a time, from int16 or from bf12."""
    with cgutils.for_range(b, I64(PAIRS // 2)) as loop:
        x = _nth(b, inputs, loop.index, 8)
        for stream in streams:
            size = TWO_STEPS_BYTES if format == "bf12" else 2 * STEP_BYTES
            _prefetch(b, stream, loop.index, size)
            first = _nth(b, stream.weights, loop.index, size)
            for step in range(2):
                weights = (read_bf12_step if format == "bf12" else _read_step)(b, first, step)
                _step(b, dot.add_pairs, stream.totals, weights, offset(b, x, 4 * step), "int16")


def _sum_int8(b: ir.IRBuilder, inputs: ir.Value, streams: list[_Stream]) -> None:
    """Without a dot instruction, a segment is summed in 16 bits, which nearly halves the multiplications."""
    starts = offset(b, inputs, GROUP)
    if not dot.SUMS_IN_INT16:
        for stream in streams:
            _start_sums(b, stream.totals, starts)
        with cgutils.for_range(b, I64(dot.SEGMENTS)) as segment:
            _add_segment(b, dot.add_quads, segment.index, inputs, streams)
        return
    with cgutils.for_range(b, I64(dot.SEGMENTS)) as segment:
        narrow = [
            each._replace(totals=[cgutils.alloca_once(b, INTS) for _ in each.totals]) for each in streams
        ]
        for stream in narrow:
            _start_sums(b, stream.totals, _nth(b, starts, segment.index, 4))
        _add_segment(b, dot.add_byte_pairs, segment.index, inputs, narrow)
        for stream, halves in zip(streams, narrow, strict=True):
            for total, cell in zip(stream.totals, halves.totals, strict=True):
                b.store(dot.add_pairs(b, b.load(total), b.load(cell), dot.SHORTS(1)), total)


def _add_segment(
    b: ir.IRBuilder, add: _Add, segment: ir.Value, inputs: ir.Value, streams: list[_Stream]
) -> None:
    for index in range(SEGMENT_STEPS):
        step = b.add(b.mul(segment, I64(SEGMENT_STEPS)), I64(index))
        x = offset(b, _nth(b, inputs, segment, 4), 4 * dot.SEGMENTS * index)
        for stream in streams:
            _prefetch(b, stream, step, STEP_BYTES)
            first = _nth(b, stream.weights, segment, SEGMENT_STEPS * STEP_BYTES)
            _step(b, add, stream.totals, _read_step(b, first, index), x, "int8")


def _start_sums(b: ir.IRBuilder, cells: Cells, starts: ir.Value) -> None:
    for index, cell in enumerate(cells):
        b.store(broadcast(b, read(b, offset(b, starts, index // 2 * INPUT_BYTES["int8"]), I32)), cell)


def _step(
    b: ir.IRBuilder, add: _Add, cells: Cells, weights: list[Any], inputs: ir.Value, format: str
) -> None:
    """A rank-one update: 32 bits of each row's inputs go to every lane, and meet two vectors of weights."""
    for row in range(len(cells) // 2):
        x = broadcast(b, read(b, offset(b, inputs, row * INPUT_BYTES[format]), I32))
        for weight, cell in zip(weights, cells[2 * row :], strict=False):
            b.store(add(b, b.load(cell), weight, x), cell)


def _read_step(b: ir.IRBuilder, first: ir.Value, step: int) -> list[ir.Value]:
    return [read(b, offset(b, first, step * STEP_BYTES + start), INTS) for start in (0, STEP_BYTES // 2)]


def _accumulators(b: ir.IRBuilder, kind: ir.Type, sets: int, rows: int, in_memory: bool) -> list[Cells]:
    """Zeroed variables."""
    if not in_memory:
        return [[cgutils.alloca_once_value(b, kind(None)) for _ in range(2 * rows)] for _ in range(sets)]
    cells = stack_vectors(b, kind, 2 * rows * sets)
    for cell in cells:
        b.store(kind(None), cell)
    return [cells[start : start + 2 * rows] for start in range(0, len(cells), 2 * rows)]


def _paced(b: ir.IRBuilder, stream: _Stream, size: int) -> ir.Value:
    """How far prefetching advances while `size` bytes are read."""
    return b.lshr(b.mul(stream.pace, I64(size)), I64(6))


def _prefetch(b: ir.IRBuilder, stream: _Stream, step: ir.Value, size: int) -> None:
    """Ask for as many cache lines as a step of `size` bytes reads."""
    for line in range(0, size, stream.spacing):
        emit_prefetch(b, offset(b, offset(b, stream.ahead, b.mul(step, _paced(b, stream, size))), line))


def _nth(b: ir.IRBuilder, first: ir.Value, index: ir.Value, size: int) -> ir.Value:
    return offset(b, first, b.mul(index, I64(size)))
