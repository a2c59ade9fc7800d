"""What the cache holds, and removing it without harm to other files or to running jobs."""

import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from slm_cli.data.cache import is_in_use, noted_runs, users_folder, writer_lock
from slm_cli.data.corpus import TOKENS, read_manifest
from slm_cli.data.download import UNFINISHED
from slm_cli.data.folders import holds_only_own_files, remove_prepared_data
from slm_cli.errors import SlmError
from slm_cli.files import cache_dir, clear_abandoned_drafts, is_draft

Kind = Literal["data", "tokenizers", "kernels"]
KINDS: tuple[Kind, ...] = ("data", "tokenizers", "kernels")

# SLM_CACHE may name a folder that holds other things too, so only names that slm gives are entries.
_NAMES = {
    "data": re.compile(rf"[0-9a-f]{{32}}(-\d+)?({re.escape(UNFINISHED)})?"),
    "tokenizers": re.compile(r"[0-9a-f]{32}\.model"),
    "kernels": re.compile(r"[0-9a-f]{16}"),
}


@dataclass(frozen=True)
class Entry:
    kind: Kind
    path: Path
    size: int
    runs: list[Path]
    """The run folders that are known to have trained on it."""
    source: str | None = None
    tokens: int | None = None
    commit: str | None = None

    @property
    def is_download(self) -> bool:
        return (self.source or "").startswith("hf:")

    @property
    def is_in_use(self) -> bool:
        """By another process, now. Kernels are read into memory, so only compiling them counts."""
        if self.kind == "kernels":
            clear_abandoned_drafts(self.path)
            return any(map(is_draft, self.path.glob("*")))
        return is_in_use(self.path)

    def remove(self) -> bool:
        """Returns False, and removes nothing, if it is in use."""
        from filelock import Timeout

        finished = self.path.with_name(self.path.name.removesuffix(UNFINISHED))
        try:
            with writer_lock(finished).acquire(blocking=False):
                if self.is_in_use:
                    return False
                if self.kind == "data":
                    remove_prepared_data(self.path)
                elif self.kind == "kernels":
                    shutil.rmtree(self.path)
                else:
                    self.path.with_suffix(".json").unlink(missing_ok=True)
                    self.path.unlink(missing_ok=True)
        except Timeout:
            return False
        except OSError as error:
            raise SlmError(f"Cannot remove {self.path} ({error.strerror}). Check its permissions.") from error
        for mark in users_folder(self.path).glob("*.run"):
            mark.unlink(missing_ok=True)
        return True


def list_entries() -> list[Entry]:
    """By kind, and the largest first."""
    return [entry for kind in KINDS for entry in sorted(_entries(kind), key=lambda entry: -entry.size)]


def clear_drafts(kind: Kind) -> None:
    """Remove what killed processes were writing."""
    clear_abandoned_drafts(cache_dir() / kind)


def _entries(kind: Kind) -> Iterator[Entry]:
    for path in sorted((cache_dir() / kind).glob("*")):
        if _NAMES[kind].fullmatch(path.name) and not path.is_symlink():
            with suppress(FileNotFoundError):  # another process has just renamed or removed it
                if _is_ours(kind, path):
                    yield _describe(kind, path)


def _is_ours(kind: Kind, path: Path) -> bool:
    if kind == "tokenizers":
        return path.is_file()
    if kind == "data":
        return holds_only_own_files(path)
    return path.is_dir() and all(is_draft(file) or file.match("slm_*.bin") for file in path.iterdir())


def _describe(kind: Kind, path: Path) -> Entry:
    size = sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
    runs = noted_runs(path)
    if kind == "data":
        with suppress(SlmError):  # a damaged folder is an entry too
            manifest = read_manifest(path)
            tokens = manifest.sizes.get(TOKENS, 0) // (4 if manifest.dtype == "uint32" else 2)
            commit = manifest.bookmark.commit if manifest.bookmark else None
            return Entry(kind, path, size, runs, manifest.source, tokens, commit)
    return Entry(kind, path, size, runs)
