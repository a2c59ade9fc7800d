"""What is called held out was never trained on, and stands for the whole corpus."""

import json
import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slm_cli.data import passages
from slm_cli.data.corpus import Corpus
from slm_cli.data.prepare import prepare
from slm_cli.data.sources import Source
from slm_cli.data.spec import DataSpec
from slm_cli.data.training import training_data
from slm_cli.data.windows import Mixture, TextWindows
from slm_cli.errors import SlmError
from slm_cli.text.vocabularies import load_tokenizer

BYTES = load_tokenizer("bytes")


@pytest.fixture(autouse=True)
def save(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def save(name, content):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(
            content if isinstance(content, str) else "".join(json.dumps(row) + "\n" for row in content)
        )

    return save


def lines(count, letters="abcdefgh", seed=0):
    rng = random.Random(f"{letters} {seed}")
    return ["".join(rng.choices(letters, k=rng.randint(20, 60))) for _ in range(count)]


def book(count, letters="abcdefgh", seed=0):
    return "".join(f"{line}\n" for line in lines(count, letters, seed))


def chat(*texts):
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]}


def split(*locations, val_source=None, block_size=128, tokenizer=BYTES, **settings):
    spec = DataSpec.of(list(map(Source, locations)), val_source and Source(val_source), **settings)
    return training_data(spec, tokenizer, block_size)


def seen(windows):
    """The ends of the lines and replies that the loss covers. A text's first letter is no target."""
    targets = windows.take(range(len(windows))).targets
    text = BYTES.decode(np.where(targets == 256, ord("\n"), targets)[targets != -100])
    return Counter(line[-15:] for line in text.split())


def sides(data):
    return seen(data.train), sum((seen(part.windows) for part in data.validation), Counter())


def letters(counter):
    return "".join(sorted(set("".join(counter))))


def test_every_line_of_a_book_is_on_exactly_one_side(save):
    save("book.txt", book(3000))
    data = split("book.txt", val_fraction=0.1)
    train, val = sides(data)
    assert train + val == Counter(line[-15:] for line in lines(3000)) and data.is_held_out
    assert 0.09 < val.total() / 3000 < 0.11


def test_two_books_both_validate_whatever_they_are_called(save):
    held_out = []
    for folder, names in (("one", "ab"), ("two", "ba")):
        save(f"{folder}/{names[0]}.txt", book(3000, "abcd"))
        save(f"{folder}/{names[1]}.txt", book(3000, "wxyz"))
        held_out.append(sides(split(folder))[1])
    assert held_out[0] == held_out[1]
    assert 0.25 < sum(line[0] in "abcd" for line in held_out[0]) / len(held_out[0]) < 0.75


@pytest.mark.parametrize(
    "files",
    [
        {"a.txt": book(2000), "a (copy).txt": book(2000)},
        {"twice.txt": book(2000) * 2},
        {"rows.jsonl": [{"text": line} for line in lines(200) * 5]},
        {"shuffled.txt": "\n".join(random.Random(0).sample(lines(200) * 5, 1000))},
        {"chat.jsonl": [chat(f"Say {n}", line) for n, line in enumerate(lines(40))] * 5},
        {"longer.jsonl": [chat("Say", line, *["On", "-"] * n) for n in range(2) for line in lines(100)]},
    ],
    ids=lambda files: next(iter(files)),
)
def test_copies_stay_on_one_side(save, files):
    for name, content in files.items():
        save(f"data/{name}", content)
    data = split("data")
    train, val = sides(data)
    assert data.is_held_out and "copies of held-out" in data.summaries[0]
    assert val and train.keys() & val.keys() <= {"-"}


def test_a_common_greeting_does_not_make_conversations_copies(save):
    save("chat.jsonl", [chat("Hi", "Hello", "Say", line) for line in lines(100)])
    train, val = sides(split("chat.jsonl", block_size=256))
    assert (train["Hello"], val["Hello"], len(train.keys() & val.keys())) == (90, 10, 1)


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.jsonl", [chat("q", line) for line in lines(9)]), ("a.txt", "The same line again.\n" * 999)],
    ids=["nine conversations", "one line"],
)
def test_with_nothing_to_hold_out_the_loss_is_called_a_training_loss(save, slm, name, content):
    save(name, content)
    shown = slm("train", "tiny", "--data", name, "--set=train.steps=2", "--set=model.block_size=128").err
    assert "Best training loss" in shown and "held-out" not in shown
    assert "held nothing out" in slm("eval", "--ckpt=runs/tiny", status=1).err


@pytest.mark.parametrize(
    "names",
    [
        ("train.txt", "valid.txt", "test.txt"),
        ("train.jsonl", "dev.jsonl", "test.jsonl"),
        ("train/a.txt", "val/a.txt", "test/a.txt"),
        ("train/a.py", "eval/b.py", "test/c.py"),
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
        (
            "data/train-00000-of-00001-a1f.jsonl",
            "data/validation-00000-of-00001-9c.jsonl",
            "data/test-0.jsonl",
        ),
        ("Stories_Train.TXT", "Stories_Val.TXT", "Stories_Test.TXT"),
        ("corpus.txt", "corpus_val.txt", "test.txt"),
        ("news.train.en", "news.valid.en", "news.test.en"),
        ("trainset.txt", "held_out.txt", "testdata.txt"),
        ("train.txt", "valid_seen.txt", "test_unseen.txt"),
        ("data/corpus.txt", "data/val.txt", "data/test.txt"),
        ("sft.jsonl", "eval.jsonl", "more/test.jsonl"),
        ("all.jsonl", "sft_validation.jsonl", "test_set.jsonl"),
    ],
    ids=lambda names: names[0],
)
@pytest.mark.parametrize("location", ["ds", "ds/**/*.*", "prepared"])
def test_train_trains_validation_validates_and_test_is_untouched(save, tmp_path, names, location):
    for name, alphabet in zip(names, ("abcd", "mnop", "wxyz"), strict=True):
        rows = [{"text": line} for line in lines(50, alphabet)]
        save(f"ds/{name}", rows if name.endswith(".jsonl") else book(50, alphabet))
    if location == "prepared":
        assert "1 left out, for testing" in prepare(Source("ds"), BYTES, out=tmp_path / location).summary
    train, val = sides(split(location))
    assert (letters(train), letters(val), len(train), len(val)) == ("abcd", "mnop", 50, 50)


def test_a_test_file_beside_other_rows_is_untouched(save):
    save("ds/data.jsonl", [{"text": line} for line in lines(200, "abcd")])
    save("ds/test.jsonl", [{"text": line} for line in lines(200, "wxyz")])
    assert list(map(letters, sides(split("ds")))) == ["abcd", "abcd"]
    assert letters(sides(split("ds/test*"))[0]) == "wxyz"


@pytest.mark.parametrize(
    "names",
    [
        ("train.py", "test.py", "eval.py"),
        ("src/a.py", "test/test_a.py", "requirements-test.txt", "requirements.txt", "b.py"),
        ("The Great Train Robbery.txt", "Turing test.txt", "dev notes.txt"),
        ("a.md", "dev.md", "docs/test.md"),
    ],
    ids=lambda names: names[0],
)
def test_other_uses_of_those_words_are_ordinary_files(save, names):
    for seed, name in enumerate(names):
        save(f"ds/{name}", book(50, seed=seed))
    assert len(Source("ds").files) == len(names)


@pytest.mark.parametrize("val_source", ["ds/other.txt", "ds/../ds/o*", "copy.txt"])
def test_the_validation_source_is_left_out_of_training(save, val_source):
    save("ds/book.txt", book(200, "abcd"))
    for name in ("ds/other.txt", "copy.txt"):
        save(name, book(100, "wxyz"))
    data = split("ds", val_source=val_source)
    assert list(map(letters, sides(data))) == ["abcd", "wxyz"] and "left out" in data.summaries[0]


@pytest.mark.parametrize("part", [slice(None, 100), slice(400, 500), slice(900, None)], ids=str)
def test_no_line_of_a_validation_text_that_was_copied_out_of_the_corpus_trains(save, part):
    save("book.txt", book(1000))
    save("part.txt", "".join(book(1000).splitlines(keepends=True)[part]))
    train, val = sides(split("book.txt", val_source="part.txt"))
    assert (len(train), len(val), train.keys() & val.keys()) == (900, 100, set())


def test_copies_are_found_in_text_without_line_breaks(save):
    text = " ".join(lines(3000))
    save("ds/a.txt", text)
    save("ds/b.txt", f"Title {text}")
    save("tail.txt", text[-20_000:])
    for data in (split("ds"), split("ds/a.txt", val_source="tail.txt")):
        train, val = sides(data)
        # What stands before a copy's first cut is not recognised.
        assert data.is_held_out and len(train.keys() & val.keys()) < 0.05 * len(val)


def test_validation_files_that_cannot_serve(save):
    save("ds/train.txt", book(500))
    save("ds/valid.txt", "")
    assert split("ds").is_held_out
    save("ds/valid.jsonl", [chat("q", "a")])
    with pytest.raises(SlmError, match=r"Only one of .*train.txt and .*valid.jsonl holds conversations"):
        split("ds")
    save("ds/valid.jsonl", [{"text": "abc"}])
    assert "data.val_fraction does not apply" in split("ds", val_fraction=0.5).summaries[0]


def test_rows_of_the_validation_source_are_left_out_of_training(save):
    rows = [chat("q", line) for line in lines(30)]
    save("all.jsonl", rows)
    save("some.jsonl", rows[:5])
    train, val = sides(split("all.jsonl", val_source="some.jsonl"))
    assert (len(train), len(val), train.keys() & val.keys()) == (25, 5, set())


@pytest.mark.parametrize("val_source", ["a.txt", "copy.txt"])
def test_validating_on_all_the_training_data_is_refused(save, val_source):
    for name in ("a.txt", "copy.txt"):
        save(name, book(200))
    with pytest.raises(SlmError, match="nothing is left to train on"):
        split("a.txt", val_source=val_source)


def test_validation_text_that_mostly_repeats_training_lines_is_not_called_held_out(save):
    save("a.txt", book(500))
    save("b.txt", "\n".join(random.Random(0).sample(lines(500), 100)))
    data = split("a.txt", val_source="b.txt")
    assert not data.is_held_out and "most of which also train" in data.summaries[0]


def test_the_split_of_version_2_never_changes(save):
    """Stopped runs depend on it. A new rule needs a new READING_VERSION, and this one kept."""
    save("a.txt", book(3000))
    save("a.jsonl", [chat("q", line) for line in lines(100)])
    assert (split("a.txt").digest[:16], split("a.jsonl").digest[:16]) == (
        "69a7f4949031a8f7",
        "93aecee995420875",
    )


documents = st.lists(st.text("ab\n", min_size=1, max_size=300), min_size=1, max_size=12)


@given(documents, st.sampled_from([{}, {"bos_id": 1}, {"bos_id": 256}, {"bos_id": 1, "stop_ids": (1, 256)}]))
def test_passages_depend_on_neither_the_order_of_documents_nor_the_block_size(texts, settings):
    tokenizer = BYTES.with_settings(**settings)

    def hashes(texts, block_tokens):
        ids = [token for text in texts for token in (*tokenizer.document_separator, *text.encode())]
        ids = [*tokenizer.document_start, *ids[len(tokenizer.document_separator) :]]
        corpus = Corpus([np.array(ids, np.uint16)], tokenizer, "")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(passages, "BLOCK_TOKENS", block_tokens)
            cut = passages.Chunker(corpus, 16).passages(corpus)
        assert cut.bounds[0] == 0 and cut.bounds[-1] == len(ids) and cut.lengths.min() > 0
        return sorted(cut.hashes.tolist())

    assert hashes(texts, 10**6) == hashes(texts[::-1], 10**6) == hashes(texts, 400)


def test_several_sources_all_train_and_none_trains_on_what_another_holds_out(save):
    save("a.txt", book(3000, "abcd"))
    save("b.txt", book(1000, "wxyz") + book(3000, "abcd"))
    save("c.jsonl", [chat("q", line) for line in lines(100, "mnop")])
    save("d.txt", "1234567890")
    data = split("a.txt", "b.txt", "c.jsonl", "d.txt")
    train, val = sides(data)
    assert set("awm2") < set(letters(train)) and not train.keys() & val.keys()
    assert [part.name for part in data.validation] == ["a.txt", "b.txt", "c.jsonl"]
    assert sorted(data.train.shuffled(0, 0, len(data.train))) == list(range(len(data.train)))


def test_weights_give_the_shares_of_the_tokens(save):
    save("a.txt", book(300, "abcd"))
    save("b.txt", book(3000, "wxyz"))
    windows = split("a.txt", "b.txt", weights=(0.7, 0.3)).train
    inputs = windows.take(windows.shuffled(0, 0, 1000)).inputs
    a, w = ((inputs == ord(letter)).sum() for letter in "aw")
    assert a / (a + w) == pytest.approx(0.7, abs=0.01)
    with pytest.raises(SlmError, match="1 numbers for 2 sources"):
        split("a.txt", "b.txt", weights=(1,))


@given(
    st.lists(st.tuples(st.integers(1, 30), st.integers(1, 50)), min_size=2, max_size=4), st.integers(0, 200)
)
def test_a_mixture_draws_the_same_wherever_a_run_stops(parts, stop):
    mixture = Mixture([TextWindows(None, 0, size + 1, 1) for size, _ in parts], [quota for _, quota in parts])
    whole = mixture.shuffled(3, 0, 200)
    assert (
        whole == np.concatenate([mixture.shuffled(3, 0, stop), mixture.shuffled(3, stop, 200 - stop)])
    ).all()
    firsts = np.count_nonzero(whole < parts[0][0])
    assert abs(firsts - 200 * parts[0][1] / sum(quota for _, quota in parts)) <= 1
