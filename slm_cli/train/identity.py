"""What makes a run the same run, and the refusal when a folder holds another."""

import os
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from slm_cli.arch.config import ModelConfig
from slm_cli.checkpoint.training import train_settings
from slm_cli.checkpoint.weights import Checkpoint
from slm_cli.data.sources import hash_values
from slm_cli.errors import SlmError
from slm_cli.files import user_path, without_home
from slm_cli.recipe import BUDGETS, DEFAULT_PIECES, FREE_SETTINGS, Recipe, TrainSection
from slm_cli.text.tokenizer import Tokenizer

Identity = dict[str, Any]

# The [train] keys that change what is learnt.
_DEFINING = [key.name for key in fields(TrainSection) if key.name not in (*BUDGETS, *FREE_SETTINGS, "out")]

_MODEL_PATHS = ("train.init_from", "train.base")
# Settings whose default is now "auto": the last version of the run folder with a fixed one, and its value.
_DEFAULTS_BEFORE_AUTO = {
    "train.weight_decay": (1, 0.1),
    "model.dropout": (1, 0.0),
    "train.optimizer": (2, "muon"),
}


def identify(
    recipe: Recipe, config: ModelConfig, tokenizer: Tokenizer | None = None, data_digest: str = ""
) -> Identity:
    """As much as is known so far. The tokenizer and the data go by their digests, so files may move."""
    identity = {f"model.{key}": value for key, value in config.to_dict().items()}
    identity["model.dropout"] = recipe.model.get("dropout", "auto")
    identity |= {f"train.{key}": getattr(recipe.train, key) for key in _DEFINING}
    identity |= {key: without_home(identity[key]) for key in _MODEL_PATHS if identity[key]}
    if tokenizer:
        identity["tokenizer"] = f"{tokenizer.kind} {tokenizer.digest[:16]}"
    if data_digest:
        identity["data"] = data_digest[:16]
    return identity


def tokenizer_request(recipe: Recipe) -> str:
    """A digest of how the tokenizer was asked for. While that stays, a resume needs only its saved copy."""
    return hash_values(
        {key: getattr(recipe.tokenizer, key) for key in ("kind", "vocab_size", "path", "words")}
    )


def asks_for_same_tokenizer(recipe: Recipe, saved: Checkpoint) -> bool:
    """A run's recipe.toml spells out the kind and the size, which its first recipe may have left unsaid."""
    section = recipe.tokenizer
    sizes = (section.vocab_size, None) if section.vocab_size == DEFAULT_PIECES else (section.vocab_size,)
    spellings = [
        replace(section, kind=kind, vocab_size=size) for kind in (section.kind, None) for size in sizes
    ]
    return any(
        each.implied_kind == section.implied_kind
        and tokenizer_request(replace(recipe, tokenizer=each)) == saved.info["tokenizer_request"]
        for each in spellings
    )


def stored_identity(saved: Checkpoint) -> Identity:
    """The identity that a run began with, as this version of slm would have recorded it."""
    # The config and the defaults supply the settings that did not exist when the run was saved.
    identity = {f"model.{key}": value for key, value in saved.config.to_dict().items()}
    identity |= {f"train.{key}": getattr(TrainSection, key) for key in _DEFINING} | saved.info["identity"]
    for key, (last_version, old_default) in _DEFAULTS_BEFORE_AUTO.items():
        if saved.info["run_version"] <= last_version and identity[key] == old_default:
            identity[key] = "auto"
    return identity


def refuse_changes(
    recipe: Recipe, saved: Checkpoint, now: Identity, changed_files: Callable[[], list[str]] = list
) -> None:
    before = stored_identity(saved)
    # Writing out the value that the run chose, in place of its default, changes nothing.
    chosen = {f"train.{key}": value for key, value in train_settings(saved.info).items()}
    chosen = {
        "train.freeze_embeddings": False,
        "train.rehearsal": 0,
        "model.dropout": saved.config.dropout,
    } | chosen
    for key in _MODEL_PATHS:
        is_typed = key.removeprefix("train.") in recipe.assigned_keys("train")
        if _is_same_model(before[key], now[key], is_typed):
            del before[key]
    changes = []
    for key, value in now.items():
        if before.get(key, value) == value or (key in chosen and chosen[key] == value):
            continue
        if key == "data":
            causes = changed_files() or [
                "the text, or a setting under [data] such as data.val_fraction, differs"
            ]
            changes += [f"data: {cause}" for cause in causes]
        else:
            old = chosen.get(key, before[key]) if before[key] in (None, "auto") else before[key]
            changes.append(f"{key}: {_show(old)} before, {_show(value)} now")
    if changes:
        raise different_run(recipe, changes)


def _is_same_model(before: str | None, now: str | None, is_typed: bool) -> bool:
    """Whether these are two spellings of one path.

    A run's recipe.toml holds an absolute path, where the run may have been given one from another working
    directory, or from before its project was moved. Unless `now` was typed, the same ending is enough.
    """
    if not (before and now):
        return False
    old, new = Path(os.path.normpath(user_path(before))), user_path(now)
    if old.resolve() == new.resolve():
        return True
    if is_typed or (old.is_absolute() and old.exists()):
        return False
    ending = [old.name] if old.is_absolute() else [part for part in old.parts if part != ".."]
    parts = Path(os.path.abspath(new)).parts  # noqa: PTH100
    return list(parts[len(parts) - len(ending) :]) == ending


def different_run(recipe: Recipe, changes: list[str]) -> SlmError:
    listed = "".join(f"\n  {change}" for change in changes)
    return SlmError(
        f"{recipe.out} holds a different run:{listed}\n"
        "Undo the change to resume it, or choose another --out; --init-from can start from its weights."
    )


def _show(value: object) -> str:
    if isinstance(value, float):
        return repr(float(f"{value:.8g}"))
    return "unset" if value is None else str(value)
