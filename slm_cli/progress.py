"""How long jobs report progress without knowing who is watching."""

import time
from collections.abc import Callable

Progress = Callable[[str, int, int | None], None]
"""Called with what is being done, how much is done, and the total if it is known."""

_SECONDS_PER_LINE = 5.0


def silent(task: str, done: int, total: int | None) -> None:
    """The `Progress` for when nobody is watching."""


def describe_progress(task: str, done: int, total: int | None) -> str:
    if total:
        return f"{task}: {done / total:.0%}"
    return f"{task}: {done:,}" if done else f"{task}…"


def progress_lines(write: Callable[[str], None]) -> Progress:
    """The `Progress` that writes a line every few seconds, and none for a short job."""
    due = time.monotonic() + _SECONDS_PER_LINE

    def update(task: str, done: int, total: int | None) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + _SECONDS_PER_LINE
            write(describe_progress(task, done, total))

    return update
