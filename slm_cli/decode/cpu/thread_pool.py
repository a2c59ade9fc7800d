"""The threads that run programs of kernels. The caller is one of them; the rest sleep when idle."""

import ctypes
import os
import sys
import threading
import weakref
from array import array
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from slm_cli.decode.cpu.layout import CALL_WORDS, LINE_WORDS, PHASE_WORDS, zeros
from slm_cli.decode.cpu.native import kernel

Call = tuple[int | np.ndarray, ...]
"""A kernel's address, and its arguments after `(part, parts, rows)`. An array stands for its address."""


class Phase(NamedTuple):
    """A thread runs its part of `first` and then of `second`. Every part ends before the next phase."""

    first: Call
    second: Call = ()
    weights: np.ndarray | None = None  # what the threads can prefetch while they wait for this phase


class Program:
    """Phases as the table that the threads read."""

    def __init__(self, phases: Iterable[Phase]) -> None:
        self.phases = list(phases)  # keeps the arrays alive
        self.table = np.zeros((len(self.phases), PHASE_WORDS), np.int64)
        self.address = self.table.ctypes.data
        for index, (*calls, weights) in enumerate(self.phases):
            for start, call in zip((0, CALL_WORDS), calls, strict=True):
                words = [arg.ctypes.data if isinstance(arg, np.ndarray) else arg for arg in call]
                self.table[index, start : start + len(words)] = words
            if index and weights is not None:
                self.table[index - 1, -2:] = weights.ctypes.data, weights.nbytes


class ThreadPool:
    def __init__(self, size: int) -> None:
        self.size = size
        control = zeros((2 + size) * LINE_WORDS, dtype=np.int64)
        native = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 7)(kernel("worker.work"))
        address, yield_core = control.ctypes.data, _yield_core()

        def work(
            thread: int, program: int = 0, phases: int = 0, rows: int = 0, _keep: object = control
        ) -> None:
            native(address, thread, size, yield_core, program, phases, rows)  # ctypes releases the GIL

        self._work, self._one_call = work, Program([Phase(())])
        self._one_call_words = self._one_call.table.data.cast("B").cast("q")
        self._workers = [_Worker(work, thread) for thread in range(1, size)]
        # This runs at exit too, before the machine code is unloaded.
        weakref.finalize(self, _shut_down, self._workers, os.getpid())

    def run(self, program: Program, rows: int) -> None:
        for worker in self._workers:
            if not worker.wake.is_set():
                worker.wake.set()
        self._work(0, program.address, len(program.phases), rows)

    def call(self, rows: int, *words: int) -> None:
        """Run one kernel, given its address and arguments, without the cost of building a program."""
        self._one_call_words[: len(words)] = array("q", words)
        self.run(self._one_call, rows)


class _Worker(threading.Thread):
    """A call that it misses costs only speed, since the other threads steal its parts."""

    def __init__(self, work: Callable[[int], None], thread: int) -> None:
        super().__init__(name=f"slm-cpu-{thread}", daemon=True)
        self.work, self.thread, self.wake, self.stopping = work, thread, threading.Event(), False
        self.start()

    def run(self) -> None:
        while not self.stopping and self.wake.wait():
            self.work(self.thread)
            self.wake.clear()


def _shut_down(workers: list[_Worker], pid: int) -> None:
    if pid != os.getpid():  # a forked child has none of these threads, and their locks may be held
        return
    for worker in workers:
        worker.stopping = True
        worker.wake.set()
    for worker in workers:
        if worker is not threading.current_thread():  # the collector may run on any thread
            worker.join()


def _yield_core() -> int:
    """The address of the system's function that offers this core to another thread."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0
