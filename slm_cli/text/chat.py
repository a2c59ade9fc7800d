"""Conversations to text and ids, through the one Jinja template that training, chat and the exports share."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any

from slm_cli.errors import SlmError, UsageError
from slm_cli.text.templates import template_source
from slm_cli.text.tokenizer import Tokenizer

Message = Mapping[str, Any]
"""`role` and `content`, and perhaps `reasoning_content`, `tool_calls`, `name` or `weight`."""

ROLES = ("system", "user", "assistant", "tool")

SENTINEL = "739104628573"
"""Shows where a template puts a field, and whether it does. Digits survive escaping and changes of case."""

# Put between the characters of a control token's name, this keeps it from being read as that token.
# It is a printable symbol, so that JSON and Python's repr leave it alone. A literal one is doubled.
_ESCAPE = "\N{MUSICAL SYMBOL PES SUBPUNCTIS}"
_ESCAPED = re.compile(f"{_ESCAPE}({_ESCAPE}?)")
_REPLY_TAG = re.compile("think|thought|reason|tool.?call", re.IGNORECASE)
_MAX_CACHED_CHARS = 1 << 14
# A template may shorten earlier replies, and the name of a reply or a result adds nothing.
_MUST_BE_SHOWN = {"assistant": ("tool_calls",), "tool": ("content",)}


@dataclass(frozen=True)
class Chat:
    """A conversation, as a template is given it."""

    messages: Sequence[Message]
    variables: Mapping[str, Any] = field(default_factory=dict)
    """The template's other variables: `tools`, `documents`, `enable_thinking` and the like."""

    def texts(self) -> Iterator[str]:
        """All of its text, for training a vocabulary."""
        for message in self.messages:
            yield message.get("reasoning_content", "") + message["content"]
            yield from (to_json(call["function"]) for call in message.get("tool_calls", ()))
        for name in ("tools", "documents"):
            yield from map(to_json, self.variables.get(name, ()))


class ChatTemplate:
    """A tokenizer's template. Only it can write control tokens: in a message, their names stay text.

    The exception is the tags around reasoning and tool calls in a reply, which the model itself writes.
    """

    def __init__(self, tokenizer: Tokenizer, date: datetime | None = None) -> None:
        """`date` is what the template's `strftime_now` tells, if not the present."""
        self.tokenizer = tokenizer
        self.source = template_source(tokenizer)
        self.control_names = any_of(tokenizer.controls)
        self.reply_tags = {
            token: name
            for name, token in tokenizer.controls.items()
            if _REPLY_TAG.search(name) and token not in tokenizer.stop_ids
        }
        self._to_escape = any_of([*tokenizer.controls, _ESCAPE])
        self._constants = {
            "tools": None,
            "documents": None,
            "strftime_now": lambda form: (date or datetime.now()).strftime(form),
            **tokenizer.template_tokens,
        }
        self._shown_kinds: set[tuple[str, ...]] = set()
        self._encode_cached = lru_cache(maxsize=256)(tokenizer.encode)  # headers and system prompts recur

    def prompt_ids(self, chat: Chat) -> list[int]:
        """What the model is given so that it writes the next reply."""
        chat = self.adapt(chat)
        self.check(chat)
        ids: list[int] = []
        for text, control in self.split(
            self.render(chat.messages, chat.variables, add_generation_prompt=True)
        ):
            ids += self.encode(text, is_start=not ids)
            if control:
                ids.append(self.tokenizer.controls[control])
        return ids

    def adapt(self, chat: Chat) -> Chat:
        """`chat` as `render` takes it: escaped, and with its fields in the forms that templates expect."""
        return Chat([self._adapt_message(message) for message in chat.messages], self._escape(chat.variables))

    def render(
        self, messages: Sequence[Message], variables: Mapping[str, Any], *, add_generation_prompt: bool
    ) -> str:
        given = {"messages": messages, "add_generation_prompt": add_generation_prompt}
        render = self._render
        try:
            return render(self.source, {**self._constants, **variables, **given})
        except MemoryError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            cause = str(error)[:500].rstrip(".") or type(error).__name__
            raise SlmError(
                f"The model's chat template fails on this conversation: {cause}. "
                "Change the conversation, or use a model with another template."
            ) from error

    def split(self, rendered: str) -> list[tuple[str, str]]:
        """Pairs of a text and the name of the control token after it. The last name is empty."""
        parts = self.control_names.split(rendered)
        return list(zip(parts[::2], [*parts[1::2], ""], strict=True))

    def encode(self, text: str, *, is_start: bool, continued: bool = False) -> list[int]:
        """The ids of a text from `split`, or of the rest of one if `continued`. Do not change the list."""
        if _ESCAPE in text:
            text = _ESCAPED.sub(r"\1", text)
        encode = self._encode_cached if len(text) <= _MAX_CACHED_CHARS else self.tokenizer.encode
        return encode(text, continued=continued or not (is_start or self.tokenizer.restarts_after_control))

    def check(self, chat: Chat) -> None:
        """Refuse an adapted conversation if the template would leave part of a prompt out.

        One part of each kind is marked and looked for in the rendering. Each kind is tried only once.
        """
        messages, variables = chat.messages, chat.variables
        self.check_switches(name for name, value in variables.items() if value)
        for name in ("tools", "documents"):
            if name in variables and (name,) not in self._shown_kinds:
                marked_variables = {**variables, name: [_marked_tool(item) for item in variables[name]]}
                self._require((name,), messages, marked_variables, f'"{name}"')
        previous_role = ""
        for index, message in enumerate(messages):
            role = message["role"]
            for key in _MUST_BE_SHOWN.get(role, ("content", "name")):
                if message.get(key) and (kind := (previous_role, role, key)) not in self._shown_kinds:
                    later = range(index + 1, len(messages))
                    end = next((at for at in later if messages[at]["role"] == "assistant"), len(messages))
                    marked = [*messages[:index], with_sentinel(message, key), *messages[index + 1 : end]]
                    part = "" if key == "content" else f'"{key}" of '
                    self._require(kind, marked, variables, f"{part}message {index + 1} (role {role})")
            previous_role = role

    def check_switches(self, names: Iterable[str]) -> None:
        """A misspelt variable would do nothing. Clients send `enable_thinking` to any model, so it passes."""
        for name in sorted(set(names) - {"tools", "documents", "enable_thinking"}):
            is_read = re.search(rf"(?<![\w.]){re.escape(name)}\b", self.source)
            if not is_read or name in ("messages", "add_generation_prompt"):
                hint = " Did you mean enable_thinking?" if "think" in name else ""
                raise UsageError(
                    f"The model's chat template has no switch {name!r:.60}. "
                    f"Leave it out of chat_template_kwargs.{hint}"
                )

    def _require(
        self,
        kind: tuple[str, ...],
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        description: str,
    ) -> None:
        if SENTINEL not in self.render(messages, variables, add_generation_prompt=True):
            raise dropped(description)
        self._shown_kinds.add(kind)

    @cached_property
    def _render(self) -> Callable[[str, Mapping[str, Any]], str]:
        from slm_cli.text.sandbox import render  # Jinja is slow to import

        return render

    def _escape(self, value: Any, keep: Iterable[str] = ()) -> Any:
        if isinstance(value, str):
            if not self._to_escape.search(value):
                return value
            return self._to_escape.sub(lambda name: name[0] if name[0] in keep else _escaped(name[0]), value)
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        return [self._escape(item) for item in value] if isinstance(value, list) else value

    def _adapt_message(self, message: Message) -> Message:
        role = message["role"]
        if role not in ROLES and not re.search(f"['\"]{re.escape(role)}['\"]", self.source):
            raise SlmError(
                f"The role {role!r:.40} is not one that the model's chat template knows. "
                f"Rename it to one of {', '.join(ROLES)}."
            )
        tags = self.reply_tags.values() if role == "assistant" else ()
        if len(message) == 2 and not self._to_escape.search(message["content"]):  # the usual message
            return message
        adapted = {
            key: self._escape(value, tags if key == "content" else ()) for key, value in message.items()
        }
        if "reasoning_content" in adapted:
            adapted = with_reasoning(adapted, adapted["reasoning_content"])
        if "tool_calls" in adapted:
            adapted["content"] = adapted["content"] or self._content_beside_calls
            for call in adapted["tool_calls"]:
                if isinstance(call["function"]["arguments"], dict):
                    call["function"]["arguments"] = _Arguments(call["function"]["arguments"])
        return adapted

    @cached_property
    def _content_beside_calls(self) -> str | None:
        """Some templates show tool calls only if the content is None, while others fail on None."""
        call = {"type": "function", "id": "a" * 9, "function": {"name": SENTINEL, "arguments": _Arguments()}}
        for content in ("", None):
            reply = {"role": "assistant", "content": content, "tool_calls": [call]}
            with suppress(SlmError):
                if SENTINEL in self.render(
                    [{"role": "user", "content": "a"}, reply], {}, add_generation_prompt=False
                ):
                    return content
        return ""


class _Arguments(dict[str, Any]):
    """A call's arguments: an object for most templates, and JSON text for those that print or add them."""

    def __str__(self) -> str:
        return to_json(self)

    def __add__(self, other: str) -> str:
        return str(self) + other

    def __radd__(self, other: str) -> str:
        return other + str(self)


def dropped(description: str) -> SlmError:
    return SlmError(
        f"The model's chat template would leave out {description}. "
        "Remove it, move it into a message's text, or use a model whose template shows it."
    )


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def any_of(names: Iterable[str]) -> re.Pattern[str]:
    """A pattern whose one group matches the longest of `names` that fits."""
    longest_first = sorted(names, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def shared_prefix(a: Sequence[object], b: Sequence[object]) -> int:
    """How many items two sequences share from their start."""
    return next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def with_reasoning(reply: Message, text: str) -> dict[str, Any]:
    """A copy with reasoning under each name by which templates know it."""
    return {**reply, "reasoning_content": text, "reasoning": text, "thinking": text}


def with_sentinel(message: Message, key: str = "content") -> Message:
    """A copy with SENTINEL at the end of one field."""
    if key == "tool_calls":
        return {**message, key: [_marked_tool(call) for call in message[key]]}
    keys = ("content", "instruction") if key == "content" and "instruction" in message else (key,)
    return {**message, **{name: (message[name] or "") + SENTINEL for name in keys}}


def _marked_tool(tool: Any) -> Any:
    if isinstance(tool, dict) and isinstance(tool.get("function"), dict):
        return tool | {"function": tool["function"] | {"name": f"{tool['function'].get('name')}{SENTINEL}"}}
    if isinstance(tool, dict):  # a document, or a tool of another type
        return {key: value + SENTINEL if isinstance(value, str) else value for key, value in tool.items()}
    return f"{tool}{SENTINEL}"


def _escaped(name: str) -> str:
    return _ESCAPE * 2 if name == _ESCAPE else _ESCAPE.join(name)
