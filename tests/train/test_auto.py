"""Budgets in minutes, and the model that "auto" picks. Time here is a clock that the steps advance."""

import json
import random
import threading
import time
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from slm_cli.arch.tensors import count_parameters
from slm_cli.arch.zoo import family
from slm_cli.checkpoint.native import load_native
from slm_cli.data import excerpts
from slm_cli.data.prepare import prepare
from slm_cli.data.sources import Sample, Source
from slm_cli.errors import SlmError
from slm_cli.recipe import load_recipe
from slm_cli.text.vocabularies import load_tokenizer
from slm_cli.train import auto, timing
from slm_cli.train.hardware import Hardware
from slm_cli.train.plan import resolve_auto
from slm_cli.train.recipe_file import open_recipe
from slm_cli.train.run import train
from slm_cli.train.step import TrainStep
from tests.runs import At, assert_identical, column, contents, recipe, run, write_corpus

BYTES = load_tokenizer("bytes")
LAPTOP = Hardware(torch.device("cpu"), "fp32", 100e9)
H100 = Hardware(torch.device("cuda"), "bf16", 989e12)


@pytest.fixture
def clock(monkeypatch):
    """A step takes `step` seconds, and each window that is validated a sixteenth of one."""
    clock = SimpleNamespace(now=time.time(), step=2.0)
    update, evaluate = TrainStep.update, TrainStep.evaluate

    def advance(seconds, result):
        clock.now += seconds
        return result

    def timed_evaluate(self, batches):
        batches = list(batches)
        return advance(sum(len(batch.inputs) for batch in batches) / 16, evaluate(self, batches))

    monkeypatch.setattr(TrainStep, "update", lambda *args, **kw: advance(clock.step, update(*args, **kw)))
    monkeypatch.setattr(TrainStep, "evaluate", timed_evaluate)
    fake = SimpleNamespace(time=lambda: clock.now, perf_counter=lambda: clock.now)
    monkeypatch.setattr(timing, "time", fake)
    monkeypatch.setattr("slm_cli.train.run.time", fake)
    monkeypatch.setattr("slm_cli.cli.train.time", fake)
    return clock


@pytest.mark.parametrize("spent", [0, 40])
def test_a_run_ends_on_time_whatever_came_before_it(clock, spent):
    started = clock.now - spent
    train(recipe("train.minutes=2"), "cpu", started=started)
    assert clock.now - started == pytest.approx(120, rel=0.05)


def test_timing_changes_nothing_that_is_learnt(here, clock):
    settings = ("model.dropout=0.1", "train.precision=fp16")
    steps = run("train.minutes=1", *settings).steps
    run(f"train.steps={steps}", *settings, out="counted")
    assert column(here / "run", "val_loss") == column(here / "counted", "val_loss")


def test_minutes_become_steps_once(here, clock):
    steps = run("train.minutes=1", out="whole").steps
    with pytest.raises(ZeroDivisionError):
        run("train.minutes=1", callback=At(7, lambda: 1 / 0))
    clock.step = 0.5
    assert run("train.minutes=1").steps == steps
    assert_identical(here / "run", here / "whole")
    assert run("train.minutes=2").steps == 2 * steps
    with pytest.raises(SlmError, match="the budget"):
        run("train.minutes=1")


def test_too_little_time_is_said(clock, caplog):
    assert run("train.minutes=0.01").steps == 1
    assert "one step at most" in caplog.text


def test_auto_trains_resumes_exports_and_continues_the_text(here, slm, clock, monkeypatch):
    (here / "corpus.txt").write_text("Жили-были дед да баба.\n" + (here / "corpus.txt").read_text() * 3)
    command = ("train", "auto", "--data=corpus.txt", "--minutes=0.25", "--device=cpu")
    shown = slm(*command)
    assert shown.out.startswith("Жили-были") and "can train on about" in shown.err
    slm("convert", "runs/auto", "exported")
    config = load_native(here / "runs/auto/latest.safetensors").config
    monkeypatch.setattr("slm_cli.train.hardware._measure_matmul", lambda *_: 1e15)
    assert "already finished" in slm(*command).err
    assert "Resuming" in slm(*command[:3], "--minutes=0.5", "--device=cpu").err
    assert load_native(here / "runs/auto/latest.safetensors").config == config


def test_the_folder_of_a_timed_run_on_a_sample_resumes_and_repeats_it(here, slm, clock, monkeypatch):
    monkeypatch.setattr(excerpts, "_LARGE_FILE_BYTES", 5000)
    monkeypatch.setattr(excerpts, "_EXCERPT_BYTES", 2000)
    monkeypatch.setattr("slm_cli.train.budget.tokens_per_second", lambda *_: 1000)
    write_corpus(here / "corpus.txt", words=30_000)
    first = load_recipe("auto", [("data", "source", "corpus.txt"), ("train", "minutes", 0.25)])
    stop, clock.step = threading.Event(), 0.5
    assert train(first, "cpu", [At(2, stop.set)], stop).stopped
    stored = open_recipe("runs/auto")
    assert stored.data.sample_share < 0.5 and stored.tokenizer.exact_size is False
    clock.step = 0.1
    slm("train", "runs/auto", "--device=cpu")
    slm("train", "runs/auto", "--out=again", "--device=cpu")
    assert (
        contents(here / "again/latest.safetensors")[0] == contents(here / "runs/auto/latest.safetensors")[0]
    )
    assert not train(first, "cpu").trained
    assert train(open_recipe("runs/auto", [("train", "minutes", 0.5)]), "cpu").steps == 2 * stored.train.steps


def chosen(data_bytes, minutes, hardware, *settings):
    typed = [("data", "source", "corpus.txt"), ("train", "minutes", str(minutes)), *settings]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(auto, "_text_bytes", lambda source: data_bytes)
        resolved, choices = resolve_auto(load_recipe("auto", typed), hardware, 1, {})
    return resolved.model_config(), choices


@given(st.floats(4, 11), st.floats(-1, 3), st.sampled_from([LAPTOP, H100]))
def test_more_time_never_picks_a_smaller_model_and_every_choice_exports(log_bytes, log_minutes, hardware):
    (short, choices), (long, _) = (
        chosen(10**log_bytes, factor * 10**log_minutes, hardware) for factor in (1, 4)
    )
    assert count_parameters(long) >= count_parameters(short)
    assert family(short) == "smolgpt" and 0 < choices.data_share <= 1


def test_what_the_user_sets_is_kept():
    settings = [("model", "n_embd", "80"), ("model", "block_size", "200"), ("tokenizer", "kind", "bytes")]
    config, _ = chosen(10**6, 5, LAPTOP, *settings)
    assert (config.n_embd, config.block_size, config.vocab_size) == (80, 200, 257)


@pytest.mark.parametrize("alphabet", ["ab", [chr(0x4E00 + n) for n in range(900)]], ids=["tiny", "large"])
def test_the_vocabulary_is_made_to_fit_the_script(here, slm, alphabet):
    rng = random.Random(0)
    words = ["".join(rng.choices(alphabet, k=3)) for _ in range(2000)]
    (here / "text.txt").write_text("\n".join(" ".join(rng.choices(words, k=9)) for _ in range(9000)))
    shown = slm("train", "auto", "--data=text.txt", "--set=model.n_embd=64", "--dry-run", "--device=cpu")
    assert "sentencepiece" in shown.out


@pytest.mark.parametrize("form", ["text", "rows", "files"])
def test_only_an_even_sample_of_a_large_source_is_read(here, monkeypatch, form):
    monkeypatch.setattr(excerpts, "_LARGE_FILE_BYTES", 5000)
    monkeypatch.setattr(excerpts, "_EXCERPT_BYTES", 200)
    numbers = [f"é{number:05}" for number in range(20_000)]
    (here / "ds").mkdir()
    if form == "files":
        for start in range(0, 20_000, 100):
            (here / f"ds/{start:05}.txt").write_text("\n".join(numbers[start : start + 100]) + "\n")
    else:
        lines = numbers if form == "text" else [json.dumps({"text": f"{number}\n"}) for number in numbers]
        (here / "ds/all.txt").write_text("\n".join(lines))
    corpus = prepare(Source("ds", sample=Sample(0.1, 10**6)), BYTES)
    found = BYTES.decode(corpus.read(0, len(corpus))).split()
    assert set(found) <= set(numbers) and found == sorted(set(found))
    assert len(found) == pytest.approx(2000, rel=0.1) and found[-1] > numbers[18_000]
