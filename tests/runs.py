"""A very small training run, and ways to compare two of them."""

import json
import random
import subprocess
import sys
import time

from slm_cli.checkpoint.native import load_native
from slm_cli.cli.signals import StopOnSignal
from slm_cli.recipe import load_recipe
from slm_cli.train.callback import Callback
from slm_cli.train.run import train

WORDS = ["red", "green", "blue", "yellow", "cat", "dog", "horse", "runs", "jumps", "sleeps."]
RECIPE = """
[model]
preset = "smolgpt"
n_layer = 2
n_embd = 32
n_head = 4
block_size = 16

[tokenizer]
kind = "bytes"

[data]
source = "corpus.txt"

[train]
steps = 20
batch_tokens = 128
warmup_steps = 8
log_every = 3
eval_every = 5
save_every = 5
precision = "fp32"
"""


def write_corpus(path, words=1500):
    rng = random.Random(0)
    path.write_text(" ".join(rng.choices(WORDS, k=words)))


def write_project(folder):
    (folder / "small.toml").write_text(RECIPE)
    write_corpus(folder / "corpus.txt")


class At(Callback):
    """Calls `action` just after a step."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, step):
        if step == self.step:
            self.action()


def recipe(*settings, out="run"):
    typed = [setting.split("=", 1) for setting in (*settings, f"train.out={out}")]
    return load_recipe("small.toml", [(*name.split("."), value) for name, value in typed])


def run(*settings, out="run", callback=None):
    """As the command does, a signal stops it."""
    with StopOnSignal() as signals:
        return train(recipe(*settings, out=out), "cpu", list(filter(None, [signals, callback])), signals.stop)


def command(*settings, out="run"):
    return ["train", "small.toml", "--device", "cpu", "--out", str(out), *(f"--set={s}" for s in settings)]


def start(*args, launcher=(), **options):
    words = [sys.executable, *launcher, "-m", "slm_cli", *args]
    return subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, **options)


def wait_for(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.002)


def rows(folder):
    """metrics.jsonl without its timings."""
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [
        {k: v for k, v in json.loads(line).items() if k not in ("seconds", "tokens_per_s")} for line in lines
    ]


def column(folder, name):
    return [row[name] for row in rows(folder) if name in row]


def contents(path):
    saved = load_native(path)
    arrays = {name: array.tobytes() for name, array in (saved.tensors | saved.state).items()}
    return arrays, saved.info | {"seconds": None}


def assert_identical(first, second):
    assert rows(first) == rows(second)
    for name in ("latest.safetensors", "best.safetensors"):
        assert contents(first / name) == contents(second / name), name
