"""GGUF files, whole or split: a header of metadata and tensor descriptions, then the tensors.

The `gguf` package knows the tensor types and dequantises them. The header is parsed here, because the
package's reader makes NumPy arrays of every token, which takes ten seconds for a large
vocabulary, and trusts the lengths that it finds.
"""

import math
import re
import struct
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType, dequantize

from slm_cli.checkpoint.containers.arrays import QuantizedTensor, dtype_named, map_file, release, to_fp16
from slm_cli.checkpoint.containers.raw import MAX_HEADER_BYTES, RawCheckpoint, check_header_size
from slm_cli.checkpoint.errors import DamagedCheckpoint
from slm_cli.errors import SlmError, listed
from slm_cli.machine import usable_cpus

_VERSIONS = (2, 3)
_NUMBERS = {
    GGUFValueType[name]: np.dtype(name.lower()).newbyteorder("<")
    for name in GGUFValueType.__members__
    if name not in ("STRING", "ARRAY")
}
_UNQUANTIZED = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_MAX_DIMENSIONS = 4
_PART_NAME = re.compile(r"(.*)-\d{5}-of-\d{5}\.gguf", re.DOTALL)
_CHUNK_VALUES = 1 << 18  # dequantised at a time, so that the temporary arrays stay in the cache
_KEPT_BYTES = 1 << 24
_MAX_THREADS = 4  # more would only wait for the interpreter lock


def read_gguf(path: Path) -> RawCheckpoint:
    """The whole model, given any of its parts. `entries` is the metadata."""
    raw = _read_part(path)
    count = raw.entries.get("split.count", 1)
    if not isinstance(count, int) or count <= 1:
        return raw
    name = _PART_NAME.fullmatch(path.name)
    if not name:
        raise SlmError(
            f"{path} is one of {count} parts of a model, which are found by their names. "
            f"Name them NAME-00001-of-{count:05}.gguf and so on."
        )
    whole = RawCheckpoint(path, "gguf", {})
    for index in range(count):
        file = path.with_name(f"{name[1]}-{index + 1:05}-of-{count:05}.gguf")
        if not file.is_file():
            raise SlmError(f"{path} is one of {count} parts, and {file.name} is missing. Download it too.")
        part = raw if file == path else _read_part(file)
        if (part.entries.get("split.no"), part.entries.get("split.count")) != (index, count):
            raise DamagedCheckpoint(file, f"it is not part {index + 1} of {count}, as its name says")
        if doubled := whole.tensors.keys() & part.tensors.keys():
            raise DamagedCheckpoint(file, f"an earlier part also holds {listed(sorted(doubled))}")
        whole.entries = whole.entries or part.entries
        whole.tensors |= part.tensors
        whole.shards.append(file)
    return whole


def _read_part(path: Path) -> RawCheckpoint:
    data = map_file(path)
    header = _Header(path, data)
    try:
        tensor_count, entry_count = header.start()
        metadata = _unique([header.entry() for _ in range(entry_count)])
        descriptions = _unique([header.tensor_description() for _ in range(tensor_count)])
    except (ValueError, RecursionError) as error:
        raise DamagedCheckpoint(path, f"it is truncated or its GGUF header is wrong ({error})") from None
    release(data[: header.position])

    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if not (isinstance(alignment, int) and alignment > 0):
        raise DamagedCheckpoint(path, "its general.alignment is no positive number")
    body, end = data[_round_up(header.position, alignment) :], 0
    tensors = {}
    for name, (shape, type_number, offset) in descriptions.items():
        kind = _tensor_type(path, name, type_number)
        block_values, block_bytes = GGML_QUANT_SIZES[kind]
        if offset != _round_up(end, alignment) or shape[-1] % block_values:  # as llama.cpp requires
            raise DamagedCheckpoint(path, f"its header gives a wrong size or place for {name}")
        end = offset + math.prod(shape) // block_values * block_bytes
        if end > len(body):
            raise DamagedCheckpoint(path, f"it ends before {name} does, so it is probably truncated")
        tensors[name] = _tensor(body[offset:end], kind, shape)
    return RawCheckpoint(path, "gguf", tensors, metadata)


def _round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    by_name = dict(pairs)
    if len(by_name) < len(pairs):
        raise ValueError("a name occurs twice")
    return by_name


class _Header:
    """Reads a header's values in turn. Anything malformed raises ValueError."""

    def __init__(self, path: Path, data: np.ndarray) -> None:
        self._path, self._data = path, data.data
        self.position = 0

    def start(self) -> tuple[int, int]:
        """How many tensors and metadata entries follow."""
        magic, version = struct.unpack("<4sI", self._take(8))
        if magic != b"GGUF":
            raise ValueError("it does not start with GGUF")
        if version not in _VERSIONS:
            what = "is big-endian" if version >> 24 in _VERSIONS else f"has GGUF version {version}"
            raise SlmError(
                f"{self._path} {what}, and slm reads little-endian files of versions 2 and 3. "
                "Use another GGUF file of this model."
            )
        return self._count(), self._count()

    def entry(self) -> tuple[str, Any]:
        key = self._string()
        return key, self._values(GGUFValueType(self._integer(4)), 1)[0]

    def tensor_description(self) -> tuple[str, tuple[tuple[int, ...], int, int]]:
        """The name, with the shape, type and offset."""
        name, dimensions = self._string(), self._integer(4)
        if not 1 <= dimensions <= _MAX_DIMENSIONS:
            raise ValueError(f"a tensor has {dimensions} dimensions")
        innermost_first = [self._integer(8) for _ in range(dimensions)]
        if 0 in innermost_first:
            raise ValueError("a tensor is empty")
        return name, (tuple(reversed(innermost_first)), self._integer(4), self._integer(8))

    def _values(self, kind: GGUFValueType, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return self._strings(count)
        if kind == GGUFValueType.ARRAY:
            return [self._values(GGUFValueType(self._integer(4)), self._count()) for _ in range(count)]
        dtype = _NUMBERS[kind]
        return list(np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist())

    def _string(self) -> str:
        return self._strings(1)[0]

    def _strings(self, count: int) -> list[str]:
        """A vocabulary has up to half a million, so the loop calls no method of ours."""
        data, end = self._data[:MAX_HEADER_BYTES], self.position
        length_at = struct.Struct("<Q").unpack_from
        strings = []
        try:
            for _ in range(count):
                start = end + 8
                end = start + length_at(data, end)[0]
                strings.append(str(data[start:end], "utf-8"))
        except (struct.error, OverflowError):
            end += 8
        self._take(end - self.position)
        return strings

    def _count(self) -> int:
        count = self._integer(8)
        if count > len(self._data):
            raise ValueError("it lists more items than the file has bytes")
        return count

    def _integer(self, size: int) -> int:
        return int.from_bytes(self._take(size), "little")

    def _take(self, size: int) -> memoryview:
        start, self.position = self.position, self.position + size
        if self.position > len(self._data):
            raise ValueError("it runs past the end of the file")
        check_header_size(self._path, self.position)
        return self._data[start : self.position]


def _tensor_type(path: Path, name: str, number: int) -> GGMLQuantizationType:
    """A type that is floating-point, or that the installed package can dequantise."""
    shown = f"number {number}"
    try:
        kind = GGMLQuantizationType(number)
        shown = kind.name
        if kind.name not in _UNQUANTIZED:
            dequantize(np.zeros(GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except (ValueError, NotImplementedError):
        raise SlmError(
            f"{path}: {name} has the type {shown}, which the installed `gguf` package cannot dequantise. "
            "Run `pip install --upgrade gguf`, or use another quantisation, such as Q8_0."
        ) from None
    return kind


def _tensor(data: np.ndarray, kind: GGMLQuantizationType, shape: tuple[int, ...]) -> np.ndarray:
    if kind.name in _UNQUANTIZED:
        return data.view(dtype_named(_UNQUANTIZED[kind.name])).reshape(shape)
    # It has an array's attributes, and whoever needs the values calls `np.asarray`.
    return cast(np.ndarray, QuantizedTensor(shape, kind.name, data, partial(_dequantize, data, kind)))


def _dequantize(data: np.ndarray, kind: GGMLQuantizationType) -> np.ndarray:
    """Flat, in fp16. The chunks run on several threads, since NumPy releases the interpreter lock."""
    block_values, block_bytes = GGML_QUANT_SIZES[kind]
    blocks = data.reshape(-1, block_bytes)
    values = np.empty((len(blocks), block_values), np.float16)
    step = _CHUNK_VALUES // block_values
    # Once glibc has freed a block this large, it keeps smaller ones for reuse. Otherwise each chunk's
    # temporary arrays would be returned to the system and faulted in again, which takes most of the time.
    np.empty(_KEPT_BYTES, np.uint8)

    def convert(first: int) -> None:
        chunk = slice(first, first + step)
        with np.errstate(all="ignore"):  # a damaged scale gives NaN or Inf, which the caller reports
            # As one row, since the package loops over groups of rows in Python.
            to_fp16(dequantize(blocks[chunk].ravel(), kind), out=values[chunk].ravel())

    with ThreadPoolExecutor(min(usable_cpus(), _MAX_THREADS)) as pool:
        list(pool.map(convert, range(0, len(blocks), step)))
    release(data)
    return values.ravel()
