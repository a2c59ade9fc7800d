"""The log-probabilities of DPO's reference model, computed once, so that no second model stays in memory."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch

from slm_cli.data.windows import Batch
from slm_cli.errors import SlmError
from slm_cli.model.transformer import Transformer
from slm_cli.progress import Progress, silent
from slm_cli.train.plan import Plan
from slm_cli.train.step import TrainStep
from slm_cli.train.tasks import DirectPreference, PairLogprobs, pair_key

_PAIRS_AT_ONCE = 32
_SAME_MODEL_TOLERANCE = 0.02  # of a log-probability; another precision differs by less


def to_stored(reference: PairLogprobs) -> dict[str, np.ndarray]:
    """The keys are the stored format, and never change."""
    return {
        "reference.pairs": np.array(list(reference), np.uint64),
        "reference.logprobs": np.array(list(reference.values()), np.float32),
    }


def from_stored(stored: Mapping[str, np.ndarray]) -> PairLogprobs | None:
    if "reference.pairs" not in stored:
        return None
    logprobs = map(tuple, stored["reference.logprobs"].tolist())
    return dict(zip(stored["reference.pairs"].tolist(), logprobs, strict=True))


def is_complete(plan: Plan, task: DirectPreference) -> bool:
    pairs = (pair for batch in _batches(plan, silent) for pair in task.groups(batch, slice(None)))
    return all(pair_key(pair) in task.reference for pair in pairs)


@torch.no_grad()
def complete_reference(
    plan: Plan, train_step: TrainStep, model: Transformer, progress: Progress
) -> PairLogprobs:
    """What the task knows, and what `model` gives the other pairs in the plan. The ranks share the work."""
    task, world = train_step.task, train_step.world
    assert isinstance(task, DirectPreference)
    known = task.reference
    found: dict[int, tuple[float, float]] = {}
    was_training = model.training
    model.eval()
    for number, batch in enumerate(_batches(plan, progress)):
        pairs = task.groups(batch, world.shard(len(batch.inputs)))
        if number:  # the first batch is always scored, which shows whether the model is still the same
            pairs = [pair for pair in pairs if pair_key(pair) not in known]
        for part in train_step.split(pairs):
            logprobs = task.pair_logprobs(model, part).tolist()
            found.update(zip(map(pair_key, part.groups), map(tuple, logprobs), strict=True))
    model.train(was_training)
    found = {key: value for part in world.gather_objects(found) for key, value in part.items()}
    for key in found.keys() & known.keys():
        if not np.allclose(found[key], known[key], _SAME_MODEL_TOLERANCE, _SAME_MODEL_TOLERANCE):
            raise SlmError(
                f"{plan.recipe.train.init_from} has changed since this run began, and a larger budget needs "
                "it to score more pairs. Restore it, or keep the budget."
            )
    return {**found, **known}


def _batches(plan: Plan, progress: Progress) -> Iterator[Batch]:
    """Validation's own batches, so that its first margins are exactly 0, and then each training pair once."""
    for part in plan.data.validation:
        yield from plan.validation_batches(part)
    windows, hparams = plan.data.train, plan.hparams
    indices = np.unique(windows.shuffled(hparams.seed, 0, hparams.steps * hparams.batch_size))
    for start in range(0, len(indices), _PAIRS_AT_ONCE):
        progress("Scoring the pairs with the starting model", start, len(indices))
        yield windows.take(indices[start : start + _PAIRS_AT_ONCE])
