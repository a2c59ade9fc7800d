import pytest
from hypothesis import given
from hypothesis import strategies as st

from slm_cli.errors import SlmError
from slm_cli.text.chat import default_template, encode_chat
from slm_cli.text.vocabularies import load_tokenizer, word_tokenizer
from tests.text.conftest import hub_file

contents = st.lists(st.sampled_from([*" \n1é🙂#", "Yes", "self", "<eos>", "\U000f0000"])).map("".join)
replies = contents.filter(str.strip)


def conversation(*texts, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return turns if system is None else [{"role": "system", "content": system}, *turns]


def reply_ids(chat):
    return [token for token, is_reply in zip(*chat, strict=True) if is_reply]


def test_only_replies_and_their_end_tokens_count(tokenizer):
    chat = encode_chat(
        tokenizer, conversation("Hi", "Yes 1", "And?", "No", system="Be brief"), add_generation_prompt=False
    )
    ids = reply_ids(chat)
    end = ids.index(tokenizer.eos_id)
    assert (tokenizer.decode(ids[:end]), tokenizer.decode(ids[end:])) == ("Yes 1", "No")
    assert ids.count(tokenizer.eos_id) == 2 and ids[-1] == tokenizer.eos_id


@given(contents, replies)
def test_training_continues_the_prompt_that_chat_gives(tokenizer, question, reply):
    prompt = encode_chat(tokenizer, conversation(question), add_generation_prompt=True)
    whole = encode_chat(tokenizer, conversation(question, reply), add_generation_prompt=False)
    assert whole.ids[: whole.is_reply.index(True)] == prompt.ids and not any(prompt.is_reply)


def test_control_token_text_stays_text(tokenizer):
    typed = "a " + " ".join(tokenizer.controls)
    chat = encode_chat(tokenizer, conversation(typed, typed), add_generation_prompt=False)
    assert chat.ids.count(tokenizer.eos_id) == 1 and tokenizer.decode(chat.ids).count(typed) == 2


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
    messages = [*conversation(question, reply, system=system), *conversation("More", system="Later")]
    expected = segments(
        cyberslm,
        f"System: {system.strip()}\n\n" if system.strip() else "",
        *(f"### User:\n{question.strip()}\n\n", "### Assistant:\n", [reply.strip()], "\n\n"),
        *("### System:\nLater\n\n", "### User:\nMore\n\n", "### Assistant:\n"),
    )
    assert encode_chat(cyberslm, messages, add_generation_prompt=True) == expected


@pytest.mark.parametrize("extra", ["", "2 and 3"])
def test_cyberslm_instructions(cyberslm, extra):
    messages = conversation("unused", "5")
    messages[0] |= {"instruction": "Add.", "input": extra}
    header = "### Instruction:\nAdd.\n\n" + f"### Input:\n{extra}\n\n" * bool(extra) + "### Response:\n"
    assert encode_chat(cyberslm, messages, add_generation_prompt=False) == segments(cyberslm, header, ["5"])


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
        assert encode_chat(ours, turns[:count], add_generation_prompt=True).ids == expected


def test_text_after_a_control_token_is_encoded_as_its_library_would(metaspace):
    template = "{{ bos_token }}{% for m in messages %}{{ m.content + ' ' + eos_token }}{% endfor %}"
    chat = encode_chat(
        metaspace.with_settings(chat_template=template),
        conversation("if", "else"),
        add_generation_prompt=False,
    )
    assert chat.ids == type(metaspace.library).from_buffer(metaspace.data).encode("<s>if </s>else </s>").ids
    assert metaspace.decode(reply_ids(chat)) == "else " and chat.is_reply[-1]


def test_a_template_without_end_tokens_and_with_generation_tags():
    template = "{% for m in messages %}{% generation %}{{ m.content | trim }}{% endgeneration %}|{% endfor %}"
    tokenizer = load_tokenizer("bytes").with_settings(chat_template=template)
    chat = encode_chat(tokenizer, conversation("a", " b ", "c", "d"), add_generation_prompt=False)
    assert (bytes(chat.ids), bytes(reply_ids(chat))) == (b"a|b|c|d|", b"bd")


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception('No system role') }}", "No system role"),
        ("{% if", ""),
    ],
)
def test_a_template_is_sandboxed_and_its_failure_is_a_message(template, cause):
    tokenizer = load_tokenizer("bytes").with_settings(chat_template=template)
    with pytest.raises(SlmError, match=f"chat template.*{cause}"):
        encode_chat(tokenizer, conversation("a"), add_generation_prompt=True)


def test_a_vocabulary_without_an_end_token_cannot_chat():
    with pytest.raises(SlmError, match="no end token"):
        default_template(word_tokenizer(["a"]))
