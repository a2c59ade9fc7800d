"""Resolves a recipe, in one pass, into all that a run is made of: model, data and hyperparameters."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from slm_cli.arch.config import ModelConfig
from slm_cli.checkpoint.weights import Checkpoint
from slm_cli.data.provenance import content_digests, describe_changes
from slm_cli.data.sources import READING_VERSION, Sample, Source
from slm_cli.data.spec import DataSpec
from slm_cli.data.training import TrainingData, Validation, training_data
from slm_cli.data.windows import Batch, Windows
from slm_cli.progress import Progress, silent
from slm_cli.recipe import AUTO_PRESET, Recipe
from slm_cli.settings import ConfigError
from slm_cli.train.auto import AUTO_BASE, AutoChoices, choose_model
from slm_cli.train.budget import (
    extended,
    predict_budget,
    resumed_budget,
    tokens_to_read,
    tokens_to_read_again,
)
from slm_cli.train.finetuning import Pretrained
from slm_cli.train.hardware import Hardware
from slm_cli.train.hyperparameters import (
    Hyperparameters,
    choose_batch_size,
    choose_context,
    choose_hyperparameters,
    count_epochs,
    count_steps,
    max_conversation_length,
)
from slm_cli.train.identity import identify, refuse_changes, stored_identity, tokenizer_request
from slm_cli.train.initial import initial_model
from slm_cli.train.rehearsal import Rehearsal

log = logging.getLogger(__name__)

_VALIDATION_TOKENS = 1 << 20  # on the host at once
_KEPT_FROM_THE_START = ("tokenizer_request", "validation_windows")


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    config: ModelConfig
    data: TrainingData
    hparams: Hyperparameters
    auto: AutoChoices | None = None
    earlier_info: Mapping[str, Any] = field(default_factory=dict)
    """Of the checkpoint that the weights come from. Its data's digests and its sampling settings pass on."""
    pretrained: Pretrained | None = None
    """Of a new run that starts from a checkpoint."""
    rehearsal: Rehearsal | None = None
    """The answers take a while, so they are added only when the run really starts."""
    first_record: Mapping[str, Any] = field(default_factory=dict)
    """The parts of `record` that a resumed run keeps, however its recipe is spelt or its budget grows."""

    @property
    def epochs(self) -> float:
        hparams = self.hparams
        return count_epochs(hparams.steps, hparams.batch_size, len(self.data.train), hparams.rehearsal)

    def batch(self, step: int) -> Batch:
        """The batch of step 1, 2, ... over all devices. It depends on nothing else but the seed."""
        windows, size = self._windows, self.hparams.batch_size
        return windows.take(windows.shuffled(self.hparams.seed, (step - 1) * size, size))

    def wait_for_batches(self, step: int, stop: threading.Event) -> None:
        """Return once the batches up to `step` have been downloaded, or `stop` is set."""
        self._windows.wait_for(min(step, self.hparams.steps) * self.hparams.batch_size, stop)

    def validation_batches(self, part: Validation) -> Iterator[Batch]:
        """The same windows every time, spread evenly over those that there were when the run began.

        A run that holds nothing out of a stream has more once extended, and its losses must still compare.
        """
        index = next(index for index, each in enumerate(self.data.validation) if each is part)
        chosen = part.windows.spread(self.hparams.eval_sequences, self._validation_windows[index])
        size = max(1, _VALIDATION_TOKENS // max(self.hparams.context, part.windows.longest))
        return (part.windows.take(chosen[start : start + size]) for start in range(0, len(chosen), size))

    @property
    def longest_window(self) -> int:
        """The context, unless a conversation or a pair exceeds it."""
        parts = (self.data.train, *(part.windows for part in self.data.validation))
        return max(self.hparams.context, *(windows.longest for windows in parts))

    @property
    def _validation_windows(self) -> list[int]:
        now = [len(part.windows) for part in self.data.validation]
        return self.first_record.get("validation_windows", now)

    @cached_property
    def _windows(self) -> Windows:
        data, hparams = self.data, self.hparams
        if not self.rehearsal:
            return data.train
        return self.rehearsal.mixed_into(data.train, hparams.rehearsal, hparams.context, data.tokenizer)

    @cached_property
    def record(self) -> dict[str, Any]:
        """What each checkpoint keeps of the plan, for a resume to go on with and to check against."""
        data, earlier = self.data, self.earlier_info
        # A repetition penalty would work against a task that copies from its prompt.
        sampling = {
            key: value for key, value in earlier.get("sampling", {}).items() if key != "repetition_penalty"
        }
        contents = zip(data.spec.sources, data.corpora, strict=True)
        digests = [digest for pair in contents for digest in content_digests(*pair)]
        return {
            "recipe": self.recipe.name,
            "identity": identify(self.recipe, self.config, data.tokenizer, data.digest),
            "tokenizer_request": tokenizer_request(self.recipe),
            "tuning": self.hparams.to_stored(),
            "epochs": self.epochs,
            "validation_windows": self._validation_windows,
            "reading_version": data.spec.sources[0].version,
            "auto": self.auto and asdict(self.auto),
            "read_tokens": data.max_tokens if any(source.is_stream for source in data.spec.sources) else None,
            "data_decisions": data.decisions,
            "trained_on": list(dict.fromkeys([*earlier.get("trained_on", ()), *digests])),
            **({"sampling": sampling} if sampling else {}),
            **self.first_record,
        }


def make_plan(
    recipe: Recipe,
    hardware: Hardware,
    ranks: int = 1,
    saved: Checkpoint | None = None,
    progress: Progress = silent,
    check_model: Callable[[ModelConfig], None] = lambda config: None,
) -> tuple[Plan, Mapping[str, np.ndarray] | None]:
    """The plan, and the weights to start from unless they are random.

    `saved` is a checkpoint of this run, whose settings then hold. `check_model` is called before the data is
    prepared, which for a long run takes hours itself. For a new run with a budget in minutes, the steps are
    a prediction, which `timing.fit_to_time` corrects.
    """
    stored = saved.info if saved else {}
    recipe, auto = resolve_auto(recipe, hardware, ranks, stored)
    spec = data_spec(recipe, stored.get("reading_version", 1) if saved else READING_VERSION)
    model = initial_model(recipe, spec.sources, saved, progress)
    check_model(model.config)

    if saved:
        hparams = Hyperparameters.from_stored({"dropout": saved.config.dropout} | stored["tuning"])
        train = resumed_budget(recipe.train, hparams)
        context = hparams.context
        max_tokens = tokens_to_read_again(train, hparams, stored)
    else:
        train = predict_budget(recipe, model.config, hardware, ranks).train
        context = choose_context(recipe, model.config)
        batch_size = choose_batch_size(train, model.config, context)  # provisional, until the data is known
        max_tokens = tokens_to_read(train, batch_size * context)
    data = training_data(
        spec,
        model.tokenizer,
        context,
        max_tokens=max_tokens,
        max_length=None if saved else max_conversation_length(recipe, model.config),
        decisions=stored.get("data_decisions"),
        progress=progress,
    )
    _warn_of_lost_replies(recipe, data)

    pretrained, first_record = None, {}
    if saved:
        identity = identify(recipe, model.config, data.tokenizer, data.digest)
        refuse_changes(recipe, saved, identity, lambda: describe_changes(recipe.out, spec))
        steps = count_steps(train, hparams.batch_size, context, len(data.train), hparams.rehearsal)
        hparams = extended(recipe, hparams, steps)
        first_record = {key: value for key, value in stored.items() if key in _KEPT_FROM_THE_START}
        first_record["identity"] = stored_identity(saved)
    else:
        if model.weights:
            pretrained = Pretrained.of(model.config, model.weights, model.tokenizer)
        hparams = choose_hyperparameters(
            replace(recipe, train=train), model.config, data.block_size, data, pretrained
        )
        needed = tokens_to_read(train, hparams.batch_tokens)
        if needed != data.max_tokens and any(source.is_stream for source in spec.sources):
            # The data has changed the batch, so read as far as a resume will, and split that afresh.
            kept = {key: value for key, value in data.decisions.items() if key not in ("extents", "quotas")}
            data = training_data(
                spec,
                model.tokenizer,
                data.block_size,
                max_tokens=needed,
                decisions=kept,
                progress=progress,
            )
        if train.batch_tokens not in (None, hparams.batch_tokens):
            log.info("The batch is %d tokens, a whole number of sequences.", hparams.batch_tokens)
    config = replace(model.config, dropout=hparams.dropout)
    plan = Plan(recipe, config, data, hparams, auto, model.info, pretrained, first_record=first_record)
    return plan, model.weights


def _warn_of_lost_replies(recipe: Recipe, data: TrainingData) -> None:
    if not data.too_long:
        return
    remedy = "Shorten or split them" if recipe.train.init_from else "Raise model.block_size"
    log.warning(
        "Replies are cut short or lost in %s of the conversations, which exceed %s tokens. "
        "%s to train on every reply.",
        f"{data.too_long:,}",
        f"{data.max_length:,}",
        "Raise or remove train.context" if recipe.train.context else remedy,
    )


def resolve_auto(
    recipe: Recipe, hardware: Hardware, ranks: int, stored: Mapping[str, Any]
) -> tuple[Recipe, AutoChoices | None]:
    """A recipe whose preset is "auto" as an ordinary one. `stored` is the info of a run being resumed."""
    auto = AutoChoices(**stored["auto"]) if stored.get("auto") else None
    if recipe.preset != AUTO_PRESET:  # as in the recipe.toml of a run that began with "auto"
        return recipe, auto
    if recipe.train.init_from or (stored and not auto):  # the model is given
        return replace(recipe, preset=AUTO_BASE), None
    if not auto:
        auto = choose_model(
            recipe,
            data_spec(recipe).sources,
            lambda config: predict_budget(recipe, config, hardware, ranks).train.tokens or 0,
        )
    return auto.apply(recipe), auto


def data_spec(recipe: Recipe, version: int = READING_VERSION) -> DataSpec:
    section = recipe.data
    if not section.source:
        raise ConfigError(
            f"Recipe {recipe.name} names no text to train on. Add --data with a file or folder."
        )

    def source(location: str) -> Source:
        as_pairs = recipe.train.task == "dpo"
        return Source(
            location, section.text_field, section.encoding, version, section.exclude, as_pairs=as_pairs
        )

    share, tokens = section.sample_share, section.sample_tokens
    sample = Sample(share, tokens) if share and tokens else None
    return DataSpec.of(
        [replace(source(location), sample=sample) for location in section.source],
        source(section.val_source) if section.val_source else None,
        val_fraction=section.val_fraction,
        weights=section.weights or None,
    )
