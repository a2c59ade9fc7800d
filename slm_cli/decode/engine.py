"""The engine: prompts in, completions out, for any number of callers and threads."""

import itertools
import logging
import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from slm_cli.decode.backend import Backend
from slm_cli.decode.clients import Client
from slm_cli.decode.grammar import Grammars
from slm_cli.decode.request import Completion, Event, Prompt, Request, TokenMask
from slm_cli.decode.scheduler import Scheduler
from slm_cli.decode.settings import Sampling
from slm_cli.errors import SlmError, UsageError
from slm_cli.text.chat import ChatTemplate
from slm_cli.text.tokenizer import Tokenizer
from slm_cli.text.tool_calls import CallFormat

logger = logging.getLogger(__name__)


class Engine:
    """Runs requests in one batch. Each has its own sampling and random stream, whatever its companions.

    The engine has no thread of its own: whichever caller needs more output runs the next step for all.
    """

    def __init__(self, backend: Backend, tokenizer: Tokenizer, *, draft: bool = False) -> None:
        self.backend, self.tokenizer = backend, tokenizer
        self.context = backend.config.block_size
        self.vocab = min(tokenizer.size, backend.config.vocab_size)  # padding ids have no text
        self.drafts = draft and backend.draft_rows > 0
        self.grammars = Grammars(tokenizer, self.vocab)
        self._ids = itertools.count()
        self._scheduler, self._client = Scheduler(backend, self.vocab), Client(is_live=True)
        self._locks: dict[int, _StepLock] = {}  # by process, since a forked child may find its parent's held
        self._pid = os.getpid()

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    @cached_property
    def call_format(self) -> CallFormat:
        return CallFormat.of(self.template)

    def add(
        self,
        prompt: str | Prompt,
        sampling: Sampling,
        *,
        mask: TokenMask | None = None,
        sample_index: int | None = None,
    ) -> int:
        """Queue one completion, and return the id that its events will carry.

        Requests with the same prompt and seed give the same text unless their `sample_index` differs.
        A `mask` takes the place of the sampling's own schema or regex.
        """
        if sample_index is None and sampling.num_samples > 1:
            raise UsageError("A request gives one completion. Add one for each `sample_index`.")
        [fitted] = self._fit([prompt])
        return self._add(self._client, fitted, sampling, sample_index or 0, mask)

    def step(self) -> list[Event]:
        """Run one step, and return what is new for the requests from `add`, which may be nothing yet."""
        return self._step(self._client)

    def abort(self, id: int) -> None:
        """End a request with no further events, and free its slot. One that has ended is left alone."""
        self._client.abort(id)

    @property
    def unfinished(self) -> int:
        """How many requests from `add` have yet to deliver their last event."""
        return len(self._client.entries)

    def generate(
        self, prompts: Iterable[str | Prompt], sampling: Sampling | Sequence[Sampling]
    ) -> list[Completion]:
        """`num_samples` completions of each prompt, in order. `sampling` is for all, or one for each."""
        return [item for item in self.stream(prompts, sampling) if isinstance(item, Completion)]

    def stream(
        self, prompts: Iterable[str | Prompt], sampling: Sampling | Sequence[Sampling]
    ) -> Iterator[str | Completion]:
        """For each completion in order: the pieces of its text as they become known, then the whole."""
        fitted = self._fit(prompts)
        samplings = [sampling] * len(fitted) if isinstance(sampling, Sampling) else sampling
        jobs = (
            (prompt, own, index)
            for prompt, own in zip(fitted, samplings, strict=True)
            for index in range(own.num_samples)
        )
        client = Client()
        order: deque[int] = deque()
        unreported: defaultdict[int, deque[Event]] = defaultdict(deque)
        try:
            while True:
                # Queue only a batch's worth, so that a long job does not hold up other callers.
                for job in itertools.islice(jobs, self.backend.max_slots - len(client.entries)):
                    order.append(self._add(client, *job))
                if not order:
                    return
                for event in self._step(client):
                    if event.error:
                        raise event.error
                    unreported[event.id].append(event)
                while order and unreported[order[0]]:
                    event = unreported[order[0]].popleft()
                    if event.text:
                        yield event.text
                    if event.completion:
                        del unreported[order.popleft()]
                        yield event.completion
        finally:
            for id in list(client.entries):
                client.abort(id)

    def check(self, prompt: Prompt, sampling: Sampling) -> None:
        """An id that has no logit can be neither biased nor scored."""
        self.check_ids([*sampling.logit_bias, *(prompt.ids if sampling.prompt_logprobs else ())])

    def check_ids(self, ids: Sequence[int]) -> None:
        if ids and max(ids) >= self.vocab:
            raise UsageError(
                f"Token {max(ids)} is outside the vocabulary, whose last id is {self.vocab - 1}."
            )

    def encode(self, text: str) -> Prompt:
        tokenizer = self.tokenizer
        ids = [*tokenizer.document_start, *tokenizer.encode(text)]
        return Prompt(text, ids or [tokenizer.eos_id or 0])  # with no prompt, start a new document

    def forget_prefixes(self) -> None:
        """Make later requests compute their whole prompts, as a benchmark must."""
        with self._locked():
            self._scheduler.forget_prefixes()

    @contextmanager
    def borrow_backend(self) -> Iterator[Backend]:
        """Sole use of the back end, as for scoring. Prefixes are lost; unfinished requests go on later."""
        with self._locked():
            self._scheduler.preempt_all()
            try:
                yield self.backend
            except BaseException:
                self.backend.reset()
                raise
            finally:
                self._scheduler.preempt_all()  # in case the borrower generated too

    def _add(
        self,
        client: Client,
        prompt: Prompt,
        sampling: Sampling,
        sample_index: int,
        mask: TokenMask | None = None,
    ) -> int:
        self.check(prompt, sampling)
        if mask is None and sampling.is_constrained:
            mask = self.grammars.for_sampling(sampling, prompt)
        id = next(self._ids)
        request = Request(
            id, prompt, sampling, sample_index, mask, self.tokenizer, self.context, self.vocab, self.drafts
        )
        self._scheduler.submit(request, client)
        return id

    def _step(self, client: Client) -> list[Event]:
        """Run a step, unless another thread's step brings this client some events first."""

        def has_events() -> bool:
            self._scheduler.mark_read(client)
            return bool(client.events)

        if client.entries and (lock := self._acquire(unless=has_events)):
            try:
                if not has_events():
                    self._scheduler.step()
            finally:
                lock.release()
        return client.take_events()

    def _acquire(self, unless: Callable[[], bool] = lambda: False) -> "_StepLock | None":
        """Sole use of the scheduler, or None if `unless` came true while another thread had it."""
        pid = os.getpid()
        lock = self._locks.get(pid) or self._locks.setdefault(pid, _StepLock())
        if not lock.acquire(unless):
            return None
        if self._pid != pid:  # forked, perhaps while another thread was in a step
            try:
                self._scheduler.preempt_all()
                self.backend.reset()
            except BaseException:
                lock.release()
                raise
            self._pid = pid
        return lock

    @contextmanager
    def _locked(self) -> Iterator[None]:
        lock = self._acquire()
        assert lock
        try:
            yield
        finally:
            lock.release()

    def _fit(self, prompts: Iterable[str | Prompt]) -> list[Prompt]:
        """Encode prompts and cut them to the context, keeping their ends."""
        fitted, cut = [], []
        for given in [prompts] if isinstance(prompts, str | Prompt) else prompts:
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


class _StepLock:
    """A re-entrant lock whose waiters can leave early.

    A thread whose events arrive from another thread's step takes them at once, instead of queueing to run a
    step of its own.
    """

    def __init__(self) -> None:
        self._lock, self._released = threading.RLock(), threading.Condition()
        self._waiters = 0

    def acquire(self, unless: Callable[[], bool]) -> bool:
        if self._lock.acquire(blocking=False):
            return True
        with self._released:
            self._waiters += 1  # before trying again, so that no release can go unnoticed
            try:
                while not unless():
                    if self._lock.acquire(blocking=False):
                        return True
                    self._released.wait()
                return False
            finally:
                self._waiters -= 1

    def release(self) -> None:
        self._lock.release()
        if self._waiters:
            with self._released:
                self._released.notify_all()
