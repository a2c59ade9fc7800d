"""A linear layer: `feed` readies the rows that a thread needs, and `multiply` runs its panels over them.

A few rows are bound by memory, so the threads divide the matrix. Many rows are bound by arithmetic,
so the threads divide the rows, which then stay in one core's cache from layer to layer. A crew is the
threads that have the same rows.
"""

from slm_cli.decode.cpu.kernels.formats import PANEL, store_int16  # noqa: I001
from slm_cli.decode.cpu.kernels.rowwise import activate, normalize
from slm_cli.decode.cpu.kernels.simd import (
    LANES, Bytes, Floats, Kernel, absolute, as_bytes, as_halves, at_least, fma, inline, keep, largest, load,
    prefetch, splat, store, total,
)  # fmt: skip
from slm_cli.decode.cpu.kernels.squeeze import expand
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
    """A thread's scratch: each row's scale and offset, its sums, and the rows as [group, row, GROUP]."""
    sums = scratch + (2 * rows // GROUP + 1) * GROUP
    return scratch, sums, sums + rows * GROUP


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
                # A NaN among the inputs lives on in the offset.
                x, scale, offset = ready, largest(peak) / 32767, total(product)
            terms[2 * row], terms[2 * row + 1] = scale, offset
            for i in range(0, whole, LANES):
                value, cell = keep(load(x + i), width - i, 0.0), (i // GROUP * rows + row) * GROUP + i % GROUP
                if quantized:
                    store_int16(as_halves(inputs) + cell, value * (1 / scale))
                else:
                    store(inputs + cell, value)

    return kernel


@inline
def _finish(
    sums: Floats, rows: int, terms: Floats, panel: int, height: int, bias: Floats, after: int,
    out: Floats, stride: int,
) -> None:  # fmt: skip
    """From a tile's sums to outputs. Under swiglu a panel is LANES gates and then their LANES values."""
    gated = after == After.swiglu.value
    column = panel * (LANES if gated else PANEL)
    low_bias, high_bias = load(bias + column), load(bias + (column + (height if gated else LANES)))
    for row in range(rows):
        scale, offset, cell = terms[2 * row], terms[2 * row + 1], sums + row * GROUP
        low, target = fma(load(cell), scale, low_bias + offset), out + (row * stride + column)
        store(cell, fma(load(cell + LANES), scale, high_bias + offset))
        store(target, activate(after, low, cell if gated else target))
        if not gated:
            store(target + LANES, activate(after, load(cell), target + LANES))


def multiply(format: str) -> Kernel:
    squeezed = format == "bf12"
    tile, step = tile_for("bf16" if squeezed else format), PANEL * GROUP_BYTES[format]
    tile_step = PANEL * GROUP_BYTES["bf16"] if squeezed else step
    tiles_fetch = tile_step // 2 if squeezed else step  # of each group; `expand` fetches the rest
    row_bytes = GROUP * (2 if format == "int8" else 4)

    def kernel(
        part: int, parts: int, rows: int, scratch: Floats, scratch_stride: int, out: Floats, stride: int,
        weights: Bytes, height: int, groups: int, bias: Floats, after: int,
    ) -> None:  # fmt: skip
        """Each panel takes laps of one tile of rows. bf12 goes a group at a time, expanded in `spare`."""
        first, rows, members = _divide(part, parts, rows)
        terms, sums, inputs = _areas(scratch + part * scratch_stride, rows)
        spare, gated = as_bytes(inputs + rows * groups * GROUP), after == After.swiglu.value
        panels, member = (height * (1 + gated) + PANEL - 1) // PANEL, part % members
        laps, span = (rows + TILE - 1) // TILE, 1 if squeezed else groups
        (few, more), x_step = divmod(rows, laps), rows * row_bytes
        # The laps fetch what comes next between them, so that memory never rests.
        share, slowness = tiles_fetch // laps, laps * tile_step // tiles_fetch
        distance = _AHEAD if laps == 1 else max(_AHEAD, span * step)
        for panel in range(panels * member // members, panels * (member + 1) // members):
            for group in range(groups if squeezed else 1):
                w = weights + (panel * groups + group) * step
                ahead, row = w + (distance + step - tiles_fetch), 0
                if squeezed:
                    expand(w, spare, w + distance)
                    w = spare
                for lap in range(laps):
                    count, x = few + (lap < more), as_bytes(inputs) + (group * rows + row) * row_bytes
                    cells = sums + (row * GROUP if squeezed else 0)
                    tile(count, cells, group > 0, span, w, tile_step, x, x_step, ahead, share, slowness)
                    if group + span == groups:
                        target = out + (first + row) * stride
                        _finish(cells, count, terms + 2 * row, panel, height, bias, after, target, stride)
                    ahead, row = ahead + span * share, row + count

    return kernel
