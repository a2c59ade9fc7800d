"""Where a Tokenizer comes from: a name, a file, a list of words, or a checkpoint's description of one."""

import hashlib
import io
import json
import pickle
import pickletools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from slm_cli import hub
from slm_cli.errors import SlmError, UsageError
from slm_cli.files import user_path
from slm_cli.text.simple import Bytes, Chars, Words
from slm_cli.text.subword import Gpt2, HuggingFace, SentencePiece
from slm_cli.text.tokenizer import DESCRIPTION_VERSION, END_OF_TEXT, SETTINGS, Tokenizer

MAX_FILE_BYTES = 128 * 10**6
_KINDS = {kind.kind: kind for kind in (Bytes, Chars, Words, Gpt2, HuggingFace, SentencePiece)}
_GPT2_MERGES_SHA256 = "1ce1664773c50f3e0cc8842619a93edc4624525b728b188a9e0be33b7726adc5"
_USUAL_END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>")
_CHOICES = "gpt2, bytes, a SentencePiece .model, a tokenizer.json or a nanoGPT meta.pkl"


def load_tokenizer(name: str | Path) -> Tokenizer:
    """`gpt2`, `bytes`, or a vocabulary file, whose kind is told from its content. BOS is left unset."""
    if str(name).lower() == "bytes":
        return Bytes(b"", 257, eos_id=256)
    if str(name).lower() == "gpt2":
        return _gpt2()
    path = user_path(name)
    if not path.is_file():
        raise SlmError(f"There is no tokenizer file {path}. Give {_CHOICES}.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise SlmError(
            f"{path} is over {MAX_FILE_BYTES // 10**6} MB, so it is no tokenizer. Give {_CHOICES}."
        )
    data = path.read_bytes()
    try:
        if data.startswith(b"\x80"):
            return _characters(data)
        if (text := data.removeprefix(b"\xef\xbb\xbf")).lstrip().startswith(b"{"):
            return _with_config(hf_tokenizer(text), path.parent)
        return sentencepiece_tokenizer(data)
    except Exception as error:  # `tokenizers` raises nothing narrower
        cause = str(error).partition("\n")[0][:200]
        raise SlmError(f"{path} is damaged or is no tokenizer ({cause}). Give {_CHOICES}.") from error


def restore_tokenizer(description: Mapping[str, Any], data: bytes) -> Tokenizer:
    """The inverse of `describe()` and `data`."""
    try:
        if description["version"] > DESCRIPTION_VERSION:
            raise SlmError("The stored tokenizer was written by a newer slm. Upgrade slm-cli.")
        tokenizer = _KINDS[description["kind"]](data, int(description["size"]))
        if tokenizer.digest != description["digest"]:
            raise ValueError("it does not match its digest")
        return tokenizer.with_settings(**{name: description[name] for name in SETTINGS})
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
        raise ValueError("it is empty")
    tokenizer = SentencePiece(model, 0)
    tokenizer.size, eos_id = tokenizer.processor.GetPieceSize(), tokenizer.processor.eos_id()
    return tokenizer.with_settings(eos_id=eos_id if eos_id >= 0 else None)


def hf_tokenizer(definition: bytes) -> Tokenizer:
    tokenizer = HuggingFace(definition, 0)
    library = tokenizer.library
    tokenizer.size = library.get_vocab_size(with_added_tokens=False)
    if library.id_to_token(tokenizer.size - 1) is None or library.id_to_token(tokenizer.size) is not None:
        tokenizer.size = max(library.get_vocab().values()) + 1  # added tokens, or gaps between ids
    ends = (tokenizer.controls[name] for name in _USUAL_END_TOKENS if name in tokenizer.controls)
    return tokenizer.with_settings(eos_id=next(ends, None))


def _with_config(tokenizer: Tokenizer, folder: Path) -> Tokenizer:
    """Take the end token and the chat template from the files that transformers saves beside a tokenizer."""
    config_file, template_file = folder / "tokenizer_config.json", folder / "chat_template.jinja"
    config = json.loads(config_file.read_bytes()) if config_file.is_file() else {}
    end, template = config.get("eos_token", ""), config.get("chat_template")
    if isinstance(template, list):
        template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return tokenizer.with_settings(
        eos_id=tokenizer.controls.get(end["content"] if isinstance(end, dict) else end, tokenizer.eos_id),
        chat_template=template_file.read_text("utf-8") if template_file.is_file() else template,
    )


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


def _characters(meta: bytes) -> Tokenizer:
    # This pass refuses the lengths and memo slots that would make the unpickler allocate gigabytes.
    for opcode, argument, _ in pickletools.genops(meta):
        if opcode.name in ("PUT", "LONG_BINPUT", "FRAME") and (argument or 0) > len(meta):
            raise ValueError("it points past its end")
    by_id = _PlainUnpickler(io.BytesIO(meta)).load()["itos"]
    characters = [by_id[index] for index in range(len(by_id))]
    if not characters or not all(isinstance(token, str) and len(token) == 1 for token in characters):
        raise ValueError("itos is not a table of characters")
    return Chars.of(characters)
