# mypy: allow-untyped-defs, allow-incomplete-defs
"""The embedding, and the linear layer with its norm, bias, activation and residual sum fused in.

A weight is [N, K]. Under a gated activation it has 2N rows: the gates, and then the values.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from slm_cli.arch.tensors import GATED_ACTIVATIONS
from slm_cli.decode.triton.launch import INPUT_COLUMNS, POSITION, SLOT, TOKEN, Gpu, Launch, wait_for_input

_GEMV_ROWS = 8  # up to here, reading the weights again for each row is faster than tensor cores
_GEMV_WEIGHTS = 8192  # that one block holds in its registers
_GEMV_WIDTH = 16384  # a longer row of weights does not fit there
_WIDE_OUTPUT = 16384  # a matrix with more outputs, such as the head, fills the GPU even with large tiles
_MAX_STAGES = 6


@triton.jit
def _embed(
    inputs, last_tokens, table, position_table, x, history, length, scale,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    inputs += row * INPUT_COLUMNS
    token = tl.load(inputs + TOKEN)
    if token < 0:  # PENDING
        token = tl.load(last_tokens + tl.load(inputs + SLOT))
    if history is not None:
        slot = tl.load(inputs + SLOT)
        place = slot.to(tl.int64) * length + tl.load(inputs + POSITION)
        tl.store(history + place, token, (slot >= 0) & (tl.program_id(1) == 0))
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channel < WIDTH
    value = tl.load(table + token * WIDTH + channel, inside).to(tl.float32) * scale
    if position_table is not None:
        value += tl.load(position_table + tl.load(inputs + POSITION) * WIDTH + channel, inside).to(tl.float32)
    tl.store(x + row * WIDTH + channel, value, inside)


def embed(
    inputs: Tensor,
    last_tokens: Tensor,
    table: Tensor,
    scale: float,
    positions: Tensor | None,
    x: Tensor,
    history: Tensor | None,
) -> Launch:
    """It opens a pass, and is launched without PDL so that all earlier work has ended before any of it."""
    (rows, width), block = x.shape, 1024
    grid = rows, triton.cdiv(width, block)
    length = 0 if history is None else history.shape[1]
    return Launch(
        _embed, grid, inputs, last_tokens, table, positions, x, history, length, scale, width, block
    )


@triton.jit
def _activate(y, gated_value, ACTIVATION: tl.constexpr, GATED: tl.constexpr):
    if ACTIVATION == "relu2":
        y = tl.where(y < 0, 0.0, y * y)
    if ACTIVATION == "swiglu":
        y = y * tl.sigmoid(y)
    if ACTIVATION == "gelu":
        y = 0.5 * y * (1 + tl.erf(y * 0.5**0.5))
    if ACTIVATION == "gelu_tanh" or ACTIVATION == "geglu":
        # (1 + tanh u) / 2 is the sigmoid of 2u, and the constant is sqrt(8 / pi).
        y = y * tl.sigmoid(1.5957691216057308 * (y + 0.044715 * y * y * y))
    if GATED:
        y *= gated_value
    return y


@triton.jit
def _gemv(
    x, weight, bias, gain, norm_bias, out, eps, N: tl.constexpr, K: tl.constexpr,
    NORM: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, RESIDUAL: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Matrix times vector, for one row of x. Whole rows of the weight wait in registers for the input."""
    row = tl.program_id(0)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    k = tl.arange(0, BLOCK_K)
    tile, inside = weight + n[:, None] * K + k, (n[:, None] < N) & (k < K)
    w = tl.load(tile, inside, 0.0)
    if GATED:
        w_value = tl.load(tile + N * K, inside, 0.0)
    if gain is not None:
        g = tl.load(gain + k, k < K, 0.0)
    wait_for_input(PDL)

    v = tl.load(x + row * K + k, k < K, 0.0).to(tl.float32)
    residual = tl.load(out + row * N + n, n < N) if RESIDUAL else 0.0
    scale = 1.0
    if NORM == "rms":  # its scale is applied after the product, so that the two sums overlap
        scale = tl.rsqrt(tl.sum(v * v) / K + eps)
        v *= g
    if NORM == "layer":
        v = tl.where(k < K, v - tl.sum(v) / K, 0.0)
        v = v * tl.rsqrt(tl.sum(v * v) / K + eps) * g
        if norm_bias is not None:
            v += tl.load(norm_bias + k, k < K, 0.0)
    y = tl.sum(w * v, 1) * scale
    gated_value = tl.sum(w_value * v, 1) * scale if GATED else 0.0
    if bias is not None:
        y += tl.load(bias + n, n < N, 0.0)
        if GATED:
            gated_value += tl.load(bias + N + n, n < N, 0.0)
    tl.store(out + row * N + n, residual + _activate(y, gated_value, ACTIVATION, GATED), n < N)


@triton.jit
def _mean_and_inverse_std(x_rows, real, eps, K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr):
    """LayerNorm's statistics [BLOCK_M, 1], in two passes, since a large mean would swamp the variance."""
    sums = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    for start in tl.range(0, K, BLOCK_K, num_stages=1):
        k = start + tl.arange(0, BLOCK_K)
        sums += tl.load(x_rows + k, real & (k < K), 0.0)
    mean = tl.sum(sums, 1, keep_dims=True) / K
    squares = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    for start in tl.range(0, K, BLOCK_K, num_stages=1):
        k = start + tl.arange(0, BLOCK_K)
        centred = tl.where(k < K, tl.load(x_rows + k, real & (k < K), 0.0) - mean, 0.0)
        squares += centred * centred
    return mean, tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / K + eps)


@triton.jit
def _gemm(
    x, weight, bias, gain, norm_bias, out, eps, rows, N: tl.constexpr, K: tl.constexpr,
    NORM: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, RESIDUAL: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The same as a tiled GEMM on tensor cores, for larger batches."""
    m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    x_rows, real = x + m[:, None] * K, m[:, None] < rows
    y = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    gated_value = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    squares = tl.zeros((BLOCK_M,), tl.float32)
    wait_for_input(PDL)

    if NORM == "layer":
        mean, inverse_std = _mean_and_inverse_std(x_rows, real, eps, K, BLOCK_M, BLOCK_K)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        v = tl.load(x_rows + k, real & (k < K), 0.0)
        if NORM == "rms":
            squares += tl.sum(v * v, 1)
        if NORM == "layer":
            v = (v - mean) * inverse_std
        if gain is not None:
            v *= tl.load(gain + k, k < K, 0.0)
        if norm_bias is not None:
            v += tl.load(norm_bias + k, k < K, 0.0)
        v = v.to(weight.dtype.element_ty)
        tile, inside = weight + n * K + k[:, None], (n < N) & (k[:, None] < K)
        y = tl.dot(v, tl.load(tile, inside, 0.0), y, input_precision="ieee")
        if GATED:
            gated_value = tl.dot(v, tl.load(tile + N * K, inside, 0.0), gated_value, input_precision="ieee")
    if NORM == "rms":
        scale = tl.rsqrt(squares / K + eps)[:, None]
        y *= scale
        gated_value *= scale
    if bias is not None:
        y += tl.load(bias + n, n < N, 0.0)
        if GATED:
            gated_value += tl.load(bias + N + n, n < N, 0.0)
    y = _activate(y, gated_value, ACTIVATION, GATED)
    target, inside = out + m[:, None] * N + n, real & (n < N)
    if RESIDUAL:
        y += tl.load(target, inside)
    tl.store(target, y, inside)


def linear(
    gpu: Gpu,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor,
    *,
    norm: str,
    gain: Tensor | None,
    norm_bias: Tensor | None,
    eps: float,
    activation: str,
    residual: bool,
) -> Launch:
    (rows, k), n = x.shape, out.shape[1]
    operands = x, weight, bias, gain, norm_bias, out, eps
    fusions = norm, activation, activation in GATED_ACTIVATIONS, residual
    if rows <= _GEMV_ROWS and k <= _GEMV_WIDTH:
        block_k = triton.next_power_of_2(k)
        block_n = max(1, min(_GEMV_WEIGHTS // block_k, triton.next_power_of_2(n)))
        grid = rows, triton.cdiv(n, block_n)
        return Launch(_gemv, grid, *operands, n, k, *fusions, block_n, block_k, pdl=gpu.has_pdl)

    block_m, block_n, block_k = 16 if rows <= 64 else 32, 32, 128
    if n > _WIDE_OUTPUT:
        block_m, block_n, block_k = min(64, max(16, rows)), 128, 64
    if weight.dtype == torch.float32:
        block_k //= 2
    # Software pipelining keeps a tile of each operand in shared memory for every stage.
    weight_tiles = len(weight) // n
    stage_bytes = block_k * (block_m * x.itemsize + weight_tiles * block_n * weight.itemsize)
    stages = max(2, min(_MAX_STAGES, gpu.shared_memory // stage_bytes))
    grid = triton.cdiv(rows, block_m), triton.cdiv(n, block_n)
    blocks = block_m, block_n, block_k
    return Launch(_gemm, grid, *operands, rows, n, k, *fusions, *blocks, pdl=gpu.has_pdl, num_stages=stages)
