"""Checks of the arguments that Python callers may give in more than one form."""

import os
from collections.abc import Iterable, Mapping

from slm_cli.errors import UsageError

StrPath = str | os.PathLike[str]
Paths = StrPath | Iterable[StrPath]


def one_path(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise UsageError(f"{name} must be a path or a name, not {value!r:.60}.")
    return os.fsdecode(value)


def path_list(name: str, value: Paths) -> list[str]:
    """One path or several. A set or a generator, such as `Path.glob`'s, has no fixed order, so is sorted."""
    is_one = isinstance(value, str | bytes | os.PathLike | Mapping) or not isinstance(value, Iterable)
    paths = [one_path(name, each) for each in ([value] if is_one else value)]  # type: ignore[union-attr]
    if not paths:
        raise UsageError(f"{name} is an empty list. Give at least one path.")
    if any("\n" in path for path in paths):
        raise UsageError(
            f"{name} names files, and cannot be the text itself. Write the text to a file first."
        )
    return paths if isinstance(value, list | tuple) else sorted(paths)
