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
from slm_cli.decode.torch_backend import TorchBackend
from slm_cli.model.transformer import Transformer
from slm_cli.text.vocabularies import load_tokenizer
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
    monkeypatch.setattr(cuda_graph, "_SHORTEST", 16)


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


def test_steps_are_captured_once_for_each_bucket():
    backend, captured = GraphBackend(build()), []
    backend._capture = lambda step: captured.append((step.args[0].shape[1], step.args[1])) or step
    generate(backend, ["a", "b", "c"], max_new_tokens=40)
    generate(backend, ["a", "b"], max_new_tokens=20)
    assert captured == [(3, 16), (3, 32), (3, 48), (2, 16), (2, 32)]


def test_a_replay_that_differs_from_the_eager_step_is_abandoned(caplog):
    def stale(step):
        output = step()
        return lambda: output

    backend = GraphBackend(build())
    backend._capture = stale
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
