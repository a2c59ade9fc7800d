"""A request's sampling state, and the way from logits in the host's memory to its next token.

The rules themselves are in `cpu.kernels.sampling`, which this module hands one `Job` for each row.
"""

import ctypes
import math
import random
import struct
from array import array
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from slm_cli.decode.cpu.layout import RANDOM_NUMBERS, SAMPLING_BLOCK, Job
from slm_cli.decode.settings import Sampling
from slm_cli.errors import SlmError

if TYPE_CHECKING:
    from slm_cli.decode.cpu.thread_pool import ThreadPool

_JOB = struct.Struct(f"{Job.penalty}q{Job.rank - Job.penalty}d{len(Job) - Job.rank}q")
_DRAW = -1  # in place of a job's token
_NO_RULES = (0,) * (Job.peak - Job.numbers)
_NO_RESULTS = (0,) * (len(Job) - Job.peak)


class BrokenLogits(SlmError):
    def __init__(self) -> None:
        super().__init__(
            "The model's output is NaN or infinite. `slm inspect-ckpt CKPT --verify` names damaged tensors."
        )


TopLogprobs = Sequence[tuple[int, float]]
"""The likeliest ids at one place, with their log-probabilities, best first."""


class Draw(NamedTuple):
    token: int
    logprob: float = math.nan  # before the penalty, temperature and filters; only if it was asked for
    top_logprobs: TopLogprobs = ()


BROKEN = Draw(-1)
"""What is drawn from logits that are NaN or infinite. It fails one request, and not its whole batch."""


class Sampler:
    """The sampling state of one request. Back ends that sample on a device read it too."""

    def __init__(self, sampling: Sampling, prompt_ids: Sequence[int], sample_index: int = 0) -> None:
        self.sampling = sampling
        # Only the seed, the prompt and the sample's number decide the random stream, never the batch.
        key = None if sampling.seed is None else f"{sampling.seed} {sample_index} {list(prompt_ids)}"
        self._random = random.Random(key).random
        self._numbers = array("d")  # taken from the stream since the last token joined the output
        self._used = 0
        self.inv_temperature = 1 / min(max(sampling.temperature, 1e-30), 1e30)  # finite in float32
        self.allowed: np.ndarray | None = None  # the mask for the next token: one bool for each id
        self.count = 0  # tokens generated so far
        self._seen = set(prompt_ids) if sampling.repetition_penalty != 1 else None
        self._penalised = array("q", self._seen or ())
        self.needs_host = sampling.adjusts_logits or sampling.top_logprobs > 0  # no device has these rules
        # The logit biases, and then the presence and frequency penalties so far. An id may be in both parts.
        self._biased, self._biases = array("q", sampling.logit_bias), array("d", sampling.logit_bias.values())
        self._penalty_places: dict[int, int] = {}

    @property
    def penalised(self) -> np.ndarray:
        """The ids that the repetition penalty applies to."""
        return np.array(self._penalised, np.int64)

    @cached_property
    def device_seed(self) -> int:
        """For a back end that makes its random numbers on the device, instead of calling `uniform`."""
        return int(self.uniform() * 2**48)

    def uniform(self) -> float:
        """The next random number in [0, 1)."""
        self._take_numbers(1)
        self._used += 1
        return self._numbers[self._used - 1]

    def rewind(self) -> None:
        """Take back the random numbers of a draw that was lost, so that it comes out the same again."""
        self._used = 0

    def observe(self, token: int) -> None:
        """Note a token that has joined the output."""
        del self._numbers[: self._used]
        self._used = 0
        self.count += 1
        if self._seen is not None and token not in self._seen:
            self._seen.add(token)
            self._penalised.append(token)
        if self.sampling.presence_penalty or self.sampling.frequency_penalty:
            if token not in self._penalty_places:
                self._penalty_places[token] = len(self._biased)
                self._biased.append(token)
                self._biases.append(-self.sampling.presence_penalty)
            self._biases[self._penalty_places[token]] -= self.sampling.frequency_penalty

    def sample(self, logits: np.ndarray) -> Draw:
        """The next token, from one row of logits."""
        return sample_logits(logits[None], [self])[0]

    def _take_numbers(self, unused: int) -> None:
        while len(self._numbers) < self._used + unused:
            self._numbers.append(self._random())

    def _rules(self, vocab: int) -> tuple[float, ...]:
        """The words of a job from `numbers` to `min_p`."""
        sampling, mask = self.sampling, 0
        if sampling.temperature:
            self._take_numbers(RANDOM_NUMBERS)
        if self.allowed is not None:
            self.allowed = np.ascontiguousarray(self.allowed, bool).reshape(vocab)
            mask = self.allowed.ctypes.data
        return (
            self._numbers.buffer_info()[0] + self._numbers.itemsize * self._used,
            *self._penalised.buffer_info(),
            self._biased.buffer_info()[0],
            *self._biases.buffer_info(),
            mask,
            min(sampling.top_k, vocab),
            sampling.repetition_penalty,
            self.inv_temperature if sampling.temperature else 0,
            sampling.top_p,
            sampling.min_p,
        )


def sample_logits(
    logits: np.ndarray, samplers: Sequence[Sampler], pool: "ThreadPool | None" = None
) -> list[Draw]:
    """Draw from each row with its own sampler."""
    requests = [
        _Request(_DRAW, each.sampling.logprobs, each.sampling.top_logprobs, each._rules(logits.shape[1]))
        for each in samplers
    ]
    draws, jobs = _run(logits, requests, pool)
    for sampler, job in zip(samplers, jobs, strict=True):
        sampler._used += job[Job.numbers_used]
    return draws


def score_logits(
    logits: np.ndarray, tokens: Sequence[int], top_logprobs: int = 0, pool: "ThreadPool | None" = None
) -> tuple[list[Draw], list[int]]:
    """Each row's given token with its log-probability and best alternatives, and how many rank before it."""
    if len(tokens) and not 0 <= min(tokens) <= max(tokens) < logits.shape[1]:  # the kernel checks no bounds
        raise ValueError(f"tokens must lie in 0..{logits.shape[1] - 1}")
    draws, jobs = _run(logits, [_Request(token, True, top_logprobs, _NO_RULES) for token in tokens], pool)
    return draws, [job[Job.rank] for job in jobs]


class _Request(NamedTuple):
    token: int
    wants_score: bool
    top_count: int
    rules: tuple[float, ...]


def _run(
    logits: np.ndarray, requests: Sequence[_Request], pool: "ThreadPool | None"
) -> tuple[list[Draw], list[tuple[int, ...]]]:
    """Returns the draws, and the jobs with their results. A pool's threads share the rows."""
    if not requests:
        return [], []
    if logits.dtype != np.float32 or logits.strides[1] != logits.itemsize:
        logits = np.ascontiguousarray(logits, np.float32)
    (rows, vocab), first_row = logits.shape, logits.ctypes.data
    table = array("q", bytes(rows * _JOB.size))
    tops: dict[int, array[int]] = {}
    for row, (token, wants_score, top_count, rules) in zip(range(rows), requests, strict=True):
        top = 0, 0
        if top_count:
            tops[row] = array("q", [0] * min(top_count, vocab))
            top = tops[row].buffer_info()
        start = first_row + row * logits.strides[0]
        _JOB.pack_into(table, row * _JOB.size, start, vocab, token, wants_score, *top, *rules, *_NO_RESULTS)

    threads = pool.size if pool and rows > 1 else 1
    stride = 2 * (vocab + 2 * SAMPLING_BLOCK + vocab // SAMPLING_BLOCK)  # scores and weights, peaks and sums
    scratch = np.empty(threads * stride, np.float32)
    address, call = _kernel()
    if pool and threads > 1:
        pool.call(rows, address, scratch.ctypes.data, stride, table.buffer_info()[0])
    else:
        call(0, 1, rows, scratch.ctypes.data, stride, table.buffer_info()[0])

    draws, jobs = [], list(_JOB.iter_unpack(table))
    for row, job in enumerate(jobs):
        token = job[Job.token]
        if token < 0 or not job[Job.wants_score]:
            draws.append(Draw(token))
            continue
        normaliser = job[Job.peak] + math.log(job[Job.denominator])
        best = tuple((id, float(logits[row, id]) - normaliser) for id in tops.get(row, ()))
        draws.append(Draw(token, float(logits[row, token]) - normaliser, best))
    return draws, jobs


@cache
def _kernel() -> tuple[int, Callable[..., None]]:
    from slm_cli.decode.cpu.native import kernel  # a GPU that does its own sampling never loads LLVM

    address = kernel("sampling.sample")
    return address, ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)(address)
