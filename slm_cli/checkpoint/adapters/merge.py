"""A base model with an adapter, seen as one model. Each tensor is merged when it is asked for."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from slm_cli.arch.adapters import Lora
from slm_cli.checkpoint.containers.arrays import cast, is_finite
from slm_cli.checkpoint.families.base import Tensors
from slm_cli.checkpoint.weights import Checkpoint, Weights
from slm_cli.errors import SlmError

_DROPPED_BITS = {"bfloat16": 16, "float16": 13}  # of an fp32 number's mantissa
_NOISE_PERIOD = 65_521  # a prime, so that the noise never lines up with the rows

Update = Callable[[np.ndarray], np.ndarray]
"""From one of the base's tensors in fp32, which it may overwrite, to the adapted tensor."""


@dataclass(frozen=True)
class RunAdapter:
    """The adapter of one of our runs, which can be exported by itself."""

    lora: Lora
    factors: Tensors  # under the names of `arch.adapters`
    base_name: str  # the hub id or path that the run started from
    is_base_transformers: bool  # whether transformers loads that


@dataclass(frozen=True, kw_only=True)
class AdaptedCheckpoint(Checkpoint):
    """Its `tensors` are the base's, and its `weights` are merged."""

    base: Checkpoint
    updates: Mapping[str, Update] = field(default_factory=dict)
    run_adapter: RunAdapter | None = None
    merged_dtype: np.dtype | None = None
    """By default the base's own, so that the merged model is as small and as fast."""

    @cached_property
    def weights(self) -> Weights:
        return _MergedWeights(self)


class _MergedWeights(Weights):
    def __init__(self, checkpoint: AdaptedCheckpoint) -> None:
        self.config, self._source, self._base = checkpoint.config, checkpoint.source, checkpoint.base.weights
        self._updates, self._dtype = checkpoint.updates, checkpoint.merged_dtype
        # An adapter may change the embedding or the head of a model that had one matrix for both.
        self._origins = {name: name for name in self._base}
        if not checkpoint.config.tied:
            self._origins.setdefault("head.weight", "embed.weight")

    def dtype(self, name: str) -> np.dtype:
        return self._base.dtype(self._origins[name]) if self._dtype is None else self._dtype

    def __getitem__(self, name: str) -> np.ndarray:
        array = self._base[self._origins[name]]
        if update := self._updates.get(name):
            array = update(array.astype(np.float32, order="C"))
            self.release(name)
            if not is_finite(array):
                raise SlmError(f"{self._source}: the adapter of {name} holds NaN or Inf. Use an earlier one.")
            if self.dtype(name) == self._base.dtype(self._origins[name]):
                _round_stochastically(array, self.dtype(name), zlib.crc32(name.encode()))
        return cast(name, array, self.dtype(name))

    def release(self, name: str) -> None:
        self._base.release(self._origins[name])

    def __contains__(self, name: object) -> bool:
        return name in self._origins

    def __iter__(self) -> Iterator[str]:
        return iter(self._origins)

    def __len__(self) -> int:
        return len(self._origins)


def _round_stochastically(array: np.ndarray, dtype: np.dtype, seed: int) -> None:
    """In place, from fp32 to values that `dtype` holds: up or down, with odds that keep the mean.

    A base weight is already such a value, so rounding to the nearest would undo every change of less than
    half a step. In bf16, that lost a quarter of what a DPO run had learnt. The noise is the same every time.
    """
    if not (dropped := _DROPPED_BITS.get(dtype.name)):
        return
    noise = np.random.default_rng(seed).integers(1 << dropped, size=_NOISE_PERIOD, dtype=np.uint32)
    bits = array.reshape(-1).view(np.uint32)
    for start in range(0, len(bits), _NOISE_PERIOD):
        part = bits[start : start + _NOISE_PERIOD]
        part += noise[: len(part)]
        part &= ~np.uint32((1 << dropped) - 1)


def add_product(weight: np.ndarray, a: np.ndarray, b: np.ndarray, scale: float) -> np.ndarray:
    """weight + scale · b a, in place."""
    weight += (b.astype(np.float32) * np.float32(scale)) @ a.astype(np.float32)
    return weight
