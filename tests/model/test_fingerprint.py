"""Someone who changes the torch model gets the changed model's numbers."""

import functools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import slm_cli
from slm_cli.checkpoint.native import save_native
from slm_cli.decode.torch_backend import TorchBackend
from slm_cli.errors import SlmError
from slm_cli.model import cpu_ops, fingerprint, layers
from slm_cli.model.transformer import Transformer
from slm_cli.text.vocabularies import load_tokenizer
from tests.models import random_weights, small_config

CONFIG = small_config("smolgpt")
SOURCE = Path(layers.__file__).read_text("utf-8")
SDPA = F.scaled_dot_product_attention


def test_the_kernels_were_checked_against_this_model():
    assert not fingerprint.model_edits(), (
        "The torch model has changed. Make the same change in the kernels (decode/fused.py), the KV cache "
        "(decode/torch_backend.py) and model/cpu_ops.py, or see that none is needed. Then run "
        "`python -m slm_cli.model.fingerprint`, and the tests in tests/decode and tests/model, which compare "
        "each of those with the model."
    )


def edited(source):
    before, after = (fingerprint.digests(text, "layers").items() for text in (SOURCE, source))
    return {name for name, _ in before ^ after}


def test_only_what_can_change_the_arithmetic_counts():
    cosmetic = SOURCE.replace("Causal self-attention", "Attention").replace(
        "q, k, v = (", "q, k, v = (  # a\n"
    )
    assert cosmetic != SOURCE and not edited(cosmetic.replace("\n", "\r\n"))
    assert edited(SOURCE.replace("is_causal=mask is None", "is_causal=False")) == {"layers.Attention"}
    assert edited(SOURCE + "Attention.forward = print\n") == {"layers"}
    assert edited(SOURCE + "from mine import Norm\n") == {"layers.Norm"}


def test_digests_ignore_the_empty_fields_that_a_later_python_adds(monkeypatch):
    before = fingerprint.digests(SOURCE, "layers")
    function = fingerprint.ast.FunctionDef
    monkeypatch.setattr(function, "_fields", (*function._fields, "novelty"))
    monkeypatch.setattr(function, "novelty", [], raising=False)
    assert fingerprint.digests(SOURCE, "layers") == before


@pytest.fixture
def ckpt(tmp_path):
    save_native(tmp_path / "m.safetensors", CONFIG, random_weights(CONFIG), load_tokenizer("bytes"))
    return tmp_path / "m.safetensors"


@functools.wraps(SDPA)
def sharper_attention(q, *args, **options):
    return SDPA(3 * q, *args, **options)


def token_shift(forward):
    """Mixes each position with the one before it, which no KV cache remembers."""
    return lambda self, x, *rest: forward(self, x + F.pad(x, (0, 0, 1, -1)), *rest)


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "keeps_cache"),
    [
        (layers, "apply_rope", lambda x, cos, sin: x, False),
        (F, "embedding", lambda ids, table: 2 * table[ids], False),
        (
            layers,
            "F",
            SimpleNamespace(**vars(F) | {"scaled_dot_product_attention": sharper_attention}),
            False,
        ),
        (F, "scaled_dot_product_attention", sharper_attention, False),
        (layers.Attention, "forward", token_shift(layers.Attention.forward), False),
        (layers.FeedForward, "forward", token_shift(layers.FeedForward.forward), False),
        (layers.FeedForward, "forward", lambda self, x: self.down(self.up(x).tanh()), True),
    ],
)
def test_a_monkeypatched_model_is_the_one_that_runs(ckpt, monkeypatch, owner, name, replacement, keeps_cache):
    options = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True, "logprobs": True}
    [unedited] = slm_cli.load(ckpt, device="cpu").generate("Hello", **options)
    monkeypatch.setattr(owner, name, replacement)
    model = slm_cli.load(ckpt, device="cpu")
    assert type(model.engine.backend) is TorchBackend and model.engine.backend.uses_cache == keeps_cache
    _, done = model.generate("Hello", num_samples=2, **options)
    ids = torch.tensor([done.prompt_ids + done.token_ids])
    logits = Transformer.from_weights(CONFIG, random_weights(CONFIG))(ids).logits[0, 4:-1]  # as in training
    expected = -F.cross_entropy(logits, ids[0, 5:], reduction="none")
    assert done.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    assert done.logprobs != pytest.approx(unedited.logprobs, abs=1e-2)
    with pytest.raises(SlmError, match="has been edited"):
        slm_cli.load(ckpt, quantize="int8")


def test_an_edit_that_only_cpu_training_would_run_is_reported_and_not_run(monkeypatch, caplog):
    monkeypatch.setattr(cpu_ops, "_probabilities", lambda *_: 1 / 0)
    Transformer(CONFIG)(torch.tensor([[1, 2]]))
    assert "edit model/layers.py" in caplog.text and not fingerprint.model_edits()


def test_attention_weights_say_that_they_miss_an_edit(monkeypatch, caplog):
    monkeypatch.setattr(F, "scaled_dot_product_attention", sharper_attention)
    Transformer(CONFIG).attention_weights(torch.tensor([[1, 2]]))
    assert "standard attention" in caplog.text


EXPERIMENT = """
import json, torch, slm_cli
from slm_cli.checkpoint.native import save_native
from slm_cli.data.prepare import prepare
from slm_cli.data.sources import Source
from slm_cli.evaluate.text import evaluate_text
from slm_cli.model.transformer import Transformer
from slm_cli.text.vocabularies import load_tokenizer
from tests.models import random_weights, small_config
from pathlib import Path
from types import SimpleNamespace
config, text = small_config("smolgpt", activation="mish"), "An experiment with mish"
save_native(Path("m.safetensors"), config, random_weights(config), load_tokenizer("bytes"))
Path("t.txt").write_text(text)
model, ids = slm_cli.load("m.safetensors", device="cpu"), torch.tensor([list(text.encode())])
trained = Transformer.from_weights(config, random_weights(config))(ids[:, :-1], ids[:, 1:]).loss
trained.backward()
scored = evaluate_text(model.engine, [prepare(Source("t.txt"), model.tokenizer)]).loss
[done] = model.generate("a", max_new_tokens=3, ignore_eos=True)
print(json.dumps([trained.item(), scored, len(done.token_ids)]))
"""


def test_a_copy_with_a_new_activation_and_edited_attention_trains_scores_and_generates(tmp_path):
    root = Path(slm_cli.__file__).parent
    package = shutil.copytree(root, tmp_path / "slm_cli")
    config = package / "arch/config.py"
    config.write_text(config.read_text("utf-8").replace('"relu2", ', '"relu2", "mish", '), "utf-8")
    branch = '        elif self.activation == "gelu":\n'
    source = SOURCE.replace(branch, branch.replace("gelu", "mish") + "            x = F.mish(x)\n" + branch)
    (package / "model/layers.py").write_text(source.replace("attention(q, k", "attention(3 * q, k"), "utf-8")
    env = os.environ | {"PYTHONPATH": str(root.parent)}
    done = subprocess.run(
        [sys.executable, "-c", EXPERIMENT], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert "Using the torch back end" in done.stderr and done.returncode == 0, done.stderr
    trained, scored, generated = json.loads(done.stdout)
    assert (scored, generated) == (pytest.approx(trained, abs=1e-5), 3)
