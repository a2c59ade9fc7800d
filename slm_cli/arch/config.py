"""The settings that define a model's function."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Annotated, Any, Literal

from slm_cli.numbers import counted
from slm_cli.settings import ConfigError, Count, Natural, Positive, ProperFraction, Range, parse_section

MAX_LAYERS = 10_000
MAX_CONTEXT = 1 << 24
IGNORED = -100  # a target that takes no part in the loss

SPRINT_SETTINGS = ("embed_norm", "ngram_rows", "qkv_embeddings")
"""No other program has these, nor did the first release of slm."""

_VERSION_1_SETTINGS = (
    "vocab_size", "n_layer", "n_embd", "n_head", "n_kv_head", "head_dim", "ffn_dim", "block_size", "norm",
    "norm_eps", "norm_bias", "positions", "rope_theta", "qk_norm", "activation", "qkv_bias", "bias", "tied",
    "dropout", "residual_init",
)  # fmt: skip
_VERSION_1_ACTIVATIONS = ("relu2", "swiglu", "gelu", "gelu_tanh")

# A setting, the one that it refines, and the values of that one under which it would do nothing.
_REFINEMENTS = (
    ("norm_bias", "norm", ("rms",)),
    ("rope_dim", "positions", ("learned",)),
    ("rope_scaling", "positions", ("learned",)),
    ("rope_local_theta", "positions", ("learned",)),
    ("rope_factor", "rope_scaling", ("none",)),
    ("rope_original_context", "rope_scaling", ("none", "linear")),
    ("rope_slow_turns", "rope_scaling", ("none", "linear")),
    ("rope_fast_turns", "rope_scaling", ("none", "linear")),
    ("rope_attention_factor", "rope_scaling", ("none", "linear", "llama3")),
    ("global_layers", "sliding_window", (0,)),
    ("rope_local_theta", "sliding_window", (0,)),
)


@dataclass(frozen=True)
class ModelConfig:
    """A pre-norm decoder-only Transformer. RoPE pairs channel i with i + rotated_dim / 2."""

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
    activation: Literal["relu2", "swiglu", "geglu", "gelu", "gelu_tanh"] = "swiglu"  # geglu has the tanh GELU
    qkv_bias: bool = False
    bias: bool = False  # on the attention output and both feed-forward matrices
    tied: bool = True
    embed_norm: bool = False  # a norm after the embedding, which can then learn at a far higher rate
    ngram_rows: Natural = 0  # of a hash table whose rows for the last two and three tokens join the embedding
    qkv_embeddings: bool = False  # tables that add to queries, keys and values (see `layers.QkvEmbedding`)
    norm_offset: bool = False  # a norm multiplies by 1 + its weight
    embed_scale: bool = False  # the embedding is multiplied by the square root of the width
    post_norms: bool = False  # on the outputs of attention and the feed-forward layer, before they are added
    parallel_residual: bool = False  # attention and the feed-forward layer read the same input
    query_scalar: Natural = 0  # scores are divided by the square root of this; 0 means head_dim
    sliding_window: Natural = 0  # how many positions a token sees, its own included; 0 means all
    global_layers: tuple[Natural, ...] = ()  # those that have no window even so, counted from 0
    rope_dim: Natural = 0  # how many of a head's channels, the first, are rotated; 0 means all
    rope_local_theta: Annotated[float, Range(0)] = 0.0  # if not 0, layers with a window use it, unscaled
    # Stretching RoPE over a longer context: see `attention.scale_frequencies`.
    rope_scaling: Literal["none", "linear", "llama3", "yarn"] = "none"
    rope_factor: Positive = 1.0
    rope_original_context: Natural = 0
    rope_slow_turns: Positive = 1.0  # Llama 3's low_freq_factor, YaRN's beta_slow
    rope_fast_turns: Positive = 32.0  # Llama 3's high_freq_factor, YaRN's beta_fast
    rope_attention_factor: Annotated[float, Range(0)] = 0.0  # 0 means YaRN's usual one
    # The last two affect training only.
    dropout: ProperFraction = 0.0
    residual_init: Literal["zero", "scaled", "normal"] = "scaled"

    def __post_init__(self) -> None:
        for name, value in parse_settings(vars(self)).items():
            object.__setattr__(self, name, value)
        # One spelling for each model, so that equal models have equal configs.
        object.__setattr__(self, "global_layers", tuple(sorted(set(self.global_layers))))
        for name in ("query_scalar", "rope_dim"):
            if getattr(self, name) == self.head_dim:
                object.__setattr__(self, name, 0)
        self._check_sizes()
        self._check_refinements()

    def _check_sizes(self) -> None:
        if self.n_head % self.n_kv_head:
            raise ConfigError(
                f"model.n_head ({self.n_head}) must be a multiple of model.n_kv_head ({self.n_kv_head})."
            )
        if self.rope_dim % 2 or self.rope_dim > self.head_dim:
            raise ConfigError(
                f"model.rope_dim ({self.rope_dim}) must be even, and at most the head size ({self.head_dim})."
            )
        if self.positions == "rope" and self.rotated_dim % 2:
            raise ConfigError(
                f"Rotary positions need an even head size, not {self.head_dim}. "
                "Change model.n_embd or model.n_head."
            )
        if self.global_layers and self.global_layers[-1] >= self.n_layer:
            raise ConfigError(f"model.global_layers must lie in 0..{self.n_layer - 1}, the model's layers.")

    def _check_refinements(self) -> None:
        for name, refined, inert_values in _REFINEMENTS:
            if getattr(self, name) != _DEFAULTS[name] and (value := getattr(self, refined)) in inert_values:
                raise ConfigError(
                    f"model.{name} does nothing with model.{refined} = {value}. "
                    f"Change model.{refined}, or set model.{name} to {json.dumps(_DEFAULTS[name])}."
                )
        if self.rope_scaling in ("llama3", "yarn"):
            if not self.rope_original_context:
                raise ConfigError(
                    f"model.rope_scaling = {self.rope_scaling} needs model.rope_original_context, the "
                    "context that the model had before scaling."
                )
            if self.rope_slow_turns >= self.rope_fast_turns:
                raise ConfigError("model.rope_slow_turns must be below model.rope_fast_turns.")
            if self.rope_theta <= 1:
                raise ConfigError(f"model.rope_scaling = {self.rope_scaling} needs model.rope_theta above 1.")

    @property
    def shape_in_words(self) -> str:
        return f"{counted(self.n_layer, 'layer')} of width {self.n_embd}"

    @property
    def rotated_dim(self) -> int:
        return self.rope_dim or self.head_dim

    @property
    def global_period(self) -> int | None:
        """n, if every nth layer and no other sees the whole context."""
        if not self.sliding_window:
            return 1
        period = self.global_layers[0] + 1 if self.global_layers else self.n_layer + 1
        return period if self.global_layers == tuple(range(period - 1, self.n_layer, period)) else None

    @property
    def q_dim(self) -> int:
        return self.n_head * self.head_dim

    @property
    def kv_dim(self) -> int:
        return self.n_kv_head * self.head_dim

    @property
    def needs_fp32(self) -> bool:
        """Whether 16-bit arithmetic would spoil the trained models that have this block.

        Pythia's queries and logits reach 1,000, where bf16 has steps of 4 and fp16 of 0.5. That raises the
        loss of its smallest model from 3.47 to 5.32 in bf16, and to 3.49 in fp16.
        """
        return self.parallel_residual

    @property
    def sprint_settings(self) -> list[str]:
        """Those of `SPRINT_SETTINGS` that are in use."""
        return [name for name in SPRINT_SETTINGS if getattr(self, name)]

    @property
    def fits_version_1(self) -> bool:
        """Whether the first release of slm has this model."""
        return len(self.to_stored()) == len(_VERSION_1_SETTINGS) and self.activation in _VERSION_1_ACTIVATIONS

    def to_dict(self) -> dict[str, Any]:
        """As JSON gives it back."""
        return asdict(self) | {"global_layers": list(self.global_layers)}

    def to_stored(self) -> dict[str, Any]:
        """Later settings are left out at their defaults, so that an older slm can still read the file."""
        return {
            name: value
            for name, value in self.to_dict().items()
            if name in _VERSION_1_SETTINGS or getattr(self, name) != _DEFAULTS[name]
        }


_DEFAULTS = {setting.name: setting.default for setting in fields(ModelConfig)}


def parse_settings(settings: Mapping[str, object]) -> dict[str, Any]:
    """Check each of some config fields by itself, reading typed text ("8", "1e5", "true") too."""
    return parse_section(ModelConfig, "model", settings)
