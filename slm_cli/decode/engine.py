"""The engine: prompts in, completions out, for any number of callers and threads."""

import itertools
import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from slm_cli.decode.backend import Backend
from slm_cli.decode.request import Completion, Event, Prompt, Request, TokenMask
from slm_cli.decode.scheduler import Entry, Inbox, Scheduler
from slm_cli.decode.settings import Sampling
from slm_cli.errors import SlmError, UsageError
from slm_cli.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class Engine:
    """Runs requests in one batch. Each has its own sampling and random stream, whatever its companions.

    The engine has no thread of its own: whichever caller needs more output runs the next step for all.
    """

    def __init__(self, backend: Backend, tokenizer: Tokenizer) -> None:
        self.backend, self.tokenizer = backend, tokenizer
        self.context = backend.config.block_size
        self.vocab = min(tokenizer.size, backend.config.vocab_size)  # padding ids have no text
        self._ids = itertools.count()
        self._scheduler = _SharedScheduler(backend, self.vocab)
        self._client = _Client(self._scheduler)

    def add(
        self,
        prompt: str | Prompt,
        sampling: Sampling,
        *,
        mask: TokenMask | None = None,
        sample: int | None = None,
    ) -> int:
        """Queue one completion, and return the id that its events will carry.

        Requests with the same prompt and seed give the same text unless their `sample` numbers differ.
        """
        if sample is None and sampling.num_samples > 1:
            raise UsageError("A request gives one completion. Add one for each sample, numbered by `sample`.")
        [fitted] = self._fit([prompt])
        return self._client.add(self._request(fitted, sampling, sample or 0, mask))

    def step(self) -> list[Event]:
        """Run one step, and return what is new for the requests from `add`, which may be nothing yet."""
        return self._client.step()

    def abort(self, id: int) -> None:
        """End a request with no further events, and free its slot. One that has ended is left alone."""
        self._client.abort(id)

    @property
    def unfinished(self) -> int:
        """How many requests from `add` have yet to deliver their last event."""
        return len(self._client.entries)

    def generate(self, prompts: Iterable[str | Prompt], sampling: Sampling) -> list[Completion]:
        """`sampling.num_samples` completions of each prompt, in order."""
        return [item for item in self.stream(prompts, sampling) if isinstance(item, Completion)]

    def stream(self, prompts: Iterable[str | Prompt], sampling: Sampling) -> Iterator[str | Completion]:
        """For each completion in order: the pieces of its text as they become known, then the whole."""
        requests = (
            self._request(prompt, sampling, sample)
            for prompt in self._fit(prompts)
            for sample in range(sampling.num_samples)
        )
        client = _Client(self._scheduler)
        order: deque[int] = deque()
        unreported: dict[int, deque[Event]] = {}
        try:
            while True:
                # Queue only a batch's worth, so that a long job does not hold up other callers.
                for request in itertools.islice(requests, self.backend.max_slots - len(client.entries)):
                    order.append(client.add(request))
                    unreported[request.id] = deque()
                if not order:
                    return
                for event in client.step():
                    unreported[event.id].append(event)
                while order and unreported[order[0]]:
                    event = unreported[order[0]].popleft()
                    if event.error:
                        raise event.error
                    if event.text:
                        yield event.text
                    if event.completion:
                        del unreported[order.popleft()]
                        yield event.completion
        finally:
            for id in list(client.entries):
                client.abort(id)

    def encode(self, text: str) -> Prompt:
        tokenizer = self.tokenizer
        ids = [*tokenizer.document_start, *tokenizer.encode(text)]
        return Prompt(text, ids or [tokenizer.eos_id or 0])  # with no prompt, start a new document

    def forget_prefixes(self) -> None:
        """Make later requests compute their whole prompts, as a benchmark must."""
        with self._scheduler.turn() as scheduler:
            scheduler.forget_prefixes()

    @contextmanager
    def borrow_backend(self) -> Iterator[Backend]:
        """Sole use of the back end and its cache, as for scoring. Unfinished requests go on afterwards."""
        with self._scheduler.turn() as scheduler:
            scheduler.vacate()
            try:
                yield self.backend
            except BaseException:
                self.backend.reset()
                raise

    def _request(
        self, prompt: Prompt, sampling: Sampling, sample: int, mask: TokenMask | None = None
    ) -> Request:
        return Request(
            next(self._ids), prompt, sampling, sample, mask, self.tokenizer, self.context, self.vocab
        )

    def _fit(self, prompts: Iterable[str | Prompt]) -> list[Prompt]:
        """Encode prompts and cut them to the context, keeping their ends."""
        fitted, cut = [], []
        for given in prompts:
            prompt = self.encode(given) if isinstance(given, str) else given
            if not isinstance(prompt, Prompt):
                raise UsageError(f"A prompt must be text, not {type(prompt).__name__}.")
            if not prompt.ids:
                raise UsageError("A prompt needs at least one token.")
            for token in (min(prompt.ids), max(prompt.ids)):
                if not 0 <= token < self.backend.config.vocab_size:
                    raise SlmError(f"Token {token} is outside the model's vocabulary. Check --tokenizer.")
            ids, pinned = prompt.ids, min(prompt.pinned, self.context // 2)
            if len(ids) > self.context:
                cut.append(len(ids))
                ids = ids[:pinned] + ids[len(ids) - (self.context - pinned) :]
            fitted.append(prompt._replace(ids=ids, pinned=pinned))
        if cut:
            which = f"A prompt of {cut[0]:,} tokens is" if len(cut) == 1 else f"{len(cut):,} prompts are"
            logger.warning(f"{which} longer than the context of {self.context:,}: keeping the end.")
        return fitted


class _SharedScheduler:
    """The scheduler, lent to one thread at a time.

    This is a condition and not a plain lock, so that a thread whose events arrive from another thread's
    step takes them at once, instead of queueing to run a step of its own.
    """

    def __init__(self, backend: Backend, vocab: int) -> None:
        self._backend, self._scheduler = backend, Scheduler(backend, vocab)
        self._pid, self._turn_over = os.getpid(), threading.Condition()
        self._holder: int | None = None

    def submit(self, entry: Entry) -> None:
        self._recover_from_fork()
        self._scheduler.submit(entry)

    def step(self, inbox: Inbox) -> None:
        """Run a step, unless events reach the inbox first."""

        def has_events() -> bool:
            self._scheduler.mark_read(inbox)
            return bool(inbox.events)

        with self.turn(unless=has_events) as scheduler:
            if not has_events():
                scheduler.step()

    @contextmanager
    def turn(self, unless: Callable[[], bool] = lambda: False) -> Iterator[Scheduler]:
        """Wait to be the only user of the scheduler, unless that stops being needed."""
        self._recover_from_fork()
        me = threading.get_ident()
        try:
            with self._turn_over:
                while not unless():
                    if self._holder in (None, me):
                        self._holder = me
                        break
                    self._turn_over.wait()
            yield self._scheduler
        finally:
            if self._holder == me:
                with self._turn_over:
                    self._holder = None
                    self._turn_over.notify_all()

    def _recover_from_fork(self) -> None:
        """A forked child has none of its parent's other threads, and one of them may have been in a step."""
        if self._pid != os.getpid():
            self._turn_over, self._holder = threading.Condition(), None
            self._scheduler.vacate()
            self._backend.reset()
            self._pid = os.getpid()


class _Client:
    """One caller's requests. `Engine.add` has one client, and each stream has its own."""

    def __init__(self, scheduler: _SharedScheduler) -> None:
        self._scheduler, self._inbox = scheduler, Inbox()
        self.entries: dict[int, Entry] = {}  # by id, until the last event has been returned

    def add(self, request: Request) -> int:
        entry = self.entries[request.id] = Entry(request, self._inbox)
        if request.finish_reason:  # it asked for no tokens
            self._inbox.events.append(Event(request.id, [], "", request.completion()))
        else:
            self._scheduler.submit(entry)
        return request.id

    def step(self) -> list[Event]:
        if self.entries:
            self._scheduler.step(self._inbox)
        events = []
        while self._inbox.events:
            event = self._inbox.events.popleft()
            if event.id in self.entries:  # otherwise it was aborted
                events.append(event)
                if event.is_last:
                    self.entries.pop(event.id, None)
        return events

    def abort(self, id: int) -> None:
        """Takes no lock, since the garbage collector may close an abandoned stream during a step."""
        if entry := self.entries.pop(id, None):
            entry.aborted = True
