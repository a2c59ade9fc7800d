"""Tokenised data, memory-mapped, and the folder in which it is stored.

slm-data.json   the format's version, the tokenizer's description, counts and digests
vocabulary      the tokenizer's data
tokens.bin      little-endian ids: 16 bits each, or 32 for a vocabulary above 65,536
ends.bin        for conversations and lines of words: where each ends, as 64-bit offsets
targets.bin     with ends.bin: a byte for each id, 1 where the loss counts it
firsts.bin      with ends.bin: a byte for each sequence, 0 where it continues the conversation before it
"""

import json
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from slm_cli.data.documents import REMARKS
from slm_cli.data.sources import MANIFEST, hash_files
from slm_cli.errors import SlmError
from slm_cli.numbers import short_count
from slm_cli.text.tokenizer import Ids, Tokenizer
from slm_cli.text.vocabularies import restore_tokenizer

FORMAT_VERSION = 1
ARRAYS = TOKENS, ENDS, TARGETS, FIRSTS = "tokens.bin", "ends.bin", "targets.bin", "firsts.bin"
VOCABULARY = "vocabulary"


@dataclass(frozen=True, eq=False)
class Corpus:
    """One sequence of ids, with the end token between documents and not after the last."""

    shards: list[Ids]
    tokenizer: Tokenizer
    digest: str
    counts: Mapping[str, int] = field(default_factory=dict)
    """What preparing found: documents, and the keys of REMARKS."""
    is_complete: bool = True
    """False if reading stopped at `max_tokens`."""
    is_chat: bool = False
    ends: Ids | None = None
    targets: NDArray[np.bool_] | None = None
    folder: Path | None = None
    held_out: "Corpus | None" = None
    """The val.bin that came with a train.bin."""

    def __len__(self) -> int:
        return self._offsets[-1]

    def read(self, start: int, stop: int) -> Ids:
        index, parts = max(0, bisect_right(self._offsets, start) - 1), []
        while index < len(self.shards) and (offset := self._offsets[index]) < stop:
            parts.append(self.shards[index][max(0, start - offset) : stop - offset])
            index += 1
        return parts[0] if len(parts) == 1 else np.concatenate([self.shards[0][:0], *parts])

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

    @property
    def summary(self) -> str:
        """1.2M tokens in 300 documents (2 empty skipped)"""
        text = f"{short_count(len(self))} tokens"
        if count := self.counts.get("documents"):
            unit = "conversation" if self.is_chat else "line" if self.has_sequences else "document"
            text += f" in {count:,} {unit}{'s' * (count != 1)}"
        remarks = [remark.format(self.counts[key]) for key, remark in REMARKS.items() if self.counts.get(key)]
        return f"{text} ({'; '.join(remarks)})" if remarks else text

    @cached_property
    def _offsets(self) -> list[int]:
        return [0, *accumulate(map(len, self.shards))]


def id_type(tokenizer: Tokenizer) -> np.dtype[Any]:
    return np.dtype("<u2" if tokenizer.size <= 1 << 16 else "<u4")


def map_array(path: Path, dtype: DTypeLike, offset: int = 0) -> NDArray[Any]:
    return np.asarray(np.memmap(path, dtype, "r", offset))  # a plain array slices much faster


def write_manifest(folder: Path, tokenizer: Tokenizer, **facts: Any) -> None:
    """Finish a folder whose arrays are written."""
    arrays = [folder / name for name in ARRAYS if (folder / name).exists()]
    manifest = {
        "version": FORMAT_VERSION,
        "tokenizer": tokenizer.describe(),
        "dtype": id_type(tokenizer).name,
        "sizes": {path.name: path.stat().st_size for path in arrays},
        "digest": hash_files(arrays),
    }
    (folder / VOCABULARY).write_bytes(tokenizer.data)
    (folder / MANIFEST).write_text(json.dumps(manifest | facts, indent=1))


def open_folder(folder: Path, *, verify: bool = False) -> tuple[Corpus, str]:
    """A prepared folder's corpus, and the key of what it was made from. `verify` reads all of it."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["version"] > FORMAT_VERSION:
            raise SlmError(
                f"{folder} was prepared by a newer slm. Upgrade slm-cli, or prepare the data again."
            )
        tokenizer = restore_tokenizer(manifest["tokenizer"], (folder / VOCABULARY).read_bytes())
        arrays = [folder / name for name in ARRAYS if name in manifest["sizes"]]
        for path in arrays:
            if path.stat().st_size != manifest["sizes"][path.name]:
                raise ValueError(f"{path.name} has changed size")
        if verify and hash_files(arrays) != manifest["digest"]:
            raise ValueError("its ids do not match their digest")
        has_sequences = ENDS in manifest["sizes"]
        corpus = Corpus(
            [map_array(folder / TOKENS, id_type(tokenizer))],
            tokenizer,
            manifest["digest"],
            {name: int(count) for name, count in manifest["counts"].items()},
            is_complete=manifest["is_complete"],
            is_chat=manifest["is_chat"],
            ends=map_array(folder / ENDS, "<i8") if has_sequences else None,
            targets=map_array(folder / TARGETS, np.bool_) if has_sequences else None,
            folder=folder,
        )
        return corpus, manifest["key"]
    except (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        raise SlmError(
            f"The prepared data in {folder} is damaged ({error}). Run slm prepare again."
        ) from error
