import json
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slm_cli.data.corpus import Corpus
from slm_cli.data.sources import Source
from slm_cli.data.spec import DataSpec
from slm_cli.data.training import training_data
from slm_cli.data.windows import TextWindows, pack, permute
from slm_cli.errors import SlmError
from slm_cli.text.templates import PLAIN_TEMPLATE
from slm_cli.text.vocabularies import load_tokenizer, word_tokenizer

BYTES = load_tokenizer("bytes")
BOOK = " ".join(map(str, range(1000)))


@pytest.fixture
def data(tmp_path):
    def data(content, block_size=16, **options):
        path = tmp_path / ("a.txt" if isinstance(content, str) else "a.jsonl")
        path.write_text(content if isinstance(content, str) else "\n".join(map(json.dumps, content)))
        max_tokens = options.pop("max_tokens", None)
        return training_data(
            DataSpec.of([Source(str(path))], **options), BYTES, block_size, max_tokens=max_tokens
        )

    return data


def everything(windows):
    return windows.take(range(len(windows)))


def learnt(windows):
    targets = everything(windows).targets
    return BYTES.decode(np.where(targets == 256, ord("$"), targets)[targets != -100])


def test_windows_lie_side_by_side_and_nothing_is_cropped(data):
    split = data(BOOK, val_fraction=0)
    batch = split.train.take([1])
    assert (BYTES.decode(batch.inputs[0]), batch.documents) == (BOOK[16:32], None)
    assert (learnt(split.train), split.train.tokens) == (BOOK[1:], len(BOOK) - 1)


@given(st.lists(st.sampled_from([1, 97, 98, 99]), min_size=2, max_size=60), st.integers(2, 9))
def test_with_bos_every_window_starts_with_one_and_each_token_is_still_a_target_once(ids, block_size):
    corpus = Corpus([np.array(ids, np.uint16)], BYTES, "")
    inputs, targets, _ = everything(TextWindows(corpus, 0, len(ids), block_size, bos=1))
    is_target = targets != -100
    assert (inputs[:, 0] == 1).all() and is_target.any(axis=1).all()
    assert (inputs[is_target].tolist(), targets[is_target].tolist()) == (ids[:-1], ids[1:])


def test_a_run_that_began_without_bos_in_its_windows_keeps_them(tmp_path):
    (tmp_path / "a.txt").write_text(BOOK)
    spec, tokenizer = DataSpec.of([Source(str(tmp_path / "a.txt"))]), BYTES.with_settings(bos_id=1)
    new = training_data(spec, tokenizer, 16)
    assert all((everything(each).inputs[:, 0] == 1).all() for each in (new.train, new.validation[0].windows))
    assert training_data(spec, tokenizer, 16, decisions=new.decisions).digest == new.digest
    stored = training_data(spec, tokenizer, 16, decisions={"extents": [None]})
    assert (stored.digest, stored.decisions) == ("1fc04baf43fc918247a36e68b6806c13", {"extents": [None]})


def test_other_ways_to_validate(data, tmp_path):
    assert learnt(data(BOOK, val_fraction=0).validation[0].windows) == BOOK[1:]
    (other := tmp_path / "val.txt").write_text("x" * 40)
    split = data(BOOK, val_source=Source(str(other)))
    assert (learnt(split.train), learnt(split.validation[0].windows)) == (BOOK[1:], "x" * 39)
    (folder := tmp_path / "bins").mkdir()
    np.full(50, 97, "<u2").tofile(folder / "train.bin")
    np.full(20, 98, "<u2").tofile(folder / "val.bin")
    split = training_data(DataSpec.of([Source(str(folder))]), BYTES, 16)
    assert (learnt(split.train), learnt(split.validation[0].windows)) == ("a" * 49, "b" * 19)
    (folder / "train.bin").rename(folder / "shard0.bin")
    assert learnt(training_data(DataSpec.of([Source(str(folder))]), BYTES, 16).train) == "a" * 49


@pytest.mark.parametrize(
    ("text", "fraction", "message"),
    [
        ("", None, "found 0 tokens"),
        ("x" * 200, None, "found 200 tokens, of which 20 would be held out, and a window needs 65"),
        (BOOK, 0.001, "of which 4 would be held out"),
        ("x" * 64, 0, "found 64 tokens where one window needs 65"),
    ],
    ids=["empty", "200 bytes", "short held-out part", "short training part"],
)
def test_too_little_text(data, text, fraction, message):
    with pytest.raises(SlmError, match=message):
        data(text, 64, val_fraction=fraction)


def test_the_digest_follows_the_tokens_and_the_split_only(data):
    digest = data(BOOK + "\n").digest
    assert digest == data("\ufeff" + BOOK + "\r\n").digest == data(BOOK + "\n", max_tokens=100).digest
    others = [
        data(BOOK.replace("500", "005") + "\n"),
        data(BOOK + "\n", val_fraction=0.3),
        data(BOOK + "\n", 8),
    ]
    assert len({digest, *(other.digest for other in others)}) == 4


@given(st.integers(1, 300), st.integers(0, 2**32), st.lists(st.floats(0, 3)), st.booleans())
def test_each_window_is_drawn_once_an_epoch_wherever_a_run_stops(count, seed, stops, grouped):
    windows = TextWindows(None, 0, count + 1, 1)
    windows.group_ends = [*range(7, count, 7), count] if grouped else ()
    cuts = [0, *sorted(int(stop * count) for stop in stops), 3 * count]
    drawn = np.concatenate([windows.shuffled(seed, start, stop - start) for start, stop in pairwise(cuts)])
    assert (drawn == windows.shuffled(seed, 0, 3 * count)).all()
    assert (np.sort(drawn.reshape(3, count)) == np.arange(count)).all()


def test_the_shuffle_looks_random_and_needs_no_table():
    windows = TextWindows(None, 0, 10**12 + 1, 1)
    orders = [windows.shuffled(seed, epoch * 10**12, 5000) / 1e12 for seed, epoch in ((0, 0), (1, 0), (0, 1))]
    correlations = np.corrcoef([*orders, np.roll(orders[0], 1), np.arange(5000)])
    assert np.abs(correlations - np.eye(5)).max() < 0.05
    assert np.bincount([permute(np.array([0]), 5, str(key))[0] for key in range(1000)]).min() > 150


def test_each_line_of_words_is_one_window():
    split = training_data(
        DataSpec.of([Source("sample:minigpt")]), word_tokenizer(["我", "喜欢", "AI", "学习", "猫"]), 2
    )
    batch = everything(split.train)
    assert (batch.inputs.tolist(), batch.targets.tolist()) == ([[0, 1], [4, 1]], [[1, 2], [1, 0]])
    assert batch.documents is None and not split.is_held_out and not split.is_chat


def chat(*texts):
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]}


def test_conversations_are_packed_and_only_replies_count(data):
    rows = [
        {"messages": json.dumps(chat("q", "one", "q", "two")["messages"])},
        {"instruction": "q", "input": None, "output": "three", "text": "a rendering that is ignored"},
        {"messages": [{"from": "human", "value": "q"}, {"from": "gpt", "value": [{"text": "4"}]}]},
    ]
    split = data(rows, 160)
    batch = everything(split.train)
    assert learnt(split.train) == "one$two$three$4$" and len(split.train) == 1
    parts = [BYTES.decode(batch.inputs[batch.documents == number]) for number in range(4)]
    assert parts[1:] == [
        "### User:\nq\n\n### Assistant:\nthree",
        "### User:\nq\n\n### Assistant:\n4",
        "\0" * 34,
    ]
    assert (
        split.is_chat and split.tokenizer.chat_template == PLAIN_TEMPLATE and split.train.tokens == 160 - 34
    )


def test_rows_without_a_reply_in_reach_are_skipped_and_counted(data):
    rows = [
        chat("q"),
        chat("q", " "),
        {"instruction": "q", "output": None},
        chat("q" * 40, "lost"),
        chat("q", "a" * 40),
    ]
    split = data(rows, 32)
    assert learnt(split.train) == "a" * 5
    for remark in (
        "3 without a reply skipped",
        "1 skipped with the whole reply past",
        "1 cut to the context",
    ):
        assert remark in split.summaries[0]
    with pytest.raises(SlmError, match="3 without a reply skipped"):
        data(rows[:3])
    with pytest.raises(SlmError, match="no reply starts within 32 tokens"):
        data(rows[:4], 32)


def test_held_out_conversations_are_whole_and_never_trained_on(data):
    split = data([chat("q", str(n)) for n in range(100)], 128)
    train, val = (learnt(windows).split("$")[:-1] for windows in (split.train, split.validation[0].windows))
    assert len(val) == 10 and sorted(map(int, train + val)) == list(range(100))


def test_the_chat_sample_packs_with_little_padding():
    split = training_data(DataSpec.of([Source("sample:chat")]), BYTES, 512)
    assert split.train.tokens / (512 * len(split.train)) > 0.95 and "skipped" not in split.summaries[0]


@given(st.lists(st.integers(1, 20)))
def test_packing_keeps_every_span_and_overfills_no_window(lengths):
    windows = pack(list(enumerate(lengths)), 20)
    assert sorted(span for window in windows for span in window) == list(enumerate(lengths))
    fills = sorted(sum(length for _, length in window) for window in windows)
    assert max(fills, default=0) <= 20 and (len(fills) < 2 or fills[0] + fills[1] > 20)


def test_a_mixture_tells_how_often_each_source_is_repeated(tmp_path):
    for name, count in (("a", 1600), ("b", 160)):
        (tmp_path / name).write_text(name * (count + 1))
    spec = DataSpec.of([Source(str(tmp_path / name)) for name in "ab"], val_fraction=0, weights=(3, 1))
    first, second = training_data(spec, BYTES, 16).describe(draws=200).splitlines()
    assert "75% of the run, 1.5 epochs" in first and "25% of the run, 5.0 epochs" in second
