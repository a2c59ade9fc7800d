import argparse
import dataclasses
import json
import os
import pickle
import re
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import tokenizers
import torch

from slm_cli.arch.tensors import tensor_table
from slm_cli.arch.zoo import PRESETS
from slm_cli.checkpoint.families import minigpt
from slm_cli.checkpoint.open import open_checkpoint
from slm_cli.errors import SlmError
from slm_cli.text.templates import CYBERSLM_TEMPLATE
from tests.checkpoint.foreign import MAKERS, foreign, our_logits, saved, stock, stock_logits
from tests.text.conftest import hub_file


@dataclasses.dataclass
class Settings:
    n_head: int = 8


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def close(got, expected):
    np.testing.assert_allclose(got, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.parametrize(
    "options", [{}, {"_use_new_zipfile_serialization": False}, {"pickle_protocol": 4}], ids=str
)
def test_each_family_computes_what_transformers_does(tmp_path, name, options):
    entries, _, logits = foreign(name)
    close(our_logits(saved(tmp_path / "any name.CKPT", entries, **options)), logits)


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.parametrize("prefix", ["module._orig_mod.", "_orig_mod.module.module.", "net._orig_mod.model."])
def test_wrappers_and_lightning(tmp_path, name, prefix):
    entries, state, logits = foreign(name)
    lightning = {
        "state_dict": {prefix + key.replace(".1.", ".1._orig_mod."): value for key, value in state.items()},
        "hyper_parameters": {"lr": 0.1, "arch": argparse.Namespace(**list(entries.values())[1])},
        "global_step": 12,
    }
    path = saved(tmp_path / "last.ckpt", lightning)
    close(our_logits(path), logits)
    assert open_checkpoint(path).step == 12


def test_names_that_collide_without_prefixes(tmp_path):
    entries, state, _ = foreign("smolgpt")
    state["module.norm_f.weight"] = torch.zeros(64)
    with pytest.raises(SlmError, match=r"collide as norm_f\.weight"):
        open_checkpoint(saved(tmp_path / "a.pt", entries))


@pytest.mark.parametrize("family", MAKERS)
def test_every_missing_extra_or_misshapen_tensor_is_named(tmp_path, family):
    entries, state, _ = foreign(family)
    key = next(iter(entries))
    for name in [name for name in state if not name.endswith(("head.weight", "output.weight", "attn.bias"))]:
        without = {other: tensor for other, tensor in state.items() if other != name}
        misshapen = state | {name: state[name][..., :-1]}
        for changed in (without, misshapen, state | {name + "_extra": state[name]}):
            with pytest.raises(SlmError, match=re.escape(name)):
                open_checkpoint(saved(tmp_path / "a.pt", entries | {key: changed}))


def test_objects_beside_the_weights_are_never_run(tmp_path):
    entries, _, logits = foreign("nanogpt")
    entries |= {"model_args": Settings(), "out": Path("a"), "trap": RunsCode(tmp_path / "ran")}
    entries |= {"val_loss": np.float64(1.25), "args": argparse.Namespace(dtype=torch.float16)}
    path = saved(tmp_path / "a.pt", entries)
    close(our_logits(path), logits)
    assert open_checkpoint(path).info == {"val_loss": 1.25, "best_val_loss": 2.5}
    assert not (tmp_path / "ran").exists()


def test_cuda_storages_in_a_recompressed_zip(tmp_path):
    entries, _, logits = foreign("llama2c")
    with (
        zipfile.ZipFile(saved(tmp_path / "cpu.pt", entries)) as old,
        zipfile.ZipFile(tmp_path / "cuda.pt", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        assert b"\x03\0\0\0cpu" in old.read("cpu/data.pkl")
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"\x03\0\0\0cpu", b"\x06\0\0\0cuda:0"))
    close(our_logits(tmp_path / "cuda.pt"), logits)


def test_a_flipped_bit_in_a_torch_file(tmp_path):
    path = saved(tmp_path / "a.pt", foreign("smolgpt")[0])
    data = bytearray(path.read_bytes())
    data[30_000] ^= 1
    path.write_bytes(data)
    with pytest.raises(SlmError, match="CRC"):
        open_checkpoint(path)


@pytest.mark.parametrize(
    ("content", "what"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "HTML page"),
        (b"PK\x03\x04" + bytes(100), "truncated"),
        ((10**12).to_bytes(8, "little") + b"{}", "longer than the file"),
        (struct.pack("<7i", 288, 768, 6, 6, 6, 32000, 256) + bytes(400), "llama2.c's run.c"),
        (struct.pack("<7i", 64, 172, 5, 8, 4, -512, 512) + bytes(400), "llama2.c's run.c"),
        (struct.pack("<Ii", 0x616B3432, 2) + bytes(400), "llama2.c's run.c"),
        (b"GGUF\x03\0\0\0", "GGUF"),
        (pickle.dumps({"a": 1}), "plain pickle"),
        (b"Once upon a time", "not a checkpoint"),
    ],
)
def test_files_that_are_something_else(slm, tmp_path, content, what):
    (path := tmp_path / "model.safetensors").write_bytes(content)
    for command in (["inspect-ckpt", path], ["count-params", path], ["convert", path, tmp_path / "b.pt"]):
        error = slm(*command, status=1).err
        assert what in error and str(path) in error


def test_a_whole_pickled_model_and_strangers_are_refused_by_name(tmp_path):
    with pytest.raises(SlmError, match=r"state_dict\(\)"):
        open_checkpoint(saved(tmp_path / "a.pt", torch.nn.Linear(2, 2)))
    with pytest.raises(SlmError, match=r"not plain: b \(.*sparse"):
        open_checkpoint(saved(tmp_path / "c.pt", {"a": torch.ones(2), "b": torch.eye(2).to_sparse()}))
    with pytest.raises(SlmError, match="nanochat"):
        open_checkpoint(saved(tmp_path / "b.pt", {"transformer.h.0.attn.c_q.weight": torch.ones(2, 2)}))


@pytest.mark.parametrize("name", ["smolgpt", "llama2c"])
@pytest.mark.parametrize(
    "change", [{"rope_scaling": {"type": "linear"}}, {"sliding_window": 8}, {"activation": "relu"}], ids=str
)
def test_a_fork_that_computes_another_function_is_refused_by_name(tmp_path, name, change):
    entries, _, logits = foreign(name)
    key, activation = ("config", "ReLU2") if name == "smolgpt" else ("model_args", "silu")
    with pytest.raises(SlmError, match=next(iter(change))):
        open_checkpoint(saved(tmp_path / "a.pt", entries | {key: entries[key] | change}))
    same = {"rope_scaling": None, "sliding_window": None, "activation": activation}
    close(our_logits(saved(tmp_path / "b.pt", entries | {key: entries[key] | same})), logits)


@dataclasses.dataclass(slots=True)
class Slotted:
    rope_base: float = 500
    block_size: int = 48


def test_weights_are_found_in_a_tuple_and_beside_their_moving_average(slm, tmp_path):
    entries, state, logits = foreign("smolgpt")
    averaged = {name: 2 * tensor for name, tensor in state.items()}
    close(our_logits(saved(tmp_path / "a.pt", {"ema_model": averaged, "gpt": state, "c": Slotted()})), logits)
    wrapped = {f"module.{name}": tensor for name, tensor in state.items()}
    close(our_logits(saved(tmp_path / "b.pt", (wrapped, entries["config"], 3))), logits)
    slm("convert", tmp_path / "b.pt", tmp_path / "c.pt")
    copied, *others = torch.load(tmp_path / "c.pt")
    assert copied.keys() == state.keys() and others == [entries["config"], 3]


def test_unaligned_tensors_are_not_copied(tmp_path):
    (model := stock("gpt2")).save_pretrained(tmp_path)
    data = (file := tmp_path / "model.safetensors").read_bytes()
    length = int.from_bytes(data[:8], "little")
    file.write_bytes((length + 1).to_bytes(8, "little") + data[8 : 8 + length] + b" " + data[8 + length :])
    assert not open_checkpoint(tmp_path).weights["embed.weight"].flags.aligned  # as in GPT-2's own file
    close(our_logits(tmp_path), stock_logits(model))


def test_the_folder_above_a_relative_path(tmp_path, monkeypatch):
    (inner := tmp_path / "out" / "logs").mkdir(parents=True)
    saved(tmp_path / "out" / "ckpt.pt", foreign("nanogpt")[0])
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"itos": {n: chr(n) for n in range(257)}}))
    monkeypatch.chdir(inner)
    assert open_checkpoint("../ckpt.pt").tokenizer.kind == "chars"


def test_a_bare_state_dict_needs_its_settings(tmp_path):
    _, state, logits = foreign("smolgpt")
    path = saved(tmp_path / "bare.pt", state)
    other_model = {"architectures": ["LlamaForCausalLM"], "rope_theta": 1, "block_size": 1}
    (tmp_path / "config.json").write_text(json.dumps(other_model))
    with pytest.raises(SlmError, match=r"--set model.rope_theta=\.\.\. --set model.block_size"):
        open_checkpoint(path)
    close(our_logits(path, settings={"rope_theta": "500", "block_size": "48"}), logits)
    (tmp_path / "bare.json").write_text('\ufeff{"model": {"rope_theta": 500, "block_size": 48}}', "utf-8")
    close(our_logits(path), logits)
    with pytest.raises(SlmError, match=r"--set model\.n_head"):
        open_checkpoint(saved(tmp_path / "nano.pt", foreign("nanogpt")[1]))


def test_a_bare_state_dict_with_a_presets_shapes(tmp_path, caplog):
    caplog.set_level("INFO")
    state = {
        name: torch.randn([{257: 5, 48: 2, 64: 4, 192: 12, 256: 16}[size] for size in tensor.shape])
        for name, tensor in foreign("minigpt")[1].items()
    }
    checkpoint = open_checkpoint(saved(tmp_path / "a.pt", state))
    assert checkpoint.config == PRESETS["minigpt"] and "minigpt preset" in caplog.text
    assert list(checkpoint.weights) == list(tensor_table(checkpoint.config))


def test_safetensors_that_kept_the_head_and_dropped_the_embedding(tmp_path):
    entries, state, logits = foreign("smolgpt")
    del state["token_emb.weight"]
    safetensors.torch.save_file(state, tmp_path / "a.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(entries["config"]))
    close(our_logits(tmp_path), logits)


def test_a_cyberslm_fine_tuning_folder(tmp_path, cyberslm):
    _, state, _ = foreign("cyberslm")
    state["embedding.weight"] = state["lm_head.weight"] = torch.randn(cyberslm.size, 64)
    saved(tmp_path / "best" / "model.pt", state)
    model = {"hidden_size": 64, "num_heads": 8, "ffn_size": 96, "max_seq_len": 40, "weight_tying": True}
    (tmp_path / "best/sft_config.json").write_text(json.dumps({"model": model, "data": {"max_seq_len": 9}}))
    (tmp_path / "best/meta.json").write_text('{"global_step": 9, "best_val_loss": Infinity}')
    (tmp_path / "tokenizer.model").write_bytes(cyberslm.data)
    checkpoint = open_checkpoint(tmp_path / "best")
    assert (checkpoint.config.block_size, checkpoint.config.rope_theta, checkpoint.step) == (40, 10000, 9)
    assert (checkpoint.tokenizer.bos_id, checkpoint.tokenizer.chat_template) == (2, CYBERSLM_TEMPLATE)


def test_nanogpt_finds_the_characters_of_its_data_set(tmp_path):
    path = saved(tmp_path / "out/ckpt.pt", foreign("nanogpt")[0] | {"config": {"dataset": "poems"}})
    with pytest.raises(SlmError, match="--tokenizer"):
        _ = open_checkpoint(path).tokenizer
    (meta := tmp_path / "data/poems/meta.pkl").parent.mkdir(parents=True)
    meta.write_bytes(pickle.dumps({"itos": dict(enumerate("abc"))}))
    assert open_checkpoint(path.parent).tokenizer.encode("cab") == [2, 0, 1]


def test_a_tokenizer_larger_than_the_model(tmp_path, cyberslm):
    (tmp_path / "big.model").write_bytes(cyberslm.data)
    path = saved(tmp_path / "a.pt", foreign("smolgpt")[0])
    with pytest.raises(SlmError, match="more tokens"):
        _ = open_checkpoint(path, tokenizer=str(tmp_path / "big.model")).tokenizer


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda entries: entries["schema"].update(version=2), "schema"),
        (lambda entries: entries.update(weight_policy={"token_embedding_lm_head": "tied"}), "weight_policy"),
        (lambda entries: entries["tokenizer"]["ordered_tokens"].reverse(), "SHA-256"),
        (lambda entries: entries["tokenizer"].update(extra=1), "exactly"),
        (
            lambda e: e["model_state"].update({"lm_head.weight": e["model_state"]["token_embedding.weight"]}),
            "one tensor",
        ),
    ],
)
def test_minigpt_promises_are_checked(tmp_path, change, cause):
    entries = foreign("minigpt")[0] | {"schema": dict(minigpt.SCHEMA), "weight_policy": minigpt.WEIGHT_POLICY}
    entries["tokenizer"] = minigpt.tokenizer_entry(minigpt.WORDS)
    assert entries["tokenizer"]["sha256"].startswith("38d630f4c589664c")
    assert open_checkpoint(saved(tmp_path / "a.pt", entries)).tokenizer.encode("猫 喜欢") == [4, 1]
    change(entries)
    with pytest.raises(SlmError, match=cause):
        open_checkpoint(saved(tmp_path / "b.pt", entries))


@pytest.mark.parametrize(
    ("model_type", "settings", "dtype", "shard"),
    [
        ("gpt2", {"n_inner": 40}, torch.float16, "1GB"),
        ("llama", {"tie_word_embeddings": False, "head_dim": 12}, torch.bfloat16, "20KB"),
        ("llama", {"attention_bias": True, "mlp_bias": True}, torch.float32, "1GB"),
        ("qwen3", {"head_dim": 16}, torch.float32, "50KB"),
    ],
)
def test_hugging_face_folders(tmp_path, model_type, settings, dtype, shard):
    model = stock(model_type, **settings)
    for parameter in model.parameters():  # `to` would round the RoPE table too
        parameter.data = parameter.data.to(dtype)
    model.save_pretrained(tmp_path, max_shard_size=shard)
    close(our_logits(tmp_path), stock_logits(model.float()))
    assert f"torch.{open_checkpoint(tmp_path).weights['embed.weight'].dtype}" == str(dtype)


def test_an_old_folder_of_gpt2_without_its_head(tmp_path):
    model = stock("gpt2")
    model.config.save_pretrained(tmp_path)
    state = model.transformer.state_dict() | {"h.0.attn.masked_bias": torch.tensor(-1e4)}
    saved(tmp_path / "pytorch_model.bin", state)
    close(our_logits(tmp_path), stock_logits(model))


def test_a_folder_with_only_vocab_and_merges(tmp_path, byte_level):
    stock("gpt2", vocab_size=byte_level.size).save_pretrained(tmp_path)
    tokenizers.Tokenizer.from_str(byte_level.data.decode()).model.save(str(tmp_path))
    tokenizer = open_checkpoint(tmp_path).tokenizer
    assert tokenizer.encode("def parse(é)") == byte_level.encode("def parse(é)") and tokenizer.eos_id == 0


def test_a_trainer_folder_opens_its_newest_whole_checkpoint(tmp_path):
    for step, layers in ((90, 1), (500, 2), (1000, 3)):
        stock("llama", num_hidden_layers=layers).save_pretrained(tmp_path / f"checkpoint-{step}")
    (tmp_path / "checkpoint-1500").mkdir()  # killed while it was being saved
    assert open_checkpoint(tmp_path).config.n_layer == 3


def test_a_folder_with_only_llama2c_s_export_says_what_that_is(tmp_path):
    (tmp_path / "model.bin").write_bytes(struct.pack("<7i", 288, 768, 6, 6, 6, 32000, 256) + bytes(400))
    with pytest.raises(SlmError, match=r"llama2\.c.*ckpt\.pt"):
        open_checkpoint(tmp_path)


def test_a_missing_shard(tmp_path):
    stock("llama").save_pretrained(tmp_path, max_shard_size="50KB")
    (shard := next(tmp_path.glob("model-00002*"))).unlink()
    with pytest.raises(SlmError, match=shard.name):
        open_checkpoint(tmp_path)


def edited_llama(folder, **changes):
    stock("llama").save_pretrained(folder)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "RoPE scaling.*dynamic"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "RoPE scaling.*llama3"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"sliding_window": 16}, "sliding window"),
        ({"model_type": "mixtral"}, "model_type 'mixtral'"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
    ],
)
def test_another_function_is_refused_by_name(tmp_path, changes, name):
    with pytest.raises(SlmError, match=name):
        open_checkpoint(edited_llama(tmp_path, **changes))


def test_a_trillion_parameters_are_counted_but_not_opened(slm, tmp_path):
    edited_llama(tmp_path, hidden_size=32768, intermediate_size=131072, num_hidden_layers=100)
    assert json.loads(slm("count-params", tmp_path, "--json").out)["total"] > 10**12
    with pytest.raises(SlmError, match="limit is 20B"):
        open_checkpoint(tmp_path)


@pytest.mark.hub
@pytest.mark.parametrize("repo", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_hub_models_give_transformers_greedy_tokens(slm, repo):
    import transformers

    hub_file(repo, "model.safetensors")
    prompt = "The capital of France is"
    options = ("--prompt", prompt, "--temperature", 0, "--max-new-tokens", 8, "--backend", "torch", "--json")
    ours = json.loads(slm("generate", "--ckpt", repo, "--device", "cpu", *options).out)
    folder = hub_file(repo, "config.json").parent
    ids = transformers.AutoTokenizer.from_pretrained(folder)(prompt).input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    greedy = stock_logits(model, ids + ours["token_ids"])[len(ids) - 1 : -1].argmax(-1).tolist()
    assert (ours["prompt_ids"], ours["token_ids"]) == (ids, greedy)
