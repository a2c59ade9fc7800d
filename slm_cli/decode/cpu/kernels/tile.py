"""The GEMM microkernel: a panel of weights times a few rows, with every accumulator in a register.

Matrices and attention both use it, for one token or for many. A lane owns one output and adds its
terms in a fixed order, so the result for a row is the same in a tile of any size.
"""

import itertools  # noqa: I001
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from slm_cli.decode.cpu.kernels.formats import PANEL, read_column, read_int8_pairs
from slm_cli.decode.cpu.kernels.simd import (
    FLOATS, I8, I16, I32, I64, INTS, LANES, REGISTERS, broadcast, call, emit_prefetch, has, multiply_add,
    inline, primitive, read, shuffle, write,
)  # fmt: skip
from slm_cli.decode.cpu.layout import GROUP, GROUP_BYTES, MAX_TILE

TILE = MAX_TILE if REGISTERS == 32 else 6
"""The most rows in a tile: two sums each, with registers left for the weights and an input."""

_MAX_STREAMS = min(4, GROUP // PANEL)  # a row of `out` has room for no more

_FEW_ROWS = 2  # too few accumulators to hide the FMA latency, so a tile runs two dependency chains
_PAIR_INSTRUCTION = {16: "avx512.pmaddw.d.512", 8: "avx2.pmadd.wd", 4: "sse2.pmadd.wd"}[LANES]


class _Stream(NamedTuple):
    """One panel's group of columns, by byte pointers."""

    weights: ir.Value
    ahead: ir.Value
    pace: ir.Value  # bytes to prefetch for every 64 that are read
    totals: list[ir.Value]


@inline
def streams_for(rows: int) -> int:
    """How many panels a multi-stream tile reads at once. Its sums take about half of the registers."""
    return min(_MAX_STREAMS, REGISTERS // 4 // rows)


def tile_for(format: str, multi_stream: bool = False) -> Any:
    """The microkernel for one format of weights.

    tile(count, out, accumulate, groups, weights, w_step, inputs, x_step, ahead, ahead_step, slowdown)

    It sets out[row, :PANEL] for `count` rows, at most TILE, or with `accumulate` adds to what is there.
    `out` and each group of the inputs are [row, GROUP]; inputs are int16 for int8 weights and floats
    otherwise. The steps are the bytes from one group to the next. Meanwhile it prefetches from `ahead`,
    at 1 / `slowdown` of the pace of reading.

    With `multi_stream` it multiplies `streams_for(count)` panels, which must be several, and puts their sums
    side by side in `out`. Two more arguments give the bytes between the panels' `weights`, and their `ahead`.
    """
    add_group = _add_int8_group if format == "int8" else _add_float_group

    def emit(
        b: ir.IRBuilder, count: ir.Value, out: ir.Value, accumulate: ir.Value, *operands: ir.Value
    ) -> None:
        groups, weights, weight_step, inputs, input_step, ahead, ahead_step, slowdown, *gaps = operands
        pace = b.zext(b.udiv(I32(64), b.trunc(slowdown, I32)), I64)
        # An unrolled copy for each count, so that sums stay in registers.
        for rows in range(1, TILE + 1):
            panels = streams_for.py_func(rows) if multi_stream else 1
            if multi_stream and panels < 2:
                break
            with b.if_then(b.icmp_signed("==", count, I64(rows))):
                totals = _accumulators(b, FLOATS, panels, rows)
                cells = [
                    (
                        totals[panel][2 * row + half],
                        _offset(b, out, 4 * (row * GROUP + panel * PANEL + half * LANES)),
                    )
                    for panel, row, half in itertools.product(range(panels), range(rows), range(2))
                ]
                with b.if_then(accumulate):
                    for total, cell in cells:
                        b.store(read(b, cell, FLOATS), total)
                with cgutils.for_range(b, groups) as loop:
                    starts = ((weights, weight_step), (inputs, input_step), (ahead, ahead_step))
                    w, x, a = (_offset(b, start, b.mul(loop.index, step)) for start, step in starts)
                    streams = [_Stream(w, a, pace, totals[0])]
                    for panel_totals in totals[1:]:
                        w, a = _offset(b, w, gaps[0]), _offset(b, a, gaps[1])
                        streams.append(_Stream(w, a, pace, panel_totals))
                    add_group(b, format, rows, x, streams)
                for total, cell in cells:
                    write(b, cell, b.load(total))

    return primitive(types.void)(emit)


def _add_float_group(
    b: ir.IRBuilder, format: str, rows: int, inputs: ir.Value, streams: list[_Stream]
) -> None:
    """Each half of the group is summed by itself, and then joins the total."""
    size, half = PANEL * GROUP_BYTES[format] // GROUP, GROUP // 2
    chains = 2 if rows * len(streams) <= _FEW_ROWS else 1
    with cgutils.for_range(b, I64(2 // chains)) as outer:
        first = b.mul(outer.index, I64(half))
        sums = [_accumulators(b, FLOATS, chains, rows) for _ in streams]
        with cgutils.for_range(b, I64(half)) as loop:
            column = b.add(first, loop.index)
            x = _offset(b, inputs, b.mul(column, I64(4)))
            for stream, stream_sums in zip(streams, sums, strict=True):
                _prefetch(b, stream, column, chains * size)
                w = _offset(b, stream.weights, b.mul(column, I64(size)))
                for chain, cells in enumerate(stream_sums):
                    weights = read_column(b, format, _offset(b, w, chain * half * size))
                    for row in range(rows):
                        address = _offset(b, x, 4 * (row * GROUP + chain * half))
                        value = broadcast(b, read(b, address, ir.FloatType()))
                        for weight, cell in zip(weights, cells[2 * row :], strict=False):
                            b.store(multiply_add(b, weight, value, b.load(cell)), cell)
        for stream, stream_sums in zip(streams, sums, strict=True):
            for cells in stream_sums:
                for total, cell in zip(stream.totals, cells, strict=True):
                    b.store(b.fadd(b.load(total), b.load(cell)), total)


def _add_int8_group(
    b: ir.IRBuilder, format: str, rows: int, inputs: ir.Value, streams: list[_Stream]
) -> None:
    """The group is summed exactly, in integers, and then scaled."""
    size = 2 * PANEL
    chains = 2 if rows * len(streams) <= _FEW_ROWS else 1
    sums = [_accumulators(b, INTS, chains, rows) for _ in streams]
    with cgutils.for_range(b, I64(GROUP // 2 // chains)) as loop:
        x = _offset(b, inputs, b.mul(loop.index, I64(chains * 4)))
        for stream, stream_sums in zip(streams, sums, strict=True):
            _prefetch(b, stream, loop.index, chains * size)
            w = _offset(b, stream.weights, b.mul(loop.index, I64(chains * size)))
            for chain, cells in enumerate(stream_sums):
                weights = read_int8_pairs(b, _offset(b, w, (1 + chain) * size))
                for row in range(rows):
                    pair = broadcast(b, read(b, _offset(b, x, 2 * row * GROUP + 4 * chain), I32))
                    for weight, cell in zip(weights, cells[2 * row :], strict=False):
                        products = _multiply_pairs(b, weight, b.bitcast(pair, weight.type))
                        b.store(b.add(b.load(cell), products), cell)
    for stream, stream_sums in zip(streams, sums, strict=True):
        _prefetch(b, stream, I64(GROUP // 2), size)  # the scales make a group one step longer
        scales = read_column(b, "bf16", stream.weights)
        for index, total in enumerate(stream.totals):
            exact = b.load(stream_sums[0][index])
            for cells in stream_sums[1:]:
                exact = b.add(exact, b.load(cells[index]))
            b.store(multiply_add(b, b.sitofp(exact, FLOATS), scales[index % 2], b.load(total)), total)


def _multiply_pairs(b: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    """x[2i] * y[2i] + x[2i + 1] * y[2i + 1]. With VNNI, LLVM fuses it with the addition that follows."""
    assert x.type.element == I16
    if has("sse2"):
        return call(b, f"llvm.x86.{_PAIR_INSTRUCTION}", INTS, x, y)
    wide = ir.VectorType(I32, PANEL)
    products = b.mul(b.sext(x, wide), b.sext(y, wide))
    return b.add(*(shuffle(b, products, range(first, PANEL, 2)) for first in (0, 1)))


def _accumulators(b: ir.IRBuilder, kind: ir.Type, chains: int, rows: int) -> list[list[ir.Value]]:
    """Zeroed variables, two a row for each chain."""
    return [[cgutils.alloca_once_value(b, kind(None)) for _ in range(2 * rows)] for _ in range(chains)]


def _prefetch(b: ir.IRBuilder, stream: _Stream, step: ir.Value, size: int) -> None:
    """Ask for as many cache lines as a step of `size` bytes reads."""
    pace = b.lshr(b.mul(stream.pace, I64(size)), I64(6))
    for line in range(0, size, 64):
        emit_prefetch(b, _offset(b, _offset(b, stream.ahead, b.mul(step, pace)), line))


def _offset(b: ir.IRBuilder, pointer: ir.Value, offset: ir.Value | int) -> ir.Value:
    return b.gep(b.bitcast(pointer, I8.as_pointer()), [I64(offset) if isinstance(offset, int) else offset])
