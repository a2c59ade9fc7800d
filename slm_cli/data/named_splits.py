"""A dataset's own split into training, validation and test files, as their names tell it.

The word "test" also names essays, scripts and folders of unit tests. So a name counts only where the
folder as a whole looks like a split dataset.
"""

import os
import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from slm_cli.data.rows import ending

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "heldout", "holdout"), "validation"),
    **dict.fromkeys(("dev", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_CLEAR_WORDS = {"val", "valid", "validation", "heldout", "holdout", "test"}
"""These count without a training split beside them."""
_PROGRAM_ENDINGS = frozenset(
    """.bat .c .cc .cfg .cpp .cs .cu .go .h .ini .ipynb .java .js .kt .log .lua .m .php .pl .py .r .rb .rs
    .sbatch .scala .sh .slurm .swift .toml .ts .yaml .yml""".split()  # noqa: SIM905
)
"""Code, and its settings and logs: train.py and test.py are no splits."""
_TEXT_ENDINGS = {"", ".txt", ".text", ".md", ".raw", ".tokens", *(f".{word}" for word in _SPLITS)}
_FILLER = re.compile("(set|data|split|part|shard)+$")  # a word of its own, or joined as in testset
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+.*")  # on the hub, a hash may follow it
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_HELD_OUT = re.compile("(h[eo]ld)[-_ ]?out", re.IGNORECASE)


class _Label(NamedTuple):
    """What the name of a file, or of a folder above it, says."""

    word: str
    other_words: tuple[str, ...]  # the same for wiki.train.raw and wiki.test.raw
    depth: int
    is_file: bool

    @property
    def split(self) -> str:
        return _SPLITS[self.word]


def name_splits(
    root: Path, files: list[Path], row_endings: Collection[str]
) -> tuple[list[Path], list[Path], list[Path]]:
    """The training, validation and test files among `files`. Those that belong to no split train."""
    record_endings = {*row_endings, ".bin"}
    data_endings = record_endings | _TEXT_ENDINGS
    labels = {path: label for path in files if (label := _label(root, path))}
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
    has_plain_train = ((), "train") in counterparts
    counterparts |= {(_words(path.name), "train") for path in files if path not in labels}
    # A dataset's files often lie together in one subfolder, such as data/.
    top = len(os.path.commonprefix([path.parent.parts for path in files])) - len(root.parts)  # noqa: RUF071

    def split_of(path: Path) -> str:
        if (label := labels.get(path)) is None or not sizes[path]:
            return "train"
        is_clear = label.depth <= top and label.word in _CLEAR_WORDS and ending(path) in data_endings
        is_clear |= label.is_file and not label.other_words and ending(path) in record_endings
        has_counterpart = any(
            (label.other_words, other) in counterparts for other in {*_SPLITS.values()} - {label.split}
        )
        names_a_split = (
            not label.other_words or has_counterpart or has_plain_train or ending(path) in record_endings
        )
        return (
            label.split if names_a_split and (is_mostly_named or (is_mostly_data and is_clear)) else "train"
        )

    groups: dict[str, list[Path]] = {"train": [], "validation": [], "test": []}
    for path in files:
        groups[split_of(path)].append(path)
    if sum(map(bool, groups.values())) == 1:  # whoever names only test files means to read them
        return files, [], []
    return groups["train"], groups["validation"], groups["test"]


def _label(root: Path, path: Path) -> _Label | None:
    """From the name nearest to `root` that holds the word for a split."""
    names = path.parts[len(root.parts) :]
    for depth, name in enumerate(names):
        words = _words(name)
        found = [word for word in words if word in _SPLITS]
        is_file = depth == len(names) - 1
        if len(found) == 1 and not (is_file and ending(path) in _PROGRAM_ENDINGS):
            return _Label(found[0], tuple(word for word in words if word != found[0]), depth, is_file)
    return None


def _words(name: str) -> tuple[str, ...]:
    """Without numbers, fillers and the file's type: `Wiki_trainSet-01.txt.gz` gives wiki, train."""
    kind = ending(Path(name))
    if kind and kind[1:] not in _SPLITS:
        name = name[: name.lower().rindex(kind)]
    name = _HELD_OUT.sub(r"\1out", _SHARD_NUMBER.sub("", name))
    return tuple(filter(None, (_FILLER.sub("", word.lower()) for word in _WORD.findall(name))))
