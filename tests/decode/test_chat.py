import copy

import pytest

from slm_cli.decode.chat import Conversation
from slm_cli.decode.engine import Engine
from slm_cli.decode.settings import Sampling
from slm_cli.errors import UsageError
from slm_cli.text.chat import Chat, ChatTemplate
from tests.decode.fakes import EOS, fake_engine

SYSTEM = {"role": "system", "content": "Be brief."}


def turn(conversation, text, count=6):
    conversation.add(text)
    *_, done = conversation.reply(Sampling(temperature=0, max_new_tokens=count))
    return done


def test_a_turn_computes_only_what_is_new():
    engine = fake_engine(block_size=512)
    conversation, seen = Conversation(engine, [SYSTEM]), 0
    for text in ("one", "two", "three"):
        before, fresh = (
            engine.backend.computed,
            Conversation(fake_engine(block_size=512), conversation.messages),
        )
        done = turn(conversation, text)
        assert done.token_ids == turn(fresh, text).token_ids
        assert done.cached_tokens == seen
        assert engine.backend.computed - before == len(done.prompt_ids) - seen + 5
        seen = len(done.prompt_ids) + 5  # a reply's last token has not been run


def test_a_long_chat_drops_its_oldest_whole_turns(caplog):
    engine = fake_engine(block_size=400)
    conversation, history = Conversation(engine, [SYSTEM]), []
    for number in range(50):
        history.append({"role": "user", "content": f"question {number}"})
        done = turn(conversation, history[-1]["content"])
        kept = conversation.messages[1:-1]
        assert kept == history[-len(kept) :] and kept[0]["role"] == "user"
        assert done.prompt_ids == ChatTemplate(engine.tokenizer).prompt_ids(Chat([SYSTEM, *kept]))
        assert len(done.prompt_ids) + 6 <= 400
        history.append({"role": "assistant", "content": done.text})
    assert len(kept) > 8
    assert 5 < caplog.text.count("dropped the oldest") < 25  # so most turns still reuse the cache


def test_the_system_message_outlasts_a_huge_message_and_a_long_reply(caplog):
    engine = fake_engine(block_size=96)
    done = turn(Conversation(engine, [SYSTEM]), "x" * 500 + "the end", count=200)
    assert (len(done.prompt_ids), len(done.token_ids)) == (96, 200)
    assert b"the end" in bytes(done.prompt_ids) and "keeping the end" in caplog.text
    assert b"Be brief." in bytes(engine.backend.slots[0])


def test_an_interrupted_reply_is_kept_and_the_chat_goes_on():
    engine = fake_engine(block_size=256)
    conversation = Conversation(engine)
    conversation.add("hello")
    reply = conversation.reply(Sampling(temperature=0))
    said = next(reply) + next(reply)
    reply.close()
    assert conversation.messages[-1] == {"role": "assistant", "content": said}
    fresh = Conversation(fake_engine(block_size=256), conversation.messages)
    assert turn(conversation, "go on").token_ids == turn(fresh, "go on").token_ids


def test_reset_keeps_only_the_system_message():
    conversation = Conversation(fake_engine(block_size=256), [SYSTEM])
    first = turn(conversation, "hello")
    conversation.reset()
    assert conversation.messages == [SYSTEM]
    assert turn(conversation, "hello").token_ids == first.token_ids


def test_a_typed_control_token_stays_text():
    assert EOS not in turn(Conversation(fake_engine(block_size=256)), "<|endoftext|>").prompt_ids


@pytest.mark.parametrize("messages", [[], [SYSTEM], ["hello"], [{"role": "user", "content": None}]])
def test_a_conversation_needs_a_message_to_answer(messages):
    with pytest.raises(UsageError):
        list(Conversation(fake_engine(), messages).reply(Sampling()))


def test_tools_calls_and_reasoning_reach_the_prompt():
    call = {"function": {"name": "add", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Sum?"}]},
        {"role": "assistant", "content": None, "thinking": "Use it.", "tool_calls": [call]},
        {"role": "tool", "content": "3"},
    ]
    conversation = Conversation(
        fake_engine(block_size=512), messages, tools=[{"name": "add"}], documents=None
    )
    *_, done = conversation.reply(Sampling(max_new_tokens=1))
    prompt = bytes(token for token in done.prompt_ids if token != EOS).decode()
    for part in ("### Tools:", "Sum?", "<think>\nUse it.", '"arguments": {"a": 1}', "### Tool:\n3"):
        assert part in prompt


def test_a_reply_keeps_its_reasoning_tags_when_they_are_control_tokens():
    engine = fake_engine(block_size=256)
    first = turn(Conversation(engine), "hello").token_ids[0]
    tokenizer = copy.copy(engine.tokenizer)
    tokenizer.controls = {**tokenizer.controls, "<think>": first}
    conversation = Conversation(Engine(engine.backend, tokenizer))
    turn(conversation, "hello")
    assert conversation.messages[-1]["content"].startswith("<think>")
