"""The commands of `slm chat`, and its word wrap."""

import io
import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

import slm_cli
from slm_cli.cli.wrapping import WordWrapper
from tests.decode.fakes import fake_engine


@pytest.fixture
def chat(slm, monkeypatch):
    monkeypatch.setattr("slm_cli.api.load", lambda *_, **__: slm_cli.Model(fake_engine(block_size=512)))

    def run(*lines):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\n".join(lines).encode())))
        shown = slm("chat", "--ckpt=x", "--max-new-tokens=3", "--ignore-eos", "--json")
        return [json.loads(line) for line in shown.out.splitlines()], shown.err

    return run


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("/rest", "Did you mean /reset?"),
        ("  /Clear ", "//clear"),
        ("/top_p=0.5", "/set top-p?"),
        ("/exit now", "takes nothing"),
        ("/set temprature 1", "Did you mean temperature?"),
        ("/set top-p 2", "at most 1"),
        ("/set temperature nan", "temperature must be"),
        ("/set seed x", "whole number"),
        ("/set top-k", "a name and a value"),
    ],
)
def test_a_wrong_command_sends_nothing_and_the_chat_goes_on(chat, line, hint):
    [reply], notices = chat(line, "Hi")
    assert hint in notices
    assert reply["prompt_ids"] == chat("Hi")[0][0]["prompt_ids"]


def test_text_may_start_with_a_slash(chat):
    texts = ["/usr/bin is what?", "// a comment", "/* another */", "/ 2", "/2 halves", "a /reset"]
    replies, _ = chat("//reset it", *texts)
    assert [reply["prompt"] for reply in replies] == ["/reset it", *texts]


def test_settings_and_the_system_message_change_in_mid_conversation(chat):
    lines = (
        "One",
        "/set max_new_tokens=5",
        "/set --seed 7",
        "/system Be kind.",
        "Two",
        "/reset",
        "/set",
        "3",
    )
    (first, second, third), notices = chat(*lines)
    assert [len(reply["token_ids"]) for reply in (first, second, third)] == [3, 5, 5]
    seen = [bytes(token for token in reply["prompt_ids"] if token < 256) for reply in (first, second, third)]
    assert [(b"Be kind." in text, b"One" in text) for text in seen] == [(0, 1), (1, 1), (1, 0)]
    assert "max-new-tokens 5, seed 7" in notices


def wrapped(pieces, width):
    wrapper = WordWrapper(lambda: width)
    return "".join(map(wrapper.push, pieces)) + wrapper.flush()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("one two three four", "one two\nthree four"),
        ("a abcdefghijklm b", "a\nabcdefghij\nklm b"),
        ("if x:\n    y = 1\n\nz", "if x:\n    y = 1\n\nz"),
        ("a\tbc def", "a\tbc\ndef"),
        ("我喜欢人工。智能", "我喜欢人\n工。智能"),
        ("cafe\u0301 cafe\u0301s", "cafe\u0301 cafe\u0301s"),
    ],
)
def test_lines_break_between_words(text, expected):
    assert wrapped(text, 10) == expected


@given(st.lists(st.text("abé猫。 \n", max_size=12)), st.integers(2, 20))
def test_wrapping_fits_loses_nothing_and_ignores_the_pieces(pieces, width):
    text, shown = "".join(pieces), wrapped(pieces, width)
    assert shown == wrapped([text], width)
    assert "".join(shown.split()) == "".join(text.split())
    assert max(map(cell_len, shown.split("\n"))) <= width


def test_only_a_terminal_gets_wrapped_replies(slm, monkeypatch):
    reply = ["one two ", "thr", "ee four five six"]
    model = slm_cli.Model(fake_engine(block_size=512))
    [end] = model.generate("a", max_new_tokens=1)
    monkeypatch.setattr(model.engine, "stream", lambda *_: iter([*reply, end]))
    monkeypatch.setattr("slm_cli.api.load", lambda *_, **__: model)
    monkeypatch.setenv("COLUMNS", "15")
    assert slm("chat", "--ckpt=x", "--prompt=/hi").out == "one two three four five six\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert slm("chat", "--ckpt=x", "--prompt=/hi").out == "one two three\nfour five six\n"
