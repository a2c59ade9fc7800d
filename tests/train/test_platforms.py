"""Apple's GPUs, Windows' file locking and a CPU-only torch, each simulated by its rule."""

import gc
import mmap
import os
import shutil
import signal
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from slm_cli.checkpoint.native import load_native
from slm_cli.errors import SlmError
from slm_cli.model.device import MAX_INNER_SIZE, pick_device
from slm_cli.model.loss import summed_loss
from slm_cli.train import folder, optim
from tests.runs import At, assert_identical, column, run


class InnerSizes(TorchDispatchMode):
    """Records the inner size of every matrix product, those of the backward pass included."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__.rstrip("_")
        if name in ("mm", "bmm", "addmm", "baddbmm"):
            self.seen.add(args[0 if name in ("mm", "bmm") else 1].shape[-1])
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(("vocab_size", "tokens"), [(32_766, 8), (32_767, 8), (151_936, 8), (20, 40_000)])
def test_the_loss_keeps_below_the_inner_size_that_an_m1_gets_wrong(monkeypatch, vocab_size, tokens):
    monkeypatch.setitem(MAX_INNER_SIZE, "cpu", MAX_INNER_SIZE["mps"])
    torch.manual_seed(0)
    hidden = torch.randn(1, tokens, 4, requires_grad=True)
    head = torch.randn(vocab_size, 4, requires_grad=True)
    targets = torch.randint(vocab_size, (1, tokens))
    with InnerSizes() as sizes:
        gradients = torch.autograd.grad(summed_loss(hidden, head, targets, rows=tokens), (hidden, head))
    assert max(sizes.seen) < 32_767
    reference = F.cross_entropy(hidden[0].double() @ head.double().T, targets[0], reduction="sum")
    for got, wanted in zip(gradients, torch.autograd.grad(reference, (hidden, head)), strict=True):
        assert (got - wanted).norm() < 1e-4 * wanted.norm()


@pytest.mark.parametrize("micro_batch", ["auto", "32"])
def test_a_whole_run_keeps_below_a_limit_on_the_inner_size(here, monkeypatch, micro_batch):
    settings = ("train.batch_tokens=512", "train.steps=3", "model.ffn_dim=64")
    run(*settings, out="unlimited")
    monkeypatch.setitem(MAX_INNER_SIZE, "cpu", 200)  # below the vocabulary and the batch
    monkeypatch.setattr("slm_cli.train.hardware._measure_matmul", lambda *_: 1e11)
    with InnerSizes() as sizes:
        run(*settings, f"train.micro_batch={micro_batch}")
    assert 100 < max(sizes.seen) <= 200
    assert column(here / "run", "val_loss") == pytest.approx(column(here / "unlimited", "val_loss"), abs=1e-3)


def test_a_resumed_run_keeps_below_the_limit_too(here, monkeypatch):
    settings = ("train.batch_tokens=512", "model.ffn_dim=64")
    run(*settings, "train.steps=2")
    monkeypatch.setitem(MAX_INNER_SIZE, "cpu", 200)
    run(*settings, "train.steps=3")
    assert load_native(here / "run/latest.safetensors").info["micro_batch"] * 16 <= 200


@pytest.mark.parametrize("setting", ["model.block_size=201", "model.ffn_dim=201"])
def test_a_product_that_cannot_be_split_is_refused(monkeypatch, setting):
    monkeypatch.setitem(MAX_INNER_SIZE, "cpu", 200)
    with pytest.raises(SlmError, match="wrong gradients"):
        run("model.ffn_dim=64", setting)


def test_fp16_on_mps_lowers_its_loss_scale_until_the_gradients_fit(here, monkeypatch):
    monkeypatch.setattr(optim, "_FP16_SCALE", 2.0**24)
    run("train.precision=fp16", out="fused")
    monkeypatch.setattr(optim, "_FUSED_ADAMW_IGNORES_SCALER", {"cpu"})
    run("train.precision=fp16")
    saved = load_native(here / "run/latest.safetensors")
    assert saved.info["skipped"] > 0
    assert saved.state["fp16_scale"] == pytest.approx(2.0 ** (24 - saved.info["skipped"]), rel=0.01)
    assert column(here / "run", "val_loss") == pytest.approx(column(here / "fused", "val_loss"), abs=0.01)


@pytest.fixture
def windows(monkeypatch):
    """No file that is mapped can be renamed, replaced or removed, and no garbage collection helps."""
    inodes = weakref.WeakKeyDictionary()

    class TrackedMapping(mmap.mmap):
        def __init__(self, descriptor, *args, **kwargs):
            if descriptor >= 0:
                inodes[self] = os.fstat(descriptor).st_ino

    def guarded(operation):
        def call(*paths, **options):
            for path in filter(os.path.exists, paths):
                if os.lstat(path).st_ino in inodes.values():
                    raise PermissionError(13, "The file is being used by another process", str(path))
            return operation(*paths, **options)

        return call

    monkeypatch.setattr(mmap, "mmap", TrackedMapping)
    for name in ("replace", "rename", "unlink"):
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))
    monkeypatch.setattr(folder, "_MAPPING_LOCKS_FILES", True)
    gc.disable()
    yield
    gc.enable()


def killed_before_the_renames(path):
    (path / "latest.safetensors").rename(path / "incoming.safetensors")
    (path / "previous.safetensors").rename(path / "latest.safetensors")


def killed_between_the_renames(path):
    (path / "latest.safetensors").rename(path / "incoming.safetensors")


def killed_before_renaming_best(path):
    (path / "best.safetensors").rename(path / "incoming-best.safetensors")


def damage(name, path):
    data = (path / name).read_bytes()
    (path / name).write_bytes(data[:-99] + bytes([data[-99] ^ 1]) + data[-98:])


def damaged_before_renaming_best(path):
    shutil.copy(path / "best.safetensors", path / "incoming-best.safetensors")
    damage("incoming-best.safetensors", path)


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize(
    "accident",
    [
        killed_before_the_renames,
        killed_between_the_renames,
        killed_before_renaming_best,
        damaged_before_renaming_best,
        partial(damage, "latest.safetensors"),
        partial(damage, "best.safetensors"),
    ],
)
def test_a_run_resumes_on_windows(here, windows, caplog, accident, finished):
    run("train.steps=12", out="whole")
    run("train.steps=12", callback=None if finished else At(6, partial(signal.raise_signal, signal.SIGTERM)))
    accident(here / "run")
    assert run("train.steps=12").step == 12
    assert "another program" not in caplog.text
    assert not list(here.glob("run/incoming*.safetensors"))
    assert_identical(here / "run", here / "whole")


@pytest.mark.parametrize("name", ["best", "latest", "previous"])
def test_a_run_on_windows_outlasts_a_program_that_has_a_save_open(here, windows, caplog, name):
    run(out="whole")
    opened = []
    callback = At(12, lambda: opened.append(load_native(here / f"run/{name}.safetensors")))
    assert run(callback=callback).step == 20
    assert "Nothing is lost" in caplog.text
    opened.clear()
    assert not run().trained
    assert_identical(here / "run", here / "whole")


@pytest.mark.parametrize(("cuda_build", "driver"), [(False, True), (False, False), (True, True)])
def test_an_nvidia_machine_with_a_cpu_only_torch_is_told_how_to_get_cuda(
    monkeypatch, caplog, cuda_build, driver
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: cuda_build)
    monkeypatch.setattr(shutil, "which", lambda name: name if driver and name == "nvidia-smi" else None)
    advised = driver and not cuda_build
    pick_device("cpu")
    assert not caplog.text
    pick_device("auto")
    assert caplog.text.count("pytorch.org/get-started") == advised
    with pytest.raises(SlmError, match="built without CUDA" if advised else "finds no cuda device"):
        pick_device("cuda")
