from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from slm_cli.arch.zoo import PRESETS
from slm_cli.decode.backend import Span
from slm_cli.decode.cpu.backend import CpuBackend
from slm_cli.errors import UsageError
from slm_cli.model.transformer import Transformer
from tests.decode.configs import configs
from tests.models import FAMILY_BLOCKS, random_weights, small_config

MODES = [None, "int8"]


def some_tokens(config, count, seed=0):
    return np.random.default_rng(seed).integers(config.vocab_size, size=count).tolist()


@torch.no_grad()
def torch_logits(config, weights, tokens):
    model = Transformer.from_weights(config, weights)
    return model.logits(model.hidden(torch.tensor([tokens])))[0].numpy()


def cpu_logits(config, weights, tokens, **options):
    """All but two tokens as one span, and those two one by one."""
    backend = CpuBackend(config, weights, **options)
    backend.reserve(1, len(tokens))
    split = max(1, len(tokens) - 2)
    spans = [Span(0, 0, tokens[:split], split), *(Span(0, i, [tokens[i]]) for i in range(split, len(tokens)))]
    return np.concatenate([backend.forward([span]).copy() for span in spans])


@given(configs(), st.sampled_from([np.float32, ml_dtypes.bfloat16, np.float16]), st.integers(1, 3))
def test_logits_match_torch_to_rounding(config, dtype, threads):
    weights = {name: tensor.astype(dtype) for name, tensor in random_weights(config).items()}
    tokens = some_tokens(config, config.block_size)
    logits = cpu_logits(config, weights, tokens, threads=threads)
    np.testing.assert_allclose(logits, torch_logits(config, weights, tokens), atol=1e-4)


@given(configs(), st.sampled_from([np.float32, ml_dtypes.bfloat16]))
def test_int8_logits_are_near(config, dtype):
    weights = {name: tensor.astype(dtype) for name, tensor in random_weights(config).items()}
    tokens = some_tokens(config, config.block_size)
    exact = torch_logits(config, weights, tokens)
    error = cpu_logits(config, weights, tokens, quantize="int8", threads=2) - exact
    assert 0 < np.sqrt(np.mean(error**2)) < 0.05  # random logits are of order 1


@pytest.mark.parametrize("quantize", MODES)
@pytest.mark.parametrize("name", [*PRESETS, *FAMILY_BLOCKS])
def test_logits_do_not_depend_on_companions_threads_or_chunks(name, quantize):
    config = small_config(name, n_embd=80, block_size=200)
    weights = random_weights(config)
    prompts = [some_tokens(config, length, length) for length in (2, 150, 7, 64, 65, *range(20, 32))]
    alone = [cpu_logits(config, weights, prompt, quantize=quantize, threads=1) for prompt in prompts]
    backend = CpuBackend(config, weights, quantize=quantize, threads=3)
    backend.reserve(len(prompts), 150)
    prefill = backend.forward([Span(slot, 0, p[:-1], min(3, len(p) - 1)) for slot, p in enumerate(prompts)])
    assert np.array_equal(prefill, np.concatenate([logits[-4:-1] for logits in alone]))
    for count in range(1, len(prompts) + 1):  # every size of tile
        step = backend.forward([Span(slot, len(p) - 1, p[-1:]) for slot, p in enumerate(prompts[:count])])
        assert np.array_equal(step, [logits[-1] for logits in alone[:count]])


@pytest.mark.parametrize("quantize", MODES)
def test_the_cache_survives_growing_copying_and_rewinding(quantize):
    config = small_config("smolgpt", block_size=300)
    weights, tokens = random_weights(config), some_tokens(config, 200)
    expected = cpu_logits(config, weights, tokens, quantize=quantize)
    backend = CpuBackend(config, weights, quantize=quantize)
    backend.reserve(1, 100)
    assert backend.forward([Span(0, 0, tokens[:70] + [1] * 30, 0)]).shape == (0, config.vocab_size)
    backend.reserve(3, 200)
    backend.copy(0, 2, 70)
    logits = backend.forward([Span(2, 70, tokens[70:]), Span(0, 50, tokens[50:52], 2)])
    assert np.array_equal(logits, expected[[199, 50, 51]])


@pytest.mark.parametrize("window", [1, 20, 70])
def test_a_layer_sees_only_its_window(window):
    config = small_config("smolgpt", block_size=250, sliding_window=window)
    weights, tokens = random_weights(config), some_tokens(config, 250)
    expected = torch_logits(config, weights, tokens)
    np.testing.assert_allclose(cpu_logits(config, weights, tokens), expected, atol=1e-4)


def test_tensors_of_any_layout_and_mixed_types_are_read():
    config = small_config("gpt2", n_embd=72)
    weights = random_weights(config)
    kinds = [np.asfortranarray, lambda a: a.astype(np.float64), lambda a: a.astype(np.float16), np.flip]
    odd = {name: kinds[index % 5 % 4](tensor) for index, (name, tensor) in enumerate(weights.items())}
    plain = {name: np.array(tensor, np.float32, order="C") for name, tensor in odd.items()}
    tokens = some_tokens(config, 9)
    assert np.array_equal(cpu_logits(config, odd, tokens), cpu_logits(config, plain, tokens))


@pytest.mark.parametrize("quantize", MODES)
@pytest.mark.parametrize("tensor", ["attn.qkv", "attn.out", "ffn.up", "ffn.down", "ffn_norm"])
def test_a_nan_weight_shows_in_the_logits(tensor, quantize):
    config = small_config("smolgpt")
    weights = random_weights(config)
    weights[f"blocks.1.{tensor}.weight"].flat[-5] = np.nan
    assert np.isnan(cpu_logits(config, weights, [1, 2, 3], quantize=quantize)).all()


@pytest.mark.parametrize("quantize", MODES)
def test_zero_matrices_and_huge_activations_stay_finite(quantize):
    config = small_config("cyberslm")
    weights = random_weights(config)
    weights["blocks.0.attn.out.weight"] *= 0
    weights["blocks.0.attn.qkv.weight"] *= 1e6
    weights["blocks.0.ffn.up.weight"] *= 1e3
    tokens = some_tokens(config, 9)
    logits = cpu_logits(config, weights, tokens, quantize=quantize)
    np.testing.assert_allclose(logits, torch_logits(config, weights, tokens), atol=0.2 if quantize else 1e-4)


def test_what_would_read_or_write_out_of_bounds_is_refused():
    config = small_config("smolgpt")
    weights = random_weights(config)
    backend = CpuBackend(config, weights)
    backend.reserve(1, 10)
    with pytest.raises(ValueError, match="not reserved"):
        backend.forward([Span(0, 1000, [1])])
    with pytest.raises(ValueError, match="tokens must lie"):
        backend.forward([Span(0, 0, [config.vocab_size])])
    with pytest.raises(IndexError):
        backend.forward([Span(1, 0, [1])])
    with pytest.raises(ValueError, match="shape"):
        CpuBackend(replace(config, ffn_dim=1000), weights)


@pytest.mark.parametrize("options", [{"quantize": "int4"}, {"threads": 0}])
def test_wrong_options_are_refused(options):
    config = small_config("smolgpt")
    with pytest.raises(UsageError):
        CpuBackend(config, random_weights(config), **options)
