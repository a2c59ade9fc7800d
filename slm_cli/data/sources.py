"""What a SRC names: which files, and a fingerprint of what is in them."""

import glob
import os
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Literal, NamedTuple

import xxhash

from slm_cli.data.address import Address
from slm_cli.data.excerpts import is_large, thin_out
from slm_cli.data.listing import (
    BINARY_ENDINGS,
    MANIFEST,
    Listing,
    Walker,
    exclusion_for,
    is_token_file,
    list_files,
)
from slm_cli.data.rows import InputFile, check_encoding, ending
from slm_cli.data.version1 import listing as version1
from slm_cli.errors import SlmError, UsageError, suggest
from slm_cli.files import shipped, user_path
from slm_cli.progress import Progress, silent
from slm_cli.shell import quote

READING_VERSION = 2
"""Numbers the rules by which files become tokens and are split. A run keeps the version it began with."""

_NOT_LIBRARY = ("site-packages", "dist-packages", "test", "tests", "idle_test")
_SAMPLE_FILES = {"chat": "chat.jsonl", "minigpt": "minigpt.txt"}
_BLOCK_BYTES = 1 << 18


class FileState(NamedTuple):
    digest: str
    is_ascii: bool  # then it needs no trial decoding
    size: int
    stamp: tuple[int, ...]  # changes with every write


class Sample(NamedTuple):
    """How much to read of a source that is larger than the run can use."""

    share: float
    max_tokens: int
    """Files that cannot be sampled evenly, such as compressed ones, are read from their start to here."""


@dataclass(frozen=True)
class Source:
    """A file, folder or glob, a hub dataset (`Address`), or `sample:python|chat|minigpt`."""

    location: str
    text_field: str = "text"
    encoding: str = "utf-8"
    version: int = READING_VERSION
    exclude: tuple[str, ...] = ()
    split: Literal["train", "validation", "test"] = "train"
    """Which files to read, if a folder's names divide them."""
    reserved: frozenset[Path] = frozenset()
    """Files that validate the run, and so are not read here. Their paths are resolved."""
    sample: Sample | None = None
    as_pairs: bool = False
    """Whether each row is a preference pair, to be read as two sequences: chosen, then rejected."""
    commit: str | None = None
    """For a hub dataset: the commit that a run began with, and must go on with."""

    def __post_init__(self) -> None:
        if not str(self).strip():
            raise UsageError("The data source is empty. Give a file, a folder or hf:NAME.")
        check_encoding(self.encoding)
        if self.is_stream:
            Address.parse(str(self))

    def __str__(self) -> str:
        return str(self.location)

    @property
    def name_digest(self) -> str:
        return hash_values(str(self))

    @property
    def is_stream(self) -> bool:
        return str(self).startswith("hf:")

    @property
    def address(self) -> Address | None:
        """For a hub dataset, the parts of its name."""
        return Address.parse(str(self)) if self.is_stream else None

    @property
    def is_local(self) -> bool:
        return not str(self).startswith(("hf:", "sample:"))

    @property
    def path(self) -> Path:
        return user_path(self.location)

    @property
    def is_prepared(self) -> bool:
        return os.path.isfile(self.path / MANIFEST)  # noqa: PTH113 (Path's own raises for a long name)

    @property
    def is_token_files(self) -> bool:
        files = self.listing.train or self.listing.validation
        return bool(files) and is_token_file(files[0])

    @cached_property
    def files(self) -> list[Path]:
        """The files to read."""
        files: list[Path] = getattr(self.listing, self.split)
        if files or self.is_stream or self.is_prepared:
            return files
        if self.listing.validation or self.listing.test:
            raise SlmError(
                f"{self} holds only validation and test files, so nothing is left to learn from. "
                "To read one of them, name that file."
            )
        if self.listing.left_out["validation"]:
            raise SlmError(
                f"data.val_source names all of {self}, so nothing is left to train on. Remove that setting "
                "to hold out a part, or set data.val_fraction=0 to validate on the training data."
            )
        cause = " that --exclude leaves in" if self.listing.left_out["excluded"] else ""
        raise SlmError(f"{self} holds no text, JSONL, CSV, Parquet or .bin files{cause}. Check the path.")

    @cached_property
    def validation(self) -> "Source | None":
        """The files that their names set aside for validation."""
        return (
            replace(self, split="validation") if self.split == "train" and self.listing.validation else None
        )

    @property
    def for_scoring(self) -> "Source":
        """The validation files, or else the test files, or else all."""
        return self.validation or (replace(self, split="test") if self.listing.test else self)

    @property
    def left_out(self) -> dict[str, list[Path]]:
        """What lies in the source and neither trains nor validates, by the keys of `listing.REASONS`."""
        found = {**self.listing.left_out, "test": self.listing.test if self.split != "test" else []}
        return {reason: paths for reason, paths in found.items() if paths}

    @cached_property
    def listing(self) -> Listing:
        if self.is_stream or self.is_prepared:
            return Listing()
        listing = self._list()
        if self.sample:
            listing.train = thin_out(listing.train, self.sample.share)
        if self.reserved:
            taken = {path for path in listing.train if path.resolve() in self.reserved}
            listing.train = [path for path in listing.train if path not in taken]
            listing.left_out["validation"] += sorted(taken) + listing.validation
            listing.validation = []
        return listing

    @cached_property
    def root(self) -> Path:
        """The folder that holds every file: for a glob, what comes before its first wildcard."""
        if self.path.exists():
            return self.path if self.path.is_dir() else self.path.parent
        return Path(*takewhile(lambda part: glob.escape(part) == part, self.path.parent.parts))

    @cached_property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.files)

    def open(self, path: Path) -> InputFile:
        """One of `files`, or the excerpts of it that are sampled."""
        is_sampled = self.sample and self.split == "train" and is_large(path)
        return InputFile(path, self.encoding, self.sample.share if self.sample and is_sampled else 1.0)

    def file_states(self, progress: Progress = silent) -> dict[Path, FileState]:
        """Each file as it was when this was first asked."""
        if not self._states:
            done = 0
            for path in self.files:
                self._states[path] = _file_state(self.open(path), progress, done, self.size)
                done += self._states[path].size
        return self._states

    def fingerprint(self, progress: Progress = silent) -> str:
        """Changes whenever reading could give other documents. A stream is known only by its name."""
        states = self.file_states(progress)
        files = [(state.digest, ending(path), path.suffix.lower()) for path, state in states.items()]
        return hash_values(
            str(self) if self.is_stream else files, self.text_field, self.encoding, self.version
        )

    def check_unchanged(self) -> None:
        """Call before keeping anything under the fingerprint, which must be that of what was read."""
        for path, state in self.file_states().items():
            if not path.exists() or _stamp(path.stat()) != state.stamp:
                way_out = (
                    f", or leave it out with {self.exclude_options([path])}" if len(self.files) > 1 else ""
                )
                raise SlmError(
                    f"{path} changed while it was being read, so nothing was kept. "
                    f"Run the command again once the file is complete{way_out}."
                )

    def exclude_options(self, paths: list[Path]) -> str:
        """The options that leave out exactly `paths`, ready to paste."""
        unwanted = set(paths)
        wanted_suffixes = {path.suffix for path in {*self.files, *self.listing.validation} - unwanted}
        globs = (
            f"*{path.suffix}"
            if path.suffix[1:].isalnum() and path.suffix not in wanted_suffixes and len(paths) > 1
            else exclusion_for(self.root, path)
            for path in paths
        )
        return " ".join(f"--exclude {quote(pattern)}" for pattern in dict.fromkeys(globs))

    @cached_property
    def _states(self) -> dict[Path, FileState]:
        return {}

    def _list(self) -> Listing:
        if not self.is_local:
            return Listing(_sample(str(self).removeprefix("sample:"), self.exclude))
        if self.path.is_file():
            if ending(self.path) in BINARY_ENDINGS:
                raise SlmError(
                    f"{self} is not text, JSONL, CSV or Parquet. Unpack or export it as one of them."
                )
            return Listing([self.path])
        if self.path.is_dir():
            entries = [self.path]
        elif self.path.exists():
            raise SlmError(f"{self} is a pipe or a device, which can be read only once. Save it to a file.")
        else:
            entries = [Path(match) for match in sorted(glob.glob(str(self.path), recursive=True))]  # noqa: PTH207
        if not entries:
            raise SlmError(
                f"No file or folder matches {self}. Check the path; a hub dataset is written hf:NAME."
            )
        return (version1.list_files if self.version == 1 else list_files)(self.root, entries, self.exclude)


def hash_values(*values: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(values).encode())


def hash_files(
    paths: list[Path],
    progress: Progress = silent,
    total: int | None = None,
    sizes: Mapping[str, int] | None = None,
) -> str:
    """One digest for the contents of all of `paths`, in order. `sizes` limits each to its first bytes."""
    digest, done = xxhash.xxh3_128(), 0
    for path in paths:
        size = 0
        for block in _blocks(path, sizes[path.name] if sizes else sys.maxsize):
            digest.update(block)
            size += len(block)
            progress("Checking the data", done + size, total)
        digest.update(size.to_bytes(8, "little"))
        done += size
    return digest.hexdigest()


def _file_state(file: InputFile, progress: Progress, done: int, total: int) -> FileState:
    path = file.path
    status = path.stat()  # before reading, so that a write during it is noticed
    digest, is_ascii = xxhash.xxh3_64(), True
    for block in file.byte_blocks() if file.is_excerpted else _blocks(path):
        digest.update(block)
        is_ascii = is_ascii and block.isascii() and b"\0" not in block
        done += len(block)
        progress("Checking the data", done, total)
    return FileState(digest.hexdigest(), is_ascii, status.st_size, _stamp(status))


def _blocks(path: Path, remaining: int = sys.maxsize) -> Iterator[bytes]:
    try:
        with path.open("rb", buffering=0) as file:
            while block := file.read(min(_BLOCK_BYTES, remaining)):
                remaining -= len(block)
                yield block
    except OSError as error:
        raise SlmError(f"Cannot read {path} ({error.strerror}). Check its permissions.") from error


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def _sample(name: str, exclude: tuple[str, ...]) -> list[Path]:
    if name == "python":
        library = Path(sysconfig.get_path("stdlib"))
        files = Walker(library, _NOT_LIBRARY + exclude).visit(library)
        return [path for path in files if path.suffix == ".py"]
    if name not in _SAMPLE_FILES:
        raise UsageError(f"Unknown sample {name!r}. {suggest(name, ['python', *_SAMPLE_FILES])}")
    return [shipped("data") / _SAMPLE_FILES[name]]
