"""Frozen: how version 1 read rows and found the replies in a conversation."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from itertools import islice, zip_longest
from typing import TYPE_CHECKING, Any

from slm_cli.data.documents import Reader
from slm_cli.data.messages import BadRow
from slm_cli.data.rows import FORMATS, FileFormat, InputFile, Row, ending, field_name
from slm_cli.data.tables import csv_rows
from slm_cli.errors import SlmError
from slm_cli.text.chat import Chat, Message, shared_prefix
from slm_cli.text.templates import DEFAULT_TEMPLATES, default_template
from slm_cli.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jinja2 import Template

_MESSAGE_FIELDS = ("messages", "conversations")
_INSTRUCTION_FIELDS = ("instruction", "output", "input", "system", "history")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}


class Version1Reader(Reader):
    """Knows a format only by its ending, takes every TSV for quoted, and reads few of a row's fields."""

    def _format(self, file: InputFile) -> FileFormat:
        return FORMATS.get(ending(file.path), "text")

    def _csv_rows(self, file: InputFile) -> Iterator[tuple[int, Row]]:
        wanted = [field_name(self.source.text_field)]
        if self.source.text_field == "text":
            wanted += [*_MESSAGE_FIELDS, "instruction", "output"]
        return csv_rows(file, wanted, always_quoted=True)

    def choose_columns(self, names: list[str]) -> list[str]:
        return list(_choose_fields(tuple(names), self.source.text_field).values())

    def _record(self, row: Row) -> str | Chat:
        fields = _choose_fields(tuple(row), self.source.text_field) if row else {}
        messages = _instruction(row, fields) if "instruction" in fields else []
        if not messages and (name := fields.get("messages")):
            is_list = isinstance(row[name], list) or str(row[name]).startswith("[")
            if is_list or "text" not in fields:
                messages = _messages(row[name])
        if not messages and "text" in fields:
            value = row[fields["text"]]
            if not isinstance(value, list):
                return _text(value)
            messages = _messages(value)
        return Chat(messages) if messages else ""


@lru_cache(maxsize=8)
def _choose_fields(names: tuple[str, ...], text_field: str) -> dict[str, str]:
    wanted, known, fields = field_name(text_field), {field_name(name): name for name in names}, {}
    if wanted in known:
        purpose = "messages" if wanted in _MESSAGE_FIELDS else "text"
        fields[purpose] = text_field if text_field in names else known[wanted]
    if text_field == "text":
        if messages := [known[name] for name in _MESSAGE_FIELDS if name in known]:
            fields["messages"] = messages[0]
        elif "instruction" in known and "output" in known:
            fields |= {name: known[name] for name in _INSTRUCTION_FIELDS if name in known}
    if not fields:
        raise _changed(names)
    return fields


def _instruction(row: Row, fields: dict[str, str]) -> list[Message]:
    instruction, output, extra, system, history = (
        row[fields[name]] if name in fields else None for name in _INSTRUCTION_FIELDS
    )
    task, reply, extra = _text(instruction).strip(), _text(output).strip(), _text(extra).strip()
    if not (task or extra or reply):
        return []
    messages: list[Message] = [{"role": "system", "content": system}] if _text(system).strip() else []
    for pair in _listed(history):
        if not (isinstance(pair, list) and len(pair) == 2):
            raise _changed(pair)
        messages.append({"role": "user", "content": _text(pair[0])})
        messages.append({"role": "assistant", "content": _text(pair[1])})
    asked = {"role": "user", "content": f"{task}\n\n{extra}".strip(), "instruction": task, "input": extra}
    return [*messages, asked, {"role": "assistant", "content": reply}]


def _messages(value: Any) -> list[Message]:
    messages: list[Message] = []
    for given in _listed(value):
        if not isinstance(given, dict):
            raise _changed(given)
        role = field_name(_text(given.get("role", given.get("from"))))
        content = given.get("content", given.get("value"))
        if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
            content = "".join(_text(part["text"]) for part in content)
        message = {"role": _ROLES.get(role, role), "content": _text(content)}
        if "instruction" in given:
            message |= {key: _text(given.get(key)) for key in ("instruction", "input")}
        messages.append(message)
    return messages


def _listed(value: Any) -> list[Any]:
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value or "[]")
    if value is not None and not isinstance(value, list):
        raise _changed(value)
    return value or []


def _text(value: Any) -> str:
    if value is None or value != value:  # NaN
        return ""
    if not isinstance(value, str):
        raise _changed(value)
    return value


def _changed(value: object) -> BadRow:
    """The run has read all of its data once, so what cannot be read now is new."""
    return BadRow(f"the run did not begin with {value!r:.60}. Restore the data, or start a new run.")


def encode_conversation(tokenizer: Tokenizer, chat: Chat) -> list[tuple[list[int], list[bool]]]:
    """One sequence, or none without a reply. Replies are found by marks that are put around them."""
    names = sorted(tokenizer.controls, key=len, reverse=True)
    control_names = re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")
    used = set("".join(value for message in chat.messages for value in message.values()))
    shield, opening, closing = islice((c for c in map(chr, range(0xF0000, 0x110000)) if c not in used), 3)

    def marked(message: Message) -> Message:
        fields = {
            key: control_names.sub(lambda name: shield.join(name[0]), value) for key, value in message.items()
        }
        if message["role"] == "assistant" and (reply := fields["content"].strip()):
            fields["content"] = fields["content"].replace(reply, opening + reply + closing, 1)
        return fields

    def encode(text: str) -> list[int]:
        text = text.replace(shield, "").replace(opening, "").replace(closing, "")
        return tokenizer.encode(text, continued=bool(ids) and not tokenizer.restarts_after_control)

    ids: list[int] = []
    is_reply: list[bool] = []
    parts = control_names.split(_render(tokenizer, [marked(message) for message in chat.messages]))
    for text, control in zip_longest(parts[::2], parts[1::2]):
        ends_reply = control is not None and text.rstrip().endswith(closing)
        new_ids = encode(text)
        mask = [False] * len(new_ids)
        for reply in re.finditer(f" ?{opening}[^{closing}]*", text):
            start, stop = reply.span()
            first, last = shared_prefix(new_ids, encode(text[:start])), len(new_ids)
            if text[stop + 1 :].strip() or not ends_reply:
                last = shared_prefix(new_ids, encode(text[:stop]))
            mask[first:last] = [True] * (last - first)
        ids += new_ids
        is_reply += mask
        if control is not None:
            ids.append(tokenizer.controls[control])
            is_reply.append(ends_reply)
    if not any(is_reply[1:]):
        return []
    end = len(ids) - is_reply[::-1].index(True)
    return [(ids[:end], is_reply[:end])]


def _render(tokenizer: Tokenizer, messages: list[Message]) -> str:
    source = tokenizer.chat_template or default_template(tokenizer)
    if source in DEFAULT_TEMPLATES:  # which then showed a tool's result as they do any unknown role
        messages = [{**item, "role": "other"} if item["role"] == "tool" else item for item in messages]
    names: dict[int | None, str] = {token: name for name, token in tokenizer.controls.items()}
    try:
        return _compile(source).render(
            messages=messages,
            add_generation_prompt=False,
            bos_token=names.get(tokenizer.template_bos_id, ""),
            eos_token=names.get(tokenizer.eos_id, ""),
        )
    except Exception as error:  # a template is a program, and can fail in any way
        raise SlmError(f"The model's chat template refuses this conversation: {error}") from error


@lru_cache(maxsize=8)
def _compile(source: str) -> "Template":
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    source = re.sub(r"(\{%-?\s*)generation(?=\s*-?%\})", r"\1if true", source)
    source = re.sub(r"(\{%-?\s*end)generation", r"\1if", source)
    return sandbox.from_string(source, {"strftime_now": lambda form: datetime.now().strftime(form)})
