"""A back end whose logits are a plain function of the tokens in the slot, and which checks how it is used."""

import zlib

import numpy as np

from slm_cli.decode.engine import Engine
from slm_cli.text.vocabularies import load_tokenizer
from tests.models import small_config

EOS = 256


def hashed(tokens, vocab=257):
    """Logits that change with every token of the history, favour printable ASCII, and never favour EOS."""
    logits = np.random.default_rng(zlib.crc32(bytes(str(tokens), "ascii"))).standard_normal(vocab, np.float32)
    logits[97:123] += 10
    return logits


def scripted(prompt, script):
    """Logits that continue `prompt` with the bytes of `script`, then EOS for ever."""

    def logits(tokens):
        row, at = np.zeros(257, np.float32), len(tokens) - len(prompt.encode())
        row[script[at] if at < len(script) else EOS] = 100
        return row

    return logits


class FakeBackend:
    def __init__(self, logits=hashed, **sizes):
        self.config = small_config("smolgpt", **sizes)
        self.logits, self.slots, self.length, self.calls = logits, [], 0, []

    @property
    def computed(self):
        return sum(len(span.tokens) for spans in self.calls for span in spans)

    def reserve(self, slots, length):
        assert length <= self.config.block_size
        self.slots = [held[:length] for held in (self.slots + [[]] * slots)[:slots]]
        self.length = length

    def copy(self, source, target, length):
        assert length <= len(self.slots[source])
        self.slots[target] = self.slots[source][:length]

    def forward(self, spans):
        assert len({span.slot for span in spans}) == len(spans)
        self.calls.append(spans)
        rows = []
        for slot, start, tokens, outputs in spans:
            held = self.slots[slot]
            assert len(tokens) and start <= len(held) and start + len(tokens) <= self.length
            held[start:] = tokens
            rows += [self.logits(held[:end]) for end in range(len(held) - outputs + 1, len(held) + 1)]
        return np.array(rows, np.float32).reshape(-1, self.config.vocab_size)


def fake_engine(logits=hashed, **sizes):
    return Engine(FakeBackend(logits, **sizes), load_tokenizer("bytes"))
