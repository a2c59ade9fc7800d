"""From a checkpoint's matrices to panels (see `formats`). Here `rows` counts a matrix's rows."""

from slm_cli.decode.cpu.kernels.formats import PANEL, column_loader, store_int8_pairs, store_scales
from slm_cli.decode.cpu.kernels.simd import (
    LANES, Bytes, Floats, Halves, Kernel, absolute, at_least, fma, splat,
)  # fmt: skip
from slm_cli.decode.cpu.layout import GROUP, GROUP_BYTES


def arrange(format: str) -> Kernel:
    paired = format == "bf16"
    Items = Floats if format == "fp32" else Halves

    def kernel(
        part: int, parts: int, rows: int, source: Items, width: int, row_step: int, column_step: int,  # type: ignore[valid-type]
        target: Items,  # type: ignore[valid-type]
    ) -> None:  # fmt: skip
        """Copy a matrix with any strides into zeroed panels of the same format."""
        panels, whole = (rows + PANEL - 1) // PANEL, (width + GROUP - 1) // GROUP * GROUP
        for panel in range(panels * part // parts, panels * (part + 1) // parts):
            for first in range(0, width, GROUP):
                for lane in range(min(PANEL, rows - panel * PANEL)):
                    place = lane % LANES * 2 + lane // LANES if paired else lane
                    x = source + ((panel * PANEL + lane) * row_step + first * column_step)
                    out = target + ((panel * whole + first) * PANEL + place)
                    for i in range(min(GROUP, width - first)):
                        out[i * PANEL] = x[i * column_step]

    return kernel


def quantize(format: str) -> Kernel:
    column, scales = column_loader(format), column_loader("bf16")
    size = PANEL * GROUP_BYTES[format] // GROUP
    step = PANEL * GROUP_BYTES["int8"]

    def kernel(part: int, parts: int, rows: int, source: Bytes, groups: int, target: Bytes) -> None:
        """Round panels of floats to int8."""
        panels = (rows + PANEL - 1) // PANEL
        for group in range(panels * part // parts * groups, panels * (part + 1) // parts * groups):
            x, out = source + group * GROUP * size, target + group * step
            low_peak = high_peak = splat(1e-30)
            broken = splat(0.0)
            for i in range(GROUP):
                low, high = column(x + i * size)
                low_peak, high_peak = at_least(low_peak, absolute(low)), at_least(high_peak, absolute(high))
                broken = broken + (low + high)
            # Cutting a scale to bf16 takes off less than 1/128, which leaves the peak below 127.5.
            # A NaN or an infinity among the weights goes into the scale.
            store_scales(out, fma(broken, 0.0, low_peak / 126.5), high_peak / 126.5)
            low_scale, high_scale = scales(out)
            low_scale, high_scale = splat(1.0) / low_scale, splat(1.0) / high_scale
            for i in range(0, GROUP, 2):
                low, high = column(x + i * size)
                next_low, next_high = column(x + (i + 1) * size)
                store_int8_pairs(out + (i + 2) * PANEL, low * low_scale, next_low * low_scale)
                store_int8_pairs(out + (i + 3) * PANEL, high * high_scale, next_high * high_scale)

    return kernel
