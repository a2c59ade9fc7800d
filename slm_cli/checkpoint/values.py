"""The numbers in a tensor: their types, whether they are finite, and making them only when needed."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from slm_cli.errors import SlmError

FLOATS = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def dtype_named(name: str) -> np.dtype:
    """By its name in NumPy or on our command line."""
    name = FLOATS.get(name, name)
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes  # teaches NumPy these names; some releases take 0.4 s to do it

        return np.dtype(getattr(ml_dtypes, name))
    return np.dtype(name)


@dataclass(frozen=True)
class Planned:
    """An array that a writer makes when its turn comes, so that only one is in memory at a time."""

    shape: tuple[int, ...]
    dtype: np.dtype
    make: Callable[[], np.ndarray]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def planned(name: str, array: np.ndarray, dtype: np.dtype | None = None) -> Planned:
    """Plan an existing array. `dtype` applies only if it holds floats."""
    target = dtype if dtype is not None and is_float(array.dtype) else array.dtype
    return Planned(array.shape, target, lambda: cast(name, array, target))


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or dtype.name == "bfloat16"


def peak(array: np.ndarray) -> float:
    """The largest magnitude, NaN if there is one; 0 for other types than floats.

    Floats of one sign are ordered as their bits are, so two integer maxima find it, with no copy
    and at full speed on 16-bit types.
    """
    if not is_float(array.dtype) or array.itemsize == 1 or not array.size:
        return 0.0
    signed, unsigned, sign = f"i{array.itemsize}", f"u{array.itemsize}", 1 << 8 * array.itemsize - 1
    bits = max(int(array.view(signed).max()), int(array.view(unsigned).max()) - sign)
    return float(np.array(bits, unsigned).view(array.dtype))


def is_finite(array: np.ndarray) -> bool:
    return math.isfinite(peak(array))


def cast(name: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if array.dtype == dtype:
        return array
    with np.errstate(over="ignore", invalid="ignore"):
        result = array.astype(dtype)
    if not is_finite(result) and not is_finite(result[np.isfinite(array)]):
        raise SlmError(f"Tensor {name} has values too large for {dtype}. Use --dtype bf16 or --dtype fp32.")
    return result


def contiguous(array: np.ndarray) -> np.ndarray:
    """In C order. A transposed matrix is copied in bands that stay in the cache, which NumPy does not do."""
    if array.ndim != 2 or array.flags.c_contiguous:
        return np.asarray(array, order="C")
    result = np.empty(array.shape, array.dtype)
    for start in range(0, array.shape[1], 32):
        result[:, start : start + 32] = array[:, start : start + 32]
    return result


def raw_bytes(array: np.ndarray) -> memoryview:
    return contiguous(array).reshape(-1).view(np.uint8).data


def identity(array: np.ndarray) -> tuple[object, ...]:
    """Equal for tensors that are one storage under two names."""
    return array.__array_interface__["data"][0], array.shape, array.strides, array.dtype


def same_values(first: np.ndarray, second: np.ndarray) -> bool:
    """Bit for bit, in pieces, so that a difference ends it early."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    if identity(first) == identity(second):
        return True
    if first.flags.f_contiguous and second.flags.f_contiguous:
        first, second = first.T, second.T
    left, right, step = np.asarray(raw_bytes(first)), np.asarray(raw_bytes(second)), 1 << 18
    return all(
        np.array_equal(left[at : at + step], right[at : at + step]) for at in range(0, len(left), step)
    )
