"""What a user may ask of generation. Light enough for `--help` to import."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal, TypedDict, get_origin

from slm_cli.errors import UsageError
from slm_cli.settings import ConfigError, Count, Fraction, Natural, Range, parse_value

BackendName = Literal["auto", "torch", "cpu", "triton", "cuda-graph"]
Drafting = Literal["auto", "off"]
Quantization = Literal["int8"]


MAX_TOP_LOGPROBS = 20

_Penalty = Annotated[float, Range(-2, 2)]
_Bias = Annotated[float, Range(-100, 100)]


@dataclass(frozen=True)
class Sampling:
    """How tokens are chosen and when to stop. The rules apply in the order of the fields, up to `min_p`."""

    repetition_penalty: Annotated[float, Range(0.001, 1000)] = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)  # added to these ids' logits
    presence_penalty: _Penalty = 0.0  # taken from the logit of each token that the output holds
    frequency_penalty: _Penalty = 0.0  # the same, once for each time that it does
    json_schema: Mapping[str, Any] | None = None
    regex: str | None = None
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
    top_logprobs: Annotated[int, Range(0, MAX_TOP_LOGPROBS)] = 0  # alternatives to list at each place
    prompt_logprobs: bool = False

    def __post_init__(self) -> None:
        for each in fields(self):
            if get_origin(each.type) is Annotated:  # a number with a range
                object.__setattr__(self, each.name, _number(each.name, each.type, getattr(self, each.name)))
        stops = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())
        if not all(isinstance(stop, str) and stop for stop in stops):
            raise UsageError("A stop string must be text, and cannot be empty.")
        object.__setattr__(self, "stop", stops)
        biases = {
            _number("a token id of logit_bias", Natural, token): _number("a logit_bias", _Bias, bias)
            for token, bias in (self.logit_bias or {}).items()
        }
        object.__setattr__(self, "logit_bias", biases)
        if self.top_logprobs or self.prompt_logprobs:
            object.__setattr__(self, "logprobs", True)
        if self.json_schema is not None and self.regex is not None:
            raise UsageError("Give a JSON schema or a regex, not both.")
        if self.is_constrained and self.ignore_eos:
            raise UsageError("Output that follows a schema or a regex ends with it. Leave out ignore-eos.")

    @property
    def is_constrained(self) -> bool:
        return self.json_schema is not None or self.regex is not None

    @property
    def has_filters(self) -> bool:
        return bool(self.top_k or self.top_p < 1 or self.min_p)

    @property
    def adjusts_logits(self) -> bool:
        return bool(self.logit_bias or self.presence_penalty or self.frequency_penalty)


def _number(name: str, kind: Any, value: object) -> Any:
    if isinstance(value, int):  # so that sys.maxsize can stand for no limit
        value = min(value, 10**18)
    try:
        return parse_value(name.replace("_", "-") if name.isidentifier() else name, kind, value)
    except ConfigError as error:
        raise UsageError(str(error)) from None


class SamplingOptions(TypedDict, total=False):
    """The fields of `Sampling`, as keyword arguments that a type checker can follow."""

    repetition_penalty: float
    logit_bias: Mapping[int, float]
    presence_penalty: float
    frequency_penalty: float
    json_schema: Mapping[str, Any] | None
    regex: str | None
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
    top_logprobs: int
    prompt_logprobs: bool
