"""From a checkpoint's matrices to panels (see `formats`). Here `rows` counts a matrix's rows."""

from typing import Any  # noqa: I001

from llvmlite import ir
from numba import types

from slm_cli.decode.cpu.kernels.formats import PANEL, column_loader, store_int8_pairs, store_scales
from slm_cli.decode.cpu.kernels.simd import (
    I16, I32, I64, LANES, Bytes, Floats, Kernel, Vector, absolute, as_floats, as_halves, ceil_div, fma,
    inline, maximum, primitive, read, splat, sqrt, store, write,
)  # fmt: skip
from slm_cli.decode.cpu.layout import GROUP, GROUP_BYTES


def _block_transposer(format: str) -> Any:
    """transpose(out, low, high, row_step): LANES columns of a panel, from LANES rows at each of two places.

    A perfect shuffle, done once for each bit of a row's number, turns rows into columns.
    """
    kind = ir.VectorType(I32 if format == "fp32" else I16, LANES)

    def zipped(b: ir.IRBuilder, first: ir.Value, second: ir.Value, lanes: range) -> ir.Value:
        order = [lane + side for lane in lanes for side in (0, LANES)]
        return b.shuffle_vector(first, second, ir.VectorType(I32, len(order))(order))

    def columns_of(b: ir.IRBuilder, source: ir.Value, row_step: ir.Value) -> list[ir.Value]:
        vectors = [read(b, b.gep(source, [b.mul(row_step, I64(row))]), kind) for row in range(LANES)]
        halves = range(LANES // 2), range(LANES // 2, LANES)
        for _ in range(LANES.bit_length() - 1):
            vectors = [
                zipped(b, vectors[i], vectors[i + LANES // 2], half) for i in halves[0] for half in halves
            ]
        return vectors

    def emit(b: ir.IRBuilder, out: ir.Value, low: ir.Value, high: ir.Value, row_step: ir.Value) -> None:
        pairs = zip(columns_of(b, low, row_step), columns_of(b, high, row_step), strict=True)
        for column, (first, second) in enumerate(pairs):
            target = b.gep(out, [I64(column * PANEL)])
            if format == "bf16":
                write(b, target, zipped(b, first, second, range(LANES)))
            else:
                write(b, target, first)
                write(b, b.gep(target, [I64(LANES)]), second)

    return primitive(types.void)(emit)


def to_panels(format: str) -> Kernel:
    paired, as_items = format == "bf16", as_floats if format == "fp32" else as_halves
    transpose = _block_transposer(format)

    def kernel(
        part: int, parts: int, rows: int, source: int, width: int, row_step: int, column_step: int,
        gates: int, target: int,
    ) -> None:  # fmt: skip
        """Copy a matrix with any strides into zeroed panels of the same format.

        If it starts with some `gates`, a panel has LANES of those and then the rows that they gate.
        """
        panels, padded_width = ceil_div(rows, PANEL), ceil_div(width, GROUP) * GROUP
        for panel in range(panels * part // parts, panels * (part + 1) // parts):
            # Where the panel is full and its rows are contiguous, whole vectors are transposed in registers.
            transposed = width // LANES * LANES if column_step == 1 and (panel + 1) * PANEL <= rows else 0
            low = as_items(source) + panel * (LANES if gates else PANEL) * row_step
            high = low + (gates if gates else LANES) * row_step
            for first in range(0, transposed, LANES):
                columns = as_items(target) + (panel * padded_width + first) * PANEL
                transpose(columns, low + first, high + first, row_step)
            for first in range(transposed, width, GROUP):
                for half in range(2):
                    top = panel * LANES if gates else panel * PANEL + half * LANES
                    for lane in range(min(LANES, (rows // 2 if gates else rows) - top)):
                        row = top + half * gates + lane
                        x = as_items(source) + (row * row_step + first * column_step)
                        place = 2 * lane + half if paired else half * LANES + lane
                        out = as_items(target) + ((panel * padded_width + first) * PANEL + place)
                        for i in range(min(GROUP, width - first)):
                            out[i * PANEL] = x[i * column_step]

    return kernel


def quantize(format: str) -> Kernel:
    read_column, read_scales = column_loader(format), column_loader("bf16")
    column_bytes = PANEL * GROUP_BYTES[format] // GROUP
    group_bytes = PANEL * GROUP_BYTES["int8"]

    @inline
    def column(x: Bytes, i: int, factors: Floats, offsets: Floats) -> tuple[Vector, Vector]:
        low, high = read_column(x + i * column_bytes)
        return fma(low, factors[i], -offsets[i]), fma(high, factors[i], -offsets[i])

    def kernel(
        part: int, parts: int, rows: int, source: Bytes, groups: int, factors: Floats, offsets: Floats,
        target: Bytes, gated: int, row_norms: Floats,
    ) -> None:  # fmt: skip
        """Round panels of `weight * factors[column] - offsets[column]` to int8, by each group's absmax.

        `row_norms` gets the norm of each row, or the geometric mean of a gate's and its value's.
        """
        panels = ceil_div(rows, PANEL)
        for panel in range(panels * part // parts, panels * (part + 1) // parts):
            low_squares = high_squares = splat(0.0)
            for group in range(groups):
                x = source + (panel * groups + group) * GROUP * column_bytes
                out = target + (panel * groups + group) * group_bytes
                scaling = factors + group * GROUP, offsets + group * GROUP
                low_peak = high_peak = splat(1e-30)
                for i in range(GROUP):
                    low, high = column(x, i, *scaling)
                    low_peak = maximum(low_peak, absolute(low))
                    high_peak = maximum(high_peak, absolute(high))
                    low_squares, high_squares = fma(low, low, low_squares), fma(high, high, high_squares)
                # Cutting a scale to bf16 takes off less than 1/128, which leaves the peak below 127.5.
                # A NaN or an infinity among the weights goes into the scale, by way of squares * 0.
                store_scales(
                    out, fma(low_squares, 0.0, low_peak / 126.5), fma(high_squares, 0.0, high_peak / 126.5)
                )
                low_scale, high_scale = read_scales(out)
                low_inverse, high_inverse = splat(1.0) / low_scale, splat(1.0) / high_scale
                for i in range(0, GROUP, 2):
                    low, high = column(x, i, *scaling)
                    next_low, next_high = column(x, i + 1, *scaling)
                    store_int8_pairs(out + (i + 2) * PANEL, low * low_inverse, next_low * low_inverse)
                    store_int8_pairs(out + (i + 3) * PANEL, high * high_inverse, next_high * high_inverse)
            if gated:
                store(row_norms + panel * LANES, sqrt(sqrt(low_squares) * sqrt(high_squares)))
            else:
                store(row_norms + panel * PANEL, sqrt(low_squares))
                store(row_norms + (panel * PANEL + LANES), sqrt(high_squares))

    return kernel
