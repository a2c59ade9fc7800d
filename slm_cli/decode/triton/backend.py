"""The `Backend` for NVIDIA GPUs. It checks its kernels against torch, and steps down if they fail.

Every token is drawn by a decoding pass. The tokens of a prompt before its last only have to reach the
cache: a few go through the same kernels as prefill passes, and many through torch's eager forward pass.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from slm_cli.arch.config import ModelConfig
from slm_cli.arch.tensors import count_parameters, tensor_table
from slm_cli.decode import fused
from slm_cli.decode.backend import PENDING, Draws, Span
from slm_cli.decode.cuda_graph import GraphBackend, next_power_of_two
from slm_cli.decode.sampler import Draw, Sampler
from slm_cli.decode.settings import Sampling
from slm_cli.decode.triton.forward import ForwardPass, Row
from slm_cli.decode.triton.launch import Gpu, compile_in_parallel
from slm_cli.decode.triton.sampler import MAX_VOCAB, DeviceSamplers
from slm_cli.model.arrays import copy_into, to_device
from slm_cli.model.cuda_graph import Step
from slm_cli.model.transformer import Transformer

logger = logging.getLogger(__name__)

_OLDEST_CAPABILITY = 75  # a T4
_MIN_PREFILL_ROWS, _MAX_PREFILL_ROWS = 16, 256
# Eager prefill takes about 16 ms on an H100 however short the prompt. This many tokens times parameters is
# an estimate of what the kernels get through in half of that.
_KERNEL_PREFILL_WORK = 10**11
_CHECK_DEPTH = 300  # enough past for several splits of attention

# The error allowed against torch in fp32, relative to the spread of the values. A stale or misplaced input
# gives about 1. Torch's own bf16 pass, which rounds more than the kernels do, gives up to 0.02 and 0.1 on
# SmolLM2 and GPT-2, and 2.5 times as much in its worst row.
_CACHE_TOLERANCE, _LOGITS_TOLERANCE, _WORST_ROW_FACTOR = 0.1, 0.2, 2.5


class _Shape(NamedTuple):
    rows: int
    decoding: bool


class KernelMismatch(Exception):
    pass


class TritonBackend(GraphBackend):
    """It shares the cache of `GraphBackend`, so it can step down to that at any moment and lose nothing.

    On a CPU, under TRITON_INTERPRET=1, it runs the same launches without capturing them.
    """

    max_slots = 256
    refill_fraction = 0.0
    runs_ahead = True

    def __init__(self, model: Transformer, *, capture: Callable[[Step], Step] | None = None) -> None:
        super().__init__(model, capture=capture)
        self.uses_triton = True
        self.cache_itemsize = self.dtype.itemsize
        if self.device.type == "cuda":  # the cache may overshoot to twice this, as it doubles
            self.cache_bytes = torch.cuda.mem_get_info(self.device)[0] // 3
        self._samplers = DeviceSamplers(self.max_slots + 1, self.config.vocab_size, self.device)
        self._passes: dict[_Shape, tuple[ForwardPass, Step]] = {}
        self._checked: set[_Shape] = set()
        self._rope_tables: Tensor | None = None
        self._started = False
        self._kernel_prefill = min(max(_KERNEL_PREFILL_WORK // count_parameters(self.config), 64), 1024)
        if self.dtype == torch.float32:  # no tensor cores
            self._kernel_prefill = 64

    @classmethod
    def unsupported(cls, config: ModelConfig) -> str | None:
        if torch.version.hip:
            return "the Triton kernels are written for NVIDIA GPUs"
        largest = max(spec.size for spec in tensor_table(config).values())
        if config.vocab_size > MAX_VOCAB or largest >= 1 << 31:
            return "a tensor is too large for the Triton kernels' 32-bit offsets"
        return fused.unsupported(config)

    def reserve(self, slots: int, length: int) -> None:
        if slots > self._rows or length > self.length:
            self._drop_passes()
        super().reserve(slots, length)

    def reset(self) -> None:
        self._drop_passes()
        super().reset()

    def warm_up(self, sequences: int) -> None:
        """The first call is the start-up check, which scoring never pays for."""
        if self.uses_triton:
            try:
                with self._on_device():
                    if not self._started:
                        self._check_at_start()
                    self._pass(_Shape(next_power_of_two(sequences), decoding=True))
                return
            except Exception as error:
                self._step_down(error)
        super().warm_up(sequences)

    def sample(self, spans: Sequence[Span], samplers: Sequence[Sampler], vocab: int) -> Draws:
        if not self.uses_triton:
            return super().sample(spans, samplers, vocab)
        steps = [
            Span(slot, start + len(tokens) - 1, tokens[-1:])
            for slot, start, tokens, outputs in spans
            if outputs
        ]
        with self._on_device():
            self._prefill(_all_but_outputs(spans))
            if not steps:
                return lambda: []
            # A request that runs ahead has its sampler on the device already.
            pairs = zip(steps, samplers, strict=True)
            known = [(step.slot, step.start, sampler) for step, sampler in pairs if step.tokens[0] != PENDING]
            self._samplers.load(known, vocab)
            shape = _Shape(next_power_of_two(len(steps)), decoding=True)
            # A pass that is new may fail or be checked, and torch then needs to know the tokens.
            resolved = steps if shape in self._passes and shape in self._checked else self._resolve(steps)
            if (results := self._try_pass(shape, resolved)) is not None:
                return self._fetch(results, len(steps))
            if resolved is steps:  # the replay itself failed, so the device still has the tokens
                resolved = self._resolve(steps)
        for step, actual, sampler in zip(steps, resolved, samplers, strict=True):
            if step.tokens[0] == PENDING:  # the host's sampler takes over, and must penalise this token too
                sampler.observe(actual.tokens[0])
        return super().sample(resolved, samplers, vocab)

    def _prefill(self, spans: list[Span]) -> None:
        if sum(len(span.tokens) for span in spans) > self._kernel_prefill:
            self.eager_logits(spans)
            return
        for batch in _batches(spans, _MAX_PREFILL_ROWS):
            rows = max(_MIN_PREFILL_ROWS, next_power_of_two(sum(len(span.tokens) for span in batch)))
            if self._try_pass(_Shape(rows, decoding=False), batch) is None:
                self.eager_logits(batch)

    def _replay(self, shape: _Shape, spans: Sequence[Span]) -> Tensor:
        forward, replay = self._pass(shape)
        forward.load(_rows(spans))
        return replay()

    def _try_pass(self, shape: _Shape, spans: Sequence[Span]) -> Tensor | None:
        """Run a pass, checking it if it is the first of its shape. None means that torch must do the work."""
        if self.uses_triton:
            try:
                return (
                    self._replay(shape, spans)
                    if shape in self._checked
                    else self._replay_and_check(shape, spans)
                )
            except Exception as error:
                self._step_down(error)
        return None

    def _pass(self, shape: _Shape) -> tuple[ForwardPass, Step]:
        if shape not in self._passes:
            forward = self._build(shape)
            if shape not in self._checked:
                compile_in_parallel(forward.launches, self.device)
            # Capturing runs the pass. Its rows are all padding yet, so that changes nothing.
            self._passes[shape] = forward, self._capture(forward.run)
        return self._passes[shape]

    def _build(self, shape: _Shape) -> ForwardPass:
        if self._rope_tables is None and self.config.positions == "rope":
            self._rope_tables = torch.from_numpy(fused.rope_tables(self.config, self.length)).to(self.device)
        gpu = Gpu.of(self.device)
        if gpu.capability < _OLDEST_CAPABILITY:
            raise NotImplementedError("they need a GPU of compute capability 7.5 or later")
        return ForwardPass(
            gpu, self.model, self.cache, self.history, self._rope_tables, self._samplers, *shape
        )

    def _drop_passes(self) -> None:
        """They hold the cache's addresses."""
        if self._passes and self.device.type == "cuda":
            torch.cuda.synchronize(self.device)  # one of them may still be running
        self._passes, self._rope_tables = {}, None

    def _fetch(self, results: Tensor, count: int) -> Draws:
        """Queue the copy to the host now, before the next step overwrites the results, and wait later."""
        copied = None
        if results.is_cuda:
            results = results.to("cpu", non_blocking=True)
            copied = torch.cuda.Event()
            copied.record()
        else:
            results = results.clone()

        def wait() -> list[Draw]:
            if copied is not None:
                copied.synchronize()
            return [Draw(int(token), logprob) for token, logprob in results.tolist()[:count]]

        return wait

    def _resolve(self, steps: list[Span]) -> list[Span]:
        """The spans with each PENDING token read back, which waits for the device."""
        drawn = self._samplers.last_tokens.tolist()
        return [
            step._replace(tokens=[drawn[step.slot]]) if step.tokens[0] == PENDING else step for step in steps
        ]

    def _step_down(self, error: Exception) -> None:
        cause = str(error).strip().splitlines() or [type(error).__name__]
        logger.warning(f"Using the cuda-graph back end, because the Triton kernels failed: {cause[-1]}")
        self.uses_triton = self.runs_ahead = False
        self.refill_fraction = GraphBackend.refill_fraction
        self._drop_passes()

    # The checks against torch.

    def _check_at_start(self) -> None:
        """Prefill and decode at some depth in the spare slot, and then try each of the sampler's rules."""
        depth = min(_CHECK_DEPTH, self.config.block_size)
        self.reserve(self._rows, max(depth, self.length))
        prefill, decode = _Shape(_MIN_PREFILL_ROWS, decoding=False), _Shape(1, decoding=True)
        compile_in_parallel(self._build(decode).launches + self._build(prefill).launches, self.device)
        tokens = np.random.default_rng(0).integers(self.config.vocab_size, size=depth).tolist()
        slot, last = self._rows, depth - 1
        eager = max(0, last - _MIN_PREFILL_ROWS)
        if eager:
            self.eager_logits([Span(slot, 0, tokens[:eager], 0)])
        if last:
            self._replay_and_check(prefill, [Span(slot, eager, tokens[eager:last], 0)])
        self._samplers.load([(slot, last, Sampler(Sampling(), []))], self.config.vocab_size)
        self._replay_and_check(decode, [Span(slot, last, tokens[last:])])
        self._check_sampler(self._pass(decode)[0], slot, last)
        self._started = True

    def _replay_and_check(self, shape: _Shape, spans: Sequence[Span]) -> Tensor:
        """Compare what a pass caches in the last layer, and its logits, with torch's in fp32.

        Torch goes first, so that the cache ends up with the kernels' own numbers, as after any other pass.
        """
        _, positions, slots = to_device(np.array(_rows(spans)).T.copy(), self.device)

        def cached() -> Tensor:
            return torch.cat([part[slots, :, positions].flatten(1) for part in self.cache[-1]], 1)

        expected_logits = self.eager_logits(spans, torch.float32)
        expected_cache = cached()
        for part in self.cache[-1]:
            part[slots, :, positions] = 0
        if self.history is not None:
            self.history[slots, positions] = 0
        results = self._replay(shape, spans)
        strictness = 10 if self.dtype == torch.float32 else 1
        _compare("keys and values", cached(), expected_cache, _CACHE_TOLERANCE / strictness)
        if len(expected_logits):
            logits = self._pass(shape)[0].buffers["logits"][: len(spans)]
            _compare("logits", logits, expected_logits, _LOGITS_TOLERANCE / strictness)
        self._checked.add(shape)
        return results

    def _check_sampler(self, forward: ForwardPass, slot: int, position: int) -> None:
        """Each of these settings leaves one token, so the device must draw what the host does."""
        vocab = self.config.vocab_size
        logits = np.random.default_rng(0).permutation(np.linspace(-4, 4, vocab, dtype=np.float32))
        copy_into(forward.buffers["logits"], logits[None])
        ranked = np.argsort(-logits).tolist()
        base = Sampling(repetition_penalty=2, temperature=1, seed=0, logprobs=True)
        for sampling in (
            replace(base, temperature=0),
            replace(base, top_k=1),
            replace(base, top_p=0),
            replace(base, min_p=1, temperature=0.01),
        ):
            sampler = Sampler(sampling, ranked[:1])
            if vocab > 1:
                sampler.allowed = np.arange(vocab) != ranked[1]
            self._samplers.load([(slot, position, sampler)], vocab)
            forward.run(forward.launches[-1:])
            [found], expected = self._fetch(forward.results, 1)(), sampler.sample(logits.copy())
            if found.token != expected.token or not abs(found.logprob - expected.logprob) < 1e-2:
                raise KernelMismatch("their sampler differs from the host's")


def _compare(what: str, found: Tensor, expected: Tensor, tolerance: float) -> None:
    errors = (found.float() - expected.float()).var(1, correction=0)
    spreads = expected.float().var(1, correction=0) + 1e-12
    ratios = errors / spreads
    overall, worst = ratios.mean().sqrt(), ratios.max().sqrt()
    if not (overall <= tolerance and worst <= _WORST_ROW_FACTOR * tolerance):  # NaN fails too
        raise KernelMismatch(f"their {what} differ from torch's")


def _all_but_outputs(spans: Sequence[Span]) -> list[Span]:
    return [
        Span(slot, start, tokens[: len(tokens) - outputs], 0)
        for slot, start, tokens, outputs in spans
        if len(tokens) > outputs
    ]


def _rows(spans: Sequence[Span]) -> list[Row]:
    return [
        (token, position, slot)
        for slot, start, tokens, _ in spans
        for position, token in enumerate(tokens, start)
    ]


def _batches(spans: Sequence[Span], size: int) -> Iterator[list[Span]]:
    """Cut and pack spans that have no outputs into batches of at most `size` tokens."""
    batch, room = [], size
    for slot, start, tokens, _ in spans:
        while tokens:
            taken, tokens = tokens[:room], tokens[room:]
            batch.append(Span(slot, start, taken, 0))
            start += len(taken)
            room -= len(taken)
            if not room:
                yield batch
                batch, room = [], size
    if batch:
        yield batch
