"""What a user may ask of generation. Light enough for `--help` to import."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal, TypedDict

from slm_cli.errors import UsageError

BackendName = Literal["auto", "torch", "cpu", "cuda-graph"]
Quantization = Literal["int8"]


@dataclass(frozen=True)
class Sampling:
    """How tokens are chosen and when to stop. The rules apply in the order of the first five fields."""

    repetition_penalty: float = 1.0
    temperature: float = 0.8  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    max_new_tokens: int = 256
    stop: str | Sequence[str] = ()
    ignore_eos: bool = False
    num_samples: int = 1
    logprobs: bool = False

    def __post_init__(self) -> None:
        for name, (kind, low, high) in _RANGES.items():
            value = getattr(self, name)
            if not (isinstance(value, kind) and low <= value <= high and value != math.inf):
                number = "a whole number" if kind is Integral else "a number"
                bounds = f"{low} or more" if high == math.inf else f"from {low} to {high}"
                raise UsageError(f"{name.replace('_', '-')} must be {number}, {bounds}, not {value!r}.")
        stops = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())
        if not all(isinstance(stop, str) and stop for stop in stops):
            raise UsageError("A stop string must be text, and cannot be empty.")
        object.__setattr__(self, "stop", stops)


_RANGES: dict[str, tuple[Any, float, float]] = {
    "repetition_penalty": (Real, 0.001, 1000),
    "temperature": (Real, 0, math.inf),
    "top_k": (Integral, 0, math.inf),
    "top_p": (Real, 0, 1),
    "min_p": (Real, 0, 1),
    "max_new_tokens": (Integral, 0, math.inf),
    "num_samples": (Integral, 1, math.inf),
}


class SamplingOptions(TypedDict, total=False):
    """The fields of `Sampling`, as keyword arguments that a type checker can follow."""

    repetition_penalty: float
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int | None
    max_new_tokens: int
    stop: str | Sequence[str]
    ignore_eos: bool
    num_samples: int
    logprobs: bool
