"""The settings that define a model's function."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal, get_args, get_origin

from slm_cli.errors import SlmError, suggest
from slm_cli.numbers import parse_count

MAX_LAYERS = 10_000
MAX_CONTEXT = 1 << 24


class ConfigError(SlmError, ValueError):
    """The settings do not describe a model."""


@dataclass(frozen=True)
class ModelConfig:
    """A pre-norm decoder-only Transformer. RoPE pairs channel i with i + head_dim / 2."""

    vocab_size: int
    n_layer: int
    n_embd: int
    n_head: int
    n_kv_head: int
    head_dim: int
    ffn_dim: int
    block_size: int
    norm: Literal["rms", "layer"] = "rms"
    norm_eps: float = 1e-5
    norm_bias: bool = False
    positions: Literal["rope", "learned"] = "rope"
    rope_theta: float = 10_000.0
    qk_norm: bool = False
    activation: Literal["relu2", "swiglu", "gelu", "gelu_tanh"] = "swiglu"
    qkv_bias: bool = False
    bias: bool = False  # on the attention output and both feed-forward matrices
    tied: bool = True
    # The last two affect training only.
    dropout: float = 0.0
    residual_init: Literal["zero", "scaled", "normal"] = "scaled"

    def __post_init__(self) -> None:
        for name, value in parse_settings(vars(self)).items():
            object.__setattr__(self, name, value)
        if self.n_head % self.n_kv_head:
            raise ConfigError(
                f"model.n_head ({self.n_head}) must be a multiple of model.n_kv_head ({self.n_kv_head})."
            )
        if self.positions == "rope" and self.head_dim % 2:
            raise ConfigError(
                f"Rotary positions need an even head size, not {self.head_dim}. "
                "Change model.n_embd or model.n_head."
            )
        if self.norm_bias and self.norm != "layer":
            raise ConfigError('model.norm_bias needs model.norm = "layer".')

    @property
    def q_dim(self) -> int:
        return self.n_head * self.head_dim

    @property
    def kv_dim(self) -> int:
        return self.n_kv_head * self.head_dim

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


_TYPES = {field.name: field.type for field in fields(ModelConfig)}
_LIMITS = {"n_layer": MAX_LAYERS, "block_size": MAX_CONTEXT}


def parse_settings(settings: Mapping[str, object]) -> dict[str, Any]:
    """Check each of some config fields by itself, reading typed text ("8", "1e5", "true") too."""
    parsed = {}
    for name, value in settings.items():
        if name not in _TYPES:
            raise ConfigError(f"Unknown setting model.{name}. {suggest(name, _TYPES)}")
        try:
            parsed[name] = _parse(name, value)
        except ValueError as error:
            raise ConfigError(f"model.{name}: {error}.") from None
    return parsed


def _parse(name: str, value: object) -> object:
    kind, text = _TYPES[name], str(value).lower()
    if kind is bool or get_origin(kind) is Literal:
        choices = get_args(kind) or ("true", "false")
        if text not in choices:
            raise ValueError(f"expected {' or '.join(choices)}, not {value!r}")
        return text == "true" if kind is bool else text
    number = parse_count(value) if kind is int else float(text)
    if name == "dropout":
        if not 0 <= number < 1:
            raise ValueError(f"must be at least 0 and below 1, not {value}")
    elif not 0 < number < math.inf:
        raise ValueError(f"must be positive, not {value}")
    if number > _LIMITS.get(name, math.inf):
        raise ValueError(f"must be at most {_LIMITS[name]:,}, not {value}")
    return number
