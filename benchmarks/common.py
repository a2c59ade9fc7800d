"""Alternating measurements, and the table that they end in."""

import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from slm_cli.machine import usable_cpus

SLM = (sys.executable, "-m", "slm_cli")


@dataclass(frozen=True)
class Row:
    """The samples of one contender at one task. A task's first row is the one that others are held to."""

    task: str
    contender: str
    samples: Sequence[float]
    unit: str

    @property
    def median(self) -> float:
        return statistics.median(self.samples)


def alternate(
    task: str, unit: str, contenders: Mapping[str, Callable[[], float]], rounds: int = 5
) -> list[Row]:
    """Take turns, so that a noisy spell on the machine falls on every contender."""
    turns = [[measure() for measure in contenders.values()] for _ in range(rounds)]
    columns = zip(contenders, zip(*turns, strict=True), strict=True)
    return [Row(task, name, samples, unit) for name, samples in columns]


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def process_seconds(*command: object) -> float:
    """The wall time of a whole process, which must succeed."""
    start = time.perf_counter()
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command} exited {done.returncode}: {done.stderr[-2000:]}")
    return time.perf_counter() - start


def print_rows(rows: Iterable[Row]) -> None:
    """A Markdown table. The ratio is the task's first median over this row's."""
    print(f"{platform.machine()}, {usable_cpus()} cores, Python {platform.python_version()}\n")
    print("| Task | Contender | Median | Range | First / this |\n|---|---|---|---|---|")
    first: dict[str, Row] = {}
    for row in rows:
        lead = first.setdefault(row.task, row)
        spread = f"{_round(min(row.samples))}–{_round(max(row.samples))}" if len(row.samples) > 1 else ""
        ratio = f"{lead.median / row.median:.2f}" if row is not lead and row.median else ""
        cells = (row.task, row.contender, f"{_round(row.median)} {row.unit}", spread, ratio)
        print(f"| {' | '.join(cells)} |", flush=True)


def _round(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.4g}" if number >= 1 else f"{number:.3g}"
