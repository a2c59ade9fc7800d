"""Known tokens through a back end, a bounded number at a time."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from slm_cli.arch.config import ModelConfig
from slm_cli.decode.backend import Backend, RemoteBackend, Span, step_tokens
from slm_cli.decode.sampler import BrokenLogits, log_sum_exp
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
    for spans, targets in _steps(passages, step_tokens(backend)):
        slots = max(slots, *(span.slot + 1 for span in spans))
        while length < max(span.start + len(span.tokens) for span in spans):
            length *= 2
        backend.reserve(slots, min(length, backend.config.block_size))
        wanted = np.maximum(targets, 0).tolist()
        if isinstance(backend, RemoteBackend):
            rows = backend.score(spans, wanted, vocab)
        else:
            rows = _reduce(backend.forward(spans)[:, :vocab], wanted)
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
            targets.append(following[scored[0] if len(scored) else count : count])
            spans.append(Span(slot, start, tokens[:count].tolist(), len(targets[-1])))
            start, tokens, following, room = start + count, tokens[count:], following[count:], room - count
    if spans:
        yield spans, np.concatenate(targets)


def _reduce(logits: np.ndarray, targets: Sequence[int]) -> np.ndarray:
    rows = np.empty((len(targets), 2))
    for index, target in enumerate(targets):  # row by row, which stays in the CPU's cache
        row = logits[index]
        own = row[target]
        rank = np.count_nonzero(row[:target] >= own) + np.count_nonzero(row[target:] > own)
        rows[index] = float(own) - log_sum_exp(row), rank
    return rows


def standard_error(accuracy: float, count: int) -> float:
    return (accuracy * (1 - accuracy) / max(1, count - 1)) ** 0.5
