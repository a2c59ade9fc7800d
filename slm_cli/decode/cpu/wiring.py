"""The model as steps of kernels. The same steps serve prefill and decoding, floats and int8."""

from collections.abc import Iterator

import numpy as np

from slm_cli.arch.config import ModelConfig
from slm_cli.decode.cpu.cache import Cache
from slm_cli.decode.cpu.layout import GROUP, MAX_TILE, THREAD_ROWS, After, Before, padded, zeros
from slm_cli.decode.cpu.native import kernel
from slm_cli.decode.cpu.team import Step
from slm_cli.decode.cpu.weights import Weights


class Wiring:
    """The buffers for one pass of up to `rows` tokens, and the steps that use them.

    The caller fills `tokens`, `positions` and `caches` (the address of each row's slot).
    """

    def __init__(self, config: ModelConfig, weights: Weights, cache: Cache, threads: int) -> None:
        self.config, self.weights, self.cache = config, weights, cache
        self.rows = rows = min(threads, 8) * THREAD_ROWS
        self.length = max(cache.length, min(config.block_size, 2048))  # positions that the buffers cover
        self.tokens, self.positions, self.caches = np.zeros((3, rows), np.int64)
        queries, qkv = config.n_head * padded(config.head_dim), config.q_dim + 2 * config.kv_dim
        # Each has a row to spare, because kernels read whole vectors.
        self.stream, self._qkv, self._queries, self._mixed, self._hidden = (
            zeros(rows + 1, padded(width))
            for width in (config.n_embd, qkv, queries, config.q_dim, config.ffn_dim)
        )
        widest = padded(max(config.n_embd, config.q_dim, config.ffn_dim))
        scratch = zeros(threads, (rows + MAX_TILE) * (widest + 2 * GROUP) + MAX_TILE * padded(self.length))
        self._scratch = scratch, scratch.shape[1]
        self._zeros = zeros(max(2 * widest, qkv, config.vocab_size) + GROUP)
        self._eps = np.array([config.norm_eps], np.float32)
        self._angles = _angles(config, self.length if config.positions == "rope" else 0)

    def blocks(self, decoding: bool) -> Iterator[Step]:
        """`decoding` promises that no two rows belong to one sequence."""
        config, x, linear = self.config, self.stream, self._linear
        yield self._embedding()
        for layer in range(config.n_layer):
            block = f"blocks.{layer}."
            yield linear(block + "attn.qkv", x, self._qkv, norm=block + "attn_norm")
            yield from self._attention(block + "attn.", layer, decoding)
            yield linear(block + "attn.out", self._mixed, x, after="add")
            yield linear(block + "ffn.up", x, self._hidden, norm=block + "ffn_norm", after=config.activation)
            yield linear(block + "ffn.down", self._hidden, x, after="add")

    def head(self, logits: np.ndarray) -> Step:
        return self._linear("head", self.stream, logits, norm="final_norm")

    def _embedding(self) -> Step:
        table, learned = self.weights.matrices["embed"], self.config.positions == "learned"
        look_up = (
            kernel("embedding.look_up", table.format), *self._scratch, self.stream, self.stream.shape[1],
            self.tokens, table.data, table.width, table.shrink, table.centre,
            self.positions, self._vector("positions"), table.width * learned,
        )  # fmt: skip
        return Step(look_up)

    def _linear(
        self, name: str, source: np.ndarray, out: np.ndarray, norm: str = "", after: str = "none"
    ) -> Step:
        matrix, before = self.weights.matrices[name], Before[self.config.norm if norm else "none"]
        feed = (
            kernel("linear.feed", matrix.format == "int8"), *self._scratch, source, source.shape[1],
            matrix.width, before, self._vector(norm), self._vector(f"{norm}.bias"), self._eps,
            matrix.shrink, matrix.centre,
        )  # fmt: skip
        multiply = (
            kernel("linear.multiply", matrix.format), *self._scratch, out, out.shape[1], matrix.data,
            matrix.outputs, padded(matrix.width) // GROUP, self._vector(f"{name}.bias"), After[after],
        )  # fmt: skip
        return Step(feed, multiply, matrix.data)

    def _attention(self, prefix: str, layer: int, decoding: bool) -> list[Step]:
        config, cache = self.config, self.cache
        shared = (
            *self._scratch, self.positions, self.caches, layer * cache.layer_bytes, cache.block_bytes,
            config.n_kv_head, config.n_head // config.n_kv_head, config.head_dim, self._queries,
        )  # fmt: skip
        gains = [self._vector(prefix + name)[: padded(config.head_dim)] for name in ("q_norm", "k_norm", "")]
        remember = (
            kernel("attention.remember", cache.format), *shared, self._qkv, self._qkv.shape[1],
            config.qk_norm, np.concatenate(gains), self._eps, config.positions == "rope", self._angles,
        )  # fmt: skip
        attend = kernel("attention.attend", cache.format), *shared, self._mixed, self._mixed.shape[1]
        # A thread must wait for the others' keys only if its rows can see theirs.
        return [Step(remember, attend)] if decoding else [Step(remember), Step(attend)]

    def _vector(self, name: str) -> np.ndarray:
        return self.weights.vectors.get(name, self._zeros)


def _angles(config: ModelConfig, length: int) -> np.ndarray:
    """RoPE's cosines and then sines for each position, with rows to spare."""
    rates = config.rope_theta ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
    angles = np.outer(np.arange(length + GROUP), rates)
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1, dtype=np.float32)
