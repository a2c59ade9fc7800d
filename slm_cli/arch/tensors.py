"""The table of a model's tensors: what is counted, initialised, saved and packed."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from slm_cli.arch.config import ModelConfig
from slm_cli.arch.lookups import has_qkv_embeddings

Role = Literal[
    "embedding", "normed_embedding", "ngram_table", "qkv_table", "matrix", "residual", "head", "gain", "bias"
]

MATRIX_ROLES = ("matrix", "residual")
"""The matrices inside the blocks."""
TABLE_ROLES = ("ngram_table", "qkv_table")
"""These are only ever looked up, so their size costs memory but no arithmetic."""

GATED_ACTIVATIONS = ("swiglu", "geglu")
"""Under these, the feed-forward layer's first matrix has twice the rows: the gates, then the values."""


@dataclass(frozen=True)
class TensorSpec:
    """Matrices are [out, in]. A "residual" is a matrix that writes into the residual stream."""

    shape: tuple[int, ...]
    role: Role
    component: str
    parts: tuple[int, ...] = ()  # rows of each piece of a fused tensor: (Q, K, V) or (gate, up)
    init_std: float | None = None  # if it is not the usual one for the role

    @property
    def size(self) -> int:
        return math.prod(self.shape)


_Rows = Iterator[tuple[str, TensorSpec]]


def tensor_table(config: ModelConfig) -> dict[str, TensorSpec]:
    """Every tensor by name, in the order of the forward pass. A tied head has no entry."""
    vocabulary = (config.vocab_size, config.n_embd)
    table = {"embed.weight": TensorSpec(vocabulary, "embedding", "embedding")}
    if config.embed_norm and not config.tied:
        table["embed.weight"] = TensorSpec(vocabulary, "normed_embedding", "embedding", init_std=0.8)
    if config.positions == "learned":
        table["positions.weight"] = TensorSpec((config.block_size, config.n_embd), "embedding", "positions")
    if config.embed_norm:
        table.update(_norm("embed_norm", config))
    if config.ngram_rows:
        table["ngrams.weight"] = TensorSpec(
            (config.ngram_rows, config.n_embd), "ngram_table", "n-grams", init_std=0
        )
    block = list(_block(config))
    for layer in range(config.n_layer):
        rows = [*_qkv_embedding(config), *block] if has_qkv_embeddings(config, layer) else block
        table.update((f"blocks.{layer}.{name}", spec) for name, spec in rows)
    table.update(_norm("final_norm", config))
    if not config.tied:
        table["head.weight"] = TensorSpec(vocabulary, "head", "head")
    return table


def parameters_by_component(config: ModelConfig) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for spec in tensor_table(config).values():
        counts[spec.component] += spec.size
    return dict(counts)


def count_parameters(config: ModelConfig) -> int:
    """Tied weights count once."""
    return sum(parameters_by_component(config).values())


def count_table_parameters(config: ModelConfig) -> int:
    return sum(spec.size for spec in tensor_table(config).values() if spec.role in TABLE_ROLES)


def _qkv_embedding(config: ModelConfig) -> _Rows:
    shape = (config.vocab_size, config.kv_dim)
    # Random rows that outweigh the projected queries and keys, so that equal tokens match from the start.
    yield "qkv_embed.match.weight", TensorSpec(shape, "qkv_table", "qkv embeddings", init_std=1)
    yield "qkv_embed.value.weight", TensorSpec(shape, "qkv_table", "qkv embeddings", init_std=0)


def _block(config: ModelConfig) -> _Rows:
    width = config.n_embd
    qkv = (config.q_dim, config.kv_dim, config.kv_dim)
    up = (config.ffn_dim,) * (2 if config.activation in GATED_ACTIVATIONS else 1)
    yield from _norm("attn_norm", config)
    yield from _linear("attn.qkv", qkv, width, "matrix", config.qkv_bias)
    if config.qk_norm:
        for name in ("attn.q_norm.weight", "attn.k_norm.weight"):
            yield name, TensorSpec((config.head_dim,), "gain", "norms")
    yield from _linear("attn.out", (width,), config.q_dim, "residual", config.bias)
    if config.post_norms:
        yield from _norm("attn_post_norm", config)
    yield from _norm("ffn_norm", config)
    yield from _linear("ffn.up", up, width, "matrix", config.bias)
    yield from _linear("ffn.down", (width,), config.ffn_dim, "residual", config.bias)
    if config.post_norms:
        yield from _norm("ffn_post_norm", config)


def _linear(name: str, parts: tuple[int, ...], columns: int, role: Role, bias: bool) -> _Rows:
    component = "attention" if name.startswith("attn") else "feed-forward"
    yield f"{name}.weight", TensorSpec((sum(parts), columns), role, component, parts)
    if bias:
        yield f"{name}.bias", TensorSpec((sum(parts),), "bias", component, parts)


def _norm(name: str, config: ModelConfig) -> _Rows:
    yield f"{name}.weight", TensorSpec((config.n_embd,), "gain", "norms")
    if config.norm_bias:
        yield f"{name}.bias", TensorSpec((config.n_embd,), "bias", "norms")
