"""Turns Ctrl-C and SIGTERM into a request to stop at the end of the step."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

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


@dataclass
class StopRequest:
    number: int = 0  # of the signal; 0 until one comes
    interrupts: int = 0

    def __call__(self, number: int) -> None:
        """A second Ctrl-C leaves at once. Saves are atomic, so the last one is intact."""
        self.number = self.number or number
        self.interrupts += number == signal.SIGINT
        if self.interrupts > 1:
            os.write(2, b"\x1b[?25h\n" if os.isatty(2) else b"")  # the live display hides the cursor
            os._exit(128 + number)
