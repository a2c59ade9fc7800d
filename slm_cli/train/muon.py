"""Muon (Jordan et al., 2024): Nesterov momentum, orthogonalised, for the matrices inside the blocks."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from slm_cli.arch.tensors import TensorSpec
from slm_cli.train.distributed import World

Scalar = float | Tensor
"""A number that changes from step to step. In a CUDA graph it must be a tensor on the device."""

# Matrices of one shape are updated as a stack, of up to this many values. A GPU wants few, large kernels;
# elsewhere a stack should stay in the cache.
_MAX_STACK_VALUES_CUDA = 1 << 26
_MAX_STACK_VALUES = 1 << 21
_UPDATE_RMS = 0.2  # about that of AdamW's update, so that one learning rate serves both

# (a, b, c) of x -> ax + bx³ + cx⁵, applied in turn to the singular values. Each is the minimax fit to 1 on
# the range that the one before leaves, as in Polar Express (Amsel et al., 2025), widened by 2% for bf16.
# Together they take [0.007, 1] into [0.95, 1.05].
_NEWTON_SCHULZ_COEFFICIENTS = (
    (7.3851, -20.1776, 14.2126),
    (4.0205, -3.3280, 0.7128),
    (2.9333, -2.1196, 0.4406),
    (2.0588, -1.4098, 0.3707),
)


def orthogonalise(x: Tensor) -> Tensor:
    """Newton-Schulz iteration: each matrix of the stack `x`, with its singular values pushed towards 1."""
    is_wide = x.shape[1] <= x.shape[2]
    for iteration, (a, b, c) in enumerate(_NEWTON_SCHULZ_COEFFICIENTS):
        gram = x @ x.mT if is_wide else x.mT @ x  # the smaller of the two
        if iteration == 0:
            # Scale the singular values to at most 1. The Gram matrix's Frobenius norm bounds the largest
            # more tightly than that of x would.
            bound = torch.linalg.vector_norm(gram, dim=(1, 2), keepdim=True, dtype=torch.float32)
            bound = bound * 1.02 + 1e-18
            gram, x = gram / bound.to(x.dtype), x * bound.rsqrt().to(x.dtype)
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)  # b·G + c·G²
        left, right = (polynomial, x) if is_wide else (x, polynomial)
        x = torch.baddbmm(x, left, right, beta=a)
    return x


class _Matrix(NamedTuple):
    """Some rows of a parameter. Q, K and V, and gate and up, share a tensor but are orthogonalised apart."""

    state_key: str  # the stored format, which never changes
    parameter: Tensor
    rows: slice

    @property
    def weights(self) -> Tensor:
        return self.parameter[self.rows]

    @property
    def gradient(self) -> Tensor:
        assert self.parameter.grad is not None
        return self.parameter.grad[self.rows]


class _Stack(NamedTuple):
    matrices: list[_Matrix]
    momentum_buffer: Tensor  # [matrices, rows, columns]


class Muon:
    """Every rank keeps all the momentum, so that any can save it, but orthogonalises only its shard."""

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        specs: Mapping[str, TensorSpec],
        dtype: torch.dtype,
        world: World,
    ) -> None:
        self._dtype, self._world = dtype, world
        by_shape = defaultdict(list)
        for name, parameter in parameters.items():
            start = 0
            for index, rows in enumerate(specs[name].parts):
                matrix = _Matrix(f"{name}.momentum.{index}", parameter, slice(start, start + rows))
                by_shape[rows, parameter.shape[1]].append(matrix)
                start += rows
        max_values = _MAX_STACK_VALUES_CUDA if world.device.type == "cuda" else _MAX_STACK_VALUES
        self._stacks: list[_Stack] = []
        for (rows, columns), matrices in by_shape.items():
            count = max(1, max_values // (rows * columns)) * world.size
            for start in range(0, len(matrices), count):
                members = matrices[start : start + count]
                self._stacks.append(
                    _Stack(members, torch.zeros(len(members), rows, columns, device=world.device))
                )

    def state_dict(self) -> dict[str, Tensor]:
        return {
            matrix.state_key: stack.momentum_buffer[index]
            for stack in self._stacks
            for index, matrix in enumerate(stack.matrices)
        }

    def step(
        self, lr: Scalar, momentum: Scalar, weight_decay: float, grad_scale: Tensor, apply: Tensor
    ) -> None:
        """Gradients are divided by `grad_scale` first. `apply` is 1, or 0 to change nothing."""
        gradient_weight = apply * (1 - momentum)
        decay_factor = 1 - apply * (lr * weight_decay)
        for matrices, momentum_buffer in self._stacks:
            gradient = torch.stack([matrix.gradient for matrix in matrices])
            # 0 × NaN is NaN, so a skipped step must clear it before `apply` can mask it.
            gradient.div_(grad_scale).nan_to_num_(0, 0, 0)
            momentum_buffer.lerp_(gradient, gradient_weight)
            update = self._orthogonalised(gradient.lerp_(momentum_buffer, momentum))  # Nesterov
            # An orthogonal matrix has an RMS of 1 / √(its longer side).
            step_size = -lr * _UPDATE_RMS * max(update.shape[1:]) ** 0.5
            update.mul_(apply * step_size)
            weights = [matrix.weights for matrix in matrices]
            torch._foreach_mul_(weights, decay_factor)  # torch's documented multi-tensor operations
            torch._foreach_add_(weights, update.unbind())

    def _orthogonalised(self, stack: Tensor) -> Tensor:
        """In place. Each rank works on its shard, and then all exchange their results."""
        mine = stack[self._world.shard(len(stack))]
        # Row equilibration: normalise each row before Newton-Schulz, so that neurons with small gradients
        # still get full-size updates.
        mine /= torch.linalg.vector_norm(mine, dim=2, keepdim=True) + 1e-15
        return stack.copy_(self._world.all_gather(orthogonalise(mine.to(self._dtype)), len(stack)))
