"""Damaged files end in a result or in one SlmError. SLM_FUZZ sets the number of rounds."""

import io
import json
import os
import random
import tracemalloc
import zipfile
from contextlib import suppress
from dataclasses import asdict

import pytest

from slm_cli.checkpoint.open import open_checkpoint
from slm_cli.checkpoint.report import count_checkpoint, inspect_checkpoint
from slm_cli.errors import SlmError
from slm_cli.text.vocabularies import load_tokenizer
from tests.checkpoint.foreign import MAKERS, foreign, native_file, saved, stock

ROUNDS = int(os.environ.get("SLM_FUZZ", 40))
ODD = [None, True, -1, 0, 3, 2**70, 1e400, float("nan"), "", "x", "\ud800", [], [[1]], {}, {"type": []}]


def survives(path):
    with suppress(SlmError):
        json.dumps(asdict(inspect_checkpoint(str(path), check=True)), allow_nan=False)
    with suppress(SlmError):
        count_checkpoint(str(path))
    with suppress(SlmError):
        checkpoint = open_checkpoint(path)
        dict(checkpoint.weights), checkpoint.tokenizer


def mutated(data, rng, end):
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 3))):
        at = rng.randrange(end)
        data[at : at + rng.choice((1, 1, 1, 4))] = rng.choice((rng.randbytes(1), b"9", b"\xff\xff\xff\x7f"))
    return bytes(data[: rng.choice((None, None, None, rng.randrange(len(data))))])


def replace_file(path, data):
    path.unlink()  # a file that is mapped must not shrink
    path.write_bytes(data)


def with_pickle(archive, body):
    """With a right CRC, so that the damage gets past it."""
    with zipfile.ZipFile(io.BytesIO(archive)) as old, zipfile.ZipFile(result := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(name, body if name.endswith(".pkl") else old.read(name))
    return result.getvalue()


def with_odd_value(value, rng):
    if not (isinstance(value, dict) and value) or rng.random() < 0.1:
        return rng.choice(ODD)
    key = rng.choice(list(value))
    return value | {key: with_odd_value(value[key], rng)}


@pytest.mark.parametrize("kind", ["native", "zip", "legacy", "pickle"])
def test_damaged_bytes(tmp_path, kind):
    rng, path = random.Random(kind), tmp_path / "a.pt"
    if kind == "native":
        native_file(path)
    else:
        saved(path, foreign("cyberslm")[0], _use_new_zipfile_serialization=kind != "legacy")
    intact = path.read_bytes()
    for _ in range(ROUNDS):
        if kind == "pickle":
            body = zipfile.ZipFile(io.BytesIO(intact)).read("a/data.pkl")
            data = with_pickle(intact, mutated(body, rng, 3500))
        elif kind == "zip":  # its directory is at the end
            data = mutated(intact[::-1], rng, 2000)[::-1]
        else:
            data = mutated(intact, rng, 3000)
        replace_file(path, data)
        survives(path)


@pytest.mark.parametrize("name", MAKERS)
def test_odd_entries(tmp_path, name):
    rng, (entries, state, _) = random.Random(name), foreign(name)
    for number in range(ROUNDS // 4):
        changed = with_odd_value(entries, rng)
        if rng.random() < 0.3:
            key = rng.choice(list(state))
            tensor = rng.choice((state[key].sum(), state[key][:0], state[key][None], state[key].long()))
            changed = entries | {next(iter(entries)): state | {key: tensor}}
        survives(path := saved(tmp_path / f"{number}.pt", changed))
        path.unlink()


@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_odd_json(tmp_path, model_type, byte_level):
    rng = random.Random(model_type)
    stock(model_type, vocab_size=byte_level.size).save_pretrained(tmp_path, max_shard_size="200KB")
    (tmp_path / "tokenizer.json").write_bytes(byte_level.data)
    files = {path: path.read_text() for path in sorted(tmp_path.glob("*.json")) if path.stem != "tokenizer"}
    for _ in range(ROUNDS):
        path = rng.choice(list(files))
        path.write_text(json.dumps(with_odd_value(json.loads(files[path]), rng)))
        survives(tmp_path)
        path.write_text(files[path])


@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer.model"])
def test_odd_tokenizer_settings(tmp_path, file, byte_level, llama2):
    rng, vocabulary = random.Random(file), byte_level if file.endswith("json") else llama2
    (tmp_path / file).write_bytes(vocabulary.data)
    files = {
        "tokenizer_config": {
            "added_tokens_decoder": {str(vocabulary.size): {"content": "<end>", "special": True}},
            "eos_token": {"content": "<end>"}, "bos_token": "<s>", "pad_token": "<pad>",
            "add_bos_token": True,
            "additional_special_tokens": ["<a>"], "chat_template": [{"name": "default", "template": "x"}],
        },
        "config": {"model_type": "llama", "vocab_size": 2000, "pad_token_id": 0, "bos_token_id": 1},
        "generation_config": {"eos_token_id": [1, 2]},
    }  # fmt: skip
    for _ in range(ROUNDS):
        odd = rng.choice(["tokenizer_config", *files])
        for name, content in files.items():
            (tmp_path / f"{name}.json").write_text(
                json.dumps(with_odd_value(content, rng) if name == odd else content)
            )
        with suppress(SlmError):
            tokenizer = load_tokenizer(tmp_path)
            assert tokenizer.decode(tokenizer.encode("if else")) == "if else"
            json.dumps(tokenizer.describe(), allow_nan=False)


@pytest.mark.parametrize(
    "body",
    [
        b"\x80\x02Nr\xff\xff\xff\x7f.",  # a memo slot two billion places out
        b"\x80\x05\x96" + (1 << 33).to_bytes(8, "little") + b".",  # a byte array of 8 GB
        b"\x80\x02" + b"]" * 50_000 + b"a" * 49_999 + b".",  # lists nested deeper than the stack
    ],
    ids=["memo", "length", "depth"],
)
def test_small_pickles_that_ask_for_much(tmp_path, body):
    path = saved(tmp_path / "a.pt", {})
    replace_file(path, with_pickle(path.read_bytes(), body))
    tracemalloc.start()
    try:
        with pytest.raises(SlmError):
            open_checkpoint(path)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
