"""Making a cache entry once, when several processes want it at the same time."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from slm_cli.data.sources import hash_values
from slm_cli.files import cache_dir, clear_partials

log = logging.getLogger(__name__)


@contextmanager
def only_writer(path: Path) -> Iterator[None]:
    """Wait for any other process that is making `path`, and clear what killed ones left."""
    from filelock import FileLock, Timeout

    (cache_dir() / "locks").mkdir(parents=True, exist_ok=True)
    lock = FileLock(cache_dir() / "locks" / hash_values(path))
    try:
        lock.acquire(timeout=5)
    except Timeout:
        log.info("Waiting for another process that is preparing the same data.")
        lock.acquire()
    try:
        clear_partials(path)
        yield
    finally:
        lock.release()
