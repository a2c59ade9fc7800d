"""The live display, and the samples that it shows."""

import io
import json
import threading

import pytest
from rich.cells import cell_len
from rich.console import Console

from slm_cli.cli.dashboard import Dashboard
from slm_cli.train import sample
from slm_cli.train.callback import Callback
from slm_cli.train.run import train
from tests.runs import At, assert_identical, recipe, run


class Viewer(Callback):
    wants_samples = True

    def __init__(self):
        self.samples = {}

    def on_sample(self, step, text):
        self.samples[step] = text


@pytest.fixture
def sample_at_every_step(monkeypatch):
    monkeypatch.setattr(sample, "_FIRST_SAMPLE_SECONDS", 0)
    monkeypatch.setattr(sample, "_LIVE_SHARE", float("inf"))
    monkeypatch.setattr(sample, "_LONGEST_SAMPLE_SECONDS", 600)
    monkeypatch.setattr(sample, "_LIVE_TOKENS", 8)


@pytest.mark.parametrize("setting", ["train.activation_checkpointing=true", "train.lora_rank=2"])
def test_samples_follow_the_weights_and_leave_the_run_as_it_was(here, sample_at_every_step, setting):
    settings = [setting, "model.dropout=0.1", "train.steps=6", "train.warmup_steps=0", "log.prompt=red"]
    if "lora" in setting:
        run("train.steps=3", out="base")
        settings += ["train.init_from=base", "train.lr=0.1"]
    viewer = Viewer()
    run(*settings, callback=viewer)
    run(*settings, out="unwatched")
    assert_identical(here / "run", here / "unwatched")
    assert list(viewer.samples) == [1, 2, 3, 4, 5] and viewer.samples[1] != viewer.samples[5]


def test_a_sample_that_fails_does_not_end_the_run(sample_at_every_step, monkeypatch, caplog):
    monkeypatch.setattr(sample.LiveSampler, "_sample", lambda *_, **__: 1 / 0)
    assert not run("train.steps=3", callback=Viewer()).stopped
    assert caplog.text.count("No more samples") == 1


def test_a_sample_is_what_that_steps_save_writes(slm, sample_at_every_step):
    viewer, stop = Viewer(), threading.Event()
    train(recipe("log.prompt=red green"), "cpu", [viewer, At(9, stop.set)], stop)
    options = ("--prompt=red green", "--seed=0", "--max-new-tokens=8", "--backend=torch", "--json")
    written = json.loads(slm("generate", "--ckpt=run/latest.safetensors", *options).out)
    assert viewer.samples[10] == "red green" + written["text"]


def test_the_panel_has_the_whole_curve_of_a_resumed_run_and_fits_any_terminal():
    run("train.steps=12")
    stop = threading.Event()
    with Dashboard(stop) as dashboard:
        result = run("train.steps=18", callback=dashboard)
    assert dashboard.rows == result.rows
    dashboard.on_sample(18, "猫\x1b[2J [red]word " * 40)

    def shown(columns, lines):
        screen = Console(file=io.StringIO(), width=columns, height=lines)
        screen.print(dashboard.panel(columns, lines))
        return screen.file.getvalue()

    assert all(
        part in shown(80, 24) for part in ("loss by step, to 18", "At step 18: 猫\\x1b[2J [red]", "MFU")
    )
    for columns in (14, 20, 40, 200):
        for lines in (2, 5, 8, 12, 50):
            text = shown(columns, lines).splitlines()
            assert len(text) <= lines and max(map(cell_len, text)) <= columns
            assert text[-2].startswith("step 18/18")
    stop.set()
    assert "Saving after this step" in shown(80, 24)
