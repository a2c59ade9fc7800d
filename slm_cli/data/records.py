"""What a row holds: a text, a conversation or a prompt."""

import logging
from collections.abc import KeysView, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from slm_cli.data.examples import Example, build_example, preference_text, question_parts, refuse_unsupported
from slm_cli.data.messages import (
    BadRow,
    is_missing,
    read_text,
    without_nulls,
)
from slm_cli.data.rows import Row, field_name
from slm_cli.data.schemas import FIELDS, PART_OF, SCHEMAS, RowFields
from slm_cli.text.chat import Chat

log = logging.getLogger(__name__)

DEFAULT_TEXT_FIELD = "text"
"""Unless another is named, conversations are looked for too."""

_TURN_PARTS = ("messages", "prompt", "reply", "calls", "chosen", "rejected")


def header_names(text_field: str) -> list[str]:
    """The names by which a table's header is known."""
    if text_field != DEFAULT_TEXT_FIELD:
        return [field_name(text_field)]
    return [
        text_field,
        *(name for part in ("messages", "prompt", "reply", "chosen") for name in FIELDS[part]),
    ]


class RowReader:
    """Reads rows by the table, and remembers the names of the fields that it had no use for."""

    def __init__(self, text_field: str = DEFAULT_TEXT_FIELD) -> None:
        self._text_field = text_field
        self._last: tuple[KeysView[str], _Layout] | None = None  # rows mostly have the same fields
        self.unread: dict[str, None] = {}
        """In the order met."""

    def report_unread(self, source: object) -> None:
        if names := list(self.unread):
            listed = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
            log.info("%s: these fields are not used: %s.", source, listed)

    def columns(self, names: list[str]) -> list[str]:
        """Those of a table's columns that are worth loading."""
        layout = _layout(tuple(names), self._text_field)
        self.unread.update(layout.unknown)
        return [name for name in names if name not in layout.unknown]

    def record(self, row: Row, *, is_padded: bool = False) -> str | Example:
        """The row's conversation if it has one, and else its text, which may be empty.

        `is_padded` says that nulls inside its values are Arrow's padding.
        """
        if not row:
            return ""
        if self._last is None or row.keys() != self._last[0]:
            self._last = row.keys(), _layout(tuple(row), self._text_field)
            self.unread.update(self._last[1].unknown)
        layout = self._last[1]
        text = None if layout.text is None else row[layout.text]
        if type(text) is str and not layout.known:  # the usual row of text
            return read_text(text, self._text_field)

        fields = RowFields({name: row[column] for name, column in layout.known.items()}, is_padded)
        record: str | Example
        if isinstance(text, list) and text:
            fields.values["messages"] = without_nulls(text) if is_padded else text
            record = build_example(fields)
        elif is_missing(text) or _outranks_text(fields, layout):
            is_conversation = layout.is_conversation and any(map(fields.has, _TURN_PARTS))
            record = (preference_text(fields) or build_example(fields)) if is_conversation else ""
            if not is_missing(text):
                self.unread[self._text_field] = None
        else:
            record = read_text(text, self._text_field)
        self.unread.update({layout.known[name]: None for name in fields.values if name in layout.known})
        return record

    def prompt(self, row: Row) -> str:
        """The text to continue, for a command that applies no chat template. A reply is left out."""
        named = {field_name(column): value for column, value in row.items()}
        fields = RowFields({name: value for name, value in named.items() if name in PART_OF})
        refuse_unsupported(fields)
        for part in ("messages", "system", "history", "tools", "documents", "variables"):
            if name := fields.name_of(part):
                raise BadRow(
                    f'"{name}" needs a chat template, and a prompt is plain text. Put it into "prompt".'
                )
        if not fields.has("prompt") and named.get("prompt") != "":
            raise BadRow('there is no text in "prompt". Write each row as {"prompt": "..."}.')
        prompt = "\n\n".join(question_parts(fields))
        self.unread.update({name: None for name in named if name in fields.values or name not in PART_OF})
        return prompt


def read_chat(row: Mapping[str, Any]) -> Chat:
    """A conversation that a program gives, with the fields of a row."""
    if unknown := [name for name in row if name not in PART_OF]:
        raise BadRow(f"{unknown[0]!r} is not a field of a conversation. Remove it.")
    return build_example(RowFields(dict(row)))


@dataclass(frozen=True)
class _Layout:
    """What the names of a row's fields say about it."""

    text: str | None
    known: dict[str, str]
    """From a name in FIELDS to the row's own spelling of it."""
    unknown: dict[str, None]
    is_conversation: bool


@lru_cache(maxsize=64)
def _layout(columns: tuple[str, ...], text_field: str) -> _Layout:
    spelling = {field_name(column): column for column in columns}
    wanted = field_name(text_field)
    text = text_field if text_field in columns else spelling.get(wanted)
    known = {name: column for name, column in spelling.items() if name in PART_OF and column != text}
    if text_field != DEFAULT_TEXT_FIELD:  # the named field is the whole text or the whole list of turns
        known = {name: known[name] for name in known if PART_OF[name] not in (*_TURN_PARTS, "history")}
        if text is not None and PART_OF.get(wanted) == "messages":
            known["messages"], text = text, None
    parts = {PART_OF[name] for name in known}
    is_conversation = any(parts.issuperset(schema) for schema in SCHEMAS)
    if text is None and not is_conversation:
        raise BadRow(
            f"there is no field {text_field!r}, only {', '.join(map(repr, columns[:30]))}. Name the one that "
            "holds the text with --text-field (data.text_field in a recipe). A conversation needs messages, "
            "or a prompt and a completion."
        )
    if not is_conversation:  # pictures beside a text are not worth loading
        known = {name: known[name] for name in known if PART_OF[name] != "media"}
    unknown = dict.fromkeys(column for column in columns if column != text and column not in known.values())
    return _Layout(text, known, unknown, is_conversation)


def _outranks_text(fields: RowFields, layout: _Layout) -> bool:
    """Beside a list of messages or Alpaca's fields, `text` is only a rendering of them."""
    turns = fields.values.get(fields.name_of("messages") or "")
    if isinstance(turns, list) or str(turns).startswith("["):  # and not, say, their count
        return True
    return "instruction" in fields.values and "output" in layout.known
