"""Rendering a prompt: the default templates, the sandbox, and agreement with transformers."""

from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest

from slm_cli.errors import SlmError
from slm_cli.text import sandbox
from slm_cli.text.chat import Chat, ChatTemplate
from slm_cli.text.templates import default_template
from slm_cli.text.vocabularies import load_tokenizer, word_tokenizer
from tests.text.conftest import hub_file

BYTES = load_tokenizer("bytes")
TOOL = {"type": "function", "function": {"name": "add", "description": "a < b & é", "parameters": {}}}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"b": 1, "a": "é"}}}


def conversation(*texts, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return turns if system is None else [{"role": "system", "content": system}, *turns]


def prompt(template, messages, **variables):
    tokenizer = BYTES.with_settings(chat_template=template)
    return BYTES.decode(ChatTemplate(tokenizer).prompt_ids(Chat(messages, variables)))


def test_control_token_text_stays_text(tokenizer):
    typed = "a " + " ".join(tokenizer.controls) + " \N{MUSICAL SYMBOL PES SUBPUNCTIS}"
    ids = ChatTemplate(tokenizer).prompt_ids(Chat(conversation(typed, typed, "b"), {"documents": [typed]}))
    assert ids.count(tokenizer.eos_id) == 1 and tokenizer.decode(ids).count(typed) == 3


def test_the_default_template_shows_tools_calls_reasoning_and_names():
    messages = [
        {"role": "user", "content": "Sum?", "name": "Ann"},
        {"role": "assistant", "content": "", "reasoning_content": "Use it.", "tool_calls": [CALL]},
        {"role": "tool", "content": "3"},
    ]
    assert prompt(None, messages, tools=[TOOL]) == (
        '### Tools:\n{"type": "function", "function": {"name": "add", "description": "a < b & é", '
        '"parameters": {}}}\n\n### User (Ann):\nSum?\n\n### Assistant:\n<think>\nUse it.\n</think>\n\n'
        '<tool_call>\n{"name": "add", "arguments": {"b": 1, "a": "é"}}\n</tool_call>\n'
        "### Tool:\n3\n\n### Assistant:\n"
    )


def test_a_conversation_starts_with_one_bos_if_its_template_writes_it(cyberslm):
    contents = "{% for m in messages %}{{ m.content }}{% endfor %}"
    for template, count in ((None, 1), ("{{ bos_token }}" + contents, 1), (contents, 0)):
        ids = ChatTemplate(cyberslm.with_settings(chat_template=template)).prompt_ids(Chat(conversation("a")))
        assert ids.count(2) == ids[:1].count(2) == count


USERS_ONLY = "{% for m in messages if m.role in ('user', 'assistant') %}{{ m.content }}{% endfor %}"


@pytest.mark.parametrize(
    ("messages", "variables", "named"),
    [
        (conversation("a", system="a"), {}, r"message 1 \(role system\)"),
        ([*conversation("3"), {"role": "tool", "content": "3"}], {}, r"message 2 \(role tool\)"),
        ([{"role": "user", "content": "Ann", "name": "Ann"}], {}, '"name" of message 1'),
        ([*conversation("a"), {"role": "assistant", "content": "", "tool_calls": [CALL]}], {}, "tool_calls"),
        (conversation("add"), {"tools": [TOOL]}, '"tools"'),
        (conversation("a"), {"documents": [{"title": "a", "text": "b"}]}, '"documents"'),
        (conversation("a"), {"persona": "pirate"}, "no switch 'persona'"),
        ([{"role": "narrator", "content": "a"}], {}, "role 'narrator'"),
    ],
)
def test_what_a_template_would_leave_out_is_refused_by_name(messages, variables, named):
    with pytest.raises(SlmError, match=named):
        prompt(USERS_ONLY, messages, **variables)


def test_a_role_and_a_variable_that_the_template_knows_reach_it():
    template = "{{ persona }}{% for m in messages if m.role == 'narrator' %}:{{ m.content }}{% endfor %}"
    assert prompt(template, [{"role": "narrator", "content": "a"}], persona="pirate") == "pirate:a"


@pytest.mark.parametrize(
    "arguments",
    ["{{ f.arguments }}", "{{ '' + f.arguments }}", "{{ f.arguments | tojson }}", "{{ '' ~ f.arguments }}"],
)
@pytest.mark.parametrize("condition", ["m.content is none", "m.content + '' == ''"])
def test_calls_take_the_form_that_a_template_expects(arguments, condition):
    template = (
        "{% for m in messages %}{% if CONDITION %}{% set f = m.tool_calls[0].function %}{{ f.name }}"
        + arguments
        + "{% else %}{{ m.content }}{% endif %}{% endfor %}"
    ).replace("CONDITION", condition)
    messages = [*conversation("q"), {"role": "assistant", "content": "", "tool_calls": [CALL]}]
    assert prompt(template, messages) == 'qadd{"b": 1, "a": "é"}'


def test_rendering_is_that_of_transformers():
    from transformers.utils.chat_template_utils import render_jinja_template

    template = """{{ tools | tojson(indent=2) }} {{ documents is none }} {{ strftime_now('%Y') }}
    {% macro show(m) %}{{ '%s: %3d' % (m.role, m.content | length) }}
    {{ '{}!'.format(m.missing) }}{% endmacro %}
    {% set ns = namespace(seen=[]) %}
    {% for m in messages if m.content %}
        {% generation %}{{ show(m) ~ loop.length ~ m.content.replace('a', 'b') | center(9) }}
        {% endgeneration %}
        {% set ns.seen = ns.seen + [m.items() | list] %}{% if loop.index > 5 %}{% break %}{% endif %}
    {% endfor %}
    {% filter indent(2) %}{{ ns.seen | map('first') | join('\\n') }}{{ '-' * 2 ** 2 }}{% endfilter %}
    {% for key, value in {'k': (1, 2)}.items() %}{{ ', '.join([key, eos_token[:3]]) }}{{ value }}
    {% endfor %}"""
    messages = conversation("a", "b", "c")
    (expected,), _ = render_jinja_template(
        [messages],
        tools=[TOOL],
        chat_template=template,
        add_generation_prompt=True,
        eos_token="<|endoftext|>",
    )
    assert prompt(template, messages, tools=[TOOL]) == expected and str(datetime.now().year) in expected


@pytest.mark.hub
@pytest.mark.parametrize("repo", ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"])
def test_prompt_ids_are_those_of_transformers(repo):
    from transformers import AutoTokenizer

    hub_file(repo, "tokenizer_config.json")
    path = hub_file(repo, "tokenizer.json")
    ours, theirs = load_tokenizer(path), AutoTokenizer.from_pretrained(path.parent)
    turns = conversation("What is 12 + 3?", "It is 15.", "Café ☕\n\nplease ", " Sure:\n- one", "Thanks")
    for count in (1, 3, 5):
        template = None if ours.chat_template else default_template(ours)
        expected = theirs.apply_chat_template(
            turns[:count], chat_template=template, add_generation_prompt=True, return_dict=False
        )
        assert ChatTemplate(ours).prompt_ids(Chat(turns[:count])) == expected


def repeated(statement):
    return (
        "{% set ns = namespace(a='\\\\') %}{% for i in range(99) %}{% set ns.a = "
        + statement
        + " %}{% endfor %}"
    )


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception('No system role') }}", "No system role"),
        ("{% if", "nexpected"),
        ("{% for i in range(100000) %}{% for j in range(100000) %}{% endfor %}{% endfor %}", "runs for more"),
        ("{% for i in range(100000) if range(100000) | max < 0 %}{% endfor %}", "runs for more"),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}", "runs for more"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 9 ** (9 ** 9) }}", "too large"),
        (repeated("ns.a * ns.a if i else 9"), "too large"),
        ("{{ 'x' * 200000000 }}", "builds a value"),
        ("{{ ['x' * 9999] * 99999 }}", "builds a value"),
        ("{% set a = 'x' * 99999 %}{% for i in range(9999) %}{{ a }}{% endfor %}", "builds a value"),
        (
            "{% set a = 'x' * 99999 %}{% set b %}{% for i in a %}{{ a }}{% endfor %}{% endset %}",
            "builds a value",
        ),
        ("{{ 'x' | center(200000000) }}", "builds a value"),
        ("{{ 'x'.ljust(200000000) }}", "builds a value"),
        ("{{ '%200000000s' % 'x' }}", "builds a value"),
        ("{{ '{:>{}}'.format('x', 200000000) }}", "builds a value"),
        ("{{ ('x' * 99999).replace('x', 'y' * 99999) }}", "builds a value"),
        ("{{ ('x' * 99999).join('y' * 99999) }}", "builds a value"),
        ("{{ range(99999) | map('center', 99999) | list }}", "builds a value"),
        ("{{ [[1]] | tojson(indent=200000000) }}", "builds a value"),
        ("{{ range(99999) | batch(1) | sum(start=[]) }}", "builds a value"),
        ("{{ ['a']" + " | map('tojson')" * 50 + " | list }}", "builds a value"),
        ("{{ lipsum(10 ** 9) }}", "undefined"),
        *[
            (repeated(grow), "builds a value")
            for grow in ("ns.a + ns.a", "ns.a ~ ns.a", "[ns.a, ns.a]", "ns.a | tojson")
        ],
        pytest.param("x" * 500_001, "longer than", id="long"),
    ],
)
def test_a_template_is_sandboxed_and_its_failure_is_a_message(template, cause, monkeypatch):
    if "runs" in cause:
        monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.05)
    with ThreadPoolExecutor(1) as thread, pytest.raises(SlmError, match=f"chat template.*{cause}"):
        thread.submit(prompt, template, conversation("a")).result()


def test_the_size_limit_grows_with_the_conversation():
    text = "word " * 400_000
    template = "{{ ('>' + messages[0].content).replace('word', 'words') | indent(4) }}"
    assert prompt(template, conversation(text)) == ">" + text.replace("word", "words")


def test_a_vocabulary_without_an_end_token_cannot_chat():
    with pytest.raises(SlmError, match="no end token"):
        default_template(word_tokenizer(["a"]))
