"""Reading `torch.save` files, in the zip format and the older one, as views of the mapped file."""

import errno
import io
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from slm_cli.checkpoint.containers.arrays import chunks, map_file
from slm_cli.checkpoint.containers.pickles import Inert, InertUnpickler, next_pickle
from slm_cli.checkpoint.containers.raw import (
    MAX_HEADER_BYTES,
    KeyPath,
    RawCheckpoint,
    check_header_size,
    nested_dicts,
)
from slm_cli.checkpoint.errors import DamagedCheckpoint
from slm_cli.errors import SlmError, listed

LEGACY_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")
_WEIGHT_KEYS = ("model_state_dict", "model_state", "state_dict", "model", "module", "net", "weights")
_LOCAL_HEADER = struct.Struct("<26xHH")
_MAX_EXPANSION = 200  # of a compressed archive; real weights barely compress


@dataclass(frozen=True)
class _Archive:
    format: str
    pickle: bytes
    storages: dict[str, np.ndarray]
    checksums: list[tuple[str, np.ndarray, int]]  # member name, its bytes, their CRC-32

    def storage(self, key: str, size: int) -> np.ndarray:
        if len(self.storages[key]) < size:
            raise ValueError("it is truncated")
        return self.storages[key][:size]


def read_torch(path: Path) -> RawCheckpoint:
    with _reading(path):
        archive = _read_archive(path)
        root = InertUnpickler(archive.pickle, archive.storage).load()
    if isinstance(root, Inert) and "_modules" in root:
        raise SlmError(
            f"{path} holds a whole pickled {root.name}, which only its own code can rebuild. "
            "Save model.state_dict() instead."
        )
    if isinstance(root, list | tuple):  # such as (weights, optimizer, epoch)
        root = dict(enumerate(root))
    found = _find_state_dict(root)
    if found is None:
        raise SlmError(f"{path} is a torch file, but it holds no state dict. Give a model's checkpoint.")
    key_path, state = found
    if odd := [f"{name} ({value.name})" for name, value in state.items() if _is_special_tensor(value)]:
        raise SlmError(
            f"{path} holds tensors that are not plain: {listed(odd)}. Save dense, unquantised ones."
        )
    tensors = {name: value for name, value in state.items() if isinstance(value, np.ndarray)}
    return RawCheckpoint(path, archive.format, tensors, root, key_path, [_crc_check(path, archive)])


def _is_special_tensor(value: Any) -> bool:
    return isinstance(value, Inert) and str(value.name).startswith("torch.") and "_rebuild" in str(value.name)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except NotImplementedError as error:
        raise SlmError(f"{path} uses {error}, which slm cannot read. Save plain tensors instead.") from None
    except (SlmError, ImportError, NameError):
        raise  # none of these is the file's fault
    except Exception as error:  # what a broken pickle raises is documented as open-ended
        # Nor is a failure of the system. EINVAL is what a seek to a corrupt offset gives.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        raise DamagedCheckpoint(path, f"it is truncated or corrupt ({str(error)[:200]})") from None


def _read_archive(path: Path) -> _Archive:
    data = map_file(path)
    return _read_zip(path, data) if data[:2].tobytes() == b"PK" else _read_legacy(data)


def _read_zip(path: Path, data: np.ndarray) -> _Archive:
    members, checksums = {}, []
    with zipfile.ZipFile(path) as archive:
        if sum(info.file_size for info in archive.infolist()) > _MAX_EXPANSION * len(data):
            raise ValueError("its members claim to be far larger than the file")
        for info in archive.infolist():
            name = info.filename.partition("/")[2]
            if info.compress_type == zipfile.ZIP_STORED:
                start = _data_offset(data, info)
                members[name] = data[start : start + info.file_size]
            else:
                members[name] = np.frombuffer(archive.read(info), np.uint8)
            if info.CRC:  # torch can be told to write zeros
                checksums.append((name, members[name], info.CRC))
    if "data.pkl" not in members or "constants.pkl" in members:
        kind = "a TorchScript program" if "constants.pkl" in members else "a zip archive"
        raise SlmError(f"{path} is {kind}, not a checkpoint. Give a file that holds a state dict.")
    if "byteorder" in members and members["byteorder"].tobytes() == b"big":
        raise NotImplementedError("big-endian numbers")
    check_header_size(path, len(members["data.pkl"]))
    storages = {name.removeprefix("data/"): member for name, member in members.items()}
    return _Archive("torch", next_pickle(io.BytesIO(members["data.pkl"].tobytes())), storages, checksums)


def _data_offset(data: np.ndarray, member: zipfile.ZipInfo) -> int:
    """zipfile does not say where a member's bytes start: after its local header, name and extra field."""
    name_length, extra_length = _LOCAL_HEADER.unpack_from(data.data, member.header_offset)
    return int(member.header_offset + _LOCAL_HEADER.size + name_length + extra_length)


def _read_legacy(data: np.ndarray) -> _Archive:
    """Five pickles (magic, version, platform, object, storage keys), then each storage after its length."""
    stream = io.BytesIO(data[:MAX_HEADER_BYTES].tobytes())
    *_, body, keys = (next_pickle(stream) for _ in range(5))
    sizes: dict[str, int] = {}  # in bytes, which only a first pass over the object tells
    InertUnpickler(body, sizes.__setitem__).load()
    storages, offset = {}, stream.tell()
    for key in InertUnpickler(keys, sizes.__setitem__).load():
        start = offset + 8  # the length is an int64
        offset = start + sizes[key]
        storages[key] = data[start:offset]
    return _Archive("torch-legacy", body, storages, [])


def _crc_check(path: Path, archive: _Archive) -> Callable[[], None]:
    """`torch.load` ignores the zip's CRCs, so there a flipped bit loads silently."""

    def check() -> None:
        for name, member, expected in archive.checksums:
            crc = 0
            for chunk in chunks(member):
                crc = zlib.crc32(chunk, crc)
            if crc != expected:
                raise DamagedCheckpoint(path, f"the CRC checksum of its member {name} does not match")

    return check


def _find_state_dict(root: Any) -> tuple[KeyPath, dict[str, Any]] | None:
    """The dict of tensors under a usual name, or else the largest; of two alike, not the moving average."""
    best, best_rank = None, (False, 0, False)
    for key_path, entry in nested_dicts(root):
        names = [name for name, value in entry.items() if isinstance(value, np.ndarray)]
        words = re.findall("[a-z]+", str(key_path).lower())
        is_optimizer = any("optim" in word for word in words)
        if not names or is_optimizer or not all(isinstance(name, str) for name in names):
            continue
        has_usual_name = bool(key_path) and all(key in _WEIGHT_KEYS for key in key_path)
        rank = (has_usual_name, len(names), "ema" not in words)
        if rank > best_rank:
            best, best_rank = (key_path, entry), rank
    return best
