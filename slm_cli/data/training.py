"""What a run trains and validates on."""

from collections import Counter
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from slm_cli.data.corpus import Corpus
from slm_cli.data.encoding import SEQUENCE_GROUP
from slm_cli.data.prepare import prepare
from slm_cli.data.sources import Source, hash_values
from slm_cli.data.windows import Batch, Int64s, SequenceWindows, Span, TextWindows, Windows, pack, permute
from slm_cli.errors import SlmError, UsageError
from slm_cli.numbers import short_count
from slm_cli.progress import Progress, silent
from slm_cli.text.tokenizer import Tokenizer

__all__ = ["Batch", "TrainingData", "Windows", "training_data"]

STREAM_GROUP = 2048
"""A stream of text is read and shuffled in groups of this many windows."""

_MAX_HELD_OUT_TOKENS = 1 << 20
_MAX_HELD_OUT_SEQUENCES = 500
_TOO_LITTLE = "Give more data or lower model.block_size"


@dataclass(frozen=True)
class TrainingData:
    train: Windows
    val: Windows
    digest: str
    """Changes with the data and its split, but not when more of a stream is read."""
    tokenizer: Tokenizer
    """For conversations, with the chat template that was used."""
    is_chat: bool
    summary: str
    version: int


def training_data(
    source: Source,
    tokenizer: Tokenizer,
    block_size: int,
    *,
    val_source: Source | None = None,
    val_fraction: float | None = None,
    max_tokens: int | None = None,
    progress: Progress = silent,
) -> TrainingData:
    """`max_tokens` is the run's budget: a stream is read no further, but files are always read whole.

    Without `val_source`, `val_fraction` of the data is held out: None picks a size, and 0 validates on
    the training data. Of a stream, that is a fraction of its first group.
    """
    if val_fraction is not None and not 0 <= val_fraction < 1:
        raise UsageError(f"data.val_fraction must be at least 0 and below 1, not {val_fraction}.")
    group = STREAM_GROUP * block_size
    needed = (-(-max_tokens // group) + 1) * group + 1 if max_tokens and source.is_stream else None
    corpus = prepare(source, tokenizer, max_tokens=needed, progress=progress)
    val_corpus = corpus.held_out
    if val_source:
        needed = _MAX_HELD_OUT_TOKENS if val_source.is_stream else None
        val_corpus = prepare(val_source, tokenizer, max_tokens=needed, progress=progress)
        val_corpus = val_corpus.held_out or val_corpus
        if val_corpus.is_chat != corpus.is_chat:
            raise SlmError(f"Only one of {source} and {val_source} holds conversations. Give two of a kind.")

    split = _split_sequences if corpus.has_sequences else _split_text
    train, val, remarks = split(source, corpus, block_size, 0 if val_corpus else val_fraction)
    if val_corpus:
        origin = val_source or source
        if origin.is_stream and not val_corpus.has_sequences:  # the cache may hold more than was asked for
            val = _text_windows(origin, val_corpus, 0, min(len(val_corpus), _MAX_HELD_OUT_TOKENS), block_size)
        else:
            val = split(origin, val_corpus, block_size, 0)[0]

    if val is train:
        remarks.append("validating on the training data")
    else:
        remarks.append(f"{short_count(val.tokens)} tokens held out")
    # A stream is known by its first draws, which stay as they are however far it is read.
    identity = _first_draws(train) if source.is_stream else (corpus.digest, train.tokens)
    val_identity = None if val is train else (val.tokens, _first_draws(val))
    digest = hash_values(tokenizer.digest, block_size, identity, val_identity)
    summary = "; ".join([corpus.summary, *remarks])
    return TrainingData(train, val, digest, corpus.tokenizer, corpus.is_chat, summary, source.version)


def _first_draws(windows: Windows) -> str:
    return hash_values(windows.take(windows.shuffled(0, 0, min(len(windows), 16))).inputs.tolist())


def _split_text(
    source: Source, corpus: Corpus, block_size: int, fraction: float | None
) -> tuple[Windows, Windows, list[str]]:
    """Hold out the end of files, and the start of a stream."""
    total, window, group = len(corpus), block_size + 1, STREAM_GROUP * block_size
    base = min(total, group) if source.is_stream else total
    if fraction is not None:
        held = round(base * fraction)
    elif source.is_stream:
        held = base // 10
    else:  # 2%, or up to 10% if that is what makes eight windows
        held = min(max(total // 50, min(total // 10, 8 * window)), max(_MAX_HELD_OUT_TOKENS, window))
    if fraction != 0 and held < window:
        raise SlmError(
            f"{source} has too little text: found {total:,} tokens, of which {held:,} would be held out, "
            f"and a window needs {window:,}, so {round(window / (fraction or 0.1)):,} are needed in all. "
            f"{_TOO_LITTLE}, or set data.val_fraction=0 to validate on the training data."
        )
    if source.is_stream:
        stop = total if corpus.is_complete else held + (total - held - 1) // group * group + 1
        train = _text_windows(source, corpus, held, stop, block_size)
        train.group_ends = [*range(STREAM_GROUP, len(train), STREAM_GROUP), len(train)]
        return train, TextWindows(corpus, 0, held, block_size) if held else train, []
    train = _text_windows(source, corpus, 0, total - held, block_size)
    return train, TextWindows(corpus, total - held, total, block_size) if held else train, []


def _text_windows(source: Source, corpus: Corpus, start: int, stop: int, block_size: int) -> Windows:
    if stop - start <= block_size:
        raise SlmError(
            f"{source} has too little text: found {stop - start:,} tokens where one window needs "
            f"{block_size + 1:,}. {_TOO_LITTLE}."
        )
    return TextWindows(corpus, start, stop, block_size)


def _split_sequences(
    source: Source, corpus: Corpus, block_size: int, fraction: float | None
) -> tuple[Windows, Windows, list[str]]:
    """Hold out whole conversations or lines, drawn at random, since files are often sorted by topic."""
    assert corpus.ends is not None
    count = len(corpus.ends)
    base = min(count, SEQUENCE_GROUP) if source.is_stream else count
    if fraction is None:
        held = min(base // 10, _MAX_HELD_OUT_SEQUENCES)
    else:
        held = min(max(round(base * fraction), 1), base - 1) if fraction else 0
    is_held = np.zeros(count, bool)
    is_held[permute(np.arange(held), base, "held out")] = True

    losses: Counter[str] = Counter()
    groups = [
        _windows(corpus, start + np.flatnonzero(~is_held[start : start + SEQUENCE_GROUP]), block_size, losses)
        for start in range(0, count, SEQUENCE_GROUP)
    ]
    train = SequenceWindows(corpus, [window for group in groups for window in group], block_size)
    val = SequenceWindows(corpus, _windows(corpus, np.flatnonzero(is_held), block_size, losses), block_size)
    if not len(train):
        cause = f"no reply starts within {block_size:,} tokens. Raise model.block_size or shorten the rows"
        raise SlmError(
            f"In {source}, {cause if corpus.is_chat else 'no line has two words. Give other data'}."
        )
    if source.is_stream:
        train.group_ends = list(accumulate(map(len, groups)))
    return train, val if len(val) else train, [f"{n:,} {what}" for what, n in losses.items() if n]


def _windows(corpus: Corpus, chosen: Int64s, block_size: int, losses: Counter[str]) -> list[list[Span]]:
    """Conversations are cut to the context and packed. Each line of words has windows of its own."""
    assert corpus.ends is not None and corpus.targets is not None
    starts = np.where(chosen > 0, corpus.ends[chosen - 1], 0)
    spans = list(zip(starts.tolist(), (corpus.ends[chosen] - starts - 1).tolist(), strict=True))
    if not corpus.is_chat:
        return [
            [(start + at, min(block_size, length - at))]
            for start, length in spans
            for at in range(0, length, block_size)
        ]
    kept = []
    for start, length in spans:
        if length > block_size:
            replies = np.flatnonzero(corpus.targets[start + 1 :][:block_size])
            losses[
                "cut to the context" if len(replies) else "skipped with the whole reply past the context"
            ] += 1
            length = int(replies[-1]) + 1 if len(replies) else 0
        if length:
            kept.append((start, length))
    return pack(kept, block_size)
