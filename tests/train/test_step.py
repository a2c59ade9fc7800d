import math

import numpy as np
import pytest
import torch

from slm_cli.checkpoint.native import load_native
from slm_cli.data.training import Batch
from slm_cli.errors import SlmError
from slm_cli.model.transformer import Transformer
from slm_cli.recipe import TrainSection
from slm_cli.train import hardware
from slm_cli.train.learner import Learner
from slm_cli.train.muon import orthogonalise
from slm_cli.train.objective import Objective
from slm_cli.train.optimizer import Optimizer
from slm_cli.train.tuning import choose_tuning
from slm_cli.train.world import World
from tests.models import random_weights, small_config
from tests.runs import At, column, command, rows, run


def learner(name="smolgpt", micro_batch=8, dtype=torch.float32, device="cpu", **settings):
    config, world = small_config(name), World(torch.device(device))
    model = Transformer.from_weights(config, random_weights(config), device).train()
    tuning = choose_tuning(TrainSection(steps=10, batch_tokens=8 * 12, **settings), config, 12, 100)
    return Learner(Objective(model, dtype, 40), Optimizer(model, tuning, dtype, world), world, micro_batch)


def batch():
    ids = np.random.default_rng(0).integers(0, 257, (8, 13))
    targets = np.where(np.arange(12) < np.arange(8)[:, None], ids[:, 1:], -100)  # 0 to 7 targets a row
    return Batch(ids[:, :-1].copy(), targets, None)


def gradients(subject, data=None):
    subject._gradients(data or batch())
    return torch.cat([parameter.grad.flatten().cpu() for parameter in subject.objective.parameters()])


def distance(got, wanted):
    return ((got - wanted).norm() / wanted.norm()).item()


@pytest.mark.parametrize("micro_batch", [1, 3, 8])
def test_any_split_gives_the_gradient_of_the_plain_loss(micro_batch):
    model = learner().objective.model
    model(torch.from_numpy(batch().inputs), torch.from_numpy(batch().targets)).loss.backward()
    wanted = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    assert distance(gradients(learner(micro_batch=micro_batch)), wanted) < 1e-5


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["smolgpt", "cyberslm", "gpt2"])
def test_bf16_follows_fp32(name, device):
    ours = gradients(learner(name, dtype=torch.bfloat16, device=device))
    assert ours.dtype == torch.float32
    assert 0 < distance(ours, gradients(learner(name))) < 0.06


def test_recomputed_activations_give_the_same_gradient():
    subject = learner()
    subject.objective.recompute_activations()
    assert distance(gradients(subject), gradients(learner())) < 1e-6


@pytest.mark.parametrize("name", ["smolgpt", "gpt2"])
def test_packed_conversations_do_not_see_each_other(name):
    objective, ids = learner(name).objective, torch.from_numpy(batch().inputs[:1])
    documents = torch.tensor([[0] * 5 + [1] * 7])
    apart = objective(ids[:, :5], ids[:, :5]) + objective(ids[:, 5:], ids[:, 5:])
    torch.testing.assert_close(objective(ids, ids, documents), apart)


def test_adamw_and_clipping_match_torch():
    ours, reference = learner(optimizer="adamw", lr=0.01), learner()
    tuning, groups = ours.optimizer.tuning, ours.optimizer.groups
    named = reference.optimizer.parameters
    stock = torch.optim.AdamW(
        [
            {"params": [named[name] for name in names], "weight_decay": decay}
            for (_, decay), names in groups.items()
        ],
        betas=(0.9, 0.95),
        eps=1e-10,
    )
    assert all(decay == 0 for (_, decay), names in groups.items() if "embed.weight" in names)
    for step in (1, 2, 3):
        ours.step(step, batch(), math.inf)
        assert gradients(reference).norm() > 1
        torch.nn.utils.clip_grad_norm_(named.values(), 1.0)
        for group, (factor, _) in zip(stock.param_groups, groups, strict=True):
            group["lr"] = tuning.rate(step) * factor
        stock.step()
        stock.zero_grad()
    torch.testing.assert_close(ours.optimizer.parameters, named, atol=2e-4, rtol=0)


@pytest.mark.parametrize("shape", [(3, 16, 64), (3, 64, 16)])
def test_orthogonalising_approaches_the_polar_factor(shape):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 1e-4
    u, _, vt = torch.linalg.svd(matrices, full_matrices=False)
    assert torch.linalg.matrix_norm(orthogonalise(matrices) - u @ vt, ord=2).max() < 0.06
    assert not orthogonalise(torch.zeros(shape)).any()


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_the_rate_rises_then_falls_and_is_never_zero(schedule):
    train = TrainSection(steps=100, warmup_steps=10, lr=1.0, schedule=schedule, decay_fraction=0.8)
    rates = list(map(choose_tuning(train, small_config("gpt2"), 12, 100).rate, range(1, 101)))
    assert rates[:10] == pytest.approx([step / 10 for step in range(1, 11)])
    assert rates[9:] == sorted(rates[9:], reverse=True)
    assert rates[80] == pytest.approx({"linear": 0.25, "cosine": 0.1464}[schedule], abs=1e-4)
    assert 0 < rates[-1] < 0.02


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_a_nan_gradient_changes_nothing(optimizer):
    subject = learner(optimizer=optimizer)
    subject.step(1, batch(), math.inf)
    tensors = subject.optimizer.parameters | subject.optimizer.state()
    before = {name: tensor.clone() for name, tensor in tensors.items()}
    tensors["blocks.0.ffn.up.weight"].register_hook(lambda gradient: gradient * math.nan)
    assert subject.step(2, batch(), math.inf).isnan()
    torch.testing.assert_close(tensors, before, atol=0, rtol=0)


def poison(monkeypatch, steps):
    original = Learner._gradients
    monkeypatch.setattr(
        Learner,
        "_gradients",
        lambda self, data, step: original(self, data, step) * (math.nan if step in steps else 1),
    )


def test_isolated_bad_steps_are_skipped_and_counted(here, monkeypatch):
    poison(monkeypatch, {3, 7, 8})
    run()
    assert column(here / "run", "skipped")[-1] == 3
    assert column(here / "run", "val_loss")[-1] < 3


def test_repeated_bad_steps_stop_the_run(here, monkeypatch):
    poison(monkeypatch, range(7, 21))
    with pytest.raises(SlmError, match="diverged at step 9"):
        run()
    assert load_native(here / "run/latest.safetensors").step == 5


def test_finite_but_ruined_weights_are_never_saved(here, slm):
    assert "diverged at step 1" in slm(*command("train.lr=1e4", "train.save_every=1"), status=1).err
    assert not list((here / "run").glob("*.safetensors"))


@pytest.fixture
def room_for_two(monkeypatch):
    sizes, original = [], Objective.forward

    def forward(self, inputs, *rest):
        sizes.append(len(inputs))
        if len(inputs) > 2 and self.training:
            raise torch.OutOfMemoryError
        return original(self, inputs, *rest)

    monkeypatch.setattr(Objective, "forward", forward)
    return sizes


def test_running_out_of_memory_lowers_the_micro_batch_for_good(here, room_for_two, caplog):
    run("train.micro_batch=2", out="whole")
    with pytest.raises(ZeroDivisionError):
        run(watcher=At(7, lambda: 1 / 0))
    assert "lowering the micro-batch to 2" in caplog.text
    room_for_two.clear()
    run()
    assert max(room_for_two) == 2
    assert rows(here / "run")[1:] == rows(here / "whole")[1:]


def test_a_fixed_micro_batch_is_named(room_for_two):
    with pytest.raises(SlmError, match=r"train\.micro_batch at 4"):
        run("train.micro_batch=4")


def test_a_card_before_ampere_gets_fp16(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla V100-SXM2")
    found = hardware.find_hardware(torch.device("cuda"), "auto")
    assert (found.precision, found.peak_flops) == ("fp16", 125e12)


def test_without_a_compiler_auto_runs_eagerly_and_true_is_refused(monkeypatch, caplog):
    def broken(*_):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr(torch, "compile", broken)
    cpu = hardware.Hardware(torch.device("cpu"), "fp32", 1e9)
    assert not hardware.choose_compile(TrainSection(), cpu, 1e18)
    assert "No working C++ compiler found); running eagerly" in caplog.text
    with pytest.raises(SlmError, match=r"train\.compile=false"):
        hardware.choose_compile(TrainSection(compile=True), cpu, 1)


@pytest.mark.parametrize("name", ["smolgpt", "cyberslm", "gpt2"])
def test_the_whole_loss_is_one_graph(name):
    torch.compiler.reset()
    subject = learner(name, dtype=torch.bfloat16)
    subject.objective.compile(backend="aot_eager", fullgraph=True)
    assert distance(gradients(subject), gradients(learner(name))) < 0.06


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_compiled_parts_follow_eager(device):
    torch.compiler.reset()
    subject = learner(device=device)
    subject.objective.compile_parts()
    assert distance(gradients(subject), gradients(learner())) < 1e-3


def test_blocks_share_a_graph_and_nothing_recompiles_after_the_first_step(here, monkeypatch):
    torch.compiler.reset()
    graphs, after_one_step, original = [], [], Objective.compile_parts

    def backend(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(hardware, "choose_compile", lambda *_: True)
    monkeypatch.setattr(Objective, "compile_parts", lambda self: original(self, backend))
    settings = ("model.n_layer=4", "train.micro_batch=3", "train.save_every=4", "train.steps=9")
    assert run(*settings, watcher=At(1, lambda: after_one_step.append(len(graphs)))).sample
    assert after_one_step == [len(graphs)] == [4]  # a block and the loss, to train and to validate
