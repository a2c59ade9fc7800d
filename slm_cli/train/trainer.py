"""The one training loop, for any task, on one device or many."""

import logging
import math
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from slm_cli.data.windows import Batch
from slm_cli.errors import SlmError
from slm_cli.train.averaging import WeightAverage
from slm_cli.train.callback import Callback
from slm_cli.train.checkpointing import Best, Checkpointer, TrainState
from slm_cli.train.hyperparameters import choose_intervals
from slm_cli.train.metrics import Metrics, Row
from slm_cli.train.plan import Plan
from slm_cli.train.step import TrainStep

log = logging.getLogger(__name__)

_MAX_SKIPS_IN_A_ROW = 3
_MAX_FP16_SKIPS_IN_A_ROW = 16  # the loss scale may have to halve many times
_DIVERGENCE_FACTOR = 3
PREFETCHED_STEPS = 2
"""The next batch, and the one that is read while the device works on that."""


class Trainer:
    """Steps, and between them logs, validates and saves. Only the main rank writes."""

    def __init__(
        self,
        plan: Plan,
        train_step: TrainStep,
        average: WeightAverage | None,
        state: TrainState,
        callbacks: Sequence[Callback] = (),
        metrics: Metrics | None = None,
        checkpointer: Checkpointer | None = None,
    ) -> None:
        self.plan, self.train_step, self.average, self.state = plan, train_step, average, state
        self.hparams, self.world = plan.hparams, train_step.world
        self.callbacks, self.metrics, self.checkpointer = callbacks, metrics, checkpointer

        self.log_every, self.eval_every, self.save_every = choose_intervals(
            plan.recipe.train, plan.hparams.steps
        )

        self._pending_losses: list[Tensor] = []  # still on the device
        self._start_time = time.monotonic() - state.elapsed_seconds
        self._last_save_time = time.monotonic()
        self._throughput = _Throughput()

    def train(self, stop: threading.Event) -> None:
        """Train to the end of the budget, or save and return once any rank's `stop` is set."""
        state = self.state
        if state.step == 0:
            state.initial_val_loss, _ = self.validate()
        self._throughput.resume()
        download_error = None
        for batch in self._batches():
            state.step += 1
            self._pending_losses.append(self.train_step(state.step, batch, self._max_loss))
            if self.average:
                self.average.update(state.step)
            self._throughput.steps += 1

            is_overdue = time.monotonic() - self._last_save_time > 60 * self.plan.recipe.train.save_minutes
            try:
                self.plan.wait_for_batches(state.step + PREFETCHED_STEPS, stop)
            except SlmError as error:
                download_error = error
            should_stop, is_overdue_anywhere = self.world.any(
                stop.is_set() or bool(download_error), is_overdue
            )
            should_log, should_validate = self._is_due(self.log_every), self._is_due(self.eval_every)
            should_save = self._is_due(self.save_every) or should_stop or is_overdue_anywhere
            if should_log or should_validate or should_save:
                self._log_validate_save(should_log, should_validate, should_save)
            for callback in self.callbacks:
                callback.on_step(state.step)
            if should_stop:
                break
        if self.checkpointer:
            self.checkpointer.wait()
        self.world.barrier()  # a launcher may end the other ranks once one has left
        if download_error:
            raise SlmError(f"{download_error} The run has saved step {state.step:,}.") from download_error

    def validate(self) -> tuple[float, bool]:
        """The validation loss of the weights or, if lower, of their average; and whether it is that."""
        row = self._validation_row()
        self._check_not_diverged(row["val_loss"])
        self.state.val_loss, average_is_better = row["val_loss"], False
        if self.average and self.state.step:
            with self.average.swapped_in():
                averaged = self._validation_row()
            both = {"val_loss_weights": row["val_loss"], "val_loss_average": averaged["val_loss"]}
            average_is_better = averaged["val_loss"] < row["val_loss"]
            row = (averaged if average_is_better else row) | both
        self._log(row)
        return row["val_loss"], average_is_better

    def _validation_row(self) -> Row:
        """Each score is the mean over the sources, weighted as they are in training."""
        parts, spec = self.plan.data.validation, self.plan.data.spec
        scores = {part.name: self.train_step.evaluate(self.plan.validation_batches(part)) for part in parts}
        row: Row = {
            f"val_{score}": sum(part.share * scores[part.name][score] for part in parts)
            for score in scores[parts[0].name]
        }
        if len(spec.sources) > 1 and not spec.val_source:
            losses = {name: part["loss"] for name, part in scores.items()}
            by_source = [losses.get(str(source)) for source in spec.sources]
            row["val_loss_by_source"] = dict(zip(self._source_names(), by_source, strict=True))
        return row

    def _source_names(self) -> list[str]:
        """Those that the run began with, so that a source keeps its curve under another path."""
        names = list(map(str, self.plan.data.spec.sources))
        first_row = self.metrics.rows[0] if self.metrics and self.metrics.rows else {}
        earlier = list(first_row.get("val_loss_by_source", ()))
        return earlier if len(earlier) == len(names) else names

    def _is_due(self, every: int) -> bool:
        return self.state.step % every == 0 or self.state.step == self.hparams.steps

    def _batches(self) -> Iterator[Batch]:
        steps = range(self.state.step + 1, self.hparams.steps + 1)
        if self.world.device.type == "cpu":
            yield from map(self.plan.batch, steps)
            return
        with ThreadPoolExecutor(1) as reader:  # prefetch: read the next batch while the device works
            upcoming = reader.submit(self.plan.batch, steps[0])
            for step in steps:
                batch = upcoming.result()
                if step < steps[-1]:
                    upcoming = reader.submit(self.plan.batch, step + 1)
                yield batch

    def _log_validate_save(self, should_log: bool, should_validate: bool, should_save: bool) -> None:
        """The only place where the host waits for the device."""
        state = self.state
        self._collect_losses()
        self._throughput.pause()
        if should_log:
            self._log_training()
        new_best: Best | None = None
        if should_validate:
            loss, is_average = self.validate()
            if state.best_val_loss is None or loss < state.best_val_loss:
                state.best_val_loss, new_best = loss, "average" if is_average else "weights"
        elif should_save:
            # No loss has been taken with this step's weights, and ruined ones must not be saved.
            one_window = self.plan.data.validation[0].windows.take([0])
            self._check_not_diverged(self.train_step.evaluate([one_window])["loss"])
        if self.checkpointer and self.metrics and (should_save or new_best):
            state.elapsed_seconds = time.monotonic() - self._start_time
            self.metrics.sync()
            self.checkpointer.save(state, self.train_step, self.average, as_latest=should_save, best=new_best)
        if should_save:
            self._last_save_time = time.monotonic()
        self._throughput.resume()

    def _collect_losses(self) -> None:
        """Fetch the losses since the last call. A NaN stands for a step that was skipped."""
        state, losses = self.state, torch.stack(self._pending_losses).tolist()
        self._pending_losses.clear()
        scales_loss = self.train_step.optimizer.scales_loss
        max_skips = _MAX_FP16_SKIPS_IN_A_ROW if scales_loss else _MAX_SKIPS_IN_A_ROW
        for step, loss in enumerate(losses, start=state.step - len(losses) + 1):
            if not math.isnan(loss):
                state.skips_in_a_row = 0
                state.running_loss += loss
                state.running_steps += 1
                continue
            state.skipped_steps += 1
            state.skips_in_a_row += 1
            if state.skips_in_a_row >= max_skips:
                raise self._diverged(step)
            if not scales_loss:  # with loss scaling, an overflow now and then is routine
                log.warning("Step %d was skipped: its loss or gradient was out of range.", step)

    def _log_training(self) -> None:
        state = self.state
        if state.running_steps:
            state.train_loss = state.running_loss / state.running_steps
            row: Row = {
                "loss": state.train_loss,
                "lr": self.hparams.lr_at(state.step),
                "tokens_per_s": round(self._throughput.steps_per_second * self.hparams.batch_tokens, 1),
            }
            if state.skipped_steps:
                row["skipped"] = state.skipped_steps
            self._log(row)
        state.running_loss, state.running_steps = 0.0, 0
        self._throughput = _Throughput()

    def _log(self, values: Row) -> None:
        if self.metrics:
            step, seconds = self.state.step, round(time.monotonic() - self._start_time, 3)
            row = {"step": step, "tokens": step * self.hparams.batch_tokens, "seconds": seconds, **values}
            self.metrics.write(row)
            for callback in self.callbacks:
                callback.on_log(row)

    @property
    def _max_loss(self) -> float:
        """A finite loss above this is divergence too: a few times a uniform guess's, or the start's."""
        uniform_loss = math.log(self.plan.config.vocab_size)
        return _DIVERGENCE_FACTOR * max(uniform_loss, self.state.initial_val_loss, 5)

    def _check_not_diverged(self, loss: float) -> None:
        limit = self._max_loss if self.state.step else math.inf
        if math.isnan(loss) or loss >= limit:
            raise self._diverged(self.state.step)

    def _diverged(self, step: int) -> SlmError:
        return SlmError(
            f"Training diverged at step {step}; those weights were not saved to {self.plan.recipe.out}. "
            f"Train again with a train.lr below {self.hparams.lr:.2g} and another --out."
        )


class _Throughput:
    """A stopwatch for steps alone. It is paused while the run validates and saves."""

    def __init__(self) -> None:
        self.steps, self._seconds, self._resumed_at = 0, 0.0, time.monotonic()

    def resume(self) -> None:
        self._resumed_at = time.monotonic()

    def pause(self) -> None:
        self._seconds += time.monotonic() - self._resumed_at

    @property
    def steps_per_second(self) -> float:
        return self.steps / max(self._seconds, 1e-9)
