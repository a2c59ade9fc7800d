"""From a checkpoint's matrices to panels (see `formats`). Here `rows` counts a matrix's rows."""

from slm_cli.decode.cpu.kernels.formats import PANEL, column_loader, store_int8_pairs, store_scales  # noqa: I001
from slm_cli.decode.cpu.kernels.simd import (
    LANES, Bytes, Floats, Kernel, Vector, absolute, as_floats, as_halves, at_least, fma, inline, splat,
    sqrt, store,
)  # fmt: skip
from slm_cli.decode.cpu.layout import GROUP, GROUP_BYTES


def arrange(format: str) -> Kernel:
    paired, as_items = format == "bf16", as_floats if format == "fp32" else as_halves

    def kernel(
        part: int, parts: int, rows: int, source: int, width: int, row_step: int, column_step: int,
        gates: int, target: int,
    ) -> None:  # fmt: skip
        """Copy a matrix with any strides into zeroed panels of the same format.

        If it starts with some `gates`, a panel has LANES of those and then the rows that they gate.
        """
        panels, whole = (rows + PANEL - 1) // PANEL, (width + GROUP - 1) // GROUP * GROUP
        for panel in range(panels * part // parts, panels * (part + 1) // parts):
            for first in range(0, width, GROUP):
                for half in range(2):
                    top = panel * LANES if gates else panel * PANEL + half * LANES
                    for lane in range(min(LANES, (rows // 2 if gates else rows) - top)):
                        x = as_items(source) + ((top + half * gates + lane) * row_step + first * column_step)
                        place = 2 * lane + half if paired else half * LANES + lane
                        out = as_items(target) + ((panel * whole + first) * PANEL + place)
                        for i in range(min(GROUP, width - first)):
                            out[i * PANEL] = x[i * column_step]

    return kernel


def quantize(format: str) -> Kernel:
    read, read_scales = column_loader(format), column_loader("bf16")
    size = PANEL * GROUP_BYTES[format] // GROUP
    step = PANEL * GROUP_BYTES["int8"]

    @inline
    def column(x: Bytes, i: int, factors: Floats, centre: Floats) -> tuple[Vector, Vector]:
        low, high = read(x + i * size)
        return fma(low, factors[i], -centre[i]), fma(high, factors[i], -centre[i])

    def kernel(
        part: int, parts: int, rows: int, source: Bytes, groups: int, factors: Floats, centre: Floats,
        target: Bytes, gated: int, lengths: Floats,
    ) -> None:  # fmt: skip
        """Round panels of `weight * factors[column] - centre[column]` to int8.

        `lengths` gets the length of each row, or the geometric mean of a gate's and its value's.
        """
        panels = (rows + PANEL - 1) // PANEL
        for panel in range(panels * part // parts, panels * (part + 1) // parts):
            low_squares = high_squares = splat(0.0)
            for group in range(groups):
                x, out = (
                    source + (panel * groups + group) * GROUP * size,
                    target + (panel * groups + group) * step,
                )
                f, c = factors + group * GROUP, centre + group * GROUP
                low_peak = high_peak = splat(1e-30)
                for i in range(GROUP):
                    low, high = column(x, i, f, c)
                    low_peak, high_peak = (
                        at_least(low_peak, absolute(low)),
                        at_least(high_peak, absolute(high)),
                    )
                    low_squares, high_squares = fma(low, low, low_squares), fma(high, high, high_squares)
                # Cutting a scale to bf16 takes off less than 1/128, which leaves the peak below 127.5.
                # A NaN or an infinity among the weights goes into the scale.
                store_scales(
                    out, fma(low_squares, 0.0, low_peak / 126.5), fma(high_squares, 0.0, high_peak / 126.5)
                )
                low_scale, high_scale = read_scales(out)
                low_scale, high_scale = splat(1.0) / low_scale, splat(1.0) / high_scale
                for i in range(0, GROUP, 2):
                    (low, high), (next_low, next_high) = column(x, i, f, c), column(x, i + 1, f, c)
                    store_int8_pairs(out + (i + 2) * PANEL, low * low_scale, next_low * low_scale)
                    store_int8_pairs(out + (i + 3) * PANEL, high * high_scale, next_high * high_scale)
            if gated:
                store(lengths + panel * LANES, sqrt(sqrt(low_squares) * sqrt(high_squares)))
            else:
                store(lengths + panel * PANEL, sqrt(low_squares))
                store(lengths + (panel * PANEL + LANES), sqrt(high_squares))

    return kernel
