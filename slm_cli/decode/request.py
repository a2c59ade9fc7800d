"""One completion: what was asked, its state while it runs, and its result."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np

from slm_cli.decode.sampler import BROKEN, BrokenLogits, Draw, Sampler
from slm_cli.decode.settings import Sampling
from slm_cli.decode.stops import StopFilter
from slm_cli.errors import UsageError
from slm_cli.text.stream import StreamDecoder
from slm_cli.text.tokenizer import Tokenizer

FinishReason = Literal["eos", "stop", "length"]


class Prompt(NamedTuple):
    text: str
    ids: list[int]
    pinned: int = 0  # leading tokens that stay when the context overflows: a chat's system message
    is_turn: bool = False  # a chat reply is decoded as a text by itself, not as the prompt's continuation


@dataclass(frozen=True)
class Completion:
    prompt: str
    text: str  # the continuation, without an end token or stop string
    prompt_ids: list[int]  # as the model saw them
    token_ids: list[int]  # all that were drawn, the one that ended it too
    finish_reason: FinishReason
    prefill_s: float  # from the start of its prefill to its first token
    decode_s: float  # from its first token to its last
    cached_tokens: int  # prompt tokens that another request had already computed
    logprobs: list[float] | None


class Event(NamedTuple):
    """What one step added to a request. Its last event has either a completion or an error."""

    id: int
    token_ids: list[int]
    text: str  # may lag behind the tokens, while a character or a possible stop string is incomplete
    completion: Completion | None = None
    error: Exception | None = None

    @property
    def is_last(self) -> bool:
        return self.completion is not None or self.error is not None


class TokenMask(Protocol):
    """Restricts what one request may generate, as a grammar does."""

    def allowed(self) -> np.ndarray:
        """One bool for each of the engine's `vocab` ids: whether it may come next."""

    def accept(self, token: int) -> None:
        """Advance past a token."""

    def forced(self) -> Sequence[int]:
        """Tokens that must come next, if any are known. They skip sampling, and run in one step."""


class Request:
    """A completion in progress."""

    def __init__(
        self,
        id: int,
        prompt: Prompt,
        sampling: Sampling,
        sample_index: int,
        mask: TokenMask | None,
        tokenizer: Tokenizer,
        context: int,
        vocab: int,
    ) -> None:
        self.id, self.prompt, self.sampling, self.mask = id, prompt, sampling, mask
        self.sampler = Sampler(sampling, [token for token in prompt.ids if token < vocab], sample_index)
        self.context_ids = list(prompt.ids)  # the prompt and the output, as far as they fit in the context
        self.num_computed = 0  # how many of those are in the KV cache
        self.prefix_cache_hits = 0  # how many it found there when it started
        self.max_length = min(context, len(prompt.ids) + sampling.max_new_tokens)
        self.token_ids: list[int] = []
        self.finish_reason: FinishReason | None = None if sampling.max_new_tokens else "length"
        self.started = self._first_token_at = self._last_token_at = time.perf_counter()
        self._context, self._vocab = context, vocab
        self._end_ids = frozenset(() if sampling.ignore_eos else tokenizer.stop_ids)
        self._decoder = StreamDecoder(tokenizer, [] if prompt.is_turn else prompt.ids)
        self._stops = StopFilter(sampling.stop)
        self._pieces: list[str] = []
        self._logprobs: list[float] = []
        self._update_mask()

    @property
    def can_run_ahead(self) -> bool:
        """Whether the step after the one in flight can be planned without knowing the token drawn."""
        return (
            self.mask is None
            and len(self.token_ids) + 1 < self.sampling.max_new_tokens
            and len(self.context_ids) < self._context
        )

    def advance(self, draw: Draw) -> Event:
        """Take a drawn token, and any that the mask then forces."""
        if draw.token == BROKEN.token:
            raise BrokenLogits
        self._last_token_at = time.perf_counter()
        count = len(self.token_ids)
        if not count:
            self._first_token_at = self._last_token_at
        self._logprobs.append(draw.logprob)
        text = self._append(draw.token)
        # Log-probabilities need every token's logits, so with them no token skips sampling.
        if self.mask is not None and not self.finish_reason and not self.sampling.logprobs:
            for token in list(self.mask.forced()):
                self.sampler.uniform()  # the number that sampling would have used, so the seed still agrees
                text += self._append(token)
                if self.finish_reason:
                    break
        self._update_mask()
        return Event(self.id, self.token_ids[count:], text, self.completion() if self.finish_reason else None)

    def completion(self) -> Completion:
        assert self.finish_reason
        return Completion(
            prompt=self.prompt.text,
            text="".join(self._pieces),
            prompt_ids=self.prompt.ids,
            token_ids=self.token_ids,
            finish_reason=self.finish_reason,
            prefill_s=max(0.0, self._first_token_at - self.started),
            decode_s=self._last_token_at - self._first_token_at,
            cached_tokens=self.prefix_cache_hits,
            logprobs=self._logprobs if self.sampling.logprobs else None,
        )

    def _append(self, token: int) -> str:
        self.token_ids.append(token)
        self.context_ids.append(token)
        self.sampler.observe(token)
        if self.mask is not None:
            self.mask.accept(token)
        piece = self._detokenise(token)
        if len(self.context_ids) > self._context and not self.finish_reason:
            # Drop the oldest quarter. The tokens after it change position, so they are computed again.
            pinned = self.prompt.pinned
            self.num_computed = min(self.num_computed, pinned)
            del self.context_ids[pinned : pinned + max(1, self._context // 4)]
        return piece

    def _detokenise(self, token: int) -> str:
        """The text that the token makes certain. Sets `finish_reason` if the completion ends here."""
        is_end = token in self._end_ids
        is_last = is_end or len(self.token_ids) == self.sampling.max_new_tokens
        text = "" if is_end else self._decoder.push(token)
        if is_last:
            text += self._decoder.flush()
        piece = self._stops.push(text, last=is_last)
        self._pieces.append(piece)
        if self._stops.stopped:
            self.finish_reason = "stop"
        elif is_last:
            self.finish_reason = "eos" if is_end else "length"
        return piece

    def _update_mask(self) -> None:
        if self.mask is None or self.finish_reason:
            return
        allowed = np.array(self.mask.allowed(), bool)
        if allowed.shape != (self._vocab,) or not allowed.any():
            raise UsageError(f"A token mask must have {self._vocab:,} entries and allow at least one token.")
        self.sampler.allowed = allowed
