"""What every vocabulary offers. A subclass encodes short texts and gives the bytes of each id."""

import copy
import hashlib
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray

from slm_cli.errors import SlmError
from slm_cli.text.pipeline import AddedToken

log = logging.getLogger(__name__)

Ids = NDArray[np.integer[Any]]
PrependScheme = Literal["always", "first", "never"]

END_OF_TEXT = "<|endoftext|>"
TURN_END_TOKENS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<|end|>")
"""What ends a reply in the chat templates of ChatML, Llama 3, Gemma and Phi."""

DESCRIPTION_VERSION = 2
VERSION_1_SETTINGS = ("bos_id", "eos_id", "stop_ids", "chat_template")
VERSION_2_SETTINGS = ("special_tokens", "refuses_dropped_text")
"""Version 2 also has `added_tokens` and `prepend_scheme`. Without all four, a tokenizer is version 1."""

PIECE = 1 << 16
"""The most characters that a library is given at once. They take memory, or panic, on much more."""

MAX_DROPPED_SHARE = 0.05
"""Of a text's characters. A few stray control codes get a warning; a script that is missing is refused."""

_MARGIN = 256  # characters on each side of a cut; far more than a token holds
_WORD_ENDS = (re.compile(r"(?<=\S)[ \n]"), re.compile(r"(?<=[^\W_])[^\w\s']"))
SURROGATE = re.compile("[\ud800-\udfff]")


class Tokenizer(ABC):
    """A vocabulary with its settings. The library behind it loads at first use."""

    kind: ClassVar[str]

    def __init__(
        self,
        data: bytes,
        size: int,
        eos_id: int | None = None,
        *,
        added_tokens: Sequence[AddedToken] = (),
        prepend_scheme: PrependScheme | None = None,
    ) -> None:
        self.data = data
        """The vocabulary file, unchanged."""
        self.size = size
        self.added_tokens = list(added_tokens)
        """The tokens that tokenizer_config.json adds to `data`, or makes control tokens."""
        self.prepend_scheme = prepend_scheme
        """Where SentencePiece puts its leading space, if tokenizer_config.json overrules `data`:
        "first" is before a text but not after a control token."""
        self.bos_id: int | None = None
        """Goes before prompts and documents."""
        self.eos_id = eos_id
        """Ends a document."""
        self.stop_ids: tuple[int, ...] = () if eos_id is None else (eos_id,)
        """End generation."""
        self.chat_template: str | None = None
        self.special_tokens: dict[str, str] = {}
        """The tokens that the model's files name for a role, such as {"pad_token": "<pad>"}."""
        self.refuses_dropped_text = False
        """Whether a text past MAX_DROPPED_SHARE is an error. Runs stored as version 1 go on without."""
        self._reported_as_dropped: set[str] = set()

    @abstractmethod
    def _encode(self, text: str) -> Ids:
        """The ids of a text of up to about PIECE characters."""

    def _encode_batch(self, texts: Sequence[str]) -> list[Ids]:
        return [self._encode(text) for text in texts]

    @abstractmethod
    def token_bytes(self, token: int) -> bytes:
        """What an id below `size` adds to a text. Control tokens add nothing."""

    def token_id(self, name: str) -> int | None:
        """The id of a token, by the name that files such as tokenizer_config.json give it."""
        return self.controls.get(name)

    def token_name(self, token: int) -> str | None:
        """The inverse of `token_id`."""
        return next((name for name, control in self.controls.items() if control == token), None)

    def dropped_characters(self, text: str) -> set[str]:
        """The characters of `text` that encoding leaves out, having neither a token nor `unk_id` for them."""
        return set()

    @cached_property
    def controls(self) -> dict[str, int]:
        """The control tokens, by the names under which chat templates write them."""
        return {} if self.eos_id is None else {END_OF_TEXT: self.eos_id}

    @cached_property
    def adds_space(self) -> bool:
        """Whether encoding puts a space before a text, which decoding then removes."""
        return b"".join(map(self.token_bytes, self._encode("a").tolist())).startswith(b" ")

    @property
    def restarts_after_control(self) -> bool:
        """Whether what follows a control token is encoded as the start of a text."""
        return True

    @property
    def unk_id(self) -> int | None:
        """The id that stands for text outside the vocabulary, if there is one."""
        return None

    @property
    def pad_id(self) -> int | None:
        """The model's own padding token. slm never pads, but exports hand it on."""
        name = self.special_tokens.get("pad_token")
        return self.token_id(name) if name else None

    @property
    def usual_bos_id(self) -> int | None:
        """The vocabulary's own start token, whether or not this model uses it."""
        return self.controls.get("<bos>", self.controls.get("<s>"))

    @property
    def template_bos_id(self) -> int | None:
        """What a chat template's `bos_token` stands for, even where plain prompts start without it."""
        if self.bos_id is not None:
            return self.bos_id
        return self.controls.get(self.special_tokens.get("bos_token", "<s>"))

    @property
    def template_tokens(self) -> dict[str, str]:
        """The variables that a chat template gets for special tokens: `bos_token`, `eos_token` and so on."""
        names: dict[int | None, str] = {token: name for name, token in self.controls.items()}
        ends = {"bos_token": names.get(self.template_bos_id, ""), "eos_token": names.get(self.eos_id, "")}
        return self.special_tokens | ends

    @property
    def document_start(self) -> tuple[int, ...]:
        """What goes before a prompt, and before the first document of a corpus."""
        return () if self.bos_id is None else (self.bos_id,)

    @property
    def document_separator(self) -> tuple[int, ...]:
        """What goes between two documents: the end of one, then the start of the next."""
        if self.eos_id is None or self._bos_also_ends:
            return self.document_start
        return (self.eos_id, *self.document_start)

    @property
    def window_bos(self) -> int | None:
        """The token that opens every window of a long text, in training and in evaluation.

        Models such as Gemma use BOS as an attention sink, and predict badly without it. But where BOS also
        ends a text, it only marks a boundary, and would mislead in the middle of one.
        """
        return None if self._bos_also_ends else self.bos_id

    @property
    def _bos_also_ends(self) -> bool:
        """As in llama2.c."""
        return self.bos_id in (self.eos_id, *self.stop_ids)

    @cached_property
    def digest(self) -> str:
        """Of the vocabulary file alone. A cache of token ids must be keyed on all of `describe()`."""
        return hashlib.sha256(self.kind.encode() + b"\0" + self.data).hexdigest()

    def __repr__(self) -> str:
        return f"{self.kind} ({self.size:,} tokens, {self.digest[:8]})"

    def describe(self) -> dict[str, Any]:
        """Everything but `data`, as JSON, in the oldest version that holds it."""
        description = {"version": 1, "kind": self.kind, "size": self.size, "digest": self.digest}
        description |= {name: getattr(self, name) for name in VERSION_1_SETTINGS}
        description["stop_ids"] = list(self.stop_ids)
        newer = {
            name: getattr(self, name) for name in (*VERSION_2_SETTINGS, "added_tokens", "prepend_scheme")
        }
        return description | {"version": 2} | newer if any(newer.values()) else description

    def with_settings(self, **settings: Any) -> Self:
        """A copy with other settings. `stop_ids` follows a new `eos_id` unless it is given too."""
        if unknown := settings.keys() - {*VERSION_1_SETTINGS, *VERSION_2_SETTINGS}:
            raise TypeError(f"not tokenizer settings: {sorted(unknown)}")
        if "eos_id" in settings:
            settings.setdefault("stop_ids", () if settings["eos_id"] is None else (settings["eos_id"],))
        changed = copy.copy(self)
        vars(changed).update(settings)
        changed.stop_ids = tuple(changed.stop_ids)
        changed.special_tokens = dict(changed.special_tokens)
        for token in (changed.bos_id, changed.eos_id, *changed.stop_ids):
            if token is not None and not (isinstance(token, int) and 0 <= token < self.size):
                raise SlmError(
                    f"The start or end token {token!r} is not in the vocabulary {self}. "
                    "Give the model's own with --tokenizer."
                )
        return changed

    def with_settings_of(self, other: "Tokenizer") -> Self:
        """A copy that starts, stops and chats as `other` does."""
        return self.with_settings(
            **{name: getattr(other, name) for name in (*VERSION_1_SETTINGS, "special_tokens")}
        )

    def encode(self, text: str, *, continued: bool = False) -> list[int]:
        """The ids of `text`, without BOS. The names of control tokens stay text."""
        if not text.isascii() and (half := SURROGATE.search(text)):
            raise SlmError(f"The text holds {half[0]!a}, which is no character. Give it as UTF-8.")
        self._check_dropped([text])
        ids: list[int] = []
        for index, piece in enumerate(self.pieces([text])):
            ids += self._encode_piece(piece, continued or index > 0).tolist()
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        raw = b"".join(self.token_bytes(int(token)) for token in ids if 0 <= token < self.size)
        return (raw.removeprefix(b" ") if self.adds_space else raw).decode(errors="replace")

    def encode_piece(self, text: str, continued: bool) -> Ids:
        """The ids of one of `pieces`. All but a text's first are `continued`."""
        self._check_dropped([text])
        return self._encode_piece(text, continued)

    def _encode_piece(self, text: str, continued: bool) -> Ids:
        if continued and self.adds_space:
            # No library can be told to leave out the leading space, so a newline takes it and is cut off.
            return self._encode("\n" + text)[len(self._encode("\n")) :]
        return self._encode(text)

    def encode_each(self, texts: Sequence[str]) -> list[Ids]:
        """The ids of several short texts, without the interpreter lock where the library allows."""
        self._check_dropped(texts)
        return self._encode_batch(texts)

    def encode_joined(self, texts: Sequence[str]) -> Ids:
        """The ids of several short documents, with the end token between them."""
        parts = self.encode_each(texts)
        ids = np.concatenate(parts)
        if self.eos_id is None:
            return ids
        boundaries = np.cumsum([len(part) for part in parts[:-1]], dtype=np.intp)
        return np.insert(ids, boundaries, self.eos_id)

    def _check_dropped(self, texts: Sequence[str]) -> None:
        """A BPE model with no unknown token skips what it cannot spell, and its library says nothing."""
        text = "".join(texts)
        dropped = self.dropped_characters(text)
        if not dropped:
            return
        count = sum(map(text.count, dropped))
        examples = ", ".join(map(repr, sorted(dropped)[:8]))
        if self.refuses_dropped_text and count > MAX_DROPPED_SHARE * len(text):
            raise SlmError(
                f"The tokenizer {self} has no token for {examples}, and would drop {count:,} of a text's "
                f"{len(text):,} characters. Remove them from the text, or use another tokenizer."
            )
        if not dropped <= self._reported_as_dropped:
            self._reported_as_dropped |= dropped
            log.warning("The tokenizer %s has no token for %s, and leaves them out.", self, examples)

    def pieces(self, blocks: Iterable[str]) -> Iterator[str]:
        """Cut a text of any length, given in any blocks, where its ids stay those of the whole."""
        text, continued = "", False
        for block in blocks:
            text, start = text + block, 0
            while len(text) - start > PIECE:
                cut = self._find_cut(text[start : start + PIECE], continued)
                yield text[start : start + cut]
                start, continued = start + cut, True
            text = text[start:]
        if text:
            yield text

    def _find_cut(self, text: str, continued: bool) -> int:
        """A place late in `text` that no token spans. Each candidate is tried, so any vocabulary will do."""
        end = len(text) - _MARGIN
        for search_from in (end - _MARGIN, _MARGIN):  # near the end first, then anywhere
            for word_end in _WORD_ENDS:
                for match in islice(word_end.finditer(text, search_from, end), 4):
                    before = text[match.start() - _MARGIN : match.start()]
                    after = text[match.start() : match.start() + _MARGIN]
                    apart = np.concatenate([self._encode(before), self._encode_piece(after, True)])
                    if np.array_equal(apart, self._encode(before + after)):
                        return match.start()
        return self._find_cut_in_word(text, continued)

    def _find_cut_in_word(self, text: str, continued: bool) -> int:
        """In one endless word, where tokens end depends on where the word began, so encode all of it.

        Then walk back from the end, token by token, to a tail that gives the same ids by itself.
        """
        ids = self._encode_piece(text, continued)
        tail_bytes = 0
        for tail_tokens, token in enumerate(ids[: -2 * _MARGIN : -1].tolist(), 1):
            tail_bytes += len(self.token_bytes(token))
            if tail_bytes >= _MARGIN:
                tail = text[-tail_bytes:].encode()[-tail_bytes:].decode(errors="ignore")
                if np.array_equal(self._encode_piece(tail, True), ids[-tail_tokens:]):
                    return len(text) - len(tail)
        return len(text) - _MARGIN
