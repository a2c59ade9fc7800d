# mypy: allow-untyped-defs, allow-incomplete-defs
"""Attention of one new token in each row over its slot's cache, with QK-norm and RoPE fused in.

It is flash-decoding: an online softmax over blocks of keys, with the past split between several programs
whose results are then merged. There are H query heads and KV key-value heads of size D, whose first R
channels are rotated. A layer's keys and values are each [slots, KV, length, D].
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from slm_cli.arch.config import ModelConfig
from slm_cli.decode import fused
from slm_cli.decode.triton.launch import INPUT_COLUMNS, POSITION, SLOT, Gpu, Launch, wait_for_input

_MIN_DOT = 16  # the smallest side of a matrix that tensor cores take
_MAX_KEY_BLOCK = 128
_KEY_TILE_BYTES = 32 << 10  # a block of keys and one of values wait in registers


@triton.jit
def _rotation(rope_table, position, R: tl.constexpr, BLOCK_D: tl.constexpr):
    """RoPE's cosine and sine for each channel. The sine is negated in the first half."""
    d = tl.arange(0, BLOCK_D)
    if rope_table is None:  # learned positions
        cos, sin = tl.full((BLOCK_D,), 1.0, tl.float32), tl.zeros((BLOCK_D,), tl.float32)
    else:
        pair = rope_table + position * R + d % (R // 2)
        cos, sin = tl.load(pair, d < R, 1.0), tl.load(pair + R // 2, d < R, 0.0)
        sin = tl.where(d < R // 2, -sin, sin)
    return cos, sin


@triton.jit
def _norm_and_rotate(
    heads, real, gain, cos, sin, eps, D: tl.constexpr, R: tl.constexpr, BLOCK_D: tl.constexpr
):
    """`heads` [n, 1] points at the first channel of each. Padding comes out as zeros."""
    d = tl.arange(0, BLOCK_D)
    other = (d + R // 2) % R
    x = tl.load(heads + d, real & (d < D), 0.0)
    partner = tl.load(heads + other, real & (d < D), 0.0)
    if gain is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / D + eps)
        x = x * scale * tl.load(gain + d, d < D, 0.0)
        partner = partner * scale * tl.load(gain + other)
    return x * cos + partner * sin


@triton.jit
def _new_key_and_value(
    qkv, head, k_gain, cos, sin, eps,
    H: tl.constexpr, KV: tl.constexpr, D: tl.constexpr, R: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Each as [1, BLOCK_D], from one row of qkv."""
    d, one = tl.arange(0, BLOCK_D), tl.arange(0, 1)[:, None]
    key = _norm_and_rotate(qkv + (H + head + one) * D, one == 0, k_gain, cos, sin, eps, D, R, BLOCK_D)
    value = tl.load(qkv + (H + KV + head + one) * D + d, d[None, :] < D, 0.0)
    return key, value


@triton.jit
def _write_kv(
    inputs, qkv, keys, values, rope_table, k_gain, eps, length,
    H: tl.constexpr, KV: tl.constexpr, D: tl.constexpr, R: tl.constexpr, BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(0), tl.program_id(1)
    position = tl.load(inputs + row * INPUT_COLUMNS + POSITION)
    slot = tl.load(inputs + row * INPUT_COLUMNS + SLOT)
    cos, sin = _rotation(rope_table, position, R, BLOCK_D)
    wait_for_input(PDL)

    qkv += row * (H + 2 * KV) * D
    new_k, new_v = _new_key_and_value(qkv, head, k_gain, cos, sin, eps, H, KV, D, R, BLOCK_D)
    if slot >= 0:
        d = tl.arange(0, BLOCK_D)[None, :]
        place = ((slot * KV + head).to(tl.int64) * length + position) * D + d
        tl.store(keys + place, new_k, d < D)
        tl.store(values + place, new_v, d < D)


@triton.jit
def _attend(
    inputs, qkv, keys, values, rope_table, q_gain, k_gain, out, log_totals, eps, length, scale, window,
    H: tl.constexpr, KV: tl.constexpr, D: tl.constexpr, R: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_T: tl.constexpr, SPLITS: tl.constexpr, WRITE_KV: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """Up to BLOCK_Q queries on one KV head of one row, over every SPLITS-th block of its past.

    Split 0 also attends to the new token itself and, with WRITE_KV, caches it.
    """
    row, split = tl.program_id(0), tl.program_id(2)
    Q_TILES: tl.constexpr = (H // KV + BLOCK_Q - 1) // BLOCK_Q
    head, q_tile = tl.program_id(1) // Q_TILES, tl.program_id(1) % Q_TILES
    position = tl.load(inputs + row * INPUT_COLUMNS + POSITION)
    slot = tl.load(inputs + row * INPUT_COLUMNS + SLOT)
    cache = (tl.maximum(slot, 0) * KV + head).to(tl.int64) * length * D
    keys += cache
    values += cache
    d = tl.arange(0, BLOCK_D)[None, :]
    start = tl.maximum(position + 1 - window, 0) + split * BLOCK_T
    t = start + tl.arange(0, BLOCK_T)
    cos, sin = _rotation(rope_table, position, R, BLOCK_D)
    # Under PDL each row has a slot of its own, so these positions were all written by earlier replays.
    k = tl.load(keys + t[:, None] * D + d, (t[:, None] < position) & (d < D), 0.0)
    v = tl.load(values + t[:, None] * D + d, (t[:, None] < position) & (d < D), 0.0)
    wait_for_input(PDL)

    qkv += row * (H + 2 * KV) * D
    member = q_tile * BLOCK_Q + tl.arange(0, BLOCK_Q)[:, None]
    q_head, real = head * (H // KV) + member, member < H // KV
    q = _norm_and_rotate(qkv + q_head * D, real, q_gain, cos, sin, eps, D, R, BLOCK_D) * scale
    new_k, new_v = _new_key_and_value(qkv, head, k_gain, cos, sin, eps, H, KV, D, R, BLOCK_D)
    if WRITE_KV:  # noqa: SIM102 (this test is made while compiling, and the next while running)
        if (split == 0) & (q_tile == 0) & (slot >= 0):
            tl.store(keys + position * D + d, new_k, d < D)
            tl.store(values + position * D + d, new_v, d < D)

    peak = tl.sum(q * new_k, 1, keep_dims=True)
    total = tl.zeros_like(peak) + tl.where(split == 0, 1.0, 0.0)
    y = total * new_v
    q = q.to(k.dtype)
    while start < position:  # each block is loaded while the one before it is being used
        scores = tl.where(t < position, tl.dot(q, tl.trans(k), input_precision="ieee"), -float("inf"))
        start += SPLITS * BLOCK_T
        t += SPLITS * BLOCK_T
        k = tl.load(keys + t[:, None] * D + d, (t[:, None] < position) & (d < D), 0.0)
        new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        weights, rescale = tl.exp(scores - new_peak), tl.exp(peak - new_peak)
        y = tl.dot(weights.to(v.dtype), v, y * rescale, input_precision="ieee")
        v = tl.load(values + t[:, None] * D + d, (t[:, None] < position) & (d < D), 0.0)
        total = total * rescale + tl.sum(weights, 1, keep_dims=True)
        peak = new_peak
    place = (row * H + q_head) * SPLITS + split
    tl.store(out + place * D + d, y / tl.maximum(total, 1e-30), real & (d < D))
    if SPLITS > 1:
        tl.store(log_totals + place, peak + tl.log(total), real)


@triton.jit
def _merge_splits(
    partials, log_totals, out, D: tl.constexpr, BLOCK_D: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr
):
    """One head's output: the splits' outputs, weighted by their shares of the softmax."""
    head, d = tl.program_id(0), tl.arange(0, BLOCK_D)
    place = head * SPLITS + tl.arange(0, SPLITS)[:, None]
    wait_for_input(PDL)

    share = tl.load(log_totals + place)
    share = tl.exp(share - tl.max(share))
    outputs = tl.load(partials + place * D + d, d[None, :] < D, 0.0)
    tl.store(out + head * D + d, tl.sum(outputs * share, 0) / tl.sum(share), d < D)


class Attention:
    """The attention launches of one pass. `decoding` promises that no two rows have the same slot."""

    def __init__(
        self,
        gpu: Gpu,
        config: ModelConfig,
        inputs: Tensor,
        qkv: Tensor,
        out: Tensor,
        rope_tables: Tensor | None,
        decoding: bool,
    ) -> None:
        self._gpu, self._config, self._decoding = gpu, config, decoding
        self._inputs, self._qkv, self._out, self._rope_tables = inputs, qkv, out, rope_tables
        rows = len(inputs)
        self._splits = _splits_for(rows) if decoding else 1
        self._partials = qkv.new_zeros(rows, config.n_head, self._splits, config.head_dim)
        self._log_totals = qkv.new_zeros(rows, config.n_head, self._splits)

    def launches(
        self,
        step: fused.Attention,
        keys: Tensor,
        values: Tensor,
        q_gain: Tensor | None,
        k_gain: Tensor | None,
    ) -> list[Launch]:
        config, splits, pdl = self._config, self._splits, self._gpu.has_pdl
        rows, length = len(self._inputs), keys.shape[2]
        block_d = max(_MIN_DOT, triton.next_power_of_2(config.head_dim))
        q_tiles = triton.cdiv(config.n_head // config.n_kv_head, _MIN_DOT)
        sizes = config.n_head, config.n_kv_head, config.head_dim, config.rotated_dim, block_d
        rope_table = None if self._rope_tables is None else self._rope_tables[int(step.local_rope)]
        operands = self._inputs, self._qkv, keys, values, rope_table
        attend = Launch(
            _attend, (rows, config.n_kv_head * q_tiles, splits), *operands, q_gain, k_gain,
            self._partials if splits > 1 else self._out, self._log_totals,
            config.norm_eps, length, step.scale, step.window,
            *sizes, _MIN_DOT, self._key_block(block_d, keys.dtype), splits, self._decoding,
            pdl=pdl and self._decoding,
        )  # fmt: skip
        if not self._decoding:
            # Rows read each other's keys, so all are cached first, and `attend` may not start early.
            grid = rows, config.n_kv_head
            return [
                Launch(_write_kv, grid, *operands, k_gain, config.norm_eps, length, *sizes, pdl=pdl),
                attend,
            ]
        if splits == 1:
            return [attend]
        merge = Launch(
            _merge_splits, (rows * config.n_head,), self._partials, self._log_totals, self._out,
            config.head_dim, block_d, splits, pdl=pdl, num_warps=1,
        )  # fmt: skip
        return [attend, merge]

    def _key_block(self, block_d: int, dtype: torch.dtype) -> int:
        """Positions in one block of keys. It passes through shared memory beside the values and queries."""
        tile_bytes = min(_KEY_TILE_BYTES, self._gpu.shared_memory // 4)
        fitting = triton.next_power_of_2(tile_bytes // (block_d * dtype.itemsize) + 1) // 2  # rounded down
        return max(_MIN_DOT, min(_MAX_KEY_BLOCK, fitting))


def _splits_for(rows: int) -> int:
    """Few rows leave most of the GPU idle, unless several programs share each one's past."""
    if rows <= 8:
        return 8
    return 2 if rows <= 64 else 1
