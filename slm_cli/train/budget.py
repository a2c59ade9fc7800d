"""A run's length: minutes as tokens, how far a stream is read for it, and extending it."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from slm_cli.arch.config import ModelConfig
from slm_cli.recipe import Recipe, TrainSection
from slm_cli.settings import ConfigError
from slm_cli.train.hardware import Hardware
from slm_cli.train.hyperparameters import (
    Hyperparameters,
    choose_batch_size,
    choose_context,
    count_steps,
)
from slm_cli.train.identity import different_run
from slm_cli.train.speed import tokens_per_second

log = logging.getLogger(__name__)

# To import torch, start the device and prepare a small text.
_START_SECONDS = {"cpu": 4, "mps": 4, "cuda": 15}


def predict_budget(recipe: Recipe, config: ModelConfig, hardware: Hardware, ranks: int) -> Recipe:
    """With `train.tokens` set to about what `train.minutes` allows, if that is the budget."""
    train = recipe.train
    if not train.minutes:
        return recipe
    context, seconds = choose_context(recipe, config), 60 * train.minutes
    seconds = max(seconds - _START_SECONDS[hardware.device.type], seconds / 4)
    batch_tokens = context
    for _ in range(3):  # a GPU's speed depends on the batch, and the batch on the tokens
        tokens = math.ceil(seconds * tokens_per_second(config, context, batch_tokens, hardware, ranks))
        batch_tokens = context * choose_batch_size(replace(train, tokens=tokens), config, context)
    return replace(recipe, train=replace(train, tokens=tokens))


def resumed_budget(train: TrainSection, resumed: Hyperparameters) -> TrainSection:
    """Minutes were turned into steps once. Other minutes give steps in proportion."""
    if not train.minutes:
        return train
    if not resumed.minutes:
        raise ConfigError(
            "This run's budget is not in minutes. To extend it, set train.steps or train.tokens."
        )
    return replace(train, steps=round(resumed.steps * train.minutes / resumed.minutes))


def tokens_to_read(train: TrainSection, batch_tokens: int) -> int | None:
    """How far to read a stream. None is to its end."""
    budget = train.tokens or (train.steps or 0) * batch_tokens
    if train.minutes:
        budget *= 2  # in case the device is faster than predicted
    return budget + batch_tokens if budget else None


def tokens_to_read_again(
    train: TrainSection, resumed: Hyperparameters, stored: Mapping[str, Any]
) -> int | None:
    """As far as before, in whichever unit the budget is now given, and further only for more steps."""
    needed = tokens_to_read(replace(train, minutes=None), resumed.batch_tokens)
    read = stored.get("read_tokens", needed)  # version 1 did not record it
    if read is None or needed is None:
        return None
    has_grown = count_steps(train, resumed.batch_size, resumed.context, 0, 0) > resumed.steps
    return max(read, needed) if has_grown else read


def extended(recipe: Recipe, resumed: Hyperparameters, steps: int) -> Hyperparameters:
    """A resumed run's settings for a budget of `steps`, which may not be smaller."""
    if steps < resumed.steps:
        raise different_run(recipe, [f"the budget: {resumed.steps:,} steps before, {steps:,} now"])
    if steps == resumed.steps:
        return resumed
    log.warning(
        "The budget grew from %d to %d steps, so the schedule is recomputed. The loss may rise at first; "
        "best.safetensors changes only for a lower one.",
        resumed.steps,
        steps,
    )
    minutes = recipe.train.minutes or (resumed.minutes and resumed.minutes * steps / resumed.steps)
    return replace(resumed, steps=steps, minutes=minutes)
