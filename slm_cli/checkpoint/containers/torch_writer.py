"""Writing `torch.save` files: the one part of checkpoints that imports torch."""

import importlib
import io
import pickle
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from slm_cli.checkpoint.containers.pickles import ALLOWED, STORAGE_TYPES, full_name
from slm_cli.checkpoint.containers.torch_files import Archive, read_archive, reading
from slm_cli.checkpoint.values import dtype_named, identity, raw_bytes


def as_tensor(array: np.ndarray) -> torch.Tensor:
    """Shares memory with `array`, which is only ever read."""
    dtype = getattr(torch, array.dtype.name)
    if not array.size:
        return torch.empty(array.shape, dtype=dtype)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return torch.frombuffer(raw_bytes(array), dtype=dtype).view(array.shape)


def write_torch(path: Path, root: Any) -> None:
    """Save `root` with its arrays as tensors. An array that appears twice is stored once."""
    tensors: dict[object, torch.Tensor] = {}

    def converted(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return tensors.setdefault(identity(value), as_tensor(value))
        return {key: converted(item) for key, item in value.items()} if isinstance(value, dict) else value

    save(path, converted(root))


def save(path: Path, root: Any) -> None:
    with path.open("wb") as file:
        try:
            torch.save(root, file)
        except RuntimeError as error:  # how torch reports a full disk
            raise (
                error.__context__ if isinstance(error.__context__, OSError) else OSError(str(error))
            ) from None


def load_allowed(path: Path) -> Any:
    """The real objects of a file that names nothing outside the allow-list, with tensors on the CPU."""
    with reading(path), warnings.catch_warnings(action="ignore"):
        return _AllowListUnpickler(read_archive(path)).load()


class _AllowListUnpickler(pickle.Unpickler):
    def __init__(self, archive: Archive) -> None:
        super().__init__(io.BytesIO(archive.pickle), encoding="utf-8")
        self._archive = archive
        self._storages: dict[str, torch.UntypedStorage] = {}

    def find_class(self, module: str, name: str) -> Any:
        dotted = full_name(module, name)
        if dotted not in ALLOWED:
            raise NotImplementedError(dotted)
        if dotted in STORAGE_TYPES:
            return dtype_named(STORAGE_TYPES[dotted])
        if dotted in ("pathlib.PosixPath", "pathlib.WindowsPath") and name != type(Path()).__name__:
            name = f"Pure{name}"  # another system's paths exist here only in their pure form
        return getattr(importlib.import_module(dotted.rpartition(".")[0]), name)

    def persistent_load(self, pid: Any) -> Any:
        _, dtype, key, _device, count = pid[:5]
        if key not in self._storages:
            self._storages[key] = as_tensor(
                self._archive.storage(key, count * dtype.itemsize)
            ).untyped_storage()
        return torch.TypedStorage(wrap_storage=self._storages[key], dtype=getattr(torch, dtype.name))
