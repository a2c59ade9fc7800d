"""The time that the sprint preset takes to reach the held-out loss of SmolGPT's block.

python -m benchmarks.sprint [--data SOURCE ...] [--size cpu|gpu] [--device DEVICE]

Both have the same depth, width, context, vocabulary and default settings. Every run is a whole schedule.
"""

import argparse
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain

from benchmarks.common import Row, print_rows
from benchmarks.trainers import Result, Settings, isolated, ours, text_run

# Layers, width, context, vocabulary and SmolGPT's tokens.
SIZES = {
    "small": (1, 64, 32, 400, 64_000),
    "cpu": (2, 128, 256, 2048, 1_000_000),
    "gpu": (6, 384, 1024, 16384, 12_000_000),
}
SHARES = {
    "small": (0.2, 1),
    "cpu": (0.16, 0.23, 0.33, 0.47, 0.7),
    "gpu": (0.3, 0.45, 0.7),
}  # of SmolGPT's tokens


def settings_for(data: str, size: str) -> Settings:
    layers, width, context, pieces, tokens = SIZES[size]
    return text_run(data, "smolgpt", layers, width, tokens, context, pieces)


def race(
    name: str,
    settings: Settings,
    rivals: Mapping[str, Result],
    budgets: Sequence[int],
    train: Callable[[Settings], Result],
) -> Iterator[Row]:
    """Train sprint on each budget in turn until it has matched every rival.

    If the first budget already matches a rival, the ratio of their times is only a lower bound.
    """
    for rival, result in rivals.items():
        yield Row(f"{name}: held-out loss", rival, [result.val_loss], "nats")
    unmatched, shorter = dict(rivals), None
    for tokens in budgets:
        run = train(settings | {"model.preset": "sprint", "train.tokens": tokens})
        contender = f"sprint, {tokens:,} tokens in {run.seconds:.1f} s"
        yield Row(f"{name}: held-out loss", contender, [run.val_loss], "nats")
        for rival in [rival for rival, result in unmatched.items() if run.val_loss <= result.val_loss]:
            task, result = f"{name}: time to the loss of {rival}", unmatched.pop(rival)
            yield Row(task, rival, [result.seconds], "s")
            if shorter:
                yield Row(task, "sprint, interpolated", [_seconds_to(result.val_loss, shorter, run)], "s")
            else:
                yield Row(task, "sprint, at most", [run.seconds], "s")
        if not unmatched:
            return
        shorter = run
    for rival, result in unmatched.items():
        yield Row(f"{name}: time to the loss of {rival}", f"{rival} (never matched)", [result.seconds], "s")


def _seconds_to(loss: float, shorter: Result, longer: Result) -> float:
    """Between two runs on either side of `loss`, which is taken to fall linearly with the log of time."""
    share = (shorter.val_loss - loss) / (shorter.val_loss - longer.val_loss)
    return shorter.seconds * (longer.seconds / shorter.seconds) ** share


def measure(data: str, size: str, device: str, name: str = "Sprint") -> Iterator[Row]:
    settings, train = settings_for(data, size), partial(isolated, ours, device=device)
    budgets = [round(share * SIZES[size][-1]) for share in SHARES[size]]
    yield from race(name, settings, {"SmolGPT": train(settings)}, budgets, train)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", nargs="+", default=["sample:python"], help="one race for each")
    parser.add_argument("--size", choices=SIZES, default="cpu")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    print_rows(chain.from_iterable(measure(data, args.size, args.device, data) for data in args.data))


if __name__ == "__main__":
    main()
