"""Shows a training run: live on a terminal, as plain lines otherwise."""

import sys
import threading
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from slm_cli.cli.allocator import release_freed_memory
from slm_cli.cli.output import console, notice, printable, progress_bar
from slm_cli.train.callback import RunEstimate, TrainResult
from slm_cli.train.curve import loss_curve
from slm_cli.train.monitor import Monitor

if TYPE_CHECKING:
    from rich.console import RenderableType

_MAX_WIDTH = 78
_CURVE_LINES = 9
_SAMPLE_LINES = 3
_SPARE_COLUMNS = 2  # for the "^C" that a terminal echoes, which would otherwise push the panel down
_SPARE_LINES = 3  # of a short terminal, for the last validations to stay in sight
_REFRESHES_PER_SECOND = 2  # each one holds the GIL, and so the training, for a moment
_STOPPING = "Saving after this step. Ctrl-C again leaves without saving."


class Dashboard(Monitor):
    def __init__(self, stop: threading.Event) -> None:
        super().__init__(notice, is_live=sys.stderr.isatty() and console().is_interactive)
        self._stop = stop
        self._display = ExitStack()  # the bars of preparing the data, and then the live panel

    def __enter__(self) -> "Dashboard":
        self._progress = self._display.enter_context(progress_bar())
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(OSError):  # the terminal has been closed
            self._display.close()

    def on_progress(self, task: str, done: int, total: int | None) -> None:
        self._progress(task, done, total)

    def on_start(self, estimate: RunEstimate, step: int) -> None:
        self._display.close()
        super().on_start(estimate, step)
        if self._is_live:
            from rich.live import Live

            live = Live(
                console=console(),
                get_renderable=lambda: self.panel(*console().size),
                refresh_per_second=_REFRESHES_PER_SECOND,
                transient=True,
                redirect_stdout=False,
            )
            self._display.enter_context(live)

    def on_trained(self) -> None:
        release_freed_memory()

    def panel(self, columns: int, lines: int) -> "RenderableType":
        """The status, the bar, the curve and a sample, as far as a terminal of this size has room."""
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.text import Text

        width, room = min(columns - _SPARE_COLUMNS, _MAX_WIDTH), lines - _SPARE_LINES - 2
        sample = list(Text(printable(self.sample), "dim").wrap(console(), width)) if self.sample else []
        sample_room = min(_SAMPLE_LINES, max(0, room // 3))
        curve = self.curve(width, min(_CURVE_LINES, room - sample_room))
        status = _STOPPING if self._stop.is_set() else self.status(width)
        return Group(
            *map(Text, curve),
            *sample[:sample_room],
            Text(status, "bold", no_wrap=True, overflow="ellipsis"),
            ProgressBar(total=self.steps, completed=self.step, width=width),
        )


def closing_curve(result: TrainResult) -> str:
    width = min(console().width, _MAX_WIDTH) if sys.stderr.isatty() else _MAX_WIDTH
    return "\n".join(loss_curve(result.rows, result.is_held_out, width, _CURVE_LINES))
