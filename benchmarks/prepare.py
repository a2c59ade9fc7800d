"""`slm prepare` with the GPT-2 vocabulary against `datasets.map`, on the same cores.

    python -m benchmarks.prepare [JSONL] [--rounds N]

Without a file, the rows are the running Python's standard library, four times over.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import SLM, alternate, print_rows, process_seconds, seconds
from slm_cli.data.sources import Source
from slm_cli.machine import usable_cpus
from slm_cli.text.vocabularies import load_tokenizer

ROW_CHARS = 4000


def write_sample(path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        for module in Source("sample:python").files * 4:
            text = module.read_text("utf-8")
            for start in range(0, len(text), ROW_CHARS):
                file.write(json.dumps({"text": text[start : start + ROW_CHARS]}) + "\n")


def run_peer(corpus: Path, scratch: Path) -> None:
    """The usual script, batched, with one process a core. Notes how long `map` alone took."""
    import datasets

    encoding = load_tokenizer("gpt2").encoding

    def encode(rows: dict[str, list[str]]) -> dict[str, list[list[int]]]:
        return {"ids": [[*encoding.encode_ordinary(text), encoding.eot_token] for text in rows["text"]]}

    datasets.disable_progress_bars()
    rows = datasets.Dataset.from_json(str(corpus), cache_dir=str(scratch))
    start = time.perf_counter()
    rows.map(
        encode, batched=True, remove_columns=rows.column_names, num_proc=usable_cpus(), new_fingerprint="ids"
    )
    (scratch / "seconds").write_text(str(time.perf_counter() - start))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="?", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peer-in", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.peer_in:
        return run_peer(args.corpus, args.peer_in)

    encoding = load_tokenizer("gpt2").encoding
    os.environ["HF_HUB_OFFLINE"] = "1"  # neither side should wait for the network
    with tempfile.TemporaryDirectory() as folder:
        corpus = args.corpus or Path(folder, "corpus.jsonl")
        if not args.corpus:
            write_sample(corpus)
        megabytes = corpus.stat().st_size / 1e6
        with corpus.open(encoding="utf-8") as file:
            tenth = [json.loads(line)["text"] for line in file][::10]
        map_seconds = []

        def ours() -> float:
            with tempfile.TemporaryDirectory() as out:
                return megabytes / process_seconds(*SLM, "prepare", corpus, "--out", Path(out, "tokens"))

        def peer() -> float:
            with tempfile.TemporaryDirectory() as out:
                whole = process_seconds(sys.executable, "-m", "benchmarks.prepare", corpus, "--peer-in", out)
                map_seconds.append(float(Path(out, "seconds").read_text()))
                return megabytes / whole

        def one_thread() -> float:
            return megabytes / 10 / seconds(lambda: [encoding.encode_ordinary(text) for text in tenth])

        contenders = {
            "slm prepare, whole process": ours,
            "datasets, whole process": peer,
            "datasets.map alone": lambda: megabytes / map_seconds[-1],
            "tiktoken alone, one thread": one_thread,
        }
        print_rows(alternate(f"GPT-2, {megabytes:.0f} MB of JSONL", "MB/s", contenders, args.rounds))


if __name__ == "__main__":
    main()
