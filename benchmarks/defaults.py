"""What the defaults give a user, as nats per byte on text that no run has seen.

python -m benchmarks.defaults auto --data FILE --seconds 60     the auto recipe beside hand-picked settings
python -m benchmarks.defaults epochs --data FILE --epochs 17    regularisation beside the values for one epoch

Time is the process's CPU time on one thread, from its start, so other work on the machine does not count.
"""

import argparse
import math
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import slm_cli
from benchmarks.common import Row, print_rows
from benchmarks.trainers import Result, Settings, isolated, recipe_for
from slm_cli.cli.allocator import keep_freed_memory
from slm_cli.data.prepare import prepare
from slm_cli.data.sources import Source
from slm_cli.evaluate.text import evaluate_text
from slm_cli.train import hardware, timing
from slm_cli.train.run import train

# Layers, width, vocabulary (0 for bytes), context, and whether the head is tied.
FOR_A_MINUTE = [
    (1, 64, 2048, 64, False), (1, 128, 2048, 64, False), (2, 48, 2048, 64, False), (2, 64, 0, 64, False),
    (2, 64, 1024, 32, True), (2, 64, 2048, 128, False), (2, 64, 4096, 64, True), (2, 96, 0, 64, False),
    (2, 96, 2048, 64, True), (2, 96, 4096, 64, False), (3, 64, 2048, 64, False), (4, 128, 2048, 128, True),
]  # fmt: skip
FOR_FIVE_MINUTES = [
    (2, 128, 4096, 128, True), (3, 96, 2048, 128, True), (2, 128, 8192, 64, True), (4, 128, 0, 128, True),
    (4, 96, 4096, 128, False), (2, 192, 4096, 64, True), (3, 128, 1024, 128, True), (2, 96, 8192, 128, False),
    (4, 128, 4096, 256, True), (3, 64, 4096, 128, False), (4, 192, 2048, 128, True), (2, 128, 0, 64, False),
]  # fmt: skip
ONE_EPOCH = {"train.weight_decay": 0.1, "train.embedding_decay": 0, "model.dropout": 0, "train.average": 0}
_STRIPE_BYTES = 2000
_TEST_BYTES = 80_000


def auto(data: Path, seconds: float, picks: Sequence[int]) -> Iterator[Row]:
    contenders: dict[str, Settings] = {"auto": {}}
    hand_picked = FOR_A_MINUTE if seconds <= 120 else FOR_FIVE_MINUTES
    for layers, width, vocabulary, context, tied in (hand_picked[index] for index in picks):
        name = (
            f"{layers} × {width}, {vocabulary or 'bytes'}, context {context}, {'tied' if tied else 'untied'}"
        )
        contenders[name] = {
            "model.n_layer": layers,
            "model.n_embd": width,
            "model.n_head": width // (32 if width % 32 == 0 else 16),
            "model.block_size": context,
            "model.tied": tied,
            **({"tokenizer.vocab_size": vocabulary} if vocabulary else {"tokenizer.kind": "bytes"}),
        }
    for name, settings in contenders.items():
        yield from _rows(
            data.name, name, data, {"model.preset": "auto", "train.minutes": seconds / 60} | settings
        )


def epochs(data: Path, counts: Sequence[float], settings: Settings) -> Iterator[Row]:
    for count in counts:
        run = {"model.preset": "smolgpt", "train.epochs": count} | settings
        yield from _rows(f"{data.name}, {count:g} epochs", "defaults", data, run)
        yield from _rows(f"{data.name}, {count:g} epochs", "as for one epoch", data, run | ONE_EPOCH)


def _rows(task: str, name: str, data: Path, settings: Settings) -> Iterator[Row]:
    try:
        result = isolated(_train_and_score, data, settings)
    except slm_cli.SlmError as error:  # such as a vocabulary too small for the script
        print(f"{task}, {name}: {error}", flush=True)
        return
    yield Row(task, name, [result.val_loss], "nats a byte")
    yield Row(f"{task}, time", name, [result.seconds], "s")


def _train_and_score(data: Path, settings: Settings) -> Result:
    keep_freed_memory()
    cpu_clock = SimpleNamespace(time=time.process_time, perf_counter=time.process_time)
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.object(timing, "time", cpu_clock),
        mock.patch.object(hardware, "time", cpu_clock),
    ):
        train_file, test_file = _split(data, Path(scratch))
        recipe = recipe_for(settings | {"data.source": train_file, "train.out": f"{scratch}/run"})
        with mock.patch.dict(os.environ, SLM_CACHE=scratch):  # so that every run pays for its tokenizer
            train(recipe, "cpu", started=0.0)
        seconds = time.process_time()
        model = slm_cli.load(recipe.out, threads=1)
        scores = evaluate_text(model.engine, [prepare(Source(str(test_file)), model.tokenizer)])
    return Result(seconds=seconds, val_loss=scores.bits_per_byte * math.log(2))


def _split(data: Path, folder: Path) -> tuple[Path, Path]:
    """Evenly spaced stripes of whole lines are set aside: a tenth, or about 80 kB of a large file."""
    period = max(10, data.stat().st_size // _TEST_BYTES)
    train_file, test_file = folder / "seen.txt", folder / "unseen.txt"
    with data.open("rb") as text, train_file.open("wb") as seen, test_file.open("wb") as unseen:
        offset = 0
        for line in text:
            (unseen if offset // _STRIPE_BYTES % period == period // 2 else seen).write(line)
            offset += len(line)
    return train_file, test_file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=("auto", "epochs"))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=60, help="auto")
    parser.add_argument("--picks", type=int, nargs="*", default=range(len(FOR_A_MINUTE)), help="auto")
    parser.add_argument("--epochs", type=float, nargs="+", default=(17,), help="epochs")
    parser.add_argument("--set", action="append", default=[], help="epochs: the model and tokenizer")
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    if args.task == "auto":
        print_rows(auto(args.data, args.seconds, args.picks))
    else:
        print_rows(epochs(args.data, args.epochs, dict(setting.split("=", 1) for setting in args.set)))


if __name__ == "__main__":
    main()
