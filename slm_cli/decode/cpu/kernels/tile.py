"""The GEMM microkernel: a panel of weights times a few rows, with every accumulator in a register.

Matrices and attention both use it, for one token or for many. A lane owns one output and adds its
terms in a fixed order, so the result for a row is the same in a tile of any size.
"""

from typing import Any, NamedTuple  # noqa: I001

from llvmlite import ir
from numba import types
from numba.core import cgutils

from slm_cli.decode.cpu.kernels.formats import PANEL, read_column, read_int8_pairs
from slm_cli.decode.cpu.kernels.simd import (
    FLOATS, I8, I16, I32, I64, INTS, LANES, REGISTERS, broadcast, call, emit_prefetch, has, multiply_add,
    primitive, read, shuffle, write,
)  # fmt: skip
from slm_cli.decode.cpu.layout import GROUP, GROUP_BYTES, MAX_TILE

TILE = MAX_TILE if REGISTERS == 32 else 6
"""The most rows in a tile: two sums each, with registers left for the weights and an input."""

_FEW_ROWS = 2  # too few accumulators to hide the FMA latency, so a tile runs two dependency chains
_PAIR_INSTRUCTION = {16: "avx512.pmaddw.d.512", 8: "avx2.pmadd.wd", 4: "sse2.pmadd.wd"}[LANES]


class _Group(NamedTuple):
    """Byte pointers for one group of columns."""

    weights: ir.Value
    inputs: ir.Value
    ahead: ir.Value
    pace: ir.Value  # bytes to prefetch for every 64 that are read


def tile_for(format: str) -> Any:
    """The microkernel for one format of weights.

    tile(count, out, accumulate, groups, weights, w_step, inputs, x_step, ahead, ahead_step, slowdown)

    It sets out[row, :PANEL] for `count` rows, at most TILE, or with `accumulate` adds to what is there.
    `out` and each group of the inputs are [row, GROUP]; inputs are int16 for int8 weights and floats
    otherwise. The steps are the bytes from one group to the next. Meanwhile it prefetches from `ahead`,
    at 1 / `slowdown` of the pace of reading.
    """
    add_group = _add_int8_group if format == "int8" else _add_float_group

    def emit(
        b: ir.IRBuilder, count: ir.Value, out: ir.Value, accumulate: ir.Value, *operands: ir.Value
    ) -> None:
        groups, weights, weight_step, inputs, input_step, ahead, ahead_step, slowdown = operands
        pace = b.udiv(I32(64), b.trunc(slowdown, I32))
        for rows in range(1, TILE + 1):  # an unrolled copy for each count, so that sums stay in registers
            with b.if_then(b.icmp_signed("==", count, I64(rows))):
                (totals,) = _accumulators(b, FLOATS, 1, rows)
                places = [row * GROUP + lane for row in range(rows) for lane in (0, LANES)]
                cells = [_offset(b, out, 4 * place) for place in places]
                with b.if_then(accumulate):
                    for total, cell in zip(totals, cells, strict=True):
                        b.store(read(b, cell, FLOATS), total)
                with cgutils.for_range(b, groups) as loop:
                    starts = ((weights, weight_step), (inputs, input_step), (ahead, ahead_step))
                    w, x, a = (_offset(b, start, b.mul(loop.index, step)) for start, step in starts)
                    add_group(b, format, rows, _Group(w, x, a, b.zext(pace, I64)), totals)
                for total, cell in zip(totals, cells, strict=True):
                    write(b, cell, b.load(total))

    return primitive(types.void)(emit)


def _add_float_group(b: ir.IRBuilder, format: str, rows: int, group: _Group, totals: list[ir.Value]) -> None:
    """Each half of the group is summed by itself, and then joins the total."""
    size, half = PANEL * GROUP_BYTES[format] // GROUP, GROUP // 2
    chains = 2 if rows <= _FEW_ROWS else 1
    with cgutils.for_range(b, I64(2 // chains)) as outer:
        first = b.mul(outer.index, I64(half))
        sums = _accumulators(b, FLOATS, chains, rows)
        with cgutils.for_range(b, I64(half)) as loop:
            column = b.add(first, loop.index)
            _prefetch(b, group, column, chains * size)
            w = _offset(b, group.weights, b.mul(column, I64(size)))
            x = _offset(b, group.inputs, b.mul(column, I64(4)))
            for chain, cells in enumerate(sums):
                weights = read_column(b, format, _offset(b, w, chain * half * size))
                for row in range(rows):
                    address = _offset(b, x, 4 * (row * GROUP + chain * half))
                    value = broadcast(b, read(b, address, ir.FloatType()))
                    for weight, cell in zip(weights, cells[2 * row :], strict=False):
                        b.store(multiply_add(b, weight, value, b.load(cell)), cell)
        for cells in sums:
            for total, cell in zip(totals, cells, strict=True):
                b.store(b.fadd(b.load(total), b.load(cell)), total)


def _add_int8_group(b: ir.IRBuilder, format: str, rows: int, group: _Group, totals: list[ir.Value]) -> None:
    """The group is summed exactly, in integers, and then scaled."""
    size = 2 * PANEL
    chains = 2 if rows <= _FEW_ROWS else 1
    sums = _accumulators(b, INTS, chains, rows)
    steps = GROUP // 2 // chains
    with cgutils.for_range(b, I64(steps)) as loop:
        _prefetch(b, group, loop.index, chains * size)
        w = _offset(b, group.weights, b.mul(loop.index, I64(chains * size)))
        x = _offset(b, group.inputs, b.mul(loop.index, I64(chains * 4)))
        for chain, cells in enumerate(sums):
            weights = read_int8_pairs(b, _offset(b, w, (1 + chain) * size))
            for row in range(rows):
                pair = broadcast(b, read(b, _offset(b, x, 2 * row * GROUP + 4 * chain), I32))
                for weight, cell in zip(weights, cells[2 * row :], strict=False):
                    products = _multiply_pairs(b, weight, b.bitcast(pair, weight.type))
                    b.store(b.add(b.load(cell), products), cell)
    _prefetch(b, group, I64(GROUP // 2), size)  # the scales make a group one step longer
    scales = read_column(b, "bf16", group.weights)
    for index, total in enumerate(totals):
        exact = b.load(sums[0][index])
        for cells in sums[1:]:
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


def _prefetch(b: ir.IRBuilder, group: _Group, step: ir.Value, size: int) -> None:
    """Ask for as many cache lines as a step of `size` bytes reads."""
    pace = b.lshr(b.mul(group.pace, I64(size)), I64(6))
    for line in range(0, size, 64):
        emit_prefetch(b, _offset(b, _offset(b, group.ahead, b.mul(step, pace)), line))


def _offset(b: ir.IRBuilder, pointer: ir.Value, offset: ir.Value | int) -> ir.Value:
    return b.gep(b.bitcast(pointer, I8.as_pointer()), [I64(offset) if isinstance(offset, int) else offset])
