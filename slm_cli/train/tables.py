"""Row-wise RMSprop for lookup tables, of which a step reads only a few rows.

Without momentum, a row that was not read does not move. So a sparse gradient needs work only on its own
rows, and a dense one gives the same result. The state is one mean square for each row.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from slm_cli.train.muon import Scalar

_BETA = 0.96
_MIN_MEAN_SQUARE = 1e-20  # serves as epsilon, and keeps the state of unread rows from becoming denormal
_DECAY_EVERY = 8  # steps: weight decay is the one thing that touches every row


def use_sparse_gradients(model: nn.Module) -> None:
    """For a CPU. Their size depends on the batch, so on a GPU the host would have to wait for it."""
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            module.sparse = True


class RowwiseRmsProp:
    def __init__(self, tables: Mapping[str, Tensor]) -> None:
        self._tables = tables
        self._mean_squares = {name: table.new_zeros(len(table), 1) for name, table in tables.items()}

    def state_dict(self) -> dict[str, Tensor]:
        """The keys are the stored format, and never change."""
        return {f"{name}.row_square": tensor for name, tensor in self._mean_squares.items()}

    def step(
        self, lr: Scalar, weight_decay: float, updates: Tensor, grad_scale: Tensor, apply: Tensor
    ) -> None:
        """Gradients, coalesced if sparse, are divided by `grad_scale`. `apply` is 1, or 0 to change nothing.

        `updates` counts the steps that were applied, this one included.
        """
        for name, table in self._tables.items():
            assert table.grad is not None
            is_sparse, mean_square = table.grad.is_sparse, self._mean_squares[name]
            if weight_decay:
                is_due = apply * (updates % _DECAY_EVERY == 0)
                if not is_sparse or is_due:  # only on a CPU may the host look
                    table.mul_(torch.exp(-is_due * _DECAY_EVERY * lr * weight_decay))

            rows = table.grad.indices()[0] if is_sparse else slice(None)
            gradient = table.grad.values() if is_sparse else table.grad
            gradient.div_(grad_scale).nan_to_num_(0, 0, 0)  # a skipped step multiplies by 0, which keeps NaN
            squares = torch.linalg.vector_norm(gradient, dim=1, keepdim=True).square_() / table.shape[1]
            weight = apply * (1 - _BETA)
            mean_square.mul_(1 - weight).clamp_(min=apply * _MIN_MEAN_SQUARE)
            mean_square[rows] += weight * squares.nan_to_num_(0, 0)
            step_sizes = -lr * apply * mean_square[rows].clamp(min=_MIN_MEAN_SQUARE).rsqrt()
            if isinstance(rows, Tensor):
                table.index_add_(0, rows, gradient.mul_(step_sizes))
            else:
                table.addcmul_(gradient, step_sizes)
