"""Hub datasets, through the real clients and a stand-in hub."""

import gzip
import json
import shutil
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import xxhash
from huggingface_hub.utils import _http

from slm_cli.data import download, growing, streams
from slm_cli.data.sources import Source
from slm_cli.data.spec import DataSpec
from slm_cli.data.training import training_data
from slm_cli.errors import SlmError
from slm_cli.text.vocabularies import load_tokenizer
from tests.data.hub_server import COMMIT, jsonl, parquet, serving

SHARDS, ROWS = 6, 1500
TEXTS = [f"Story {n}. " + "All work and no play. " * 20 for n in range(SHARDS * ROWS)]
PARTS = [[{"url": "-", "text": text} for text in TEXTS[n * ROWS : (n + 1) * ROWS]] for n in range(SHARDS)]
CHATS = [
    {"messages": [{"role": role, "content": str(n)} for role in ("user", "assistant")]} for n in range(9000)
]
REPOS = {
    "me/parquet": {f"train-{n}.parquet": parquet(part, 500) for n, part in enumerate(PARTS)},
    "me/jsonl": {f"train-{n}.jsonl": jsonl(part) for n, part in enumerate(PARTS)},
    "me/one": {"train.parquet": parquet((row for part in PARTS for row in part), 500)},
    "me/chat": {"train-0.jsonl": jsonl(CHATS[:3000]), "train-1.jsonl": jsonl(CHATS[3000:])},
    "me/folders": {
        f"{folder}/{name}.jsonl.gz": gzip.compress(jsonl([{"text": folder + name}]))
        for folder in "ab"
        for name in "xyz"
    },
    "me/model": {"config.json": b"{}"},
}
NEWER = "b" * 40
CLI = "from slm_cli.cli.app import main; main()"
BYTES = load_tokenizer("bytes")


def ids(texts):
    return "\u0100".join(texts)  # the end token is 256


def written(folder="out"):
    return np.fromfile(Path(folder, "tokens.bin"), "<u2").tobytes().decode("utf-16-le")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serving(REPOS, tmp_path) as hub:
        hub.waits = []  # between the client's retries
        monkeypatch.setattr(_http, "time", SimpleNamespace(sleep=hub.waits.append, time=time.time))
        yield hub


@pytest.fixture
def prepare(slm):
    def run(name, *options, status=0):
        done = slm(
            "prepare", f"hf:me/{name}", "--tokenizer=bytes", "--out=out", "--json", *options, status=status
        )
        return done.err if status else json.loads(done.out)

    return run


@pytest.fixture
def offline_python(hub, monkeypatch):
    """Runs code in a process whose hub refuses connections."""
    with socket.socket() as held:  # bound but not listening
        held.bind(("127.0.0.1", 0))

        def run(code, *args, status=0):
            with monkeypatch.context() as patch:
                patch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{held.getsockname()[1]}")
                done = subprocess.run([sys.executable, "-c", code, *args], capture_output=True, text=True)
            assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
            return done

        yield run


def test_a_stream_is_read_only_as_far_as_needed_and_then_works_offline(prepare, hub, monkeypatch):
    report = prepare("parquet", "--max-tokens=100k")
    assert written() == ids(TEXTS)[:100_000] and not report["complete"] and report["commit"] == COMMIT
    assert set(hub.downloads) == {"train-0.parquet"}
    monkeypatch.delattr(download, "open_stream")
    assert prepare("parquet", "--max-tokens=100k") == report


def test_a_dropped_connection_is_retried_and_a_short_stream_ends(prepare, hub):
    hub.drops["train-2.jsonl"] = 1
    assert prepare("jsonl", "--max-tokens=1B")["complete"] and not hub.drops["train-2.jsonl"]
    assert written() == ids(TEXTS)


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_a_failure_on_the_third_shard_is_reported_soon_and_goes_on_from_there(prepare, hub, kind):
    hub.drops[f"train-2.{kind}"] = 10**6
    error = prepare(kind, status=1)
    assert all(words in error for words in (f"hf:me/{kind} past row 3,000", "are kept", "the command again"))
    assert 0 < sum(hub.waits) <= 15 and not Path("out").exists()

    hub.drops, hub.downloads = {}, []
    hub.push(NEWER, {f"me/{kind}": {"train.jsonl": jsonl([{"text": "rewritten"}])}})
    report = prepare(kind)
    assert written() == ids(TEXTS) and f"train-1.{kind}" not in hub.downloads
    assert (report["documents"], report["complete"], report["commit"]) == (len(TEXTS), True, COMMIT)
    assert [path.name for path in Path().glob("out*")] == ["out"]


def test_a_larger_budget_goes_on_inside_a_parquet_file(prepare, hub, monkeypatch):
    monkeypatch.setattr(download, "_SEGMENT_SECONDS", 0)
    monkeypatch.setattr(streams, "_REQUEST_BYTES", 1 << 16)
    prepare("one", "--max-tokens=3.3M")
    hub.bytes_sent = 0
    report = prepare("one", "--max-tokens=3.6M")
    assert hub.bytes_sent < len(REPOS["me/one"]["train.parquet"]) / 4
    assert written() == ids(TEXTS)[:3_600_000] and report["documents"] == written().count("\u0100") + 1


@pytest.mark.parametrize(("name", "limit"), [("jsonl", "1M"), ("chat", "1k")])
def test_ctrl_c_at_any_batch_ends_in_the_folder_of_an_unbroken_download(
    prepare, hub, monkeypatch, name, limit
):
    whole = prepare(name, f"--max-tokens={limit}")
    shutil.rmtree("out")
    batches = streams.Stream.batches

    def interrupted(*args):
        for number, batch in enumerate(batches(*args)):
            if number == 25:
                raise KeyboardInterrupt
            yield batch

    with monkeypatch.context() as patch:
        patch.setattr(download, "_SEGMENT_SECONDS", 0)
        patch.setattr(streams.Stream, "batches", interrupted)
        assert "goes on from there" in prepare(name, f"--max-tokens={limit}", status=130)
    assert prepare(name, f"--max-tokens={limit}") == whole


def test_a_killed_download_goes_on_and_a_damaged_one_starts_again(prepare, hub):
    reached, killed = threading.Event(), threading.Event()
    hub.on_download = lambda path: path == "train-3.parquet" and (reached.set() or killed.wait())
    code = "import slm_cli.data.download as d; d._WORK_PER_SAVE = 0; " + CLI
    with subprocess.Popen(
        [sys.executable, "-c", code, "prepare", "hf:me/parquet", "--tokenizer=bytes", "--out=out"]
    ) as process:
        assert reached.wait(120)
        process.kill()
    killed.set()
    with Path("out.slm-download/tokens.bin").open("ab") as file:
        file.write(b"half-written")
    hub.downloads = []
    prepare("parquet", "--max-tokens=3M")
    assert written() == ids(TEXTS)[:3_000_000] and "train-2.parquet" not in hub.downloads

    with Path("out/tokens.bin").open("r+b") as file:
        file.write(b"rot")
    prepare("parquet")
    assert written() == ids(TEXTS)


def test_a_failed_download_spares_what_the_folder_held(prepare, hub):
    prepare("folders")
    hub.drops["train-1.jsonl"] = 10**6
    prepare("jsonl", status=1)
    assert written() == ids(["ax", "ay", "az", "bx", "by", "bz"])


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        ("folders", ["new"]),
        (f"folders@{COMMIT}:data_dir=b", ["bx", "by", "bz"]),
        ("folders:revision=v1:data_files=*/y.*", ["ay", "by"]),
        ("folders@v1:data_dir=a:data_files=z.*:data_files=x.*", ["az", "ax"]),
    ],
)
def test_a_revision_a_folder_and_files_can_be_named(prepare, hub, name, texts):
    hub.revisions["v1"] = hub.revisions[COMMIT]
    hub.push(NEWER, {"me/folders": {"train.jsonl": jsonl([{"text": "new"}])}})
    prepare(name)
    assert written() == ids(texts)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("absent", 1, "does not have it"),
        ("parquet --text-field=body", 1, "'body', only 'url', 'text'"),
        ("parquet@v9", 1, "no branch, tag or commit v9"),
        ("parquet:default:dev", 1, "Bad split: dev"),
        ("folders:data_files=c/*", 1, "Check the name"),
        ("parquet:data_file=x", 2, "Did you mean data_files"),
        ("parquet@a:revision=b", 2, "one value for revision"),
        ("parquet@", 2, "one value for revision"),
        ("parquet?data_dir=a", 2, ":data_dir=DIR"),
        ("parquet::test:data_files=x", 2, "Leave the split out"),
    ],
)
def test_a_wrong_name_gets_one_message_and_leaves_nothing(prepare, hub, arguments, status, message):
    assert message in prepare(*arguments.split(), status=status) and not list(Path().glob("out*"))


def test_no_network_fails_before_datasets_is_imported_and_points_to_data(offline_python):
    code = "import sys; sys.modules['datasets'] = None; " + CLI
    error = offline_python(code, "prepare", "hf:me/jsonl", "--tokenizer=bytes", status=1).stderr
    assert "out of reach" in error and "--data" in error


def read(name, block, tokens, decisions=None, version=2):
    spec = DataSpec.of([Source(f"hf:me/{name}", version=version)])
    return training_data(spec, BYTES, block, max_tokens=tokens, decisions=decisions)


def draws(data, count):
    return data.train.take(data.train.shuffled(7, 0, count)).targets


@pytest.mark.parametrize(
    ("name", "block", "budget", "old_block", "old_digest"),
    [
        ("parquet", 32, 150_000, 32, "1c8c2f4fede241ff7358757ddd64c232"),
        ("chat", 40, 1000, 64, "d265d61728a1afbab72bd0ac10b9e1ce"),
    ],
)
def test_a_larger_budget_changes_no_draw(hub, name, block, budget, old_block, old_digest):
    small = read(name, block, budget)
    large, again = read(name, block, 10**9, small.decisions), read(name, block, budget)
    assert budget <= small.train.tokens < large.train.tokens and small.is_held_out
    assert small.digest == large.digest == again.digest
    assert all(
        (draws(data, len(small.train)) == draws(small, len(small.train))).all() for data in (large, again)
    )
    assert sorted(large.train.shuffled(7, 0, len(large.train))) == list(range(len(large.train)))
    assert read(name, old_block, budget, version=1).digest == old_digest  # as slm 0.1.0 saved it


def test_a_run_that_held_out_from_its_whole_download_keeps_its_split_and_batches(hub, monkeypatch):
    monkeypatch.setattr(growing, "START_TOKENS", 1)
    data = read(
        "parquet", 32, 1_500_000, {"extents": [1638401]}
    )  # the values are those that such a run saved and drew
    late = data.train.take(data.train.shuffled(7, 46_000, 100)).targets
    assert (data.digest, xxhash.xxh3_64_hexdigest(late)) == (
        "0ab7f3d3a4690c61c998f23b073524f6",
        "c03759017a32cda9",
    )


def test_a_short_stream_is_held_out_from_all_that_is_read(hub):
    held_out = read("parquet", 32, 10**9).validation[0].corpus
    stories = BYTES.decode(held_out.read(0, len(held_out))).split("Story ")[1:]
    numbers = [int(story.partition(".")[0]) for story in stories]
    assert min(numbers) < len(TEXTS) / 3 and max(numbers) > 2 * len(TEXTS) / 3


def test_a_run_keeps_its_commit_when_the_branch_moves_and_the_cache_is_cleared(hub, slm):
    first = read("parquet", 32, 800_000)
    changed = {**REPOS["me/parquet"], "train-1.parquet": REPOS["me/parquet"]["train-4.parquet"]}
    hub.push(NEWER, {"me/parquet": changed})
    assert f"download hf:me/parquet again, at commit {COMMIT[:7]}" in slm("cache", "clear").err
    newer, resumed = read("parquet", 32, 800_000), read("parquet", 32, 800_000, first.decisions)
    count = len(first.train)
    assert (draws(resumed, count) == draws(first, count)).all()
    assert (draws(newer, count) != draws(first, count)).any()
    with pytest.raises(SlmError, match="another dataset or revision"):
        read(f"parquet@{NEWER}", 32, 800_000, first.decisions)


@pytest.mark.parametrize("val_source", ["hf:me/jsonl", "hf:me/jsonl@v2:default:train"])
def test_validating_on_the_split_that_trains_is_refused(slm, tmp_path, val_source):
    options = ("--data=hf:me/jsonl", f"--set=data.val_source={val_source}", f"--out={tmp_path / 'run'}")
    assert "hf:NAME:CONFIG:validation" in slm("train", "tiny", *options, status=1).err


def test_a_model_file_is_downloaded_once_and_an_absent_one_is_remembered(offline_python):
    ask = "from slm_cli.hub import download as d; "
    ask += "print(d('me/model', 'config.json').read_text(), d('me/model', 'x'))"
    assert subprocess.check_output([sys.executable, "-c", ask], text=True) == "{} None\n"
    assert offline_python("import sys; sys.modules['huggingface_hub'] = None; " + ask).stdout == "{} None\n"


def test_the_gpt2_vocabulary_without_a_network(offline_python):
    error = offline_python(CLI, "prepare", "sample:chat", status=1).stderr
    assert "merges.txt" in error and "need no download" in error
