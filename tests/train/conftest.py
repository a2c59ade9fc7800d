from functools import cache

import pytest

from slm_cli.train import hardware, sample
from tests.runs import write_project


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    """A working directory with small.toml and corpus.txt."""
    monkeypatch.chdir(tmp_path)
    write_project(tmp_path)
    return tmp_path


_measure_once = cache(hardware._measure_matmul)


@pytest.fixture(autouse=True)
def _short_start_and_end(monkeypatch):
    """Timing the CPU and writing the closing sample take as long as a test's whole training."""
    monkeypatch.setattr(hardware, "_measure_matmul", _measure_once)
    monkeypatch.setattr(sample, "_CLOSING_TOKENS", 6)
