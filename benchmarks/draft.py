"""Decoding with drafting and without, which must give the same text.

python -m benchmarks.draft [--quantize int8]
"""

import argparse
from collections.abc import Iterator
from functools import partial

import slm_cli
from benchmarks.common import Row, alternate, print_rows

_NOTICE = (
    "The harbour ferry will not run on Monday 14 March, because its landing stage is being repaired. "
    "Passengers for the north shore can take bus 27 from Market Street, which leaves every twenty minutes"
    " between six in the morning and eleven at night. Season tickets are valid on the bus. Bicycles "
    "cannot be carried, but may be left in the shelter behind the ticket office free of charge."
)
_CODE = '''def summarise(readings, threshold):
    """Count the readings above the threshold, and find the largest."""
    count = 0
    largest = None
    for reading in readings:
        if reading > threshold:
            count += 1
        if largest is None or reading > largest:
            largest = reading
    return count, largest
'''
# A prompt, and the temperature. A reply that is begun for it keeps so small a model on the task.
TASKS = {
    "copying": (f"Text: {_NOTICE}\n\nThe same text again, word for word:\nText: The", 0),
    "editing": (f"{_CODE}\n# The same function, with `count` renamed to `total`:\ndef summarise(", 0),
    "extraction": (
        f'Text: {_NOTICE}\n\nThe sentences about the bus, as JSON:\n{{"sentences": ["Passengers',
        0,
    ),
    "fresh prose": ("Once upon a time, in a village by the sea,", 0.8),
}


def rows(ckpt: str, quantize: str | None, rounds: int) -> Iterator[Row]:
    model = slm_cli.load(ckpt, quantize=quantize)
    for task, (prompt, temperature) in TASKS.items():
        texts = set()

        def rate(drafts: bool, prompt: str, temperature: float, texts: set[str]) -> float:
            model.engine.drafts = drafts
            tokens = 200 if temperature else 64
            [done] = model.generate(prompt, temperature=temperature, seed=0, max_new_tokens=tokens)
            texts.add(done.text)
            return (len(done.token_ids) - 1) / done.decode_s

        contenders = {
            name: partial(rate, name == "auto", prompt, temperature, texts) for name in ("auto", "off")
        }
        yield from alternate(task, "tokens/s", contenders, rounds)
        assert len(texts) == 1, texts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ckpt", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantize", choices=["int8"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print_rows(rows(args.ckpt, args.quantize, args.rounds))


if __name__ == "__main__":
    main()
