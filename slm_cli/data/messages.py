"""Messages and tools as datasets write them, brought to the form that chat templates expect."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from slm_cli.data.rows import field_name
from slm_cli.text.chat import ROLES, Message, to_json

_ROLES = {
    "human": "user",
    "prompter": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "ai": "assistant",
    "developer": "system",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
    "tool_response": "tool",
    "ipython": "tool",
}
_CALL_ROLES = ("function_call", "tool_call")
"""ShareGPT's roles for a reply whose text is a call, as JSON."""

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
MEDIA_FIELDS = ("image", "images", "image_url", "audio", "audios", "video", "videos")
_WEIGHT_FIELDS = dict.fromkeys(("weight", "train", "training", "loss", "loss_mask", "step_loss_mask"), True)
_WEIGHT_FIELDS["masked"] = False
"""Fields that say whether a reply is trained, each with the value that says it is."""
_TEXT_PARTS = ("text", "input_text", "output_text")
_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class BadRow(Exception):
    """What is wrong with a row. The reader adds where it is."""


def is_missing(value: Any) -> bool:
    """Null, an empty cell or list, or the NaN that Python writes for a missing value of pandas."""
    return value is None or value != value or (isinstance(value, str | list | dict) and not value)


def read_text(value: Any, field: str) -> str:
    if not isinstance(value, str):
        if value is None or value != value:
            return ""
        raise BadRow(f"{field} should be text, not {str(value)[:60]}. Mend the row, or choose another field.")
    try:
        if not value.isascii():
            value.encode()
    except UnicodeError:
        raise BadRow(f"{field} holds half a surrogate pair (a \\ud... escape). Mend the row.") from None
    return value


def read_flag(value: Any) -> bool | None:
    """True or false, also as 1 and 0 or as a table's text. None for any other value."""
    return _FLAGS.get(field_name(value))


def from_cell(value: Any) -> Any:
    """The list or object that a table's cell holds as JSON. Any other value comes back as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def read_list(value: Any, field: str) -> list[Any]:
    value = from_cell(value)
    if is_missing(value):
        return []
    if not isinstance(value, list | tuple):
        raise BadRow(f"{field} should be a JSON list, not {value!r:.60}. Mend the row.")
    return list(value)


def is_message(value: Any) -> bool:
    if not isinstance(value, Mapping) or value.keys().isdisjoint(("role", "from")):
        return False
    return not value.keys().isdisjoint(("content", "value", "tool_calls", "function_call"))


def read_messages(value: Any, field: str) -> list[Message]:
    return [read_message(from_cell(message)) for message in read_list(value, field)]


def read_message(given: Any) -> Message:
    """From OpenAI's `role` and `content` or ShareGPT's `from` and `value`. Unknown fields are passed on."""
    is_usual = type(given) is dict and len(given) == 2 and type(given.get("content")) is str
    if is_usual and given.get("role") in ROLES:
        return {"role": given["role"], "content": read_text(given["content"], "content")}
    if not is_message(given):
        raise BadRow(f'write each message as {{"role": ..., "content": ...}}, not {str(given)[:80]}.')
    fields = {key: value for key, value in given.items() if value is not None}
    role = field_name(read_text(_pop_any(fields, "role", "from"), "role"))
    content = _pop_any(fields, "content", "value")
    if role in _CALL_ROLES and "tool_calls" not in fields:
        role, fields["tool_calls"], content = "assistant", content, None
    role = _ROLES.get(role, role)

    if role == "tool" and not _is_parts(content) and not isinstance(content, str | None):
        content = _json_text(content, "content")
    elif isinstance(content, list):
        content = _join_parts(content, fields)
    message = {"role": role, "content": read_text(content, "content")}
    return message | _other_fields(fields, message) if fields else message


def read_tools(value: Any, field: str) -> list[Any]:
    """Definitions of tools, each as {"type": "function", "function": {...}}."""
    tools = []
    for tool in _objects(value, field):
        if "name" in tool and "function" not in tool:
            function = {key: item for key, item in tool.items() if (key, item) != ("type", "function")}
            tool = {"type": "function", "function": function}
        tools.append(tool)
    _json_text(tools, field)
    return tools


def without_nulls(value: Any) -> Any:
    """Arrow gives every object of a column the keys of all the others, with null for those it lacked."""
    if isinstance(value, dict):
        return {
            key: without_nulls(item)
            for key, item in value.items()
            if item is not None or key in ("content", "value")
        }
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _pop_any(fields: dict[str, Any], *names: str) -> Any:
    """Remove all of `names`, and return the first that has a value."""
    values = [fields.pop(name) for name in names if name in fields]
    return next((value for value in values if not is_missing(value)), None)


def _other_fields(fields: dict[str, Any], message: Message) -> dict[str, Any]:
    for name in MEDIA_FIELDS:
        if not is_missing(fields.pop(name, None)):
            raise not_text(name)
    read: dict[str, Any] = {}
    if reasoning := read_text(_pop_any(fields, *REASONING_FIELDS), "reasoning_content").strip():
        read["reasoning_content"] = reasoning
    if calls := _objects(_pop_any(fields, "tool_calls", "function_call"), "tool_calls"):
        read["tool_calls"] = [_tool_call(call) for call in calls]
    if read and message["role"] != "assistant":
        raise BadRow(
            f"only a reply can have {next(iter(read))}, not a {message['role']} message. Mend the row."
        )

    if name := read_text(fields.pop("name", None), "name"):
        read["name"] = name
    if not message["content"] and (refusal := read_text(fields.pop("refusal", None), "refusal")):
        read["content"] = refusal
    if "instruction" in fields:  # CyberSLM's template has a form of its own for these two
        read |= {key: read_text(fields.pop(key, None), key) for key in ("instruction", "input")}
    for key, when_trained in _WEIGHT_FIELDS.items():
        if not is_missing(weight := fields.pop(key, None)) and read_weight(weight, key) != when_trained:
            read["weight"] = 0
    return fields | read


def read_weight(value: Any, field: str) -> bool:
    if (is_trained := read_flag(value)) is None:
        raise BadRow(
            f"{field} is {value!r:.40}, but a reply is either trained on or not, so it must be true, "
            "false, 1 or 0. "
            "Change it, or rename the field if it means something else."
        )
    return is_trained


def not_text(what: str) -> BadRow:
    return BadRow(f"the row holds {what!r:.40}, and these models take only text. Remove it, or the row.")


def _is_parts(content: Any) -> bool:
    """Whether a tool's result is a list of content parts, as opposed to data."""
    kinds = (*_TEXT_PARTS, *MEDIA_FIELDS)
    return (
        isinstance(content, list)
        and bool(content)
        and all(isinstance(part, dict) and part.get("type") in kinds for part in content)
    )


def _join_parts(parts: list[Any], fields: dict[str, Any]) -> str:
    """The text of content given in parts. Reasoning among them goes to `fields`."""
    texts = []
    for part in parts:
        if not isinstance(part, dict):
            texts.append(read_text(part, "content"))
        elif (kind := part.get("type") or "text") in _TEXT_PARTS and "text" in part:
            texts.append(read_text(part["text"], "content"))
        elif kind in REASONING_FIELDS:
            earlier = read_text(fields.get("reasoning_content"), "reasoning_content")
            fields["reasoning_content"] = earlier + read_text(part.get(kind) or part.get("text"), kind)
        else:
            raise not_text(part.get("type") or next(iter(part), "an empty part"))
    return "".join(texts)


def _objects(value: Any, field: str) -> list[dict[str, Any]]:
    """One object or a list of them, any of which may be JSON text."""
    value = from_cell(value)
    items = [value] if isinstance(value, dict) and value else list(map(from_cell, read_list(value, field)))
    for item in items:
        if not isinstance(item, dict):
            raise BadRow(f"{field} should hold JSON objects, not {item!r:.60}. Mend the row.")
    return items


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    """As {"type": "function", "function": {"name": ..., "arguments": {...}}}, with its id if it has one."""
    function = from_cell(call.get("function") or call)
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise BadRow(f'write each tool call with a "name" and "arguments", not {str(call)[:80]}.')
    arguments = from_cell(_pop_any(dict(function), "arguments", "parameters", "args", "input") or {})
    if not isinstance(arguments, dict):
        raise BadRow(
            f"the arguments of {function['name']} should be a JSON object, not {arguments!r:.60}. Mend them."
        )
    read = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    _json_text(read, "tool_calls")
    return read if is_missing(call.get("id")) else {"id": call["id"], **read}


def _json_text(value: Any, field: str) -> str:
    try:
        return read_text(to_json(value), field)
    except (TypeError, ValueError) as error:
        raise BadRow(f"{field} cannot be written as JSON ({error}). Mend the row.") from None
