"""Where files live, and how to write one so that a crash never leaves half of it."""

import glob
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from slm_cli.errors import SlmError

MAX_JSON_BYTES = 100_000_000
_PARTIAL = ".slm-partial-"  # a draft's folder: this, the file's name, and the writer's process id
_WRITER_LOCK = ".slm-writer-lock"
_CLOCK_SLACK_S = 2  # file times and process start times are both rounded


class DamagedFile(SlmError):
    """The bytes are not the ones that were written."""

    def __init__(self, path: object, cause: object) -> None:
        super().__init__(f"{path} is damaged: {cause}. Copy or download it again, or use an earlier save.")


def user_path(path: str | Path) -> Path:
    """With `~` expanded. `Path.expanduser` raises for a name such as `~draft.txt`, which is no user's."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def without_home(path: str) -> str:
    """The inverse of `user_path`, for what goes into a checkpoint: the home folder holds a user's name."""
    home = user_path("~")
    if not home.name or not Path(path).is_relative_to(home):
        return path
    return str("~" / Path(path).relative_to(home))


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


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object, such as a model's config."""
    if path.stat().st_size > MAX_JSON_BYTES:
        raise SlmError(
            f"{path} is over the limit of {MAX_JSON_BYTES // 10**6} MB for settings. Check the file."
        )
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise DamagedFile(path, f"it is not JSON ({error})") from None
    if not isinstance(value, dict):
        raise DamagedFile(path, "it is not a JSON object")
    return value


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a path at which to create a file or folder, which then becomes `path` in one step.

    If the block fails, `path` is untouched. A folder can only replace nothing or an empty folder.
    If the process is killed, the next writer in the same folder removes its draft.
    """
    import filelock

    clear_abandoned_drafts(path.parent)
    stage = path.parent / f"{_PARTIAL}{path.name}.{os.getpid()}"
    lock = filelock.FileLock(stage / _WRITER_LOCK)
    try:
        stage.mkdir(parents=True, exist_ok=True)
        with suppress(OSError, NotImplementedError):  # a file system without locks can still be written to
            lock.acquire(timeout=1)
        draft = stage / path.name
        yield draft
        for written in stage.rglob("*"):
            if written.name != _WRITER_LOCK:
                _sync(written)
        draft.replace(path)
        _sync(path.parent)
    except OSError as error:
        cause = f"{error.strerror}: {error.filename}" if error.filename else error.strerror or error
        raise SlmError(f"Cannot write {path} ({cause}). Check free space and permissions.") from error
    finally:
        lock.release()
        shutil.rmtree(stage, ignore_errors=True)


def is_draft(path: Path) -> bool:
    """Whether `path` is a folder in which `atomic` is writing, or was when it was killed."""
    return path.name.startswith(_PARTIAL)


def clear_abandoned_drafts(folder: Path) -> None:
    """Remove the drafts in `folder` whose writers are gone, whatever file they were writing.

    The system releases a writer's lock however it ends, and locks hold across machines and containers.
    The process id covers the instant before a writer has taken its lock.
    """
    import filelock

    for stage in folder.glob(f"{_PARTIAL}*"):
        writer = stage.suffix.removeprefix(".")
        if not re.fullmatch(r"\d{1,9}", writer) or _may_be_writing(int(writer), stage):
            continue
        with suppress(OSError, NotImplementedError):  # filelock's Timeout is an OSError
            lock = filelock.FileLock(stage / _WRITER_LOCK)
            lock.acquire(blocking=False)
            lock.release()
            shutil.rmtree(stage, ignore_errors=True)


def _may_be_writing(process_id: int, stage: Path) -> bool:
    import psutil

    try:
        process = psutil.Process(process_id)
        # Ids are reused, above all in containers, but a process younger than a draft is not its writer.
        is_older = process.create_time() <= stage.stat().st_mtime + _CLOCK_SLACK_S
        return is_older and process.status() != psutil.STATUS_ZOMBIE
    except (psutil.Error, OSError):
        return False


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
