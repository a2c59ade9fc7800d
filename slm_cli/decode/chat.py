"""Conversations: fitting one into the context, and remembering its turns."""

import logging
from bisect import bisect_left
from collections.abc import Generator, Mapping, Sequence

from slm_cli.decode.engine import Engine
from slm_cli.decode.request import Completion, Prompt
from slm_cli.decode.settings import Sampling
from slm_cli.errors import UsageError
from slm_cli.text.chat import Message, encode_chat, shared_prefix

logger = logging.getLogger(__name__)

_FIELDS = ("role", "content")


class Conversation:
    """The messages that the model can still see. Each turn computes only what the cache lacks."""

    def __init__(self, engine: Engine, messages: Sequence[Message] = ()) -> None:
        self._engine = engine
        self.messages = [_checked(message) for message in messages]

    def reset(self) -> None:
        """Forget all but the system message."""
        del self.messages[self._preamble :]

    def add(self, text: str, role: str = "user") -> None:
        self.messages.append(_checked({"role": role, "content": text}))

    def reply(self, sampling: Sampling) -> Generator[str | Completion, None, None]:
        """Answer the last message, as `Engine.stream` would, and keep the first sample as far as it got."""
        if len(self.messages) == self._preamble:
            raise UsageError("There is no message to answer. End the conversation with a user's message.")
        prompt, pieces, complete = self._prompt(sampling.max_new_tokens), [], False
        try:
            for event in self._engine.stream([prompt], sampling):
                if not isinstance(event, str):
                    complete = True
                elif not complete:
                    pieces.append(event)
                yield event
        finally:
            self.add("".join(pieces), "assistant")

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
        return encode_chat(self._engine.tokenizer, messages, add_generation_prompt=True).ids


def _checked(message: Message) -> dict[str, str]:
    if not isinstance(message, Mapping) or not all(isinstance(message.get(key), str) for key in _FIELDS):
        raise UsageError(f'A message needs text in "role" and "content", unlike {message!r:.80}.')
    return {key: message[key] for key in _FIELDS}
