"""Steps replayed from a graph, and when a run chooses them. Recorded operations stand in for CUDA."""

import json
import math
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from slm_cli.arch.zoo import preset
from slm_cli.checkpoint.native import load_native
from slm_cli.errors import SlmError
from slm_cli.recipe import Recipe, TrainSection
from slm_cli.train import execution, graph, hardware, memory, optim
from slm_cli.train import run as run_module
from slm_cli.train.hyperparameters import choose_hyperparameters
from slm_cli.train.plan import Plan
from slm_cli.train.tasks import LanguageModelling
from tests.runs import At, assert_identical, column, recipe, run


class Recording(TorchDispatchMode):
    """As in a CUDA graph: the same operations run again, with the same arguments, on the same memory."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = function(*args, **kwargs or {})
        self.calls.append((function, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for function, args, kwargs, recorded in self.calls:
            for old, new in zip(tree_leaves(recorded), tree_leaves(function(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.fixture
def graphs(monkeypatch):
    """Makes every later run a graphed one. Returns the list of the steps that were replayed."""
    replays = []

    def capture(step):
        step()
        with Recording() as recording:
            output = step()
        return lambda: (replays.append(recording.replay()), output)[1]

    def turn_on():
        choose = execution.choose_execution
        monkeypatch.setattr(graph, "capture", capture)
        monkeypatch.setattr(
            run_module, "choose_execution", lambda *args: choose(*args)._replace(is_graphed=True)
        )
        return replays

    return turn_on


def write_conversations(here):
    rows = [json.dumps({"instruction": f"{n}?", "output": "yes " * (n % 3 + 1)}) for n in range(60)]
    (here / "chat.jsonl").write_text("\n".join(rows))


CASES = {
    "text": [],
    "micro-batches and dropout": ["train.micro_batch=3", "model.dropout=0.2"],
    "adamw": ["train.optimizer=adamw", "model.preset=gpt2"],
    "conversations": ["data.source=chat.jsonl", "model.block_size=96", "train.batch_tokens=192"],
    "sprint": ["model.preset=sprint", "train.micro_batch=3", "train.embedding_decay=2"],
    "bf16": ["train.precision=bf16"],
    "fp16": ["train.precision=fp16"],
}


@pytest.mark.parametrize("case", CASES)
def test_replayed_steps_follow_eager_ones(here, graphs, monkeypatch, case):
    monkeypatch.setattr(optim, "_FP16_SCALE", 2.0**20)  # so that fp16 skips some steps
    write_conversations(here)
    settings = ("train.steps=10", *CASES[case])
    run(*settings, out="eager")
    replays = graphs()
    run(*settings)
    assert len(replays) == 10
    tolerance = 0.02 if "16" in case else 1e-4
    for name in ("loss", "val_loss"):
        assert column(here / "run", name) == pytest.approx(column(here / "eager", name), abs=tolerance)
    ours, eager = (load_native(here / name / "latest.safetensors") for name in ("run", "eager"))
    assert [ours.state[key] for key in ("updates", "fp16_scale")] == [
        eager.state[key] for key in ("updates", "fp16_scale")
    ]
    assert (ours.info["skipped"] > 0) == (case == "fp16")


def test_a_graphed_run_resumes_exactly(here, graphs):
    graphs()
    run("model.dropout=0.1", "train.steps=10", out="whole")
    with pytest.raises(ZeroDivisionError):
        run("model.dropout=0.1", "train.steps=10", callback=At(7, lambda: 1 / 0))
    run("model.dropout=0.1", "train.steps=10")
    assert_identical(here / "run", here / "whole")


def test_a_step_that_cannot_be_captured_runs_without_a_graph(here, graphs, monkeypatch, caplog):
    class Waiting(LanguageModelling):
        def loss(self, model, batch):
            assert batch.inputs.max().item() >= 0
            return super().loss(model, batch)

    monkeypatch.setattr(run_module, "LanguageModelling", Waiting)
    settings = ("train.precision=fp16", "train.steps=6")
    run(*settings, out="eager")
    replays = graphs()
    run(*settings)
    assert not replays and caplog.text.count("could not be captured") == 1
    assert_identical(here / "run", here / "eager")


@pytest.mark.parametrize("in_validation", [False, True])
def test_running_out_of_memory_drops_the_graph_and_goes_on(here, graphs, monkeypatch, caplog, in_validation):
    replays = graphs()

    class Hungry(LanguageModelling):
        def loss(self, model, batch):
            beside_graph = len(replays) == 5 and "beside the CUDA graph" not in caplog.text
            if beside_graph if in_validation else model.training and len(batch.inputs) > 2:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return super().loss(model, batch)

    monkeypatch.setattr(run_module, "LanguageModelling", Hungry)
    assert run("train.steps=10").step == 10
    micro_batch = load_native(here / "run/latest.safetensors").info["micro_batch"]
    assert (len(replays), micro_batch) == ((5, 8) if in_validation else (0, 2))


@pytest.fixture
def h100(monkeypatch):
    monkeypatch.setattr(hardware.Hardware, "memory", 80 * 10**9)
    monkeypatch.setattr(execution, "compiler_error", lambda device: None)
    return hardware.Hardware(torch.device("cuda"), "bf16", 989e12)


def plan(config, **settings):
    recipe = Recipe("x", train=TrainSection(**settings))
    text = SimpleNamespace(train=SimpleNamespace(longest=0), validation=[], is_chat=False)
    return Plan(recipe, config, text, choose_hyperparameters(recipe, config, config.block_size))


QUICKSTART = preset("smolgpt", n_layer=4, n_embd=128, block_size=128, vocab_size=2048)
MIDDLING = preset("smolgpt", n_layer=6, n_embd=384, vocab_size=16_000)


@pytest.mark.parametrize(
    ("config", "settings", "ranks", "wanted"),
    [
        (QUICKSTART, {"tokens": 1_200_000}, 1, (16, False, True)),
        (MIDDLING, {"tokens": 24 * 10**6}, 1, (16, False, True)),
        (MIDDLING, {"tokens": 200 * 10**6}, 1, (64, True, True)),
        (
            MIDDLING,
            {"tokens": 10**9, "batch_tokens": 16_384},
            2,
            (8, False, False),
        ),  # bound by launches anyway
        (MIDDLING, {"tokens": 10**6, "activation_checkpointing": True}, 1, (4, False, False)),
        (preset("smolgpt"), {"tokens": 2 * 10**9}, 1, (64, True, False)),
    ],
)
def test_what_a_gpu_run_chooses(h100, config, settings, ranks, wanted):
    assert execution.choose_execution(plan(config, **settings), h100, ranks)[:3] == wanted


@pytest.mark.parametrize(("config", "measured"), [(preset("smolgpt"), 33e9), (preset("cyberslm"), 13e9)])
def test_the_memory_estimate_is_just_above_what_an_h100_used(h100, config, measured):
    assert 1 <= memory.estimate_memory(config, TrainSection(), h100, 65_536) / measured < 1.2


def test_a_resume_keeps_what_auto_chose_before(h100):
    short = plan(QUICKSTART, steps=10)
    saved = {"ranks": 1, "device": "cuda", "micro_batch": 4, "compiled": True, "tuning": {"steps": 10}}
    assert execution.choose_execution(short, h100, 1, saved)[:2] == (4, True)
    assert not execution.choose_execution(short, h100, 1, saved | {"device": "cpu"}).is_compiled


def test_without_a_compiler_auto_runs_eagerly_and_true_is_refused(monkeypatch, caplog):
    def broken(*_):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr(torch, "compile", broken)
    cpu = hardware.Hardware(torch.device("cpu"), "fp32", 1e9)
    assert not execution.choose_execution(plan(QUICKSTART, tokens=10**12), cpu, 1).is_compiled
    assert "No working C++ compiler found); running eagerly" in caplog.text
    with pytest.raises(SlmError, match=r"train\.compile=false"):
        execution.choose_execution(plan(QUICKSTART, steps=1, compile=True), cpu, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_a_real_graph_follows_eager_steps_through_a_resume(here, monkeypatch, caplog, case):
    write_conversations(here)
    with pytest.raises(ZeroDivisionError):
        run_module.train(recipe(*CASES[case]), "cuda", [At(7, lambda: 1 / 0)])
    features = []
    watcher = At(0, None)
    watcher.on_start = lambda estimate, step: features.append(estimate.hardware)
    run_module.train(recipe(*CASES[case]), "cuda", [watcher])
    assert "CUDA graph" in features[0] and "without one" not in caplog.text
    monkeypatch.setattr(run_module, "GraphedStep", run_module.TrainStep)
    run_module.train(recipe(*CASES[case], out="eager"), "cuda")
    assert column(here / "run", "val_loss") == pytest.approx(column(here / "eager", "val_loss"), abs=0.03)


@pytest.mark.gpu
def test_a_real_capture_that_breaks_leaves_a_gpu_that_trains(here, monkeypatch, caplog):
    class Waiting(LanguageModelling):
        def loss(self, model, batch):
            assert batch.inputs.max().item() >= 0
            return super().loss(model, batch)

    monkeypatch.setattr(run_module, "LanguageModelling", Waiting)
    result = run_module.train(recipe("model.dropout=0.1"), "cuda")
    assert "could not be captured" in caplog.text and result.rows[-1]["val_loss"] < math.log(257) / 1.5
