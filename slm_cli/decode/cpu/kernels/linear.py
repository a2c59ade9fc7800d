"""A linear layer: `feed` readies the rows that a thread needs, and `multiply` runs its panels over them.

A few rows are bound by memory, so the threads divide the matrix. Many rows are bound by arithmetic,
so the threads divide the rows, which then stay in one core's cache from layer to layer.
"""

from slm_cli.decode.cpu.kernels.formats import PANEL, store_int16  # noqa: I001
from slm_cli.decode.cpu.kernels.rowwise import activate, normalize
from slm_cli.decode.cpu.kernels.simd import (
    LANES, Bytes, Floats, Kernel, absolute, as_bytes, as_halves, at_least, fma, inline, keep, largest, load,
    prefetch, splat, store, total,
)  # fmt: skip
from slm_cli.decode.cpu.kernels.tile import TILE, tile_for
from slm_cli.decode.cpu.layout import GROUP, GROUP_BYTES, After, Before

_AHEAD = 8192  # bytes between the weights being read and those being prefetched
_CREW_ROWS = 24  # the fewest rows that repay reading the whole matrix


@inline
def _divide(part: int, parts: int, rows: int) -> tuple[int, int, int]:
    """The first row and the number of rows of this thread's crew, and how many threads share them."""
    crews = min(parts, max(1, rows // _CREW_ROWS))
    while parts % crews:
        crews -= 1
    crew = part // (parts // crews)
    return rows * crew // crews, rows * (crew + 1) // crews - rows * crew // crews, parts // crews


@inline
def _areas(scratch: Floats, rows: int) -> tuple[Floats, Floats, Floats]:
    """A thread's scratch: each row's scale and offset, a tile of sums, and rows as [group, row, GROUP]."""
    return (
        scratch,
        scratch + (2 * rows // GROUP + 1) * GROUP,
        scratch + (2 * rows // GROUP + 1 + TILE) * GROUP,
    )


def feed(quantized: bool) -> Kernel:
    def kernel(
        part: int, parts: int, rows: int, scratch: Floats, scratch_stride: int, source: Floats, stride: int,
        width: int, before: int, gain: Floats, bias: Floats, eps: Floats, shrink: Floats, centre: Floats,
    ) -> None:  # fmt: skip
        """For int8 weights the rows become int16, which is enough to carry outliers beside ordinary values.

        `shrink` and `centre` undo what was done to the matrix before it was rounded (see `weights.Balance`).
        """
        first, rows, _ = _divide(part, parts, rows)
        terms, _, inputs = _areas(scratch + part * scratch_stride, rows)
        whole = (width + GROUP - 1) // GROUP * GROUP
        ready = inputs + rows * whole
        for row in range(rows):
            x = source + (first + row) * stride
            for i in range(0 if row == 0 else stride, stride + width, 16):  # others wrote parts of these
                prefetch(x + i)
            if before != Before.none.value:
                normalize(x, ready, width, before == Before.layer.value, gain, bias, eps[0])
                x = ready
            scale, offset = 1.0, 0.0
            if quantized:
                peak, product = splat(1e-30), splat(0.0)
                for i in range(0, width, LANES):
                    value = keep(load(x + i) * load(shrink + i), width - i, 0.0)
                    store(ready + i, value)
                    peak, product = at_least(peak, absolute(value)), fma(value, load(centre + i), product)
                x, scale, offset = (
                    ready,
                    largest(peak) / 32767,
                    total(product),
                )  # a NaN lives on in the offset
            terms[2 * row], terms[2 * row + 1] = scale, offset
            for i in range(0, whole, LANES):
                value, cell = keep(load(x + i), width - i, 0.0), (i // GROUP * rows + row) * GROUP + i % GROUP
                if quantized:
                    store_int16(as_halves(inputs) + cell, value * (1 / scale))
                else:
                    store(inputs + cell, value)

    return kernel


def multiply(format: str) -> Kernel:
    tile = tile_for(format)
    step = PANEL * GROUP_BYTES[format]
    row_bytes = GROUP * (2 if format == "int8" else 4)

    def kernel(
        part: int, parts: int, rows: int, scratch: Floats, scratch_stride: int, out: Floats, stride: int,
        weights: Bytes, height: int, groups: int, bias: Floats, after: int,
    ) -> None:  # fmt: skip
        """Under swiglu a panel is LANES gates and then their LANES values."""
        first, rows, members = _divide(part, parts, rows)
        terms, sums, inputs = _areas(scratch + part * scratch_stride, rows)
        gated = after == After.swiglu.value
        panels, member = (height * (1 + gated) + PANEL - 1) // PANEL, part % members
        laps = (rows + TILE - 1) // TILE
        size, share = groups * step, step // laps
        for panel in range(panels * member // members, panels * (member + 1) // members):
            w, column = weights + panel * size, panel * (LANES if gated else PANEL)
            low_bias, high_bias = load(bias + column), load(bias + (column + (height if gated else LANES)))
            done = 0
            for lap in range(laps):
                count = (rows - done) // (laps - lap)
                # The laps over one panel fetch the next between them, so that memory never rests.
                ahead = w + (_AHEAD if laps == 1 else size + lap * groups * share)
                x = as_bytes(inputs) + done * row_bytes
                tile(count, sums, groups, w, step, x, rows * row_bytes, ahead, share, laps)
                for row in range(done, done + count):
                    scale, offset, cell = terms[2 * row], terms[2 * row + 1], sums + (row - done) * GROUP
                    store(cell + LANES, fma(load(cell + LANES), scale, high_bias + offset))
                    low, target = (
                        fma(load(cell), scale, low_bias + offset),
                        out + ((first + row) * stride + column),
                    )
                    store(target, activate(after, low, cell + LANES if gated else target))
                    if not gated:
                        store(target + LANES, activate(after, load(cell + LANES), target + LANES))
                done += count

    return kernel
