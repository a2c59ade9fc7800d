"""A text cut into passages that are known by their content (content-defined chunking).

Where a passage starts depends only on the text there, not on its place in the corpus. So every copy of a
text is cut into the same passages with the same hashes, whatever its file is called.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slm_cli.data.corpus import BLOCK_TOKENS, Corpus
from slm_cli.data.windows import Int64s
from slm_cli.text.tokenizer import Ids

Hashes = NDArray[np.uint64]

_WHOLE_DOCUMENT = 4  # a document of up to this many typical passages stays in one piece
_WINDOW = 16  # so many tokens decide whether a long line is cut before them
_BASE = 0x9E3779B97F4A7C15  # of the polynomial hash; odd, so it has an inverse modulo 2**64


class Passages(NamedTuple):
    """Passages that lie side by side and cover a corpus."""

    bounds: Int64s  # where each starts, and then where the last ends
    hashes: Hashes

    @property
    def lengths(self) -> Int64s:
        return np.diff(self.bounds)

    def without_end(self) -> "Passages":
        """Of a text that goes on: its last passage is unfinished, and may even start elsewhere."""
        count = max(len(self.hashes) - 2, 0)
        return Passages(self.bounds[: count + 1], self.hashes[:count])

    def ranges(self, chosen: NDArray[np.bool_]) -> list[tuple[int, int]]:
        """The tokens of the chosen passages, with neighbours joined."""
        edges = self.bounds[np.flatnonzero(np.diff(chosen, prepend=False, append=False))].tolist()
        return list(zip(edges[::2], edges[1::2], strict=True))


class Chunker:
    """Cuts texts of one vocabulary into passages of about `length` tokens, at the ends of lines."""

    def __init__(self, corpus: Corpus, length: int) -> None:
        tokenizer = corpus.tokenizer
        self.length = length
        self._ends_line = np.array([b"\n" in tokenizer.token_bytes(token) for token in range(tokenizer.size)])
        separator = tokenizer.document_separator
        self._boundary = separator[0] if separator else None
        # A passage takes in the end token after it, and the BOS before it.
        self._boundary_width = 0 if separator and separator == tokenizer.document_start else 1
        self._powers = self._inverse_powers = np.empty(0, np.uint64)

    def passages(self, corpus: Corpus) -> Passages:
        return self._cut(corpus, by_line=False)

    def lines(self, corpus: Corpus) -> Passages:
        """Each line as a passage of its own."""
        return self._cut(corpus, by_line=True)

    def blocks(
        self, corpus: Corpus, by_line: bool, offset: int = 0, inside_document: bool = False
    ) -> Iterator[tuple[Passages, bool]]:
        """The passages from `offset` on, a block at a time, and whether the next starts inside a document.

        Only the last block depends on where the corpus ends.
        """
        while offset < len(corpus):
            ids = corpus.read(offset, offset + BLOCK_TOKENS)
            starts, hashes, opens_document = self._cut_block(ids, inside_document, by_line)
            used, inside_document = len(ids), True
            if offset + used < len(corpus) and len(starts) > 1:  # the last two may change with what follows
                kept = max(len(starts) - 2, 1)
                used, inside_document = int(starts[kept]), not opens_document[kept]
                starts, hashes = starts[:kept], hashes[:kept]
            yield Passages(offset + np.append(starts, used), hashes), inside_document
            offset += used

    def _cut(self, corpus: Corpus, by_line: bool) -> Passages:
        blocks = [passages for passages, _ in self.blocks(corpus, by_line)]
        bounds = np.concatenate([*(block.bounds[:-1] for block in blocks), [len(corpus)]]).astype(np.int64)
        return Passages(bounds, np.concatenate([np.empty(0, np.uint64), *(block.hashes for block in blocks)]))

    def _cut_block(
        self, ids: Ids, inside_document: bool, by_line: bool
    ) -> tuple[Int64s, Hashes, NDArray[np.bool_]]:
        """Where passages start, their hashes, and which of them open a document."""
        documents = self._document_starts(ids)
        terms = self._terms(ids)
        lines = self._with_long_lines_cut(self._line_starts(ids, documents), terms)
        opens_document = np.zeros(len(lines), bool)
        opens_document[np.searchsorted(lines, documents)] = True
        line_sums = np.add.reduceat(terms, lines)
        line_hashes = self._hashes(line_sums, lines)
        if by_line:
            return lines, line_hashes, opens_document

        is_long = np.diff(documents, append=len(ids)) > _WHOLE_DOCUMENT * self.length
        is_long[0] |= inside_document
        # A line starts a passage with probability (its length) / (a passage's). Its hash gives the draw.
        draws = (line_hashes % np.uint64(self.length)).astype(np.int64)
        is_cut = (draws < np.diff(lines, append=len(ids))) & is_long[np.cumsum(opens_document) - 1]
        firsts = np.flatnonzero(opens_document | is_cut)
        opens_document[0] = not inside_document
        hashes = self._hashes(np.add.reduceat(line_sums, firsts), lines[firsts])
        return lines[firsts], hashes, opens_document[firsts]

    def _document_starts(self, ids: Ids) -> Int64s:
        if self._boundary is None:
            return np.zeros(1, np.int64)
        found = np.flatnonzero(ids == self._boundary) + self._boundary_width
        return np.concatenate([[0], found[(found > 0) & (found < len(ids))]])

    def _line_starts(self, ids: Ids, documents: Int64s) -> Int64s:
        is_start = np.empty(len(ids), bool)
        is_start[1:] = self._ends_line.take(ids[:-1])
        if self._boundary_width:  # an end token stays with the line before it
            is_start[documents[1:] - 1] = False
        is_start[documents] = True
        return np.flatnonzero(is_start)

    def _with_long_lines_cut(self, starts: Int64s, terms: Hashes) -> Int64s:
        """Wherever a passage's length of a line is left, a rolling hash may cut it.

        Cuts at fixed distances would fall differently in a copy that starts a few words later.
        """
        spare = np.diff(starts, append=len(terms)) - max(self.length, _WINDOW)
        firsts, counts = starts[spare > 0] + 1, spare[spare > 0]
        if not len(firsts):
            return starts
        places = np.arange(counts.sum()) + np.repeat(firsts - (np.cumsum(counts) - counts), counts)
        totals = np.cumsum(terms)
        hashes = self._hashes(totals[places + _WINDOW - 1] - totals[places - 1], places)
        return np.union1d(starts, places[hashes % np.uint64(self.length) == 0])

    def _terms(self, ids: Ids) -> Hashes:
        """Each id × BASE ** position, modulo 2**64. The sums of neighbouring pieces add up."""
        if len(ids) > len(self._powers):
            self._powers = _powers(_BASE, len(ids))
            self._inverse_powers = _powers(pow(_BASE, -1, 2**64), len(ids))
        # The boundary counts as zero, so that the last document, which lacks it, equals its copies.
        zero = np.uint64(2**32 if self._boundary is None else self._boundary)
        terms = np.subtract(ids, zero, dtype=np.uint64, casting="unsafe")
        terms *= self._powers[: len(ids)]
        return terms

    def _hashes(self, sums: Hashes, starts: Int64s) -> Hashes:
        """Shift each sum to position 0, then mix its bits with SplitMix64's finaliser."""
        values = sums * self._inverse_powers[starts] + np.uint64(_BASE)
        values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        return values ^ (values >> np.uint64(31))


def _powers(base: int, count: int) -> Hashes:
    factors = np.full(count, base, np.uint64)
    factors[0] = 1
    return np.cumprod(factors)
