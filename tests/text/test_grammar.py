"""Output that follows a schema or a regex, on every kind of vocabulary."""

import json
import re
import threading
import zlib

import jsonschema
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slm_cli.decode.engine import Engine
from slm_cli.decode.request import Prompt
from slm_cli.decode.settings import Sampling
from slm_cli.errors import UsageError
from slm_cli.text.simple import Chars, Words
from tests.decode.fakes import FakeBackend, fake_engine, scripted

PERSON = {
    "type": "object",
    "properties": {
        "größe ①": {"type": "integer", "minimum": -3, "maximum": 250},
        "name": {"type": "string", "maxLength": 6},
        "tags": {"type": "array", "items": {"enum": ["a  b", "<|endoftext|>", None]}, "maxItems": 3},
    },
    "required": ["größe ①", "name"],
}
BOTH = {"type": "object", "properties": {"a": {}, "b": {}}, "required": ["a", "b"]}


def noisy_engine(tokenizer):
    def logits(tokens):
        return np.random.default_rng(zlib.crc32(str(tokens).encode())).standard_normal(tokenizer.size)

    return Engine(FakeBackend(logits, vocab_size=tokenizer.size, block_size=512), tokenizer)


def prompts(engine):
    """After text, at the start of a text, and as a chat turn: a leading space differs in each."""
    return [engine.encode("a"), engine.encode(""), engine.encode("a")._replace(is_turn=True)]


def test_json_validates_and_a_regex_matches(tokenizer):
    engine = noisy_engine(tokenizer)
    for done in engine.generate(prompts(engine), Sampling(json_schema=PERSON, seed=0, num_samples=2)):
        assert done.finish_reason == "eos"
        jsonschema.validate(json.loads(done.text), PERSON | {"additionalProperties": False})
    for regex in (r"[a-z]{2,5} \d/é", r" ?(yes|no)", r"  two spaces\nﬁ[ab]"):
        for done in engine.generate(prompts(engine), Sampling(regex=regex, seed=0, num_samples=2)):
            assert re.fullmatch(regex, done.text, re.ASCII) and done.finish_reason == "eos"


def test_vocabularies_with_few_tokens_and_no_end_token():
    chars = noisy_engine(Chars.of(list('{}": ,0123456789abné\n')))
    schema = {
        "type": "object",
        "properties": {"né": {"type": "integer", "maximum": 9, "minimum": 0}},
        "required": ["né"],
    }
    [done] = chars.generate(["a"], Sampling(json_schema=schema, seed=1))
    assert json.loads(done.text)["né"] in range(10) and done.finish_reason == "eos"
    with pytest.raises(UsageError, match="no token for"):
        chars.generate(["a"], Sampling(regex="abc"))

    words = noisy_engine(Words.of(["a", "internationalist", "internationalism", "cat", "true", "false"]))
    for done in words.generate(["a"], Sampling(regex=" internationalis[tm] cat", num_samples=4)):
        assert re.fullmatch(" internationalis[tm] cat", done.text) and done.finish_reason == "eos"
    [done] = words.generate(["a"], Sampling(json_schema={"type": "boolean"}))
    assert json.loads(done.text) in (True, False)


names = st.text('ab"\\é\n', max_size=3)
schemas = st.recursive(
    st.sampled_from(
        [
            {"type": "boolean"},
            {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
            {"type": "array", "uniqueItems": False, "propertyNames": {"type": "string"}, "maxItems": 0},
            {"type": "string", "minLength": 1, "maxLength": 3},
            {"type": "string", "pattern": r"^[A-C]\d$"},
            {"type": "string", "format": "date"},
            {"type": "integer", "minimum": -20, "exclusiveMaximum": 300, "multipleOf": 3},
            {"type": ["null", "number"], "minimum": 0.5, "maximum": 2},
            {"enum": [1, 12, "x", [1], {"a": None}]},
        ]
    ),
    lambda inner: (
        st.builds(lambda items: {"type": "array", "items": items, "minItems": 1, "maxItems": 2}, inner)
        | st.builds(lambda a, b: {"anyOf": [a, b]}, inner, inner)
        | st.dictionaries(names, inner, min_size=1, max_size=2).map(
            lambda own: {"type": "object", "properties": own, "required": list(own)[:1]}
        )
    ),
    max_leaves=4,
)


@given(schema=schemas, seed=st.integers(0, 99), runs_ahead=st.booleans())
def test_whatever_ends_by_itself_validates(schema, seed, runs_ahead):
    sampling = Sampling(json_schema=schema, seed=seed, temperature=5, max_new_tokens=150)
    [done] = fake_engine(runs_ahead=runs_ahead, block_size=256).generate(["a"], sampling)
    if done.finish_reason == "length":
        assert len(done.token_ids) == 150
    else:
        jsonschema.validate(json.loads(done.text), schema)


@pytest.mark.parametrize("layout", [{}, {"separators": (",", ":")}, {"indent": 2}, {"indent": "\t"}])
def test_a_model_keeps_the_layout_that_it_learnt(layout):
    text = json.dumps({"größe ①": 7, "name": "Al", "tags": [None, "a  b"]}, ensure_ascii=False, **layout)
    engine = fake_engine(scripted("a", text.encode()), block_size=256)
    assert engine.generate(["a"], Sampling(json_schema=PERSON))[0].text == text


def test_white_space_cannot_run_on_and_unlisted_keys_need_permission():
    def written(script, schema):
        engine = fake_engine(scripted("a", script), block_size=256)
        return engine.generate(["a"], Sampling(json_schema=schema, temperature=0, max_new_tokens=60))[0].text

    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    assert json.loads(written(b"{" + b" " * 99, schema)) == {"a": 1}
    extra = b'{"a":1,"b":2}'
    assert json.loads(written(extra, schema)) == {"a": 1}
    for wider in ({"additionalProperties": True}, {"required": ["a", "b"]}, {"allOf": [{"required": ["b"]}]}):
        assert written(extra, schema | wider) == extra.decode()


def test_forced_tokens_share_a_pass_and_logprobs_change_nothing():
    sampling = {"regex": r"The answer is \d, and then \d more\.", "seed": 3}
    engine = fake_engine()
    [done] = engine.generate(["a"], Sampling(**sampling))
    assert len(engine.backend.calls) == 3 and len(done.token_ids) == 33
    [scored] = fake_engine().generate(["a"], Sampling(**sampling, logprobs=True))
    assert scored.text == done.text and len(scored.logprobs) == 33


def test_only_a_cut_is_called_length():
    engine = fake_engine()
    reasons = [
        engine.generate(["a"], Sampling(regex="a{5}", max_new_tokens=n))[0].finish_reason for n in (0, 4, 5)
    ]
    assert reasons == ["length", "length", "eos"]


def reference_chain(length):
    links = {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"const": 1}}}


def test_the_deepest_schema_within_the_limits_does_not_overflow_the_stack():
    assert fake_engine().generate(["a"], Sampling(json_schema=reference_chain(4990)))[0].text == "1"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"json_schema": {"type": "strin"}}, "Invalid type: strin"),
        ({"json_schema": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json_schema": {"$ref": "#"}}, "no text can match"),
        ({"json_schema": {"$ref": "other.json"}}, "other.json"),
        ({"json_schema": '{"type": "object"}'}, "must be an object"),
        ({"json_schema": {"const": float("nan")}}, "not JSON"),
        ({"json_schema": {"const": "a" * 600_000}}, "limit is 500,000"),
        ({"json_schema": reference_chain(6000)}, "more than 5,000"),
        ({"json_schema": {"pattern": "a?" * 6000}}, "patterns have more"),
        ({"json_schema": {"name": "a", "schema": {"type": "null"}}}, "would allow any JSON"),
        ({"json_schema": {"enum": [1, [2**60 + 1]]}}, "too large"),
        ({"json_schema": {"patternProperties": {f"^{n}$": {} for n in range(99)}}}, "at most 32"),
        (
            {"json_schema": {"oneOf": [BOTH | {"properties": {"a": {}}, "required": ["a"]}, BOTH]}},
            "may overlap",
        ),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"regex": ""}, "cannot be empty"),
        ({"regex": "a?" * 6000}, "limit is 10,000"),
        ({"regex": "a", "json_schema": {}}, "not both"),
        ({"regex": "a", "ignore_eos": True}, "ignore-eos"),
    ],
)
def test_a_bad_constraint_is_refused_before_the_model_runs(options, cause):
    engine = fake_engine()
    with pytest.raises(UsageError, match=cause):
        engine.generate([Prompt("", [1])], Sampling(**options))
    assert not engine.backend.calls


def test_a_schema_that_is_slow_to_compile_is_refused_and_not_compiled_again(monkeypatch):
    engine, release, calls = fake_engine(), threading.Event(), []
    monkeypatch.setattr("slm_cli.decode.grammar._COMPILER_SECONDS", 0.01)
    monkeypatch.setattr("llguidance.LLMatcher", lambda *_, **__: calls.append(release.wait()))
    for _ in range(2):
        with pytest.raises(UsageError, match="seconds to compile"):
            engine.generate(["a"], Sampling(json_schema=PERSON))
    [compiler] = [thread for thread in threading.enumerate() if thread.name == "slm-grammar"]
    release.set()
    compiler.join()
    assert calls == [True]
