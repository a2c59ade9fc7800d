"""A back end whose logits are a plain function of the tokens in the slot, and which checks how it is used."""

import zlib
from dataclasses import replace
from itertools import takewhile

import numpy as np

from slm_cli.decode.backend import PENDING, Backend
from slm_cli.decode.engine import Engine
from slm_cli.decode.sampler import Sampler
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


class FakeBackend(Backend):
    interrupt_at = None  # the number of the call in which Ctrl-C is pressed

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

    def reset(self):
        self.slots, self.length = [], 0

    def copy(self, source, target, length):
        assert length <= len(self.slots[source])
        self.slots[target] = self.slots[source][:length]

    def forward(self, spans):
        assert len({span.slot for span in spans}) == len(spans)
        self.calls.append(spans)
        if len(self.calls) == self.interrupt_at:
            raise KeyboardInterrupt
        rows = []
        for slot, start, tokens, outputs in spans:
            held = self.slots[slot]
            assert len(tokens) and start <= len(held) and start + len(tokens) <= self.length
            held[start:] = tokens
            rows += [self.logits(held[:end]) for end in range(len(held) - outputs + 1, len(held) + 1)]
        return np.array(rows, np.float32).reshape(-1, self.config.vocab_size)


def copy_of(sampler):
    """A sampler with state of its own, as on a device."""
    copy = Sampler(sampler.sampling, sampler.penalised.tolist())
    copy.allowed, copy.count, copy.device_seed = sampler.allowed, sampler.count, sampler.device_seed
    return copy


def for_one_draw(sampler):
    """A device's random numbers depend only on the seed and the count."""
    fresh = Sampler(
        replace(sampler.sampling, seed=sampler.device_seed + sampler.count),
        sorted(sampler.penalised.tolist()),
    )
    fresh.allowed = sampler.allowed
    return fresh


class AheadBackend(FakeBackend):
    """Like a GPU, it remembers what each slot drew, and is given the next step before the host knows."""

    runs_ahead = samples_on_device = True

    def __init__(self, logits=hashed, **sizes):
        super().__init__(logits, **sizes)
        self.drawn, self.samplers, self.log = {}, {}, []

    def sample(self, spans, samplers, vocab):
        self.log.append("launch")
        sampled = [span for span in spans if span.outputs]
        for span, sampler in zip(sampled, samplers, strict=True):
            if span.tokens[0] == PENDING:
                self.samplers[span.slot].observe(self.drawn[span.slot])
            else:
                self.samplers[span.slot] = copy_of(sampler)
        known = [
            span._replace(tokens=[self.drawn[span.slot]]) if PENDING in span.tokens else span
            for span in spans
        ]
        draws = super().sample(known, [for_one_draw(self.samplers[span.slot]) for span in sampled], vocab)()
        self.drawn = {span.slot: max(0, draw.token) for span, draw in zip(sampled, draws, strict=True)}
        return lambda: self.log.append("wait") or draws


def fake_engine(logits=hashed, runs_ahead=False, **sizes):
    return Engine((AheadBackend if runs_ahead else FakeBackend)(logits, **sizes), load_tokenizer("bytes"))


def drain(engine):
    """Step until every request from `add` has ended, and return the events."""
    events = []
    while engine.unfinished:
        events += engine.step()
    return events


class Template:
    """A token mask for bytes: the given text, with a digit for each "?", and then EOS."""

    def __init__(self, text):
        self.rest = [*text.encode(), EOS]

    def allowed(self):
        return np.isin(np.arange(257), list(b"0123456789") if self.rest[0] == ord("?") else self.rest[0])

    def accept(self, token):
        assert Template.allowed(self)[token]
        del self.rest[0]

    def is_complete(self):
        return not self.rest

    def forced(self):
        return list(takewhile(lambda token: token != ord("?"), self.rest))
