"""What a run will cost, worked out before its first step."""

import logging
from dataclasses import replace

from slm_cli.arch.config import ModelConfig
from slm_cli.model.device import pick_device
from slm_cli.numbers import short_count, short_duration
from slm_cli.progress import Progress
from slm_cli.recipe import Recipe
from slm_cli.train import hardware as hw
from slm_cli.train.folder import RunFolder
from slm_cli.train.plan import Plan, make_plan
from slm_cli.train.start import data_source, find_start
from slm_cli.train.tuning import Tuning, choose_context, choose_tuning
from slm_cli.train.watcher import Outline

log = logging.getLogger(__name__)

_LONG_RUN_SECONDS = 86_400


def dry_run(recipe: Recipe, device: str, ranks: int, progress: Progress) -> Outline:
    """Local text is prepared, and so is ready for the real run. A hub dataset is left unread."""
    hardware = hw.find_hardware(pick_device(device), recipe.train.precision)
    saved = RunFolder(recipe.out).last_save()
    if not data_source(recipe).is_stream:
        return outline(
            make_plan(recipe, find_start(recipe, saved, progress), saved, progress), hardware, ranks
        )
    from_file = saved or recipe.train.init_from
    config = find_start(recipe, saved, progress).config if from_file else recipe.model_config()
    return _sketch(recipe, config, hardware, ranks)


def check_feasible(
    recipe: Recipe, config: ModelConfig, hardware: hw.Hardware, ranks: int, warn: bool
) -> None:
    """Speak up before the data is prepared, which for a long run takes hours itself."""
    hw.check_fits(config, hardware)
    if warn:
        warn_if_long(_sketch(recipe, config, hardware, ranks))


def warn_if_long(run: Outline) -> None:
    if run.steps and run.seconds and run.seconds > _LONG_RUN_SECONDS:
        log.warning(
            "%s tokens will take about %s on %s. For a shorter run, set train.tokens or train.steps, "
            "or try the quickstart or tiny recipe.",
            short_count(run.steps * run.batch_tokens),
            short_duration(run.seconds),
            run.hardware,
        )


def outline(
    plan: Plan, hardware: hw.Hardware, ranks: int, micro_batch: int = 0, compiled: bool = False
) -> Outline:
    sketch = _sketch(plan.recipe, plan.config, hardware, ranks, plan.tuning, micro_batch)
    return replace(
        sketch,
        tokenizer=plan.data.tokenizer.kind,
        data=plan.data.summary,
        epochs=plan.epochs,
        hardware=sketch.hardware + ", compiled" * compiled,
    )


def _sketch(
    recipe: Recipe,
    config: ModelConfig,
    hardware: hw.Hardware,
    ranks: int,
    tuning: Tuning | None = None,
    micro_batch: int = 0,
) -> Outline:
    """The outline as far as the recipe gives it. A budget in epochs has no steps until there is `tuning`."""
    train = recipe.train
    tuning = tuning or choose_tuning(train, config, choose_context(recipe, config), windows=0)
    steps, sequences, context = tuning.steps, tuning.sequences, tuning.context
    if not micro_batch:
        micro_batch = min(hw.choose_micro_batch(config, train, hardware, context), -(-sequences // ranks))
    flops = hardware.peak_flops * (ranks if hardware.device.type == "cuda" else 1)
    peak = flops / hw.flops_per_token(config, context)
    return Outline(
        model=train.init_from or recipe.preset or "",
        config=config,
        tokenizer=recipe.tokenizer.implied_kind,
        data=f"{recipe.data.source}, not read yet",
        steps=steps or None,
        epochs=None,
        batch_tokens=sequences * context,
        micro_batch=micro_batch,
        hardware=f"{f'{ranks} × ' * (ranks > 1)}{hardware.name}, {hardware.precision}",
        memory=hw.estimate_memory(config, train, hardware, micro_batch * context),
        seconds=steps * sequences * context / (peak * hw.TYPICAL_MFU) or None,
        peak_tokens_per_s=peak,
    )
