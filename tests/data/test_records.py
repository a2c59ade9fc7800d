"""The table of row schemas, as `prepare` applies it."""

import csv
import json
import logging
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slm_cli.data.messages import BadRow
from slm_cli.data.prepare import prepare
from slm_cli.data.records import RowReader
from slm_cli.data.schemas import FIELDS
from slm_cli.data.sources import Source
from slm_cli.errors import SlmError
from slm_cli.text.replies import ReplyEncoder
from slm_cli.text.vocabularies import load_tokenizer

BYTES = load_tokenizer("bytes")


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def reply(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def shown(corpus):
    """The text with short headers, `$` for the end token, and what the loss counts in brackets."""
    text = b""
    for ids, is_target in corpus.sequences():
        for at, token in enumerate(ids.tolist()):
            text += b"[" * bool(is_target[at] and not is_target[at - 1])
            text += bytes([token]) if token < 256 else b"$]" if is_target[at] else b"$"
    text = text.decode()
    for header in ("User", "Assistant", "System", "Tools", "Tool", "Documents"):
        text = text.replace(f"### {header}:\n", f"{header}: ")
    return text.replace("\n\n", " | ").replace("\n", " ")


@pytest.fixture
def prepared(tmp_path):
    def prepared(*rows, kind="jsonl", **options):
        path = tmp_path / f"a.{kind}"
        if kind == "parquet":
            pq.write_table(pa.Table.from_pylist(rows), path)
        elif kind == "csv":
            with path.open("w", newline="") as file:
                writer = csv.DictWriter(file, list(rows[0]))
                writer.writeheader()
                writer.writerows(
                    {k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in row.items()}
                    for row in rows
                )
        else:
            path.write_text("\n".join(map(json.dumps, rows)))
        return prepare(Source(str(path), **options), BYTES)

    return prepared


Q, A, B = user("q"), reply("a"), reply("b")
PLAIN = "User: q | Assistant: [a$]"
SYSTEM = "System: s | " + PLAIN
CONTEXT = "User: q | c | Assistant: [a$]"
SECOND = "User: p | Assistant: b$ " + PLAIN
THINKS = "User: q | Assistant: [<think> r </think> | a$]"
FUNCTION = {"name": "f", "arguments": {"x": 1}}
AS_TEXT = {"name": "f", "arguments": '{"x":1}'}
CALLS = (
    'Tools: {"type": "function", "function": {"name": "f"}} | User: q | '
    'Assistant: [<tool_call> {"name": "f", "arguments": {"x": 1}} </tool_call>$] Tool: 2 | Assistant: [a$]'
)
RESULT = {"role": "tool", "content": "2"}

ROWS = {
    "messages": ({"messages": [Q, A], "id": 7, "score": 0.5, "label": "maths"}, PLAIN),
    "parts": (
        {"conversation": [user([{"type": "text", "text": "q"}]), reply([{"type": "text", "text": "a"}])]},
        PLAIN,
    ),
    "prompt, completion": ({"prompt": "q", "completion": " a", "label": True}, PLAIN),
    "prompt, response": ({"Prompt": "q", "Response": "a"}, PLAIN),
    "input, output": ({"input": "q", "output": "a"}, PLAIN),
    "GSM8K": ({"question": "q", "answer": "a"}, PLAIN),
    "a number": ({"problem": "q", "answer": 0}, "User: q | Assistant: [0$]"),
    "Alpaca with its rendering": (
        {"instruction": "q", "output": "a", "prompt": "Do: q", "text": "q a"},
        PLAIN,
    ),
    "Alpaca with history": (
        {"system": "s", "history": [["p", "b"]], "instruction": "q", "input": "c", "output": "a"},
        "System: s | User: p | Assistant: [b$] " + CONTEXT,
    ),
    "Dolly": ({"instruction": "q", "context": "c", "response": "a", "category": "qa"}, CONTEXT),
    "instruction and question": ({"instruction": "q", "question": "c", "answer": "a"}, CONTEXT),
    "OpenOrca": ({"system_prompt": "s", "question": "q", "response": "a"}, SYSTEM),
    "system beside messages": ({"system": "s", "messages": [Q, A]}, SYSTEM),
    "system twice": ({"system": "s", "messages": [{"role": "developer", "content": "s"}, Q, A]}, SYSTEM),
    "two systems": (
        {"system": "t", "messages": [{"role": "system", "content": "s"}, Q, A]},
        SYSTEM.replace("s |", "t | s |"),
    ),
    "context beside messages": ({"context": "c", "messages": [Q, A]}, CONTEXT),
    "instruction beside messages": ({"instruction": "c", "messages": [Q, A]}, CONTEXT),
    "prompt beside messages": ({"prompt": "q", "messages": [Q, A]}, PLAIN),
    "response beside messages": ({"messages": [Q], "response": "a"}, PLAIN),
    "documents": ({"messages": [Q, A], "documents": [{"text": "d"}]}, 'Documents: {"text": "d"} | ' + PLAIN),
    "weight": ({"messages": [user("p"), reply("b", weight=0), Q, reply("a", weight=1)]}, SECOND),
    "loss": ({"messages": [user("p"), reply("b", loss=False), Q, reply("a", loss=True)]}, SECOND),
    "masked": ({"messages": [user("p"), reply("b", masked=True), Q, reply("a", masked=False)]}, SECOND),
    "contexts": ({"question": "q", "contexts": ["c"], "answer": "a"}, CONTEXT),
    "a chain of thought": ({"Question": "q", "Complex_CoT": "r", "Response": "a"}, THINKS),
    "calls beside a prompt": (
        {"prompt": "q", "tool_calls": [FUNCTION]},
        'User: q | Assistant: [<tool_call> {"name": "f", "arguments": {"x": 1}} </tool_call>$]',
    ),
    "TRL's prompt and completion": ({"prompt": [user("p"), B, Q], "completion": [A]}, SECOND),
    "preference as text": ({"prompt": "q", "chosen": "a", "rejected": "b"}, PLAIN),
    "preference as messages": ({"prompt": [user("p"), B, Q], "chosen": [A], "rejected": [B]}, SECOND),
    "preference after messages": ({"messages": [user("p"), B, Q], "chosen": A, "rejected": B}, SECOND),
    "preference without a prompt": (
        {"chosen": [user("p"), B, Q, A], "rejected": [user("p"), B, Q, B]},
        SECOND,
    ),
    "UltraFeedback": ({"prompt": "q", "chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A]}, PLAIN),
    "Orca pairs": ({"system": "s", "question": "q", "chosen": "a", "rejected": "b"}, SYSTEM),
    "OpenAI's preference": (
        {"input": {"messages": [Q]}, "preferred_output": [A], "non_preferred_output": [B]},
        PLAIN,
    ),
    "HH-RLHF": (
        {"chosen": "\n\nHuman: q\n\nAssistant: a", "rejected": "\n\nHuman: q\n\nAssistant: b"},
        PLAIN,
    ),
    "reasoning_content": ({"messages": [Q, reply("a", reasoning_content="r")]}, THINKS),
    "thinking": ({"messages": [Q, reply("a", thinking="r")]}, THINKS),
    "thinking as a part": (
        {"messages": [Q, reply([{"type": "thinking", "thinking": "r"}, {"text": "a"}])]},
        THINKS,
    ),
    "reasoning beside a reply": ({"question": "q", "reasoning": "r", "answer": "a"}, THINKS),
    "OpenAI's tools": (
        {
            "tools": [{"type": "function", "function": {"name": "f"}}],
            "messages": [
                Q,
                {"role": "assistant", "tool_calls": [{"id": "1", "function": AS_TEXT}]},
                RESULT,
                A,
            ],
        },
        CALLS,
    ),
    "OpenAI's functions": (
        {
            "functions": [{"name": "f"}],
            "messages": [Q, reply(None, function_call=FUNCTION), {"role": "function", "content": "2"}, A],
        },
        CALLS,
    ),
    "ShareGPT's tools": (
        {
            "tools": '[{"name": "f"}]',
            "conversations": [
                {"from": role, "value": value}
                for role, value in [
                    ("human", "q"),
                    ("function_call", json.dumps(FUNCTION)),
                    ("observation", "2"),
                    ("gpt", "a"),
                ]
            ],
        },
        CALLS,
    ),
}


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "csv"])
@pytest.mark.parametrize("name", ROWS)
def test_each_schema_in_each_format(prepared, name, kind):
    row, expected = ROWS[name]
    if (name, kind) == ("thinking as a part", "parquet"):  # a column has one type
        row = {"messages": [user([{"text": "q"}]), row["messages"][1]]}
    assert shown(prepared(row, kind=kind)) == expected


def test_the_padding_of_parquet_is_not_taught_but_a_null_in_json_is(prepared):
    def calling(**arguments):
        return {"messages": [Q, reply(None, tool_calls=[{"name": "f", "arguments": arguments}])]}

    assert shown(prepared(calling(x=1), calling(y=2), kind="parquet")) == shown(
        prepared(calling(x=1), calling(y=2))
    )
    assert '{"x": null}' in shown(prepared(calling(x=None)))


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
@pytest.mark.parametrize(
    ("field", "no", "yes"), [("label", False, True), ("label", 0, 1), ("weight", 0.0, 1.0)]
)
def test_a_row_labelled_false_is_skipped_and_counted(prepared, field, no, yes, kind):
    rows = [{"prompt": "q", "completion": "b", field: no}, {"prompt": "q", "completion": "a", field: yes}]
    corpus = prepared(*rows, kind=kind)
    assert shown(corpus) == PLAIN and "1 labelled false skipped" in corpus.summary


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"messages": [user([{"type": "image_url", "image_url": {"url": "a.png"}}]), A]}, "'image_url'"),
        ({"messages": [Q, A], "images": ["a.png"]}, "'images'"),
        ({"messages": [Q, reply("a", weight=0.5)]}, "weight is 0.5"),
        ({"question": "q", "option_a": "x", "option_b": "y", "answer": "a"}, '"option_a"'),
        ({"messages": [Q, A], "label": 3}, "label is 3"),
        ({"messages": [Q, {"role": "assistent", "content": "a"}, Q, A]}, "role 'assistent'"),
        ({"messages": [user("q", tool_calls=[FUNCTION]), A]}, "only a reply can have tool_calls"),
        ({"messages": [Q, reply("", tool_calls=[{"name": "f", "arguments": "{x"}])]}, "arguments of f"),
        ({"messages": [Q, A], "tools": "a calculator"}, "tools should be a JSON list"),
        ({"messages": [Q, A], "chat_template_kwargs": {"persona": "pirate"}}, "no switch 'persona'"),
        ({"question": "q", "choices": ["a", "b"], "answer": 0}, '"choices"'),
    ],
)
def test_what_cannot_be_taught_is_refused_by_name(prepared, row, named):
    with pytest.raises(SlmError, match=f"a.jsonl, line 2: .*{named}"):
        prepared({"messages": [Q, A]}, row)


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_unread_fields_are_named_once(prepared, caplog, kind):
    row = {"id": kind, "problem": "q", "solution": "a", "answer": "b", "history": [user("p", toxic=False), B]}
    with caplog.at_level(logging.INFO):
        prepared(row, row, kind=kind)
    assert caplog.text.count("not used: id, answer, toxic (in messages).") == 1


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"prompt": "t", "completion": "a"}, {"text_field": "prompt"}),
        ({"text": "t", "prompt": "q", "response": "a", "label": 0, "images": ["a.png"]}, {}),
        ({"chosen": "t", "rejected": "b"}, {}),
    ],
)
def test_rows_that_are_text(prepared, row, options):
    corpus = prepared(row, **options)
    assert not corpus.is_chat and corpus.read(0, 9).tolist() == list(b"t")


def test_a_named_field_may_hold_the_turns(prepared):
    assert (
        shown(prepared({"system": "s", "dialog": [Q, A], "messages": [Q, B]}, text_field="dialog")) == SYSTEM
    )


def test_a_preference_pair_keeps_its_rejected_conversation():
    example = RowReader().record({"system": "s", "prompt": "q", "chosen": "a", "rejected": "b"})
    assert example.rejected == [*example.messages[:2], B]


def test_a_conversation_in_several_sequences_counts_once(tmp_path):
    (tmp_path / "a.jsonl").write_text(
        json.dumps({"messages": [user("p"), B, Q, A]}) + "\n" + json.dumps(ROWS["GSM8K"][0])
    )
    tokenizer = BYTES.with_settings(chat_template="{% for m in messages %}{{ m.content }}.{% endfor %}")
    corpus = prepare(Source(str(tmp_path / "a.jsonl")), tokenizer)
    assert (
        shown(corpus) == "p.[b$]p.b.q.[a$]q.[a$]"
        and "2 conversations (1 split into several" in corpus.summary
    )
    assert (corpus.folder / "firsts.bin").read_bytes() == bytes([1, 0, 1])


def test_a_reply_to_nothing_is_skipped_and_counted(prepared):
    corpus = prepared({"prompt": None, "completion": "b"}, {"prompt": "q", "completion": "a"})
    assert shown(corpus) == PLAIN and "1 without a prompt skipped" in corpus.summary


MESSAGE_KEYS = [
    "content",
    "tool_calls",
    "function",
    "name",
    "arguments",
    "thinking",
    "weight",
    "type",
    "text",
]
values = st.recursive(
    st.sampled_from([None, 0, 1.5, True, "", " ", "a", "[", "{}", "\n\nHuman: ", Q, A, RESULT, FUNCTION]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from([*MESSAGE_KEYS, "messages"]), inner, max_size=3)
        | st.builds(
            lambda turn, extra: turn | extra,
            st.sampled_from([Q, A, RESULT]),
            st.dictionaries(st.sampled_from(MESSAGE_KEYS), inner, max_size=2),
        )
    ),
    max_leaves=5,
)


@given(
    st.sampled_from([row for row, _ in ROWS.values()]),
    st.dictionaries(
        st.sampled_from(["text", *(names[0] for names in FIELDS.values()), "input"]), values, max_size=2
    ),
)
def test_any_row_is_read_or_refused_with_a_message(row, damage):
    with suppress(BadRow, SlmError):
        record = RowReader().record(row | damage)
        if not isinstance(record, str):
            assert all(isinstance(text, str) for text in record.texts())
            assert all(ids[-1] == BYTES.eos_id for ids, _ in ReplyEncoder(BYTES).sequences(record))


def test_a_row_may_switch_thinking_off():
    example = RowReader().record({"messages": [Q, A], "enable_thinking": "false"})
    assert example.variables == {"enable_thinking": False}


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_an_object_as_the_reply_trains_as_json(prepared, kind):
    row = {"prompt": "q", "completion": {"name": "Ada", "role": "author"}}
    assert shown(prepared(row, kind=kind)) == 'User: q | Assistant: [{"name": "Ada", "role": "author"}$]'
