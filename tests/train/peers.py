"""LoRA and DPO, held against PEFT and TRL themselves. `make finetune-check` installs them and runs this."""

from functools import partial
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
import trl
from datasets import Dataset

from slm_cli.arch.adapters import factor_names
from slm_cli.checkpoint.families import FAMILIES
from slm_cli.checkpoint.open import open_checkpoint
from slm_cli.checkpoint.weights import parts_by_tensor
from slm_cli.train.optim import Optimizer
from tests.checkpoint.foreign import our_logits, stock, stock_logits
from tests.train.steps import distance
from tests.train.tuning import PAIRS, tune, write_rows, write_tuning_project

GEMMA = {"head_dim": 16, "sliding_window": 7}
STOCK = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "mistral": {},
    "gemma3_text": GEMMA,
    "gpt2": {},
    "gpt_neox": {},
}
VARIANTS = {
    "plain": {"target_modules": "all-linear"},
    "default modules": {},
    "dora": {"target_modules": "all-linear", "use_dora": True},
}
LLAMA_VARIANTS = {
    "rslora and patterns": {
        "use_rslora": True,
        "rank_pattern": {"v_proj": 2},
        "alpha_pattern": {"1.self_attn.q_proj": 3},
    },
    "embedding and head": {"target_modules": ["embed_tokens", "lm_head", "k_proj"]},
    "whole modules": {"modules_to_save": ["lm_head", "input_layernorm"]},
}


def close(found, wanted):
    return np.allclose(found, wanted, atol=5e-4)


def randomised(model, **settings):
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, task_type="CAUSAL_LM", **settings))
    torch.manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 10
    return model.eval()


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [pytest.param(name, each, id=f"{name}, {label}") for name in STOCK for label, each in VARIANTS.items()]
    + [pytest.param("llama", each, id=label) for label, each in LLAMA_VARIANTS.items()]
    + [pytest.param("gpt2", {"bias": "all"}, id="biases")],
)
def test_pefts_adapter_opens_as_the_model_that_peft_runs(model_type, settings):
    stock(model_type, **STOCK[model_type]).save_pretrained("base")
    model = randomised(transformers.AutoModelForCausalLM.from_pretrained("base"), **settings)
    model.save_pretrained("adapter")
    assert close(our_logits("adapter"), stock_logits(model))
    assert not close(our_logits("base"), stock_logits(model))


def test_an_adapter_that_added_tokens_opens():
    stock("llama").save_pretrained("base")
    base = transformers.AutoModelForCausalLM.from_pretrained("base")
    base.resize_token_embeddings(260)
    model = randomised(base)
    model.save_pretrained("adapter", safe_serialization=False)
    assert close(our_logits("adapter"), stock_logits(model))


@pytest.mark.parametrize("name", ["cyberslm", "gpt2", "gpt_neox", "gemma3", "mistral"])
def test_peft_loads_our_adapter(slm, name):
    write_tuning_project(name)
    slm("convert", "base.safetensors", "hf")
    tune("chat", "train.lora_rank=3", "train.steps=2", "train.lr=0.01", base="hf")
    slm("convert", "run", "adapter", "--to=peft")
    model = peft.AutoPeftModelForCausalLM.from_pretrained("adapter")
    assert close(stock_logits(model), our_logits("run"))
    assert not close(stock_logits(model), our_logits("hf"))


@pytest.mark.parametrize("rank", [0, 4])
def test_dpo_has_trls_loss_and_gradients(slm, monkeypatch, rank):
    """At the second step on the same pairs, when the policy has left its reference."""
    write_tuning_project()
    slm("convert", "base.safetensors", "hf", "--dtype=fp16")  # which a frozen base holds exactly
    write_rows("dpo.jsonl", PAIRS[:8])
    settings = (f"train.lora_rank={rank}", "train.beta=0.3", "data.val_fraction=0", "train.lr=0.0003")
    tune("dpo", *settings, "train.steps=1", base="hf")
    slm("convert", "run", "policy", *(["--to=peft"] if rank else []))
    ours, step = {}, Optimizer.step

    def record(optimizer, *args, **kwargs):
        ours.update({name: parameter.grad.clone() for name, parameter in optimizer.parameters.items()})
        return step(optimizer, *args, **kwargs)

    monkeypatch.setattr(Optimizer, "step", record)
    our_loss = [
        row["loss"] for row in tune("dpo", *settings, "train.steps=2", base="hf").rows if "loss" in row
    ][-1]

    def load(folder):
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    policy = (
        peft.PeftModel.from_pretrained(load("hf"), "policy", is_trainable=True) if rank else load("policy")
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained("policy")
    # TRL gets text: with messages, it would also score the template's newline after the end token.
    render = partial(tokenizer.apply_chat_template, tokenize=False, add_generation_prompt=True)
    rows = [row | {"prompt": render([{"role": "user", "content": row["prompt"]}])} for row in PAIRS[:8]]
    config = trl.DPOConfig(
        "trl", beta=0.3, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[]
    )
    trainer = trl.DPOTrainer(
        policy, load("hf"), config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer
    )
    loss = trainer.compute_loss(policy.train(), trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    assert our_loss == pytest.approx(loss.item(), rel=1e-4) and our_loss < 0.68

    theirs = {name.removeprefix("base_model.model."): p.grad for name, p in policy.named_parameters()}
    wanted = {}
    for name, parts in parts_by_tensor(FAMILIES["llama"].layout, open_checkpoint(Path("hf")).config).items():
        if not rank:
            wanted[name] = torch.cat([theirs[part.name] for part in parts])
        elif factor_names(name)[0] in ours:
            modules, (a, b) = [part.name.removesuffix(".weight") for part in parts], factor_names(name)
            wanted[a] = sum(theirs[f"{module}.lora_A.default.weight"] for module in modules)  # they share it
            wanted[b] = torch.cat([theirs[f"{module}.lora_B.default.weight"] for module in modules])
    assert wanted.keys() == ours.keys()
    assert max(distance(ours[name], wanted[name]) for name in ours) < 1e-3
