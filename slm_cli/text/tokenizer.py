"""What every vocabulary offers. A subclass encodes short texts and gives the bytes of each id."""

import copy
import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from slm_cli.errors import SlmError

Ids = NDArray[np.integer[Any]]

END_OF_TEXT = "<|endoftext|>"
SETTINGS = ("bos_id", "eos_id", "stop_ids", "chat_template")
DESCRIPTION_VERSION = 1

PIECE = 1 << 16
"""The most characters that a library is given at once. They take memory, or panic, on much more."""

_MARGIN = 256  # characters on each side of a cut; far more than a token holds
_WORD_ENDS = (re.compile(r"(?<=\S)[ \n]"), re.compile(r"(?<=[^\W_])[^\w\s']"))
_SURROGATE = re.compile("[\ud800-\udfff]")


class Tokenizer(ABC):
    """A vocabulary with its settings. The library behind it loads at first use."""

    kind: ClassVar[str]

    def __init__(self, data: bytes, size: int, eos_id: int | None = None) -> None:
        self.data = data
        """The vocabulary as stored."""
        self.size = size
        self.bos_id: int | None = None
        """Goes before prompts."""
        self.eos_id = eos_id
        """Ends a document."""
        self.stop_ids: tuple[int, ...] = () if eos_id is None else (eos_id,)
        """End generation."""
        self.chat_template: str | None = None

    @abstractmethod
    def _encode(self, text: str) -> Ids:
        """The ids of a text of up to about PIECE characters."""

    @abstractmethod
    def token_bytes(self, token: int) -> bytes:
        """What an id below `size` adds to a text. Control tokens add nothing."""

    @cached_property
    def controls(self) -> dict[str, int]:
        """The control tokens, by the names under which chat templates write them."""
        return {} if self.eos_id is None else {END_OF_TEXT: self.eos_id}

    @cached_property
    def adds_space(self) -> bool:
        """Whether encoding puts a space before a text, which decoding then removes."""
        return b"".join(map(self.token_bytes, self._encode("a").tolist())).startswith(b" ")

    @property
    def template_bos_id(self) -> int | None:
        """What a chat template's `bos_token` stands for, even where plain prompts start without it."""
        return self.controls.get("<s>") if self.bos_id is None else self.bos_id

    @property
    def template_tokens(self) -> dict[str, str]:
        """The variables that a chat template gets for special tokens: `bos_token`, `eos_token` and so on."""
        names: dict[int | None, str] = {token: name for name, token in self.controls.items()}
        return {"bos_token": names.get(self.template_bos_id, ""), "eos_token": names.get(self.eos_id, "")}

    @property
    def unk_id(self) -> int | None:
        """The id that stands for text outside the vocabulary, if there is one."""
        return None

    @property
    def document_start(self) -> tuple[int, ...]:
        """What goes before a prompt, and before the first document of a corpus."""
        return () if self.bos_id is None else (self.bos_id,)

    @property
    def document_separator(self) -> tuple[int, ...]:
        """What goes between two documents: the end of one, then the start of the next."""
        bos_also_ends = self.bos_id == self.eos_id or self.bos_id in self.stop_ids  # as in llama2.c
        if self.eos_id is None or bos_also_ends:
            return self.document_start
        return (self.eos_id, *self.document_start)

    @property
    def restarts_after_control(self) -> bool:
        """Whether what follows a control token is encoded as the start of a text."""
        return True

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.kind.encode() + b"\0" + self.data).hexdigest()

    def __repr__(self) -> str:
        return f"{self.kind} ({self.size:,} tokens, {self.digest[:8]})"

    def describe(self) -> dict[str, Any]:
        """Everything but `data`, as JSON."""
        facts = {"version": DESCRIPTION_VERSION, "kind": self.kind, "size": self.size, "digest": self.digest}
        return facts | {name: getattr(self, name) for name in SETTINGS} | {"stop_ids": list(self.stop_ids)}

    def with_settings(self, **settings: Any) -> Self:
        """A copy with other SETTINGS. `stop_ids` follows a new `eos_id` unless it is given too."""
        if unknown := settings.keys() - SETTINGS:
            raise TypeError(f"not tokenizer settings: {sorted(unknown)}")
        if "eos_id" in settings:
            settings.setdefault("stop_ids", () if settings["eos_id"] is None else (settings["eos_id"],))
        changed = copy.copy(self)
        vars(changed).update(settings)
        changed.stop_ids = tuple(changed.stop_ids)
        for token in (changed.bos_id, changed.eos_id, *changed.stop_ids):
            if token is not None and not (isinstance(token, int) and 0 <= token < self.size):
                raise SlmError(
                    f"The start or end token {token!r} is not in the vocabulary {self}. "
                    "Give the model's own with --tokenizer."
                )
        return changed

    def encode(self, text: str, *, continued: bool = False) -> list[int]:
        """The ids of `text`, without BOS. The names of control tokens stay text."""
        if not text.isascii() and (half := _SURROGATE.search(text)):
            raise SlmError(f"The text holds {half[0]!a}, which is no character. Give it as UTF-8.")
        ids: list[int] = []
        for index, piece in enumerate(self.pieces([text])):
            ids += self.encode_piece(piece, continued or index > 0).tolist()
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        raw = b"".join(self.token_bytes(int(token)) for token in ids if 0 <= token < self.size)
        return (raw.removeprefix(b" ") if self.adds_space else raw).decode(errors="replace")

    def encode_piece(self, text: str, continued: bool) -> Ids:
        """The ids of one of `pieces`. All but a text's first are `continued`."""
        if continued and self.adds_space:  # let a newline take the added space
            return self._encode("\n" + text)[len(self._encode("\n")) :]
        return self._encode(text)

    def encode_each(self, texts: Sequence[str]) -> list[Ids]:
        """The ids of several short texts, without the interpreter lock where the library allows."""
        return [self._encode(text) for text in texts]

    def encode_joined(self, texts: Sequence[str]) -> Ids:
        """The ids of several short documents, with the end token between them."""
        parts = self.encode_each(texts)
        ids = np.concatenate(parts)
        if self.eos_id is None:
            return ids
        return np.insert(ids, np.cumsum([len(part) for part in parts[:-1]], dtype=np.intp), self.eos_id)

    def pieces(self, blocks: Iterable[str]) -> Iterator[str]:
        """Cut a text of any length, given in any blocks, where its ids stay those of the whole."""
        text, continued = "", False
        for block in blocks:
            text, start = text + block, 0
            while len(text) - start > PIECE:
                cut = self._cut(text[start : start + PIECE], continued)
                yield text[start : start + cut]
                start, continued = start + cut, True
            text = text[start:]
        if text:
            yield text

    def _cut(self, text: str, continued: bool) -> int:
        """A place late in `text` that no token spans. Each candidate is tried, so any vocabulary will do."""
        end = len(text) - _MARGIN
        for reach in (_MARGIN, end - _MARGIN):
            for word_end in _WORD_ENDS:
                for match in islice(word_end.finditer(text, end - reach, end), 4):
                    before = text[match.start() - _MARGIN : match.start()]
                    after = text[match.start() : match.start() + _MARGIN]
                    apart = np.concatenate([self._encode(before), self.encode_piece(after, True)])
                    if np.array_equal(apart, self._encode(before + after)):
                        return match.start()
        # One endless word. Where its tokens end depends on where it began, so encode all of it.
        ids = self.encode_piece(text, continued)
        size = 0
        for count, token in enumerate(ids[: -2 * _MARGIN : -1].tolist(), 1):
            size += len(self.token_bytes(token))
            if size >= _MARGIN:
                after = text[-size:].encode()[-size:].decode(errors="ignore")
                if np.array_equal(self.encode_piece(after, True), ids[-count:]):
                    return len(text) - len(after)
        return end
