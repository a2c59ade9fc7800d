"""Puts a run together: folder, plan, model and loop."""

import logging
from contextlib import ExitStack

import torch

from slm_cli.checkpoint.native import Native
from slm_cli.decode.chat import Conversation
from slm_cli.decode.engine import Engine
from slm_cli.decode.settings import Sampling
from slm_cli.decode.torch_backend import TorchBackend
from slm_cli.errors import SlmError
from slm_cli.model.transformer import Transformer
from slm_cli.recipe import Recipe
from slm_cli.train import hardware as hw
from slm_cli.train.folder import RunFolder
from slm_cli.train.learner import Learner
from slm_cli.train.loop import Loop, Recorder, Tally
from slm_cli.train.metrics import Metrics, read_rows
from slm_cli.train.objective import Objective
from slm_cli.train.optimizer import Optimizer
from slm_cli.train.outline import check_feasible, outline, warn_if_long
from slm_cli.train.plan import Plan, make_plan
from slm_cli.train.saver import Saver
from slm_cli.train.start import Start, find_start
from slm_cli.train.watcher import Outcome, Watcher
from slm_cli.train.world import World, join_world

log = logging.getLogger(__name__)

_SAMPLE_TOKENS = 120


def train(recipe: Recipe, device: str = "auto", watcher: Watcher | None = None) -> Outcome:
    """Start, resume or confirm the run in `recipe.out`."""
    watcher, folder = watcher or Watcher(), RunFolder(recipe.out)
    with hw.reporting_memory(), join_world(device) as world, ExitStack() as stack:
        if world.is_main:
            stack.enter_context(folder.owned())
        saved = folder.last_save()
        best = folder.best_save()
        hardware = hw.find_hardware(world.device, recipe.train.precision)
        start = find_start(recipe, saved or best, watcher.progress)
        check_feasible(recipe, start.config, hardware, world.size, warn=not saved)
        plan = make_plan(recipe, start, saved or best, watcher.progress)
        if not (saved or recipe.train.steps or recipe.train.tokens):  # epochs have a length only now
            warn_if_long(outline(plan, hardware, world.size))
        plan.data.tokenizer.encode(recipe.log.prompt)  # a word that it lacks is refused now, not at the end
        tally = Tally.restore(saved.info) if saved else Tally()
        tally.best_val_loss = best.info["val_loss"] if best else None
        _check_agreement(world, plan, tally)
        if tally.step == plan.tuning.steps:
            if world.is_main and saved:
                folder.mend(saved, has_best=best is not None)
            return Outcome(tally.step, tally.step, read_rows(folder.metrics, tally.step)[0], trained=False)

        learner = make_learner(plan, start, saved, hardware, world)
        recorder = None
        if world.is_main:
            folder.begin(saved)
            metrics = stack.enter_context(Metrics(folder.metrics, tally.step or -1, recipe.log))
            recorder = Recorder(metrics, Saver(folder, plan, background=world.device.type != "cpu"), watcher)
            stack.callback(recorder.saver.wait)
            watcher.started(
                outline(plan, hardware, world.size, learner.micro_batch, learner.fixed_shapes), tally.step
            )
        del start, saved, best  # their files can now be unmapped
        signal = Loop(plan, learner, tally, recorder).run()
        model = learner.objective.model
        del learner
        sample = _sample(plan, model) if recorder and not signal else None
        rows = recorder.metrics.rows if recorder else []
        return Outcome(
            tally.step, plan.tuning.steps, rows, signal=signal, sample=sample, is_chat=plan.data.is_chat
        )


def make_learner(
    plan: Plan, start: Start, saved: Native | None, hardware: hw.Hardware, world: World
) -> Learner:
    config, tuning, train = plan.config, plan.tuning, plan.recipe.train
    micro_batch = hw.choose_micro_batch(config, train, hardware, tuning.context)
    if saved and train.micro_batch == "auto" and world.size == saved.info["ranks"]:
        micro_batch = saved.info["micro_batch"]
    flops = tuning.steps * tuning.batch_tokens * hw.flops_per_token(config, tuning.context) / world.size
    compiled = hw.choose_compile(train, hardware, flops)
    if world.device.type == "cpu":
        hw.keep_freed_memory()

    torch.manual_seed(tuning.seed)
    model = Transformer.from_weights(config, start.weights) if start.weights else Transformer(config)
    objective = Objective(model.to(world.device), hardware.dtype, hardware.loss_rows(config)).train()
    if compiled:
        objective.compile_parts()
    if train.activation_checkpointing:
        objective.recompute_activations()
    optimizer = Optimizer(model, tuning, hardware.dtype, world)
    if saved:
        optimizer.restore(saved.state)
    may_shrink = train.micro_batch == "auto"
    learner = Learner(objective, optimizer, world, micro_batch, may_shrink=may_shrink, fixed_shapes=compiled)
    if world.size > 1:
        learner.replicate(plan.batch(0))
    return learner


def _check_agreement(world: World, plan: Plan, tally: Tally) -> None:
    mine = (plan.record()["identity"], plan.tuning, tally.step)
    if world.highest(mine != world.from_main(mine))[0]:
        raise SlmError(
            f"The processes disagree about the recipe, the data or the state of {plan.recipe.out}. "
            "Every machine needs the same recipe and data, and the run folder on a shared file system."
        )


def _sample(plan: Plan, trained: Transformer) -> str:
    """Some text from the final weights, in a model of its own so that nothing is compiled again."""
    prompt, tokenizer = plan.recipe.log.prompt, plan.data.tokenizer
    model = Transformer.from_weights(plan.config, trained.weights(), trained.head_weight.device)
    engine = Engine(TorchBackend(model), tokenizer)
    sampling = Sampling(max_new_tokens=min(_SAMPLE_TOKENS, 2 * plan.config.block_size), seed=plan.tuning.seed)
    if not plan.data.is_chat:
        return prompt + engine.generate([prompt], sampling)[0].text
    conversation = Conversation(engine, [{"role": "user", "content": prompt or "Hello!"}])
    list(conversation.reply(sampling))
    return "\n".join(f"{message['role']}: {message['content']}" for message in conversation.messages)
