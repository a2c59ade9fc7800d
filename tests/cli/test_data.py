import json
import random
import re

import pytest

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
