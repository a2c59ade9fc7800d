"""The torch and CUDA-graph back ends against the uncached model. Only the capture itself needs a GPU."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from slm_cli.decode import cuda_graph
from slm_cli.decode.backend import Span
from slm_cli.decode.cuda_graph import GraphBackend
from slm_cli.decode.engine import Engine
from slm_cli.decode.settings import Sampling
from slm_cli.decode.torch_backend import TorchBackend, attention_kernels, limited_threads
from slm_cli.model.transformer import Transformer
from slm_cli.text.vocabularies import load_tokenizer
from tests.decode.fakes import Template, drain
from tests.models import random_weights, small_config

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
PROMPTS = ["a", "twenty tokens of text", "", "a prompt that is nearly as long as the context", "five!"]


def build(name="smolgpt", device="cpu", dtype=torch.float32, **sizes):
    config = small_config(name, **sizes)
    return Transformer.from_weights(config, random_weights(config), device, dtype)


def generate(backend, prompts=PROMPTS, **options):
    defaults = {"temperature": 0, "max_new_tokens": 20, "ignore_eos": True, "logprobs": True}
    return Engine(backend, load_tokenizer("bytes")).generate(prompts, Sampling(**defaults | options))


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.token_ids == theirs.token_ids
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-3)


@pytest.fixture(autouse=True)
def _short_buckets(monkeypatch):
    monkeypatch.setattr(cuda_graph, "_LENGTH_STEP", 16)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", [TorchBackend, GraphBackend])
@settings(max_examples=8)
@given(name=st.sampled_from(["smolgpt", "cyberslm", "minigpt", "gpt2"]), seed=st.integers(0, 999))
def test_any_mix_of_spans_copies_and_growth_matches_the_uncached_model(device, kind, name, seed):
    model, rng = build(name, device), np.random.default_rng(seed)
    backend, held = kind(model), [[] for _ in range(5)]
    for turn in range(10):
        spans, widest = [], rng.choice([1, 12])
        for slot in rng.permutation(5)[: rng.integers(1, 6)].tolist():
            start = max(0, min(len(held[slot]), 36) - int(rng.integers(2)))
            tokens = rng.integers(257, size=rng.integers(widest) + 1).tolist()
            held[slot][start:] = tokens
            spans.append(Span(slot, start, tokens, 1 if widest == 1 else int(rng.integers(len(tokens) + 1))))
        backend.reserve(max(slot + 1 for slot in range(5) if held[slot]), max(map(len, held)))
        with torch.no_grad():
            whole = [model(torch.tensor([held[span.slot]], device=device)).logits[0] for span in spans]
        expected = torch.cat(
            [rows[len(rows) - span.outputs :] for rows, span in zip(whole, spans, strict=True)]
        )
        np.testing.assert_allclose(backend.forward(spans), expected.cpu(), atol=2e-4)
        if turn % 3 == 2 and len(spans) > 1:
            source, target = spans[0].slot, spans[1].slot
            backend.copy(source, target, len(held[source]))
            held[target] = list(held[source])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.3, "num_samples": 2}])
def test_graph_steps_give_the_eager_text(device, options, caplog):
    model = build(device=device, vocab_size=320)
    assert_same(generate(GraphBackend(model), **options), generate(TorchBackend(model), **options))
    assert "did not match" not in caplog.text


@pytest.mark.parametrize("device", DEVICES)
def test_sampled_text_is_the_same_alone_and_in_a_batch(device):
    backend, options = GraphBackend(build(device=device)), {"temperature": 1, "top_p": 0.5, "seed": 3}
    assert_same(generate(backend, **options)[1:2], generate(backend, PROMPTS[1:2], **options))


def test_a_graph_is_captured_once_and_replayed_for_many_steps():
    captured, replayed = [], []

    def capture(step):
        captured.append(step)
        return lambda: replayed.append(step) or step()

    backend = GraphBackend(build(), capture=capture)
    generate(backend, ["a", "b", "c"], max_new_tokens=40)
    graphs = len(captured)
    assert 0 < graphs < 5 and len(replayed) == 40
    generate(backend, ["d", "e", "f"], max_new_tokens=40)
    assert (len(captured), len(replayed)) == (graphs, 80)


@pytest.mark.parametrize("device", DEVICES)
def test_each_request_of_a_batch_has_its_own_sampling_and_mask(device):
    requests = [({"temperature": 0}, None), ({"top_k": 3}, "??-??"), ({"repetition_penalty": 2}, None)]

    def run(chosen):
        engine = Engine(GraphBackend(build(device=device)), load_tokenizer("bytes"))
        for options, text in chosen:
            engine.add("abc", Sampling(seed=1, max_new_tokens=9, **options), mask=text and Template(text))
        return [event.completion.text for event in sorted(drain(engine), key=lambda e: e.id) if event.is_last]

    together = run(requests)
    assert together == [text for request in requests for text in run([request])]
    assert together[1].replace("-", "").isdigit()


def test_the_number_of_threads_is_put_back():
    model, before, seen = build(), torch.get_num_threads(), set()
    model.final_norm.register_forward_hook(lambda *_: seen.add(torch.get_num_threads()))
    generate(TorchBackend(model, threads=before + 1), max_new_tokens=1)
    assert (seen, torch.get_num_threads()) == ({before + 1}, before)


def test_overlapping_calls_put_torchs_settings_back():
    before = torch.backends.cuda.cudnn_sdp_enabled(), torch.get_num_threads()
    first, second = ([attention_kernels(torch.device("cuda")), limited_threads(count)] for count in (5, 6))
    for setting in first + second:
        setting.__enter__()
    for setting in first + second:  # not nested, as in two threads
        setting.__exit__(None, None, None)
    assert (torch.backends.cuda.cudnn_sdp_enabled(), torch.get_num_threads()) == before


def test_a_step_that_cannot_be_captured_runs_eagerly(caplog):
    def broken(step):
        raise RuntimeError("operation not permitted when stream is capturing")

    assert_same(generate(GraphBackend(build(), capture=broken)), generate(TorchBackend(build())))
    assert caplog.text.count("Going on without graphs") == 1


def test_a_replay_that_differs_from_the_eager_step_is_abandoned(caplog):
    def stale(step):
        output = step()
        return lambda: output

    backend = GraphBackend(build(), capture=stale)
    assert_same(generate(backend), generate(TorchBackend(build())))
    assert "Going on without graphs" in caplog.text


@pytest.mark.parametrize("device", DEVICES)
def test_bf16_steps_are_close_to_fp32(device, caplog):
    spans = [[Span(0, 0, [5, 6, 7])], [Span(0, 3, [8])], [Span(0, 4, [9])]]
    backends = GraphBackend(build(device=device, dtype=torch.bfloat16)), TorchBackend(build())
    for backend in backends:
        backend.reserve(1, 8)
    for step in spans:
        np.testing.assert_allclose(backends[0].forward(step), backends[1].forward(step), atol=0.15)
    assert "did not match" not in caplog.text


@pytest.mark.parametrize("device", DEVICES)
def test_the_compiled_step_is_one_graph_for_a_whole_job(device, monkeypatch, caplog):
    compile, graphs = torch.compile, []
    torch.compiler.reset()

    def counting(graph, inputs):
        graphs.append(graph)
        return graph.forward

    options = {"backend": counting} if device == "cpu" else {}
    monkeypatch.setattr(
        torch, "compile", lambda step, **given: compile(step, fullgraph=True, **given | options)
    )
    model = build(device=device)
    assert_same(generate(GraphBackend(model, compile=True)), generate(TorchBackend(model)))
    assert len(graphs) == (device == "cpu")
    assert "did not match" not in caplog.text


def test_without_filters_torch_draws_the_kernels_tokens_and_does_not_load_it(monkeypatch):
    config = small_config("smolgpt")
    model = Transformer.from_weights(config, random_weights(config))
    backend = TorchBackend(model)
    engine, sampling = Engine(backend, load_tokenizer("bytes")), Sampling(seed=0, max_new_tokens=20)
    with monkeypatch.context() as patch:
        patch.delattr("slm_cli.decode.sampler._kernel")
        [in_torch] = engine.generate(["a"], sampling)
    monkeypatch.setattr(backend, "sample", backend.sample_on_host)
    assert engine.generate(["a"], sampling)[0].token_ids == in_torch.token_ids
