"""What a file holds, before anything is known about the model."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from slm_cli.errors import SlmError
from slm_cli.numbers import short_bytes

MAX_HEADER_BYTES = 100_000_000  # a safetensors or GGUF header, or a pickle without its tensors

# What other trainers call these.
STEP_KEYS = ("step", "global_step", "iter_num", "completed_updates")
LOSS_KEYS = ("train_loss", "val_loss", "best_val_loss", "loss")

KeyPath = tuple[Any, ...]
"""The keys that lead to a dict inside other dicts."""

Value = TypeVar("Value")

# The prefixes that torch.compile and DistributedDataParallel put in names, at any depth.
_WRAPPER = re.compile(r"(?<![^.])(?:_orig_mod|module)\.")


@dataclass
class RawCheckpoint:
    path: Path
    format: str  # safetensors, gguf, torch or torch-legacy
    tensors: dict[str, np.ndarray]  # the state dict, under the names it was saved with
    entries: dict[Any, Any] = field(default_factory=dict)  # the whole pickle, or the file's metadata
    state_dict_path: KeyPath = ()  # where in `entries` the state dict is
    checksums: list[Callable[[], None]] = field(default_factory=list)  # each raises DamagedCheckpoint
    shards: list[Path] = field(default_factory=list)  # if `path` is their index, or one of them

    @property
    def is_one_pickle(self) -> bool:
        return self.format.startswith("torch") and not self.shards

    def verify(self) -> None:
        for check in self.checksums:
            check()


def check_header_size(path: Path, size: int) -> None:
    if size > MAX_HEADER_BYTES:
        raise SlmError(
            f"{path} has {short_bytes(size)} of data that is not tensors; the limit is "
            f"{short_bytes(MAX_HEADER_BYTES)}. Save the weights and their config by themselves."
        )


def nested_dicts(root: Any, depth: int = 3) -> Iterator[tuple[KeyPath, dict[Any, Any]]]:
    """Each dict near the top of a checkpoint, breadth first. A pickle may hold cycles."""
    queue: deque[tuple[KeyPath, Any]] = deque([((), root)])
    seen = set()
    while queue:
        key_path, value = queue.popleft()
        if isinstance(value, dict) and id(value) not in seen:
            seen.add(id(value))
            yield key_path, value
            if len(key_path) < depth:
                queue += (((*key_path, key), item) for key, item in value.items() if isinstance(item, dict))


def numbers_in(entries: Mapping[Any, Any], keys: tuple[str, ...]) -> dict[str, float]:
    """Those of `keys` that hold a finite number, even as a tensor."""
    found = {}
    for key in keys:
        value = entries.get(key)
        if isinstance(value, np.ndarray) and value.size == 1:
            value = value.item()
        if isinstance(value, int | float) and abs(value) < 1e18:  # which NaN and Inf are not
            found[key] = float(value)
    return found


def wrapper_prefixes(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(found for name in names for found in _WRAPPER.findall(name)))


def strip_wrappers(name: str) -> str:
    return _WRAPPER.sub("", name)


def without_wrappers(source: object, state: Mapping[str, Value]) -> dict[str, Value]:
    names = {name: strip_wrappers(name) if isinstance(name, str) else name for name in state}
    return renamed(source, state, names)


def renamed(source: object, state: Mapping[str, Value], names: Mapping[str, str]) -> dict[str, Value]:
    origins: dict[str, str] = {}
    for old, new in names.items():
        if origins.setdefault(new, old) != old:
            raise SlmError(
                f"{source}: {origins[new]} and {old} collide as {new} once their prefixes are stripped. "
                "Save only one of them."
            )
    return {new: state[old] for old, new in names.items()}
