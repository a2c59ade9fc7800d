"""Reducing logits on the device, so that a few numbers cross to the host instead of a vocabulary's worth."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from slm_cli.decode.sampler import Sampler, Shortlist

_DRAWS = 4  # at top-p 0.9, the sampler rejects them all and fetches the row once in 10,000 tokens


def shortlists(logits: Tensor, samplers: Sequence[Sampler]) -> list[Shortlist]:
    """Draws from each row, using its sampler's random stream. The samplers share their settings."""
    if not samplers:
        return []
    sampling = samplers[0].sampling
    raw = logits.float()
    scores = _penalise(raw, samplers)
    if sampling.temperature == 0:
        peak, tokens = scores.max(1, keepdim=True)
        weights, ahead = peak - peak + 1, torch.zeros_like(peak)  # NaN unless the peak is finite
    elif 0 < sampling.top_k < scores.shape[1]:
        scores, ids = scores.topk(sampling.top_k)
        places, weights, ahead = _draw(scores, samplers)
        tokens = ids.gather(1, places)
    else:
        tokens, weights, ahead = _draw(scores, samplers)
    logprobs = raw.log_softmax(1).gather(1, tokens) if sampling.logprobs else torch.zeros_like(weights)
    # One transfer. Float32 holds every id below 2**24 exactly.
    found = torch.stack([tokens.float(), weights, ahead, logprobs]).cpu().numpy()
    fetches = [partial(_fetch, raw, row) for row in range(len(raw))]
    return list(map(Shortlist, found[0].astype(np.int64).tolist(), *found[1:].tolist(), fetches))


def target_scores(logits: Tensor, targets: Sequence[int]) -> np.ndarray:
    """Each target's log-probability, and how many tokens rank before it."""
    wanted = _send(np.asarray(targets, np.int64)[:, None], logits)
    logprobs = logits.float().log_softmax(1).gather(1, wanted)[:, 0]
    return torch.stack([logprobs, _ranks_before(logits, wanted).sum(2)[:, 0].float()], 1).cpu().numpy()


def _penalise(raw: Tensor, samplers: Sequence[Sampler]) -> Tensor:
    penalty = samplers[0].sampling.repetition_penalty
    if penalty == 1:
        return raw
    flat = np.concatenate([sampler.penalised + row * raw.shape[1] for row, sampler in enumerate(samplers)])
    places, scores = _send(flat, raw), raw.flatten().clone()
    seen = scores[places]
    scores[places] = torch.where(seen > 0, seen / penalty, seen * penalty)
    return scores.view(raw.shape)


def _draw(scores: Tensor, samplers: Sequence[Sampler]) -> tuple[Tensor, Tensor, Tensor]:
    sampling = samplers[0].sampling
    draws = _DRAWS if sampling.top_p < 1 or sampling.min_p else 1
    shares = _send(np.array([[1 - sampler.uniform() for _ in range(draws)] for sampler in samplers]), scores)
    weights = ((scores - scores.amax(1, keepdim=True)) * samplers[0].coldness).exp()
    running = weights.cumsum(1, dtype=torch.float64)
    total = running[:, -1:]
    places = torch.searchsorted(running, shares * total).clamp_(max=scores.shape[1] - 1)
    drawn = weights.gather(1, places)
    if sampling.top_p == 1:
        return places, drawn, torch.zeros_like(drawn)
    return places, drawn, (weights[:, None] * _ranks_before(weights, places)).sum(2) / total.float()


def _ranks_before(scores: Tensor, places: Tensor) -> Tensor:
    """[rows, places, vocabulary]: whether a token beats the one at that place, or ties and is earlier."""
    others, own = scores[:, None], scores.gather(1, places)[:, :, None]
    earlier = torch.arange(scores.shape[1], device=scores.device) < places[:, :, None]
    return torch.where(earlier, others >= own, others > own)


def _send(array: np.ndarray, beside: Tensor) -> Tensor:
    """Copy to the device without waiting for the step that is running there."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(beside.device, non_blocking=True) if beside.is_cuda else tensor


def _fetch(logits: Tensor, row: int) -> np.ndarray:
    return logits[row].cpu().numpy()
