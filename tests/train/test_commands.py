import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from slm_cli.checkpoint.native import load_native
from slm_cli.recipe import load_recipe
from slm_cli.train.run import train
from tests.data.hub_server import serving
from tests.runs import At, column, command, recipe, rows, run


def test_minigpt_learns_its_two_sentences(slm):
    slm("train", "minigpt")
    for prompt, word in (("我 喜欢", "AI"), ("猫 喜欢", "我")):
        options = ("--temperature=0", "--max-new-tokens=1", "--backend=torch", "--json")
        assert (
            json.loads(slm("generate", "--ckpt=runs/minigpt", "--prompt", prompt, *options).out)["text"]
            == f" {word}"
        )


@pytest.mark.parametrize("preset", ["smolgpt", "cyberslm", "gpt2"])
@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_every_preset_learns(here, preset, optimizer):
    seldom = ("train.eval_every=100", "train.save_every=100")
    run(f"model.preset={preset}", f"train.optimizer={optimizer}", "train.steps=100", *seldom)
    losses = column(here / "run", "val_loss")
    assert losses[0] > 5 > 2 > losses[-1]


def test_a_run_leaves_what_the_manual_says(here, slm):
    shown = slm(*command("train.steps=13"))
    assert all(word in shown.err for word in ("tokens/s", "MFU", "ETA", "loss by step"))
    assert "\x1b" not in shown.err
    names = {"best.safetensors", "latest.safetensors", "previous.safetensors", "metrics.jsonl"}
    names.add("recipe.toml")
    assert {path.name for path in (here / "run").glob("[!.]*")} == names
    written = [json.loads(line) for line in (here / "run/metrics.jsonl").read_text().splitlines()]
    common = {"step", "tokens", "seconds"}
    assert {frozenset(row.keys() - common) for row in written} == {
        frozenset({"val_loss"}),
        frozenset({"loss", "lr", "tokens_per_s"}),
    }
    assert [(row["step"], row["tokens"]) for row in written if "val_loss" in row] == [
        (step, 128 * step) for step in (0, 5, 10, 13)
    ]


def test_the_validation_loss_is_what_eval_reports(here, slm):
    run("data.val_fraction=0", "train.eval_tokens=1M")
    scored = json.loads(slm("eval", "--ckpt=run/latest.safetensors", "--data=corpus.txt", "--json").out)
    assert scored["loss"] == pytest.approx(column(here / "run", "val_loss")[-1], abs=1e-4)


@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_a_converted_run_writes_the_same_text(slm, backend):
    run()
    slm("convert", "run", "x.pt")
    options = ("--prompt=red ", "--seed=1", "--max-new-tokens=30", f"--backend={backend}")
    assert slm("generate", "--ckpt=x.pt", *options).out == slm("generate", "--ckpt=run", *options).out


def test_a_dry_run_needs_no_hub_and_warns_of_days(here, slm):
    with serving({}, here):
        shown = slm("train", "smolgpt", "--dry-run", "--device=cpu", "--set=train.tokens=100B")
    assert all(word in shown.out for word in ("98,511,616 parameters", "100B tokens", "200 GB", "Memory"))
    assert "days" in shown.err
    assert "epochs" in slm(*command(), "--dry-run").out
    assert not (here / "run").exists() and not (here / "runs").exists()


@pytest.mark.parametrize("budget", ["train.tokens=1e15", "train.epochs=1e9"])
def test_a_run_of_days_says_so_once_at_its_start(budget, caplog):
    with pytest.raises(ZeroDivisionError):
        run(budget, "train.compile=false", callback=At(1, lambda: 1 / 0))
    assert caplog.text.count("days") == 1


def test_a_model_too_large_for_the_machine_is_refused_at_once(slm):
    assert "Lower model.n_layer" in slm(*command("model.n_embd=1M"), status=1).err


def test_init_writes_a_recipe_once(here, slm):
    assert "quickstart" in slm("init").out
    slm("init", "tiny")
    assert load_recipe("tiny.toml") == load_recipe("tiny")
    assert "exists" in slm("init", "tiny", status=1).err


def test_fine_tuning_starts_from_the_checkpoint_at_a_lower_rate(here, slm):
    run()
    slm(*command("train.steps=10", out="tuned"), "--init-from=run/latest.safetensors")
    assert column(here / "tuned", "val_loss")[0] == column(here / "run", "val_loss")[-1]
    assert max(column(here / "tuned", "lr")) < max(column(here / "run", "lr")) / 2
    (here / "run").rename(here / "gone")
    slm(*command("train.steps=12", out="tuned"), "--init-from=run/latest.safetensors")
    assert rows(here / "tuned")[-1]["step"] == 12


def test_chat_fine_tuning_teaches_replies_that_end(here, slm):
    run("model.block_size=96", "train.batch_tokens=192")
    lines = [json.dumps({"instruction": f"Say yes {n}.", "output": "yes"}) for n in range(60)]
    (here / "chat.jsonl").write_text("\n".join(lines))
    slm(
        "train", "chat", "--init-from=run", "--data=chat.jsonl", "--set=train.lr=0.01", "--set=train.steps=60"
    )
    assert load_native(here / "runs/chat/best.safetensors").tokenizer.chat_template
    assert column(here / "runs/chat", "val_loss")[-1] < 0.2


def test_dashboards_get_the_same_rows(here, monkeypatch):
    logged = []
    session = SimpleNamespace(log=lambda row, step: logged.append(row), finish=lambda: None)
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=lambda **_: session))
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    assert run("log.wandb=project", "log.tensorboard=true").rows == logged
    scalars = events.EventAccumulator(str(here / "run/tensorboard")).Reload().Scalars("val_loss")
    assert [scalar.value for scalar in scalars] == pytest.approx(column(here / "run", "val_loss"))


@pytest.mark.gpu
def test_a_compiled_run_on_a_gpu_resumes_along_the_cpus_curve(here):
    settings = ("train.precision=auto", "train.compile=true")
    for steps in ("train.steps=10", "train.steps=20"):
        train(recipe(*settings, steps), "cuda")
        run(steps, out="cpu")
    np.testing.assert_allclose(column(here / "run", "val_loss"), column(here / "cpu", "val_loss"), atol=0.1)
