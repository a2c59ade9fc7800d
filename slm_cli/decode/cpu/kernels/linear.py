"""A linear layer in two steps: `feed` readies each row, and `multiply` runs the matrix over them."""

import math

from slm_cli.decode.cpu.kernels.formats import PANEL, store_int16
from slm_cli.decode.cpu.kernels.simd import (
    LANES, Bytes, Floats, Halves, Kernel, Vector,
    absolute, at_least, exp, fma, inline, keep, largest, load, splat, store, total,
)  # fmt: skip
from slm_cli.decode.cpu.kernels.tile import TILE, tile_for
from slm_cli.decode.cpu.layout import GROUP, GROUP_BYTES, RowOp

_RMS, _LAYER, _RELU2, _SWIGLU, _GELU, _GELU_TANH = map(int, list(RowOp)[1:])
_AHEAD = 4096  # bytes between the weights being read and those being prefetched


@inline
def normalize(x: Floats, out: Floats, width: int, centre: bool, gain: Floats, eps: float) -> None:
    """RMS or layer norm. `gain` is followed by zeros, which clear the rest of the last vector."""
    mean = sums = splat(0.0)
    if centre:
        for i in range(0, width, LANES):
            sums = sums + keep(load(x + i), width - i, 0.0)
        mean, sums = splat(total(sums) / width), splat(0.0)
    for i in range(0, width, LANES):
        value = keep(load(x + i) - mean, width - i, 0.0)
        sums = fma(value, value, sums)
    scale = splat(1 / math.sqrt(total(sums) / width + eps))
    for i in range(0, width, LANES):
        store(out + i, (load(x + i) - mean) * scale * load(gain + i))


@inline
def _activate(op: int, x: Floats, width: int) -> Vector:
    value = load(x)
    if op == _RELU2:
        return at_least(value, 0.0) * at_least(value, 0.0)
    if op == _SWIGLU:
        return value * load(x + width) / (exp(value * -1.0) + 1.0)
    if op == _GELU_TANH:  # (1 + tanh u) / 2 is the sigmoid of 2u
        return value / (exp(value * fma(value * value, 0.044715, 1.0) * -1.5957691216057308) + 1.0)
    if op == _GELU:  # the normal tail by Abramowitz and Stegun 7.1.26, good to 1e-7
        t = splat(1.0) / fma(absolute(value), 0.3275911 * 0.5**0.5, 1.0)
        series = fma(fma(fma(t, 1.061405429, -1.453152027), t, 1.421413741), t, -0.284496736)
        tail = fma(series, t, 0.254829592) * t * exp(value * value * -0.5) * 0.5
        return at_least(value, 0.0) - absolute(value) * tail
    return value


def feed(quantized: bool) -> Kernel:
    def kernel(
        part: int, parts: int, rows: int, op: int, source: Floats, stride: int, width: int,
        gain: Floats, bias: Floats, eps: Floats, floats: Floats, ints: Halves, scales: Floats,
        scratch: Floats, scratch_stride: int,
    ) -> None:  # fmt: skip
        """Apply `op` to each row, and store the rows as [group, row, GROUP] in `floats` or `ints`.

        Sixteen bits with one scale a row are enough to carry outliers beside ordinary values.
        """
        ready = scratch + part * scratch_stride
        whole = (width + GROUP - 1) // GROUP * GROUP
        for row in range(rows * part // parts, rows * (part + 1) // parts):
            x = source + row * stride
            if op == _RMS or op == _LAYER:  # noqa: SIM109
                normalize(x, ready, width, op == _LAYER, gain, eps[0])
                for i in range(0, width, LANES):
                    store(ready + i, load(ready + i) + load(bias + i))
            else:
                for i in range(0, width, LANES):
                    store(ready + i, _activate(op, x + i, width))
            peak = broken = splat(0.0)
            for i in range(0, whole, LANES):
                value = keep(load(ready + i), width - i, 0.0)
                if quantized:
                    store(ready + i, value)
                    peak, broken = at_least(peak, absolute(value)), fma(value, 0.0, broken)
                else:
                    store(floats + ((i // GROUP * rows + row) * GROUP + i % GROUP), value)
            if quantized:
                scales[row] = largest(at_least(peak, 1e-30)) / 32767 + total(broken)  # NaN if any value is
                inverse = splat(1 / scales[row])
                for i in range(0, whole, LANES):
                    store_int16(
                        ints + ((i // GROUP * rows + row) * GROUP + i % GROUP), load(ready + i) * inverse
                    )

    return kernel


def multiply(format: str) -> Kernel:
    tile = tile_for(format)
    step = PANEL * GROUP_BYTES[format]
    row_bytes = GROUP * (2 if format == "int8" else 4)

    def kernel(
        part: int, parts: int, rows: int, out: Floats, weights: Bytes, height: int, groups: int,
        bias: Floats, add: int, inputs: Bytes, scales: Floats, scratch: Floats, scratch_stride: int,
    ) -> None:  # fmt: skip
        """out[row] = weights @ inputs[row] * scales[row] + bias, or with `add`, out[row] += that."""
        sums = scratch + part * scratch_stride
        panels, laps = height // PANEL, (rows + TILE - 1) // TILE
        size, share = groups * step, step // laps
        for panel in range(panels * part // parts, panels * (part + 1) // parts):
            w = weights + panel * size
            first = 0
            for lap in range(laps):
                count = (rows - first) // (laps - lap)
                # The laps over one panel fetch the next between them, so that memory never rests.
                ahead = w + (_AHEAD if laps == 1 else size + lap * groups * share)
                x = inputs + first * row_bytes
                tile(count, sums, groups, w, step, x, rows * row_bytes, ahead, share, laps)
                for row in range(count):
                    for lane in range(0, PANEL, LANES):
                        column = panel * PANEL + lane
                        target = out + ((first + row) * height + column)
                        value = fma(
                            load(sums + (row * GROUP + lane)), scales[first + row], load(bias + column)
                        )
                        store(target, value + load(target) if add else value)
                first += count

    return kernel
