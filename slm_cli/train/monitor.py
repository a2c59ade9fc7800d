"""Follows a run for whoever shows it: a terminal, a notebook or a log."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from statistics import median

from slm_cli.numbers import short_count, short_duration
from slm_cli.train.callback import Callback, RunEstimate
from slm_cli.train.curve import loss_curve
from slm_cli.train.metrics import Row
from slm_cli.train.summary import describe, loss_name

_SECONDS_PER_LINE = 2.0
_ROWS_FOR_ETA = 15  # their median speed leaves out compiling, and a moment's load on the machine


class Monitor(Callback):
    """Writes the outline and each validation as lines, and keeps what a live display draws.

    Without a live display, it writes the training loss every few seconds too.
    """

    def __init__(self, write: Callable[[str], None], is_live: bool) -> None:
        self._write, self._is_live = write, is_live
        self.wants_samples = is_live
        self.rows: list[Row] = []
        self.step = self.steps = 0
        self.sample = ""
        self._recent_rows: deque[Row] = deque(maxlen=_ROWS_FOR_ETA)  # of training, since this start
        self._line_due = 0.0
        self._curve: list[str] = []
        self._curve_key: tuple[int, int, int] | None = None

    def on_resume(self, rows: Sequence[Row]) -> None:
        self.rows = list(rows)

    def on_start(self, estimate: RunEstimate, step: int) -> None:
        self._estimate, self._start_time = estimate, time.monotonic()
        self.step, self.steps = step, estimate.hparams.steps
        for line in describe(estimate):
            self._write(line)
        if step:
            self._write(f"Resuming from step {step:,}.")

    def on_step(self, step: int) -> None:
        self.step = step

    def on_sample(self, step: int, text: str) -> None:
        self.sample = f"At step {step:,}: {' '.join(text.split())}"

    def on_log(self, row: Row) -> None:
        self.rows.append(row)
        self.step = row["step"]
        if "val_loss" in row:
            self._write(self._validation_line(row))
            return
        self._recent_rows.append(row)
        if not self._is_live and (time.monotonic() >= self._line_due or self.step == self.steps):
            self._line_due = time.monotonic() + _SECONDS_PER_LINE
            self._write(self.status())

    def status(self, width: int = 200) -> str:
        """The step, the loss and the speed. What does not fit in `width` is left out, the speed first."""
        rows = list(self._recent_rows)  # a copy, as the training thread may add one
        if not rows:
            return f"{self._position()}  running for {short_duration(time.monotonic() - self._start_time)}"
        speeds = [max(row["tokens_per_s"], 0.1) for row in rows]
        tokens_per_s = speeds[-1]
        seconds_left = (self.steps - self.step) * self._estimate.hparams.batch_tokens / median(speeds)
        optional = [
            f"loss {rows[-1]['loss']:.4f}",
            f"{short_count(tokens_per_s)} tokens/s",
            f"MFU {tokens_per_s / self._estimate.peak_tokens_per_s:.0%}",
        ]
        while True:
            line = "  ".join([self._position(), *optional, f"ETA {short_duration(seconds_left)}"])
            if len(line) <= width or not optional:
                return line
            optional.pop()

    def curve(self, width: int, height: int) -> list[str]:
        """The loss so far. It is drawn again only when the rows or the size have changed."""
        key = (len(self.rows), width, height)
        if key != self._curve_key:
            rows = list(self.rows)  # a copy, as the training thread may add one
            self._curve, self._curve_key = loss_curve(rows, self._estimate.is_held_out, width, height), key
        return self._curve

    def _position(self) -> str:
        return f"step {self.step:>{len(str(self.steps))}}/{self.steps}"

    def _validation_line(self, row: Row) -> str:
        parts = [self._position(), f"{loss_name(self._estimate.is_held_out)} loss {row['val_loss']:.4f}"]
        for name, loss in row.get("val_loss_by_source", {}).items():
            if loss is not None:
                parts.append(f"{name} {loss:.4f}")
        if "val_accuracy" in row:
            parts.append(f"accuracy {row['val_accuracy']:.0%}")
        if row["val_loss"] == row.get("val_loss_average"):
            parts.append("(averaged weights)")
        return "  ".join(parts)
