"""Training a model that has lookup tables."""

import json

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import slm_cli
from slm_cli.checkpoint.native import load_native, save_native
from slm_cli.errors import SlmError
from slm_cli.train.step import TrainStep
from slm_cli.train.tables import RowwiseRmsProp
from tests.runs import At, assert_identical, column, command, run

SPRINT = ("model.preset=sprint", "model.ngram_rows=5003")


@pytest.mark.parametrize("is_sparse", [True, False])
def test_the_update_is_row_wise_rmsprop_and_a_skipped_step_changes_nothing(is_sparse):
    rng = np.random.default_rng(0)
    expected, mean_square = rng.standard_normal((9, 4)), np.zeros(9)
    table = torch.tensor(expected, dtype=torch.float32)
    optimizer = RowwiseRmsProp({"t": table})
    [state] = optimizer.state_dict().values()

    def step(gradient, updates, apply):
        gradient = torch.tensor(gradient, dtype=torch.float32)
        table.grad = gradient.to_sparse(1) if is_sparse else gradient
        optimizer.step(0.1, 0.5, torch.tensor(float(updates)), torch.tensor(2.0), torch.tensor(apply))

    for updates in range(1, 18):
        before = table.clone(), state.clone()
        step(rng.choice([np.nan, np.inf, 1e30, 1], (9, 4)), updates - 1, apply=0.0)
        assert torch.equal(table, before[0]) and torch.equal(state, before[1])

        gradient = rng.standard_normal((9, 4)) * (rng.random((9, 1)) < 0.3)
        step(2 * gradient, updates, apply=1.0)
        if updates % 8 == 0:
            expected *= np.exp(-8 * 0.1 * 0.5)
        mean_square = 0.96 * mean_square + 0.04 * (gradient**2).mean(1)
        expected -= 0.1 * gradient / np.sqrt(mean_square + 1e-30)[:, None]
        np.testing.assert_allclose(table, expected, atol=1e-5)


def test_a_step_makes_and_rewrites_nothing_of_a_tables_size(here, monkeypatch):
    whole = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            for tensor in tree_leaves([args, result]):
                if isinstance(tensor, torch.Tensor) and not tensor.is_sparse and tensor.numel() >= 5003 * 32:
                    whole.add(function.overloadpacket.__name__)
            return result

    def watched(*args, step=TrainStep.__call__):
        with Watch():
            return step(*args)

    monkeypatch.setattr(TrainStep, "__call__", watched)
    run(*SPRINT, "train.steps=3", "train.micro_batch=3", "train.embedding_decay=1")
    assert whole == {"embedding", "index_add_"}


def test_it_resumes_exactly_with_decay_dropout_and_an_average(here):
    settings = (*SPRINT, "train.embedding_decay=1", "model.dropout=0.1", "train.average=0.3")
    run(*settings, out="whole")
    with pytest.raises(ZeroDivisionError):
        run(*settings, callback=At(12, lambda: 1 / 0))
    run(*settings)
    assert_identical(here / "run", here / "whole")
    assert load_native(here / "run/best.safetensors").weights["ngrams.weight"].any()


@pytest.mark.parametrize(
    "change",
    ["train.micro_batch=3", "train.activation_checkpointing=true", "train.precision=fp16"],
)
def test_the_way_of_running_does_not_change_what_is_learnt(here, change):
    settings = (*SPRINT, "train.steps=5")
    run(*settings, out="plain")
    run(*settings, change)
    losses = column(here / "plain", "val_loss")
    assert column(here / "run", "val_loss") == pytest.approx(losses, abs=0.02 if "16" in change else 1e-3)
    assert losses[-1] < losses[0] - 0.3


def test_it_fine_tunes_on_conversations(here):
    run(*SPRINT, "model.block_size=64", "train.steps=3", out="base")
    (here / "chat.jsonl").write_text(
        "".join(f'{{"instruction": "{n}?", "output": "yes"}}\n' for n in range(60))
    )
    run("train.init_from=base", "data.source=chat.jsonl", "train.context=64", "train.steps=5")
    losses = column(here / "run", "val_loss")
    assert losses[-1] < losses[0]
    assert load_native(here / "run/best.safetensors").config.ngram_rows == 5003


def test_the_banner_says_that_only_slm_runs_it(here, slm):
    assert "only slm can run" in "".join(vars(slm(*command(*SPRINT), "--dry-run")).values())
    assert "only slm" not in "".join(vars(slm(*command(), "--dry-run")).values())


def test_tables_cannot_be_added_to_a_run_from_before_they_existed(here):
    run("train.steps=2")
    path = here / "run/latest.safetensors"
    saved = load_native(path)
    info = json.loads(json.dumps(saved.info))
    info["identity"].pop("model.qkv_embeddings", None)
    save_native(path, saved.config, saved.weights, saved.tokenizer, step=2, info=info, state=saved.state)
    with pytest.raises(SlmError, match="qkv_embeddings: False before, True now"):
        run("train.steps=4", "model.qkv_embeddings=true")


def test_it_chats_and_evaluates_alike_on_torch_and_the_cpu_kernels(here, slm):
    run(*SPRINT, "model.block_size=64", "train.steps=5")
    score = "eval", "--ckpt=run", "--data=corpus.txt", "--json", "--device=cpu"
    losses = [json.loads(slm(*score, f"--backend={name}").out)["loss"] for name in ("torch", "cpu")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)
    question = [{"role": "user", "content": "red cat"}]
    models = (slm_cli.load("run", backend=name, device="cpu") for name in ("torch", "cpu"))
    first, second = (model.chat(question, temperature=0, max_new_tokens=8) for model in models)
    assert first.token_ids == second.token_ids
