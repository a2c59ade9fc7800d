"""Continuous batching: one queue of requests, and the step that advances those that have a cache slot.

A step admits waiting requests, launches one forward pass (a token for each request that is decoding, and a
chunk of prefill), and delivers the tokens drawn. A back end that runs ahead gets the next step before the
host waits for the last one, so that detokenising overlaps with the device's work. Prompts that want their own
log-probabilities are computed in a pass before that one.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from slm_cli.decode.backend import PENDING, Backend, Draws, Span
from slm_cli.decode.request import Event, Request
from slm_cli.decode.slots import MIN_PREFIX_TO_COPY, MIN_SLOTS, Slots

T = TypeVar("T")

_RESERVED_OUTPUT = 1024  # the cache starts with room for this many new tokens, and doubles when it is full
_SCORED_TOKENS = 256  # in one step; each takes a whole row of logits on the host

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
            self._emit(entry, request.event(0))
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
            if max(map(_length_after_step, batch), default=0) > self._slots.length:
                self._grow_cache()
                batch = [entry for entry in batch if entry.slot >= 0]
            self._score_prompts(batch)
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
        deferred = 0  # at the head of the queue; each keeps its place, and a slot stays free for it
        is_first = True
        while deferred < len(self._waiting):
            entry = self._waiting[deferred]
            if entry.has_ended or entry.slot >= 0:
                del self._waiting[deferred]
                continue
            if self._steps_since_read(entry) > _PREEMPT_AFTER:
                del self._waiting[deferred]
                entry.client.preempted.append(entry)
                continue
            # All slots have one length, so the longest request decides how many there may be.
            capacity = self._capacity([entry, *self._running])
            free_needed = max(1, int(capacity * self._backend.refill_fraction)) if is_first else 1
            if capacity - len(self._running) - deferred < free_needed or self._slot_high_water() > capacity:
                return not deferred
            prefilling = [
                other.request for other in self._read_within(_PAUSE_AFTER) if not other.request.token_ids
            ]
            if self._short_prefill(prefilling) >= self._backend.step_tokens:
                break
            if self._prefix_is_coming(entry.request, prefilling):
                deferred += 1
                continue
            try:
                self._start(entry, capacity)  # the next turn of the loop takes it off the queue
            except Exception as error:
                self._fail(entry, error)
            is_first = False
        return False

    def _capacity(self, entries: list[Entry]) -> int:
        return self._backend.capacity(max([_length_to_reserve(entry.request) for entry in entries]))

    def _slot_high_water(self) -> int:
        """One past the highest slot that is taken."""
        return 1 + max([entry.slot for entry in self._running], default=-1)

    def _short_prefill(self, prefilling: list[Request]) -> int:
        """The tokens of the prompts that one step could finish. They go first, so long ones do not count."""
        return sum(left for left in map(_uncomputed, prefilling) if left <= self._backend.step_tokens)

    def _prefix_is_coming(self, request: Request, prefilling: list[Request]) -> bool:
        """Whether another request is about to cache much of this one's prompt, as another sample of it is."""
        if not prefilling:
            return False
        wanted = request.reusable_prefix
        worthwhile = self._slots.longest_prefix(wanted)[0] + max(1, min(MIN_PREFIX_TO_COPY, len(wanted)))
        prefix = wanted[:worthwhile]
        return len(prefix) == worthwhile and any(
            other.context_ids[:worthwhile] == prefix for other in prefilling
        )

    def _start(self, entry: Entry, capacity: int) -> None:
        request = entry.request
        slot_limit = min(capacity, max(MIN_SLOTS, len(self._running) + 1))  # low slots make smaller batches
        if slot_limit > len(self._slots) or _length_to_reserve(request) > self._slots.length:
            self._resize_cache([entry, *self._running])
        entry.slot = self._slots.acquire(request, slot_limit)
        self._running.append(entry)
        if not request.token_ids:
            request.prefix_cache_hits = request.num_computed

    def _grow_cache(self) -> None:
        """Lengthen the slots. If fewer then fit in memory, the rest go back to the head of the queue."""
        if self._slot_high_water() > self._capacity(self._running):
            in_flight, self._in_flight = self._in_flight, None
            self._deliver(in_flight)
            for entry in self._running[::-1]:
                if entry.slot >= self._capacity(self._running):
                    self._release(entry)
                    self._waiting.appendleft(entry)
        if self._running:
            self._resize_cache(self._running)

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

    def _score_prompts(self, batch: list[Entry]) -> None:
        """Advance the prompts that want log-probabilities, up to their last token, which is decoded."""
        spans, scored, budget = [], [], min(_SCORED_TOKENS, self._backend.step_tokens)
        for entry in self._short_first([entry for entry in batch if entry.request.is_scoring]):
            request = entry.request
            start, end = (
                request.num_computed,
                min(len(request.context_ids) - 1, request.num_computed + budget),
            )
            if budget:
                spans.append(Span(entry.slot, start, request.context_ids[start:end], request.unscored(end)))
                scored.append(entry)
                budget -= end - start
        if not spans:
            return
        logits = self._backend.forward(spans)[:, : self._vocab]
        for entry, span in zip(scored, spans, strict=True):
            rows, logits = logits[: span.outputs], logits[span.outputs :]
            try:
                entry.request.score_prompt(rows)
            except Exception as error:
                self._fail(entry, error)
                continue
            entry.request.num_computed += len(span.tokens)
            if entry.request.finish_reason:  # it asked for no new tokens
                self._emit(entry, entry.request.event(0))

    def _short_first(self, batch: list[Entry]) -> list[Entry]:
        """So that a long prompt takes only what the others leave of a step's prefill."""
        step_tokens = self._backend.step_tokens
        return sorted(batch, key=lambda entry: _uncomputed(entry.request) > step_tokens)

    def _launch(self, batch: list[Entry]) -> _Launched | None:
        planned: list[tuple[Entry, Span]] = []
        budget = self._backend.step_tokens
        for entry in self._short_first(batch) if len(batch) > 1 else batch:
            request = entry.request
            if request.is_scoring or entry.has_ended:
                continue
            start, end = request.num_computed, len(request.context_ids)
            if entry.tokens_in_flight:
                if request.can_run_ahead:
                    planned.append((entry, Span(entry.slot, start, (PENDING,))))
                continue
            if end - start > 1:  # chunked prefill, which shares the step's budget
                if not budget:
                    continue
                end = min(end, start + budget)
                budget -= end - start
            if start == request.prefix_cache_hits and not request.token_ids:
                request.started = time.perf_counter()
            is_whole = end == len(request.context_ids)
            planned.append((entry, Span(entry.slot, start, request.context_ids[start:end], int(is_whole))))
        if not planned:
            return None
        launched = self._sample(planned)
        for entry, span in planned:
            entry.request.num_computed += len(span.tokens)
            entry.tokens_in_flight += span.outputs
        return launched

    def _sample(self, planned: list[tuple[Entry, Span]]) -> _Launched:
        """Requests with rules that the device's sampler lacks get a pass of their own."""
        backend = self._backend
        if not backend.samples_on_device:
            return self._run(backend.sample, planned)
        for_host = [(entry, span) for entry, span in planned if entry.request.sampler.needs_host]
        for_device = [(entry, span) for entry, span in planned if not entry.request.sampler.needs_host]
        if not for_host:
            return self._run(backend.sample, for_device)
        host = self._run(backend.sample_on_host, for_host)
        if not for_device:
            return host
        device = self._run(backend.sample, for_device)
        return _Launched(host.entries + device.entries, lambda: host.draws() + device.draws())

    def _run(self, sample: Callable[..., Draws], planned: list[tuple[Entry, Span]]) -> _Launched:
        entries = [entry for entry, span in planned if span.outputs]
        samplers = [entry.request.sampler for entry in entries]
        return _Launched(entries, sample([span for _, span in planned], samplers, self._vocab))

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
                self._emit(entry, request.event(len(request.token_ids)))


def _length_to_reserve(request: Request) -> int:
    return min(request.max_length, len(request.context_ids) + _RESERVED_OUTPUT)


def _uncomputed(request: Request) -> int:
    return len(request.context_ids) - request.num_computed


def _length_after_step(entry: Entry) -> int:
    request = entry.request
    return min(request.max_length, len(request.context_ids) + entry.tokens_in_flight)


def _demand(entry: Entry) -> tuple[int, int]:
    """The tokens that a request has yet to compute, and then the length of its context."""
    return _uncomputed(entry.request), len(entry.request.context_ids)


def _drain(queue: deque[T]) -> Iterator[T]:
    while queue:
        try:
            yield queue.popleft()
        except IndexError:  # another thread took the last one
            return
