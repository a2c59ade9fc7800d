"""Defaults for training on from a checkpoint. They come from sweeps (docs/finetuning.md)."""

import math
import statistics
from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from slm_cli.arch.adapters import adapted_matrices
from slm_cli.arch.config import ModelConfig
from slm_cli.data.training import TrainingData
from slm_cli.data.windows import Windows
from slm_cli.recipe import TrainSection
from slm_cli.text.tokenizer import Tokenizer
from slm_cli.train.answering import takes_questions

LEAST_BATCH_TOKENS = 512
LEAST_BATCH_CONVERSATIONS = 4
LEAST_BATCH_PAIRS = 8

# Peak rates for SmolLM2-135M, by the task and whether only adapters train.
_RATES = {("sft", False): 1e-4, ("sft", True): 1e-3, ("dpo", False): 3e-5, ("dpo", True): 2e-4}
# A model that is tuned whole and does not chat yet has more to learn, and less to lose.
_BASE_MODEL_FACTOR = 3
_REFERENCE_RMS, _REFERENCE_WIDTH = 0.18, 576
_MAX_RATE_FACTOR = 4

_REHEARSAL_SHARE, _LEAST_REHEARSAL_SHARE, _MOST_REHEARSAL_SHARE = 0.15, 0.02, 0.4
_TEXT_TOKENS_PER_CONVERSATION = 128
# Conversations in a run. Fewer do not hold a model's manners, and more repeat the same prompts too often.
_LEAST_REHEARSALS, _MOST_REHEARSALS = 120, 1000


class Pretrained(NamedTuple):
    """What the defaults need to know of the model that a run starts from."""

    weight_rms: float
    """The typical size of a weight in its blocks, which differs tenfold between families."""
    takes_questions: bool

    @classmethod
    def of(cls, config: ModelConfig, weights: Mapping[str, np.ndarray], tokenizer: Tokenizer) -> Self:
        middle = [name for name in adapted_matrices(config) if f".{config.n_layer // 2}." in name]
        sizes = [math.sqrt(np.square(weights[name][::8].astype(np.float32)).mean()) for name in middle]
        return cls(statistics.median(sizes), takes_questions(tokenizer))


def uses_finetuning_defaults(train: TrainSection, data: TrainingData | None) -> bool:
    """Training all the weights on plain text is more pretraining, and keeps the defaults for that."""
    return bool(train.init_from) and bool(train.lora_rank or train.task == "dpo" or (data and data.is_chat))


def choose_rate(train: TrainSection, config: ModelConfig, pretrained: Pretrained) -> float:
    """Adam moves each weight by about the rate. So that follows the weights' size, and falls with width."""
    factor = pretrained.weight_rms / _REFERENCE_RMS * _REFERENCE_WIDTH / config.n_embd
    rate = _RATES[train.task, train.lora_rank > 0] * min(max(factor, 0.01), _MAX_RATE_FACTOR)
    if train.task == "sft" and not (train.lora_rank or pretrained.takes_questions):
        rate *= _BASE_MODEL_FACTOR
    return float(f"{rate:.2g}")


def freezes_embeddings(train: TrainSection, pretrained: Pretrained | None, data: TrainingData | None) -> bool:
    """A head that trains on few replies learns to avoid the words that they lack, such as unseen names.

    A model that does not chat yet must train it all the same, to learn its control tokens.
    """
    if train.freeze_embeddings != "auto":
        return train.freeze_embeddings
    is_tuned_whole = train.task == "sft" and not train.lora_rank
    return bool(is_tuned_whole and pretrained and pretrained.takes_questions and data and data.is_chat)


def least_batch_size(train: TrainSection, data: TrainingData) -> int:
    """In windows. However long the conversations are, a step learns from several."""
    if train.task == "dpo":
        return LEAST_BATCH_PAIRS
    if not all(corpus.is_chat for corpus in data.corpora):
        return 1
    return math.ceil(LEAST_BATCH_CONVERSATIONS * len(data.train) / data.train.sequences)


def conversations_per_window(data: Windows, context: int) -> int:
    """Rehearsal packs as many as the data does, so that a share of windows is that share of conversations."""
    return round(data.sequences / len(data)) or math.ceil(context / _TEXT_TOKENS_PER_CONVERSATION)


def choose_rehearsal(train: TrainSection, pretrained: Pretrained | None, conversations: float) -> float:
    """The share of a run's windows that rehearse. `conversations` is how many it trains on, repeats too."""
    if train.rehearsal != "auto":
        return train.rehearsal
    if not (pretrained and pretrained.takes_questions) or train.task == "dpo":
        return 0.0  # DPO's own loss holds the model near its reference
    rehearsals = min(max(_REHEARSAL_SHARE * conversations, _LEAST_REHEARSALS), _MOST_REHEARSALS)
    share = rehearsals / (rehearsals + conversations)
    return round(min(max(share, _LEAST_REHEARSAL_SHARE), _MOST_REHEARSAL_SHARE), 2)
