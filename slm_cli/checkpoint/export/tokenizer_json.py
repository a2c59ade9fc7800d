"""Any of our vocabularies as a tokenizer.json, and the check that it gives the same ids."""

import base64
import logging
from collections.abc import Sequence
from typing import Any

from slm_cli.errors import SlmError
from slm_cli.text.pipeline import (
    AddedToken,
    Definition,
    Pipeline,
    added_token,
    byte_level_bpe,
    new_definition,
    split_step,
)
from slm_cli.text.simple import Chars, Words
from slm_cli.text.subword import BYTE_ALPHABET, SPACE_MARK, Gpt2, HuggingFace, SentencePiece
from slm_cli.text.tokenizer import END_OF_TEXT, PrependScheme, Tokenizer

log = logging.getLogger(__name__)

_PROBES = (
    "The quick brown fox doesn't jump over 1,234.56 lazy dogs; it's 2024!",
    "def f(x):\n\tif x >= 10:\n        return  [x ** 2,\r\n\n\n 'a']  ",
    "naïve café, Straße, Привет, 你好世界 🙂",
    "a    b\n\n\n        <b>c</b>\t\t.",
    "a",
)
_SAMPLED_TOKENS = 2000


def tokenizer_definition(tokenizer: Tokenizer) -> Definition:
    """The tokenizer.json that gives this tokenizer's ids, BOS included."""
    if isinstance(tokenizer, HuggingFace):
        definition = tokenizer.definition() | {"truncation": None, "padding": None}
    else:
        if isinstance(tokenizer, SentencePiece):
            definition = _sentencepiece(tokenizer)
        elif isinstance(tokenizer, Words | Chars):
            definition = _word_level(tokenizer)
        else:
            tokens, merges = byte_level_vocabulary(tokenizer)
            definition = byte_level_bpe(_numbered(tokens), [merge.split(" ") for merge in merges])
        controls = [added_token(token, name, special=True) for name, token in tokenizer.controls.items()]
        others = [token | {"normalized": False} for token in tokenizer.added_tokens if not token["special"]]
        by_id = {token["id"]: token for token in (*_user_defined(tokenizer), *controls, *others)}
        definition["added_tokens"] = [by_id[token] for token in sorted(by_id)]
    return definition | {"post_processor": _post_processor(tokenizer, str(definition.get("version", "1.0")))}


def _user_defined(tokenizer: Tokenizer) -> list[AddedToken]:
    """SentencePiece's user-defined pieces, where an added token is matched in the same way."""
    if not isinstance(tokenizer, SentencePiece) or tokenizer.adds_space:
        return []
    return [
        added_token(token, piece.piece, special=False)
        for token, piece in enumerate(tokenizer.model_proto().pieces)
        if piece.type == piece.USER_DEFINED and SPACE_MARK not in piece.piece
    ]


def _post_processor(tokenizer: Tokenizer, version: str) -> Definition | None:
    """Puts BOS before a text, or before each of a pair."""
    if tokenizer.bos_id is None:
        return None
    if version != "1.0":  # the format of tokenizers 1.0, which stays in it
        start = {"ids": [tokenizer.bos_id]}
        pair = [start, {"seq": "A"}, start, {"seq": "B"}]
        return {"type": "TemplateProcessing", "single": pair[:2], "pair": pair}
    name = tokenizer.token_name(tokenizer.bos_id)
    bos = {"SpecialToken": {"id": name, "type_id": 0}}
    first, second = ({"Sequence": {"id": text, "type_id": 0}} for text in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [bos, first],
        "pair": [bos, first, bos, second],
        "special_tokens": {name: {"id": name, "ids": [tokenizer.bos_id], "tokens": [name]}},
    }


def byte_level_vocabulary(tokenizer: Tokenizer) -> tuple[list[str], list[str]]:
    """The tokens and merges of the gpt2 or bytes vocabulary."""
    if isinstance(tokenizer, Gpt2):
        return tokenizer.tokens, tokenizer.data.decode().split("\n")[1:-1]
    return [*sorted(BYTE_ALPHABET, key=BYTE_ALPHABET.__getitem__), END_OF_TEXT], []


def _numbered(tokens: Sequence[str]) -> dict[str, int]:
    return {token: index for index, token in enumerate(tokens)}


def _word_level(tokenizer: Words | Chars) -> Definition:
    """The unknown token is left out of the list, so that unknown text is an error there as it is here."""
    model = {"type": "WordLevel", "vocab": _numbered(tokenizer.tokens), "unk_token": "<no such token>"}
    if isinstance(tokenizer, Words):
        return new_definition(model, pre_tokenizer={"type": "WhitespaceSplit"})
    return new_definition(model, pre_tokenizer=split_step(r"[\s\S]"), decoder={"type": "Fuse"})


def sentencepiece_bpe(tokenizer: SentencePiece) -> Any:
    """The parsed model, which must be BPE."""
    model = tokenizer.model_proto()
    spec = model.trainer_spec
    if spec.model_type != spec.BPE:
        raise SlmError(
            f"The tokenizer {tokenizer} is a {spec.ModelType.Name(spec.model_type).lower()} model, and only "
            "SentencePiece BPE exports with the same ids. Write a .safetensors or .pt file."
        )
    return model


def _sentencepiece(tokenizer: SentencePiece) -> Definition:
    model = sentencepiece_bpe(tokenizer)
    spec = model.normalizer_spec
    normalizers: list[Definition] = []
    if spec.name == "nfkc":
        normalizers.append({"type": "NFKC"})
    elif spec.precompiled_charsmap:
        table = base64.b64encode(spec.precompiled_charsmap).decode()
        normalizers.append({"type": "Precompiled", "precompiled_charsmap": table})
    if spec.remove_extra_whitespaces:
        normalizers.append({"type": "Replace", "pattern": {"Regex": r"\A +| +\z|(?<= ) +"}, "content": ""})
    tokens = [piece.piece for piece in model.pieces]
    # A piece that the user defined is never split, which a merge of the highest rank comes closest to.
    scores = {
        piece.piece: 1.0 if piece.type == piece.USER_DEFINED else piece.score
        for piece in model.pieces
        if piece.type in (piece.NORMAL, piece.USER_DEFINED)
    }
    prepend_scheme = (tokenizer.prepend_scheme or "always") if spec.add_dummy_prefix else "never"
    return scored_bpe(tokens, scores, prepend_scheme, tokens[tokenizer.processor.unk_id()], normalizers)


def scored_bpe(
    tokens: Sequence[str],
    scores: dict[str, float],
    prepend_scheme: PrependScheme,
    unknown: str | None,
    normalizers: Sequence[Definition] = (),
) -> Definition:
    """SentencePiece's BPE, which joins the two neighbours whose joined piece has the highest score.

    As ranked merges, that is every way to split each piece of `scores` into two, best piece first.
    """
    merges = [
        [piece[:cut], piece[cut:]]
        for piece in sorted(scores, key=scores.__getitem__, reverse=True)
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    model = {"type": "BPE", "vocab": _numbered(tokens), "merges": merges, "byte_fallback": True}
    if unknown:
        model |= {"unk_token": unknown, "fuse_unk": True}

    normalizers, pre_tokenizer = list(normalizers), None
    if prepend_scheme == "first":  # a normaliser cannot tell the first stretch of text from the others
        pre_tokenizer = {
            "type": "Metaspace",
            "replacement": SPACE_MARK,
            "prepend_scheme": "first",
            "split": False,
        }
    else:
        if prepend_scheme == "always":
            normalizers.append({"type": "Prepend", "prepend": SPACE_MARK})
        normalizers.append({"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK})
    decoders: list[Definition] = [
        {"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if prepend_scheme != "never":
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return new_definition(
        model,
        normalizer={"type": "Sequence", "normalizers": normalizers} if normalizers else None,
        pre_tokenizer=pre_tokenizer,
        decoder={"type": "Sequence", "decoders": decoders},
    )


def _agrees(tokenizer: Tokenizer, theirs: Pipeline | Tokenizer, text: str) -> bool:
    dropped = tokenizer.dropped_characters(text)
    text = "".join(character for character in text if character not in dropped)
    return theirs.encode(text) == tokenizer.encode(text)


def check_same_ids(tokenizer: Tokenizer, theirs: Pipeline | Tokenizer, target: str) -> None:
    """Refuse unless ordinary text keeps its ids in `theirs`, and say which rare texts do not."""
    sample = range(0, tokenizer.size, 1 + tokenizer.size // _SAMPLED_TOKENS)
    if isinstance(tokenizer, Words | Chars):  # any other text is an error
        _require_agreement(tokenizer, theirs, target, [tokenizer.decode(sample)])
        return
    pieces = [tokenizer.decode([token]) for token in sample]
    own_tokens = " ".join(
        piece for piece in pieces if piece.isascii() and piece.isprintable() and piece.strip()
    )
    _require_agreement(tokenizer, theirs, target, [*_PROBES, own_tokens.strip()])
    rare = {
        "x² ﬁ ｆ": "does not apply this tokenizer's NFKC normalisation (² to 2); normalise prompts first",
        f"a{SPACE_MARK}b": f"reads the character {SPACE_MARK} (U+2581) as a space",
        " a": "gives other ids to a text that starts with a space",
    }
    for text, difference in rare.items():
        if not _agrees(tokenizer, theirs, text):
            log.warning("%s %s.", target, difference)


def _require_agreement(
    tokenizer: Tokenizer, theirs: Pipeline | Tokenizer, target: str, texts: Sequence[str]
) -> None:
    for text in texts:
        if not _agrees(tokenizer, theirs, text):
            raise SlmError(
                f"{target} would split text such as {text[:40]!r} differently from the tokenizer "
                f"{tokenizer}. Export the model in another format."
            )
