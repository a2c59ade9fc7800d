"""Turns a budget in minutes into steps, by timing steps that change nothing."""

import logging
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import replace

from slm_cli.arch.adapters import count_adapter_parameters
from slm_cli.arch.tensors import count_parameters
from slm_cli.numbers import short_duration
from slm_cli.train.hyperparameters import Hyperparameters, choose_hyperparameters, choose_intervals
from slm_cli.train.plan import Plan
from slm_cli.train.step import TrainStep

log = logging.getLogger(__name__)

_TIMING_SHARE = 0.03  # of the budget, up to:
_MAX_TIMING_SECONDS = 10
_ROUND_SECONDS = 0.05  # steps are timed in rounds of this length, in which a GPU's host can run ahead
_SAVE_BYTES_PER_SECOND = 500e6
_SAVED_BYTES_PER_PARAMETER = 16  # best, and latest with the optimizer's state
_CLOSING_SECONDS = 0.4  # to print the sample and exit, besides:
_SAMPLE_SECONDS_PER_LAYER = 0.05


def fit_to_time(plan: Plan, train_step: TrainStep, started: float) -> Plan:
    """The plan with as many steps as end at `train.minutes` after `started`, which is a `time.time()`."""
    assert plan.hparams.minutes
    budget = 60 * plan.hparams.minutes
    step_seconds, window_seconds = _measure(
        plan, train_step, min(_TIMING_SHARE * budget, _MAX_TIMING_SECONDS)
    )
    spent = time.time() - started
    available = budget - spent - _CLOSING_SECONDS - _SAMPLE_SECONDS_PER_LAYER * plan.config.n_layer

    # Validating and saving take a time that depends on the steps, so this is a fixed-point iteration.
    hparams = _with_steps(plan, math.floor(available / step_seconds))
    for _ in range(3):
        pauses = _pause_seconds(plan, hparams, window_seconds)
        hparams = _with_steps(plan, math.floor((available - pauses) / step_seconds))
    if hparams.steps == 1:
        log.warning(
            "Starting took %s and a step takes %.2g s, so --minutes leaves time for one step at most.",
            short_duration(spent),
            step_seconds,
        )
    hparams = train_step.world.broadcast(hparams)
    train_step.set_hyperparameters(hparams)
    return replace(plan, hparams=hparams)


def _measure(plan: Plan, train_step: TrainStep, allowance: float) -> tuple[float, float]:
    """The seconds that a step takes, and that validating one window does."""
    batch, world = plan.batch(1), train_step.world

    def timed(work: Callable[[], object]) -> float:
        """Every rank goes by the main rank's clock, so all do the same number of steps."""
        start = time.perf_counter()
        work()
        return world.broadcast(time.perf_counter() - start)

    timed(lambda: train_step.dry_run(batch))  # compiles, captures and allocates
    single = timed(lambda: train_step.dry_run(batch))
    count = math.ceil(_ROUND_SECONDS / single)
    rounds = int(allowance / (count * single))
    times = [timed(lambda: train_step.dry_run(batch, count)) / count for _ in range(rounds)]

    windows = plan.data.validation[0].windows
    sample = windows.take(windows.spread(train_step.micro_batch_size * world.size))
    validating = min(timed(lambda: train_step.evaluate([sample])) for _ in range(2))
    return statistics.fmean(times or [single]), validating / len(sample.inputs)


def _with_steps(plan: Plan, steps: int) -> Hyperparameters:
    """The batch, dropout, rehearsal and what is frozen stay: the run has been set up for them."""
    before = plan.hparams
    train = replace(
        plan.recipe.train, steps=max(1, steps), batch_tokens=before.batch_tokens, rehearsal=before.rehearsal
    )
    hparams = choose_hyperparameters(
        replace(plan.recipe, train=train), plan.config, before.context, plan.data, plan.pretrained
    )
    return replace(hparams, dropout=before.dropout, freeze_embeddings=before.freeze_embeddings)


def _pause_seconds(plan: Plan, hparams: Hyperparameters, window_seconds: float) -> float:
    intervals = choose_intervals(plan.recipe.train, hparams.steps)
    windows = sum(min(hparams.eval_sequences, len(part.windows)) for part in plan.data.validation)
    validations = 1 + math.ceil(hparams.steps / intervals.eval_every) * (2 if hparams.average else 1)
    saves = math.ceil(hparams.steps / intervals.save_every)
    rank = hparams.lora_rank
    trained = count_adapter_parameters(plan.config, rank) if rank else count_parameters(plan.config)
    save_seconds = _SAVED_BYTES_PER_PARAMETER * trained / _SAVE_BYTES_PER_SECOND
    return validations * windows * window_seconds + saves * save_seconds
