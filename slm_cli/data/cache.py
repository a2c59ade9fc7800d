"""The cache's layout, and the locks by which processes share it.

data/KEY/               a prepared folder
tokenizers/KEY.model    a trained vocabulary, perhaps with KEY.json, its figures on held-out text
kernels/KEY/            machine code, written by decode/cpu/native.py
locks/HASH              held by the process that is making a file or folder
users/KEY/*.lock        held by each process that reads the entry
users/KEY/*.run         the path of a run folder that trains on it

The system releases a lock however its process ends, and locks hold across machines and containers.
"""

import atexit
import logging
import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from slm_cli.data.sources import hash_values
from slm_cli.files import cache_dir, clear_partials

if TYPE_CHECKING:
    from filelock import BaseFileLock

log = logging.getLogger(__name__)

T = TypeVar("T")

_POLL_SECONDS = 1
_POLLS_BEFORE_NOTICE = 5
_own_marks: dict[Path, "BaseFileLock"] = {}


def data_folder(key: str) -> Path:
    return cache_dir() / "data" / key


def tokenizer_file(key: str) -> Path:
    return cache_dir() / "tokenizers" / f"{key}.model"


def users_folder(entry: Path) -> Path:
    return cache_dir() / "users" / entry.name.partition(".")[0]


def writer_lock(path: Path) -> "BaseFileLock":
    from filelock import FileLock

    (cache_dir() / "locks").mkdir(parents=True, exist_ok=True)
    return FileLock(cache_dir() / "locks" / hash_values(path.resolve()))


def make_once(path: Path, find: Callable[[], T], make: Callable[[], None]) -> T | None:
    """What `find` finds at `path`, or else None after calling `make` as the only writer of `path`.

    While another process writes there, this one keeps looking: a download may soon have enough.
    """
    if found := find():
        return found
    from filelock import Timeout

    lock = writer_lock(path)
    for polls in count(1):
        with suppress(Timeout):
            lock.acquire(timeout=_POLL_SECONDS)
            break
        if found := find():
            return found
        if polls == _POLLS_BEFORE_NOTICE:
            log.info("Waiting for another process that is preparing the same data.")
    try:
        if found := find():
            return found
        clear_partials(path)
        make()
        return None
    finally:
        lock.release()


def mark_in_use(entry: Path) -> None:
    """Keep `slm cache clear` away from `entry` until this process ends. Other paths are ignored."""
    folder = users_folder(entry.resolve())
    if folder in _own_marks or not _is_entry(entry):
        return
    from filelock import FileLock

    with suppress(OSError, NotImplementedError):  # nobody can clear a cache that cannot be written or locked
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / f"{uuid.uuid4().hex}.lock", thread_local=False)
        lock.acquire()
        _own_marks[folder] = lock


def is_in_use(entry: Path) -> bool:
    """Whether another process has marked it."""
    from filelock import FileLock

    own = _own_marks.get(users_folder(entry))
    for path in users_folder(entry).glob("*.lock"):
        if own and Path(own.lock_file).name == path.name:
            continue
        try:
            with FileLock(path, blocking=False):
                pass
        except OSError:  # it is held, or it is another user's and cannot be tried
            return True
    return False


def note_run(entry: Path, run_folder: Path) -> None:
    """Remember that a run needs `entry`, so that clearing it can say so."""
    if _is_entry(entry):
        with suppress(OSError):
            folder, run_folder = users_folder(entry.resolve()), run_folder.resolve()
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{hash_values(run_folder)}.run").write_bytes(os.fsencode(run_folder))


def noted_runs(entry: Path) -> list[Path]:
    """Those that still exist."""
    runs = (Path(os.fsdecode(path.read_bytes())) for path in users_folder(entry).glob("*.run"))
    return sorted(filter(os.path.isdir, runs))


def _is_entry(path: Path) -> bool:
    """`data` may be a link to a larger disk."""
    return path.resolve().parent in (data_folder("").resolve(), tokenizer_file("").parent.resolve())


@atexit.register
def _remove_own_marks() -> None:
    for lock in _own_marks.values():
        with suppress(OSError):
            lock.release()
            Path(lock.lock_file).unlink()
