import argparse
import json
import math
import os
import subprocess
import sys
import zipfile
from collections import OrderedDict
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from slm_cli.checkpoint import convert
from slm_cli.checkpoint.families.minigpt import WORDS
from slm_cli.checkpoint.native import load_native, save_native
from slm_cli.checkpoint.open import open_checkpoint
from slm_cli.errors import SlmError
from slm_cli.text.vocabularies import word_tokenizer
from tests.checkpoint.foreign import foreign, native_file, our_logits, saved, stock


class Custom:
    lr = 0.1


def network():
    model = torch.nn.Sequential(torch.nn.Embedding(5, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 5))
    model[2].weight = model[0].weight
    return model


def wrapped(model):
    return torch.nn.ModuleDict({"module": torch.nn.ModuleDict({"_orig_mod": model})}).state_dict()


@pytest.mark.parametrize(
    ("name", "total"),
    [("smolgpt", 98_511_616), ("cyberslm", 33_531_264), ("minigpt", 520), ("gpt2", 124_439_808)],
)
def test_count_presets(slm, name, total):
    counted = json.loads(slm("count-params", name, "--json").out)
    assert counted["total"] == counted["trainable"] == sum(counted["components"].values()) == total
    slm("count-params", name, "--max", total)
    assert "1 more than" in slm("count-params", name, "--max", total - 1, status=1).err


def test_count_recipes_settings_and_mistakes(slm, tmp_path):
    (recipe := tmp_path / "r.toml").write_text(
        '[model]\npreset = "minigpt"\ntied = true\n[tokenizer]\nkind = "bytes"'
    )
    assert json.loads(slm("count-params", recipe, "--json").out)["total"] == 500 + 252 * 4
    from_model = ("--set", f"tokenizer.path={native_file(tmp_path / 'model.safetensors')}")
    assert json.loads(slm("count-params", recipe, *from_model, "--json").out)["total"] == 500 + 252 * 4
    assert "500" in slm("count-params", "minigpt", "--set", "model.tied=true").out
    assert "Did you mean smolgpt?" in slm("count-params", "smallgpt", status=1).err
    assert "--max" in slm("count-params", "gpt2", "--max", "lots", status=2).err


def test_buffers_are_not_counted_as_parameters(slm, tmp_path):
    """Pythia-70m's tensors, as transformers 4.24 saved them: with masks and RoPE tables."""
    config = transformers.GPTNeoXConfig(
        vocab_size=50304, hidden_size=512, intermediate_size=2048, num_hidden_layers=6, num_attention_heads=8
    )
    with torch.device("meta"):
        shapes = {name: p.shape for name, p in transformers.GPTNeoXForCausalLM(config).named_parameters()}
    for layer in range(6):
        buffers = {"bias": (1, 1, 2048, 2048), "masked_bias": (), "rotary_emb.inv_freq": (8,)}
        shapes |= {f"gpt_neox.layers.{layer}.attention.{name}": shape for name, shape in buffers.items()}
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "F16", "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)  # sparse, since counting reads no weights
    config.save_pretrained(tmp_path)
    assert json.loads(slm("count-params", tmp_path, "--json").out)["total"] == 70_426_624


def test_inspect_an_unknown_architecture(slm, tmp_path):
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.arange(3)).sum().backward()
    optimizer.step()
    entries = {"net": wrapped(model), "optimizer": optimizer.state_dict(), "step": 4, "val_loss": 0.5}
    path = saved(tmp_path / "a.pt", entries | {"hook": Custom()})
    report = json.loads(slm("inspect-ckpt", path, "--json", "--tensors").out)
    assert (report["architecture"], report["step"], report["losses"]) == (None, 4, {"val_loss": 0.5})
    assert report["prefixes"] == ["module.", "_orig_mod."] and len(report["tied"]) == 1
    assert report["parameters"] == json.loads(slm("count-params", path, "--json").out)["total"] == 33
    assert report["optimizer"].startswith("12 tensors") and "does not know" in report["problems"][0]
    assert "Custom" in report["notes"][-1]
    assert report["tensors"][0]["std"] == pytest.approx(model[0].weight.std(correction=0).item())


def test_inspect_says_what_mends_a_file(slm, tmp_path):
    path = saved(tmp_path / "a.pt", foreign("nanogpt")[1])
    assert "--set model.n_head" in slm("inspect-ckpt", path).out
    mended = slm(
        "inspect-ckpt", path, "--set", "model.n_head=8", "--tokenizer", "bytes", "--verify", "--json"
    )
    assert json.loads(mended.out)["problems"] == []
    assert "Did you mean n_head?" in slm("inspect-ckpt", path, "--set", "model.n_haed=8", status=1).err


def test_names_are_shown_as_text(slm, tmp_path):
    path = saved(tmp_path / "a.pt", {"[red]\x1b[2Jx": torch.ones(1)})
    shown = slm("inspect-ckpt", path, "--tensors").out + slm("count-params", path).out
    assert "\x1b" not in shown and shown.count("[red]\\x1b[2Jx") == 3


@pytest.mark.parametrize("value", [float("nan"), float("-inf")])
def test_poisoned_weights_are_named_and_refused(slm, tmp_path, value):
    entries, state, _ = foreign("smolgpt")
    state[name := "blocks.1.attn.v_proj.weight"][2, 3] = value
    path = saved(tmp_path / "a.pt", entries)
    assert (
        name
        in json.loads(slm("inspect-ckpt", path, "--verify", "--tensors", "--json", status=1).out)["problems"][
            0
        ]
    )
    for ending in ("", ".gguf", ".safetensors"):
        assert name in slm("convert", path, tmp_path / f"b{ending}", "--tokenizer", "bytes", status=1).err
    assert (
        name
        in slm(
            "generate",
            "--ckpt",
            path,
            "--tokenizer",
            "bytes",
            "--backend",
            "torch",
            "--prompt",
            "a",
            status=1,
        ).err
    )
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("ending", ["", ".gguf", ".safetensors"])
def test_values_that_overflow_fp16(slm, tmp_path, ending):
    entries, state, _ = foreign("smolgpt")
    state["blocks.0.ffn.c_fc.weight"][0, 0] = 70_000
    path = saved(tmp_path / "a.pt", entries)
    assert "c_fc" in slm("inspect-ckpt", path, "--verify").out
    command = ("convert", path, tmp_path / f"b{ending}", "--tokenizer", "bytes", "--dtype")
    assert "too large for float16" in slm(*command, "fp16", status=1).err
    slm(*command, "bf16")


def test_values_that_overflow_the_scales_of_q8_0(slm, tmp_path):
    entries, state, _ = foreign("smolgpt")
    state["blocks.0.ffn.c_fc.weight"][0, 0] = 70_000 * 127
    command = ("convert", saved(tmp_path / "a.pt", entries), tmp_path / "b.gguf", "--tokenizer", "bytes")
    assert "too large" in slm(*command, "--dtype", "q8_0", status=1).err


@pytest.mark.parametrize("options", [{}, {"_use_new_zipfile_serialization": False}], ids=str)
def test_pt_to_pt_changes_only_the_prefixes(slm, tmp_path, options):
    model = network()
    others = {
        "args": argparse.Namespace(out=Path("a/b"), dtype=torch.bfloat16, device=torch.device("cpu")),
        "plain": [1, (2.5, None), {"x"}, b"\xff", torch.Size([2]), OrderedDict(a=np.float32(2))],
        "module.note": "not a tensor",
    }
    random_state = np.random.RandomState(1).get_state()
    entries = {"model": wrapped(model), "ema": [wrapped(model)], "rng": random_state, **others}
    slm("convert", saved(tmp_path / "a.pt", entries, **options), tmp_path / "b.pt")
    copy = torch.load(tmp_path / "b.pt", weights_only=False)
    assert list(copy) == list(entries) and {key: copy[key] for key in others} == others
    np.testing.assert_equal(copy["rng"], random_state)
    for state in (copy["model"], *copy["ema"]):
        torch.testing.assert_close(state, model.state_dict(), rtol=0, atol=0)
        assert state._metadata == model.state_dict()._metadata
    assert copy["model"]["0.weight"].data_ptr() == copy["model"]["2.weight"].data_ptr()


def test_pt_to_pt_from_a_compressed_zip_with_older_and_foreign_names(slm, tmp_path):
    entries = {"model": wrapped(network()), "out": PureWindowsPath("a/b"), "rng": np.arange(3)}
    with (
        zipfile.ZipFile(saved(tmp_path / "a.pt", entries)) as old,
        zipfile.ZipFile(tmp_path / "b.pt", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(
                name, old.read(name).replace(b"PureWindows", b"Windows").replace(b"._core", b".core")
            )
    slm("convert", tmp_path / "b.pt", tmp_path / "c.pt")
    copy = torch.load(tmp_path / "c.pt", weights_only=False)
    assert (copy["out"].parts, copy["rng"].tolist()) == (("a", "b"), [0, 1, 2])


def test_a_newer_pickle_protocol_is_copied_only_with_weights_only(slm, tmp_path):
    entries, _, logits = foreign("llama2c")
    path, copy = saved(tmp_path / "a.pt", entries, pickle_protocol=5), tmp_path / "b.pt"
    assert "--weights-only" in slm("convert", path, copy, status=1).err
    slm("convert", path, copy, "--weights-only")
    np.testing.assert_allclose(our_logits(copy), logits, atol=1e-4)


def test_an_unsafe_entry_is_refused_unless_weights_only(slm, tmp_path):
    entries, _, logits = foreign("cyberslm")
    path, copy = saved(tmp_path / "a.pt", entries | {"extra": {"hook": Custom()}}), tmp_path / "b.pt"
    assert "extra.hook" in slm("convert", path, copy, status=1).err and not copy.exists()
    assert "rng_state, extra" in slm("convert", path, copy, "--weights-only").err
    assert set(torch.load(copy, weights_only=True)) == {"model_state", "config", "step"}
    np.testing.assert_allclose(our_logits(copy), logits, atol=1e-4)


def test_any_state_dict_goes_to_safetensors_and_back(slm, tmp_path):
    model = network()
    slm("convert", saved(tmp_path / "a.pt", wrapped(model)), tmp_path / "b.safetensors")
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "b.safetensors"), model.state_dict())
    for source in ("a.pt", "b.safetensors"):
        slm("convert", tmp_path / source, tmp_path / "c.pt", "--dtype", "bf16", "--force")
        torch.testing.assert_close(torch.load(tmp_path / "c.pt"), network_in_bf16(model), rtol=0, atol=0)


def network_in_bf16(model):
    return {name: t.bfloat16() if t.is_floating_point() else t for name, t in model.state_dict().items()}


def test_our_checkpoint_stays_whole_in_every_container(slm, tmp_path, trained):
    source = native_file(tmp_path / "a.safetensors", tokenizer=trained)
    slm("convert", source, tmp_path / "b.pt")
    torch.load(tmp_path / "b.pt", weights_only=True)
    slm("convert", tmp_path / "b.pt", tmp_path / "c.safetensors")
    assert (tmp_path / "c.safetensors").read_bytes() == source.read_bytes()


def test_a_foreign_config_survives_safetensors(slm, tmp_path):
    entries, _, logits = foreign("llama2c")
    slm("convert", saved(tmp_path / "a.pt", entries), tmp_path / "b.safetensors")
    np.testing.assert_allclose(our_logits(tmp_path / "b.safetensors"), logits, atol=1e-4)
    assert open_checkpoint(tmp_path / "b.safetensors", tokenizer="bytes").tokenizer.kind == "bytes"


@pytest.mark.parametrize("name", ["smolgpt", "cyberslm"])
def test_original_layouts_come_back_as_they_were(slm, tmp_path, name):
    entries, state, _ = foreign(name)
    slm("convert", saved(tmp_path / "a.pt", entries), tmp_path / "b.safetensors", "--tokenizer", "bytes")
    slm("convert", tmp_path / "b.safetensors", tmp_path / "c.pt", "--to", name)
    written = torch.load(tmp_path / "c.pt", weights_only=True)
    torch.testing.assert_close(written[next(iter(entries))], state, rtol=0, atol=0)
    assert entries["config"].items() <= written["config"].items()
    assert open_checkpoint(tmp_path / "c.pt").tokenizer.kind == "bytes"


def test_to_minigpt_takes_only_what_its_loader_opens(slm, tmp_path):
    sizes = {"n_embd": 4, "n_head": 2, "block_size": 2, "tied": True}
    source = native_file(tmp_path / "a.safetensors", "minigpt", word_tokenizer(WORDS), **sizes)
    slm("convert", source, tmp_path / "b.pt", "--to", "minigpt")
    assert torch.load(tmp_path / "b.pt")["model_state"]["blocks.1.attention.causal_mask"].tolist() == [
        [[[1, 0], [1, 1]]]
    ]
    np.testing.assert_allclose(our_logits(tmp_path / "b.pt", [4, 1]), our_logits(source, [4, 1]), atol=1e-6)
    larger = native_file(tmp_path / "c.safetensors", "minigpt")
    assert "n_embd is 64" in slm("convert", larger, tmp_path / "d.pt", "--to", "minigpt", status=1).err
    assert "norm is layer" in slm("convert", larger, tmp_path / "d.pt", "--to", "smolgpt", status=1).err


def test_nothing_is_replaced_without_force(slm, tmp_path):
    source = native_file(tmp_path / "a.safetensors")
    (folder := tmp_path / "model-v1.5").mkdir()
    (notes := folder / "notes.pt").write_text("mine")
    for target in (folder, notes):
        assert "--force" in slm("convert", source, target, status=1).err
    slm("convert", source, folder, "--force")
    assert notes.read_text() == "mine" and len(list(folder.iterdir())) == 6
    slm("convert", source, source, "--dtype", "bf16", "--force")
    assert open_checkpoint(source).weights["embed.weight"].dtype.name == "bfloat16"


@pytest.mark.parametrize("moves", range(5))
def test_replacing_a_folder_never_mixes_two_models(slm, tmp_path, monkeypatch, moves):
    source, folder = (
        native_file(tmp_path / "a.safetensors", "cyberslm", n_kv_head=2, ffn_dim=96),
        tmp_path / "hf",
    )
    stock("llama").save_pretrained(folder, max_shard_size="100KB")
    (folder / "added_tokens.json").write_text("{}")
    left, replace = iter(range(moves)), Path.replace

    def interrupted(file, target):
        if target.parent == folder and file.is_file() and next(left, None) is None:
            raise OSError("interrupted")
        return replace(file, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", interrupted)
        slm("convert", source, folder, "--force", status=1)
    with pytest.raises(SlmError, match="holds no checkpoint"):
        open_checkpoint(folder)
    slm("convert", source, folder, "--force")
    assert len(list(folder.iterdir())) == 5
    np.testing.assert_allclose(our_logits(folder), our_logits(source), atol=1e-5)


def test_a_run_folder_is_no_place_for_an_export(slm, tmp_path):
    native_file(tmp_path / "best.safetensors")
    assert "run folder" in slm("convert", tmp_path, tmp_path, "--force", status=1).err


def resumable(path):
    model = load_native(native_file(path))
    save_native(path, model.config, dict(model.weights), model.tokenizer, state={"moment": np.ones(2)})
    return path


@pytest.mark.parametrize(
    "dst",
    ["r/latest.safetensors", "r/best.safetensors", "r/previous.safetensors", "link/latest.safetensors",
     "alias.safetensors"],
)  # fmt: skip
def test_the_saves_of_a_run_are_never_replaced(slm, tmp_path, dst):
    (run := tmp_path / "r").mkdir()
    (run / ".slm-run").write_text("saved\n")
    before = resumable(latest := run / "latest.safetensors").read_bytes()
    (tmp_path / "link").symlink_to(run)
    (tmp_path / "alias.safetensors").symlink_to(latest)
    assert "saves of the run" in slm("convert", latest, tmp_path / dst, "--force", status=1).err
    assert latest.read_bytes() == before and len(list(run.iterdir())) == 2
    slm("convert", run, run / "model.safetensors")


def test_converting_in_place_never_loses_optimizer_state(slm, tmp_path):
    path = resumable(tmp_path / "copy.safetensors")
    assert "optimizer state" in slm("convert", path, path, "--force", status=1).err
    assert load_native(path).state
    path = saved(
        tmp_path / "a.pt", foreign("smolgpt")[0] | {"optimizer": {"state": {0: {"m": torch.ones(2)}}}}
    )
    assert "optimizer state" in slm("convert", path, path, "--force", "--to", "slm", status=1).err
    slm("convert", path, path, "--force")
    assert "optimizer" in torch.load(path)


@pytest.mark.parametrize("shard_size", ["50KB", "1GB"])
def test_a_folder_s_own_weights_are_no_place_for_an_export(slm, tmp_path, shard_size):
    stock("llama").save_pretrained(tmp_path, max_shard_size=shard_size)
    file = max(tmp_path.glob("*.safetensors"))
    assert "part of the model" in slm("convert", tmp_path, file, "--force", status=1).err
    open_checkpoint(tmp_path)


KILLED = """
import os, sys
from pathlib import Path
from slm_cli.files import atomic
with atomic(Path(sys.argv[1])) as draft:
    draft.write_bytes(bytes(1000))
    os._exit(9)
"""


@pytest.mark.skipif(not hasattr(os, "waitid"), reason="needs waitid")
@pytest.mark.parametrize("killed", ["hf", "other.gguf", "hf/.slm-new-model"])
def test_what_a_killed_convert_left_is_cleared_by_the_next(slm, tmp_path, killed):
    source = native_file(tmp_path / "a.safetensors")
    with subprocess.Popen([sys.executable, "-c", KILLED, tmp_path / killed]) as writer:
        os.waitid(os.P_PID, writer.pid, os.WEXITED | os.WNOWAIT)  # a zombie, as in a container with no init
        assert list(tmp_path.rglob(".slm-partial-*"))
        slm("convert", source, tmp_path / "hf")
    assert not list(tmp_path.rglob(".*"))


@pytest.mark.parametrize(
    "wrong", [["b.onnx"], ["b.pt", "--to", "gguf"], ["b.pt", "--dtype", "q8_0"]], ids=str
)
def test_wrong_usage(slm, tmp_path, wrong):
    assert wrong[0] in slm("convert", tmp_path / "a.pt", *wrong, status=2).err


def test_an_empty_name_is_not_the_working_directory(slm):
    assert "empty" in slm("inspect-ckpt", "", status=2).err


def test_output_that_reads_back_wrong_is_not_kept(slm, tmp_path, monkeypatch):
    source, write = native_file(tmp_path / "a.safetensors"), convert.write_native

    def swapping(path, description, tensors):
        write(path, description, tensors | {"final_norm.weight": tensors["blocks.0.ffn_norm.weight"]})

    monkeypatch.setattr(convert, "write_native", swapping)
    assert "did not read back" in slm("convert", source, tmp_path / "b.safetensors", status=1).err
    assert list(tmp_path.iterdir()) == [source]


def test_reading_never_imports_torch(tmp_path):
    path, source = saved(tmp_path / "a.pt", foreign("cyberslm")[0]), native_file(tmp_path / "b.safetensors")
    script = (
        "import sys; from slm_cli.cli.app import app\n"
        "for path in sys.argv[1:]:\n"
        "    for command in ('count-params', 'inspect-ckpt'): app([command, path], standalone_mode=False)\n"
        "assert not {'torch', 'datasets'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, path, source], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("smolgpt", {}, "smolgpt"),
        ("cyberslm", {"n_kv_head": 8}, "cyberslm"),
        ("cyberslm", {"n_kv_head": 2}, "llama"),  # as SmolLM2-135M
        ("cyberslm", {"n_kv_head": 8, "norm_eps": 1e-5}, "llama"),  # as SmolLM2-1.7B
        ("cyberslm", {"qkv_bias": True}, "qwen2"),
        ("cyberslm", {"qk_norm": True}, "qwen3"),
        ("gpt2", {"activation": "gelu", "norm_bias": False, "qkv_bias": False, "bias": False}, "nanogpt"),
    ],
)
def test_a_converted_model_is_not_named_after_a_preset_that_it_only_resembles(
    slm, tmp_path, name, changes, expected
):
    native_file(tmp_path / "model.safetensors", name, **changes)
    report = json.loads(slm("inspect-ckpt", tmp_path / "model.safetensors", "--json").out)
    assert report["architecture"] == expected
