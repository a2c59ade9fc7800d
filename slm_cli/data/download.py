"""A hub dataset to a prepared folder, in such a way that the work is never lost.

The arrays only grow. Every so often they are flushed and the manifest is replaced, which then vouches for
their first so many bytes and holds a `Bookmark`. So the folder is valid at every instant: others may read
it while it grows, and a writer that was stopped in any way goes on from the bookmark.
"""

import logging
import os
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from slm_cli.data.corpus import BLOCK_TOKENS, TOKENS, Bookmark, Corpus, open_folder
from slm_cli.data.documents import open_reader
from slm_cli.data.encoding import ArrayWriter
from slm_cli.data.folders import (
    check_not_empty,
    finish_folder,
    has_enough,
    holds_prepared_data,
    remove_prepared_data,
)
from slm_cli.data.listing import MANIFEST
from slm_cli.data.rows import Row
from slm_cli.data.sources import Source
from slm_cli.data.streams import Batches, Position, Stream, StreamError, open_stream
from slm_cli.errors import SlmError
from slm_cli.numbers import short_count
from slm_cli.progress import Progress
from slm_cli.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

UNFINISHED = ".slm-download"
"""Ends the name of a folder until its first download has all that was asked for."""

_SEGMENT_SECONDS = 1.0
_WORK_PER_SAVE = 10  # a save hashes the whole folder, so it waits this many times as long as the last took


def unfinished_folder(folder: Path) -> Path:
    return folder.with_name(folder.name + UNFINISHED)


def find_download(folder: Path, key: str, *, verify: bool = False) -> Corpus | None:
    """What there is of this data in `folder`, or else in its unfinished folder."""
    for place in (folder, unfinished_folder(folder)):
        with suppress(SlmError):
            found = open_folder(place, verify=verify)
            if found.key == key and found.corpus.bookmark:
                return found.corpus
    return None


def download(
    folder: Path, key: str, source: Source, tokenizer: Tokenizer, max_tokens: int | None, progress: Progress
) -> None:
    """Bring `folder` to `max_tokens`, or to the end of the stream. The caller must be its only writer."""
    draft = unfinished_folder(folder)
    holds_prepared_data(folder)  # refuses a folder of other files before any work is done
    earlier = find_download(folder, key, verify=True)
    target = folder if earlier and earlier.folder == folder else draft
    if not (earlier and has_enough(earlier, max_tokens)):
        commit = earlier.commit if earlier else source.commit
        with open_stream(str(source), commit) as stream:
            if earlier:
                log.info("Going on from the %s tokens of %s.", short_count(len(earlier)), source)
            else:
                remove_prepared_data(draft)
            try:
                target.mkdir(parents=True, exist_ok=True)
                _Download(target, key, source, tokenizer, max_tokens, stream, earlier, progress).run()
            except OSError as error:
                raise SlmError(
                    f"Cannot write {target} ({error.strerror or error}). Check free space and permissions, "
                    "and run the command again to go on."
                ) from error
            finally:
                if not (target / MANIFEST).exists():
                    shutil.rmtree(target, ignore_errors=True)
    if target == draft:
        remove_prepared_data(folder)
        draft.rename(folder)


class _Download:
    """Reads a segment of rows, writes all their tokens, and only then moves the bookmark."""

    def __init__(
        self,
        folder: Path,
        key: str,
        source: Source,
        tokenizer: Tokenizer,
        max_tokens: int | None,
        stream: Stream,
        earlier: Corpus | None,
        progress: Progress,
    ) -> None:
        self._folder, self._key, self._stream, self._max_tokens = folder, key, stream, max_tokens
        self._reader = open_reader(source)
        self._saved_tokens = len(earlier) if earlier else 0
        if earlier and earlier.bookmark:
            self._bookmark, self._reader.is_chat = earlier.bookmark, earlier.is_chat
            self._reader.counts = Counter(earlier.bookmark.counts)
        else:
            self._bookmark = Bookmark(stream.commit, None, Position(), {}, {})
        self._bookmark = self._bookmark._replace(stream_size=self._bookmark.stream_size or stream.size())
        # After a cut at max_tokens, the bookmark lies before the saved end. The same bytes are written again.
        self._writer = ArrayWriter(
            folder, self._reader, tokenizer, max_tokens, progress, dict(self._bookmark.sizes)
        )
        self._position = self._bookmark.position
        self._failure: StreamError | None = None
        self._next_save = 0.0

    def run(self) -> None:
        reader, source = self._reader, self._reader.source
        try:
            is_complete = self._write_segments()
        except (KeyboardInterrupt, StreamError) as error:
            self._save_at_bookmark()
            saved = self._saved_tokens
            kept = f"The {short_count(saved)} tokens so far are kept. " if saved else ""
            if isinstance(error, StreamError):
                raise StreamError(f"{error} {kept}Check the network and run the command again.") from error
            if kept:
                log.info("%sThe same command goes on from there.", kept)
            raise
        check_not_empty(self._folder, reader)
        self._save(self._writer.sizes, reader.counts, is_last=True, is_complete=is_complete)
        reader.rows.report_unread(source)

    def _write_segments(self) -> bool:
        """Returns whether the stream ended before `max_tokens`."""
        with closing(self._stream.batches(self._position, self._reader.choose_columns)) as batches:
            while not self._stream.has_ended(self._position):
                if not self._writer.write(self._reader.read(self._segment(batches))):
                    return False
                self._bookmark = self._bookmark._replace(
                    position=self._position, sizes=dict(self._writer.sizes), counts=dict(self._reader.counts)
                )
                if self._failure:
                    raise self._failure
                if time.monotonic() >= self._next_save and not self._stream.has_ended(self._position):
                    self._save_at_bookmark()
        return True

    def _segment(self, batches: Batches) -> Iterator[tuple[int, Row]]:
        """The numbered rows of about a second, of one shard, or up to a failure."""
        deadline = time.monotonic() + _SEGMENT_SECONDS
        try:
            for after, rows in batches:
                yield from enumerate(rows, self._position.total_rows + 1)
                self._position = after
                if not rows or time.monotonic() >= deadline:
                    return
        except StreamError as error:  # it waits until the rows before it are written
            self._failure = error

    def _save_at_bookmark(self) -> None:
        if self._writer.tokens_in(self._bookmark.sizes) > self._saved_tokens:
            self._save(self._bookmark.sizes, self._bookmark.counts, is_last=False, is_complete=False)

    def _save(self, sizes: dict[str, int], counts: dict[str, int], is_last: bool, is_complete: bool) -> None:
        started, tokens = time.monotonic(), self._writer.tokens_in(sizes)
        assert sizes[TOKENS] and tokens >= self._saved_tokens  # readers have mapped that much
        for name, size in sizes.items():
            with (self._folder / name).open("r+b") as file:
                if os.fstat(file.fileno()).st_size > size:
                    file.truncate(size)
                os.fsync(file.fileno())
        finish_folder(
            self._folder,
            self._reader,
            self._writer.tokenizer,
            counts,
            refuses_unknown=is_last or tokens > BLOCK_TOKENS,  # the first few rows may be untypical
            key=self._key,
            max_tokens=self._max_tokens,
            is_complete=is_complete,
            bookmark=self._bookmark,
        )
        self._saved_tokens = tokens
        self._next_save = time.monotonic() + _WORK_PER_SAVE * (time.monotonic() - started)
