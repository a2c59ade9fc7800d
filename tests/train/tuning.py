"""A small base model, rows to tune it on, and the run that does it."""

import json
import threading
from pathlib import Path

import numpy as np

from slm_cli.arch.config import IGNORED
from slm_cli.data.windows import Batch
from slm_cli.recipe import load_recipe
from slm_cli.train.run import train
from tests.checkpoint.foreign import native_file
from tests.runs import At

CHATS = [{"prompt": f"Say {number}.", "completion": f"It is {number}."} for number in range(30)]
PAIRS = [{"prompt": f"Say {number}.", "chosen": f"Yes, {number}.", "rejected": "No."} for number in range(30)]


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_tuning_project(name="cyberslm", **overrides):
    native_file(Path("base.safetensors"), name, **{"block_size": 128} | overrides)
    write_rows("chat.jsonl", CHATS)
    write_rows("dpo.jsonl", PAIRS)


def tune(name, *settings, out="run", stop_at=None, base="base.safetensors"):
    """`name` is the shipped recipe, chat or dpo. With `stop_at`, the run is stopped after that step."""
    given = {"data.source": f"{name}.jsonl", "train.init_from": str(base), "train.out": out}
    given |= {"train.precision": "fp32"} | dict(setting.split("=", 1) for setting in settings)
    recipe = load_recipe(name, [(*key.split("."), value) for key, value in given.items()])
    stop = threading.Event()
    return train(recipe, "cpu", [At(stop_at - 1, stop.set)] if stop_at else [], stop)


def packed(rows, width=48):
    """A batch of rows, each a list of documents. A document is its ids, and how many of them are prompt."""
    inputs, documents = np.zeros((2, len(rows), width), np.int64)
    targets = np.full_like(inputs, IGNORED)
    for row, members in enumerate(rows):
        start = 0
        for ids, prompt in members:
            end = start + len(ids) - 1
            inputs[row, start:end], targets[row, start + prompt - 1 : end] = ids[:-1], ids[prompt:]
            documents[row, end:] += 1
            start = end
    return Batch(inputs, targets, documents)
