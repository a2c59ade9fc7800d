"""How far a checkpoint was trained, under the names that its trainer used."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from slm_cli.checkpoint.containers.contents import Contents
from slm_cli.checkpoint.containers.torch_files import nested_dicts
from slm_cli.checkpoint.locate import Place
from slm_cli.checkpoint.native import STATE, is_native
from slm_cli.errors import SlmError
from slm_cli.files import read_json

STEP_KEYS = ("step", "global_step", "iter_num", "completed_updates")
LOSS_KEYS = ("train_loss", "val_loss", "best_val_loss", "loss")


def history(contents: Contents, place: Place) -> tuple[int | None, dict[str, float]]:
    """The step and the losses."""
    entries = contents.entries
    if contents.path.name == "model.pt" and (meta := place.find("meta.json")):  # CyberSLM's fine-tuning
        with suppress(SlmError):  # the model does not depend on it
            entries = read_json(meta) | entries
    steps = _numbers(entries, STEP_KEYS).values()
    return next(map(int, steps), None), losses(entries)


def losses(entries: Mapping[Any, Any]) -> dict[str, float]:
    return _numbers(entries, LOSS_KEYS)


def optimizer_state(contents: Contents) -> list[np.ndarray]:
    if is_native(contents):
        return [array for name, array in contents.tensors.items() if name.startswith(STATE)]
    saved = [value for key, value in contents.entries.items() if "optim" in str(key)]
    optimizers = [item for value in saved for item in (value if isinstance(value, list) else [value])]
    values = (value for each in optimizers for _, entry in nested_dicts(each) for value in entry.values())
    return [value for value in values if isinstance(value, np.ndarray)]


def _numbers(entries: Mapping[Any, Any], keys: tuple[str, ...]) -> dict[str, float]:
    found = {}
    for key in keys:
        value = entries.get(key)
        value = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
        if isinstance(value, int | float) and abs(value) < 1e18 and not math.isnan(value):
            found[key] = float(value)
    return found
