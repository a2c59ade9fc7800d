"""int8 weights: scaled by column, rotated (see `hadamard`), and rounded with a scale for each row and group.

A step has two neighbouring pairs of columns. The steps are stored segment by segment (see `dot`), and a
segment has every SEGMENTS-th of them, because inputs are cheap to measure that way.
"""

from llvmlite import ir  # noqa: I001
from numba import types

from slm_cli.decode.cpu.kernels.dot import INT8_WEIGHT_NORM, SEGMENTS, SUMS_IN_INT16, WEIGHT_BIAS
from slm_cli.decode.cpu.kernels.formats import (
    COLUMN_BYTES, PAIRS, PANEL, STEP_BYTES, column_loader, store_scales,
)  # fmt: skip
from slm_cli.decode.cpu.kernels.hadamard import rotate_lanes
from slm_cli.decode.cpu.kernels.simd import (
    FLOATS, INTS, LANES, Bytes, Floats, Kernel, Vector, absolute, ceil_div, fma, inline, load, maximum,
    offset, primitive, read, rounded, splat, sqrt, stack_vectors, store, write,
)  # fmt: skip
from slm_cli.decode.cpu.layout import GROUP, GROUP_BYTES

STEPS = GROUP // 4
SEGMENT_STEPS = STEPS // SEGMENTS

_SCALES_BYTES, _GROUP_BYTES = COLUMN_BYTES["bf16"], PANEL * GROUP_BYTES["int8"]
_ROUND_UP = 1 + 1 / 128  # cutting a scale to bf16 takes off less than this adds

_load_scales = column_loader("bf16")


@inline
def _step_offset(step: int) -> int:
    index, segment = divmod(step, SEGMENTS)
    return _SCALES_BYTES + (segment * SEGMENT_STEPS + index) * STEP_BYTES


@inline
def int8_weight(group: Bytes, row: int, column: int) -> int:
    """One weight of a panel's group, without its scale."""
    member, pair = divmod(column, PAIRS)
    byte = group[_step_offset(pair // 2) + 4 * row + 2 * (pair % 2) + member]
    return (byte ^ WEIGHT_BIAS ^ 128) - 128  # without the bias, this is sign extension


@primitive(types.CPointer(types.float32))
def _stack_vectors(b: ir.IRBuilder) -> ir.Value:
    """Room on the stack for GROUP vectors."""
    return b.bitcast(stack_vectors(b, FLOATS, GROUP)[0], ir.FloatType().as_pointer())


@primitive(types.void)
def _store_quads(b: ir.IRBuilder, target: ir.Value, columns: ir.Value, inverse_scale: ir.Value) -> None:
    """Round the first two vectors at `columns`, and their partners, into the four bytes of each lane."""
    quads = INTS(WEIGHT_BIAS * 0x01010101)
    for byte, column in enumerate((0, PAIRS, 1, PAIRS + 1)):
        weights = rounded(b, read(b, offset(b, columns, 4 * LANES * column), FLOATS), inverse_scale)
        quads = b.xor(quads, b.shl(b.and_(weights, INTS(0xFF)), INTS(8 * byte)))
    write(b, target, quads)


@inline
def _measure(columns: Floats) -> tuple[Vector, Vector]:
    """Each lane's scale and sum of squares. A NaN or an infinity goes into the scale, as squares * 0."""
    peak = largest_squares = splat(1e-30)
    all_squares = splat(0.0)
    for first in range(2 * SEGMENTS):  # the eight weights that meet in one 16-bit sum
        squares = own_peak = splat(0.0)
        for column in range(first, GROUP, 2 * SEGMENTS):
            weights = load(columns + column * LANES)
            squares, own_peak = fma(weights, weights, squares), maximum(own_peak, absolute(weights))
        peak, largest_squares = maximum(peak, own_peak), maximum(largest_squares, squares)
        all_squares = all_squares + squares
    scale = peak * (_ROUND_UP / 127.4)
    if SUMS_IN_INT16:
        scale = maximum(scale, sqrt(largest_squares) * (_ROUND_UP / INT8_WEIGHT_NORM))
    return fma(all_squares, 0.0, scale), all_squares


def quantize(format: str) -> Kernel:
    load_column, column_bytes = column_loader(format), COLUMN_BYTES[format]

    def kernel(
        part: int, parts: int, rows: int, source: Bytes, groups: int, factors: Floats, offsets: Floats,
        target: Bytes, gated: int, row_norms: Floats,
    ) -> None:  # fmt: skip
        """From panels of floats, to `weight * factors[column] - offsets[column]` in int8.

        `row_norms` gets a multiple of each row's norm, or of the geometric mean of a gate's and its value's.
        """
        panels, lows, highs = ceil_div(rows, PANEL), _stack_vectors(), _stack_vectors()
        for panel in range(panels * part // parts, panels * (part + 1) // parts):
            low_squares = high_squares = splat(0.0)
            for group in range(groups):
                x = source + (panel * groups + group) * GROUP * column_bytes
                out = target + (panel * groups + group) * _GROUP_BYTES
                for i in range(GROUP):
                    low, high = load_column(x + i * column_bytes)
                    factor, shift = factors[group * GROUP + i], -offsets[group * GROUP + i]
                    store(lows + i * LANES, fma(low, factor, shift))
                    store(highs + i * LANES, fma(high, factor, shift))
                rotate_lanes(lows)
                rotate_lanes(highs)
                (low_scale, low), (high_scale, high) = _measure(lows), _measure(highs)
                low_squares, high_squares = low_squares + low, high_squares + high
                # The stored scales also undo the growth from rotating both weights and inputs.
                store_scales(out, low_scale * (1 / GROUP), high_scale * (1 / GROUP))
                low_scale, high_scale = _load_scales(out)
                low_inverse, high_inverse = splat(1 / GROUP) / low_scale, splat(1 / GROUP) / high_scale
                for step in range(STEPS):
                    place = out + _step_offset(step)
                    _store_quads(place, lows + 2 * step * LANES, low_inverse)
                    _store_quads(place + 4 * LANES, highs + 2 * step * LANES, high_inverse)
            if gated:
                store(row_norms + panel * LANES, sqrt(sqrt(low_squares) * sqrt(high_squares)))
            else:
                store(row_norms + panel * PANEL, sqrt(low_squares))
                store(row_norms + (panel * PANEL + LANES), sqrt(high_squares))

    return kernel
