"""Defaults against overfitting, which follow how often a run repeats its data."""

from typing import NamedTuple

from slm_cli.arch.config import ModelConfig
from slm_cli.arch.tensors import count_parameters

_TIME_CONSTANTS_PER_EPOCH = 0.8
_MAX_DECAY_PER_STEP = 0.06  # any more, and the weights forget before they have seen enough to learn from


class Regularisation(NamedTuple):
    """The defaults are those for a single epoch, in which nothing can be memorised."""

    weight_decay: float = 0.1
    embedding_decay: float = 0.0
    dropout: float = 0.0
    average: float = 0.0


def choose_regularisation(
    config: ModelConfig, data_tokens: int, epochs: float, lr: float, steps: int
) -> Regularisation:
    """Weight decay is set by its time constant, 1 / (lr × decay) steps, which should be about one epoch."""
    single_epoch = Regularisation()
    if epochs <= 1.5:
        return single_epoch
    # A model with fewer parameters than the data has tokens can memorise only part of it.
    capacity = min(1.0, count_parameters(config) / data_tokens) ** 0.5
    decay = min(_TIME_CONSTANTS_PER_EPOCH * capacity * (epochs - 1) / steps, _MAX_DECAY_PER_STEP) / lr
    return Regularisation(single_epoch.weight_decay + decay, decay, 0.0, 0.15)
