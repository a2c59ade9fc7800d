"""RMSNorm and attention with hand-written backward passes, for uncompiled training on a CPU.

There torch has no fused RMS norm, and its attention kernel runs far below the speed of its matrix products.
"""

from typing import Any

import torch
from torch import Tensor

from slm_cli.model import fingerprint

_BLOCK_ROWS = 256
_KEPT_LENGTH = 512  # longer sequences compute their probabilities again, so memory stays linear


def applies(x: Tensor) -> bool:
    return x.requires_grad and x.device.type == "cpu" and not torch.compiler.is_compiling()


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x = x.contiguous()
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True).float()
        scale = norm.square_().div_(len(weight)).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale.to(x.dtype)).mul_(weight.to(x.dtype))

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale = ctx.saved_tensors
        dy = upstream[0].contiguous()
        # RMSNorm is LayerNorm without the mean, so borrow LayerNorm's fused backward with a mean of zero.
        dx, d_weight, _ = torch.ops.aten.native_layer_norm_backward(
            dy, x, weight.shape, torch.zeros_like(scale), scale, weight, None, (True, True, False)
        )
        # That kernel still subtracts the gradient through the mean, so add it back.
        centring = (dy @ weight.to(dy.dtype)[:, None]) * (scale / len(weight))
        return dx.add_(centring.to(dx.dtype)), d_weight, None


class CausalAttention(torch.autograd.Function):
    """q [B, H, T, d] and k, v [B, K, T, d], as blockwise matrix products.

    A block meets only the keys up to its end, and the query heads that share a KV head go as one matrix.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        batch, kv_heads, length, _ = ctx.shape = k.shape
        q, k, v = _fold(q, kv_heads), k.flatten(0, 1).contiguous(), v.flatten(0, 1).contiguous()
        outputs, kept = [], []
        for rows, end in _blocks(q, length):
            weights = _probabilities(q[:, rows], k[:, :end], q.shape[1] // length)
            outputs.append(weights @ v[:, :end])
            if length <= _KEPT_LENGTH:
                kept.append(weights)
        ctx.save_for_backward(q, k, v, *kept)
        return _unfold(torch.cat(outputs, 1), batch, length)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, ...]:
        q, k, v, *kept = ctx.saved_tensors
        batch, kv_heads, length, size = ctx.shape
        dy, dq = _fold(upstream[0], kv_heads), []
        dk, dv = torch.zeros_like(k, dtype=torch.float32), torch.zeros_like(v, dtype=torch.float32)
        for index, (rows, end) in enumerate(_blocks(q, length)):
            weights = kept[index] if kept else _probabilities(q[:, rows], k[:, :end], q.shape[1] // length)
            d_weights = dy[:, rows] @ v[:, :end].mT
            # Softmax's fused backward, weights * (d_weights - sum(weights * d_weights)), has no public name.
            # Written out it takes more passes and rounds differently, which would change resumed runs.
            d_scores = torch.ops.aten._softmax_backward_data(d_weights, weights, -1, q.dtype)
            dq.append(d_scores @ k[:, :end])
            dk[:, :end].add_(d_scores.mT @ q[:, rows], alpha=size**-0.5)
            dv[:, :end].add_(weights.mT @ dy[:, rows])
        return (
            _unfold(torch.cat(dq, 1).mul_(size**-0.5), batch, length),
            dk.view(ctx.shape),
            dv.view(ctx.shape),
        )


def _fold(x: Tensor, kv_heads: int) -> Tensor:
    """[B, H, T, d] as [B·K, T·G, d], where G query heads share each KV head."""
    return x.unflatten(1, (kv_heads, -1)).transpose(2, 3).contiguous().flatten(2, 3).flatten(0, 1)


def _unfold(x: Tensor, batch: int, length: int) -> Tensor:
    """The inverse of `_fold`, laid out by position, as the layers around attention want it."""
    by_position = x.unflatten(0, (batch, -1)).unflatten(2, (length, -1)).transpose(1, 2)
    return by_position.flatten(2, 3).transpose(1, 2)


def _blocks(q: Tensor, length: int) -> list[tuple[slice, int]]:
    """Each block's rows of the folded `q`, and how many keys it sees."""
    group = q.shape[1] // length
    step = max(1, _BLOCK_ROWS // group // 64) * 64  # positions in a block: a multiple of 64
    return [(slice(at * group, (at + step) * group), min(at + step, length)) for at in range(0, length, step)]


def _probabilities(q: Tensor, k: Tensor, group: int) -> Tensor:
    """The attention weights of a block of folded queries, whose positions are the last of those in `k`."""
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    count = q.shape[1] // group
    future = q.new_full((count, count), -torch.inf).triu_(1)
    scores[..., -count:].unflatten(1, (count, group)).add_(future[:, None])
    return scores.softmax(-1)


fingerprint.watch(__name__)
