"""Failures that a user can mend. The command line prints them without a traceback."""

import difflib
import errno
from collections.abc import Iterable


class SlmError(Exception):
    """One message that names the file, the cause and the next step."""

    exit_status = 1


class UsageError(SlmError, ValueError):
    """An option or argument is wrong in itself, whatever the files hold."""

    exit_status = 2


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed. torch and the loader of shared libraries say so only in words."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno == errno.ENOMEM
    phrases = (
        "out of memory",
        "can't allocate memory",
        "cannot allocate memory",
        "not enough memory",
        "bad_alloc",
        "failed to map segment",
        "can't start new thread",
    )
    text = str(error).lower()
    return isinstance(error, RuntimeError | ImportError | OSError) and any(
        phrase in text for phrase in phrases
    )


def suggest(word: str, known: Iterable[str]) -> str:
    """The sentence that follows "unknown X": the nearest known name, or else all of them."""
    names = sorted(known)
    nearest = difflib.get_close_matches(word, names, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(names)}."


def first_line(error: BaseException) -> str:
    """A library's error, short enough to go into one of our messages."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def listed(names: Iterable[object], most: int = 6) -> str:
    """For a message: "a, b, c and 12 more"."""
    items = [str(name) for name in names]
    shown = ", ".join(items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"
