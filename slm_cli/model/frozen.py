"""Products with a frozen matrix that is held in 16 bits, for a device that computes in fp32.

A slice of rows is widened just before it is used, while it is in the cache. These are for hand-written
forward and backward passes, since autograd would keep every widened copy.
"""

import torch
from torch import Tensor

_SLICE_VALUES = 1 << 21


def project(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` for x [N, inputs], in the dtype of x."""
    if x.dtype == weight.dtype:
        return x @ weight.T
    result = x.new_empty(len(x), len(weight))
    for rows in _slices(weight):
        torch.mm(x, weight[rows].to(x.dtype).T, out=result[:, rows])
    return result


def project_back(gradient: Tensor, weight: Tensor) -> Tensor:
    """`gradient @ weight` for gradient [N, outputs], likewise."""
    first, *others = _slices(weight)
    result = gradient[:, first] @ weight[first].to(gradient.dtype)
    for rows in others:
        result.addmm_(gradient[:, rows], weight[rows].to(gradient.dtype))
    return result


def _slices(weight: Tensor) -> list[slice]:
    rows = max(1, _SLICE_VALUES // weight.shape[1])
    return [slice(start, start + rows) for start in range(0, len(weight), rows)]
