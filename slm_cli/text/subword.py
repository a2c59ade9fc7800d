"""Subword vocabularies, each run by its own library: GPT-2, SentencePiece and tokenizer.json."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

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
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_SPACE_MARK = "▁"


class Gpt2(Tokenizer):
    """`data` is GPT-2's merges.txt, which fixes every id."""

    kind = "gpt2"
    adds_space = False
    PATTERN = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

    @cached_property
    def tokens(self) -> list[str]:
        """Every token in id order, spelt in BYTE_ALPHABET."""
        return [*BYTE_ALPHABET, *self.data.decode().replace(" ", "").split("\n")[1:-1], END_OF_TEXT]

    @cached_property
    def _bytes(self) -> list[bytes]:
        return [token.translate(_TO_LATIN_1).encode("latin-1") for token in self.tokens[:-1]]

    @cached_property
    def _encoding(self) -> "tiktoken.Encoding":
        import tiktoken

        ranks = {token: rank for rank, token in enumerate(self._bytes)}
        special = {END_OF_TEXT: len(ranks)}
        return tiktoken.Encoding("gpt2", pat_str=self.PATTERN, mergeable_ranks=ranks, special_tokens=special)

    def _encode(self, text: str) -> Ids:
        return self._encoding.encode_to_numpy(text, disallowed_special=())

    def token_bytes(self, token: int) -> bytes:
        return self._bytes[token] if token < len(self._bytes) else b""

    def encode_joined(self, texts: Sequence[str]) -> Ids:
        joined = END_OF_TEXT.join(texts)
        return self._encoding.encode_to_numpy(joined, allowed_special="all", disallowed_special=())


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

    @cached_property
    def _space_mark_ids(self) -> list[int]:
        """SentencePiece reads a literal ▁ as a space. An otherwise lossless model spells it in bytes."""
        model = self.processor
        ids = [model.PieceToId(f"<0x{byte:02X}>") for byte in _SPACE_MARK.encode()]
        return ids if all(map(model.IsByte, ids)) and model.Decode(model.Encode("²  \t")) == "²  \t" else []

    def _encode(self, text: str) -> Ids:
        if _SPACE_MARK not in text or not self._space_mark_ids:
            return np.array(self.processor.Encode(text), np.int32)
        first, *others = text.split(_SPACE_MARK)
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
        return (
            " ⁇ " if model.IsUnknown(token) else model.IdToPiece(token).replace(_SPACE_MARK, " ")
        ).encode()


class HuggingFace(Tokenizer):
    """`data` is a tokenizer.json."""

    kind = "hf"

    @cached_property
    def library(self) -> "tokenizers.Tokenizer":
        import tokenizers

        library = tokenizers.Tokenizer.from_buffer(self.data)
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
        if byte := _BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(byte[1])
        decoder = self.library.decoder  # asked what the token adds after another
        return str(decoder.decode(["a", name])[1:] if decoder else " " + name).encode()
