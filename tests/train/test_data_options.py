"""The commands on several sources, on changed files, and on what a run held out."""

import json
import shlex

import pytest

from tests.runs import column, command, rows, run, write_corpus


def test_a_second_source_trains_and_has_its_own_loss(here, slm):
    (here / "digits, more.txt").write_text(" ".join(map(str, range(2000))))
    slm(*command(), "--data=digits, more.txt", "--data=corpus.txt")
    first, *_, last = column(here / "run", "val_loss_by_source")
    assert list(last) == ["digits, more.txt", "corpus.txt"]
    assert all(last[name] < first[name] - 1 for name in last)
    assert min(last.values()) < column(here / "run", "val_loss")[-1] < max(last.values())
    run('data.source=["digits, more.txt", "corpus.txt"]', out="listed")
    assert rows(here / "listed") == rows(here / "run")
    assert (
        "data: "
        in slm(*command("data.weights=9,1"), "--data=digits, more.txt", "--data=corpus.txt", status=1).err
    )


def test_a_setting_given_twice_says_which_counts(slm):
    shown = slm(
        *command("train.steps=5", "train.tokens=256", "data.source=a"), "--data=corpus.txt", "--dry-run"
    )
    assert "train.tokens=256 replaces train.steps=5" in shown.err
    assert "data.source=corpus.txt replaces data.source=a" in shown.err


def test_a_log_that_grows_inside_the_data_is_named(here, slm):
    (here / "train.log").touch()
    (here / "train.log").write_text(slm(*command(), "--data=.").out)
    error = slm(*command(), "--data=.", status=1).err
    assert "train.log has changed" in error
    options = shlex.split(error.partition("add: ")[2].splitlines()[0])
    assert "already finished" in slm(*command(), "--data=.", *options).err


def test_eval_scores_what_a_run_held_out_from_any_directory(here, slm, monkeypatch):
    run("train.eval_tokens=1M")
    (here / "elsewhere").mkdir()
    monkeypatch.chdir(here / "elsewhere")
    scores = json.loads(slm("eval", "--ckpt=../run", "--json").out)
    assert scores["loss"] == pytest.approx(min(column(here / "run", "val_loss")), abs=1e-4)
    write_corpus(here / "corpus.txt", words=1400)
    assert "corpus.txt has changed" in slm("eval", "--ckpt=../run", status=1).err


def test_eval_says_when_it_is_given_the_training_data(here, slm):
    (here / "ds").mkdir()
    for name, words in (("train.txt", 1500), ("more.txt", 900)):
        write_corpus(here / "ds" / name, words)
    (here / "ds/valid.txt").write_text("blue cat sleeps. " * 30)
    run("data.source=ds")
    run("train.init_from=run", "train.steps=2", "data.source=ds/more.txt", out="tuned")
    slm("convert", "tuned", "copy.pt")
    for data, is_trained_on in (("ds/train.txt", True), ("ds/valid.txt", False), ("ds", False)):
        shown = slm("eval", "--ckpt=copy.pt", "--data", data, "--json")
        assert ("was trained on" in shown.err) == ("training_data" in json.loads(shown.out)) == is_trained_on
    assert "the validation files of ds" in shown.err
    assert "--data SRC" in slm("eval", "--ckpt=copy.pt", status=2).err


def test_eval_scores_every_source(here, slm):
    run()
    (here / "a.txt").write_text("x" * 30)
    (here / "b.txt").write_text("y" * 50)
    assert json.loads(slm("eval", "--ckpt=run", "--data=a.txt", "--data=b.txt", "--json").out)["tokens"] == 78
