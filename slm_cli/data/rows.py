"""The one place that opens users' files, and tells which format each is in."""

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Literal

from slm_cli.data.excerpts import Excerpts, has_separable_lines
from slm_cli.errors import SlmError, UsageError
from slm_cli.files import user_path

Row = dict[str, Any]
FileFormat = Literal["text", "json", "csv", "parquet"]

FORMATS: dict[str, FileFormat] = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".jsonlines": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".pq": "parquet",
}
"""The endings that state a format of rows."""

MAX_ROW_CHARS = 50 * 10**6

_BLOCK_CHARS = 1 << 18
_SNIFFED_CHARS = 4096
_DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# Endings that say nothing of the format: none, a shard's number, a split's name, or a catch-all.
_VAGUE_ENDING = re.compile(r"(\.(txt|text|dat|data|raw|jl|bak|train|val|valid|dev|test|.*\d{2}|\d))?")
_JSON_ARRAY_START = re.compile(r'\s*\[\s*\{\s*"')
_JSON_OBJECT_START = re.compile(r'\s*\{\s*"(?:[^"\\\n]|\\.)*"\s*:')
_CSV_HEADER = re.compile(r'"?\w*"?(?:[,;\t]"?\w+"?)+\n')
_TELLING_COLUMNS = {"text", "prompt", "messages", "conversations", "instruction", "question"}


def ending(path: Path) -> str:
    """`.jsonl` for DATA.JSONL.GZ."""
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix in (*_DECOMPRESSORS, ".gzip") else suffix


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

    def __init__(self, path: Path, encoding: str = "utf-8", share: float = 1.0) -> None:
        """With a `share` below 1, only so much is read, in excerpts, if the file can be cut into lines."""
        self.path, self.encoding = user_path(path), check_encoding(encoding)
        self._share = share
        self.unit = "line"
        """What the numbers given with rows count."""
        self._raw: IO[bytes] | None = None
        self._piped: bytes | None = None

    @property
    def position(self) -> int:
        """How many of the bytes on disk have been read."""
        return self._raw.tell() if self._raw and not self._raw.closed else 0

    @property
    def is_compressed(self) -> bool:
        return self.path.suffix.lower() in _DECOMPRESSORS

    @cached_property
    def is_excerpted(self) -> bool:
        if self._share == 1 or self.is_compressed or "\n".encode(self.encoding) != b"\n":
            return False
        whole = InputFile(self.path, self.encoding)
        with whole.binary() as file:
            return whole.format in ("text", "json") and has_separable_lines(file, whole.format == "json")

    @cached_property
    def format(self) -> FileFormat:
        """The format that the ending states or, where the ending is vague, that the first line shows.

        It depends only on the content and on `ending(path)`, which the cache's key therefore covers.
        """
        suffix = ending(self.path)
        if not _VAGUE_ENDING.fullmatch(suffix):
            return FORMATS.get(suffix, "text")
        with self.binary() as file:
            start = file.read(_SNIFFED_CHARS)
        if start.startswith(b"PAR1\x15"):  # the magic number, then the Thrift header of a page
            return "parquet"
        with suppress(UnicodeError):  # reading the file will report a wrong encoding
            text = start.decode(self.encoding, errors="ignore").removeprefix("\ufeff").replace("\r", "\n")
            if _JSON_ARRAY_START.match(text) or (_JSON_OBJECT_START.match(text) and self._starts_with_json()):
                return "json"
            header = _CSV_HEADER.match(text)
            if header and _TELLING_COLUMNS.intersection(re.findall(r"\w+", header[0].lower())):
                return "csv"
        return "text"

    def blocks(self) -> Generator[str, None, None]:
        with self._text() as text:
            yield self._checked_start(text.read(_BLOCK_CHARS))
            yield from iter(lambda: text.read(_BLOCK_CHARS), "")

    def byte_blocks(self) -> Iterator[bytes]:
        with self.binary() as file:
            yield from iter(lambda: file.read(_BLOCK_CHARS), b"")

    def lines(self) -> Iterator[tuple[int, str]]:
        with self._text() as text:
            number = 1
            line = self._checked_start(text.readline(MAX_ROW_CHARS + 2))
            while line:
                if len(line) > MAX_ROW_CHARS:
                    raise SlmError(
                        f"{self.path}, line {number}, is over the limit of {MAX_ROW_CHARS:,} characters. "
                        "Split it into rows, or save it as a .txt file, which may be of any size."
                    )
                yield number, line
                number += 1
                line = text.readline(MAX_ROW_CHARS + 1)

    @contextmanager
    def binary(self) -> Iterator[IO[bytes]]:
        """The decompressed bytes."""
        decompress = _DECOMPRESSORS.get(self.path.suffix.lower())
        try:
            with self._open() as self._raw:
                if self.is_excerpted:
                    self.unit = "sampled line"
                    yield io.BufferedReader(Excerpts(self._raw, self._share))
                else:
                    yield decompress(self._raw) if decompress else self._raw
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            cause = getattr(error, "strerror", None) or error
            raise SlmError(
                f"Cannot read {self.path} ({cause}). Check the path, or fetch it again."
            ) from error

    def _open(self) -> IO[bytes]:
        """A pipe can be read only once, so its content is kept."""
        if self._piped is None:
            file = self.path.open("rb")
            if file.seekable():
                return file
            with file:
                self._piped = file.read()
        return io.BytesIO(self._piped)

    @contextmanager
    def _text(self) -> Iterator[IO[str]]:
        try:
            with self.binary() as file, io.TextIOWrapper(file, self.encoding) as text:
                yield text
        except UnicodeError as error:
            raise self._not_text(getattr(error, "reason", str(error))) from error

    def _starts_with_json(self) -> bool:
        """False for prose that merely begins with an object. Broken JSON counts, and is refused later."""
        with self.binary() as file:
            text = file.read(16 * _SNIFFED_CHARS).decode(self.encoding, errors="ignore")
        text = text.removeprefix("\ufeff").lstrip()
        try:
            _, end = json.JSONDecoder().raw_decode(text)
        except (ValueError, RecursionError):
            return True
        return text[end:].lstrip()[:1] in ("", "{", "\ufeff")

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
