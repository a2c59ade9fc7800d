"""The host's record of the KV cache: which tokens each slot holds, and which request is using it."""

import itertools
from dataclasses import dataclass, field

from slm_cli.decode.backend import Backend
from slm_cli.decode.request import Request
from slm_cli.text.chat import shared_prefix

WORTH_SHARING = 16  # a shorter prefix is computed sooner than it is waited for and copied
MIN_SLOTS = 4  # so that a few conversations that take turns each keep their prefix


@dataclass
class _Slot:
    request: Request | None = None
    prefix: list[int] = field(default_factory=list)  # what its last request left, for later ones to reuse
    released_at: int = 0

    def contents(self) -> tuple[list[int], int]:
        """Some tokens, and how many of them are cached here."""
        if self.request is None:
            return self.prefix, len(self.prefix)
        return self.request.window, self.request.cached


class Slots:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._slots: list[_Slot] = []
        self._clock = itertools.count(1)
        self.length = 0

    def __len__(self) -> int:
        return len(self._slots)

    def resize(self, count: int, length: int) -> None:
        """The new bounds must hold every running request."""
        self._backend.reserve(count, length)
        self._slots = self._slots[:count] + [_Slot() for _ in range(len(self._slots), count)]
        for slot in self._slots:
            del slot.prefix[length:]
        self.length = length

    def longest_prefix(self, tokens: list[int]) -> tuple[int, int]:
        """How much of the start of `tokens` is cached, and in which slot."""
        longest, source = 0, 0
        for index, slot in enumerate(self._slots):
            held, cached = slot.contents()
            if cached > longest and tokens[: longest + 1] == held[: longest + 1]:
                longest, source = min(cached, shared_prefix(tokens, held)), index
        return longest, source

    def acquire(self, request: Request, among: int) -> int:
        """Give the request one of the first `among` slots, holding as much of its window as is cached."""
        wanted = request.window[:-1]  # the last token always runs, for its logits
        in_place = {
            index: shared_prefix(wanted, slot.prefix)
            for index, slot in enumerate(self._slots[:among])
            if slot.request is None
        }

        def cost(index: int) -> tuple[int, int]:
            """Prefer a slot that loses no useful prefix, and otherwise evict the least recently used."""
            slot = self._slots[index]
            evicts = len(slot.prefix) - in_place[index] >= WORTH_SHARING
            return slot.released_at if evicts else 0, -in_place[index]

        target = min(in_place, key=cost)
        longest, source = self.longest_prefix(wanted)
        slot, cached = self._slots[target], in_place[target]
        slot.prefix = []
        if longest > cached and longest >= min(WORTH_SHARING, len(wanted)):
            self._backend.copy(source, target, longest)
            cached = longest
        slot.request, request.cached = request, cached
        return target

    def release(self, index: int) -> None:
        slot = self._slots[index]
        if request := slot.request:
            slot.prefix = request.window[: min(request.cached, len(request.window) - 1)]
            slot.request, slot.released_at = None, next(self._clock)

    def forget_prefixes(self) -> None:
        for slot in self._slots:
            slot.prefix = []
