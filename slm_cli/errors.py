"""Failures that a user can mend. The command line prints them without a traceback."""

import difflib
from collections.abc import Iterable


class SlmError(Exception):
    """One message that names the file, the cause and the next step."""

    exit_status = 1


class UsageError(SlmError, ValueError):
    """An option or argument is wrong in itself, whatever the files hold."""

    exit_status = 2


def suggest(word: str, known: Iterable[str]) -> str:
    """The sentence that follows "unknown X": the nearest known name, or else all of them."""
    names = sorted(known)
    nearest = difflib.get_close_matches(word, names, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(names)}."
