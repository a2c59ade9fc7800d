"""The one training loop, for pre-training and fine-tuning, on one device or many."""

import logging
import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from slm_cli.data.training import Batch
from slm_cli.errors import SlmError
from slm_cli.train.learner import Learner
from slm_cli.train.metrics import Metrics, Row
from slm_cli.train.plan import Plan
from slm_cli.train.saver import Saver
from slm_cli.train.signals import StopRequest, handling_stops
from slm_cli.train.watcher import Watcher

log = logging.getLogger(__name__)

_SKIPS_IN_A_ROW = 3  # stop the run
_FP16_SKIPS_IN_A_ROW = 16  # the loss scale may have to halve many times
_DIVERGED = 3  # times the loss of knowing nothing, or of the starting weights if that is higher
_VALIDATION_TOKENS = 1 << 20  # on the host at once


@dataclass
class Tally:
    """Where a run stands. Batches and dropout follow from the step, so this and the tensors are all."""

    step: int = 0
    seconds: float = 0.0
    train_loss: float | None = None
    val_loss: float | None = None
    first_val_loss: float = 0.0
    best_val_loss: float | None = None
    skipped: int = 0
    skipped_in_a_row: int = 0
    unlogged_loss: float = 0.0  # summed over the steps since the last row
    unlogged_steps: int = 0

    @classmethod
    def restore(cls, info: dict[str, Any]) -> Self:
        return cls(**{field.name: info[field.name] for field in fields(cls)})


@dataclass
class Recorder:
    """What only the main process has."""

    metrics: Metrics
    saver: Saver
    watcher: Watcher


class Loop:
    def __init__(self, plan: Plan, learner: Learner, tally: Tally, recorder: Recorder | None) -> None:
        self.plan, self.learner, self.tally, self.recorder = plan, learner, tally, recorder
        self._losses: list[Tensor] = []  # still on the device
        self._origin = time.monotonic() - tally.seconds
        self._saved_at = time.monotonic()
        self._busy_since, self._busy_seconds, self._busy_steps = time.monotonic(), 0.0, 0

    def run(self) -> int:
        """Train to the end of the budget and return 0, or to a signal and return its number."""
        train, steps, tally = self.plan.recipe.train, self.plan.tuning.steps, self.tally
        log_every = train.log_every or min(max(steps // 50, 1), 20)
        eval_every = train.eval_every or min(max(-(-steps // 5), 20), 500)
        request = StopRequest()
        with handling_stops(request):
            if tally.step == 0:
                tally.first_val_loss = self._validate()
            self._busy_since = time.monotonic()
            for batch in self._batches():
                tally.step += 1
                self._losses.append(self.learner.step(tally.step, batch, self._ceiling))
                self._busy_steps += 1
                overdue = time.monotonic() - self._saved_at > 60 * train.save_minutes
                stop, overdue_anywhere = self.learner.world.highest(request.number, overdue)
                last = tally.step == steps
                logs, validates = (last or tally.step % every == 0 for every in (log_every, eval_every))
                saves = (
                    last
                    or bool(stop or overdue_anywhere)
                    or tally.step % (train.save_every or eval_every) == 0
                )
                if logs or validates or saves:
                    self._pause(logs, validates, saves)
                if self.recorder:
                    self.recorder.watcher.stepped(tally.step)
                if stop:
                    break
            if self.recorder:
                self.recorder.saver.wait()
            self.learner.world.highest(0)  # a launcher may end the others once one has left
        return 0 if tally.step == steps else stop

    @property
    def _ceiling(self) -> float:
        """A loss above this is divergence, although it is finite."""
        return _DIVERGED * max(math.log(self.plan.config.vocab_size), self.tally.first_val_loss, 5)

    def _batches(self) -> Iterator[Batch]:
        steps = range(self.tally.step, self.plan.tuning.steps)
        if self.learner.world.device.type == "cpu":
            yield from map(self.plan.batch, steps)
            return
        with ThreadPoolExecutor(1) as reader:  # reads from disk while the device works
            ahead = reader.submit(self.plan.batch, steps[0])
            for step in steps:
                batch, ahead = ahead.result(), reader.submit(self.plan.batch, min(step + 1, steps[-1]))
                yield batch

    def _pause(self, logs: bool, validates: bool, saves: bool) -> None:
        """The only place where the host waits for the device."""
        tally = self.tally
        self._count_losses()
        self._busy_seconds += time.monotonic() - self._busy_since
        if logs:
            self._log_training()
        best = False
        if validates:
            loss = self._validate()
            if best := tally.best_val_loss is None or loss < tally.best_val_loss:
                tally.best_val_loss = loss
        elif saves:  # no loss has yet been taken with the weights of this step
            self._checked(self.learner.validate([self.plan.data.val.take(np.arange(1))]))
        if self.recorder and (saves or best):
            tally.seconds = time.monotonic() - self._origin
            optimizer = self.learner.optimizer
            info = asdict(tally) | {"micro_batch": self.learner.micro_batch, "ranks": self.learner.world.size}
            self.recorder.metrics.sync()
            self.recorder.saver.save(
                tally.step, info, optimizer.parameters, optimizer.state() if saves else {}, best
            )
        self._busy_since = time.monotonic()
        if saves:
            self._saved_at = self._busy_since

    def _count_losses(self) -> None:
        tally, losses, self._losses = self.tally, torch.stack(self._losses).tolist(), []
        scaled = self.learner.optimizer.scaled
        for step, loss in enumerate(losses, tally.step - len(losses) + 1):
            if math.isnan(loss):
                tally.skipped += 1
                tally.skipped_in_a_row += 1
                if tally.skipped_in_a_row >= (_FP16_SKIPS_IN_A_ROW if scaled else _SKIPS_IN_A_ROW):
                    raise self._diverged(step)
                if not scaled:
                    log.warning("Step %d was skipped: its loss or gradient was out of range.", step)
            else:
                tally.skipped_in_a_row = 0
                tally.unlogged_loss += loss
                tally.unlogged_steps += 1

    def _log_training(self) -> None:
        tally, tuning = self.tally, self.plan.tuning
        if tally.unlogged_steps:
            tally.train_loss = tally.unlogged_loss / tally.unlogged_steps
            speed = self._busy_steps * tuning.batch_tokens / max(self._busy_seconds, 1e-9)
            skipped = {"skipped": tally.skipped} if tally.skipped else {}
            self._write(
                loss=tally.train_loss, lr=tuning.rate(tally.step), tokens_per_s=round(speed, 1), **skipped
            )
        tally.unlogged_loss, tally.unlogged_steps, self._busy_seconds, self._busy_steps = 0.0, 0, 0.0, 0

    def _validate(self) -> float:
        chosen, each = self.plan.val_windows(), max(1, _VALIDATION_TOKENS // self.plan.tuning.context)
        batches = (self.plan.data.val.take(chosen[at : at + each]) for at in range(0, len(chosen), each))
        self.tally.val_loss = self._checked(self.learner.validate(batches))
        self._write(val_loss=self.tally.val_loss)
        return self.tally.val_loss

    def _checked(self, loss: float) -> float:
        if not loss < (self._ceiling if self.tally.step else math.inf):
            raise self._diverged(self.tally.step)
        return loss

    def _diverged(self, step: int) -> SlmError:
        return SlmError(
            f"Training diverged at step {step}; those weights were not saved to {self.plan.recipe.out}. "
            f"Train again with a train.lr below {self.plan.tuning.lr:.2g} and another --out."
        )

    def _write(self, **values: float) -> None:
        if self.recorder:
            step, seconds = self.tally.step, round(time.monotonic() - self._origin, 3)
            row: Row = {
                "step": step,
                "tokens": step * self.plan.tuning.batch_tokens,
                "seconds": seconds,
                **values,
            }
            self.recorder.metrics.write(row)
            self.recorder.watcher.logged(row)
