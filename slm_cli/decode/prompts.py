"""Files of prompts, and of conversations to answer."""

import re
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from slm_cli.data.examples import build_example
from slm_cli.data.messages import BadRow
from slm_cli.data.records import RowReader
from slm_cli.data.rows import FORMATS, InputFile, Row, ending
from slm_cli.data.schemas import FIELDS, PART_OF, RowFields
from slm_cli.data.tables import MissingColumn, all_rows
from slm_cli.errors import SlmError
from slm_cli.text.chat import Chat, Message

_ROW_KEY = re.compile(rf'"({"|".join(["text", *FIELDS["prompt"], *FIELDS["messages"]])})"\s*:', re.IGNORECASE)


class ChatRow(NamedTuple):
    place: str  # its file and line, for messages
    chat: Chat  # without the final reply
    reply: Message | None
    is_desirable: bool = True  # False if the reply is labelled as what not to say


def read_prompts(path: Path, encoding: str = "utf-8") -> list[str]:
    """Rows with "prompt", or else one prompt on each line that is not blank."""
    file = InputFile(path, encoding)
    if _holds_rows(file):
        prompts = _from_rows(file)
    else:
        prompts = [line.removesuffix("\n") for _, line in file.lines() if line.strip()]
    if not prompts:
        raise SlmError(f"{path} holds no prompts. Write one on each line.")
    return prompts


def read_chats(
    path: Path, encoding: str = "utf-8", system: str | None = None, variables: Mapping[str, Any] | None = None
) -> list[ChatRow]:
    """Rows as for fine-tuning, which may lack a reply, or else one message on each line that is not blank.

    `system` and the template's `variables` are for the rows that do not have their own.
    """
    file, reader, chats = InputFile(path, encoding), RowReader(), []
    for number, row in _chat_rows(file):
        place = f"{path}, {file.unit} {number}"
        fields = RowFields({name: row[name] for name in row if name in PART_OF}, file.format == "parquet")
        try:
            example = build_example(fields)
        except BadRow as error:
            raise SlmError(f"{place}: {error}") from None
        reader.unread.update({name: None for name in row if name in fields.values or name not in PART_OF})
        messages = list(example.messages)
        reply = messages.pop() if messages and messages[-1]["role"] == "assistant" else None
        if all(message["role"] == "system" for message in messages):
            raise SlmError(f'{place} has nothing to answer. Give each row "messages" or a "prompt".')
        if system is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        chat = Chat(messages, {**(variables or {}), **example.variables})
        chats.append(ChatRow(place, chat, reply, example.is_desirable and (reply or {}).get("weight") != 0))
    if not chats:
        raise SlmError(f'{path} holds no conversations. Write JSONL rows with "messages" or a "prompt".')
    reader.report_unread(path)
    return chats


def _chat_rows(file: InputFile) -> Iterator[tuple[int, Row]]:
    if not _holds_rows(file):
        lines = ((number, line) for number, line in file.lines() if line.strip())
        yield from (
            (number, {"messages": [{"role": "user", "content": line.removesuffix("\n")}]})
            for number, line in lines
        )
        return
    try:
        yield from all_rows(file, [*FIELDS["messages"], *FIELDS["prompt"], *FIELDS["chosen"]])
    except MissingColumn as error:
        raise SlmError(f"{error} Add that header, or save the rows as JSONL.") from None


def _holds_rows(file: InputFile) -> bool:
    """In a text file, a line of JSON with none of a row's fields is itself a prompt."""
    if file.format != "json" or ending(file.path) in FORMATS:
        return file.format != "text"
    with closing(file.blocks()) as blocks:
        return bool(_ROW_KEY.search(next(blocks)))


def _from_rows(file: InputFile) -> list[str]:
    reader, prompts = RowReader(), []
    try:
        for number, row in all_rows(file, ["prompt", *FIELDS["prompt"]]):
            try:
                prompts.append(reader.prompt(row))
            except BadRow as error:
                raise SlmError(f"{file.path}, {file.unit} {number}: {error}") from None
    except MissingColumn as error:
        raise SlmError(f"{error} Add that header, or save one prompt on each line of a .txt file.") from None
    reader.report_unread(file.path)
    return prompts
