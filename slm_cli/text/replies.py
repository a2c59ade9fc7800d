"""Conversations as training sequences, whose loss covers what the model must write at chat time.

Each reply has a prompt and a target. If the next prompt continues them, the two replies share a sequence.
If the template has rewritten the history, a new sequence starts.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from typing import NamedTuple

from slm_cli.errors import SlmError
from slm_cli.text.chat import (
    Chat,
    ChatTemplate,
    Message,
)
from slm_cli.text.targets import TargetFinder
from slm_cli.text.tokenizer import Tokenizer

MAX_HISTORY = 128
"""Where each reply needs a sequence of its own, it sees from half this many messages to this many.

Otherwise a conversation's tokens would grow with the square of its length.
"""

TRAINING_DATE = datetime(2025, 1, 1)
"""What a template that writes the date is told, so that the same data gives the same tokens on any day."""


class TrainingSequence(NamedTuple):
    ids: list[int]
    is_target: list[bool]


@dataclass
class _Transcript:
    """The text of a sequence, and the start and end of each target in it."""

    text: str
    targets: list[tuple[int, int]]


class ReplyEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.template = ChatTemplate(tokenizer, TRAINING_DATE)
        self._targets = TargetFinder(self.template)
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
                prompt, target = self._targets.prompt_and_target(
                    history, chat.messages[index], chat.variables
                )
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
            first_prompt, first_target = self._targets.prompt_and_target(
                messages[:first], messages[first], chat.variables
            )
            prompt, last_target = self._targets.prompt_and_target(
                messages[:last], messages[last], chat.variables
            )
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
        reply, header = chat.messages[index], self._targets.format.header
        if last_prompt.endswith(header) and (target := self._targets.predicted_target(reply)):
            yield header, target
        history = _history(chat.messages, index, max(0, index - 3))
        prompt, target = self._targets.prompt_and_target(history, reply, chat.variables)
        yield prompt[-max(len(header), 1) :], target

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
