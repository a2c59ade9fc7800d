"""Takes a reply apart as it streams: reasoning, then text, then tool calls."""

from collections.abc import Collection
from typing import NamedTuple, Self

from slm_cli.decode.stops import StopFilter
from slm_cli.text.chat import ChatTemplate
from slm_cli.text.stream import decode_spelt
from slm_cli.text.tool_calls import CallFormat, ToolCall

_THINK, _END_THINK = "<think>", "</think>"
_PROMPT_ENDING = 10  # tokens that hold an opening tag and its newline, even as bytes


class ReplyPart(NamedTuple):
    reasoning: str = ""
    content: str = ""
    calls: tuple[ToolCall, ...] = ()


def spelt_controls(template: ChatTemplate, calls: CallFormat | None) -> dict[int, str]:
    """The control tokens that `ReplyParser` must find in the text."""
    spelt = {token: name for token, name in template.reply_tags.items() if name in (_THINK, _END_THINK)}
    return spelt | {token: name for name, token in (calls.controls if calls else {}).items()}


class ReplyParser:
    """However the text is cut into pieces, the parts join to the same. What does not parse stays text."""

    def __init__(
        self,
        calls: CallFormat | None = None,
        names: Collection[str] | None = None,
        *,
        may_reason: bool = True,
        in_reasoning: bool = False,
    ) -> None:
        self._format, self._names = calls, names
        self._opening = "" if may_reason and not in_reasoning else None  # held while it may become <think>
        self._reasoning = StopFilter([_END_THINK]) if may_reason and in_reasoning else None
        self._content = StopFilter([calls.trigger] if calls else [])
        self._calls_text, self._has_text = "", False
        self._skips_space = self._reasoning is not None  # the newlines after a tag belong to neither part

    @classmethod
    def for_prompt(
        cls,
        template: ChatTemplate,
        prompt_ids: list[int],
        calls: CallFormat | None,
        names: Collection[str] | None,
        is_constrained: bool,
    ) -> Self:
        """A template may write the opening tag of the reasoning itself, as DeepSeek's does."""
        ending = decode_spelt(template.tokenizer, prompt_ids[-_PROMPT_ENDING:], template.reply_tags)
        return cls(calls, names, may_reason=not is_constrained, in_reasoning=ending.rstrip().endswith(_THINK))

    def push(self, text: str, *, last: bool = False) -> ReplyPart:
        if self._opening is not None:
            text = self._opening + text
            if _THINK.startswith(text.lstrip()) and text.lstrip() != _THINK and not last:
                self._opening = text
                return ReplyPart()
            self._opening = None
            if text.lstrip().startswith(_THINK):
                text = text.lstrip().removeprefix(_THINK)
                self._reasoning, self._skips_space = StopFilter([_END_THINK]), True

        reasoning = ""
        if self._reasoning:
            reasoning = self._without_leading_space(self._reasoning.push(text, last=last))
            if not self._reasoning.stopped:
                return ReplyPart(reasoning)
            text = self._reasoning.rest.removeprefix(_END_THINK)
            self._reasoning, self._skips_space = None, True

        text, content = self._without_leading_space(text), ""
        if self._format and self._format.is_bare and not self._has_text and text.strip():
            self._has_text = True
            if not text.lstrip().startswith(self._format.trigger):
                self._content = StopFilter([])
        if self._content.stopped:
            self._calls_text += text
        else:
            content = self._content.push(text, last=last)
            self._calls_text = self._content.rest
        if not (last and self._format and self._calls_text):
            return ReplyPart(reasoning, content)
        calls, rest = self._format.parse(self._calls_text, self._names)
        return ReplyPart(reasoning, content + rest, tuple(calls))

    def _without_leading_space(self, text: str) -> str:
        if self._skips_space:
            text = text.lstrip()
            self._skips_space = not text
        return text
