"""The model as steps of kernels. The same steps serve prefill and decoding, floats and int8."""

from collections.abc import Iterator

import numpy as np

from slm_cli.arch.config import ModelConfig
from slm_cli.decode.cpu.cache import Cache
from slm_cli.decode.cpu.layout import GROUP, MAX_TILE, RowOp, padded, zeros
from slm_cli.decode.cpu.native import kernel
from slm_cli.decode.cpu.team import Step
from slm_cli.decode.cpu.weights import Weights

MAX_ROWS = 96
"""Tokens in one pass. Their activations stay in the CPU's cache, and Ctrl-C is seen between passes."""


class Wiring:
    """Buffers for one pass over a cache of a given length, and the steps that use them.

    The caller fills `stream`, `positions` and `caches` (the address of each row's slot).
    """

    def __init__(self, config: ModelConfig, weights: Weights, cache: Cache, threads: int) -> None:
        self.config, self.weights, self.cache = config, weights, cache
        widest = padded(max(config.n_embd, config.q_dim, config.ffn_dim))
        self.stream = _rows(config.n_embd)
        self.positions, self.caches = np.zeros((2, MAX_ROWS), np.int64)
        self._qkv, self._mixed = _rows(config.q_dim + 2 * config.kv_dim), _rows(config.q_dim)
        self._queries = _rows(config.n_head * padded(config.head_dim))
        self._hidden = _rows(weights.matrices["blocks.0.ffn.up"].height)
        self._inputs, self._scales = _rows(widest), np.ones(MAX_ROWS, np.float32)
        self._scratch = zeros(threads, 3 * widest + (MAX_TILE + 1) * (cache.length + 2 * GROUP))
        self._no_bias = zeros(max(widest, *(matrix.height for matrix in weights.matrices.values())))
        self._eps = np.array([config.norm_eps], np.float32)
        self._angles = _angles(config, cache.length if config.positions == "rope" else 0)

    def blocks(self) -> Iterator[Step]:
        config, x = self.config, self.stream
        for layer in range(config.n_layer):
            block = f"blocks.{layer}."
            yield from self._linear(block + "attn.qkv", x, self._qkv, config.norm, block + "attn_norm")
            yield from self._attention(block + "attn.", layer)
            yield from self._linear(block + "attn.out", self._mixed, x, "none")
            yield from self._linear(block + "ffn.up", x, self._hidden, config.norm, block + "ffn_norm")
            yield from self._linear(block + "ffn.down", self._hidden, x, config.activation)

    def head(self, logits: np.ndarray) -> Iterator[Step]:
        return self._linear("head", self.stream, logits, self.config.norm, "final_norm")

    def _linear(
        self, name: str, source: np.ndarray, out: np.ndarray, op: str, norm: str = ""
    ) -> Iterator[Step]:
        """out = matrix @ op(source) + bias. What goes to the residual stream is added to it."""
        matrix, scratch = self.weights.matrices[name], (self._scratch, self._scratch.shape[1])
        yield (
            kernel("linear.feed", matrix.format == "int8"), RowOp[op], source, source.shape[1], matrix.width,
            self._vector(norm), self._vector(f"{norm}.bias"), self._eps,
            self._inputs, self._inputs, self._scales, *scratch,
        )  # fmt: skip
        yield (
            kernel("linear.multiply", matrix.format), out, matrix.data, matrix.height,
            padded(matrix.width) // GROUP, self._vector(f"{name}.bias"), out is self.stream,
            self._inputs, self._scales, *scratch,
        )  # fmt: skip

    def _attention(self, prefix: str, layer: int) -> Iterator[Step]:
        config, cache, scratch = self.config, self.cache, self._scratch
        shared = (
            self.positions, self.caches, layer * cache.layer_bytes, cache.block_bytes,
            config.n_kv_head, config.n_head // config.n_kv_head, config.head_dim, self._queries,
        )  # fmt: skip
        gains = [self._vector(prefix + name)[: padded(config.head_dim)] for name in ("q_norm", "k_norm")]
        yield (
            kernel("attention.remember", cache.format), *shared, self._qkv, self._qkv.shape[1],
            config.qk_norm, np.concatenate(gains), self._eps, config.positions == "rope", self._angles,
            scratch, scratch, scratch.shape[1],
        )  # fmt: skip
        yield (
            kernel("attention.attend", cache.format), *shared, self._mixed, self._mixed.shape[1],
            scratch, scratch.shape[1],
        )  # fmt: skip

    def _vector(self, name: str) -> np.ndarray:
        return self.weights.vectors.get(name, self._no_bias)


def _rows(width: int) -> np.ndarray:
    """With a row to spare, because kernels read whole vectors."""
    return zeros(MAX_ROWS + 1, padded(width))


def _angles(config: ModelConfig, length: int) -> np.ndarray:
    """RoPE's cosines and then sines for each position, with rows to spare."""
    rates = config.rope_theta ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
    angles = np.outer(np.arange(length + GROUP), rates)
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1, dtype=np.float32)
