"""A tokenizer as the metadata that llama.cpp builds its own from."""

import json
import logging
from dataclasses import dataclass, field
from typing import Any, NoReturn

from gguf import GGUFWriter, TokenType

from slm_cli.checkpoint.export.tokenizer_json import (
    byte_level_vocabulary,
    check_same_ids,
    note_differences,
    scored_bpe,
    sentencepiece_model,
)
from slm_cli.errors import SlmError
from slm_cli.text.simple import Chars, Words
from slm_cli.text.subword import BYTE_TOKEN, SPACE_MARK, HuggingFace, SentencePiece
from slm_cli.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp knows each way of splitting text by a name. These are the steps of tokenizer.json behind it.
_SPLITTERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORD_PATTERN.replace("DIGITS", r"\p{N}"), "bytes"): "qwen2",
    (_WORD_PATTERN.replace("DIGITS", r"\p{N}{1,3}"), "bytes"): "llama-bpe",
}
_IDLE_MERGE = "ÿ ÿ"  # llama.cpp insists on one, and UTF-8 never holds the byte 0xFF


@dataclass
class _Vocabulary:
    tokens: list[str]
    types: list[int]
    merges: list[str] = field(default_factory=list)  # byte-level BPE has these and a splitter
    splitter: str = "gpt-2"
    scores: list[float] = field(default_factory=list)  # SentencePiece's BPE has these


def add_vocabulary(writer: GGUFWriter, tokenizer: Tokenizer) -> None:
    if isinstance(tokenizer, Words):
        log.warning("llama.cpp has no vocabulary of words, so this file takes and gives token ids only.")
        writer.add_tokenizer_model("none")
        return
    vocabulary = _vocabulary(tokenizer)
    writer.add_tokenizer_model("llama" if vocabulary.scores else "gpt2")
    writer.add_token_list(vocabulary.tokens)
    writer.add_token_types([int(kind) for kind in vocabulary.types])
    if vocabulary.scores:
        _check_scored(tokenizer, vocabulary)
        writer.add_token_scores(vocabulary.scores)
        writer.add_add_space_prefix(tokenizer.adds_space)
    else:
        writer.add_tokenizer_pre(vocabulary.splitter)
        writer.add_token_merges(vocabulary.merges or [_IDLE_MERGE])

    writer.add_add_bos_token(tokenizer.bos_id is not None)
    if TokenType.UNKNOWN in vocabulary.types:
        writer.add_unk_token_id(vocabulary.types.index(TokenType.UNKNOWN))
    if tokenizer.eos_id is None:
        log.warning("This vocabulary has no end token, but llama.cpp takes one by default and stops at it.")
    else:
        writer.add_eos_token_id(tokenizer.eos_id)
        bos_id = tokenizer.template_bos_id  # always written, since the default is ordinary text
        writer.add_bos_token_id(tokenizer.eos_id if bos_id is None else bos_id)
    other_stops = [token for token in tokenizer.stop_ids if token != tokenizer.eos_id]
    for add, token in zip((writer.add_eot_token_id, writer.add_eom_token_id), other_stops, strict=False):
        add(token)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def _vocabulary(tokenizer: Tokenizer) -> _Vocabulary:
    if isinstance(tokenizer, HuggingFace):
        return _from_json(tokenizer)
    if isinstance(tokenizer, SentencePiece):
        pieces = sentencepiece_model(tokenizer).pieces  # their types are numbered as GGUF's are
        scores = [piece.score for piece in pieces]
        return _Vocabulary([piece.piece for piece in pieces], [piece.type for piece in pieces], scores=scores)
    if isinstance(tokenizer, Chars):
        tokens = [token.replace(" ", SPACE_MARK) for token in tokenizer.tokens]
        return _Vocabulary(tokens, [TokenType.NORMAL] * len(tokens), scores=[0.0] * len(tokens))
    tokens, merges = byte_level_vocabulary(tokenizer)
    return _Vocabulary(tokens, [*[TokenType.NORMAL] * (len(tokens) - 1), TokenType.CONTROL], merges)


def _check_scored(tokenizer: Tokenizer, vocabulary: _Vocabulary) -> None:
    """Try llama.cpp's algorithm, which normalises nothing, on what is about to be written."""
    mergeable = [kind in (TokenType.NORMAL, TokenType.USER_DEFINED) for kind in vocabulary.types]
    unknown = dict(zip(vocabulary.types, vocabulary.tokens, strict=True)).get(TokenType.UNKNOWN)
    library = scored_bpe(vocabulary.tokens, vocabulary.scores, mergeable, tokenizer.adds_space, (), unknown)
    check_same_ids(tokenizer, library, "llama.cpp")
    note_differences(tokenizer, library, "llama.cpp")
    if TokenType.BYTE not in vocabulary.types:
        log.warning("This vocabulary has no byte fallback: llama.cpp aborts on a character outside it.")


def _from_json(tokenizer: HuggingFace) -> _Vocabulary:
    definition = json.loads(tokenizer.library.to_str())  # in today's spelling, with every default filled in
    model = definition["model"]
    if model["type"] != "BPE":
        _refuse(tokenizer, f"it is a {model['type']} model")
    names = {index: token for token, index in model["vocab"].items()}
    types = dict.fromkeys(names, TokenType.NORMAL)
    for added in definition["added_tokens"]:
        names[added["id"]] = added["content"]
        types[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    vocabulary = _Vocabulary(
        [names.get(index, f"[unused {index}]") for index in range(tokenizer.size)],
        [types.get(index, TokenType.UNUSED) for index in range(tokenizer.size)],
    )
    if not model["byte_fallback"]:
        vocabulary.merges = [" ".join(pair) for pair in model["merges"]]
        vocabulary.splitter = _splitter(tokenizer, definition)
        return vocabulary
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(model["merges"])))}
    vocabulary.scores = [-float(ranks.get(token, len(model["merges"]))) for token in vocabulary.tokens]
    for index, token in names.items():
        if token == model["unk_token"]:
            vocabulary.types[index] = TokenType.UNKNOWN
        elif BYTE_TOKEN.fullmatch(token):
            vocabulary.types[index] = TokenType.BYTE
    return vocabulary


def _splitter(tokenizer: Tokenizer, definition: dict[str, Any]) -> str:
    first = definition["pre_tokenizer"] or {"type": "none"}
    steps = tuple(map(_step, first.get("pretokenizers", [first])))
    name = _SPLITTERS.get(steps)
    if name is None or definition["model"]["ignore_merges"] != (name == "llama-bpe"):
        _refuse(tokenizer, "its pre-tokenizer is none of GPT-2's, SmolLM's, Qwen's or Llama 3's")
    if normaliser := definition["normalizer"]:
        if normaliser["type"] not in ("NFC", "NFKC"):
            _refuse(tokenizer, f"it has a {normaliser['type']} normaliser")
        log.warning(
            "llama.cpp does not apply this tokenizer's %s; normalise prompts first.", normaliser["type"]
        )
    return name


def _step(step: dict[str, Any]) -> str:
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return "ByteLevel" if step["use_regex"] else "bytes"
    if step["type"] == "Split" and step["behavior"] == "Isolated":
        return str(step["pattern"].get("Regex"))
    return "Digits" if step.get("individual_digits") else "other"


def _refuse(tokenizer: Tokenizer, cause: str) -> NoReturn:
    raise SlmError(
        f"llama.cpp would split text differently from the tokenizer {tokenizer}: {cause}. "
        "Export the model as a Hugging Face folder."
    )
