"""One completion: what was asked, its state while it runs, and its result."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np

from slm_cli.decode.draft import Drafter
from slm_cli.decode.sampler import BROKEN, BrokenLogits, Draw, Sampler, TopLogprobs, score_logits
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
    spelt: Mapping[int, str] | None = None  # control tokens whose names go into the text, for a parser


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
    top_logprobs: list[TopLogprobs] | None = None
    prompt_logprobs: list[float] | None = None  # of each prompt token but the first
    prompt_top_logprobs: list[TopLogprobs] | None = None

    def __repr__(self) -> str:
        """Without the lists of ids, which would fill a notebook's cell."""
        return f"<Completion {self.text!r}: {len(self.token_ids):,} tokens, {self.finish_reason}>"


class Event(NamedTuple):
    """What one step added to a request. Its last event has either a completion or an error."""

    id: int
    token_ids: list[int]
    text: str  # may lag behind the tokens, while a character or a possible stop string is incomplete
    completion: Completion | None = None
    error: Exception | None = None
    draws: Sequence[Draw] = ()  # the same tokens with their log-probabilities, if those were asked for
    prompt_draws: Sequence[Draw] = ()  # in the first event, the prompt's tokens after its first

    @property
    def is_last(self) -> bool:
        return self.completion is not None or self.error is not None


class Draft(NamedTuple):
    """Tokens that were guessed to come next, and the logits that follow each."""

    tokens: Sequence[int]
    logits: np.ndarray


class TokenMask(Protocol):
    """Restricts what one request may generate, as a grammar does."""

    def allowed(self) -> np.ndarray:
        """One bool for each of the engine's `vocab` ids: whether it may come next."""

    def accept(self, token: int) -> None:
        """Advance past a token."""

    def forced(self) -> Sequence[int]:
        """Tokens that must come next, if any are known. They skip sampling, and run in one step."""

    def is_complete(self) -> bool:
        """Whether nothing more may follow, so that the completion ends without an end token."""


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
        drafts: bool = False,
    ) -> None:
        self.id, self.prompt, self.sampling, self.mask = id, prompt, sampling, mask
        self.sampler = Sampler(sampling, [token for token in prompt.ids if token < vocab], sample_index)
        self.drafter = Drafter(prompt.ids) if drafts else None
        self.context_ids = list(prompt.ids)  # the prompt and the output, as far as they fit in the context
        self.num_computed = 0  # how many of those are in the KV cache
        self.prefix_cache_hits = 0  # how many it found there when it started
        self.max_length = min(context, len(prompt.ids) + sampling.max_new_tokens)
        self.token_ids: list[int] = []
        self.finish_reason: FinishReason | None = None
        self.started = self._first_token_at = self._last_token_at = time.perf_counter()
        self._context, self._vocab = context, vocab
        self._end_ids = frozenset(() if sampling.ignore_eos else tokenizer.stop_ids)
        self._decoder = StreamDecoder(tokenizer, [] if prompt.is_turn else prompt.ids, prompt.spelt)
        self._stops = StopFilter(sampling.stop)
        self._pieces: list[str] = []
        self._draws: list[Draw] = []  # only with log-probabilities
        self._prompt_draws: list[Draw] = []
        self.is_scoring = sampling.prompt_logprobs and len(prompt.ids) > 1
        """Whether some of the prompt's log-probabilities have yet to be computed."""
        self._finish_if_empty()
        self._update_mask()

    @property
    def num_uncomputed(self) -> int:
        return len(self.context_ids) - self.num_computed

    @property
    def reusable_prefix(self) -> list[int]:
        """The tokens that may come from the cache: those before the first whose logits are needed."""
        return self.context_ids[: len(self._prompt_draws) if self.is_scoring else -1]

    @property
    def can_run_ahead(self) -> bool:
        """Whether the step after the one in flight can be planned without knowing the token drawn."""
        return (
            self.mask is None
            and not self.sampler.needs_host
            and len(self.token_ids) + 1 < self.sampling.max_new_tokens
            and len(self.context_ids) < self._context
        )

    def unscored(self, end: int) -> int:
        """How many of the prompt's tokens before position `end` still need logits."""
        return max(0, end - len(self._prompt_draws))

    def score_prompt(self, logits: np.ndarray) -> None:
        """Take the logits of the next prompt tokens that are `unscored`."""
        following = self.prompt.ids[len(self._prompt_draws) + 1 :]
        draws, _ = score_logits(logits, following[: len(logits)], self.sampling.top_logprobs)
        if any(draw.token == BROKEN.token for draw in draws):
            raise BrokenLogits
        self._prompt_draws += draws
        self.is_scoring = len(draws) < len(following)
        self._finish_if_empty()

    def advance(self, draw: Draw, draft: Draft | None = None) -> Event:
        """Take a drawn token, and then one more for each guess that turns out right."""
        self._last_token_at = time.perf_counter()
        count, start = len(self.token_ids), self.num_computed
        if not count:
            self._first_token_at = self._last_token_at
        text = self._take(draw)
        if draft:
            for position, (guess, logits) in enumerate(zip(*draft, strict=True), start):
                # `num_computed` falls back if the context has overflowed.
                if self.finish_reason or self.num_computed != position or self.context_ids[position] != guess:
                    break
                self.num_computed += 1
                if not self.num_uncomputed:  # otherwise a grammar has forced the next token already
                    text += self._take(self.sampler.sample(logits))
        return self.event(count, text)

    def event(self, start: int, text: str = "") -> Event:
        """The event for the tokens from number `start` on."""
        completion = self.completion() if self.finish_reason else None
        event = Event(self.id, self.token_ids[start:], text, completion)
        if self.sampling.logprobs:
            return event._replace(draws=self._draws[start:], prompt_draws=() if start else self._prompt_draws)
        return event

    def completion(self) -> Completion:
        assert self.finish_reason
        sampling = self.sampling
        return Completion(
            prompt=self.prompt.text,
            text="".join(self._pieces),
            prompt_ids=self.prompt.ids,
            token_ids=self.token_ids,
            finish_reason=self.finish_reason,
            prefill_s=max(0.0, self._first_token_at - self.started),
            decode_s=self._last_token_at - self._first_token_at,
            cached_tokens=self.prefix_cache_hits,
            logprobs=[draw.logprob for draw in self._draws] if sampling.logprobs else None,
            top_logprobs=[draw.top_logprobs for draw in self._draws] if sampling.top_logprobs else None,
            prompt_logprobs=[draw.logprob for draw in self._prompt_draws]
            if sampling.prompt_logprobs
            else None,
            prompt_top_logprobs=(
                [draw.top_logprobs for draw in self._prompt_draws]
                if sampling.prompt_logprobs and sampling.top_logprobs
                else None
            ),
        )

    def _finish_if_empty(self) -> None:
        if self.is_scoring:
            return
        if self.mask is not None and self.mask.is_complete():
            self.finish_reason = "eos"
        elif not self.sampling.max_new_tokens:
            self.finish_reason = "length"

    def _take(self, draw: Draw) -> str:
        """Append a drawn token, and any that the mask then forces."""
        if draw.token == BROKEN.token:
            raise BrokenLogits
        if self.sampling.logprobs:
            self._draws.append(draw)
        text = self._append(draw.token)
        if self.mask is not None:
            if not self.sampling.logprobs:  # which need every token's logits
                text += self._append_forced(self.mask)
            self._update_mask()
        return text

    def _append_forced(self, mask: TokenMask) -> str:
        text = ""
        while not self.finish_reason and (forced := list(mask.forced())):
            for token in forced:
                self.sampler.uniform()  # the number that sampling would have used, so the seed still agrees
                text += self._append(token)
                if self.finish_reason:
                    break
        return text

    def _append(self, token: int) -> str:
        self.token_ids.append(token)
        self.context_ids.append(token)
        self.sampler.observe(token)
        if self.drafter:
            self.drafter.observe(token)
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
        is_end_token = token in self._end_ids
        is_end = is_end_token or (self.mask is not None and self.mask.is_complete())
        is_last = is_end or len(self.token_ids) == self.sampling.max_new_tokens
        text = "" if is_end_token else self._decoder.push(token)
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
        allowed = np.asarray(self.mask.allowed(), bool)
        if allowed.shape != (self._vocab,) or not allowed.any():
            raise UsageError(f"A token mask must have {self._vocab:,} entries and allow at least one token.")
        self.sampler.allowed = allowed
