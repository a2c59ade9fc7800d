"""The Triton back end against torch, on a GPU or in Triton's interpreter.

Triton reads TRITON_INTERPRET as it is imported, so `test_without_a_gpu.py` runs this file in a new process.
"""

import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from slm_cli.checkpoint.native import save_native
from slm_cli.decode.backend import Span
from slm_cli.decode.engine import Engine
from slm_cli.decode.sampler import BROKEN, Sampler
from slm_cli.decode.settings import Sampling
from slm_cli.decode.torch_backend import TorchBackend
from slm_cli.model.transformer import Transformer
from slm_cli.text.vocabularies import load_tokenizer
from tests.decode.configs import configs
from tests.decode.fakes import Template, drain
from tests.decode.test_sampler import HALVES, assert_follows, reference
from tests.models import random_weights, small_config

pytest.importorskip("triton")

from slm_cli.decode.triton import attention, backend, launch, linear
from slm_cli.decode.triton import sampler as device_sampler
from slm_cli.decode.triton.backend import TritonBackend
from slm_cli.decode.triton.forward import ForwardPass
from slm_cli.decode.triton.sampler import DeviceSamplers

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
WIDE = os.environ.get("SLM_WIDE_SWEEP") == "1"
pytestmark = [] if INTERPRETED else pytest.mark.gpu
DEVICE = torch.device("cpu" if INTERPRETED else "cuda:0")
HALF = torch.float16 if INTERPRETED else torch.bfloat16  # the interpreter has no product of bf16 matrices
BYTES = load_tokenizer("bytes")


def build(config, dtype=torch.float32):
    return Transformer.from_weights(config, random_weights(config), DEVICE, dtype)


def tiny(**sizes):
    """The interpreter takes milliseconds for each program, so these models have few."""
    return build(small_config("smolgpt", **{"n_layer": 1, "n_embd": 16, "n_head": 2, "ffn_dim": 24} | sizes))


@pytest.fixture(autouse=True)
def _few_programs(monkeypatch):
    if INTERPRETED:
        monkeypatch.setattr(attention, "_MAX_KEY_BLOCK", 16)
        monkeypatch.setattr(attention, "_splits_for", lambda rows: 2 if rows <= 2 else 1)
        monkeypatch.setattr(backend, "_MIN_PREFILL_ROWS", 4)


def passes(model, rows, decoding, cache_from, gpu=None):
    """A pass over the cache of a torch back end."""
    config = model.config
    table = torch.from_numpy(backend.fused.rope_tables(config, cache_from.length)).to(DEVICE)
    samplers = DeviceSamplers(cache_from.slots, config.vocab_size, DEVICE)
    samplers.load([(slot, 0, Sampler(Sampling(), [])) for slot in range(cache_from.slots)], config.vocab_size)
    table = table if config.positions == "rope" else None
    return ForwardPass(
        gpu or launch.Gpu.of(DEVICE),
        model,
        cache_from.cache,
        cache_from.history,
        table,
        samplers,
        rows,
        decoding,
    )


def kernel_logits(model, tokens, rows):
    """Torch prefills all but three tokens. The kernels prefill two, and decode the last in a batch."""
    eager, last = TorchBackend(model), len(tokens) - 1
    first = max(0, last - 2)
    eager.reserve(2, len(tokens))
    if first:
        eager.forward([Span(1, 0, tokens[:first], 0)])
    prefill, decode = passes(model, 2, False, eager), passes(model, rows, True, eager)
    prefill.load([(tokens[at], at, 1) for at in range(first, last)])
    prefill.run()
    decode.load([(tokens[last], last, 1), (tokens[0], 0, 0)])
    decode.run()
    return decode.buffers["logits"][:2].cpu()


@settings(
    max_examples=150 if WIDE else 12 if INTERPRETED else 3,
    phases=[Phase.generate],  # shrinking would take minutes
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(configs(), st.sampled_from([2, 16]), st.booleans())
def test_generated_configs_match_torch(config, rows, half):
    config = replace(config, n_layer=2 if WIDE else 1)
    check_against_torch(config, rows, half)


@pytest.mark.parametrize("rows", [2, 16])
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("smolgpt", {"n_layer": 2, "head_dim": 6}),
        ("cyberslm", {"bias": True, "n_embd": 136, "head_dim": 20}),
        ("gpt2", {"head_dim": 17, "qk_norm": True, "n_head": 36}),
        ("minigpt", {"norm_bias": False, "n_embd": 136, "head_dim": 2, "embed_norm": True}),
        ("sprint", {"n_layer": 2, "head_dim": 6, "n_embd": 72}),
    ],
)
def test_each_kind_of_block_matches_torch(name, changes, rows):
    sizes = {"n_layer": 1, "n_head": 4, "n_kv_head": 2, "ffn_dim": 40, "vocab_size": 50}
    check_against_torch(small_config(name, **sizes | changes), rows, half=False)


def test_gpt_neox_matches_torch():
    sizes = {"n_layer": 1, "n_embd": 24, "n_head": 2, "head_dim": 10, "ffn_dim": 40, "vocab_size": 50}
    check_against_torch(small_config("gpt_neox", **sizes), 2, half=False)


def test_gemma_matches_torch_with_a_residual_stream_beyond_fp16():
    sizes = {"n_embd": 24, "n_head": 4, "head_dim": 6, "ffn_dim": 40, "vocab_size": 50}
    check_against_torch(small_config("gemma3", **sizes), 16, half=False, post_norm_gain=1e5)


@torch.no_grad()
def check_against_torch(config, rows, half, post_norm_gain=1):
    model = build(config, HALF if half else torch.float32)
    for name, parameter in model.named_parameters():
        if "post_norm" in name:
            parameter *= post_norm_gain
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=config.block_size).tolist()
    hidden = model.hidden(torch.tensor([tokens], device=DEVICE), dtype=torch.float32)
    expected = model.logits(hidden)[0, [-1, 0]].cpu()
    tolerance = 2e-4 if not half else 0.02 if torch.float16 == HALF else 0.15
    np.testing.assert_allclose(kernel_logits(model, tokens, rows), expected, atol=tolerance)


@pytest.mark.parametrize("window", [1, 20])
def test_a_layer_sees_only_its_window(window):
    check_against_torch(small_config("mistral", n_layer=1, n_head=4, sliding_window=window), 2, half=False)


def test_wide_matrices_take_their_own_tiles(monkeypatch):
    monkeypatch.setattr(linear, "_GEMV_WIDTH", 20)
    monkeypatch.setattr(linear, "_WIDE_OUTPUT", 200)
    check_against_torch(tiny().config, 2, half=False)
    check_against_torch(tiny().config, 16, half=False)


@pytest.mark.skipif(not INTERPRETED, reason="watches the interpreter's memory")
@pytest.mark.parametrize(("rows", "decoding"), [(2, True), (16, True), (4, False)])
def test_the_rule_for_dependent_launch_holds_and_no_access_strays(rows, decoding, monkeypatch):
    from triton.runtime.interpreter import interpreter_builder as builder

    sprint = {"embed_norm": True, "ngram_rows": 50, "qkv_embeddings": True}
    model = build(
        small_config("gpt2", n_layer=2, n_embd=12, n_head=2, n_kv_head=1, positions="rope", **sprint)
    )
    eager = TorchBackend(model)
    eager.reserve(2, 40)
    forward = passes(model, rows, decoding, eager, launch.Gpu(90, 227 << 10))
    forward.load([(5, 39, 1), (6, 2, 0)] if decoding else [(5, 39, 1), (6, 0, 0), (7, 1, 0)])
    early, written, touched, state = set(), set(), [], {}

    def watch(name, addresses, mask_at):
        original = getattr(builder, name)

        def watched(*args, **options):
            addresses(args[0].data[np.broadcast_to(args[mask_at].data, args[0].data.shape)])
            return original(*args, **options)

        monkeypatch.setattr(builder, name, watched)

    def load(addresses):
        touched.append(addresses)
        if not state["waited"]:
            early.update(addresses.tolist())

    def store(addresses):
        assert state["waited"]
        touched.append(addresses)
        written.update(addresses.tolist())

    def start_program(*index, start=builder.set_grid_idx):
        assert state.get("waited", True)  # the program before it did
        state["waited"] = not state["pdl"]
        start(*index)

    watch("create_masked_load", load, 1)
    watch("create_masked_store", store, 2)
    monkeypatch.setattr(builder, "set_grid_idx", start_program)
    monkeypatch.setattr(launch, "gdc_wait", lambda: state.update(waited=True))
    monkeypatch.setattr(launch, "gdc_launch_dependents", lambda: None)
    for step in forward.launches:
        state["pdl"], touched[:] = step.options.get("launch_pdl", False), []
        forward.run([step])
        addresses = np.concatenate(touched)
        tensors = [arg for arg in step.args if isinstance(arg, torch.Tensor)]
        inside = [
            (arg.data_ptr() <= addresses) & (addresses < arg.data_ptr() + arg.nbytes) for arg in tensors
        ]
        assert np.any(inside, 0).all()
    assert early and written and early.isdisjoint(written)


def draw(logits, count=1, seen=(), allowed=None, vocab=None, **options):
    """One token for each of `count` requests with the same settings and seeds of their own."""
    sampling = Sampling(**{"temperature": 1, "seed": 0} | options)
    samplers = [Sampler(sampling, seen, sample) for sample in range(count)]
    for sampler in samplers:
        sampler.allowed = allowed
    state = DeviceSamplers(count, len(logits), DEVICE)
    state.load([(slot, 0, sampler) for slot, sampler in enumerate(samplers)], vocab or len(logits))
    inputs = torch.tensor([(0, 0, slot) for slot in range(count)], dtype=torch.int32, device=DEVICE)
    rows = torch.tensor(np.asarray(logits, np.float32), device=DEVICE).repeat(count, 1)
    results = torch.zeros((count, 2), device=DEVICE)
    with np.errstate(all="ignore"):
        state.launch(inputs, rows, results).run()
    return results[:, 0].long().tolist()


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.7},
        {"top_p": 0.6, "repetition_penalty": 1.7},
        {"min_p": 0.2, "temperature": 2},
        {"top_k": 7, "top_p": 0.8},
    ],
)
def test_the_distribution_is_the_reference(options, monkeypatch):
    count, size = (3000 if WIDE else 120, 700) if INTERPRETED else (4096, 50257)
    if INTERPRETED:
        monkeypatch.setattr(device_sampler, "_MAX_BLOCK", 256)
        count //= 3 if "top_k" in options else 1  # its bisection is slow here
    logits = np.random.default_rng(1).standard_normal(size, np.float32) * 2
    seen = np.argsort(-logits)[:6:2].tolist()
    assert_follows(draw(logits, count, seen, **options), reference(logits, seen, **options))


def test_filters_cut_exactly_and_break_ties_by_id():
    assert set(draw(HALVES, 20, top_p=0.75)) == {1, 3}
    assert set(draw(HALVES, 20, top_p=0.8)) == {0, 1, 3}
    assert set(draw(HALVES, 12, min_p=0.5)) == {1, 3}
    assert set(draw([-1, -1, -1, -1], 6, top_k=2)) == {0, 1}
    assert draw([1, 3, 3, 2], temperature=0) == draw([1, 3, 2.9999, 2], temperature=1e-40) == [1]


def test_the_mask_and_the_vocabulary_come_before_the_other_rules():
    assert set(draw(HALVES, 12, allowed=np.array([True, False, True, True]), top_p=0.7)) == {0, 3}
    assert draw([1, 2, 50], vocab=2, top_p=0) == draw([1, 2, 50], vocab=2, temperature=0) == [1]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_broken_logits_are_reported(bad):
    assert draw([0, bad, 1], top_p=0.5) == draw([0, bad, 1], temperature=0) == [BROKEN.token]


def run(engine, requests):
    for prompt, options, template in requests:
        sampling = Sampling(**{"temperature": 0, "max_new_tokens": 5, "logprobs": True} | options)
        engine.add(prompt, sampling, mask=template and Template(template))
    return [event.completion for event in sorted(drain(engine), key=lambda event: event.id) if event.is_last]


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        for field in ("token_ids", "text", "finish_reason", "cached_tokens"):
            assert getattr(ours, field) == getattr(theirs, field)
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-3)


def test_the_engine_behaves_as_on_the_cpu(caplog):
    model = tiny(block_size=80, ngram_rows=99, qkv_embeddings=True)  # these read PENDING tokens a step later
    ours, theirs = Engine(TritonBackend(model), BYTES), Engine(TorchBackend(model), BYTES)
    ours.backend.max_slots = theirs.backend.max_slots = 2
    long = "a prompt that goes through torch, and that is nearly as long as the context is"
    masked = run(Engine(TorchBackend(model), BYTES), [("mask", {}, "??-?")])[0].text
    for requests in (
        [("abc", {"repetition_penalty": 50, "max_new_tokens": 7}, None), (long, {}, None)],
        [(long[:30] + "?", {"max_new_tokens": 2}, None), ("mask", {"stop": masked[2:]}, "??-?")],
        # The first is sampled on the host, beside one that stays on the device.
        [("ab", {"logit_bias": {7: 9}, "prompt_logprobs": True}, None), ("c", {"regex": r"\d-é\d"}, None)],
    ):
        assert_same(run(ours, requests), run(theirs, requests))
    assert ours.backend.uses_triton and not caplog.text


def test_a_seed_gives_the_same_text_alone_and_in_a_batch_and_moves_on_with_each_token():
    engine = Engine(TritonBackend(tiny(block_size=6)), BYTES)
    options = {"temperature": 1e6, "seed": 1, "max_new_tokens": 9, "ignore_eos": True}
    [alone] = run(engine, [("a", options, None)])
    other, together = run(engine, [("a", options | {"seed": 2}, None), ("a", options, None)])
    assert alone.token_ids == together.token_ids != other.token_ids
    assert len(set(alone.token_ids)) > 7  # also where a full context makes positions repeat


def swap_rope(monkeypatch):
    table = backend.fused.rope_tables
    monkeypatch.setattr(backend.fused, "rope_tables", lambda *args: table(*args)[:, ::-1].copy())


def break_compiler(monkeypatch):
    monkeypatch.setattr(launch.Launch, "run", lambda _: exec("raise RuntimeError('at 1:2\\nno C compiler')"))


def ignore_top_k(monkeypatch):
    load = DeviceSamplers.load

    def without(self, samplers, vocab):
        load(self, [(*at, Sampler(replace(one.sampling, top_k=0), [])) for *at, one in samplers], vocab)

    monkeypatch.setattr(DeviceSamplers, "load", without)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(swap_rope, "differ from torch's"), (break_compiler, "no C"), (ignore_top_k, "sampler")],
)
def test_faulty_kernels_step_down_with_one_line(fault, cause, monkeypatch, caplog):
    fault(monkeypatch)
    model, requests = tiny(), [("abc", {}, None)]
    assert_same(
        run(Engine(TritonBackend(model), BYTES), requests), run(Engine(TorchBackend(model), BYTES), requests)
    )
    [line] = caplog.messages
    assert "Using the cuda-graph back end" in line and cause in line and "\n" not in line


def test_a_batch_size_that_fails_later_steps_down_and_loses_nothing(monkeypatch, caplog):
    model, found = tiny(), []
    for kind in (TorchBackend, TritonBackend):
        engine = Engine(kind(model), BYTES)
        engine.add("abc", Sampling(temperature=0, repetition_penalty=50, max_new_tokens=9, logprobs=True))
        engine.step(), engine.step()
        with monkeypatch.context() as patch:
            patch.setattr(ForwardPass, "load", lambda *_: None)  # as if a graph read stale inputs
            found.append(run(engine, [("x", {}, None)]))
    assert_same(*found)
    assert len(caplog.messages) == 1 and not engine.backend.uses_triton


def test_the_command_line(slm, tmp_path):
    config = tiny().config
    save_native(tmp_path / "m.safetensors", config, random_weights(config), BYTES)
    command = "generate", "--ckpt", tmp_path / "m.safetensors", "--prompt", "Hi", "--temperature", 0
    ours = slm(*command, "--max-new-tokens", 1, "--backend", "triton", "--device", DEVICE)
    assert (ours.out, ours.err) == (
        slm(*command, "--max-new-tokens", 1, "--backend", "torch", "--device", DEVICE).out,
        "",
    )


@pytest.mark.skipif(INTERPRETED, reason="too large for the interpreter")
@pytest.mark.parametrize(("count", "length"), [(1, 700), (5, 16), (40, 16), (300, 3)])
def test_full_size_batches_follow_torch_in_16_bits(count, length, caplog):
    """Replayed graphs, dependent launch and the host one step behind, all at once."""
    config = small_config("smolgpt", n_layer=4, n_embd=512, vocab_size=50257, block_size=1024)
    model = build(config, HALF)
    prompts = ["".join(map(chr, row)) for row in np.random.default_rng(0).integers(32, 127, (count, length))]
    engine = Engine(TritonBackend(model), BYTES)
    done = engine.generate(prompts, Sampling(top_p=0.9, max_new_tokens=200, ignore_eos=True, logprobs=True))
    for one in done[:: max(1, count // 5)]:
        ids = torch.tensor([one.prompt_ids + one.token_ids], device=DEVICE)
        with torch.no_grad():
            logits = model.logits(model.hidden(ids, dtype=torch.float32))[0, length - 1 : -1, : BYTES.size]
        expected = logits.log_softmax(1).gather(1, ids[0, length:, None])[:, 0]
        assert one.logprobs == pytest.approx(expected.tolist(), abs=0.15)
    assert engine.backend.uses_triton and not caplog.text
