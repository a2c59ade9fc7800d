"""The loss covers what the model must write at chat time, through a stop token, under any template."""

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from slm_cli.data.version1.reading import encode_conversation
from slm_cli.errors import SlmError
from slm_cli.text import sandbox
from slm_cli.text.chat import Chat, ChatTemplate
from slm_cli.text.replies import MAX_HISTORY, ReplyEncoder
from slm_cli.text.simple import Bytes
from tests.text.test_chat import CALL, TOOL, conversation

CONTROLS = {name: 256 + n for n, name in enumerate(["<eos>", "<turn>", "<end>", "<think>", "</think>"])}
NAMES = {token: name for name, token in CONTROLS.items()}


def template(reply="{{ m.content }}<end>\n", generation_prompt="<turn>assistant\n", user="{{ m.content }}"):
    return (
        "{% for m in messages %}<turn>{{ m.role }}\n"
        f"{{% if m.role == 'assistant' %}}{reply}{{% else %}}{user}<end>\n{{% endif %}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{generation_prompt}{{% endif %}}"
    )


ANSWER = "{{ m.content.split('</think>')[-1] }}<end>\n"
REASONING = (
    "{% if loop.last %}<think>{{ m.reasoning_content or "
    "(m.content.split('</think>')[0].split('<think>')[-1] if '</think>' in m.content else '')"
    " }}</think>{% endif %}"
)
TEMPLATES = {
    "appends": template(),
    "trims": template("{{ m.content | trim }}<end>\n"),
    "keeps only the last reasoning": template(REASONING + ANSWER),
    "cuts all reasoning": template(ANSWER),
    "opens reasoning in the prompt": template(ANSWER, "<turn>assistant\n<think>\n"),
    "prefixes replies": template("Answer: {{ m.content }}<end>\n"),
    "prefixes the prompt": template(generation_prompt="<turn>assistant\n@@ "),
    "changes the case": template("{{ m.content | upper }}<end>\n"),
    "shortens old replies": template("{{ m.content if loop.last else m.content[:3] }}<end>\n"),
    "numbers turns": template("{{ loop.index }}. {{ m.content }}<end>\n"),
    "marks the last message": template(user="{{ '(last) ' if loop.last }}{{ m.content }}"),
    "has no end token": template("{{ m.content }}\n\n"),
    "ends the whole": template(generation_prompt="<turn>assistant\n{% else %}<eos>"),
    "always prompts": template(generation_prompt="") + "<turn>assistant\n",
    "has no generation prompt": template(generation_prompt=""),
}


def tokenizer_with(source, stops=("<eos>",)):
    tokenizer = Bytes(b"", 256 + len(CONTROLS), eos_id=256)
    tokenizer.controls = CONTROLS
    return tokenizer.with_settings(chat_template=source, stop_ids=[CONTROLS[name] for name in stops])


def spelt(ids):
    return b"".join(NAMES[token].encode() if token in NAMES else bytes([token]) for token in ids).decode()


def trained(tokenizer, messages, **variables):
    """Each run of targets with the ids before it, in the order of the conversation."""
    pairs = []
    for ids, is_target in ReplyEncoder(tokenizer).sequences(Chat(messages, variables)):
        assert is_target[-1]
        edges = [
            at
            for at, (a, b) in enumerate(zip([False, *is_target], [*is_target, False], strict=True))
            if a != b
        ]
        pairs += [(ids[:start], ids[start:end]) for start, end in zip(edges[::2], edges[1::2], strict=True)]
    return pairs


def targets(source, messages, **options):
    return [spelt(target) for _, target in trained(tokenizer_with(source, **options), messages)]


def chat_prompts(tokenizer, messages):
    replies = [at for at, m in enumerate(messages) if m["role"] == "assistant" and m.get("weight") != 0]
    return [ChatTemplate(tokenizer).prompt_ids(Chat(messages[:at])) for at in replies]


contents = st.lists(
    st.sampled_from([*" \n1é🙂#", "Yes", "self", "<eos>", "<end>", "assistant\n"]), max_size=5
).map("".join)
replies = contents.filter(str.strip)


@st.composite
def conversations(draw, replies=replies):
    messages = conversation(system=draw(st.none() | contents))
    for _ in range(draw(st.integers(1, 5))):
        question, reply = conversation(draw(contents), draw(replies))
        messages += [question, reply | draw(st.sampled_from([{}, {}, {"weight": 0}]))]
    return messages


@pytest.mark.parametrize("name", TEMPLATES)
@given(conversations(replies | replies.map("<think>Hm, so.</think>{}".format)))
def test_every_reply_is_trained_once_from_the_prompt_that_chat_gives(name, messages):
    tokenizer = tokenizer_with(TEMPLATES[name])
    pairs = trained(tokenizer, messages)
    assert [prompt for prompt, _ in pairs] == chat_prompts(tokenizer, messages)
    wanted = [m["content"] for m in messages if m["role"] == "assistant" and "weight" not in m]
    stop = CONTROLS["<eos>" if name == "has no end token" else "<end>"]
    for (_, target), content in zip(pairs, wanted, strict=True):
        assert target[-1] == stop and {CONTROLS["<eos>"], CONTROLS["<end>"]}.isdisjoint(target[:-1])
        written = content.removeprefix("<think>").strip()
        assert spelt(target[:-1]).rstrip().casefold().endswith(written.casefold())


@pytest.mark.parametrize(
    ("name", "plain", "reasoned"),
    [
        ("appends", "Nine.<end>", "<think>Count on.</think>Nine.<end>"),
        ("keeps only the last reasoning", "<think></think>Nine.<end>", "<think>Count on.</think>Nine.<end>"),
        ("cuts all reasoning", "Nine.<end>", "<think>Count on.</think>Nine.<end>"),
        ("opens reasoning in the prompt", "</think>\n\nNine.<end>", "Count on.</think>Nine.<end>"),
        ("prefixes replies", "Answer: Nine.<end>", "Answer: <think>Count on.</think>Nine.<end>"),
        ("prefixes the prompt", "Nine.<end>", "<think>Count on.</think>Nine.<end>"),
        ("marks the last message", "Nine.<end>", "<think>Count on.</think>Nine.<end>"),
        ("has no end token", "Nine.<eos>", "<think>Count on.</think>Nine.<eos>"),
        ("ends the whole", "Nine.<end>", "<think>Count on.</think>Nine.<end>"),
    ],
)
def test_what_each_template_teaches(name, plain, reasoned):
    assert targets(TEMPLATES[name], conversation("Eight?", "Nine.")) == [plain]
    assert targets(TEMPLATES[name], conversation("Eight?", "<think>Count on.</think>Nine.")) == [reasoned]


def test_reasoning_tags_are_tokens_in_a_reply_and_text_in_a_question():
    ((prompt, target),) = trained(tokenizer_with(template()), conversation("<think>", "<think>a</think>b"))
    assert CONTROLS["<think>"] not in prompt and target == [259, ord("a"), 260, ord("b"), 258]


def test_reasoning_content_is_trained_or_refused():
    messages = [*conversation("q"), {"role": "assistant", "content": "Nine.", "reasoning_content": "Nine"}]
    assert targets(TEMPLATES["keeps only the last reasoning"], messages) == ["<think>Nine</think>Nine.<end>"]
    assert targets(TEMPLATES["opens reasoning in the prompt"], messages) == ["Nine\n</think>\n\nNine.<end>"]
    with pytest.raises(SlmError, match='leave out "reasoning_content"'):
        targets(template(), messages)


def test_a_template_closes_in_its_own_way_the_reasoning_that_its_prompt_opens():
    source = template(
        "{{ 'Steps: ' + m.thinking + '. Final: ' if m.thinking }}{{ m.content }}<end>",
        "<turn>assistant\nSteps: ",
    )
    assert targets(source, conversation("q", "Nine.")) == [". Final: Nine.<end>"]


def test_tool_calls_are_trained_or_refused():
    call = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    messages = [
        *conversation("q"),
        *[call, {"role": "tool", "content": "3"}] * 3,
        *conversation("q", "Three.")[1:],
    ]
    tokenizer = tokenizer_with(None)
    assert len(ReplyEncoder(tokenizer).sequences(Chat(messages, {"tools": [TOOL]}))) == 1
    written = '<tool_call>\n{"name": "add", "arguments": {"b": 1, "a": "é"}}\n</tool_call><eos>'
    assert targets(None, messages) == [written] * 3 + ["Three.<eos>"]
    with pytest.raises(SlmError, match='leave out "tool_calls"'):
        targets(template(), messages[:2])


def test_a_model_that_stops_at_the_next_header_is_taught_that_header():
    source = (
        "{% for m in messages %}{{ '<turn>' if m.role == 'user' else '<end>' }}{{ m.content }}{% endfor %}"
    )
    tokenizer = tokenizer_with(source + "{{ '<end>' if add_generation_prompt }}", stops=("<eos>", "<turn>"))
    (sequence,) = ReplyEncoder(tokenizer).sequences(Chat(conversation("a", "b", "c", "d")))
    assert spelt(sequence.ids) == "<turn>a<end>b<turn>c<end>d<turn>"


def test_the_date_in_a_template_does_not_change_the_tokens():
    ((prompt, _),) = trained(tokenizer_with("{{ strftime_now('%F') }}" + template()), conversation("a", "b"))
    assert spelt(prompt).startswith("2025-01-01")


@given(conversations())
def test_a_reply_that_would_merge_with_its_prompt_goes_on_from_the_prompts_own_ids(tokenizer, messages):
    source = (
        "{% for m in messages %}{{ m.role }} {{ m.content + eos_token }}{% endfor %}"
        "{{ 'assistant ' if add_generation_prompt }}"
    )
    tokenizer = tokenizer.with_settings(chat_template=source)
    pairs = sorted(trained(tokenizer, messages), key=lambda pair: len(pair[0]))
    assert [prompt for prompt, _ in pairs] == chat_prompts(tokenizer, messages)
    wanted = [m["content"] for m in messages if m["role"] == "assistant" and "weight" not in m]
    for (prompt, target), content in zip(pairs, wanted, strict=True):
        whole = tokenizer.decode(tokenizer.encode("assistant " + content))
        assert tokenizer.decode(prompt + target).endswith(whole) and target[-1] == tokenizer.eos_id


@given(conversations())
def test_plain_conversations_keep_the_ids_of_version_1(tokenizer, messages):
    chat = Chat([{"role": message["role"], "content": message["content"]} for message in messages])
    assert ReplyEncoder(tokenizer).sequences(chat) == encode_conversation(tokenizer, chat)


@pytest.mark.parametrize("name", ["appends", "prefixes replies", "keeps only the last reasoning"])
def test_the_work_for_a_long_conversation_grows_with_its_length(name, monkeypatch):
    rendered, render = [], sandbox.render
    monkeypatch.setattr(
        sandbox, "render", lambda text, given: rendered.append(len(given["messages"])) or render(text, given)
    )
    messages = conversation(*map(str, range(600)), system="Be brief.")
    encoder = ReplyEncoder(tokenizer_with(TEMPLATES[name]))
    sequences = encoder.sequences(Chat(messages))
    if name == "keeps only the last reasoning":
        assert (len(sequences), encoder.shortened) == (300, 1) and sum(rendered) < MAX_HISTORY * 600
        last = spelt(sequences[-1].ids)
        assert last.startswith("<turn>system\nBe brief.<end>\n<turn>user\n510<end>") and "599" in last
    else:
        assert len(sequences) == 1 and sum(rendered) < 3 * 600
        assert (
            sum(target and token == CONTROLS["<end>"] for token, target in zip(*sequences[0], strict=True))
            == 300
        )


def segments(tokenizer, *parts):
    """CyberSLM's rule: every segment is encoded by itself. A reply is given in a list."""
    ids, is_reply = [2], [False]
    for part in parts:
        new = (
            [*tokenizer.processor.Encode(part[0]), 3]
            if isinstance(part, list)
            else tokenizer.processor.Encode(part)
        )
        ids, is_reply = ids + new, is_reply + [isinstance(part, list)] * len(new)
    return ids, is_reply


@given(contents, contents, replies)
def test_cyberslm_conversations(cyberslm, system, question, reply):
    messages = [*conversation(question, reply, system=system), *conversation("More", "No", system="Later")]
    expected = segments(
        cyberslm,
        f"System: {system.strip()}\n\n" if system.strip() else "",
        *(f"### User:\n{question.strip()}\n\n", "### Assistant:\n", [reply.strip()], "\n\n"),
        *("### System:\nLater\n\n", "### User:\nMore\n\n", "### Assistant:\n", ["No"]),
    )
    assert ReplyEncoder(cyberslm).sequences(Chat(messages)) == [expected]


@pytest.mark.parametrize("extra", ["", "2 and 3"])
def test_cyberslm_instructions(cyberslm, extra):
    messages = conversation("unused", "5")
    messages[0] |= {"instruction": "Add.", "input": extra}
    header = "### Instruction:\nAdd.\n\n" + f"### Input:\n{extra}\n\n" * bool(extra) + "### Response:\n"
    assert ReplyEncoder(cyberslm).sequences(Chat(messages)) == [segments(cyberslm, header, ["5"])]


def test_text_after_a_control_token_is_encoded_as_its_library_would(metaspace):
    source = "{{ bos_token }}{% for m in messages %}{{ m.content + ' ' + eos_token }}{% endfor %}"
    ((prompt, target),) = trained(metaspace.with_settings(chat_template=source), conversation("if", "else"))
    library = tokenizers.Tokenizer.from_str(metaspace.data.decode())
    assert prompt + target == library.encode("<s>if </s>else </s>").ids
    assert metaspace.decode(target) == "else "
