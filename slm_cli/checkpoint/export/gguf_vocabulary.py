"""A tokenizer as the metadata that llama.cpp builds its own from."""

import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NoReturn

from gguf import GGUFValueType, GGUFWriter

from slm_cli.checkpoint.export.tokenizer_json import byte_level_vocabulary, check_same_ids, sentencepiece_bpe
from slm_cli.checkpoint.gguf_tokenizer import (
    IDLE_MERGE,
    PRE_TOKENIZERS,
    PREFIX,
    STOPS_BY_NAME,
    TEMPLATE_KEY,
    PreTokenizer,
    TokenType,
    read_gguf_tokenizer,
)
from slm_cli.errors import SlmError
from slm_cli.text.chat import Chat, ChatTemplate
from slm_cli.text.pipeline import GPT2_PATTERN, Definition
from slm_cli.text.simple import Chars, Words
from slm_cli.text.subword import BYTE_TOKEN, SPACE_MARK, HuggingFace, SentencePiece
from slm_cli.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

Vocabulary = dict[str, Any]
"""The entries under PREFIX, without it, and the chat template under "template"."""

_EACH_DIGIT = "each digit"
_TURNS = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello."},
    {"role": "user", "content": "And now?"},
]
_CONVERSATIONS = (_TURNS, [{"role": "system", "content": "Be brief."}, *_TURNS])


def add_vocabulary(writer: GGUFWriter, vocabulary: Vocabulary) -> None:
    for key, value in _metadata(vocabulary).items():
        # llama.cpp wants a lone number unsigned and a list of them signed, which is the package's default.
        kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)


def _metadata(vocabulary: Vocabulary) -> dict[str, Any]:
    return {
        TEMPLATE_KEY if key == "template" else PREFIX + key: value
        for key, value in vocabulary.items()
        if value is not None
    }


def gguf_vocabulary(tokenizer: Tokenizer, *, only_for_chat: bool = False) -> Vocabulary:
    """Under which llama.cpp gives our ids to prompts and conversations, or a refusal.

    With `only_for_chat`, conversations come first where the two cannot both be right.
    """
    if isinstance(tokenizer, Words):
        log.warning("llama.cpp has no vocabulary of words, so this file takes and gives token ids only.")
        return {"model": "none"}
    vocabulary = _tokens(tokenizer) | _special_tokens(tokenizer) | {"template": _template(tokenizer)}
    if "scores" in vocabulary:
        vocabulary |= _checked_spacing(tokenizer, vocabulary, only_for_chat)
    prompts = _chat_prompts(tokenizer)
    if tokenizer.bos_id is not None and prompts and prompts[0][0] != tokenizer.bos_id:
        if only_for_chat:
            vocabulary["add_bos_token"] = False
        else:
            log.warning(
                "llama.cpp puts the start token before conversations too, where this template has none."
            )
    return vocabulary


def _template(tokenizer: Tokenizer) -> str | None:
    template = tokenizer.chat_template
    if template and "bos_token" in template and tokenizer.template_bos_id is None:
        return "{%- set bos_token = '' %}" + template  # llama.cpp always has one
    return template


def _special_tokens(tokenizer: Tokenizer) -> Vocabulary:
    if tokenizer.eos_id is None:
        log.warning("This vocabulary has no end token, but llama.cpp takes one by default and stops at it.")
    # Those that llama.cpp does not know by name come first for its two places.
    other_stops = [token for token in tokenizer.stop_ids if token != tokenizer.eos_id]
    known = [token for token in other_stops if tokenizer.token_name(token) in STOPS_BY_NAME]
    unknown = [token for token in other_stops if token not in known]
    places = ("eot_token_id", "eom_token_id")
    if left_out := unknown[len(places) :]:
        names = ", ".join(str(tokenizer.token_name(token)) for token in left_out)
        log.warning("GGUF holds three stop tokens, so llama.cpp may not stop at %s.", names)
    return {
        "add_bos_token": tokenizer.bos_id is not None,
        # Written even where it is unused, since llama.cpp's default is ordinary text.
        "bos_token_id": tokenizer.eos_id if tokenizer.template_bos_id is None else tokenizer.template_bos_id,
        "eos_token_id": tokenizer.eos_id,
        "padding_token_id": tokenizer.pad_id,
        **dict(zip(places, [*unknown, *known], strict=False)),
        "eos_token_ids": list(tokenizer.stop_ids) or None,  # Ollama's key, which slm reads too
    }


def _tokens(tokenizer: Tokenizer) -> Vocabulary:
    if isinstance(tokenizer, HuggingFace):
        return _from_json(tokenizer)
    if isinstance(tokenizer, SentencePiece):
        pieces = sentencepiece_bpe(tokenizer).pieces
        # A user-defined piece is never split, so it outscores every other.
        scores = [1.0 if piece.type == piece.USER_DEFINED else piece.score for piece in pieces]
        return _scored(tokenizer, [piece.piece for piece in pieces], [piece.type for piece in pieces], scores)
    if isinstance(tokenizer, Chars):
        tokens = [token.replace(" ", SPACE_MARK) for token in tokenizer.tokens]
        return _scored(tokenizer, tokens, [TokenType.NORMAL] * len(tokens), [0.0] * len(tokens))
    tokens, merges = byte_level_vocabulary(tokenizer)
    return _ranked(tokens, [*[TokenType.NORMAL] * (len(tokens) - 1), TokenType.CONTROL], merges, "gpt-2")


def _ranked(tokens: list[str], types: list[TokenType], merges: list[str], pre_tokenizer: str) -> Vocabulary:
    """Byte-level BPE."""
    return {
        "model": "gpt2",
        "pre": pre_tokenizer,
        "tokens": tokens,
        "token_type": [int(kind) for kind in types],
        "merges": merges or [IDLE_MERGE],
    }


def _scored(
    tokenizer: Tokenizer, tokens: list[str], types: list[TokenType], scores: list[float]
) -> Vocabulary:
    """SentencePiece's BPE."""
    if not tokenizer.adds_space:
        # Gemma's runs of white space are left to merging, which builds the same runs. As user-defined
        # tokens, llama.cpp would print their ▁, and Ollama would match the shortest first.
        types = [
            TokenType.NORMAL
            if kind == TokenType.USER_DEFINED and not token.strip(f"{SPACE_MARK}\n\t")
            else kind
            for token, kind in zip(tokens, types, strict=True)
        ]
    if TokenType.BYTE not in types:
        log.warning("This vocabulary has no byte fallback: llama.cpp aborts on a character outside it.")
    return {
        "model": "llama",
        "tokens": tokens,
        "token_type": [int(kind) for kind in types],
        "scores": scores,
        "add_space_prefix": tokenizer.adds_space,
        "unknown_token_id": types.index(TokenType.UNKNOWN) if TokenType.UNKNOWN in types else None,
    }


def _checked_spacing(tokenizer: Tokenizer, vocabulary: Vocabulary, only_for_chat: bool) -> Vocabulary:
    """Try llama.cpp's algorithm on what is about to be written, and choose where its leading space goes.

    llama.cpp puts that space before a text and after every control token, or else nowhere. Llama's and
    Mistral's tokenizers now put it only before a text, so the template must make up the difference.
    """
    theirs = {tokenizer.adds_space: _read_back(vocabulary)}
    check_same_ids(tokenizer, theirs[tokenizer.adds_space], "llama.cpp")
    if not (prompts := _chat_prompts(tokenizer)):
        if tokenizer.adds_space and not tokenizer.restarts_after_control:
            log.warning("llama.cpp puts a space after a control token in a prompt; this tokenizer does not.")
        return {}
    for adds_space, template in _spacings(tokenizer, vocabulary["template"]):
        changes = {"add_space_prefix": adds_space, "template": template}
        if adds_space not in theirs:
            theirs[adds_space] = _read_back(vocabulary | changes)
        if _chat_prompts(theirs[adds_space].with_settings(chat_template=template)) != prompts:
            continue
        if adds_space == tokenizer.adds_space or only_for_chat:
            return changes
        _refuse(
            tokenizer,
            "it puts a space before a text but not after a control token, and llama.cpp does both or neither",
            way_out="Add --to ollama and name a folder: the GGUF file in it is exact for conversations, in "
            "llama.cpp too.",
        )
    _refuse(tokenizer, "the prompts of its chat template would get other ids")


def _spacings(tokenizer: Tokenizer, template: str) -> Iterator[tuple[bool, str]]:
    """Whether llama.cpp adds the space, with a template that may then give our ids. The best come first."""
    yield tokenizer.adds_space, template
    if not tokenizer.adds_space:
        return
    # Mistral's template has a space after each control token, which llama.cpp can supply instead.
    written = [name for name in tokenizer.controls if name in template + str(tokenizer.template_tokens)]
    unspaced = "".join(f" | replace({json.dumps(name + ' ')}, {json.dumps(name)})" for name in written)
    yield True, "{% set prompt %}" + template.removesuffix("\n") + "{% endset %}{{ prompt" + unspaced + " }}"
    yield False, template
    yield False, "{{ ' ' }}" + template


def _read_back(vocabulary: Vocabulary) -> Tokenizer:
    return read_gguf_tokenizer("the new GGUF file", _metadata(vocabulary))


def _chat_prompts(tokenizer: Tokenizer) -> list[list[int]]:
    """Of those sample conversations that the tokenizer's template takes, if it has one."""
    prompts = []
    for messages in _CONVERSATIONS if tokenizer.chat_template else ():
        with suppress(SlmError):  # a template that needs other roles or fields is exported untried
            prompts.append(ChatTemplate(tokenizer).prompt_ids(Chat(messages)))
    return list(filter(None, prompts))


def _from_json(tokenizer: HuggingFace) -> Vocabulary:
    definition = tokenizer.definition()
    model = definition["model"]
    if "merges" not in model:
        _refuse(tokenizer, f"it is a {model.get('type', 'non-BPE')} model")
    names = {token: name for name, token in model["vocab"].items()}
    kinds = dict.fromkeys(names, TokenType.NORMAL)
    for token, name in tokenizer.pipeline.added_tokens.items():
        names[token] = name
        kinds[token] = TokenType.CONTROL if name in tokenizer.controls else TokenType.USER_DEFINED
    tokens = [names.get(token, unused_name(token)) for token in range(tokenizer.size)]
    types = [kinds.get(token, TokenType.UNUSED) for token in range(tokenizer.size)]
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
    if not model.get("byte_fallback"):
        pre_tokenizer = _pre_tokenizer_name(tokenizer, definition)
        vocabulary = _ranked(tokens, types, [" ".join(pair) for pair in merges], pre_tokenizer)
        return vocabulary | _normalizer(tokenizer, definition)

    # SentencePiece's BPE. A piece scores higher the earlier the first merge that makes it.
    ranks: dict[str, int] = {}
    for rank, pair in enumerate(merges):
        ranks.setdefault("".join(pair), rank)
    for token, name in enumerate(tokens):
        if name == model.get("unk_token"):
            types[token] = TokenType.UNKNOWN
        elif BYTE_TOKEN.fullmatch(name):
            types[token] = TokenType.BYTE
    return _scored(tokenizer, tokens, types, [-float(ranks.get(name, len(merges))) for name in tokens])


def unused_name(token: int) -> str:
    return f"[unused {token}]"


def _pre_tokenizer_name(tokenizer: Tokenizer, definition: Definition) -> str:
    model, pre_tokenizer = definition["model"], definition.get("pre_tokenizer") or {"type": "none"}
    steps = pre_tokenizer.get("pretokenizers", [pre_tokenizer])
    splits = list(filter(None, map(_splits_by, steps)))
    maps_bytes = model.get("byte_level") or any(step["type"] == "ByteLevel" for step in steps)
    if (
        maps_bytes
        and splits
        and splits[:-1] in ([], [_EACH_DIGIT])
        and not definition.get("piece_normalizer")
    ):
        ours = PreTokenizer(splits[-1], len(splits) > 1, bool(model.get("ignore_merges")))
        for name, theirs in PRE_TOKENIZERS.items():
            if theirs == ours:
                return name
    _refuse(tokenizer, "its pre-tokenizer is none of GPT-2's, SmolLM's, Qwen's or Llama 3's")


def _splits_by(step: Definition) -> str | None:
    """How one pre-tokenizer splits text. None if it only maps bytes to characters."""
    if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
        return GPT2_PATTERN if step.get("use_regex", True) else None
    if step["type"] == "Split" and step.get("behavior", "isolated").lower() == "isolated":
        regex = step["pattern"].get("Regex")
        return str(regex["pattern"] if isinstance(regex, dict) else regex)
    return _EACH_DIGIT if step.get("individual_digits") else "other"


def _normalizer(tokenizer: Tokenizer, definition: Definition) -> Vocabulary:
    kind = (definition.get("normalizer") or {}).get("type")
    if kind == "NFC":
        log.info("Most releases of llama.cpp do not compose accents (NFC) as this tokenizer does.")
        return {"normalizer.nfc": True}
    if kind == "NFKC":
        log.warning("llama.cpp does not apply this tokenizer's NFKC; normalise prompts first.")
    elif kind:
        _refuse(tokenizer, f"it has a {kind} normaliser")
    return {}


def _refuse(
    tokenizer: Tokenizer, cause: str, way_out: str = "Export the model as a Hugging Face folder."
) -> NoReturn:
    raise SlmError(
        f"llama.cpp would split text differently from the tokenizer {tokenizer}: {cause}. {way_out}"
    )
