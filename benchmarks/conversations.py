"""How fast conversations are tokenised: python -m benchmarks.conversations [TOKENIZER ...]"""

import argparse
import json
import random
import sys
import tempfile
import time
from pathlib import Path

from slm_cli.data.prepare import prepare
from slm_cli.data.sources import Source
from slm_cli.text.vocabularies import load_tokenizer

REPLIES = 10_000
WORDS = Path(argparse.__file__).read_text("utf-8").split()


def write_rows(path: Path, replies_per_row: int) -> None:
    """Questions of 20 words and replies of 50."""
    rng = random.Random(0)

    def message(role: str, words: int) -> dict[str, str]:
        start = rng.randrange(len(WORDS) - words)
        return {"role": role, "content": " ".join(WORDS[start : start + words])}

    with path.open("w") as file:
        for _ in range(REPLIES // replies_per_row):
            messages = []
            for _ in range(replies_per_row):
                messages += [message("user", 20), message("assistant", 50)]
            print(json.dumps({"messages": messages}), file=file)


def main() -> None:
    for name in sys.argv[1:] or ["bytes", "gpt2"]:
        tokenizer = load_tokenizer(name)
        tokenizer.encode("a")  # loads its library
        for replies_per_row in (1, 2, 4, 1000):
            with tempfile.TemporaryDirectory() as folder:
                write_rows(path := Path(folder, "rows.jsonl"), replies_per_row)
                start = time.perf_counter()
                prepare(Source(str(path)), tokenizer, out=Path(folder, "out"))
                rate = REPLIES / (time.perf_counter() - start)
            print(f"{name}, {replies_per_row} replies a row: {rate:,.0f} replies/s")


if __name__ == "__main__":
    main()
