"""slm's own checkpoint: one file with the weights, config, tokenizer and a digest, that opens alone.

Version 1, as safetensors: the weights under the names of `arch.tensors`, training state under `state.`,
the vocabulary as the bytes `tokenizer.data`, and the JSON of `describe` as the metadata entry `slm`.
As a .pt file: that same description as the entry `slm`, and the tensors as `model_state_dict`.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from slm_cli.arch.config import ModelConfig
from slm_cli.checkpoint.containers.contents import Contents
from slm_cli.checkpoint.containers.safetensors import read_safetensors, write_safetensors
from slm_cli.checkpoint.layouts import NATIVE
from slm_cli.checkpoint.problems import DamagedCheckpoint, listed
from slm_cli.checkpoint.values import Planned, is_finite, planned
from slm_cli.checkpoint.weights import Weights, checked_weights
from slm_cli.errors import SlmError
from slm_cli.files import atomic
from slm_cli.settings import ConfigError
from slm_cli.text.tokenizer import Tokenizer
from slm_cli.text.vocabularies import restore_tokenizer

__all__ = ["DamagedCheckpoint", "Native", "load_native", "save_native"]

VERSION = 1
TOKENIZER_DATA = "tokenizer.data"
STATE = "state."


@dataclass(frozen=True)
class Native:
    source: str
    config: ModelConfig
    tensors: dict[str, np.ndarray]
    stored_tokenizer: Tokenizer | None  # None if it was converted from a file that named none
    step: int | None
    info: dict[str, Any]
    state: dict[str, np.ndarray]

    @property
    def weights(self) -> Weights:
        return checked_weights(self.source, NATIVE, self.config, self.tensors)

    @property
    def tokenizer(self) -> Tokenizer:
        if self.stored_tokenizer is None:
            raise SlmError(f"{self.source} holds no tokenizer. Add one with `slm convert --tokenizer`.")
        return self.stored_tokenizer


def save_native(
    path: Path,
    config: ModelConfig,
    weights: Mapping[str, np.ndarray],
    tokenizer: Tokenizer,
    *,
    step: int | None = None,
    info: Mapping[str, Any] | None = None,
    state: Mapping[str, np.ndarray] | None = None,
) -> None:
    """Replace `path` in one step, or leave it as it was."""
    arrays = {**weights, **{STATE + name: array for name, array in (state or {}).items()}}
    if poisoned := [name for name, array in arrays.items() if not is_finite(array)]:
        raise SlmError(f"Not saving {path}: NaN or Inf in {listed(poisoned)}. Lower train.lr.")
    checked_weights(str(path), NATIVE, config, weights)
    with atomic(path) as draft:
        plans = {name: planned(name, array) for name, array in arrays.items()}
        write_native(draft, describe(config, tokenizer, step, info), plans | tokenizer_tensor(tokenizer))


def load_native(path: Path) -> Native:
    """Open one of our safetensors files, having checked its digest."""
    contents = read_safetensors(path)
    if not is_native(contents):
        raise DamagedCheckpoint(path, "it lacks slm's description of a model")
    verify_native(contents)
    return read_native(contents)


def describe(
    config: ModelConfig, tokenizer: Tokenizer | None, step: int | None, info: Mapping[str, Any] | None
) -> dict[str, Any]:
    vocabulary = tokenizer.describe() if tokenizer else None
    return {
        "version": VERSION,
        "config": config.to_dict(),
        "tokenizer": vocabulary,
        "step": step,
        "info": dict(info or {}),
    }


def tokenizer_tensor(tokenizer: Tokenizer | None) -> dict[str, Planned]:
    return (
        {TOKENIZER_DATA: planned(TOKENIZER_DATA, np.frombuffer(tokenizer.data, np.uint8))}
        if tokenizer
        else {}
    )


def write_native(path: Path, description: Mapping[str, Any], tensors: Mapping[str, Planned]) -> None:
    write_safetensors(path, tensors, {"slm": json.dumps(description)}, sealed=True)


def is_native(contents: Contents) -> bool:
    return "slm" in contents.entries


def verify_native(contents: Contents) -> None:
    try:
        contents.verify()
    except DamagedCheckpoint:
        with_version = _description(contents)["version"]
        if with_version <= VERSION:
            raise
        raise DamagedCheckpoint(
            contents.path, f"its digest fails, unless its format version {with_version} needs a newer slm"
        ) from None


def _description(contents: Contents) -> dict[str, Any]:
    entry = contents.entries["slm"]
    try:
        description: dict[str, Any] = json.loads(entry) if isinstance(entry, str) else entry
        if not math.isfinite(description["version"]):
            raise ValueError("no version")
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise DamagedCheckpoint(contents.path, f"its description is unreadable ({error})") from None
    return description


def read_native(contents: Contents) -> Native:
    description, tensors = _description(contents), dict(contents.tensors)
    if description["version"] > VERSION:
        raise SlmError(
            f"{contents.path} has format version {description['version']}, newer than the {VERSION} that "
            "this slm reads. Upgrade slm-cli."
        )
    state = {
        name.removeprefix(STATE): tensors.pop(name) for name in contents.tensors if name.startswith(STATE)
    }
    try:
        vocabulary, step = description["tokenizer"], description["step"]
        tokenizer = (
            restore_tokenizer(vocabulary, tensors.pop(TOKENIZER_DATA).tobytes()) if vocabulary else None
        )
        config, info = ModelConfig(**description["config"]), dict(description["info"])
        return Native(
            str(contents.path), config, tensors, tokenizer, None if step is None else int(step), info, state
        )
    except (ConfigError, ValueError, TypeError, LookupError, OverflowError) as error:
        raise DamagedCheckpoint(contents.path, f"its description is wrong ({error})") from None
    except SlmError as error:
        raise SlmError(f"{contents.path}: {error}") from None
