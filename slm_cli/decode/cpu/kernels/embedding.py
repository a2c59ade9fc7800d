"""Token embeddings, read out of panels, so that a tied table is in memory once."""

from slm_cli.decode.cpu.kernels.bf12 import unpack_bf12
from slm_cli.decode.cpu.kernels.formats import PANEL, column_loader
from slm_cli.decode.cpu.kernels.rowwise import normalize
from slm_cli.decode.cpu.kernels.simd import (
    LANES,
    Bytes,
    Floats,
    Kernel,
    Words,
    as_bytes,
    ceil_div,
    load,
    store,
    store_first,
)
from slm_cli.decode.cpu.layout import GROUP, GROUP_BYTES, NormKind


def look_up(format: str) -> Kernel:
    is_bf12, is_int8 = format == "bf12", format == "int8"
    group_bytes = PANEL * GROUP_BYTES[format]
    float_format = "bf16" if is_bf12 or is_int8 else format
    read_column, column_bytes = column_loader(float_format), PANEL * GROUP_BYTES[float_format] // GROUP

    def kernel(
        part: int, parts: int, rows: int, scratch: Floats, scratch_stride: int, out: Floats, stride: int,
        tokens: Words, table: Bytes, width: int, inv_factors: Floats, offsets: Floats, scale: Floats,
        positions: Words, position_table: Floats, position_stride: int,
    ) -> None:  # fmt: skip
        """out[row] = scale * table[token] + position_table[position]."""
        column = scratch + part * scratch_stride
        unpacked, groups = as_bytes(column + GROUP), ceil_div(width, GROUP)
        for row in range(rows * part // parts, rows * (part + 1) // parts):
            panel, lane = divmod(tokens[row], PANEL)
            position_row = position_table + positions[row] * position_stride
            for group in range(groups):
                w = table + (panel * groups + group) * group_bytes
                if is_bf12:
                    unpack_bf12(w, unpacked, w + group_bytes)
                    w = unpacked
                for i in range(min(GROUP, width - group * GROUP)):
                    if i == 0 or not is_int8:  # an int8 group's one column of floats is its scales
                        low, high = read_column(w + i * column_bytes)
                        store(column, low)
                        store(column + LANES, high)
                    value, channel = column[lane], group * GROUP + i
                    if is_int8:
                        pair = (1 + i // 2) * PANEL + lane  # after the scales, two columns at a time
                        signed = (w[2 * pair + i % 2] ^ 128) - 128  # sign extension
                        value = (value * signed + offsets[channel]) * inv_factors[channel]
                    out[row * stride + channel] = value * scale[0] + position_row[channel]

    return kernel


def normalize_rows() -> Kernel:
    def kernel(
        part: int, parts: int, rows: int, x: Floats, output: Floats, stride: int, width: int,
        norm: int, gain: Floats, bias: Floats, eps: Floats, residual: int,
    ) -> None:  # fmt: skip
        """x = norm(x), or with `residual`, x += norm(output)."""
        for row in range(rows * part // parts, rows * (part + 1) // parts):
            own = x + row * stride
            source = output + row * stride if residual else own
            normalize(source, source, width, norm == NormKind.layer.value, gain, bias, eps[0])
            if residual:
                for i in range(0, width, LANES):
                    store_first(own + i, load(own + i) + load(source + i), width - i)

    return kernel


def add_rows() -> Kernel:
    def kernel(
        part: int, parts: int, rows: int, out: Floats, stride: int, source: Floats, source_stride: int,
        width: int, run: int, repeats: int,
    ) -> None:  # fmt: skip
        """out += source, with each `run` channels repeated. A thread takes the same rows as in `look_up`."""
        for row in range(rows * part // parts, rows * (part + 1) // parts):
            for index in range(width // run * repeats):
                target = out + (row * stride + index * run)
                added = source + (row * source_stride + index // repeats * run)
                for i in range(run):
                    target[i] += added[i]

    return kernel
