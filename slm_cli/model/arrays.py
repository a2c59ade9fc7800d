"""Moving values between NumPy and torch (bf16 included, sharing memory where possible), and to a GPU."""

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


def to_device(values: torch.Tensor | np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy to the device. From pinned memory, the copy queues behind a GPU's work and the host goes on."""
    tensor = torch.as_tensor(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def copy_into(target: torch.Tensor, values: np.ndarray) -> None:
    """The same, into a tensor whose address a graph holds. `values` may be changed again at once."""
    tensor = torch.from_numpy(values)
    target.copy_(tensor.pin_memory() if target.is_cuda else tensor, non_blocking=target.is_cuda)
