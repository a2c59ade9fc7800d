"""Scoring known tokens (teacher forcing) through a back end, a bounded number at a time."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from slm_cli.arch.config import ModelConfig
from slm_cli.decode.backend import Backend, Span
from slm_cli.decode.sampler import BrokenLogits
from slm_cli.errors import UsageError

UNSCORED = -1
_LONGEST_DEFAULT = 8192  # beyond it the cache alone takes gigabytes


class Passage(NamedTuple):
    slot: int
    start: int  # what the slot holds below this position is its context
    tokens: np.ndarray
    targets: np.ndarray  # what follows each token, or UNSCORED


def context_length(config: ModelConfig, asked: int | None) -> int:
    if asked is not None and not 1 <= asked <= config.block_size:
        raise UsageError(f"--context must be from 1 to this model's {config.block_size:,}, not {asked:,}.")
    return asked or min(config.block_size, _LONGEST_DEFAULT)


def score(backend: Backend, vocab: int, passages: Iterable[Passage]) -> Iterator[np.ndarray]:
    """Blocks with a row for each target: its log-probability, and how many tokens rank before it."""
    slots = length = 1
    for spans, targets in _steps(passages, backend.step_tokens):
        slots = max(slots, *(span.slot + 1 for span in spans))
        while length < max(span.start + len(span.tokens) for span in spans):
            length *= 2
        backend.reserve(slots, min(length, backend.config.block_size))
        rows = backend.score(spans, np.maximum(targets, 0).tolist(), vocab)
        if not np.isfinite(rows).all():
            raise BrokenLogits
        yield rows[targets != UNSCORED].astype(np.float64)


def _steps(passages: Iterable[Passage], size: int) -> Iterator[tuple[list[Span], np.ndarray]]:
    """Cut and pack passages into forward passes, with the targets of their outputs."""
    spans: list[Span] = []
    targets: list[np.ndarray] = []
    room = size
    for slot, start, tokens, following in passages:
        while len(tokens):
            if not room or any(span.slot == slot for span in spans):
                yield spans, np.concatenate(targets)
                spans, targets, room = [], [], size
            count = min(room, len(tokens))
            scored = np.flatnonzero(following[:count] != UNSCORED)
            first_output = scored[0] if len(scored) else count  # the tokens before it need no logits
            targets.append(following[first_output:count])
            spans.append(Span(slot, start, tokens[:count].tolist(), len(targets[-1])))
            tokens, following = tokens[count:], following[count:]
            start += count
            room -= count
    if spans:
        yield spans, np.concatenate(targets)


def standard_error(accuracy: float, count: int) -> float:
    return (accuracy * (1 - accuracy) / max(1, count - 1)) ** 0.5
