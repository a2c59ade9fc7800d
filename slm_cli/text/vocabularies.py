"""Where a Tokenizer comes from: a name, a file, a model's folder, a list of words, or a description."""

import hashlib
import io
import json
import pickle
import pickletools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from slm_cli import hub
from slm_cli.errors import SlmError, UsageError
from slm_cli.files import read_json, user_path
from slm_cli.hub import ModelFolder
from slm_cli.text.pipeline import GPT2_PATTERN, QWEN_PATTERN, InvalidVocabulary, added_token, byte_level_bpe
from slm_cli.text.simple import Bytes, Chars, Words
from slm_cli.text.subword import GgufSentencePiece, Gpt2, HuggingFace, SentencePiece
from slm_cli.text.tokenizer import (
    DESCRIPTION_VERSION,
    END_OF_TEXT,
    VERSION_1_SETTINGS,
    VERSION_2_SETTINGS,
    Tokenizer,
)
from slm_cli.text.tokenizer_config import apply_tokenizer_config

MAX_FILE_BYTES = 128 * 10**6
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "merges.txt")
"""What a Hugging Face folder may keep its vocabulary in, best first. merges.txt goes with vocab.json."""

_KINDS = {
    kind.kind: kind for kind in (Bytes, Chars, Words, Gpt2, HuggingFace, SentencePiece, GgufSentencePiece)
}
_GPT2_MERGES_SHA256 = "1ce1664773c50f3e0cc8842619a93edc4624525b728b188a9e0be33b7726adc5"
_USUAL_END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>")
_CHOICES = "gpt2, bytes, a model's folder or hub id, a SentencePiece .model, a tokenizer.json or a meta.pkl"


def load_tokenizer(name: str | Path) -> Tokenizer:
    """`gpt2`, `bytes`, a vocabulary file, a Hugging Face folder or a hub id.

    This is the one loader: a model's own tokenizer comes through `folder_tokenizer` too. For a name that
    may also be a run or a checkpoint, call `slm_cli.checkpoint.open.open_tokenizer`.
    """
    if str(name).lower() == "bytes":
        return Bytes(b"", 257, eos_id=256)
    if str(name).lower() == "gpt2":
        return _gpt2()
    path = user_path(name)
    if path.is_file():
        return _load_file(path, ModelFolder.local(path.parent))
    if name and path.is_dir():
        folder: ModelFolder | None = ModelFolder.local(path)
    else:
        folder = hub.open_repository(str(name), "tokenizer_config.json")
    if folder is None:
        raise SlmError(f"There is no tokenizer file {name}. Give {_CHOICES}.")
    if tokenizer := folder_tokenizer(folder):
        return tokenizer
    if folder.path and (characters := folder.find("meta.pkl")):
        return _load_file(characters, folder)
    raise SlmError(f"{name} holds no tokenizer (none of {', '.join(VOCABULARY_FILES)}). Give {_CHOICES}.")


def folder_tokenizer(folder: ModelFolder) -> Tokenizer | None:
    """The tokenizer that transformers would load from there, if there is one."""
    path = next(filter(None, map(folder.find, VOCABULARY_FILES)), None)
    return _load_file(path, folder) if path else None


def _load_file(path: Path, folder: ModelFolder) -> Tokenizer:
    """The kind is told from the content. The settings come from the files in `folder`."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise SlmError(
            f"{path} is over {MAX_FILE_BYTES // 10**6} MB, so it is no tokenizer. Give {_CHOICES}."
        )
    with _blaming(path):
        if path.name in ("vocab.json", "merges.txt"):
            return apply_tokenizer_config(_vocab_and_merges(folder), folder)
        data = path.read_bytes()
        if data.startswith(b"\x80"):
            return _nanogpt_characters(data)
        text = data.removeprefix(b"\xef\xbb\xbf")
        if text.lstrip().startswith(b"{"):
            return apply_tokenizer_config(hf_tokenizer(text), folder)
        tokenizer = sentencepiece_tokenizer(data)
        # A model under any other name was not saved by transformers, so the files beside it are not its own.
        is_saved_by_transformers = path.name in ("tokenizer.model", "spiece.model")
        return apply_tokenizer_config(tokenizer, folder) if is_saved_by_transformers else tokenizer


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except (InvalidVocabulary, UnicodeError) as error:
        cause = error.cause if isinstance(error, InvalidVocabulary) else "it is not UTF-8"
        cause = cause.partition("\n")[0][:200]
        raise SlmError(f"{path} is damaged or is no tokenizer ({cause}). Give {_CHOICES}.") from error


def restore_tokenizer(description: Mapping[str, Any], data: bytes) -> Tokenizer:
    """The inverse of `describe()` and `data`."""
    try:
        if description["version"] > DESCRIPTION_VERSION:
            raise SlmError("The stored tokenizer was written by a newer slm. Upgrade slm-cli.")
        settings = {name: description[name] for name in VERSION_1_SETTINGS}
        edits = {}
        if description["version"] >= 2:
            settings |= {name: description[name] for name in VERSION_2_SETTINGS}
            edits = {name: description[name] for name in ("added_tokens", "prepend_scheme")}
        tokenizer = _KINDS[description["kind"]](data, int(description["size"]), **edits)
        if tokenizer.digest != description["digest"]:
            raise ValueError("it does not match its digest")
        return tokenizer.with_settings(**settings)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise SlmError(f"The stored tokenizer is damaged ({error}). Use another copy of the file.") from error


def word_tokenizer(words: Sequence[str]) -> Tokenizer:
    seen: set[str] = set()
    for word in words:
        if not isinstance(word, str) or word.split() != [word] or word in seen:
            raise UsageError(f"tokenizer.words holds {word!r}. List each word once, without spaces.")
        seen.add(word)
    if not words:
        raise UsageError("tokenizer.words is empty. List the vocabulary's words in it.")
    return Words.of(words)


def sentencepiece_tokenizer(model: bytes) -> Tokenizer:
    if not model:
        raise InvalidVocabulary("it is empty")
    tokenizer = SentencePiece(model, 0)
    tokenizer.size, eos_id = tokenizer.processor.GetPieceSize(), tokenizer.processor.eos_id()
    return tokenizer.with_settings(eos_id=eos_id if eos_id >= 0 else None)


def hf_tokenizer(definition: bytes) -> Tokenizer:
    tokenizer = HuggingFace(definition, 0)
    tokenizer.size = tokenizer.pipeline.size()
    if not tokenizer.size:
        raise InvalidVocabulary("it has no tokens")
    ends = (tokenizer.controls[name] for name in _USUAL_END_TOKENS if name in tokenizer.controls)
    return tokenizer.with_settings(eos_id=next(ends, None), refuses_dropped_text=True)


def _vocab_and_merges(folder: ModelFolder) -> Tokenizer:
    """These two files do not say how text is split into words. The tokenizer's class does."""
    vocab_file, merges_file = folder.find("vocab.json"), folder.find("merges.txt")
    if not (vocab_file and merges_file):
        raise InvalidVocabulary("vocab.json and merges.txt must lie in one folder")
    vocab, config = read_json(vocab_file), folder.read_json("tokenizer_config.json")
    lines = merges_file.read_text("utf-8-sig").split("\n")
    merges = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    tokenizer_class = config.get("tokenizer_class") or folder.read_json("config.json").get("model_type")
    is_qwen = str(tokenizer_class).lower().startswith("qwen")
    definition = byte_level_bpe(
        vocab,
        merges,
        pattern=QWEN_PATTERN if is_qwen else GPT2_PATTERN,
        add_prefix_space=bool(config.get("add_prefix_space")),
    )
    if is_qwen:
        definition["normalizer"] = {"type": "NFC"}
    if END_OF_TEXT in vocab:
        definition["added_tokens"] = [added_token(vocab[END_OF_TEXT], END_OF_TEXT, special=True)]
    return hf_tokenizer(json.dumps(definition, ensure_ascii=False, separators=(",", ":")).encode())


def _gpt2() -> Tokenizer:
    try:
        path = hub.download("openai-community/gpt2", "merges.txt")
    except SlmError as error:
        raise SlmError(f"{error} The bytes and sentencepiece vocabularies need no download.") from error
    merges = path.read_bytes() if path else b""
    if hashlib.sha256(merges).hexdigest() != _GPT2_MERGES_SHA256:
        raise SlmError(f"{path or 'The download'} is not GPT-2's merges.txt. Delete it and try again.")
    return Gpt2(merges, 50257, eos_id=50256)


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise ValueError(f"it would import {module}.{name}")


def _nanogpt_characters(meta: bytes) -> Tokenizer:
    try:
        # This pass refuses the lengths and memo slots that would make the unpickler allocate gigabytes.
        for opcode, argument, _ in pickletools.genops(meta):
            if opcode.name in ("PUT", "LONG_BINPUT", "FRAME") and (argument or 0) > len(meta):
                raise ValueError("it points past its end")
        by_id = _PlainUnpickler(io.BytesIO(meta)).load()["itos"]
        characters = [by_id[index] for index in range(len(by_id))]
    except Exception as error:  # what a broken pickle raises is documented as open-ended
        raise InvalidVocabulary(str(error)) from error
    if not characters or not all(isinstance(token, str) and len(token) == 1 for token in characters):
        raise InvalidVocabulary("itos is not a table of characters")
    return Chars.of(characters)
