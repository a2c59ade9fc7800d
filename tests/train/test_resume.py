import errno
import os
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest

from slm_cli.checkpoint.native import load_native
from slm_cli.errors import SlmError
from slm_cli.train import run as run_module
from slm_cli.train.checkpointing import Checkpointer
from slm_cli.train.step import TrainStep
from tests.runs import At, assert_identical, column, command, contents, rows, run, write_corpus


def stop_at(step, number=signal.SIGTERM):
    """The request is seen at the end of the step in which it comes."""
    return At(step - 1, partial(signal.raise_signal, number))


def crash_at(step, *settings):
    with pytest.raises(ZeroDivisionError):
        run(*settings, callback=At(step, lambda: 1 / 0))


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".slm-lock"}


@pytest.mark.parametrize(
    "settings",
    [
        ["model.dropout=0.2"],
        ["train.optimizer=adamw", "model.preset=gpt2", "train.micro_batch=3"],
        ["train.precision=bf16", "model.preset=cyberslm"],
        ["train.precision=fp16"],
    ],
)
def test_a_stopped_run_ends_as_one_that_never_stopped(here, settings):
    run(*settings, out="whole")
    for step, number in ((4, signal.SIGTERM), (10, signal.SIGINT), (13, signal.SIGTERM)):
        outcome = run(*settings, callback=stop_at(step, number))
        assert (outcome.step, outcome.stopped) == (step, True)
    assert not run(*settings).stopped
    assert_identical(here / "run", here / "whole")


@pytest.mark.parametrize("step", [2, 9, 19])
def test_a_crash_repeats_no_row(here, step):
    run(out="whole")
    crash_at(step)
    with (here / "run/metrics.jsonl").open("a") as file:
        file.write('{"step": 1')
    (here / "run/.slm-partial-incoming.safetensors.1").mkdir()
    run()
    assert_identical(here / "run", here / "whole")
    assert snapshot(here / "run").keys() == snapshot(here / "whole").keys()


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-9], lambda b: b[:-99] + bytes([b[-99] ^ 1]) + b[-98:], lambda b: b""]
)
def test_a_damaged_save_gives_way_to_the_one_before(here, caplog, damage):
    run(out="whole")
    crash_at(17)
    latest = here / "run/latest.safetensors"
    latest.write_bytes(damage(latest.read_bytes()))
    run()
    assert "resuming from step 10" in caplog.text
    assert_identical(here / "run", here / "whole")


def test_a_kill_between_the_renames_loses_nothing(here):
    run()
    before = snapshot(here / "run")
    (here / "run/latest.safetensors").rename(here / "run/incoming.safetensors")
    assert not run().trained
    assert snapshot(here / "run") == before


def test_a_full_disk_keeps_both_saves(here, monkeypatch):
    run(out="whole")
    sync = os.fsync

    def full(descriptor):
        if os.fstat(descriptor).st_size > 100_000:
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(SlmError, match="No space left"):
        run(callback=At(12, lambda: monkeypatch.setattr(os, "fsync", full)))
    assert [load_native(here / f"run/{name}.safetensors").step for name in ("previous", "latest")] == [5, 10]
    monkeypatch.setattr(os, "fsync", sync)
    run()
    assert_identical(here / "run", here / "whole")


def test_saves_also_come_by_the_clock(here):
    crash_at(3, "train.save_minutes=1e-9")
    assert load_native(here / "run/latest.safetensors").step == 3


def test_saving_in_the_background_writes_the_same_files(here, monkeypatch):
    run(out="whole")
    monkeypatch.setattr(run_module, "Checkpointer", lambda *args, background: Checkpointer(*args, True))
    run()
    assert_identical(here / "run", here / "whole")
    assert contents(here / "run/previous.safetensors") == contents(here / "whole/previous.safetensors")


def test_best_stays_when_the_loss_is_worse_after_a_resume(here, monkeypatch):
    run(callback=stop_at(10))
    monkeypatch.setattr(TrainStep, "evaluate", lambda *_: {"loss": 9.0})
    run()
    assert column(here / "run", "val_loss")[-1] == 9.0
    assert load_native(here / "run/best.safetensors").step == 10


def test_a_finished_run_says_so_and_changes_nothing(here, slm):
    run()
    before = snapshot(here / "run")
    assert "already finished" in slm(*command()).err
    assert snapshot(here / "run") == before


def test_harmless_changes_and_moved_files_go_on(here):
    run(out="whole")
    run(callback=stop_at(7))
    (here / "corpus.txt").rename(here / "moved.txt")
    (here / "run").rename(here / "elsewhere")
    run("train.log_every=1", "data.source=moved.txt", out="elsewhere")
    assert column(here / "elsewhere", "val_loss") == column(here / "whole", "val_loss")


def test_a_larger_budget_goes_on_with_a_notice(here, caplog):
    run()
    before = rows(here / "run")
    assert run("train.tokens=3840").step == 30
    assert "from 20 to 30 steps" in caplog.text
    assert rows(here / "run")[: len(before)] == before


@pytest.mark.parametrize(
    ("setting", "difference"),
    [
        ("model.n_layer=3", "model.n_layer: 2 before, 3 now"),
        ("train.lr=0.1", "train.lr: 0.015556349 before, 0.1 now"),
        ("train.steps=15", "20 steps before, 15 now"),
        ("data.source=other.txt", "data: other.txt is new"),
        ("data.val_fraction=0.3", "such as data.val_fraction, differs"),
        ("tokenizer.vocab_size=300", "tokenizer: bytes"),
    ],
)
def test_another_run_in_the_folder_is_refused_with_the_difference(here, slm, setting, difference):
    run(callback=stop_at(7))
    write_corpus(here / "other.txt", words=1501)
    before = snapshot(here / "run")
    assert difference in slm(*command(setting), status=1).err
    assert snapshot(here / "run") == before


def test_one_process_per_folder(here, slm):
    refusals = []
    run(callback=At(3, lambda: refusals.append(slm(*command(), status=1).err)))
    assert "Another slm train is using run" in refusals[0]


@pytest.mark.parametrize("name", ["metrics.jsonl", "best.safetensors", "latest.safetensors"])
def test_files_that_are_not_ours_are_left_alone(here, slm, name):
    (here / "run").mkdir()
    (here / "run" / name).write_text("mine")
    assert name in slm(*command(), status=1).err
    assert [(path.name, path.read_text()) for path in (here / "run").iterdir()] == [(name, "mine")]


def test_a_run_that_cannot_start_leaves_no_folder(here, slm):
    (here / "corpus.txt").write_text("Too short.")
    assert "too little text" in slm(*command(out="runs/new"), status=1).err
    assert not (here / "runs").exists()


def test_the_latest_save_alone_is_enough(here):
    run(out="whole")
    run(out="first", callback=stop_at(7))
    (here / "run").mkdir()
    shutil.copy(here / "first/latest.safetensors", here / "run")
    run()
    assert contents(here / "run/latest.safetensors") == contents(here / "whole/latest.safetensors")


def test_a_run_whose_saves_were_removed_is_not_started_again(here, slm):
    run()
    for name in ("latest", "previous"):
        (here / f"run/{name}.safetensors").unlink()
    before = snapshot(here / "run")
    assert "--init-from run" in slm(*command(), status=1).err
    assert snapshot(here / "run") == before


def test_a_crash_after_the_first_best_but_before_any_save_starts_again(here):
    run("train.save_every=15", out="whole")
    crash_at(12, "train.save_every=15")
    run("train.save_every=15")
    assert_identical(here / "run", here / "whole")


def test_a_finished_run_replaces_a_damaged_best(here):
    run()
    before = contents(here / "run/best.safetensors")
    (here / "run/best.safetensors").write_bytes(b"")
    assert not run().trained
    assert contents(here / "run/best.safetensors") == before


def test_an_edited_line_of_metrics_costs_no_other(here):
    whole = run(out="whole").rows
    run(callback=stop_at(12))
    metrics = here / "run/metrics.jsonl"
    metrics.write_text(metrics.read_text().replace("\n", "\n\n", 1))
    assert [row["step"] for row in run().rows] == [row["step"] for row in whole]


def test_a_resume_needs_no_tokenizer_file_but_notices_an_edited_one(here, slm):
    slm("train-tokenizer", "corpus.txt", "--vocab-size=290", "--out=pieces.model")
    run("tokenizer.path=pieces.model", callback=stop_at(7))
    (here / "pieces.model").unlink()
    assert run("tokenizer.path=pieces.model").step == 20
    slm("train-tokenizer", "corpus.txt", "--vocab-size=291", "--out=pieces.model")
    assert "tokenizer: sentencepiece" in slm(*command(), "--tokenizer=pieces.model", status=1).err


def test_a_fine_tune_is_held_to_its_identity_too(here, slm):
    run(out="base")
    run("train.init_from=base", callback=stop_at(7))
    for change, difference in (
        ("model.n_layer=5", "model.n_layer"),
        ("tokenizer.vocab_size=300", "tokenizer: "),
    ):
        for options in ([], ["--dry-run"]):
            assert difference in slm(*command("train.init_from=base", change), *options, status=1).err
    assert run(f"train.init_from={here / 'base'}").step == 20


def test_a_run_and_prepared_data_of_version_1_go_on(here, slm):
    shutil.copytree(Path(__file__).parent / "files/version-1", here, dirs_exist_ok=True)
    assert "Resuming from step 4" in slm("train", "recipe.toml", "--set=train.steps=12").err
    assert load_native(here / "run/latest.safetensors").state["updates"] == 12
