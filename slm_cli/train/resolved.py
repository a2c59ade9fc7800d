"""Writes a run's recipe.toml: an ordinary recipe, with every value that the run chose spelt out."""

import json
import logging
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import tomlkit

from slm_cli.arch.config import ModelConfig
from slm_cli.arch.tensors import count_parameters
from slm_cli.checkpoint.training import train_settings
from slm_cli.data.prepare import prepared_tokenizer
from slm_cli.files import atomic
from slm_cli.recipe import (
    DEFAULT_PIECES,
    FREE_SETTINGS,
    NOTES,
    NOTES_VERSION,
    Tables,
    TrainSection,
    read_tables,
    stamp,
)
from slm_cli.train.execution import DeviceSettings
from slm_cli.train.folder import RunFolder
from slm_cli.train.hyperparameters import choose_intervals
from slm_cli.train.initial import overrides
from slm_cli.train.plan import Plan
from slm_cli.train.recipe_paths import make_absolute

log = logging.getLogger(__name__)

_DERIVED_SIZES = ("n_head", "n_kv_head", "head_dim", "ffn_dim", "ngram_rows")

_LINE_WIDTH = 100
_TEMPLATE = """\
# Every setting of this run. Edits and --set apply the next time that it starts.
#   slm train FOLDER                        resumes it
#   slm train FOLDER --set train.steps=N    extends it
#   slm train FOLDER --out NEW              repeats it from the start

[model]

[tokenizer]

[data]

[train]

[log]

[run]
# slm's own notes. The settings listed as chosen follow the device, the budget or the model's size,
# so slm chooses them again at each start, unless you have changed them above.
"""


def write_recipe(folder: RunFolder, plan: Plan, device: DeviceSettings) -> None:
    """Comments that a user has added are kept."""
    tables, path = _resolved_tables(plan, device, folder.path), folder.resolved_recipe
    if path.name != "recipe.toml":
        log.info(
            "The recipe.toml in %s is yours, so the run keeps its settings in %s.", folder.path, path.name
        )
    if path.exists() and read_tables(path) == tables:
        return
    document = tomlkit.parse(path.read_text("utf-8-sig") if path.exists() else _TEMPLATE)
    _update(document, tables)
    with atomic(path) as draft:
        draft.write_text(tomlkit.dumps(document), "utf-8", errors="replace")


def _resolved_tables(plan: Plan, device: DeviceSettings, folder: Path) -> Tables:
    recipe = plan.recipe
    model, chosen_sizes = _model_table(plan)
    train, chosen_settings = _train_table(plan, device)
    commits, spec = plan.data.decisions.get("commits", {}), plan.data.spec
    datasets = [each for each in (*spec.sources, spec.val_source) if each and commits.get(each.name_digest)]
    notes = {
        "version": NOTES_VERSION,
        "recipe": recipe.name,
        "folder": os.path.abspath(folder),  # noqa: PTH100
        "budget": _describe_budget(plan),
        "starting_model": _describe_model(plan.config) if recipe.train.init_from else None,
        "dataset_commits": tuple(f"{each} {commits[each.name_digest]}" for each in datasets),
        "chosen": [
            *(stamp("model", key, model[key]) for key in chosen_sizes),
            *(stamp("train", key, train[key]) for key in chosen_settings),
        ],
    }
    sections = {
        "model": model,
        "tokenizer": _tokenizer_table(plan),
        "data": asdict(recipe.data),
        "train": train,
        "log": asdict(recipe.log),
        NOTES: notes,
    }
    tables = {
        section: {
            key: list(value) if isinstance(value, tuple) else value
            for key, value in table.items()
            if value not in (None, ())
        }
        for section, table in sections.items()
    }
    make_absolute(tables, Path.cwd())
    return tables


def _model_table(plan: Plan) -> tuple[dict[str, Any], list[str]]:
    """The table, and the sizes in it that follow the width."""
    recipe = plan.recipe
    if recipe.train.init_from:
        return overrides(recipe, "model", recipe.model) | {"dropout": plan.hparams.dropout}, []
    table = {"preset": recipe.preset} | plan.config.to_stored() | recipe.model
    del table["vocab_size"]
    return table, [key for key in _DERIVED_SIZES if key in table and key not in recipe.model]


def _train_table(plan: Plan, device: DeviceSettings) -> tuple[dict[str, Any], list[str]]:
    """The table, and the chosen settings in it that might not suit another device, budget or model."""
    given = asdict(plan.recipe.train)
    following = choose_intervals(plan.recipe.train, plan.hparams.steps)._asdict() | device._asdict()
    if plan.data.is_chat or not given["init_from"]:  # a context that is given cuts conversations short
        following["context"] = plan.hparams.context
    chosen = [key for key in following if given[key] == getattr(TrainSection, key)]
    table = train_settings(plan.record) | {key: given[key] for key in ("init_from", "base", *FREE_SETTINGS)}
    return table | {key: following[key] for key in chosen}, chosen


def _tokenizer_table(plan: Plan) -> dict[str, Any]:
    """Empty if the tokenizer comes with the starting model or with prepared data."""
    recipe, section = plan.recipe, plan.recipe.tokenizer
    if recipe.train.init_from:
        return overrides(recipe, "tokenizer", asdict(section))
    if section.path:
        return asdict(section)
    if any(map(prepared_tokenizer, plan.data.spec.sources)):
        return {}
    table = asdict(section) | {"kind": section.implied_kind}
    if section.implied_kind == "sentencepiece":
        table["vocab_size"] = section.vocab_size or DEFAULT_PIECES
    return table


def _describe_budget(plan: Plan) -> str:
    hparams = plan.hparams
    budget = f"{hparams.steps * hparams.batch_tokens:,} tokens, {plan.epochs:.3g} epochs"
    return f"{budget}, {hparams.minutes:.3g} minutes" if hparams.minutes else budget


def _describe_model(config: ModelConfig) -> str:
    return f"{config.shape_in_words}, {count_parameters(config):,} parameters"


def _update(document: tomlkit.TOMLDocument, tables: Tables) -> None:
    """Change only the entries that differ."""
    for section, values in tables.items():
        table = document.setdefault(section, tomlkit.table())
        for key in table.keys() - values.keys():
            del table[key]
        for key, value in values.items():
            if table.get(key) != value:
                table[key] = tomlkit.value(_spelt(value))


def _spelt(value: object) -> str:
    """JSON's spelling is TOML's too. tomlkit's own has escapes that Python's tomllib cannot read."""
    is_long_list = isinstance(value, list) and len(json.dumps(value)) > _LINE_WIDTH
    text = json.dumps(value, ensure_ascii=False, indent=4 if is_long_list else None)
    return text.replace("\x7f", r"\u007f")
