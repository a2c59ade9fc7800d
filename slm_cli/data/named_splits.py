"""A dataset's own split into training, validation and test files, as their names tell it.

The word "test" also names essays, scripts and folders of unit tests. So a name counts only where the
folder as a whole looks like a split dataset.
"""

import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from slm_cli.data.rows import ending

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_CLEAR_WORDS = {"val", "valid", "validation", "test"}  # these count without a training split beside them
_TEXT_ENDINGS = {"", ".txt", ".text", ".md", ".raw", ".tokens", *(f".{word}" for word in _SPLITS)}
_FILLER_WORDS = {"set", "data", "split", "part", "shard"}
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+.*")  # on the hub, a hash may follow it
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


class _Label(NamedTuple):
    """What the name of a file, or of a folder above it, says."""

    word: str
    other_words: tuple[str, ...]  # the same for wiki.train.raw and wiki.test.raw
    depth: int

    @property
    def split(self) -> str:
        return _SPLITS[self.word]


def name_splits(
    root: Path, files: list[Path], row_endings: Collection[str]
) -> tuple[list[Path], list[Path], list[Path]]:
    """The training, validation and test files among `files`. Those that belong to no split train."""
    record_endings = {*row_endings, ".bin"}
    data_endings = record_endings | _TEXT_ENDINGS
    labels = {path: label for path in files if (label := _label(root, path, data_endings))}
    if all(label.split == "train" for label in labels.values()):
        return files, [], []

    sizes = {path: path.stat().st_size for path in files}
    by_split: Counter[str | None] = Counter()
    for path, size in sizes.items():
        by_split[labels[path].split if path in labels else None] += size
    is_mostly_named = by_split["train"] >= max(by_split[None], 1)
    is_mostly_data = (
        2 * sum(sizes[path] for path in files if ending(path) in data_endings) >= by_split.total()
    )
    # Two names are counterparts if they differ only by the split: a.train and a.test, or a and a.test.
    counterparts = {(label.other_words, label.split) for label in labels.values()}
    counterparts |= {(_words(path.name), "train") for path in files if path not in labels}

    def split_of(path: Path) -> str:
        if (label := labels.get(path)) is None:
            return "train"
        is_clear = label.depth == 0 and label.word in _CLEAR_WORDS and ending(path) in data_endings
        has_counterpart = any(
            (label.other_words, other) in counterparts for other in {*_SPLITS.values()} - {label.split}
        )
        names_a_split = not label.other_words or has_counterpart or ending(path) in record_endings
        return (
            label.split if names_a_split and (is_mostly_named or (is_mostly_data and is_clear)) else "train"
        )

    groups: dict[str, list[Path]] = {"train": [], "validation": [], "test": []}
    for path in files:
        groups[split_of(path)].append(path)
    if sum(map(bool, groups.values())) == 1:  # whoever names only test files means to read them
        return files, [], []
    return groups["train"], groups["validation"], groups["test"]


def _label(root: Path, path: Path, data_endings: Collection[str]) -> _Label | None:
    """From the name nearest to `root` that holds the word for a split."""
    names = path.parts[len(root.parts) :]
    for depth, name in enumerate(names):
        words = _words(name)
        found = [word for word in words if word in _SPLITS]
        is_file = depth == len(names) - 1
        if len(found) == 1 and (not is_file or ending(path) in data_endings):  # train.py is no split
            return _Label(found[0], tuple(word for word in words if word != found[0]), depth)
    return None


def _words(name: str) -> tuple[str, ...]:
    """Without numbers, fillers and the file's type: `Wiki_trainSet-01.txt.gz` gives wiki, train."""
    kind = ending(Path(name))
    if kind and kind[1:] not in _SPLITS:
        name = name[: name.lower().rindex(kind)]
    words = map(str.lower, _WORD.findall(_SHARD_NUMBER.sub("", name)))
    return tuple(word for word in words if word not in _FILLER_WORDS)
