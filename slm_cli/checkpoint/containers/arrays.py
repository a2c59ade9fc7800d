"""Tensors as NumPy views of a memory-mapped file: their types, checking them, and copying them lazily.

Opening a mapped file reads nothing. A page is read when it is first touched, and `release` gives it
back, so a pass over a model keeps only one tensor in memory.
"""

import math
import mmap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from slm_cli.checkpoint.errors import DamagedCheckpoint
from slm_cli.errors import SlmError

FLOATS = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}

_CHUNK_BYTES = 1 << 24
_COMPARED_BYTES = 1 << 18
_TRANSPOSED_COLUMNS = 32


def map_file(path: Path) -> np.ndarray:
    """The bytes of a file, read-only."""
    if not path.stat().st_size:
        raise DamagedCheckpoint(path, "the file is empty")
    with path.open("rb") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


def release(array: np.ndarray) -> None:
    """Stop counting a mapped array's pages as this process's memory. It stays valid. Others are untouched."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    if not (isinstance(owner, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED") and array.size):
        return
    whole = np.frombuffer(owner, np.uint8)
    if whole.flags.writeable:  # dropping a private mapping's pages would lose what was written there
        return
    start = array.ctypes.data - whole.ctypes.data
    end = start + array.nbytes
    page_start = start - start % mmap.PAGESIZE
    owner.madvise(mmap.MADV_DONTNEED, page_start, end - page_start)


def chunks(data: np.ndarray) -> Iterator[memoryview]:
    """Pass over mapped bytes without keeping them resident."""
    for start in range(0, len(data), _CHUNK_BYTES):
        chunk = data[start : start + _CHUNK_BYTES]
        yield chunk.data
        release(chunk)


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that a writer makes when its turn comes, so that only one is in memory at a time."""

    shape: tuple[int, ...]
    dtype: np.dtype
    make: Callable[[], np.ndarray]

    @classmethod
    def of(cls, name: str, array: np.ndarray, dtype: np.dtype | None = None) -> "LazyTensor":
        """An existing array, cast to `dtype` if it holds floats."""
        target = dtype if dtype is not None and is_float(array.dtype) else array.dtype
        return cls(array.shape, target, lambda: cast(name, array, target))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """Stands in for the fp16 array that `np.asarray` makes of it, anew each time."""

    shape: tuple[int, ...]
    quantization: str  # such as Q4_K
    blocks: np.ndarray  # the bytes in the file
    dequantize: Callable[[], np.ndarray]

    dtype = np.dtype("float16")
    itemsize = dtype.itemsize

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.dequantize().reshape(self.shape), dtype)


def as_stored(array: np.ndarray | QuantizedTensor) -> np.ndarray:
    """What the file holds, for comparing tensors without dequantising them."""
    return array.blocks if isinstance(array, QuantizedTensor) else array


def type_name(array: np.ndarray | QuantizedTensor) -> str:
    return array.quantization if isinstance(array, QuantizedTensor) else array.dtype.name


def dtype_named(name: str) -> np.dtype:
    """By its name in NumPy or on our command line."""
    name = FLOATS.get(name, name)
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes  # teaches NumPy these names; some releases take 0.4 s to do it

        return np.dtype(getattr(ml_dtypes, name))
    return np.dtype(name)


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or dtype.name == "bfloat16"


def max_abs(array: np.ndarray) -> float:
    """The largest magnitude, NaN if there is one; 0 for other types than floats.

    IEEE floats of one sign are ordered as their bits are, with NaN above Inf. So two integer maxima find
    it with no copy, and at full speed on 16-bit types, for which NumPy has no vectorised arithmetic.
    """
    if not is_float(array.dtype) or array.itemsize == 1 or not array.size:
        return 0.0
    signed, unsigned = f"i{array.itemsize}", f"u{array.itemsize}"
    sign_bit = 1 << (8 * array.itemsize - 1)
    largest_positive = int(array.view(signed).max())
    largest_negative = int(array.view(unsigned).max()) - sign_bit
    return float(np.array(max(largest_positive, largest_negative), unsigned).view(array.dtype))


def is_finite(array: np.ndarray) -> bool:
    return math.isfinite(max_abs(array))


def cast(name: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Refuses to turn a finite value into Inf."""
    if array.dtype == dtype:
        return array
    with np.errstate(over="ignore", invalid="ignore"):
        result = array.astype(dtype)
    if not is_finite(result) and not is_finite(result[np.isfinite(array)]):
        raise SlmError(f"Tensor {name} has values too large for {dtype}. Use --dtype bf16 or --dtype fp32.")
    return result


def to_fp16(values: np.ndarray, out: np.ndarray) -> None:
    """From fp32, which is overwritten. Ties round away from zero. NumPy's cast is several times slower."""
    if not max_abs(values) <= np.finfo(np.float16).max:
        out[:] = values
        return
    # Scaling by 2**-112 changes fp32's exponent bias of 127 to fp16's 15. The exponent and the first ten
    # bits of the fraction are then bits 13 to 27, for subnormal results too.
    values *= np.float32(2.0**-112)
    bits = values.view(np.uint32)
    sign = (bits >> 16) & 0x8000
    bits += 1 << 12  # half of the last bit that is kept
    bits >>= 13
    np.bitwise_or(bits, sign, out=out.view(np.uint16), casting="unsafe")


def contiguous(array: np.ndarray) -> np.ndarray:
    """In C order. A transposed matrix gets a blocked copy, which stays in the cache; NumPy's does not."""
    if array.ndim != 2 or array.flags.c_contiguous:
        return np.asarray(array, order="C")
    result = np.empty(array.shape, array.dtype)
    for start in range(0, array.shape[1], _TRANSPOSED_COLUMNS):
        columns = slice(start, start + _TRANSPOSED_COLUMNS)
        result[:, columns] = array[:, columns]
    return result


def raw_bytes(array: np.ndarray) -> memoryview:
    return contiguous(array).reshape(-1).view(np.uint8).data


def storage_key(array: np.ndarray) -> tuple[object, ...]:
    """Equal for tied tensors, which are one storage under two names."""
    return array.__array_interface__["data"][0], array.shape, array.strides, array.dtype


def same_values(first: np.ndarray, second: np.ndarray) -> bool:
    """Bit for bit, in chunks, so that a difference ends it early."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    if storage_key(first) == storage_key(second):
        return True
    if first.flags.f_contiguous and second.flags.f_contiguous:  # compare as stored, without a copy
        first, second = first.T, second.T
    left, right = np.asarray(raw_bytes(first)), np.asarray(raw_bytes(second))
    parts = (slice(start, start + _COMPARED_BYTES) for start in range(0, len(left), _COMPARED_BYTES))
    return all(np.array_equal(left[part], right[part]) for part in parts)
