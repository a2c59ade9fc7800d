"""Reads the recipe that `slm train` is given: a shipped one, a TOML file, or a run folder's own."""

import glob
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from slm_cli.errors import SlmError, UsageError
from slm_cli.files import user_path
from slm_cli.recipe import (
    FREE_SETTINGS,
    NOTES,
    NOTES_VERSION,
    Assignment,
    Recipe,
    Tables,
    build_recipe,
    find_recipe,
    load_recipe,
    read_tables,
    shipped_recipes,
)
from slm_cli.shell import quote

if TYPE_CHECKING:
    from slm_cli.train.folder import RunFolder

log = logging.getLogger(__name__)

_PATH_SETTINGS = (
    ("data", "source"),
    ("data", "val_source"),
    ("tokenizer", "path"),
    ("train", "init_from"),
    ("train", "base"),
)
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

    tables = recorded_tables(folder, None if folder.recipe.exists() else folder.describe_last_save())
    tables.setdefault("train", {}).setdefault("out", str(folder.path))
    recipe = build_recipe(str(folder.recipe), tables, assignments)
    recipe = replace(recipe, name=str(tables.get(NOTES, {}).get("recipe", folder.path.resolve().name)))
    _check_data_is_there(folder, recipe)
    if not recipe.out.exists():
        log.info(
            "This is a new run with the settings of %s. To start from its weights, use --init-from.",
            folder.path,
        )
    return recipe


def recorded_tables(folder: "RunFolder", save: Mapping[str, Any] | None) -> Tables:
    """The folder's recipe, with its paths as they are from here. `save` stands in if it has none."""
    if not folder.recipe.exists():
        if save is None:
            raise SlmError(
                f"{folder.path} holds neither recipe.toml nor a save. Repeat the command that started it."
            )
        return _tables_of_older_run(folder.path, save)
    tables = read_tables(folder.recipe)
    if isinstance(old_folder := tables.get(NOTES, {}).get("folder"), str):
        _follow_move(tables, old_folder, os.path.abspath(folder.path))  # noqa: PTH100
        _map_paths(tables, _shortened)
    return tables


def is_present(location: str, directory: Path = Path()) -> bool:
    """Whether it names files, as opposed to missing ones, a hub id or a name such as `sample:chat`."""
    path = user_path(location)
    matches = glob.iglob(str(path), root_dir=directory, recursive=True)  # noqa: PTH207
    return os.path.exists(directory / path) or any(matches)  # noqa: PTH110


def make_paths_absolute(tables: Tables, directory: Path) -> None:
    """So that the recipe means the same from any working directory. `directory` is where it means it now."""

    def absolute(location: str) -> str:
        if location in ("gpt2", "bytes") and location == tables.get("tokenizer", {}).get("path"):
            return location
        if not is_present(location, directory):
            return location
        is_glob = not os.path.exists(directory / user_path(location))  # noqa: PTH110
        start = glob.escape(str(directory)) if is_glob else directory
        return os.path.abspath(start / user_path(location))  # noqa: PTH100

    _map_paths(tables, absolute)
    # An exclusion with a slash is a path from the source's folder or from the working directory.
    data = tables.get("data", {})
    from_directory = [
        os.path.normpath(Path(glob.escape(str(directory)), pattern))
        for pattern in _as_list(data.get("exclude", []))
        if "/" in pattern.rstrip("/") and not user_path(pattern).is_absolute()
        if is_present(Path(pattern).parts[0], directory)
    ]
    if from_directory:
        data["exclude"] = list(dict.fromkeys([*_as_list(data["exclude"]), *from_directory]))


def _run_folder(name: str) -> "RunFolder | None":
    path = user_path(name)
    may_be_in_folder = path.name.startswith("recipe.") and path.is_file()
    if not (name and (path.is_dir() or may_be_in_folder)):
        return None
    from slm_cli.train.folder import RunFolder

    if may_be_in_folder:
        folder = RunFolder(path.parent)
        return folder if folder.holds_run() and folder.resolved_recipe == path and path.exists() else None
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
        if Path(location).is_absolute() and not is_present(location):
            raise SlmError(
                f"{folder.path} was trained on {location}, which is no longer there. "
                f"Say where it is now with --data, or in {folder.recipe}."
            )


def _follow_move(tables: Tables, old_folder: str, new_folder: str) -> None:
    """A file that is no longer where it was may have moved with the run, as when a project is moved."""
    has_moved = False

    def moved(location: str) -> str:
        with suppress(ValueError):  # on Windows, there is no path from one drive to another
            return os.path.normpath(Path(new_folder, os.path.relpath(location, old_folder)))
        return location

    def follow(location: str) -> str:
        nonlocal has_moved
        if not Path(location).is_absolute() or is_present(location) or not is_present(moved(location)):
            return location
        has_moved = True
        return moved(location)

    _map_paths(tables, follow)
    if has_moved and "exclude" in (data := tables.get("data", {})):
        patterns = map(str, _as_list(data["exclude"]))
        data["exclude"] = [moved(each) if Path(each).is_absolute() else each for each in patterns]


def _shortened(location: str) -> str:
    """Below the working directory, as one would type it."""
    path = Path(location)
    return (
        str(path.relative_to(Path.cwd()))
        if path.is_relative_to(Path.cwd()) and is_present(location)
        else location
    )


def _map_paths(tables: Tables, change: Callable[[str], str]) -> None:
    """Values of a wrong type are left for the recipe's own checks."""
    for section, key in _PATH_SETTINGS:
        value = tables.get(section, {}).get(key)
        if isinstance(value, str):
            tables[section][key] = change(value)
        elif isinstance(value, list):
            tables[section][key] = [change(each) if isinstance(each, str) else each for each in value]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _tables_of_older_run(folder: Path, save: Mapping[str, Any]) -> Tables:
    """A save holds every setting but those of [data]. The data's digest catches a wrong guess at them."""
    from slm_cli.arch.config import ModelConfig
    from slm_cli.arch.zoo import family
    from slm_cli.checkpoint.training import train_settings
    from slm_cli.data.provenance import read_provenance

    info, config = save["info"], ModelConfig(**save["config"])
    directory, original = _original_recipe(folder, info["recipe"])
    train = {key: value for key, value in original.get("train", {}).items() if key in FREE_SETTINGS}
    train |= train_settings(info)
    if info["identity"]["train.context"] is None:
        del train["context"]
    tables = {
        NOTES: {"version": NOTES_VERSION, "recipe": info["recipe"]},
        "model": {"dropout": config.dropout},
        "data": original.get("data", {}),
        "train": train,
        "log": original.get("log", {}),
    }
    if "init_from" not in train:
        tables["model"] = {"preset": family(config) or "smolgpt"} | config.to_dict()
        del tables["model"]["vocab_size"]
        kind = save["tokenizer"]["kind"]
        tables["tokenizer"] = (
            {"kind": kind} if kind in ("bytes", "gpt2") else {"path": str(folder.absolute())}
        )
    if provenance := read_provenance(folder):
        tables["data"] = _data_table(provenance)
        directory = Path(provenance["directory"]) if Path(provenance["directory"]).is_dir() else directory
    make_paths_absolute(tables, directory)
    _map_paths(tables, _shortened)
    return tables


def _original_recipe(folder: Path, name: str) -> tuple[Path, Tables]:
    """The recipe that the save names, if it is here, beside runs/ or shipped; and where it was run from."""
    above_runs = folder.resolve().parent.parent
    candidates = [(directory, directory / f"{name}.toml") for directory in (above_runs, Path.cwd())]
    for directory, path in [*candidates, (Path.cwd(), find_recipe(name))]:
        if path and path.is_file():
            with suppress(SlmError):
                return directory, read_tables(path)
    return Path.cwd(), {}


def _data_table(provenance: Mapping[str, Any]) -> dict[str, Any]:
    share, tokens = provenance["sample"] or (None, None)
    table = {
        "source": provenance["sources"],
        **{key: provenance[key] for key in ("weights", "val_source", "val_fraction")},
        **{key: provenance["reading"][key] for key in ("exclude", "text_field", "encoding")},
        "sample_share": share,
        "sample_tokens": tokens,
    }
    return {key: value for key, value in table.items() if value not in (None, [])}
