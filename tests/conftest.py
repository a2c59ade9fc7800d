import gc
import logging
import os
import signal
from functools import cache
from types import SimpleNamespace

import pytest
import typer.main
from hypothesis import settings

from slm_cli.cli.app import main

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
# A shell's background job ignores Ctrl-C, and the processes that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Keep tests out of the user's cache. Parallel workers share one, so kernels compile once."""
    base = tmp_path_factory.getbasetemp()
    os.environ["SLM_CACHE"] = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache")


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk(monkeypatch):
    """No test cuts the power, and a synced file is slow both to write and to remove."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture(autouse=True)
def _library_logging():
    """Undo the command line's log handler, so that `caplog` sees notices in the next test."""
    yield
    logger = logging.getLogger("slm_cli")
    logger.handlers, logger.propagate = [], True


_build_commands_once = cache(typer.main.get_command)


@pytest.fixture
def slm(capsys, monkeypatch):
    """Run the command line in this process and check its exit status: `slm("--version").out`."""

    monkeypatch.setattr(typer.main, "get_command", _build_commands_once)

    def run(*args, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(arg) for arg in args])
        out, err = capsys.readouterr()
        assert (stop.value.code or 0) == status, err
        return SimpleNamespace(out=out, err=err)

    return run


def pytest_configure():
    """Most objects here belong to imported libraries, and the collector would walk them again and again."""
    gc.set_threshold(100_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
