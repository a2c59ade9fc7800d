"""What a run will cost, worked out before its first step."""

import logging
import math
from contextlib import suppress
from dataclasses import replace

from slm_cli.arch.config import ModelConfig
from slm_cli.data.forecast import forecast
from slm_cli.data.prefix_tree import build_tree, documents_by_row, split_groups
from slm_cli.data.sources import READING_VERSION
from slm_cli.errors import SlmError
from slm_cli.model.device import pick_device
from slm_cli.numbers import short_count, short_duration
from slm_cli.progress import Progress
from slm_cli.recipe import Recipe
from slm_cli.train import hardware as hw
from slm_cli.train import memory
from slm_cli.train.budget import predict_budget, tokens_to_read
from slm_cli.train.callback import RunEstimate
from slm_cli.train.execution import Execution, runs_flat
from slm_cli.train.finetuning import Pretrained
from slm_cli.train.folder import RunFolder
from slm_cli.train.hyperparameters import Hyperparameters, choose_context, choose_hyperparameters
from slm_cli.train.initial import initial_model, planned_vocab_size
from slm_cli.train.plan import Plan, data_spec, make_plan, resolve_auto
from slm_cli.train.speed import tokens_per_second

log = logging.getLogger(__name__)

_LONG_RUN_SECONDS = 86_400


def dry_run(recipe: Recipe, device: str, ranks: int, progress: Progress) -> RunEstimate:
    """Local text is prepared, and so is ready for the real run. A hub dataset is only sampled."""
    hardware = hw.find_hardware(pick_device(device), recipe.train.precision)
    saved = RunFolder(recipe.out).last_save()
    if not any(location.startswith("hf:") for location in recipe.data.source):
        plan, _ = make_plan(recipe, hardware, ranks, saved, progress)
        return estimate_plan(plan, hw.for_model(hardware, plan.config, recipe.train.precision), ranks)
    recipe, auto = resolve_auto(recipe, hardware, ranks, saved.info if saved else {})
    pretrained = tokenizer = None
    if saved or recipe.train.init_from:
        model = initial_model(recipe, data_spec(recipe).sources, saved, progress)
        config, tokenizer = model.config, model.tokenizer
        if model.weights and recipe.train.init_from:
            pretrained = Pretrained.of(config, model.weights, model.tokenizer)
    else:
        config = recipe.model_config(planned_vocab_size(recipe))
        if recipe.tokenizer.path or recipe.tokenizer.implied_kind != "sentencepiece":
            with suppress(SlmError):  # GPT-2's needs the hub
                tokenizer = initial_model(recipe, data_spec(recipe).sources, None, progress).tokenizer
    hardware = hw.for_model(hardware, config, recipe.train.precision)
    estimate = estimate_recipe(recipe, config, hardware, ranks, pretrained)
    hparams, stored = estimate.hparams, saved.info if saved else {}
    download = forecast(
        data_spec(recipe, stored.get("reading_version", 1) if saved else READING_VERSION),
        tokenizer,
        hparams.context,
        tokens_to_read(predict_budget(recipe, config, hardware, ranks).train, hparams.batch_tokens),
        stored.get("data_decisions", {}),
    )
    return replace(estimate, reason=auto.reason if auto else None, download=download)


def warn_if_long(run: RunEstimate) -> None:
    if run.seconds and not run.hparams.minutes and run.seconds > _LONG_RUN_SECONDS:
        log.warning(
            "%s tokens will take about %s on %s. For a shorter run, set train.tokens or train.steps, "
            "or try the quickstart or tiny recipe.",
            short_count(run.hparams.steps * run.hparams.batch_tokens),
            short_duration(run.seconds),
            run.hardware,
        )


def estimate_plan(
    plan: Plan, hardware: hw.Hardware, ranks: int, execution: Execution | None = None
) -> RunEstimate:
    """With `execution`, as the run is really set up."""
    micro_batch = execution.micro_batch if execution else None
    estimate = _estimate(
        plan.recipe, plan.config, plan.hparams, hardware, ranks, micro_batch, plan.longest_window
    )
    work = _share_of_work(plan, execution.is_flat if execution else runs_flat(plan, hardware))
    return replace(
        estimate,
        seconds=estimate.seconds and estimate.seconds * (1 if plan.hparams.minutes else work),
        peak_tokens_per_s=estimate.peak_tokens_per_s / work,
        tokenizer=plan.data.tokenizer.kind,
        data=plan.data.describe(round(plan.epochs * len(plan.data.train))),
        is_held_out=plan.data.is_held_out,
        epochs=plan.epochs,
        reason=plan.auto.reason if plan.auto else None,
        hardware=", ".join([estimate.hardware, *(execution.features if execution else ())]),
    )


def _share_of_work(plan: Plan, is_flat: bool) -> float:
    """A step's arithmetic, as a share of that for training every weight on every position."""
    config, hparams = plan.config, plan.hparams
    share = 2 / 3 if hparams.lora else 1.0  # frozen weights need no gradient
    if not is_flat:
        return share
    batch = plan.batch(1)
    (groups,) = split_groups([[each] for row in documents_by_row(batch) for each in row], batch.inputs.size)
    tree = build_tree([document for (document,) in groups])
    whole, head = hw.flops_per_token(config, hparams.context), 6 * config.vocab_size * config.n_embd
    flops = len(tree.ids) * (whole - head) + len(tree.target_ids) * head
    return share * flops / (hparams.batch_tokens * whole)


def estimate_recipe(
    recipe: Recipe,
    config: ModelConfig,
    hardware: hw.Hardware,
    ranks: int,
    pretrained: Pretrained | None = None,
) -> RunEstimate:
    """As far as the recipe says without its data. A budget in epochs has no steps yet."""
    hparams = choose_hyperparameters(
        predict_budget(recipe, config, hardware, ranks),
        config,
        choose_context(recipe, config),
        None,
        pretrained,
    )
    return _estimate(recipe, config, hparams, hardware, ranks)


def _estimate(
    recipe: Recipe,
    config: ModelConfig,
    hparams: Hyperparameters,
    hardware: hw.Hardware,
    ranks: int,
    micro_batch: int | None = None,
    longest_window: int = 0,
) -> RunEstimate:
    train, context = recipe.train, hparams.context
    micro_batch = micro_batch or memory.choose_micro_batch(config, train, hardware, context)
    micro_batch = memory.balanced_micro_batch(math.ceil(hparams.batch_size / ranks), micro_batch)
    devices = ranks if hardware.device.type == "cuda" else 1  # ranks on a CPU share it
    peak_tokens_per_s = devices * hardware.peak_flops / hw.flops_per_token(config, context)
    speed = tokens_per_second(config, context, hparams.batch_tokens, hardware, devices)
    seconds = 60 * hparams.minutes if hparams.minutes else hparams.steps * hparams.batch_tokens / speed
    name = f"{ranks} × {hardware.name}" if ranks > 1 else hardware.name
    return RunEstimate(
        model=train.init_from or recipe.preset or "",
        config=config,
        tokenizer=recipe.tokenizer.implied_kind,
        data=f"{', '.join(recipe.data.source)}, not read yet",
        is_held_out=recipe.data.val_fraction != 0,
        hparams=hparams,
        epochs=None,
        reason=None,
        micro_batch=micro_batch,
        hardware=f"{name}, {hardware.precision}",
        memory=memory.estimate_memory(config, train, hardware, max(micro_batch * context, longest_window)),
        seconds=seconds or None,
        peak_tokens_per_s=peak_tokens_per_s,
    )
