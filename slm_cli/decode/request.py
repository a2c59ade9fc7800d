"""One completion: what was asked, its state while it runs, and its result."""

import time
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from slm_cli.decode.sampler import Sampler, Shortlist
from slm_cli.decode.settings import Sampling
from slm_cli.decode.stops import StopFilter
from slm_cli.text.stream import StreamDecoder
from slm_cli.text.tokenizer import Tokenizer

FinishReason = Literal["eos", "stop", "length"]


class Prompt(NamedTuple):
    text: str
    ids: list[int]
    pinned: int = 0  # leading tokens that stay when the context overflows: a chat's system message
    is_turn: bool = False  # a chat turn reuses what the last one cached, and its reply is a text by itself


@dataclass(frozen=True)
class Completion:
    prompt: str
    text: str  # the continuation, without an end token or stop string
    prompt_ids: list[int]  # as the model saw them
    token_ids: list[int]  # all that were drawn, the one that ended it too
    finish_reason: FinishReason
    prefill_s: float  # from the start of its prefill to its first token
    decode_s: float  # from its first token to its last
    cached_tokens: int  # prompt tokens that an earlier turn, sample or prompt had already computed
    logprobs: list[float] | None


class Job:
    """A completion in progress. The first `cached` tokens of `window` are in its cache slot."""

    def __init__(self, prompt: Prompt, sample: int, sampling: Sampling, tokenizer: Tokenizer, context: int):
        self.prompt, self.sample = prompt, sample
        self.sampler = Sampler(sampling, prompt.ids, sample)
        self.window = list(prompt.ids)
        self.slot = self.cached = self.reused = 0
        self.tokens: list[int] = []
        self.pieces: list[str] = []
        self.finish_reason: FinishReason | None = None if sampling.max_new_tokens else "length"
        self._sampling, self._context = sampling, context
        self._end_ids = frozenset(() if sampling.ignore_eos else tokenizer.stop_ids)
        self._decoder = StreamDecoder(tokenizer, [] if prompt.is_turn else prompt.ids)
        self._stops = StopFilter(sampling.stop)
        self._logprobs: list[float] = []
        self.started = self._first = self._last = time.perf_counter()

    def advance(self, logits: np.ndarray | Shortlist) -> None:
        """Draw the next token."""
        token, logprob = self.sampler.sample(logits)
        self._last = time.perf_counter()
        if not self.tokens:
            self._first = self._last
        self.tokens.append(token)
        self._logprobs.append(logprob)
        self._emit(token)
        self.window.append(token)
        if len(self.window) > self._context and not self.finish_reason:
            # The positions of the rest change, so it is computed again.
            pinned = self.cached = self.prompt.pinned
            del self.window[pinned : pinned + max(1, self._context // 4)]

    def _emit(self, token: int) -> None:
        ended = token in self._end_ids
        last = ended or len(self.tokens) == self._sampling.max_new_tokens
        text = "" if ended else self._decoder.push(token)
        if piece := self._stops.push(text + self._decoder.flush() if last else text, last=last):
            self.pieces.append(piece)
        if self._stops.stopped:
            self.finish_reason = "stop"
        elif last:
            self.finish_reason = "eos" if ended else "length"

    def completion(self) -> Completion:
        assert self.finish_reason
        return Completion(
            prompt=self.prompt.text,
            text="".join(self.pieces),
            prompt_ids=self.prompt.ids,
            token_ids=self.tokens,
            finish_reason=self.finish_reason,
            prefill_s=max(0.0, self._first - self.started),
            decode_s=self._last - self._first,
            cached_tokens=self.reused,
            logprobs=self._logprobs if self._sampling.logprobs else None,
        )
