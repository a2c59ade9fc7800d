"""Puts the fields of a row together as one conversation."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from slm_cli.data.messages import (
    BadRow,
    from_cell,
    is_message,
    not_text,
    read_flag,
    read_list,
    read_message,
    read_messages,
    read_text,
    read_tools,
    read_weight,
)
from slm_cli.data.rows import field_name
from slm_cli.data.schemas import FIELDS, PART_OF, RowFields
from slm_cli.text.chat import Chat, Message, shared_prefix

_MAY_SPELL_MESSAGES = ("prompt", "completion", *FIELDS["chosen"], *FIELDS["rejected"])
"""Text in these may be messages as JSON. In the other fields, text is always text."""
_MAY_HOLD_OBJECTS = ("output", "completion", "response", "target")
"""An object in these is a reply in JSON. One in `answer` is mostly a record about the answer."""
_MESSAGE_KEYS = ("content", "from", "tool_calls", "function_call")
_PYTHON_MESSAGES = re.compile(r"\[\{'(role|content|from)': ")  # what pandas writes into a CSV
_HH_TURN = re.compile(r"\n\n(Human|Assistant): ?")  # Anthropic's HH-RLHF writes a conversation as one text


@dataclass(frozen=True)
class Example(Chat):
    """A conversation from a row. Replies that are only history have a weight of 0."""

    rejected: list[Message] | None = None
    """Of a preference pair: the whole conversation that ends in the worse reply."""
    is_desirable: bool = True
    """False if the row is labelled as an example of what not to say."""

    @property
    def has_prompt(self) -> bool:
        return any(message["role"] != "assistant" for message in self.messages)


def build_example(fields: RowFields) -> Example:
    """What it has no use for stays in `fields`."""
    if fields.values.keys() == {"messages"}:  # the usual row has nothing to join in
        return Example(read_messages(fields.take("messages"), "messages"))
    refuse_unsupported(fields)
    request = from_cell(fields.values.get("input")) if fields.has("chosen") else None
    if isinstance(request, dict) and "messages" in request:
        del fields.values["input"]  # OpenAI's preference rows hold a whole request there
        fields.values |= RowFields(request).values
    system = read_text(fields.take("system"), "system")
    variables = _variables(fields)
    is_desirable = _is_desirable(fields)

    name = fields.name_of("messages")
    turns = read_messages(fields.take("messages"), name) if name else []
    turns = [*_history(fields), *_with_question(turns, fields)]
    rejected = None
    if fields.has("chosen"):
        turns, rejected = _preference_pair(turns, fields)
    elif not turns or turns[-1]["role"] != "assistant":
        turns = _with_reply(turns, fields)
    if rejected is not None:
        rejected = _with_system(rejected, system)
    return Example(_with_system(turns, system), variables, rejected, is_desirable)


def refuse_unsupported(fields: RowFields) -> None:
    if name := fields.name_of("media"):
        raise not_text(name)
    if (name := fields.name_of("choices")) and not fields.has("messages"):
        raise BadRow(
            f'the model would not see "{name}". Write them into the question and remove that field, '
            "or score such rows with slm eval --choices."
        )


def _variables(fields: RowFields) -> dict[str, Any]:
    given = from_cell(fields.take("variables")) or {}
    if not isinstance(given, dict):
        raise BadRow(f"chat_template_kwargs should be a JSON object, not {given!r:.60}. Mend the row.")
    variables = {name: value for name, value in given.items() if value is not None}
    if (switch := read_flag(fields.values.get("enable_thinking"))) is not None:
        variables.setdefault("enable_thinking", switch)
        fields.take("thinking_switch")
    for name, read in (("tools", read_tools), ("documents", read_list)):
        among_kwargs = variables.pop(name, None)
        if (value := fields.take(name) or among_kwargs) and (items := read(value, name)):
            variables[name] = items
    return variables


def _is_desirable(fields: RowFields) -> bool:
    is_desirable = read_weight(fields.take("weight"), "weight") if fields.has("weight") else True
    if name := fields.name_of("label"):
        label = fields.values[name]
        is_category = read_flag(label) is None and not re.fullmatch(r"[-\d.]+", str(label))
        if not is_category:
            is_desirable &= read_weight(fields.take("label"), name)
    return is_desirable


def _history(fields: RowFields) -> list[Message]:
    """Earlier turns, as messages or as Alpaca's pairs of a question and an answer."""
    turns: list[Message] = []
    for item in read_list(fields.take("history"), "history") if fields.has("history") else ():
        if is_message(item):
            turns.append(read_message(item))
        elif isinstance(item, list) and len(item) == 2:
            turns.append({"role": "user", "content": read_text(item[0], "history")})
            turns.append({"role": "assistant", "content": read_text(item[1], "history")})
        else:
            raise BadRow(f"write each turn of history as [question, answer], not {str(item)[:80]}.")
    return turns


def _with_question(turns: list[Message], fields: RowFields) -> list[Message]:
    """Add the row's prompt and context to `turns`, unless they are there already."""
    name = fields.name_of("prompt")
    if name and (given := _as_messages(fields.values[name], name)):
        del fields.values[name]
        if _spoken(turns[: len(given)]) != _spoken(given):
            turns = [*_as_history(given), *turns]
    if not (fields.has("prompt") or fields.has("context")):
        return turns

    asked = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
    if not asked:
        is_instruction = "instruction" in fields.values
        task, *rest = [part.strip() for part in question_parts(fields)]
        question = {"role": "user", "content": "\n\n".join([task, *rest]).strip()}
        if is_instruction:  # CyberSLM's template has a form of its own for these two
            question |= {"instruction": task, "input": "\n\n".join(rest)}
        preamble = shared_prefix([turn["role"] for turn in turns], ["system"] * len(turns))
        return [*turns[:preamble], question, *turns[preamble:]]

    # Beside whole turns, a prompt is what they were made from, perhaps reworded. The rest adds to them.
    first = turns[asked[0]]
    for name in ("instruction", "input", *FIELDS["context"]):
        if name in fields.values:
            text = _context_text(fields.values.pop(name), name).strip()
            if not any(text in turn["content"] for turn in turns):
                first = {**first, "content": f"{first['content']}\n\n{text}"}
    return [*turns[: asked[0]], first, *turns[asked[0] + 1 :]]


def question_parts(fields: RowFields) -> list[str]:
    """The prompt, then whatever else the row asks or gives to answer from."""
    parts: list[str] = []
    for name in (*FIELDS["prompt"], *FIELDS["context"]):
        if name not in fields.values:
            continue
        value = fields.values[name]
        text = _context_text(value, name) if PART_OF[name] == "context" else read_text(value, name)
        is_rendering = name == "prompt" and bool(parts) and parts[0].strip() in text  # of the instruction
        if not is_rendering:
            del fields.values[name]
            if not parts or (text.strip() and text.strip() not in map(str.strip, parts)):
                parts.append(text)
    return parts


def _context_text(value: Any, field: str) -> str:
    value = from_cell(value) if field == "contexts" else value
    passages = value if isinstance(value, list) else [value]
    return "\n\n".join(read_text(passage, field) for passage in passages)


def _with_reply(turns: list[Message], fields: RowFields) -> list[Message]:
    if not (name := fields.name_of("reply") or fields.name_of("calls")):
        return turns
    replies = _replies(fields.take("reply"), name)
    if fields.has("calls"):
        replies[0] = read_message({**replies[0], "tool_calls": fields.take("calls")})
    name = fields.name_of("reasoning")
    if name and field_name(fields.values[name]) not in ("on", "off", "true", "false"):  # not a switch
        reasoning = read_text(fields.take("reasoning"), name).strip()
        if reasoning not in replies[0]["content"]:
            replies[0] = {"reasoning_content": reasoning, **replies[0]}
    return [*turns, *replies]


def _preference_pair(prompt: list[Message], fields: RowFields) -> tuple[list[Message], list[Message] | None]:
    """The two whole conversations. Only the turns in which they differ are trained."""
    chosen = _continued(prompt, _replies(fields.take("chosen"), "chosen"))
    if not fields.has("rejected"):
        return [*_as_history(chosen[:-1]), chosen[-1]], None
    rejected = _continued(prompt, _replies(fields.take("rejected"), "rejected"))
    shared = min(shared_prefix(chosen, rejected), len(chosen) - 1, len(rejected) - 1)
    history = _as_history(chosen[:shared])
    return [*history, *chosen[shared:]], [*history, *rejected[shared:]]


def _continued(prompt: list[Message], ending: list[Message]) -> list[Message]:
    """`ending` after `prompt`, or in its place if it is a whole conversation."""
    if ending[0]["role"] not in ("system", "user"):
        while prompt and prompt[-1]["role"] == "assistant":  # a copy of one of the two replies
            prompt = prompt[:-1]
        return [*prompt, *ending]
    has_system = bool(prompt) and prompt[0]["role"] == "system"
    return _with_system(ending, prompt[0]["content"]) if has_system else ending


def preference_text(fields: RowFields) -> str:
    """With no prompt and no turns, the chosen text is a document."""
    name = fields.name_of("chosen")
    if (
        not name
        or any(map(fields.has, ("messages", "prompt", "history")))
        or _as_messages(fields.values[name], name)
    ):
        return ""
    return read_text(fields.take("chosen"), name)


def _replies(value: Any, field: str) -> list[Message]:
    if type(value) in (int, float):  # the answer to a sum
        value = str(value)
    elif isinstance(value, dict) and field in _MAY_HOLD_OBJECTS and value.keys().isdisjoint(_MESSAGE_KEYS):
        try:
            value = json.dumps(value, ensure_ascii=False, allow_nan=False)
        except (TypeError, ValueError) as error:  # a date or bytes from Parquet
            raise BadRow(f"{field} cannot be written as JSON ({error}). Store the reply as text.") from None
    return _as_messages(value, field) or [{"role": "assistant", "content": read_text(value, field).strip()}]


def _as_messages(value: Any, field: str) -> list[Message]:
    """The messages in a field that may hold text instead. There are none if it does."""
    if isinstance(value, str) and field in _MAY_SPELL_MESSAGES:
        if _HH_TURN.match(value):
            _, *parts = _HH_TURN.split(value)
            pairs = zip(parts[::2], parts[1::2], strict=True)
            turns = [read_message({"role": speaker, "content": text}) for speaker, text in pairs]
            return turns if turns[-1]["content"].strip() else turns[:-1]
        if _PYTHON_MESSAGES.match(value):
            raise BadRow(
                f"{field} holds messages as Python prints them. Write them as JSON, or save as JSONL."
            )
        value = from_cell(value)
    items = value if isinstance(value, list) else [value]
    return [read_message(item) for item in items] if all(map(is_message, items)) else []


def _with_system(turns: list[Message], system: str) -> list[Message]:
    if not system.strip():
        return turns
    if not turns or turns[0]["role"] != "system":
        return [{"role": "system", "content": system}, *turns]
    if system.strip() in turns[0]["content"]:
        return turns
    return [{**turns[0], "content": f"{system}\n\n{turns[0]['content']}".strip()}, *turns[1:]]


def _as_history(turns: Iterable[Message]) -> list[Message]:
    return [{**turn, "weight": 0} if turn["role"] == "assistant" else turn for turn in turns]


def _spoken(turns: Iterable[Message]) -> list[tuple[str, str]]:
    return [(turn["role"], turn["content"]) for turn in turns]
