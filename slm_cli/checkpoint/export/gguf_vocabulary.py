"""A tokenizer as the metadata that llama.cpp builds its own from."""

import json
import logging
from dataclasses import dataclass, field
from typing import NoReturn

from gguf import GGUFWriter, TokenType

from slm_cli.checkpoint.export.tokenizer_json import (
    byte_level_vocabulary,
    check_same_ids,
    scored_bpe,
    sentencepiece_bpe,
)
from slm_cli.errors import SlmError
from slm_cli.text.chat import Chat, ChatTemplate
from slm_cli.text.pipeline import GPT2_PATTERN, LLAMA3_PATTERN, QWEN_PATTERN, Definition, added_token
from slm_cli.text.simple import Chars, Words
from slm_cli.text.subword import BYTE_TOKEN, SPACE_MARK, HuggingFace, SentencePiece
from slm_cli.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

# llama.cpp knows each pre-tokenizer by a name. These are the steps behind each, before the byte mapping.
_PRE_TOKENIZERS = {
    (GPT2_PATTERN,): "gpt-2",
    ("each digit", GPT2_PATTERN): "smollm",
    (QWEN_PATTERN,): "qwen2",
    (LLAMA3_PATTERN,): "llama-bpe",
}
_IDLE_MERGE = "ÿ ÿ"  # llama.cpp insists on one, and UTF-8 never holds the byte 0xFF
_CONVERSATION = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello."},
    {"role": "user", "content": "And now?"},
]


@dataclass
class _Vocabulary:
    tokens: list[str]
    types: list[int]
    merges: list[str] = field(default_factory=list)  # byte-level BPE has these and a pre-tokenizer
    pre_tokenizer: str = "gpt-2"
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
        writer.add_tokenizer_pre(vocabulary.pre_tokenizer)
        writer.add_token_merges(vocabulary.merges or [_IDLE_MERGE])
    if TokenType.UNKNOWN in vocabulary.types:
        writer.add_unk_token_id(vocabulary.types.index(TokenType.UNKNOWN))
    _add_special_tokens(writer, tokenizer)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)
        if (
            tokenizer.bos_id is not None
            and (prompt := _chat_prompt(tokenizer))
            and prompt[0] != tokenizer.bos_id
        ):
            log.warning(
                "llama.cpp puts the start token before conversations too, where this template has none."
            )


def _add_special_tokens(writer: GGUFWriter, tokenizer: Tokenizer) -> None:
    writer.add_add_bos_token(tokenizer.bos_id is not None)
    if tokenizer.eos_id is None:
        log.warning("This vocabulary has no end token, but llama.cpp takes one by default and stops at it.")
    else:
        writer.add_eos_token_id(tokenizer.eos_id)
    bos_id = tokenizer.eos_id if tokenizer.template_bos_id is None else tokenizer.template_bos_id
    if bos_id is not None:  # written even where it is unused, since llama.cpp's default is ordinary text
        writer.add_bos_token_id(bos_id)
    if tokenizer.pad_id is not None:
        writer.add_pad_token_id(tokenizer.pad_id)
    other_stops = [token for token in tokenizer.stop_ids if token != tokenizer.eos_id]
    places = (writer.add_eot_token_id, writer.add_eom_token_id)
    for add, token in zip(places, other_stops, strict=False):
        add(token)
    if left_out := other_stops[len(places) :]:
        names = ", ".join(str(tokenizer.token_name(token)) for token in left_out)
        log.warning("GGUF holds three stop tokens, so llama.cpp may not stop at %s.", names)


def _vocabulary(tokenizer: Tokenizer) -> _Vocabulary:
    if isinstance(tokenizer, HuggingFace):
        return _from_json(tokenizer)
    if isinstance(tokenizer, SentencePiece):
        pieces = sentencepiece_bpe(tokenizer).pieces  # their types are numbered as GGUF's are
        scores = [piece.score for piece in pieces]
        return _Vocabulary([piece.piece for piece in pieces], [piece.type for piece in pieces], scores=scores)
    if isinstance(tokenizer, Chars):
        tokens = [token.replace(" ", SPACE_MARK) for token in tokenizer.tokens]
        return _Vocabulary(tokens, [TokenType.NORMAL] * len(tokens), scores=[0.0] * len(tokens))
    tokens, merges = byte_level_vocabulary(tokenizer)
    types: list[int] = [TokenType.NORMAL] * (len(tokens) - 1)
    return _Vocabulary(tokens, [*types, TokenType.CONTROL], merges)


def _check_scored(tokenizer: Tokenizer, vocabulary: _Vocabulary) -> None:
    """Try llama.cpp's algorithm on what is about to be written."""
    if tokenizer.adds_space and not tokenizer.restarts_after_control:
        _refuse(
            tokenizer,
            "it puts a space before a text but not after a control token, and llama.cpp does both or neither",
            way_out=' To accept the extra spaces, set "legacy": true in tokenizer_config.json and, if there '
            'is a tokenizer.json, its "prepend_scheme" to "always".',
        )
    theirs = _as_in_llama_cpp(tokenizer, vocabulary)
    check_same_ids(tokenizer, theirs.pipeline, "llama.cpp")
    if tokenizer.chat_template and _chat_prompt(tokenizer) != _chat_prompt(theirs):
        _refuse(tokenizer, "the prompts of its chat template would get other ids")
    if TokenType.BYTE not in vocabulary.types:
        log.warning("This vocabulary has no byte fallback: llama.cpp aborts on a character outside it.")


def _as_in_llama_cpp(tokenizer: Tokenizer, vocabulary: _Vocabulary) -> HuggingFace:
    """It normalises nothing, and starts a text anew after each control or user-defined token."""
    scores, matched_whole, unknown = {}, [], None
    for token, (name, kind) in enumerate(zip(vocabulary.tokens, vocabulary.types, strict=True)):
        if kind in (TokenType.NORMAL, TokenType.USER_DEFINED):
            scores[name] = vocabulary.scores[token]
        if kind == TokenType.UNKNOWN:
            unknown = name
        if name in tokenizer.controls or kind == TokenType.USER_DEFINED:
            matched_whole.append(added_token(token, name, special=name in tokenizer.controls))
    definition = scored_bpe(vocabulary.tokens, scores, "always" if tokenizer.adds_space else "never", unknown)
    theirs = HuggingFace(json.dumps(definition | {"added_tokens": matched_whole}).encode(), tokenizer.size)
    return theirs.with_settings_of(tokenizer)


def _chat_prompt(tokenizer: Tokenizer) -> list[int] | None:
    try:
        return ChatTemplate(tokenizer).prompt_ids(Chat(_CONVERSATION))
    except SlmError:  # a template that needs other roles or fields is exported untried
        return None


def _from_json(tokenizer: HuggingFace) -> _Vocabulary:
    definition = tokenizer.definition()
    model = definition["model"]
    if "merges" not in model:
        _refuse(tokenizer, f"it is a {model.get('type', 'non-BPE')} model")
    names = {token: name for name, token in model["vocab"].items()}
    types = dict.fromkeys(names, TokenType.NORMAL)
    for token, name in tokenizer.pipeline.added_tokens.items():
        names[token] = name
        types[token] = TokenType.CONTROL if name in tokenizer.controls else TokenType.USER_DEFINED
    vocabulary = _Vocabulary(
        [names.get(token, f"[unused {token}]") for token in range(tokenizer.size)],
        [types.get(token, TokenType.UNUSED) for token in range(tokenizer.size)],
    )
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
    if not model.get("byte_fallback"):
        vocabulary.merges = [" ".join(pair) for pair in merges]
        vocabulary.pre_tokenizer = _pre_tokenizer_name(tokenizer, definition)
        return vocabulary

    # SentencePiece's BPE. A piece scores higher the earlier the first merge that makes it.
    ranks: dict[str, int] = {}
    for rank, pair in enumerate(merges):
        ranks.setdefault("".join(pair), rank)
    vocabulary.scores = [-float(ranks.get(name, len(merges))) for name in vocabulary.tokens]
    for token, name in names.items():
        if name == model.get("unk_token"):
            vocabulary.types[token] = TokenType.UNKNOWN
        elif BYTE_TOKEN.fullmatch(name):
            vocabulary.types[token] = TokenType.BYTE
    return vocabulary


def _pre_tokenizer_name(tokenizer: Tokenizer, definition: Definition) -> str:
    model, pre_tokenizer = definition["model"], definition.get("pre_tokenizer") or {"type": "none"}
    steps = pre_tokenizer.get("pretokenizers", [pre_tokenizer])
    name = _PRE_TOKENIZERS.get(tuple(filter(None, map(_splits_by, steps))))
    maps_bytes = model.get("byte_level") or any(step["type"] == "ByteLevel" for step in steps)
    # llama.cpp looks a whole word up before merging for Llama 3, and only for it.
    merges_alike = bool(model.get("ignore_merges")) == (name == "llama-bpe")
    if name is None or not maps_bytes or not merges_alike or definition.get("piece_normalizer"):
        _refuse(tokenizer, "its pre-tokenizer is none of GPT-2's, SmolLM's, Qwen's or Llama 3's")
    if normaliser := definition.get("normalizer"):
        if normaliser["type"] not in ("NFC", "NFKC"):
            _refuse(tokenizer, f"it has a {normaliser['type']} normaliser")
        log.warning(
            "llama.cpp does not apply this tokenizer's %s; normalise prompts first.", normaliser["type"]
        )
    return name


def _splits_by(step: Definition) -> str | None:
    """How one pre-tokenizer splits text. None if it only maps bytes to characters."""
    if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
        return GPT2_PATTERN if step.get("use_regex", True) else None
    if step["type"] == "Split" and step.get("behavior", "isolated").lower() == "isolated":
        regex = step["pattern"].get("Regex")
        return str(regex["pattern"] if isinstance(regex, dict) else regex)
    return "each digit" if step.get("individual_digits") else "other"


def _refuse(tokenizer: Tokenizer, cause: str, way_out: str = "") -> NoReturn:
    raise SlmError(
        f"llama.cpp would split text differently from the tokenizer {tokenizer}: {cause}. "
        f"Export the model as a Hugging Face folder.{way_out}"
    )
