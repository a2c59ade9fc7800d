"""Makes the standard streams safe to use, whatever the shell has done with them."""

import io
import os
import sys
from typing import TextIO

from slm_cli.errors import SlmError


def prepare_streams() -> None:
    """Call this before any file is opened. Python sets a stream that was closed at start-up to None."""
    has_stdout = sys.stdout is not None
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            # Take the free descriptor. It would otherwise go to the next file opened, perhaps a checkpoint,
            # and let a library print into it.
            descriptor = os.open(os.devnull, os.O_RDWR)
            os.set_inheritable(descriptor, True)
            if name != "stdin":  # a command that reads it says what to give instead
                setattr(sys, name, os.fdopen(descriptor, "w", encoding="utf-8"))
    if not has_stdout:
        raise SlmError(f"Standard output is closed. Redirect it to a file, or to {os.devnull} to discard it.")
    # Windows writes redirected output in a legacy code page, which lacks most of what a model can write.
    use_utf8 = sys.platform == "win32" and not os.environ.get("PYTHONIOENCODING")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8" if use_utf8 else None, errors="backslashreplace")


def flush_or_discard(stream: TextIO) -> OSError | None:
    """Flush `stream`, and return the error if that fails.

    What could not be written is dropped, or Python would try again at exit and print its own complaint.
    """
    try:
        stream.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return error
    return None
