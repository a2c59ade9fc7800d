"""One source's share of a run: its training and validation data as windows of the context's length."""

from collections import Counter
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from slm_cli.data.corpus import Corpus
from slm_cli.data.encoding import SEQUENCE_GROUP
from slm_cli.data.sources import Source
from slm_cli.data.windows import STREAM_GROUP, Int64s, SequenceWindows, Span, TextWindows, Windows, pack
from slm_cli.errors import SlmError
from slm_cli.numbers import short_count

MAX_HELD_OUT_TOKENS = 1 << 20
MAX_HELD_OUT_SEQUENCES = 500

_TOO_LITTLE = "Give more data or lower model.block_size"


CUT, SKIPPED = "cut to the context", "skipped with the whole reply past the context"


class Packing(NamedTuple):
    """How tokens become windows."""

    block_size: int
    """Conversations are packed into windows of this many tokens."""
    max_length: int
    """A longer conversation is cut. Up to here, one that exceeds the block size has a window of its own."""
    as_pairs: bool = False
    """Whether each window is one preference pair."""
    bos: int | None = None
    """The token that opens each window of plain text."""


class Part(NamedTuple):
    train: Windows
    val: Windows | None
    held_out: Corpus | None
    """The tokens behind `val`."""
    remarks: list[str]
    too_long: int = 0
    """How many conversations lost some or all of a reply."""


def check_held_out_size(
    source: Source, total: int, held: int, block_size: int, fraction: float | None
) -> None:
    window = block_size + 1
    if held < window:
        raise SlmError(
            f"{source} has too little text: found {total:,} tokens, of which {held:,} would be held out, "
            f"and a window needs {window:,}, so {round(window / (fraction or 0.1)):,} are needed in all. "
            f"{_TOO_LITTLE}, or set data.val_fraction=0 to validate on the training data."
        )


def text_part(
    source: Source,
    whole: Corpus,
    train: Corpus,
    held_out: Corpus | None,
    copies: int,
    packing: Packing,
    least: int,
) -> Part:
    """`train` is what remains of `whole` without what is held out and `copies` of that."""
    _check_not_emptied(source, copies, len(whole))
    if len(train) < least:
        raise SlmError(
            f"{source} has too little text: found {len(train):,} tokens where one window needs "
            f"{packing.block_size + 1:,}. {_TOO_LITTLE}."
        )
    remarks = [f"{short_count(copies)} tokens left out, as copies of held-out text"] if copies else []
    windows = training_windows(source, train, whole.is_complete, packing.block_size, packing.bos)
    return Part(windows, validation_windows(held_out, packing), held_out, remarks)


def training_windows(
    source: Source, corpus: Corpus, is_complete: bool, block_size: int, bos: int | None = None
) -> Windows:
    """A stream trains in whole groups, so that reading on changes no window that was drawn."""
    windows = TextWindows(corpus, 0, len(corpus), block_size, bos)
    if source.is_stream and not is_complete:
        full_windows = len(windows) if windows.end_of(len(windows)) == len(corpus) else len(windows) - 1
        if full_windows >= STREAM_GROUP:
            stop = windows.end_of(full_windows // STREAM_GROUP * STREAM_GROUP)
            windows = TextWindows(corpus, 0, stop, block_size, bos)
    if source.is_stream:
        windows.group_ends = [*range(STREAM_GROUP, len(windows), STREAM_GROUP), len(windows)]
    return windows


def sequence_part(
    source: Source, corpus: Corpus, chosen: Int64s, held_out: Corpus | None, copies: int, packing: Packing
) -> Part:
    """`chosen` are the sequences that train. They are packed a group at a time, which keeps that linear."""
    numbers = corpus.conversation_numbers
    _check_not_emptied(source, copies, int(numbers[-1]) + 1)
    losses: Counter[str] = Counter()
    group_starts = np.searchsorted(numbers[chosen], range(SEQUENCE_GROUP, numbers[-1] + 1, SEQUENCE_GROUP))
    groups = [sequence_spans(corpus, members, packing, losses) for members in np.split(chosen, group_starts)]
    train = SequenceWindows(corpus, [window for group in groups for window in group], packing.block_size)
    if not len(train):
        limit = packing.max_length
        cause = f"no reply starts within {limit:,} tokens. Raise model.block_size or shorten the rows"
        raise SlmError(
            f"In {source}, {cause if corpus.is_chat else 'no line has two words. Give other data'}."
        )
    if source.is_stream:
        train.group_ends = list(accumulate(map(len, groups)))
    val = validation_windows(held_out, packing, losses)
    losses["left out, as copies of held-out ones"] = copies
    remarks = [f"{count:,} {what}" for what, count in losses.items() if count]
    return Part(train, val, held_out if val else None, remarks, losses[CUT] + losses[SKIPPED])


def validation_windows(
    corpus: Corpus | None, packing: Packing, losses: Counter[str] | None = None
) -> Windows | None:
    """None if there is nothing to score."""
    if corpus is None:
        return None
    windows: Windows
    if corpus.ends is None:
        windows = TextWindows(corpus, 0, len(corpus), packing.block_size, packing.bos)
    else:
        spans = sequence_spans(
            corpus, np.arange(len(corpus.ends)), packing, Counter() if losses is None else losses
        )
        windows = SequenceWindows(corpus, spans, packing.block_size)
    return windows if len(windows) else None


def sequence_spans(
    corpus: Corpus, chosen: Int64s, packing: Packing, losses: Counter[str]
) -> list[list[Span]]:
    """Conversations are cut to the context and packed. Each line of words has windows of its own."""
    assert corpus.ends is not None and corpus.targets is not None
    starts = np.where(chosen > 0, corpus.ends[chosen - 1], 0)
    spans = list(zip(starts.tolist(), (corpus.ends[chosen] - starts - 1).tolist(), strict=True))
    block_size = packing.block_size
    if not corpus.is_chat:
        return [
            [(start + at, min(block_size, length - at))]
            for start, length in spans
            for at in range(0, length, block_size)
        ]
    size, kept = 2 if packing.as_pairs else 1, []
    for first in range(0, len(spans), size):
        whole = spans[first : first + size]
        cut = [_cut(span, corpus.targets, packing.max_length) for span in whole]
        has_replies = all(length for _, length in cut)
        if cut != whole:
            losses[CUT if has_replies else SKIPPED] += 1
        if has_replies:
            kept.append(cut)
    return kept if packing.as_pairs else pack([span for (span,) in kept], block_size)


def _cut(span: Span, is_target: np.ndarray, max_length: int) -> Span:
    """Up to its last target within `max_length`. Its length is 0 if it has none there."""
    start, length = span
    if length <= max_length:
        return span
    replies = np.flatnonzero(is_target[start + 1 :][:max_length])
    return start, int(replies[-1]) + 1 if len(replies) else 0


def _check_not_emptied(source: Source, copies: int, total: int) -> None:
    if copies >= 0.9 * total:
        raise SlmError(
            f"{copies / total:.0%} of {source} is also in the validation data, so little or nothing is left "
            "to train on. Give validation data of its own, or none to have a part held out."
        )
