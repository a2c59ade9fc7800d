"""A checkpoint's tensors, laid out for the kernels."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from slm_cli.arch.config import ModelConfig
from slm_cli.arch.tensors import count_parameters, count_table_parameters, tensor_table
from slm_cli.decode import fused
from slm_cli.decode.cpu.layout import GROUP, GROUP_BYTES, padded, zeros
from slm_cli.decode.cpu.native import has_wide_vectors, kernel
from slm_cli.decode.cpu.thread_pool import Call, Phase, Program, ThreadPool

CACHED_PARAMETERS = 24_000_000
"""A model with fewer weights fits in the CPU's cache. In bf16, it keeps exact fp32 arithmetic."""

_FORMATS = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
_SLAB = 1 << 19  # weights that a thread converts at a time, few enough to stay in its cache
_RELEASED_SLABS = 64  # a matrix of more slabs gives back its file's pages after each
_SAMPLE, _HEAD_SAMPLE = 64, 512  # rows from which the sizes of a matrix's columns are estimated
_MAX_FACTOR = 8


class ColumnScaling(NamedTuple):
    """int8 rounds `weights * factors - offsets`, and the kernels undo that, so any choice is right.

    As in SmoothQuant, a good one makes each column about as large as the inputs that it meets, once those are
    divided by its factor. The weights themselves say how large the inputs are, so no data is needed.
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


def fits_in_cache(config: ModelConfig) -> bool:
    return count_parameters(config) - count_table_parameters(config) < CACHED_PARAMETERS


def formats_for(config: ModelConfig, int8: bool, dtype: np.dtype) -> tuple[str, str]:
    """The format in which a matrix of this type is read, and the one in which it is then held."""
    stored = _FORMATS.get(dtype.name, "fp32")
    if int8:
        return stored, "int8"
    return stored, "bf12" if stored == "bf16" and has_wide_vectors() and not fits_in_cache(config) else stored


def cache_format_for(formats: set[str]) -> str:
    """The KV cache has integers if all of the matrices do."""
    return "int16" if formats <= {"int8", "bf12"} else "fp32"


class Weights:
    """Matrices in panels, and the other tensors as floats, by name without ".weight". Nothing is shared."""

    def __init__(
        self, config: ModelConfig, tensors: Mapping[str, np.ndarray], int8: bool, pool: ThreadPool
    ) -> None:
        self.matrices: dict[str, Matrix] = {}
        self.vectors: dict[str, np.ndarray] = {}
        self._pool, self._formats = pool, cache(partial(formats_for, config, int8))
        table = tensor_table(config)
        self._count = count_parameters(config)
        self._arena = np.empty(0, np.uint8)
        linears = [
            step for step in (*fused.body(config), fused.head(config)) if isinstance(step, fused.Linear)
        ]
        steps = {step.weight: step for step in linears}
        release_pages = getattr(tensors, "release", lambda name: None)  # a checkpoint can unmap its pages
        # Vectors come first, since the scaling of a matrix depends on the gain of the norm before it.
        for name, spec in sorted(table.items(), key=lambda entry: len(entry[1].shape)):
            tensor, short, release = tensors[name], name.removesuffix(".weight"), partial(release_pages, name)
            if tensor.shape != spec.shape:  # the kernels check no bounds
                raise ValueError(f"{name} has shape {tensor.shape}, not {spec.shape}")
            if spec.role == "gain" and config.norm_offset:
                self.vectors[short] = _vector(tensor.astype(np.float32) + 1)
            elif tensor.ndim == 1 or short == "positions":
                self.vectors[short] = _vector(tensor.ravel())
            else:
                scaling = self._scaling(tensor, steps[short]) if int8 and short in steps else None
                self.matrices[short] = self._pack(tensor, release, len(spec.parts) == 2, scaling)
            release()
        self.cache_format = cache_format_for({matrix.format for matrix in self.matrices.values()})

    def _scaling(self, tensor: np.ndarray, step: fused.Linear) -> ColumnScaling | None:
        if step.source == "hidden":  # the largest (thousands, in SmolLM2) come from the longest rows of `up`
            up = self.matrices[step.weight.replace("down", "up")]
            factors = _relative(up.row_norms[: up.outputs]).clip(1 / 2, _MAX_FACTOR)
            return ColumnScaling(factors, np.zeros_like(factors))
        if not step.norm:
            return None
        is_head = step.target == "logits"
        sample = tensor[:: len(tensor) // (_HEAD_SAMPLE if is_head else _SAMPLE) + 1].astype(np.float32)
        # The largest final activations (hundreds, in GPT-2) meet columns that are nearly constant.
        means = sample.mean(axis=0) if is_head else np.zeros(tensor.shape[1], np.float32)
        sample -= means
        spreads = np.sqrt(np.einsum("ij,ij->j", sample, sample))
        gains = np.abs(self.vectors[step.norm][: len(spreads)])
        factors = np.sqrt(_relative(gains) / _relative(spreads)).clip(1 / 4, _MAX_FACTOR)
        return ColumnScaling(factors, means * factors)

    def _pack(
        self,
        tensor: np.ndarray,
        release: Callable[[], None],
        gated: bool,
        scaling: ColumnScaling | None,
    ) -> Matrix:
        stored, format = self._formats(tensor.dtype)
        tensor = tensor.astype(np.float32, copy=False) if stored == "fp32" else tensor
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

        data = self._allocate(tensor.shape, format)
        if format == "int8":
            shared = _vector(factors), offsets
            rounding = kernel("int8.quantize", stored)
            convert(
                rounding, lambda first: (*shared, data[first:], gated, row_norms[first // rows_per_output :])
            )
        elif format == "bf12":
            convert(kernel("bf12.pack_bf12"), lambda first: (data[first:],))
        else:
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


def _relative(sizes: np.ndarray) -> np.ndarray:
    """Each as a multiple of their mean. Never zero."""
    sizes = sizes + 1e-20
    return sizes / sizes.mean()
