"""Conversations: fitting one into the context, and remembering its turns."""

import logging
from bisect import bisect_left
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any

from slm_cli.data.messages import BadRow
from slm_cli.data.records import read_chat
from slm_cli.decode.engine import Engine
from slm_cli.decode.request import Completion, Prompt
from slm_cli.decode.settings import Sampling
from slm_cli.errors import SlmError, UsageError
from slm_cli.text.chat import Chat, ChatTemplate, Message, shared_prefix
from slm_cli.text.stream import decode_spelt

logger = logging.getLogger(__name__)


class Conversation:
    """The messages that the model can still see. Each turn computes only what the cache lacks."""

    def __init__(self, engine: Engine, messages: Sequence[Message] = (), **fields: Any) -> None:
        """`fields` are those that a row may have beside its messages, such as `tools`."""
        chat = read_conversation(messages, fields)
        self.messages, self._variables = list(chat.messages), chat.variables
        self._engine, self._template = engine, engine.template

    def reset(self) -> None:
        """Forget all but the system message."""
        del self.messages[_preamble(self.messages) :]

    @property
    def system(self) -> str:
        return "\n".join(message["content"] for message in self.messages[: _preamble(self.messages)])

    def set_system(self, text: str) -> None:
        """Replace the system message, and keep the turns."""
        system = read_conversation([{"role": "system", "content": text}], {}).messages
        self.messages[: _preamble(self.messages)] = system

    def add(self, text: str, role: str = "user") -> None:
        self.messages += read_conversation([{"role": role, "content": text}], {}).messages

    def reply(self, sampling: Sampling) -> Generator[str | Completion, None, None]:
        """Answer the last message, as `Engine.stream` would, and keep the first sample as far as it got."""
        chat = with_defaults(Chat(self.messages, self._variables), self._template, sampling.is_constrained)
        self.messages, prompt = fit_chat(self._engine, chat, sampling)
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
        return decode_spelt(self._engine.tokenizer, ids, tags)


def reply_prompts(engine: Engine, chats: Iterable[tuple[str, Chat]], sampling: Sampling) -> list[Prompt]:
    """The prompt of each conversation, which comes with the name that an error gives it."""
    prompts = []
    for name, chat in chats:
        try:
            chat = with_defaults(chat, engine.template, sampling.is_constrained)
            prompts.append(fit_chat(engine, chat, sampling)[1])
        except SlmError as error:
            raise (UsageError if isinstance(error, UsageError) else SlmError)(f"{name}: {error}") from None
    return prompts


def with_defaults(chat: Chat, template: ChatTemplate, is_constrained: bool) -> Chat:
    """A grammar holds from the first token, so a template that can leave out reasoning is told to."""
    if not isinstance(chat.variables.get("enable_thinking", False), bool):
        raise UsageError("enable_thinking must be true or false, without quotes.")
    template.check_switches(chat.variables)
    if not is_constrained or "enable_thinking" not in template.source:
        return chat
    if chat.variables.get("enable_thinking"):
        raise UsageError(
            "A reply that must follow a schema, a regex or a tool has no place for reasoning. "
            "Leave out enable_thinking."
        )
    return Chat(chat.messages, {**chat.variables, "enable_thinking": False})


def fit_chat(engine: Engine, chat: Chat, sampling: Sampling) -> tuple[list[Message], Prompt]:
    """The messages that leave room for a reply, and their prompt. The oldest turns go first."""
    messages, context = list(chat.messages), engine.context
    preamble = messages[: _preamble(messages)]
    if len(messages) == len(preamble):
        raise UsageError("There is no message to answer. End the conversation with a user's message.")

    def encode(turns: Sequence[Message]) -> list[int]:
        return engine.template.prompt_ids(Chat([*preamble, *turns], chat.variables))

    limit = context - min(sampling.max_new_tokens, context // 4)
    ids = encode(messages[len(preamble) :])
    if len(ids) > limit:
        # Dropping turns spoils the cache, so drop enough to leave room for the next few as well.
        limit -= context // 8
        starts = [at for at, message in enumerate(messages) if message["role"] == "user"]
        if dropped := bisect_left(
            starts[:-1], True, key=lambda start: len(encode(messages[start:])) <= limit
        ):
            del messages[len(preamble) : starts[dropped]]
            ids = encode(messages[len(preamble) :])
            turns = "turn" if dropped == 1 else f"{dropped} turns"
            logger.warning(f"The context of {context:,} tokens is full: dropped the oldest {turns}.")
    may_overflow = len(ids) + sampling.max_new_tokens > context
    pinned = shared_prefix(ids, encode([{"role": "user", "content": ""}])) if may_overflow else 0
    return messages, Prompt(messages[-1]["content"], ids, pinned, is_turn=True)


def _preamble(messages: Sequence[Message]) -> int:
    """How many system messages open a conversation."""
    return shared_prefix([message["role"] for message in messages], ["system"] * len(messages))


def read_conversation(messages: Sequence[Message], fields: Mapping[str, Any]) -> Chat:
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
