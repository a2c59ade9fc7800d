"""Cross-entropy fused with the head, so that the logits of a whole batch never exist at once."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from slm_cli.arch.config import IGNORED
from slm_cli.model.device import MAX_INNER_SIZE
from slm_cli.model.frozen import project, project_back

ChunkLoss = Callable[[Tensor, Tensor, Tensor, int, bool], tuple[Tensor, Tensor | None]]

_ALIGNMENT = 64  # tensor cores are several times slower on an odd vocabulary such as 50257


def chunk_loss(
    hidden: Tensor, head: Tensor, targets: Tensor, vocab_size: int, with_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    """The loss of each row of `hidden` [N, D], and its gradient with respect to the logits."""
    logits = project(hidden, head)
    logits[:, vocab_size:] = -math.inf
    if logits.dtype == torch.float32 and logits.is_cpu and not torch.compiler.is_compiling():
        logprobs = torch.log_softmax(logits, -1, out=logits)  # the largest tensor of a step, so in place
    else:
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


def target_logprobs(
    hidden: Tensor, head: Tensor, targets: Tensor, rows: int, chunk: ChunkLoss = chunk_loss
) -> Tensor:
    """The log-probability [N] that each row of `hidden` [N, D] gives its target, taken `rows` at a time.

    Unlike `summed_loss`, it allows each row a weight of its own, and a frozen head in 16 bits.
    """
    rows = min(rows, MAX_INNER_SIZE.get(hidden.device.type, rows))
    return _TargetLogprobs.apply(hidden, head, targets[:, None], rows, chunk, torch.is_grad_enabled())


def _for_products(head: Tensor, dtype: torch.dtype) -> Tensor:
    """In 16 bits, padded for tensor cores. A frozen head for fp32 is widened later, a slice at a time."""
    if dtype == torch.float32:
        return head.detach()
    padding = -len(head) % _ALIGNMENT
    return F.pad(head.detach().to(dtype), (0, 0, 0, padding))


def _add_head_gradient(d_head: Tensor, d_logits: Tensor, hidden: Tensor) -> None:
    if hidden.dtype == d_head.dtype:
        d_head.addmm_(d_logits.T, hidden)
    elif hidden.dtype == torch.float16:  # a sum over thousands of rows would overflow
        d_head.add_(d_logits.T @ (hidden / max(len(hidden), 1)), alpha=len(hidden))
    else:
        d_head += d_logits.T @ hidden


def _hidden_gradient(d_logits: Tensor, head: Tensor) -> Tensor:
    """`d_logits @ head`, summed over slices of the vocabulary if the device cannot take it whole."""
    if head.dtype != d_logits.dtype:
        return project_back(d_logits, head)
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
        head = _for_products(head, hidden.dtype)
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
                _add_head_gradient(d_head, d_logits, chunk_hidden)
        if d_head is not None:
            ctx.save_for_backward(torch.cat(d_hidden) * valid, d_head[:vocab_size])
        return (torch.cat(losses) * valid).sum()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden, d_head = ctx.saved_tensors
        return d_hidden * upstream[0], d_head * upstream[0], None, None, None, None


class _TargetLogprobs(torch.autograd.Function):
    """A row's own gradient is taken during the forward pass. The head's needs the logits a second time."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, rows: int, chunk: ChunkLoss, training: bool
    ) -> Tensor:
        ctx.vocab_size, ctx.rows, ctx.chunk = len(head), rows, chunk
        hidden, head = hidden.detach(), _for_products(head, hidden.dtype)
        losses, d_hidden = [], []
        for chunk_hidden, chunk_targets in zip(hidden.split(rows), targets.split(rows), strict=True):
            loss, d_logits = chunk(chunk_hidden, head, chunk_targets, ctx.vocab_size, training)
            losses.append(loss)
            if d_logits is not None:
                d_hidden.append(_hidden_gradient(d_logits, head))
        if training:
            ctx.save_for_backward(hidden, head, targets, torch.cat(d_hidden))
        return -torch.cat(losses).flatten()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, head, targets, d_hidden = ctx.saved_tensors
        weights = -upstream[0][:, None]  # the saved gradients are those of the loss
        d_head = None
        if ctx.needs_input_grad[1]:
            d_head = torch.zeros_like(head, dtype=torch.float32)
            chunks = (tensor.split(ctx.rows) for tensor in (hidden, targets, weights))
            for chunk_hidden, chunk_targets, chunk_weights in zip(*chunks, strict=True):
                _, d_logits = ctx.chunk(chunk_hidden, head, chunk_targets, ctx.vocab_size, True)
                _add_head_gradient(d_head, d_logits, (chunk_hidden * chunk_weights).to(hidden.dtype))
            d_head = d_head[: ctx.vocab_size]
        return (d_hidden * weights).to(hidden.dtype), d_head, None, None, None, None
