"""Drafting from the context saves passes and changes nothing else."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slm_cli.decode.cpu.backend import CpuBackend
from slm_cli.decode.engine import Engine
from slm_cli.decode.settings import Sampling
from slm_cli.text.vocabularies import load_tokenizer
from tests.decode.fakes import FakeBackend, hashed, scripted
from tests.models import random_weights, small_config

BYTES = load_tokenizer("bytes")


def fake(logits, draft, **sizes):
    backend = FakeBackend(logits, **sizes)
    backend.draft_rows = 12
    return Engine(backend, BYTES, draft=draft)


def results(completions):
    return [replace(done, prefill_s=0, decode_s=0, cached_tokens=0) for done in completions]


def mostly_repeats(tokens):
    """It tends to repeat the token five places back, but its logits depend on all of the history."""
    logits = hashed(tokens)
    logits[tokens[-5:][0]] = 16
    return logits


samplings = st.builds(
    Sampling,
    seed=st.integers(0, 9),
    temperature=st.sampled_from([0, 1]),
    top_p=st.sampled_from([1, 0.9]),
    frequency_penalty=st.sampled_from([0, 0.2]),
    regex=st.sampled_from([None, None, "([a-z]{2}cde)+"]),
    logprobs=st.booleans(),
    max_new_tokens=st.integers(1, 90),
    stop=st.sampled_from([(), "x"]),
)


@given(st.lists(st.tuples(st.text("abcde", min_size=1, max_size=40), samplings), min_size=1, max_size=4))
def test_the_output_is_the_same_also_when_the_context_overflows(requests):
    prompts, settings = zip(*requests, strict=True)
    on, off = (fake(mostly_repeats, draft, block_size=64) for draft in (True, False))
    for _ in range(2):  # the second time from the prefixes that the first one left
        assert results(on.generate(prompts, settings)) == results(off.generate(prompts, settings))
    assert len(on.backend.calls) <= len(off.backend.calls)


def test_a_copy_takes_few_passes_and_new_text_few_guesses():
    text = bytes(np.random.default_rng(0).integers(97, 123, 200).tolist())
    copying = fake(scripted(text.decode(), text[:90] + b"EDIT" + text[100:]), True, block_size=512)
    [done] = copying.generate([text.decode()], Sampling())
    assert len(done.token_ids) == 195 and len(copying.backend.calls) < 40
    fresh = fake(hashed, True, block_size=512)
    fresh.generate([text.decode()], Sampling(seed=0))
    assert fresh.backend.computed < 200 + 256 * 1.03


@pytest.mark.parametrize(("preset", "quantize"), [("smolgpt", "int8"), ("sprint", None)])
def test_the_kernels_give_the_same_bits(preset, quantize, monkeypatch):
    config = small_config(preset, block_size=128)
    backend, passes = CpuBackend(config, random_weights(config), quantize=quantize), []
    forward = backend.forward
    monkeypatch.setattr(backend, "forward", lambda spans: passes.append(spans) or forward(spans))
    sampling = Sampling(
        seed=1, regex="(abc[de]fg)+", logprobs=True, logit_bias={256: -100}, max_new_tokens=100
    )
    on = results(Engine(backend, BYTES, draft=True).generate(["a"], sampling))
    assert len(passes) < 70
    assert on == results(Engine(backend, BYTES).generate(["a"], sampling))
