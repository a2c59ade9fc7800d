"""Subword vocabularies, each run by its own library: GPT-2, SentencePiece and tokenizer.json."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from slm_cli.errors import SlmError
from slm_cli.text.pipeline import Definition, InvalidVocabulary, Pipeline
from slm_cli.text.tokenizer import END_OF_TEXT, Ids, Tokenizer

if TYPE_CHECKING:
    import sentencepiece
    import tiktoken

_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = sorted(set(range(256)) - set(_VISIBLE))
BYTE_ALPHABET = {chr(byte): byte for byte in _VISIBLE} | {chr(256 + n): b for n, b in enumerate(_HIDDEN)}
"""The character that stands for each byte in a byte-level vocabulary, in the order of GPT-2's ids."""

_TO_ALPHABET = {byte: character for character, byte in BYTE_ALPHABET.items()}
_TO_LATIN_1 = {ord(character): byte for character, byte in BYTE_ALPHABET.items()}
BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
SPACE_MARK = "▁"
_UTF8_BYTES = [*range(0xC0), *range(0xC2, 0xF5)]  # the other 13 never occur in text
_OTHER_SPACES = [*"\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000", *map(chr, range(0x2000, 0x200B))]


class Gpt2(Tokenizer):
    """`data` is GPT-2's merges.txt, which fixes every id.

    GPT-2's pattern looks ahead, only to cut the last character off a run of white space, and that forces
    tiktoken onto a slow regex engine. But two newlines are the only ASCII white space that ever merges.
    So a pattern without look-ahead gives the same ids 1.6 times as fast, once that token is split again
    wherever text follows it. Texts with other white space take the original pattern.
    """

    kind = "gpt2"
    adds_space = False
    PATTERN = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
    _QUICK_PATTERN = r"'(?:[sdmt]|ll|ve|re)| *\p{L}+| *\p{N}+| *[^\s\p{L}\p{N}]+|\s*[\t-\r]| +"
    _NEWLINE, _TWO_NEWLINES = 198, 628

    @cached_property
    def tokens(self) -> list[str]:
        """Every token in id order, spelt in BYTE_ALPHABET."""
        return [*BYTE_ALPHABET, *self.data.decode().replace(" ", "").split("\n")[1:-1], END_OF_TEXT]

    @cached_property
    def encoding(self) -> "tiktoken.Encoding":
        return self._build(self.PATTERN)

    @cached_property
    def _quick_encoding(self) -> "tiktoken.Encoding":
        return self._build(self._QUICK_PATTERN)

    @cached_property
    def _bytes(self) -> list[bytes]:
        return [token.translate(_TO_LATIN_1).encode("latin-1") for token in self.tokens[:-1]] + [b""]

    @cached_property
    def _starts_with_text(self) -> NDArray[np.bool_]:
        return np.array([bool(token[:1].strip()) for token in self._bytes])

    def token_bytes(self, token: int) -> bytes:
        return self._bytes[token]

    def encode_joined(self, texts: Sequence[str]) -> Ids:
        if self.eos_id != self.size - 1:
            return super().encode_joined(texts)
        parts: list[Ids] = []
        for is_quick, group in groupby(texts, _only_ascii_spaces):
            parts += [
                self._run(END_OF_TEXT.join(group), is_quick, {END_OF_TEXT}),
                np.array([self.eos_id], np.uint32),
            ]
        return np.concatenate(parts[:-1])

    def _encode(self, text: str) -> Ids:
        return self._run(text, _only_ascii_spaces(text), set())

    def _run(self, text: str, is_quick: bool, controls: set[str]) -> Ids:
        encoding = self._quick_encoding if is_quick else self.encoding
        ids = encoding.encode_to_numpy(text, allowed_special=controls, disallowed_special=())
        return self._split_double_newlines(ids) if is_quick else ids

    def _split_double_newlines(self, ids: Ids) -> Ids:
        """Replace the token for two newlines by two tokens wherever text follows, as look-ahead would."""
        places = np.flatnonzero(ids[:-1] == self._TWO_NEWLINES)
        if not len(places):
            return ids
        places = places[self._starts_with_text[ids[places + 1]]]
        ids = np.insert(ids, places, self._NEWLINE)
        moved_by = np.arange(1, len(places) + 1)  # each insertion shifts all that follows it
        ids[places + moved_by] = self._NEWLINE
        return ids

    def _build(self, pattern: str) -> "tiktoken.Encoding":
        import tiktoken

        ranks = {token: rank for rank, token in enumerate(self._bytes[:-1])}
        special = {END_OF_TEXT: len(ranks)}
        return tiktoken.Encoding("gpt2", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special)


def _only_ascii_spaces(text: str) -> bool:
    return text.isascii() or not any(space in text for space in _OTHER_SPACES)


class SentencePiece(Tokenizer):
    """`data` is a .model file."""

    kind = "sentencepiece"
    _may_spell_space_mark = True

    @cached_property
    def processor(self) -> "sentencepiece.SentencePieceProcessor":
        import sentencepiece

        is_edited = self.added_tokens or self.prepend_scheme == "never"
        model = self.model_proto().SerializeToString() if is_edited else self.data
        try:
            return sentencepiece.SentencePieceProcessor(model_proto=model)
        except RuntimeError as error:
            raise InvalidVocabulary(str(error)) from error

    def model_proto(self) -> Any:
        """The parsed file, with the added tokens as pieces of its own."""
        from sentencepiece import sentencepiece_model_pb2

        model = sentencepiece_model_pb2.ModelProto.FromString(self.data)  # type: ignore[attr-defined]
        for token in self.added_tokens:
            piece = model.pieces[token["id"]] if token["id"] < len(model.pieces) else model.pieces.add()
            piece.piece = token["content"]
            piece.type = piece.CONTROL if token["special"] else piece.USER_DEFINED
        if self.prepend_scheme == "never":
            model.normalizer_spec.add_dummy_prefix = False
        return model

    @cached_property
    def controls(self) -> dict[str, int]:
        model = self.processor
        return {model.IdToPiece(token): token for token in range(self.size) if model.IsControl(token)}

    @property
    def restarts_after_control(self) -> bool:
        return self.prepend_scheme != "first"

    @property
    def unk_id(self) -> int | None:
        return int(self.processor.unk_id())

    @property
    def usual_bos_id(self) -> int | None:
        return int(self.processor.bos_id()) if self.processor.bos_id() >= 0 else None

    @property
    def pad_id(self) -> int | None:
        if "pad_token" in self.special_tokens:
            return super().pad_id
        return int(self.processor.pad_id()) if self.processor.pad_id() >= 0 else None

    def token_id(self, name: str) -> int | None:
        token = int(self.processor.PieceToId(name))  # the unknown token's, if there is no such piece
        return token if self.token_name(token) == name else None

    def token_name(self, token: int) -> str | None:
        return str(self.processor.IdToPiece(token))

    @cached_property
    def _matched_whole(self) -> dict[str, tuple[list[int], bool]]:
        """Text that is cut out before SentencePiece sees it: its ids, and whether a text starts after it."""
        matched = {
            token["content"]: ([token["id"]], self.restarts_after_control)
            for token in self.added_tokens
            if not token["special"]
        }
        # SentencePiece reads a literal ▁ as a space. An otherwise lossless model spells it in bytes.
        model = self.processor
        mark_ids = [model.PieceToId(f"<0x{byte:02X}>") for byte in SPACE_MARK.encode()]
        is_lossless = model.Decode(model.Encode("²  \t")) == "²  \t"
        if self._may_spell_space_mark and is_lossless and all(map(model.IsByte, mark_ids)):
            matched[SPACE_MARK] = (mark_ids, False)
        return matched

    def _encode(self, text: str) -> Ids:
        found = sorted((name for name in self._matched_whole if name in text), key=len, reverse=True)
        if not found:
            return np.array(self.processor.Encode(text), np.int32)
        first, *rest = re.split(f"({'|'.join(map(re.escape, found))})", text)
        ids = self.processor.Encode(first)
        for name, part in zip(rest[::2], rest[1::2], strict=True):
            name_ids, restarts = self._matched_whole[name]
            ids += name_ids + self._encode_piece(part, continued=not restarts).tolist()
        return np.array(ids, np.int32)

    def token_bytes(self, token: int) -> bytes:
        model = self.processor
        if model.IsControl(token):
            return b""
        if model.IsUnknown(token):
            return " ⁇ ".encode()
        piece = str(model.IdToPiece(token))
        return bytes.fromhex(piece[3:5]) if model.IsByte(token) else piece.replace(SPACE_MARK, " ").encode()


class GgufSentencePiece(SentencePiece):
    """A model built from a GGUF file's vocabulary. It reads a literal ▁ as a space, as llama.cpp does."""

    kind = "gguf-sentencepiece"
    _may_spell_space_mark = False


class HuggingFace(Tokenizer):
    """`data` is a tokenizer.json. Control tokens at its end may lie beyond `size`, and are then text."""

    kind = "hf"

    @cached_property
    def pipeline(self) -> Pipeline:
        return Pipeline(self.definition() if self.added_tokens else self.data.decode())

    def definition(self) -> Definition:
        """The parsed file, with the added tokens among its own."""
        definition: Definition = json.loads(self.data)
        by_id = {token["id"]: token for token in (*definition.get("added_tokens", ()), *self.added_tokens)}
        return definition | {"added_tokens": [by_id[token] for token in sorted(by_id) if token < self.size]}

    @cached_property
    def controls(self) -> dict[str, int]:
        names = self.pipeline.added_tokens
        return {names[token]: token for token in sorted(self.pipeline.special_ids) if token < self.size}

    @cached_property
    def restarts_after_control(self) -> bool:
        # Searching the bytes is far quicker than parsing them. Format 2.0 has the shorter key.
        return not re.search(rb'"prepend(_scheme)?":\s*"first"', self.data)

    @cached_property
    def unk_id(self) -> int | None:
        model = self.definition()["model"]
        unigram_id: int | None = model.get("unk_id")
        return self.token_id(model["unk_token"]) if model.get("unk_token") else unigram_id

    def token_id(self, name: str) -> int | None:
        token = self.pipeline.id(name)
        return token if token is not None and token < self.size else None

    def token_name(self, token: int) -> str | None:
        return self.pipeline.token(token)

    def _encode(self, text: str) -> Ids:
        return np.array(self.pipeline.encode(text), np.int32)

    def _encode_batch(self, texts: Sequence[str]) -> list[Ids]:
        return [np.array(ids, np.int32) for ids in self.pipeline.encode_batch(texts)]

    def token_bytes(self, token: int) -> bytes:
        pipeline = self.pipeline
        if token in pipeline.special_ids:
            return b""
        added = pipeline.added_tokens.get(token)
        # Gemma's runs of spaces are added tokens, which are spelt with ▁ and so need the decoder.
        if added and (pipeline.is_byte_level or SPACE_MARK not in added):
            return added.encode()
        name = pipeline.token(token) or ""
        if pipeline.is_byte_level:
            return name.translate(_TO_LATIN_1).encode("latin-1", errors="replace")
        if byte := BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(byte[1])
        # Decoders treat the first token apart, so ask what this one adds after another.
        before = self._ordinary_token
        return pipeline.decode([before, token]).removeprefix(pipeline.decode([before])).encode()

    @cached_property
    def adds_space(self) -> bool:
        try:
            return super().adds_space
        except SlmError:  # a list of words that has neither "a" nor a token for the unknown
            return self.token_bytes(self._ordinary_token).startswith(b" ")

    @cached_property
    def _ordinary_token(self) -> int:
        candidates = (self.token_id("a"), *range(self.size))
        return next(
            token for token in candidates if token is not None and token not in self.pipeline.special_ids
        )

    def dropped_characters(self, text: str) -> set[str]:
        if self._spells_every_byte:
            return set()
        characters = set(text)
        for character in characters - self._is_dropped.keys():
            self._is_dropped[character] = self._drops(character)
        return {character for character in characters if self._is_dropped[character]}

    @cached_property
    def _is_dropped(self) -> dict[str, bool]:
        return {}

    @cached_property
    def _spells_every_byte(self) -> bool:
        is_byte_level = self.pipeline.is_byte_level
        names = (_TO_ALPHABET[byte] if is_byte_level else f"<0x{byte:02X}>" for byte in _UTF8_BYTES)
        return all(self.token_id(name) is not None for name in names)

    def _drops(self, character: str) -> bool:
        symbols = (
            [_TO_ALPHABET[byte] for byte in character.encode()]
            if self.pipeline.is_byte_level
            else [character]
        )
        if all(self.token_id(symbol) is not None for symbol in symbols):
            return False
        # A normaliser may yet replace it, or a pre-tokenizer take it for a space.
        return self._alphabet is not None and 0 in self._alphabet.encode(character)

    @cached_property
    def _alphabet(self) -> Pipeline | None:
        """This tokenizer without its merges, and with id 0 for what it skips. None if it skips nothing."""
        definition = self.definition()
        model = definition["model"]
        if "merges" not in model or self.unk_id is not None:
            return None
        affixes = (model.get("continuing_subword_prefix") or "") + (model.get("end_of_word_suffix") or "")
        symbols = [
            name for name in model["vocab"] if len(name) <= 1 + len(affixes) or BYTE_TOKEN.fullmatch(name)
        ]
        skipped = "<skipped by the model>"
        vocab = {name: token for token, name in enumerate([skipped, *symbols])}
        model = model | {"vocab": vocab, "merges": [], "unk_token": skipped}
        return Pipeline(definition | {"model": model, "added_tokens": [], "post_processor": None})
