"""The sampler, on the host and in torch, against a reference that sorts."""

import math
import sys
from typing import get_type_hints

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from slm_cli.decode.cpu.thread_pool import ThreadPool
from slm_cli.decode.sampler import BROKEN, Sampler, sample_logits, score_logits
from slm_cli.decode.settings import Sampling, SamplingOptions
from slm_cli.decode.torch_sampler import sample_rows
from slm_cli.errors import UsageError

HALVES = np.log(np.array([1 / 8, 1 / 2, 1 / 8, 1 / 4], np.float32))


def on_host(logits, samplers):
    return [sampler.sample(logits.copy()) for sampler in samplers]


def on_device(logits, samplers):
    return sample_rows(torch.from_numpy(np.tile(logits, (len(samplers), 1))), samplers)


both = pytest.mark.parametrize("place", [on_host, on_device])


def draw(place, logits, count=200, seen=(), **options):
    sampling = Sampling(**{"temperature": 1, "seed": 0} | options)
    samplers = [Sampler(sampling, seen, sample) for sample in range(count)]
    return [found.token for found in place(np.asarray(logits, np.float32), samplers)]


def reference(logits, seen, repetition_penalty=1, temperature=1, top_k=0, top_p=1, min_p=0):
    scores = logits.astype(np.float64)
    for token in set(seen):
        scores[token] *= 1 / repetition_penalty if scores[token] > 0 else repetition_penalty
    order = np.argsort(-scores, kind="stable")[: top_k or None]
    weights = np.exp((scores[order] - scores.max()) / temperature)
    weights = weights[: np.searchsorted(np.cumsum(weights) / weights.sum(), top_p) + 1]
    weights = weights[weights >= min_p]
    probabilities = np.zeros(len(logits))
    probabilities[order[: len(weights)]] = weights / weights.sum()
    return probabilities


def assert_follows(tokens, probabilities):
    """No token outside the support, and cumulative frequencies in rank order within the DKW bound."""
    assert (probabilities[tokens] > 0).all()
    frequencies = np.bincount(tokens, minlength=len(probabilities)) / len(tokens)
    gap = np.abs(np.cumsum((frequencies - probabilities)[np.argsort(-probabilities, kind="stable")])).max()
    assert gap < math.sqrt(math.log(2 / 1e-5) / (2 * len(tokens)))


@both
@pytest.mark.parametrize(
    ("top_p", "kept"),
    [(0, {1}), (0.5, {1}), (0.6, {1, 3}), (0.75, {1, 3}), (0.8, {0, 1, 3}), (1, {0, 1, 2, 3})],
)
def test_top_p_keeps_the_smallest_set_that_reaches_p(place, top_p, kept):
    assert set(draw(place, HALVES, top_p=top_p)) == kept
    assert set(draw(place, HALVES + 3, top_p=top_p)) == kept


@both
def test_each_rule_sees_what_the_one_before_left(place):
    assert set(draw(place, HALVES, top_k=2, top_p=0.6)) == {1}  # 1/2 is two thirds of what top-k left
    assert set(draw(place, HALVES, temperature=0.5, top_p=0.7)) == {1}
    assert set(draw(place, HALVES, min_p=0.5)) == {1, 3}
    assert set(draw(place, HALVES, top_p=0.6, min_p=0.5)) == {1, 3}  # min-p first would leave only one


def test_top_k_keeps_exactly_k_among_ties():
    assert set(draw(on_host, [0, 1, 0, 0, 2, 0], top_k=4)) == {0, 1, 2, 4}


@pytest.mark.parametrize("best", [[0, 1024, 2048], [7, 3100, 3101]])
def test_top_k_of_a_large_vocabulary(best):
    logits = np.random.default_rng(0).random(3102)
    logits[best] = 1.1
    assert set(draw(on_host, logits, top_k=3)) == set(best)


@both
@pytest.mark.parametrize("temperature", [0, 1e-40])
def test_cold_sampling_is_greedy(place, temperature):
    assert set(draw(place, [1, 30, 30.00001, -50], temperature=temperature, top_p=0.9)) == {2}


@both
def test_the_penalty_divides_positive_logits_and_multiplies_negative_ones(place):
    options = {"count": 1, "temperature": 0, "repetition_penalty": 2}
    assert draw(place, [3, 1.6], seen=[0, 0], **options) == [1]
    assert draw(place, [3, 1.4], seen=[0, 0], **options) == [0]  # once, however often it was seen
    assert draw(place, [-1, -1.9], seen=[0], **options) == [1]


@both
def test_drawn_tokens_are_penalised_and_logprobs_are_not(place):
    sampler = Sampler(Sampling(temperature=0, repetition_penalty=10, logprobs=True), [])
    drawn = place(HALVES, [sampler])
    sampler.observe(drawn[0].token)
    drawn += place(HALVES, [sampler])
    assert [found[:2] for found in drawn] == [
        (1, pytest.approx(math.log(1 / 2))),
        (3, pytest.approx(math.log(1 / 4))),
    ]


@both
@given(
    size=st.sampled_from([3, 255, 256, 700]),
    spread=st.sampled_from([0.01, 1.0, 4.0]),
    seed=st.integers(0, 99),
    options=st.fixed_dictionaries(
        {
            "repetition_penalty": st.sampled_from([1, 1.7]),
            "temperature": st.sampled_from([1, 0.4, 2]),
            "top_k": st.sampled_from([0, 2, 40, 1000]),
            "top_p": st.sampled_from([1, 0.9, 0.5, 0.05]),
            "min_p": st.sampled_from([0, 0.2]),
        }
    ),
)
def test_the_distribution_is_the_reference(place, size, spread, seed, options):
    logits = np.random.default_rng(seed).standard_normal(size, np.float32) * np.float32(spread)
    seen = np.argsort(-logits)[:6:2].tolist()
    assert_follows(draw(place, logits, 800, seen, **options), reference(logits, seen, **options))


@both
def test_a_flat_vocabulary_is_cut_by_id(place):
    logits = np.zeros(2001, np.float32)
    assert_follows(draw(place, logits, 1500, top_p=0.3), reference(logits, [], top_p=0.3))


@both
@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("options", [{"temperature": 0}, {}, {"top_k": 2}, {"top_p": 0.5}])
def test_broken_logits_are_refused(place, bad, options):
    assert draw(place, [0, 1, bad, 2], 1, **options) == [BROKEN.token]


def test_the_device_rarely_sends_a_whole_row(monkeypatch):
    monkeypatch.delattr(Sampler, "sample")
    assert max(draw(on_device, np.zeros(1000), top_p=0.9)) < 900


@both
def test_a_mask_applies_before_the_other_rules(place):
    samplers = [Sampler(Sampling(temperature=1, top_p=0.7, seed=0), [], sample) for sample in range(99)]
    for sampler in samplers:
        sampler.allowed = np.array([True, False, True, True])
    assert {found.token for found in place(HALVES, samplers)} == {0, 3}


@given(st.sampled_from([1, 9, 256, 1000]), st.integers(0, 99), st.integers(1, 1000))
def test_scores_and_top_k_agree_with_a_sort_among_many_ties(size, seed, k):
    rng = np.random.default_rng(seed)
    logits = rng.integers(-4, 4, (5, size + 3)).astype(np.float32)[:, :size]
    tokens = rng.integers(size, size=5).tolist()
    draws, ranks = score_logits(logits, tokens, top_logprobs=7)
    for row, token, found, rank in zip(logits, tokens, draws, ranks, strict=True):
        order, logprobs = np.argsort(-row, kind="stable"), row - np.log(np.exp(row).sum())
        assert (order[rank], found.logprob) == (token, pytest.approx(logprobs[token], abs=1e-5))
        assert list(found.top_logprobs) == [(id, pytest.approx(logprobs[id], abs=1e-5)) for id in order[:7]]
    drawn = draw(on_host, row, 100, top_k=k, temperature=1e9)
    assert set(drawn) <= set(order[:k]) and (min(k, size) > 9 or len(set(drawn)) == min(k, size))


def test_threads_draw_what_one_does_and_leave_the_logits_alone():
    logits = np.random.default_rng(0).standard_normal((7, 3001), np.float32)
    logits[4, 9], before = math.inf, logits[:4].copy()

    def samplers():
        rules = {"top_p": 0.3, "repetition_penalty": 2, "logit_bias": {5: 3}, "top_logprobs": 2, "seed": 1}
        return [Sampler(Sampling(top_k=50 * row, **rules), [7, 8], row) for row in range(7)]

    alone = [sampler.sample(row) for sampler, row in zip(samplers(), logits, strict=True)]
    assert sample_logits(logits, samplers(), ThreadPool(3)) == alone
    assert alone[4] == BROKEN and np.array_equal(logits[:4], before)


def test_the_largest_integer_means_no_limit():
    assert Sampling(max_new_tokens=sys.maxsize).max_new_tokens >= 10**18


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": math.nan},
        {"temperature": math.inf},
        {"top_p": 1.5},
        {"top_k": -1},
        {"top_k": 1.5},
        {"min_p": "much"},
        {"repetition_penalty": 0},
        {"max_new_tokens": -1},
        {"num_samples": 0},
        {"stop": [""]},
    ],
)
def test_bad_settings_are_refused_by_name(options):
    with pytest.raises(UsageError, match=next(iter(options)).replace("_", "-")):
        Sampling(**options)


def test_the_typed_options_are_the_settings():
    assert get_type_hints(SamplingOptions) == get_type_hints(Sampling)
