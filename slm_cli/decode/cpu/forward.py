"""The steps of `decode.fused` as calls of CPU kernels, for prefill and decoding, floats and int8."""

from array import array
from typing import get_args

import numpy as np

from slm_cli.arch.config import ModelConfig
from slm_cli.decode import fused
from slm_cli.decode.cpu.cache import KVCache
from slm_cli.decode.cpu.layout import (
    GROUP,
    INPUT_FORMATS,
    MAX_TILE,
    THREAD_ROWS,
    Epilogue,
    NormKind,
    padded,
    zeros,
)
from slm_cli.decode.cpu.native import kernel
from slm_cli.decode.cpu.thread_pool import Call, Phase, Program
from slm_cli.decode.cpu.weights import Weights

MAX_OWN_ROWS = 4
"""Each thread packs so few rows for itself sooner than it could share the work and wait for the others."""


class ForwardPass:
    """The buffers for one pass of up to `rows` tokens, and the programs that use them.

    Before each pass the caller uses `set_rows`, and for a model that looks back, fills the other `keys`.
    """

    def __init__(self, config: ModelConfig, weights: Weights, cache: KVCache, threads: int) -> None:
        self.config, self.weights, self.cache = config, weights, cache
        self.rows = rows = min(threads, 8) * THREAD_ROWS
        self.length = max(cache.length, min(config.block_size, 2048))  # positions that the buffers cover
        self.tokens, self.positions, self.caches = columns = np.zeros((3, rows), np.int64)
        self._columns = [column.data.cast("B").cast("q") for column in columns]
        self.keys = {key: np.zeros(rows, np.int64) for key in get_args(fused.Key)} | {"token": self.tokens}
        widths = fused.buffer_widths(config)
        # Each buffer has a spare row, and the RoPE table several, because kernels read whole vectors.
        self.buffers = {name: zeros(rows + 1, padded(width)) for name, width in widths.items()}
        self._looked_up = zeros(rows, padded(max(config.n_embd, config.kv_dim)))
        self._queries = zeros(rows + 1, config.n_head * padded(config.head_dim))
        self._rope = fused.rope_tables(config, GROUP + (self.length if config.positions == "rope" else 0))
        widest_input = padded(max(config.n_embd, config.q_dim, config.ffn_dim))
        self._packed = zeros(padded(rows) + rows * widest_input)
        self._own_packed = zeros(threads, GROUP + MAX_OWN_ROWS * widest_input)
        # A tile's sums, and then a panel of unpacked weights or a tile's scores.
        scratch = zeros(threads, MAX_TILE * GROUP + GROUP * widest_input + 2 * MAX_TILE * padded(self.length))
        self._scratch = scratch, scratch.shape[1]
        self._zeros = zeros(max(2 * widest_input, widths["qkv"], config.vocab_size) + GROUP)
        self._eps = np.array([config.norm_eps], np.float32)

    def set_rows(self, tokens: list[int], positions: list[int], caches: list[int]) -> None:
        """`caches` has the address of each row's slot. It avoids NumPy, whose code is cold after a pass."""
        for column, values in zip(self._columns, (tokens, positions, caches), strict=True):
            column[: len(values)] = array("q", values)

    def body(self, few_rows: bool, decoding: bool, cache_only: bool) -> Program:
        """`few_rows` promises at most MAX_OWN_ROWS, and `decoding` that no two belong to one sequence.

        With `cache_only`, no row needs logits, so the program ends once the last layer's keys are cached.
        """
        phases = []
        for step in fused.body(self.config):
            match step:
                case fused.Embed():
                    positions = "positions" if self.config.positions == "learned" else ""
                    look_up = self._look_up("embed", self.tokens, self.buffers["x"], step.scale, positions)
                    phases.append(Phase(look_up))
                case fused.Normalize():
                    phases.append(self._normalize(step))
                case fused.AddRows():
                    phases.append(self._add_rows(step))
                case fused.Linear():
                    phases += self._linear(step, self.buffers[step.target], few_rows)
                case fused.Attention():
                    write_kv, attend = self._attention(step)
                    if cache_only and step.layer == self.config.n_layer - 1:
                        return Program([*phases, Phase(write_kv)])
                    # A thread must wait for the others' keys only if its rows can see theirs.
                    phases += [Phase(write_kv, attend)] if decoding else [Phase(write_kv), Phase(attend)]
        return Program(phases)

    def head(self, few_rows: bool, logits: np.ndarray) -> Program:
        return Program(self._linear(fused.head(self.config), logits, few_rows))

    def _look_up(
        self, name: str, keys: np.ndarray, out: np.ndarray, scale: float = 1.0, position_table: str = ""
    ) -> Call:
        table = self.weights.matrices[name]
        position_stride = table.width if position_table else 0  # 0 adds only zeros
        return (
            kernel("embedding.look_up", table.format), *self._scratch, out, out.shape[1],
            keys, table.data, table.width, table.inv_factors, table.offsets, np.array([scale], np.float32),
            self.positions, self._vector(position_table), position_stride,
        )  # fmt: skip

    def _normalize(self, step: fused.Normalize) -> Phase:
        x, norm = self.buffers["x"], NormKind[self.config.norm]
        gain, bias = self._vector(step.norm), self._vector(f"{step.norm}.bias")
        normalize_rows = (
            kernel("embedding.normalize_rows"), x, self.buffers["output"], x.shape[1], self.config.n_embd,
            norm, gain, bias, self._eps, step.residual,
        )  # fmt: skip
        return Phase(normalize_rows)

    def _add_rows(self, step: fused.AddRows) -> Phase:
        target, found = self.buffers[step.target], self._looked_up
        width = self.weights.matrices[step.table].width
        add_rows = (
            kernel("embedding.add_rows"), target.ravel()[step.start :], target.shape[1],
            found, found.shape[1], width, self.config.head_dim if step.repeats > 1 else width, step.repeats,
        )  # fmt: skip
        return Phase(self._look_up(step.table, self.keys[step.key], found), add_rows)

    def _linear(self, step: fused.Linear, target: np.ndarray, few_rows: bool) -> list[Phase]:
        matrix, source = self.weights.matrices[step.weight], self.buffers[step.source]
        norm = NormKind[self.config.norm if step.norm else "none"]
        epilogue = Epilogue["residual" if step.residual else step.activation]
        packed: Call = (self._own_packed, self._own_packed.shape[1]) if few_rows else (self._packed, 0)
        pack_inputs = (
            kernel("linear.pack_inputs", INPUT_FORMATS[matrix.format]), *self._scratch, *packed, source,
            source.shape[1], matrix.width, norm, self._vector(step.norm), self._vector(f"{step.norm}.bias"),
            self._eps, matrix.inv_factors, matrix.offsets,
        )  # fmt: skip
        matmul = (
            kernel("linear.matmul", matrix.format), *self._scratch, *packed, target, target.shape[1],
            matrix.data, matrix.outputs, padded(matrix.width) // GROUP, self._vector(f"{step.weight}.bias"),
            epilogue,
        )  # fmt: skip
        if few_rows:
            return [Phase(pack_inputs, matmul, matrix.data)]
        return [Phase(pack_inputs), Phase(matmul, weights=matrix.data)]

    def _attention(self, step: fused.Attention) -> tuple[Call, Call]:
        config, cache = self.config, self.cache
        qkv, attended = self.buffers["qkv"], self.buffers["attended"]
        shared = (
            *self._scratch, self.positions, self.caches, step.layer * cache.layer_bytes, cache.block_bytes,
            config.n_kv_head, config.n_head // config.n_kv_head, config.head_dim, self._queries,
        )  # fmt: skip
        gains = [self._vector(name)[: padded(config.head_dim)] for name in (step.q_norm, step.k_norm, "")]
        rotated = config.rotated_dim if config.positions == "rope" else 0
        write_kv = (
            kernel("attention.write_kv", cache.format), *shared, qkv, qkv.shape[1],
            config.qk_norm, np.concatenate(gains), self._eps, rotated, self._rope[int(step.local_rope)],
            np.array([step.scale], np.float32),
        )  # fmt: skip
        attend = kernel("attention.attend", cache.format), *shared, attended, attended.shape[1], step.window
        return write_kv, attend

    def _vector(self, name: str) -> np.ndarray:
        """Zeros stand for a bias that the model does not have."""
        return self.weights.vectors.get(name, self._zeros)
