"""The GPU back end for any model: the torch decode step, replayed from CUDA graphs. Prefill stays eager.

A graph has fixed shapes and addresses. So row i of a step is always slot i, the rows and the cache length
are rounded up to buckets, and a row with nothing to do writes to a spare slot.
"""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor

from slm_cli.decode.backend import Draws, Span
from slm_cli.decode.sampler import Sampler
from slm_cli.decode.torch_backend import CacheView, TorchBackend, attention_kernels
from slm_cli.decode.torch_sampler import sample_rows, score_rows
from slm_cli.model import cuda_graph
from slm_cli.model.cuda_graph import Step
from slm_cli.model.transformer import Transformer

logger = logging.getLogger(__name__)

_LENGTH_STEP = 256  # the cache's length is a multiple of this, which is also the shortest bucket
_TOLERANCE = 0.1  # of the logits' spread: far above bf16's rounding, far below a stale or misplaced input


class GraphBackend(TorchBackend):
    """Off a GPU, as in tests, it runs the same steps without capturing them."""

    step_tokens = 2048
    max_slots = 64
    samples_on_device = True
    refill_fraction = 0.25  # an eager prefill costs as much as many decode steps, however few its tokens

    def __init__(
        self, model: Transformer, *, compile: bool = False, capture: Callable[[Step], Step] | None = None
    ) -> None:
        super().__init__(model)
        self._compile = compile
        self._run = torch.compile(self._step, dynamic=False) if compile else self._step
        self._capture = capture or (cuda_graph.capture if self.device.type == "cuda" else lambda step: step)
        self._graphs: dict[tuple[int, int], Step] = {}
        self._inputs = torch.empty(0)  # [3, rows]: each row's token, position, and the slot it writes to
        # Whether graphs are in use. None means that the first replay has yet to be checked.
        self._trusted: bool | None = None if self.uses_cache else False

    @property
    def _rows(self) -> int:
        return self.slots - 1  # also the number of the spare slot

    def reserve(self, slots: int, length: int) -> None:
        length = math.ceil(length / _LENGTH_STEP) * _LENGTH_STEP
        if not self.uses_cache or (slots <= self._rows and length <= self.length):
            return
        self._graphs.clear()  # they hold the old cache's addresses
        super().reserve(slots + 1, length)
        self._inputs = torch.zeros((3, self._rows), dtype=torch.int64, device=self.device)

    def reset(self) -> None:
        super().reset()
        self._graphs.clear()

    def warm_up(self, sequences: int) -> None:
        """Other batch sizes are captured when they occur."""
        for length in range(_LENGTH_STEP, self.length + 1, _LENGTH_STEP):
            self._graph(*self._bucket(sequences, length))

    def sample(self, spans: Sequence[Span], samplers: Sequence[Sampler], vocab: int) -> Draws:
        draws = sample_rows(self.logits(spans)[:, :vocab], samplers)
        return lambda: draws

    def score(self, spans: Sequence[Span], targets: Sequence[int], vocab: int) -> np.ndarray:
        return score_rows(self.eager_logits(spans)[:, :vocab], targets)

    @torch.no_grad()
    def logits(self, spans: Sequence[Span]) -> Tensor:
        if any(len(span.tokens) != 1 or span.outputs != 1 for span in spans):
            return self.eager_logits(spans)
        slots = [span.slot for span in spans]
        replay = self._graph(*self._bucket(max(slots) + 1, max(span.start for span in spans) + 1))
        if replay is None:
            return self.eager_logits(spans)
        self._load_inputs(spans)
        # The index is sent first: a copy from the host waits for whatever the device is running.
        in_order = slots == list(range(len(slots)))
        rows = slice(len(slots)) if in_order else torch.tensor(slots, device=self.device)
        with self._on_device():
            logits = replay()[rows]
        return logits if self._trusted else self._check(logits, spans)

    def _check(self, replayed: Tensor, spans: Sequence[Span]) -> Tensor:
        eager = self.eager_logits(spans)  # rewrites the same cache entries
        error = (replayed.float() - eager.float()).std(correction=0)
        self._trusted = bool(error <= _TOLERANCE * eager.float().std(correction=0))
        if not self._trusted:
            logger.warning("A replayed CUDA graph did not match the eager step. Going on without graphs.")
        return eager

    def _bucket(self, rows: int, length: int) -> tuple[int, int]:
        if self._compile:  # every shape would be compiled again
            return self._rows, self.length
        return min(next_power_of_two(rows), self._rows), min(
            max(next_power_of_two(length), _LENGTH_STEP), self.length
        )

    @torch.no_grad()
    def _graph(self, rows: int, length: int) -> Step | None:
        if self._trusted is False:
            return None
        if (rows, length) not in self._graphs:
            if self._compile:
                logger.info("Compiling the decode step. This takes a minute or more.")
            self._load_inputs([])  # capturing runs the step, which must leave every sequence's cache alone
            step = partial(self._run, self._inputs[:, :rows], length)
            try:
                with self._on_device(), attention_kernels(self.device):
                    self._graphs[rows, length] = self._capture(step)
            except RuntimeError as error:
                cause = str(error).strip().partition("\n")[0]
                logger.warning(f"A CUDA graph could not be captured ({cause}). Going on without graphs.")
                self._trusted = False
                return None
        return self._graphs[rows, length]

    def _load_inputs(self, spans: Sequence[Span]) -> None:
        rows = [(0, 0, self._rows)] * self._rows
        for span in spans:
            rows[span.slot] = (span.tokens[0], span.start, span.slot)
        self._inputs.copy_(torch.from_numpy(np.array(rows, np.int64).T.copy()))

    def _step(self, inputs: Tensor, length: int) -> Tensor:
        tokens, positions, write = inputs[0, :, None], inputs[1, :, None], inputs[2]
        view = CacheView(self.cache, self.windows, write, positions, slice(len(write)), slice(0, length))
        earlier_ids = self._update_history(tokens, positions, write)
        hidden = self.model.hidden(tokens, positions, attention_impl=view, earlier_ids=earlier_ids)
        return self.model.logits(hidden[:, 0])

    def _on_device(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()


def next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
