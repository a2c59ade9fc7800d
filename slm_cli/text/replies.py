"""Conversations as training sequences, whose loss covers what the model must write at chat time.

A reply's prompt is the rendering of the messages before it, exactly as chat gives it. Its target is what the
template adds for the reply, up to and including a stop token. If the next prompt continues this prompt and
target, the two replies share a sequence. If the template has rewritten the history, a new sequence starts.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from slm_cli.errors import SlmError
from slm_cli.text.chat import (
    SENTINEL,
    Chat,
    ChatTemplate,
    Message,
    any_of,
    dropped,
    shared_prefix,
    with_reasoning,
    with_sentinel,
)
from slm_cli.text.templates import no_end_token
from slm_cli.text.tokenizer import Tokenizer

MAX_HISTORY = 128
"""Where each reply needs a sequence of its own, it sees from half this many messages to this many.

Otherwise a conversation's tokens would grow with the square of its length.
"""

TRAINING_DATE = datetime(2025, 1, 1)
"""What a template that writes the date is told, so that the same data gives the same tokens on any day."""

_THINK_TAG_AT_END = re.compile(r"<(?P<slash>/?)(?P<name>[\w:]*think\w*)>\s*\Z")
_TAG = re.compile(r"<[^<>\s]*>|\[/?[A-Z_]+\]")
_TAG_WORD_OR_CHARACTER = re.compile(rf"{_TAG.pattern}|\w+|.", re.DOTALL)


class TrainingSequence(NamedTuple):
    ids: list[int]
    is_target: list[bool]


@dataclass
class _Transcript:
    """The text of a sequence, and the start and end of each target in it."""

    text: str
    targets: list[tuple[int, int]]


class _ReplyFormat(NamedTuple):
    """How a template frames a plain reply. The parts are empty where it does not show them."""

    header: str = ""
    """From the end of the user's text to the end of the prompt."""
    opening: str | None = None
    """From there to the reply's text, or None if the rendering does not continue the prompt."""
    closing: str = ""
    """After the text of the last reply."""
    separator: str = ""
    """From the text of an earlier reply to the user's next."""


class ReplyEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.template = ChatTemplate(tokenizer, TRAINING_DATE)
        self.shortened = 0
        """How many conversations had replies that could not be given all of their history."""

    def sequences(self, chat: Chat) -> list[TrainingSequence]:
        """There are none if the conversation has no reply to train on."""
        chat = self.template.adapt(chat)
        replies = [index for index, message in enumerate(chat.messages) if _is_trained(message)]
        if not replies:
            return []
        self.template.check(Chat(chat.messages[: replies[-1]], chat.variables))
        if len(replies) > 2 and (transcript := self._single_transcript(chat, replies)):
            # Each reply that merges with its prompt takes a sequence, and so a copy of the history.
            sequences = list(islice(self._encode(transcript), MAX_HISTORY // 2 + 1))
            if len(sequences) <= MAX_HISTORY // 2:
                return sequences
        self.shortened += replies[-1] >= MAX_HISTORY
        return [sequence for item in self._transcripts(chat, replies) for sequence in self._encode(item)]

    def _transcripts(self, chat: Chat, replies: list[int]) -> list[_Transcript]:
        """The general case, which renders the history twice for each reply."""
        transcripts: list[_Transcript] = []
        step = MAX_HISTORY // 2  # the start moves in steps, so that replies can still share a sequence
        for index in replies:
            history = _history(chat.messages, index, max(0, index // step - 1) * step)
            try:
                prompt, target = self._prompt_and_target(history, chat.messages[index], chat.variables)
            except SlmError:
                if index == replies[-1] or any(message["role"] == "user" for message in history):
                    raise
                continue  # an opening greeting, for which this template has no prompt
            if not (transcripts and prompt.startswith(transcripts[-1].text)):
                transcripts.append(_Transcript("", []))
            transcripts[-1].text = prompt + target
            transcripts[-1].targets.append((len(prompt), len(prompt) + len(target)))
        return transcripts

    def _single_transcript(self, chat: Chat, replies: list[int]) -> _Transcript | None:
        """The same in linear time, or None if the template has not simply appended each turn.

        The first and last replies are rendered in full. The others are looked for in the last prompt.
        """
        messages, first, last = chat.messages, replies[0], replies[-1]
        with suppress(SlmError):  # the general case will meet the error again, if it is real
            first_prompt, first_target = self._prompt_and_target(
                messages[:first], messages[first], chat.variables
            )
            prompt, last_target = self._prompt_and_target(messages[:last], messages[last], chat.variables)
            if not prompt.startswith(first_prompt + first_target):
                return None
            end = len(first_prompt) + len(first_target)
            targets = [(len(first_prompt), end)]
            for index in range(first + 1, last):
                if messages[index]["role"] != "assistant":
                    continue
                for header, target in self._expected_forms(chat, index, prompt):
                    if (found := prompt.find(header + target, end)) >= 0:
                        break
                else:
                    return None
                start = found + len(header)
                end = start + len(target)
                if _is_trained(messages[index]):
                    targets.append((start, end))
            return _Transcript(
                prompt + last_target, [*targets, (len(prompt), len(prompt) + len(last_target))]
            )
        return None

    def _expected_forms(self, chat: Chat, index: int, last_prompt: str) -> Iterator[tuple[str, str]]:
        """What may stand for a reply in a later prompt: the end of its own prompt, and its target."""
        reply, form = chat.messages[index], self._format
        is_plain = not (reply.get("tool_calls") or reply.get("reasoning_content"))
        if is_plain and form.opening is not None and form.header and last_prompt.endswith(form.header):
            text = reply["content"]
            if text == text.strip() and not _TAG.search(text):  # else the template might trim or split it
                yield form.header, self._through_stop(form.opening + text + form.closing)
        history = _history(chat.messages, index, max(0, index - 3))
        prompt, target = self._prompt_and_target(history, reply, chat.variables)
        yield prompt[-max(len(form.header), 1) :], target

    def _prompt_and_target(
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

    def _fitted_target(self, prompt: str, reply: Message, target: str, missing: str | None) -> str:
        """For a template that cuts a reply, or ends a prompt with something that a finished turn lacks."""
        think = _THINK_TAG_AT_END.search(prompt[-80:])
        has_own_opening = not missing and not think and self.template.control_names.match(target)
        if not (reply.get("tool_calls") or has_own_opening) and (think or not reply.get("reasoning_content")):
            return self._through_stop(_as_written(reply, think) + self._format.closing)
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
        return added.removesuffix(self._format.closing) + self._appended_stop

    @cached_property
    def _format(self) -> _ReplyFormat:
        # Each text is one rare symbol, which a template can neither shorten nor write itself.
        question = {"role": "user", "content": "\N{TETRAGRAM FOR CENTRE}"}
        reply = {"role": "assistant", "content": "\N{TETRAGRAM FOR FULL CIRCLE}"}
        follow_up = {"role": "user", "content": "\N{TETRAGRAM FOR MIRED}"}
        with suppress(SlmError):
            prompt, whole = self._render_both([question], reply, {})
            later = self.template.render([question, reply, follow_up], {}, add_generation_prompt=False)
            before, found, closing = whole.rpartition(reply["content"])
            if found:
                return _ReplyFormat(
                    header=prompt.partition(question["content"])[2],
                    opening=before[len(prompt) :] if before.startswith(prompt) else None,
                    closing=closing,
                    separator=later.partition(reply["content"])[2].partition(follow_up["content"])[0],
                )
        return _ReplyFormat()

    @cached_property
    def _stop_names(self) -> list[str]:
        """The model's stop tokens, and the template's end of a turn, at which a base model may not stop."""
        tokenizer, find_controls = self.template.tokenizer, self.template.control_names.findall
        names = {token: name for name, token in tokenizer.controls.items()}
        stops = [names[token] for token in (tokenizer.eos_id, *tokenizer.stop_ids) if token in names]
        closing, separator = find_controls(self._format.closing), find_controls(self._format.separator)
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
        header = self._stop_pattern.match(self._format.separator)
        return header[0] if header else self._stop_names[0]

    def _encode(self, transcript: _Transcript) -> Iterator[TrainingSequence]:
        """One sequence, after one more for each earlier target whose first token would merge with its prompt.

        The model must go on from the prompt's own ids, while later prompts have the merged token.
        """
        ids: list[int] = []
        is_target: list[bool] = []
        targets = iter(transcript.targets)
        start, end = next(targets)
        position = 0
        branch: list[int] | None = None  # the ids of the present target's own sequence, if it needs one
        prompt_length = 0
        for text, control in self.template.split(transcript.text)[:-1]:
            added = self.template.encode(text, is_start=not ids)
            control_id = self.template.tokenizer.controls[control]
            if position <= start <= position + len(text):
                before = self.template.encode(text[: start - position], is_start=not ids)
                prompt_length = len(ids) + len(before)
                if added[: len(before)] != before:
                    after = self.template.encode(text[start - position :], is_start=False, continued=True)
                    branch = [*ids, *before, *after, control_id]
            elif branch is not None:
                branch += [*added, control_id]
            ids += added
            ids.append(control_id)
            position += len(text) + len(control)
            if position < end:
                continue
            is_target += [False] * (prompt_length - len(is_target))
            if branch is None:
                is_target += [True] * (len(ids) - prompt_length)
            else:
                yield TrainingSequence(
                    branch, [False] * prompt_length + [True] * (len(branch) - prompt_length)
                )
            branch = None
            start, end = next(targets, (start, end))
        if True in is_target:
            length = len(is_target) - is_target[::-1].index(True)
            yield TrainingSequence(ids[:length], is_target[:length])


def _is_trained(message: Message) -> bool:
    if message["role"] != "assistant" or message.get("weight") == 0:
        return False
    return bool(message.get("tool_calls") or message.get("reasoning_content") or message["content"].strip())


def _history(messages: Sequence[Message], end: int, start: int) -> Sequence[Message]:
    """The messages before `end`, less the turns before `start`. The system message and the question stay."""
    if start == 0:
        return messages[:end]
    preamble = next(index for index, message in enumerate(messages) if message["role"] != "system")
    question = next((at for at in range(start, -1, -1) if messages[at]["role"] == "user"), None)
    if question is None:
        return messages[:end]
    while start > question + 1 and messages[start]["role"] != "assistant":  # a result needs its call
        start -= 1
    return [*messages[:preamble], messages[question], *messages[max(start, question + 1) : end]]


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
