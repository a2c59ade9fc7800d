"""The rows of a JSON file: one object on each line, or an array of objects, which is read piece by piece."""

import json
import re
from collections.abc import Iterator
from typing import Any

from slm_cli.data import rows
from slm_cli.data.rows import InputFile, Row
from slm_cli.errors import SlmError

_NOT_SPACE = re.compile(r"\S")
_DECODER = json.JSONDecoder()
_LONGEST_LITERAL = 16  # an error this near the end of the buffer may be a literal or an escape cut in two


def json_rows(file: InputFile) -> Iterator[tuple[int, Row]]:
    stream = _JsonStream(file)
    values: Iterator[tuple[int, Any]]
    if stream.peek() == "[":
        file.unit, values = "row", enumerate(stream.array_items(), 1)
    elif stream.starts_indented_object():
        file.unit, values = "row", enumerate(stream.values(), 1)
    else:
        stream.close()
        values = _json_lines(file)
    for number, value in values:
        if not isinstance(value, dict):
            raise SlmError(
                f"{file.path}, {file.unit} {number}, holds {json.dumps(value)[:40]}, which is not an object. "
                'Write each row as {"field": value}.'
            )
        yield number, value


def _json_lines(file: InputFile) -> Iterator[tuple[int, Any]]:
    for number, line in file.lines():
        line = line.removeprefix("\ufeff")  # where files with a byte-order mark were concatenated
        if line and not line.isspace():
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError) as error:
                raise _invalid(file, number, getattr(error, "msg", error)) from error


class _JsonStream:
    """Decodes one value at a time from a buffer that holds little more than that value."""

    def __init__(self, file: InputFile) -> None:
        self._file, self._blocks = file, file.blocks()
        self._buffer, self._at = "", 0
        self._lines_dropped = 0

    def close(self) -> None:
        self._blocks.close()

    def peek(self) -> str:
        """Move to the next character that is not white space. It is empty at the end of the file."""
        while not (found := _NOT_SPACE.search(self._buffer, self._at)):
            self._at = len(self._buffer)
            if not self._read_more():
                return ""
        self._at = found.start()
        return found[0]

    def starts_indented_object(self) -> bool:
        return self._buffer.startswith("{\n", self._at)

    def values(self) -> Iterator[Any]:
        while self.peek():
            yield self._value()

    def array_items(self) -> Iterator[Any]:
        """The items of the array, and of any further arrays where files were concatenated."""
        while self.peek():
            self._expect("[")
            if self.peek() != "]":
                yield self._value()
            while self.peek() != "]":
                self._expect(",")
                yield self._value()
            self._expect("]")

    def _expect(self, character: str) -> None:
        if self.peek() != character:
            raise self._invalid(self._at, f"Expecting {character!r}")
        self._at += 1

    def _value(self) -> Any:
        self.peek()
        while True:
            try:
                value, self._at = _DECODER.raw_decode(self._buffer, self._at)
                return value
            except json.JSONDecodeError as error:
                at_end = error.pos >= len(self._buffer) - _LONGEST_LITERAL
                may_be_cut = at_end or error.msg.startswith("Unterminated string")
                if not (may_be_cut and self._read_more()):
                    raise self._invalid(error.pos, error.msg) from error
            except (ValueError, RecursionError) as error:
                raise self._invalid(self._at, error) from error

    def _read_more(self) -> bool:
        """At least double what is left to decode, so that a long row is decoded only a few times."""
        left = len(self._buffer) - self._at
        if left > rows.MAX_ROW_CHARS:
            raise SlmError(
                f"{self._file.path}, line {self._line(self._at)}, starts a row over the limit of "
                f"{rows.MAX_ROW_CHARS:,} characters. Split it into several rows."
            )
        added: list[str] = []
        size = 0
        for block in self._blocks:
            added.append(block)
            size += len(block)
            if size > left:
                break
        if size:
            self._lines_dropped = self._line(self._at) - 1
            self._buffer, self._at = "".join([self._buffer[self._at :], *added]), 0
        return size > 0

    def _line(self, position: int) -> int:
        return self._lines_dropped + self._buffer.count("\n", 0, position) + 1

    def _invalid(self, position: int, cause: object) -> SlmError:
        return _invalid(self._file, self._line(min(position, len(self._buffer.rstrip()))), cause)


def _invalid(file: InputFile, line: int, cause: object) -> SlmError:
    return SlmError(
        f"{file.path}, line {line}, is not valid JSON ({cause}). Mend or remove it. "
        "The file should hold one object on each line, or one array of objects."
    )
