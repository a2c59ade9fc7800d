"""bf12: bf16 weights in 12 bits each, which become int16. It needs x86's byte instructions.

Decoding is as fast as the weights are small, and prefill is nearly twice as fast in int16 as in floats. So a
weight is its group's scale, a power of two, times an unsigned byte, times one of ±1, ±2 ... ±64, which four
bits name. That is exact for weights within about 1/100 of their group's largest, and within 1/16,000 of the
largest for the rest.

Two steps take three vectors. The first two have a step's bytes, as the low and high rows of its first column
and then of its second. The third has their codes, the first step's in the low half of each byte.
"""

from llvmlite import ir  # noqa: I001
from numba import types

from slm_cli.decode.cpu.kernels.dot import INT16_WEIGHT_NORM, look_up_bytes, multiply_byte_pairs
from slm_cli.decode.cpu.kernels.formats import (
    COLUMN_BYTES, PAIRS, PANEL, STEP_BYTES, column_loader, read_column, store_scales,
)  # fmt: skip
from slm_cli.decode.cpu.kernels.simd import (
    FLOATS, INTS, LANES, Bytes, Kernel, Vector, absolute, as_floats, ceil_div, float_call, fma, inline,
    larger, maximum, offset, primitive, read, rounded, splat, sqrt, store, vector, write,
)  # fmt: skip
from slm_cli.decode.cpu.layout import GROUP, GROUP_BYTES

TWO_STEPS_BYTES = 3 * 4 * LANES

_MULTIPLIERS = [sign * 2**power for sign in (1, -1) for power in (0, 1, 2, 3, 4, 5, 6, 6)]
_LIMIT = 2**14  # no byte times a multiplier reaches this
_EXPONENT_BITS = 0x7F800000
_COLUMN, _GROUP = COLUMN_BYTES["bf16"], PANEL * GROUP_BYTES["bf12"]
_INT16_SCALES, _INT16_GROUP = COLUMN_BYTES["fp32"], PANEL * GROUP_BYTES["int16"]

_load_column = column_loader("bf16")


def read_bf12_step(b: ir.IRBuilder, pointer: ir.Value, step: int) -> list[ir.Value]:
    """The first or the second of two steps, as two vectors of int16 pairs."""
    magnitudes, codes = (read(b, offset(b, pointer, 4 * LANES * index), INTS) for index in (step, 2))
    multipliers = look_up_bytes(b, _MULTIPLIERS, b.and_(b.lshr(codes, INTS(4 * step)), INTS(0x0F0F0F0F)))
    masks = 0x00FF00FF, 0xFF00FF00
    return [multiply_byte_pairs(b, b.and_(magnitudes, INTS(mask)), multipliers) for mask in masks]


@primitive(types.void)
def _unpack_two_steps(b: ir.IRBuilder, source: ir.Value, target: ir.Value) -> None:
    for index, pairs in enumerate(read_bf12_step(b, source, 0) + read_bf12_step(b, source, 1)):
        write(b, offset(b, target, 4 * LANES * index), pairs)


@inline
def unpack_bf12(source: Bytes, target: Bytes, groups: int) -> None:
    """Groups of a panel, from bf12 to int16."""
    for group in range(groups):
        packed, unpacked = source + group * _GROUP, target + group * _INT16_GROUP
        low_scales, high_scales = _load_column(packed)
        store(as_floats(unpacked), low_scales)
        store(as_floats(unpacked) + LANES, high_scales)
        for index in range(PAIRS // 2):
            _unpack_two_steps(
                packed + (_COLUMN + index * TWO_STEPS_BYTES),
                unpacked + (_INT16_SCALES + 2 * index * STEP_BYTES),
            )


@primitive(vector)
def _power_of_two_below(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return b.bitcast(b.and_(b.bitcast(x, INTS), INTS(_EXPONENT_BITS)), FLOATS)


def _encode(b: ir.IRBuilder, weights: ir.Value, inverse_scales: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Bytes and codes. The multiplier is the power of two that brings a weight into 128..255, or else 1."""
    size = b.fmul(float_call(b, "fabs", weights), inverse_scales)
    exponent_of_128, exponent_of_1 = INTS(127 + 7), INTS(127)
    power = b.sub(b.lshr(b.bitcast(larger(b, size, FLOATS(128.0)), INTS), INTS(23)), exponent_of_128)
    inverse_multiplier = b.bitcast(b.shl(b.sub(exponent_of_1, power), INTS(23)), FLOATS)
    sign = b.and_(b.lshr(b.bitcast(weights, INTS), INTS(28)), INTS(8))
    return b.and_(rounded(b, size, inverse_multiplier), INTS(0xFF)), b.or_(b.and_(power, INTS(7)), sign)


@primitive(types.void)
def _pack_two_steps(b: ir.IRBuilder, source: ir.Value, target: ir.Value, *inverse_scales: ir.Value) -> None:
    all_codes = INTS(0)
    for step in range(2):
        all_magnitudes = INTS(0)
        for member in range(2):
            column = read_column(b, "bf16", offset(b, source, (step + member * PAIRS) * _COLUMN))
            for half in range(2):
                magnitudes, codes = _encode(b, column[half], inverse_scales[half])
                shift = 8 * (2 * member + half)
                all_magnitudes = b.or_(all_magnitudes, b.shl(magnitudes, INTS(shift)))
                all_codes = b.or_(all_codes, b.shl(codes, INTS(shift + 4 * step)))
        write(b, offset(b, target, 4 * LANES * step), all_magnitudes)
    write(b, offset(b, target, 8 * LANES), all_codes)


@inline
def _scale(peak: Vector, squares: Vector) -> Vector:
    """The smallest that keeps both the weights and their norm within their limits. NaN if any is."""
    size = maximum(sqrt(squares) * (_LIMIT / INT16_WEIGHT_NORM), peak)
    return fma(squares, 0.0, _power_of_two_below(size) * (2 / _LIMIT))


def pack_bf12() -> Kernel:
    def kernel(part: int, parts: int, rows: int, source: Bytes, groups: int, target: Bytes) -> None:
        """From bf16 panels."""
        panels = ceil_div(rows, PANEL)
        for group in range(panels * part // parts * groups, panels * (part + 1) // parts * groups):
            x, out = source + group * GROUP * _COLUMN, target + group * _GROUP
            low_peak = high_peak = splat(1e-30)
            low_squares = high_squares = splat(0.0)
            for column in range(GROUP):
                low, high = _load_column(x + column * _COLUMN)
                low_peak, high_peak = maximum(low_peak, absolute(low)), maximum(high_peak, absolute(high))
                low_squares, high_squares = fma(low, low, low_squares), fma(high, high, high_squares)
            low_scale, high_scale = _scale(low_peak, low_squares), _scale(high_peak, high_squares)
            store_scales(out, low_scale, high_scale)
            low_inverse, high_inverse = splat(1.0) / low_scale, splat(1.0) / high_scale
            for index in range(PAIRS // 2):
                place = out + (_COLUMN + index * TWO_STEPS_BYTES)
                _pack_two_steps(x + 2 * index * _COLUMN, place, low_inverse, high_inverse)

    return kernel
