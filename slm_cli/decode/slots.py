"""Prefix caching with LRU eviction: which tokens each slot of the KV cache holds, and who is using it."""

import itertools
from dataclasses import dataclass, field

from slm_cli.decode.backend import Backend
from slm_cli.decode.request import Request
from slm_cli.text.chat import shared_prefix

MIN_PREFIX_TO_COPY = 16  # a shorter prefix is computed sooner than it is waited for and copied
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
        return self.request.context_ids, self.request.num_computed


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

    def acquire(self, request: Request, slot_limit: int) -> int:
        """Give the request a slot below `slot_limit`, holding as much of its context as is cached."""
        wanted = request.reusable_prefix
        prefix_hits = {
            index: shared_prefix(wanted, slot.prefix)
            for index, slot in enumerate(self._slots[:slot_limit])
            if slot.request is None
        }

        def cost(index: int) -> tuple[int, int]:
            """Prefer a slot that loses no useful prefix, and otherwise evict the least recently used."""
            slot = self._slots[index]
            evicts = len(slot.prefix) - prefix_hits[index] >= MIN_PREFIX_TO_COPY
            return slot.released_at if evicts else 0, -prefix_hits[index]

        target = min(prefix_hits, key=cost)
        longest, source = self.longest_prefix(wanted)
        slot, cached = self._slots[target], prefix_hits[target]
        slot.prefix = []
        if longest > cached and longest >= min(MIN_PREFIX_TO_COPY, len(wanted)):
            self._backend.copy(source, target, longest)
            cached = longest
        slot.request, request.num_computed = request, cached
        return target

    def release(self, index: int) -> None:
        slot = self._slots[index]
        if request := slot.request:
            slot.prefix = request.context_ids[: min(request.num_computed, len(request.context_ids) - 1)]
            slot.request, slot.released_at = None, next(self._clock)

    def forget_prefixes(self) -> None:
        for slot in self._slots:
            slot.prefix = []
