import json
import random
import re
from pathlib import Path

import pytest
from sentencepiece import SentencePieceTrainer

from slm_cli.text.tokenizer import Tokenizer
from slm_cli.text.vocabularies import load_tokenizer


@pytest.fixture
def one_line(tmp_path, monkeypatch):
    """10 kB without a newline, which is more than SentencePiece accepts as a sentence."""
    monkeypatch.chdir(tmp_path)
    rng = random.Random(0)
    text = " ".join("".join(rng.choices("abcdef", k=4)) for _ in range(1900)) + " zebra" * 90
    (tmp_path / "line.txt").write_text(text)
    return text


def test_prepare_reports_what_it_found(slm, one_line):
    assert (
        slm("prepare", "line.txt", "--tokenizer", "bytes", "--out", "out").out
        == "out: 10k tokens in 1 document\n"
    )
    report = json.loads(slm("prepare", "out", "--json").out)
    assert (report["tokens"], report["documents"], report["tokenizer"]["kind"]) == (len(one_line), 1, "bytes")


def test_a_long_line_is_split_not_dropped(slm, one_line):
    slm("train-tokenizer", "line.txt", "--vocab-size", "400", "--out", "a.model")
    tokenizer = load_tokenizer("a.model")
    assert tokenizer.size == 400 and len(tokenizer.encode(" zebra")) == 1


def test_the_largest_possible_size_is_named_and_works(slm, one_line):
    most = re.search(r"at most (\d+) pieces", slm("train-tokenizer", "line.txt", status=1).err)[1]
    slm("train-tokenizer", "line.txt", "--vocab-size", most)
    slm("train-tokenizer", "line.txt", "--vocab-size", int(most) + 1, "--force", status=1)


def test_training_is_deterministic_and_never_replaces_another_vocabulary(slm, one_line, monkeypatch):
    for cache in ("first", "second"):
        monkeypatch.setenv("SLM_CACHE", cache)
        slm("train-tokenizer", "line.txt", "--vocab-size", "350")
    assert "--force" in slm("train-tokenizer", "line.txt", "--vocab-size", "351", status=1).err
    assert load_tokenizer("tokenizer.model").size == 350
    slm("train-tokenizer", "line.txt", "--vocab-size", "351", "--force")
    assert load_tokenizer("tokenizer.model").size == 351


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("train-tokenizer line.txt --vocab-size 10", "must be from 261"),
        ("train-tokenizer line.txt --vocab-size many", "--vocab-size"),
        ("train-tokenizer line.txt --out .", "is a folder"),
        ("prepare line.txt --tokenizer bytes --encoding klingon", "Unknown encoding"),
        ("prepare line.txt --tokenizer bytes --max-tokens 0", "at least 1"),
        ("prepare sample:pyton --tokenizer bytes", "Did you mean python"),
        ("prepare hf: --tokenizer bytes", "hf:NAME"),
    ],
)
def test_wrong_usage(slm, one_line, args, message):
    assert message in slm(*args.split(), status=2).err


def measure(slm, source):
    return json.loads(slm("train-tokenizer", source, "--vocab-size=300", "--json", "--force").out)


def test_bytes_per_token_are_measured_on_text_that_did_not_train(slm, one_line, monkeypatch):
    rng, trained, scored = random.Random(0), [], []
    lines = [f"{number} " + " ".join(rng.choices(["café", "tea", "water"], k=9)) for number in range(500)]
    Path("a.txt").write_text("\n".join(lines + lines[:250]), "utf-8")
    train, encode = SentencePieceTrainer.Train, Tokenizer.encode_each

    def spy(sentence_iterator, **settings):
        trained.extend(sentence_iterator)
        train(sentence_iterator=iter(trained), **settings)

    monkeypatch.setattr(SentencePieceTrainer, "Train", spy)
    monkeypatch.setattr(
        Tokenizer, "encode_each", lambda self, texts: scored.extend(texts) or encode(self, texts)
    )
    report, texts = measure(slm, "a.txt"), list(scored)
    held_out = set("".join(texts).splitlines()) & set(lines)
    assert len(held_out) > 5 and held_out.isdisjoint(trained) and len(set(trained) & set(lines)) > 450
    tokens = sum(len(load_tokenizer("tokenizer.model").encode(text)) for text in texts)
    assert report["bytes_per_token"] == len("".join(texts).encode()) / tokens
    assert measure(slm, "a.txt") == report  # from the cache


def test_validation_files_are_the_held_out_text_and_repeated_text_has_none(slm, one_line):
    Path("folder").mkdir()
    Path("folder/train.txt").write_text(one_line)
    Path("folder/valid.txt").write_text("ZZZZ")
    report = measure(slm, "folder")
    assert (report["held_out_bytes"], report["bytes_per_token"]) == (4, 1)
    Path("same.txt").write_text("The quick brown fox jumps over the lazy dog, again and again.\n" * 200)
    assert measure(slm, "same.txt")["bytes_per_token"] is None
