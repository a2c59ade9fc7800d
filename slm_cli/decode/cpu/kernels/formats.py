"""How weights lie in memory, and their conversion to vectors.

A matrix is cut into panels of PANEL rows. A panel is stored column by column, so that one column is
two vectors and a whole panel is one run of memory. Within a column:

- fp32 and fp16 have the rows in order;
- bf16 has rows r and r + LANES in one 32-bit lane, so that a shift and a mask widen them;
- the integer formats put all the weights that one dot instruction takes side by side in a lane.

Integer formats have a scale for each row and GROUP of columns, which comes before the group. A pair is a
column and the one half a group later, since inputs are cheap to pack that way (see `inputs`).

- int16 has a pair in each lane, and its scales are an fp32 column;
- int8 has two pairs in each lane, and its scales are a bf16 column;
- bf12 is int16 compressed (see `bf12`).
"""

from typing import Any  # noqa: I001

from llvmlite import ir
from numba import types

from slm_cli.decode.cpu.kernels.simd import (
    ARM, FLOATS, I16, I64, INTS, LANES, has, primitive, read, vector, write,
)  # fmt: skip
from slm_cli.decode.cpu.layout import GROUP

PANEL = 2 * LANES
PAIRS = GROUP // 2
COLUMN_BYTES = {"fp32": 4 * PANEL, "bf16": 2 * PANEL, "fp16": 2 * PANEL}
SCALE_FORMATS = {"int16": "fp32", "int8": "bf16", "bf12": "bf16"}
STEP_BYTES = 8 * LANES
"""Two vectors of integers: what one step of an integer tile reads."""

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
def store_scales(b: ir.IRBuilder, pointer: ir.Value, low: ir.Value, high: ir.Value) -> None:
    """Store a bf16 column, cutting off the low bits."""
    pairs = b.lshr(b.bitcast(low, INTS), INTS(16)), b.and_(b.bitcast(high, INTS), INTS(-1 << 16))
    write(b, pointer, b.or_(*pairs))
