"""Generation on a CPU against the fastest peers, on the same weights and threads.

python -m benchmarks.generate                       the whole table for SmolLM2-135M
python -m benchmarks.generate --models smolgpt cyberslm gpt2 --threads 1 2 --tasks decode --peers llama.cpp
python -m benchmarks.generate --tasks perplexity --text wikitext2-test.txt

A model is smollm2, gpt2, a preset (with random bf16 weights) or any CKPT. Converted files are kept in
slm's cache. Build llama-cpp-python from source: a generic build runs at half the speed.

A peer that is not installed is left out. OpenVINO's converter needs an older transformers, so install
optimum-intel and nncf in an environment of their own, and add its `optimum-cli` to the end of the path.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import xxhash
from numba import njit
from numpy.typing import DTypeLike

import slm_cli
from benchmarks import peers
from benchmarks.common import SLM, Row, alternate, print_rows, process_seconds, seconds
from slm_cli.arch.config import ModelConfig
from slm_cli.arch.tensors import count_parameters, tensor_table
from slm_cli.arch.zoo import PRESETS
from slm_cli.checkpoint.native import save_native
from slm_cli.checkpoint.open import open_checkpoint
from slm_cli.decode.cpu.kernels import simd
from slm_cli.decode.request import Prompt
from slm_cli.decode.settings import Sampling
from slm_cli.files import cache_dir
from slm_cli.machine import usable_cpus
from slm_cli.text.vocabularies import word_tokenizer

HUB = {"smollm2": "HuggingFaceTB/SmolLM2-135M", "gpt2": "openai-community/gpt2"}
PEERS = ("llama.cpp", "openvino", "onnxruntime", "ctranslate2", "transformers")
SHAPES = {  # title, sequences, tokens in each prompt, new tokens
    "decode": ("decode at depth 8", 1, 8, 48),
    "deep": ("decode at depth 896", 1, 896, 32),
    "batch": ("decode 16 sequences", 16, 8, 12),
    "prefill": ("prefill 512", 1, 512, 1),
    "long": ("prefill 4,096", 1, peers.LONG_PROMPT, 1),
}
TASKS = ("limits", *SHAPES, "sampling", "serial", "process", "shared", "perplexity")
MODES = {"int8": "int8", "as stored": None}
_STREAMS = 4  # that a thread reads at once; one alone does not fill the memory bus


class Contest(ExitStack):
    """One model at one number of threads. Leaving it ends the contenders' processes."""

    def __init__(
        self, model: str, threads: int, chosen_peers: list[str], rounds: int, modes: Iterable[str] = MODES
    ) -> None:
        super().__init__()
        self.threads, self.peers, self.rounds, self.modes = threads, chosen_peers, rounds, modes
        self.title = f"{model}, {threads} thread{'s' * (threads > 1)}"
        self.ckpt = HUB.get(model) or (_random_checkpoint(model) if model in PRESETS else model)
        self.checkpoint = open_checkpoint(self.ckpt)
        some_weights = self.checkpoint.weights["blocks.0.ffn.down.weight"].tobytes()
        self.folder = cache_dir() / "benchmarks" / xxhash.xxh3_64_hexdigest(some_weights)
        self.stored_bytes = self.checkpoint.weights.dtype("embed.weight").itemsize
        self._rng = np.random.default_rng(0)
        self._made: dict[str, dict[str, Callable[..., peers.Timing]]] = {}

    def speed(self, shape: str, modes: Iterable[str] | None = None) -> Iterator[Row]:
        if SHAPES[shape][2] >= self.checkpoint.config.block_size:
            return
        for mode in modes or self.modes:
            title = f"{self.title}: {SHAPES[shape][0]}, {mode}"
            rounds = min(3, self.rounds) if shape in ("deep", "long") else self.rounds  # long prefills
            ours, *theirs = self._race(title, self._contenders(mode), *SHAPES[shape][1:], rounds)
            best: dict[str, Row] = {}  # of a peer's settings, which follow a comma in its name
            for row in sorted(theirs, key=lambda row: -row.median):
                best.setdefault(row.contender.partition(",")[0], row)
            yield from (ours, *best.values())

    def sampling(self) -> Iterator[Row]:
        for mode, (count, new) in itertools.product(self.modes, ((1, 48), (16, 12))):
            greedy = self._contenders(mode)["slm"]
            both = {"greedy": greedy, "temperature, top-p and penalty": partial(greedy, **peers.SAMPLING)}
            title = f"{self.title}: sampling {count} at once, {mode}"
            yield from self._race(title, both, count, 8, new, rounds=3 * self.rounds)

    def serial(self) -> Iterator[Row]:
        """The share of a sampled step of 16 sequences that the threads cannot help with."""
        engine = slm_cli.load(self.ckpt, backend="cpu", quantize="int8", threads=self.threads).engine
        pool, parallel = engine.backend.pool, []
        work = pool._work
        pool._work = lambda *arguments: parallel.append(seconds(partial(work, *arguments)))
        sampling = Sampling(max_new_tokens=100, ignore_eos=True, **peers.SAMPLING)
        for ids in self._prompts(16, 8):
            engine.add(Prompt("", ids), sampling)
        shares = []
        while engine.unfinished:
            parallel.clear()
            step = seconds(engine.step)
            shares.append(100 * (1 - sum(parallel) / step))
        yield Row(f"{self.title}: serial work, 16 sequences, int8", "slm", shares[1:-1], "% of a step")

    def process(self) -> Iterator[Row]:
        commands = {f"slm {mode}": self.command(quantize, 32) for mode, quantize in MODES.items()}
        turns = dict(commands)
        if "transformers" in self.peers:
            script = sys.executable, "-c", peers.TRANSFORMERS_SCRIPT
            turns = {
                "transformers": (*script, self.converted("hf"), self._prompt(), 32, self.threads)
            } | turns
        turns = {name: partial(process_seconds, *command) for name, command in turns.items()}
        yield from alternate(f"{self.title}: whole process, 32 tokens", "s", turns, min(3, self.rounds))
        for (name, command), size in zip(commands.items(), (66 / 64, self.stored_bytes), strict=True):
            title = f"{self.title}: peak memory, {name}"
            yield Row(title, name, [peak_megabytes(command)], "MB")
            yield Row(
                title,
                "the weights, uncompressed",
                [count_parameters(self.checkpoint.config) * size / 1e6],
                "MB",
            )

    def shared(self) -> Iterator[Row]:
        def slowest(processes: int) -> float:
            with ThreadPoolExecutor(processes) as pool:
                results = pool.map(_json_of, [self.command("int8", 300)] * processes)
            return min(299 / result["decode_s"] for result in results)

        turns = {"the slower of two": partial(slowest, 2), "one alone": partial(slowest, 1)}
        yield from alternate(f"{self.title}: processes at once, int8", "tokens/s", turns, min(3, self.rounds))

    def perplexity(self, text: Path) -> Iterator[Row]:
        command = *SLM, "eval", "--ckpt", self.ckpt, "--data", text, "--context", 512, "--json"
        quantized, exact = (
            _json_of([*command, *more])["perplexity"] for more in (["--quantize", "int8"], [])
        )
        yield Row(f"{self.title}: perplexity {exact:.4f}", "int8 adds", [100 * (quantized / exact - 1)], "%")

    def _race(
        self, title: str, contenders: dict, count: int, length: int, new: int, rounds: int
    ) -> list[Row]:
        def rate(generate: peers.Generator) -> float:
            time.sleep(0.03)  # for the last contender's threads to stop spinning
            timing = generate(self._prompts(count, length), new)
            return count * (length / timing.prefill if new == 1 else (new - 1) / timing.decode)

        for generate in contenders.values():  # some peers compile kernels for each new shape
            generate(self._prompts(count, min(length, 512)), 2)
        turns = {name: partial(rate, generate) for name, generate in contenders.items()}
        return alternate(title, "tokens/s", turns, rounds)

    def _prompts(self, count: int, length: int) -> peers.Prompts:
        """Always new, so that no prefix cache can help."""
        return self._rng.integers(self.checkpoint.tokenizer.size // 2, size=(count, length)).tolist()

    def _contenders(self, mode: str) -> dict[str, Callable[..., peers.Timing]]:
        if mode in self._made:
            return self._made[mode]
        threads, int8 = self.threads, mode == "int8"
        makers = {"slm": partial(peers.slm, self.ckpt, threads, MODES[mode])}
        if "llama.cpp" in self.peers:
            kind = "q8_0" if int8 else "fp32" if self.stored_bytes == 4 else "fp16"
            for flash in (False, True):
                name = (
                    f"llama.cpp {kind.upper().replace('FP', 'F')}, flash attention {'on' if flash else 'off'}"
                )
                makers[name] = partial(peers.llama_cpp, self.converted(kind), threads, flash)
        suffix = "int8" if int8 else "float"
        if "openvino" in self.peers:
            make = partial(
                peers.openvino, self.converted("hf"), self.folder / f"openvino-{suffix}", int8, threads
            )
            has_bf16 = simd.has("avx512bf16") or simd.ARM  # otherwise its default is f32 too
            for attention, precision in itertools.product(
                ("PA", "SDPA"), (None, "f32") if has_bf16 else (None,)
            ):
                name = f"OpenVINO GenAI {'int8' if int8 else 'fp16'}, {attention} {precision or 'default'}"
                makers[name] = partial(make, attention, precision)
        if "onnxruntime" in self.peers:
            makers[f"ONNX Runtime GenAI {'int8' if int8 else 'fp32'}"] = partial(
                peers.onnx_runtime, self.converted("hf"), self.folder / f"onnx-{suffix}", int8, threads
            )
        if "ctranslate2" in self.peers and int8:
            makers["CTranslate2 int8"] = partial(
                peers.ctranslate2, self.converted("hf"), self.folder / "ct2", threads
            )
        if "transformers" in self.peers and not int8:
            makers["transformers fp32"] = partial(peers.transformers, self.converted("hf"), threads)
        made = self._made[mode] = {}
        for name, make in makers.items():
            try:
                made[name] = peers.isolated(make, self)
            except (NotImplementedError, ImportError) as reason:
                print(f"Leaving out {name}: {reason}.", file=sys.stderr)
        return made

    def converted(self, kind: str) -> Path:
        path = self.folder / ("hf" if kind == "hf" else f"{kind}.gguf")
        if not path.exists():
            process_seconds(*SLM, "convert", self.ckpt, path, *([] if kind == "hf" else ["--dtype", kind]))
        return path

    def _prompt(self) -> str:
        return self.checkpoint.tokenizer.decode(list(range(1000, 1008)))

    def command(self, quantize: str | None, new: int) -> list[object]:
        options = ["--prompt", self._prompt(), "--max-new-tokens", new, "--threads", self.threads]
        options += ["--quantize", quantize] if quantize else []
        return [
            *SLM,
            "generate",
            "--ckpt",
            self.ckpt,
            "--backend",
            "cpu",
            "--draft=off",
            "--ignore-eos",
            "--json",
            *options,
        ]


@njit(nogil=True)
def _read(data: np.ndarray) -> float:
    start, sums = simd.as_floats(data.ctypes.data), simd.splat(0.0)
    length = len(data) // _STREAMS
    for index in range(0, length, 16):  # one load a cache line
        for stream in range(_STREAMS):
            simd.prefetch(start + (stream * length + index + 256))
            sums = sums + simd.load(start + (stream * length + index))
    return simd.reduce_sum(sums)


def _rate(name: str, contender: str, unit: str, amount: int, work: Callable[[], object], rounds: int) -> Row:
    return Row(name, contender, [amount / 1e9 / seconds(work) for _ in range(2 * rounds + 1)][1:], unit)


def memory_bandwidth(threads: int, rounds: int) -> Row:
    """A bare prefetching read of 1 GB."""
    data = np.ones((threads, 4_000_000 // threads * 16 * _STREAMS), np.float32)
    with ThreadPoolExecutor(threads) as pool:
        return _rate("memory read", "Numba", "GB/s", data.nbytes, lambda: list(pool.map(_read, data)), rounds)


def limits(threads: int, rounds: int) -> Iterator[Row]:
    """The memory's bandwidth, and torch's fp32 matrix product."""
    import torch

    torch.set_num_threads(threads)
    square = torch.rand(2048, 2048)
    matmul = _rate("fp32 matmul", "torch", "GFLOP/s", 2 * 2048**3, lambda: square @ square, rounds)
    for row in (memory_bandwidth(threads, rounds), matmul):
        yield replace(row, task=f"{threads} thread{'s' * (threads > 1)}: {row.task}")


def random_weights(config: ModelConfig, dtype: DTypeLike) -> dict[str, np.ndarray]:
    rng, gain = np.random.default_rng(0), 0 if config.norm_offset else 1
    return {
        name: (0.02 * rng.standard_normal(spec.shape, np.float32) + gain * (spec.role == "gain")).astype(
            dtype
        )
        for name, spec in tensor_table(config).items()
    }


def _random_checkpoint(preset: str) -> str:
    path, config = cache_dir() / "benchmarks" / f"{preset}.safetensors", PRESETS[preset]
    if not path.exists():
        words = word_tokenizer([f"w{index}" for index in range(config.vocab_size)])
        save_native(path, config, random_weights(config, ml_dtypes.bfloat16), words)
    return str(path)


def _json_of(command: list[object]) -> dict[str, float]:
    return json.loads(subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout)


def peak_megabytes(command: list[object]) -> float:
    """A child starts with its parent's peak, so a small process stands in between."""
    script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    peak = subprocess.check_output([sys.executable, "-c", script, *map(str, command)])
    return int(peak) * (1 if sys.platform == "darwin" else 1024) / 1e6


def measure(options: argparse.Namespace) -> Iterator[Row]:
    for threads in options.threads:
        if "limits" in options.tasks:
            yield from limits(threads, options.rounds)
        for model in options.models:
            with Contest(model, threads, options.peers, options.rounds, options.modes) as contest:
                for task in options.tasks:
                    if task in SHAPES:
                        yield from contest.speed(task)
                    elif task == "perplexity":
                        yield from contest.perplexity(options.text)
                    elif task != "limits":
                        yield from getattr(contest, task)()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", default=["smollm2"])
    parser.add_argument("--threads", nargs="+", type=int, default=[usable_cpus()])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS[:-1])
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--text", type=Path, help="the text for the perplexity task")
    arguments = parser.parse_args()
    if "perplexity" in arguments.tasks and not arguments.text:
        parser.error("the perplexity task needs --text")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    print_rows(measure(arguments))
