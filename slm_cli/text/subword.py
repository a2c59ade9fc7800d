"""Subword vocabularies, each run by its own library: GPT-2, SentencePiece and tokenizer.json."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING, cast

import numpy as np
from numpy.typing import NDArray

from slm_cli.text.tokenizer import END_OF_TEXT, Ids, Tokenizer

if TYPE_CHECKING:
    import sentencepiece
    import tiktoken
    import tokenizers

_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = sorted(set(range(256)) - set(_VISIBLE))
BYTE_ALPHABET = {chr(byte): byte for byte in _VISIBLE} | {chr(256 + n): b for n, b in enumerate(_HIDDEN)}
"""The character that stands for each byte in a byte-level vocabulary, in the order of GPT-2's ids."""

_TO_LATIN_1 = {ord(character): byte for character, byte in BYTE_ALPHABET.items()}
BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
SPACE_MARK = "▁"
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
        if not is_quick or not len(pairs := np.flatnonzero(ids[:-1] == self._TWO_NEWLINES)):
            return ids
        pairs = pairs[self._starts_with_text[ids[pairs + 1]]]
        ids = np.insert(ids, pairs, self._NEWLINE)
        ids[pairs + np.arange(1, len(pairs) + 1)] = self._NEWLINE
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

    @cached_property
    def processor(self) -> "sentencepiece.SentencePieceProcessor":
        import sentencepiece

        return sentencepiece.SentencePieceProcessor(model_proto=self.data)

    @cached_property
    def controls(self) -> dict[str, int]:
        model = self.processor
        return {model.IdToPiece(token): token for token in range(self.size) if model.IsControl(token)}

    @property
    def unk_id(self) -> int | None:
        return int(self.processor.unk_id())

    @cached_property
    def _space_mark_ids(self) -> list[int]:
        """SentencePiece reads a literal ▁ as a space. An otherwise lossless model spells it in bytes."""
        model = self.processor
        ids = [model.PieceToId(f"<0x{byte:02X}>") for byte in SPACE_MARK.encode()]
        return ids if all(map(model.IsByte, ids)) and model.Decode(model.Encode("²  \t")) == "²  \t" else []

    def _encode(self, text: str) -> Ids:
        if SPACE_MARK not in text or not self._space_mark_ids:
            return np.array(self.processor.Encode(text), np.int32)
        first, *others = text.split(SPACE_MARK)
        ids = self.processor.Encode(first)
        for part in others:
            ids += self._space_mark_ids + self.encode_piece(part, continued=True).tolist()
        return np.array(ids, np.int32)

    def token_bytes(self, token: int) -> bytes:
        model = self.processor
        if model.IsControl(token):
            return b""
        if model.IsByte(token):
            return bytes.fromhex(model.IdToPiece(token)[3:5])
        return (" ⁇ " if model.IsUnknown(token) else model.IdToPiece(token).replace(SPACE_MARK, " ")).encode()


class HuggingFace(Tokenizer):
    """`data` is a tokenizer.json."""

    kind = "hf"

    @cached_property
    def library(self) -> "tokenizers.Tokenizer":
        import tokenizers

        library = tokenizers.Tokenizer.from_str(self.data.decode())
        library.encode_special_tokens = True  # that is, as text
        library.no_truncation()
        library.no_padding()
        return library

    @cached_property
    def _added(self) -> "dict[int, tokenizers.AddedToken]":
        return dict(self.library.get_added_tokens_decoder())

    @cached_property
    def controls(self) -> dict[str, int]:
        return {token.content: index for index, token in self._added.items() if token.special}

    @cached_property
    def unk_id(self) -> int | None:
        model = json.loads(self.data)["model"]
        if name := model.get("unk_token"):
            return self.library.token_to_id(name)
        return cast("int | None", model.get("unk_id"))  # Unigram models give the id

    @cached_property
    def restarts_after_control(self) -> bool:
        return not re.search(rb'"prepend_scheme":\s*"first"', self.data)

    @cached_property
    def _byte_level(self) -> bool:
        return "ByteLevel" in repr(self.library.decoder)

    def _encode(self, text: str) -> Ids:
        return np.array(self.library.encode(text, add_special_tokens=False).ids, np.int32)

    def encode_each(self, texts: Sequence[str]) -> list[Ids]:
        batch = self.library.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in batch]

    def token_bytes(self, token: int) -> bytes:
        if added := self._added.get(token):
            return b"" if added.special else str(added.content).encode()
        name: str = self.library.id_to_token(token) or ""
        if self._byte_level:
            return name.translate(_TO_LATIN_1).encode("latin-1", errors="replace")
        if byte := BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(byte[1])
        decoder = self.library.decoder  # asked what the token adds after another
        return str(decoder.decode(["a", name])[1:] if decoder else " " + name).encode()
