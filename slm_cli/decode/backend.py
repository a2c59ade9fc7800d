"""What the engine asks of a back end: tokens in, logits out."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from slm_cli.arch.config import ModelConfig
from slm_cli.decode.sampler import Sampler, Shortlist

MAX_SLOTS = 32  # on a CPU, more add memory and almost no speed; a GPU takes twice as many
CACHE_BYTES = 2 << 30


class Span(NamedTuple):
    """New tokens for the sequence in one cache slot."""

    slot: int
    start: int  # position of the first token; the slot's cache is valid below it and overwritten from it
    tokens: Sequence[int]
    outputs: int = 1  # how many of the last tokens need logits; may be 0


class Backend(Protocol):
    config: ModelConfig

    def reserve(self, slots: int, length: int) -> None:
        """Make room for `slots` sequences of `length` tokens, keeping what is cached within those bounds."""

    def forward(self, spans: Sequence[Span]) -> np.ndarray:
        """Float32 logits [sum of outputs, vocab_size], in order; the caller's until the next call.

        Each slot appears at most once.
        """

    def copy(self, source: int, target: int, length: int) -> None:
        """Copy the first `length` cached positions from one slot to another."""


@runtime_checkable
class RemoteBackend(Backend, Protocol):
    """A back end whose logits lie on a GPU. It runs `forward` and reduces them there."""

    def warm_up(self) -> None:
        """After `reserve`: prepare what decoding will need, so that no job is timed while it waits."""

    def shortlist(self, spans: Sequence[Span], samplers: Sequence[Sampler], vocab: int) -> list[Shortlist]:
        """Draws for each output's sampler, among the first `vocab` ids. Valid until the next call."""

    def score(self, spans: Sequence[Span], targets: Sequence[int], vocab: int) -> np.ndarray:
        """For each output: its target's log-probability, and how many tokens rank before the target."""


def step_tokens(backend: Backend) -> int:
    """How many tokens to pass at once: enough to be efficient, few enough that Ctrl-C is noticed soon."""
    return 2048 if isinstance(backend, RemoteBackend) else 256


def slots_for(backend: Backend, length: int) -> int:
    """How many sequences of `length` tokens to run at once."""
    config, most = backend.config, MAX_SLOTS * (2 if isinstance(backend, RemoteBackend) else 1)
    slot_bytes = 2 * 4 * config.n_layer * config.kv_dim * max(1, length)  # keys and values in float32
    return max(1, min(most, CACHE_BYTES // slot_bytes))
