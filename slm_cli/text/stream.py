"""Text from ids as they arrive."""

import codecs
from collections.abc import Mapping, Sequence

from slm_cli.text.tokenizer import Tokenizer


class StreamDecoder:
    """The pieces that `push` and `flush` return join to the text that the ids add to the prompt's."""

    def __init__(
        self, tokenizer: Tokenizer, prompt_ids: Sequence[int] = (), spelt: Mapping[int, str] | None = None
    ) -> None:
        """Control tokens add nothing, but for those that `spelt` gives a text."""
        self._tokenizer, self._spelt = tokenizer, spelt or {}
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.strips_space = tokenizer.adds_space and not any(map(self._bytes, prompt_ids))
        """Whether a space at the start of the next text is the tokenizer's own, and so is removed."""

    def push(self, token: int) -> str:
        """The text that this id completes. A character split over ids comes with its last byte."""
        raw = self._bytes(token)
        if token in self._spelt:  # where a text starts afresh after it, the space is the tokenizer's again
            self.strips_space = self._tokenizer.adds_space and self._tokenizer.restarts_after_control
        elif raw and self.strips_space:
            raw, self.strips_space = raw.removeprefix(b" "), False
        return self._utf8.decode(raw)

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)

    def _bytes(self, token: int) -> bytes:
        if token in self._spelt:
            return self._spelt[token].encode()
        return self._tokenizer.token_bytes(int(token)) if 0 <= token < self._tokenizer.size else b""


def decode_spelt(tokenizer: Tokenizer, ids: Sequence[int], spelt: Mapping[int, str]) -> str:
    """The text of `ids`, with the names that `spelt` gives some control tokens."""
    decoder = StreamDecoder(tokenizer, spelt=spelt)
    return "".join(map(decoder.push, ids)) + decoder.flush()
