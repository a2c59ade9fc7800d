"""Which tokenizer a checkpoint goes with: the one inside it, its folder's, one nearby, or the one given."""

import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from slm_cli.checkpoint.containers.raw import RawCheckpoint
from slm_cli.checkpoint.errors import DamagedCheckpoint, NoTokenizer
from slm_cli.checkpoint.locate import Location
from slm_cli.checkpoint.weights import Checkpoint
from slm_cli.errors import SlmError
from slm_cli.text.subword import HuggingFace, SentencePiece
from slm_cli.text.tokenizer import Tokenizer
from slm_cli.text.tokenizer_config import apply_model_config
from slm_cli.text.vocabularies import folder_tokenizer, load_tokenizer, restore_tokenizer

log = logging.getLogger(__name__)

TOKENIZER_ENTRY = "slm_tokenizer"  # an entry that we add to the original scripts' files, and they ignore

_FILES = ("tokenizer.json", "tokenizer.model", "meta.pkl")
_GPT2_SIZES = (50257, 50304)
_MAX_PADDING = 1024  # a tokenizer that leaves more rows of the embedding unused is some other model's


def tokenizer_entry(tokenizer: Tokenizer) -> dict[str, Any]:
    return {TOKENIZER_ENTRY: tokenizer.describe() | {"data": np.frombuffer(tokenizer.data, np.uint8)}}


def read_tokenizer_entry(raw: RawCheckpoint) -> Tokenizer | None:
    entry = raw.entries.get(TOKENIZER_ENTRY)
    if entry is None:
        return None
    if not (isinstance(entry, dict) and isinstance(entry.get("data"), np.ndarray)):
        raise DamagedCheckpoint(raw.path, f"its {TOKENIZER_ENTRY} entry is unreadable")
    return restore_tokenizer(entry, entry["data"].tobytes())


def choose_tokenizer(
    checkpoint: Checkpoint, location: Location, dataset: object, given: Tokenizer | None
) -> Tokenizer:
    """`dataset` is the name of the data that nanoGPT trained on, whose folder holds its characters."""
    if tokenizer := checkpoint.embedded_tokenizer:
        if given and (given.digest, given.size) != (tokenizer.digest, tokenizer.size):
            raise SlmError(
                f"{checkpoint.source} is bound by its hash to the tokenizer {tokenizer}, and the one given "
                f"is {given}. Leave out --tokenizer."
            )
    else:
        if given:
            tokenizer = _check_given(checkpoint, location, dataset, given)
        else:
            tokenizer = _own(checkpoint, location) or _nearby(checkpoint, location, dataset)
        tokenizer = apply_special_tokens(tokenizer, checkpoint, location)
    if tokenizer.size > checkpoint.config.vocab_size:
        raise SlmError(
            f"The tokenizer {tokenizer} has more tokens than the {checkpoint.config.vocab_size:,} of "
            f"{checkpoint.source}. Give the model's own with --tokenizer."
        )
    return tokenizer


def apply_special_tokens(tokenizer: Tokenizer, checkpoint: Checkpoint, location: Location) -> Tokenizer:
    """Start and stop as the model's own code does. This changes nothing in a folder's own tokenizer."""
    if "model_type" in checkpoint.their_config and isinstance(tokenizer, HuggingFace | SentencePiece):
        if isinstance(tokenizer, SentencePiece) and not tokenizer.special_tokens:  # a lone .model file
            tokenizer = tokenizer.with_settings(bos_id=tokenizer.usual_bos_id)
        generation_config = location.folder.read_json("generation_config.json")
        tokenizer = apply_model_config(tokenizer, checkpoint.their_config, generation_config)
    convention = checkpoint.family.apply_special_tokens
    return convention(tokenizer, checkpoint.their_config) if convention else tokenizer


def _own(checkpoint: Checkpoint, location: Location) -> Tokenizer | None:
    """In a GGUF file or a Hugging Face folder, the tokenizer is the model's whatever its size."""
    if "general.architecture" in checkpoint.their_config:
        from slm_cli.checkpoint.gguf_tokenizer import read_gguf_tokenizer

        return read_gguf_tokenizer(checkpoint.source, checkpoint.their_config)
    return folder_tokenizer(location.folder) if "model_type" in checkpoint.their_config else None


def _nearby(checkpoint: Checkpoint, location: Location, dataset: object) -> Tokenizer:
    """The nearest file whose size fits the embedding, or else GPT-2's if that does."""
    rows, passed_over = checkpoint.config.vocab_size, ""
    for path in _nearby_files(checkpoint, location, dataset):
        tokenizer = load_tokenizer(path)
        if 0 <= rows - tokenizer.size < _MAX_PADDING:
            log.info("Using the tokenizer %s.", path)
            return tokenizer
        passed_over = f" ({path} has {tokenizer.size:,} tokens)"
    if rows in _GPT2_SIZES:
        return load_tokenizer("gpt2")
    raise NoTokenizer(
        f"{checkpoint.source} holds no tokenizer, and none for its {rows:,} tokens lies beside it"
        f"{passed_over}. Add --tokenizer with gpt2, bytes, a SentencePiece .model, a tokenizer.json or a "
        "meta.pkl."
    )


def _nearby_files(checkpoint: Checkpoint, location: Location, dataset: object) -> Iterator[Path]:
    if location.file is None:
        return
    beside = [f"{location.file.stem}.tokenizer.model", *_FILES]
    if checkpoint.family.transformers:
        beside.append("merges.txt")
    yield from filter(None, map(location.folder.find, beside))
    above = Path(os.path.normpath(location.file.absolute())).parent.parent  # of ../ckpt.pt too
    nanogpt, llama2c = f"data/{dataset}/meta.pkl", f"data/tok{checkpoint.config.vocab_size}.model"
    for name in (*_FILES, nanogpt, llama2c):
        with suppress(OSError, ValueError):  # the data set's name need not be a valid path
            if (above / name).is_file():
                yield above / name


def _check_given(checkpoint: Checkpoint, location: Location, dataset: object, given: Tokenizer) -> Tokenizer:
    """The tokenizer that the user named, unless the model is known to need another."""
    rows = checkpoint.config.vocab_size
    leaves_rows_unused = rows - given.size >= _MAX_PADDING
    own = None
    with suppress(SlmError):  # a missing or damaged tokenizer is the very reason to name one
        own = _own(checkpoint, location)
        if own is None and leaves_rows_unused and rows not in _GPT2_SIZES:
            own = _nearby(checkpoint, location, dataset)
    if own is None:
        if leaves_rows_unused:  # which may be right: nanoGPT makes 50,304 rows for any vocabulary
            log.warning(
                "The tokenizer %s covers only part of the %s tokens of %s. Check that it is the model's.",
                given,
                f"{rows:,}",
                checkpoint.source,
            )
        return given
    if not _same_tokens(own, given):
        raise SlmError(
            f"{checkpoint.source} was trained with its own tokenizer, {own}, and the one given is {given}, "
            "whose ids mean other text. Leave out --tokenizer."
        )
    if given.special_tokens or given.chat_template:
        return given  # such as an instruction-tuned model's, for its base model
    return own if given.size < own.size else given.with_settings_of(own)


def _same_tokens(own: Tokenizer, other: Tokenizer) -> bool:
    """Whether each id of `own` that stands for text stands for the same text in `other`."""
    if (own.digest, own.size) == (other.digest, other.size):
        return True
    may_differ = {*own.controls.values(), own.unk_id, *(token["id"] for token in own.added_tokens)}
    return all(
        token < other.size and own.token_bytes(token) == other.token_bytes(token)
        for token in range(own.size)
        if token not in may_differ
    )
