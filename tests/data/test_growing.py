"""A run that starts before its download ends is the run that would have waited for it."""

import random
import shutil
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slm_cli.checkpoint.native import load_native
from slm_cli.data import forecast, growing, passages, windows
from slm_cli.data.background import BackgroundDownload
from slm_cli.data.corpus import Corpus
from slm_cli.data.held_out import TrainingFilter
from slm_cli.data.prepare import prepare
from slm_cli.data.sources import Source
from slm_cli.data.spec import DataSpec
from slm_cli.data.training import training_data
from slm_cli.errors import SlmError
from slm_cli.text.vocabularies import load_tokenizer
from tests.data.hub_server import jsonl, parquet, serving
from tests.runs import WORDS, command, contents, rows, run, write_project

BYTES = load_tokenizer("bytes")
_random = random.Random(0)
TEXTS = [" ".join(_random.choices(WORDS, k=40)) for _ in range(2400)]
TEXTS[1600:2000] = TEXTS[:400]  # copies of held-out text arrive late
ROWS = [{"text": text} for text in TEXTS]
REPOS = {
    "me/text": {f"train-{n}.parquet": parquet(ROWS[400 * n :][:400], 100) for n in range(6)},
    "me/lines": {f"train-{n}.jsonl": jsonl(ROWS[400 * n :][:400]) for n in range(6)},
}
TOKENS = sum(len(text) + 1 for text in TEXTS) - 1
RUN = (
    "data.source=hf:me/text",
    "train.steps=24",
    "train.batch_tokens=8192",
    "model.n_layer=1",
    "model.n_embd=16",
    "train.eval_tokens=256",
)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """With a run starting on about 130k tokens."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(growing, "START_TOKENS", 1)
    for module in (growing, passages):
        monkeypatch.setattr(module, "BLOCK_TOKENS", 1 << 13)
    write_project(tmp_path)
    with serving(REPOS, tmp_path) as hub:
        yield hub


@pytest.fixture
def in_steps(monkeypatch):
    """In place of the other process, this one fetches a little more whenever a draw has to wait."""

    def fetch(self):
        _, source, _, _, needed = self._job
        have = len(prepare(source, BYTES, max_tokens=1))
        prepare(source, BYTES, max_tokens=min(have + 70_001, needed))

    monkeypatch.setattr(BackgroundDownload, "keep_going", fetch)
    monkeypatch.setattr(growing, "_POLL_SECONDS", 0)


def read(*names, tokens, **settings):
    return training_data(DataSpec.of(list(map(Source, names)), **settings), BYTES, 16, max_tokens=tokens)


def is_growing(data):
    return isinstance(getattr(data.train, "parts", [data.train])[0], growing.GrowingWindows)


def draws(data, count):
    starts = range(0, count, 1000)
    return np.concatenate([data.train.take(data.train.shuffled(7, at, 1000)).targets for at in starts])


@pytest.mark.parametrize("mixed", [False, True])
def test_every_draw_is_that_of_the_finished_download(hub, in_steps, mixed, monkeypatch):
    monkeypatch.setattr(BYTES, "bos_id", 1 if mixed else None)  # BOS changes where the windows lie
    names, weights = (("hf:me/text", "corpus.txt"), (9, 1)) if mixed else (("hf:me/text",), None)
    early = read(*names, tokens=350_000, weights=weights)
    assert is_growing(early) and "train-2.parquet" not in hub.downloads
    drawn = draws(early, 40_000)  # into the second epoch
    late = read(*names, tokens=350_000, weights=weights)
    assert not is_growing(late) and (early.digest, early.decisions) == (late.digest, late.decisions)
    assert (drawn == draws(late, 40_000)).all()


def test_a_stream_that_is_shorter_than_it_seemed_repeats_as_it_would_have(hub, in_steps, monkeypatch):
    monkeypatch.setattr(growing, "expected_tokens", lambda corpus: 10**9)
    early = read("hf:me/lines", tokens=600_000)
    drawn = draws(early, 37_000)
    assert is_growing(early) and (drawn == draws(read("hf:me/lines", tokens=600_000), 37_000)).all()


@pytest.mark.parametrize("name", ["text", "lines"])
def test_a_budget_beyond_the_stream_waits_for_all_of_it(hub, name):
    assert growing.expected_tokens(
        prepare(Source(f"hf:me/{name}"), BYTES, max_tokens=50_000)
    ) == pytest.approx(TOKENS, rel=0.05)
    data = read(f"hf:me/{name}", tokens=2 * TOKENS)
    assert not is_growing(data) and len(data.corpora[0]) == TOKENS


@given(st.lists(st.sampled_from([10, 10, 32, 97, 98, 99, 256]), min_size=1, max_size=400), st.data())
def test_the_filter_gives_the_same_text_however_the_stream_arrives(ids, data):
    corpus = Corpus([np.array(ids, np.uint16)], BYTES, "", is_complete=data.draw(st.booleans()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(passages, "BLOCK_TOKENS", 64)
        chunker = passages.Chunker(corpus, 4)
        cut = chunker.passages(corpus)
        banned = cut.hashes[::3]
        cut = cut if corpus.is_complete else cut.without_end()
        expected = [
            token for start, stop in cut.ranges(~np.isin(cut.hashes, banned)) for token in ids[start:stop]
        ]
        text = TrainingFilter(chunker, False, banned)
        for length in sorted(data.draw(st.lists(st.integers(1, len(ids))))):
            part = text.apply(replace(corpus.head(length), is_complete=False), is_final=False)
            assert part.read(0, len(part)).tolist() == expected[: len(part)]
        assert text.apply(corpus).read(0, len(ids)).tolist() == expected


def test_a_run_trains_beside_its_download_saves_if_that_fails_and_resumes_exactly(hub, slm):
    prepare(Source("hf:me/text"), BYTES, max_tokens=4 * windows.STREAM_GROUP * 16)
    hub.revisions, revisions = {}, hub.revisions
    with pytest.raises(SlmError, match=r"Cannot read hf:me/text.*saved step"):
        run(*RUN)
    assert 0 < load_native(Path("run/latest.safetensors")).step < 24

    hub.revisions = revisions
    run(*RUN)
    assert not [child for child in psutil.Process().children() if "background" in " ".join(child.cmdline())]
    prepare(Source("hf:me/text"), BYTES)
    run(*RUN, out="whole")
    assert rows(Path("run")) == rows(Path("whole"))
    assert contents(Path("run/latest.safetensors"))[0] == contents(Path("whole/latest.safetensors"))[0]


def test_a_wait_ends_on_a_stop_and_a_full_disk_is_refused_first(hub, monkeypatch):
    monkeypatch.setattr(BackgroundDownload, "keep_going", lambda self: None)
    stop = threading.Event()
    stop.set()
    read("hf:me/text", tokens=350_000).train.wait_for(20_000, stop)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(SlmError, match=r"1 kB free.*SLM_CACHE"):
        read("hf:me/text", tokens=350_000).train.wait_for(1, stop)


def test_a_dry_run_shows_the_disk_and_the_wait_and_keeps_nothing(hub, slm, monkeypatch):
    monkeypatch.setattr(forecast, "_SAMPLE_CHARS", 20_000)

    def shown(*settings):
        return " ".join(slm(*command(*RUN, *settings), "--dry-run").out.split())

    text = shown()
    assert "295k tokens to fetch, which take 590 kB" in text and "Training starts after about" in text
    assert set(hub.downloads) == {"train-0.parquet"} and not Path("cache/data").exists()
    assert "not known yet" in shown("tokenizer.kind=sentencepiece", "tokenizer.vocab_size=300")
    assert "That is the whole dataset" in shown("train.steps=1000")
    assert "up to 295k tokens" in (text := shown("data.source=hf:me/absent")) and "wait is unknown" in text
    prepare(Source("hf:me/text"), BYTES, max_tokens=200_000)
    assert "94.9k tokens to fetch" in (text := shown()) and "starts at once" in text
    prepare(Source("hf:me/text"), BYTES)
    assert "the cache holds all" in shown()
