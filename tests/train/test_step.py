import math
import os
import signal
import threading

import pytest
import torch

from slm_cli.checkpoint.native import load_native
from slm_cli.errors import SlmError
from slm_cli.model.transformer import Transformer
from slm_cli.recipe import Recipe, TrainSection
from slm_cli.train import hardware
from slm_cli.train import run as run_module
from slm_cli.train.compiling import checkpoint_activations, compile_blocks
from slm_cli.train.hyperparameters import choose_hyperparameters
from slm_cli.train.muon import orthogonalise
from slm_cli.train.tasks import LanguageModelling, MicroBatch
from tests.models import small_config
from tests.runs import At, column, command, recipe, rows, run
from tests.train.steps import batch, distance, gradients, train_step


@pytest.mark.parametrize("micro_batch", [1, 3, 8])
def test_any_split_gives_the_gradient_of_the_plain_loss(micro_batch):
    model = train_step().model
    model(torch.from_numpy(batch().inputs), torch.from_numpy(batch().targets)).loss.backward()
    wanted = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    assert distance(gradients(train_step(micro_batch=micro_batch)), wanted) < 1e-5


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["smolgpt", "cyberslm", "gpt2"])
def test_bf16_follows_fp32(name, device):
    ours = gradients(train_step(name, dtype=torch.bfloat16, device=device))
    assert ours.dtype == torch.float32
    assert 0 < distance(ours, gradients(train_step(name))) < 0.06


def test_recomputed_activations_give_the_same_gradient():
    subject = train_step()
    checkpoint_activations(subject.model)
    assert distance(gradients(subject), gradients(train_step())) < 1e-6


@pytest.mark.parametrize("name", ["smolgpt", "gpt2"])
def test_packed_conversations_do_not_see_each_other(name):
    subject, ids = train_step(name), torch.from_numpy(batch().inputs[:1])

    def loss(ids, documents=None):
        return subject.task.loss(subject.model, MicroBatch(ids, ids, documents))

    torch.testing.assert_close(
        loss(ids, torch.tensor([[0] * 5 + [1] * 7])), loss(ids[:, :5]) + loss(ids[:, 5:])
    )


def test_adamw_and_clipping_match_torch():
    ours, reference = train_step(optimizer="adamw", lr=0.01, weight_decay=2, embedding_decay=1), train_step()
    hparams, groups = ours.hparams, ours.optimizer.adam_groups
    named = reference.optimizer.parameters
    decays = {"matrix": 2, "residual": 2, "embedding": 1, "gain": 0}
    stock = torch.optim.AdamW(
        [
            {"params": [named[name] for name in names], "weight_decay": decays[role]}
            for role, names in groups.items()
        ],
        betas=(0.9, 0.95),
        eps=1e-10,
    )
    for step in (1, 2, 3):
        ours(step, batch(), math.inf)
        assert gradients(reference).norm() > 1
        torch.nn.utils.clip_grad_norm_(named.values(), 1.0)
        for group, role in zip(stock.param_groups, groups, strict=True):
            group["lr"] = hparams.lr_at(step) * (2 if role == "embedding" else 1)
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
    rates = list(
        map(choose_hyperparameters(Recipe("x", train=train), small_config("gpt2"), 12).lr_at, range(1, 101))
    )
    assert rates[:10] == pytest.approx([step / 10 for step in range(1, 11)])
    assert rates[9:] == sorted(rates[9:], reverse=True)
    assert rates[80] == pytest.approx({"linear": 0.25, "cosine": 0.1464}[schedule], abs=1e-4)
    assert 0 < rates[-1] < 0.02


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_a_nan_gradient_changes_nothing(optimizer):
    subject = train_step(optimizer=optimizer)
    subject(1, batch(), math.inf)
    tensors = subject.optimizer.parameters | subject.optimizer.state_dict()
    before = {name: tensor.clone() for name, tensor in tensors.items()}
    tensors["blocks.0.ffn.up.weight"].register_hook(lambda gradient: gradient * math.nan)
    assert subject(2, batch(), math.inf).isnan()
    torch.testing.assert_close(tensors, before, atol=0, rtol=0)


def run_with_nan_losses(monkeypatch, steps):
    """A task whose loss is NaN in these steps. Each step is one micro-batch."""

    class Poisoned(LanguageModelling):
        step = 0

        def loss(self, model, batch):
            self.step += model.training
            return super().loss(model, batch) * (math.nan if model.training and self.step in steps else 1)

    monkeypatch.setattr(run_module, "LanguageModelling", Poisoned)
    run()


def test_isolated_bad_steps_are_skipped_and_counted(here, monkeypatch):
    run_with_nan_losses(monkeypatch, {3, 7, 8})
    assert column(here / "run", "skipped")[-1] == 3
    assert column(here / "run", "val_loss")[-1] < 3


def test_repeated_bad_steps_stop_the_run(here, monkeypatch):
    with pytest.raises(SlmError, match="diverged at step 9"):
        run_with_nan_losses(monkeypatch, range(7, 21))
    assert load_native(here / "run/latest.safetensors").step == 5


def test_finite_but_ruined_weights_are_never_saved(here, slm):
    assert "diverged at step 1" in slm(*command("train.lr=1e4", "train.save_every=1"), status=1).err
    assert not list((here / "run").glob("*.safetensors"))


@pytest.fixture
def room_for_two(monkeypatch):
    sizes = []

    class Hungry(LanguageModelling):
        def loss(self, model, batch):
            sizes.append(len(batch.inputs))
            if len(batch.inputs) > 2 and model.training:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return super().loss(model, batch)

    monkeypatch.setattr(run_module, "LanguageModelling", Hungry)
    return sizes


def test_running_out_of_memory_lowers_the_micro_batch_for_good(here, room_for_two, caplog):
    run("train.micro_batch=2", out="whole")
    with pytest.raises(ZeroDivisionError):
        run(callback=At(7, lambda: 1 / 0))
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


@pytest.mark.parametrize("name", ["smolgpt", "cyberslm", "gpt2"])
def test_the_whole_loss_is_one_graph(name):
    torch.compiler.reset()
    subject = train_step(name, dtype=torch.bfloat16)
    subject.task.loss = torch.compile(subject.task.loss, backend="aot_eager", fullgraph=True)
    assert distance(gradients(subject), gradients(train_step(name))) < 0.06


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_compiled_parts_follow_eager(device):
    torch.compiler.reset()
    subject = train_step(device=device)
    compile_blocks(subject.model, subject.task)
    assert distance(gradients(subject), gradients(train_step())) < 1e-3


@pytest.mark.parametrize(("preset", "kinds_of_block"), [("smolgpt", 1), ("sprint", 2)])
def test_blocks_share_a_graph_and_nothing_recompiles_after_the_first_step(
    here, monkeypatch, preset, kinds_of_block
):
    torch.compiler.reset()
    graphs, after_one_step = [], []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr("slm_cli.train.execution.compiler_error", lambda device: None)
    monkeypatch.setattr(
        run_module, "compile_blocks", lambda model, task: compile_blocks(model, task, backend)
    )
    settings = (
        f"model.preset={preset}",
        "model.n_layer=4",
        "train.micro_batch=3",
        "train.save_every=4",
        "train.steps=9",
        "train.compile=true",
    )
    assert run(*settings, callback=At(1, lambda: after_one_step.append(len(graphs)))).sample
    assert (
        after_one_step == [len(graphs)] == [2 * (kinds_of_block + 1)]
    )  # with the loss, to train and validate


def test_training_from_python_changes_nothing_in_the_process(here, monkeypatch):
    def process_state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        settings = torch.get_num_threads(), torch.get_float32_matmul_precision(), torch.is_grad_enabled()
        return handlers, settings, torch.get_rng_state().tolist(), dict(os.environ)

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("slm_cli.train.distributed.usable_cpus", lambda: 1)
    monkeypatch.setattr("ctypes.CDLL", None)  # as mallopt would need
    before, during, stop = process_state(), [], threading.Event()
    callbacks = [At(2, lambda: during.append(process_state())), At(3, stop.set)]
    result = run_module.train(recipe("model.dropout=0.1"), "cpu", callbacks, stop)
    assert (result.step, result.stopped) == (4, True)
    assert during[0][0] == before[0] and process_state() == before


def test_an_edit_to_the_logits_is_trained(monkeypatch):
    unedited = Transformer.logits
    monkeypatch.setattr(Transformer, "logits", lambda self, hidden: unedited(self, hidden).tanh())
    subject = train_step()
    wanted = subject.model(torch.from_numpy(batch().inputs), torch.from_numpy(batch().targets)).loss.item()
    assert subject(1, batch(), math.inf).item() == pytest.approx(wanted)


def test_parameters_that_an_edit_leaves_unused_do_not_stop_the_step():
    subject = train_step()
    subject.model.blocks[0].ffn.forward = torch.zeros_like
    assert subject(1, batch(), math.inf).isfinite()
