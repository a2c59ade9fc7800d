"""The real clients against a stand-in hub. They read their address on import, so each run is a process."""

import io
import json
import os
import socket
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.hub_server import Hub

SHARDS, ROWS = 6, 1500
TEXTS = [f"Story {n}. " + "All work and no play. " * 20 for n in range(SHARDS * ROWS)]
IDS = [token for text in TEXTS for token in (*text.encode(), 256)][:-1]
CLI = "from slm_cli.cli.app import main; main()"
IMPATIENT = "import time; time.sleep = lambda seconds: None; "  # between retries


def parquet(texts):
    pq.write_table(pa.table({"url": ["-"] * len(texts), "text": texts}), out := io.BytesIO())
    return out.getvalue()


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


@pytest.fixture
def hub():
    parts = [TEXTS[n * ROWS : (n + 1) * ROWS] for n in range(SHARDS)]
    turns = [[{"role": role, "content": str(n)} for role in ("user", "assistant")] for n in range(9000)]
    server = Hub(
        {
            "me/parquet": {f"train-{n}.parquet": parquet(part) for n, part in enumerate(parts)},
            "me/jsonl": {
                f"train-{n}.jsonl": jsonl({"text": t} for t in part) for n, part in enumerate(parts)
            },
            "me/chat": {"train.jsonl": jsonl({"messages": turn} for turn in turns)},
            "me/model": {"config.json": b"{}"},
        }
    )
    yield server
    server.close()


@pytest.fixture
def run(hub, tmp_path):
    def run(code, *args, status=0, endpoint=hub.url):
        env = {
            k: v
            for k, v in os.environ.items()
            if not k.upper().startswith("HF_") and "PROXY" not in k.upper()
        }
        env |= {
            "HF_ENDPOINT": endpoint,
            "HF_HOME": str(tmp_path / "hf"),
            "SLM_CACHE": str(tmp_path / "cache"),
        }
        command = [sys.executable, "-c", code, *args]
        done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
        return done

    return run


@pytest.fixture
def closed_port():
    with socket.socket() as held:  # bound but not listening, so connections are refused
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def prepare(name, *options):
    return "prepare", f"hf:me/{name}", "--tokenizer", "bytes", "--out", "out", "--json", *options


def written(tmp_path):
    return np.fromfile(tmp_path / "out/tokens.bin", "<u2").tolist()


def test_a_stream_is_read_only_as_far_as_needed_and_then_works_offline(run, hub, tmp_path, closed_port):
    one_core = "import slm_cli.machine as m; m.usable_cpus = lambda: 1; "  # each core reads a little ahead
    report = json.loads(run(one_core + CLI, *prepare("parquet", "--max-tokens", "100k")).stdout)
    assert written(tmp_path) == IDS[:100_000] and not report["complete"]
    assert "train-0.parquet" in hub.downloads and "train-5.parquet" not in hub.downloads
    assert (
        json.loads(run(CLI, *prepare("parquet", "--max-tokens", "100k"), endpoint=closed_port).stdout)
        == report
    )


def test_a_dropped_connection_is_retried_and_a_short_stream_ends(run, hub, tmp_path):
    hub.drops["train-2.jsonl"] = 1
    report = json.loads(run(IMPATIENT + CLI, *prepare("jsonl", "--max-tokens", "1B")).stdout)
    assert written(tmp_path) == IDS and report["complete"] and not hub.drops["train-2.jsonl"]


def test_a_lost_connection_leaves_nothing_that_passes_for_finished(run, hub, tmp_path):
    hub.drops["train-3.jsonl"] = 10**6
    error = run(IMPATIENT + CLI, *prepare("jsonl"), status=1).stderr
    assert "hf:me/jsonl" in error and "run the command again" in error
    assert {path.name for path in tmp_path.iterdir()} == {"hf", "cache"}


def test_a_missing_column_names_those_found(run):
    assert (
        "'body', only 'url', 'text'" in run(CLI, *prepare("parquet", "--text-field", "body"), status=1).stderr
    )


def test_a_missing_dataset(run):
    error = run(CLI, *prepare("absent"), status=1).stderr
    assert "hf:me/absent" in error and "does not have it" in error


def test_no_network_fails_before_datasets_is_imported_and_points_to_data(run, closed_port):
    no_datasets = "import sys; sys.modules['datasets'] = None; "
    error = run(no_datasets + CLI, *prepare("jsonl"), status=1, endpoint=closed_port).stderr
    assert "out of reach" in error and "--data" in error


GROWING = """
from slm_cli.data.sources import Source
from slm_cli.data.training import DataSpec, training_data
from slm_cli.text.vocabularies import load_tokenizer

def read(name, block, tokens, decisions=None, version=2):
    spec = DataSpec.of([Source(f"hf:me/{name}", version=version)])
    return training_data(spec, load_tokenizer("bytes"), block, max_tokens=tokens, decisions=decisions)

for name, block, budget in (("parquet", 32, 150_000), ("chat", 40, 1000)):
    small = read(name, block, budget)
    large, again = read(name, block, 10**9, small.decisions), read(name, block, budget)
    assert budget <= small.train.tokens < large.train.tokens and small.is_held_out
    assert small.digest == large.digest == again.digest
    drawn = [data.train.take(data.train.shuffled(7, 0, len(small.train))) for data in (small, large, again)]
    assert all((batch.targets == drawn[0].targets).all() for batch in drawn)
    assert sorted(large.train.shuffled(7, 0, len(large.train))) == list(range(len(large.train)))

print(read("parquet", 32, 150_000, version=1).digest)
print(read("chat", 64, 1000, version=1).digest)
held_out = read("parquet", 32, 10**9).validation[0].corpus
print(*held_out.tokenizer.decode(held_out.read(0, len(held_out))).split("Story ")[1:], sep="\\n")
"""


def test_a_stream_is_held_out_from_all_that_is_read_and_a_larger_budget_changes_no_draw(run):
    text_digest, chat_digest, *stories = run(GROWING).stdout.splitlines()
    assert (text_digest, chat_digest) == (
        "1c8c2f4fede241ff7358757ddd64c232",
        "d265d61728a1afbab72bd0ac10b9e1ce",
    )  # as slm 0.1.0 saved them, so its runs resume
    numbers = [int(story.partition(".")[0]) for story in stories]
    assert min(numbers) < len(TEXTS) / 3 and max(numbers) > 2 * len(TEXTS) / 3


@pytest.mark.parametrize("val_source", ["hf:me/jsonl", "hf:me/jsonl:default:train"])
def test_validating_on_the_split_that_trains_is_refused(slm, tmp_path, val_source):
    options = ("--data=hf:me/jsonl", f"--set=data.val_source={val_source}", f"--out={tmp_path / 'run'}")
    assert "hf:NAME:CONFIG:validation" in slm("train", "tiny", *options, status=1).err


def test_a_model_file_is_downloaded_once_and_an_absent_one_is_remembered(run, closed_port):
    ask = "from slm_cli.hub import download as d; "
    ask += "print(d('me/model', 'config.json').read_text(), d('me/model', 'x'))"
    assert run(ask).stdout == "{} None\n"
    without_client = "import sys; sys.modules['huggingface_hub'] = None; "
    assert run(without_client + ask, endpoint=closed_port).stdout == "{} None\n"


def test_the_gpt2_vocabulary_without_a_network(run, closed_port):
    error = run(CLI, "prepare", "sample:chat", status=1, endpoint=closed_port).stderr
    assert "merges.txt" in error and "need no download" in error
