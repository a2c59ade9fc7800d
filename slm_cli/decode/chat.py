"""Conversations: fitting one into the context, and remembering its turns."""

import logging
from bisect import bisect_left
from collections.abc import Generator, Mapping, Sequence
from itertools import groupby
from typing import Any

from slm_cli.data.messages import BadRow
from slm_cli.data.records import read_chat
from slm_cli.decode.engine import Engine
from slm_cli.decode.request import Completion, Prompt
from slm_cli.decode.settings import Sampling
from slm_cli.errors import UsageError
from slm_cli.text.chat import Chat, ChatTemplate, Message, shared_prefix

logger = logging.getLogger(__name__)


class Conversation:
    """The messages that the model can still see. Each turn computes only what the cache lacks."""

    def __init__(self, engine: Engine, messages: Sequence[Message] = (), **fields: Any) -> None:
        """`fields` are those that a row may have beside its messages, such as `tools`."""
        chat = _read(messages, fields)
        self.messages, self._variables = list(chat.messages), chat.variables
        self._engine, self._template = engine, ChatTemplate(engine.tokenizer)

    def reset(self) -> None:
        """Forget all but the system message."""
        del self.messages[self._preamble :]

    def add(self, text: str, role: str = "user") -> None:
        self.messages += _read([{"role": role, "content": text}], {}).messages

    def reply(self, sampling: Sampling) -> Generator[str | Completion, None, None]:
        """Answer the last message, as `Engine.stream` would, and keep the first sample as far as it got."""
        if len(self.messages) == self._preamble:
            raise UsageError("There is no message to answer. End the conversation with a user's message.")
        prompt = self._prompt(sampling.max_new_tokens)
        pieces: list[str] = []
        first: Completion | None = None
        try:
            for event in self._engine.stream([prompt], sampling):
                if not isinstance(event, str):
                    first = first or event
                elif first is None:
                    pieces.append(event)
                yield event
        finally:
            text = self._with_tags(first) if first else "".join(pieces)
            self.messages.append({"role": "assistant", "content": text})

    def _with_tags(self, completion: Completion) -> str:
        """Its text with the tags of reasoning and tool calls, which decoding omits as control tokens."""
        tags, ids = self._template.reply_tags, completion.token_ids
        if tags.keys().isdisjoint(ids):
            return completion.text
        tokenizer = self._engine.tokenizer
        return "".join(
            "".join(tags[token] for token in run) if is_tag else tokenizer.decode(run)
            for is_tag, run in groupby(ids, tags.__contains__)
        )

    @property
    def _preamble(self) -> int:
        """How many system messages open the conversation."""
        roles = [message["role"] for message in self.messages]
        return shared_prefix(roles, ["system"] * len(roles))

    def _prompt(self, max_new_tokens: int) -> Prompt:
        context, preamble = self._engine.context, self._preamble
        limit = context - min(max_new_tokens, context // 4)
        ids = self._encode(self.messages)
        # Dropping turns spoils the cache, so drop enough to leave room for the next few as well.
        if len(ids) > limit and self._drop_turns(limit - context // 8):
            ids = self._encode(self.messages)
        opening = self._encode([*self.messages[:preamble], {"role": "user", "content": ""}])
        return Prompt(self.messages[-1]["content"], ids, pinned=shared_prefix(ids, opening), is_turn=True)

    def _drop_turns(self, limit: int) -> int:
        """Drop the fewest old turns that bring the prompt within `limit` tokens; never the newest."""
        messages, preamble = self.messages, self._preamble
        starts = [at for at, message in enumerate(messages) if message["role"] == "user"]

        def fits(start: int) -> bool:
            return len(self._encode(messages[:preamble] + messages[start:])) <= limit

        dropped = bisect_left(starts[:-1], True, key=fits)
        if dropped:
            del messages[preamble : starts[dropped]]
            turns = "turn" if dropped == 1 else f"{dropped} turns"
            logger.warning(
                f"The context of {self._engine.context:,} tokens is full: dropped the oldest {turns}."
            )
        return dropped

    def _encode(self, messages: Sequence[Message]) -> list[int]:
        return self._template.prompt_ids(Chat(messages, self._variables))


def _read(messages: Sequence[Message], fields: Mapping[str, Any]) -> Chat:
    """As a row of training data is read, so that the model is prompted as it was trained."""
    try:
        listed = list(messages)
        for message in listed:
            if (
                isinstance(message, Mapping)
                and message.get("role") == "user"
                and message.get("content") is None
            ):
                raise BadRow('a user\'s message needs text in "content".')
        return read_chat({"messages": listed, **fields})
    except BadRow as error:
        raise UsageError(f"Cannot read the conversation: {error}") from None
