"""A source as a sequence of documents or conversations."""

import logging
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from itertools import chain, groupby

from slm_cli.data.examples import Example
from slm_cli.data.json_rows import json_rows
from slm_cli.data.messages import BadRow
from slm_cli.data.records import RowReader, header_names
from slm_cli.data.rows import FORMATS, FileFormat, InputFile, Row, ending
from slm_cli.data.sources import Source
from slm_cli.data.streams import stream_rows
from slm_cli.data.tables import MissingColumn, csv_rows, parquet_rows
from slm_cli.errors import SlmError
from slm_cli.text.chat import Chat
from slm_cli.text.replies import MAX_HISTORY
from slm_cli.text.tokenizer import END_OF_TEXT, PIECE

log = logging.getLogger(__name__)

REMARKS = {
    "separators": "split at {:,} literal <|endoftext|>",
    "empty": "{:,} empty skipped",
    "no_reply": "{:,} without a reply skipped",
    "no_prompt": "{:,} without a prompt skipped",
    "tied": "{:,} with the same reply on both sides skipped",
    "not_one_sequence": "{:,} skipped, whose replies the chat template cannot hold in one sequence",
    "undesirable": "{:,} labelled false skipped",
    "several_sequences": "{:,} split into several sequences to match the prompts of chat",
    "shortened": f"{{:,}} so long that late replies see at most {MAX_HISTORY} messages",
}
"""What a summary says of each count that a reader may keep."""

Document = str | Iterator[str]
"""A short text, or a long one in blocks, which must be used up before the next is asked for."""


class Reader:
    """One pass over a source. `counts` holds the `documents`, and the keys of REMARKS."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.counts: Counter[str] = Counter()
        self.rows = RowReader(source.text_field)
        self.is_chat: bool | None = None
        self._file: InputFile | None = None
        self.has_noted_format = False
        self._number = self._finished_bytes = 0

    @property
    def position(self) -> int:
        """Bytes read, of `source.size`."""
        return self._finished_bytes + (self._file.position if self._file else 0)

    @property
    def where(self) -> str:
        name, unit = (self._file.path, self._file.unit) if self._file else (self.source, "row")
        return f"{name}, {unit} {self._number}" if self._number else str(name)

    def read(self, rows: Iterable[tuple[int, Row]] | None = None) -> Generator[Document | Chat, None, None]:
        """The whole source or, of a stream, only these numbered `rows`."""
        try:
            if self.source.is_stream:
                yield from self._from_rows(rows or stream_rows(str(self.source), self.choose_columns))
            for path in self.source.files:
                self._file, self._number = self.source.open(path), 0
                yield from self._from_file(self._file)
                self._finished_bytes += path.stat().st_size
        except BadRow as error:
            raise SlmError(f"{self.where}: {error}") from None
        except MissingColumn as error:
            raise SlmError(
                f"{error} Name the column with --text-field (data.text_field in a recipe)."
            ) from None

    def _format(self, file: InputFile) -> FileFormat:
        if file.format != "text" and ending(file.path) not in FORMATS and not self.has_noted_format:
            self.has_noted_format = True
            log.info(
                "Reading %s as %s rows. To read it as plain text, give it another ending, such as .log.",
                file.path,
                file.format.upper(),
            )
        return file.format

    def _csv_rows(self, file: InputFile) -> Iterator[tuple[int, Row]]:
        return csv_rows(file, header_names(self.source.text_field))

    def _record(self, row: Row) -> str | Chat:
        is_arrow = self._file is None or self._file.format == "parquet"
        try:
            return self.rows.record(row, is_padded=is_arrow)
        except RecursionError:
            raise BadRow("the row is nested too deeply. Mend or remove it.") from None

    def _from_file(self, file: InputFile) -> Iterator[Document | Chat]:
        match self._format(file):
            case "json":
                return self._from_rows(json_rows(file))
            case "csv":
                return self._from_rows(self._csv_rows(file))
            case "parquet":
                return self._from_rows(parquet_rows(file, self.choose_columns))
            case "text":
                return self._from_text(file.blocks())

    def _from_rows(self, rows: Iterable[tuple[int, Row]]) -> Iterator[Document | Chat]:
        for self._number, row in rows:
            value = self._record(row)
            if not isinstance(value, str):
                self._expect(is_chat=True)
                if isinstance(value, Example) and not value.is_desirable:
                    self.counts["undesirable"] += 1
                elif isinstance(value, Example) and not value.has_prompt:
                    self.counts["no_prompt"] += 1
                else:
                    yield value
            elif self.is_chat is False and len(value) < PIECE and value.strip() and END_OF_TEXT not in value:
                yield value  # the usual row needs no splitting
            else:
                yield from self._from_text([value])

    def choose_columns(self, names: list[str]) -> list[str]:
        return self.rows.columns(names)

    def _from_text(self, blocks: Iterable[str]) -> Iterator[Document]:
        found = False
        for is_separator, group in groupby(self._cut_at_separators(blocks), lambda text: text is None):
            if is_separator:
                continue
            rest, head = filter(None, group), ""
            for block in rest:
                head += block
                if len(head) >= PIECE:
                    break
            if len(head) >= PIECE or head.strip():
                self._expect(is_chat=False)
                found = True
                yield head if len(head) < PIECE else chain([head], rest)
        self.counts["empty"] += not found

    def _cut_at_separators(self, blocks: Iterable[str]) -> Iterator[str | None]:
        """The blocks' text, with None for each literal <|endoftext|>."""
        held = ""
        for block in blocks:
            *ended, held = (held + block).split(END_OF_TEXT)
            for text in ended:
                self.counts["separators"] += 1
                yield from (text, None)
            if len(held) > PIECE:  # the last few characters may begin a separator
                yield held[: -len(END_OF_TEXT)]
                held = held[-len(END_OF_TEXT) :]
        yield held

    def _expect(self, is_chat: bool) -> None:
        if self.is_chat not in (None, is_chat):
            raise BadRow("the source mixes conversations and plain text. Keep them in separate sources.")
        self.is_chat = is_chat


def open_reader(source: Source) -> Reader:
    if source.version == 1:
        from slm_cli.data.version1.reading import Version1Reader

        return Version1Reader(source)
    return Reader(source)
