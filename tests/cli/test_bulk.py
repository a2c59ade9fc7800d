"""Answers in bulk, constraints on the command line, and a model's own sampling defaults."""

import json
import re

import pytest

import slm_cli
from slm_cli.checkpoint.native import save_native
from slm_cli.decode.engine import Engine
from slm_cli.evaluate.answers import same_answer
from slm_cli.text.templates import PLAIN_TEMPLATE
from slm_cli.text.vocabularies import load_tokenizer
from tests.decode.fakes import FakeBackend
from tests.models import random_weights, small_config
from tests.serve.servers import parrot, saying

THINKING = "{% if enable_thinking is false %}«direct»{% endif %}" + PLAIN_TEMPLATE


@pytest.fixture
def model(monkeypatch):
    tokenizer = load_tokenizer("bytes").with_settings(chat_template=THINKING)
    own = slm_cli.Model(Engine(FakeBackend(parrot, block_size=1024), tokenizer))
    monkeypatch.setattr("slm_cli.api.load", lambda *_, **__: own)
    return own


@pytest.fixture(scope="module")
def ckpt(tmp_path_factory):
    config, path = small_config("smolgpt", block_size=128), tmp_path_factory.mktemp("model") / "m.safetensors"
    save_native(path, config, random_weights(config), load_tokenizer("bytes"))
    return path


def write_rows(path, *rows, encoding="utf-8"):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\r\n" for row in rows), encoding)
    return path


def texts(result):
    return [json.loads(line)["text"] for line in result.out.splitlines()]


def test_each_row_gets_a_reply_in_one_batch(slm, model, tmp_path):
    rows = [
        {"prompt": "«one»", "id": 1},
        {"messages": [*saying("a longer two"), {"role": "assistant", "content": "«left out»"}]},
        {"instruction": "«three»", "output": "«left out»"},
        {"prompt": "", "system": "«its own»", "messages": [{"role": "user", "content": "Hi"}]},
        {"prompt": "Hi"},
    ]
    command = (
        "chat",
        "--ckpt=x",
        "--prompts-file",
        write_rows(tmp_path / "p.jsonl", *rows, encoding="utf-8-sig"),
    )
    result = slm(*command, "--system=«given»", "--json")
    assert texts(result) == ["one", "a longer two", "three", "its own", "given"]
    assert "not used: id" in result.err and max(map(len, model.engine.backend.calls)) == 5
    (tmp_path / "p.txt").write_text("«one»\n\n«two»\n", "utf-8")
    assert slm("chat", "--ckpt=x", "--prompts-file", tmp_path / "p.txt").out == "one\n---\ntwo\n"
    write_rows(tmp_path / "p.jsonl", rows[0], {"text": "a"})
    assert "line 2 has nothing to answer" in slm(*command, status=1).err


def test_chat_many(model):
    assert [done.text for done in model.chat_many(["«a»", saying("bb")], num_samples=2)] == [
        "a",
        "a",
        "bb",
        "bb",
    ]
    assert model.chat_many([]) == []
    for wrong, cause in [
        ("text", "list of conversations"),
        (saying("a"), "Conversation 0"),
        (["a", []], "Conversation 1"),
    ]:
        with pytest.raises(slm_cli.SlmError, match=cause):
            model.chat_many(wrong)


def test_template_switches_and_no_reasoning_under_a_grammar(slm, model):
    command = ("chat", "--ckpt=x", "--prompt=Hi", "--json")
    assert texts(slm(*command, '--chat-template-kwargs={"enable_thinking": false}')) == ["direct"]
    assert texts(slm(*command, "--regex=[a-z]+")) == ["direct"]
    thinking = '--chat-template-kwargs={"enable_thinking": true}'
    assert "no place for reasoning" in slm(*command, "--regex=a", thinking, status=2).err
    assert "JSON object" in slm(*command, "--chat-template-kwargs={a: 1}", status=2).err


def test_answers_are_scored_and_misses_listed(slm, model, tmp_path):
    call = '<tool_call>{"name": "f", "arguments": {"b": 1, "a": 2}}</tool_call>'
    calls = [{"name": "f", "arguments": {"a": 2, "b": 1}}]
    path = write_rows(
        tmp_path / "a.jsonl",
        {"prompt": "« Paris\n»", "completion": "Paris"},
        {"prompt": '«{"b":[1.0],"a":"é"}»', "completion": '{"a": "\\u00e9", "b": [1]}'},
        {"prompt": "«<think>hm</think>4»", "completion": "4", "reasoning": "Add them."},
        {"prompt": f"«{call}»", "tool_calls": calls},
        {"prompt": "«paris»", "completion": "Paris"},
        {"prompt": f"«Paris{' ' * 99}!»", "completion": "Paris"},
        {"prompt": "«bad»", "completion": "bad", "label": False},
    )
    command = ("eval", "--ckpt=x", "--answers", path)
    scores = json.loads(slm(*command, "--json").out)
    assert (scores["exact_match"], scores["rows"], "misses" in scores) == (4 / 6, 6, False)
    misses = json.loads(slm(*command, "--json", "--misses").out)["misses"]
    assert [(miss["place"][-6:], miss["was_cut"]) for miss in misses] == [("line 5", False), ("line 6", True)]
    listed = slm(*command, "--misses")
    assert (
        "answer:   paris" in listed.out
        and "66.7% (95% interval 30.0% to 90.3%)" in listed.out
        and "Leaving out 1" in listed.err
    )
    write_rows(path, {"prompt": "a"})
    assert "line 1: there is no reply" in slm(*command, status=1).err
    assert "need --answers" in slm("eval", "--ckpt=x", "--misses", status=2).err


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        ("true", "1"),
        ("[1, 2]", "[2, 1]"),
        ('"1"', "1"),
        ("9007199254740993", "9007199254740992.0"),
        ("{", "{}"),
    ],
)
def test_json_that_differs(found, expected):
    assert not same_answer(found, expected)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_constraints_on_the_command_line(slm, ckpt, tmp_path, backend):
    schema = tmp_path / "schema.json"
    schema.write_text('{"type": "array", "items": {"enum": ["é"]}, "minItems": 2, "maxItems": 2}', "utf-16")
    command = ("--ckpt", ckpt, "--backend", backend, "--device=cpu", "--prompt=a", "--seed=1")
    assert json.loads(slm("chat", *command, "--json-schema", schema).out) == ["é", "é"]
    assert re.fullmatch(r"a\d-\d\n", slm("generate", *command, r"--regex=\d-\d").out)
    assert "was cut at 3" in slm("generate", *command, "--json-schema", schema, "--max-new-tokens=3").err
    schema.write_text("{'type': 1}")
    assert "schema.json is not JSON" in slm("generate", *command, "--json-schema", schema, status=1).err


def test_generation_config_supplies_defaults_and_survives_conversion(slm, ckpt, tmp_path):
    from transformers import GenerationConfig

    folder = tmp_path / "hf"
    slm("convert", ckpt, folder)
    config = json.loads((folder / "generation_config.json").read_text())

    def set_defaults(**values):
        (folder / "generation_config.json").write_text(json.dumps(config | values))

    def variety(*options):
        result = slm(
            "generate", "--ckpt", folder, "--num-samples=3", "--max-new-tokens=20", "--json", *options
        )
        return len(set(texts(result))), "".join(re.findall("(?:Sampling|Not using) .*", result.err))

    set_defaults(do_sample=False)
    assert variety() == (1, "Sampling with the model's own temperature 0.")
    assert variety("--temperature=1") == (3, "")
    set_defaults(top_k=-1)
    assert "Not using the top_k" in variety()[1]

    set_defaults(do_sample=True, top_k=20, top_p=0.8, repetition_penalty=1.1)
    expected = {"temperature": 1.0, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1}
    slm("convert", folder, tmp_path / "own.safetensors")
    slm("convert", tmp_path / "own.safetensors", tmp_path / "back")
    assert slm_cli.load(tmp_path / "own.safetensors").sampling_defaults == expected
    (tmp_path / "text.txt").write_text("".join(f"Line {number} of a text.\n" for number in range(400)))
    slm(
        "train",
        "chat",
        "--init-from",
        folder,
        "--data",
        tmp_path / "text.txt",
        "--out",
        tmp_path / "run",
        "--set=train.steps=1",
    )
    assert slm_cli.load(tmp_path / "run").sampling_defaults == {"temperature": 1.0, "top_k": 20, "top_p": 0.8}
    assert GenerationConfig.from_pretrained(tmp_path / "back").to_dict().items() >= expected.items()
