import ml_dtypes
import numpy as np
import pytest

from slm_cli.decode.backend import Span
from slm_cli.decode.cpu.backend import CpuBackend
from slm_cli.decode.cpu.native import has_wide_vectors
from tests.decode.cpu.test_backend import MODES, cpu_logits, some_tokens, torch_logits
from tests.models import random_weights, small_config


def as_bf16(weights):
    return {name: tensor.astype(ml_dtypes.bfloat16) for name, tensor in weights.items()}


@pytest.fixture
def bf12(monkeypatch):
    if not has_wide_vectors():
        pytest.skip("bf12 needs AVX2")
    monkeypatch.setattr("slm_cli.decode.cpu.weights.CACHED_PARAMETERS", 0)


@pytest.mark.parametrize("name", ["cyberslm", "gpt2", "smolgpt"])
def test_bf12_is_much_nearer_than_bf16_arithmetic(name, bf12):
    config = small_config(name, n_embd=128, ffn_dim=192, vocab_size=320, block_size=140)
    weights, tokens = random_weights(config), some_tokens(config, 140)
    weights["blocks.0.attn.qkv.weight"][::9, ::101] = [0.0, -1e-9]
    weights["blocks.0.ffn.up.weight"] *= 2.0**-120  # down among the denormals
    weights["blocks.1.ffn.down.weight"][70, ::64] = 4  # far above the others in their groups
    weights["blocks.1.attn.out.weight"] *= 0
    weights = as_bf16(weights)
    backend = CpuBackend(config, weights, threads=2)
    assert {matrix.format for matrix in backend._weights.matrices.values()} == {"bf12"}
    logits = cpu_logits(config, weights, tokens, threads=2)
    np.testing.assert_allclose(logits, torch_logits(config, weights, tokens), atol=3e-3)  # bf16 gives 0.05
    backend.reserve(1, 140)
    start = 0
    for count in range(1, 16):  # tiles of every size
        rows = backend.forward([Span(0, start, tokens[start : start + count], count)])
        assert np.array_equal(rows, logits[start : start + count])
        start += count


def test_a_nan_shows_through_bf12(bf12):
    config = small_config("cyberslm")
    weights = random_weights(config)
    weights["blocks.1.attn.qkv.weight"].flat[-5] = np.nan
    assert np.isnan(cpu_logits(config, as_bf16(weights), [1, 2, 3])).all()


@pytest.mark.parametrize("quantize", MODES)
def test_integer_sums_never_overflow(quantize, bf12):
    """A sum is largest where the input is the row of weights itself, as in a tied model without blocks.

    The rows are flat, spiky or in between, before the rotation or after it.
    """
    config = small_config("cyberslm", n_embd=128, vocab_size=256, block_size=256)
    weights, rng = random_weights(config), np.random.default_rng(0)
    for name in weights:
        if name.endswith(("attn.out.weight", "ffn.down.weight")):
            weights[name] *= 0
    rows = rng.choice([-1.0, 1.0], (256, 128)) * (rng.random((256, 128)) < rng.random((256, 1)) ** 3)
    rows[:, ::64] = rows[::16] = 1
    hadamard = np.array([[(-1) ** (i & j).bit_count() for i in range(64)] for j in range(64)]) / 8
    rows[128:] = (rows[128:].reshape(-1, 64) @ hadamard).reshape(-1, 128)
    weights["embed.weight"], weights["final_norm.weight"] = 1.99 * rows, np.ones(128)
    weights, tokens = as_bf16(weights), list(range(256))
    expected = torch_logits(config, weights, tokens)
    error = cpu_logits(config, weights, tokens, quantize=quantize) - expected
    assert (abs(error).max(1) < (0.05 if quantize else 1e-3) * abs(expected).max()).all()


@pytest.mark.parametrize("quantize", MODES)
def test_a_matrix_converted_in_slabs_equals_one_converted_whole(quantize, bf12, monkeypatch):
    config = small_config("cyberslm", ffn_dim=200, vocab_size=500)
    weights, tokens = as_bf16(random_weights(config)), some_tokens(config, 20)
    whole = cpu_logits(config, weights, tokens, quantize=quantize, threads=1)
    monkeypatch.setattr("slm_cli.decode.cpu.weights._SLAB", 1)
    assert np.array_equal(cpu_logits(config, weights, tokens, quantize=quantize, threads=1), whole)


def int8_error(config, weights):
    tokens = some_tokens(config, 40)
    error = cpu_logits(config, weights, tokens, quantize="int8") - torch_logits(config, weights, tokens)
    return np.sqrt(np.mean(error**2))


def test_int8_bears_a_huge_final_activation_on_a_constant_column():
    """GPT-2's head. Rounded as it is, the error is 0.2."""
    config = small_config("gpt2", tied=False)
    weights = random_weights(config)
    weights["final_norm.bias"][5], weights["head.weight"][:, 5] = 300, -0.2
    assert int8_error(config, weights) < 0.05


def test_int8_bears_an_outlier_that_no_weight_gives_away():
    """Without the rotation, the other 63 inputs of its group round to nothing."""
    config = small_config("gpt2")
    weights = random_weights(config)
    weights["blocks.1.ffn.up.bias"][3], weights["blocks.1.ffn.down.weight"][:, 3] = 40, 0
    assert int8_error(config, weights) < 0.05


def test_each_tensor_is_released_after_it_is_read():
    class Mapped(dict):
        def __getitem__(self, name):
            assert not held
            held.add(name)
            return super().__getitem__(name)

        def dtype(self, name):
            return super().__getitem__(name).dtype

        def release(self, name):
            held.discard(name)

    config, held = small_config("gpt2"), set()
    CpuBackend(config, Mapped(random_weights(config)))
    assert not held
