"""Puts a run together: folder, plan, model, optimizer and trainer."""

import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from slm_cli.arch.adapters import adapter_table
from slm_cli.arch.config import ModelConfig
from slm_cli.arch.tensors import tensor_table
from slm_cli.checkpoint.weights import Checkpoint
from slm_cli.data.provenance import write_provenance
from slm_cli.errors import SlmError
from slm_cli.model.arrays import to_tensor
from slm_cli.model.lora import lora_model
from slm_cli.model.transformer import Transformer
from slm_cli.progress import Progress
from slm_cli.recipe import Recipe
from slm_cli.train import hardware as hw
from slm_cli.train import memory
from slm_cli.train.averaging import WeightAverage
from slm_cli.train.baseline import closing_answers, establish_baseline, with_base_copy, with_reference
from slm_cli.train.callback import Callback, TrainResult
from slm_cli.train.checkpointing import Checkpointer, TrainState
from slm_cli.train.compiling import checkpoint_activations, compile_blocks, compiler_settings
from slm_cli.train.distributed import World, join_world
from slm_cli.train.estimate import estimate_plan, estimate_recipe, warn_if_long
from slm_cli.train.execution import DeviceSettings, Execution, choose_execution
from slm_cli.train.folder import RunFolder
from slm_cli.train.graph import GraphedStep
from slm_cli.train.metrics import Metrics, Row, read_rows
from slm_cli.train.mirror import main_ranks_folder
from slm_cli.train.optim import Optimizer
from slm_cli.train.plan import Plan, make_plan
from slm_cli.train.resolved import write_recipe
from slm_cli.train.sample import closing_sample, with_live_samples
from slm_cli.train.step import TrainStep
from slm_cli.train.tasks import DirectPreference, LanguageModelling, Task
from slm_cli.train.timing import fit_to_time
from slm_cli.train.trainer import PREFETCHED_STEPS, Trainer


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

    def progress(task: str, done: int, total: int | None) -> None:
        for callback in callbacks:
            callback.on_progress(task, done, total)

    with memory.reporting_memory(), join_world(device) as world, ExitStack() as stack:
        if world.is_main:
            stack.enter_context(folder.owned())
        folder = stack.enter_context(main_ranks_folder(folder, world))
        hardware = _agreed(hw.find_hardware(world.device, recipe.train.precision), world)
        stack.enter_context(hw.restoring_generators(world.device))

        latest, best = folder.last_save(), folder.best_save()
        plan, weights = _plan(recipe, latest, best, hardware, world, progress)
        hardware = _agreed(hw.for_model(hardware, plan.config, recipe.train.precision), world)
        state = TrainState.from_stored(latest.info) if latest else TrainState()
        state.best_val_loss = best.info["val_loss"] if best else None
        _check_agreement(world, plan, state)
        if latest and state.step == latest.info["tuning"]["steps"]:  # it finished, and may now be extended
            if world.is_main:
                folder.repair(latest, has_best=best is not None)
            if not best:  # its last weights become the ones to beat
                state.best_val_loss = state.val_loss
        if latest and state.step == plan.hparams.steps:
            if world.is_main:  # the folder may have moved, or an extension have been called off
                write_recipe(folder, plan, _stored_device_settings(latest, hardware))
            return replace(_result(plan, state, read_rows(folder.metrics, state.step)[0]), trained=False)

        plan, baseline = establish_baseline(plan, weights, latest, world, progress)
        execution = choose_execution(plan, hardware, world.size, latest.info if latest else None)
        if execution.is_compiled:
            stack.enter_context(compiler_settings())
        train_step = make_train_step(plan, weights, hardware, execution, world)
        if latest:
            _restore(train_step, latest)
        baseline = with_reference(baseline, plan, train_step, weights, latest, progress)
        if world.size > 1:
            train_step.parallelize(plan.batch(1))
        if plan.hparams.minutes and not (latest or best):
            plan = fit_to_time(plan, train_step, started)
            baseline = with_reference(baseline, plan, train_step, weights, latest, progress)

        stack.callback(plan.data.train.close)
        plan.wait_for_batches(state.step + PREFETCHED_STEPS, stop or threading.Event())

        average = _weight_average(train_step, latest)

        metrics = checkpointer = None
        if world.is_main:
            folder.begin(latest)
            settings = DeviceSettings(train_step.micro_batch_size, hardware.precision, execution.is_compiled)
            write_recipe(folder, plan, settings)
            baseline = with_base_copy(baseline, plan, weights, folder)
            write_provenance(folder.path, plan.data)
            metrics = stack.enter_context(Metrics(folder.metrics, state.step or -1, recipe.log))
            checkpointer = Checkpointer(
                folder, plan, baseline, settings, background=world.device.type != "cpu"
            )
            stack.callback(checkpointer.wait)
        del weights, latest, best  # their files can now be unmapped

        estimate = estimate_plan(
            plan, hardware, world.size, execution._replace(micro_batch=train_step.micro_batch_size)
        )
        for callback in callbacks:
            if metrics and state.step:
                callback.on_resume(metrics.rows)
            callback.on_start(estimate, state.step)
        observers = with_live_samples(callbacks, plan, train_step.model, baseline.previews)
        Trainer(plan, train_step, average, state, observers, metrics, checkpointer).train(
            stop or threading.Event()
        )

        result, model = _result(plan, state, metrics.rows if metrics else []), train_step.model
        del train_step, average, observers  # frees the optimizer's state for generating
        if result.stopped or not world.is_main:
            return result
        if baseline.previews is None:
            return replace(result, sample=closing_sample(plan, model))
        del model
        for callback in callbacks:
            callback.on_trained()
        return replace(result, before_after=closing_answers(baseline.previews, plan, folder, world))


def make_train_step(
    plan: Plan,
    weights: Mapping[str, np.ndarray] | None,
    hardware: hw.Hardware,
    execution: Execution,
    world: World,
) -> TrainStep:
    config, settings, hparams = plan.config, plan.recipe.train, plan.hparams
    hw.seed_generators(hparams.seed, world.device)
    if weights and hparams.lora:
        model = lora_model(config, weights, hparams.lora, hardware.dtype)
        specs = adapter_table(config, hparams.lora_rank)
    else:
        model = Transformer.from_weights(config, weights) if weights else Transformer(config)
        specs = tensor_table(config)
        for name, parameter in model.named_parameters():
            is_embedding = specs[name].component in ("embedding", "head")
            parameter.requires_grad_(not (is_embedding and hparams.freeze_embeddings))
    model.to(world.device).train()
    task: Task = LanguageModelling(hardware.dtype, hardware.loss_chunk_size(config))
    if hparams.task == "dpo":
        task = DirectPreference(hardware.dtype, hardware.loss_chunk_size(config), hparams.beta)
    if execution.is_compiled:
        compile_blocks(model, task)
    if execution.checkpoints_activations:
        checkpoint_activations(model)
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    optimizer = Optimizer(trained, specs, hparams, hardware.dtype, world)
    step_class = GraphedStep if execution.is_graphed else TrainStep
    return step_class(
        model,
        task,
        optimizer,
        world,
        execution.micro_batch,
        may_shrink=settings.micro_batch == "auto",
        static_shapes=execution.is_compiled,
        is_flat=execution.is_flat,
    )


def _restore(train_step: TrainStep, saved: Checkpoint) -> None:
    """The optimizer's state, and any adapters. Other weights were in place from the start."""
    train_step.optimizer.load_state_dict(saved.state)
    if train_step.hparams.lora:
        for name, parameter in train_step.optimizer.parameters.items():
            parameter.detach().copy_(to_tensor(saved.tensors[name]))


def _weight_average(train_step: TrainStep, saved: Checkpoint | None) -> WeightAverage | None:
    hparams = train_step.hparams
    if not hparams.average:
        return None
    average = WeightAverage(train_step.optimizer.parameters, hparams.average * hparams.steps)
    if saved:
        average.load_state_dict(saved.state)
    return average


def _stored_device_settings(saved: Checkpoint, hardware: hw.Hardware) -> DeviceSettings:
    info = saved.info
    return DeviceSettings(info["micro_batch"], info.get("precision", hardware.precision), info["compiled"])


def _plan(
    recipe: Recipe,
    latest: Checkpoint | None,
    best: Checkpoint | None,
    hardware: hw.Hardware,
    world: World,
    progress: Progress,
) -> tuple[Plan, Mapping[str, np.ndarray] | None]:
    """`make_plan`, with each refusal and warning as early as it can be given."""

    def check_model(config: ModelConfig) -> None:
        memory.check_fits(config, recipe.train, hardware)
        if not latest and not recipe.train.minutes:
            warn_if_long(estimate_recipe(recipe, config, hardware, world.size))

    plan, weights = make_plan(recipe, hardware, world.size, latest or best, progress, check_model)
    if not (latest or recipe.train.steps or recipe.train.tokens):  # epochs have a length only now
        warn_if_long(estimate_plan(plan, hardware, world.size))
    plan.data.tokenizer.encode(recipe.log.prompt)  # a word that it lacks is refused now, not at the end
    return plan, weights


def _agreed(hardware: hw.Hardware, world: World) -> hw.Hardware:
    """With the main rank's speed, so that all ranks plan alike."""
    return replace(hardware, peak_flops=world.broadcast(hardware.peak_flops))


def _check_agreement(world: World, plan: Plan, state: TrainState) -> None:
    mine = (plan.record["identity"], plan.data.decisions.get("commits"), plan.hparams, state.step)
    (any_differs,) = world.any(mine != world.broadcast(mine))
    if any_differs:
        raise SlmError(
            f"The processes disagree about the recipe or the data of {plan.recipe.out}. "
            "Give every machine the same recipe, options and data."
        )


def _result(plan: Plan, state: TrainState, rows: list[Row]) -> TrainResult:
    return TrainResult(state.step, plan.hparams.steps, rows, plan.data.is_held_out, plan.data.is_chat)
