"""PEFT folders, held against stock classes. tests/train/peers.py holds them against PEFT itself."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import slm_cli
from slm_cli.checkpoint.open import open_checkpoint
from slm_cli.errors import SlmError
from slm_cli.train import previews
from tests.checkpoint.foreign import our_logits, stock, stock_logits
from tests.train.tuning import tune, write_tuning_project

UP = "model.layers.1.mlp.up_proj"


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(previews, "_ANSWER_TOKENS", 2)


def close(found, wanted):
    return np.allclose(found, wanted, atol=3e-4)


def write_adapter(tensors, **config):
    Path("adapter").mkdir(exist_ok=True)
    save_file(
        {f"base_model.model.{key}": value for key, value in tensors.items()},
        "adapter/adapter_model.safetensors",
    )
    fields = {"peft_type": "LORA", "base_model_name_or_path": "llama", "r": 2, "lora_alpha": 6} | config
    Path("adapter/adapter_config.json").write_text(json.dumps(fields))


@pytest.fixture
def llama():
    model = stock("llama")
    model.save_pretrained("llama")
    generator = torch.Generator().manual_seed(1)
    a, b = torch.randn(2, 64, generator=generator) / 4, torch.randn(96, 2, generator=generator) / 4
    write_adapter(factors := {f"{UP}.lora_A.weight": a, f"{UP}.lora_B.weight": b})
    return model, factors, b @ a


@pytest.mark.parametrize("name", ["cyberslm", "gpt2", "gpt_neox", "gemma3"])
def test_an_exported_adapter_on_the_stock_class_is_the_run(slm, name):
    write_tuning_project(name)
    slm("convert", "base.safetensors", "hf")
    tune("chat", "train.lora_rank=3", "train.steps=2", "train.lr=0.01", base="hf")
    slm("convert", "run", "adapter", "--to=peft")
    slm("convert", "run", "merged")

    config = json.loads(Path("adapter/adapter_config.json").read_text())
    model = transformers.AutoModelForCausalLM.from_pretrained(config["base_model_name_or_path"])
    tensors, wanted = load_file("adapter/adapter_model.safetensors"), our_logits("run")
    assert not close(stock_logits(model), wanted)
    for path, module in model.named_modules():
        if path.rpartition(".")[2] in config["target_modules"]:
            a, b = (tensors.pop(f"base_model.model.{path}.lora_{side}.weight") for side in "AB")
            delta = config["lora_alpha"] / config["r"] * b @ a
            module.weight.data += delta.T if config["fan_in_fan_out"] else delta
    assert not tensors and close(stock_logits(model), wanted)
    assert close(our_logits("adapter"), wanted) and close(our_logits("merged"), wanted)
    assert (
        open_checkpoint("adapter").tokenizer.chat_template == open_checkpoint("run").tokenizer.chat_template
    )


def test_a_merge_keeps_the_type_of_its_base_unless_another_is_asked_for(slm, llama):
    model, _, delta = llama
    model.bfloat16().save_pretrained("llama")
    assert open_checkpoint("adapter").weights["blocks.1.ffn.up.weight"].dtype.name == "bfloat16"
    slm("convert", "adapter", "merged", "--dtype=fp32", "--tokenizer=bytes")
    wanted = model.get_parameter(f"{UP}.weight").float() + 3 * delta
    assert torch.allclose(load_file("merged/model.safetensors")[f"{UP}.weight"], wanted, atol=1e-6)


@pytest.mark.parametrize(
    ("config", "scale"),
    [({}, 3), ({"use_rslora": True}, 6 / 2**0.5), ({"alpha_pattern": {"up_proj": 1}}, 0.5)],
)
def test_an_adapter_of_part_of_a_fused_matrix_is_scaled_as_its_config_says(llama, config, scale):
    model, factors, delta = llama
    write_adapter(factors, **config)
    model.get_parameter(f"{UP}.weight").data += scale * delta
    assert close(our_logits("adapter"), stock_logits(model))


@pytest.mark.parametrize(("dtype", "alpha"), [(torch.bfloat16, 1e-3), (torch.float16, 1e-4)])
def test_a_change_below_the_bases_precision_survives_on_average(llama, dtype, alpha):
    model, factors, delta = llama
    model.to(dtype).save_pretrained("llama")
    write_adapter(factors, lora_alpha=alpha)
    base, merged, again = (
        open_checkpoint(name).weights["blocks.1.ffn.up.weight"].astype(np.float32)
        for name in ("llama", "adapter", "adapter")
    )
    wanted, change = alpha / 2 * delta.numpy(), merged - base
    assert (change[96:] * wanted).sum() / (wanted**2).sum() == pytest.approx(1, abs=0.2)
    assert not change[:96].any() and np.array_equal(merged, again)


def test_base_names_a_model_that_has_moved(slm, llama):
    wanted = our_logits("adapter")
    slm("convert", "llama", "moved.safetensors", "--tokenizer=bytes")
    shutil.rmtree("llama")
    assert "--base" in slm("generate", "--ckpt=adapter", status=1).err
    assert close(our_logits("adapter", base="moved.safetensors"), wanted)
    for command in (
        ("generate", "--max-new-tokens=2", "--ckpt"),
        ("inspect-ckpt", "--verify"),
        ("count-params",),
    ):
        slm(*command, "adapter", "--base=moved.safetensors")
    assert "not an adapter" in slm("generate", "--ckpt=moved.safetensors", "--base=adapter", status=2).err


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        ({}, {"peft_type": "IA3"}, "the method IA3"),
        ({}, {"init_lora_weights": "pissa"}, "changes the base"),
        ({}, {"layer_replication": [[0, 2], [0, 2]]}, "layer_replication"),
        ({}, {"lora_alpha": "much"}, "adapter_config.json"),
        ({}, {"base_model_name_or_path": "adapter"}, "an adapter too"),
        ({}, {"base_model_name_or_path": None}, "names no base"),
        ({f"{UP}.lora_B.weight": torch.ones(95, 2)}, {}, "does not fit.*up_proj"),
        ({"model.layers.2.mlp.up_proj.lora_A.weight": torch.ones(2, 64)}, {}, "does not fit.*layers.2"),
        ({f"{UP}.lora_B.weight": torch.full((96, 2), torch.nan)}, {}, "NaN"),
    ],
)
def test_an_adapter_that_would_be_merged_wrongly_is_refused(llama, tensors, config, message):
    write_adapter(llama[1] | tensors, **config)
    with pytest.raises(SlmError, match=message):
        slm_cli.load("adapter", tokenizer="bytes")


def test_convert_overwrites_neither_an_adapter_nor_its_base(slm, llama):
    for target in ("adapter", "llama"):
        assert "would be lost" in slm("convert", "adapter", target, "--force", status=1).err
    assert "not the save of a LoRA run" in slm("convert", "llama", "out", "--to=peft", status=1).err
    assert not Path("out").exists()


def test_a_run_starts_from_an_adapter_on_another_base(slm):
    write_tuning_project()
    tune("chat", "train.lora_rank=2", "train.steps=2", "train.lr=0.01")
    slm("convert", "run", "adapter", "--to=peft")
    Path("base.safetensors").rename("moved.safetensors")
    Path("run").rename("lora")
    command = ("train", "chat", "--init-from=adapter", "--data=chat.jsonl", "--set=train.steps=1")
    assert "--base" in slm(*command, status=1).err
    slm(*command, "--base=moved.safetensors", "--set=train.lr=1e-9", "--set=train.precision=fp32")
    assert close(our_logits("runs/chat"), our_logits("lora"))
