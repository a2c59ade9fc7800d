"""An opened checkpoint, and its tensors through a layout in both directions: fuse, transpose, permute."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from slm_cli.arch.attention import attention_scale
from slm_cli.arch.config import ModelConfig
from slm_cli.arch.tensors import MATRIX_ROLES, TensorSpec, count_parameters, tensor_table
from slm_cli.checkpoint.containers.arrays import (
    FLOATS,
    LazyTensor,
    cast,
    contiguous,
    is_finite,
    is_float,
    release,
)
from slm_cli.checkpoint.errors import NoTokenizer
from slm_cli.checkpoint.families.base import Family, Layout, Tensors, TheirConfig
from slm_cli.errors import SlmError, listed
from slm_cli.numbers import short_count
from slm_cli.text.tokenizer import Tokenizer

MAX_PARAMETERS = 20_000_000_000


@dataclass(frozen=True)
class Checkpoint:
    """A model from any file: `config`, `weights` and `tokenizer`."""

    source: str  # as messages name it
    family: Family
    config: ModelConfig
    tensors: Tensors  # as stored, under the family's names
    step: int | None
    info: dict[str, Any]  # train_loss, val_loss and, from our own runs, more
    state: Tensors = field(default_factory=dict)  # what one of our runs needs to resume
    embedded_tokenizer: Tokenizer | None = None
    find_tokenizer: Callable[[], Tokenizer] | None = None  # also heeds --tokenizer and the files nearby
    their_config: TheirConfig = field(default_factory=dict)  # of another program's file, if it has one
    prefix: str = ""  # what the model was called inside a larger module

    @cached_property
    def weights(self) -> "Weights":
        """Under the names of `arch.tensors`. Asking for one that holds NaN or Inf raises."""
        check_tensors(self.source, self.family, self.config, self.tensors)
        return Weights(self.source, self.family.layout, self.config, self.tensors)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """Loaded at first use, since counting parameters needs none."""
        tokenizer = self.find_tokenizer() if self.find_tokenizer else self.embedded_tokenizer
        if tokenizer is None:
            raise NoTokenizer(f"{self.source} holds no tokenizer. Add one with `slm convert --tokenizer`.")
        return tokenizer


@dataclass(frozen=True)
class Part:
    """One of their tensors, as some rows of one of ours."""

    name: str
    rows: slice
    shape: tuple[int, ...]  # as they store it
    transposed: bool
    grid: tuple[int, int, int] | None = None  # if its rows are in another order: see `_transpose_rows`
    includes_offset: bool = False  # it is a norm's gain, and holds 1 + ours

    def to_ours(self, array: np.ndarray) -> np.ndarray:
        array = array.T if self.transposed else array
        if self.includes_offset:
            array = array - array.dtype.type(1)
        return _transpose_rows(array, *self.grid) if self.grid else array

    def to_theirs(self, array: np.ndarray) -> np.ndarray:
        if self.grid:
            outer, inner, run = self.grid
            array = _transpose_rows(array, inner, outer, run)
        if self.includes_offset:
            array = array.astype(np.float32) + 1
        return array.T if self.transposed else array


def _transpose_rows(array: np.ndarray, outer: int, inner: int, run: int) -> np.ndarray:
    """Take the rows as [outer, inner] grids whose cells are runs of `run` rows, and transpose each grid."""
    grids = array.reshape(-1, outer, inner, run, *array.shape[1:])
    return grids.swapaxes(1, 2).reshape(array.shape)


def parts_by_tensor(layout: Layout, config: ModelConfig) -> dict[str, list[Part]]:
    """An empty list means that the layout has no place for that tensor."""
    return {name: _parts(layout, config, name, spec) for name, spec in tensor_table(config).items()}


def _parts(layout: Layout, config: ModelConfig, ours: str, spec: TensorSpec) -> list[Part]:
    names = layout.names(ours)
    row_counts = spec.parts if len(names) > 1 else spec.shape[:1]
    if len(names) != len(row_counts):
        return []
    transposed = layout.transposed and spec.role in MATRIX_ROLES
    includes_offset = layout.gains_include_offset and config.norm_offset and spec.role == "gain"
    parts, start = [], 0
    for index, (name, rows) in enumerate(zip(names, row_counts, strict=True)):
        shape = (rows, *spec.shape[1:])
        shape = shape[::-1] if transposed else shape
        grid = None
        if ".qkv." in ours and layout.qkv_by_head:
            grid = config.n_head, 3, config.head_dim
        elif ".qkv." in ours and layout.interleaved_rope and index < 2:  # the queries and the keys
            grid = config.head_dim // 2, 2, 1
        parts.append(Part(name, slice(start, start + rows), shape, transposed, grid, includes_offset))
        start += rows
    return parts


def check_size(source: str, config: ModelConfig) -> None:
    if (count := count_parameters(config)) > MAX_PARAMETERS:
        raise SlmError(
            f"{source} describes {count:,} parameters; slm's limit is {short_count(MAX_PARAMETERS)}. "
            "Check its config, or use a smaller model."
        )


def check_tensors(source: str, family: Family, config: ModelConfig, tensors: Tensors) -> None:
    """Loading is strict: no tensor is missing, left over or misshapen."""
    check_size(source, config)
    shapes: dict[str, tuple[int, ...]] = {}
    for ours, parts in parts_by_tensor(family.layout, config).items():
        if not parts:
            raise SlmError(f"A {family.name} model has no place for {ours} with these settings. Check --set.")
        shapes |= {part.name: part.shape for part in parts}
    present = [(name, tensors[name]) for name in shapes if name in tensors]
    faults = {
        "missing": [name for name in shapes if name not in tensors],
        "unexpected": [name for name in tensors if name not in shapes],
        "wrong shape": [
            f"{name} is {list(array.shape)} instead of {list(shapes[name])}"
            for name, array in present
            if array.shape != shapes[name]
        ],
        "quantised or not floating-point": [
            f"{name} ({array.dtype})"
            for name, array in present
            if not is_float(array.dtype) or array.itemsize < 2
        ],
    }
    if found := [f"{kind}: {listed(names)}" for kind, names in faults.items() if names]:
        raise SlmError(
            f"The tensors of {source} are not those of its {family.name} config ({'; '.join(found)}). "
            "Use a complete checkpoint, or correct the config with --set model.KEY=VALUE."
        )


class Weights(Mapping[str, np.ndarray]):
    """Stored tensors under our names, as views (perhaps unaligned) where possible. Each must be finite."""

    def __init__(self, source: str, layout: Layout, config: ModelConfig, tensors: Tensors) -> None:
        self.config, self._source, self._tensors = config, source, tensors
        self._parts = parts_by_tensor(layout, config)
        self._known_finite: set[str] = set()

    def dtype(self, name: str) -> np.dtype:
        """As stored, or fp32 if it is stored as fp64 or its parts disagree."""
        first, *others = {self._tensors[part.name].dtype for part in self._parts[name]}
        return first if first.name in FLOATS.values() and not others else np.dtype("float32")

    def __getitem__(self, name: str) -> np.ndarray:
        dtype = self.dtype(name)
        arrays = [part.to_ours(self._checked(part.name, dtype)) for part in self._parts[name]]
        if len(arrays) == 1:
            return arrays[0]
        fused = np.concatenate(arrays)
        self.release(name)
        return fused

    def release(self, name: str) -> None:
        """Give back the file's pages of a tensor that has been copied. Its arrays stay readable."""
        for part in self._parts[name]:
            release(self._tensors[part.name])

    def _checked(self, stored: str, dtype: np.dtype) -> np.ndarray:
        array = np.asarray(self._tensors[stored])  # a quantised tensor is expanded only now
        if stored not in self._known_finite and not is_finite(array):
            raise SlmError(
                f"{self._source}: tensor {stored} holds NaN or Inf. Use an earlier checkpoint; "
                "`slm inspect-ckpt --verify` lists every such tensor."
            )
        self._known_finite.add(stored)
        return cast(stored, array, dtype)

    def __contains__(self, name: object) -> bool:
        return name in self._parts

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)


def export_tensors(
    weights: Weights, layout: Layout, config: ModelConfig, dtype: np.dtype | None
) -> dict[str, LazyTensor]:
    """Their tensors. `config` may add zero biases, add the embedding as a head, or drop padding rows.

    If it scales attention differently, the gain of the queries' norm makes up for that.
    """
    query_factor = attention_scale(weights.config) / attention_scale(config)
    latest: dict[str, np.ndarray] = {}  # a fused tensor is built once for its parts, which come in a row

    def make(ours: str, part: Part, target: np.dtype) -> np.ndarray:
        if ours not in weights:
            return np.zeros(part.shape, target)
        if ours not in latest:
            latest.clear()
            latest[ours] = weights[ours]
        rows = part.to_theirs(latest[ours][part.rows])
        if query_factor != 1 and ours.endswith("q_norm.weight"):
            rows = rows * query_factor
        result = cast(part.name, contiguous(rows), target)
        if not np.may_share_memory(result, rows):
            weights.release(ours)
        return result

    tensors: dict[str, LazyTensor] = {}
    for name, parts in parts_by_tensor(layout, config).items():
        if not parts:
            raise SlmError(
                f"This format has no place for {name}. Write a .safetensors or .pt file without --to."
            )
        ours = "embed.weight" if name == "head.weight" and name not in weights else name
        stored = weights.dtype(ours if ours in weights else "embed.weight")
        for part in parts:
            target = stored if dtype is None else dtype
            if part.includes_offset:  # 16 bits would lose most of a small weight beside the 1
                target = np.dtype("float32")
            tensors[part.name] = LazyTensor(part.shape, target, partial(make, ours, part, target))
    return tensors
