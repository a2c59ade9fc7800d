"""From a recipe to everything that a run is made of: model, tokenizer, data and tuning."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from slm_cli.arch.config import ModelConfig
from slm_cli.checkpoint.native import Native
from slm_cli.checkpoint.open import open_checkpoint
from slm_cli.data.prepare import prepared_tokenizer
from slm_cli.data.sources import Source
from slm_cli.data.training import Batch, TrainingData, training_data
from slm_cli.data.vocabulary import train_tokenizer
from slm_cli.errors import SlmError
from slm_cli.progress import Progress
from slm_cli.recipe import DEFAULT_PIECES, Recipe
from slm_cli.settings import ConfigError
from slm_cli.text.tokenizer import Tokenizer
from slm_cli.text.vocabularies import load_tokenizer, word_tokenizer
from slm_cli.train.tuning import Tuning, choose_context, choose_sequences, choose_tuning, count_steps

log = logging.getLogger(__name__)

# The [train] keys that change what is learnt. With the model, tokenizer and data they identify a run.
_DEFINING = (
    "batch_tokens", "context", "optimizer", "lr", "weight_decay", "grad_clip", "warmup_steps", "schedule",
    "decay_fraction", "final_lr_fraction", "seed", "eval_tokens", "init_from",
)  # fmt: skip


@dataclass(frozen=True)
class Start:
    """The model before the first step. Without weights it is initialised afresh."""

    config: ModelConfig
    tokenizer: Tokenizer
    weights: Mapping[str, np.ndarray] | None = None


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    config: ModelConfig
    data: TrainingData
    tuning: Tuning

    @property
    def epochs(self) -> float:
        return self.tuning.steps * self.tuning.sequences / len(self.data.train)

    def batch(self, done: int) -> Batch:
        """The whole batch that follows `done` steps. It depends on nothing else but the seed."""
        windows, count = self.data.train, self.tuning.sequences
        return windows.take(windows.shuffled(self.tuning.seed, done * count, count))

    def val_windows(self) -> np.ndarray:
        """The same windows every time, spread evenly over the held-out data."""
        count = min(self.tuning.eval_sequences, len(self.data.val))
        return np.arange(count) * len(self.data.val) // count

    def record(self) -> dict[str, Any]:
        """What each checkpoint keeps, for `make_plan` to hold a later recipe against."""
        identity = _settings(self.recipe, self.config) | _contents(self.data)
        return {"recipe": self.recipe.name, "identity": identity, "tuning": asdict(self.tuning)}


def data_source(recipe: Recipe, location: str | None = None) -> Source:
    location = location or recipe.data.source
    if not location:
        raise ConfigError(
            f"Recipe {recipe.name} names no text to train on. Add --data with a file or folder."
        )
    return Source(location, recipe.data.text_field, recipe.data.encoding)


def find_start(recipe: Recipe, saved: Native | None, progress: Progress) -> Start:
    """`saved` is a checkpoint of this run, if there is one. The run resumes from it if it has state."""
    origin = recipe.train.init_from
    weights = saved.weights if saved and saved.state else None
    if saved:  # before any long wait for a tokenizer or data
        scratch = recipe.preset and not origin
        config = recipe.model_config(saved.config.vocab_size) if scratch else _adapt(saved.config, recipe)
        _refuse_changes(recipe, saved, _settings(recipe, config))
        if origin and weights:  # what it started from may be gone by now
            return Start(config, saved.tokenizer, weights)
    if origin:
        return _open_start(recipe, origin)
    tokenizer = _make_tokenizer(recipe, progress)
    return Start(recipe.model_config(tokenizer.size), tokenizer, weights)


def make_plan(recipe: Recipe, start: Start, saved: Native | None, progress: Progress) -> Plan:
    train, section = recipe.train, recipe.data
    context = saved.info["tuning"]["context"] if saved else choose_context(recipe, start.config)
    sequences = saved.info["tuning"]["sequences"] if saved else choose_sequences(train, context)
    budget = train.tokens or (train.steps or 0) * sequences * context
    data = training_data(
        data_source(recipe),
        start.tokenizer,
        context,
        val_source=data_source(recipe, section.val_source) if section.val_source else None,
        val_fraction=section.val_fraction,
        max_tokens=budget + sequences * context if budget else None,
        progress=progress,
    )
    if not saved:
        tuning = choose_tuning(train, start.config, context, len(data.train))
        if train.batch_tokens not in (None, tuning.batch_tokens):
            log.info("The batch is %d tokens, a whole number of sequences.", tuning.batch_tokens)
        return Plan(recipe, start.config, data, tuning)

    steps, planned = count_steps(train, sequences, context, len(data.train)), saved.info["tuning"]["steps"]
    _refuse_changes(recipe, saved, _contents(data) | _settings(recipe, start.config))
    if steps < planned:
        raise _changed(recipe, [f"the budget: {planned:,} steps before, {steps:,} now"])
    if steps > planned:
        log.warning("The budget grew from %d to %d steps, so the schedule is recomputed.", planned, steps)
    return Plan(recipe, start.config, data, Tuning(**saved.info["tuning"] | {"steps": steps}))


def _make_tokenizer(recipe: Recipe, progress: Progress) -> Tokenizer:
    section, source = recipe.tokenizer, data_source(recipe)
    if section.file:
        return load_tokenizer(section.file)
    if section.kind in (None, "sentencepiece") and (tokenizer := prepared_tokenizer(source)):
        return tokenizer
    if section.implied_kind == "sentencepiece":
        return train_tokenizer(source, section.vocab_size or DEFAULT_PIECES, progress)
    if section.implied_kind == "words":
        return word_tokenizer(section.words or ())
    return load_tokenizer(section.implied_kind)


def _open_start(recipe: Recipe, location: str) -> Start:
    """A recipe's own model gives way to the checkpoint's. What was typed can say what the file does not."""

    def applies(section: str, key: str) -> bool:
        return not recipe.preset or (section, key) in recipe.assigned

    settings = {
        key: value for key, value in recipe.model.items() if key != "dropout" and applies("model", key)
    }
    given = [getattr(recipe.tokenizer, key) for key in ("path", "kind") if applies("tokenizer", key)]
    name = next(filter(None, given), None)
    checkpoint = open_checkpoint(location, tokenizer=name, settings=settings)
    if recipe.preset:
        log.info("The model and tokenizer are those of %s, not the recipe's.", location)
    return Start(_adapt(checkpoint.config, recipe), checkpoint.tokenizer, checkpoint.weights)


def _adapt(config: ModelConfig, recipe: Recipe) -> ModelConfig:
    return replace(config, dropout=recipe.model.get("dropout", 0.0))


def _settings(recipe: Recipe, config: ModelConfig) -> dict[str, Any]:
    settings = {f"model.{key}": value for key, value in config.to_dict().items()}
    settings |= {f"train.{key}": getattr(recipe.train, key) for key in _DEFINING}
    return settings | {"train.init_from": recipe.train.init_from and Path(recipe.train.init_from).as_posix()}


def _contents(data: TrainingData) -> dict[str, Any]:
    """By hash, so that files may move."""
    return {"tokenizer": f"{data.tokenizer.kind} {data.tokenizer.digest[:16]}", "data": data.digest[:16]}


def _refuse_changes(recipe: Recipe, saved: Native, now: dict[str, Any]) -> None:
    before = saved.info["identity"]
    changes = [
        f"{key}: {_show(before[key])} before, {_show(value)} now"
        for key, value in now.items()
        if before.get(key, value) != value
    ]
    if changes:
        raise _changed(recipe, changes)


def _show(value: object) -> str:
    return "unset" if value is None else str(value)


def _changed(recipe: Recipe, changes: list[str]) -> SlmError:
    listed = "".join(f"\n  {change}" for change in changes)
    return SlmError(
        f"{recipe.out} holds a different run:{listed}\n"
        f"Undo the change to resume it, or choose another --out; --init-from can start from its weights."
    )
