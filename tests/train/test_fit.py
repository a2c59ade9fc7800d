"""Training and evaluating from Python."""

import _thread
import json
import os
import signal
import sys
import threading
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import slm_cli
from slm_cli.api.training import _AbandonSetUp
from tests.runs import assert_identical, column, command, write_corpus

FIVE_STEPS = {"train.steps": 5}


def fit(**arguments):
    return slm_cli.fit(**{"recipe": "small.toml", "out": "run", "device": "cpu"} | arguments)


def test_fit_and_evaluate_give_what_the_commands_give(here, slm):
    write_corpus(here / "a, b.txt", words=700)
    settings = {"train.steps": np.int64(6), "train": {"lr": np.float64(0.01)}, "data.weights": (3, 1)}
    run = fit(data=[here / "corpus.txt", "a, b.txt"], out=Path("run"), settings=settings)
    typed = command("train.steps=6", "train.lr=0.01", "data.weights=3,1", out="typed")
    slm(*typed, "--data", here / "corpus.txt", "--data", "a, b.txt")
    assert_identical(run.path, here / "typed")
    assert run.metrics == list(map(json.loads, (here / "run/metrics.jsonl").read_text().splitlines()))
    assert run.best_val_loss == min(column(run.path, "val_loss")[1:]) and run.sample
    assert repr(run) == f"<Run run: 6 steps, best held-out loss {run.best_val_loss:.4f}>"

    model = slm_cli.load(run)
    assert repr(model).startswith("<Model run at step 6: ")
    held_out = json.loads(slm("eval", "--ckpt=run", "--json").out)
    given = json.loads(slm("eval", "--ckpt=run", "--data=corpus.txt", "--max-tokens=1k", "--json").out)
    os.chdir(here / "typed")
    assert asdict(model.evaluate()) == held_out | {"training_data": False}
    assert asdict(model.evaluate(here.glob("corp*.txt"), max_tokens="1k")) == given


def test_choices_and_answers_are_scored_as_by_the_command(here, slm):
    model = slm_cli.load(fit(settings=FIVE_STEPS | {"model.block_size": 64}))
    (here / "q.jsonl").write_text('{"context": "red", "choices": ["green", "zzzzz"], "answer": 0}')
    (here / "a.jsonl").write_text('{"prompt": "Hi", "completion": "a"}\n{"prompt": "Hi", "completion": "b"}')
    shown = json.loads(slm("eval", "--ckpt=run", "--choices=q.jsonl", "--json").out)
    assert asdict(model.evaluate_choices(here / "q.jsonl")) == shown
    scores = model.evaluate_answers("a.jsonl", regex="a")
    assert (scores.exact_match, [miss.expected for miss in scores.misses]) == (0.5, ["b"])


def test_a_model_loaded_after_more_training_has_the_new_weights():
    early = slm_cli.load(fit(settings=FIVE_STEPS))
    before = early.evaluate().loss
    late = slm_cli.load(slm_cli.fit("run", settings={"train.steps": 15}, device="cpu"))
    assert late.evaluate().loss < before == early.evaluate().loss


def test_an_interrupt_saves_and_the_same_call_resumes(here, monkeypatch, capsys):
    def interrupt(self, step):
        if step == 7:
            _thread.interrupt_main()
            assert self._stop.wait(60)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_AbandonSetUp, "on_step", interrupt)
        fit()
    assert "Stopped, and saved step 8 of 20. The same call goes on." in capsys.readouterr().err
    assert_identical(fit().path, fit(out="unbroken").path)


def test_the_process_is_left_as_it_was_and_does_not_change_the_run(capsys, monkeypatch):
    def state():
        random = (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist())
        return random, torch.get_num_threads(), torch.get_default_dtype(), dict(os.environ)

    plain = fit(settings=FIVE_STEPS, out="plain", quiet=True)
    monkeypatch.setattr(signal, "signal", lambda *_: pytest.fail("a signal handler was set"))
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad():
            before = state()
            run = fit(settings=FIVE_STEPS, quiet=True)
            assert state() == before and not torch.is_grad_enabled()
    finally:
        torch.set_default_dtype(torch.float32)
    assert_identical(run.path, plain.path)
    assert capsys.readouterr() == ("", "")


def test_a_notebook_gets_one_output_drawn_by_the_cells_own_thread(monkeypatch, capsys):
    drawn = []

    def update(bundle, raw):
        drawn.append((threading.current_thread(), bundle["text/plain"]))

    monkeypatch.setitem(
        sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=1))
    )
    module = SimpleNamespace(display=lambda *_, **__: SimpleNamespace(update=update))
    monkeypatch.setitem(sys.modules, "IPython.display", module)
    fit()
    assert {thread for thread, _ in drawn} == {threading.current_thread()}
    assert all(part in drawn[-1][1] for part in ("Model ", "loss by step, to 20", "Best held-out loss"))
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"settings": {"steps": 5}}, '"train.steps"'),
        ({"settings": {"train.stesp": 5}}, "Did you mean steps"),
        ({"settings": {"train.steps": 2.5}}, "whole number"),
        ({"settings": ["train.steps=5"]}, "must be a dict"),
        ({"data": []}, "empty list"),
        ({"data": "Two lines\nof text"}, "cannot be the text itself"),
        ({"data": [{"text": "a row"}]}, "must be a path"),
        ({"data": "missing.txt"}, "missing.txt"),
        ({"out": ""}, "empty"),
        ({"minutes": 0}, "above 0"),
        ({"recipe": "tiyn"}, "Did you mean tiny"),
    ],
)
def test_a_wrong_argument_is_named_and_leaves_nothing(here, arguments, cause):
    with pytest.raises(slm_cli.SlmError, match=cause):
        fit(**arguments)
    assert not (here / "run").exists()
