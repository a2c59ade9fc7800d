"""Moving any state dict between containers without its wrapper prefixes, whatever its model."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from slm_cli.checkpoint.containers.arrays import LazyTensor, is_float, release, same_values, storage_key
from slm_cli.checkpoint.containers.pickles import Inert, unsafe_entries
from slm_cli.checkpoint.containers.raw import (
    LOSS_KEYS,
    STEP_KEYS,
    RawCheckpoint,
    strip_wrappers,
    without_wrappers,
)
from slm_cli.checkpoint.containers.safetensors import write_safetensors
from slm_cli.checkpoint.errors import ReadBackFailed
from slm_cli.checkpoint.locate import read_file
from slm_cli.checkpoint.tokenizer import TOKENIZER_ENTRY
from slm_cli.errors import SlmError, listed

log = logging.getLogger(__name__)

# What --weights-only keeps beside the weights: without these, they would not open.
_DESCRIBING = (
    *("config", "model_args", "model_config", "hyper_parameters", "schema", "tokenizer", "weight_policy"),
    *(TOKENIZER_ENTRY, *STEP_KEYS, *LOSS_KEYS),
)
_LEFT_OUT = object()


def copy_state_dict(
    raw: RawCheckpoint, path: Path, to_torch: bool, dtype: np.dtype | None, weights_only: bool
) -> None:
    tensors = without_wrappers(raw.path, raw.tensors)
    outputs = {name: LazyTensor.of(name, array, dtype) for name, array in tensors.items()}
    others = [key for key in raw.entries if key not in (*raw.state_dict_path[:1], *raw.tensors)]
    if not to_torch:
        if raw.is_one_pickle and others:
            log.warning("Safetensors holds only the weights, not %s.", listed(others))
        write_safetensors(path, outputs)
    else:
        from slm_cli.checkpoint.containers.torch_writer import write_torch

        by_storage = {storage_key(array): outputs[name] for name, array in tensors.items()}
        made = {key: output.make() for key, output in by_storage.items()}  # tied tensors stay tied
        state = {name: made[storage_key(array)] for name, array in tensors.items()}
        if raw.is_one_pickle and not weights_only:
            _copy_everything(raw, path, state if dtype is not None else {})
        else:
            write_torch(path, _with_description(raw, state))
    written = read_file(path)
    written.verify()
    for name, output in outputs.items():
        if name not in written.tensors or not same_values(written.tensors[name], output.make()):
            raise ReadBackFailed(path, name)
        release(written.tensors[name])
        release(tensors[name])


def _copy_everything(raw: RawCheckpoint, path: Path, recast: dict[str, np.ndarray]) -> None:
    from slm_cli.checkpoint.containers.torch_writer import as_tensor, load_objects, save

    if unsafe := [f"{where} ({name})" for where, name in unsafe_entries(raw.entries)]:
        raise SlmError(
            f"{raw.path} holds entries that only their own code can rebuild, which slm never runs: "
            f"{listed(unsafe)}. Add --weights-only to leave them out."
        )
    state = root = load_objects(raw.path)
    _strip_everywhere(raw.path, root)
    for key in raw.state_dict_path:
        state = (state if isinstance(state, dict | list | tuple) else vars(state))[key]
    tensors = {id(array): as_tensor(array) for array in recast.values()}
    state.update({name: tensors[id(array)] for name, array in recast.items() if is_float(array.dtype)})
    save(path, root)


def _strip_everywhere(source: Path, root: Any) -> None:
    """In place, in every state dict: a checkpoint may also hold an averaged model or a second network."""
    import torch

    stack, seen = [root], set()
    while stack:
        entry = stack.pop()
        entry = entry if isinstance(entry, dict | list | tuple) else getattr(entry, "__dict__", None)
        if id(entry) in seen or not isinstance(entry, dict | list | tuple):
            continue
        seen.add(id(entry))
        values = list(entry.values() if isinstance(entry, dict) else entry)
        stack += values
        if isinstance(entry, dict) and any(isinstance(value, torch.Tensor) for value in values):
            stripped = without_wrappers(source, entry)
            entry.clear()
            entry.update(stripped)
            if versions := getattr(entry, "_metadata", None):  # by module, for load_state_dict
                renamed = (
                    (strip_wrappers(f"{module}.").rstrip("."), item) for module, item in versions.items()
                )
                entry._metadata = type(versions)(renamed)  # type: ignore[attr-defined]


def _with_description(raw: RawCheckpoint, state: dict[str, Any]) -> dict[Any, Any]:
    """The weights where they were, and the plain data that says what they are."""
    if not raw.state_dict_path:
        return state
    for key in reversed(raw.state_dict_path):
        state = {key: state}
    kept = {key: _plain(value, depth=4) for key, value in raw.entries.items() if key in _DESCRIBING}
    root = {key: value for key, value in kept.items() if value is not _LEFT_OUT} | state
    if dropped := [key for key in raw.entries if key not in root]:
        log.info("Left out: %s.", listed(dropped))
    return root


def _plain(value: Any, depth: int) -> Any:
    """Without anything that needs a class: a dataclass or a Namespace becomes a dict of its fields."""
    if value is None or isinstance(value, str | int | float | np.ndarray):
        return value
    if depth and isinstance(value, list | tuple):
        items = [_plain(item, depth - 1) for item in value]
        return _LEFT_OUT if any(item is _LEFT_OUT for item in items) else type(value)(items)
    if depth and isinstance(value, dict) and (value or not isinstance(value, Inert)):
        fields = {key: _plain(item, depth - 1) for key, item in value.items() if isinstance(key, str | int)}
        return {key: item for key, item in fields.items() if item is not _LEFT_OUT}
    return _LEFT_OUT
