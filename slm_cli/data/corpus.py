"""Tokenised data, memory-mapped, and the folder in which it is stored.

slm-data.json   the format's version, the tokenizer's description, counts and digests
vocabulary      the tokenizer's data
tokens.bin      little-endian ids: 16 bits each, or 32 for a vocabulary above 65,536
ends.bin        for conversations and lines of words: where each sequence ends, as 64-bit offsets
targets.bin     with ends.bin: a byte for each id, 1 where the loss counts it
firsts.bin      with ends.bin: a byte for each sequence, 0 where it continues the conversation before it
validation/     the source's own validation files, as another such folder

Version 1 has neither of the last two, and no BOS before its documents. The folder of a hub dataset has a
bookmark in its manifest, and its arrays may be longer than the manifest says: see download.py.
"""

import json
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import DTypeLike, NDArray

from slm_cli.data.documents import REMARKS
from slm_cli.data.listing import MANIFEST, describe_left_out
from slm_cli.data.sources import hash_files
from slm_cli.data.streams import Position, Size
from slm_cli.errors import SlmError
from slm_cli.files import atomic
from slm_cli.numbers import counted, short_count
from slm_cli.text.tokenizer import Ids, Tokenizer
from slm_cli.text.vocabularies import restore_tokenizer

FORMAT_VERSION = 2
ARRAYS = TOKENS, ENDS, TARGETS, FIRSTS = "tokens.bin", "ends.bin", "targets.bin", "firsts.bin"
VOCABULARY = "vocabulary"
VALIDATION = "validation"
BLOCK_TOKENS = 1 << 20
"""How many tokens a pass over a corpus holds at once."""


class Framing(NamedTuple):
    """The ids that stand before the first document, and between documents."""

    start: tuple[int, ...]
    separator: tuple[int, ...]

    @classmethod
    def of(cls, tokenizer: Tokenizer, version: int = FORMAT_VERSION) -> "Framing":
        if version == 1:
            return cls((), () if tokenizer.eos_id is None else (tokenizer.eos_id,))
        return cls(tokenizer.document_start, tokenizer.document_separator)


class Bookmark(NamedTuple):
    """Where the download of a hub dataset goes on. The order of the fields is the stored format."""

    commit: str
    stream_size: Size | None
    position: Position
    sizes: dict[str, int]
    """The bytes in each array at `position`."""
    counts: dict[str, int]


@dataclass(frozen=True, eq=False)
class Corpus:
    """One run of ids: framed documents, or sequences side by side."""

    shards: list[Ids]
    tokenizer: Tokenizer
    digest: str
    counts: Mapping[str, int] = field(default_factory=dict)
    """What preparing found: documents, unknown tokens, and the keys of REMARKS."""
    is_complete: bool = True
    """False if reading stopped at `max_tokens`."""
    is_chat: bool = False
    ends: Ids | None = None
    targets: NDArray[np.bool_] | None = None
    firsts: NDArray[np.bool_] | None = None
    folder: Path | None = None
    held_out: "Corpus | None" = None
    """The source's own validation files."""
    left_out: Mapping[str, list[Path]] = field(default_factory=dict)
    """The source's files that were not read, by the keys of `listing.REASONS`."""
    bookmark: Bookmark | None = None

    def __len__(self) -> int:
        return self._offsets[-1]

    def read(self, start: int, stop: int) -> Ids:
        parts = self._views(start, stop)
        return parts[0] if len(parts) == 1 else np.concatenate([self.shards[0][:0], *parts])

    def blocks(self) -> Iterator[Ids]:
        return (self.read(start, start + BLOCK_TOKENS) for start in range(0, len(self), BLOCK_TOKENS))

    def select(self, ranges: Iterable[tuple[int, int]]) -> "Corpus":
        """These ranges of a text, joined. No token is copied."""
        views = [view for start, stop in ranges for view in self._views(start, stop)]
        return Corpus(views or [self.shards[0][:0]], self.tokenizer, self.digest)

    def head(self, tokens: int, group: int = 1) -> "Corpus":
        """What reading would have given had it stopped at `tokens`: for sequences, after a whole `group`."""
        if self.ends is None:
            if len(self) <= tokens:
                return self
            return replace(self, shards=self._views(0, tokens), is_complete=False)
        numbers = self.conversation_numbers
        last = min(int(np.searchsorted(self.ends, tokens)), len(numbers) - 1)
        count = int(np.searchsorted(numbers, (numbers[last] // group + 1) * group))
        if count == len(numbers):
            return self
        return replace(
            self,
            shards=self._views(0, int(self.ends[count - 1])),
            ends=self.ends[:count],
            firsts=None if self.firsts is None else self.firsts[:count],
            is_complete=False,
        )

    @cached_property
    def conversation_numbers(self) -> NDArray[np.int64]:
        """For each sequence, which conversation or line it comes from."""
        assert self.ends is not None
        return np.arange(len(self.ends)) if self.firsts is None else np.cumsum(self.firsts) - 1

    @property
    def commit(self) -> str | None:
        """Of a hub dataset, unless it was downloaded before slm recorded that."""
        return self.bookmark.commit if self.bookmark else None

    @property
    def has_sequences(self) -> bool:
        """Whether it is made of conversations or lines of words, none of which may see another."""
        return self.ends is not None

    def sequence(self, index: int) -> tuple[Ids, NDArray[np.bool_]]:
        """The ids of one conversation or line, and which of them the loss counts."""
        assert self.ends is not None and self.targets is not None
        span = slice(self.ends[index - 1] if index else 0, self.ends[index])
        return self.shards[0][span], self.targets[span]

    def sequences(self) -> Iterator[tuple[Ids, NDArray[np.bool_]]]:
        return map(self.sequence, range(0 if self.ends is None else len(self.ends)))

    def pick(self, indices: Iterable[int]) -> "Corpus":
        """A copy of some sequences, at least one."""
        ids, targets = zip(*map(self.sequence, indices), strict=True)
        return Corpus(
            [np.concatenate(ids)],
            self.tokenizer,
            self.digest,
            is_chat=self.is_chat,
            ends=np.cumsum([len(sequence) for sequence in ids]),
            targets=np.concatenate(targets),
        )

    @property
    def summary(self) -> str:
        """1.2M tokens in 300 documents (2 empty skipped)"""
        text = f"{short_count(len(self))} tokens"
        if count := self.counts.get("documents"):
            unit = "conversation" if self.is_chat else "line" if self.has_sequences else "document"
            text += f" in {counted(count, unit)}"
        wordings = {**REMARKS, "unknown": "{:,} unknown to the vocabulary"}
        remarks = [words.format(self.counts[key]) for key, words in wordings.items() if self.counts.get(key)]
        remarks += describe_left_out(self.left_out)
        return f"{text} ({'; '.join(remarks)})" if remarks else text

    def _views(self, start: int, stop: int) -> list[Ids]:
        index, views = max(0, bisect_right(self._offsets, start) - 1), []
        while index < len(self.shards) and (offset := self._offsets[index]) < stop:
            views.append(self.shards[index][max(0, start - offset) : stop - offset])
            index += 1
        return views

    @cached_property
    def _offsets(self) -> list[int]:
        return [0, *accumulate(map(len, self.shards))]


class Prepared(NamedTuple):
    """A prepared folder: its corpus, and how that was made."""

    corpus: Corpus
    version: int
    key: str  # of the source's content and the tokenizer
    framing: Framing
    max_tokens: int | None


def id_type(tokenizer: Tokenizer) -> np.dtype[Any]:
    return np.dtype("<u2" if tokenizer.size <= 1 << 16 else "<u4")


def map_array(path: Path, dtype: DTypeLike, offset: int = 0, count: int | None = None) -> NDArray[Any]:
    return np.asarray(np.memmap(path, dtype, "r", offset, count))  # a plain array slices much faster


def write_manifest(folder: Path, tokenizer: Tokenizer, **facts: Any) -> None:
    """Finish a folder whose arrays are written."""
    arrays = [folder / name for name in ARRAYS if (folder / name).exists()]
    manifest = {
        "version": FORMAT_VERSION,
        "tokenizer": tokenizer.describe(),
        "dtype": id_type(tokenizer).name,
        "sizes": {path.name: path.stat().st_size for path in arrays},
        "digest": hash_files(arrays),
        "has_validation": (folder / VALIDATION).exists(),
    }
    contents = {VOCABULARY: tokenizer.data, MANIFEST: json.dumps(manifest | facts, indent=1).encode()}
    for name, content in contents.items():
        with atomic(folder / name) as draft:  # a download replaces them while others read
            draft.write_bytes(content)


def open_folder(folder: Path, *, verify: bool = False) -> Prepared:
    """`verify` reads all of it."""
    manifest = read_manifest(folder)
    arrays = [folder / name for name in ARRAYS if name in manifest.sizes]
    for path in (*arrays, folder / VOCABULARY):
        if not path.exists():
            raise _damaged(folder, f"{path.name} is missing")
    for path in arrays:
        size, expected = path.stat().st_size, manifest.sizes[path.name]
        if not 0 < expected <= size or (size > expected and not manifest.bookmark):
            raise _damaged(folder, f"{path.name} has changed size")
    if verify and hash_files(arrays, sizes=manifest.sizes) != manifest.digest:
        raise _damaged(folder, "its ids do not match their digest")
    tokenizer = restore_tokenizer(manifest.tokenizer, (folder / VOCABULARY).read_bytes())

    def array(name: str, dtype: DTypeLike) -> NDArray[Any]:
        return map_array(folder / name, dtype, count=manifest.sizes[name] // np.dtype(dtype).itemsize)

    corpus = Corpus(
        [array(TOKENS, id_type(tokenizer))],
        tokenizer,
        manifest.digest,
        manifest.counts,
        is_complete=manifest.is_complete,
        is_chat=manifest.is_chat,
        ends=array(ENDS, "<i8") if ENDS in manifest.sizes else None,
        targets=array(TARGETS, np.bool_) if TARGETS in manifest.sizes else None,
        firsts=array(FIRSTS, np.bool_) if FIRSTS in manifest.sizes else None,
        folder=folder,
        held_out=open_folder(folder / VALIDATION, verify=verify).corpus if manifest.has_validation else None,
        bookmark=manifest.bookmark,
    )
    framing = Framing(*manifest.framing) if manifest.framing else Framing.of(tokenizer, version=1)
    return Prepared(corpus, manifest.version, manifest.key, framing, manifest.max_tokens)


class Manifest(msgspec.Struct):
    """slm-data.json. Version 1 lacks the fields that have defaults."""

    version: int
    tokenizer: dict[str, Any]
    sizes: dict[str, int]
    digest: str
    key: str
    is_chat: bool
    is_complete: bool
    counts: dict[str, int]
    has_validation: bool = False
    framing: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    max_tokens: int | None = None
    source: str = ""
    dtype: str = "uint16"
    bookmark: Bookmark | None = None


class _Versioned(msgspec.Struct):
    version: int


def read_manifest(folder: Path) -> Manifest:
    try:
        fields = json.loads((folder / MANIFEST).read_bytes())
        if msgspec.convert(fields, _Versioned).version > FORMAT_VERSION:
            raise SlmError(
                f"{folder} was prepared by a newer slm. Upgrade slm-cli, or prepare the data again."
            )
        return msgspec.convert(fields, Manifest)
    except (FileNotFoundError, NotADirectoryError, ValueError, msgspec.ValidationError) as error:
        raise _damaged(folder, f"{MANIFEST}: {error}") from error


def _damaged(folder: Path, cause: str) -> SlmError:
    return SlmError(f"The prepared data in {folder} is damaged ({cause}). Run slm prepare again.")
