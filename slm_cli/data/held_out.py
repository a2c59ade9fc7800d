"""The one rule for held-out data: it is never trained on, and it stands for the whole corpus.

A corpus is a row of units, passages or conversations, each with a hash of its content. Those with the
smallest hashes are held out (bottom-k sampling). That is a fair sample of all the files whatever their
order, and every copy of a unit has the same hash, so copies stay on one side.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from slm_cli.data.corpus import Corpus
from slm_cli.data.passages import Chunker, Hashes, Passages
from slm_cli.data.windows import Int64s

_SHORT_PASSAGE, _LONG_PASSAGE = 128, 4096  # tokens
_MAX_REPEATED_SHARE = 0.5
_MAX_TOKENS_COMPARED_BY_LINE = 1 << 26  # a table of every line of more would take gigabytes


class Wanted(NamedTuple):
    """What to hold out of one corpus, in tokens of text or in conversations."""

    size: int = 0
    limit: int = 0
    """The most that may leave the training data, copies included. A unit with more copies stays in."""
    extent: int | None = None
    """Draw only from so many first tokens. The draw is then the same when more of a stream is read."""


class TrainingFilter:
    """Takes the banned passages out of a stream, which it may be given a little more of each time."""

    def __init__(self, chunker: Chunker, by_line: bool, banned: Hashes) -> None:
        self._chunker, self._by_line, self._banned = chunker, by_line, banned
        self._kept: list[tuple[int, int]] = []
        self._last_bounds = [0]  # of the last two passages that were cut
        self._inside_document = False

    def apply(self, corpus: Corpus, is_final: bool = True) -> Corpus:
        """What trains of `corpus`. Unless that is final, as much of it as no later token can change."""
        blocks = self._chunker.blocks(corpus, self._by_line, self._last_bounds[-1], self._inside_document)
        for passages, inside_document in blocks:
            if passages.bounds[-1] == len(corpus) and not is_final:
                break
            for start, stop in passages.ranges(~np.isin(passages.hashes, self._banned)):
                if self._kept and self._kept[-1][1] == start:
                    start, _ = self._kept.pop()
                self._kept.append((start, stop))
            self._last_bounds = [*self._last_bounds, *passages.bounds[1:][-3:].tolist()][-3:]
            self._inside_document = inside_document
        end = len(corpus) if is_final and corpus.is_complete else self._last_bounds[0]  # see `without_end`
        return corpus.select((start, min(stop, end)) for start, stop in self._kept if start < end)


class TextSplit(NamedTuple):
    train: list[Corpus]
    held_out: list[Corpus | None]
    copies: list[int]
    """The tokens that left each corpus because they repeat something held out."""
    is_disjoint: bool
    """False if the validation text that was given mostly repeats lines of the training text."""
    new_filter: Callable[[], TrainingFilter] | None = None
    """Applies this split to more of a stream. None if nothing is held out."""


class SequenceSplit(NamedTuple):
    train: list[Int64s]
    """Which sequences of each corpus train."""
    held_out: list[Corpus | None]
    copies: list[int]


def split_texts(corpora: Sequence[Corpus], wanted: Sequence[Wanted], given: Sequence[Corpus]) -> TextSplit:
    """Hold out what is `wanted` of each corpus. No copy of that, or of the `given` texts, trains."""
    sizes = [size for size in (*(each.size for each in wanted), *map(len, given)) if size]
    if not corpora or not sizes:
        return TextSplit(list(corpora), [None] * len(corpora), [0] * len(corpora), True)
    chunker = Chunker(corpora[0], _passage_length(min(sizes)))
    samples = [_head(corpus, each.extent) for corpus, each in zip(corpora, wanted, strict=True)]

    by_line = False
    split, banned = _draw_texts(chunker.passages, samples, wanted, given)
    if sum(map(len, samples)) <= _MAX_TOKENS_COMPARED_BY_LINE:
        trained_lines = np.concatenate([chunker.lines(corpus).hashes for corpus in split.train])
        is_disjoint = not _mostly_repeats(chunker, given, trained_lines)
        if is_disjoint and _mostly_repeats(chunker, list(filter(None, split.held_out)), trained_lines):
            by_line = True  # each line is an example of its own, and examples recur
            split, banned = _draw_texts(chunker.lines, samples, wanted, given)
        elif is_disjoint and given:
            for index, sample in enumerate(samples):
                if split.copies[index] and sample.is_complete:
                    train = _without_whole_copies(chunker, sample, banned, given)
                    split.copies[index] += len(split.train[index]) - len(train)
                    split.train[index] = train
        split = split._replace(is_disjoint=is_disjoint)
    new_filter = partial(TrainingFilter, chunker, by_line, banned)
    for index, (corpus, sample) in enumerate(zip(corpora, samples, strict=True)):
        if len(corpus) > len(sample):
            split.train[index] = new_filter().apply(corpus)
    return split._replace(new_filter=new_filter)


def _draw_texts(
    cut: Callable[[Corpus], Passages],
    corpora: Sequence[Corpus],
    wanted: Sequence[Wanted],
    given: Sequence[Corpus],
) -> tuple[TextSplit, Hashes]:
    """The split, and the hashes that must not train."""
    all_passages = [_whole_passages(cut, corpus) for corpus in corpora]
    drawn = [_draw(each.hashes, each.lengths, want) for each, want in zip(all_passages, wanted, strict=True)]
    held_hashes = [passages.hashes[chosen] for passages, chosen in zip(all_passages, drawn, strict=True)]
    banned = np.concatenate([*held_hashes, *(cut(corpus).hashes for corpus in given)])
    split = TextSplit([], [], [], True)
    for corpus, passages, chosen in zip(corpora, all_passages, drawn, strict=True):
        is_banned = np.isin(passages.hashes, banned)
        ranges = zip(passages.bounds[chosen].tolist(), passages.bounds[chosen + 1].tolist(), strict=True)
        held_out = corpus.select(ranges)
        split.train.append(corpus.select(passages.ranges(~is_banned)))
        split.held_out.append(held_out if len(held_out) > 1 else None)
        split.copies.append(int(passages.lengths[is_banned].sum()) - len(held_out))
    return split, banned


def _without_whole_copies(
    chunker: Chunker, corpus: Corpus, banned: Hashes, given: Sequence[Corpus]
) -> Corpus:
    """`corpus` without the banned passages, nor the lines next to them that the given texts also have.

    A text that was copied out of the corpus starts and ends in the middle of the corpus's passages.
    """
    passages, lines = chunker.passages(corpus), chunker.lines(corpus)
    passage_of_line = np.searchsorted(passages.bounds, lines.bounds[:-1], side="right") - 1
    is_banned = np.isin(passages.hashes, banned)[passage_of_line]
    given_lines = np.concatenate([chunker.lines(text).hashes for text in given])
    is_copy = is_banned | np.isin(lines.hashes, given_lines)
    run_of_line = np.cumsum(~is_copy)
    return corpus.select(lines.ranges(~(is_copy & np.isin(run_of_line, run_of_line[is_banned]))))


def _passage_length(held_tokens: int) -> int:
    """Dozens of passages make a fair sample, and long ones give the model context. A power of two."""
    length = min(max(held_tokens // 32, _SHORT_PASSAGE), _LONG_PASSAGE, max(held_tokens // 8, 16))
    return 1 << (length.bit_length() - 1)


def _head(corpus: Corpus, tokens: int | None) -> Corpus:
    return corpus if tokens is None else corpus.head(tokens)


def _whole_passages(cut: Callable[[Corpus], Passages], corpus: Corpus) -> Passages:
    return cut(corpus) if corpus.is_complete else cut(corpus).without_end()


def _mostly_repeats(chunker: Chunker, corpora: Sequence[Corpus], trained_lines: Hashes) -> bool:
    repeated = sum(
        int(lines.lengths[np.isin(lines.hashes, trained_lines)].sum())
        for lines in map(chunker.lines, corpora)
    )
    return repeated > _MAX_REPEATED_SHARE * sum(map(len, corpora))


def _draw(hashes: Hashes, sizes: Int64s, wanted: Wanted) -> Int64s:
    """The first copy of each unit to hold out, in the order of their hashes."""
    if not wanted.size:
        return np.empty(0, np.int64)
    _, firsts, groups = np.unique(hashes, return_index=True, return_inverse=True)
    with_copies = np.bincount(groups, sizes, len(firsts))
    is_eligible = with_copies <= wanted.limit
    firsts, with_copies = firsts[is_eligible], with_copies[is_eligible]
    midpoints = np.cumsum(sizes[firsts]) - sizes[firsts] / 2
    nearest = max(1, np.searchsorted(midpoints, wanted.size))
    affordable = np.searchsorted(np.cumsum(with_copies), wanted.limit, side="right")
    return firsts[: min(nearest, affordable)]


class _Conversations(NamedTuple):
    """The conversations of a corpus, or its lines of words. One may consist of several sequences."""

    of_sequence: Int64s
    ends: Int64s  # in tokens
    openings: Hashes  # of all up to the end of the first reply
    wholes: Hashes

    def keys(self, common_openings: Hashes) -> Hashes:
        """Conversations that open alike count as copies, since data sets often hold one at several lengths.

        A greeting that opens very many of them does not make them so.
        """
        return np.where(np.isin(self.openings, common_openings), self.wholes, self.openings)

    def count_within(self, tokens: int | None) -> int:
        return len(self.ends) if tokens is None else int(np.searchsorted(self.ends, tokens, side="right"))


def split_sequences(
    corpora: Sequence[Corpus], wanted: Sequence[Wanted], given: Sequence[Corpus]
) -> SequenceSplit:
    """As `split_texts`, for whole conversations or lines of words."""
    tables = [_conversations(corpus) for corpus in corpora]
    counts = [table.count_within(each.extent) for table, each in zip(tables, wanted, strict=True)]
    common = np.concatenate([np.empty(0, np.uint64), *map(_common_openings, tables, counts)])
    all_keys = [table.keys(common) for table in tables]
    drawn = [
        _draw(keys[:count], np.ones(count, np.int64), each)
        for keys, count, each in zip(all_keys, counts, wanted, strict=True)
    ]
    held_keys = [keys[chosen] for keys, chosen in zip(all_keys, drawn, strict=True)]
    given_keys = [_conversations(corpus).keys(common) for corpus in given]
    banned = np.concatenate([np.empty(0, np.uint64), *held_keys, *given_keys])

    split = SequenceSplit([], [], [])
    for corpus, table, keys, chosen in zip(corpora, tables, all_keys, drawn, strict=True):
        is_banned: NDArray[np.bool_] = np.isin(keys, banned)
        held_sequences = np.flatnonzero(np.isin(table.of_sequence, chosen)).tolist()
        split.train.append(np.flatnonzero(~is_banned[table.of_sequence]))
        split.held_out.append(corpus.pick(held_sequences) if held_sequences else None)
        split.copies.append(int(is_banned.sum()) - len(chosen))
    return split


def _conversations(corpus: Corpus) -> _Conversations:
    assert corpus.ends is not None and corpus.targets is not None
    of_sequence = corpus.conversation_numbers
    firsts = np.flatnonzero(np.diff(of_sequence, prepend=-1))
    bounds = np.concatenate([[0], corpus.ends])
    ends = np.append(bounds[firsts[1:]], len(corpus))
    ids, targets = corpus.shards[0].data, corpus.targets.data
    openings, wholes = np.empty((2, len(firsts)), np.uint64)
    places = zip(bounds[firsts].tolist(), bounds[firsts + 1].tolist(), ends.tolist(), strict=True)
    for index, (start, first_end, end) in enumerate(places):
        last_of_reply = targets[start:first_end].tobytes().find(b"\1\0")
        opening_end = first_end if last_of_reply < 0 else start + last_of_reply + 1
        openings[index] = xxhash.xxh3_64_intdigest(ids[start:opening_end])
        wholes[index] = xxhash.xxh3_64_intdigest(ids[start:end])
    return _Conversations(of_sequence, ends, openings, wholes)


def _common_openings(table: _Conversations, count: int) -> Hashes:
    openings, uses = np.unique(table.openings[:count], return_counts=True)
    return openings[uses > max(count // 10, 1)]
