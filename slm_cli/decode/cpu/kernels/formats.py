"""How weights lie in memory, and their conversion to and from vectors.

A matrix is cut into panels of PANEL rows. A panel is stored column by column, so that one column is
two vectors and a whole panel is one run of memory. Within a column:

- fp32 and fp16 have the rows in order;
- bf16 has rows r and r + LANES in one 32-bit lane, so that a shift and a mask widen them;
- int8 has a row's weights for two columns side by side, ready for a pairwise multiply-add.
  Each GROUP of columns follows its scales, which are laid out like a bf16 column;
- bf12 is bf16 compressed (see `bf12.py`).
"""

from typing import Any  # noqa: I001

from llvmlite import ir
from numba import types

from slm_cli.decode.cpu.kernels.simd import (
    ARM, FLOATS, I8, I16, I64, INTS, LANES, clamped, has, primitive, read, rounded, vector, write,
)  # fmt: skip

PANEL = 2 * LANES

_SHORTS, _HALVES = ir.VectorType(I16, LANES), ir.VectorType(ir.HalfType(), LANES)
_NATIVE_HALF = has("f16c") or ARM  # elsewhere LLVM would call a library that may be absent
_REBIAS = 2.0**112  # between the exponents of fp16 and fp32


def read_column(b: ir.IRBuilder, format: str, pointer: ir.Value) -> list[ir.Value]:
    """The two float vectors of a panel's column."""
    if format == "bf16":
        pairs = read(b, pointer, INTS)
        return [b.bitcast(bits, FLOATS) for bits in (b.shl(pairs, INTS(16)), b.and_(pairs, INTS(-1 << 16)))]
    if format == "fp32":
        return [read(b, b.gep(pointer, [I64(4 * lane)]), FLOATS) for lane in (0, LANES)]
    return [_widen(b, read(b, b.gep(pointer, [I64(2 * lane)]), _SHORTS)) for lane in (0, LANES)]


def column_loader(format: str) -> Any:
    def emit(b: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
        low, high = read_column(b, format, pointer)
        return b.insert_value(b.insert_value(ir.ArrayType(FLOATS, 2)(None), low, 0), high, 1)

    return primitive(types.UniTuple(vector, 2))(emit)


def _widen(b: ir.IRBuilder, halves: ir.Value) -> ir.Value:
    """fp16 to fp32. Without the instruction, shift the bits into place and rescale the exponent."""
    if _NATIVE_HALF:
        return b.fpext(b.bitcast(halves, _HALVES), FLOATS)
    bits = b.and_(b.shl(b.sext(halves, INTS), INTS(13)), INTS(0x8FFFFFFF))
    special = b.icmp_unsigned("==", b.and_(bits, INTS(31 << 23)), INTS(31 << 23))  # infinity or NaN
    return b.fmul(b.bitcast(b.select(special, b.or_(bits, INTS(255 << 23)), bits), FLOATS), FLOATS(_REBIAS))


@primitive(types.void)
def store_fp16(b: ir.IRBuilder, pointer: ir.Value, x: ir.Value) -> None:
    x = clamped(b, x, 65504.0)
    if _NATIVE_HALF:
        write(b, pointer, b.fptrunc(x, _HALVES))
    else:
        bits = b.add(b.bitcast(b.fmul(x, FLOATS(1 / _REBIAS)), INTS), INTS(1 << 12))
        sign = b.and_(b.lshr(bits, INTS(16)), INTS(0x8000))
        write(b, pointer, b.trunc(b.or_(b.lshr(bits, INTS(13)), sign), _SHORTS))


@primitive(types.void)
def store_int16(b: ir.IRBuilder, pointer: ir.Value, x: ir.Value) -> None:
    write(b, pointer, b.trunc(rounded(b, x), _SHORTS))


@primitive(types.void)
def store_int8_pairs(b: ir.IRBuilder, pointer: ir.Value, even: ir.Value, odd: ir.Value) -> None:
    pairs = b.or_(b.and_(rounded(b, even), INTS(0xFF)), b.shl(rounded(b, odd), INTS(8)))
    write(b, pointer, b.trunc(pairs, _SHORTS))


def read_int8_pairs(b: ir.IRBuilder, pointer: ir.Value) -> list[ir.Value]:
    """Two columns of a panel, as two vectors of 16-bit pairs."""
    narrow, wide = ir.VectorType(I8, PANEL), ir.VectorType(I16, PANEL)
    return [b.sext(read(b, b.gep(pointer, [I64(start)]), narrow), wide) for start in (0, PANEL)]


@primitive(types.void)
def store_scales(b: ir.IRBuilder, pointer: ir.Value, low: ir.Value, high: ir.Value) -> None:
    """Store a bf16 column, cutting off the low bits."""
    pairs = b.lshr(b.bitcast(low, INTS), INTS(16)), b.and_(b.bitcast(high, INTS), INTS(-1 << 16))
    write(b, pointer, b.or_(*pairs))
