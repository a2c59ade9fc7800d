"""From a recipe to everything that a run is made of: model, tokenizer, data and tuning."""

import logging
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from slm_cli.arch.config import ModelConfig
from slm_cli.checkpoint.native import Native
from slm_cli.data.sources import READING_VERSION
from slm_cli.data.training import Batch, TrainingData, training_data
from slm_cli.progress import Progress
from slm_cli.recipe import Recipe
from slm_cli.train.identity import different_run, identify, refuse_changes
from slm_cli.train.start import Start, data_source, tokenizer_request
from slm_cli.train.tuning import Tuning, choose_context, choose_sequences, choose_tuning, count_steps

log = logging.getLogger(__name__)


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
        return {
            "recipe": self.recipe.name,
            "identity": identify(self.recipe, self.config, self.data.tokenizer, self.data.digest),
            "tokenizer_request": tokenizer_request(self.recipe),
            "tuning": asdict(self.tuning),
            "reading_version": self.data.version,
        }


def make_plan(recipe: Recipe, start: Start, saved: Native | None, progress: Progress) -> Plan:
    train, section = recipe.train, recipe.data
    context = saved.info["tuning"]["context"] if saved else choose_context(recipe, start.config)
    sequences = saved.info["tuning"]["sequences"] if saved else choose_sequences(train, start.config, context)
    budget = train.tokens or (train.steps or 0) * sequences * context
    version = saved.info.get("reading_version", 1) if saved else READING_VERSION
    data = training_data(
        data_source(recipe, None, version),
        start.tokenizer,
        context,
        val_source=data_source(recipe, section.val_source, version) if section.val_source else None,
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
    refuse_changes(recipe, saved, identify(recipe, start.config, data.tokenizer, data.digest))
    if steps < planned:
        raise different_run(recipe, [f"the budget: {planned:,} steps before, {steps:,} now"])
    if steps > planned:
        log.warning("The budget grew from %d to %d steps, so the schedule is recomputed.", planned, steps)
    return Plan(recipe, start.config, data, Tuning(**saved.info["tuning"] | {"steps": steps}))
