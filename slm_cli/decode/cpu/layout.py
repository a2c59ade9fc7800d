"""What the kernels and the Python that drives them agree on about memory."""

from enum import IntEnum

import numpy as np
from numpy.typing import DTypeLike

GROUP = 64
"""Widths are padded to whole groups. One int8 scale covers a group, as does one block of the cache."""

MAX_TILE = 12
"""The most rows that any CPU multiplies in one pass over the weights."""

STEP_WORDS = 24
"""A step of a program is a kernel's address and its arguments, padded to this many 64-bit words."""

LINE_WORDS = 16
"""Counters that different threads write lie this many words apart, on cache lines of their own."""

GROUP_BYTES = {"fp32": 4 * GROUP, "bf16": 2 * GROUP, "fp16": 2 * GROUP, "int8": GROUP + 2}
"""The size of one group of weights in each format. An int8 group has a bf16 scale."""


class RowOp(IntEnum):
    """What may be done to a row on its way into a matrix, under the names that configs use."""

    none = 0
    rms = 1
    layer = 2
    relu2 = 3
    swiglu = 4
    gelu = 5
    gelu_tanh = 6


def padded(size: int) -> int:
    return -(-size // GROUP) * GROUP


def zeros(*shape: int, dtype: DTypeLike = np.float32) -> np.ndarray:
    """An array that starts on a cache line, and takes up memory only where it is used."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 127, np.uint8)
    start = -memory.ctypes.data % 128
    return memory[start : start + size].view(dtype).reshape(shape)
