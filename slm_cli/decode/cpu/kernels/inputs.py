"""One group of a row's inputs, in the form that a tile multiplies by.

fp32 is the floats themselves. The integer formats are pairs, each of a value and the one half a group later,
and end in the group's scale. Between the two, int8 has the values from which its sums start (see `dot`).
"""

from collections.abc import Callable  # noqa: I001
from functools import cache

from llvmlite import ir
from numba import types

from slm_cli.decode.cpu.kernels.dot import (
    INT8_INPUT_NORM, INT16_INPUT_NORM, SEGMENTS, SUMS_IN_INT16, WEIGHT_BIAS,
)  # fmt: skip
from slm_cli.decode.cpu.kernels.hadamard import emit_rotation
from slm_cli.decode.cpu.kernels.simd import (
    I16, LANES, Bytes, Floats, broadcast, float_call, fold, halves, inline, larger, multiply_add, offset,
    primitive, read, rounded, shuffle, write,
)  # fmt: skip
from slm_cli.decode.cpu.layout import GROUP, INPUT_BYTES

_GROUP_OF_FLOATS = ir.VectorType(ir.FloatType(), GROUP)
_TINY = 1e-30  # keeps the scale of a group of zeros above zero
_SUMS = 2 * SEGMENTS  # the 16-bit sums of an int8 group; pairs that are so many apart meet in one
_BYTE_LIMIT = 127


def scale_offset(format: str) -> int:
    return INPUT_BYTES[format] - 4


@cache
def packer(format: str) -> Callable[[Bytes, int, Floats, int, int], None]:
    """pack(target, target_step, source, source_step, groups), with steps in bytes and in floats.

    A NaN in a group lives on in its scale. int8 leaves the source rotated.
    """
    emit_scale, emit_values = _EMITTERS[format]
    write_scale, write_values = primitive(types.void)(emit_scale), primitive(types.void)(emit_values)

    @inline
    def pack(target: Bytes, target_step: int, source: Floats, source_step: int, groups: int) -> None:
        # A scale is a long chain of dependent steps. In a loop of their own, those of many groups overlap.
        for group in range(groups):
            write_scale(target + group * target_step, source + group * source_step)
        for group in range(groups):
            write_values(target + group * target_step, source + group * source_step)

    return pack


def _copy(b: ir.IRBuilder, target: ir.Value, source: ir.Value) -> None:
    write(b, target, read(b, source, _GROUP_OF_FLOATS))


def _int16_scale(b: ir.IRBuilder, target: ir.Value, source: ir.Value) -> None:
    norm = float_call(b, "sqrt", _sum_of_squares(b, read(b, source, _GROUP_OF_FLOATS), 1))
    write(b, offset(b, target, scale_offset("int16")), b.fmul(norm, norm.type(1 / INT16_INPUT_NORM)))


def _int16_values(b: ir.IRBuilder, target: ir.Value, source: ir.Value) -> None:
    first, second = _quantize(b, target, source, "int16")
    write(b, target, b.or_(b.and_(first, first.type(0xFFFF)), b.shl(second, second.type(16))))


def _int8_scale(b: ir.IRBuilder, target: ir.Value, source: ir.Value) -> None:
    emit_rotation(b, source)
    group = read(b, source, _GROUP_OF_FLOATS)
    peaks = larger(b, *halves(b, float_call(b, "fabs", group)))
    if SUMS_IN_INT16:  # a pair's sum with any two unsigned bytes must fit, and so must a whole segment's
        peaks = fold(b, larger, larger(b, peaks, float_call(b, "fabs", b.fadd(*halves(b, group)))), _SUMS)
        norms = float_call(b, "sqrt", _sum_of_squares(b, group, _SUMS))
        peaks = larger(b, peaks, b.fmul(norms, norms.type(_BYTE_LIMIT / INT8_INPUT_NORM)))
    peak = larger(b, fold(b, larger, peaks), ir.VectorType(ir.FloatType(), 1)(_TINY))
    write(b, offset(b, target, scale_offset("int8")), b.fmul(peak, peak.type(1 / _BYTE_LIMIT)))


def _int8_values(b: ir.IRBuilder, target: ir.Value, source: ir.Value) -> None:
    first, second = _quantize(b, target, source, "int8")
    pairs = b.or_(b.and_(first, first.type(0xFF)), b.shl(second, second.type(8)))
    write(b, target, b.trunc(pairs, ir.VectorType(I16, pairs.type.count)))

    totals = fold(b, ir.IRBuilder.add, b.add(first, second), _SUMS if SUMS_IN_INT16 else 1)
    starts = b.mul(totals, totals.type(-WEIGHT_BIAS))
    if SUMS_IN_INT16:
        starts = b.trunc(starts, ir.VectorType(I16, _SUMS))
    write(b, offset(b, target, GROUP), starts)


_EMITTERS = {
    "fp32": (lambda b, target, source: None, _copy),
    "int16": (_int16_scale, _int16_values),
    "int8": (_int8_scale, _int8_values),
}


def _sum_of_squares(b: ir.IRBuilder, group: ir.Value, lanes: int) -> ir.Value:
    """For each of `lanes` lanes, the sum over the values that are so many apart."""
    width = max(lanes, LANES)
    sums = ir.VectorType(ir.FloatType(), width)(_TINY)
    for start in range(0, GROUP, width):
        piece = shuffle(b, group, range(start, start + width))
        sums = multiply_add(b, piece, piece, sums)
    return fold(b, ir.IRBuilder.fadd, sums, lanes)


def _quantize(b: ir.IRBuilder, target: ir.Value, source: ir.Value, format: str) -> tuple[ir.Value, ir.Value]:
    """The integers of the group's two halves, by the scale that is already in the target."""
    scale = read(b, offset(b, target, scale_offset(format)), ir.FloatType())
    inverse = broadcast(b, b.fdiv(scale.type(1.0), scale), GROUP)
    return halves(b, rounded(b, read(b, source, _GROUP_OF_FLOATS), inverse))
