"""The numbers that steer a run, with a default for each that follows the model and the budget."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from slm_cli.arch.adapters import Lora
from slm_cli.arch.config import ModelConfig
from slm_cli.arch.tensors import MATRIX_ROLES, Role
from slm_cli.data.training import TrainingData
from slm_cli.data.windows import Mixture
from slm_cli.recipe import Recipe, TrainSection
from slm_cli.settings import ConfigError
from slm_cli.train import finetuning
from slm_cli.train.finetuning import Pretrained, conversations_per_window, uses_finetuning_defaults
from slm_cli.train.regularisation import Regularisation, choose_regularisation

_FINE_TUNING_CONTEXT = 1024
_MAX_BATCH_TOKENS = 1 << 19
_LEAST_VALIDATION_PAIRS = 128
_LORA_ALPHA, _DPO_BETA = 32.0, 0.1
_LR_MULTIPLIERS = {"embedding": 2.0, "normed_embedding": 60.0, "ngram_table": 4.0, "qkv_table": 20.0}

# Each field's key in a saved run. The keys are the stored format, and never change.
_STORED_KEYS = {
    "steps": "steps",
    "batch_size": "sequences",
    "context": "context",
    "optimizer": "optimizer",
    "lr": "lr",
    "weight_decay": "weight_decay",
    "grad_clip": "grad_clip",
    "warmup_steps": "warmup_steps",
    "schedule": "schedule",
    "decay_fraction": "decay_fraction",
    "final_lr_fraction": "final_lr_fraction",
    "eval_sequences": "eval_sequences",
    "seed": "seed",
    "embedding_decay": "embedding_decay",
    "dropout": "dropout",
    "average": "average",
    "minutes": "minutes",
    "task": "task",
    "beta": "beta",
    "lora_rank": "lora_rank",
    "lora_alpha": "lora_alpha",
    "rehearsal": "rehearsal",
    "freeze_embeddings": "freeze_embeddings",
}


@dataclass(frozen=True)
class Hyperparameters:
    """Saved with the run, so that a resume goes on with the values that it started with."""

    steps: int
    batch_size: int  # sequences in a step, over all devices
    context: int
    optimizer: str
    lr: float
    weight_decay: float
    grad_clip: float
    warmup_steps: int
    schedule: str
    decay_fraction: float
    final_lr_fraction: float
    eval_sequences: int
    seed: int
    # Version-1 runs lack the rest, and had these values. Their dropout is in the model's config.
    embedding_decay: float = 0.0
    dropout: float = 0.0
    average: float = 0.0  # the span of the weights' moving average, as a fraction of the run
    minutes: float | None = None  # the budget that gave `steps`, if it was one of time
    # Version-2 runs lack these too.
    task: str = "sft"
    beta: float = 0.0
    lora_rank: int = 0
    lora_alpha: float = 0.0
    rehearsal: float = 0.0  # the share of the windows that are everyday conversations
    freeze_embeddings: bool = False  # and the head

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{name: stored[key] for name, key in _STORED_KEYS.items() if key in stored})

    def to_stored(self) -> dict[str, Any]:
        return {key: getattr(self, name) for name, key in _STORED_KEYS.items()}

    @property
    def batch_tokens(self) -> int:
        return self.batch_size * self.context

    @property
    def lora(self) -> Lora | None:
        return Lora(self.lora_rank, self.lora_alpha) if self.lora_rank else None

    def lr_at(self, step: int) -> float:
        """Warm-up, stable, decay, for step 1, 2, ... `steps`. It is never zero, which would waste a step."""
        warmup = min(1, step / max(1, self.warmup_steps))
        decay_steps = min(self.decay_fraction * self.steps, self.steps - self.warmup_steps)
        remaining = min(1, (self.steps - step + 1) / max(1, decay_steps))
        if self.schedule == "cosine":
            remaining = (1 - math.cos(math.pi * remaining)) / 2
        return self.lr * warmup * (self.final_lr_fraction + (1 - self.final_lr_fraction) * remaining)

    def momentum_at(self, step: int) -> float:
        """Muon's momentum is 0.8 until step 300 and 0.95 from step 1,200: early gradients soon go stale."""
        horizon = min(max(step / 60, 5), 20)  # the steps that the average spans
        return 1 - 1 / horizon

    def lr_multiplier(self, role: Role) -> float:
        """The rate for tensors of this role, as a multiple of `lr`."""
        return _LR_MULTIPLIERS.get(role, 1.0)

    def weight_decay_for(self, role: Role) -> float:
        """Gains and biases never decay."""
        if role in MATRIX_ROLES:
            return self.weight_decay
        if role in ("normed_embedding", "ngram_table", "qkv_table"):
            # A step decays by rate times decay, so at their higher rates these shrink as an embedding does.
            decay = self.embedding_decay * self.lr_multiplier("embedding") / self.lr_multiplier(role)
            # A rare n-gram's row memorises what followed it, and must forget that before the next epoch.
            return 6 * decay if role == "ngram_table" else decay
        return self.embedding_decay if role in ("embedding", "head") else 0.0


def choose_context(recipe: Recipe, config: ModelConfig) -> int:
    """The length of the sequences trained on, unless `max_conversation_length` leaves that to the data."""
    train = recipe.train
    if train.context and train.context > config.block_size:
        raise ConfigError(f"train.context must be at most the model's block_size, {config.block_size}.")
    longest = recipe.model.get("block_size", _FINE_TUNING_CONTEXT) if train.init_from else config.block_size
    return train.context or min(longest, config.block_size)


def max_conversation_length(recipe: Recipe, config: ModelConfig) -> int | None:
    """In fine-tuning, conversations stay whole as far as the model reaches. None if the context was given."""
    train = recipe.train
    return config.block_size if train.init_from and not train.context else None


def choose_batch_size(
    train: TrainSection, config: ModelConfig, context: int, data: TrainingData | None = None
) -> int:
    """Sequences in a step, a power of two. The best batch grows with the square root of the budget."""
    if train.batch_tokens:
        return max(1, train.batch_tokens // context)
    tokens = train.tokens or (train.epochs or 1) * (len(data.train) * context if data else 0)
    # With tokens = steps × batch, a batch of 2 √tokens is one of 4 × steps.
    wanted = 4 * train.steps if train.steps else _batch_factor(tokens) * math.sqrt(tokens)
    # One Muon update costs about as much as a few times the width in tokens.
    least = 1024 if train.init_from else max(1024, 8 * config.n_embd)
    if data and uses_finetuning_defaults(train, data):
        least = max(finetuning.LEAST_BATCH_TOKENS, finetuning.least_batch_size(train, data) * context)
    batch_tokens = min(max(wanted, least), _MAX_BATCH_TOKENS)
    return 2 ** max(0, round(math.log2(batch_tokens / context)))


def _batch_factor(tokens: float) -> float:
    """2 up to four million tokens, rising to 4 at forty million."""
    return min(max(2 * (tokens / 4e6) ** 0.3, 2), 4)


def count_steps(train: TrainSection, batch_size: int, context: int, windows: int, rehearsal: float) -> int:
    """With no budget given, one epoch of `windows`. Rehearsal comes on top of a budget in epochs."""
    if train.tokens:
        return math.ceil(train.tokens / (batch_size * context))
    return train.steps or math.ceil((train.epochs or 1) * windows / (1 - rehearsal) / batch_size)


def count_epochs(steps: int, batch_size: int, windows: int, rehearsal: float) -> float:
    """How often a run sees each of its data's `windows`."""
    return steps * batch_size * (1 - rehearsal) / windows


class Intervals(NamedTuple):
    """In steps."""

    log_every: int
    eval_every: int
    save_every: int


def choose_intervals(train: TrainSection, steps: int) -> Intervals:
    """By default, a run logs fifty times, and validates and saves five times, or more if it is long."""
    log_every = train.log_every or min(max(steps // 50, 1), 20)
    eval_every = train.eval_every or min(max(math.ceil(steps / 5), 20), 500)
    return Intervals(log_every, eval_every, train.save_every or eval_every)


def choose_hyperparameters(
    recipe: Recipe,
    config: ModelConfig,
    context: int,
    data: TrainingData | None = None,
    pretrained: Pretrained | None = None,
) -> Hyperparameters:
    """Without `data`, as for one epoch. A budget in epochs then has no steps."""
    train, windows = recipe.train, len(data.train) if data else 0
    batch_size = choose_batch_size(train, config, context, data)
    draws = count_steps(train, batch_size, context, windows, 0) * batch_size
    conversations = draws * conversations_per_window(data.train, context) if data else draws
    rehearsal = finetuning.choose_rehearsal(train, pretrained, conversations)
    steps = count_steps(train, batch_size, context, windows, rehearsal)
    if pretrained and uses_finetuning_defaults(train, data):
        optimizer = "adamw" if train.optimizer == "auto" else train.optimizer
        lr = train.lr or finetuning.choose_rate(train, config, pretrained)
    else:
        optimizer = "muon" if train.optimizer == "auto" else train.optimizer
        lr = train.lr or _choose_lr(train, optimizer, config, steps)
    least_eval_tokens = _LEAST_VALIDATION_PAIRS * context if train.task == "dpo" else 4096
    eval_tokens = train.eval_tokens or min(
        max(steps * batch_size * context // 100, least_eval_tokens), 1 << 22
    )
    # Pretrained weights must not be decayed away, and a run that holds nothing out means to memorise.
    auto = Regularisation()
    if data and data.is_held_out and not train.init_from:
        epochs = count_epochs(steps, batch_size, windows, rehearsal)
        data_tokens = data.train.tokens
        if isinstance(data.train, Mixture) and data.spec.weights:
            epochs = data.train.typical_epochs(steps * batch_size)
            data_tokens = round(steps * batch_size * context / epochs)
        auto = choose_regularisation(config, data_tokens, epochs, optimizer, lr, steps)
    return Hyperparameters(
        steps=steps,
        batch_size=batch_size,
        context=context,
        optimizer=optimizer,
        lr=lr,
        weight_decay=auto.weight_decay if train.weight_decay == "auto" else train.weight_decay,
        embedding_decay=auto.embedding_decay if train.embedding_decay == "auto" else train.embedding_decay,
        dropout=recipe.model.get("dropout", auto.dropout),
        average=auto.average if train.average == "auto" else train.average,
        grad_clip=train.grad_clip,
        warmup_steps=min(steps // 20, 200) if train.warmup_steps is None else train.warmup_steps,
        schedule=train.schedule,
        decay_fraction=train.decay_fraction,
        final_lr_fraction=train.final_lr_fraction,
        eval_sequences=math.ceil(eval_tokens / context),
        seed=train.seed,
        minutes=train.minutes,
        task=train.task,
        beta=(train.beta or _DPO_BETA) if train.task == "dpo" else 0.0,
        lora_rank=train.lora_rank,
        lora_alpha=(train.lora_alpha or _LORA_ALPHA) if train.lora_rank else 0.0,
        rehearsal=rehearsal,
        freeze_embeddings=finetuning.freezes_embeddings(train, pretrained, data),
    )


def _choose_lr(train: TrainSection, optimizer: str, config: ModelConfig, steps: int) -> float:
    """Wider models and longer runs want less. The powers are fitted to sweeps (docs/performance.md)."""
    width = max(config.n_embd, 64)
    if optimizer == "muon":
        reference_lr, reference_width, reference_steps = 0.0055, 512, 400
        lr = reference_lr * (reference_width / width) ** 0.5 * min(1, reference_steps / max(steps, 1)) ** 0.2
    else:
        lr = min(0.4 / width, 0.004)
    return lr / 20 if train.init_from else lr  # weights that are already trained want much less
