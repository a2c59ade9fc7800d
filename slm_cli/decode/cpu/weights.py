"""A checkpoint's tensors, laid out for the kernels."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from slm_cli.arch.config import ModelConfig
from slm_cli.arch.tensors import count_parameters, count_table_parameters, tensor_table
from slm_cli.decode.cpu.layout import GROUP, GROUP_BYTES, padded, zeros
from slm_cli.decode.cpu.native import has_wide_vectors, kernel
from slm_cli.decode.cpu.thread_pool import Call, Phase, Program, ThreadPool

BF12_MIN_PARAMETERS = 24_000_000
"""bf16 models with fewer weights fit in the CPU's cache, where unpacking bf12 only costs time."""

_FORMATS = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
_SLAB = 1 << 19  # weights that a thread converts at a time, few enough to stay in its cache
_RELEASED_SLABS = 64  # a matrix of more slabs gives back its file's pages after each


class ColumnScaling(NamedTuple):
    """int8 rounds `weights * factors - offsets`, and the kernels undo that, so any choice is right.

    As in activation-aware quantisation (AWQ), a good one magnifies the columns that meet large inputs,
    since their rounding costs the most. The weights themselves say which those are, so no data is needed.
    """

    factors: np.ndarray
    offsets: np.ndarray


class Matrix(NamedTuple):
    data: np.ndarray  # bytes, in panels
    format: str
    outputs: int  # half of the rows if they are gates and values
    width: int
    # For int8 only: the inverse of the `ColumnScaling`, and the norm of each output's weights.
    inv_factors: np.ndarray
    offsets: np.ndarray
    row_norms: np.ndarray


class Weights:
    """Matrices in panels, and the other tensors as floats, by name without ".weight". Nothing is shared."""

    def __init__(
        self, config: ModelConfig, tensors: Mapping[str, np.ndarray], int8: bool, pool: ThreadPool
    ) -> None:
        self.matrices: dict[str, Matrix] = {}
        self.vectors: dict[str, np.ndarray] = {}
        self._int8, self._pool = int8, pool
        table = tensor_table(config)
        self._count = count_parameters(config)
        read_per_token = self._count - count_table_parameters(config)
        self._use_bf12 = read_per_token >= BF12_MIN_PARAMETERS and has_wide_vectors()
        self._arena = np.empty(0, np.uint8)
        head = "embed" if config.tied else "head"
        release_pages = getattr(tensors, "release", lambda name: None)  # a checkpoint can unmap its pages
        for name, spec in table.items():
            tensor, short, release = tensors[name], name.removesuffix(".weight"), partial(release_pages, name)
            if tensor.shape != spec.shape:  # the kernels check no bounds
                raise ValueError(f"{name} has shape {tensor.shape}, not {spec.shape}")
            if spec.role == "gain" and config.norm_offset:
                self.vectors[short] = _vector(tensor.astype(np.float32) + 1)
            elif tensor.ndim == 1 or short == "positions":
                self.vectors[short] = _vector(tensor.ravel())
            elif short == head and int8:
                self.matrices[short] = self._pack(tensor, release, scaling=_scaling_for_head(tensor))
            elif short.endswith("ffn.down") and int8:
                up = self.matrices[short.replace("down", "up")]
                self.matrices[short] = self._pack(tensor, release, scaling=_scaling_for_down(up))
            else:
                self.matrices[short] = self._pack(tensor, release, gated=len(spec.parts) == 2)
            release()

    def _pack(
        self,
        tensor: np.ndarray,
        release: Callable[[], None],
        gated: bool = False,
        scaling: ColumnScaling | None = None,
    ) -> Matrix:
        name = tensor.dtype.name if tensor.dtype.name in _FORMATS else "float32"
        tensor, stored = tensor.astype(name, copy=False), _FORMATS[name]
        height, width = tensor.shape
        factors, offsets = scaling or (np.ones(width), np.zeros(width))
        inv_factors, offsets, row_norms = _vector(1 / factors), _vector(offsets), zeros(padded(height))
        groups = padded(width) // GROUP
        rows_per_output = 2 if gated else 1
        outputs = height // rows_per_output
        strides = [stride // tensor.itemsize for stride in tensor.strides]

        def to_panels(first: int, target: np.ndarray) -> Call:
            source = tensor[first // rows_per_output :]
            gates = outputs if gated else 0
            return kernel("packing.to_panels", stored), source, width, *strides, gates, target

        def convert(address: int, arguments: Callable[[int], Call]) -> None:
            """Put a slab of rows at a time into panels, and run a kernel on it, given its first row."""
            rows = min(padded(height), padded(_SLAB // width + 1) * self._pool.size)
            slab = zeros(rows * groups * GROUP_BYTES[stored], dtype=np.uint8)
            for first in range(0, height, rows):
                phase = Phase(to_panels(first, slab), (address, slab, groups, *arguments(first)))
                self._pool.run(Program([phase]), min(rows, height - first))
                if height > _RELEASED_SLABS * rows:  # an embedding can be most of its model
                    release()

        format = "int8" if self._int8 else "bf12" if stored == "bf16" and self._use_bf12 else stored
        data, failed = self._allocate(tensor.shape, format), np.zeros(1, np.int64)
        if format == "int8":
            shared = _vector(factors), offsets
            rounding = kernel("packing.quantize", stored)
            convert(
                rounding, lambda first: (*shared, data[first:], gated, row_norms[first // rows_per_output :])
            )
        elif format == "bf12":
            convert(kernel("bf12.pack_bf12"), lambda first: (data[first:], failed))
        if failed:  # too many outliers for bf12
            data[:] = 0
            format, data = stored, self._allocate(tensor.shape, stored)
        if format == stored:
            self._pool.run(Program([Phase(to_panels(0, data))]), height)
        self._arena = self._arena[data.size :]
        return Matrix(data, format, outputs, width, inv_factors, offsets, row_norms)

    def _allocate(self, shape: tuple[int, ...], format: str) -> np.ndarray:
        """Zeros for the next matrix, as bytes by row. One arena holds many, so that it gets huge pages."""
        height, row_bytes = padded(shape[0]), padded(shape[1]) // GROUP * GROUP_BYTES[format]
        if height * row_bytes > len(self._arena):
            self._arena = zeros(
                max(height * row_bytes, self._count // GROUP * GROUP_BYTES[format]), dtype=np.uint8
            )
        return self._arena[: height * row_bytes].reshape(height, row_bytes)


def _vector(values: np.ndarray) -> np.ndarray:
    """Floats followed by zeros, because kernels read whole vectors."""
    vector = zeros(len(values) + GROUP)
    vector[: len(values)] = values
    return vector


def _scaling_for_head(head: np.ndarray) -> ColumnScaling:
    """The largest final activations (hundreds, in GPT-2) meet columns that are nearly constant."""
    sample = head[:: len(head) // 512 + 1].astype(np.float32)
    spread = sample.std(axis=0) + 1e-20
    factors = np.clip(spread.mean() / spread, 1 / 4, 8)
    return ColumnScaling(factors, sample.mean(axis=0) * factors)


def _scaling_for_down(up: Matrix) -> ColumnScaling:
    """The largest hidden activations (thousands, in SmolLM2) come from the rows of `up` with most norm."""
    row_norms = up.row_norms[: up.outputs] + 1e-20
    return ColumnScaling(np.clip(row_norms / row_norms.mean(), 1 / 2, 8), np.zeros_like(row_norms))
