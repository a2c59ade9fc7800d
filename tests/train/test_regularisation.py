"""Defaults that follow the epochs, and the moving average of the weights."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from slm_cli.checkpoint.native import load_native
from slm_cli.train import run as run_module
from slm_cli.train.averaging import WeightAverage
from slm_cli.train.checkpointing import Checkpointer
from slm_cli.train.hardware import Hardware
from slm_cli.train.plan import make_plan
from slm_cli.train.regularisation import Regularisation, choose_regularisation
from tests.models import small_config
from tests.runs import At, assert_identical, column, command, recipe, rows, run, write_corpus

NOISY = (
    "train.lr=0.05",
    "train.decay_fraction=0",
    "train.average=0.2",
    "train.steps=60",
    "train.eval_every=20",
)


def chosen(folder):
    stored = load_native(folder / "latest.safetensors").info["tuning"]
    return Regularisation(*(stored[name] for name in Regularisation._fields))


@given(st.floats(0.01, 1), st.floats(2, 300), st.integers(10**3, 10**9))
def test_one_epoch_is_left_alone_and_more_are_regularised(few, many, data_tokens):
    config = small_config("smolgpt")
    assert choose_regularisation(config, data_tokens, few, "muon", 0.01, 1000) == Regularisation()
    steps = max(1, round(many * data_tokens / 2048))
    strong = choose_regularisation(config, data_tokens, many, "muon", 0.01, steps)
    assert strong.weight_decay >= 0.1 and strong.average > 0 and 0 <= strong.dropout <= 0.3
    assert 0.01 * strong.weight_decay <= 0.2  # of the weights, in one step


def test_adamw_is_held_back_less_than_muon():
    config = small_config("smolgpt")
    adamw, muon = (choose_regularisation(config, 1000, 32, name, 0.01, 1000) for name in ("adamw", "muon"))
    assert 0 < adamw.embedding_decay < muon.embedding_decay / 4 and adamw.dropout < muon.dropout


def test_the_banner_and_a_dry_run_show_what_was_chosen(here, slm):
    settings = ("train.epochs=4", "train.batch_tokens=1024")
    shown = [slm(*command(*settings), "--dry-run").out, slm(*command(*settings)).err]
    values = chosen(here / "run")
    assert values.weight_decay > 0.1 and values.embedding_decay > 0 and values.average > 0
    for text in map(" ".join, map(str.split, shown)):
        assert f"weight decay {values.weight_decay:.2g}, on embeddings {values.embedding_decay:.2g}" in text
        assert f"dropout {values.dropout:.2g}; weight average {values.average:.2g}" in text


@pytest.mark.parametrize("setting", ["data.val_fraction=0", "train.init_from=base"])
def test_memorising_and_fine_tuning_keep_the_plain_defaults(here, setting):
    run("train.steps=2", out="base")
    run("train.epochs=3", "train.batch_tokens=2048", setting)
    assert chosen(here / "run") == Regularisation()


def test_values_that_are_given_count_and_a_longer_budget_keeps_the_chosen_ones(here):
    settings = ("train.batch_tokens=2048", "train.average=0", "model.dropout=0.05")
    run(*settings, "train.epochs=3")
    before = chosen(here / "run")
    run(*settings, "train.epochs=5")
    assert chosen(here / "run") == before and (before.average, before.dropout) == (0, 0.05)


@pytest.mark.parametrize("span", [4, 64])
def test_the_average_is_exponential_and_leaves_out_the_initial_weights(span):
    weight = torch.full((1,), 1e6)
    average = WeightAverage({"w": weight}, span)
    for step in range(1, 641):
        weight.fill_(step)
        average.update(step)
    assert 640 - average.weights["w"].item() == pytest.approx(span - max(1, span // 32), rel=0.01)


def test_best_holds_the_average_when_that_validates_better(here, slm):
    run(*NOISY, "train.eval_tokens=1M")
    last = rows(here / "run")[-1]
    assert last["val_loss"] == last["val_loss_average"] < last["val_loss_weights"]
    best, latest = (load_native(here / f"run/{name}.safetensors") for name in ("best", "latest"))
    assert np.array_equal(best.weights["embed.weight"], latest.state["embed.weight.average"])
    for ckpt, loss in (("run", best.info["val_loss"]), ("run/latest.safetensors", last["val_loss_weights"])):
        assert json.loads(slm("eval", "--ckpt", ckpt, "--json").out)["loss"] == pytest.approx(loss, abs=1e-4)


def test_averaging_leaves_training_alone_and_is_part_of_an_exact_resume(here, monkeypatch):
    run(*NOISY, "train.average=0", out="plain")
    run(*NOISY, out="whole")
    assert column(here / "whole", "loss") == column(here / "plain", "loss")
    monkeypatch.setattr(run_module, "Checkpointer", lambda *args, background: Checkpointer(*args, True))
    with pytest.raises(ZeroDivisionError):
        run(*NOISY, callback=At(47, lambda: 1 / 0))
    run(*NOISY)
    assert_identical(here / "run", here / "whole")


def test_a_small_source_with_a_large_weight_is_regularised_though_the_whole_is_seen_once(here):
    write_corpus(here / "large.txt", words=30_000)
    (here / "small.txt").write_text(" ".join(map(str, range(500))))
    hardware = Hardware(torch.device("cpu"), "fp32", 1e11)

    def plan(*settings):
        return make_plan(
            recipe("data.source=[large.txt, small.txt]", "train.steps=600", *settings), hardware
        )[0]

    by_size, slightly, heavily = plan(), plan("data.weights=99,1"), plan("data.weights=1,1")
    assert heavily.epochs == by_size.epochs < 1
    assert by_size.hparams == slightly.hparams and by_size.hparams.average == 0
    assert heavily.hparams.average > 0 and heavily.hparams.embedding_decay > 0
