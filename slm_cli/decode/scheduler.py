"""Continuous batching: one queue of requests, and the step that advances those that have a cache slot.

A step admits waiting requests, launches one forward pass (a token for each request that is decoding, and a
chunk of prefill), and delivers the tokens drawn. A back end that runs ahead gets the next step before the
host waits for the last one, so that detokenising overlaps with the device's work. Prompts that want their own
log-probabilities are computed in a pass before that one.
"""

from collections import deque

from slm_cli.decode.backend import Backend
from slm_cli.decode.clients import Client, Entry, drain
from slm_cli.decode.passes import Launched, is_long, launch, score_prompts
from slm_cli.decode.request import Event, Request
from slm_cli.decode.slots import MIN_PREFIX_TO_COPY, MIN_SLOTS, Slots

_RESERVED_OUTPUT = 1024  # the cache starts with room for this many new tokens, and doubles when it is full

# Backpressure, in steps since a request's client last read its events.
_PAUSE_AFTER = 16  # it stops running, unless others are waiting for it to finish
_PREEMPT_AFTER = 1024  # it gives its slot to one of those, and is computed again if it is ever read


class Scheduler:
    """Any thread may call `submit` and `mark_read` at any time. The rest is for one thread at a time."""

    def __init__(self, backend: Backend, vocab: int) -> None:
        self._backend, self._vocab = backend, vocab
        self._slots = Slots(backend)
        self._waiting: deque[Entry] = deque()
        self._running: list[Entry] = []
        self._in_flight: Launched | None = None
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
            self._waiting.extend(list(drain(client.preempted)))

    def step(self) -> None:
        self._steps += 1
        batch: list[Entry] = []
        try:
            for entry in list(self._running):
                if entry.has_ended:
                    self._release(entry)
            is_blocked = bool(self._waiting) and self._admit_until_blocked()
            if is_blocked:
                self._preempt_unread()
            batch = self._read_within(_PREEMPT_AFTER if is_blocked else _PAUSE_AFTER)
            if self._outgrows_cache(batch):
                self._grow_cache()
                batch = [entry for entry in batch if entry.slot >= 0]
            if scoring := [entry for entry in batch if entry.request.is_scoring]:
                for entry, event in score_prompts(self._backend, self._vocab, batch, scoring):
                    self._emit(entry, event)
            previous, self._in_flight = (
                self._in_flight,
                launch(self._backend, self._vocab, batch, self._slots.length),
            )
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
        entries = [*self._running, *drain(self._waiting)]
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
            short = [other for other in prefilling if not is_long(other, self._backend)]
            if sum(other.num_uncomputed for other in short) >= self._backend.step_tokens:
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

    def _outgrows_cache(self, batch: list[Entry]) -> bool:
        length = self._slots.length
        for entry in batch:
            request = entry.request
            if len(request.context_ids) + entry.tokens_in_flight > length and request.max_length > length:
                return True
        return False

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

    def _deliver(self, launched: Launched | None) -> None:
        """Wait for a step to finish, and give each request its token."""
        if launched is None:
            return
        for entry, draw in zip(launched.entries, launched.draws(), strict=True):
            if entry.has_ended:  # while this step was already queued
                continue
            entry.tokens_in_flight -= 1
            try:
                event = entry.request.advance(draw, launched.drafts.get(entry))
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


def _demand(entry: Entry) -> tuple[int, int]:
    """The tokens that a request has yet to compute, and then the length of its context."""
    return entry.request.num_uncomputed, len(entry.request.context_ids)
