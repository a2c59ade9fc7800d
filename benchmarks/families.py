"""A small published model of each family, at its real size with random weights, against llama.cpp.

python -m benchmarks.families                        all five; the files take 10 GB of slm's cache
python -m benchmarks.families --models gemma-3-270m --tasks decode --modes int8 "as stored"

A row for the memory's limit follows each decoding task: how often a second it could read the weights.
"""

import argparse
import itertools
import string
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import tokenizers

from benchmarks import peers
from benchmarks.common import Row, alternate, print_rows, process_seconds
from benchmarks.generate import MODES, Contest, memory_bandwidth, peak_megabytes, random_weights
from slm_cli.arch.config import ModelConfig
from slm_cli.arch.tensors import count_parameters
from slm_cli.checkpoint.config import read_transformers_config
from slm_cli.checkpoint.export.hf import write_hf
from slm_cli.checkpoint.families import NATIVE
from slm_cli.checkpoint.recognise import infer_config
from slm_cli.checkpoint.weights import Checkpoint
from slm_cli.decode.cpu.layout import GROUP, GROUP_BYTES
from slm_cli.files import cache_dir
from slm_cli.machine import usable_cpus
from slm_cli.text.vocabularies import load_tokenizer

_SIZES = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "max_position_embeddings",
)  # fmt: skip
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 32,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 8192,
}
MODELS = {  # model_type, `_SIZES`, and the other keys that are not at their defaults
    "qwen2.5-0.5b": (
        "qwen2",
        (151936, 896, 4864, 24, 14, 2, 32768),
        {"rope_theta": 1e6, "tie_word_embeddings": True},
    ),
    "llama-3.2-1b": (
        "llama",
        (128256, 2048, 8192, 16, 32, 8, 131072),
        {"rope_theta": 5e5, "rope_scaling": _LLAMA3_ROPE, "tie_word_embeddings": True},
    ),
    "gemma-3-270m": ("gemma3_text", (262144, 640, 2048, 18, 4, 1, 32768), {"sliding_window": 512}),
    # With Mistral's usual window, which no task outruns, since llama.cpp would ignore it and do more work.
    "tinymistral-248m": ("mistral", (32005, 1024, 4096, 12, 32, 8, 32768), {}),
    "pythia-410m": ("gpt_neox", (50304, 1024, 4096, 24, 16, 16, 2048), {}),
}
TASKS = ("decode", "deep", "batch", "prefill", "start")


def random_folder(model: str) -> str:
    """A folder such as the hub has."""
    folder = cache_dir() / "benchmarks" / model
    if not (folder / "generation_config.json").exists():  # the last file to be written
        model_type, sizes, others = MODELS[model]
        stored = read_transformers_config(
            model, {"model_type": model_type, **dict(zip(_SIZES, sizes, strict=True)), **others}
        )
        config = infer_config(model, stored.family, {}, stored.settings, {})
        weights = random_weights(config, np.float16 if model_type == "gpt_neox" else ml_dtypes.bfloat16)
        folder.mkdir(parents=True, exist_ok=True)
        write_vocabulary(folder / "tokenizer.json", config.vocab_size)
        tokenizer = load_tokenizer(folder / "tokenizer.json")
        write_hf(
            folder, Checkpoint(model, NATIVE, config, weights, None, {}, embedded_tokenizer=tokenizer), None
        )
    return str(folder)


def write_vocabulary(path: Path, size: int) -> None:
    """A byte-level BPE of the real one's size, so that it takes about as long to load."""
    letters = string.ascii_letters
    pairs = ["".join(pair) for pair in itertools.product(letters, repeat=2)]
    every_merge = itertools.chain(
        *(itertools.product(*parts) for parts in ((letters, letters), (pairs, letters), (pairs, pairs)))
    )
    merges = list(itertools.islice(every_merge, size - 256))
    tokens = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({token: id for id, token in enumerate(tokens)}, merges)
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(path))


def bytes_per_token(config: ModelConfig, format: str) -> float:
    """The weights that decoding reads. Of an untied embedding, it reads only one row."""
    unread = 0 if config.tied else config.vocab_size * config.n_embd
    return (count_parameters(config) - unread) * GROUP_BYTES[format] / GROUP


def start(contest: Contest, mode: str) -> Iterator[Row]:
    """Whole processes that load the model, read 8 tokens and give one, with the files in the page cache."""
    gguf = contest.converted("q8_0" if MODES[mode] else "fp16")
    commands = {
        "slm": contest.command(MODES[mode], 1),
        "llama.cpp": [sys.executable, "-c", peers.LLAMA_CPP_SCRIPT, gguf, contest.threads],
    }
    turns = {name: partial(process_seconds, *command) for name, command in commands.items()}
    yield from alternate(f"{contest.title}: first token, {mode}", "s", turns, contest.rounds)
    for name, command in commands.items():
        yield Row(f"{contest.title}: peak memory, {mode}", name, [peak_megabytes(command)], "MB")


def memory_limit(contest: Contest, mode: str, task: str) -> Row:
    is_bf16 = contest.checkpoint.weights.dtype("embed.weight") == ml_dtypes.bfloat16
    size = bytes_per_token(contest.checkpoint.config, MODES[mode] or ("bf12" if is_bf16 else "fp16"))
    bandwidth = memory_bandwidth(contest.threads, contest.rounds)
    limits = [rate * 1e9 / size for rate in bandwidth.samples]
    return Row(task, f"memory, at {bandwidth.median:.0f} GB/s", limits, "tokens/s")


def measure(options: argparse.Namespace) -> Iterator[Row]:
    # One mode at a time, so that few copies of the model are in memory.
    for model, mode in itertools.product(options.models, options.modes):
        with Contest(random_folder(model), options.threads, ["llama.cpp"], options.rounds) as contest:
            contest.title = model
            for task in options.tasks:
                rows = list(start(contest, mode) if task == "start" else contest.speed(task, [mode]))
                yield from rows
                if task == "decode":
                    yield memory_limit(contest, mode, rows[0].task)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--tasks", nargs="*", choices=TASKS, default=["decode", "prefill", "start"])
    parser.add_argument("--modes", nargs="+", choices=MODES, default=["int8"])
    parser.add_argument("--threads", type=int, default=usable_cpus())
    parser.add_argument("--rounds", type=int, default=3)
    print_rows(measure(parser.parse_args()))
