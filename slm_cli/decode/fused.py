"""The forward pass as a short sequence of fused steps, which both the CPU and the Triton kernels run.

A step names its weights as `arch.tensors` does, without ".weight", and its buffers as `buffer_widths` does.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from slm_cli.arch.attention import attention_scale, attention_windows, rope_frequencies
from slm_cli.arch.config import ModelConfig
from slm_cli.arch.lookups import has_qkv_embeddings
from slm_cli.model.fingerprint import model_edits

Buffer = Literal["x", "qkv", "attended", "hidden", "logits"]
Key = Literal["token", "previous", "bigram", "trigram"]

_IMPLEMENTED = {
    "norm": ("rms", "layer"),
    "positions": ("rope", "learned"),
    "activation": ("relu2", "swiglu", "gelu", "gelu_tanh"),
}


class Embed(NamedTuple):
    """x = the token's embedding, plus its position's if those are learned."""


class Normalize(NamedTuple):
    """x = norm(x)."""

    norm: str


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


Step = Embed | Normalize | AddRows | Linear | Attention


def body(config: ModelConfig) -> Iterator[Step]:
    """From tokens to the residual stream after the last block."""
    yield Embed()
    if config.embed_norm:
        yield Normalize("embed_norm")
    if config.ngram_rows:
        yield AddRows("ngrams", "bigram", "x")
        yield AddRows("ngrams", "trigram", "x")
    for layer, window in enumerate(attention_windows(config)):
        block = f"blocks.{layer}."
        yield Linear(block + "attn.qkv", "x", "qkv", norm=block + "attn_norm")
        if has_qkv_embeddings(config, layer):
            match, value = block + "qkv_embed.match", block + "qkv_embed.value"
            yield AddRows(match, "token", "qkv", repeats=config.n_head // config.n_kv_head)
            yield AddRows(match, "previous", "qkv", start=config.q_dim)
            yield AddRows(value, "token", "qkv", start=config.q_dim + config.kv_dim)
        yield Attention(layer, block + "attn.q_norm", block + "attn.k_norm", attention_scale(config), window)
        yield Linear(block + "attn.out", "attended", "x", residual=True)
        yield Linear(block + "ffn.up", "x", "hidden", norm=block + "ffn_norm", activation=config.activation)
        yield Linear(block + "ffn.down", "hidden", "x", residual=True)


def head(config: ModelConfig) -> Linear:
    return Linear("embed" if config.tied else "head", "x", "logits", norm="final_norm")


def buffer_widths(config: ModelConfig) -> dict[Buffer, int]:
    """The channels that each token has in the buffers of `body`."""
    qkv = config.q_dim + 2 * config.kv_dim
    return {"x": config.n_embd, "qkv": qkv, "attended": config.q_dim, "hidden": config.ffn_dim}


def rope_table(config: ModelConfig, length: int) -> np.ndarray:
    """[length, head_dim]: each position's cosines, and then its sines."""
    angles = np.outer(np.arange(length), rope_frequencies(config))
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1, dtype=np.float32)


def unsupported(config: ModelConfig) -> str | None:
    """Why these steps would not compute what the torch model does, or None if they would."""
    for field, implemented in _IMPLEMENTED.items():
        if getattr(config, field) not in implemented:
            return f'the kernels do not implement {field} = "{getattr(config, field)}"'
    if edits := model_edits():
        return f"the torch model has been edited ({', '.join(sorted(edits))}) since the kernels were checked"
    return None
