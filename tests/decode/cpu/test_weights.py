import ml_dtypes
import numpy as np
import pytest

from slm_cli.decode.cpu.backend import CpuBackend
from tests.decode.cpu.test_backend import cpu_logits, some_tokens, torch_logits
from tests.models import random_weights, small_config


def as_bf16(weights):
    return {name: tensor.astype(ml_dtypes.bfloat16) for name, tensor in weights.items()}


@pytest.mark.parametrize("name", ["cyberslm", "gpt2"])
def test_bf12_loses_nothing_and_gives_way_to_bf16_where_it_would(name, monkeypatch):
    config = small_config(name, n_embd=128, ffn_dim=192, vocab_size=320)
    weights, tokens = random_weights(config), some_tokens(config, 40)
    weights["blocks.0.attn.qkv.weight"][::9, ::101] = [0.0, -1e-9]  # a few, for the headers to list
    weights["blocks.0.ffn.up.weight"] *= 2.0**-120  # down among the denormals
    weights["blocks.0.ffn.down.weight"][70, ::64] = 1e6  # all others in their groups are too small
    weights["blocks.1.attn.out.weight"] *= 0
    weights = as_bf16(weights)
    plain = cpu_logits(config, weights, tokens, threads=2)
    monkeypatch.setattr("slm_cli.decode.cpu.weights.BF12_MIN_PARAMETERS", 0)
    monkeypatch.setattr("slm_cli.decode.cpu.weights.has_wide_vectors", lambda: True)
    matrices = CpuBackend(config, weights)._weights.matrices
    assert [name for name, matrix in matrices.items() if matrix.format != "bf12"] == ["blocks.0.ffn.down"]
    assert np.array_equal(cpu_logits(config, weights, tokens, threads=2), plain)


@pytest.mark.parametrize("mode", ["int8", "bf12"])
def test_a_matrix_converted_in_slabs_equals_one_converted_whole(mode, monkeypatch):
    config = small_config("cyberslm", ffn_dim=200, vocab_size=500)
    weights, tokens = as_bf16(random_weights(config)), some_tokens(config, 20)
    options = {"quantize": "int8" if mode == "int8" else None, "threads": 1}
    whole = cpu_logits(config, weights, tokens, **options)
    monkeypatch.setattr("slm_cli.decode.cpu.weights.BF12_MIN_PARAMETERS", 0)
    monkeypatch.setattr("slm_cli.decode.cpu.weights._SLAB", 1)
    assert np.array_equal(cpu_logits(config, weights, tokens, **options), whole)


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


def test_each_tensor_is_released_after_it_is_read():
    class Mapped(dict):
        def __getitem__(self, name):
            assert not held
            held.add(name)
            return super().__getitem__(name)

        def release(self, name):
            held.discard(name)

    config, held = small_config("gpt2"), set()
    CpuBackend(config, Mapped(random_weights(config)))
    assert not held
