"""Any of our vocabularies as a `tokenizers` pipeline, and the check that it gives the same ids."""

import logging
from collections.abc import Sequence
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from slm_cli.errors import SlmError
from slm_cli.text.simple import Chars, Words
from slm_cli.text.subword import BYTE_ALPHABET, SPACE_MARK, Gpt2, HuggingFace, SentencePiece
from slm_cli.text.tokenizer import END_OF_TEXT, Tokenizer

log = logging.getLogger(__name__)

_PROBES = (
    "The quick brown fox doesn't jump over 1,234.56 lazy dogs; it's 2024!",
    "def f(x):\n\tif x >= 10:\n        return  [x ** 2,\r\n\n\n 'a']  ",
    "naïve café, Straße, Привет, 你好世界 🙂",
    "a",
)


def library_tokenizer(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    if isinstance(tokenizer, HuggingFace):
        library = tokenizers.Tokenizer.from_buffer(tokenizer.data)
    elif isinstance(tokenizer, SentencePiece):
        library = _sentencepiece(tokenizer)
    elif isinstance(tokenizer, Words | Chars):
        library = _listed(tokenizer)
    else:
        library = _byte_level(*byte_level_vocabulary(tokenizer))
    library.no_truncation()
    library.no_padding()
    if not isinstance(tokenizer, HuggingFace):
        library.add_special_tokens([AddedToken(name, normalized=False) for name in tokenizer.controls])
    if tokenizer.bos_id is not None:
        bos = library.id_to_token(tokenizer.bos_id)
        library.post_processor = processors.TemplateProcessing(
            single=[bos, "$A"], pair=[bos, "$A", bos, "$B"], special_tokens=[(bos, tokenizer.bos_id)]
        )
    return library


def byte_level_vocabulary(tokenizer: Tokenizer) -> tuple[list[str], list[str]]:
    """The tokens and merges of the gpt2 or bytes vocabulary."""
    if isinstance(tokenizer, Gpt2):
        return tokenizer.tokens, tokenizer.data.decode().split("\n")[1:-1]
    return [*sorted(BYTE_ALPHABET, key=BYTE_ALPHABET.__getitem__), END_OF_TEXT], []


def _ids(tokens: Sequence[str]) -> dict[str, int]:
    return {token: index for index, token in enumerate(tokens)}


def _byte_level(tokens: Sequence[str], merges: Sequence[str]) -> tokenizers.Tokenizer:
    pairs = [(left, right) for left, right in map(str.split, merges)]
    library = tokenizers.Tokenizer(models.BPE(_ids(tokens), pairs))
    library.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    library.decoder = decoders.ByteLevel()
    return library


def _listed(tokenizer: Words | Chars) -> tokenizers.Tokenizer:
    """The unknown token is left out of the list, so that unknown text is an error there as it is here."""
    library = tokenizers.Tokenizer(models.WordLevel(_ids(tokenizer.tokens), unk_token="<no such token>"))
    if isinstance(tokenizer, Words):
        library.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    else:
        library.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
        library.decoder = decoders.Fuse()
    return library


def sentencepiece_model(tokenizer: SentencePiece) -> Any:
    from sentencepiece import sentencepiece_model_pb2

    model = sentencepiece_model_pb2.ModelProto.FromString(tokenizer.data)  # type: ignore[attr-defined]
    spec = model.trainer_spec
    if spec.model_type != spec.BPE:
        raise SlmError(
            f"The tokenizer {tokenizer} is a {spec.ModelType.Name(spec.model_type).lower()} model, and only "
            "SentencePiece BPE exports with the same ids. Write a .safetensors or .pt file."
        )
    return model


def _sentencepiece(tokenizer: SentencePiece) -> tokenizers.Tokenizer:
    model = sentencepiece_model(tokenizer)
    spec = model.normalizer_spec
    steps: list[normalizers.Normalizer] = []
    if spec.precompiled_charsmap:
        steps.append(
            normalizers.NFKC() if spec.name == "nfkc" else normalizers.Precompiled(spec.precompiled_charsmap)
        )
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    # A piece that the user defined is never split, which a merge of the highest rank comes closest to.
    scores = [1.0 if piece.type == piece.USER_DEFINED else piece.score for piece in model.pieces]
    tokens = [piece.piece for piece in model.pieces]
    mergeable = [piece.type in (piece.NORMAL, piece.USER_DEFINED) for piece in model.pieces]
    unknown = tokens[tokenizer.processor.unk_id()]
    return scored_bpe(tokens, scores, mergeable, spec.add_dummy_prefix, steps, unknown)


def scored_bpe(
    tokens: Sequence[str],
    scores: Sequence[float],
    mergeable: Sequence[bool],
    adds_space: bool,
    first_steps: Sequence[normalizers.Normalizer] = (),
    unknown: str | None = None,
) -> tokenizers.Tokenizer:
    """SentencePiece's BPE: join the two neighbours whose joined piece has the highest score."""
    pieces = {token: score for token, score, merges in zip(tokens, scores, mergeable, strict=True) if merges}
    pairs = [
        (piece[:cut], piece[cut:])
        for piece in sorted(pieces, key=pieces.__getitem__, reverse=True)
        for cut in range(1, len(piece))
        if piece[:cut] in pieces and piece[cut:] in pieces
    ]
    options = {"unk_token": unknown, "fuse_unk": True} if unknown else {}
    library = tokenizers.Tokenizer(models.BPE(_ids(tokens), pairs, byte_fallback=True, **options))
    prefix = [normalizers.Prepend(SPACE_MARK)] * adds_space
    library.normalizer = normalizers.Sequence([*first_steps, *prefix, normalizers.Replace(" ", SPACE_MARK)])
    undo = [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    library.decoder = decoders.Sequence([*undo, *[decoders.Strip(" ", 1, 0)] * adds_space])
    return library


def agrees(tokenizer: Tokenizer, library: tokenizers.Tokenizer, text: str) -> bool:
    return bool(library.encode(text, add_special_tokens=False).ids == tokenizer.encode(text))


def check_same_ids(tokenizer: Tokenizer, library: tokenizers.Tokenizer, target: str) -> None:
    """Refuse unless ordinary text, and text made of the vocabulary's own tokens, keeps its ids."""
    sample = range(0, tokenizer.size, 1 + tokenizer.size // 2000)
    pieces = [tokenizer.decode([token]) for token in sample]
    own = " ".join(piece for piece in pieces if piece.isascii() and piece.isprintable() and piece.strip())
    listed = isinstance(tokenizer, Words | Chars)
    for text in [tokenizer.decode(sample)] if listed else [*_PROBES, own.strip()]:
        if not agrees(tokenizer, library, text):
            raise SlmError(
                f"{target} would split text such as {text[:40]!r} differently from the tokenizer "
                f"{tokenizer}. Export the model in another format."
            )


def note_differences(tokenizer: Tokenizer, library: tokenizers.Tokenizer, target: str) -> None:
    """Say which rare texts get other ids there."""
    if isinstance(tokenizer, Words | Chars):
        return
    rare = {
        "x² ﬁ ｆ": "does not apply this tokenizer's NFKC normalisation (² to 2); normalise prompts first",
        f"a{SPACE_MARK}b": f"reads the character {SPACE_MARK} (U+2581) as a space",
        " a": "adds a space to a text that starts with one",
    }
    for text, difference in rare.items():
        if not agrees(tokenizer, library, text):
            log.warning("%s %s.", target, difference)
