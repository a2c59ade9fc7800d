"""The chat templates for models that bring none. They use only Jinja that llama.cpp also runs."""

import hashlib

from slm_cli.errors import SlmError
from slm_cli.text.tokenizer import Tokenizer

_TOOLS_AND_DOCUMENTS = r"""
{%- if tools -%}
{{ '### Tools:\n' }}{%- for tool in tools -%}{{ tool | tojson }}{{ '\n' }}{%- endfor -%}{{ '\n' }}
{%- endif -%}
{%- if documents -%}
{{ '### Documents:\n' }}{%- for item in documents -%}{{ item | tojson }}{{ '\n' }}{%- endfor -%}{{ '\n' }}
{%- endif -%}
""".strip()

# Reasoning and tool calls are written with the tags of Hermes and Qwen, which servers know how to parse.
_REPLY = r"""
{%- if 'reasoning_content' in message and message['reasoning_content'] -%}
{{ '<think>\n' + message['reasoning_content'] | trim + '\n</think>\n\n' }}
{%- endif -%}
{{ text }}
{%- if 'tool_calls' in message and message['tool_calls'] -%}
{%- for call in message['tool_calls'] -%}
{%- set called = call['function'] or call -%}
{%- if text or not loop.first -%}{{ '\n' }}{%- endif -%}
{{ '<tool_call>\n{"name": "' + called['name'] + '", "arguments": ' }}
{%- if called['arguments'] is string -%}{{ called['arguments'] }}
{%- else -%}{{ called['arguments'] | tojson }}{%- endif -%}
{{ '}\n</tool_call>' }}
{%- endfor -%}
{%- endif -%}
""".strip()

_TEXT_AND_NAME = r"""
{%- set text = (message['content'] or '') | trim -%}
{%- set name = ' (' + message['name'] + ')' if 'name' in message and message['name'] else '' -%}
""".strip()


def _assembled(template: str) -> str:
    parts = {"TOOLS_AND_DOCUMENTS": _TOOLS_AND_DOCUMENTS, "TEXT_AND_NAME": _TEXT_AND_NAME, "REPLY": _REPLY}
    return "\n".join(parts.get(line, line) for line in template.strip().splitlines())


PLAIN_TEMPLATE = _assembled(r"""
TOOLS_AND_DOCUMENTS
{%- for message in messages -%}
TEXT_AND_NAME
{%- if message['role'] == 'assistant' -%}
{{ '### Assistant:\n' }}
REPLY
{{ eos_token }}{{ '\n' }}
{%- elif message['role'] == 'user' -%}
{{ '### User' + name + ':\n' + text + '\n\n' }}
{%- elif message['role'] == 'tool' -%}
{{ '### Tool' + name + ':\n' + text + '\n\n' }}
{%- else -%}
{{ '### System' + name + ':\n' + text + '\n\n' }}
{%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{ '### Assistant:\n' }}{%- endif -%}
""")

_PLAIN_TEMPLATE_WITH_BOS = "{{- bos_token -}}\n" + PLAIN_TEMPLATE

# CyberSLM encodes each segment by itself, so each gains a space. The one after <bos> or <eos> is
# added by the tokenizer; `gap` supplies the others.
CYBERSLM_TEMPLATE = _assembled(r"""
{{- bos_token -}}
TOOLS_AND_DOCUMENTS
{%- set state = namespace(gap='', header='### Assistant:\n') -%}
{%- for message in messages -%}
TEXT_AND_NAME
{%- if message['role'] == 'assistant' -%}
{{ state.gap + state.header }}
{%- if text or message['reasoning_content'] or message['tool_calls'] -%}{{ ' ' }}{%- endif -%}
REPLY
{{ eos_token }}
{%- if state.header -%}{{ '\n\n' }}{%- endif -%}
{%- elif message['instruction'] is defined -%}
{{ state.gap + '### Instruction:\n' + message['instruction'] + '\n\n' }}
{%- if message['input'] -%}{{ '### Input:\n' + message['input'] + '\n\n' }}{%- endif -%}
{{ '### Response:\n' }}
{%- elif message['role'] == 'user' -%}
{{ state.gap + '### User' + name + ':\n' + text + '\n\n' }}
{%- elif message['role'] == 'tool' -%}
{{ state.gap + '### Tool' + name + ':\n' + text + '\n\n' }}
{%- elif message['role'] != 'system' or not loop.first or name -%}
{{ state.gap + '### System' + name + ':\n' + text + '\n\n' }}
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
""")

DEFAULT_TEMPLATES = (PLAIN_TEMPLATE, _PLAIN_TEMPLATE_WITH_BOS, CYBERSLM_TEMPLATE)

# Checkpoints and prepared data of slm 0.1.0 hold its defaults, known here by the start of their SHA-256.
# Their successors render plain conversations the same, and tools and reasoning too.
_SUCCESSORS = {
    "572b35b0645ab872": PLAIN_TEMPLATE,
    "091f5057fde70330": _PLAIN_TEMPLATE_WITH_BOS,
    "8620b2f792eb4f52": CYBERSLM_TEMPLATE,
}


def default_template(tokenizer: Tokenizer) -> str:
    """The template for a tokenizer that brings none."""
    if tokenizer.eos_id not in tokenizer.controls.values():
        raise no_end_token(tokenizer)
    if tokenizer.bos_id is None:
        return PLAIN_TEMPLATE
    if (tokenizer.bos_id, tokenizer.eos_id) == (2, 3) and tokenizer.adds_space:
        return CYBERSLM_TEMPLATE
    return _PLAIN_TEMPLATE_WITH_BOS


def template_source(tokenizer: Tokenizer) -> str:
    """The template that renders conversations for `tokenizer`."""
    if not (source := tokenizer.chat_template):
        return default_template(tokenizer)
    return _SUCCESSORS.get(hashlib.sha256(source.encode(errors="replace")).hexdigest()[:16], source)


def no_end_token(tokenizer: Tokenizer) -> SlmError:
    return SlmError(
        f"The vocabulary {tokenizer} has no end token, so a reply could never end. "
        "Chat needs a model with a gpt2, sentencepiece, bytes or hub vocabulary."
    )
