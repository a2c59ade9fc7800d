"""What a version-1 run held out. Frozen: only the resume of such a run comes here.

That was the end of a text, the start of a stream, or conversations drawn by their number.
"""

from collections import Counter

import numpy as np

from slm_cli.data.corpus import Corpus
from slm_cli.data.encoding import SEQUENCE_GROUP
from slm_cli.data.parts import Packing, Part, sequence_part, sequence_spans, training_windows
from slm_cli.data.sources import Source
from slm_cli.data.windows import STREAM_GROUP, SequenceWindows, TextWindows, permute

_MAX_TOKENS = 1 << 20
_MAX_SEQUENCES = 500


def split(
    source: Source,
    corpus: Corpus,
    val_source: Source | None,
    given: Corpus | None,
    fraction: float | None,
    block_size: int,
) -> Part:
    """`given` holds the tokens of `val_source`, or of the source's own val.bin."""
    split_corpus = _split_sequences if corpus.has_sequences else _split_text
    if given is None:
        return split_corpus(source, corpus, fraction, block_size)
    part = split_corpus(source, corpus, 0, block_size)
    if given.has_sequences:
        val = _split_sequences(val_source or source, given, 0, block_size).train
    else:
        given = given.head(_MAX_TOKENS) if val_source and val_source.is_stream else given
        val = TextWindows(given, 0, len(given), block_size)
    return part._replace(val=val, held_out=given)


def _split_text(source: Source, corpus: Corpus, fraction: float | None, block_size: int) -> Part:
    total, window = len(corpus), block_size + 1
    base = min(total, STREAM_GROUP * block_size) if source.is_stream else total
    if fraction is not None:
        held = round(base * fraction)
    elif source.is_stream:
        held = base // 10
    else:
        held = min(max(total // 50, min(total // 10, 8 * window)), max(_MAX_TOKENS, window))
    if source.is_stream:
        held_out, rest = corpus.select([(0, held)]), corpus.select([(held, total)])
    else:
        rest, held_out = corpus.select([(0, total - held)]), corpus.select([(total - held, total)])
    train = training_windows(source, rest, corpus.is_complete, block_size)
    if held < 2:
        return Part(train, None, None, [])
    return Part(train, TextWindows(held_out, 0, held, block_size), held_out, [])


def _split_sequences(source: Source, corpus: Corpus, fraction: float | None, block_size: int) -> Part:
    assert corpus.ends is not None
    count = len(corpus.ends)
    base = min(count, SEQUENCE_GROUP) if source.is_stream else count
    if fraction is None:
        held = min(base // 10, _MAX_SEQUENCES)
    else:
        held = min(max(round(base * fraction), 1), base - 1) if fraction else 0
    is_held = np.zeros(count, bool)
    is_held[permute(np.arange(held), base, "held out")] = True
    packing = Packing(block_size, block_size)
    part = sequence_part(source, corpus, np.flatnonzero(~is_held), None, 0, packing)
    chosen = np.flatnonzero(is_held)
    val = SequenceWindows(corpus, sequence_spans(corpus, chosen, packing, Counter()), block_size)
    return part._replace(val=val, held_out=corpus.pick(chosen.tolist())) if len(val) else part
