"""Token embeddings, read out of panels, so that a tied table is in memory once."""

from slm_cli.decode.cpu.kernels.formats import PANEL, column_loader
from slm_cli.decode.cpu.kernels.simd import LANES, Bytes, Floats, Kernel, Words, as_bytes, store
from slm_cli.decode.cpu.kernels.squeeze import expand
from slm_cli.decode.cpu.layout import GROUP, GROUP_BYTES


def look_up(format: str) -> Kernel:
    squeezed, quantized, step = format == "bf12", format == "int8", PANEL * GROUP_BYTES[format]
    floats = "bf16" if squeezed or quantized else format
    read, column_bytes = column_loader(floats), PANEL * GROUP_BYTES[floats] // GROUP

    def kernel(
        part: int, parts: int, rows: int, scratch: Floats, scratch_stride: int, out: Floats, stride: int,
        tokens: Words, table: Bytes, width: int, shrink: Floats, centre: Floats,
        positions: Words, places: Floats, place_stride: int,
    ) -> None:  # fmt: skip
        """out[row] = table[token] + places[position]."""
        column = scratch + part * scratch_stride
        spare, groups = as_bytes(column + GROUP), (width + GROUP - 1) // GROUP
        for row in range(rows * part // parts, rows * (part + 1) // parts):
            panel, lane = divmod(tokens[row], PANEL)
            for group in range(groups):
                w = table + (panel * groups + group) * step
                if squeezed:
                    expand(w, spare, w + step)
                    w = spare
                for i in range(min(GROUP, width - group * GROUP)):
                    if i == 0 or not quantized:  # an int8 group's one column of floats is its scales
                        low, high = read(w + i * column_bytes)
                        store(column, low)
                        store(column + LANES, high)
                    value, channel = column[lane], group * GROUP + i
                    if quantized:
                        signed = (w[((1 + i // 2) * PANEL + lane) * 2 + i % 2] ^ 128) - 128
                        value = (value * signed + centre[channel]) * shrink[channel]
                    out[row * stride + channel] = value + places[positions[row] * place_stride + channel]

    return kernel
