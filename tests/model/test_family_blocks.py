"""What the published families ask of the model beyond their logits: windows, large values, long contexts."""

import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch

import slm_cli
from slm_cli.decode.backend import Span
from slm_cli.decode.cpu.backend import CpuBackend
from slm_cli.model.transformer import Transformer, causal_mask
from slm_cli.settings import ConfigError
from tests.checkpoint.foreign import native_file
from tests.models import FAMILY_BLOCKS, random_weights, small_config

IDS = torch.from_numpy(np.random.default_rng(0).integers(257, size=(1, 40)))
FP16_MAX = 65504


def build(name, **overrides):
    config = small_config(name, **overrides)
    return Transformer.from_weights(config, random_weights(config))


@pytest.mark.parametrize("name", FAMILY_BLOCKS)
def test_packed_sequences_longer_than_the_window_are_as_if_alone(name):
    model, lengths = build(name), [17, 3, 20]
    documents = torch.arange(3).repeat_interleave(torch.tensor(lengths))
    mask = (causal_mask(IDS) & (documents[:, None] == documents))[None, None]
    packed = model.hidden(IDS, mask[:, 0].sum(-1) - 1, mask)
    alone = torch.cat([model.hidden(part) for part in IDS.split(lengths, 1)], 1)
    torch.testing.assert_close(packed, alone, atol=1e-4, rtol=0)


def test_attention_weights_show_each_layers_window():
    local, everything = build("gemma3").attention_weights(IDS)
    assert torch.equal(local[0, 0] > 0, causal_mask(IDS).triu(-6))
    assert torch.equal(everything[0, 0] > 0, causal_mask(IDS))


@pytest.fixture(scope="module")
def overflowing():
    """A Gemma whose residual stream and feed-forward layers both pass fp16's largest number."""
    config = small_config("gemma3")
    weights = random_weights(config)
    for layer in range(config.n_layer):
        weights[f"blocks.{layer}.ffn.up.weight"] *= 400
        weights[f"blocks.{layer}.attn_post_norm.weight"] += 5e4
        weights[f"blocks.{layer}.ffn_post_norm.weight"] += 5e4
    model, peaks = Transformer.from_weights(config, weights), []
    hooks = [
        module.register_forward_hook(lambda _, __, output: peaks.append(output.abs().max()))
        for module in (model.blocks[0], model.blocks[0].ffn)
    ]
    expected = model(IDS).logits[0].detach()
    assert min(peaks) > 2 * FP16_MAX
    for hook in hooks:
        hook.remove()
    return model, weights, expected


def test_fp16_training_survives_gemmas_large_values(overflowing):
    model, _, expected = overflowing

    def logits_and_gradient(dtype):
        logits = model.logits(model.hidden(IDS, dtype=dtype))[0].float()
        loss = 1024 * torch.nn.functional.cross_entropy(logits[:-1], IDS[0, 1:])  # as loss scaling does
        return logits, torch.autograd.grad(loss, [model.get_parameter("blocks.0.ffn.up.weight")])[0]

    (logits, gradient), (_, exact) = logits_and_gradient(torch.float16), logits_and_gradient(torch.float32)
    torch.testing.assert_close(logits, expected, atol=0.03, rtol=0)
    assert (gradient - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize(("quantize", "tolerance"), [(None, 1e-4), ("int8", 0.25)])
def test_the_cpu_kernels_survive_gemmas_large_values(overflowing, quantize, tolerance):
    model, weights, expected = overflowing
    backend = CpuBackend(model.config, weights, quantize=quantize)
    backend.reserve(1, 40)
    np.testing.assert_allclose(backend.forward([Span(0, 0, IDS[0].tolist(), 40)]), expected, atol=tolerance)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_long_context_takes_no_memory_until_it_is_used(tmp_path, backend):
    """At the largest context there is, one RoPE table would be 500 MB, and the cache 4 GB."""
    path = native_file(tmp_path / "long.safetensors", "gemma3", block_size=1 << 24)
    slm_cli.load(path, backend=backend, device="cpu").generate("Compile first", max_new_tokens=1)
    tracemalloc.start()
    with torch.profiler.profile(profile_memory=True) as profile:
        slm_cli.load(path, backend=backend, device="cpu").generate("Hello there", max_new_tokens=3)
    _, numpy_peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert numpy_peak < 50e6 and max((event.cpu_memory_usage for event in profile.events()), default=0) < 10e6


@pytest.mark.parametrize("name", FAMILY_BLOCKS)
def test_fine_tuning_learns_and_can_be_extended(slm, tmp_path, name):
    base = native_file(tmp_path / "base.safetensors", name, block_size=1 << 24)
    rows = [[("user", f"Say {index}."), ("assistant", f"It is number {index}.")] for index in range(20)]
    lines = [json.dumps({"messages": [{"role": who, "content": text} for who, text in row]}) for row in rows]
    (tmp_path / "chat.jsonl").write_text("\n".join(lines))
    command = (
        "train",
        "chat",
        "--init-from",
        base,
        "--data",
        tmp_path / "chat.jsonl",
        "--out",
        tmp_path / "run",
    )
    for steps in (2, 4):
        slm(*command, "--set", f"train.steps={steps}", "--set", "train.context=256")
    scores = [
        slm("eval", "--ckpt", ckpt, "--data", tmp_path / "chat.jsonl", "--json")
        for ckpt in (base, tmp_path / "run")
    ]
    before, after = (json.loads(score.out)["loss"] for score in scores)
    assert after < before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_factor": 4}, "rope_factor does nothing with model.rope_scaling"),
        ({"global_layers": [0]}, "global_layers does nothing with model.sliding_window"),
        ({"sliding_window": 4, "global_layers": [2]}, r"must lie in 0\.\.1"),
        ({"rope_scaling": "yarn", "rope_factor": 4}, "needs model.rope_original_context"),
        ({"rope_dim": 3}, "must be even"),
        ({"rope_dim": 10}, "at most the head size"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(changes, message):
    with pytest.raises(ConfigError, match=message):
        replace(small_config("cyberslm"), **changes)
