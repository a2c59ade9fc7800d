"""The API, through OpenAI's own client."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.decode.fakes import fake_engine, hashed
from tests.serve.servers import HELLO, parrot, saying, served

CONTEXT = 1024


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Köln"]
    is_sunny: bool


TOOL = {"type": "function", "function": {"name": "weather", "parameters": Weather.model_json_schema()}}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Köln"}}\n</tool_call>'


@pytest.fixture(scope="module")
def server():
    with served(fake_engine(parrot, block_size=CONTEXT)) as running:
        yield running


def chat(server, messages=HELLO, **options):
    """A reply, having checked it against OpenAI's types, and that its stream adds up to the same."""
    options = {"model": "any", "messages": messages, "seed": 1, **options}
    raw = server.client.chat.completions.with_raw_response.create(**options)
    whole = ChatCompletion.model_validate_json(raw.text, strict=True)
    stream = server.client.chat.completions.create(
        **options, stream=True, stream_options={"include_usage": True}
    )
    *chunks, last = (ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in stream)
    assert not last.choices and last.usage.total_tokens == whole.usage.total_tokens
    for choice in whole.choices:
        own = [each for chunk in chunks for each in chunk.choices if each.index == choice.index]
        assert own[0].delta.role == "assistant"
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        assert "".join(each.delta.content or "" for each in own) == (choice.message.content or "")
        calls = [call.function.to_dict() for each in own for call in each.delta.tool_calls or ()]
        assert calls == [call.function.to_dict() for call in choice.message.tool_calls or ()]
        logprobs = [token for each in own if each.logprobs for token in each.logprobs.content]
        assert logprobs == (choice.logprobs.content if choice.logprobs else [])
    return whole


def complete(server, prompt, **options):
    return server.client.completions.create(model="any", prompt=prompt, **options)


def test_health_and_models(server):
    assert server.send("/health").status == 200
    assert [model.id for model in server.client.models.list()] == ["demo"]
    assert server.client.models.retrieve("some/other").id == "demo"


def test_a_chat_is_the_python_apis(server):
    options = {"seed": 1, "temperature": 1.5, "top_p": 0.9}
    reply = chat(server, max_completion_tokens=9, n=3, **options)
    own = fake_engine(block_size=CONTEXT)
    expected = type(server.model)(own).chat_many([HELLO], max_new_tokens=9, num_samples=3, **options)
    assert [choice.message.content for choice in reply.choices] == [done.text for done in expected]
    assert len({done.text for done in expected}) == 3
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(expected[0].prompt_ids), 27)
    assert (
        chat(server, max_tokens=1).usage.prompt_tokens_details.cached_tokens == reply.usage.prompt_tokens - 1
    )


def test_endings(server):
    def ending(**options):
        [choice] = chat(server, saying("é\u2028😀 STOP more"), **options).choices
        return choice.message.content, choice.finish_reason

    assert ending() == ("é\u2028😀 STOP more", "stop")
    assert ending(stop=["x", " STOP"]) == ("é\u2028😀", "stop")
    assert ending(max_tokens=2) == ("é", "length")
    assert ending(max_tokens=0) == ("", "length")


def test_prompts_as_text_and_as_ids_with_samples(server):
    expected = [
        done.text for done in server.model.generate(["ab", "c"], seed=2, num_samples=2, max_new_tokens=16)
    ]
    for prompts in (["ab", "c"], [[97, 98], [99]]):
        found = Completion.model_validate(complete(server, prompts, seed=2, n=2).to_dict())
        assert [(each.index, each.text) for each in found.choices] == list(enumerate(expected))
        assert (found.usage.prompt_tokens, found.usage.completion_tokens) == (3, 64)
    pieces = [chunk.choices[0].text for chunk in complete(server, [97, 98], seed=2, echo=True, stream=True)]
    assert "".join(pieces) == "ab" + expected[0] and len(pieces) == 16


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt(server, max_tokens):
    [choice] = complete(server, "aéb", echo=True, logprobs=2, max_tokens=max_tokens, temperature=0).choices
    found, ids = choice.logprobs, list(choice.text.encode())
    assert found.tokens[:4] == ["a", "bytes:\\xc3", "bytes:\\xa9", "b"] and len(ids) == 4 + max_tokens
    assert found.text_offset == [0, 1, 1, 2, 3][: len(ids)]
    assert found.token_logprobs[0] is None and found.top_logprobs[0] is None
    for at in range(1, len(ids)):
        row = hashed(ids[:at]).astype(np.float64)
        row -= np.log(np.exp(row).sum())
        assert found.token_logprobs[at] == pytest.approx(row[ids[at]], abs=1e-4)
        assert found.top_logprobs[at][chr(row.argmax())] == pytest.approx(row.max(), abs=1e-4)
        assert found.top_logprobs[at][found.tokens[at]] == found.token_logprobs[at]


def test_chat_logprobs_and_logit_bias(server):
    [choice] = chat(server, saying("é"), logprobs=True, top_logprobs=3).choices
    assert [token.bytes for token in choice.logprobs.content] == [[0xC3], [0xA9]]
    assert [len(token.top_logprobs) for token in choice.logprobs.content] == [3, 3]
    assert chat(server, logit_bias={"33": 100}, max_tokens=4).choices[0].message.content == "!!!!"


def test_response_formats(server):
    parsed = server.client.chat.completions.parse(model="any", messages=HELLO, response_format=Weather)
    assert isinstance(parsed.choices[0].message.parsed, Weather)
    with pytest.raises(openai.LengthFinishReasonError):
        server.client.chat.completions.parse(
            model="any", messages=HELLO, response_format=Weather, max_tokens=5
        )
    [choice] = chat(server, saying('x"a": [1]} and so on'), response_format={"type": "json_object"}).choices
    assert json.loads(choice.message.content) == {"a": [1]}
    cut = chat(server, saying('{"a": 1}'), response_format={"type": "json_object"}, stop="}").choices[0]
    assert (cut.message.content, cut.finish_reason) == ('{"a": 1', "length")
    assert complete(server, "a", extra_body={"regex": r"\d{3}"}).choices[0].text.isdecimal()


def test_a_round_of_tool_use(server):
    [choice] = chat(server, saying(f"<think>\nhm</think>{CALL}\n{CALL}"), tools=[TOOL]).choices
    first, second = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, choice.message.reasoning_content) == (
        "tool_calls",
        None,
        "hm",
    )
    assert json.loads(first.function.arguments) == {"city": "Köln"} and first.id != second.id
    result = {"role": "tool", "tool_call_id": first.id, "content": "«Rain.»"}
    assert chat(server, [*HELLO, choice.message, result], tools=[TOOL]).choices[0].message.content == "Rain."
    assert chat(server, saying(CALL), tools=[TOOL], tool_choice="none").choices[0].message.content == CALL


@pytest.mark.parametrize(
    ("messages", "options"),
    [
        (saying("No."), {"tool_choice": "required", "parallel_tool_calls": False}),
        (HELLO, {"tool_choice": {"type": "function", "function": {"name": "weather"}}}),
        (
            saying("Wait. <tool_call>nonsense"),
            {"tools": [openai.pydantic_function_tool(Weather, name="weather")]},
        ),
    ],
)
def test_calls_that_are_required_or_strict_follow_their_schema(server, messages, options):
    tools = [{"type": "function", "function": {"name": "other"}}] * (messages == HELLO) + [TOOL]
    [choice] = chat(server, messages, **{"tools": tools} | options).choices
    [call] = choice.message.tool_calls
    assert call.function.name == "weather" and Weather.model_validate_json(call.function.arguments)


def test_strict_tools_leave_the_model_free_to_answer(server):
    tools = [openai.pydantic_function_tool(Weather)]
    assert chat(server, saying("No <tool here."), tools=tools).choices[0].message.content == "No <tool here."


def test_the_context_is_never_cut(server):
    found = complete(server, "a" * (CONTEXT - 2), max_tokens=500)
    assert (found.usage.completion_tokens, found.choices[0].finish_reason) == (3, "length")
    long_chat = [*HELLO, {"role": "assistant", "content": "a" * CONTEXT}, *HELLO]
    for request in (
        lambda: complete(server, "a" * (CONTEXT + 1)),
        lambda: complete(server, "a " * 2_000_000, stream=True),
        lambda: complete(server, [97] * (CONTEXT + 1)),
        lambda: chat(server, long_chat),
    ):
        with pytest.raises(openai.BadRequestError) as raised:
            request()
        assert raised.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"best_of": 2}, "best_of"),
        ({"audio": {"voice": "alloy"}}, "audio"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"temprature": 0}, "temprature"),
        ({"stream_options": {"other": 1}}, "stream_options.other"),
        ({"reasoning_effort": "high"}, "reasoning_effort"),
        ({"temperature": "hot"}, "temperature"),
        ({"top_p": 2}, "top.p"),
        ({"n": 0}, "n is"),
        ({"logit_bias": {"999": 1}}, "999"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "differ"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "robot"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "only text"),
        ({"tools": [{"type": "custom", "custom": {}}]}, "tools"),
        ({"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "x"}}}, "not among"),
        ({"response_format": {"type": "json_schema"}}, "json_schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}}, "schema"),
        ({"chat_template_kwargs": {"enable_thinkng": False}}, "Did you mean"),
        ({"chat_template_kwargs": {"enable_thinking": "false"}}, "without quotes"),
        ({"messages": [*HELLO, {"role": "assistant", "content": "a", "prefix": True}]}, "prefix"),
    ],
)
def test_what_cannot_be_done_is_an_error_of_openais_shape(server, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as raised:
        server.client.chat.completions.create(model="any", messages=HELLO, stream=True, extra_body=fields)
    assert raised.value.body.keys() == {"message", "type", "param", "code"}


def test_fields_that_change_nothing_are_accepted(server):
    neutral = {"user": "u", "store": False, "best_of": 1, "audio": None, "tools": [], "stop": [], "n": None}
    plain, full = (chat(server, max_tokens=5, extra_body=fields).choices for fields in ({}, neutral))
    assert plain == full


def test_no_body_gets_a_server_error(server):
    rng = random.Random(0)
    values = [
        None,
        True,
        -1,
        0,
        2,
        1e308,
        10**30,
        "",
        "a",
        "\ud800",
        [],
        [[]],
        [1],
        [-1],
        ["a", 1],
        {},
        [{}],
        HELLO,
    ]
    values += [
        {"type": "json_object"},
        [TOOL],
        {"1": "x"},
        [{"role": "user", "content": {"a": 1}}],
        [{"role": 1}],
    ]
    names = [
        "prompt",
        "messages",
        "n",
        "stop",
        "seed",
        "echo",
        "logprobs",
        "logit_bias",
        "tools",
        "tool_choice",
        "regex",
        "top_k",
        "stream",
    ]
    names += ["response_format", "chat_template_kwargs", "temperature", "repetition_penalty"]
    statuses = set()
    for _ in range(300):
        path, body = rng.choice([("completions", {"prompt": "a"}), ("chat/completions", {"messages": HELLO})])
        body = body | {"max_tokens": 2, rng.choice(names): rng.choice(values)}
        statuses.add(status := server.send(f"/v1/{path}", body).status)
        assert status < 500, body
    assert statuses == {200, 400}
    for body in (b"", b"[1]", b"\xff", b'{"prompt": ' + b"[" * 100_000):
        assert server.send("/v1/completions", body).json["error"]["type"] == "invalid_request_error"
    assert [server.send(path).status for path in ("/v1/completions", "/v1/embeddings")] == [405, 404]


def test_clients_at_once_get_what_each_would_alone(server):
    def text(seed):
        return complete(server, f"prompt {seed}", seed=seed, max_tokens=30, logprobs=seed % 2 or None).choices

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(text, range(24))) == list(map(text, range(24)))


def test_the_tokenizer_routes_read_and_write_control_tokens(server):
    end = server.send("/tokenizer_info").json["eos_token"]
    tokens = server.send("/tokenize", {"prompt": f"a{end}é"}).json["tokens"]
    assert tokens == [97, 256, 0xC3, 0xA9]
    assert server.send("/detokenize", {"tokens": tokens}).json["prompt"] == f"a{end}é"
    assert complete(server, end, max_tokens=0).usage.prompt_tokens == len(end)


def test_the_models_own_sampling_is_the_default():
    with served(fake_engine(), info={"sampling": {"top_k": 1}}) as server:
        texts = [
            len({each.text for each in complete(server, "a", n=4, extra_body=own).choices})
            for own in ({}, {"top_k": 0})
        ]
    assert texts == [1, 4]
