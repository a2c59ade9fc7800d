"""The thread that steps the engine, and the way its events reach the event loop."""

import asyncio
import queue
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from slm_cli.decode.engine import Engine
from slm_cli.decode.request import Event
from slm_cli.serve.jobs import Choice
from slm_cli.serve.protocol import ApiError

# Waking the event loop takes a core from the kernels, so the tokens of a fast stream go in bursts. A
# stream's first text and its end are never held.
_FLUSH_SECONDS = 0.05


class Job:
    """One request's choices. The worker adds to `events`, each with its choice's index."""

    def __init__(self, choices: Sequence[Choice], is_streamed: bool) -> None:
        self.choices, self.is_streamed = choices, is_streamed
        self.events: deque[tuple[int, Event]] = deque()
        self.ids: list[int] = []
        self.has_text = False
        self._loop, self._ready = asyncio.get_running_loop(), asyncio.Event()

    def wake(self) -> None:
        with suppress(RuntimeError):  # the loop has closed, at a forced exit
            self._loop.call_soon_threadsafe(self._ready.set)

    async def bursts(self) -> AsyncIterator[list[tuple[int, Event]]]:
        """The events, until every choice has ended."""
        unfinished = len(self.choices)
        while unfinished:
            await self._ready.wait()
            self._ready.clear()
            if burst := [self.events.popleft() for _ in range(len(self.events))]:
                unfinished -= sum(event.is_last for _, event in burst)
                yield burst


class Worker:
    """Only its thread touches the engine's queue. The event loop sends it orders."""

    def __init__(self, engine: Engine, max_queue: int) -> None:
        self._engine, self._limit = engine, engine.backend.max_slots + max_queue
        self.pending = 0
        """Completions that have been let in and not yet answered."""
        self._orders: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._owners: dict[int, tuple[Job, int]] = {}  # by the engine's id: the job and the choice's index
        self._unflushed: set[Job] = set()
        self._flushed_at = 0.0
        self._thread = threading.Thread(target=self._run, name="slm-engine", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._orders.put(None)
        self._thread.join()

    @contextmanager
    def admitted(self, completions: int) -> Iterator[None]:
        """Hold a place in the queue. An idle server takes any request, so that a large one can ever run."""
        if self.pending and self.pending + completions > self._limit:
            raise ApiError("The server's queue is full. Try again shortly.", 429, code="rate_limit_exceeded")
        self.pending += completions
        try:
            yield
        finally:
            self.pending -= completions

    @contextmanager
    def running(self, job: Job) -> Iterator[None]:
        """Whatever is unfinished at the end is aborted, which frees its slot."""
        self._orders.put(partial(self._add, job))
        try:
            yield
        finally:
            self._orders.put(partial(self._abort, job))

    def _run(self) -> None:
        while True:
            while not self._owners or not self._orders.empty():
                if (order := self._orders.get()) is None:
                    return
                order()
            try:
                events = self._engine.step()
            except Exception as error:  # one that the engine could not pin on a request
                events = [Event(id, [], "", error=error) for id in self._owners]
                for id in self._owners:
                    self._engine.abort(id)
            self._dispatch(events)

    def _add(self, job: Job) -> None:
        for index, choice in enumerate(job.choices):
            try:
                id = self._engine.add(
                    choice.prompt, choice.sampling, mask=choice.mask, sample_index=choice.sample_index
                )
            except Exception as error:
                job.events.append((index, Event(-1, [], "", error=error)))
                job.wake()
                return
            job.ids.append(id)
            self._owners[id] = job, index

    def _abort(self, job: Job) -> None:
        self._unflushed.discard(job)
        for id in job.ids:
            if self._owners.pop(id, None):
                self._engine.abort(id)

    def _dispatch(self, events: list[Event]) -> None:
        urgent = set()
        for event in events:
            job, index = self._owners.pop(event.id) if event.is_last else self._owners[event.id]
            job.events.append((index, event))
            if event.is_last or (job.is_streamed and event.text and not job.has_text):
                job.has_text = True
                urgent.add(job)
            elif job.is_streamed:
                self._unflushed.add(job)
        now = time.monotonic()
        if urgent or now - self._flushed_at >= _FLUSH_SECONDS:
            for job in urgent | self._unflushed:
                job.wake()
            self._unflushed.clear()
            self._flushed_at = now
