"""Each checkpoint command as a whole process, beside copying the same bytes.

python -m benchmarks.checkpoints [--size small|large] [--rounds N] [--only TEXT]
"""

import argparse
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.common import SLM, Row, alternate, print_rows, process_seconds
from slm_cli.arch.tensors import tensor_table
from slm_cli.arch.zoo import preset
from slm_cli.checkpoint.convert import convert
from slm_cli.checkpoint.native import save_native
from slm_cli.numbers import short_bytes
from slm_cli.text.vocabularies import load_tokenizer

SIZES = {"small": {"n_embd": 96, "n_head": 3, "n_layer": 2}, "large": {"n_embd": 1024, "n_layer": 20}}
CONTAINERS = {"safetensors": "model.safetensors", ".pt": "model.pt", "Hugging Face": "model"}

_READ = "import numpy, sys; numpy.memmap(sys.argv[1], mode='r').max()"
_COPY = "import numpy, os, shutil, sys; os.fsync(os.open(shutil.copy(*sys.argv[1:]), os.O_RDWR))"


def make_files(folder: Path, size: str) -> None:
    config, rng = preset("cyberslm", vocab_size=257, **SIZES[size]), np.random.default_rng(0)
    weights = {name: rng.random(spec.shape, np.float32) - 0.5 for name, spec in tensor_table(config).items()}
    save_native(folder / "model.safetensors", config, weights, load_tokenizer("bytes"))
    for name in ("model.pt", "model"):
        convert(str(folder / "model.safetensors"), folder / name)


def measure(folder: Path, rounds: int, only: str = "") -> list[Row]:
    source, out = folder / "model.safetensors", folder / "out"

    def writing(*command: object) -> float:
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        return process_seconds(*command)

    def on_each(*command: str) -> dict[str, partial[float]]:
        return {
            f"slm {' '.join(command)}, {container}": partial(process_seconds, *SLM, *command, folder / name)
            for container, name in CONTAINERS.items()
        }

    targets = CONTAINERS | {"GGUF": "model.gguf", "GGUF Q8_0": "model.gguf --dtype q8_0"}
    tasks = {
        "Describe": {
            "Python and NumPy starting": partial(process_seconds, sys.executable, "-c", "import numpy")
        }
        | on_each("count-params")
        | on_each("inspect-ckpt"),
        "Verify": {"reading the bytes": partial(process_seconds, sys.executable, "-c", _READ, source)}
        | on_each("inspect-ckpt", "--verify"),
        "Convert": {"copying and syncing": partial(writing, sys.executable, "-c", _COPY, source, out)}
        | {
            f"slm convert to {target}": partial(
                writing, *SLM, "convert", source, out / name.split()[0], *name.split()[1:]
            )
            for target, name in targets.items()
        },
    }
    size = short_bytes(source.stat().st_size)
    return [
        row
        for task, contenders in tasks.items()
        if only.lower() in task.lower()
        for row in alternate(f"{task} {size}", "s", contenders, rounds)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, help="default: both")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="describe, verify or convert")
    options = parser.parse_args()
    rows = []
    for size in [options.size] if options.size else SIZES:
        with tempfile.TemporaryDirectory() as folder:
            make_files(Path(folder), size)
            rows += measure(Path(folder), options.rounds, options.only)
    print_rows(rows)


if __name__ == "__main__":
    main()
