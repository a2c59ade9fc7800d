"""The cache's layout, and the locks by which processes share it.

data/KEY/               a prepared folder
tokenizers/KEY.model    a trained vocabulary, perhaps with KEY.json, its figures on held-out text
kernels/KEY/            machine code, written by decode/cpu/native.py
locks/HASH              held by the process that is making a file or folder
users/PROCESS.lock      held by a process that has read any entry, until it ends
users/KEY/PROCESS.use   says that this process has read the entry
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
_PROCESS = uuid.uuid4().hex
_own_locks: dict[Path, "BaseFileLock"] = {}  # one for each cache, since each keeps a file open
_own_marks: set[Path] = set()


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
    if not _is_entry(entry):
        return
    from filelock import FileLock

    mark = users_folder(entry.resolve()).absolute() / f"{_PROCESS}.use"
    lock_file = _lock_behind(mark)
    with suppress(OSError, NotImplementedError):  # nobody can clear a cache that cannot be written or locked
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()
        _own_marks.add(mark)
        if lock_file not in _own_locks:
            lock = FileLock(lock_file, thread_local=False)
            lock.acquire(timeout=_POLL_SECONDS)  # another thread may have just taken it
            _own_locks[lock_file] = lock


def is_in_use(entry: Path) -> bool:
    """Whether another process that is still running has marked it."""
    from filelock import FileLock

    for mark in users_folder(entry).glob("*.use"):
        if mark.stem != _PROCESS and _lock_behind(mark).exists():
            try:
                with FileLock(_lock_behind(mark), blocking=False):
                    pass
            except OSError:  # it is held, or it is another user's and cannot be tried
                return True
    return False


def _lock_behind(mark: Path) -> Path:
    return mark.parent.parent / f"{mark.stem}.lock"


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
    with suppress(OSError):
        for lock in _own_locks.values():
            lock.release()
        for path in (*_own_marks, *_own_locks):
            path.unlink(missing_ok=True)
