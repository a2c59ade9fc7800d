"""What a row holds: a text, or a conversation."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from slm_cli.data.rows import Row, field_name
from slm_cli.text.chat import Message

Conversation = list[Message]

_DEFAULT_FIELD = "text"  # unless another is named, conversations are looked for too
_MESSAGE_FIELDS = ("messages", "conversations")
_INSTRUCTION_FIELDS = ("instruction", "output", "input", "system", "history")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}


class BadRow(Exception):
    """What is wrong with a row. The reader adds where it is."""


def wanted_fields(text_field: str) -> list[str]:
    """The names by which a table's header is known."""
    chat = [*_MESSAGE_FIELDS, *_INSTRUCTION_FIELDS[:2]] if text_field == _DEFAULT_FIELD else []
    return [field_name(text_field), *chat]


def choose_fields(names: list[str], text_field: str) -> dict[str, str]:
    """Which of a row's fields to read, by what each is for."""
    wanted, known, fields = field_name(text_field), {field_name(name): name for name in names}, {}
    if wanted in known:
        purpose = "messages" if wanted in _MESSAGE_FIELDS else "text"
        fields[purpose] = text_field if text_field in names else known[wanted]
    if text_field == _DEFAULT_FIELD:
        if messages := [known[name] for name in _MESSAGE_FIELDS if name in known]:
            fields["messages"] = messages[0]
        elif "instruction" in known and "output" in known:
            fields |= {name: known[name] for name in _INSTRUCTION_FIELDS if name in known}
    if not fields:
        raise BadRow(
            f"there is no field {text_field!r}, only {', '.join(map(repr, names[:30]))}. Name the one that "
            "holds the text with --text-field (data.text_field in a recipe). Chat rows need messages, or "
            "instruction and output."
        )
    return fields


def read_record(row: Row, fields: Mapping[str, str]) -> str | Conversation:
    """The row's conversation if it has one, and else its text, which may be empty."""
    if "instruction" in fields:
        parts = (row[fields[name]] if name in fields else None for name in _INSTRUCTION_FIELDS)
        if conversation := _instruction(*parts):
            return conversation
    if name := fields.get("messages"):
        listed = isinstance(row[name], list) or str(row[name]).startswith("[")  # not, say, their count
        if (listed or "text" not in fields) and (conversation := _messages(row[name], name)):
            return conversation
    if "text" not in fields:
        return ""
    value, name = row[fields["text"]], fields["text"]
    return (_messages(value, name) or "") if isinstance(value, list) else _text(value, name)


def _text(value: Any, field: str) -> str:
    if value is None or value != value:  # Python writes a missing value of pandas as NaN
        return ""
    if not isinstance(value, str):
        raise BadRow(f"{field} should be text, not {str(value)[:60]}. Mend the row, or choose another field.")
    try:
        if not value.isascii():
            value.encode()
    except UnicodeError:
        raise BadRow(f"{field} holds half a surrogate pair (a \\ud... escape). Mend the row.") from None
    return value


def _instruction(instruction: Any, output: Any, extra: Any, system: Any, history: Any) -> Conversation:
    task, reply = _text(instruction, "instruction").strip(), _text(output, "output").strip()
    extra = _text(extra, "input").strip()
    if not (task or extra or reply):
        return []
    # The parts travel beside the content for CyberSLM's template, which has a form of its own for them.
    asked = {"role": "user", "content": f"{task}\n\n{extra}".strip(), "instruction": task, "input": extra}
    earlier = [{"role": "system", "content": system}] if _text(system, "system").strip() else []
    for pair in _listed(history, "history"):
        if not (isinstance(pair, list) and len(pair) == 2):
            raise BadRow(f"write each turn of history as [question, answer], not {str(pair)[:80]}.")
        earlier += [
            {"role": role, "content": _text(text, "history")}
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
    return [*earlier, asked, {"role": "assistant", "content": reply}]


def _messages(value: Any, field: str) -> Conversation:
    return [_message(message) for message in _listed(value, field)]


def _listed(value: Any, field: str) -> list[Any]:
    if isinstance(value, str):  # as JSON in a table's cell
        with suppress(ValueError, RecursionError):
            value = json.loads(value or "[]")
    if value is not None and not isinstance(value, list):
        raise BadRow(f"{field} should be a JSON list of turns, not {value!r:.60}. Mend the row.")
    return value or []


def _message(message: Any) -> Message:
    """From `role` and `content`, which may be a list of text parts, or ShareGPT's `from` and `value`."""
    if not isinstance(message, dict) or not ({"role", "content"} <= message.keys() or "value" in message):
        raise BadRow(f'write each message as {{"role": ..., "content": ...}}, not {str(message)[:80]}.')
    role = field_name(_text(message.get("role", message.get("from")), "role"))
    content = message.get("content", message.get("value"))
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        content = "".join(_text(part["text"], "content") for part in content)
    parts = {
        key: _text(message.get(key), key) for key in ("instruction", "input") if "instruction" in message
    }
    return {"role": _ROLES.get(role, role), "content": _text(content, "content"), **parts}
