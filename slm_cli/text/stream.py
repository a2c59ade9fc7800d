"""Text from ids as they arrive."""

import codecs
from collections.abc import Sequence

from slm_cli.text.tokenizer import Tokenizer


class StreamDecoder:
    """The pieces that `push` and `flush` return join to the text that the ids add to the prompt's."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._strip_space = tokenizer.adds_space and not any(map(self._bytes, prompt_ids))

    def push(self, token: int) -> str:
        """The text that this id completes. A character split over ids comes with its last byte."""
        raw = self._bytes(token)
        if raw and self._strip_space:
            raw, self._strip_space = raw.removeprefix(b" "), False
        return self._utf8.decode(raw)

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)

    def _bytes(self, token: int) -> bytes:
        return self._tokenizer.token_bytes(int(token)) if 0 <= token < self._tokenizer.size else b""
