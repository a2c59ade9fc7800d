"""Safetensors files, with an optional digest of the whole file.

The digest is the first metadata entry, so it lies at a fixed offset. It is the XXH3-64 of the file
with the digest's own 16 hex digits left out.
"""

import json
import math
import struct
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open

from slm_cli.checkpoint.containers.arrays import LazyTensor, chunks, dtype_named, map_file, raw_bytes, release
from slm_cli.checkpoint.containers.raw import RawCheckpoint, check_header_size
from slm_cli.checkpoint.errors import DamagedCheckpoint
from slm_cli.errors import SlmError

# fmt: off
_DTYPES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "BOOL": "bool",
    "I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8",
    "U64": "uint64", "U32": "uint32", "U16": "uint16", "U8": "uint8",
}
# fmt: on
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_LENGTH_BYTES = 8  # the file starts with the length of its JSON header
_DIGEST_START = _LENGTH_BYTES + len('{"__metadata__":{"slm_digest":"')
_DIGEST_END = _DIGEST_START + 16
_ALIGNMENT = 64


def read_safetensors(path: Path) -> RawCheckpoint:
    data = map_file(path)
    length = int.from_bytes(data[:_LENGTH_BYTES].tobytes(), "little")
    data_start = _LENGTH_BYTES + length
    if data_start > len(data):
        raise DamagedCheckpoint(path, "its header is longer than the file, which is probably truncated")
    check_header_size(path, length)
    tensors = {}
    try:
        with safe_open(path, "np"):  # the library checks the header; its arrays would be copies
            header = json.loads(data[_LENGTH_BYTES:data_start].tobytes())
        metadata = header.pop("__metadata__", None) or {}
        for name, entry in header.items():
            if entry["dtype"] not in _DTYPES:
                raise SlmError(f"{path}: {name} has type {entry['dtype']}. Use the unquantised model.")
            start, stop = (data_start + offset for offset in entry["data_offsets"])
            tensors[name] = (
                data[start:stop].view(dtype_named(_DTYPES[entry["dtype"]])).reshape(entry["shape"])
            )
    except (SafetensorError, ValueError, TypeError) as error:
        raise DamagedCheckpoint(path, f"it is truncated or its header is wrong ({error})") from None
    raw = RawCheckpoint(path, "safetensors", tensors, metadata)
    if "slm_digest" in metadata or "slm" in metadata:  # either, since damage may have hit one of the keys
        raw.checksums.append(partial(_check_digest, path, data))
    return raw


def _check_digest(path: Path, data: np.ndarray) -> None:
    digest = xxhash.xxh3_64(data[:_DIGEST_START].data)
    for chunk in chunks(data[_DIGEST_END:]):
        digest.update(chunk)
    if digest.hexdigest().encode() != data[_DIGEST_START:_DIGEST_END].tobytes():
        raise DamagedCheckpoint(path, "its digest does not match, so it has changed since it was saved")


def write_safetensors(
    path: Path,
    tensors: Mapping[str, LazyTensor],
    metadata: Mapping[str, str] = {},
    *,
    with_digest: bool = False,
) -> None:
    """Write one tensor at a time. The library's writer needs them all in memory."""
    order = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)  # keeps every tensor aligned
    placeholder = {"slm_digest": "0" * 16} if with_digest else {}
    header: dict[str, object] = {"__metadata__": {**placeholder, "format": "pt", **metadata}}
    offset = 0
    for name in order:
        tensor = tensors[name]
        if tensor.dtype.name not in _CODES:
            raise SlmError(
                f"Tensor {name} has type {tensor.dtype}, which safetensors lacks. Write a .pt file."
            )
        span = [offset, offset + tensor.nbytes]
        offset += tensor.nbytes
        header[name] = {"dtype": _CODES[tensor.dtype.name], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    data_start = math.ceil((_LENGTH_BYTES + len(text)) / _ALIGNMENT) * _ALIGNMENT
    text = text.ljust(data_start - _LENGTH_BYTES)
    head = struct.pack("<Q", len(text)) + text
    digest = xxhash.xxh3_64(head[:_DIGEST_START] + head[_DIGEST_END:])
    with path.open("wb") as file:
        file.write(head)
        for name in order:
            array = tensors[name].make()
            data = raw_bytes(array)
            file.write(data)
            if with_digest:
                digest.update(data)
            release(array)
        if with_digest:
            file.seek(_DIGEST_START)
            file.write(digest.hexdigest().encode())
