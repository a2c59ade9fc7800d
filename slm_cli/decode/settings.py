"""What a user may ask of generation. Light enough for `--help` to import."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Literal, TypedDict, get_origin

from slm_cli.errors import UsageError
from slm_cli.settings import ConfigError, Count, Fraction, Natural, Range, parse_value

BackendName = Literal["auto", "torch", "cpu", "triton", "cuda-graph"]
Quantization = Literal["int8"]


@dataclass(frozen=True)
class Sampling:
    """How tokens are chosen and when to stop. The rules apply in the order of the first five fields."""

    repetition_penalty: Annotated[float, Range(0.001, 1000)] = 1.0
    temperature: Annotated[float, Range(0)] = 0.8  # 0 is greedy
    top_k: Natural = 0  # 0 keeps every token
    top_p: Fraction = 1.0
    min_p: Fraction = 0.0
    seed: int | None = None
    max_new_tokens: Natural = 256
    stop: str | Sequence[str] = ()
    ignore_eos: bool = False
    num_samples: Count = 1
    logprobs: bool = False

    def __post_init__(self) -> None:
        for field in fields(self):
            if get_origin(field.type) is Annotated:  # a number with a range
                value = getattr(self, field.name)
                if isinstance(value, int):  # so that sys.maxsize can stand for no limit
                    value = min(value, 10**18)
                try:
                    value = parse_value(field.name.replace("_", "-"), field.type, value)
                except ConfigError as error:
                    raise UsageError(str(error)) from None
                object.__setattr__(self, field.name, value)
        stops = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())
        if not all(isinstance(stop, str) and stop for stop in stops):
            raise UsageError("A stop string must be text, and cannot be empty.")
        object.__setattr__(self, "stop", stops)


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
