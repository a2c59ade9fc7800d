"""From a checkpoint's matrices to panels (see `formats`). Here `rows` counts a matrix's rows."""

from typing import Any  # noqa: I001

from llvmlite import ir
from numba import types

from slm_cli.decode.cpu.kernels.formats import PANEL
from slm_cli.decode.cpu.kernels.simd import (
    I16, I32, I64, LANES, Kernel, as_floats, as_halves, ceil_div, primitive, read, write,
)  # fmt: skip
from slm_cli.decode.cpu.layout import GROUP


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
