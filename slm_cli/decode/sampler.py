"""A request's sampling state, and the way from logits in the host's memory to its next token.

The rules themselves are in `cpu.kernels.sampling`, which this module hands one `Job` for each row.
"""

import ctypes
import math
import random
import threading
from array import array
from collections.abc import Callable, Sequence
from functools import cache, cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from slm_cli.decode.cpu.layout import RANDOM_NUMBERS, SAMPLING_BLOCK, Job
from slm_cli.decode.settings import Sampling
from slm_cli.errors import SlmError

if TYPE_CHECKING:
    from slm_cli.decode.cpu.thread_pool import ThreadPool

# Plain integers for the words that are used at every step, since enums are slow.
_TOKEN, _NUMBERS, _NUMBERS_USED, _ALLOWED = map(int, (Job.token, Job.numbers, Job.numbers_used, Job.allowed))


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


class _Job:
    """A `Job` in memory. It lasts as long as its request, so that a step has next to nothing to set up."""

    def __init__(self, wants_score: bool, top_count: int) -> None:
        self.words, self.top_ids = array("q", [0] * len(Job)), array("q", [0] * top_count)
        self.doubles = memoryview(self.words).cast("B").cast("d")
        self.address, self.wants_score = self.words.buffer_info()[0], wants_score
        self.words[Job.wants_score] = wants_score
        self.words[Job.top_ids], self.words[Job.top_count] = self.top_ids.buffer_info()

    def result(self, logits: np.ndarray, row: int) -> Draw:
        token = self.words[_TOKEN]
        if token < 0 or not self.wants_score:
            return Draw(token)
        normaliser = self.doubles[Job.peak] + math.log(self.doubles[Job.denominator])
        best = tuple((id, logits.item(row, id) - normaliser) for id in self.top_ids if id >= 0)
        return Draw(token, logits.item(row, token) - normaliser, best)


class Sampler:
    """The sampling state of one request. Back ends that sample on a device read it too."""

    def __init__(self, sampling: Sampling, prompt_ids: Sequence[int], sample_index: int = 0) -> None:
        self.sampling = sampling
        # Only the seed, the prompt and the sample's number decide the random stream, never the batch.
        key = None if sampling.seed is None else f"{sampling.seed} {sample_index} {list(prompt_ids)}"
        self._random = random.Random(key).random
        self._numbers = array("d")  # taken from the stream; the job counts how many of them are used
        self._numbers_spent = 0  # by tokens that have joined the output
        self.inv_temperature = 1 / min(max(sampling.temperature, 1e-30), 1e30)  # finite in float32
        self.allowed: np.ndarray | None = None  # the mask for the next token: one bool for each id
        self.count = 0  # tokens generated so far
        self._seen = set(prompt_ids) if sampling.repetition_penalty != 1 else None
        self._penalised = array("q", self._seen or ())
        self.needs_host = sampling.adjusts_logits or sampling.top_logprobs > 0  # no device has these rules
        # The logit biases, and then the presence and frequency penalties so far. An id may be in both parts.
        self._biased, self._biases = array("q", sampling.logit_bias), array("d", sampling.logit_bias.values())
        self._penalty_places: dict[int, int] = {}

        self._job = job = _Job(sampling.logprobs, sampling.top_logprobs)
        self._is_job_current = False
        job.words[Job.top_k] = min(sampling.top_k, 2**62)
        job.doubles[Job.penalty] = sampling.repetition_penalty
        job.doubles[Job.inv_temperature] = self.inv_temperature if sampling.temperature else 0
        job.doubles[Job.top_p], job.doubles[Job.min_p] = sampling.top_p, sampling.min_p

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
        words = self._job.words
        if words[_NUMBERS_USED] == len(self._numbers):
            self._take_numbers()
        words[_NUMBERS_USED] += 1
        return self._numbers[words[_NUMBERS_USED] - 1]

    def rewind(self) -> None:
        """Take back the random numbers of a draw that was lost, so that it comes out the same again."""
        self._job.words[_NUMBERS_USED] = self._numbers_spent

    def observe(self, token: int) -> None:
        """Note a token that has joined the output."""
        self._numbers_spent = self._job.words[_NUMBERS_USED]
        self.count += 1
        if self._seen is not None and token not in self._seen:
            self._is_job_current = False
            self._seen.add(token)
            self._penalised.append(token)
        if self.sampling.presence_penalty or self.sampling.frequency_penalty:
            if token not in self._penalty_places:
                self._is_job_current = False
                self._penalty_places[token] = len(self._biased)
                self._biased.append(token)
                self._biases.append(-self.sampling.presence_penalty)
            self._biases[self._penalty_places[token]] -= self.sampling.frequency_penalty

    def sample(self, logits: np.ndarray) -> Draw:
        """The next token, from one row of logits."""
        return sample_logits(logits[None], [self])[0]

    def _take_numbers(self) -> None:
        self._is_job_current = False
        self._numbers.extend([self._random() for _ in range(2 * RANDOM_NUMBERS)])

    def _current_job(self, vocab: int) -> _Job:
        """An array moves when it grows, so the job then needs its new address."""
        job, words = self._job, self._job.words
        if words[_NUMBERS_USED] + RANDOM_NUMBERS > len(self._numbers):
            self._take_numbers()
        if self.allowed is not None:
            self.allowed = np.ascontiguousarray(self.allowed, bool).reshape(vocab)
        words[_ALLOWED] = 0 if self.allowed is None else self.allowed.ctypes.data
        if not self._is_job_current:
            numbers, biased = self._numbers.buffer_info()[0], self._biased.buffer_info()[0]
            places = numbers, *self._penalised.buffer_info(), biased, *self._biases.buffer_info()
            words[_NUMBERS:_ALLOWED] = array("q", places)
            self._is_job_current = True
        return job


def sample_logits(
    logits: np.ndarray, samplers: Sequence[Sampler], pool: "ThreadPool | None" = None, in_place: bool = False
) -> list[Draw]:
    """Draw from each row with its own sampler. `in_place` overwrites a row, to the end of its last block."""
    vocab = logits.shape[1]
    return _run(logits, [sampler._current_job(vocab) for sampler in samplers], pool, in_place)


def score_logits(
    logits: np.ndarray, tokens: Sequence[int], top_logprobs: int = 0, pool: "ThreadPool | None" = None
) -> tuple[list[Draw], list[int]]:
    """Each row's given token with its log-probability and best alternatives, and how many rank before it."""
    jobs = [_Job(True, top_logprobs) for _ in tokens]
    for job, token in zip(jobs, tokens, strict=True):
        if not 0 <= token < logits.shape[1]:  # the kernel checks no bounds
            raise ValueError(f"tokens must lie in 0..{logits.shape[1] - 1}")
        job.words[Job.token], job.words[Job.is_given] = token, True
    return _run(logits, jobs, pool, False), [job.words[Job.rank] for job in jobs]


def _run(logits: np.ndarray, jobs: Sequence[_Job], pool: "ThreadPool | None", in_place: bool) -> list[Draw]:
    """A pool's threads share the rows."""
    rows, vocab = logits.shape
    if rows != len(jobs):
        raise ValueError(f"{rows} rows of logits cannot serve {len(jobs)} requests")
    if not rows:
        return []
    if logits.dtype != np.float32 or logits.strides[1] != 4:
        logits = np.ascontiguousarray(logits, np.float32)
    threads = pool.size if pool and rows > 1 else 1
    scratch = _scratch(threading.get_ident(), threads, vocab)
    table = array("q", [job.address for job in jobs])
    arguments = (
        scratch.buffer_info()[0], len(scratch) // threads, logits.ctypes.data, logits.strides[0] // 4, vocab,
        in_place, table.buffer_info()[0],
    )  # fmt: skip
    address, call = _kernel()
    if pool and threads > 1:
        pool.call(rows, address, *arguments)
    else:
        call(0, 1, rows, *arguments)
    return [job.result(logits, row) for row, job in enumerate(jobs)]


@lru_cache(maxsize=4)
def _scratch(caller: int, threads: int, vocab: int) -> "array[float]":
    """For each thread: a row's scores and weights in whole blocks, and each block's peak and sum."""
    return array("f", bytes(4 * threads * math.ceil(vocab / SAMPLING_BLOCK) * 2 * (SAMPLING_BLOCK + 1)))


@cache
def _kernel() -> tuple[int, Callable[..., None]]:
    from slm_cli.decode.cpu.native import kernel  # a GPU that does its own sampling never loads LLVM

    address = kernel("sampling.sample")
    return address, ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 10)(address)
