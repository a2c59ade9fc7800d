"""The `Backend` for CPUs: it turns spans into passes of rows, and has the thread pool run them."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from slm_cli.arch.config import ModelConfig
from slm_cli.arch.lookups import LOOK_BACK, looks_back, ngram_rows
from slm_cli.arch.tensors import count_parameters, count_table_parameters
from slm_cli.decode import fused
from slm_cli.decode.backend import Backend, Draws, Span
from slm_cli.decode.cpu.cache import KVCache
from slm_cli.decode.cpu.forward import MAX_OWN_ROWS, ForwardPass
from slm_cli.decode.cpu.layout import INPUT_FORMATS, MAX_TILE, SAMPLING_BLOCK, zeros
from slm_cli.decode.cpu.native import compile_together, kernel
from slm_cli.decode.cpu.thread_pool import Program, ThreadPool
from slm_cli.decode.cpu.weights import Weights, cache_format_for, fits_in_cache, formats_for
from slm_cli.decode.sampler import Sampler, sample_logits
from slm_cli.errors import UsageError
from slm_cli.machine import usable_cpus

_WEIGHTS_PER_THREAD = 100_000  # in a layer; with fewer, a thread waits longer than it works
_MAX_DEFAULT_THREADS = 16  # these fill the memory bus
_MAX_COMPILERS = 5  # more would only wait for the slowest kernel


class CpuBackend(Backend):
    """Arithmetic is fp32, on the weights as they are stored, with two exceptions that use integers.

    With `quantize` set to "int8", matrices and their inputs have 8 bits. A large bf16 model on x86 multiplies
    in 16 bits (see `kernels.bf12`). Both keep the cache in 16 bits.
    """

    draft_rows = MAX_TILE
    pool: ThreadPool

    def __init__(
        self,
        config: ModelConfig,
        weights: Mapping[str, np.ndarray],
        *,
        quantize: str | None = None,
        threads: int | None = None,
    ) -> None:
        if quantize not in (None, "int8"):
            raise UsageError(f"Cannot quantize to {quantize!r}. The one choice is int8.")
        if threads is not None and threads < 1:
            raise UsageError(f"The number of threads must be at least 1, not {threads}.")
        self.config = config
        multiplied = count_parameters(config) - count_table_parameters(config)
        if not fits_in_cache(config):  # a pass mostly waits for memory, and more rows fill that time
            self.row_cost = 0.15
        worthwhile = 1 + multiplied // config.n_layer // _WEIGHTS_PER_THREAD
        # A checkpoint can give a tensor's type without reading it.
        dtype_of = getattr(weights, "dtype", lambda name: weights[name].dtype)
        formats = formats_for(config, quantize is not None, dtype_of("blocks.0.ffn.down.weight"))
        compilers = min(threads or _MAX_COMPILERS, _MAX_COMPILERS, usable_cpus())
        compile_together(_likely_kernels(*formats), compilers)
        self.pool = ThreadPool(min(threads or min(worthwhile, _MAX_DEFAULT_THREADS), usable_cpus()))
        self._weights = Weights(config, weights, quantize is not None, self.pool)
        self._cache = KVCache(config, self._weights.cache_format)
        # If the model looks back: each slot's tokens, after the zeros that stand for those before the start.
        self._history: defaultdict[int, list[int]] = defaultdict(lambda: [0] * LOOK_BACK)
        self._looks_back = looks_back(config)
        self._logits = zeros(1, math.ceil(config.vocab_size / SAMPLING_BLOCK) * SAMPLING_BLOCK)
        self._heads: dict[tuple[bool, int], Program] = {}  # by `few_rows`, and their first row of logits
        # Both now, so that compiling is never timed as generation.
        self._build_programs()
        kernel("sampling.sample")

    @classmethod
    def unsupported(cls, config: ModelConfig) -> str | None:
        return fused.unsupported(config)

    def reset(self) -> None:
        self.pool = ThreadPool(self.pool.size)
        self._cache = KVCache(self.config, self._cache.format)
        self._build_programs()

    def reserve(self, slots: int, length: int) -> None:
        self._cache.reserve(slots, length)
        if self._cache.length > self._pass.length:
            self._build_programs()

    def copy(self, source: int, target: int, length: int) -> None:
        self._cache.copy(source, target, length)
        self._history[target] = self._history[source][: LOOK_BACK + length]

    def forward(self, spans: Sequence[Span]) -> np.ndarray:
        tokens: list[int] = []
        positions: list[int] = []
        caches: list[int] = []
        wanted: list[bool] = []
        keys: list[tuple[int, int, int]] = []
        for slot, start, new, outputs in spans:
            count = len(new)
            self._check(start, new, outputs)
            tokens.extend(new)
            positions.extend(range(start, start + count))
            caches.extend([self._cache.addresses[slot]] * count)
            wanted.extend([False] * (count - outputs) + [True] * outputs)
            self._cache.filled[slot] = start + count
            if self._looks_back:
                keys += self._lookup_keys(slot, start, new)
        if (outputs := sum(wanted)) > len(self._logits):
            self._logits, self._heads = zeros(outputs, self._logits.shape[1]), {}
        done, passes = 0, math.ceil(len(tokens) / self._pass.rows)
        for index in range(passes):
            rows = slice(len(tokens) * index // passes, len(tokens) * (index + 1) // passes)
            if keys:
                for name, column in zip(
                    ("previous", "bigram", "trigram"), zip(*keys[rows], strict=True), strict=True
                ):
                    self._pass.keys[name][: len(column)] = column
            self._run_body(tokens[rows], positions[rows], caches[rows], cache_only=not any(wanted[rows]))
            done += self._run_head(wanted[rows], done)
        return self._logits[:outputs, : self.config.vocab_size]

    def sample(self, spans: Sequence[Span], samplers: Sequence[Sampler], vocab: int) -> Draws:
        draws = sample_logits(self.forward(spans)[:, :vocab], samplers, self.pool, in_place=True)
        return lambda: draws

    def _lookup_keys(self, slot: int, start: int, tokens: Sequence[int]) -> list[tuple[int, int, int]]:
        """Record the tokens, and return for each the previous one and the rows of its two n-grams."""
        history, rows = self._history[slot], max(1, self.config.ngram_rows)
        history[LOOK_BACK + start :] = map(int, tokens)
        triples = zip(history[start + 2 :], history[start + 1 :], history[start:], strict=False)
        return [(previous, *ngram_rows(token, previous, first, rows)) for token, previous, first in triples]

    def _check(self, start: int, tokens: Sequence[int], outputs: int) -> None:
        """The kernels check no bounds."""
        end = start + len(tokens)
        if start < 0 or end > min(self._cache.length, self.config.block_size):
            raise ValueError(f"positions {start} to {end} are outside the context or were not reserved")
        if not 0 <= outputs <= len(tokens):
            raise ValueError(f"{len(tokens)} tokens cannot have {outputs} outputs")
        if len(tokens) and not 0 <= min(tokens) <= max(tokens) < self.config.vocab_size:
            raise ValueError(f"tokens must lie in 0..{self.config.vocab_size - 1}")

    def _build_programs(self) -> None:
        """Those for decoding, which use every kernel. The others are built when they are first needed."""
        self._pass = ForwardPass(self.config, self._weights, self._cache, self.pool.size)
        self.step_tokens = max(Backend.step_tokens, self._pass.rows)
        self._body = cache(self._pass.body)
        self._body(True, True, False)
        self._heads = {(True, 0): self._pass.head(True, self._logits)}

    def _run_body(self, tokens: list[int], positions: list[int], caches: list[int], cache_only: bool) -> None:
        rows = len(tokens)
        self._pass.set_rows(tokens, positions, caches)
        self.pool.run(self._body(rows <= MAX_OWN_ROWS, len(set(caches)) == rows, cache_only), rows)

    def _run_head(self, wanted: list[bool], first: int) -> int:
        """Write the wanted rows' logits from row `first` on, and return how many there were."""
        x, rows = self._pass.buffers["x"], sum(wanted)
        if 0 < rows < len(wanted):
            x[:rows] = x[: len(wanted)][wanted]
        if rows:
            few_rows = rows <= MAX_OWN_ROWS
            if (few_rows, first) not in self._heads:
                self._heads[few_rows, first] = self._pass.head(few_rows, self._logits[first:])
            self.pool.run(self._heads[few_rows, first], rows)
        return rows


def _likely_kernels(stored: str, format: str) -> list[tuple[str, ...]]:
    """What a model needs if all of its tensors have one type, the slowest to compile first."""
    cache_format = cache_format_for({format})
    conversion = ("int8.quantize", stored) if format == "int8" else ("bf12.pack_bf12",)
    return [
        ("sampling.sample",),
        ("linear.matmul", format),
        ("attention.write_kv", cache_format),
        ("attention.attend", cache_format),
        ("linear.pack_inputs", INPUT_FORMATS[format]),
        ("worker.work",),
        ("packing.to_panels", stored),
        ("embedding.look_up", format),
        *([conversion] if format != stored else []),
    ]
