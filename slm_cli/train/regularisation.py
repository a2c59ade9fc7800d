"""Defaults against overfitting, which follow how often a run repeats its data."""

import math
from typing import NamedTuple

from slm_cli.arch.config import ModelConfig
from slm_cli.arch.tensors import count_parameters

_TIME_CONSTANTS_PER_EPOCH = 0.8
_MAX_DECAY_PER_STEP = 0.06  # any more, and the weights forget before they have seen enough to learn from
_EPOCHS_WITHOUT_DROPOUT = 8
_DROPOUT_PER_DOUBLING, _REFERENCE_WIDTH = 0.04, 384
_MAX_DROPOUT = 0.2
_AVERAGE_SPAN = 0.15
_ADAMW_EPOCHS_PER_MUON_EPOCH = 8


class Regularisation(NamedTuple):
    """The defaults are those for a single epoch, in which nothing can be memorised."""

    weight_decay: float = 0.1
    embedding_decay: float = 0.0
    dropout: float = 0.0
    average: float = 0.0


def choose_regularisation(
    config: ModelConfig, data_tokens: int, epochs: float, optimizer: str, lr: float, steps: int
) -> Regularisation:
    """Weight decay is set by its time constant, 1 / (lr × decay) steps, which should be about one epoch."""
    single_epoch = Regularisation()
    if epochs <= 1.5:
        return single_epoch
    if optimizer == "adamw":  # it learns, and so memorises, more slowly
        epochs = max(1.0, epochs / _ADAMW_EPOCHS_PER_MUON_EPOCH)
    # A model with fewer parameters than the data has tokens can memorise only part of it.
    capacity = min(1.0, count_parameters(config) / data_tokens)
    decay_per_step = _TIME_CONSTANTS_PER_EPOCH * capacity * (epochs - 1) / steps
    if config.sprint_settings:  # it learns, and so memorises, about three times as fast
        decay_per_step *= 3
    decay = min(decay_per_step, _MAX_DECAY_PER_STEP) / lr
    # Dropout slows learning, most in narrow models, so it joins in only where decay is not enough.
    doublings = max(0.0, math.log2(capacity * epochs / _EPOCHS_WITHOUT_DROPOUT))
    dropout = _DROPOUT_PER_DOUBLING * doublings * math.sqrt(config.n_embd / _REFERENCE_WIDTH)
    return Regularisation(
        weight_decay=max(decay, single_epoch.weight_decay),
        embedding_decay=decay,
        dropout=round(min(dropout, _MAX_DROPOUT), 2),
        average=_AVERAGE_SPAN,
    )
