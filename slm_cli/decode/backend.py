"""What the engine and evaluation ask of a back end: run tokens through the model, then sample or score."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from slm_cli.arch.config import ModelConfig
from slm_cli.decode.sampler import Draw, Sampler, sample_logits, score_logits

if TYPE_CHECKING:
    from slm_cli.decode.cpu.thread_pool import ThreadPool

PENDING = -1
"""In a span, the token that the previous step drew for this slot, which the host has not seen yet."""

Draws = Callable[[], list[Draw]]
"""Waits for a step to finish, and returns its tokens."""


class Span(NamedTuple):
    """New tokens for the sequence in one slot of the KV cache."""

    slot: int
    start: int  # position of the first token; the slot's cache is valid below it and overwritten from it
    tokens: Sequence[int]
    outputs: int = 1  # how many of the last tokens need logits; may be 0


class Backend(ABC):
    """A model with a KV cache of `slots` sequences. A slot appears at most once in the spans of a step.

    Sampling and scoring are done here on the host, from `forward`. A GPU back end overrides both.
    """

    config: ModelConfig

    step_tokens = 256
    """Prompt tokens in one step: enough to be efficient, few enough that Ctrl-C is noticed soon."""

    max_slots = 32
    """On a CPU, more sequences at once add memory and almost no speed."""

    cache_bytes = 2 << 30
    cache_itemsize = 4

    refill_fraction = 0.0
    """The share of the slots that must be free before new requests are let in."""

    draft_rows = 0
    """The most rows of a pass that verifies drafts. 0 unless logits are the same bits in any pass."""

    row_cost = 0.3
    """What one more row costs, as a share of a pass of one row. A guess must be likelier than this to pay."""

    samples_on_device = False
    """Whether a device draws the tokens. A sampler that `needs_host` then goes through `sample_on_host`."""

    runs_ahead = False
    """Whether `sample` accepts PENDING, so that a step can be queued before the last one has finished."""

    pool: "ThreadPool | None" = None
    """Threads that share the work of scoring on the host."""

    @classmethod
    def unsupported(cls, config: ModelConfig) -> str | None:
        """Why this back end cannot run the model, or None if it can."""
        return None

    def capacity(self, length: int) -> int:
        """How many sequences of `length` tokens can run at once."""
        token_bytes = 2 * self.config.n_layer * self.config.kv_dim * self.cache_itemsize  # keys and values
        return max(1, min(self.max_slots, self.cache_bytes // (token_bytes * max(1, length))))

    @abstractmethod
    def reserve(self, slots: int, length: int) -> None:
        """Make room for `slots` sequences of `length` tokens, keeping what is cached within those bounds."""

    @abstractmethod
    def reset(self) -> None:
        """Drop the cache and start afresh, even if a step was cut short, as a fork can do."""

    @abstractmethod
    def copy(self, source: int, target: int, length: int) -> None:
        """Copy the first `length` cached positions from one slot to another."""

    @abstractmethod
    def forward(self, spans: Sequence[Span]) -> np.ndarray:
        """Float32 logits [sum of outputs, vocab_size], in order. They are valid until the next call."""

    def warm_up(self, sequences: int) -> None:  # noqa: B027
        """After `reserve`, prepare to decode this many sequences, so that none is timed while it waits."""

    def sample(self, spans: Sequence[Span], samplers: Sequence[Sampler], vocab: int) -> Draws:
        """Draw among the first `vocab` ids. A span has at most one output, and each output has a sampler."""
        return self.sample_on_host(spans, samplers, vocab)

    def sample_on_host(self, spans: Sequence[Span], samplers: Sequence[Sampler], vocab: int) -> Draws:
        draws = sample_logits(self.forward(spans)[:, :vocab], samplers)
        return lambda: draws

    def score(self, spans: Sequence[Span], targets: Sequence[int], vocab: int) -> np.ndarray:
        """For each output: its target's log-probability, and how many tokens rank before the target."""
        draws, ranks = score_logits(self.forward(spans)[:, :vocab], targets, pool=self.pool)
        return np.column_stack([[draw.logprob for draw in draws], ranks])
