"""The recipe of a run whose folder has no recipe.toml, rebuilt from its save."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from slm_cli.arch.config import ModelConfig
from slm_cli.arch.zoo import family
from slm_cli.checkpoint.training import train_settings
from slm_cli.data.provenance import read_provenance
from slm_cli.errors import SlmError
from slm_cli.recipe import (
    BUILT_IN_TOKENIZERS,
    FREE_SETTINGS,
    NOTES,
    NOTES_VERSION,
    Tables,
    find_recipe,
    read_tables,
)
from slm_cli.train import recipe_paths


def rebuild_tables(folder: Path, save: Mapping[str, Any]) -> Tables:
    """A save holds all that decides what is learnt but [data], and its digest catches a wrong guess."""
    info, config = save["info"], ModelConfig(**save["config"])
    directory, original = _original_recipe(folder, info["recipe"])
    train = {key: value for key, value in original.get("train", {}).items() if key in FREE_SETTINGS}
    train |= train_settings(info)
    if info["identity"]["train.context"] is None:
        del train["context"]
    tables = {
        NOTES: {"version": NOTES_VERSION, "recipe": info["recipe"]},
        "model": {"dropout": config.dropout},
        "data": recorded_data(folder) or original.get("data", {}),
        "train": train,
        "log": original.get("log", {}),
    }
    if "init_from" not in train:
        tables["model"] = {"preset": family(config) or "smolgpt"} | config.to_stored()
        del tables["model"]["vocab_size"]
        kind = save["tokenizer"]["kind"]
        is_built_in = kind in BUILT_IN_TOKENIZERS
        tables["tokenizer"] = {"kind": kind} if is_built_in else {"path": str(folder.absolute())}
    recipe_paths.make_absolute(tables, directory)
    recipe_paths.shorten(tables)
    return tables


def recorded_data(folder: Path) -> dict[str, Any]:
    """[data], from the folder's record of its sources. A version-1 run has none."""
    if not (record := read_provenance(folder)):
        return {}
    share, tokens = record["sample"] or (None, None)
    table = {
        "source": record["sources"],
        **{key: record[key] for key in ("weights", "val_source", "val_fraction")},
        **{key: record["reading"][key] for key in ("exclude", "text_field", "encoding")},
        "sample_share": share,
        "sample_tokens": tokens,
    }
    tables = {"data": {key: value for key, value in table.items() if value not in (None, [])}}
    recipe_paths.make_absolute(tables, Path(record["directory"]))
    recipe_paths.shorten(tables)
    return tables["data"]


def _original_recipe(folder: Path, name: str) -> tuple[Path, Tables]:
    """Where the run was probably started, and the recipe that it names: beside runs/, here, or shipped."""
    above_runs = folder.resolve().parent.parent
    candidates = [(directory, directory / f"{name}.toml") for directory in (above_runs, Path.cwd())]
    for directory, path in [*candidates, (Path.cwd(), find_recipe(name))]:
        if path and path.is_file():
            with suppress(SlmError):
                return directory, read_tables(path)
    return Path.cwd(), {}
