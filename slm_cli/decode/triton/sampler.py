# mypy: allow-untyped-defs, allow-incomplete-defs
"""Sampling on the device, by the rules of `decode/sampler.py`, with one program for each row.

Nothing is sorted. Tokens rank by score and then by id, which one integer key expresses, and every filter
is a floor on that key. Top-k finds its floor by bisection. Top-p and min-p use rejection sampling: if a
draw is rejected, so is all that ranks after it, and its key is the floor for the next draw.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from slm_cli.decode.cpu.layout import ROUNDING
from slm_cli.decode.sampler import Sampler
from slm_cli.decode.triton.launch import INPUT_COLUMNS, POSITION, SLOT, Launch
from slm_cli.model.arrays import copy_into

MAX_VOCAB = 1 << 24  # ids must fit below the score in a key, and leave the device exactly as float32

# The columns of a slot's settings. They are float64, which holds the integers among them exactly.
SEED, VOCAB, HAS_FLAGS, PENALTY, INV_TEMPERATURE, TOP_K, TOP_P, MIN_P, LOGPROBS, SETTINGS = (
    tl.constexpr(column) for column in range(10)
)
SEEN, FORBIDDEN = tl.constexpr(1), tl.constexpr(2)  # a token's flag: penalised, or masked out

_ID_SPAN = tl.constexpr(MAX_VOCAB)
_NO_FLOOR = tl.constexpr(-(1 << 31) * MAX_VOCAB)
_MAX_ATTEMPTS = tl.constexpr(256)  # each halves the mass on average, so only a fault could use them all
_MAX_BLOCK = 8192


@triton.jit
def _scores(source, ids):
    """Logits after the penalty and the mask."""
    logits, flags, size, vocab, has_flags, penalty = source
    # The loads are bounded by `size` and not by `vocab`, because a constant lets them be vectorised.
    scores = tl.where(ids < vocab, tl.load(logits + ids, ids < size, 0.0), -float("inf"))
    if has_flags:
        flag = tl.load(flags + ids, ids < size, 0)
        scores = tl.where(flag == SEEN, tl.where(scores > 0, scores / penalty, scores * penalty), scores)
        scores = tl.where(flag == FORBIDDEN, -float("inf"), scores)
    return scores


@triton.jit
def _rank_key(scores, ids):
    """Higher for a token that ranks earlier. Flipping a negative float's bits makes them order as it does."""
    bits = scores.to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
    return ordered.to(tl.int64) * _ID_SPAN - ids


@triton.jit
def _peak(source, V: tl.constexpr, BLOCK: tl.constexpr):
    """The best score, or infinity if any is NaN."""
    peaks = tl.full((BLOCK,), -float("inf"), tl.float32)
    for start in range(0, V, BLOCK):
        scores = _scores(source, start + tl.arange(0, BLOCK))
        peaks = tl.maximum(peaks, tl.where(scores == scores, scores, float("inf")))
    return tl.max(peaks)


@triton.jit
def _first_with_score(source, score, V: tl.constexpr, BLOCK: tl.constexpr):
    first = tl.full((BLOCK,), V - 1, tl.int32)
    for start in range(0, V, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        first = tl.minimum(first, tl.where(_scores(source, ids) == score, ids, V - 1))
    return tl.min(first)


@triton.jit
def _top_k_floor(source, peak, k, V: tl.constexpr, BLOCK: tl.constexpr):
    """A key that exactly k tokens lie above."""
    low, high = tl.full((), _NO_FLOOR, tl.int64), _rank_key(peak, 0)
    floor = low
    count = 0
    while (count != k) & (high - low > 1):
        floor = (low + high) >> 1
        counts = tl.zeros((BLOCK,), tl.int32)
        for start in range(0, V, BLOCK):
            ids = start + tl.arange(0, BLOCK)
            counts += tl.where(_rank_key(_scores(source, ids), ids) > floor, 1, 0)
        count = tl.sum(counts)
        low = tl.where(count > k, floor, low)
        high = tl.where(count < k, floor, high)
    return floor


@triton.jit
def _weights(source, ids, peak, inv_temperature, floor):
    """Probabilities over the best token's, and zero at or below the floor."""
    scores = _scores(source, ids)
    return tl.where(_rank_key(scores, ids) > floor, tl.exp((scores - peak) * inv_temperature), 0.0)


@triton.jit
def _block_masses(
    source, peak, inv_temperature, floor, V: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr
):
    masses = tl.zeros((BLOCKS,), tl.float32)
    for start in range(0, V, BLOCK):
        mass = tl.sum(_weights(source, start + tl.arange(0, BLOCK), peak, inv_temperature, floor))
        masses += tl.where(tl.arange(0, BLOCKS) == start // BLOCK, mass, 0.0)
    return masses


@triton.jit
def _inverse_cdf(weights, quantile, SIZE: tl.constexpr):
    """The index at which the cumulative weight passes the quantile. Rounding never picks a weight of 0."""
    reached = (weights > 0) & (tl.cumsum(weights) - weights <= quantile * tl.sum(weights))
    return tl.max(tl.where(reached, tl.arange(0, SIZE), 0))


@triton.jit
def _rejection_sample(
    source, settings, position, peak, V: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr
):
    inv_temperature = tl.load(settings + INV_TEMPERATURE).to(tl.float32)
    top_k = tl.load(settings + TOP_K).to(tl.int32)
    min_p = tl.load(settings + MIN_P).to(tl.float32)
    seed = tl.load(settings + SEED).to(tl.int64) + position  # Philox, with a key for each token
    floor = tl.full((), _NO_FLOOR, tl.int64)
    if top_k > 0:
        floor = _top_k_floor(source, peak, top_k, V, BLOCK)
    masses = _block_masses(source, peak, inv_temperature, floor, V, BLOCK, BLOCKS)
    nucleus = tl.load(settings + TOP_P).to(tl.float32) * tl.sum(masses)
    token = 0
    attempt = 0
    rejected = True
    while rejected:
        block_quantile, token_quantile, _, _ = tl.rand4x(seed, attempt)
        start = _inverse_cdf(masses, block_quantile, BLOCKS) * BLOCK
        weights = _weights(source, start + tl.arange(0, BLOCK), peak, inv_temperature, floor)
        token = start + _inverse_cdf(weights, token_quantile, BLOCK)
        score = _scores(source, token)
        weight = tl.exp((score - peak) * inv_temperature)
        attempt += 1
        rejected = (tl.sum(masses) - weight >= nucleus) | (weight < min_p)  # supposing that it ranks last
        if rejected:
            floor = _rank_key(score, token)
            masses = _block_masses(source, peak, inv_temperature, floor, V, BLOCK, BLOCKS)
            mass_before = tl.sum(masses)
            rejected = ((mass_before >= nucleus) | (weight < min_p)) & (mass_before > 0)
            rejected &= attempt < _MAX_ATTEMPTS
    return token


@triton.jit
def _sample(
    inputs, logits, settings, flags, last_tokens, results,
    V: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """Writes the row's token (-1 for broken logits) and log-probability, and keeps the token for the slot."""
    row = tl.program_id(0)
    slot = tl.load(inputs + row * INPUT_COLUMNS + SLOT)
    if slot < 0:
        return
    logits += row.to(tl.int64) * V
    flags += slot.to(tl.int64) * V
    settings += slot * SETTINGS
    vocab = tl.load(settings + VOCAB).to(tl.int32)
    has_flags = tl.load(settings + HAS_FLAGS) > 0
    penalty = tl.load(settings + PENALTY).to(tl.float32)
    source = (logits, flags, V, vocab, has_flags, penalty)

    peak = _peak(source, V, BLOCK)
    is_finite = tl.abs(peak) < float("inf")
    token = 0
    if is_finite:
        if tl.load(settings + INV_TEMPERATURE) == 0:  # greedy
            token = _first_with_score(source, peak, V, BLOCK)
        else:
            position = tl.load(inputs + row * INPUT_COLUMNS + POSITION)
            token = _rejection_sample(source, settings, position, peak, V, BLOCK, BLOCKS)
    token = tl.minimum(token, vocab - 1)  # whatever happens, the next step reads inside the embedding

    logprob = 0.0
    if tl.load(settings + LOGPROBS) > 0:
        raw = (logits, flags, V, vocab, False, penalty)
        raw_peak = _peak(raw, V, BLOCK)
        masses = _block_masses(raw, raw_peak, 1.0, tl.full((), _NO_FLOOR, tl.int64), V, BLOCK, BLOCKS)
        logprob = tl.load(logits + token) - raw_peak - tl.log(tl.sum(masses))

    tl.debug_barrier()  # every thread has read the flags
    if has_flags:
        tl.store(flags + token, SEEN)
    tl.store(last_tokens + slot, token)
    tl.store(results + 2 * row, tl.where(is_finite, token, -1))
    tl.store(results + 2 * row + 1, logprob)


class DeviceSamplers:
    """Each slot's sampling state. Once loaded, it follows the tokens drawn with no word from the host."""

    def __init__(self, slots: int, vocab_size: int, device: torch.device) -> None:
        self.last_tokens = torch.zeros(slots, dtype=torch.int32, device=device)
        self._flags = torch.zeros((slots, vocab_size), dtype=torch.uint8, device=device)
        self._settings = torch.zeros((slots, SETTINGS.value), dtype=torch.float64, device=device)
        self._host_settings = np.zeros(self._settings.shape)

    def load(self, samplers: list[tuple[int, int, Sampler]], vocab: int) -> None:
        """Take on each sampler's state, given with its slot and the position of its last token."""
        for slot, position, sampler in samplers:
            sampling = sampler.sampling
            has_flags = sampling.repetition_penalty != 1 or sampler.allowed is not None
            if has_flags:
                flags = np.zeros(vocab, np.uint8)
                flags[sampler.penalised] = SEEN.value
                if sampler.allowed is not None:
                    flags[~sampler.allowed] = FORBIDDEN.value
                copy_into(self._flags[slot, :vocab], flags)
            settings = self._host_settings[slot]
            # The kernel adds the position, so a draw depends on how many came before it and nothing else.
            settings[SEED.value] = sampler.device_seed + sampler.count - position
            settings[VOCAB.value] = vocab
            settings[HAS_FLAGS.value] = has_flags
            settings[PENALTY.value] = sampling.repetition_penalty
            settings[INV_TEMPERATURE.value] = sampler.inv_temperature if sampling.temperature else 0
            settings[TOP_K.value] = sampling.top_k if sampling.top_k < vocab else 0
            settings[TOP_P.value] = sampling.top_p - ROUNDING if sampling.top_p < 1 else np.inf
            settings[MIN_P.value] = sampling.min_p * (1 - ROUNDING)
            settings[LOGPROBS.value] = sampling.logprobs
        if samplers:
            copy_into(self._settings, self._host_settings)

    def launch(self, inputs: Tensor, logits: Tensor, results: Tensor) -> Launch:
        """It closes a pass, and is launched without PDL."""
        rows, size = logits.shape
        block = min(_MAX_BLOCK, max(256, triton.next_power_of_2(size)))
        blocks = max(2, triton.next_power_of_2(triton.cdiv(size, block)))
        state = self._settings, self._flags, self.last_tokens
        return Launch(
            _sample, (rows,), inputs, logits, *state, results, size, block, blocks, num_warps=block // 256
        )
