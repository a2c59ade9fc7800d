import sys

import pytest

from slm_cli.arch.zoo import preset
from slm_cli.decode import choose
from slm_cli.decode.cpu.backend import CpuBackend
from slm_cli.decode.settings import Sampling
from slm_cli.errors import SlmError, UsageError
from tests.models import random_weights, small_config


@pytest.mark.parametrize(
    ("gpu", "device", "quantize", "expected"),
    [
        (False, "auto", None, "cpu"),
        (True, "auto", None, "triton"),
        (True, "auto", "int8", "cpu"),
        (True, "cpu", None, "cpu"),
        (True, "cuda:1", None, "triton"),
        (False, "mps", None, "torch"),
    ],
)
def test_auto(monkeypatch, gpu, device, quantize, expected):
    monkeypatch.setattr(choose, "_has_cuda", lambda: gpu)
    assert choose.BackendOptions("auto", device, quantize).candidates()[0] == expected


@pytest.mark.parametrize(
    ("name", "device", "quantize", "compile", "cause"),
    [
        ("cpu", "cuda", None, False, "cannot run on"),
        ("cuda-graph", "cpu", None, False, "cannot run on"),
        ("triton", "cpu", None, False, "TRITON_INTERPRET"),
        ("triton", "cuda", None, True, "--compile"),
        ("torch", "cpu", "int8", False, "only on the CPU kernels"),
        ("auto", "cpu", "int4", False, "int8"),
        ("auto", "cpu", None, True, "--compile"),
        ("trch", "cpu", None, False, "Did you mean torch"),
    ],
)
def test_no_option_is_ignored(name, device, quantize, compile, cause):
    with pytest.raises(UsageError, match=cause):
        choose.BackendOptions(name, device, quantize, compile=compile)


CONFIG = small_config("smolgpt")


@pytest.fixture
def opened(monkeypatch):
    """What `open_backend` gives on a machine with a GPU, with a name for a back end that needs torch."""
    monkeypatch.setattr(choose, "_has_cuda", lambda: True)
    monkeypatch.setattr(choose, "_open_on_torch", lambda name, *_: name)
    return lambda workload=None, **options: choose.open_backend(
        choose.BackendOptions(**options), CONFIG, random_weights(CONFIG), workload
    )


def test_a_small_job_does_not_wait_for_cuda(opened, monkeypatch):
    small, large = (choose.Workload.of(["Hello"] * count, Sampling()) for count in (1, 1000))
    assert opened(large) == opened() == opened(small, device="cuda") in ("triton", "cuda-graph")
    assert opened(small, compile=True) == "cuda-graph"
    monkeypatch.delattr(choose, "_has_cuda")  # which would import torch
    assert isinstance(opened(small), CpuBackend)


def test_the_estimate_follows_the_model_and_the_prompt():
    def seconds(prompt, **sizes):
        return choose.Workload.of([prompt], Sampling()).cpu_seconds(preset("smolgpt", **sizes), 2, threads=8)

    assert seconds("Hi") < 4 < min(seconds("Hi", n_embd=1024), seconds("x" * 10_000))


def test_without_triton_auto_steps_down_and_asking_for_it_fails(opened, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "slm_cli.decode.triton.backend", None)
    assert opened() == "cuda-graph"
    assert len(caplog.messages) == 1 and "Triton cannot be imported" in caplog.text
    with pytest.raises(SlmError, match="--backend triton cannot run"):
        opened(name="triton")
