"""What a SRC names: which files, and a fingerprint of what is in them."""

import glob
import logging
import os
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import xxhash

from slm_cli.data.rows import check_encoding, ending
from slm_cli.errors import SlmError, UsageError, suggest
from slm_cli.files import shipped, user_path
from slm_cli.progress import Progress, silent

log = logging.getLogger(__name__)

MANIFEST = "slm-data.json"
"""Marks a folder written by `slm prepare`."""

READING_VERSION = 2
"""Numbers the rules by which files become tokens. A run keeps the version that it began with."""

JSON_ENDINGS = (".jsonl", ".ndjson", ".jsonlines", ".json")
CSV_ENDINGS = (".csv", ".tsv")
PARQUET_ENDINGS = (".parquet", ".pq")
_ROW_ENDINGS = {*JSON_ENDINGS, *CSV_ENDINGS, *PARQUET_ENDINGS}
_UNREADABLE = set(
    """.7z .arrow .avi .bmp .ckpt .db .dll .doc .docx .dylib .epub .exe .feather .gguf .gif .ico .idx .jpeg
    .jpg .model .mov .mp3 .mp4 .npy .npz .o .odt .pdf .pkl .png .pptx .pt .pth .pyc .rar .rtf .safetensors
    .so .sqlite .tar .tgz .ttf .wav .webp .woff .woff2 .xls .xlsx .zip .zst""".split()  # noqa: SIM905
)
_LITTER = {"__pycache__", "__MACOSX", "desktop.ini", "Thumbs.db"}
_DATASET_PAPERS = {"readme", "license", "licence", "dataset_info", "dataset_infos"}
_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
_SAMPLE_FILES = {"chat": "chat.jsonl", "minigpt": "minigpt.txt"}


@dataclass(frozen=True)
class Source:
    """A file, folder or glob, `hf:NAME[:CONFIG[:SPLIT]]`, or `sample:python|chat|minigpt`."""

    location: str
    text_field: str = "text"
    encoding: str = "utf-8"
    version: int = READING_VERSION

    def __post_init__(self) -> None:
        if not str(self).strip():
            raise UsageError("The data source is empty. Give a file, a folder or hf:NAME.")
        check_encoding(self.encoding)

    def __str__(self) -> str:
        return str(self.location)

    @property
    def is_stream(self) -> bool:
        return str(self).startswith("hf:")

    @property
    def path(self) -> Path:
        return user_path(self.location)

    @property
    def is_prepared(self) -> bool:
        return os.path.isfile(self.path / MANIFEST)  # noqa: PTH113 (Path's own raises for a long name)

    @cached_property
    def files(self) -> list[Path]:
        """The files to read, in an order that is the same on every system."""
        if self.is_stream:
            return []
        if str(self).startswith("sample:"):
            return _sample(str(self).removeprefix("sample:"))
        if self.path.is_file():
            if ending(self.path) in _UNREADABLE:
                raise SlmError(
                    f"{self} is not text, JSONL, CSV or Parquet. Unpack or export it as one of them."
                )
            return [self.path]
        if self.path.is_dir():
            return self._readable(_walk(self.path))
        if self.path.exists():
            raise SlmError(f"{self} is a pipe or a device, which can be read only once. Save it to a file.")
        matches = [Path(match) for match in sorted(glob.glob(str(self.path), recursive=True))]  # noqa: PTH207
        if not matches:
            raise SlmError(
                f"No file or folder matches {self}. Check the path; a hub dataset is written hf:NAME."
            )
        found = (file for match in matches for file in (_walk(match) if match.is_dir() else [match]))
        return self._readable(file for file in dict.fromkeys(found) if file.is_file())

    @property
    def is_token_files(self) -> bool:
        return bool(self.files) and self.files[0].suffix.lower() == ".bin"

    @cached_property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.files)

    def fingerprint(self, progress: Progress = silent) -> str:
        """Changes whenever reading could give other documents. A stream is known only by its name."""
        content = str(self) if self.is_stream else hash_files(self.files, progress, self.size)
        endings = [ending(path) for path in self.files]
        return hash_values(content, self.text_field, self.encoding, endings, self.version)

    def _readable(self, found: Iterable[Path]) -> list[Path]:
        files = list(found)
        if token_files := [path for path in files if path.suffix.lower() == ".bin"]:
            splits = [path for path in token_files if "train" in path.name.lower()]
            if splits or not any(
                ending(path) in {".txt", ".md", *_ROW_ENDINGS} - {".json"} for path in files
            ):
                return token_files  # what lies beside them is the text or script that made them
        endings = [ending(path) for path in files]
        is_dataset = not _ROW_ENDINGS.isdisjoint(endings)
        kept: list[Path] = []
        left: list[Path] = []
        for path, kind in zip(files, endings, strict=True):
            is_paper = is_dataset and path.stem.lower() in _DATASET_PAPERS
            (left if is_paper or kind in _UNREADABLE or kind == ".bin" else kept).append(path)
        if left:
            names = ", ".join(path.name for path in left[:3]) + (", ..." if len(left) > 3 else "")
            log.info("Leaving out %d of the files in %s, which are not data: %s", len(left), self, names)
        if not kept:
            raise SlmError(f"{self} holds no text, JSONL, CSV, Parquet or .bin files. Check the path.")
        return kept


def hash_values(*values: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(values).encode())


def hash_files(paths: list[Path], progress: Progress = silent, total: int | None = None) -> str:
    digest, done = xxhash.xxh3_128(), 0
    for path in paths:
        try:
            with path.open("rb", buffering=0) as file:
                while block := file.read(1 << 18):
                    digest.update(block)
                    progress("Checking the data", done := done + len(block), total)
                digest.update(file.tell().to_bytes(8, "little"))
        except OSError as error:
            raise SlmError(f"Cannot read {path} ({error.strerror}). Check its permissions.") from error
    return digest.hexdigest()


def _walk(folder: Path, skip: set[str] = _LITTER, seen: set[Path] | None = None) -> list[Path]:
    """Every file below `folder`, apart from hidden ones and slm's own runs and prepared data."""
    seen = set() if seen is None else seen
    if (real := folder.resolve()) in seen:  # a link back up
        return []
    seen.add(real)
    files = []
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith((".", "~$")) or entry.name in skip:
            continue
        path = folder / entry.name
        if entry.is_file():
            files.append(path)
        elif entry.is_dir() and not any((path / name).exists() for name in (MANIFEST, "metrics.jsonl")):
            files += _walk(path, skip, seen)
    return files


def _sample(name: str) -> list[Path]:
    if name == "python":
        files = _walk(Path(sysconfig.get_path("stdlib")), _LITTER | _NOT_LIBRARY)
        return [path for path in files if path.suffix == ".py"]
    if name not in _SAMPLE_FILES:
        raise UsageError(f"Unknown sample {name!r}. {suggest(name, ['python', *_SAMPLE_FILES])}")
    return [shipped("data") / _SAMPLE_FILES[name]]
