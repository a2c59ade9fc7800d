"""A checkpoint's tensors, laid out for the kernels."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from slm_cli.arch.config import ModelConfig
from slm_cli.arch.tensors import tensor_table
from slm_cli.decode.cpu.layout import GROUP, GROUP_BYTES, padded, zeros
from slm_cli.decode.cpu.native import kernel
from slm_cli.decode.cpu.team import Program, Step, Team

_FORMATS = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
_SLAB = 1 << 19  # weights that are quantised at a time, few enough to stay in the CPU's cache


class Matrix(NamedTuple):
    data: np.ndarray  # bytes, in panels
    format: str
    height: int  # padded
    width: int


class Weights:
    """Matrices in panels, as stored or as int8; the other tensors as floats. Names lack ".weight"."""

    def __init__(
        self, config: ModelConfig, tensors: Mapping[str, np.ndarray], int8: bool, team: Team
    ) -> None:
        self.matrices: dict[str, Matrix] = {}
        self.vectors: dict[str, np.ndarray] = {}
        self.tables: dict[str, np.ndarray] = {}
        table = tensor_table(config)
        self._unplaced = sum(
            padded(spec.shape[0]) * padded(spec.shape[-1]) for spec in table.values() if len(spec.shape) == 2
        )
        self._free = np.empty(0, np.uint8)
        release = getattr(tensors, "release", lambda name: None)
        for name, spec in table.items():
            tensor, short = tensors[name], name.removesuffix(".weight")
            if tensor.shape != spec.shape:  # the kernels check no bounds
                raise ValueError(f"{name} has shape {tensor.shape}, not {spec.shape}")
            if tensor.ndim == 1:
                self.vectors[short] = zeros(padded(len(tensor)))
                self.vectors[short][: len(tensor)] = tensor
            elif spec.role != "embedding":
                self.matrices[short] = self._pack(tensor, int8, team)
            else:
                self.tables[short] = tensor
                if short == "embed" and config.tied:
                    self.matrices["head"] = self._pack(tensor, int8, team)
            release(name)

    def _pack(self, tensor: np.ndarray, int8: bool, team: Team) -> Matrix:
        if tensor.dtype.name not in _FORMATS or not tensor.dtype.isnative or not tensor.flags.aligned:
            tensor = tensor.astype(_FORMATS.get(tensor.dtype.name) and tensor.dtype.name or np.float32)
        stored = _FORMATS[tensor.dtype.name]
        format = "int8" if int8 else stored
        height, width = tensor.shape
        groups = padded(width) // GROUP
        data = self._allocate(padded(height) * padded(width), format).reshape(padded(height), -1)

        def arrange(source: np.ndarray, target: np.ndarray) -> Step:
            steps = (stride // source.itemsize for stride in source.strides)
            return kernel("packing.arrange", stored), source, width, *steps, target

        if not int8:
            team.run(Program([arrange(tensor, data)]), height)
        else:
            rows = min(padded(height), padded(_SLAB * team.size // width + 1))
            slab = zeros(rows * groups * GROUP_BYTES[stored], dtype=np.uint8)
            for first in range(0, height, rows):
                source = tensor[first : first + rows]
                steps = [
                    arrange(source, slab),
                    (kernel("packing.quantize", stored), slab, groups, data[first:]),
                ]
                team.run(Program(steps), len(source))
        return Matrix(data, format, padded(height), width)

    def _allocate(self, count: int, format: str) -> np.ndarray:
        """Matrices follow each other in one allocation, which is large enough to get huge pages."""
        size = count // GROUP * GROUP_BYTES[format]
        if size > len(self._free):
            self._free = zeros(self._unplaced // GROUP * GROUP_BYTES[format], dtype=np.uint8)
        self._unplaced -= count
        data, self._free = self._free[:size], self._free[size:]
        return data
