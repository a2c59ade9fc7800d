"""The one place that reads users' files: as text, lines, or JSONL, CSV and Parquet rows."""

import bz2
import csv
import gzip
import io
import json
import logging
import lzma
import shutil
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from slm_cli.errors import SlmError, UsageError
from slm_cli.files import user_path

log = logging.getLogger(__name__)

Row = dict[str, Any]

MAX_ROW_CHARS = 50 * 10**6
MAX_JSON_ARRAY_CHARS = 200 * 10**6
_BLOCK_CHARS = 1 << 18
_TITLE_LINES = 10  # how far down a CSV header may stand
_UNPACKERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def ending(path: Path) -> str:
    """`.jsonl` for DATA.JSONL.GZ."""
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix in (*_UNPACKERS, ".gzip") else suffix


def field_name(name: object) -> str:
    """Column names match whatever their case and padding."""
    return str(name).strip().lower()


def check_encoding(encoding: str) -> str:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise UsageError(
            f"Unknown encoding {encoding!r}. Give one such as utf-8, utf-16 or cp1252."
        ) from None
    return encoding


class InputFile:
    """A file, perhaps compressed. As text it loses its byte-order mark, and every line ends in \\n."""

    def __init__(self, path: Path, encoding: str = "utf-8") -> None:
        self.path, self.encoding = user_path(path), check_encoding(encoding)
        self.unit = "line"
        """What the numbers given with rows count."""
        self._raw: IO[bytes] | None = None

    @property
    def position(self) -> int:
        """How many of the bytes on disk have been read."""
        return self._raw.tell() if self._raw and not self._raw.closed and self._raw.seekable() else 0

    def blocks(self) -> Iterator[str]:
        with self._text() as text:
            yield self._checked_start(text.read(_BLOCK_CHARS))
            yield from iter(lambda: text.read(_BLOCK_CHARS), "")

    def lines(self, first_limit: int = MAX_ROW_CHARS) -> Iterator[tuple[int, str]]:
        with self._text() as text:
            limit, number = first_limit, 1
            line = self._checked_start(text.readline(limit + 2))
            while line:
                if len(line) > limit:
                    raise SlmError(
                        f"{self.path}, line {number}, is over the limit of {limit:,} characters. "
                        "Split it into rows, or save it as a .txt file, which may be of any size."
                    )
                yield number, line
                limit, number = MAX_ROW_CHARS, number + 1
                line = text.readline(limit + 1)

    def json_rows(self, lines: Iterator[tuple[int, str]] | None = None) -> Iterator[tuple[int, Row]]:
        """`lines` is for a caller that has begun to read a file, such as a pipe, that opens only once."""
        lines = lines or self.lines(MAX_JSON_ARRAY_CHARS if ending(self.path) == ".json" else MAX_ROW_CHARS)
        is_first = True
        for number, line in lines:
            line = line.removeprefix("\ufeff")  # where files with a byte-order mark were concatenated
            if not line or line.isspace():
                continue
            if is_first and line.lstrip().startswith("["):
                yield from self._json_array(number, line, lines)
            else:
                yield number, self._object(number, self._parse(number, line))
            is_first = False

    def csv_rows(self, wanted: Collection[str]) -> Iterator[tuple[int, Row]]:
        """The header is the first line below any titles, whatever its delimiter. It has a `wanted` name."""
        lines = (line for _, line in self.lines())
        top = list(islice(lines, _TITLE_LINES))
        if not "".join(top).strip():
            return
        csv.field_size_limit(MAX_ROW_CHARS)
        skipped, delimiter = self._find_header(top, wanted)
        if skipped:
            log.info("%s: taking line %d as the header.", self.path, skipped + 1)
        spaced = top[skipped].count(delimiter + " ") == top[skipped].count(delimiter) > 0  # id, text
        table = chain(top[skipped:], lines)
        reader = csv.reader(table, delimiter=delimiter, skipinitialspace=spaced, strict=True)
        number = skipped + 1
        try:
            names = next(reader)
            header = [field_name(name) for name in names]
            if doubled := [name for name in wanted if header.count(name) > 1]:
                raise SlmError(f"{self.path} has two columns named {doubled[0]!r}. Rename one.")
            needed = max(index for index, name in enumerate(header) if name in wanted) + 1
            number = skipped + reader.line_num + 1
            for cells in reader:
                if any(cells[len(header) :]) or (len(cells) < needed and "".join(cells).strip()):
                    raise csv.Error(f"it has {len(cells)} cells under {len(header)} columns")
                if cells != names:  # files that were concatenated repeat their header
                    yield number, dict(zip(header, cells + [""] * len(header), strict=False))
                number = skipped + reader.line_num + 1
        except (csv.Error, ValueError) as error:
            raise SlmError(
                f"{self.path}, line {number}, is not valid CSV ({error}). "
                f'Put text that holds {delimiter!r} or a line break in quotes, and write " as "".'
            ) from error

    def parquet_rows(self, choose: Callable[[list[str]], list[str]]) -> Iterator[tuple[int, Row]]:
        """Only the columns that `choose` picks from their names are read."""
        import pyarrow as pa
        from pyarrow.parquet import ParquetFile

        self.unit = "row"
        with self._binary() as file, ExitStack() as stack:
            if file is not self._raw:  # Parquet is read from its end, and archives cannot seek
                shutil.copyfileobj(file, unpacked := stack.enter_context(tempfile.TemporaryFile()))
                file = unpacked
            try:
                table = ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                batches = table.iter_batches(256, columns=choose(table.schema_arrow.names), use_threads=False)
                yield from enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1)
            except (pa.ArrowException, UnicodeError) as error:
                raise SlmError(
                    f"{self.path} is not valid Parquet ({error}). Fetch or export it again."
                ) from error

    @contextmanager
    def _binary(self) -> Iterator[IO[bytes]]:
        unpack = _UNPACKERS.get(self.path.suffix.lower())
        try:
            with self.path.open("rb") as self._raw:
                yield unpack(self._raw) if unpack else self._raw
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            cause = getattr(error, "strerror", None) or error
            raise SlmError(
                f"Cannot read {self.path} ({cause}). Check the path, or fetch it again."
            ) from error

    @contextmanager
    def _text(self) -> Iterator[IO[str]]:
        try:
            with self._binary() as file, io.TextIOWrapper(file, self.encoding) as text:
                yield text
        except UnicodeError as error:
            raise self._not_text(getattr(error, "reason", str(error))) from error

    def _checked_start(self, text: str) -> str:
        start = text[:1024]
        if start.count("\0") > len(start) // 16:  # UTF-16 without its mark passes for UTF-8
            raise self._not_text("it holds zero bytes")
        return text.removeprefix("\ufeff")

    def _not_text(self, cause: str) -> SlmError:
        return SlmError(
            f"{self.path} is not {self.encoding} text ({cause}). Save it as UTF-8, or name its encoding, "
            "such as utf-16 or cp1252, with --encoding (data.encoding in a recipe)."
        )

    def _json_array(
        self, start: int, first: str, rest: Iterator[tuple[int, str]]
    ) -> Iterator[tuple[int, Row]]:
        text = io.StringIO()
        for _, line in chain([(start, first)], rest):
            if text.tell() + len(line) > MAX_JSON_ARRAY_CHARS:
                raise SlmError(
                    f"{self.path} is a JSON array over the limit of {MAX_JSON_ARRAY_CHARS:,} characters. "
                    "Save it as JSONL, one object on each line."
                )
            text.write(line)
        self.unit = "row"
        for number, value in enumerate(self._parse(start, text.getvalue()), 1):
            yield number, self._object(number, value)

    def _parse(self, number: int, text: str) -> Any:
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            number += text.rstrip().count("\n", 0, getattr(error, "pos", 0))
            raise SlmError(
                f"{self.path}, line {number}, is not valid JSON ({getattr(error, 'msg', error)}). "
                "Mend or remove it. Each line should hold one object."
            ) from error

    def _object(self, number: int, value: Any) -> Row:
        if not isinstance(value, dict):
            raise SlmError(
                f"{self.path}, {self.unit} {number}, holds {json.dumps(value)[:40]}, which is not an object. "
                'Write each row as {"field": value}.'
            )
        return value

    def _find_header(self, top: list[str], wanted: Collection[str]) -> tuple[int, str]:
        delimiters = "\t,;|" if ending(self.path) == ".tsv" else ",;\t|"
        for skipped, line in enumerate(top):
            for delimiter in delimiters:
                names = _cells(line, delimiter)
                if any(field_name(name) in wanted for name in names) and all(
                    _is_title(above, names, delimiters) for above in top[:skipped]
                ):
                    return skipped, delimiter
        raise SlmError(
            f"{self.path} has no column {next(iter(wanted))!r}. Its header is: {top[0].strip()[:200]}. "
            "Name the column with --text-field (data.text_field in a recipe)."
        )


def _cells(line: str, delimiter: str) -> list[str]:
    """Those that are not empty: a spreadsheet pads its title to the table's width."""
    return list(filter(None, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])))


def _is_title(line: str, header: list[str], delimiters: str) -> bool:
    """A line as wide as the header is the real header, and what looked like one is a row that says "text"."""
    return line.startswith(("#", "sep=")) or all(len(_cells(line, mark)) < len(header) for mark in delimiters)
