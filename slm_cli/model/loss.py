"""Cross-entropy fused with the head, so that the logits of a whole batch never exist at once."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from slm_cli.arch.config import IGNORED
from slm_cli.model.device import MAX_INNER_SIZE

ChunkLoss = Callable[[Tensor, Tensor, Tensor, int, bool], tuple[Tensor, Tensor | None]]

_ALIGNMENT = 64  # tensor cores are several times slower on an odd vocabulary such as 50257


def chunk_loss(
    hidden: Tensor, head: Tensor, targets: Tensor, vocab_size: int, with_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    """The loss of each row of `hidden` [N, D], and its gradient with respect to the logits."""
    logits = hidden @ head.T
    logits[:, vocab_size:] = -math.inf
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    target_logprob = logprobs.gather(1, targets)
    if not with_gradient:
        return -target_logprob, None
    # d loss / d logits = softmax - one_hot. At the target, expm1 gives p - 1 without cancellation.
    gradient = logprobs.exp_().to(hidden.dtype)
    return -target_logprob, gradient.scatter_(1, targets, target_logprob.expm1().to(hidden.dtype))


def summed_loss(
    hidden: Tensor, head: Tensor, targets: Tensor, rows: int, chunk: ChunkLoss = chunk_loss
) -> Tensor:
    """The sum of the losses of `hidden` [B, T, D] against `targets` [B, T], taken `rows` at a time."""
    rows = min(rows, MAX_INNER_SIZE.get(hidden.device.type, rows))  # the head's gradient sums over the rows
    return _HeadLoss.apply(
        hidden.flatten(0, 1), head, targets.reshape(-1, 1), rows, chunk, torch.is_grad_enabled()
    )


def _hidden_gradient(d_logits: Tensor, head: Tensor) -> Tensor:
    """`d_logits @ head`, summed over slices of the vocabulary if the device cannot take it whole."""
    limit = MAX_INNER_SIZE.get(head.device.type)
    if limit is None or len(head) <= limit:
        return d_logits @ head
    slices = math.ceil(len(head) / limit)
    pairs = zip(d_logits.chunk(slices, dim=1), head.chunk(slices), strict=True)
    return torch.stack([columns.contiguous() @ rows for columns, rows in pairs]).sum(0)


class _HeadLoss(torch.autograd.Function):
    """Takes both gradients during the forward pass, while each chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, rows: int, chunk: ChunkLoss, training: bool
    ) -> Tensor:
        vocab_size = len(head)
        head = head.detach().to(hidden.dtype)
        if head.dtype != torch.float32:
            padded_size = math.ceil(vocab_size / _ALIGNMENT) * _ALIGNMENT
            head = F.pad(head, (0, 0, 0, padded_size - vocab_size))
        valid = targets != IGNORED
        # An ignored position becomes a zero state with target 0, so it adds nothing to the head's gradient.
        hidden, targets = hidden.detach() * valid, targets * valid
        losses, d_hidden = [], []
        d_head = torch.zeros_like(head, dtype=torch.float32) if training else None
        for chunk_hidden, chunk_targets in zip(hidden.split(rows), targets.split(rows), strict=True):
            loss, d_logits = chunk(chunk_hidden, head, chunk_targets, vocab_size, training)
            losses.append(loss)
            if d_logits is not None and d_head is not None:
                d_hidden.append(_hidden_gradient(d_logits, head))
                if head.dtype == d_head.dtype:
                    d_head.addmm_(d_logits.T, chunk_hidden)
                elif head.dtype == torch.float16:  # a sum over thousands of rows would overflow
                    d_head.add_(d_logits.T @ (chunk_hidden / len(chunk_hidden)), alpha=len(chunk_hidden))
                else:
                    d_head += d_logits.T @ chunk_hidden
        if d_head is not None:
            ctx.save_for_backward(torch.cat(d_hidden) * valid, d_head[:vocab_size])
        return (torch.cat(losses) * valid).sum()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden, d_head = ctx.saved_tensors
        return d_hidden * upstream[0], d_head * upstream[0], None, None, None, None
