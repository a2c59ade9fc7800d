"""Norms, rotation and activations, for the kernels to apply on their way."""

from slm_cli.decode.cpu.kernels.simd import (  # noqa: I001
    LANES, Floats, Vector, absolute, at_least, exp, fma, inline, keep, load, splat, sqrt, store, store_some,
    total,
)  # fmt: skip
from slm_cli.decode.cpu.layout import After


@inline
def normalize(
    x: Floats, out: Floats, width: int, layer: bool, gain: Floats, bias: Floats, eps: float
) -> None:
    """RMS or layer norm. The rest of the last vector is overwritten."""
    mean = sums = splat(0.0)
    if layer:
        for i in range(0, width, LANES):
            sums = sums + keep(load(x + i), width - i, 0.0)
        mean, sums = splat(total(sums) / width), splat(0.0)
    for i in range(0, width, LANES):
        value = keep(load(x + i) - mean, width - i, 0.0)
        sums = fma(value, value, sums)
    scale = splat(1.0) / sqrt(total(sums) / width + eps)
    for i in range(0, width, LANES):
        store(out + i, fma((load(x + i) - mean) * scale, load(gain + i), load(bias + i)))


@inline
def rotate(x: Floats, out: Floats, half: int, angles: Floats) -> None:
    """RoPE. `angles` holds the cosines and then the sines."""
    for i in range(0, half, LANES):
        low, high = load(x + i), load(x + (half + i))
        cos, sin = load(angles + i), load(angles + (half + i))
        store_some(out + i, low * cos - high * sin, half - i)
        store_some(out + (half + i), fma(low, sin, high * cos), half - i)


@inline
def activate(kind: int, x: Vector, other: Floats) -> Vector:
    """`other` points to what x is added to, or under swiglu to what it gates."""
    if kind == After.none.value:
        return x
    if kind == After.add.value:
        return x + load(other)
    if kind == After.relu2.value:
        return at_least(x, 0.0) * at_least(x, 0.0)
    if kind == After.swiglu.value:
        return x * load(other) / (exp(x * -1.0) + 1.0)
    if kind == After.gelu_tanh.value:  # (1 + tanh u) / 2 is the sigmoid of 2u
        return x / (exp(x * fma(x * x, 0.044715, 1.0) * -1.5957691216057308) + 1.0)
    # GELU, with the normal tail from Abramowitz and Stegun 7.1.26, which is good to 1e-7.
    t = splat(1.0) / fma(absolute(x), 0.3275911 * 0.5**0.5, 1.0)
    series = fma(fma(fma(t, 1.061405429, -1.453152027), t, 1.421413741), t, -0.284496736)
    tail = fma(series, t, 0.254829592) * t * exp(x * x * -0.5) * 0.5
    return at_least(x, 0.0) - absolute(x) * tail
