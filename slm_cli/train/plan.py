"""Resolves a recipe, in one pass, into all that a run is made of: model, data and hyperparameters."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from slm_cli.arch.config import ModelConfig
from slm_cli.checkpoint.native import Checkpoint
from slm_cli.data.provenance import content_digests, describe_changes
from slm_cli.data.sources import READING_VERSION, Source
from slm_cli.data.training import Batch, DataSpec, TrainingData, training_data
from slm_cli.progress import Progress, silent
from slm_cli.recipe import Recipe
from slm_cli.settings import ConfigError
from slm_cli.train.hyperparameters import (
    Hyperparameters,
    choose_batch_size,
    choose_context,
    choose_hyperparameters,
    count_steps,
)
from slm_cli.train.identity import different_run, identify, refuse_changes, tokenizer_request
from slm_cli.train.initial import initial_model

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    config: ModelConfig
    data: TrainingData
    hparams: Hyperparameters

    @property
    def epochs(self) -> float:
        return self.hparams.steps * self.hparams.batch_size / len(self.data.train)

    def batch(self, step: int) -> Batch:
        """The batch of step 1, 2, ... over all devices. It depends on nothing else but the seed."""
        windows, size = self.data.train, self.hparams.batch_size
        return windows.take(windows.shuffled(self.hparams.seed, (step - 1) * size, size))

    @cached_property
    def record(self) -> dict[str, Any]:
        """What each checkpoint keeps of the plan, for a resume to go on with and to check against."""
        data = self.data
        contents = zip(data.spec.sources, data.corpora, strict=True)
        return {
            "recipe": self.recipe.name,
            "identity": identify(self.recipe, self.config, data.tokenizer, data.digest),
            "tokenizer_request": tokenizer_request(self.recipe),
            "tuning": self.hparams.to_stored(),
            "reading_version": data.spec.sources[0].version,
            "data_decisions": data.decisions,
            "trained_on": [digest for pair in contents for digest in content_digests(*pair)],
        }


def make_plan(
    recipe: Recipe,
    saved: Checkpoint | None = None,
    progress: Progress = silent,
    check_model: Callable[[ModelConfig], None] = lambda config: None,
) -> tuple[Plan, Mapping[str, np.ndarray] | None]:
    """The plan, and the weights to start from unless they are random.

    `saved` is a checkpoint of this run, whose settings then hold. `check_model` is called before the data is
    prepared, which for a long run takes hours itself.
    """
    train, stored = recipe.train, saved.info if saved else {}
    spec = data_spec(recipe, stored.get("reading_version", 1) if saved else READING_VERSION)
    model = initial_model(recipe, spec.sources, saved, progress)
    check_model(model.config)

    resumed = (
        Hyperparameters.from_stored({"dropout": saved.config.dropout} | stored["tuning"]) if saved else None
    )
    context = resumed.context if resumed else choose_context(recipe, model.config)
    # Only to bound how much of a stream is read. A budget in epochs settles the batch once the data is known.
    batch_size = resumed.batch_size if resumed else choose_batch_size(train, model.config, context)
    budget = train.tokens or (train.steps or 0) * batch_size * context
    data = training_data(
        spec,
        model.tokenizer,
        context,
        max_tokens=budget + batch_size * context if budget else None,
        decisions=stored.get("data_decisions"),
        progress=progress,
    )

    if saved and resumed:
        identity = identify(recipe, model.config, data.tokenizer, data.digest)
        refuse_changes(recipe, saved, identity, lambda: describe_changes(recipe.out, spec))
        hparams = _with_budget(recipe, resumed, count_steps(train, batch_size, context, len(data.train)))
    else:
        hparams = choose_hyperparameters(recipe, model.config, context, data)
        if train.batch_tokens not in (None, hparams.batch_tokens):
            log.info("The batch is %d tokens, a whole number of sequences.", hparams.batch_tokens)
    return Plan(recipe, replace(model.config, dropout=hparams.dropout), data, hparams), model.weights


def data_spec(recipe: Recipe, version: int = READING_VERSION) -> DataSpec:
    section = recipe.data
    if not section.source:
        raise ConfigError(
            f"Recipe {recipe.name} names no text to train on. Add --data with a file or folder."
        )

    def source(location: str) -> Source:
        return Source(location, section.text_field, section.encoding, version, section.exclude)

    return DataSpec.of(
        [source(location) for location in section.source],
        source(section.val_source) if section.val_source else None,
        val_fraction=section.val_fraction,
        weights=section.weights or None,
    )


def _with_budget(recipe: Recipe, resumed: Hyperparameters, steps: int) -> Hyperparameters:
    if steps < resumed.steps:
        raise different_run(recipe, [f"the budget: {resumed.steps:,} steps before, {steps:,} now"])
    if steps > resumed.steps:
        log.warning(
            "The budget grew from %d to %d steps, so the schedule is recomputed.", resumed.steps, steps
        )
    return replace(resumed, steps=steps)
