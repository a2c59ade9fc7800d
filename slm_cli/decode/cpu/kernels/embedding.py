"""Token embeddings, read out of panels, so that a tied table is in memory once."""

from collections.abc import Callable  # noqa: I001

from slm_cli.decode.cpu.kernels.bf12 import unpack_bf12
from slm_cli.decode.cpu.kernels.formats import COLUMN_BYTES, PAIRS, PANEL, SCALE_FORMATS, column_loader
from slm_cli.decode.cpu.kernels.hadamard import rotate_group
from slm_cli.decode.cpu.kernels.int8 import int8_weight
from slm_cli.decode.cpu.kernels.rowwise import normalize
from slm_cli.decode.cpu.kernels.simd import (
    LANES, Bytes, Floats, Kernel, Words, as_bytes, as_shorts, ceil_div, inline, load, store, store_first,
)  # fmt: skip
from slm_cli.decode.cpu.layout import GROUP, GROUP_BYTES, NormKind


def _row_reader(format: str) -> Callable[[Bytes, int, Floats], None]:
    """read(group, row, values): one row of a panel's group. The scratch memory after `values` is used too."""
    float_format = SCALE_FORMATS.get(format, format)
    load_column, column_bytes = column_loader(float_format), COLUMN_BYTES[float_format]

    @inline
    def one_float(column: Bytes, row: int, scratch: Floats) -> float:
        low, high = load_column(column)
        store(scratch, low)
        store(scratch + LANES, high)
        return scratch[row]

    def read_floats(group: Bytes, row: int, values: Floats) -> None:
        for i in range(GROUP):
            values[i] = one_float(group + i * column_bytes, row, values + GROUP)

    def read_int8(group: Bytes, row: int, values: Floats) -> None:
        scale = one_float(group, row, values)
        for i in range(GROUP):
            values[i] = scale * int8_weight(group, row, i)
        rotate_group(values)  # the transform is its own inverse

    def read_bf12(group: Bytes, row: int, values: Floats) -> None:
        scales = values + GROUP
        unpack_bf12(group, as_bytes(scales), 1)
        pairs = as_shorts(scales + PANEL)
        for i in range(GROUP):
            values[i] = scales[row] * pairs[2 * (i % PAIRS * PANEL + row) + i // PAIRS]

    return inline({"int8": read_int8, "bf12": read_bf12}.get(format, read_floats))


def look_up(format: str) -> Kernel:
    read_row, group_bytes = _row_reader(format), PANEL * GROUP_BYTES[format]

    def kernel(
        part: int, parts: int, rows: int, scratch: Floats, scratch_stride: int, out: Floats, stride: int,
        tokens: Words, table: Bytes, width: int, inv_factors: Floats, offsets: Floats, scale: Floats,
        positions: Words, position_table: Floats, position_stride: int,
    ) -> None:  # fmt: skip
        """out[row] = scale * table[token] + position_table[position]."""
        values, groups = scratch + part * scratch_stride, ceil_div(width, GROUP)
        for row in range(rows * part // parts, rows * (part + 1) // parts):
            panel, lane = divmod(tokens[row], PANEL)
            position_row = position_table + positions[row] * position_stride
            for group in range(groups):
                read_row(table + (panel * groups + group) * group_bytes, lane, values)
                for channel in range(group * GROUP, min(width, (group + 1) * GROUP)):
                    value = (values[channel % GROUP] + offsets[channel]) * inv_factors[channel]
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
