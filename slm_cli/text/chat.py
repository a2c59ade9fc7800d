"""Conversations to ids, through the one Jinja template that training, chat and the exports share."""

import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from slm_cli.errors import SlmError
from slm_cli.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jinja2 import Template

Message = Mapping[str, str]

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
    controls = tokenizer.controls
    control_names = _any_of(tuple(controls))
    # Three characters that no message holds mark, through the rendering, what the template did not write.
    shield, opening, closing = marks = _unused_characters(messages)
    marked = []
    for message in messages:
        fields = {
            key: control_names.sub(lambda name: name[0][0] + shield + name[0][1:], value)
            for key, value in message.items()
        }
        if message["role"] == "assistant" and (reply := fields["content"].strip()):
            fields["content"] = fields["content"].replace(reply, opening + reply + closing, 1)
        marked.append(fields)
    parts = control_names.split(_render(tokenizer, marked, add_generation_prompt))

    chat, unmark = ChatIds([], []), dict.fromkeys(map(ord, marks))
    for text, control in zip(parts[::2], [*map(controls.get, parts[1::2]), None], strict=True):
        continued = bool(chat.ids) and not tokenizer.restarts_after_control
        ids = tokenizer.encode(text.translate(unmark), continued=continued)
        is_reply = [False] * len(ids)
        ends_reply = control is not None and text.rstrip().endswith(closing)
        for reply_span in re.finditer(f" ?{opening}[^{closing}]*{closing}?", text):
            first, last = (
                _shared_prefix(ids, tokenizer.encode(text[:end].translate(unmark), continued=continued))
                if end < len(text.rstrip()) or not ends_reply
                else len(ids)
                for end in reply_span.span()
            )
            is_reply[first:last] = [True] * (last - first)
        chat.ids.extend(ids if control is None else [*ids, control])
        chat.is_reply.extend(is_reply if control is None else [*is_reply, ends_reply])
    return chat


def _render(tokenizer: Tokenizer, messages: Sequence[Message], add_generation_prompt: bool) -> str:
    source = tokenizer.chat_template or default_template(tokenizer)
    names = {token: name for name, token in tokenizer.controls.items()}
    bos_id = tokenizer.controls.get("<s>") if tokenizer.bos_id is None else tokenizer.bos_id
    try:
        return _compile(source).render(
            messages=messages,
            add_generation_prompt=add_generation_prompt,
            bos_token="" if bos_id is None else names.get(bos_id, ""),
            eos_token="" if tokenizer.eos_id is None else names.get(tokenizer.eos_id, ""),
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


def _unused_characters(messages: Sequence[Message]) -> tuple[str, str, str]:
    text = "".join(value for message in messages for value in message.values())
    used = set() if text.isascii() else set(text)
    unused: Iterator[str] = (chr(code) for code in range(0xF0000, 0x110000) if chr(code) not in used)
    return next(unused), next(unused), next(unused)


def _shared_prefix(ids: list[int], head: list[int]) -> int:
    """How many of `ids` lie wholly inside the start of their text that `head` encodes."""
    return next(
        (n for n, (a, b) in enumerate(zip(ids, head, strict=False)) if a != b), min(len(ids), len(head))
    )
