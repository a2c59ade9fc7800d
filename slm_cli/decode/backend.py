"""What the engine asks of a back end: tokens in, logits out."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from slm_cli.arch.config import ModelConfig


class Span(NamedTuple):
    """New tokens for the sequence in one cache slot."""

    slot: int
    start: int  # position of the first token; the slot's cache is valid below it and overwritten from it
    tokens: Sequence[int]
    outputs: int = 1  # how many of the last tokens need logits; may be 0


class Backend(Protocol):
    config: ModelConfig

    def reserve(self, slots: int, length: int) -> None:
        """Make room for at least `slots` sequences of `length` tokens, keeping what is cached."""

    def forward(self, spans: Sequence[Span]) -> np.ndarray:
        """Float32 logits [sum of outputs, vocab_size], in order; the caller's until the next call.

        Each slot appears at most once.
        """

    def copy(self, source: int, target: int, length: int) -> None:
        """Copy the first `length` cached positions from one slot to another."""
