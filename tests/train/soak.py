"""Kills a run at random instants, and holds its end against a run that was left alone.

Run `python -m tests.train.soak 100` for a long soak.
"""

import random
import signal
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

from slm_cli.train.metrics import read_rows
from tests.runs import assert_identical, command, run, start, write_project

STEPS_PER_KILL = 12


def soak(folder, kills):
    """Saves come at every other step, so that many kills land inside one. Returns the kills made."""
    rng = random.Random(kills)
    settings = (f"train.steps={STEPS_PER_KILL * kills + 60}", "train.save_every=2", "model.dropout=0.1")

    def launch(out):
        process = start(*command(*settings, out=out), cwd=folder)
        for line in process.stderr:  # the outline ends just before the first step
            if line.startswith("Memory"):
                break
        return process

    with chdir(folder):
        run(*settings, out="whole")
    step_seconds = read_rows(folder / "whole/metrics.jsonl", 10**9)[0][-1]["seconds"] / (
        STEPS_PER_KILL * kills + 60
    )
    made = 0
    for _ in range(kills):
        process = launch("killed")
        time.sleep(rng.uniform(0, STEPS_PER_KILL * step_seconds))
        process.kill()
        process.communicate()
        made += process.returncode == -signal.SIGKILL
    last = launch("killed")
    last.communicate()
    assert last.returncode == 0
    assert_identical(folder / "killed", folder / "whole")
    assert not list((folder / "killed").glob(".slm-partial*"))
    return made


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_project(Path(scratch))
        print(f"{soak(Path(scratch), int(sys.argv[1]))} kills; the run ended identical to an unbroken one.")
