"""Chat and eval on real models, against transformers."""

import inspect

import pytest
import torch

import slm_cli
from slm_cli.arch.zoo import PRESETS
from slm_cli.data.prepare import prepare
from slm_cli.data.sources import Source
from slm_cli.decode.backend import Span
from slm_cli.evaluate.text import evaluate_text
from slm_cli.model import device
from tests.text.conftest import hub_file

pytestmark = pytest.mark.hub


def both(repo):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    hub_file(repo, "model.safetensors")
    theirs = AutoModelForCausalLM.from_pretrained(repo, dtype=torch.float32)
    return slm_cli.load(repo, device="cpu"), theirs, AutoTokenizer.from_pretrained(repo)


def test_three_turns_of_chat_match_and_reuse_the_cache():
    ours, theirs, tokenizer = both("HuggingFaceTB/SmolLM2-135M-Instruct")
    messages, seen = [], 0
    for question in ("What is the capital of France?", "And of Germany?", "And of Italy?"):
        messages.append({"role": "user", "content": question})
        reply = ours.chat(messages, temperature=0, max_new_tokens=12)
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        assert reply.prompt_ids == prompt.input_ids[0].tolist()
        whole = theirs.generate(**prompt, do_sample=False, max_new_tokens=12)[0].tolist()
        assert reply.prompt_ids + reply.token_ids == whole
        assert (reply.finish_reason, reply.cached_tokens) == ("eos", seen)
        messages.append({"role": "assistant", "content": reply.text})
        seen = len(whole) - 1


@pytest.mark.parametrize("repo", ["openai-community/gpt2", "EleutherAI/pythia-70m"])
def test_the_loss_is_the_same(tmp_path, repo):
    ours, theirs, tokenizer = both(repo)
    (tmp_path / "text.txt").write_text(text := inspect.cleandoc(inspect.__doc__))
    ids = tokenizer(text, return_tensors="pt").input_ids
    scores = evaluate_text(ours.engine, [prepare(Source(str(tmp_path / "text.txt")), ours.tokenizer)])
    assert scores.tokens == ids.numel() - 1
    assert scores.loss == pytest.approx(theirs(ids, labels=ids).loss.item(), abs=2e-4)


@torch.no_grad()
def test_pythia_has_the_same_logits_and_keeps_them_on_a_gpu(monkeypatch):
    ours, theirs, tokenizer = both("EleutherAI/pythia-70m")
    ids = tokenizer(inspect.cleandoc(inspect.__doc__), return_tensors="pt").input_ids[:, :128]
    expected = theirs(ids).logits[0]
    backend = ours.engine.backend
    backend.reserve(1, 128)
    found = torch.from_numpy(backend.forward([Span(0, 0, ids[0].tolist(), 128)]))
    assert expected.max() > 1000 and (found - expected).abs().max() < 0.05

    monkeypatch.setattr(device, "has_fast_bf16", lambda _: True)
    assert device.inference_dtype(torch.device("cuda"), backend.config) == torch.float32
    assert device.inference_dtype(torch.device("cuda"), PRESETS["gpt2"]) == torch.bfloat16
