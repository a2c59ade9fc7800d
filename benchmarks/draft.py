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
_REPORT = (
    "The survey of the north meadow found 214 orchids, which is 31 more than last year. Most grew near the "
    "old drainage ditch, where the soil stays wet until July. Volunteers also counted twelve kinds of "
    "butterfly, among them the marsh fritillary. The committee has asked the farmer to delay mowing until "
    "the second week of August, and will pay for a new fence along the footpath."
)
_QUERY = """SELECT customers.name, customers.city, SUM(orders.amount) AS total
FROM customers
JOIN orders ON orders.customer_id = customers.id
WHERE orders.placed_at >= '2024-01-01' AND orders.status = 'paid'
GROUP BY customers.name, customers.city
ORDER BY total DESC;
"""
_STAFF = (
    "Marta Kowalczyk (marta.kowalczyk@example.org) runs the library. Tobias Lindqvist "
    "(tobias.lindqvist@example.org) keeps the accounts. Ngozi Adeyemi (ngozi.adeyemi@example.org) teaches "
    "the evening class. Rafael Quintero (rafael.quintero@example.org) looks after the garden."
)
# Prompts, and the temperature. A reply that is begun for it keeps so small a model on the task.
TASKS = {
    "copying": (
        [
            f"Text: {text}\n\nThe same text again, word for word:\nText: {text[:17]}"
            for text in (_NOTICE, _REPORT)
        ],
        0,
    ),
    "editing": (
        [
            f"{_CODE}\n# The same function, with `count` renamed to `total`:\ndef summarise(",
            f"{_QUERY}\n-- The same query for 2025:\nSELECT",
        ],
        0,
    ),
    "extraction": (
        [
            f'Text: {_NOTICE}\n\nThe sentences about the bus, as JSON:\n{{"sentences": ["Passengers',
            f'Text: {_REPORT}\n\nQuote what the text says about butterflies and mowing:\n"Volunteers',
            f"Text: {_STAFF}\n\nEveryone in the text, as JSON:\n"
            f'[{{"name": "Marta Kowalczyk", "email": "marta.kowalczyk@example.org"}}, {{"name":',
        ],
        0,
    ),
    "fresh prose": (["Once upon a time, in a village by the sea,", "The history of the printing press"], 0.8),
}


def rows(ckpt: str, quantize: str | None, rounds: int) -> Iterator[Row]:
    model = slm_cli.load(ckpt, quantize=quantize)

    def rate(drafts: bool, prompt: str, temperature: float, texts: set[str]) -> float:
        model.engine.drafts = drafts
        tokens = 200 if temperature else 64
        [done] = model.generate(prompt, temperature=temperature, seed=0, max_new_tokens=tokens)
        texts.add(done.text)
        return (len(done.token_ids) - 1) / done.decode_s

    for task, (prompts, temperature) in TASKS.items():
        for number, prompt in enumerate(prompts, 1):
            texts: set[str] = set()
            contenders = {
                name: partial(rate, name == "auto", prompt, temperature, texts) for name in ("auto", "off")
            }
            yield from alternate(f"{task} {number}", "tokens/s", contenders, rounds)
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
