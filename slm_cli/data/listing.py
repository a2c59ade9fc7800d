"""Which files of a folder are data, and why the others are left out."""

import fnmatch
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from slm_cli.data.named_splits import name_splits
from slm_cli.data.rows import FORMATS, ending

MANIFEST = "slm-data.json"
"""Marks a folder written by `slm prepare`."""

ROW_ENDINGS = frozenset(FORMATS)
BINARY_ENDINGS = frozenset(
    """.7z .arrow .avi .bmp .ckpt .db .dll .doc .docx .dylib .epub .exe .feather .gguf .gif .ico .idx .jpeg
    .jpg .model .mov .mp3 .mp4 .npy .npz .o .odt .pdf .pkl .png .pptx .pt .pth .pyc .rar .rtf .safetensors
    .so .sqlite .tar .tgz .ttf .wav .webp .woff .woff2 .xls .xlsx .zip .zst""".split()  # noqa: SIM905
)
LITTER = frozenset({"__pycache__", "__MACOSX", "desktop.ini", "Thumbs.db"})
DATASET_PAPERS = frozenset({"readme", "license", "licence", "dataset_info", "dataset_infos"})
_OUTPUT_MARKS = (MANIFEST, "metrics.jsonl", ".slm-run")
_TRAIN_WORD = re.compile("train(ing)?(set|data)?(?![a-z])", re.IGNORECASE)  # unlike pretrained_model.bin
_TRAINER_FILES = ("training_args.bin", "training_state.bin")

REASONS = {
    "test": "for testing",
    "validation": "for validation",
    "excluded": "by --exclude",
    "not_data": "not data",
    "hidden": "hidden",
    "outputs": "holding a run or prepared data",
    "broken_links": "with a broken link",
}
"""Why a file or folder is left out, and how a summary says so."""


@dataclass
class Listing:
    """The files of a source, in an order that is the same on every system."""

    train: list[Path] = field(default_factory=list)
    validation: list[Path] = field(default_factory=list)
    test: list[Path] = field(default_factory=list)
    left_out: dict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))
    """By the keys of REASONS."""


def list_files(root: Path, entries: Sequence[Path], exclude: Sequence[str]) -> Listing:
    """Sort out `entries`, which are files and folders at or below `root`."""
    walker = Walker(root, exclude)
    found = list(dict.fromkeys(file for entry in entries for file in walker.visit(entry)))
    listing = Listing(left_out=walker.left_out)
    data = _token_files(found) or _text_files(found)
    kept = set(data)
    listing.left_out["not_data"] += [path for path in found if path not in kept]
    listing.train, listing.validation, listing.test = name_splits(root, data, ROW_ENDINGS)
    named_train = [path for path in listing.train if is_token_file(path) and _TRAIN_WORD.search(path.name)]
    if named_train:  # other token files beside these are usually the whole corpus, before it was split
        listing.left_out["not_data"] += sorted(set(listing.train) - set(named_train))
        listing.train = named_train
    return listing


def describe_left_out(left_out: Mapping[str, list[Path]]) -> list[str]:
    """For each reason, how many files it applies to, with the first few names."""
    remarks = []
    for reason, paths in left_out.items():
        names = ", ".join(path.name for path in paths[:3]) + (", ..." if len(paths) > 3 else "")
        remarks.append(f"{len(paths):,} left out, {REASONS[reason]}: {names}")
    return remarks


def is_token_file(path: Path) -> bool:
    return path.suffix.lower() == ".bin"


class Walker:
    """Finds the files below folders, and notes what it passes over."""

    def __init__(self, root: Path, exclude: Sequence[str] = ()) -> None:
        self.left_out: dict[str, list[Path]] = defaultdict(list)
        self._root = root
        self._names, self._paths = _exclusions(root, exclude)
        self._seen: set[Path] = set()

    def visit(self, path: Path) -> Iterator[Path]:
        """`path` was named by the user or by a glob, so only --exclude leaves it out."""
        below_root = [path, *path.parents][: len(path.parts) - len(self._root.parts)]
        if any(map(self._is_excluded, below_root)):
            self.left_out["excluded"].append(path)
        elif path.is_dir():
            yield from self._walk(path)
        elif path.is_file():
            yield path
        else:
            self.left_out["not_data" if path.exists() else "broken_links"].append(path)

    def _walk(self, folder: Path) -> Iterator[Path]:
        if (real := folder.resolve()) in self._seen:  # a link to a folder that is read anyway
            return
        self._seen.add(real)
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            path = folder / entry.name
            if entry.name in LITTER or entry.name == ".DS_Store":
                continue
            if entry.name.startswith((".", "~$")):
                self.left_out["hidden"].append(path)
            elif self._is_excluded(path):
                self.left_out["excluded"].append(path)
            elif entry.is_symlink() and not path.exists():
                self.left_out["broken_links"].append(path)
            elif entry.is_file():
                yield path
            elif not entry.is_dir():  # a pipe, a socket or a device
                self.left_out["not_data"].append(path)
            elif any((path / mark).exists() for mark in _OUTPUT_MARKS):
                self.left_out["outputs"].append(path)
            else:
                yield from self._walk(path)

    def _is_excluded(self, path: Path) -> bool:
        return any(fnmatch.fnmatch(path.name, pattern) for pattern in self._names) or any(
            fnmatch.fnmatch(_absolute(path), pattern) for pattern in self._paths
        )


def _exclusions(root: Path, globs: Sequence[str]) -> tuple[list[str], list[str]]:
    """Patterns for names, and patterns for absolute paths.

    As in .gitignore, a glob without a slash matches a name at any depth. One with a slash is a path from
    the source's folder or from the working directory.
    """
    names, paths = [], []
    bases = [_literal(_absolute(base)) for base in (root, Path())]
    for typed in globs:
        pattern = os.path.expanduser(typed).replace(os.sep, "/").rstrip("/")  # noqa: PTH111
        if "/" not in pattern:
            names.append(pattern)
            continue
        for spelling in {pattern, pattern.replace("**/", "")}:  # **/ may stand for no folder at all
            paths += [_absolute(Path(base, spelling)) for base in bases]
    return names, paths


def exclusion_for(root: Path, path: Path) -> str:
    """The --exclude glob that leaves out this one file."""
    return f"./{_literal(path.relative_to(root).as_posix())}"


def _literal(text: str) -> str:
    return "".join(f"[{character}]" if character in "*?[" else character for character in text)


def _absolute(path: Path) -> str:
    return os.path.abspath(path)  # noqa: PTH100 (Path.resolve would follow links)


def _token_files(files: list[Path]) -> list[Path]:
    """The .bin files, if they are the data and what lies beside them only made or describes them."""
    candidates = [path for path in files if is_token_file(path) and path.name not in _TRAINER_FILES]
    if not candidates or any(_TRAIN_WORD.search(path.name) for path in candidates):
        return candidates
    companions = {"prepare.py", "tokenizer.json", *(f"{path.stem}.json" for path in candidates)}
    has_text = any(
        path.name not in companions and path.stem.lower() not in DATASET_PAPERS for path in _text_files(files)
    )
    return [] if has_text else candidates


def _text_files(files: list[Path]) -> list[Path]:
    endings = [ending(path) for path in files]
    is_dataset = not ROW_ENDINGS.isdisjoint(endings)
    return [
        path
        for path, kind in zip(files, endings, strict=True)
        if kind not in BINARY_ENDINGS and kind != ".bin"
        if not (is_dataset and path.stem.lower() in DATASET_PAPERS)
    ]
