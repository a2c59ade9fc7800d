"""Everything that needs a GPU, in at most 17 minutes, with no network and nothing to install.

python -m benchmarks.gpu_check [--only PART ...] [--device cpu --small]

Each part has a process and a time limit of its own, so one failing does not stop the rest.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from dataclasses import astuple
from itertools import chain
from pathlib import Path

from benchmarks.common import Row, print_rows, seconds

ROOT = Path(__file__).parent.parent
# Seconds for each part. What one leaves unused goes to the next.
LIMITS = {
    "tests": 180,
    "generate": 160,
    "steps": 120,
    "smolgpt": 180,
    "cyberslm": 130,
    "race": 120,
    "sprint": 120,
}
H100_TARGETS = {
    "Decode SmolGPT, batch 1, depth 16": 2_500,
    "Decode SmolGPT, batch 1, depth 768": 2_500,
    "Decode SmolGPT, batch 64, depth 16": 55_000,
    "Decode Qwen3-0.6B's shape, batch 1, depth 16": 1_000,
    "Ready to decode SmolGPT, the first time": 10,
    "quickstart, step": 1_000_000,
    "6 × 384, step": 1_600_000,
    "smolgpt, step": 450_000,
}
_SMALL_LIMIT = 600


def measure(part: str, device: str, small: bool) -> Iterable[Row]:
    if part == "tests":
        files = [
            path for path in (ROOT / "tests").rglob("test_*.py") if "mark.gpu" in path.read_text("utf-8")
        ]
        command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-n", "0" if small else "4", *files]
        took = seconds(lambda: subprocess.run(command, check=True, stdout=sys.stderr))
        return [Row("GPU tests", "skipped" if device == "cpu" else "passed", [took], "s")]
    if part == "generate":
        from benchmarks import engine, generate_gpu

        return chain(engine.measure(rounds=1 if small else 5), generate_gpu.measure(device, small))
    import torch

    from benchmarks import sprint, train

    text = f"{Path(torch.__file__).parent}/**/*.py"  # tens of megabytes that every such machine has
    if part == "sprint":
        return sprint.measure(str(ROOT / "slm_cli") if small else text, "small" if small else "gpu", device)
    if part == "steps":
        return train.small_step_rates(device, small)
    if part != "race":
        return train.step_rates(device, part, small=small)
    if small:
        return train.race(train.race_settings(__file__, "small"), device, [2e-3], ["fp32"], [0.5])
    settings = train.race_settings(text, "gpu") | {"train.compile": True}
    return train.race(settings, device, [1e-3, 2e-3], ["bf16 compiled"], [0.6])


def run_part(part: str, scratch: str, limit: int) -> tuple[list[Row], str]:
    """The rows that the part got to, and what went wrong, if anything."""
    report = Path(scratch, part)
    report.touch()
    command = [
        sys.executable,
        "-m",
        "benchmarks.gpu_check",
        *sys.argv[1:],
        "--part",
        part,
        "--report",
        report,
    ]
    process = subprocess.Popen(
        command, cwd=ROOT, env={"SLM_CACHE": scratch} | os.environ, start_new_session=True
    )
    try:
        failure = f"exited {status}" if (status := process.wait(limit)) else ""
    except subprocess.TimeoutExpired:
        failure = f"ran past {limit} s"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
    return [Row(*json.loads(line)) for line in report.read_text().splitlines()], failure


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to check the check itself")
    parser.add_argument("--only", nargs="+", choices=LIMITS, help="these parts, sharing all the time")
    parser.add_argument("--part", help=argparse.SUPPRESS)
    parser.add_argument("--report", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.part:
        from slm_cli.model.device import pick_device

        pick_device(args.device)  # without it the GPU tests would skip, and seem to pass
        with args.report.open("w") as report:
            for row in measure(args.part, args.device, args.small):
                print(json.dumps(astuple(row)), file=report, flush=True)
        return 0
    parts, rows, failures = list(args.only or LIMITS), [], []
    deadline = time.monotonic() + sum(LIMITS.values())
    with tempfile.TemporaryDirectory() as scratch:
        while parts:
            part = parts.pop(0)
            later = sum(LIMITS[other] for other in parts)
            limit = round(deadline - time.monotonic() - later)
            measured, failure = run_part(part, scratch, _SMALL_LIMIT if args.small else limit)
            rows += measured
            failures += [f"FAILED {part}: {failure}"] if failure else []
    if not args.small:
        units = {row.task: row.unit for row in rows if row.task in H100_TARGETS}
        rows += [Row(task, "target on an H100", [H100_TARGETS[task]], unit) for task, unit in units.items()]
    print_rows(sorted(rows, key=lambda row: row.task))
    print(*failures, sep="\n")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
