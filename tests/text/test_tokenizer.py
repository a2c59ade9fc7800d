import json
import pickle
import random
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st

from slm_cli.errors import SlmError
from slm_cli.text import tokenizer as base
from slm_cli.text.stream import StreamDecoder
from slm_cli.text.vocabularies import load_tokenizer, restore_tokenizer, word_tokenizer
from tests.text.conftest import LINES, hub_file

AWKWARD = [*" \n\n\t\r\x0b\x1c\xa0\u2003'sa1._é²猫🙂", "  ", "'ll", "self", "<|endoftext|>", "<eos>", "</s>"]
texts = st.text() | st.lists(st.sampled_from([*AWKWARD, "▁"])).map("".join)
awkward_texts = st.lists(st.sampled_from(AWKWARD)).map("".join)


@cache
def reference(tokenizer):
    library = tokenizers.Tokenizer.from_str(tokenizer.data.decode())
    library.encode_special_tokens = True
    return library


def library_ids(tokenizer, text):
    if tokenizer.kind == "gpt2":
        return tokenizer.encoding.encode_ordinary(text)
    if tokenizer.kind == "sentencepiece":
        return tokenizer.processor.Encode(text)
    return reference(tokenizer).encode(text).ids if tokenizer.kind == "hf" else list(text.encode())


@given(texts)
@example("\tTabs,  double spaces,\r\n\nx² 🙂 ▁▂▃ \0 ")
def test_round_trips_are_exact(trained, byte_level, text):
    for tokenizer in (trained, byte_level, load_tokenizer("bytes")):
        assert tokenizer.decode(tokenizer.encode(text)) == text


@given(awkward_texts)
def test_ids_are_the_librarys_and_never_control_tokens(tokenizer, text):
    ids = tokenizer.encode(text)
    assert ids == library_ids(tokenizer, text)
    assert not set(ids) & set(tokenizer.controls.values())


@given(awkward_texts)
def test_decoding_is_sentencepieces(cyberslm, text):
    ids = cyberslm.encode(text)
    assert cyberslm.decode([2, *ids, 3]) == cyberslm.processor.Decode(ids)


@pytest.mark.parametrize(
    "parts",
    [
        [line + "\n" for line in LINES],
        AWKWARD,
        ["a"],
        ["="],
        [" "],
        ["\n"],
        ["🙂"],
        ["self"],
        [*"ACGT"],
        [*"猫喜欢我。"],
    ],
    ids=lambda parts: ascii(parts[-1][:8]),
)
def test_chunked_encoding_equals_whole(tokenizer, parts, monkeypatch):
    monkeypatch.setattr(base, "PIECE", 1500)
    rng = random.Random(0)
    text = "x" + "".join(rng.choices(parts, k=12_000))[:12_000]
    cuts = [0, *sorted(rng.sample(range(len(text)), 9)), len(text)]
    pieces = list(tokenizer.pieces(text[a:b] for a, b in zip(cuts, cuts[1:], strict=False)))  # noqa: RUF007
    assert "".join(pieces) == text and max(map(len, pieces)) <= 1500
    ids = np.concatenate([tokenizer.encode_piece(piece, n > 0) for n, piece in enumerate(pieces)])
    assert ids.tolist() == library_ids(tokenizer, text) == tokenizer.encode(text)


@given(st.lists(awkward_texts.filter(lambda text: "<|endoftext|>" not in text), min_size=1, max_size=4))
def test_documents_are_joined_by_the_end_token(tokenizer, documents):
    expected = [token for text in documents for token in (*tokenizer.encode(text), tokenizer.eos_id)]
    assert tokenizer.encode_joined(documents).tolist() == expected[:-1]


@pytest.mark.hub
@pytest.mark.parametrize("character", " \n\xa0a")
def test_a_million_repeats(gpt2, character):
    text = character * 10**6 + "x"
    assert gpt2.decode(gpt2.encode(text)) == text


@pytest.mark.hub
def test_gpt2_matches_the_hubs_tokenizer(gpt2):
    theirs = tokenizers.Tokenizer.from_file(str(hub_file("openai-community/gpt2", "tokenizer.json")))
    rng, parts = random.Random(0), [part for part in AWKWARD if part != "<|endoftext|>"]
    samples = ["\n\n".join(LINES), *("".join(rng.choices(parts, k=8)) for _ in range(5000))]
    assert [gpt2.encode(text) for text in samples] == [row.ids for row in theirs.encode_batch(samples)]


@given(st.data())
def test_streamed_pieces_join_to_the_whole_decoding(tokenizer, data):
    prompt = tokenizer.encode(data.draw(awkward_texts))
    ids = data.draw(st.lists(st.integers(0, tokenizer.size + 3)) | awkward_texts.map(tokenizer.encode))
    stream = StreamDecoder(tokenizer, prompt)
    streamed = "".join(map(stream.push, ids)) + stream.flush()
    assert tokenizer.decode(prompt) + streamed == tokenizer.decode(prompt + ids)


def test_a_split_character_comes_whole_and_a_leading_space_is_kept(cyberslm):
    stream = StreamDecoder(cyberslm, cyberslm.encode("say"))
    assert [stream.push(token) for token in cyberslm.encode("🙂")] == [" ", "", "", "", "🙂"]


def test_a_description_restores_the_tokenizer(tokenizer):
    changed = tokenizer.with_settings(bos_id=1, stop_ids=[4, 5], chat_template="x")
    restored = restore_tokenizer(json.loads(json.dumps(changed.describe())), changed.data)
    assert restored.describe() == changed.describe() != tokenizer.describe()
    assert restored.stop_ids == (4, 5) and restored.encode("a b") == tokenizer.encode("a b")
    with pytest.raises(SlmError, match="damaged"):
        restore_tokenizer(changed.describe(), changed.data + b" ")
    with pytest.raises(SlmError, match="newer slm"):
        restore_tokenizer(changed.describe() | {"version": 3}, changed.data)
    with pytest.raises(SlmError, match="not in the vocabulary"):
        tokenizer.with_settings(eos_id=tokenizer.size)


def test_words():
    words = word_tokenizer(["我", "喜欢", "AI"])
    assert words.encode(" 我\t喜欢  AI\n") == [0, 1, 2] and words.decode([0, 1, 2]) == "我 喜欢 AI"
    assert StreamDecoder(words, [0]).push(1) == " 喜欢" and words.stop_ids == ()
    with pytest.raises(SlmError, match="'狗' is not in the vocabulary"):
        words.encode("我 狗")
    for bad in ([], ["a", "a"], ["a b"], [""]):
        with pytest.raises(SlmError, match=r"tokenizer\.words"):
            word_tokenizer(bad)


def test_nanogpt_characters(tmp_path):
    (path := tmp_path / "meta.pkl").write_bytes(pickle.dumps({"itos": dict(enumerate(" ab"))}))
    characters = load_tokenizer(path)
    assert characters.encode(" ba") == [0, 2, 1] and characters.decode([0, 2]) == " b"


def test_the_files_beside_a_tokenizer_json_give_its_end_token_and_template(tmp_path, byte_level):
    (path := tmp_path / "tokenizer.json").write_bytes(b"\xef\xbb\xbf" + byte_level.data)
    assert load_tokenizer(path).eos_id == 0
    config = {"eos_token": {"content": "<|turn|>"}, "chat_template": "inline"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert (load_tokenizer(path).stop_ids, load_tokenizer(path).chat_template) == ((1,), "inline")
    (tmp_path / "chat_template.jinja").write_text("apart")
    assert load_tokenizer(path).chat_template == "apart"


@pytest.mark.parametrize(
    "content",
    [b"", b"<html>", b"{}", pickle.dumps({"itos": Path()}), b"\x80\x04Nr\xff\xff\xff\x7f.", pickle.dumps([])],
)
def test_a_file_that_is_no_tokenizer_is_refused(tmp_path, content):
    (path := tmp_path / "vocab").write_bytes(content)
    with pytest.raises(SlmError, match="vocab is damaged or is no tokenizer"):
        load_tokenizer(path)


def test_half_a_character_is_refused(tokenizer):
    with pytest.raises(SlmError, match="no character"):
        tokenizer.encode("caf\udce9")


@pytest.mark.parametrize(
    ("settings", "start", "separator"),
    [
        ({"eos_id": 2}, (), (2,)),
        ({"bos_id": 1, "eos_id": 2}, (1,), (2, 1)),
        ({"bos_id": 1, "eos_id": 2, "stop_ids": (1, 2)}, (1,), (1,)),
        ({"bos_id": 2, "eos_id": 2}, (2,), (2,)),
        ({"bos_id": 1, "eos_id": None}, (1,), (1,)),
        ({"eos_id": None}, (), ()),
    ],
)
def test_documents_are_framed_by_the_start_and_end_tokens(settings, start, separator):
    tokenizer = load_tokenizer("bytes").with_settings(**settings)
    assert (tokenizer.document_start, tokenizer.document_separator) == (start, separator)
