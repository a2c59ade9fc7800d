"""Training on a stream of text that is still being downloaded.

What is held out is drawn from the stream's start, and its first epoch is shuffled a group at a time. So a
draw depends only on the tokens up to the end of its group. These windows wait for that much, and are then
the very ones that the finished download would give: its speed changes no batch.
"""

import logging
import math
import shutil
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from slm_cli.data.background import BackgroundDownload
from slm_cli.data.corpus import BLOCK_TOKENS, TOKENS, Corpus, id_type, open_folder
from slm_cli.data.folders import has_enough
from slm_cli.data.held_out import TrainingFilter
from slm_cli.data.parts import Packing, training_windows
from slm_cli.data.sources import Source
from slm_cli.data.windows import STREAM_GROUP, Batch, Int64s, Windows, window_stride
from slm_cli.errors import SlmError
from slm_cli.numbers import short_bytes

log = logging.getLogger(__name__)

START_TOKENS = 1 << 25
"""A run starts once it has this much of a stream of text, and holds out a sample of it."""

_LEAST_START_GROUPS = 4
_POLL_SECONDS = 0.25


def start_tokens(block_size: int) -> int:
    return max(START_TOKENS, _LEAST_START_GROUPS * STREAM_GROUP * block_size)


def expected_tokens(corpus: Corpus) -> int | None:
    """About how many tokens the whole stream has, if the hub's files tell."""
    bookmark = corpus.bookmark
    if not (bookmark and bookmark.stream_size and bookmark.stream_size.rows):
        return None
    rows = bookmark.position.total_rows
    tokens = bookmark.sizes.get(TOKENS, 0) // id_type(corpus.tokenizer).itemsize
    if not tokens:  # the bookmark is still at the start. A row is a document, unless it is empty.
        rows, tokens = corpus.counts["documents"] + corpus.counts.get("empty", 0), len(corpus)
    return bookmark.stream_size.rows * tokens // rows


def can_grow(corpus: Corpus, needed: int) -> bool:
    """Whether a run may start on `corpus`, and fetch the rest of the `needed` tokens meanwhile.

    Its defaults depend on how often it repeats its data, so the stream must promise to cover the budget.
    Conversations are read whole, since the longest of them decides the memory that a step needs.
    """
    return not corpus.has_sequences and (expected_tokens(corpus) or 0) >= needed


class GrowingWindows(Windows):
    """Its length is that of the tokens asked for. The stream may turn out to give fewer."""

    def __init__(
        self, source: Source, corpus: Corpus, needed: int, text: TrainingFilter | None, packing: Packing
    ) -> None:
        assert corpus.folder
        self._source, self._corpus, self._folder = source, corpus, corpus.folder
        self._needed, self._text = needed, text
        self._block_size, self._bos = packing.block_size, packing.bos
        self._download = BackgroundDownload(
            corpus.folder, replace(source, commit=corpus.commit), corpus.tokenizer, needed
        )
        self._known: Windows | None = None
        self._known_draws: float = 0
        self._used = 0  # tokens of the stream
        self._lock = threading.Lock()  # the trainer reads its next batch in a thread
        self._has_checked_disk = self._has_waited = False
        stride = window_stride(self._block_size, self._bos)
        self._length = math.ceil((needed - 1) / stride)
        self.tokens = self._length * stride

    def __len__(self) -> int:
        return self._length

    def shuffled(self, seed: int, start: int, count: int) -> Int64s:
        return self._windows(start + count).shuffled(seed, start, count)

    def take(self, indices: Iterable[int]) -> Batch:
        """`indices` come from `shuffled`."""
        return self._windows(1).take(indices)

    def spread(self, most: int, among: int | None = None) -> Int64s:
        """This needs the whole download."""
        return self._windows(len(self)).spread(most, among)

    def wait_for(self, draws: int, stop: threading.Event) -> None:
        if not has_enough(self._corpus, self._needed):
            self._check_disk()
            self._download.keep_going()
        self._wait(draws, stop)

    def close(self) -> None:
        self._download.stop()

    def _windows(self, draws: int) -> Windows:
        self._wait(max(draws, 1), threading.Event())
        assert self._known
        return self._known

    def _wait(self, draws: int, stop: threading.Event) -> None:
        if draws <= self._known_draws:
            return
        with self._lock:
            has_retried = False
            while draws > self._known_draws:
                has_ended = self._download.has_ended  # first, so that its last save is then seen
                if self._extend(draws):
                    has_retried = False
                elif not has_ended:
                    self._download.keep_going()
                    if not self._has_waited:
                        log.info(
                            "Training waits for the download of %s whenever it catches up.", self._source
                        )
                        self._has_waited = True
                    if stop.wait(_POLL_SECONDS):
                        return
                elif has_retried:
                    raise SlmError(self._download.failure)
                else:
                    self._download.restart()
                    has_retried = True

    def _extend(self, draws: int) -> bool:
        """Make windows of more of the tokens that have arrived. Returns False if none have."""
        if self._used == len(self._corpus) and not has_enough(self._corpus, self._needed):
            with suppress(SlmError):  # the folder was deleted, and the download has to start again
                latest = open_folder(self._folder).corpus
                if latest.commit == self._corpus.commit and len(latest) >= len(self._corpus):
                    self._corpus = latest
        # The filter takes time, so it is given little more than these draws need.
        missing = math.ceil((draws - self._known_draws) / STREAM_GROUP) * STREAM_GROUP * self._block_size
        corpus = self._corpus.head(min(self._used + missing + BLOCK_TOKENS, self._needed))
        is_final = has_enough(corpus, self._needed)
        if len(corpus) <= self._used and not is_final:
            return False
        self._used = len(corpus)
        text = self._text.apply(corpus, is_final) if self._text else corpus
        if is_final or len(text) > STREAM_GROUP * self._block_size:
            self._known = training_windows(
                self._source, text, corpus.is_complete, self._block_size, self._bos
            )
            self._known_draws = math.inf if is_final else len(self._known)
        return True

    def _check_disk(self) -> None:
        """A disk that the download fills would cost the run its next save."""
        if self._has_checked_disk:
            return
        self._has_checked_disk = True
        wanted = (self._needed - len(self._corpus)) * id_type(self._corpus.tokenizer).itemsize
        if wanted > (free := shutil.disk_usage(self._folder).free):
            raise SlmError(
                f"The tokens of {self._source} need another {short_bytes(wanted)} in {self._folder.parent}, "
                f"which has {short_bytes(free)} free. Make room (see `slm cache`), set SLM_CACHE to a folder "
                "on a larger disk, or lower the budget."
            )
