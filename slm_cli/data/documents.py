"""A source as a sequence of documents or conversations."""

import json
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from itertools import chain, groupby
from typing import Any

from slm_cli.data.rows import InputFile, Row, ending, field_name
from slm_cli.data.sources import CSV_ENDINGS, JSON_ENDINGS, PARQUET_ENDINGS, Source
from slm_cli.data.streams import stream_rows
from slm_cli.errors import SlmError
from slm_cli.text.chat import Message
from slm_cli.text.tokenizer import END_OF_TEXT, PIECE

Document = str | Iterator[str]
"""A short text, or a long one in blocks, which must be used up before the next is asked for."""
Conversation = list[Message]

_CHAT_FIELDS = ("messages", "instruction", "output")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}


class _BadRow(Exception):
    """What is wrong with a row. The reader adds where it is."""


class Reader:
    """One pass over a source. `counts` holds the `empty` documents and the literal `separators` met."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.counts: Counter[str] = Counter()
        self.is_chat: bool | None = None
        self._file: InputFile | None = None
        self._number = self._finished_bytes = 0

    @property
    def position(self) -> int:
        """Bytes read, of `source.size`."""
        return self._finished_bytes + (self._file.position if self._file else 0)

    @property
    def where(self) -> str:
        name, unit = (self._file.path, self._file.unit) if self._file else (self.source, "row")
        return f"{name}, {unit} {self._number}" if self._number else str(name)

    def read(self) -> Generator[Document | Conversation, None, None]:
        try:
            if self.source.is_stream:
                yield from self._from_rows(stream_rows(str(self.source), self._fields))
            for path in self.source.files:
                self._file, self._number = InputFile(path, self.source.encoding), 0
                yield from self._from_file(self._file)
                self._finished_bytes += path.stat().st_size
        except _BadRow as error:
            raise SlmError(f"{self.where}: {error}") from None

    def _from_file(self, file: InputFile) -> Iterator[Document | Conversation]:
        kind = ending(file.path)
        if kind in JSON_ENDINGS:
            return self._from_rows(file.json_rows())
        if kind in CSV_ENDINGS:
            wanted = [field_name(self.source.text_field), *_CHAT_FIELDS]
            return self._from_rows(file.csv_rows(wanted if self.source.text_field == "text" else wanted[:1]))
        if kind in PARQUET_ENDINGS:
            return self._from_rows(file.parquet_rows(self._fields))
        return self._from_text(file.blocks())

    def _from_rows(self, rows: Iterable[tuple[int, Row]]) -> Iterator[Document | Conversation]:
        names, fields = None, []
        for self._number, row in rows:
            if row.keys() != names:
                names, fields = row.keys(), self._fields(list(row)) if row else []
            value = (
                _instruction(*map(row.get, fields)) if len(fields) > 1 else row[fields[0]] if row else None
            )
            if isinstance(value, str) and fields[0] == "messages":  # as JSON in a table's cell
                value = _parse_messages(value)
            if isinstance(value, str):
                text = _text(value, fields[0])
                if self.is_chat is False and len(text) < PIECE and text.strip() and END_OF_TEXT not in text:
                    yield text  # the usual row, by the short way
                else:
                    yield from self._from_text([text])
            elif value is None or value == []:
                self.counts["empty"] += 1
            elif isinstance(value, list):
                self._expect(is_chat=True)
                yield [_message(message) for message in value]
            else:
                _text(value, fields[0])

    def _fields(self, names: list[str]) -> list[str]:
        """Which of a row's fields to read: one of text or messages, or an instruction, output and input."""
        wanted, known = self.source.text_field, {field_name(name): name for name in names}
        if wanted in ("text", "messages") and "messages" in known:
            return [known["messages"]]
        if wanted == "text" and "instruction" in known and "output" in known:
            return [known[name] for name in ("instruction", "output", "input") if name in known]
        if field_name(wanted) in known:
            return [wanted if wanted in names else known[field_name(wanted)]]
        raise _BadRow(
            f"there is no field {wanted!r}, only {', '.join(map(repr, names[:30]))}. Name the one that holds "
            "the text with --text-field (data.text_field in a recipe). Chat rows need messages, or "
            "instruction and output."
        )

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
            raise _BadRow("the source mixes conversations and plain text. Keep them in separate sources.")
        self.is_chat = is_chat


def _text(value: Any, field: str) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        raise _BadRow(
            f"{field} should be text, not {str(value)[:60]}. Mend the row, or choose another field."
        )
    try:
        if not value.isascii():
            value.encode()
    except UnicodeError:
        raise _BadRow(f"{field} holds half a surrogate pair (a \\ud... escape). Mend the row.") from None
    return value


def _instruction(instruction: Any, output: Any, extra: Any = None) -> list[Message] | None:
    task, reply = _text(instruction, "instruction").strip(), _text(output, "output").strip()
    extra = _text(extra, "input").strip()
    if not (task or extra or reply):
        return None
    # The parts travel beside the content for CyberSLM's template, which has a form of its own for them.
    asked = {"role": "user", "content": f"{task}\n\n{extra}".strip(), "instruction": task, "input": extra}
    return [asked, {"role": "assistant", "content": reply}]


def _parse_messages(cell: str) -> list[Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(messages := json.loads(cell or "[]"), list):
            return messages
    raise _BadRow(f"messages should be a JSON list of roles and contents, not {cell[:60]!r}. Mend the row.")


def _message(message: Any) -> Message:
    """From `role` and `content`, which may be a list of text parts, or ShareGPT's `from` and `value`."""
    if not isinstance(message, dict) or not ({"role", "content"} <= message.keys() or "value" in message):
        raise _BadRow(f'write each message as {{"role": ..., "content": ...}}, not {str(message)[:80]}.')
    role = field_name(_text(message.get("role", message.get("from")), "role"))
    content = message.get("content", message.get("value"))
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        content = "".join(_text(part["text"], "content") for part in content)
    parts = {
        key: _text(message.get(key), key) for key in ("instruction", "input") if "instruction" in message
    }
    return {"role": _ROLES.get(role, role), "content": _text(content, "content"), **parts}
