import gc
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest

from slm_cli.decode.backend import Span
from slm_cli.decode.cpu.backend import CpuBackend
from tests.models import random_weights, small_config

CONFIG = small_config("smolgpt", block_size=4096)
PROMPT = [Span(0, 0, list(range(40)))]


def running_backend(threads):
    backend = CpuBackend(CONFIG, random_weights(CONFIG), threads=threads)
    backend.reserve(1, CONFIG.block_size)
    backend.forward(PROMPT)
    return backend


def new_threads(before):
    return [thread for thread in threading.enumerate() if thread not in before]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the state of a thread")
def test_idle_workers_sleep_and_wake_again():
    before = threading.enumerate()
    backend = running_backend(3)
    workers = [psutil.Process(thread.native_id) for thread in new_threads(before)]
    assert len(workers) == 2

    def switches_once_asleep():
        for _ in range(1000):
            seen = [worker.num_ctx_switches() for worker in workers]
            time.sleep(0.03)
            asleep = all(worker.status() == psutil.STATUS_SLEEPING for worker in workers)
            if asleep and seen == [worker.num_ctx_switches() for worker in workers]:
                return seen
        pytest.fail("the workers never slept")

    first = switches_once_asleep()
    backend.forward(PROMPT)
    assert all(old != new for old, new in zip(first, switches_once_asleep(), strict=True))


def test_workers_stop_when_the_back_end_is_dropped():
    before = threading.enumerate()
    backend = running_backend(4)
    assert len(new_threads(before)) == 3
    gc.disable()  # no cycle may keep them, or the weights, alive
    try:
        del backend
        assert not new_threads(before)
    finally:
        gc.enable()


def test_more_threads_than_cores_agree_with_one_every_time():
    expected, backend = running_backend(1).forward(PROMPT), running_backend(9)
    for _ in range(200):
        assert np.array_equal(backend.forward(PROMPT), expected)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_caller_finishes_alone_where_the_workers_are_gone():
    backend = running_backend(3)
    expected = backend.forward(PROMPT).copy()
    if (child := os.fork()) == 0:  # which has no other thread
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        os._exit(0 if np.array_equal(backend.forward(PROMPT), expected) else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_ctrl_c_ends_a_long_prefill_after_one_pass_and_spoils_nothing(monkeypatch):
    backend, passes = running_backend(2), []
    expected, run = backend.forward(PROMPT).copy(), backend.pool.run

    def interrupted(program, rows):
        passes.append(rows)
        run(program, rows)
        signal.raise_signal(signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(backend.pool, "run", interrupted)
        backend.forward([Span(0, 0, [1] * CONFIG.block_size)])
    signal.signal(signal.SIGINT, handler)
    assert sum(passes) <= 200
    assert np.array_equal(backend.forward(PROMPT), expected)


def test_a_process_that_keeps_its_back_end_exits_cleanly_without_heavy_imports():
    running_backend(2)  # fills the cache
    script = (
        "import sys; from slm_cli.decode.cpu.backend import *; from tests.models import *\n"
        "config = small_config('smolgpt'); backend = CpuBackend(config, random_weights(config), threads=4)\n"
        "backend.reserve(1, 1); backend.forward([Span(0, 0, [1])])\n"
        "print({'numba', 'torch'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "set()\n", "")


def test_there_are_never_more_threads_than_cores_and_a_tiny_model_gets_one():
    assert running_backend(100_000).pool.size == 9
    assert running_backend(None).pool.size == 1
