"""Continuous batching: one queue of requests, and the step that advances those that have a cache slot.

A step admits waiting requests, launches one forward pass (a token for each request that is decoding, and a
chunk of prefill), and delivers the tokens drawn. A back end that runs ahead gets the next step before the
host waits for the last one, so that detokenising overlaps with the device's work.
"""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from slm_cli.decode.backend import PENDING, Backend, Draws, Span
from slm_cli.decode.request import Event, Request
from slm_cli.decode.slots import MIN_PREFIX_TO_COPY, MIN_SLOTS, Slots
from slm_cli.text.chat import shared_prefix

T = TypeVar("T")

_RESERVED_OUTPUT = 1024  # the cache starts with room for this many new tokens, and doubles when it is full

# Backpressure, in steps since a request's client last read its events.
_PAUSE_AFTER = 16  # it stops running, unless others are waiting for it to finish
_PREEMPT_AFTER = 1024  # it gives its slot to one of those, and is computed again if it is ever read


@dataclass
class Client:
    """One caller's requests and their events. `Engine.add` has one client, and each stream has its own."""

    entries: dict[int, "Entry"] = field(default_factory=dict)  # by id, until the last event is taken
    events: deque[Event] = field(default_factory=deque)
    preempted: deque["Entry"] = field(default_factory=deque)  # these rejoin the queue at the next read
    read_at: int = 0

    def take_events(self) -> list[Event]:
        taken = [event for event in _drain(self.events) if event.id in self.entries]  # if not, it was aborted
        for event in taken:
            if event.is_last:
                self.entries.pop(event.id, None)
        return taken

    def abort(self, id: int) -> None:
        """Takes no lock, since the garbage collector may close an abandoned stream during a step."""
        if entry := self.entries.pop(id, None):
            entry.has_ended = True


@dataclass(eq=False)
class Entry:
    """A request's place in the scheduler."""

    request: Request
    client: Client
    slot: int = -1  # while it is running
    tokens_in_flight: int = 0  # that the back end is drawing for it
    has_ended: bool = False  # it finished, failed or was aborted


class _Launched(NamedTuple):
    entries: list[Entry]
    draws: Draws


class Scheduler:
    """Any thread may call `submit` and `mark_read` at any time. The rest is for one thread at a time."""

    def __init__(self, backend: Backend, vocab: int) -> None:
        self._backend, self._vocab = backend, vocab
        self._slots = Slots(backend)
        self._waiting: deque[Entry] = deque()
        self._running: list[Entry] = []
        self._in_flight: _Launched | None = None
        self._steps = 0

    def submit(self, request: Request, client: Client) -> None:
        entry = client.entries[request.id] = Entry(request, client)
        if request.finish_reason:  # it asked for no tokens
            self._emit(entry, Event(request.id, [], "", request.completion()))
        else:
            self.mark_read(client)
            self._waiting.append(entry)

    def mark_read(self, client: Client) -> None:
        client.read_at = self._steps
        if client.preempted:
            self._waiting.extend(list(_drain(client.preempted)))

    def step(self) -> None:
        self._steps += 1
        batch: list[Entry] = []
        try:
            for entry in list(self._running):
                if entry.has_ended:
                    self._release(entry)
            is_blocked = self._admit_until_blocked()
            if is_blocked:
                self._preempt_unread()
            batch = self._read_within(_PREEMPT_AFTER if is_blocked else _PAUSE_AFTER)
            previous, self._in_flight = self._in_flight, self._launch(batch)
            self._deliver(previous)
            if not self._backend.runs_ahead:
                current, self._in_flight = self._in_flight, None
                self._deliver(current)
        except BaseException as error:
            self._rewind()
            suspects = [entry for entry in batch if not entry.has_ended]
            if not (isinstance(error, Exception) and suspects):  # such as Ctrl-C
                raise
            # Usually memory ran out. End the request that asked the most, and let the others try again.
            self._fail(max(suspects, key=_demand), error)

    def forget_prefixes(self) -> None:
        self._slots.forget_prefixes()

    def preempt_all(self) -> None:
        """Assume nothing more about the cache. Each unfinished request starts again when it is next read."""
        entries = [*self._running, *_drain(self._waiting)]
        self._slots, self._running, self._in_flight = Slots(self._backend), [], None
        for entry in dict.fromkeys(entries):  # a fork can catch one in both places
            entry.slot, entry.tokens_in_flight = -1, 0
            entry.request.sampler.rewind()
            entry.client.preempted.append(entry)

    def _steps_since_read(self, entry: Entry) -> int:
        return self._steps - entry.client.read_at

    def _read_within(self, steps: int) -> list[Entry]:
        oldest = self._steps - steps
        return [entry for entry in self._running if entry.client.read_at >= oldest]

    def _admit_until_blocked(self) -> bool:
        """Give slots to waiting requests, in order. Returns whether the next one must wait for a slot."""
        is_first = True
        while self._waiting:
            entry = self._waiting[0]
            if entry.has_ended or entry.slot >= 0:
                self._waiting.popleft()
                continue
            if self._steps_since_read(entry) > _PREEMPT_AFTER:
                entry.client.preempted.append(self._waiting.popleft())
                continue
            # All slots have one length, so the longest request decides how many there may be.
            capacity = self._capacity([entry, *self._running])
            free_needed = max(1, int(capacity * self._backend.refill_fraction)) if is_first else 1
            if capacity - len(self._running) < free_needed or self._slot_high_water() > capacity:
                return True
            if self._should_wait_for_prefill(entry.request):
                break
            try:
                self._start(entry, capacity)  # the next turn of the loop takes it off the queue
            except Exception as error:
                self._fail(entry, error)
            is_first = False
        return False

    def _capacity(self, entries: list[Entry]) -> int:
        return self._backend.capacity(max([entry.request.max_length for entry in entries]))

    def _slot_high_water(self) -> int:
        """One past the highest slot that is taken."""
        return 1 + max([entry.slot for entry in self._running], default=-1)

    def _should_wait_for_prefill(self, request: Request) -> bool:
        """Whether this step's prefill is already full, or is about to cache much of the request's prompt."""
        prefilling = [
            entry.request for entry in self._read_within(_PAUSE_AFTER) if not entry.request.token_ids
        ]
        if not prefilling:
            return False
        if (
            sum(len(other.context_ids) - other.num_computed for other in prefilling)
            >= self._backend.step_tokens
        ):
            return True
        wanted = request.context_ids[:-1]
        min_gain = max(1, min(MIN_PREFIX_TO_COPY, len(wanted)))
        pending_prefix = shared_prefix(wanted, prefilling[-1].context_ids)  # as with samples of one prompt
        return (
            pending_prefix >= min_gain and pending_prefix >= self._slots.longest_prefix(wanted)[0] + min_gain
        )

    def _start(self, entry: Entry, capacity: int) -> None:
        request = entry.request
        slot_limit = min(capacity, max(MIN_SLOTS, len(self._running) + 1))  # low slots make smaller batches
        if slot_limit > len(self._slots) or _length_to_reserve(request) > self._slots.length:
            self._resize_cache([entry, *self._running])
        entry.slot = self._slots.acquire(request, slot_limit)
        self._running.append(entry)
        if not request.token_ids:
            request.started, request.prefix_cache_hits = time.perf_counter(), request.num_computed

    def _resize_cache(self, entries: list[Entry]) -> None:
        """Make room for these requests, and for those about to follow. A GPU must then capture again."""
        demand = len(self._running) + len(self._waiting)
        count = self._slot_count(entries, demand)
        try:
            self._slots.resize(count, self._slot_length(entries, count))
        except BaseException:  # out of memory, perhaps, with the cache half moved
            self.preempt_all()
            self._backend.reset()
            raise
        self._backend.warm_up(min(demand, count))

    def _slot_count(self, entries: list[Entry], demand: int) -> int:
        """A slot for every request, as far as memory allows. The count at least doubles if it grows."""
        count = max(MIN_SLOTS, demand, self._slot_high_water())
        if count > len(self._slots):
            count = max(count, 2 * len(self._slots))
        return min(count, self._capacity(entries))

    def _slot_length(self, entries: list[Entry], count: int) -> int:
        """The length at least doubles if it grows, and shrinks only if `count` slots would not fit."""
        upcoming = [self._waiting[index] for index in range(min(count, len(self._waiting)))]
        if upcoming and self._capacity(upcoming) >= count:  # they fit, so spare them a resize of their own
            entries = entries + upcoming
        needed, current = max(_length_to_reserve(entry.request) for entry in entries), self._slots.length
        if needed > current:
            return min(max(needed, 2 * current), self._backend.config.block_size)
        return current if self._backend.capacity(current) >= count else needed

    def _launch(self, batch: list[Entry]) -> _Launched | None:
        spans, ends, sampled = [], {}, []
        budget = self._backend.step_tokens
        for entry in batch:
            request = entry.request
            start, end = request.num_computed, len(request.context_ids)
            if entry.tokens_in_flight:
                if not request.can_run_ahead:
                    continue
                span, end = Span(entry.slot, start, (PENDING,)), start + 1
            else:
                if end - start > 1:  # chunked prefill, which shares the step's budget
                    if not budget:
                        continue
                    end = min(end, start + budget)
                    budget -= end - start
                is_whole = end == len(request.context_ids)
                span = Span(entry.slot, start, request.context_ids[start:end], outputs=int(is_whole))
            spans.append(span)
            ends[request] = end
            if span.outputs:
                sampled.append(entry)
        if not spans:
            return None
        if max(ends.values()) > self._slots.length:
            self._resize_cache(self._running)
        draws = self._backend.sample(spans, [entry.request.sampler for entry in sampled], self._vocab)
        for request, end in ends.items():
            request.num_computed = end
        for entry in sampled:
            entry.tokens_in_flight += 1
        return _Launched(sampled, draws)

    def _deliver(self, launched: _Launched | None) -> None:
        """Wait for a step to finish, and give each request its token."""
        if launched is None:
            return
        for entry, draw in zip(launched.entries, launched.draws(), strict=True):
            if entry.has_ended:  # while this step was already queued
                continue
            entry.tokens_in_flight -= 1
            try:
                event = entry.request.advance(draw)
            except Exception as error:  # broken logits, or a failing mask
                self._fail(entry, error)
            else:
                self._emit(entry, event)

    def _emit(self, entry: Entry, event: Event) -> None:
        entry.client.events.append(event)
        if event.is_last:
            entry.has_ended = True
            if entry.slot >= 0:
                self._release(entry)

    def _fail(self, entry: Entry, error: Exception) -> None:
        self._emit(entry, Event(entry.request.id, [], "", error=error))

    def _release(self, entry: Entry) -> None:
        self._running.remove(entry)
        self._slots.release(entry.slot)
        entry.slot, entry.tokens_in_flight = -1, 0

    def _preempt_unread(self) -> None:
        for entry in list(self._running):
            if self._steps_since_read(entry) > _PREEMPT_AFTER and not entry.tokens_in_flight:
                self._release(entry)
                entry.client.preempted.append(entry)

    def _rewind(self) -> None:
        """After a step that was cut short, drop the tokens in flight. They will be drawn again."""
        self._in_flight = None
        for entry in list(self._running):
            request = entry.request
            entry.tokens_in_flight = 0
            request.num_computed = min(request.num_computed, len(request.context_ids) - 1)
            request.sampler.rewind()
            if request.finish_reason and not entry.has_ended:
                self._emit(entry, Event(request.id, [], "", request.completion()))


def _length_to_reserve(request: Request) -> int:
    return min(request.max_length, len(request.context_ids) + _RESERVED_OUTPUT)


def _demand(entry: Entry) -> tuple[int, int]:
    """The tokens that a request has yet to compute, and then the length of its context."""
    length = len(entry.request.context_ids)
    return length - entry.request.num_computed, length


def _drain(queue: deque[T]) -> Iterator[T]:
    while queue:
        try:
            yield queue.popleft()
        except IndexError:  # another thread took the last one
            return
