"""The model and tokenizer that a run starts from: new ones, a checkpoint's, or its own last save's."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from slm_cli.arch.config import ModelConfig
from slm_cli.checkpoint.adapters.runs import stored_base
from slm_cli.checkpoint.native import ADAPTER
from slm_cli.checkpoint.open import open_checkpoint, open_tokenizer
from slm_cli.checkpoint.weights import Checkpoint
from slm_cli.data.prepare import prepared_tokenizer
from slm_cli.data.sources import Source
from slm_cli.data.vocabulary import train_tokenizer
from slm_cli.errors import SlmError
from slm_cli.files import user_path
from slm_cli.progress import Progress
from slm_cli.recipe import BUILT_IN_TOKENIZERS, DEFAULT_PIECES, Recipe
from slm_cli.settings import ConfigError
from slm_cli.text.tokenizer import Tokenizer
from slm_cli.text.vocabularies import load_tokenizer, word_tokenizer
from slm_cli.train.identity import asks_for_same_tokenizer, identify, refuse_changes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class InitialModel:
    config: ModelConfig
    tokenizer: Tokenizer
    weights: Mapping[str, np.ndarray] | None = None
    """None for a model that is initialised at random. In a LoRA run they are always those of the base."""
    info: Mapping[str, Any] = field(default_factory=dict)
    """What the checkpoint of those weights records."""


def initial_model(
    recipe: Recipe,
    sources: Sequence[Source],
    saved: Checkpoint | None,
    progress: Progress,
) -> InitialModel:
    """`saved` is a checkpoint of this run, if there is one. With the optimizer's state, the run resumes."""
    if saved:  # a changed recipe is refused before any long wait for a tokenizer or data
        config = _resumed_config(recipe, saved)
        refuse_changes(recipe, saved, identify(recipe, config))
        if saved.state:
            _check_tokenizer(recipe, sources, saved, progress)
            weights = (stored_base(saved) if ADAPTER in saved.info else saved).weights
            return InitialModel(config, saved.tokenizer, weights, saved.info)
    if recipe.train.init_from:
        return pretrained_model(recipe, recipe.train.init_from)
    tokenizer = _make_tokenizer(recipe, sources, progress)
    return InitialModel(recipe.model_config(tokenizer.size), tokenizer)


def planned_vocab_size(recipe: Recipe) -> int:
    """Without training a tokenizer, which would read the data."""
    return open_tokenizer(recipe.tokenizer.path).size if recipe.tokenizer.path else recipe.vocab_size()


def _resumed_config(recipe: Recipe, saved: Checkpoint) -> ModelConfig:
    """The model that the recipe asks for now, to be held against the saved one."""
    if recipe.preset and not recipe.train.init_from:
        return recipe.model_config(saved.config.vocab_size)
    return replace(saved.config, **overrides(recipe, "model", recipe.model))


def _check_tokenizer(
    recipe: Recipe, sources: Sequence[Source], saved: Checkpoint, progress: Progress
) -> None:
    """A resume uses the saved tokenizer. It is made again only if the recipe may now mean another."""
    if recipe.train.init_from and not overrides(recipe, "tokenizer", asdict(recipe.tokenizer)):
        return
    path = recipe.tokenizer.path
    is_gone = path and Path(path).is_absolute() and not Path(path).exists()
    if is_gone and not recipe.assigned_keys("tokenizer"):  # as a run's recipe.toml names it
        return
    may_be_edited = path and user_path(path).is_file()
    if may_be_edited or not asks_for_same_tokenizer(recipe, saved):
        tokenizer = _make_tokenizer(recipe, sources, progress)
        refuse_changes(recipe, saved, identify(recipe, saved.config, tokenizer))


def _make_tokenizer(recipe: Recipe, sources: Sequence[Source], progress: Progress) -> Tokenizer:
    section = recipe.tokenizer
    if section.path:
        return open_tokenizer(section.path)
    if not recipe.assigned_keys("tokenizer"):
        for source in sources:
            if tokenizer := prepared_tokenizer(source):
                return tokenizer
    if section.implied_kind == "sentencepiece":
        return train_tokenizer(
            sources, section.vocab_size or DEFAULT_PIECES, progress, is_exact=section.exact_size is not False
        )
    if section.implied_kind == "words":
        return word_tokenizer(section.words or ())
    return load_tokenizer(section.implied_kind)


def pretrained_model(recipe: Recipe, location: str) -> InitialModel:
    section = recipe.tokenizer
    named = section.path or (section.kind if section.kind in BUILT_IN_TOKENIZERS else None)
    is_required = bool(overrides(recipe, "tokenizer", asdict(section)))
    if is_required and not named:
        raise ConfigError(
            f"{location} needs the tokenizer that it was trained with. Give it with --tokenizer."
        )
    settings = overrides(recipe, "model", recipe.model)
    open_model = partial(open_checkpoint, location, settings=settings, base=recipe.train.base)
    checkpoint = open_model(tokenizer=named if is_required else None)
    try:
        tokenizer = checkpoint.tokenizer
    except SlmError:  # the file has none, so the recipe's is the only word on it
        if is_required or not named:
            raise
        tokenizer = open_model(tokenizer=named).tokenizer
    if recipe.preset:
        log.info("The model is that of %s, not the recipe's.", location)
    return InitialModel(checkpoint.config, tokenizer, checkpoint.weights, checkpoint.info)


def overrides(recipe: Recipe, section: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that still apply beside --init-from.

    A recipe with a preset describes a model of its own, which the checkpoint replaces. Then only what was
    typed on the command line applies.
    """
    keys = recipe.assigned_keys(section) if recipe.preset else settings.keys()
    return {key: value for key, value in settings.items() if key in keys and value is not None}
