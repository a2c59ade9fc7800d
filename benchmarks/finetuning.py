"""Fine-tuning, through the real command.

race    One epoch of LoRA beside TRL with PEFT, which must be installed: time and peak memory.
sweep   Exact match on unseen inputs, and how many unrelated questions still get prose, for each rate.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import slm_cli
from benchmarks.common import SLM, Row, print_rows
from benchmarks.tasks import UNRELATED, make_rows, write_rows

_TASK_FORMATS = re.compile(r"\{|\d\d-|\w*$")  # JSON, a calendar entry, or one word


class Finished(NamedTuple):
    stdout: str
    seconds: float
    peak_megabytes: float


def run(*command: object) -> Finished:
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        process = subprocess.Popen([str(word) for word in command], stdout=out, stderr=err)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, status
        out.seek(0)
        err.seek(0)
        if status:
            raise RuntimeError(f"{command} failed: {err.read()[-2000:]}")
        return Finished(out.read(), seconds, usage.ru_maxrss / 1e3)


def tune(model: str, data: Path, out: Path, settings: Sequence[str], recipe: str = "chat") -> Finished:
    options = [f"--init-from={model}", f"--data={data}", f"--out={out}", "--device=cpu"]
    return run(*SLM, "train", recipe, *options, *(f"--set={setting}" for setting in settings))


def race(folder: Path, model: str, count: int, trl_settings: Sequence[str]) -> Iterator[Row]:
    """Both train rank 16 on every matrix, on the same rows, about six at a step."""
    data = write_rows(folder / "rows.jsonl", make_rows("extraction", count))
    settings = ["train.lora_rank=16", "train.epochs=1", "train.rehearsal=0", "data.val_fraction=0"]
    settings += ["train.log_every=1", "train.eval_every=1e6", "train.eval_tokens=1"]  # TRL validates nothing
    ours = tune(model, data, folder / "run", settings)
    last_row = json.loads((folder / "run/metrics.jsonl").read_text().splitlines()[-1])
    results = {"slm": (last_row["seconds"], ours)}
    for changes in trl_settings:
        theirs = run(
            sys.executable, Path(__file__).with_name("trl_epoch.py"), model, data, folder / "trl", changes
        )
        results[f"TRL {changes}"] = json.loads(theirs.stdout.splitlines()[-1])["train_runtime"], theirs
    yield from (Row("The epoch", name, [epoch], "s") for name, (epoch, _) in results.items())
    yield from (Row("The whole command", name, [done.seconds], "s") for name, (_, done) in results.items())
    yield from (Row("Peak memory", name, [done.peak_megabytes], "MB") for name, (_, done) in results.items())


def sweep(
    folder: Path, model: str, count: int, tasks: Sequence[str], rates: Sequence[str], settings: Sequence[str]
) -> Iterator[Row]:
    for task in tasks:
        data = write_rows(folder / f"{task}.jsonl", make_rows(task, count))
        test_rows = make_rows(task, 40, is_test=True)
        for rate in rates:
            out, recipe = folder / f"{task}-{rate}", "dpo" if task == "preference" else "chat"
            tune(model, data, out, [*settings, *([] if rate == "auto" else [f"train.lr={rate}"])], recipe)
            if task == "preference":
                apologies = sum(
                    bool(re.search("sorry|apolog", text.lower()))
                    for text in _replies(out, [row["prompt"] for row in test_rows])
                )
                yield Row(f"{task}, apologises", rate, [100 * apologies / len(test_rows)], "%")
            else:
                test = write_rows(folder / "test.jsonl", test_rows)
                scores = json.loads(run(*SLM, "eval", f"--ckpt={out}", f"--answers={test}", "--json").stdout)
                yield Row(f"{task}, exact", rate, [100 * scores["exact_match"]], "%")
            prose = sum(not _TASK_FORMATS.match(text) for text in _replies(out, UNRELATED))
            yield Row(f"{task}, unrelated in prose", rate, [prose], f"of {len(UNRELATED)}")


def _replies(run_folder: Path, prompts: Sequence[str]) -> list[str]:
    completions = slm_cli.load(run_folder).chat_many(prompts, temperature=0, max_new_tokens=14)
    return [completion.text.strip() for completion in completions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=("race", "sweep"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--trl", nargs="*", default=["{}"], help="race: changes to SFTConfig, each as JSON")
    parser.add_argument("--tasks", nargs="+", default=("extraction", "routing", "calendar"), help="sweep")
    parser.add_argument("--rates", nargs="+", default=["auto"], help="sweep")
    parser.add_argument("--set", action="append", default=[], help="sweep: passed on to slm train")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.benchmark == "race":
            print_rows(race(Path(folder), args.model, args.rows, args.trl))
        else:
            print_rows(sweep(Path(folder), args.model, args.rows, args.tasks, args.rates, args.set))


if __name__ == "__main__":
    main()
