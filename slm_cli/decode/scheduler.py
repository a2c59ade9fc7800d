"""Continuous batching: one queue of requests, and the step that advances those that have a cache slot.

A step admits waiting requests, launches one forward pass (a token for each request that is decoding, and a
chunk of prefill), and hands out the tokens drawn. A back end that runs ahead gets the next step before the
host waits for the last one, so that detokenising overlaps with the device's work.
"""

import time
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from slm_cli.decode.backend import PENDING, Backend, Draws, Span
from slm_cli.decode.request import Event, Request
from slm_cli.decode.slots import MIN_SLOTS, WORTH_SHARING, Slots
from slm_cli.text.chat import shared_prefix

_RESERVED_OUTPUT = 1024  # the cache starts with room for this many new tokens, and doubles when it is full

# Backpressure, in steps since a request's events were last read.
_PAUSE_AFTER = 16  # it stops running, unless others are waiting for it to finish
_PREEMPT_AFTER = 1024  # it gives its slot to one of those, and is computed again if it is ever read


@dataclass
class Inbox:
    """Where the events of one caller's requests go."""

    events: deque[Event] = field(default_factory=deque)
    preempted: deque["Entry"] = field(default_factory=deque)  # these rejoin the queue at the next read
    read_at: int = 0


@dataclass(eq=False)
class Entry:
    """A request's place in the scheduler."""

    request: Request
    inbox: Inbox
    slot: int = -1  # while it is running
    in_flight: int = 0  # tokens that the back end is drawing for it
    aborted: bool = False


class _Launched(NamedTuple):
    entries: list[Entry]
    draws: Draws


class Scheduler:
    """Any thread may call `submit` and `mark_read`, or set `aborted`. The rest is for one at a time."""

    def __init__(self, backend: Backend, vocab: int) -> None:
        self._backend, self._vocab = backend, vocab
        self._slots = Slots(backend)
        self._waiting: deque[Entry] = deque()
        self._running: list[Entry] = []
        self._launched: _Launched | None = None
        self._steps = 0

    def submit(self, entry: Entry) -> None:
        self.mark_read(entry.inbox)
        self._waiting.append(entry)

    def mark_read(self, inbox: Inbox) -> None:
        inbox.read_at = self._steps
        while inbox.preempted:
            self._waiting.append(inbox.preempted.popleft())

    def step(self) -> None:
        self._steps += 1
        try:
            for entry in list(self._running):
                if entry.aborted:
                    self._release(entry)
            if self._admit():
                batch = self._read_within(_PAUSE_AFTER)
            else:
                self._preempt_unread()
                batch = self._read_within(_PREEMPT_AFTER)
            self._collect(then=self._launch(batch))
            if not self._backend.runs_ahead:
                self._collect(then=None)
        except BaseException:  # such as Ctrl-C
            self._rewind()
            raise

    def forget_prefixes(self) -> None:
        self._slots.forget_prefixes()

    def vacate(self) -> None:
        """Assume nothing more about the cache. Each unfinished request starts again when it is next read."""
        entries = list(self._running)
        while self._waiting:
            entries.append(self._waiting.popleft())
        self._slots, self._running, self._launched = Slots(self._backend), [], None
        for entry in dict.fromkeys(entries):  # a fork can catch one in both places
            entry.slot, entry.in_flight = -1, 0
            entry.inbox.preempted.append(entry)

    def _unread(self, entry: Entry) -> int:
        return self._steps - entry.inbox.read_at

    def _read_within(self, steps: int) -> list[Entry]:
        oldest = self._steps - steps
        return [entry for entry in self._running if entry.inbox.read_at >= oldest]

    def _admit(self) -> bool:
        """Give slots to waiting requests, in order. Returns False if the next must wait for a free slot."""
        admitted = False
        while self._waiting:
            entry = self._waiting[0]
            if entry.aborted or entry.request.finish_reason:
                self._waiting.popleft()
                continue
            if self._unread(entry) > _PREEMPT_AFTER:
                entry.inbox.preempted.append(self._waiting.popleft())
                continue
            # All slots have one length, so the longest request decides how many there may be.
            capacity = self._capacity([entry, *self._running])
            free_needed = 1 if admitted else max(1, int(capacity * self._backend.refill_fraction))
            if capacity - len(self._running) < free_needed or self._slots_in_use() > capacity:
                return False
            if self._should_wait_for_prefill(entry.request):
                break
            self._start(entry, capacity)
            self._waiting.popleft()
            admitted = True
        return True

    def _capacity(self, entries: list[Entry]) -> int:
        return self._backend.capacity(max([entry.request.max_length for entry in entries]))

    def _slots_in_use(self) -> int:
        """One past the highest slot that is taken."""
        return 1 + max([entry.slot for entry in self._running], default=-1)

    def _should_wait_for_prefill(self, request: Request) -> bool:
        """Whether this step's prefill is already full, or is about to cache much of the request's prompt."""
        prefilling = [
            entry.request for entry in self._read_within(_PAUSE_AFTER) if not entry.request.token_ids
        ]
        if not prefilling:
            return False
        if sum(len(other.window) - other.cached for other in prefilling) >= self._backend.step_tokens:
            return True
        wanted = request.window[:-1]
        worthwhile = max(1, min(WORTH_SHARING, len(wanted)))
        soon = shared_prefix(wanted, prefilling[-1].window)  # as with several samples of one prompt
        return soon >= worthwhile and soon >= self._slots.longest_prefix(wanted)[0] + worthwhile

    def _start(self, entry: Entry, capacity: int) -> None:
        request = entry.request
        among = min(capacity, max(MIN_SLOTS, len(self._running) + 1))
        if among > len(self._slots) or _room(request) > self._slots.length:
            self._grow([entry, *self._running])
        entry.slot = self._slots.acquire(request, among)
        self._running.append(entry)
        if not request.token_ids:
            request.started, request.cached_tokens = time.perf_counter(), request.cached

    def _grow(self, entries: list[Entry]) -> None:
        """Resize the cache for these requests and those about to follow. It doubles, so this is rare."""
        backend, slots = self._backend, self._slots
        length = max(_room(entry.request) for entry in entries)
        demand = len(self._running) + len(self._waiting)
        count = max(MIN_SLOTS, demand, self._slots_in_use())
        if count > len(slots):
            count = max(count, 2 * len(slots))
        count = min(count, self._capacity(entries))
        upcoming = [self._waiting[index] for index in range(min(count, len(self._waiting)))]
        if upcoming and self._capacity(upcoming) >= count:
            length = max(length, *(_room(entry.request) for entry in upcoming))
        if length > slots.length:
            length = min(max(length, 2 * slots.length), backend.config.block_size)
        elif backend.capacity(slots.length) >= count:  # otherwise it gives up length for more slots
            length = slots.length
        try:
            slots.resize(count, length)
        except BaseException:  # out of memory, perhaps, with the cache half moved
            self.vacate()
            backend.reset()
            raise
        backend.warm_up(min(demand, count))

    def _launch(self, entries: list[Entry]) -> _Launched | None:
        spans, sampled, advanced = [], [], []
        budget = self._backend.step_tokens
        for entry in entries:
            request = entry.request
            start, end = request.cached, len(request.window)
            if entry.in_flight:
                if not request.can_run_ahead:
                    continue
                span = Span(entry.slot, start, (PENDING,))
            else:
                if end - start > 1:  # chunked prefill, which shares the step's budget
                    if not budget:
                        continue
                    end = min(end, start + budget)
                    budget -= end - start
                span = Span(entry.slot, start, request.window[start:end], int(end == len(request.window)))
            spans.append(span)
            advanced.append(request)
            if span.outputs:
                sampled.append(entry)
        if not spans:
            return None
        ends = [span.start + len(span.tokens) for span in spans]
        if max(ends) > self._slots.length:
            self._grow(self._running)
        draws = self._backend.sample(spans, [entry.request.sampler for entry in sampled], self._vocab)
        for request, end in zip(advanced, ends, strict=True):
            request.cached = end
        for entry in sampled:
            entry.in_flight += 1
        return _Launched(sampled, draws)

    def _collect(self, then: _Launched | None) -> None:
        """Wait for the step in flight, if any, and deliver its tokens. `then` is the step queued after it."""
        launched, self._launched = self._launched, then
        if launched is None:
            return
        for entry, draw in zip(launched.entries, launched.draws(), strict=True):
            if entry.slot < 0:  # it ended while this step was already queued
                continue
            entry.in_flight -= 1
            try:
                event = entry.request.advance(draw)
            except Exception as error:  # broken logits or a failing mask end only their own request
                event = Event(entry.request.id, [], "", error=error)
            entry.inbox.events.append(event)
            if event.is_last:
                self._release(entry)

    def _release(self, entry: Entry) -> None:
        self._running.remove(entry)
        self._slots.release(entry.slot)
        entry.slot, entry.in_flight = -1, 0

    def _preempt_unread(self) -> None:
        for entry in list(self._running):
            if self._unread(entry) > _PREEMPT_AFTER and not entry.in_flight:
                self._release(entry)
                entry.inbox.preempted.append(entry)

    def _rewind(self) -> None:
        """After a step that failed, drop the tokens in flight, so that each request draws its own again."""
        self._launched = None
        if self._waiting and self._waiting[0].slot >= 0:  # it had just been admitted
            self._waiting.popleft()
        for entry in list(self._running):
            request = entry.request
            entry.in_flight, request.cached = 0, min(request.cached, len(request.window) - 1)
            if request.finish_reason:
                entry.inbox.events.append(Event(request.id, [], "", request.completion()))
                self._release(entry)


def _room(request: Request) -> int:
    """The length of cache to reserve for a request now."""
    return min(request.max_length, len(request.window) + _RESERVED_OUTPUT)
