"""The text that a model must write for a reply, found by comparing renderings of the template.

A reply's prompt is the rendering of the messages before it, exactly as chat gives it. Its target is what the
template adds for the reply, up to and including a stop token.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from slm_cli.errors import SlmError
from slm_cli.text.chat import (
    SENTINEL,
    ChatTemplate,
    Message,
    any_of,
    dropped,
    shared_prefix,
    with_reasoning,
    with_sentinel,
)
from slm_cli.text.templates import no_end_token

_THINK_TAG_AT_END = re.compile(r"<(?P<slash>/?)(?P<name>[\w:]*think\w*)>\s*\Z")
_TAG = re.compile(r"<[^<>\s]*>|\[/?[A-Z_]+\]")
_TAG_WORD_OR_CHARACTER = re.compile(rf"{_TAG.pattern}|\w+|.", re.DOTALL)


class ReplyFormat(NamedTuple):
    """How a template frames a plain reply. The parts are empty where it does not show them."""

    header: str = ""
    """From the end of the user's text to the end of the prompt."""
    opening: str | None = None
    """From there to the reply's text, or None if the rendering does not continue the prompt."""
    closing: str = ""
    """After the text of the last reply."""
    separator: str = ""
    """From the text of an earlier reply to the user's next."""


class TargetFinder:
    """Works on messages that `template.adapt` has returned."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template

    def prompt_and_target(
        self, history: Sequence[Message], reply: Message, variables: Mapping[str, Any]
    ) -> tuple[str, str]:
        prompt, whole = self._render_both(history, reply, variables)
        if whole.startswith(prompt):
            unmatched, added = "", whole[len(prompt) :]
        else:
            unmatched, added = self._diverging_ends(history, reply, variables)
        target = self._through_stop(added)
        missing = _missing_part(reply, target)
        if not (unmatched or missing):
            return prompt, target

        if not (missing or reply.get("reasoning_content")):
            # The prompt may open a block of reasoning, which the template closes only around some.
            whole = self.template.render(
                [*history, with_reasoning(reply, SENTINEL)], variables, add_generation_prompt=False
            )
            if whole.startswith(prompt + SENTINEL):
                return prompt, self._through_stop(whole[len(prompt + SENTINEL) :])
        return prompt, self._fitted_target(prompt, reply, target, missing)

    def predicted_target(self, reply: Message) -> str | None:
        """A guess without rendering, for plain text that a template has no cause to trim or split."""
        form, text = self.format, reply["content"]
        if (
            reply.get("tool_calls")
            or reply.get("reasoning_content")
            or text != text.strip()
            or _TAG.search(text)
        ):
            return None
        return (
            self._through_stop(form.opening + text + form.closing)
            if form.header and form.opening is not None
            else None
        )

    def _fitted_target(self, prompt: str, reply: Message, target: str, missing: str | None) -> str:
        """For a template that cuts a reply, or ends a prompt with something that a finished turn lacks."""
        think = _THINK_TAG_AT_END.search(prompt[-80:])
        has_own_opening = not missing and not think and self.template.control_names.match(target)
        if not (reply.get("tool_calls") or has_own_opening) and (think or not reply.get("reasoning_content")):
            return self._through_stop(_as_written(reply, think) + self.format.closing)
        if missing:
            raise dropped(f'"{missing}" of a reply')
        if not think:
            return target
        closing = f"</{think['name']}>"
        if not think["slash"]:
            return target if closing in target else closing + target
        if reply.get("reasoning_content"):
            raise dropped('"reasoning_content" of a reply, since its prompt turns reasoning off')
        return target.removeprefix(closing)

    def _render_both(
        self, history: Sequence[Message], reply: Message, variables: Mapping[str, Any]
    ) -> tuple[str, str]:
        return (
            self.template.render(history, variables, add_generation_prompt=True),
            self.template.render([*history, reply], variables, add_generation_prompt=False),
        )

    def _diverging_ends(
        self, history: Sequence[Message], reply: Message, variables: Mapping[str, Any]
    ) -> tuple[str, str]:
        """The ends of the prompt and of the finished turn, from where they differ after the last message."""
        marked = [*history[:-1], *map(with_sentinel, history[-1:])]
        prompt, whole = self._render_both(marked, reply, variables)
        if SENTINEL in prompt and SENTINEL in whole:
            prompt, whole = prompt.rpartition(SENTINEL)[2], whole.rpartition(SENTINEL)[2]
        if whole.startswith(prompt):
            return "", whole[len(prompt) :]
        units = _TAG_WORD_OR_CHARACTER.findall(prompt)  # so that they never part inside a tag
        shared = len("".join(units[: shared_prefix(units, _TAG_WORD_OR_CHARACTER.findall(whole))]))
        return prompt[shared:], whole[shared:]

    def _through_stop(self, added: str) -> str:
        """Cut after the first stop token. If there is none, one replaces the template's closing text."""
        if stop := self._stop_pattern.search(added):
            return added[: stop.end()]
        return added.removesuffix(self.format.closing) + self._appended_stop

    @cached_property
    def format(self) -> ReplyFormat:
        # Each text is one rare symbol, which a template can neither shorten nor write itself.
        question = {"role": "user", "content": "\N{TETRAGRAM FOR CENTRE}"}
        reply = {"role": "assistant", "content": "\N{TETRAGRAM FOR FULL CIRCLE}"}
        follow_up = {"role": "user", "content": "\N{TETRAGRAM FOR MIRED}"}
        with suppress(SlmError):
            prompt, whole = self._render_both([question], reply, {})
            later = self.template.render([question, reply, follow_up], {}, add_generation_prompt=False)
            before, found, closing = whole.rpartition(reply["content"])
            if found:
                return ReplyFormat(
                    header=prompt.partition(question["content"])[2],
                    opening=before[len(prompt) :] if before.startswith(prompt) else None,
                    closing=closing,
                    separator=later.partition(reply["content"])[2].partition(follow_up["content"])[0],
                )
        return ReplyFormat()

    @cached_property
    def _stop_names(self) -> list[str]:
        """The model's stop tokens, and the template's end of a turn, at which a base model may not stop."""
        tokenizer, find_controls = self.template.tokenizer, self.template.control_names.findall
        names = {token: name for name, token in tokenizer.controls.items()}
        stops = [names[token] for token in (tokenizer.eos_id, *tokenizer.stop_ids) if token in names]
        closing, separator = find_controls(self.format.closing), find_controls(self.format.separator)
        end_of_turn = closing[: shared_prefix(closing, separator)]
        if end_of_turn and set(stops).isdisjoint(end_of_turn):
            stops.append(end_of_turn[0])
        if not stops:
            raise no_end_token(tokenizer)
        return stops

    @cached_property
    def _stop_pattern(self) -> re.Pattern[str]:
        return any_of(self._stop_names)

    @cached_property
    def _appended_stop(self) -> str:
        """Some models stop at the header of the user's next turn, as GLM does. Others get the end token."""
        header = self._stop_pattern.match(self.format.separator)
        return header[0] if header else self._stop_names[0]


def _missing_part(reply: Message, target: str) -> str | None:
    """The field of `reply` that `target` lacks words of. A template may change tags, spacing and case."""
    parts = {"content": reply["content"] or "", "reasoning_content": reply.get("reasoning_content", "")}
    if len(reply) == 2 and parts["content"].strip() in target:  # the usual reply
        return None
    calls = [call["function"] for call in reply.get("tool_calls", ())]
    keys = [key for call in calls if isinstance(call["arguments"], dict) for key in call["arguments"]]
    parts["tool_calls"] = " ".join([*(call["name"] for call in calls), *keys])
    shown = _words(target)
    for name, text in parts.items():
        words = _words(_TAG.sub(" ", text))
        if words - shown:
            return name
        shown -= words
    return None


def _words(text: str) -> Counter[str]:
    return Counter(re.findall(r"[^\W_]+", re.sub(r"\\+[nrt]", " ", text.casefold())))  # JSON may escape them


def _as_written(reply: Message, think: re.Match[str] | None) -> str:
    """The reply's own text, fitted to the `think` tag that ends its prompt."""
    text = reply["content"].strip()
    if not think:
        return str(text)
    opening, closing = f"<{think['name']}>", f"</{think['name']}>"
    if reasoning := reply.get("reasoning_content"):
        text = f"{opening}\n{reasoning.strip()}\n{closing}\n\n{text}"
    if think["slash"]:  # the prompt has closed its block
        return str(text)
    if text.startswith(opening) or closing in text:
        return str(text.removeprefix(opening).lstrip())
    return f"{closing}\n\n{text}"
