"""Which device to use, and what arithmetic it is good at."""

import logging
import shutil

import torch

from slm_cli.arch.config import ModelConfig
from slm_cli.errors import SlmError, UsageError

log = logging.getLogger(__name__)

# The largest inner size at which a device's matrix products are right. From 32,767, the GPUs of M1 and M2
# Macs read past the end of the operands (PyTorch issue 195163). torch 2.14 avoids that for most 2-D
# products, but not for batched ones, so the limit holds for every release.
MAX_INNER_SIZE = {"mps": 32_766}


def pick_device(name: str = "auto") -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        if advice := cuda_build_advice():
            log.warning(advice)
        return torch.device(next(kind for kind, present in available.items() if present))
    kind, colon, index = name.lower().partition(":")
    if kind not in available or (colon and not index.isdecimal()):
        raise UsageError(f"Unknown --device {name!r}. Choose from: auto, cpu, cuda, cuda:N, mps.")
    if not available[kind] or (kind == "cuda" and int(index or 0) >= torch.cuda.device_count()):
        advice = cuda_build_advice() if kind == "cuda" else None
        raise SlmError(
            advice or f"torch {torch.__version__} finds no {name} device here. Leave out --device."
        )
    return torch.device(kind, int(index)) if kind == "cuda" and index else torch.device(kind)


def cuda_build_advice() -> str | None:
    """What to tell the owner of an NVIDIA GPU whose torch is CPU-only, as pip's is on Windows."""
    if torch.backends.cuda.is_built() or not shutil.which("nvidia-smi"):
        return None
    return (
        f"This machine has an NVIDIA driver, but torch {torch.__version__} was built without CUDA. To use "
        "the GPU, run `pip uninstall torch`, then the command from https://pytorch.org/get-started/locally/"
    )


def has_fast_bf16(device: torch.device) -> bool:
    """Whether bf16 runs in hardware. Older GPUs and CPUs accept it too, but emulate it very slowly."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return (
        device.type == "cpu"
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and _has_avx512_bf16()
    )


def _has_avx512_bf16() -> bool:
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.cpu._is_avx512_bf16_supported()  # older releases have no public way to ask


def inference_dtype(device: torch.device, config: ModelConfig) -> torch.dtype:
    if device.type == "cuda" and has_fast_bf16(device) and not config.needs_fp32:
        return torch.bfloat16
    return torch.float32
