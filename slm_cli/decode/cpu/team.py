"""The threads that run programs of kernels. The caller is one of them; the rest sleep when idle."""

import ctypes
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from slm_cli.decode.cpu.layout import CALL_WORDS, LINE_WORDS, STEP_WORDS, zeros
from slm_cli.decode.cpu.native import kernel

Call = tuple[int | np.ndarray, ...]
"""A kernel's address, and its arguments after `(part, parts, rows)`. An array stands for its address."""


class Step(NamedTuple):
    """A thread runs its share of `first` and then of `second`. Every share ends before the next step."""

    first: Call
    second: Call = ()
    weights: np.ndarray | None = None  # what the threads can start to fetch while they wait for this step


class Program:
    """Steps as the table that the threads read."""

    def __init__(self, steps: Iterable[Step]) -> None:
        self.steps = list(steps)  # keeps the arrays alive
        self.table = np.zeros((len(self.steps), STEP_WORDS), np.int64)
        self.address = self.table.ctypes.data
        for index, (*calls, weights) in enumerate(self.steps):
            for start, call in zip((0, CALL_WORDS), calls, strict=True):
                words = [arg.ctypes.data if isinstance(arg, np.ndarray) else arg for arg in call]
                self.table[index, start : start + len(words)] = words
            if index and weights is not None:
                self.table[index - 1, -2:] = weights.ctypes.data, weights.nbytes


class Team:
    def __init__(self, size: int) -> None:
        self.size = size
        board = zeros((2 + size) * LINE_WORDS, dtype=np.int64)
        native = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 7)(kernel("schedule.work"))
        address, yield_core = board.ctypes.data, _yield_core()

        def work(me: int, program: int = 0, steps: int = 0, rows: int = 0, board: object = board) -> None:
            native(address, me, size, yield_core, program, steps, rows)  # ctypes lets go of the GIL

        self._work = work
        self._helpers = [_Helper(work, me) for me in range(1, size)]
        weakref.finalize(self, _dismiss, self._helpers)  # at exit too, before the code is unloaded

    def run(self, program: Program, rows: int) -> None:
        for helper in self._helpers:
            if not helper.wanted.is_set():
                helper.wanted.set()
        self._work(0, program.address, len(program.steps), rows)


class _Helper(threading.Thread):
    """A call that it misses costs only speed, since the other threads take over its shares."""

    def __init__(self, work: Callable[[int], None], me: int) -> None:
        super().__init__(name=f"slm-cpu-{me}", daemon=True)
        self.work, self.me, self.wanted, self.dismissed = work, me, threading.Event(), False
        self.start()

    def run(self) -> None:
        while not self.dismissed and self.wanted.wait():
            self.work(self.me)
            self.wanted.clear()


def _dismiss(helpers: list[_Helper]) -> None:
    for helper in helpers:
        helper.dismissed = True
        helper.wanted.set()
    for helper in helpers:
        if helper is not threading.current_thread():  # the collector may run on any thread
            helper.join()


def _yield_core() -> int:
    """The address of the system's function that offers this core to another thread."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0
