"""Logits to one token, on the host.

Top-p and min-p are applied by rejection sampling: draw from the whole distribution, then ask whether the
filters keep that token. This is exact and needs no sorting, however flat the distribution is. Tokens rank
by score, and equal scores by id. Nothing here calls BLAS, whose threads would compete with the back end's.
"""

import math
import random
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from slm_cli.decode.settings import Sampling
from slm_cli.errors import SlmError

ROUNDING = 1e-6  # a mass this close to top-p has reached it
_BLOCK = 256  # tokens in one block of the two-level cumulative distribution


class BrokenLogits(SlmError):
    def __init__(self) -> None:
        super().__init__(
            "The model's output is NaN or infinite. `slm inspect-ckpt CKPT --verify` names damaged tensors."
        )


TopLogprobs = Sequence[tuple[int, float]]
"""The likeliest ids at one place, with their log-probabilities, best first."""


class Draw(NamedTuple):
    token: int
    logprob: float = math.nan  # before the penalty, temperature and filters; only if it was asked for
    top_logprobs: TopLogprobs = ()


BROKEN = Draw(-1)
"""What is drawn from logits that are NaN or infinite. It fails one request, and not its whole batch."""


class Sampler:
    """The sampling state of one request. Back ends that sample on a device read it too."""

    def __init__(self, sampling: Sampling, prompt_ids: Sequence[int], sample_index: int = 0) -> None:
        self.sampling = sampling
        # Only the seed, the prompt and the sample's number decide the random stream, never the batch.
        key = None if sampling.seed is None else f"{sampling.seed} {sample_index} {list(prompt_ids)}"
        self._random = random.Random(key).random
        self._numbers: list[float] = []  # drawn from the stream since the last token joined the output
        self._used = 0
        self.inv_temperature = 1 / min(max(sampling.temperature, 1e-30), 1e30)  # finite in float32
        self.allowed: np.ndarray | None = None  # the mask for the next token: one bool for each id
        self.count = 0  # tokens generated so far
        self._seen = set(prompt_ids) if sampling.repetition_penalty != 1 else None
        self.penalised = np.fromiter(self._seen or (), np.int64)
        self.needs_host = sampling.adjusts_logits or sampling.top_logprobs > 0  # no device has these rules
        self._bias = dict(sampling.logit_bias)  # and the presence and frequency penalties so far
        self._generated: set[int] = set()

    @cached_property
    def device_seed(self) -> int:
        """For a back end that makes its random numbers on the device, instead of calling `uniform`."""
        return int(self.uniform() * 2**48)

    def uniform(self) -> float:
        """The next random number in [0, 1)."""
        if self._used == len(self._numbers):
            self._numbers.append(self._random())
        self._used += 1
        return self._numbers[self._used - 1]

    def rewind(self) -> None:
        """Take back the random numbers of a draw that was lost, so that it comes out the same again."""
        self._used = 0

    def observe(self, token: int) -> None:
        """Note a token that has joined the output."""
        del self._numbers[: self._used]
        self._used = 0
        self.count += 1
        if self._seen is not None and token not in self._seen:
            self._seen.add(token)
            self.penalised = np.append(self.penalised, token)
        if self.sampling.presence_penalty or self.sampling.frequency_penalty:
            presence = 0 if token in self._generated else self.sampling.presence_penalty
            self._bias[token] = self._bias.get(token, 0) - presence - self.sampling.frequency_penalty
            self._generated.add(token)

    def sample(self, logits: np.ndarray) -> Draw:
        """The next token. Overwrites `logits`."""
        scores = logits.copy() if self.sampling.logprobs else logits
        self._penalise(scores)
        if self.allowed is None:
            token = self._choose(scores)
        elif np.count_nonzero(self.allowed) < len(scores) // 4:  # as usual in a grammar, outside its strings
            ids = np.flatnonzero(self.allowed)
            place = self._choose(scores[ids])
            token = None if place is None else int(ids[place])
        else:
            np.copyto(scores, -math.inf, where=~self.allowed)
            token = self._choose(scores)
        if token is None:
            return BROKEN
        return self.score(logits, token) if self.sampling.logprobs else Draw(token)

    def score(self, logits: np.ndarray, token: int) -> Draw:
        """A given token with its log-probability and the best alternatives. Overwrites `logits`."""
        count = min(self.sampling.top_logprobs, len(logits))
        ids = _top_k(logits, count) if count and math.isfinite(logits.max()) else np.empty(0, np.int64)
        ids = ids[np.argsort(-logits[ids], kind="stable")]
        logit, top_logits = float(logits[token]), logits[ids].astype(np.float64)
        normaliser = log_sum_exp(logits)
        top_logprobs = zip(ids.tolist(), (top_logits - normaliser).tolist(), strict=True)
        return Draw(token, logit - normaliser, tuple(top_logprobs))

    def keeps(self, weight: float, mass_before: float) -> bool:
        """Whether top-p and min-p keep a token.

        `weight` is its probability over the best token's, and `mass_before` is the total probability of
        the tokens that rank before it.
        """
        top_p = self.sampling.top_p
        in_nucleus = top_p == 1 or mass_before == 0 or mass_before < top_p - ROUNDING
        return in_nucleus and weight >= self.sampling.min_p * (1 - ROUNDING)

    def _penalise(self, scores: np.ndarray) -> None:
        if len(self.penalised):
            seen, penalty = scores[self.penalised], self.sampling.repetition_penalty
            scores[self.penalised] = np.where(seen > 0, seen / penalty, seen * penalty)
        if self._bias:
            scores[np.fromiter(self._bias, np.int64)] += np.fromiter(self._bias.values(), np.float32)

    def _choose(self, scores: np.ndarray) -> int | None:
        """An index into `scores`, or None if they are broken."""
        best = int(scores.argmax())  # the first NaN, if there is one
        peak = float(scores[best])
        if not math.isfinite(peak):
            return None
        if self.sampling.temperature == 0:
            return best
        if 0 < self.sampling.top_k < len(scores):
            ids = _top_k(scores, self.sampling.top_k)
            return int(ids[self._rejection_sample(scores[ids], peak)])
        return self._rejection_sample(scores, peak)

    def _rejection_sample(self, scores: np.ndarray, peak: float) -> int:
        scores -= peak
        scores *= self.inv_temperature
        weights = np.exp(scores, out=scores)
        cdf = _block_cdf(weights)
        total = float(cdf[-1])
        while True:
            token = _inverse_cdf(weights, cdf, 1 - self.uniform())
            weight = float(weights[token])
            if self.keeps(weight, max(0.0, float(cdf[-1]) - weight) / total):  # kept even if it ranks last
                return token
            # If this token is rejected, so is every one that ranks after it: the next draw leaves them out.
            ranks_before = weights > weight
            np.greater_equal(weights[:token], weight, out=ranks_before[:token])
            weights *= ranks_before
            cdf = _block_cdf(weights)
            if self.keeps(weight, float(cdf[-1]) / total):
                return token


def log_sum_exp(logits: np.ndarray) -> float:
    """The logarithm of softmax's denominator, or NaN if the logits are broken. Overwrites `logits`."""
    peak = float(logits.max())
    if not math.isfinite(peak):
        return math.nan
    logits -= peak
    return peak + math.log(np.exp(logits, out=logits).sum())


def _top_k(scores: np.ndarray, k: int) -> np.ndarray:
    """The ids of the k best scores, ascending."""
    # View the scores as a matrix. The k-th largest column maximum is a lower bound on the k-th best
    # score, and leaves few candidates to partition.
    columns = min(len(scores), max(4 * k, 1024))
    peaks = scores[: len(scores) // columns * columns].reshape(-1, columns).max(0)
    ids = np.flatnonzero(scores >= np.partition(peaks, -k)[-k])
    last = np.partition(scores[ids], -k)[-k]
    ids = ids[scores[ids] >= last]
    if surplus := len(ids) - k:  # ties for the last place go to the lowest ids
        ids = np.delete(ids, np.flatnonzero(scores[ids] == last)[-surplus:])
    return ids


def _block_cdf(weights: np.ndarray) -> np.ndarray:
    """The cumulative weight at the end of each block."""
    whole = len(weights) // _BLOCK
    sums = np.empty(whole + 1, np.float32)
    np.einsum("ij->i", weights[: whole * _BLOCK].reshape(whole, _BLOCK), out=sums[:whole])
    sums[whole] = weights[whole * _BLOCK :].sum()
    return sums.cumsum(dtype=np.float64)


def _inverse_cdf(weights: np.ndarray, cdf: np.ndarray, quantile: float) -> int:
    """The token at which the cumulative weight reaches `quantile` (above 0): first its block, then itself."""
    goal = quantile * cdf[-1]
    block = int(cdf.searchsorted(goal))
    low = cdf[block - 1] if block else 0.0
    inside = weights[block * _BLOCK : (block + 1) * _BLOCK].cumsum(dtype=np.float64)
    return block * _BLOCK + int(inside.searchsorted((goal - low) / (cdf[block] - low) * inside[-1]))
