"""The numbers that steer a run, with a default for each that follows the model and the budget."""

import math
from dataclasses import dataclass

from slm_cli.arch.config import ModelConfig
from slm_cli.arch.tensors import Role
from slm_cli.recipe import Recipe, TrainSection
from slm_cli.settings import ConfigError

_FINE_TUNING_CONTEXT = 1024


@dataclass(frozen=True)
class Tuning:
    """Saved with the run, so that a resume goes on with the values that it started with."""

    steps: int
    sequences: int  # per step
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

    @property
    def batch_tokens(self) -> int:
        return self.sequences * self.context

    def rate(self, step: int) -> float:
        """The learning rate of step 1, 2, ... `steps`: warm-up, flat, decay. It is never zero."""
        warm = min(1, step / max(1, self.warmup_steps))
        decay_steps = min(self.decay_fraction * self.steps, self.steps - self.warmup_steps)
        left = min(1, (self.steps - step + 1) / max(1, decay_steps))
        if self.schedule == "cosine":
            left = (1 - math.cos(math.pi * left)) / 2
        return self.lr * warm * (self.final_lr_fraction + (1 - self.final_lr_fraction) * left)

    def momentum(self, step: int) -> float:
        """Muon's. Early gradients go stale quickly, so its memory grows from 5 steps to 20."""
        return 1 - 1 / min(max(step / 60, 5), 20)

    def rate_factor(self, role: Role) -> float:
        """What AdamW's rate is for tensors of this role, as a multiple of `lr`."""
        return 2.0 if role == "embedding" else 1.0


def choose_context(recipe: Recipe, config: ModelConfig) -> int:
    """The length of the sequences trained on."""
    train = recipe.train
    if train.context and train.context > config.block_size:
        raise ConfigError(f"train.context must be at most the model's block_size, {config.block_size}.")
    longest = recipe.model.get("block_size", _FINE_TUNING_CONTEXT) if train.init_from else config.block_size
    return train.context or min(longest, config.block_size)


def choose_sequences(train: TrainSection, config: ModelConfig, context: int, epoch_tokens: int = 0) -> int:
    """Sequences per step. The best batch grows with about the square root of the tokens trained on."""
    if train.batch_tokens:
        return max(1, train.batch_tokens // context)
    tokens = train.tokens or (train.epochs or 1) * epoch_tokens
    wanted = 4 * train.steps if train.steps else 2 * math.sqrt(tokens)
    # One Muon update costs about as much as a few times the width in tokens.
    least = 1024 if train.init_from else max(1024, 8 * config.n_embd)
    return 2 ** max(0, round(math.log2(min(max(wanted, least), 1 << 19) / context)))


def count_steps(train: TrainSection, sequences: int, context: int, windows: int) -> int:
    """With no budget given, one epoch."""
    if train.tokens:
        return -(-train.tokens // (sequences * context))
    return train.steps or math.ceil((train.epochs or 1) * windows / sequences)


def choose_tuning(train: TrainSection, config: ModelConfig, context: int, windows: int) -> Tuning:
    sequences = choose_sequences(train, config, context, windows * context)
    steps = count_steps(train, sequences, context, windows)
    eval_tokens = train.eval_tokens or min(max(steps * sequences * context // 100, 4096), 1 << 22)
    return Tuning(
        steps=steps,
        sequences=sequences,
        context=context,
        optimizer=train.optimizer,
        lr=train.lr or _choose_rate(train, config, steps),
        weight_decay=train.weight_decay,
        grad_clip=train.grad_clip,
        warmup_steps=min(steps // 20, 200) if train.warmup_steps is None else train.warmup_steps,
        schedule=train.schedule,
        decay_fraction=train.decay_fraction,
        final_lr_fraction=train.final_lr_fraction,
        eval_sequences=-(-eval_tokens // context),
        seed=train.seed,
    )


def _choose_rate(train: TrainSection, config: ModelConfig, steps: int) -> float:
    """Wider models and longer runs want less. Weights that are already trained want much less."""
    width = max(config.n_embd, 64)
    if train.optimizer == "muon":
        rate = 0.0055 * (512 / width) ** 0.5 * min(1, 400 / max(steps, 1)) ** 0.2
    else:
        rate = min(0.4 / width, 0.004)
    return rate / 20 if train.init_from else rate
