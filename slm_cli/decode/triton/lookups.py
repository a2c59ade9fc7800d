# mypy: allow-untyped-defs, allow-incomplete-defs
"""The steps that only some models have: norms that no product can absorb, and lookup tables."""

import triton
import triton.language as tl
from torch import Tensor

from slm_cli.arch import lookups
from slm_cli.arch.config import ModelConfig
from slm_cli.decode import fused
from slm_cli.decode.triton.launch import INPUT_COLUMNS, POSITION, SLOT, Gpu, Launch, wait_for_input

_HASH_MULTIPLIER = tl.constexpr(lookups.HASH_MULTIPLIER)
_HASH_MODULUS = tl.constexpr(lookups.HASH_MODULUS)
_HASH_SHIFT = tl.constexpr(lookups.HASH_SHIFT)
_BLOCK = 1024


@triton.jit
def _normalize(
    x, added, gain, bias, eps, WIDTH: tl.constexpr, NORM: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    """x = norm(x), or x += norm(added)."""
    channel = tl.arange(0, BLOCK)
    inside = channel < WIDTH
    place = tl.program_id(0) * WIDTH + channel
    g = tl.load(gain + channel, inside, 0.0)
    wait_for_input(PDL)

    stream = tl.load(x + place, inside, 0.0)
    value = stream if added is None else tl.load(added + place, inside, 0.0)
    if NORM == "layer":
        value = tl.where(inside, value - tl.sum(value) / WIDTH, 0.0)
    value *= tl.rsqrt(tl.sum(value * value) / WIDTH + eps) * g
    if bias is not None:
        value += tl.load(bias + channel, inside, 0.0)
    if added is not None:
        value += stream
    tl.store(x + place, value, inside)


def normalize(
    gpu: Gpu, config: ModelConfig, x: Tensor, added: Tensor | None, gain: Tensor, bias: Tensor | None
) -> Launch:
    rows, width = x.shape
    block = triton.next_power_of_2(width)
    return Launch(
        _normalize, (rows,), x, added, gain, bias, config.norm_eps, width, config.norm, block, pdl=gpu.has_pdl
    )


@triton.jit
def _earlier_token(sequence, position, back: tl.constexpr):
    return tl.load(sequence + position - back, position >= back, 0)


@triton.jit
def _add_rows(
    inputs, history, table, out, length, table_rows, stride, start,
    KEY: tl.constexpr, WIDTH: tl.constexpr, D: tl.constexpr, REPEATS: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """`history` [slots, length] holds each slot's tokens. The embedding has just added this pass's."""
    row = tl.program_id(0)
    position = tl.load(inputs + row * INPUT_COLUMNS + POSITION)
    slot = tl.load(inputs + row * INPUT_COLUMNS + SLOT)
    sequence = history + tl.maximum(slot, 0).to(tl.int64) * length
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channel < WIDTH * REPEATS
    wait_for_input(PDL)

    if KEY == "token":
        key = _earlier_token(sequence, position, 0)
    elif KEY == "previous":
        key = _earlier_token(sequence, position, 1)
    else:  # `arch.lookups.ngram_rows`
        key = tl.zeros((), tl.int64)
        for back in tl.static_range(2 if KEY == "bigram" else 3):
            key = (key + _earlier_token(sequence, position, back) + 1) * _HASH_MULTIPLIER % _HASH_MODULUS
        key = (key ^ (key >> _HASH_SHIFT)) % table_rows
    column = channel // (D * REPEATS) * D + channel % D
    out += row * stride + start + channel
    tl.store(out, tl.load(out, inside) + tl.load(table + key * WIDTH + column, inside).to(tl.float32), inside)


def add_rows(
    gpu: Gpu, step: fused.AddRows, head_dim: int, inputs: Tensor, history: Tensor, table: Tensor, out: Tensor
) -> Launch:
    table_rows, width = table.shape
    grid = len(inputs), triton.cdiv(width * step.repeats, _BLOCK)
    return Launch(
        _add_rows, grid, inputs, history, table, out, history.shape[1], table_rows, out.shape[1], step.start,
        step.key, width, head_dim, step.repeats, _BLOCK, pdl=gpu.has_pdl,
    )  # fmt: skip
