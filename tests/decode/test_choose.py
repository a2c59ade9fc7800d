import pytest

from slm_cli.decode import choose
from slm_cli.errors import UsageError


@pytest.mark.parametrize(
    ("gpu", "device", "quantize", "expected"),
    [
        (False, "auto", None, "cpu"),
        (True, "auto", None, "cuda-graph"),
        (True, "auto", "int8", "cpu"),
        (True, "cpu", None, "cpu"),
        (True, "cuda:1", None, "cuda-graph"),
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
        ("torch", "cpu", "int8", False, "only on the CPU kernels"),
        ("auto", "cpu", "int4", False, "int8"),
        ("auto", "cpu", None, True, "--compile"),
        ("trch", "cpu", None, False, "Did you mean torch"),
    ],
)
def test_no_option_is_ignored(name, device, quantize, compile, cause):
    with pytest.raises(UsageError, match=cause):
        choose.BackendOptions(name, device, quantize, compile=compile)
