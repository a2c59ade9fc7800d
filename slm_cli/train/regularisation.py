"""Defaults against overfitting, which follow how often a run repeats its data."""

from typing import NamedTuple

from slm_cli.arch.config import ModelConfig
from slm_cli.arch.tensors import count_parameters


class Regularisation(NamedTuple):
    """The defaults are those for a single epoch, in which nothing can be memorised."""

    weight_decay: float = 0.1
    embedding_decay: float = 0.0
    dropout: float = 0.0
    average: float = 0.0


def choose_regularisation(
    config: ModelConfig, data_tokens: int, epochs: float, lr: float, steps: int
) -> Regularisation:
    """Decay is set by its time constant: the weights should forget what they saw about one epoch ago."""
    single = Regularisation()
    if epochs <= 1.5:
        return single
    capacity = min(1.0, count_parameters(config) / data_tokens) ** 0.5
    decay = capacity * (epochs - 1) / (lr * steps)
    return Regularisation(single.weight_decay + decay, decay / 2, 0.0, 0.15)
