"""Which device to use, and what arithmetic it is good at."""

import torch

from slm_cli.errors import SlmError, UsageError


def pick_device(name: str = "auto") -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        return torch.device(next(kind for kind, present in available.items() if present))
    kind, colon, index = name.lower().partition(":")
    if kind not in available or (colon and not index.isdecimal()):
        raise UsageError(f"Unknown --device {name!r}. Choose from: auto, cpu, cuda, cuda:N, mps.")
    if not available[kind] or (kind == "cuda" and int(index or 0) >= torch.cuda.device_count()):
        raise SlmError(f"torch {torch.__version__} finds no {name} device here. Leave out --device.")
    return torch.device(kind, int(index)) if kind == "cuda" and index else torch.device(kind)


def has_fast_bf16(device: torch.device) -> bool:
    """Whether bf16 runs in hardware. Older GPUs and CPUs accept it too, but emulate it very slowly."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return (
        device.type == "cpu"
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and torch.cpu._is_avx512_bf16_supported()
    )


def inference_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" and has_fast_bf16(device) else torch.float32
