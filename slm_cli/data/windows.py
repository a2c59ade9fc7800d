"""A corpus as numbered windows of the context's length, and the order in which a run draws them."""

import threading
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Sequence
from itertools import accumulate
from math import ceil, isqrt
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from slm_cli.arch.config import IGNORED
from slm_cli.data.corpus import Corpus

Int64s = NDArray[np.int64]

STREAM_GROUP = 2048
"""A stream of text is read and shuffled in groups of this many windows."""


class Batch(NamedTuple):
    """Arrays of shape [windows, block_size], or wider if one of the windows is."""

    inputs: Int64s
    targets: Int64s
    """IGNORED where the loss does not count."""
    documents: Int64s | None
    """For packed conversations, which one each position belongs to, counted from 0 in each window."""


class Windows(ABC):
    tokens: int
    """The input tokens in one epoch, without padding."""
    group_ends: Sequence[int] = ()
    """If set, the first epoch shuffles only within these groups, so that reading more of a stream later
    changes nothing that was already drawn."""

    sequences: int = 0
    """How many conversations or lines there are. Text has none."""
    longest: int = 0
    """The most tokens in a window of those. One long conversation can make it more than the block size."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, indices: Iterable[int]) -> Batch: ...

    def wait_for(self, draws: int, stop: threading.Event) -> None:  # noqa: B027
        """Return once the first `draws` can be read without waiting for a download, or `stop` is set."""

    def close(self) -> None:  # noqa: B027
        """Stop any download."""

    def spread(self, most: int, among: int | None = None) -> Int64s:
        """Up to `most` windows, evenly spaced over all of them, or over the first `among`."""
        among = min(among or len(self), len(self))
        count = min(most, among)
        return np.arange(count) * among // count

    def shuffled(self, seed: int, start: int, count: int) -> Int64s:
        """Draws `start` to `start + count` of an endless run of epochs, each with every window once."""
        drawn, stop = [np.empty(0, np.int64)], start + count
        while start < stop:
            epoch, position = divmod(start, len(self))
            low, high = 0, len(self)
            if epoch == 0 and self.group_ends:
                group = bisect_right(self.group_ends, position)
                low, high = self.group_ends[group - 1] if group else 0, self.group_ends[group]
            positions = np.arange(position, min(high, position + stop - start)) - low
            drawn.append(low + permute(positions, high - low, f"{seed} {epoch} {low}"))
            start += len(positions)
        return np.concatenate(drawn)


class TextWindows(Windows):
    """Tokens `start` to `stop`, side by side. Each but the first is a target once.

    With `bos`, that token takes the first place of every window. What follows it is no target, since it
    comes from the middle of a text, and was the last target of the window before.
    """

    def __init__(
        self, corpus: Corpus, start: int, stop: int, block_size: int, bos: int | None = None
    ) -> None:
        self._corpus, self._start, self._stop, self._block_size = corpus, start, stop, block_size
        self._bos = bos if block_size > 1 else None
        self._stride = window_stride(block_size, bos)
        # A text that starts with BOS needs no other, so its first window holds one more of its tokens.
        self._own_bos = int(self._bos is not None and corpus.read(start, start + 1).tolist() == [bos])
        self.tokens = stop - start - 1
        if self.tokens > 1:  # BOS counts in no window, so that all full ones hold the same number
            self.tokens -= self._own_bos

    def __len__(self) -> int:
        return ceil(self.tokens / self._stride)

    def end_of(self, count: int) -> int:
        """Where a text must stop to fill exactly `count` windows."""
        return self._start + self._own_bos + count * self._stride + 1

    def take(self, indices: Iterable[int]) -> Batch:
        indices = list(map(int, indices))
        inputs = np.zeros((len(indices), self._block_size), np.int64)
        targets = np.full_like(inputs, IGNORED)
        for row, index in enumerate(indices):
            start = self.end_of(index) - 1 if index else self._start
            ids = self._corpus.read(start, min(self.end_of(index + 1), self._stop))
            at = 0
            if self._bos is not None and ids[0] != self._bos:
                inputs[row, 0], at = self._bos, 1
            seen = ids[: self._block_size - at]
            inputs[row, at : at + len(seen)] = seen
            targets[row, at : at + len(ids) - 1] = ids[1:]
        return Batch(inputs, targets, None)


def window_stride(block_size: int, bos: int | None) -> int:
    """How far each window of a text lies beyond the one before."""
    return block_size if bos is None or block_size == 1 else block_size - 1


Span = tuple[int, int]
"""Where some inputs start in the corpus, and how many they are. Their targets lie one further on."""


class SequenceWindows(Windows):
    """Conversations or lines, several to a window where they fit, none seeing another."""

    def __init__(self, corpus: Corpus, windows: list[list[Span]], block_size: int) -> None:
        self._corpus, self._windows, self._block_size = corpus, windows, block_size
        self._lengths = [sum(length for _, length in window) for window in windows]
        self.tokens, self.longest = sum(self._lengths), max(self._lengths, default=0)
        self.sequences = sum(map(len, windows))

    def __len__(self) -> int:
        return len(self._windows)

    def take(self, indices: Iterable[int]) -> Batch:
        indices, is_target = list(indices), self._corpus.targets
        assert is_target is not None
        windows = [self._windows[index] for index in indices]
        width = max([self._block_size, *(self._lengths[index] for index in indices)])
        inputs, documents = np.zeros((2, len(windows), width), np.int64)
        targets = np.full_like(inputs, IGNORED)
        for row, window in enumerate(windows):
            at = 0
            for start, length in window:
                ids = self._corpus.read(start, start + length + 1).astype(np.int64)
                inputs[row, at : at + length] = ids[:-1]
                targets[row, at : at + length] = np.where(is_target[start + 1 :][:length], ids[1:], IGNORED)
                at += length
                documents[row, at:] += 1  # padding is one more document
        return Batch(inputs, targets, documents if self._corpus.is_chat else None)


class Mixture(Windows):
    """Several sources, interleaved evenly in the proportions of `quotas`. Each has epochs of its own."""

    def __init__(self, parts: Sequence[Windows], quotas: Sequence[int]) -> None:
        self.parts, self._quotas = parts, quotas
        self._offsets = [0, *accumulate(map(len, parts))]
        self.tokens = sum(part.tokens for part in parts)
        self.sequences = sum(part.sequences for part in parts)
        self.longest = max(part.longest for part in parts)
        drawn_tokens = [quota * part.tokens / len(part) for part, quota in zip(parts, quotas, strict=True)]
        self.token_shares = [tokens / sum(drawn_tokens) for tokens in drawn_tokens]

    def __len__(self) -> int:
        return self._offsets[-1]

    def draws_by_part(self, draws: int) -> list[int]:
        """How many of the first `draws` each source gives."""
        counts, remaining_quota = [], sum(self._quotas)
        for quota in self._quotas:
            counts.append(draws * quota // remaining_quota)
            draws, remaining_quota = draws - counts[-1], remaining_quota - quota
        return counts

    def epochs_by_part(self, draws: int) -> list[float]:
        return [count / len(part) for count, part in zip(self.draws_by_part(draws), self.parts, strict=True)]

    def typical_epochs(self, draws: int) -> float:
        """How often a drawn window is seen in all, on average over the first `draws`.

        A small source with a large weight raises this, though it hardly adds to the epochs of the whole.
        """
        pairs = zip(self.draws_by_part(draws), self.epochs_by_part(draws), strict=True)
        return sum(count * max(epochs, 1) for count, epochs in pairs) / draws

    def wait_for(self, draws: int, stop: threading.Event) -> None:
        for part, count in zip(self.parts, self.draws_by_part(draws), strict=True):
            part.wait_for(count, stop)

    def close(self) -> None:
        for part in self.parts:
            part.close()

    def shuffled(self, seed: int, start: int, count: int) -> Int64s:
        """Each source in turn takes its share of the draws that are left, spaced as in Bresenham's line."""
        drawn = np.empty(count, np.int64)
        places = np.arange(count)
        remaining_quota = sum(self._quotas)
        for part, quota, offset in zip(self.parts, self._quotas, self._offsets, strict=False):
            taken = [draw * quota // remaining_quota for draw in range(start, start + len(places) + 1)]
            is_mine = np.diff(taken) > 0
            drawn[places[is_mine]] = offset + part.shuffled(seed, taken[0], taken[-1] - taken[0])
            start, places, remaining_quota = start - taken[0], places[~is_mine], remaining_quota - quota
        return drawn

    def take(self, indices: Iterable[int]) -> Batch:
        indices = np.fromiter(indices, np.int64)
        owners = np.searchsorted(self._offsets, indices, side="right") - 1
        batches = [
            part.take(indices[owners == number] - self._offsets[number])
            for number, part in enumerate(self.parts)
        ]
        width = max(batch.inputs.shape[1] for batch in batches)
        batches = [_widened(batch, width) for batch in batches]
        order = np.argsort(np.argsort(owners, kind="stable"))  # back from by source to as asked
        inputs = np.concatenate([batch.inputs for batch in batches])[order]
        targets = np.concatenate([batch.targets for batch in batches])[order]
        if all(batch.documents is None for batch in batches):
            return Batch(inputs, targets, None)
        # Beside conversations, a window of text is one document.
        documents = [np.zeros_like(b.inputs) if b.documents is None else b.documents for b in batches]
        return Batch(inputs, targets, np.concatenate(documents)[order])


def _widened(batch: Batch, width: int) -> Batch:
    """The padding has no targets and comes last, so it may join the last document."""
    padding = ((0, 0), (0, width - batch.inputs.shape[1]))
    if width == batch.inputs.shape[1]:
        return batch
    documents = None if batch.documents is None else np.pad(batch.documents, padding, "edge")
    return Batch(
        np.pad(batch.inputs, padding), np.pad(batch.targets, padding, constant_values=IGNORED), documents
    )


def pack(spans: list[Span], block_size: int) -> list[list[Span]]:
    """Best fit, longest first: each span joins the fullest window that has room for it.

    One that is longer than `block_size` has a window to itself.
    """
    windows: list[list[Span]] = []
    rooms: list[tuple[int, int]] = []  # (free positions, window), sorted
    for span in sorted(spans, key=lambda span: -span[1]):
        fit = bisect_left(rooms, (span[1], 0))
        room, index = rooms.pop(fit) if fit < len(rooms) else (block_size, len(windows))
        if index == len(windows):
            windows.append([])
        windows[index].append(span)
        insort(rooms, (room - span[1], index))
    return windows


def permute(positions: Int64s, size: int, key: str) -> Int64s:
    """Where a shuffle of range(size) takes `positions`, without building it.

    A Feistel network permutes the smallest square that holds `size`; results past the end go round again.
    """
    side = np.uint64(isqrt(size - 1) + 1)
    round_keys = [np.uint64(xxhash.xxh64_intdigest(key.encode(), turn)) for turn in range(6)]
    values = positions.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left, right = np.divmod(values[pending], side)
        for round_key in round_keys:
            noise = (right + round_key) * np.uint64(0x9E3779B97F4A7C15)
            noise = (noise ^ noise >> np.uint64(32)) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, (left + (noise >> np.uint64(24))) % side
        values[pending] = left * side + right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)
