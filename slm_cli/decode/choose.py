"""Which back end runs a checkpoint."""

import ctypes
import os
from collections.abc import Mapping
from typing import get_args

import numpy as np

from slm_cli.arch.config import ModelConfig
from slm_cli.decode.backend import Backend
from slm_cli.decode.settings import BackendName, Quantization
from slm_cli.errors import UsageError, suggest


def choose_backend(name: BackendName, device: str, quantize: str | None, compile: bool) -> BackendName:
    """Resolve "auto", and refuse options that the back end would have to ignore."""
    if name not in get_args(BackendName):
        raise UsageError(f"Unknown back end {name!r}. {suggest(name, get_args(BackendName))}")
    if quantize not in (None, *get_args(Quantization)):
        raise UsageError(f"Unknown quantization {quantize!r}. {suggest('', get_args(Quantization))}")
    if name == "auto":
        if device.startswith("cuda") or (device == "auto" and not quantize and _has_cuda()):
            name = "cuda-graph"
        else:
            name = "cpu" if device in ("auto", "cpu") else "torch"
    if name == "cpu" and device not in ("auto", "cpu"):
        raise UsageError(f"--backend cpu cannot run on --device {device}. Leave one of them out.")
    if name == "cuda-graph" and not device.startswith(("auto", "cuda")):
        raise UsageError(f"--backend cuda-graph cannot run on --device {device}. Leave one of them out.")
    if quantize and name != "cpu":
        raise UsageError(
            f"--quantize {quantize} runs only on the CPU kernels. Leave out --backend and --device."
        )
    if compile and name != "cuda-graph":
        raise UsageError("--compile applies only to the cuda-graph back end, on a GPU. Leave it out.")
    return name


def open_backend(
    name: BackendName,
    config: ModelConfig,
    weights: Mapping[str, np.ndarray],
    *,
    device: str = "auto",
    quantize: str | None = None,
    threads: int | None = None,
    compile: bool = False,
) -> Backend:
    """Build the back end that `choose_backend` named. Each one imports only what it needs."""
    if threads is not None and threads < 1:
        raise UsageError(f"--threads must be 1 or more, not {threads}.")
    if name == "cpu":
        from slm_cli.decode.cpu.backend import CpuBackend

        return CpuBackend(config, weights, quantize=quantize, threads=threads)

    import torch

    from slm_cli.decode.cuda_graph import GraphBackend
    from slm_cli.decode.torch_backend import TorchBackend
    from slm_cli.machine import usable_cpus
    from slm_cli.model.device import inference_dtype, pick_device
    from slm_cli.model.transformer import Transformer

    torch.set_num_threads(min(threads or torch.get_num_threads(), usable_cpus()))
    target = pick_device("cuda" if name == "cuda-graph" and device == "auto" else device)
    model = Transformer.from_weights(config, weights, target, inference_dtype(target)).eval()
    return GraphBackend(model, compile=compile) if name == "cuda-graph" else TorchBackend(model)


def _has_cuda() -> bool:
    try:  # torch takes seconds to import, so ask it only where there is a driver
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    import torch

    return torch.cuda.is_available()
