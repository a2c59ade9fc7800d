"""The rows of tables: CSV, TSV and Parquet."""

import importlib.util
import logging
import re
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from types import ModuleType
from typing import IO

from slm_cli.data.json_rows import json_rows
from slm_cli.data.rows import MAX_ROW_CHARS, InputFile, Row, ending, field_name
from slm_cli.errors import SlmError

log = logging.getLogger(__name__)

_TITLE_LINES = 10  # how far down a header may stand
# A writer that quotes does so for every cell with a quote in it, and doubles those quotes.
_WRITTEN_CELL = r'(?:"[^"]*+(?:""[^"]*+)*+"|[^"\t\n]*+)'
_WRITTEN_ROW = re.compile(rf"{_WRITTEN_CELL}(?:\t{_WRITTEN_CELL})*+\n?")
_NEEDS_QUOTES = re.compile(r'[",;\t\n]|^\s|\s$')


def _private_csv() -> ModuleType:
    """Another instance of the csv module's parser, whose limit on a cell is not the whole process's."""
    spec = importlib.util.find_spec("_csv")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(MAX_ROW_CHARS)
    return module


csv = _private_csv()


class MissingColumn(SlmError):
    """A table has none of the wanted columns. The caller adds the next step."""


def all_rows(file: InputFile, wanted: Collection[str]) -> Iterator[tuple[int, Row]]:
    """The rows that are not blank, of a table with a `wanted` column or else of JSON."""
    if file.format == "parquet":
        rows = parquet_rows(file, lambda names: names)
    else:
        rows = csv_rows(file, wanted) if file.format == "csv" else json_rows(file)
    for number, row in rows:
        if file.format != "csv" or "".join(row.values()).strip():
            yield number, {field_name(name): value for name, value in row.items()}


def csv_rows(
    file: InputFile, wanted: Collection[str], *, always_quoted: bool = False
) -> Iterator[tuple[int, Row]]:
    """The header is the first line below any titles, whatever its delimiter. It has a `wanted` name.

    Quotes in a tab-separated file may be part of the text. The file itself tells, unless `always_quoted`.
    """
    top = list(islice(_lines(file), _TITLE_LINES))
    if not "".join(top).strip():
        return
    skipped, delimiter = _find_header(file, top, wanted)
    if skipped:
        log.info("%s: taking line %d as the header.", file.path, skipped + 1)
    is_quoted = always_quoted or delimiter != "\t" or _is_quoted_tsv(_lines(file, skipped))
    reader = csv.reader(
        _lines(file, skipped),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=top[skipped].count(delimiter + " ") == top[skipped].count(delimiter) > 0,  # id, text
        strict=True,
    )
    number = skipped + 1
    try:
        names = next(reader)
        header = [field_name(name) for name in names]
        if doubled := [name for name in wanted if header.count(name) > 1]:
            raise SlmError(f"{file.path} has two columns named {doubled[0]!r}. Rename one.")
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
            f"{file.path}, line {number}, is not valid CSV ({error}). "
            f'Put text that holds {delimiter!r} or a line break in quotes, and write " as "".'
        ) from error


def parquet_rows(file: InputFile, choose: Callable[[list[str]], list[str]]) -> Iterator[tuple[int, Row]]:
    """Only the columns that `choose` picks from their names are read."""
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile

    file.unit = "row"
    with ExitStack() as stack:
        content = stack.enter_context(_decompressed(file) if file.is_compressed else file.binary())
        try:
            table = ParquetFile(content, buffer_size=1 << 20, pre_buffer=False)
            batches = table.iter_batches(256, columns=choose(table.schema_arrow.names), use_threads=False)
            yield from enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1)
        except MemoryError:
            raise
        except (pa.ArrowException, UnicodeError) as error:
            raise SlmError(
                f"{file.path} is not valid Parquet ({error}). Fetch or export it again."
            ) from error


@contextmanager
def _decompressed(file: InputFile) -> Iterator[IO[bytes]]:
    """A temporary copy, since Parquet is read from its end and archives cannot seek."""
    with tempfile.TemporaryFile() as copy:
        for block in file.byte_blocks():
            copy.write(block)
        yield copy


def _lines(file: InputFile, skipped: int = 0) -> Iterator[str]:
    return (line for number, line in file.lines() if number > skipped)


def _find_header(file: InputFile, top: list[str], wanted: Collection[str]) -> tuple[int, str]:
    """How many lines stand above the header, and its delimiter."""
    delimiters = "\t,;|" if ending(file.path) == ".tsv" else ",;\t|"
    for skipped, line in enumerate(top):
        for delimiter in delimiters:
            names = _cells(line, delimiter)
            if any(field_name(name) in wanted for name in names) and all(
                _is_title(above, names, delimiters) for above in top[:skipped]
            ):
                return skipped, delimiter
    raise MissingColumn(
        f"{file.path} has no column {next(iter(wanted))!r}. Its header is: {top[0].strip()[:200]}."
    )


def _cells(line: str, delimiter: str) -> list[str]:
    """Those that are not empty: a spreadsheet pads its title to the table's width."""
    return list(filter(None, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])))


def _is_title(line: str, header: list[str], delimiters: str) -> bool:
    """A line as wide as the header is the real header, and what looked like one is a row that says "text"."""
    return line.startswith(("#", "sep=")) or all(len(_cells(line, mark)) < len(header) for mark in delimiters)


def _is_quoted_tsv(lines: Iterator[str]) -> bool:
    """Whether quotes delimit cells, as spreadsheets write them, or are text, as in the IANA standard.

    They are text if the file does not parse with quoting. They are also text if every line is a whole row
    and some row is not what a writer that quotes would have written.
    """
    header = next(lines)
    if '"' in header:
        return True
    tabs = header.count("\t")
    row_lines: list[str] = []

    def recorded() -> Iterator[str]:
        for line in lines:
            row_lines.append(line)
            yield line

    lines_are_rows, looks_unquoted = True, False
    try:
        for cells in csv.reader(recorded(), delimiter="\t", strict=True):
            written = "".join(row_lines)
            if '"' in written:
                lines_are_rows &= all(line.count("\t") == tabs for line in row_lines if line.strip())
                swallows_rows = tabs > 0 and len(row_lines) > 1
                is_needless = all(cell and not _NEEDS_QUOTES.search(cell) for cell in cells)
                looks_unquoted |= swallows_rows or is_needless or not _WRITTEN_ROW.fullmatch(written)
            row_lines.clear()
    except csv.Error:
        return False
    return not (lines_are_rows and looks_unquoted)
