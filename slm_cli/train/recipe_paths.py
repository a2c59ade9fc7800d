"""The paths in a run's recipe.toml. They are stored absolute, so that it works from any directory."""

import glob
import os
from collections.abc import Callable
from contextlib import suppress
from os.path import abspath, exists  # Path.resolve would follow links, and Path.exists raises for a long name
from pathlib import Path

from slm_cli.files import user_path
from slm_cli.recipe import BUILT_IN_TOKENIZERS, Tables

_PATH_SETTINGS = {"data": ("source", "val_source"), "tokenizer": ("path",), "train": ("init_from", "base")}


def is_present(location: str, directory: Path = Path()) -> bool:
    """Whether it names files, as opposed to missing ones, a hub id or a name such as `sample:chat`."""
    path = user_path(location)
    return exists(directory / path) or any(glob.iglob(str(path), root_dir=directory, recursive=True))


def make_absolute(tables: Tables, directory: Path) -> None:
    """`directory` is the one that the paths are relative to."""
    glob_start = Path(glob.escape(str(directory)))
    tokenizer = tables.get("tokenizer", {}).get("path")

    def absolute(location: str) -> str:
        is_built_in = location == tokenizer and location in BUILT_IN_TOKENIZERS
        if is_built_in or not is_present(location, directory):
            return location
        path = user_path(location)
        return abspath(directory / path if exists(directory / path) else glob_start / path)

    _change_paths(tables, absolute)
    # An exclusion with a slash is a path from the source's folder or from the working directory.
    patterns = _exclusions(tables)
    from_directory = [
        abspath(glob_start / pattern)
        for pattern in patterns
        if "/" in pattern.rstrip("/") and not user_path(pattern).is_absolute()
        if Path(pattern).parts and is_present(Path(pattern).parts[0], directory)
    ]
    if from_directory:
        tables["data"]["exclude"] = list(dict.fromkeys([*patterns, *from_directory]))


def shorten(tables: Tables) -> None:
    """Make the paths below the working directory relative again, as one would type them."""

    def shortened(location: str) -> str:
        is_below = Path(location).is_relative_to(Path.cwd()) and is_present(location)
        return str(Path(location).relative_to(Path.cwd())) if is_below else location

    _change_paths(tables, shortened)


def follow_move(tables: Tables, old_folder: str, new_folder: Path) -> None:
    """A file that is no longer where it was may have moved with the run, as when a project is moved."""
    has_moved = False

    def moved(location: str) -> str:
        with suppress(ValueError):  # on Windows, there is no path from one drive to another
            if Path(location).is_absolute():
                return abspath(new_folder / os.path.relpath(location, old_folder))
        return location

    def follow(location: str) -> str:
        nonlocal has_moved
        if is_present(location) or not is_present(moved(location)):
            return location
        has_moved = True
        return moved(location)

    _change_paths(tables, follow)
    if has_moved and (patterns := _exclusions(tables)):
        tables["data"]["exclude"] = list(dict.fromkeys([*patterns, *map(moved, patterns)]))


def _change_paths(tables: Tables, change: Callable[[str], str]) -> None:
    """Values of a wrong type are left for the recipe's own checks."""
    for section, keys in _PATH_SETTINGS.items():
        table = tables.get(section, {})
        for key in table.keys() & keys:
            if isinstance(table[key], str):
                table[key] = change(table[key])
            elif isinstance(table[key], list):
                table[key] = [change(each) if isinstance(each, str) else each for each in table[key]]


def _exclusions(tables: Tables) -> list[str]:
    patterns = tables.get("data", {}).get("exclude", [])
    return list(map(str, patterns if isinstance(patterns, list) else [patterns]))
