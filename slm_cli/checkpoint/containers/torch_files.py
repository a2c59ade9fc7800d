"""Reading `torch.save` files, in the zip format and the older one, as views of the mapped file."""

import io
import re
import struct
import zipfile
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from slm_cli.checkpoint.containers.contents import Contents, check_header_size
from slm_cli.checkpoint.containers.mapped import map_file, pieces
from slm_cli.checkpoint.containers.pickles import Inert, InertUnpickler, next_pickle
from slm_cli.checkpoint.problems import MAX_HEADER_BYTES, DamagedCheckpoint, listed
from slm_cli.errors import SlmError

LEGACY_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")
_WEIGHT_KEYS = ("model_state_dict", "model_state", "state_dict", "model", "module", "net", "weights")
_MAX_EXPANSION = 200  # of a compressed archive; real weights barely compress


@dataclass(frozen=True)
class Archive:
    format: str
    pickle: bytes
    storages: dict[str, np.ndarray]
    checksums: list[tuple[str, np.ndarray, int]]  # member name, its bytes, their CRC-32

    def storage(self, key: str, size: int) -> np.ndarray:
        if len(self.storages[key]) < size:
            raise ValueError("it is truncated")
        return self.storages[key][:size]


def read_torch(path: Path) -> Contents:
    with reading(path):
        archive = read_archive(path)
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
    location, state = found
    if odd := [f"{name} ({value.name})" for name, value in state.items() if _is_special_tensor(value)]:
        raise SlmError(
            f"{path} holds tensors that are not plain: {listed(odd)}. Save dense, unquantised ones."
        )
    tensors = {name: value for name, value in state.items() if isinstance(value, np.ndarray)}
    return Contents(path, archive.format, tensors, root, location, [_crc_check(path, archive)])


def _is_special_tensor(value: Any) -> bool:
    return isinstance(value, Inert) and str(value.name).startswith("torch.") and "_rebuild" in str(value.name)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except NotImplementedError as error:
        raise SlmError(f"{path} uses {error}, which slm cannot read. Save plain tensors instead.") from None
    except (SlmError, PermissionError, ImportError, NameError):
        raise  # none of these is the file's fault
    except Exception as error:  # what a broken pickle raises is documented as open-ended
        raise DamagedCheckpoint(path, f"it is truncated or corrupt ({str(error)[:200]})") from None


def read_archive(path: Path) -> Archive:
    data = map_file(path)
    return _read_zip(path, data) if data[:2].tobytes() == b"PK" else _read_legacy(data)


def _read_zip(path: Path, data: np.ndarray) -> Archive:
    members, checksums = {}, []
    with zipfile.ZipFile(path) as archive:
        if sum(info.file_size for info in archive.infolist()) > _MAX_EXPANSION * len(data):
            raise ValueError("its members claim to be far larger than the file")
        for info in archive.infolist():
            name = info.filename.partition("/")[2]
            if info.compress_type == zipfile.ZIP_STORED:
                name_and_extra = struct.unpack_from("<HH", data.data, info.header_offset + 26)
                start = info.header_offset + 30 + sum(name_and_extra)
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
    return Archive("torch", next_pickle(io.BytesIO(members["data.pkl"].tobytes())), storages, checksums)


def _read_legacy(data: np.ndarray) -> Archive:
    """Five pickles (magic, version, platform, object, storage keys), then each storage after its length."""
    stream = io.BytesIO(data[:MAX_HEADER_BYTES].tobytes())
    *_, body, keys = (next_pickle(stream) for _ in range(5))
    sizes: dict[str, int] = {}
    InertUnpickler(body, sizes.__setitem__).load()
    storages, offset = {}, stream.tell()
    for key in InertUnpickler(keys, sizes.__setitem__).load():
        storages[key] = data[offset + 8 : (offset := offset + 8 + sizes[key])]
    return Archive("torch-legacy", body, storages, [])


def _crc_check(path: Path, archive: Archive) -> Callable[[], None]:
    """`torch.load` ignores the zip's CRCs, so there a flipped bit loads silently."""

    def check() -> None:
        for name, member, expected in archive.checksums:
            crc = 0
            for piece in pieces(member):
                crc = zlib.crc32(piece, crc)
            if crc != expected:
                raise DamagedCheckpoint(path, f"the CRC checksum of its member {name} does not match")

    return check


def nested_dicts(root: Any, depth: int = 3) -> Iterator[tuple[tuple[Any, ...], dict[Any, Any]]]:
    """Each dict near the top of a checkpoint with the keys that lead to it, shallowest first."""
    queue: deque[tuple[tuple[Any, ...], Any]] = deque([((), root)])
    seen = set()
    while queue:
        location, value = queue.popleft()
        if isinstance(value, dict) and id(value) not in seen:
            seen.add(id(value))
            yield location, value
            if len(location) < depth:
                queue += (((*location, key), item) for key, item in value.items() if isinstance(item, dict))


def _find_state_dict(root: Any) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """The dict of tensors under a usual name, or else the largest; of two alike, not the moving average."""
    best, best_rank = None, (False, 0, False)
    for location, entry in nested_dicts(root):
        names = [name for name, value in entry.items() if isinstance(value, np.ndarray)]
        words = re.findall("[a-z]+", str(location).lower())
        if names and all(isinstance(name, str) for name in names) and "optim" not in " ".join(words):
            usual = bool(location) and all(key in _WEIGHT_KEYS for key in location)
            if (rank := (usual, len(names), "ema" not in words)) > best_rank:
                best, best_rank = (location, entry), rank
    return best
