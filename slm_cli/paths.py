"""Paths as users type them."""

import os
from pathlib import Path


def user_path(path: str | Path) -> Path:
    """With `~` expanded. `Path.expanduser` raises for a name such as `~draft.txt`, which is no user's."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
