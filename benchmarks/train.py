"""Training speed, beside the usual loop.

python -m benchmarks.train step                      tokens a second and memory at full size
python -m benchmarks.train race --data FILE          time to the usual loop's final loss
python -m benchmarks.train defaults --data FILE      the default settings against a sweep
python -m benchmarks.train tiny --data shakespeare   `slm train tiny` as a whole process
"""

import argparse
import json
import shlex
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import SLM, Row, print_rows, process_seconds
from benchmarks.trainers import Result, Settings, isolated, ours, recipe_for, text_run, usual
from slm_cli.train.hardware import find_hardware
from slm_cli.train.plan import make_plan

SMALL = {"model.n_layer": 1, "model.n_embd": 64, "model.block_size": 32}


def step_rates(device: str, preset: str = "smolgpt", rounds: int = 1, small: bool = False) -> Iterator[Row]:
    gpu, vocabulary = device != "cpu", 500 if small else {"smolgpt": 50257, "cyberslm": 32000}[preset]
    with _random_tokens(vocabulary) as data:
        settings: Settings = {
            "model.preset": preset,
            "model.block_size": 1024 if preset == "smolgpt" else 2048,
            **data,
            "train.steps": 12 if gpu else 4,
            "train.batch_tokens": 65_536 if gpu else 2048,
            **(SMALL if small else {}),
        }
        slm = partial(isolated, ours, device=device, lean=True)
        peer = partial(isolated, usual, settings, device, lr=3e-4)
        if gpu:
            contenders = {
                "slm": partial(slm, settings | {"train.compile": not small}),
                "usual loop, bf16": partial(peer, precision="bf16", micro_batch=16),
                "usual loop, bf16, compiled": partial(
                    peer, precision="bf16", micro_batch=16, compiled=not small
                ),
            }
        else:
            adamw = settings | {"train.optimizer": "adamw"}
            contenders = {
                "slm, AdamW": partial(slm, adamw),
                "usual loop, fp32": partial(peer, precision="fp32"),
            }
            if not small:
                contenders["slm, AdamW, fp32"] = partial(slm, adamw | {"train.precision": "fp32"})
                contenders["usual loop, bf16"] = partial(peer, precision="bf16")
        results = defaultdict(list)
        for _ in range(rounds):
            for name, contender in contenders.items():
                runs = results[name]
                runs.append(contender())
                if len(runs) == rounds:
                    yield Row(f"{preset}, step", name, [run.tokens_per_s for run in runs], "tokens/s")
                    yield Row(f"{preset}, memory", name, [run.memory / 1e9 for run in runs], "GB")
                    yield Row(f"{preset}, first step", name, [run.first_step for run in runs], "s")


def small_step_rates(device: str, small: bool = False) -> Iterator[Row]:
    """Steps that a GPU finishes sooner than the host can launch them, unless a graph replays them."""
    shapes = {  # layers, width, context, vocabulary, batch, compiled
        "quickstart": (4, 128, 128, 2048, 2048, False),
        "6 × 384": (6, 384, 1024, 16_000, 8192, True),
    }
    if small:
        shapes = {"1 × 64": (1, 64, 32, 500, 256, False)}
    for name, (layers, width, context, vocabulary, batch, compiled) in shapes.items():
        with _random_tokens(vocabulary) as data:
            settings: Settings = {
                **data,
                "model.preset": "smolgpt",
                "model.n_layer": layers,
                "model.n_embd": width,
                "model.block_size": context,
                "train.steps": 4 if small else 300,
                "train.log_every": 1 if small else 50,
                "train.eval_every": 10**9,
                "train.batch_tokens": batch,
                "train.compile": compiled,
            }
            yield Row(f"{name}, step", "slm", [isolated(ours, settings, device).tokens_per_s], "tokens/s")


@contextmanager
def _random_tokens(vocabulary: int) -> Iterator[Settings]:
    """They cost the same as any others."""
    with tempfile.NamedTemporaryFile(suffix=".bin") as tokens:
        np.random.default_rng(0).integers(vocabulary, size=1 << 22, dtype=np.uint16).tofile(tokens.name)
        words = " ".join(f"w{index}" for index in range(vocabulary))
        yield {"tokenizer.words": words, "data.source": tokens.name, "train.eval_tokens": 1}


def race(
    settings: Settings,
    device: str,
    rates: Sequence[float],
    loops: Sequence[str],
    shares: Sequence[float],
    plot: Path | None = None,
) -> Iterator[Row]:
    """The first of `loops` finds the best of `rates`. slm runs whole schedules on `shares` of the tokens."""

    def run_usual(loop: str, lr: float) -> Result:
        return isolated(usual, settings, device, lr=lr, precision=loop[:4], compiled="compiled" in loop)

    def report(name: str, run: Result) -> Iterator[Row]:
        runs[name] = run
        yield Row("Race, final loss", name, [run.val_loss], "nats")
        yield Row("Race, time after the first step", name, [run.seconds], "s")

    sweep, runs = {}, {}
    for lr in rates:
        sweep[lr] = run_usual(loops[0], lr)
        yield Row("Sweep, final loss", f"AdamW at {lr}", [sweep[lr].val_loss], "nats")
    best = min(sweep, key=lambda lr: sweep[lr].val_loss)
    for loop in loops:
        yield from report(f"usual loop, {loop}", sweep[best] if loop == loops[0] else run_usual(loop, best))
    for share in shares:
        budget = {"train.tokens": round(share * int(str(settings["train.tokens"])))}
        yield from report(f"slm, {share:.0%} of the tokens", isolated(ours, settings | budget, device))
    if plot:
        _plot(runs, plot)


def defaults(data: str, sizes: Sequence[tuple[int, int, int]]) -> Iterator[Row]:
    """Each default run against the same with its rate, and then its batch, halved and doubled."""
    for preset in ("smolgpt", "cyberslm", "minigpt"):
        for layers, width, tokens in sizes:
            settings = text_run(data, preset, layers, width, tokens, context=128, pieces=2048)
            settings["model.n_head"] = width // 32
            recipe = recipe_for(settings)
            hparams = make_plan(recipe, find_hardware(torch.device("cpu"), "auto"))[0].hparams
            changes: dict[str, Settings] = {"default": {}}
            for factor in (0.5, 2):
                changes[f"rate × {factor}"] = {"train.lr": hparams.lr * factor}
                changes[f"batch × {factor}"] = {"train.batch_tokens": int(hparams.batch_tokens * factor)}
            for name, change in changes.items():
                yield Row(
                    f"{preset} {layers} × {width}", name, [ours(settings | change, "cpu").val_loss], "nats"
                )


def tiny(data: str, rounds: int, peer: str | None, changes: Sequence[str]) -> Iterator[Row]:
    """Trains on the first 90% of `data` and scores the rest. `peer` is a command to take turns with."""
    text, times, peer_times, losses = Path(data).read_bytes(), [], [], []
    for seed in range(rounds):
        with tempfile.TemporaryDirectory() as scratch:
            first, rest, out = (Path(scratch, name) for name in ("first.txt", "rest.txt", "run"))
            first.write_bytes(text[: len(text) * 9 // 10])
            rest.write_bytes(text[len(text) * 9 // 10 :])
            options = [f"--set={change}" for change in (*changes, f"train.seed={seed}")]
            times.append(process_seconds(*SLM, "train", "tiny", "--data", first, "--out", out, *options))
            scored = subprocess.check_output([*SLM, "eval", "--ckpt", out, "--data", rest, "--json"])
            losses.append(json.loads(scored)["loss"])
        if peer:
            peer_times.append(process_seconds(*shlex.split(peer)))
    if peer:
        yield Row("Whole process", "peer", peer_times, "s")
    yield Row("Whole process", "slm", times, "s")
    yield Row("Held-out loss", "slm", losses, "nats")


def race_settings(data: str, size: str) -> Settings:
    sizes = {
        "small": (1, 64, 16_000, 32, 400),
        "cpu": (5, 256, 1_000_000, 256, 8192),
        "gpu": (8, 512, 12_000_000, 1024, 8192),
    }
    return text_run(data, "smolgpt", *sizes[size])


def _plot(runs: dict[str, Result], path: Path) -> None:
    import matplotlib.pyplot as plt

    _, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
    for name, run in runs.items():
        (line,) = axes.plot(*zip(*run.curve, strict=True), label=name, linewidth=1)
        axes.plot(run.seconds, run.val_loss, "o", color=line.get_color())
    lowest = min(run.val_loss for run in runs.values())
    axes.set(
        xlabel="seconds", ylabel="training loss; dots: final held-out loss", ylim=(lowest - 0.5, lowest + 2)
    )
    axes.legend()
    plt.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=("step", "race", "defaults", "tiny"))
    parser.add_argument("--data", default="sample:python")
    parser.add_argument("--rounds", type=int, default=3, help="step, tiny")
    parser.add_argument("--rates", type=float, nargs="+", default=(1e-3, 2e-3, 4e-3), help="race")
    parser.add_argument("--loops", nargs="+", default=("bf16", "bf16 compiled", "fp32"), help="race")
    parser.add_argument("--shares", type=float, nargs="+", default=(0.45, 0.6), help="race")
    parser.add_argument("--plot", type=Path, help="race")
    parser.add_argument("--peer", help="tiny: a command to time beside slm")
    parser.add_argument("--set", action="append", default=[], help="tiny: passed on to slm train")
    args = parser.parse_args()
    tasks = {
        "step": lambda: step_rates("cpu", rounds=args.rounds),
        "race": lambda: race(
            race_settings(args.data, "cpu"), "cpu", args.rates, args.loops, args.shares, args.plot
        ),
        "defaults": lambda: defaults(args.data, [(2, 64, 400_000), (4, 128, 800_000)]),
        "tiny": lambda: tiny(args.data, args.rounds, args.peer, args.set),
    }
    print_rows(tasks[args.task]())


if __name__ == "__main__":
    main()
