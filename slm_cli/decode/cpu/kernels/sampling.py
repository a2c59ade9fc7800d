"""Logits to one token, by every rule of sampling; and a token's log-probability and rank.

Top-p and min-p are applied by rejection sampling: draw from the whole distribution, then ask whether the
filters keep that token. This is exact and needs no sorting, however flat the distribution is. Tokens rank
by score, and equal scores by id.

A row is cut into blocks, padded with minus infinity. Each block's peak, and later its sum, lets most
passes skip it, and makes the cumulative distribution two short searches.
"""

import math  # noqa: I001

from llvmlite import ir
from numba import types

from slm_cli.decode.cpu.kernels.simd import (
    I32, LANES, LOG2_E, SMALLEST_POWER, Floats, Kernel, Words, as_bytes, as_doubles, as_words,
    ceil_div, exp2, first_lanes, if_at_least, inline, load, maximum, primitive, reduce_max, reduce_sum, splat,
    store,
)  # fmt: skip
from slm_cli.decode.cpu.layout import RANDOM_NUMBERS, ROUNDING, SAMPLING_BLOCK as _BLOCK, Job

_SIGN_BIT = 1 << 31

_float_from_bits = primitive(types.float32)(lambda b, bits: b.bitcast(b.trunc(bits, I32), ir.FloatType()))


@inline
def _copy(logits: Floats, scores: Floats, vocab: int) -> None:
    whole = vocab // LANES * LANES
    for i in range(0, whole, LANES):
        store(scores + i, load(logits + i))
    for i in range(whole, vocab):
        scores[i] = logits[i]


@inline
def _adjust(job: Words, scores: Floats, vocab: int) -> None:
    """The repetition penalty, the biases and the mask."""
    seen, penalty = as_words(job[Job.penalised.value]), as_doubles(job)[Job.penalty.value]
    for index in range(job[Job.penalised_count.value]):
        token = seen[index]
        if 0 <= token < vocab:
            scores[token] = scores[token] / penalty if scores[token] > 0 else scores[token] * penalty
    biased, biases = as_words(job[Job.biased.value]), as_doubles(job[Job.biases.value])
    for index in range(job[Job.biased_count.value]):
        token = biased[index]
        if 0 <= token < vocab:
            scores[token] += biases[index]
    if job[Job.allowed.value]:
        allowed, forbidden = as_bytes(job[Job.allowed.value]), types.float32(-math.inf)
        for token in range(vocab):
            score = scores[token]
            scores[token] = score if allowed[token] else forbidden


@inline
def _measure(scores: Floats, peaks: Floats, blocks: int) -> float:
    """Set each block's peak, and return the highest. That is NaN if any score is."""
    highest, sums = -math.inf, splat(0.0)
    for block in range(blocks):
        peak, block_sums = splat(-math.inf), splat(0.0)
        for i in range(block * _BLOCK, (block + 1) * _BLOCK, 2 * LANES):
            first, second = load(scores + i), load(scores + (i + LANES))
            peak, block_sums = maximum(peak, maximum(first, second)), block_sums + (first + second)
        peaks[block], sums = reduce_max(peak), sums + block_sums
        highest = max(highest, peaks[block])
    return math.nan if math.isnan(reduce_sum(sums)) else highest


@inline
def _best(scores: Floats, peaks: Floats, blocks: int) -> int:
    best_block = 0
    for block in range(blocks):
        if peaks[block] > peaks[best_block]:
            best_block = block
    token = best_block * _BLOCK
    while scores[token] < peaks[best_block]:
        token += 1
    return token


@inline
def _count_at_least(scores: Floats, peaks: Floats, blocks: int, threshold: float) -> int:
    counts = splat(0.0)
    for block in range(blocks):
        if peaks[block] >= threshold:
            block_counts = splat(0.0)
            for i in range(block * _BLOCK, (block + 1) * _BLOCK, LANES):
                block_counts = block_counts + if_at_least(load(scores + i), threshold, 1.0, 0.0)
            counts = counts + block_counts
    return int(reduce_sum(counts))


@inline
def _keep_top_k(scores: Floats, peaks: Floats, blocks: int, k: int) -> None:
    """Find the k-th best score by bisection, a bit at a time, among integers that sort as floats do."""
    key, threshold, kept = 0, -math.inf, k
    for bit in range(31, -1, -1):
        trial = key | 1 << bit
        score = _float_from_bits(trial ^ _SIGN_BIT if trial & _SIGN_BIT else ~trial)
        count = _count_at_least(scores, peaks, blocks, score)
        if count >= k:
            key, threshold, kept = trial, score, count
            if count == k:
                break
    for block in range(blocks - 1, -1, -1):
        if peaks[block] < threshold:
            peaks[block] = -math.inf
            continue
        for i in range(block * _BLOCK, (block + 1) * _BLOCK, LANES):
            store(scores + i, if_at_least(load(scores + i), threshold, load(scores + i), -math.inf))
        token = (block + 1) * _BLOCK
        while kept > k and token > block * _BLOCK:  # ties for the last place go to the lowest ids
            token -= 1
            if scores[token] == threshold:
                scores[token], kept = -math.inf, kept - 1


@inline
def _exponentiate(
    scores: Floats, weights: Floats, peaks: Floats, sums: Floats, blocks: int, peak: float, factor: float
) -> float:
    """weights = 2 ** (factor * (scores - peak)), in the blocks whose sum is not zero. Returns their total."""
    total = 0.0
    for block in range(blocks):
        block_sums = splat(0.0)
        if (peaks[block] - peak) * factor >= SMALLEST_POWER:
            for i in range(block * _BLOCK, (block + 1) * _BLOCK, LANES):
                weight = exp2((load(scores + i) - peak) * factor)
                store(weights + i, weight)
                block_sums = block_sums + weight
        sums[block] = reduce_sum(block_sums)
        total += sums[block]
    return total


@inline
def _search(weights: Floats, count: int, goal: float) -> tuple[int, float]:
    """Where the cumulative weight reaches the goal, and how much of it is left there. Never a weight of 0."""
    found, left = 0, goal
    for index in range(count):
        if weights[index] > 0:
            found, left = index, goal
            goal -= weights[index]
            if goal <= 0:
                break
    return found, left


@inline
def _keep_ranking_before(weights: Floats, sums: Floats, blocks: int, token: int) -> float:
    """Zero the weights of this token and all that rank after it, and return the total of the rest."""
    own, total = splat(weights[token]), 0.0
    for block in range(blocks):
        if sums[block] > 0:
            block_sums = splat(0.0)
            for i in range(block * _BLOCK, (block + 1) * _BLOCK, LANES):
                weight = load(weights + i)
                # A tie is kept only before the token.
                weight = first_lanes(
                    if_at_least(weight, own, weight, 0.0), token - i, if_at_least(own, weight, 0.0, weight)
                )
                store(weights + i, weight)
                block_sums = block_sums + weight
            sums[block] = reduce_sum(block_sums)
            total += sums[block]
    return total


@inline
def _rejection_sample(job: Words, weights: Floats, sums: Floats, blocks: int, total: float) -> int:
    """A token that top-p and min-p keep, or -1 if the random numbers ran out first."""
    top_p, min_p = as_doubles(job)[Job.top_p.value], as_doubles(job)[Job.min_p.value]
    numbers, remaining = as_doubles(job[Job.numbers.value]), total
    for attempt in range(job[Job.numbers_used.value], job[Job.numbers_used.value] + RANDOM_NUMBERS):
        job[Job.numbers_used.value] = attempt + 1
        block, left = _search(sums, blocks, (1 - numbers[attempt]) * remaining)
        token = block * _BLOCK + _search(weights + block * _BLOCK, _BLOCK, left)[0]
        weight = weights[token]
        is_likely_enough, nucleus = weight >= min_p * (1 - ROUNDING), (top_p - ROUNDING) * total
        if is_likely_enough and (top_p == 1 or remaining - weight < nucleus):  # even if it ranks last
            return token
        # If this token is rejected, so is every one that ranks after it: the next draw leaves them out.
        remaining = _keep_ranking_before(weights, sums, blocks, token)
        if remaining == 0 or (is_likely_enough and remaining < nucleus):
            return token
    return -1


@inline
def _draw(job: Words, scores: Floats, peaks: Floats, sums: Floats, blocks: int, peak: float) -> int:
    best, inv_temperature = _best(scores, peaks, blocks), as_doubles(job)[Job.inv_temperature.value]
    if inv_temperature == 0:
        return best
    if 0 < job[Job.top_k.value] < blocks * _BLOCK:
        _keep_top_k(scores, peaks, blocks, job[Job.top_k.value])
    total = _exponentiate(scores, scores, peaks, sums, blocks, peak, inv_temperature * LOG2_E)
    token = _rejection_sample(job, scores, sums, blocks, total)
    return token if token >= 0 else best


@inline
def _score(job: Words, scores: Floats, peaks: Floats, sums: Floats, blocks: int, peak: float) -> None:
    """Softmax's peak and denominator, the token's rank, and the best ids in order."""
    token, weights = job[Job.token.value], sums + blocks
    as_doubles(job)[Job.peak.value] = peak
    as_doubles(job)[Job.denominator.value] = _exponentiate(scores, weights, peaks, sums, blocks, peak, LOG2_E)
    own, counts = splat(scores[token]), splat(0.0)
    for block in range(blocks):
        if peaks[block] >= scores[token]:
            for i in range(block * _BLOCK, (block + 1) * _BLOCK, LANES):
                score = load(scores + i)
                ties_or_beats, beats = if_at_least(score, own, 1.0, 0.0), if_at_least(own, score, 0.0, 1.0)
                counts = counts + first_lanes(ties_or_beats, token - i, beats)
    job[Job.rank.value] = int(reduce_sum(counts))
    top_ids = as_words(job[Job.top_ids.value])
    for place in range(job[Job.top_count.value]):
        best = _best(scores, peaks, blocks)
        top_ids[place] = best if scores[best] > -math.inf else -1  # there are no more
        scores[best] = -math.inf
        _measure(scores + best // _BLOCK * _BLOCK, peaks + best // _BLOCK, 1)


def sample() -> Kernel:
    def kernel(
        part: int, parts: int, rows: int, scratch: Floats, scratch_stride: int, logits: Floats, stride: int,
        vocab: int, in_place: int, jobs: Words,
    ) -> None:  # fmt: skip
        """`jobs` has the address of each row's `Job`. Its token becomes -1 if the logits are broken."""
        blocks = ceil_div(vocab, _BLOCK)
        copy = scratch + part * scratch_stride
        peaks, sums = copy + blocks * _BLOCK, copy + blocks * (_BLOCK + 1)
        for row in range(rows * part // parts, rows * (part + 1) // parts):
            job = as_words(jobs[row])
            # Drawing goes by the adjusted logits, and then scoring by the model's own.
            for is_scoring in range(job[Job.is_given.value], 1 + job[Job.wants_score.value]):
                scores = logits + row * stride
                if job[Job.wants_score.value] or not in_place:
                    _copy(scores, copy, vocab)
                    scores = copy
                for token in range(vocab, blocks * _BLOCK):
                    scores[token] = -math.inf
                if not is_scoring:
                    _adjust(job, scores, vocab)
                peak = _measure(scores, peaks, blocks)
                if not math.isfinite(peak):
                    job[Job.token.value] = -1
                    break
                if is_scoring:
                    _score(job, scores, peaks, sums, blocks, peak)
                else:
                    job[Job.token.value] = _draw(job, scores, peaks, sums, blocks, peak)

    return kernel
