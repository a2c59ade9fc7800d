"""The model and tokenizer that a run starts from: new ones, a checkpoint's, or its own last save's."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from slm_cli.arch.config import ModelConfig
from slm_cli.checkpoint.native import Native
from slm_cli.checkpoint.open import open_checkpoint
from slm_cli.data.prepare import prepared_tokenizer
from slm_cli.data.sources import READING_VERSION, Source, hash_values
from slm_cli.data.vocabulary import train_tokenizer
from slm_cli.errors import SlmError
from slm_cli.files import user_path
from slm_cli.progress import Progress
from slm_cli.recipe import DEFAULT_PIECES, Recipe
from slm_cli.settings import ConfigError
from slm_cli.text.tokenizer import Tokenizer
from slm_cli.text.vocabularies import load_tokenizer, word_tokenizer
from slm_cli.train.identity import identify, refuse_changes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    """Without weights, the model is initialised afresh."""

    config: ModelConfig
    tokenizer: Tokenizer
    weights: Mapping[str, np.ndarray] | None = None


def data_source(recipe: Recipe, location: str | None = None, version: int = READING_VERSION) -> Source:
    location = location or recipe.data.source
    if not location:
        raise ConfigError(
            f"Recipe {recipe.name} names no text to train on. Add --data with a file or folder."
        )
    return Source(location, recipe.data.text_field, recipe.data.encoding, version)


def tokenizer_request(recipe: Recipe) -> str:
    """How the tokenizer was asked for. While that stays the same, a resume needs only its saved copy."""
    return hash_values(asdict(recipe.tokenizer))


def find_start(recipe: Recipe, saved: Native | None, progress: Progress) -> Start:
    """`saved` is a checkpoint of this run, if there is one. The run resumes from it if it has state."""
    origin = recipe.train.init_from
    if saved:  # before any long wait for a tokenizer or data
        if origin or not recipe.preset:
            config = replace(saved.config, **_applicable(recipe, "model", recipe.model))
            config = replace(config, dropout=recipe.model.get("dropout", 0.0))
        else:
            config = recipe.model_config(saved.config.vocab_size)
        refuse_changes(recipe, saved, identify(recipe, config))
        if saved.state:
            return Start(config, _resumed_tokenizer(recipe, saved, progress), saved.weights)
    if origin:
        return _open_start(recipe, origin)
    tokenizer = _make_tokenizer(recipe, progress)
    return Start(recipe.model_config(tokenizer.size), tokenizer)


def _resumed_tokenizer(recipe: Recipe, saved: Native, progress: Progress) -> Tokenizer:
    path = recipe.tokenizer.path
    may_be_edited = path and user_path(path).exists()
    ignored = recipe.train.init_from and not _applicable(recipe, "tokenizer", asdict(recipe.tokenizer))
    if not ignored and (may_be_edited or tokenizer_request(recipe) != saved.info["tokenizer_request"]):
        refuse_changes(recipe, saved, identify(recipe, saved.config, _make_tokenizer(recipe, progress)))
    return saved.tokenizer


def _make_tokenizer(recipe: Recipe, progress: Progress) -> Tokenizer:
    section, source = recipe.tokenizer, data_source(recipe)
    if section.path:
        return load_tokenizer(section.path)
    if not _typed(recipe, "tokenizer") and (tokenizer := prepared_tokenizer(source)):
        return tokenizer
    if section.implied_kind == "sentencepiece":
        return train_tokenizer(source, section.vocab_size or DEFAULT_PIECES, progress)
    if section.implied_kind == "words":
        return word_tokenizer(section.words or ())
    return load_tokenizer(section.implied_kind)


def _open_start(recipe: Recipe, location: str) -> Start:
    section = recipe.tokenizer
    named = section.path or (section.kind if section.kind in ("gpt2", "bytes") else None)
    insisted = _applicable(recipe, "tokenizer", asdict(section))
    if insisted and not named:
        raise ConfigError(
            f"{location} needs the tokenizer that it was trained with. Give it with --tokenizer."
        )
    settings = _applicable(recipe, "model", recipe.model)
    checkpoint = open_checkpoint(location, tokenizer=named if insisted else None, settings=settings)
    try:
        tokenizer = checkpoint.tokenizer
    except SlmError:  # the file has none, so the recipe's is the only word on it
        if insisted or not named:
            raise
        tokenizer = replace(checkpoint, tokenizer_name=named).tokenizer
    if recipe.preset:
        log.info("The model is that of %s, not the recipe's.", location)
    return Start(
        replace(checkpoint.config, dropout=recipe.model.get("dropout", 0.0)), tokenizer, checkpoint.weights
    )


def _typed(recipe: Recipe, section: str) -> set[str]:
    return {key for typed_section, key in recipe.assigned if typed_section == section}


def _applicable(recipe: Recipe, section: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """What still counts beside --init-from. A recipe's own model gives way, but what was typed does not."""
    keys = _typed(recipe, section) if recipe.preset else settings.keys()
    return {key: value for key, value in settings.items() if key in keys and value is not None}
