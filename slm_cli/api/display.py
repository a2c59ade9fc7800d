"""Shows a run that was started from Python: in one updating output in a notebook, as lines elsewhere."""

import sys

from slm_cli.progress import describe_progress, progress_lines
from slm_cli.train.callback import RunEstimate
from slm_cli.train.monitor import Monitor

_WIDTH, _CURVE_LINES = 78, 9
_RECENT_LINES = 6  # a long run has hundreds of validations


def open_display() -> "Display":
    # IPython is loaded already if this runs in it. Its terminal has no kernel, and cannot update an output.
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return NotebookDisplay() if hasattr(shell, "kernel") else Display()


class Display(Monitor):
    def __init__(self, is_live: bool = False) -> None:
        super().__init__(self.write, is_live)
        self._progress = progress_lines(self.write)

    def on_progress(self, task: str, done: int, total: int | None) -> None:
        self._progress(task, done, total)

    def write(self, line: str) -> None:
        print(line, file=sys.stderr, flush=True)

    def refresh(self) -> None:
        """Called now and then by the thread that waits for the run."""

    def finish(self, ending: str) -> None:
        self.write(ending)


class NotebookDisplay(Display):
    """The training thread only records. The cell's own thread draws, so the output stays in that cell."""

    def __init__(self) -> None:
        from IPython.display import display

        super().__init__(is_live=True)
        self._outline: list[str] = []
        self._lines: list[str] = []
        self._task, self._ending, self._shown = "Starting…", "", ""
        self._output = display({"text/plain": self._task}, raw=True, display_id=True)

    def on_progress(self, task: str, done: int, total: int | None) -> None:
        self._task = describe_progress(task, done, total)

    def on_start(self, estimate: RunEstimate, step: int) -> None:
        super().on_start(estimate, step)
        self._outline, self._lines = self._lines, []

    def write(self, line: str) -> None:
        self._lines.append(line)

    def refresh(self) -> None:
        parts = [self._outline, self._lines[-_RECENT_LINES:]]
        if self._outline:
            parts += [self.curve(_WIDTH, _CURVE_LINES), [self.sample] if self.sample else []]
        parts.append([self._ending or (self.status() if self._outline else self._task)])
        text = "\n\n".join("\n".join(lines) for lines in parts if lines)
        if text != self._shown:
            self._shown = text
            self._output.update({"text/plain": text}, raw=True)

    def finish(self, ending: str) -> None:
        self._ending, self.sample = ending, ""
        self.refresh()
