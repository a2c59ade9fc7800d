"""Muon (Jordan et al., 2024): momentum, orthogonalised, for the matrices inside the blocks."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from slm_cli.arch.tensors import TensorSpec
from slm_cli.train.world import World

_STACK_VALUES = {"cuda": 1 << 26}  # matrices of one shape are stacked up to this size
_SMALL_STACK_VALUES = 1 << 21  # elsewhere a stack should stay in the cache
_UPDATE_RMS = 0.2  # about AdamW's, so that one learning rate serves both

# (a, b, c) of x -> ax + bx³ + cx⁵, applied in turn to the singular values. Each is the minimax fit to 1 on
# the range that the one before leaves, as in Polar Express (Amsel et al., 2025), widened by 2% for bf16.
# Together they take [0.007, 1] into [0.95, 1.05].
_POLYNOMIALS = (
    (7.3851, -20.1776, 14.2126),
    (4.0205, -3.3280, 0.7128),
    (2.9333, -2.1196, 0.4406),
    (2.0588, -1.4098, 0.3707),
)


def orthogonalise(x: Tensor) -> Tensor:
    """Each matrix of the stack `x` with its singular values pushed towards 1."""
    wide = x.shape[1] <= x.shape[2]
    for turn, (a, b, c) in enumerate(_POLYNOMIALS):
        gram = x @ x.mT if wide else x.mT @ x
        if turn == 0:  # bounds the largest singular value more tightly than the norm of x would
            bound = (
                torch.linalg.vector_norm(gram, dim=(1, 2), keepdim=True, dtype=torch.float32) * 1.02 + 1e-18
            )
            gram, x = gram / bound.to(x.dtype), x * bound.rsqrt().to(x.dtype)
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, *((factor, x) if wide else (x, factor)), beta=a)
    return x


class _Piece(NamedTuple):
    """Q, K and V, and gate and up, share a tensor but are orthogonalised apart."""

    name: str
    parameter: Tensor
    rows: slice


class Muon:
    """Every rank keeps all the momentum, so any can save it, but orthogonalises only its share."""

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        table: Mapping[str, TensorSpec],
        dtype: torch.dtype,
        world: World,
    ) -> None:
        self.dtype, self.world = dtype, world
        by_shape = defaultdict(list)
        for name, parameter in parameters.items():
            start = 0
            for index, rows in enumerate(table[name].parts):
                piece = _Piece(f"{name}.momentum.{index}", parameter, slice(start, start + rows))
                by_shape[rows, parameter.shape[1]].append(piece)
                start += rows
        limit = _STACK_VALUES.get(world.device.type, _SMALL_STACK_VALUES)
        self.stacks: list[tuple[list[_Piece], Tensor]] = []
        for (rows, columns), pieces in by_shape.items():
            count = max(1, limit // (rows * columns)) * world.size
            for start in range(0, len(pieces), count):
                stack = pieces[start : start + count]
                self.stacks.append((stack, torch.zeros(len(stack), rows, columns, device=world.device)))

    def state(self) -> dict[str, Tensor]:
        return {piece.name: momentum[i] for pieces, momentum in self.stacks for i, piece in enumerate(pieces)}

    def step(self, lr: float, beta: float, weight_decay: float, divisor: Tensor, go: Tensor) -> None:
        """Gradients are divided by `divisor` first. `go` is 1, or 0 to change nothing."""
        blend, shrink = go * (1 - beta), 1 - go * (lr * weight_decay)
        for pieces, momentum in self.stacks:
            gradient = torch.stack([piece.parameter.grad[piece.rows] for piece in pieces])  # type: ignore[index]
            gradient.div_(divisor).nan_to_num_(0, 0, 0)
            momentum.lerp_(gradient, blend)
            ahead = gradient.lerp_(momentum, beta)[self.world.share(len(pieces))]  # Nesterov
            ahead /= torch.linalg.vector_norm(ahead, dim=2, keepdim=True) + 1e-15  # no neuron is left behind
            update = self.world.gather(orthogonalise(ahead.to(self.dtype)), len(pieces))
            update = gradient.copy_(update).mul_(go * (-lr * _UPDATE_RMS * max(update.shape[1:]) ** 0.5))
            weights = [piece.parameter[piece.rows] for piece in pieces]
            torch._foreach_mul_(weights, shrink)
            torch._foreach_add_(weights, update.unbind())
