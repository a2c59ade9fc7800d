"""What the kernels and the Python that drives them agree on about memory."""

import math
from enum import IntEnum

import numpy as np
from numpy.typing import DTypeLike

GROUP = 64
"""Widths are padded to whole groups. One scale covers a group, as does one block of the cache."""

MAX_TILE = 12
"""The most rows that any CPU multiplies in one pass over the weights."""

THREAD_ROWS = 96
"""The most rows in a pass for each thread. They stay in its cache, and Ctrl-C is seen between passes."""

CALL_WORDS = 20
"""A call is a kernel's address and its arguments, padded to this many 64-bit words."""

PHASE_WORDS = 2 * CALL_WORDS + 2
"""A phase of a program is two calls, and the address and size of the weights that will be read next."""

LINE_WORDS = 16
"""Counters that different threads write lie this many words apart, on cache lines of their own."""

GROUP_BYTES = {
    "fp32": 4 * GROUP,
    "bf16": 2 * GROUP,
    "fp16": 2 * GROUP,
    "int16": 2 * GROUP + 4,
    "bf12": 3 * GROUP // 2 + 2,
    "int8": GROUP + 2,
}
"""The size of one group of weights in each format. The last three have a scale."""

INPUT_FORMATS = {"int16": "int16", "bf12": "int16", "int8": "int8"} | dict.fromkeys(
    ("fp32", "bf16", "fp16"), "fp32"
)
"""What each format of weights is multiplied by."""

INPUT_BYTES = {"fp32": 4 * GROUP, "int16": 2 * GROUP + 4, "int8": GROUP + 20}
"""The size of one group of inputs. `kernels.inputs` says what follows the integers."""


# What a linear layer fuses before and after its matrix product, under the names that configs use.
NormKind = IntEnum("NormKind", "none rms layer")
Epilogue = IntEnum("Epilogue", "none residual relu2 swiglu geglu gelu gelu_tanh")

SAMPLING_BLOCK = 256
"""Tokens in one block of the sampler's two-level search."""

RANDOM_NUMBERS = 64
"""The most that one draw uses. Each rejection drops half of what is left, on average, so a few are enough."""

ROUNDING = 1e-6
"""A mass this close to top-p has reached it."""

Job = IntEnum(
    "Job",
    "token is_given wants_score top_ids top_count rank "  # unless it is given, the token is drawn
    "numbers_used numbers penalised penalised_count biased biases biased_count allowed top_k "
    "penalty inv_temperature top_p min_p peak denominator",  # doubles; an inverse temperature of 0 is greedy
    start=0,
)
"""The 64-bit words that tell the sampler what to do with a row of logits, and get its results.

Arrays are given by their addresses.
"""


def padded(size: int) -> int:
    return math.ceil(size / GROUP) * GROUP


def zeros(*shape: int, dtype: DTypeLike = np.float32) -> np.ndarray:
    """An array that starts on a cache line, and takes up memory only where it is used."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 127, np.uint8)
    start = -memory.ctypes.data % 128
    return memory[start : start + size].view(dtype).reshape(shape)
