"""The forward pass as a short sequence of fused steps, which both the CPU and the Triton kernels run.

A step names its weights as `arch.tensors` does, without ".weight", and its buffers as `buffer_widths` does.
"""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from slm_cli.arch.attention import (
    attention_scale,
    attention_window,
    has_local_rope,
    rope_amplitude,
    rope_frequencies,
)
from slm_cli.arch.config import ModelConfig
from slm_cli.arch.lookups import has_qkv_embeddings
from slm_cli.model.fingerprint import model_edits

Buffer = Literal["x", "qkv", "attended", "hidden", "output", "logits"]
Key = Literal["token", "previous", "bigram", "trigram"]

_IMPLEMENTED = {
    "norm": ("rms", "layer"),
    "positions": ("rope", "learned"),
    "activation": ("relu2", "swiglu", "geglu", "gelu", "gelu_tanh"),
}


class Embed(NamedTuple):
    """x = scale * the token's embedding, plus its position's if those are learned."""

    scale: float


class Normalize(NamedTuple):
    """x = norm(x), or with `residual`, x += norm(output)."""

    norm: str
    residual: bool = False


class AddRows(NamedTuple):
    """target[start:] += table[key], with each head of that row `repeats` times over."""

    table: str
    key: Key
    target: Buffer
    start: int = 0
    repeats: int = 1


class Linear(NamedTuple):
    """target = activation(norm(source) @ weight.T + bias), or with `residual`, target += that."""

    weight: str
    source: Buffer
    target: Buffer
    norm: str = ""
    activation: str = "none"
    residual: bool = False


class Attention(NamedTuple):
    """From qkv: normalise and rotate the query and key, cache the key and value, and write `attended`."""

    layer: int
    q_norm: str
    k_norm: str
    scale: float
    window: int
    local_rope: bool  # which of the `rope_tables` it takes


Step = Embed | Normalize | AddRows | Linear | Attention


def body(config: ModelConfig) -> Iterator[Step]:
    """From tokens to the residual stream after the last block."""
    yield Embed(math.sqrt(config.n_embd) if config.embed_scale else 1.0)
    if config.embed_norm:
        yield Normalize("embed_norm")
    if config.ngram_rows:
        yield AddRows("ngrams", "bigram", "x")
        yield AddRows("ngrams", "trigram", "x")
    for layer in range(config.n_layer):
        yield from _block(config, layer)


def _block(config: ModelConfig, layer: int) -> Iterator[Step]:
    block = f"blocks.{layer}."

    def add_to_stream(weight: str, source: Buffer, post_norm: str) -> Iterator[Step]:
        if config.post_norms:  # a norm needs the whole output, so it cannot be fused into the product
            yield Linear(block + weight, source, "output")
            yield Normalize(block + post_norm, residual=True)
        else:
            yield Linear(block + weight, source, "x", residual=True)

    yield Linear(block + "attn.qkv", "x", "qkv", norm=block + "attn_norm")
    if has_qkv_embeddings(config, layer):
        match, value = block + "qkv_embed.match", block + "qkv_embed.value"
        yield AddRows(match, "token", "qkv", repeats=config.n_head // config.n_kv_head)
        yield AddRows(match, "previous", "qkv", start=config.q_dim)
        yield AddRows(value, "token", "qkv", start=config.q_dim + config.kv_dim)
    yield Attention(
        layer,
        block + "attn.q_norm",
        block + "attn.k_norm",
        attention_scale(config),
        attention_window(config, layer),
        has_local_rope(config, layer),
    )
    up = Linear(block + "ffn.up", "x", "hidden", norm=block + "ffn_norm", activation=config.activation)
    if config.parallel_residual:  # it reads x before attention's output joins that
        yield up
    yield from add_to_stream("attn.out", "attended", "attn_post_norm")
    if not config.parallel_residual:
        yield up
    yield from add_to_stream("ffn.down", "hidden", "ffn_post_norm")


def head(config: ModelConfig) -> Linear:
    return Linear("embed" if config.tied else "head", "x", "logits", norm="final_norm")


def buffer_widths(config: ModelConfig) -> dict[Buffer, int]:
    """The channels that each token has in the buffers of `body`."""
    qkv = config.q_dim + 2 * config.kv_dim
    width = config.n_embd
    return {"x": width, "qkv": qkv, "attended": config.q_dim, "hidden": config.ffn_dim, "output": width}


def rope_tables(config: ModelConfig, length: int) -> np.ndarray:
    """[1 or 2, length, rotated_dim]: each position's cosines, and then its sines.

    The second table is for the layers that use `rope_local_theta`.
    """
    kinds = (False, True) if config.rope_local_theta else (False,)
    tables = np.empty((len(kinds), length, 2, config.rotated_dim // 2), np.float32)
    for table, local in zip(tables, kinds, strict=True):
        angles = np.outer(np.arange(length), rope_frequencies(config, local))
        table[:, 0], table[:, 1] = np.cos(angles), np.sin(angles)
        table *= rope_amplitude(config, local)
    return tables.reshape(len(kinds), length, -1)


def unsupported(config: ModelConfig) -> str | None:
    """Why these steps would not compute what the torch model does, or None if they would."""
    for field, implemented in _IMPLEMENTED.items():
        if getattr(config, field) not in implemented:
            return f'the kernels do not implement {field} = "{getattr(config, field)}"'
    if edits := model_edits():
        return f"the torch model has been edited ({', '.join(sorted(edits))}) since the kernels were checked"
    return None
