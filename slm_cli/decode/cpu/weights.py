"""A checkpoint's tensors, laid out for the kernels."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from slm_cli.arch.config import ModelConfig
from slm_cli.arch.tensors import count_parameters, tensor_table
from slm_cli.decode.cpu.layout import GROUP, GROUP_BYTES, padded, zeros
from slm_cli.decode.cpu.native import has_wide_vectors, kernel
from slm_cli.decode.cpu.team import Call, Program, Step, Team

SQUEEZE_FROM = 24_000_000
"""bf16 models with fewer weights fit in the CPU's cache, where expanding bf12 only costs time."""

_FORMATS = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
_SLAB = 1 << 19  # weights that a thread converts at a time, few enough to stay in its cache


class Balance(NamedTuple):
    """int8 rounds `weights * factors - centre`, and the kernels undo that, so any choice is right.

    A good one magnifies the columns that meet large inputs, since their rounding costs the most.
    """

    factors: np.ndarray
    centre: np.ndarray


class Matrix(NamedTuple):
    data: np.ndarray  # bytes, in panels
    format: str
    outputs: int  # half of the rows if they are gates and values
    width: int
    # For int8 only: 1 / factors, the centre, and the length of each output's weights.
    shrink: np.ndarray
    centre: np.ndarray
    lengths: np.ndarray


class Weights:
    """Matrices in panels, and the other tensors as floats, by name without ".weight". Nothing is shared."""

    def __init__(
        self, config: ModelConfig, tensors: Mapping[str, np.ndarray], int8: bool, team: Team
    ) -> None:
        self.matrices: dict[str, Matrix] = {}
        self.vectors: dict[str, np.ndarray] = {}
        self._int8, self._team = int8, team
        table = tensor_table(config)
        self._count = count_parameters(config)
        self._squeeze = self._count >= SQUEEZE_FROM and has_wide_vectors()
        self._free = np.empty(0, np.uint8)
        head = "embed" if config.tied else "head"
        for name, spec in table.items():
            tensor, short = tensors[name], name.removesuffix(".weight")
            if tensor.shape != spec.shape:  # the kernels check no bounds
                raise ValueError(f"{name} has shape {tensor.shape}, not {spec.shape}")
            if tensor.ndim == 1 or short == "positions":
                self.vectors[short] = _vector(tensor.ravel())
            elif short == head and int8:
                self.matrices[short] = self._pack(tensor, balance=_balance_head(tensor))
            elif short.endswith("ffn.down") and int8:
                up = self.matrices[short.replace("down", "up")]
                self.matrices[short] = self._pack(tensor, balance=_balance_after(up))
            else:
                self.matrices[short] = self._pack(tensor, gated=len(spec.parts) == 2)
            if release := getattr(tensors, "release", None):  # a checkpoint can give back its mapped pages
                release(name)
        self.matrices["head"] = self.matrices[head]

    def _pack(self, tensor: np.ndarray, gated: bool = False, balance: Balance | None = None) -> Matrix:
        name = tensor.dtype.name if tensor.dtype.name in _FORMATS else "float32"
        tensor, stored = tensor.astype(name, copy=False), _FORMATS[name]
        height, width = tensor.shape
        factors, centre = balance or (np.ones(width), np.zeros(width))
        shrink, centre, lengths = _vector(1 / factors), _vector(centre), zeros(padded(height))
        groups, outputs = padded(width) // GROUP, height >> gated
        strides = [stride // tensor.itemsize for stride in tensor.strides]

        def arrange(first: int, target: np.ndarray) -> Call:
            source = tensor[first >> gated :]
            return kernel("packing.arrange", stored), source, width, *strides, outputs * gated, target

        def convert(address: int, arguments: Callable[[int], Call]) -> None:
            """Arrange a slab of rows at a time, and run a kernel on it. `arguments` gets its first row."""
            rows = min(padded(height), padded(_SLAB // width + 1) * self._team.size)
            slab = zeros(rows * groups * GROUP_BYTES[stored], dtype=np.uint8)
            for first in range(0, height, rows):
                step = Step(arrange(first, slab), (address, slab, groups, *arguments(first)))
                self._team.run(Program([step]), min(rows, height - first))

        format = "int8" if self._int8 else "bf12" if stored == "bf16" and self._squeeze else stored
        data, failed = self._room(tensor.shape, format), np.zeros(1, np.int64)
        if format == "int8":
            shared = _vector(factors), centre
            rounding = kernel("packing.quantize", stored)
            convert(rounding, lambda first: (*shared, data[first:], gated, lengths[first >> gated :]))
        elif format == "bf12":
            convert(kernel("squeeze.squeeze"), lambda first: (data[first:], failed))
        if failed:
            data[:] = 0
            format, data = stored, self._room(tensor.shape, stored)
        if format == stored:
            self._team.run(Program([Step(arrange(0, data))]), height)
        self._free = self._free[data.size :]
        return Matrix(data, format, outputs, width, shrink, centre, lengths)

    def _room(self, shape: tuple[int, ...], format: str) -> np.ndarray:
        """Zeros for the next matrix, as bytes by row. One allocation holds many, so it gets huge pages."""
        height, row_bytes = padded(shape[0]), padded(shape[1]) // GROUP * GROUP_BYTES[format]
        if height * row_bytes > len(self._free):
            self._free = zeros(
                max(height * row_bytes, self._count // GROUP * GROUP_BYTES[format]), dtype=np.uint8
            )
        return self._free[: height * row_bytes].reshape(height, row_bytes)


def _vector(values: np.ndarray) -> np.ndarray:
    """Floats followed by zeros, because kernels read whole vectors."""
    vector = zeros(len(values) + GROUP)
    vector[: len(values)] = values
    return vector


def _balance_head(head: np.ndarray) -> Balance:
    """The largest final activations (hundreds, in GPT-2) meet columns that are nearly constant."""
    sample = head[:: len(head) // 512 + 1].astype(np.float32)
    spread = sample.std(axis=0) + 1e-20
    factors = np.clip(spread.mean() / spread, 1 / 4, 8)
    return Balance(factors, sample.mean(axis=0) * factors)


def _balance_after(up: Matrix) -> Balance:
    """The largest hidden activations (thousands, in SmolLM2) come from the longest rows before them."""
    lengths = up.lengths[: up.outputs] + 1e-20
    return Balance(np.clip(lengths / lengths.mean(), 1 / 2, 8), np.zeros_like(lengths))
