"""The presets. A new architecture is one entry here."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from slm_cli.arch.config import ModelConfig, parse_settings
from slm_cli.errors import suggest
from slm_cli.settings import ConfigError

# fmt: off
PRESETS = {
    "smolgpt": ModelConfig(
        vocab_size=50257, n_layer=30, n_embd=512, n_head=8, n_kv_head=2, head_dim=64, ffn_dim=1728,
        block_size=1024, rope_theta=100_000.0, qk_norm=True, activation="relu2", residual_init="zero",
    ),
    "cyberslm": ModelConfig(
        vocab_size=32000, n_layer=12, n_embd=384, n_head=6, n_kv_head=6, head_dim=64, ffn_dim=1024,
        block_size=4096, norm_eps=1e-6, activation="swiglu",
    ),
    "minigpt": ModelConfig(
        vocab_size=5, n_layer=2, n_embd=4, n_head=2, n_kv_head=2, head_dim=2, ffn_dim=16,
        block_size=2, norm="layer", norm_bias=True, positions="learned", activation="gelu",
        bias=True, tied=False, residual_init="normal",
    ),
    "gpt2": ModelConfig(
        vocab_size=50257, n_layer=12, n_embd=768, n_head=12, n_kv_head=12, head_dim=64, ffn_dim=3072,
        block_size=1024, norm="layer", norm_bias=True, positions="learned", activation="gelu_tanh",
        qkv_bias=True, bias=True,
    ),
    "sprint": ModelConfig(
        vocab_size=16384, n_layer=6, n_embd=384, n_head=6, n_kv_head=6, head_dim=64, ffn_dim=768,
        block_size=1024, rope_theta=100_000.0, qk_norm=True, activation="relu2", residual_init="zero",
        tied=False, embed_norm=True, ngram_rows=196_608, qkv_embeddings=True,
    ),
}
# fmt: on


def preset(name: str, /, **overrides: object) -> ModelConfig:
    """A preset with some fields changed. The sizes left unsaid keep the preset's proportions."""
    if name not in PRESETS:
        raise ConfigError(f"Unknown model.preset {name!r}. {suggest(name, PRESETS)}")
    base, given = PRESETS[name], parse_settings(overrides)
    return replace(base, **_derived_sizes(base, given) | given)


def _derived_sizes(base: ModelConfig, given: Mapping[str, int]) -> dict[str, Any]:
    width = given.get("n_embd", base.n_embd)
    head_dim = given.get("head_dim", base.head_dim)
    heads = given.get("n_head", base.n_head if width % head_dim else width // head_dim)
    if "head_dim" not in given and width % heads:
        raise ConfigError(f"model.n_embd ({width}) must be a multiple of model.n_head ({heads}).")
    # As many query heads share a KV head as in the preset, or the most below that which divides evenly.
    group = max(size for size in range(1, base.n_head // base.n_kv_head + 1) if heads % size == 0)
    return {
        "n_head": heads,
        "head_dim": given.get("head_dim", width // heads),
        "n_kv_head": heads // group,
        "ffn_dim": math.ceil(width * base.ffn_dim / base.n_embd),
        "ngram_rows": math.ceil(width * base.ngram_rows / base.n_embd),
    }


def family(config: ModelConfig) -> str | None:
    """The preset whose kind of block this config has, at whatever size."""
    traits = (
        "norm",
        "positions",
        "qk_norm",
        "activation",
        "sprint_settings",
        "post_norms",
        "parallel_residual",
    )
    for name, candidate in PRESETS.items():
        if all(getattr(config, trait) == getattr(candidate, trait) for trait in traits):
            return name
    return None


def portability_note(config: ModelConfig) -> str | None:
    """Why no other program can run this model, or None if that is not certain."""
    if not config.sprint_settings:
        return None
    return f"only slm can run this model, since no other program has its {', '.join(config.sprint_settings)}"
