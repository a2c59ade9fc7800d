"""How a model writes tool calls, learnt from what its chat template makes of one."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from slm_cli.errors import SlmError
from slm_cli.text.chat import SENTINEL, Chat, ChatTemplate, any_of, shared_prefix, to_json

ID_LENGTH = 9  # Mistral's templates refuse any other
_NAME, _ID = f"f{SENTINEL}", f"i{SENTINEL}"[:ID_LENGTH]
_CALL = re.compile(rf'{_NAME}(?P<between>(?s:.*?))\{{\s*"k{SENTINEL}":\s*1\s*\}}')
_TAG = re.compile(r"<[^<>]+>|\[\w+\]")


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True)
class CallFormat:
    """A call is NAME `between` ARGUMENTS. `opening` and `closing` enclose all of a reply's calls."""

    opening: str
    between: str
    separator: str | None  # None if a reply can hold only one call
    closing: str
    controls: Mapping[str, int]  # the control tokens in these

    @classmethod
    def of(cls, template: ChatTemplate) -> Self:
        one = _rendered_calls(template, 1)
        if not (call := _CALL.search(one)) or one.count(_NAME) > 1 or not one[: call.start()].strip():
            raise SlmError(
                "The model's chat template has no tool calls that slm can read, as a mark, a name and JSON "
                "arguments. Leave out the tools, or use another model."
            )
        try:
            two = _rendered_calls(template, 2)
        except SlmError:
            two = ""
        calls = list(_CALL.finditer(two))
        separator = two[calls[0].end() : calls[1].start()] if len(calls) == 2 else None
        pieces = one[: call.start()].lstrip(), call["between"], separator, one[call.end() :].rstrip()
        names = template.control_names.findall("".join(filter(None, pieces)))
        return cls(*pieces, {name: template.tokenizer.controls[name] for name in names})

    @property
    def trigger(self) -> str:
        """The text that shows that calls begin."""
        tag = _TAG.match(self.opening)
        return tag[0] if tag else "{" if self.is_bare else self.opening

    @property
    def is_bare(self) -> bool:
        """Whether a call is JSON with no mark before it, as Llama 3's is. It must then open the reply."""
        return self.opening.startswith("{")

    def parse(self, text: str, names: Collection[str] | None = None) -> tuple[list[ToolCall], str]:
        """The well-formed calls that `text` starts with, and the rest. `names` are the tools on offer."""
        is_json = re.search(r'\{\s*"name":\s*"$', self.opening) and (self.is_bare or _TAG.match(self.opening))
        return self._parse_objects(text, names) if is_json else self._parse_as_written(text, names)

    def _parse_objects(self, text: str, names: Collection[str] | None) -> tuple[list[ToolCall], str]:
        """JSON objects, or lists of them, between the format's tags. Models vary their keys' order."""
        tags = any_of(_TAG.findall(self.opening + self.closing)).pattern
        gap = re.compile(rf"(?:\s|;|{tags})*")
        calls: list[ToolCall] = []
        end = 0
        closing_tags = re.compile(rf"(?:\s|{any_of(_TAG.findall(self.closing)).pattern})*")
        while skipped := gap.match(text, end):
            try:
                value, value_end = json.JSONDecoder().raw_decode(text, skipped.end())
            except (ValueError, RecursionError):
                break
            found = [_as_call(item, names) for item in (value if isinstance(value, list) else [value])]
            if not found or None in found:
                break
            calls += filter(None, found)
            end = closed.end() if (closed := closing_tags.match(text, value_end)) else value_end
        return calls, text[end:]

    def _parse_as_written(self, text: str, names: Collection[str] | None) -> tuple[list[ToolCall], str]:
        calls: list[ToolCall] = []
        parsed: tuple[list[ToolCall], str] = [], text
        lead: str | None = self.opening
        end = 0
        while lead is not None:
            head = re.compile(rf"{_loosely(lead)}([\w.:-]+?){_loosely(self.between)}(?=\{{)").match(text, end)
            if not head or (names is not None and head[1] not in names):
                break
            try:
                _, end = json.JSONDecoder().raw_decode(text, head.end())
            except (ValueError, RecursionError):
                break
            calls.append(ToolCall(head[1], text[head.end() : end]))
            if closing := re.compile(_loosely(self.closing)).match(text, end):
                parsed = list(calls), text[closing.end() :]
            lead = self.separator
        return parsed

    def lark_rules(self, arguments: Mapping[str, str], *, is_single: bool) -> str:
        """The rules `calls`, and `text_then_calls`, in which they follow any text.

        `arguments` has the rule for each tool's arguments, by its name.
        """
        more = "" if is_single or self.separator is None else f"({self._lark(self.separator)} call)*"
        trigger, rest = self._lark(self.trigger), self._lark(self.opening.removeprefix(self.trigger))
        # A lazy lexeme ends at its first match, which is where the trigger first occurs.
        head = (
            f"head: ANY_TEXT? {trigger}"
            if self.trigger in self.controls
            else f"head[lazy]: ANY_TEXT {trigger}"
        )
        free = r"/\s*([^{\s](?s:.*))?/ | calls" if self.is_bare else "ANY_TEXT | head after_trigger"
        alternatives = [
            f"{self._lark(name + self.between)} arguments_{n}" for n, name in enumerate(arguments)
        ]
        return "\n".join(
            [
                f"calls: {trigger} after_trigger",
                f"text_then_calls: {free}",
                head,
                "ANY_TEXT: /(?s:.*)/",
                f"after_trigger: {rest} call {more} {self._lark(self.closing)}",
                f"call: {' | '.join(alternatives)}",
                *(f"arguments_{n}: {rule}" for n, rule in enumerate(arguments.values())),
            ]
        )

    def _lark(self, text: str) -> str:
        special = {name: f"<[{token}]>" for name, token in self.controls.items()}
        special[_ID] = f"/[a-zA-Z0-9]{{{ID_LENGTH}}}/"
        parts = re.split(f"({'|'.join(map(re.escape, special))})", text)
        return " ".join(special.get(part) or json.dumps(part, ensure_ascii=False) for part in parts if part)


def _as_call(value: Any, names: Collection[str] | None) -> ToolCall | None:
    if not (isinstance(value, dict) and isinstance(name := value.get("name"), str)):
        return None
    arguments = value.get("arguments", value.get("parameters"))
    if not isinstance(arguments, dict) or (names is not None and name not in names):
        return None
    # A lone surrogate, which JSON can spell, has no UTF-8 and so stays spelt.
    return ToolCall(name, to_json(arguments).encode(errors="backslashreplace").decode())


def _loosely(text: str) -> str:
    """A pattern for `text` with any white space between its words and signs, and any id."""
    words = [r"[\w-]+" if word == _ID else re.escape(word) for word in re.findall(r"\w+|\S", text)]
    return r"\s*".join(["", *words, ""])


def _rendered_calls(template: ChatTemplate, count: int) -> str:
    """What a reply of calls has in the place where a plain reply has its text."""
    tool = {"name": "f", "description": "A tool.", "parameters": {"type": "object", "properties": {}}}
    call = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": {f"k{SENTINEL}": 1}}}

    def render(**reply: Any) -> str:
        messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", **reply}]
        chat = template.adapt(Chat(messages, {"tools": [{"type": "function", "function": tool}]}))
        return template.render(chat.messages, chat.variables, add_generation_prompt=False)

    head, _, tail = render(content=SENTINEL).rpartition(SENTINEL)
    text = render(content="", tool_calls=[call] * count)
    start = shared_prefix(head, text)
    start = next((tag.start() for tag in _TAG.finditer(text) if tag.start() < start < tag.end()), start)
    reply = text[start:].rpartition("</think>")[2].removesuffix(tail)
    ends = [
        name for name, token in template.tokenizer.controls.items() if token in template.tokenizer.stop_ids
    ]
    return min([reply, *(reply.partition(end)[0] for end in ends)], key=len)
