"""The settings that define a model's function."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal

from slm_cli.settings import ConfigError, Count, Natural, Positive, ProperFraction, Range, parse_section

MAX_LAYERS = 10_000
MAX_CONTEXT = 1 << 24
IGNORED = -100  # a target that takes no part in the loss

SPRINT_SETTINGS = ("embed_norm", "ngram_rows", "qkv_embeddings")
"""No other program has these, nor did the first release of slm."""


@dataclass(frozen=True)
class ModelConfig:
    """A pre-norm decoder-only Transformer. RoPE pairs channel i with i + head_dim / 2."""

    vocab_size: Count
    n_layer: Annotated[int, Range(1, MAX_LAYERS)]
    n_embd: Count
    n_head: Count
    n_kv_head: Count
    head_dim: Count
    ffn_dim: Count
    block_size: Annotated[int, Range(1, MAX_CONTEXT)]
    norm: Literal["rms", "layer"] = "rms"
    norm_eps: Positive = 1e-5
    norm_bias: bool = False
    positions: Literal["rope", "learned"] = "rope"
    rope_theta: Positive = 10_000.0
    qk_norm: bool = False
    activation: Literal["relu2", "swiglu", "gelu", "gelu_tanh"] = "swiglu"
    qkv_bias: bool = False
    bias: bool = False  # on the attention output and both feed-forward matrices
    tied: bool = True
    embed_norm: bool = False  # a norm after the embedding, which can then learn at a far higher rate
    ngram_rows: Natural = 0  # of a hash table whose rows for the last two and three tokens join the embedding
    qkv_embeddings: bool = False  # tables that add to queries, keys and values (see `layers.QkvEmbedding`)
    # The last two affect training only.
    dropout: ProperFraction = 0.0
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

    @property
    def sprint_settings(self) -> list[str]:
        """Those of `SPRINT_SETTINGS` that are in use."""
        return [name for name in SPRINT_SETTINGS if getattr(self, name)]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def to_stored(self) -> dict[str, Any]:
        """Unused sprint settings are left out, so that an older slm can still read the file."""
        return {name: value for name, value in asdict(self).items() if value or name not in SPRINT_SETTINGS}


def parse_settings(settings: Mapping[str, object]) -> dict[str, Any]:
    """Check each of some config fields by itself, reading typed text ("8", "1e5", "true") too."""
    return parse_section(ModelConfig, "model", settings)
