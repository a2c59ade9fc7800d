"""The one generation loop: continuous batching over a back end's cache slots."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from slm_cli.decode.backend import Backend, RemoteBackend, Span, slots_for, step_tokens
from slm_cli.decode.request import Completion, Job, Prompt
from slm_cli.decode.settings import Sampling
from slm_cli.errors import SlmError, UsageError
from slm_cli.text.chat import shared_prefix
from slm_cli.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_WORTH_SHARING = 16  # a shorter prefix is computed sooner than it is waited for and copied
_RESERVED_OUTPUT = 1024  # the cache starts with room for this many new tokens and doubles when it is full


class Engine:
    """Turns prompts into completions. Each has its own random stream, whatever its batch."""

    def __init__(self, backend: Backend, tokenizer: Tokenizer) -> None:
        self.backend, self.tokenizer = backend, tokenizer
        self.context = backend.config.block_size
        self.vocab = min(tokenizer.size, backend.config.vocab_size)  # padding ids have no text
        self._remote = backend if isinstance(backend, RemoteBackend) else None
        self._step_tokens = step_tokens(backend)
        self._slots = self._length = 0
        self._owners: dict[int, Job] = {}  # whose tokens each slot holds, also after that job has ended
        self._lock = threading.Lock()

    def generate(self, prompts: Iterable[str | Prompt], sampling: Sampling) -> list[Completion]:
        """`sampling.num_samples` completions of each prompt, in order."""
        return [event for event in self.stream(prompts, sampling) if isinstance(event, Completion)]

    def stream(self, prompts: Iterable[str | Prompt], sampling: Sampling) -> Iterator[str | Completion]:
        """For each completion in order: the pieces of its text as they become known, then the whole."""
        fitted = self._fit([self.encode(prompt) if isinstance(prompt, str) else prompt for prompt in prompts])
        if not fitted:
            return
        longest = max(len(prompt.ids) for prompt in fitted)
        slots = slots_for(self.backend, min(self.context, longest + sampling.max_new_tokens))
        slots = min(slots, len(fitted) * sampling.num_samples)
        with self._lock:
            if not fitted[0].is_turn:  # so that a call's timings do not depend on the call before it
                self._owners.clear()
            self._reserve(slots, longest + min(sampling.max_new_tokens, _RESERVED_OUTPUT))
        waiting = (
            Job(prompt, sample, sampling, self.tokenizer, self.context)
            for prompt in fitted
            for sample in range(sampling.num_samples)
        )
        yield from self._run(waiting, slots, longest)

    def encode(self, text: str) -> Prompt:
        tokenizer = self.tokenizer
        ids = [*tokenizer.document_start, *tokenizer.encode(text)]
        return Prompt(text, ids or [tokenizer.eos_id or 0])  # with no prompt, start a new document

    def _fit(self, prompts: list[Prompt]) -> list[Prompt]:
        """Cut prompts to the context, keeping their ends."""
        fitted, cut = [], []
        for prompt in prompts:
            if not isinstance(prompt, Prompt):
                raise UsageError(f"A prompt must be text, not {type(prompt).__name__}.")
            if max(prompt.ids) >= self.backend.config.vocab_size:
                raise SlmError(
                    f"Token {max(prompt.ids)} is outside the model's vocabulary. Check --tokenizer."
                )
            ids, pinned = prompt.ids, min(prompt.pinned, self.context // 2)
            if len(ids) > self.context:
                cut.append(len(ids))
                ids = ids[:pinned] + ids[pinned - self.context :]
            fitted.append(prompt._replace(ids=ids, pinned=pinned))
        if cut:
            which = f"A prompt of {cut[0]:,} tokens is" if len(cut) == 1 else f"{len(cut):,} prompts are"
            logger.warning(f"{which} longer than the context of {self.context:,}: keeping the end.")
        return fitted

    def _run(self, waiting: Iterator[Job], slots: int, longest: int) -> Iterator[str | Completion]:
        active: list[Job] = []
        unreported: deque[Job] = deque()
        upcoming, shown = next(waiting, None), 0
        # A GPU's prefill step costs as much as many decode steps, however few its tokens: refill in groups.
        refill = slots // 4 if self._remote else 0
        while upcoming or active:
            with self._lock:
                self._reserve(slots, max([longest, *(len(job.window) for job in active)]))
                limit = slots if slots - len(active) >= refill else 0
                while upcoming and len(active) < limit and self._admit(upcoming, active):
                    unreported.append(upcoming)
                    upcoming = next(waiting, None)
                self._step(active)
            active = [job for job in active if not job.finish_reason]
            while unreported:
                pieces = unreported[0].pieces
                yield from pieces[shown:]
                shown = len(pieces)
                if not unreported[0].finish_reason:
                    break
                yield unreported.popleft().completion()
                shown = 0

    def _admit(self, job: Job, active: list[Job]) -> bool:
        """Give the job the lowest free slot and the longest cached prefix, unless it does better to wait."""
        prefilling = [other for other in active if not other.tokens]
        if sum(len(other.window) - other.cached for other in prefilling) >= self._step_tokens:
            return False
        slot = min(set(range(len(active) + 1)) - {other.slot for other in active})
        wanted = job.window[:-1]  # the last token always runs, for its logits
        worthwhile = max(1, min(_WORTH_SHARING, len(wanted)))
        shared, source = self._longest_cached(wanted)
        if prefilling and shared_prefix(wanted, prefilling[-1].window) >= shared + worthwhile:
            return False  # as with several samples of one prompt: the job before it is about to cache more
        job.slot, job.started = slot, time.perf_counter()
        self._owners[slot] = job
        if source != slot and shared >= worthwhile:
            self.backend.copy(source, slot, shared)
        if source == slot or shared >= worthwhile:
            job.cached = job.reused = shared
        active.append(job)
        return True

    def _longest_cached(self, tokens: list[int]) -> tuple[int, int]:
        """How much of the start of `tokens` is cached, and in which slot."""
        longest, source = 0, 0
        for slot, owner in self._owners.items():
            if owner.cached > longest and tokens[: longest + 1] == owner.window[: longest + 1]:
                longest, source = min(owner.cached, shared_prefix(tokens, owner.window)), slot
        return longest, source

    def _step(self, active: Sequence[Job]) -> None:
        """One forward pass: a token for each job that is decoding, and as much prefill as fits."""
        spans, jobs, room = [], [], self._step_tokens
        for job in active:
            if job.finish_reason:
                continue
            if self._owners.get(job.slot) is not job:  # another stream of this engine ran in between
                self._owners[job.slot], job.cached = job, 0
            end = len(job.window)
            if end - job.cached > 1:
                if not room:
                    continue
                end = min(end, job.cached + room)
                room -= end - job.cached
            spans.append(
                Span(job.slot, job.cached, job.window[job.cached : end], int(end == len(job.window)))
            )
            jobs.append(job)
        if not spans:
            return
        ready = [job for job, span in zip(jobs, spans, strict=True) if span.outputs]
        rows = (
            self._remote.shortlist(spans, [job.sampler for job in ready], self.vocab)
            if self._remote
            else self.backend.forward(spans)[:, : self.vocab]
        )
        for job, span in zip(jobs, spans, strict=True):
            job.cached += len(span.tokens)
        for index, job in enumerate(ready):
            job.advance(rows[index])

    def _reserve(self, slots: int, length: int) -> None:
        length = min(length, self.context)
        if slots <= self._slots and length <= self._length:
            return
        if length > self._length:
            length = min(max(length, 2 * self._length), self.context)
        # Not the most slots ever by the greatest length ever: that could be far more than either call needs.
        self._owners = {
            slot: job for slot, job in self._owners.items() if slot < slots and job.cached <= length
        }
        self.backend.reserve(slots, length)
        self._slots, self._length = slots, length
        if self._remote:
            self._remote.warm_up()
