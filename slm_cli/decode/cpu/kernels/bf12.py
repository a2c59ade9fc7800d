"""bf12: bf16 weights in 12 bits each, with no loss, because decoding is as fast as the weights are small.

Nearly all weights in one group of a panel lie within 15 binades of its largest. So a weight's low byte
is kept as it is, and its high byte becomes four bits: the sign, and three of the exponent above the group's
base. A header of one column holds that base, and lists the few outliers that lie below it.
"""

from typing import Any  # noqa: I001

from llvmlite import ir
from numba import types

from slm_cli.decode.cpu.kernels.formats import PANEL
from slm_cli.decode.cpu.kernels.simd import (
    I8, I16, I32, I64, Bytes, Kernel, Words, as_halves, call, ceil_div, inline, prefetch, primitive, read,
    write,
)  # fmt: skip
from slm_cli.decode.cpu.layout import GROUP

# Both types fill one register. Four columns become three: two of low bytes and one of high bits.
_COLUMN, _BYTES = ir.VectorType(I16, PANEL), ir.VectorType(I8, 2 * PANEL)
_KEPT_BITS = 0x87  # of a high byte: the sign, and the three lowest
_MAGNITUDE = 0x7FFF
_MAX_OUTLIERS = PANEL // 2 - 1  # a header is the base, a count, and pairs of place and weight
# The bytes of two columns, as indices into their low and then their high bytes, in x86's cheapest order.
_INTERLEAVE = [
    plane * 2 * PANEL + lane + 8 * column + byte
    for column in range(2)
    for lane in range(0, 2 * PANEL, 16)
    for byte in range(8)
    for plane in range(2)
]


def _column_pointers(b: ir.IRBuilder, first: ir.Value, count: int) -> list[ir.Value]:
    return [b.gep(first, [I64(index * PANEL)]) for index in range(count)]


def _permuted(b: ir.IRBuilder, x: ir.Value, y: ir.Value, order: list[int]) -> list[ir.Value]:
    halves = order[: 2 * PANEL], order[2 * PANEL :]
    return [b.shuffle_vector(x, y, ir.VectorType(I32, 2 * PANEL)(half)) for half in halves]


def _rotated(b: ir.IRBuilder, x: ir.Value, left: int) -> ir.Value:
    """Rotate each pair of bytes. Rotating by four moves the kept bits into the bits that are not kept."""
    x = b.bitcast(x, _COLUMN)
    return b.bitcast(b.or_(b.shl(x, _COLUMN(left)), b.lshr(x, _COLUMN(16 - left))), _BYTES)


def _broadcast_high_byte(b: ir.IRBuilder, base: ir.Value) -> ir.Value:
    byte = b.insert_element(_BYTES(None), b.trunc(b.lshr(base, I64(8)), I8), I32(0))
    return b.shuffle_vector(byte, byte, ir.VectorType(I32, 2 * PANEL)(None))


@primitive(types.void)
def _pack_four_columns(b: ir.IRBuilder, source: ir.Value, target: ir.Value, base: ir.Value) -> None:
    columns = [read(b, place, _BYTES) for place in _column_pointers(b, source, 4)]
    deinterleave = sorted(range(4 * PANEL), key=_INTERLEAVE.__getitem__)
    lows, highs = zip(*(_permuted(b, columns[i], columns[i + 1], deinterleave) for i in (0, 2)), strict=True)
    first, second = (b.and_(b.sub(high, _broadcast_high_byte(b, base)), _BYTES(_KEPT_BITS)) for high in highs)
    high_bits = b.or_(first, _rotated(b, second, 4))
    for place, value in zip(_column_pointers(b, target, 3), [*lows, high_bits], strict=True):
        write(b, place, value)


@primitive(types.void)
def _unpack_four_columns(b: ir.IRBuilder, source: ir.Value, target: ir.Value, base: ir.Value) -> None:
    *lows, bits = (read(b, place, _BYTES) for place in _column_pointers(b, source, 3))
    base_byte = _broadcast_high_byte(b, base)
    highs = [b.add(b.and_(x, _BYTES(_KEPT_BITS)), base_byte) for x in (bits, _rotated(b, bits, 12))]
    columns = _permuted(b, lows[0], highs[0], _INTERLEAVE) + _permuted(b, lows[1], highs[1], _INTERLEAVE)
    for place, column in zip(_column_pointers(b, target, 4), columns, strict=True):
        write(b, place, column)


def _magnitude_reduction(kind: str) -> Any:
    def emit(b: ir.IRBuilder, source: ir.Value) -> ir.Value:
        wide = ir.VectorType(I16, 4 * PANEL)
        magnitudes = b.and_(read(b, source, wide), wide(_MAGNITUDE))
        return b.zext(call(b, f"llvm.vector.reduce.{kind}.v{wide.count}i16", I16, magnitudes), I64)

    return primitive(types.int64)(emit)


_min_magnitude, _max_magnitude = (
    _magnitude_reduction("umin"),
    _magnitude_reduction("umax"),
)  # among four columns


def pack_bf12() -> Kernel:
    def kernel(
        part: int, parts: int, rows: int, source: Bytes, groups: int, target: Bytes, failed: Words
    ) -> None:  # fmt: skip
        """From bf16 panels. Sets `failed` if a group has more outliers than its header can list."""
        panels = ceil_div(rows, PANEL)
        for group in range(panels * part // parts * groups, panels * (part + 1) // parts * groups):
            x = as_halves(source) + group * GROUP * PANEL
            header = as_halves(target) + group * (1 + 3 * GROUP // 4) * PANEL
            peak = count = 0
            for i in range(0, GROUP * PANEL, 4 * PANEL):
                peak = max(peak, _max_magnitude(x + i))
            base = max(0, (peak >> 8) - 7) << 8
            for i in range(0, GROUP * PANEL, 4 * PANEL):
                _pack_four_columns(x + i, header + (PANEL + i // 4 * 3), base)
                if _min_magnitude(x + i) >= base:
                    continue
                for place in range(i, i + 4 * PANEL):
                    if x[place] & _MAGNITUDE < base:
                        if count == _MAX_OUTLIERS:
                            failed[0] = 1
                            return
                        count += 1
                        header[2 * count], header[2 * count + 1] = place, x[place]
            header[0], header[1] = base, count

    return kernel


@inline
def unpack_bf12(source: Bytes, target: Bytes, ahead: Bytes) -> None:
    """Restore one group to bf16, and meanwhile prefetch a third of a group from `ahead`."""
    header, out = as_halves(source), as_halves(target)
    base = header[0]
    prefetch(ahead + GROUP * PANEL // 2)
    for i in range(0, GROUP * PANEL // 4, PANEL):
        prefetch(ahead + 2 * i)
        _unpack_four_columns(header + (PANEL + 3 * i), out + 4 * i, base)
    for entry in range(1, header[1] + 1):
        out[header[2 * entry]] = header[2 * entry + 1]
