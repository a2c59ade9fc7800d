"""Commands in messages, written so that they run when pasted."""

import re
import shlex
import sys


def quote(word: object) -> str:
    """One argument. cmd.exe keeps single quotes as text, so Windows gets double ones."""
    text = str(word)
    if sys.platform != "win32":
        return shlex.quote(text)
    return text if re.fullmatch(r"[\w.:/\\-]+", text) else f'"{text}"'
