"""Tensors through a layout, in both directions: split or join, transpose, reorder rotary rows."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from slm_cli.arch.config import ModelConfig
from slm_cli.arch.tensors import TensorSpec, count_parameters, tensor_table
from slm_cli.checkpoint.containers.mapped import release
from slm_cli.checkpoint.layouts import Layout
from slm_cli.checkpoint.problems import MAX_PARAMETERS, listed
from slm_cli.checkpoint.values import FLOATS, Planned, cast, contiguous, is_finite, is_float
from slm_cli.errors import SlmError
from slm_cli.numbers import short_count


@dataclass(frozen=True)
class Piece:
    """One of their tensors, as some rows of one of ours."""

    name: str
    rows: slice
    shape: tuple[int, ...]  # as they store it
    transposed: bool
    rotary: int  # the head size if its rows are interleaved, else 0


def pieces_by_tensor(layout: Layout, config: ModelConfig) -> dict[str, list[Piece]]:
    return {name: list(_pieces(layout, config, name, spec)) for name, spec in tensor_table(config).items()}


def _pieces(layout: Layout, config: ModelConfig, ours: str, spec: TensorSpec) -> Iterator[Piece]:
    names = layout.theirs(ours)
    sizes = spec.parts if len(names) > 1 else spec.shape[:1]
    if len(names) != len(sizes):
        raise SlmError(f"A {layout.name} model has no place for {ours} with these settings. Check --set.")
    transposed = layout.transposed and spec.role in ("matrix", "residual")
    start = 0
    for index, (name, size) in enumerate(zip(names, sizes, strict=True)):
        shape = (size, *spec.shape[1:])
        rotary = config.head_dim if layout.interleaved and ".qkv." in ours and index < 2 else 0
        yield Piece(
            name, slice(start, start := start + size), shape[:: -1 if transposed else 1], transposed, rotary
        )


def _rearranged(array: np.ndarray, piece: Piece, *, importing: bool) -> np.ndarray:
    if piece.rotary:
        pairs = (piece.rotary // 2, 2) if importing else (2, piece.rotary // 2)
        return array.reshape(-1, *pairs, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)
    return array.T if piece.transposed else array


def _mismatches(layout: Layout, config: ModelConfig, tensors: Mapping[str, np.ndarray]) -> list[str]:
    """How `tensors` differ from what `config` needs. Empty if they are exactly that."""
    shapes = {
        piece.name: piece.shape for pieces in pieces_by_tensor(layout, config).values() for piece in pieces
    }
    shared = [(name, tensors[name]) for name in shapes if name in tensors]
    found = {
        "missing": [name for name in shapes if name not in tensors],
        "unexpected": [name for name in tensors if name not in shapes],
        "wrong shape": [
            f"{name} is {list(array.shape)} instead of {list(shapes[name])}"
            for name, array in shared
            if array.shape != shapes[name]
        ],
        "quantised or not floating-point": [
            f"{name} ({array.dtype})"
            for name, array in shared
            if not is_float(array.dtype) or array.itemsize < 2
        ],
    }
    return [f"{kind}: {listed(names)}" for kind, names in found.items() if names]


class Weights(Mapping[str, np.ndarray]):
    """Stored tensors under our names, as views (perhaps unaligned) where possible. Each must be finite."""

    def __init__(
        self, source: str, layout: Layout, config: ModelConfig, tensors: Mapping[str, np.ndarray]
    ) -> None:
        self._source, self._tensors = source, tensors
        self._pieces = pieces_by_tensor(layout, config)
        self._finite: set[str] = set()

    def dtype(self, name: str) -> np.dtype:
        """As stored, or fp32 if it is stored as fp64 or its pieces disagree."""
        first, *others = {self._tensors[piece.name].dtype for piece in self._pieces[name]}
        return first if first.name in FLOATS.values() and not others else np.dtype("float32")

    def __getitem__(self, name: str) -> np.ndarray:
        pieces, dtype = self._pieces[name], self.dtype(name)
        parts = [_rearranged(self._checked(piece.name, dtype), piece, importing=True) for piece in pieces]
        if len(parts) == 1:
            return parts[0]
        array = np.concatenate(parts)
        self.release(name)
        return array

    def release(self, name: str) -> None:
        """Give back the file's pages of a tensor that has been copied. Its arrays stay readable."""
        for piece in self._pieces[name]:
            release(self._tensors[piece.name])

    def _checked(self, stored: str, dtype: np.dtype) -> np.ndarray:
        array = self._tensors[stored]
        if stored not in self._finite and not is_finite(array):
            raise SlmError(
                f"{self._source}: tensor {stored} holds NaN or Inf. Use an earlier checkpoint; "
                "`slm inspect-ckpt --verify` lists every such tensor."
            )
        self._finite.add(stored)
        return cast(stored, array, dtype)

    def __contains__(self, name: object) -> bool:
        return name in self._pieces

    def __iter__(self) -> Iterator[str]:
        return iter(self._pieces)

    def __len__(self) -> int:
        return len(self._pieces)


def check_size(source: str, config: ModelConfig) -> None:
    if (count := count_parameters(config)) > MAX_PARAMETERS:
        raise SlmError(
            f"{source} describes {count:,} parameters; slm's limit is {short_count(MAX_PARAMETERS)}. "
            "Check its config, or use a smaller model."
        )


def checked_weights(
    source: str, layout: Layout, config: ModelConfig, tensors: Mapping[str, np.ndarray]
) -> Weights:
    """Loading is strict: no tensor is missing, left over or misshapen."""
    check_size(source, config)
    if found := _mismatches(layout, config, tensors):
        raise SlmError(
            f"The tensors of {source} are not those of its {layout.name} config ({'; '.join(found)}). "
            "Use a complete checkpoint, or correct the config with --set model.KEY=VALUE."
        )
    return Weights(source, layout, config, tensors)


def exported(
    weights: Weights, layout: Layout, config: ModelConfig, dtype: np.dtype | None
) -> dict[str, Planned]:
    """Their tensors. `config` may add zero biases, add the embedding as a head, or drop padding rows."""
    last: dict[str, np.ndarray] = {}  # the pieces of a fused tensor come in a row

    def make(ours: str, piece: Piece, target: np.dtype) -> np.ndarray:
        if ours not in weights:
            return np.zeros(piece.shape, target)
        if ours not in last:
            last.clear()
            last[ours] = weights[ours]
        rows = _rearranged(last[ours][piece.rows], piece, importing=False)
        result = cast(piece.name, contiguous(rows), target)
        if not np.may_share_memory(result, rows):
            weights.release(ours)
        return result

    plans: dict[str, Planned] = {}
    for name, pieces in pieces_by_tensor(layout, config).items():
        ours = "embed.weight" if name == "head.weight" and name not in weights else name
        target = dtype if dtype is not None else weights.dtype(ours if ours in weights else "embed.weight")
        plans |= {
            piece.name: Planned(piece.shape, target, partial(make, ours, piece, target)) for piece in pieces
        }
    return plans
