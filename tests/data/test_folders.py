"""Folders as people have them: with strays, logs, links and files that change."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import sentencepiece

from slm_cli import shell
from slm_cli.data import prepare as preparing
from slm_cli.data.prepare import prepare
from slm_cli.data.sources import Source
from slm_cli.data.vocabulary import train_tokenizer
from slm_cli.errors import SlmError
from slm_cli.text.simple import Chars
from slm_cli.text.vocabularies import load_tokenizer

BYTES = load_tokenizer("bytes")


@pytest.fixture(autouse=True)
def save(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def save(name, content=None):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        content = name if content is None else content
        path.write_bytes(content.encode() if isinstance(content, str) else content)

    return save


def ids(corpus):
    return corpus.read(0, len(corpus)).tolist()


def documents(location, **options):
    return (
        bytes(token % 256 for token in ids(prepare(Source(location, **options), BYTES))).decode().split("\0")
    )


@pytest.mark.parametrize("command", ["prepare ds --tokenizer=bytes", "train-tokenizer ds --vocab-size=275"])
def test_every_unreadable_file_is_named_at_once_with_the_options_that_go_on(save, slm, monkeypatch, command):
    bad = {
        "latin [1].py": "café".encode("cp1252"),
        "sub/late.py": b"x" * 10**6 + b"\xff",
        "a.dat": bytes(range(256)),
        "b.dat": bytes(99),
        "package.json": '{"name": "x"}',
        "events.txt": '{"level": "info"}',
    }
    for name, content in {**bad, "late.py": "good é", "sub/latin [1].py": "good too"}.items():
        save(f"ds/{name}", content)
    with monkeypatch.context() as patch:
        patch.setattr(preparing, "write_arrays", None)  # nothing is tokenised
        error = slm(*command.split(), status=1).err
    assert "6 of the 8 files" in error and all(name in error for name in bad)
    options = shlex.split(error.rpartition("add: ")[2])
    assert "*.dat" in options
    shown = slm(*command.split(), *options)
    assert "6 left out, by --exclude" in shown.out + shown.err


@pytest.mark.parametrize(
    ("glob", "kept"),
    [
        ("*.log", ["a.txt", "old/b.txt"]),
        ("old", ["a.txt", "run.log"]),
        ("old/", ["a.txt", "run.log"]),
        ("old/*.txt", ["a.txt", "old/run.log", "run.log"]),
        ("ds/run.log", ["a.txt", "old/b.txt", "old/run.log"]),
        ("./run.log", ["a.txt", "old/b.txt", "old/run.log"]),
        ("**/*.log", ["a.txt", "old/b.txt"]),
    ],
)
@pytest.mark.parametrize("location", ["ds", "ds/**/*.*"])
def test_exclude(save, location, glob, kept):
    for name in ("a.txt", "run.log", "old/b.txt", "old/run.log"):
        save(f"ds/{name}", name)
    assert documents(location, exclude=(glob,)) == kept


@pytest.mark.parametrize("text", ["a.py", "a.rst", "a.txt"])
@pytest.mark.parametrize("blob", ["blob.bin", "training_args.bin"])
def test_text_beside_a_stray_bin_is_the_data(save, text, blob):
    save(f"ds/{text}", "text")
    save(f"ds/{blob}", b"a\0" * 999)
    assert documents("ds") == ["text"]
    assert f"1 left out, not data: {blob}" in prepare(Source("ds"), BYTES).summary


def test_token_files_have_splits_too(save, tmp_path):
    for name, token in (("data", 1), ("val", 2), ("test", 3)):
        save(f"ds/{name}.bin", np.full(4, token, "<u2").tobytes())
    save("ds/prepare.py")
    for corpus in (prepare(Source("ds"), BYTES), prepare(Source("ds"), BYTES, out=tmp_path / "out")):
        assert (ids(corpus), ids(corpus.held_out)) == ([1] * 4, [2] * 4)


def test_what_is_passed_over_is_counted(save, slm, tmp_path):
    for name in ("ds/a.txt", "ds/exp/metrics.jsonl", "ds/exp/notes.txt", "ds/.secret"):
        save(name)
    (tmp_path / "ds/gone.txt").symlink_to("nowhere")
    (tmp_path / "ds/loop").symlink_to("loop")
    summary = slm("prepare", "ds", "--tokenizer=bytes").out
    for remark in (
        "holding a run or prepared data: exp",
        "2 left out, with a broken link",
        "hidden: .secret",
    ):
        assert remark in summary
    assert json.loads(slm("prepare", "ds", "--tokenizer=bytes", "--json").out)["left_out"]["outputs"] == [
        "ds/exp"
    ]


def test_a_file_that_changes_while_it_is_read_leaves_nothing_in_the_cache(save, monkeypatch):
    whole, write = "one two three " * 999, preparing.write_arrays
    save("a.txt", whole)
    with monkeypatch.context() as patch, pytest.raises(SlmError, match=r"a\.txt changed while"):
        patch.setattr(preparing, "write_arrays", lambda *args: save("a.txt", whole[:99]) or write(*args))
        prepare(Source("a.txt"), BYTES)
    save("a.txt", whole)
    assert documents("a.txt") == [whole]

    source = Source("a.txt")
    source.fingerprint()
    save("a.txt", whole.upper())
    with pytest.raises(SlmError, match=r"a\.txt changed while"):
        train_tokenizer([source], 275)


def test_a_cache_entry_of_older_rules_is_not_reused(save):
    save("ds/train.txt", "new rules")
    save("ds/test.txt", "old")
    assert documents("ds", version=1) == ["old", "new rules"]
    assert documents("ds") == ["new rules"]


def test_max_tokens_into_a_folder_that_holds_more_is_refused(save, slm):
    save("a.txt", "x" * 5000)
    command = ("prepare", "a.txt", "--tokenizer=bytes", "--out=out", "--json")
    for _ in range(2):
        assert json.loads(slm(*command, "--max-tokens=1000").out)["tokens"] == 1000
    assert json.loads(slm(*command).out)["tokens"] == 5000
    assert "already holds 5,000 tokens" in slm(*command, "--max-tokens=1000", status=1).err
    assert Path("out/tokens.bin").stat().st_size == 10_000


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.bin"])
def test_max_tokens_holds_when_the_cache_has_more(save, slm, name):
    rows = '{"prompt": "q", "completion": "a"}\n' * 200
    save(name, rows if name == "a.jsonl" else b"x\0" * 5000 if name == "a.bin" else "x" * 5000)
    command = ("prepare", name, "--tokenizer=bytes", "--json")
    assert json.loads(slm(*command).out)["tokens"] >= 5000
    assert 1000 <= json.loads(slm(*command, "--max-tokens=1000").out)["tokens"] < 1030


@pytest.mark.parametrize("name", ["pretrained_model.bin", "constraints.bin", "old/training_state.bin"])
def test_a_stray_bin_is_not_the_data_for_having_train_in_its_name(save, name):
    save("ds/a.txt")
    save(f"ds/{name}", b"a\0" * 99)
    assert documents("ds") == ["ds/a.txt"]


def test_unreadable_validation_files_are_named_with_the_others(save, slm):
    for name, content in {"train_1": "a", "train_2": b"\xff", "val_1": "b", "val_2": b"\xff"}.items():
        save(f"ds/{name}.txt", content)
    error = slm("prepare", "ds", "--tokenizer=bytes", status=1).err
    assert "2 of the 4 files" in error
    slm("prepare", "ds", "--tokenizer=bytes", *shlex.split(error.rpartition("add: ")[2]))


LETTERS = Chars.of("$^#abcdef").with_settings(eos_id=0)
FRAMINGS = [{}, {"bos_id": 1}, {"bos_id": 1, "stop_ids": (0, 1)}, {"eos_id": 2}]


@pytest.mark.parametrize("before", FRAMINGS, ids=str)
@pytest.mark.parametrize("after", FRAMINGS, ids=str)
def test_prepared_text_is_framed_as_the_model_expects(save, tmp_path, before, after):
    save("ds/train.txt", "a<|endoftext|>bc<|endoftext|>d")
    save("ds/valid.txt", "e<|endoftext|>f")
    prepare(Source("ds"), LETTERS.with_settings(**before), out=tmp_path / "out")
    found, wanted = (prepare(Source(name), LETTERS.with_settings(**after)) for name in ("out", "ds"))
    assert (ids(found), ids(found.held_out)) == (ids(wanted), ids(wanted.held_out))


def test_unknown_tokens_are_counted_and_many_are_refused(save, slm):
    english = "the quick brown fox jumps over the lazy dog " * 50
    sentencepiece.SentencePieceTrainer.Train(
        sentence_iterator=iter([english]),
        model_prefix="latin",
        model_type="bpe",
        vocab_size=50,
        minloglevel=2,
    )
    save("some.txt", english + "ёж")
    assert "(1 unknown to the vocabulary)" in slm("prepare", "some.txt", "--tokenizer=latin.model").out
    save("most.txt", "съешь же ещё этих мягких булок " * 50)
    error = slm("prepare", "most.txt", "--tokenizer=latin.model", status=1).err
    assert re.search(r"most\.txt: \d\d% of its tokens are the unknown token", error)
    save("replies.jsonl", json.dumps({"prompt": english, "completion": "съешь же"}))
    assert (
        "of its replies' tokens" in slm("prepare", "replies.jsonl", "--tokenizer=latin.model", status=1).err
    )


@pytest.mark.parametrize(
    ("word", "quoted"), [("runs\\tiny", "runs\\tiny"), ("my runs\\a", '"my runs\\a"'), ("*.dat", '"*.dat"')]
)
def test_a_command_in_a_message_runs_in_cmd_exe(monkeypatch, word, quoted):
    with monkeypatch.context() as patch:
        patch.setattr("sys.platform", "win32")
        found = shell.quote(word)
    assert found == quoted
