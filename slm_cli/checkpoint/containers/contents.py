"""What a container holds, before anything is known about the model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from slm_cli.checkpoint.problems import MAX_HEADER_BYTES
from slm_cli.errors import SlmError
from slm_cli.numbers import short_bytes


@dataclass
class Contents:
    path: Path
    format: str
    tensors: dict[str, np.ndarray]  # the state dict, under the names it was saved with
    entries: dict[Any, Any] = field(default_factory=dict)  # all that was saved beside it
    location: tuple[Any, ...] = ()  # the keys that lead to the state dict in a pickle
    checksums: list[Callable[[], None]] = field(default_factory=list)  # each raises DamagedCheckpoint
    shards: list[Path] = field(default_factory=list)  # if `path` is their index

    def verify(self) -> None:
        for check in self.checksums:
            check()


def check_header_size(path: Path, size: int) -> None:
    if size > MAX_HEADER_BYTES:
        raise SlmError(
            f"{path} has {short_bytes(size)} of data that is not tensors; the limit is "
            f"{short_bytes(MAX_HEADER_BYTES)}. Save the weights and their config by themselves."
        )
