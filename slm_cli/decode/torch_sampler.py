"""Sampling and scoring in torch, so that a few numbers leave the GPU instead of a vocabulary's worth.

This is the rejection sampling of the CPU's kernel with a fixed number of attempts: the device draws a few
candidates for each row, and the host takes the first that top-p and min-p keep.
"""

from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from slm_cli.decode.cpu.layout import ROUNDING
from slm_cli.decode.sampler import Draw, Sampler
from slm_cli.decode.settings import Sampling
from slm_cli.model.arrays import to_device

_CANDIDATES = 4  # at top-p 0.9, all are rejected, and the whole row is fetched, once in 10,000 tokens
_rules = attrgetter("repetition_penalty", "temperature", "top_k", "top_p", "min_p", "logprobs")


def sample_rows(logits: Tensor, samplers: Sequence[Sampler]) -> list[Draw]:
    """Draw from each row with its own sampler. Rows that have the same rules go as one batch."""
    groups = defaultdict(list)
    for row, sampler in enumerate(samplers):
        groups[_rules(sampler.sampling)].append(row)
    draws: dict[int, Draw] = {}
    for rows in groups.values():
        batch = logits if len(groups) == 1 else logits[to_device(np.array(rows), logits.device)]
        draws.update(zip(rows, _sample_batch(batch.float(), [samplers[row] for row in rows]), strict=True))
    return [draws[row] for row in range(len(samplers))]


def score_rows(logits: Tensor, targets: Sequence[int]) -> np.ndarray:
    """Each target's log-probability, and how many tokens rank before it."""
    wanted = to_device(np.asarray(targets, np.int64)[:, None], logits.device)
    logprobs = logits.float().log_softmax(1).gather(1, wanted)[:, 0]
    ranks = _ranks_before(logits, wanted).sum(2)[:, 0]
    return torch.stack([logprobs, ranks.float()], 1).cpu().numpy()


def _sample_batch(logits: Tensor, samplers: Sequence[Sampler]) -> list[Draw]:
    sampling = samplers[0].sampling
    scores = _mask(_penalise(logits, samplers), samplers)
    if sampling.temperature == 0:
        peak, tokens = scores.max(1, keepdim=True)
        weights, mass_before = peak.isfinite().float(), torch.zeros_like(peak)
    elif 0 < sampling.top_k < scores.shape[1]:
        scores, ids = scores.topk(sampling.top_k)
        places, weights, mass_before = _draw_candidates(scores, samplers)
        tokens = ids.gather(1, places)
    else:
        tokens, weights, mass_before = _draw_candidates(scores, samplers)
    logprobs = logits.log_softmax(1).gather(1, tokens) if sampling.logprobs else torch.zeros_like(weights)
    # One transfer, of [rows, candidates, 4]. Float32 holds every id below 2**24 exactly.
    candidates = torch.stack([tokens.float(), logprobs, weights, mass_before], 2).tolist()
    draws = []
    for row, sampler in enumerate(samplers):
        for token, logprob, weight, mass in candidates[row]:
            if weight > 0 and _keeps(sampler.sampling, weight, mass):
                draws.append(Draw(int(token), logprob))
                break
        else:  # all were rejected, or the logits are broken, which the host's sampler reports
            draws.append(sampler.sample(logits[row].cpu().numpy()))
    return draws


def _keeps(sampling: Sampling, weight: float, mass_before: float) -> bool:
    """Whether top-p and min-p keep a token.

    `weight` is its probability over the best token's, and `mass_before` is the total probability of
    the tokens that rank before it.
    """
    in_nucleus = sampling.top_p == 1 or mass_before == 0 or mass_before < sampling.top_p - ROUNDING
    return in_nucleus and weight >= sampling.min_p * (1 - ROUNDING)


def _penalise(logits: Tensor, samplers: Sequence[Sampler]) -> Tensor:
    penalty = samplers[0].sampling.repetition_penalty
    if penalty == 1:
        return logits
    flat = np.concatenate([sampler.penalised + row * logits.shape[1] for row, sampler in enumerate(samplers)])
    places, scores = to_device(flat, logits.device), logits.flatten().clone()
    seen = scores[places]
    scores[places] = torch.where(seen > 0, seen / penalty, seen * penalty)
    return scores.view(logits.shape)


def _mask(scores: Tensor, samplers: Sequence[Sampler]) -> Tensor:
    if all(sampler.allowed is None for sampler in samplers):
        return scores
    forbidden = np.zeros(scores.shape, bool)
    for row, sampler in enumerate(samplers):
        if sampler.allowed is not None:
            forbidden[row] = ~sampler.allowed
    return scores.masked_fill(to_device(forbidden, scores.device), -torch.inf)


def _draw_candidates(scores: Tensor, samplers: Sequence[Sampler]) -> tuple[Tensor, Tensor, Tensor]:
    """Independent draws by inverse CDF: their columns, and the two figures that `_keeps` needs."""
    sampling = samplers[0].sampling
    count = _CANDIDATES if sampling.top_p < 1 or sampling.min_p else 1
    quantiles = np.array([_quantiles(sampler, count) for sampler in samplers])
    weights = ((scores - scores.amax(1, keepdim=True)) * samplers[0].inv_temperature).exp()
    cdf = weights.cumsum(1, dtype=torch.float64)
    total = cdf[:, -1:]
    places = torch.searchsorted(cdf, to_device(quantiles, scores.device) * total)
    places.clamp_(max=scores.shape[1] - 1)
    drawn = weights.gather(1, places)
    if sampling.top_p == 1:
        return places, drawn, torch.zeros_like(drawn)
    return places, drawn, (weights[:, None] * _ranks_before(weights, places)).sum(2) / total.float()


def _quantiles(sampler: Sampler, count: int) -> list[float]:
    if sampler.allowed is not None and np.count_nonzero(sampler.allowed) == 1:
        # A forced token takes one number, whether or not it is sampled.
        return [1 - sampler.uniform()] * count
    return [1 - sampler.uniform() for _ in range(count)]


def _ranks_before(scores: Tensor, places: Tensor) -> Tensor:
    """[rows, places, vocabulary]: whether a token beats the one at that place, or ties and is earlier."""
    others, own = scores[:, None], scores.gather(1, places)[:, :, None]
    earlier = torch.arange(scores.shape[1], device=scores.device) < places[:, :, None]
    return torch.where(earlier, others >= own, others > own)
