"""The tokenizer that a GGUF file's metadata describes, which splits text as llama.cpp does.

`export/gguf_vocabulary.py` goes the other way, and checks what it writes by reading it with this module.
"""

import json
import logging
import re
from collections.abc import Mapping
from enum import IntEnum
from typing import Any, NamedTuple, NoReturn

from slm_cli.checkpoint.errors import DamagedCheckpoint, NoTokenizer
from slm_cli.checkpoint.export.tokenizer_json import scored_bpe
from slm_cli.errors import SlmError, listed
from slm_cli.text.pipeline import (
    GPT2_PATTERN,
    LLAMA3_PATTERN,
    QWEN_PATTERN,
    Definition,
    InvalidVocabulary,
    added_token,
    byte_level_bpe,
)
from slm_cli.text.simple import Chars
from slm_cli.text.subword import SPACE_MARK, GgufSentencePiece
from slm_cli.text.tokenizer import END_OF_TEXT, TURN_END_TOKENS, Tokenizer
from slm_cli.text.vocabularies import hf_tokenizer

log = logging.getLogger(__name__)

Metadata = Mapping[str, Any]
"""A GGUF file's entries, by their full keys."""

PREFIX = "tokenizer.ggml."
TEMPLATE_KEY = "tokenizer.chat_template"
IDLE_MERGE = "ÿ ÿ"  # llama.cpp insists on one merge, and UTF-8 never holds the byte 0xFF

STOPS_BY_NAME = (
    *TURN_END_TOKENS,
    *(END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "<EOT>", "<｜end▁of▁sentence｜>"),
    *("<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>"),
)
"""llama.cpp also stops at tokens with these names, whatever the file says."""


class TokenType(IntEnum):
    """GGUF numbers these as SentencePiece does."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4  # text that is matched whole, before the rest is split
    UNUSED = 5
    BYTE = 6


class PreTokenizer(NamedTuple):
    """How a byte-level vocabulary splits text into words, before it merges within each."""

    pattern: str
    splits_digits: bool = False  # each digit is cut out first
    ignore_merges: bool = False  # a word that is in the vocabulary is taken whole


# llama.cpp knows each by a name. Of several names for one, the first is written.
PRE_TOKENIZERS = {
    **dict.fromkeys(("gpt-2", "olmo", "mpt", "phi-2"), PreTokenizer(GPT2_PATTERN)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), PreTokenizer(GPT2_PATTERN, splits_digits=True)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), PreTokenizer(QWEN_PATTERN)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), PreTokenizer(LLAMA3_PATTERN, ignore_merges=True)),
}

_UNDERSTOOD = {
    *("model", "pre", "tokens", "token_type", "scores", "merges"),
    *("add_bos_token", "add_space_prefix", "normalizer.nfc"),
    # These change nothing in how llama.cpp splits text with either kind of BPE.
    *("token_type_count", "remove_extra_whitespaces", "precompiled_charsmap", "clean_spaces"),
    # A prompt is there to be continued, so slm never ends it, as with a Hugging Face folder.
    *("add_eos_token", "add_sep_token"),
}
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_PADDING_NAME = re.compile(r"\[PAD\d+\]")  # what llama.cpp's converter calls a row that has no token


def read_gguf_tokenizer(source: str, metadata: Metadata) -> Tokenizer:
    entries = _Entries(source, metadata)
    model = entries.value("model", str, "none")
    if model in ("none", "no_vocab"):
        raise NoTokenizer(f"{source} holds no tokenizer. Give the model's own with --tokenizer.")
    if model not in ("gpt2", "llama"):
        entries.refuse(f"is of the kind {model!r}")
    if unknown := entries.not_understood():
        entries.refuse(f"has the setting {listed(unknown)}")
    tokens, types = _tokens_and_types(entries)
    try:
        build = _byte_level if model == "gpt2" else _sentencepiece
        return _with_special_tokens(build(entries, tokens, types), entries, tokens)
    except InvalidVocabulary as error:
        entries.damaged(f"vocabulary does not load ({error.cause[:200]})")


class _Entries:
    """The tokenizer's metadata, by keys without PREFIX, with its types checked."""

    def __init__(self, source: str, metadata: Metadata) -> None:
        self.source = source
        self._values = {
            key.removeprefix(PREFIX): value
            for key, value in metadata.items()
            if key.startswith(PREFIX) or key == TEMPLATE_KEY
        }

    def value(self, key: str, kind: type, default: Any = None) -> Any:
        value = self._values.get(key, default)
        if not (value is default or isinstance(value, kind)):
            self.damaged(f"entry {key} has the wrong type")
        return value

    def array(self, key: str, kind: type | tuple[type, ...]) -> list[Any]:
        values: list[Any] = self.value(key, list, [])
        if values and not isinstance(values[0], kind):  # all items of a GGUF array have one type
            self.damaged(f"entry {key} has the wrong type")
        return values

    def not_understood(self) -> list[str]:
        return [
            PREFIX + key
            for key, value in self._values.items()
            if value and key not in (*_UNDERSTOOD, TEMPLATE_KEY) and "_token_id" not in key
        ]

    def damaged(self, cause: str) -> NoReturn:
        raise DamagedCheckpoint(self.source, f"its tokenizer's {cause}")

    def refuse(self, cause: str) -> NoReturn:
        raise SlmError(
            f"The tokenizer in {self.source} {cause}, so slm cannot tell how it splits text. "
            "Add --tokenizer with the model's hub id or tokenizer.json."
        )


def _tokens_and_types(entries: _Entries) -> tuple[list[str], list[int]]:
    """Without the padding at the end, so that those ids are never sampled."""
    tokens = list(entries.array("tokens", str))
    types = list(entries.array("token_type", int)) or [TokenType.NORMAL] * len(tokens)
    if len(types) != len(tokens) or not set(types) <= set(TokenType):
        entries.damaged("token types do not fit its tokens")
    while tokens and (types[-1] == TokenType.UNUSED or _PADDING_NAME.fullmatch(tokens[-1])):
        del tokens[-1], types[-1]
    names = set(tokens)
    if not tokens or len(names) < len(tokens):
        entries.damaged("list of tokens is empty or holds one twice")
    for name in names.intersection(TURN_END_TOKENS):  # some converters got these wrong; llama.cpp mends them
        types[tokens.index(name)] = TokenType.CONTROL
    return tokens, types


def _byte_level(entries: _Entries, tokens: list[str], types: list[int]) -> Tokenizer:
    name = entries.value("pre", str, "default")
    if name not in PRE_TOKENIZERS:
        entries.refuse("names no pre-tokenizer" if name == "default" else f"has the pre-tokenizer {name!r}")
    pre_tokenizer, merges = PRE_TOKENIZERS[name], entries.array("merges", str)
    if not merges:
        entries.damaged("merges are missing")
    vocab = {token: index for index, token in enumerate(tokens)}
    definition = byte_level_bpe(vocab, [], pattern=pre_tokenizer.pattern)
    # tokenizer.json also takes each merge as one string, which loads faster than a pair.
    definition["model"]["merges"] = [] if merges == [IDLE_MERGE] else merges
    definition["model"]["ignore_merges"] = pre_tokenizer.ignore_merges
    if pre_tokenizer.splits_digits:
        steps = [{"type": "Digits", "individual_digits": True}, definition["pre_tokenizer"]]
        definition["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    if entries.value("normalizer.nfc", bool):
        definition["normalizer"] = {"type": "NFC"}
    return _from_definition(definition, tokens, types)


def _from_definition(definition: Definition, tokens: list[str], types: list[int]) -> Tokenizer:
    ordinary = {TokenType.NORMAL, TokenType.BYTE}
    definition["added_tokens"] = [
        added_token(token, tokens[token], special=kind != TokenType.USER_DEFINED)
        for token, kind in enumerate(types)
        if kind not in ordinary
    ]
    return hf_tokenizer(json.dumps(definition, ensure_ascii=False, separators=(",", ":")).encode())


def _sentencepiece(entries: _Entries, tokens: list[str], types: list[int]) -> Tokenizer:
    adds_space = entries.value("add_space_prefix", bool, True)
    if not adds_space and set(types) == {TokenType.NORMAL} and all(len(token) == 1 for token in tokens):
        return Chars.of([token.replace(SPACE_MARK, " ") for token in tokens])
    scores = entries.array("scores", (float, int)) or [0.0] * len(tokens)
    if len(scores) < len(tokens):
        entries.damaged("scores do not fit its tokens")
    if min(scores) == max(scores):  # as llama.cpp's converter writes them from a tokenizer.json
        log.warning(
            "The tokens in %s have no scores, so its tokenizer splits text as llama.cpp does but not as in "
            "training. The model's hub id as --tokenizer gives the right ids.",
            entries.source,
        )
    if TokenType.UNKNOWN not in types:  # SentencePiece needs one, and Gemma's is listed as a control token
        if "<unk>" not in tokens:
            return _scored_as_ranked(tokens, types, scores, adds_space)
        types[tokens.index("<unk>")] = TokenType.UNKNOWN

    from sentencepiece import sentencepiece_model_pb2

    model = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    model.trainer_spec.model_type = model.trainer_spec.BPE
    model.trainer_spec.byte_fallback = TokenType.BYTE in types
    model.normalizer_spec.add_dummy_prefix = adds_space
    model.normalizer_spec.remove_extra_whitespaces = False
    add_piece, control = model.pieces.add, int(TokenType.CONTROL)
    for token, score, kind in zip(tokens, scores, types, strict=False):
        # llama.cpp's converter turns Gemma's 6,000 reserved tokens into controls, which are slow to escape.
        if kind == control and not adds_space and token.startswith("<unused"):
            kind = TokenType.USER_DEFINED
        add_piece(piece=token.replace(" ", SPACE_MARK), score=score, type=kind)
    # After a user-defined token llama.cpp adds the space again, as we do after an added token.
    restarting = [
        added_token(token, tokens[token], special=False)
        for token, kind in enumerate(types if adds_space else ())
        if kind == TokenType.USER_DEFINED
    ]
    return GgufSentencePiece(model.SerializeToString(), len(tokens), added_tokens=restarting)


def _scored_as_ranked(
    tokens: list[str], types: list[int], scores: list[float], adds_space: bool
) -> Tokenizer:
    """The same algorithm as a tokenizer.json, which needs no unknown token but is slower to build."""
    pieces = zip(tokens, scores, types, strict=False)
    merged = {token: score for token, score, kind in pieces if kind == TokenType.NORMAL}
    definition = scored_bpe(tokens, merged, "always" if adds_space else "never", unknown=None)
    return _from_definition(definition, tokens, types)


def _with_special_tokens(tokenizer: Tokenizer, entries: _Entries, tokens: list[str]) -> Tokenizer:
    is_sentencepiece = entries.value("model", str) == "llama"
    # llama.cpp's defaults are Llama 2's ids, which in another vocabulary may be ordinary text.
    usual = {"bos": 1, "eos": 2} if is_sentencepiece else {}
    defaults = {role: token for role, token in usual.items() if token in tokenizer.controls.values()}
    ids = {
        role: token
        for role in (*_ROLES.values(), "eot", "eom")
        if (token := entries.value(f"{role}_token_id", int, defaults.get(role))) in range(len(tokens))
    }
    # slm's and Ollama's files list every stop token. Others rely on llama.cpp's knowing them by name.
    by_name = [token for name, token in tokenizer.controls.items() if name in STOPS_BY_NAME]
    others = entries.array("eos_token_ids", int) or by_name
    stops = [ids.get("eos"), *others, ids.get("eot"), ids.get("eom")]
    stop_ids = list(dict.fromkeys(token for token in stops if token in range(len(tokens))))

    pre_tokenizer = PRE_TOKENIZERS.get(entries.value("pre", str))
    usually_adds_bos = is_sentencepiece or pre_tokenizer == PRE_TOKENIZERS["llama-bpe"]
    return tokenizer.with_settings(
        bos_id=ids.get("bos") if entries.value("add_bos_token", bool, usually_adds_bos) else None,
        eos_id=next(iter(stop_ids), None),
        stop_ids=stop_ids,
        special_tokens={name: tokens[ids[role]] for name, role in _ROLES.items() if role in ids},
        chat_template=entries.value(TEMPLATE_KEY, str) or None,
    )
