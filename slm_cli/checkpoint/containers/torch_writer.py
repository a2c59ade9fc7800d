"""Writing `torch.save` files: the one part of checkpoints that imports torch."""

import importlib
import os
import pickle
import re
import warnings
import zipfile
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
import torch

from slm_cli.checkpoint.containers.arrays import raw_bytes, storage_key
from slm_cli.checkpoint.containers.pickles import ALLOWED, RENAMED_MODULES
from slm_cli.errors import SlmError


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
            return tensors.setdefault(storage_key(value), as_tensor(value))
        return {key: converted(item) for key, item in value.items()} if isinstance(value, dict) else value

    save(path, converted(root))


def save(path: Path, root: Any) -> None:
    with path.open("wb") as file:
        try:
            torch.save(root, file)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):  # how torch reports a full disk
                raise error.__context__ from None
            raise


def load_objects(path: Path) -> Any:
    """The real objects of a file that names nothing outside ALLOWED, with its tensors on the CPU."""
    try:
        with torch.serialization.safe_globals(_safe_globals()), warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=_can_be_mapped(path))
    except pickle.UnpicklingError as error:
        cause = re.search(r"WeightsUnpickler error:\s*(.{1,120})", str(error))
        raise SlmError(
            f"torch's safe loader cannot rebuild all of {path} ({cause[1] if cause else 'no reason given'}), "
            "as with any file saved with a pickle_protocol above 2. Add --weights-only to copy the weights "
            "and their config."
        ) from None


def _can_be_mapped(path: Path) -> bool:
    """torch maps a zip's members as they lie, even if another program has compressed them."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return all(member.compress_type == zipfile.ZIP_STORED for member in archive.infolist())


def _safe_globals() -> list[Any]:
    """ALLOWED as (object, name) pairs, under every name that a pickle may have for it."""
    # A path of another system exists here only in its pure form.
    foreign = (
        {"pathlib.PosixPath": PurePosixPath} if os.name == "nt" else {"pathlib.WindowsPath": PureWindowsPath}
    )
    pairs: list[Any] = [getattr(np.dtypes, name) for name in np.dtypes.__all__]  # built, though never named
    for dotted in ALLOWED:
        module, _, name = dotted.rpartition(".")
        if module in ("torch", "torch._utils", "torch.storage"):  # torch allows these itself
            continue
        value = foreign.get(dotted) or getattr(importlib.import_module(module), name)
        other_names = (module.replace(new, old) for old, new in RENAMED_MODULES.items())
        pairs += [(value, f"{each}.{name}") for each in {module, *other_names}]
    return pairs
