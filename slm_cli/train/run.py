"""Puts a run together: folder, plan, model, optimizer and trainer."""

import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from slm_cli.arch.config import ModelConfig
from slm_cli.arch.tensors import tensor_table
from slm_cli.checkpoint.native import Checkpoint
from slm_cli.data.provenance import write_provenance
from slm_cli.errors import SlmError
from slm_cli.model.transformer import Transformer
from slm_cli.recipe import Recipe
from slm_cli.train import hardware as hw
from slm_cli.train import memory
from slm_cli.train.averaging import WeightAverage
from slm_cli.train.callback import Callback, TrainResult
from slm_cli.train.checkpointing import Checkpointer, TrainState
from slm_cli.train.compiling import checkpoint_activations, compile_blocks, compiler_settings
from slm_cli.train.distributed import World, join_world
from slm_cli.train.estimate import estimate_plan, estimate_recipe, warn_if_long
from slm_cli.train.execution import Execution, choose_execution
from slm_cli.train.folder import RunFolder
from slm_cli.train.graph import GraphedStep
from slm_cli.train.metrics import Metrics, Row, read_rows
from slm_cli.train.optim import Optimizer
from slm_cli.train.plan import Plan, make_plan
from slm_cli.train.sample import closing_sample
from slm_cli.train.step import TrainStep
from slm_cli.train.tasks import LanguageModelling
from slm_cli.train.timing import fit_to_time
from slm_cli.train.trainer import Trainer


def train(
    recipe: Recipe,
    device: str = "auto",
    callbacks: Sequence[Callback] = (),
    stop: threading.Event | None = None,
    started: float | None = None,
) -> TrainResult:
    """Start, resume or confirm the run in `recipe.out`. Setting `stop` ends it after the step, saved.

    A budget in minutes counts from `started`, which is a `time.time()`, or else from this call.
    torch's random state and number of threads are as they were when this returns.
    """
    folder, started = RunFolder(recipe.out), time.time() if started is None else started
    with memory.reporting_memory(), join_world(device) as world, ExitStack() as stack:
        if world.is_main:
            stack.enter_context(folder.owned())
        hardware = hw.find_hardware(world.device, recipe.train.precision)
        hardware = replace(
            hardware, peak_flops=world.broadcast(hardware.peak_flops)
        )  # so that all plan alike
        stack.enter_context(hw.restoring_generators(world.device))

        latest, best = folder.last_save(), folder.best_save()
        plan, weights = _plan(recipe, latest, best, hardware, world, callbacks)
        state = TrainState.from_stored(latest.info) if latest else TrainState()
        state.best_val_loss = best.info["val_loss"] if best else None
        _check_agreement(world, plan, state)
        if latest and state.step == plan.hparams.steps:
            if world.is_main:
                folder.repair(latest, has_best=best is not None)
            return replace(_result(plan, state, read_rows(folder.metrics, state.step)[0]), trained=False)

        execution = choose_execution(plan, hardware, world.size, latest.info if latest else None)
        if execution.is_compiled:
            stack.enter_context(compiler_settings())
        train_step = make_train_step(plan, weights, hardware, execution, world)
        if latest:
            train_step.optimizer.load_state_dict(latest.state)
        if world.size > 1:
            train_step.parallelize(plan.batch(1))
        if plan.hparams.minutes and not (latest or best):
            plan = fit_to_time(plan, train_step, started)

        average = None
        if plan.hparams.average:
            average = WeightAverage(
                train_step.optimizer.parameters, plan.hparams.average * plan.hparams.steps
            )
            if latest:
                average.load_state_dict(latest.state)

        metrics = checkpointer = None
        if world.is_main:
            folder.begin(latest)
            write_provenance(folder.path, plan.data)
            metrics = stack.enter_context(Metrics(folder.metrics, state.step or -1, recipe.log))
            checkpointer = Checkpointer(
                folder, plan, execution.is_compiled, background=world.device.type != "cpu"
            )
            stack.callback(checkpointer.wait)
        del weights, latest, best  # their files can now be unmapped

        estimate = estimate_plan(
            plan, hardware, world.size, execution._replace(micro_batch=train_step.micro_batch_size)
        )
        for callback in callbacks:
            callback.on_start(estimate, state.step)
        Trainer(plan, train_step, average, state, callbacks, metrics, checkpointer).train(
            stop or threading.Event()
        )

        model = train_step.model
        del train_step, average  # frees the optimizer's state for the sample
        sample = closing_sample(plan, model) if world.is_main and state.step == plan.hparams.steps else None
        return replace(_result(plan, state, metrics.rows if metrics else []), sample=sample)


def make_train_step(
    plan: Plan,
    weights: Mapping[str, np.ndarray] | None,
    hardware: hw.Hardware,
    execution: Execution,
    world: World,
) -> TrainStep:
    config, settings = plan.config, plan.recipe.train
    hw.seed_generators(plan.hparams.seed, world.device)
    model = Transformer.from_weights(config, weights) if weights else Transformer(config)
    model.to(world.device).train()
    task = LanguageModelling(hardware.dtype, hardware.loss_chunk_size(config))
    if execution.is_compiled:
        compile_blocks(model, task)
    if settings.activation_checkpointing:
        checkpoint_activations(model)
    optimizer = Optimizer(
        dict(model.named_parameters()), tensor_table(config), plan.hparams, hardware.dtype, world
    )
    step_class = GraphedStep if execution.is_graphed else TrainStep
    return step_class(
        model,
        task,
        optimizer,
        world,
        execution.micro_batch,
        may_shrink=settings.micro_batch == "auto",
        static_shapes=execution.is_compiled,
    )


def _plan(
    recipe: Recipe,
    latest: Checkpoint | None,
    best: Checkpoint | None,
    hardware: hw.Hardware,
    world: World,
    callbacks: Sequence[Callback],
) -> tuple[Plan, Mapping[str, np.ndarray] | None]:
    """`make_plan`, with each refusal and warning as early as it can be given."""

    def progress(task: str, done: int, total: int | None) -> None:
        for callback in callbacks:
            callback.on_progress(task, done, total)

    def check_model(config: ModelConfig) -> None:
        memory.check_fits(config, hardware)
        if not latest and not recipe.train.minutes:
            warn_if_long(estimate_recipe(recipe, config, hardware, world.size))

    plan, weights = make_plan(recipe, hardware, world.size, latest or best, progress, check_model)
    if not (latest or recipe.train.steps or recipe.train.tokens):  # epochs have a length only now
        warn_if_long(estimate_plan(plan, hardware, world.size))
    plan.data.tokenizer.encode(recipe.log.prompt)  # a word that it lacks is refused now, not at the end
    return plan, weights


def _check_agreement(world: World, plan: Plan, state: TrainState) -> None:
    mine = (plan.record["identity"], plan.hparams, state.step)
    (any_differs,) = world.any(mine != world.broadcast(mine))
    if any_differs:
        raise SlmError(
            f"The processes disagree about the recipe, the data or the state of {plan.recipe.out}. "
            "Every machine needs the same recipe and data, and the run folder on a shared file system."
        )


def _result(plan: Plan, state: TrainState, rows: list[Row]) -> TrainResult:
    return TrainResult(state.step, plan.hparams.steps, rows, plan.data.is_held_out, plan.data.is_chat)
