"""Files as memory: tensors are views of the page cache, so opening reads nothing."""

import mmap
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from slm_cli.checkpoint.problems import DamagedCheckpoint

_PIECE = 1 << 24


def map_file(path: Path) -> np.ndarray:
    """The bytes of a file, read-only."""
    if not path.stat().st_size:
        raise DamagedCheckpoint(path, "the file is empty")
    with path.open("rb") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


def release(array: np.ndarray) -> None:
    """Stop counting a mapped array's pages as this process's memory. It stays valid. Others are untouched."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    if not (isinstance(owner, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED") and array.size):
        return
    whole = np.frombuffer(owner, np.uint8)
    if not whole.flags.writeable:  # dropping a private mapping's pages would lose what was written there
        start = array.ctypes.data - whole.ctypes.data
        owner.madvise(mmap.MADV_DONTNEED, start - start % mmap.PAGESIZE, array.nbytes + start % mmap.PAGESIZE)


def pieces(data: np.ndarray) -> Iterator[memoryview]:
    """Pass over mapped bytes without keeping them resident."""
    for start in range(0, len(data), _PIECE):
        piece = data[start : start + _PIECE]
        yield piece.data
        release(piece)
