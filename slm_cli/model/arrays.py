"""Tensors to NumPy arrays and back, bf16 included, sharing memory where they can."""

import warnings

import ml_dtypes
import numpy as np
import torch


def to_tensor(array: np.ndarray) -> torch.Tensor:
    """A view of `array`. It may be a read-only file mapping, so copy it before writing to it."""
    if array.dtype == ml_dtypes.bfloat16:
        return to_tensor(array.view(np.int16)).view(torch.bfloat16)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return torch.from_numpy(np.require(array, requirements="A"))  # some files align nothing


def to_array(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()
