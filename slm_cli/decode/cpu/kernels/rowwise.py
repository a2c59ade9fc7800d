"""Norms, RoPE and activations, which the other kernels fuse into their own work."""

from slm_cli.decode.cpu.kernels.simd import (
    LANES,
    Floats,
    Vector,
    absolute,
    exp,
    first_lanes,
    fma,
    inline,
    load,
    maximum,
    reduce_sum,
    splat,
    sqrt,
    store,
    store_first,
)  # fmt: skip
from slm_cli.decode.cpu.layout import Epilogue

_SQRT_8_OVER_PI = 1.5957691216057308


@inline
def normalize(
    x: Floats, out: Floats, width: int, subtract_mean: bool, gain: Floats, bias: Floats, eps: float
) -> None:
    """RMSNorm, or with `subtract_mean` LayerNorm. The rest of the last vector is overwritten."""
    mean = sums = splat(0.0)
    if subtract_mean:
        for i in range(0, width, LANES):
            sums = sums + first_lanes(load(x + i), width - i, 0.0)
        mean, sums = splat(reduce_sum(sums) / width), splat(0.0)
    for i in range(0, width, LANES):
        value = first_lanes(load(x + i) - mean, width - i, 0.0)
        sums = fma(value, value, sums)
    scale = splat(1.0) / sqrt(reduce_sum(sums) / width + eps)
    for i in range(0, width, LANES):
        store(out + i, fma((load(x + i) - mean) * scale, load(gain + i), load(bias + i)))


@inline
def apply_rope(x: Floats, out: Floats, width: int, half: int, angles: Floats) -> None:
    """Rotate channel i with channel `half` + i, and copy the rest. `angles` holds cosines and then sines."""
    for i in range(2 * half, width, LANES):
        store_first(out + i, load(x + i), width - i)
    for i in range(0, half, LANES):
        low, high = load(x + i), load(x + (half + i))
        cos, sin = load(angles + i), load(angles + (half + i))
        store_first(out + i, low * cos - high * sin, half - i)
        store_first(out + (half + i), fma(low, sin, high * cos), half - i)


@inline
def is_gated(epilogue: int) -> bool:
    return epilogue == Epilogue.swiglu.value or epilogue == Epilogue.geglu.value


@inline
def apply_epilogue(kind: int, x: Vector, other: Vector) -> Vector:
    """An activation or the residual sum. `other` is the residual, or the values that x gates."""
    if kind == Epilogue.none.value:
        return x
    if kind == Epilogue.residual.value:
        return x + other
    if kind == Epilogue.relu2.value:
        return maximum(x, 0.0) * maximum(x, 0.0)
    if kind == Epilogue.swiglu.value:
        return x * other / (exp(x * -1.0) + 1.0)
    if kind != Epilogue.gelu.value:  # the tanh form: (1 + tanh u) / 2 is the sigmoid of 2u
        gelu = x / (exp(x * fma(x * x, 0.044715, 1.0) * -_SQRT_8_OVER_PI) + 1.0)
        return gelu * other if kind == Epilogue.geglu.value else gelu
    # GELU, with the normal tail from Abramowitz and Stegun 7.1.26, which is good to 1e-7.
    t = splat(1.0) / fma(absolute(x), 0.3275911 * 0.5**0.5, 1.0)
    series = fma(fma(fma(t, 1.061405429, -1.453152027), t, 1.421413741), t, -0.284496736)
    tail = fma(series, t, 0.254829592) * t * exp(x * x * -0.5) * 0.5
    return maximum(x, 0.0) - absolute(x) * tail
