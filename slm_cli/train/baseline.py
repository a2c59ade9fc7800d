"""What a fine-tuning run keeps of the model that it starts from, so that a resume need not ask it again."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from slm_cli.checkpoint.adapters.runs import describe_adapter, save_base
from slm_cli.checkpoint.native import ADAPTER
from slm_cli.checkpoint.open import open_checkpoint
from slm_cli.checkpoint.weights import Checkpoint, Weights
from slm_cli.errors import SlmError
from slm_cli.model.lora import lora_model
from slm_cli.model.transformer import Transformer
from slm_cli.progress import Progress
from slm_cli.train import reference
from slm_cli.train.answering import open_engine
from slm_cli.train.callback import BeforeAfter
from slm_cli.train.distributed import World
from slm_cli.train.finetuning import conversations_per_window
from slm_cli.train.folder import RunFolder
from slm_cli.train.hyperparameters import count_steps
from slm_cli.train.initial import pretrained_model
from slm_cli.train.plan import Plan
from slm_cli.train.previews import Preview, before_and_after, make_previews, read_previews, stored_previews
from slm_cli.train.rehearsal import Rehearsal, make_rehearsal
from slm_cli.train.step import TrainStep
from slm_cli.train.tasks import DirectPreference, PairLogprobs

log = logging.getLogger(__name__)

StartingWeights = Mapping[str, np.ndarray] | None


@dataclass(frozen=True)
class Baseline:
    """Each part is None in a run that has no use for it."""

    previews: Sequence[Preview] | None = None
    rehearsal: Rehearsal | None = None
    reference: PairLogprobs | None = None
    adapter: Mapping[str, Any] | None = None
    """What a LoRA run's saves say of their base."""

    @classmethod
    def from_save(cls, saved: Checkpoint) -> Self:
        state = saved.state
        return cls(
            read_previews(state),
            Rehearsal.from_stored(state),
            reference.from_stored(state),
            saved.info.get(ADAPTER),
        )

    def info(self) -> dict[str, Any]:
        return {ADAPTER: self.adapter} if self.adapter else {}

    def state_dict(self) -> dict[str, np.ndarray]:
        return {
            **({} if self.previews is None else stored_previews(self.previews)),
            **(self.rehearsal.to_stored() if self.rehearsal else {}),
            **(reference.to_stored(self.reference) if self.reference else {}),
        }


def establish_baseline(
    plan: Plan, weights: StartingWeights, saved: Checkpoint | None, world: World, progress: Progress
) -> tuple[Plan, Baseline]:
    """The starting model's answers, and the plan with those that it rehearses."""
    if saved:
        baseline = Baseline.from_save(saved)
    elif weights:
        answers = _ask(plan, weights, world, progress) if world.is_main else (Baseline(), True)
        baseline, chats = world.broadcast(answers)
        plan = plan if chats else _for_a_base_model(plan)
    else:
        baseline = Baseline()
    if not plan.hparams.rehearsal:
        baseline = replace(baseline, rehearsal=None)
    return replace(plan, rehearsal=baseline.rehearsal), baseline


def _ask(
    plan: Plan, weights: Mapping[str, np.ndarray], world: World, progress: Progress
) -> tuple[Baseline, bool]:
    """Its answers, and False if they show that it does not chat, though the plan took it to."""
    data, hparams, train = plan.data, plan.hparams, plan.recipe.train
    engine = open_engine(plan.config, weights, data.tokenizer, world.device)
    rehearsal, chats = None, True
    if hparams.rehearsal or (hparams.freeze_embeddings and train.freeze_embeddings == "auto"):
        windows = hparams.rehearsal * hparams.steps * hparams.batch_size
        wanted = math.ceil(windows * conversations_per_window(data.train, hparams.context))
        rehearsal = make_rehearsal(engine, wanted, hparams.context, progress)
        if train.rehearsal not in (0, "auto") and not rehearsal:
            raise SlmError(
                f"No everyday prompt fits into a context of {hparams.context} tokens. "
                "Raise train.context, or remove train.rehearsal."
            )
        chats = rehearsal is not None and rehearsal.chats(data.tokenizer)
    return Baseline(make_previews(engine, data, plan.recipe.log.prompt), rehearsal), chats


def _for_a_base_model(plan: Plan) -> Plan:
    """Without what "auto" chose for a chat model."""
    hparams, train = plan.hparams, plan.recipe.train
    if train.freeze_embeddings == "auto":
        hparams = replace(hparams, freeze_embeddings=False)
    if train.rehearsal == "auto":
        log.info(
            "%s ends none of its replies, so it does not chat yet, and nothing is rehearsed.", train.init_from
        )
        steps = count_steps(train, hparams.batch_size, hparams.context, len(plan.data.train), 0)
        hparams = replace(hparams, rehearsal=0.0, steps=hparams.steps if train.minutes else steps)
    return replace(plan, hparams=hparams)


def with_reference(
    baseline: Baseline,
    plan: Plan,
    train_step: TrainStep,
    weights: StartingWeights,
    saved: Checkpoint | None,
    progress: Progress,
) -> Baseline:
    """For DPO, give the task the reference's log-probabilities of every pair in the plan."""
    task, hparams = train_step.task, plan.hparams
    if not isinstance(task, DirectPreference):
        return baseline
    task.reference = baseline.reference or {}
    if not saved:
        task.reference = reference.complete_reference(plan, train_step, train_step.model, progress)
    elif not reference.is_complete(plan, task):  # the budget has grown
        assert weights and plan.recipe.train.init_from
        if hparams.lora:  # fresh adapters change nothing
            model = lora_model(plan.config, weights, hparams.lora, task.dtype)
        else:
            start = pretrained_model(plan.recipe, plan.recipe.train.init_from)
            model = Transformer.from_weights(plan.config, start.weights or {})
        task.reference = reference.complete_reference(
            plan, train_step, model.to(train_step.world.device), progress
        )
    return replace(baseline, reference=task.reference)


def with_base_copy(baseline: Baseline, plan: Plan, weights: StartingWeights, folder: RunFolder) -> Baseline:
    """Put a new LoRA run's base into its folder."""
    if baseline.adapter or not (lora := plan.hparams.lora):
        return baseline
    assert isinstance(weights, Weights) and plan.recipe.train.init_from
    digest = save_base(folder.base, plan.config, weights, plan.data.tokenizer)
    return replace(baseline, adapter=describe_adapter(lora, plan.recipe.train.init_from, digest))


def closing_answers(
    previews: Sequence[Preview], plan: Plan, folder: RunFolder, world: World
) -> list[BeforeAfter]:
    """The answers after training are those of the best save, which is what the folder opens as."""
    best = open_checkpoint(folder.incoming_best if folder.incoming_best.exists() else folder.best)
    engine = open_engine(best.config, best.weights, plan.data.tokenizer, world.device)
    return before_and_after(engine, previews, plan.recipe.log.prompt, plan.data.is_chat)
