"""slm's own checkpoint: one file with the weights, config, tokenizer and a digest, that opens alone.

Version 1, as safetensors: the weights under the names of `arch.tensors`, training state under `state.`,
the vocabulary as the bytes `tokenizer.data`, and the JSON of `describe` as the metadata entry `slm`.
As a .pt file: that same description as the entry `slm`, and the tensors as `model_state_dict`.

Version 2 adds settings to the config, such as sliding windows. Only a model that uses them is written as
version 2, so that an older slm asks for an upgrade, and still opens every other file.

Version 3 is for the saves of a LoRA run alone, which hold adapters in place of weights (`adapters/runs.py`).
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from slm_cli.arch.config import ModelConfig
from slm_cli.checkpoint.containers.arrays import LazyTensor, is_finite
from slm_cli.checkpoint.containers.raw import RawCheckpoint, nested_dicts, without_wrappers
from slm_cli.checkpoint.containers.safetensors import read_safetensors, write_safetensors
from slm_cli.checkpoint.errors import DamagedCheckpoint
from slm_cli.checkpoint.families.base import NATIVE, Tensors
from slm_cli.checkpoint.weights import Checkpoint, check_tensors
from slm_cli.errors import SlmError, listed
from slm_cli.files import atomic
from slm_cli.settings import ConfigError
from slm_cli.text.tokenizer import Tokenizer
from slm_cli.text.vocabularies import restore_tokenizer

VERSION = 3
ADAPTER = "adapter"  # the entry of `info` that marks such a save
TOKENIZER_DATA = "tokenizer.data"
STATE = "state."


def save_native(
    path: Path,
    config: ModelConfig,
    weights: Tensors,
    tokenizer: Tokenizer,
    *,
    step: int | None = None,
    info: Mapping[str, Any] | None = None,
    state: Tensors | None = None,
) -> None:
    """Replace `path` in one step, or leave it as it was."""
    arrays = {**weights, **{STATE + name: array for name, array in (state or {}).items()}}
    if not_finite := [name for name, array in arrays.items() if not is_finite(array)]:
        raise SlmError(f"Not saving {path}: NaN or Inf in {listed(not_finite)}. Lower train.lr.")
    if ADAPTER not in (info or {}):
        check_tensors(str(path), NATIVE, config, weights)
    tensors = {name: LazyTensor.of(name, array) for name, array in arrays.items()}
    with atomic(path) as draft:
        write_native(draft, describe(config, tokenizer, step, info), tensors | tokenizer_tensor(tokenizer))


def load_native(path: Path) -> Checkpoint:
    """Open one of our safetensors files, having checked its digest."""
    raw = read_safetensors(path)
    if not is_native(raw):
        raise DamagedCheckpoint(path, "it lacks slm's description of a model")
    verify(raw)
    return read_native(raw)


def describe(
    config: ModelConfig, tokenizer: Tokenizer | None, step: int | None, info: Mapping[str, Any] | None
) -> dict[str, Any]:
    whole_model_version = 1 if config.fits_version_1 else 2
    return {
        "version": VERSION if ADAPTER in (info or {}) else whole_model_version,
        "config": config.to_stored(),
        "tokenizer": tokenizer.describe() if tokenizer else None,
        "step": step,
        "info": dict(info or {}),
    }


def tokenizer_tensor(tokenizer: Tokenizer | None) -> dict[str, LazyTensor]:
    if tokenizer is None:
        return {}
    return {TOKENIZER_DATA: LazyTensor.of(TOKENIZER_DATA, np.frombuffer(tokenizer.data, np.uint8))}


def write_native(path: Path, description: Mapping[str, Any], tensors: Mapping[str, LazyTensor]) -> None:
    write_safetensors(path, tensors, {"slm": json.dumps(description)}, with_digest=True)


def is_native(raw: RawCheckpoint) -> bool:
    return "slm" in raw.entries


def verify(raw: RawCheckpoint) -> None:
    """Check any file's checksums. A later version of ours may compute its digest another way."""
    try:
        raw.verify()
    except DamagedCheckpoint:
        if not is_native(raw) or (version := read_description(raw)["version"]) <= VERSION:
            raise
        raise DamagedCheckpoint(
            raw.path, f"its digest fails, unless its format version {version} needs a newer slm"
        ) from None


def optimizer_state(raw: RawCheckpoint) -> list[np.ndarray]:
    """Of any file: ours keep it under STATE, and other trainers in an entry named after the optimizer."""
    if is_native(raw):
        return [array for name, array in raw.tensors.items() if name.startswith(STATE)]
    arrays: list[np.ndarray] = []
    for key, entry in raw.entries.items():
        if "optim" in str(key):
            for optimizer in entry if isinstance(entry, list) else [entry]:
                for _, state in nested_dicts(optimizer):
                    arrays += (value for value in state.values() if isinstance(value, np.ndarray))
    return arrays


def read_description(raw: RawCheckpoint) -> dict[str, Any]:
    """What `describe` gave."""
    entry = raw.entries["slm"]
    try:
        description: dict[str, Any] = json.loads(entry) if isinstance(entry, str) else entry
        if not math.isfinite(description["version"]):
            raise ValueError("no version")
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise DamagedCheckpoint(raw.path, f"its description is unreadable ({error})") from None
    return description


def read_native(raw: RawCheckpoint) -> Checkpoint:
    description = read_description(raw)
    if description["version"] > VERSION:
        raise SlmError(
            f"{raw.path} has format version {description['version']}, newer than the {VERSION} that "
            "this slm reads. Upgrade slm-cli."
        )
    state = {name.removeprefix(STATE): array for name, array in raw.tensors.items() if name.startswith(STATE)}
    tensors = {name: array for name, array in raw.tensors.items() if not name.startswith(STATE)}
    try:
        config, info = ModelConfig(**description["config"]), dict(description["info"])
        step = None if description["step"] is None else int(description["step"])
        tokenizer = None
        if description["tokenizer"]:
            tokenizer = restore_tokenizer(description["tokenizer"], tensors.pop(TOKENIZER_DATA).tobytes())
    except (ConfigError, ValueError, TypeError, LookupError, OverflowError) as error:
        # Not DamagedCheckpoint: the digest finds damage, and a trainer must not set a whole save aside.
        raise SlmError(
            f"{raw.path} has a description that this slm cannot read ({error}). Open it with the slm that "
            "wrote it; `slm inspect-ckpt --verify` says whether the file is damaged."
        ) from None
    except SlmError as error:
        raise SlmError(f"{raw.path}: {error}") from None
    return Checkpoint(
        str(raw.path), NATIVE, config, without_wrappers(raw.path, tensors), step, info, state, tokenizer
    )
