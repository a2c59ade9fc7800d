"""The `Backend` for CPUs: it turns spans into passes of rows, and has the team run them."""

from collections.abc import Mapping, Sequence

import numpy as np

from slm_cli.arch.config import ModelConfig
from slm_cli.arch.tensors import count_parameters
from slm_cli.decode.backend import Span
from slm_cli.decode.cpu.cache import Cache
from slm_cli.decode.cpu.layout import padded, zeros
from slm_cli.decode.cpu.team import Program, Team
from slm_cli.decode.cpu.weights import Weights
from slm_cli.decode.cpu.wiring import Wiring
from slm_cli.errors import UsageError
from slm_cli.machine import usable_cpus

_WEIGHTS_PER_THREAD = 100_000  # in a layer; with fewer, a thread waits longer than it works
_MOST_THREADS = 16  # by default: these fill the memory bus


class CpuBackend:
    """Weights keep their stored precision and arithmetic is fp32, unless `quantize` is "int8".

    Then matrices are int8, their inputs int16 and the cache fp16.
    """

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
        worthwhile = 1 + count_parameters(config) // config.n_layer // _WEIGHTS_PER_THREAD
        self._team = Team(min(threads or min(worthwhile, _MOST_THREADS), usable_cpus()))
        self._weights = Weights(config, weights, quantize is not None, self._team)
        self._cache = Cache(config, "fp16" if quantize else "fp32")
        self._logits = zeros(1, padded(config.vocab_size))
        self._heads: dict[int, Program] = {}  # by the first row of logits that they write
        self._wire()  # now, so that compiling is never timed as generation

    def reserve(self, slots: int, length: int) -> None:
        self._cache.reserve(slots, length)
        if self._cache.length > self._wiring.length:
            self._wire()

    def copy(self, source: int, target: int, length: int) -> None:
        self._cache.copy(source, target, length)

    def forward(self, spans: Sequence[Span]) -> np.ndarray:
        tokens: list[int] = []
        positions: list[int] = []
        caches: list[int] = []
        wanted: list[bool] = []
        for slot, start, new, outputs in spans:
            count = len(new)
            self._check(start, new, outputs)
            tokens.extend(new)
            positions.extend(range(start, start + count))
            caches.extend([self._cache.addresses[slot]] * count)
            wanted.extend([False] * (count - outputs) + [True] * outputs)
            self._cache.filled[slot] = start + count
        if (outputs := sum(wanted)) > len(self._logits):
            self._logits, self._heads = zeros(outputs, self._logits.shape[1]), {}
        done, passes = 0, -(-len(tokens) // self._wiring.rows)
        for index in range(passes):
            rows = slice(len(tokens) * index // passes, len(tokens) * (index + 1) // passes)
            self._run_blocks(tokens[rows], positions[rows], caches[rows])
            done += self._run_head(wanted[rows], done)
        return self._logits[:outputs, : self.config.vocab_size]

    def _check(self, start: int, tokens: Sequence[int], outputs: int) -> None:
        """The kernels check no bounds."""
        end = start + len(tokens)
        if start < 0 or end > min(self._cache.length, self.config.block_size):
            raise ValueError(f"positions {start} to {end} are outside the context or were not reserved")
        if not 0 <= outputs <= len(tokens):
            raise ValueError(f"{len(tokens)} tokens cannot have {outputs} outputs")
        if len(tokens) and not 0 <= min(tokens) <= max(tokens) < self.config.vocab_size:
            raise ValueError(f"tokens must lie in 0..{self.config.vocab_size - 1}")

    def _wire(self) -> None:
        self._wiring = Wiring(self.config, self._weights, self._cache, self._team.size)
        self._blocks = [Program(self._wiring.blocks(decoding)) for decoding in (False, True)]
        self._heads = {0: Program([self._wiring.head(self._logits)])}

    def _run_blocks(self, tokens: list[int], positions: list[int], caches: list[int]) -> None:
        wiring, rows = self._wiring, len(tokens)
        wiring.tokens[:rows], wiring.positions[:rows], wiring.caches[:rows] = tokens, positions, caches
        self._team.run(self._blocks[len(set(caches)) == rows], rows)

    def _run_head(self, wanted: list[bool], first: int) -> int:
        """Write the wanted rows' logits from row `first` on, and return how many there were."""
        stream, rows = self._wiring.stream, sum(wanted)
        if 0 < rows < len(wanted):
            stream[:rows] = stream[: len(wanted)][wanted]
        if rows:
            if first not in self._heads:
                self._heads[first] = Program([self._wiring.head(self._logits[first:])])
            self._team.run(self._heads[first], rows)
        return rows
