"""The CPU time that the engine itself takes for a step, with a back end that does nothing. Needs no GPU.

python -m benchmarks.engine [--tokenizer gpt2]

A GPU decodes a small model in about 0.4 ms, or 1 ms for 64 sequences, and the host must keep ahead of it.
"""

import argparse
import itertools
import time
from collections.abc import Sequence
from functools import partial

import numpy as np

from benchmarks.common import Row, alternate, print_rows
from slm_cli.arch.zoo import preset
from slm_cli.decode.backend import Backend, Draws, Span
from slm_cli.decode.engine import Engine
from slm_cli.decode.request import Prompt
from slm_cli.decode.sampler import Draw, Sampler
from slm_cli.decode.settings import Sampling
from slm_cli.text.vocabularies import load_tokenizer, word_tokenizer

LIMITS = {1: 0.3, 64: 1.0, 256: None}  # milliseconds a step, by the number of sequences
NEW_TOKENS = 256


class IdleBackend(Backend):
    """Behaves as the Triton back end does, which applies top-p on the device, but draws from a fixed list."""

    max_slots, step_tokens, runs_ahead, cache_itemsize = 256, 2048, True, 2
    cache_bytes = 1 << 40

    def __init__(self, vocab: int) -> None:
        self.config = preset("smolgpt", vocab_size=vocab)
        self._tokens = itertools.cycle(np.random.default_rng(0).integers(vocab, size=10_000).tolist())

    def sample(self, spans: Sequence[Span], samplers: Sequence[Sampler], vocab: int) -> Draws:
        return lambda: [Draw(next(self._tokens)) for _ in samplers]

    def forward(self, spans: Sequence[Span]) -> np.ndarray:
        raise NotImplementedError("it has no logits")

    def reserve(self, slots: int, length: int) -> None: ...

    def reset(self) -> None: ...

    def copy(self, source: int, target: int, length: int) -> None: ...


def measure(tokenizer: str | None = None, rounds: int = 9) -> list[Row]:
    words = (
        load_tokenizer(tokenizer) if tokenizer else word_tokenizer([f"w{index}" for index in range(50257)])
    )
    engine, rows = Engine(IdleBackend(words.size), words), []
    for count, limit in LIMITS.items():
        task = f"Engine's own time, {count} at once"
        rows += alternate(task, "ms a step", {"slm": partial(_milliseconds, engine, count)}, rounds)
        if limit:
            rows.append(Row(task, "limit", [limit], "ms a step"))
    return rows


def _milliseconds(engine: Engine, count: int) -> float:
    """Over a whole call, so that admitting the requests, detokenising and looking for a stop all count."""
    prompts = [Prompt("", ids) for ids in np.random.default_rng(0).integers(200, size=(count, 16)).tolist()]
    sampling = Sampling(top_p=0.9, max_new_tokens=NEW_TOKENS, ignore_eos=True, stop="\n\nThe end")
    engine.forget_prefixes()
    start = time.process_time()
    for _ in engine.stream(prompts, sampling):
        pass
    return 1e3 * (time.process_time() - start) / NEW_TOKENS


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokenizer", help="as for slm train; by default 50,257 made-up words")
    print_rows(measure(**vars(parser.parse_args())))
