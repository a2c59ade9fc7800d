"""Where files live, and how to write one so that a crash never leaves half of it."""

import glob
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from slm_cli.errors import SlmError

_PARTIAL = ".slm-partial-"


def user_path(path: str | Path) -> Path:
    """With `~` expanded. `Path.expanduser` raises for a name such as `~draft.txt`, which is no user's."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def cache_dir() -> Path:
    """The folder for what can be rebuilt: prepared data, trained tokenizers, compiled kernels."""
    if chosen := os.environ.get("SLM_CACHE"):
        return user_path(chosen)
    import platformdirs

    return platformdirs.user_cache_path("slm")


def shipped(folder: str) -> Path:
    """`recipes` or `data`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    in_wheel = package / "shipped" / folder
    return in_wheel if in_wheel.is_dir() else package.parent / folder


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a path at which to create a file or folder, which then becomes `path` in one step.

    If the block fails, `path` is untouched. A folder can only replace nothing or an empty folder.
    """
    stage = path.parent / f"{_PARTIAL}{path.name}.{os.getpid()}"
    try:
        stage.mkdir(parents=True, exist_ok=True)
        draft = stage / path.name
        yield draft
        for written in stage.rglob("*"):
            _sync(written)
        draft.replace(path)
        _sync(path.parent)
    except OSError as error:
        cause = f"{error.strerror}: {error.filename}" if error.filename else error.strerror or error
        raise SlmError(f"Cannot write {path} ({cause}). Check free space and permissions.") from error
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def clear_partials(path: Path) -> None:
    """Remove what killed writers of `path` left. The caller must know that none is running."""
    for stage in path.parent.glob(f"{_PARTIAL}{glob.escape(path.name)}.*"):
        shutil.rmtree(stage, ignore_errors=True)


def _sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
