"""Turns Ctrl-C and SIGTERM into a request to stop at the end of the step."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from slm_cli.train.callback import Callback, RunEstimate

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextmanager
def handling_stops(handler: Callable[[int], None]) -> Iterator[None]:
    """Send the stop signals to `handler`, but for a hang-up that `nohup` has asked to ignore."""
    handled = [
        number
        for number in STOP_SIGNALS
        if threading.current_thread() is threading.main_thread()
        and (number in (signal.SIGINT, signal.SIGTERM) or signal.getsignal(number) != signal.SIG_IGN)
    ]
    before = {number: signal.signal(number, lambda number, _: handler(number)) for number in handled}
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)


class StopOnSignal(Callback, ExitStack):
    """Sets `stop` on a signal, from the first step on. Before that there is nothing to save."""

    def __init__(self) -> None:
        super().__init__()
        self.stop = threading.Event()
        self.first_signal = 0
        self._interrupts = 0

    def on_start(self, estimate: RunEstimate, step: int) -> None:
        self.enter_context(handling_stops(self._handle))

    def _handle(self, number: int) -> None:
        """A second Ctrl-C leaves at once. Saves are atomic, so the last one is intact."""
        if number == signal.SIGINT:
            self._interrupts += 1
        if self._interrupts > 1:
            os.write(2, b"\x1b[?25h\n" if os.isatty(2) else b"")  # the live display hides the cursor
            os._exit(128 + number)
        if not self.first_signal:  # so that a signal during Event.set() does not wait for its lock
            self.first_signal = number
            self.stop.set()
