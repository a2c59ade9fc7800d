"""An even sample of a source that is larger than a run can use, read without touching the rest."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

_EXCERPT_BYTES = 1 << 15
_LARGE_FILE_BYTES = 1 << 20
_MAX_LINE_BYTES = 1 << 26


def thin_out(files: list[Path], share: float) -> list[Path]:
    """Systematic sampling: `share` of the small files, evenly spaced, and all the large ones."""
    kept, credit = [], 1.0
    for path in files:
        if is_large(path):
            kept.append(path)
            continue
        if credit >= 1:
            kept.append(path)
            credit -= 1
        credit += share
    return kept


def is_large(path: Path) -> bool:
    return path.stat().st_size > _LARGE_FILE_BYTES


def has_separable_lines(file: IO[bytes], is_json: bool) -> bool:
    """Whether a file may be cut at any line: it has lines, and if it is JSON, one object on each."""
    first_line = file.readline(_LARGE_FILE_BYTES)
    file.seek(0)
    if not first_line.endswith(b"\n") or not is_json:
        return first_line.endswith(b"\n")
    try:
        return isinstance(json.loads(first_line), dict)
    except (ValueError, RecursionError):
        return False


class Excerpts(io.RawIOBase):
    """A file's whole lines in evenly spaced runs, which together are about `share` of it."""

    def __init__(self, file: IO[bytes], share: float) -> None:
        self._file, self._stride = file, round(_EXCERPT_BYTES / share)
        self._excerpts, self._pending = self._read_excerpts(), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._pending = self._pending or memoryview(next(self._excerpts, b""))
        count = min(len(buffer), len(self._pending))
        buffer[:count], self._pending = self._pending[:count], self._pending[count:]
        return count

    def _read_excerpts(self) -> Iterator[bytes]:
        file = self._file
        size = file.seek(0, io.SEEK_END)
        file.seek(0)
        for start in range(0, size, self._stride):
            if start > file.tell():
                file.seek(start - 1)
                file.readline(_MAX_LINE_BYTES)  # the rest of a line that began earlier
            if file.tell() < start + _EXCERPT_BYTES:  # unless one long line covers the whole excerpt
                lines = file.read(start + _EXCERPT_BYTES - file.tell())
                yield lines if lines.endswith(b"\n") else lines + file.readline(_MAX_LINE_BYTES)
