"""Reads the recipe that `slm train` is given: a shipped one, a TOML file, or a run folder's own."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from slm_cli.errors import SlmError, UsageError
from slm_cli.files import user_path
from slm_cli.recipe import (
    NOTES,
    Assignment,
    Recipe,
    Tables,
    build_recipe,
    load_recipe,
    read_tables,
    shipped_recipes,
)
from slm_cli.shell import quote
from slm_cli.train import recipe_paths

if TYPE_CHECKING:
    from slm_cli.train.folder import RunFolder

log = logging.getLogger(__name__)

_OPTIONS = {
    "data": ("data", "source"),
    "exclude": ("data", "exclude"),
    "text_field": ("data", "text_field"),
    "encoding": ("data", "encoding"),
    "tokenizer": ("tokenizer", "path"),
    "minutes": ("train", "minutes"),
    "out": ("train", "out"),
    "init_from": ("train", "init_from"),
    "base": ("train", "base"),
}


def option_assignments(**options: object) -> list[Assignment]:
    """The settings that the options of `slm train` and `fit` stand for. None means not given."""
    for name, value in options.items():
        if value == "" or (isinstance(value, list) and "" in value):  # as an unset shell variable gives
            raise UsageError(f"The option {name.replace('_', '-')} was given an empty value.")
    return [(*_OPTIONS[name], value) for name, value in options.items() if value is not None]


def open_recipe(name: str | Path, assignments: Iterable[Assignment] = ()) -> Recipe:
    """With a run folder, or the recipe in it, `out` is that folder unless an assignment names another."""
    name, assignments = str(name), list(assignments)
    folder = _run_folder(name)
    if folder is None:
        return load_recipe(name, assignments)
    if name in shipped_recipes():
        recipe = load_recipe(name, assignments)
        if recipe.out.resolve() != folder.path.resolve():
            log.warning(
                "Using the shipped recipe %s. To resume the folder of that name, give ./%s.", name, name
            )
        return recipe

    tables = stored_tables(folder) if folder.recipe.exists() else _rebuilt_tables(folder)
    _write_only_to(folder, tables, assignments)
    recipe = build_recipe(str(folder.recipe), tables, assignments)
    recipe = replace(recipe, name=str(tables.get(NOTES, {}).get("recipe", folder.path.resolve().name)))
    _check_data_is_there(folder, recipe)
    typed = recipe.assigned_keys("data")
    is_other_run = recipe.out.resolve() != folder.path.resolve()
    if is_other_run and "source" in typed and typed.isdisjoint(("sample_share", "sample_tokens")):
        # That sample was sized for the folder's own text, and would leave out most of a smaller one.
        recipe = replace(recipe, data=replace(recipe.data, sample_share=None, sample_tokens=None))
    if not recipe.out.exists():
        log.info(
            "Starting a new run with the settings of %s, including those that were chosen for it, such as "
            "train.lr. To have one chosen afresh, set it to auto.",
            folder.path,
        )
    return recipe


def stored_tables(folder: "RunFolder") -> Tables:
    """The folder's recipe, with its paths as they are from here."""
    tables = read_tables(folder.recipe)
    if isinstance(old_folder := tables.get(NOTES, {}).get("folder"), str):
        recipe_paths.follow_move(tables, old_folder, folder.path)
        recipe_paths.shorten(tables)
    return tables


def _write_only_to(folder: "RunFolder", tables: Tables, assignments: list[Assignment]) -> None:
    """A recipe that came with the folder does not get to choose another place to write."""
    train = tables.setdefault("train", {})
    names_another = user_path(str(train.get("out", folder.path))).resolve() != folder.path.resolve()
    if names_another and not any(assignment[:2] == ("train", "out") for assignment in assignments):
        log.warning(
            "Resuming in %s, not in the train.out of its recipe. --out starts a new run.", folder.path
        )
    train["out"] = str(folder.path)


def _rebuilt_tables(folder: "RunFolder") -> Tables:
    from slm_cli.train.older_runs import rebuild_tables

    if not (save := folder.describe_last_save()):
        raise SlmError(
            f"{folder.path} holds neither recipe.toml nor a save. Repeat the command that began it."
        )
    log.info(
        "%s has no recipe.toml, so that is rebuilt from its save. --data overrides the text to train on.",
        folder.path,
    )
    return rebuild_tables(folder.path, save)


def _run_folder(name: str) -> "RunFolder | None":
    path = user_path(name)
    may_be_in_folder = path.name.startswith("recipe.") and path.is_file()
    if not (name and (path.is_dir() or may_be_in_folder)):
        return None
    from slm_cli.train.folder import RunFolder

    if may_be_in_folder:
        folder = RunFolder(path.parent)
        return folder if folder.holds_run() and folder.resolved_recipe == path else None
    folder = RunFolder(path)
    if folder.holds_run() or folder.resolved_recipe.exists():
        return folder
    if name in shipped_recipes():
        return None
    raise SlmError(
        f"{name} is a folder, but holds no run to resume. Give a recipe, such as auto, "
        "with --data for a folder of text or --init-from for a model."
    )


def _check_data_is_there(folder: "RunFolder", recipe: Recipe) -> None:
    if not recipe.data.source:
        raise SlmError(
            f"{folder.path} does not record where its data is. Name it once, with any other data options "
            f"that the run had: slm train {quote(folder.path)} --data SRC"
        )
    for location in () if "source" in recipe.assigned_keys("data") else recipe.data.source:
        if Path(location).is_absolute() and not recipe_paths.is_present(location):
            raise SlmError(
                f"{folder.path} was trained on {location}, which is no longer there. "
                f"Say where it is now with --data, or in {folder.recipe}."
            )
