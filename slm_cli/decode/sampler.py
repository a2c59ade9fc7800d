"""Logits to one token.

Top-p and min-p are applied by rejection: draw from the whole distribution, then ask whether the filters
keep that token. This is exact and needs no sorting, however flat the distribution is. Tokens rank by
score, and equal scores by id. Nothing here calls BLAS, whose threads would compete with the back end's.
"""

import math
import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from slm_cli.decode.settings import Sampling
from slm_cli.errors import SlmError

_BLOCK = 256  # a draw finds a block of this many tokens first, then a token in it
_ROUNDING = 1e-6  # a mass this close to top-p has reached it


class BrokenLogits(SlmError):
    def __init__(self) -> None:
        super().__init__(
            "The model's output is NaN or infinite. `slm inspect-ckpt CKPT --verify` names damaged tensors."
        )


class Shortlist(NamedTuple):
    """Independent draws that a device made after the penalty, temperature and top-k."""

    tokens: Sequence[int]
    weights: Sequence[float]  # each one's probability over the best token's
    ahead: Sequence[float]  # the probability of all the tokens that rank before it
    logprobs: Sequence[float]
    logits: Callable[[], np.ndarray]  # fetches the whole row, for when the filters keep none of them


class Sampler:
    """Chooses the tokens of one completion."""

    def __init__(self, sampling: Sampling, prompt_ids: Sequence[int], sample: int = 0) -> None:
        self.sampling = sampling
        # Nothing but the seed, the prompt and the sample's number decides the stream: not the batch.
        key = None if sampling.seed is None else f"{sampling.seed} {sample} {list(prompt_ids)}"
        self.uniform = random.Random(key).random
        self.coldness = 1 / max(sampling.temperature, 1e-30)  # finite in float32
        self._seen = set(prompt_ids) if sampling.repetition_penalty != 1 else None
        self.penalised = np.fromiter(self._seen or (), np.int64)

    def sample(self, logits: np.ndarray | Shortlist) -> tuple[int, float]:
        """The next token and, if asked for, its unmodified log-probability. Overwrites `logits`."""
        token, logprob = self._judge(logits) if isinstance(logits, Shortlist) else self._choose(logits)
        if self._seen is not None and token not in self._seen:
            self._seen.add(token)
            self.penalised = np.append(self.penalised, token)
        return token, logprob

    def _keeps(self, weight: float, ahead: float) -> bool:
        top_p = self.sampling.top_p
        in_nucleus = top_p == 1 or ahead == 0 or ahead < top_p - _ROUNDING
        return in_nucleus and weight >= self.sampling.min_p * (1 - _ROUNDING)

    def _judge(self, shortlist: Shortlist) -> tuple[int, float]:
        for token, weight, ahead, logprob in zip(*shortlist[:4], strict=True):
            if weight > 0 and self._keeps(weight, ahead):  # a NaN weight is reported below
                return token, logprob
        return self._choose(shortlist.logits())

    def _choose(self, logits: np.ndarray) -> tuple[int, float]:
        if not self.sampling.logprobs:
            return self._pick(logits), math.nan
        token = self._pick(logits.copy())
        return token, float(logits[token]) - log_sum_exp(logits)

    def _pick(self, scores: np.ndarray) -> int:
        sampling = self.sampling
        if len(self.penalised):
            seen, penalty = scores[self.penalised], sampling.repetition_penalty
            scores[self.penalised] = np.where(seen > 0, seen / penalty, seen * penalty)
        best = int(scores.argmax())  # the first NaN, if there is one
        peak = float(scores[best])
        if not math.isfinite(peak):
            raise BrokenLogits
        if sampling.temperature == 0:
            return best
        if 0 < sampling.top_k < len(scores):
            ids = _top_k(scores, sampling.top_k)
            return int(ids[self._draw(scores[ids], peak)])
        return self._draw(scores, peak)

    def _draw(self, scores: np.ndarray, peak: float) -> int:
        scores -= peak
        scores *= self.coldness
        weights = np.exp(scores, out=scores)
        ends = _block_ends(weights)
        total = float(ends[-1])
        while True:
            token = _locate(weights, ends, 1 - self.uniform())
            weight = float(weights[token])
            if self._keeps(weight, max(0.0, float(ends[-1]) - weight) / total):  # even if it ranks last
                return token
            # Should this token fail, so would all that rank behind it: the next draw leaves them out.
            before = weights > weight
            np.greater_equal(weights[:token], weight, out=before[:token])
            weights *= before
            ends = _block_ends(weights)
            if self._keeps(weight, float(ends[-1]) / total):
                return token


def log_sum_exp(logits: np.ndarray) -> float:
    """The logarithm of softmax's denominator. Overwrites `logits`."""
    peak = float(logits.max())
    if not math.isfinite(peak):
        raise BrokenLogits
    logits -= peak
    return peak + math.log(np.exp(logits, out=logits).sum())


def _top_k(scores: np.ndarray, k: int) -> np.ndarray:
    """The ids of the k best scores, ascending."""
    # The k-th best of some columns' maxima is a floor that leaves few scores to partition.
    columns = min(len(scores), max(4 * k, 1024))
    peaks = scores[: len(scores) // columns * columns].reshape(-1, columns).max(0)
    ids = np.flatnonzero(scores >= np.partition(peaks, -k)[-k])
    last = np.partition(scores[ids], -k)[-k]
    ids = ids[scores[ids] >= last]
    if len(ids) > k:
        ids = np.delete(ids, np.flatnonzero(scores[ids] == last)[k - len(ids) :])
    return ids


def _block_ends(weights: np.ndarray) -> np.ndarray:
    """The running total of the weights at the end of each block."""
    whole = len(weights) // _BLOCK
    sums = np.empty(whole + 1, np.float32)
    np.einsum("ij->i", weights[: whole * _BLOCK].reshape(whole, _BLOCK), out=sums[:whole])
    sums[whole] = weights[whole * _BLOCK :].sum()
    return sums.cumsum(dtype=np.float64)


def _locate(weights: np.ndarray, ends: np.ndarray, share: float) -> int:
    """The token at which the running total reaches `share` (above 0) of the whole. It has some weight."""
    goal = share * ends[-1]
    block = int(ends.searchsorted(goal))
    low = ends[block - 1] if block else 0.0
    inside = weights[block * _BLOCK : (block + 1) * _BLOCK].cumsum(dtype=np.float64)
    return block * _BLOCK + int(inside.searchsorted((goal - low) / (ends[block] - low) * inside[-1]))
