"""Conversations to ids, through the one Jinja template that training, chat and the exports share."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from itertools import islice, zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from slm_cli.errors import SlmError
from slm_cli.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jinja2 import Template

Message = Mapping[str, Any]


@dataclass(frozen=True)
class Chat:
    """A conversation, as a template is given it."""

    messages: Sequence[Message]

    def __iter__(self) -> Iterator[Message]:
        return iter(self.messages)

    def texts(self) -> Iterator[str]:
        return (message["content"] for message in self.messages)


PLAIN_TEMPLATE = r"""
{%- for message in messages -%}
{%- if message['role'] == 'assistant' -%}
{{ '### Assistant:\n' + message['content'] | trim + eos_token + '\n' }}
{%- elif message['role'] == 'user' -%}
{{ '### User:\n' + message['content'] | trim + '\n\n' }}
{%- else -%}
{{ '### System:\n' + message['content'] | trim + '\n\n' }}
{%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{ '### Assistant:\n' }}{%- endif -%}
""".strip()

# CyberSLM encodes each segment by itself, so each gains a space. The one after <bos> or <eos> is
# added by the tokenizer; `gap` supplies the others.
CYBERSLM_TEMPLATE = r"""
{{- bos_token -}}
{%- set state = namespace(gap='', header='### Assistant:\n') -%}
{%- for message in messages -%}
{%- set text = message['content'] | trim -%}
{%- if message['role'] == 'assistant' -%}
{{ state.gap + state.header + (' ' + text if text else '') + eos_token }}
{%- if state.header -%}{{ '\n\n' }}{%- endif -%}
{%- elif message['instruction'] is defined -%}
{{ state.gap + '### Instruction:\n' + message['instruction'] + '\n\n' }}
{%- if message['input'] -%}{{ '### Input:\n' + message['input'] + '\n\n' }}{%- endif -%}
{{ '### Response:\n' }}
{%- elif message['role'] == 'user' -%}
{{ state.gap + '### User:\n' + text + '\n\n' }}
{%- elif message['role'] != 'system' or not loop.first -%}
{{ state.gap + '### System:\n' + text + '\n\n' }}
{%- elif text -%}
{{ 'System: ' + text + '\n\n' }}
{%- endif -%}
{%- if message['instruction'] is defined -%}
{%- set state.gap = '' -%}{%- set state.header = '' -%}
{%- elif text or message['role'] != 'system' or not loop.first -%}
{%- set state.gap = ' ' -%}
{%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{ state.gap + state.header }}{%- endif -%}
""".strip()


class ChatIds(NamedTuple):
    ids: list[int]
    is_reply: list[bool]
    """True for the assistant's replies and their end tokens."""


class _Marks(NamedTuple):
    """Three characters that follow, through the rendering, what the messages wrote."""

    shield: str
    """Breaks up the name of a control token."""
    opening: str
    closing: str
    """These two surround a reply, inside any white space that a template may trim."""

    @classmethod
    def unused_in(cls, messages: Sequence[Message]) -> "_Marks":
        text = "".join(value for message in messages for value in message.values())
        used = set() if text.isascii() else set(text)
        unused = (chr(code) for code in range(0xF0000, 0x110000) if chr(code) not in used)
        if len(marks := list(islice(unused, 3))) < 3:
            raise SlmError("The conversation holds every private-use character. Remove some of them.")
        return cls(*marks)

    def apply(self, message: Message, control_names: re.Pattern[str]) -> Message:
        fields = {
            key: control_names.sub(lambda name: self.shield.join(name[0]), value)
            for key, value in message.items()
        }
        if message["role"] == "assistant" and (reply := fields["content"].strip()):
            fields["content"] = fields["content"].replace(reply, self.opening + reply + self.closing, 1)
        return fields

    def remove(self, text: str) -> str:
        return text.replace(self.shield, "").replace(self.opening, "").replace(self.closing, "")


def default_template(tokenizer: Tokenizer) -> str:
    """The template for a tokenizer that brings none."""
    if tokenizer.eos_id not in tokenizer.controls.values():
        raise SlmError(
            f"The vocabulary {tokenizer} has no end token, so a reply could never end. "
            "Chat needs a model with a gpt2, sentencepiece, bytes or hub vocabulary."
        )
    if tokenizer.bos_id is None:
        return PLAIN_TEMPLATE
    if (tokenizer.bos_id, tokenizer.eos_id) == (2, 3) and tokenizer.adds_space:
        return CYBERSLM_TEMPLATE
    return "{{- bos_token -}}\n" + PLAIN_TEMPLATE


def encode_chat(tokenizer: Tokenizer, messages: Sequence[Message], *, add_generation_prompt: bool) -> ChatIds:
    """The ids of a conversation. Only the template can write control tokens, never a message."""
    control_names = _any_of(tuple(tokenizer.controls))
    marks = _Marks.unused_in(messages)
    marked = [marks.apply(message, control_names) for message in messages]
    parts = control_names.split(_render(tokenizer, marked, add_generation_prompt))

    chat = ChatIds([], [])
    for text, control in zip_longest(parts[::2], parts[1::2]):
        continued = bool(chat.ids) and not tokenizer.restarts_after_control
        ends_reply = control is not None and text.rstrip().endswith(marks.closing)
        ids = tokenizer.encode(marks.remove(text), continued=continued)
        is_reply = [False] * len(ids)
        # The ids are always those of the whole text. Encoding a start of it only locates a reply in them.
        for reply in re.finditer(f" ?{marks.opening}[^{marks.closing}]*", text):
            start, stop = reply.span()
            first = shared_prefix(ids, tokenizer.encode(marks.remove(text[:start]), continued=continued))
            last = len(ids)
            if text[stop + 1 :].strip() or not ends_reply:
                last = shared_prefix(ids, tokenizer.encode(marks.remove(text[:stop]), continued=continued))
            is_reply[first:last] = [True] * (last - first)
        chat.ids.extend(ids)
        chat.is_reply.extend(is_reply)
        if control is not None:
            chat.ids.append(tokenizer.controls[control])
            chat.is_reply.append(ends_reply)
    return chat


def shared_prefix(a: Sequence[object], b: Sequence[object]) -> int:
    """How many items two sequences share from their start."""
    return next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _render(tokenizer: Tokenizer, messages: Sequence[Message], add_generation_prompt: bool) -> str:
    source = tokenizer.chat_template or default_template(tokenizer)
    names: dict[int | None, str] = {token: name for name, token in tokenizer.controls.items()}
    try:
        return _compile(source).render(
            messages=messages,
            add_generation_prompt=add_generation_prompt,
            bos_token=names.get(tokenizer.template_bos_id, ""),
            eos_token=names.get(tokenizer.eos_id, ""),
        )
    except Exception as error:  # a template is a program, and can fail in any way
        raise SlmError(f"The model's chat template refuses this conversation: {error}") from error


@lru_cache(maxsize=8)
def _compile(source: str) -> "Template":
    """With the options and helpers that transformers gives templates."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def raise_exception(message: str) -> NoReturn:
        raise ValueError(message)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    helpers = {"raise_exception": raise_exception, "strftime_now": lambda form: datetime.now().strftime(form)}
    # {% generation %} only tells transformers where replies are.
    source = re.sub(r"(\{%-?\s*)generation(?=\s*-?%\})", r"\1if true", source)
    return sandbox.from_string(re.sub(r"(\{%-?\s*end)generation", r"\1if", source), helpers)


@lru_cache(maxsize=8)
def _any_of(names: tuple[str, ...]) -> re.Pattern[str]:
    longest_first = sorted(names, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
