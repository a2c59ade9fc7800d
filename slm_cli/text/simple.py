"""Vocabularies that need no library: bytes, characters and words."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Self

import numpy as np

from slm_cli.errors import SlmError
from slm_cli.text.tokenizer import Ids, Tokenizer


class Bytes(Tokenizer):
    """Ids 0-255 are the bytes of UTF-8, and 256 ends a document."""

    kind = "bytes"

    def _encode(self, text: str) -> Ids:
        return np.frombuffer(text.encode(), np.uint8).astype(np.uint16)

    def token_bytes(self, token: int) -> bytes:
        return bytes([token]) if token < 256 else b""

    def encode_joined(self, texts: Sequence[str]) -> Ids:
        ids = np.frombuffer(b"\xff".join(map(str.encode, texts)), np.uint8).astype(np.uint16)
        ids[ids == 0xFF] = 256  # UTF-8 never holds this byte
        return ids


class _Listed(Tokenizer):
    """A JSON list of tokens, with no token for the unknown and none to end a document."""

    @classmethod
    def of(cls, tokens: Sequence[str]) -> Self:
        return cls(json.dumps(list(tokens), ensure_ascii=False).encode(), len(tokens))

    @cached_property
    def tokens(self) -> list[str]:
        return list(json.loads(self.data))

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self.tokens)}

    def _look_up(self, tokens: Sequence[str]) -> Ids:
        try:
            return np.fromiter(map(self._ids.__getitem__, tokens), np.int32, len(tokens))
        except KeyError as error:
            known = ", ".join(map(repr, self.tokens[:100])) + (", ..." if self.size > 100 else "")
            raise SlmError(f"{error.args[0][:80]!r} is not in the vocabulary. Use only: {known}.") from None


class Chars(_Listed):
    kind = "chars"
    adds_space = False

    def _encode(self, text: str) -> Ids:
        return self._look_up(text)

    def token_bytes(self, token: int) -> bytes:
        return self.tokens[token].encode()


class Words(_Listed):
    kind = "words"
    adds_space = True

    def _encode(self, text: str) -> Ids:
        return self._look_up(text.split())

    def token_bytes(self, token: int) -> bytes:
        return b" " + self.tokens[token].encode()

    def encode(self, text: str, *, continued: bool = False) -> list[int]:
        return list(self._encode(text).tolist())
