"""Tool calls and reasoning, read from a reply in the form that the model's template writes them."""

import copy
import json
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slm_cli.decode.engine import Engine
from slm_cli.decode.json_schema import json_rule
from slm_cli.decode.reply import ReplyParser, spelt_controls
from slm_cli.decode.request import Prompt
from slm_cli.decode.settings import Sampling
from slm_cli.errors import SlmError
from slm_cli.text.chat import ChatTemplate
from slm_cli.text.tool_calls import CallFormat
from slm_cli.text.vocabularies import load_tokenizer
from tests.decode.fakes import FakeBackend, drain

BYTES = load_tokenizer("bytes")
TAGGED = CallFormat.of(ChatTemplate(BYTES))


def template_with(calls):
    return (
        "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]"
        "{% if m.tool_calls %}" + calls + "{% else %}{{ m.content }}{% endif %}"
        "{{ eos_token }}\n{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
    )


# Bare JSON as Llama 3 has it, and a list with ids after a control token as Mistral has it.
BARE = template_with(
    "{% if m.tool_calls | length > 1 %}{{ raise_exception('one call') }}{% endif %}"
    '{"name": "{{ m.tool_calls[0].function.name }}", '
    '"parameters": {{ m.tool_calls[0].function.arguments | tojson }}}'
)
LISTED = template_with(
    "<|turn|>[{% for call in m.tool_calls %}"
    '{"name": "{{ call.function.name }}", '
    '"arguments": {{ call.function.arguments | tojson }}, "id": "{{ call.id }}"}'
    "{{ '' if loop.last else ', ' }}{% endfor %}]"
)


def parse(text, cuts=(), **options):
    parser, edges = ReplyParser(TAGGED, {"f", "g"}, **options), [0, *sorted(cuts), len(text)]
    parts = [parser.push(text[start:end]) for start, end in pairwise(edges)]
    parts.append(parser.push("", last=True))
    calls = [(call.name, json.loads(call.arguments)) for part in parts for call in part.calls]
    return "".join(part.reasoning for part in parts), "".join(part.content for part in parts), calls


CALL = '<tool_call>\n{"name": "f", "arguments": {"a": "</tool_call>"}}\n</tool_call>'
PARSED = ("f", {"a": "</tool_call>"})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" plain <tool", ("", " plain <tool", [])),
        (f"<think>\nhm</think>\n\nWait. {CALL}", ("hm", "Wait. ", [PARSED])),
        (
            f'{CALL}<tool_call>{{"name":"g","arguments":{{}}}}</tool_call> bye',
            ("", "bye", [PARSED, ("g", {})]),
        ),
        ('<tool_call>{"arguments": {}, "name": "g"}', ("", "", [("g", {})])),
        ("<think>cut off", ("cut off", "", [])),
        ("a <think>b</think>", ("", "a <think>b</think>", [])),
        (CALL[:-20], ("", CALL[:-20], [])),
        (CALL.replace('"f"', '"h"'), ("", CALL.replace('"f"', '"h"'), [])),
    ],
)
def test_a_reply_is_taken_apart_and_what_does_not_parse_stays_text(text, expected):
    assert parse(text) == expected


def test_bare_json_is_a_call_only_at_the_start_and_in_any_layout():
    bare = CallFormat.of(ChatTemplate(BYTES.with_settings(chat_template=BARE)))
    call = '{\n "type":"function","name":"f","parameters":{"a":1}}'
    assert ReplyParser(bare).push(call, last=True) == ("", "", (("f", '{"a": 1}'),))
    for text in (f"Here: {call}", '{"name": "Ada", "age": 3}'):
        assert ReplyParser(bare).push(text, last=True) == ("", text, ())


def test_a_name_outside_the_json():
    marked = template_with(
        "{% for call in m.tool_calls %}[CALL]{{ call.function.name }}[ARGS]"
        "{{ call.function.arguments | tojson }}{% endfor %}"
    )
    calls = CallFormat.of(ChatTemplate(BYTES.with_settings(chat_template=marked)))
    text = '[CALL]f[ARGS]{"a":1}[CALL] g.h [ARGS] {}[CALL]i[ARGS]{'
    assert calls.parse(text) == ([("f", '{"a":1}'), ("g.h", "{}")], "[CALL]i[ARGS]{")


def test_reasoning_that_the_prompt_opened_and_that_a_grammar_rules_out():
    assert parse("hm</think>yes", in_reasoning=True) == ("hm", "yes", [])
    assert parse("<think>x", may_reason=False) == ("", "<think>x", [])


@given(
    pieces=st.lists(
        st.sampled_from(["<think>", "</think>", CALL, "<tool_call>", " ", "\n", "<", "x"]), max_size=6
    ),
    cuts=st.lists(st.integers(0, 120), max_size=12),
)
def test_the_parts_do_not_depend_on_how_the_text_arrives(pieces, cuts):
    text = "".join(pieces)
    assert parse(text, [min(cut, len(text)) for cut in cuts]) == parse(text)


@pytest.mark.parametrize("source", [None, BARE, LISTED], ids=["tagged", "bare", "listed"])
@pytest.mark.parametrize("start", ["calls", "text_then_calls"])
def test_whatever_the_grammar_allows_is_parsed(source, start, byte_level):
    tokenizer = copy.copy(byte_level).with_settings(chat_template=source, eos_id=0)
    calls = CallFormat.of(ChatTemplate(tokenizer))
    text = "" if start == "calls" or calls.is_bare else "Hm. "
    opening = [*tokenizer.encode(text), *([1] if source == LISTED else tokenizer.encode(calls.trigger))]

    def logits(tokens):
        row = np.random.default_rng(len(tokens)).standard_normal(tokenizer.size)
        if start != "calls" and len(tokens) <= len(opening):
            row[opening[len(tokens) - 1]] = 100
        return row

    engine = Engine(FakeBackend(logits, vocab_size=tokenizer.size, block_size=1024), tokenizer)
    schema = {"type": "object", "properties": {"x": {"type": "boolean"}}, "required": ["x"]}
    rules = calls.lark_rules(dict.fromkeys(("get", "get_all"), json_rule(schema)), is_single=False)
    prompt = Prompt("", [5], is_turn=True, spelt=spelt_controls(engine.template, calls))
    for seed in range(3):
        mask = engine.grammars.mask(f"start: {start}\n{rules}")
        engine.add(prompt, Sampling(seed=seed, max_new_tokens=1000), mask=mask)
        part = ReplyParser(calls).push(drain(engine)[-1].completion.text, last=True)
        assert part.content == text and part.calls
        for call in part.calls:
            assert call.name in ("get", "get_all") and list(json.loads(call.arguments)) == ["x"]


@pytest.mark.parametrize("calls", ["{{ m.content }}", "<f={{ m.tool_calls[0].function.name }}>no JSON</f>"])
def test_a_template_without_readable_calls_is_refused(calls):
    with pytest.raises(SlmError, match="no tool calls that slm can read"):
        CallFormat.of(ChatTemplate(BYTES.with_settings(chat_template=template_with(calls))))
