"""Every command as a whole process, on a small job and on a large one, to show where a user waits.

python -m benchmarks.commands --text FILE [--large CKPT] [--only generate eval]

The small jobs use 30 kB of the text and a tiny model trained on it. The large ones use the whole text, which
should be tens of megabytes, or a published model. Each command runs twice and the second run counts, so
kernels are compiled and files are in the page cache. Commands that prepare data get an empty cache.
"""

import argparse
import contextlib
import json
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import SLM, Row, print_rows, process_seconds
from slm_cli.files import cache_dir

_API = "python -c 'import slm_cli; model = slm_cli.load(\"{model}\"); %s'"
COMMANDS = {
    "prepare": "prepare {text} --tokenizer gpt2",
    "train-tokenizer": "train-tokenizer {text} --vocab-size 2000 --out {out}.model",
    "train --dry-run": "train auto --data {text} --minutes 10 --dry-run",
    "train, 5 steps": "train tiny --data {text} --set train.steps=5 --out {out}",
    "compare": "compare {runs}",
    "count-params": "count-params {model}",
    "inspect-ckpt": "inspect-ckpt {model}",
    "convert to GGUF": "convert {model} {out}.gguf",
    "generate, 1 token": "generate --ckpt {model} --prompt The --max-new-tokens 1",
    "generate, 1 token in int8": "generate --ckpt {model} --prompt The --max-new-tokens 1 --quantize int8",
    "generate, 64 prompts": "generate --ckpt {model} --prompts-file prompts.jsonl --max-new-tokens 16",
    "generate, a regex": "generate --ckpt {model} --regex [a-z]+ --max-new-tokens 16",
    "chat": "chat --ckpt {model} --prompt Hello --max-new-tokens 16",
    "eval, 8 kB": "eval --ckpt {model} --data excerpt.txt",
    "cache": "cache",
    "Python, evaluate": _API % 'model.evaluate("excerpt.txt")',
    "Python, chat_many": _API % 'model.chat_many([[dict(role="user", content="Hi")]] * 16, max_new_tokens=8)',
}


def measure(text: Path, large: str, only: list[str]) -> Iterator[Row]:
    start = text.read_text("utf-8")[:30_000]
    Path("small.txt").write_text(start, "utf-8")
    Path("excerpt.txt").write_text(start[:8000], "utf-8")
    prompts = [json.dumps({"prompt": start[at : at + 50]}) for at in range(0, 6400, 100)]
    Path("prompts.jsonl").write_text("\n".join(prompts), "utf-8")
    process_seconds(*SLM, "train", "tiny", "--data=small.txt", "--set=train.steps=50", "--out=run")
    runs = [str(shutil.copytree("run", f"run-{index}")) for index in range(50)]
    sizes = {
        "small": {"text": "small.txt", "model": "run", "runs": " ".join(runs[:2])},
        "large": {"text": shlex.quote(str(text)), "model": large, "runs": " ".join(runs)},
    }
    for number, (name, command) in enumerate(COMMANDS.items()):
        if only and not name.startswith(tuple(only)):
            continue
        for size, values in sizes.items():
            for attempt in range(2):
                for kind in cache_dir().iterdir():
                    if kind.name != "kernels":
                        shutil.rmtree(kind, ignore_errors=True)
                words = shlex.split(command.format(out=f"out-{number}-{size}-{attempt}", **values))
                taken = process_seconds(
                    *((sys.executable, *words[1:]) if words[0] == "python" else (*SLM, *words))
                )
            yield Row(name, size, [taken], "s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--text", type=lambda name: Path(name).resolve(), required=True)
    parser.add_argument("--large", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--only", nargs="*", default=[])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["SLM_CACHE"] = str(Path(folder, "cache"))
        print_rows(measure(**vars(options)))


if __name__ == "__main__":
    main()
