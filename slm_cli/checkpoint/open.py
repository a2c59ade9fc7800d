"""Any checkpoint as a config, weights and a tokenizer."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from slm_cli.arch.config import ModelConfig, parse_settings
from slm_cli.checkpoint import minigpt
from slm_cli.checkpoint.containers.contents import Contents
from slm_cli.checkpoint.history import history
from slm_cli.checkpoint.infer import infer_config, without_tied_head
from slm_cli.checkpoint.layouts import MINIGPT, NATIVE, Layout
from slm_cli.checkpoint.locate import HF_FILES, Place, holds_weights, locate, read_place
from slm_cli.checkpoint.native import is_native, read_native, verify_native
from slm_cli.checkpoint.problems import DamagedCheckpoint, UnknownModel
from slm_cli.checkpoint.recognise import recognise, without_wrappers
from slm_cli.checkpoint.stated import hf_settings, stated_settings
from slm_cli.checkpoint.vocabulary import Vocabulary
from slm_cli.checkpoint.weights import Weights, check_size, checked_weights
from slm_cli.files import read_json
from slm_cli.text.tokenizer import Tokenizer
from slm_cli.text.vocabularies import folder_tokenizer, load_tokenizer, restore_tokenizer, word_tokenizer

CARRIED_TOKENIZER = "slm_tokenizer"  # an entry that we add to the original scripts' files, and they ignore


@dataclass(frozen=True)
class Checkpoint:
    source: str
    layout: Layout
    config: ModelConfig
    tensors: Mapping[str, np.ndarray]  # as stored, under the layout's names
    vocabulary: Vocabulary
    step: int | None
    info: Mapping[str, Any]  # train_loss, val_loss and, from our own runs, more
    prefix: str = ""  # what the model was called inside a larger module
    tokenizer_name: str | None = None

    @cached_property
    def weights(self) -> Weights:
        """Under the names of `arch.tensors`. Asking for one that holds NaN or Inf raises."""
        return checked_weights(self.source, self.layout, self.config, self.tensors)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.vocabulary.resolve(open_tokenizer(self.tokenizer_name) if self.tokenizer_name else None)


def open_checkpoint(
    ckpt: str | Path, *, tokenizer: str | None = None, settings: Mapping[str, object] | None = None
) -> Checkpoint:
    """Open a file, folder or hub id for use: its checksums hold, and its tensors are exactly its model's."""
    place = locate(ckpt)
    refuse_before_download(place)
    contents = read_place(place)
    verify(contents)
    checkpoint = replace(identify(place, contents, settings), tokenizer_name=tokenizer)
    _ = checkpoint.weights
    return checkpoint


def open_tokenizer(name: str | Path) -> Tokenizer:
    """What `--tokenizer` takes: all that `load_tokenizer` does, and any run folder or checkpoint."""
    if not holds_weights(name):
        return load_tokenizer(name)
    place = locate(name)
    is_hf_folder = place.file and place.file.name in HF_FILES
    if is_hf_folder and (tokenizer := folder_tokenizer(place.folder)):  # even of a model that slm cannot run
        return tokenizer
    return identify(place, read_place(place), None).tokenizer


def refuse_before_download(place: Place) -> None:
    """A hub model that slm cannot run is refused on its config.json, before its weights are fetched."""
    if place.folder.path is None and "model_type" in (stored := place.folder.read_json("config.json")):
        stated = hf_settings(f"The config.json of {place.name}", stored)
        check_size(place.name, infer_config(place.name, stated.layout, {}, stated.settings, {}))


def verify(contents: Contents) -> None:
    verify_native(contents) if is_native(contents) else contents.verify()


def identify(place: Place, contents: Contents, settings: Mapping[str, object] | None) -> Checkpoint:
    """Say what model `contents` is meant to be, without yet holding its tensors to that."""
    given = parse_settings(settings or {})
    if not is_native(contents):
        return _identify_foreign(place, contents, given)
    native = read_native(contents)
    config = replace(native.config, **given)
    vocabulary = Vocabulary(place, NATIVE, config.vocab_size, native.stored_tokenizer)
    tensors = without_wrappers(place.name, native.tensors)
    return Checkpoint(place.name, NATIVE, config, tensors, vocabulary, native.step, native.info)


def _identify_foreign(place: Place, contents: Contents, given: Mapping[str, Any]) -> Checkpoint:
    try:
        found = recognise(contents)
    except UnknownModel:
        if (path := place.find("config.json")) and "model_type" in (config_file := read_json(path)):
            hf_settings(str(path), config_file)  # refuses by name
        raise
    words = minigpt.checked_words(contents) if found.layout is MINIGPT else None
    stated = stated_settings(found.layout, contents, place)
    layout, tensors = stated.layout, found.tensors
    said = stated.settings | ({"tied": False} if words else {})
    config = infer_config(place.name, layout, tensors, said, given)
    embed, head = layout.theirs("embed.weight")[0], layout.theirs("head.weight")[0]
    if contents.format == "safetensors" and config.tied and head in tensors:
        tensors.setdefault(embed, tensors[head])  # safetensors' save_model keeps either name
    tensors = without_tied_head(place.name, layout, config, tensors)
    inside = word_tokenizer(words) if words else _carried_tokenizer(contents)
    training = contents.entries.get("config")
    vocabulary = Vocabulary(
        place,
        layout,
        config.vocab_size,
        inside,
        stated.record,
        training if isinstance(training, dict) else {},
    )
    step, losses = history(contents, place)
    return Checkpoint(place.name, layout, config, tensors, vocabulary, step, losses, found.prefix)


def _carried_tokenizer(contents: Contents) -> Tokenizer | None:
    entry = contents.entries.get(CARRIED_TOKENIZER)
    if entry is None:
        return None
    if not (isinstance(entry, dict) and isinstance(entry.get("data"), np.ndarray)):
        raise DamagedCheckpoint(contents.path, f"its {CARRIED_TOKENIZER} entry is unreadable")
    return restore_tokenizer(entry, entry["data"].tobytes())
