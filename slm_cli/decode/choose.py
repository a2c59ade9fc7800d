"""Which back end runs a checkpoint: the fastest that computes what the torch model does."""

import ctypes
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import get_args

import numpy as np

from slm_cli.arch.config import ModelConfig
from slm_cli.decode.backend import Backend
from slm_cli.decode.settings import BackendName, Quantization
from slm_cli.errors import SlmError, UsageError, suggest
from slm_cli.machine import usable_cpus

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BackendOptions:
    """What the user asked for. An option that the back end would have to ignore is refused."""

    name: BackendName = "auto"
    device: str = "auto"
    quantize: Quantization | None = None
    threads: int | None = None
    compile: bool = False

    def __post_init__(self) -> None:
        name, device = self.name, self.device
        if name not in get_args(BackendName):
            raise UsageError(f"Unknown back end {name!r}. {suggest(name, get_args(BackendName))}")
        if self.quantize not in (None, *get_args(Quantization)):
            raise UsageError(f"Unknown quantization {self.quantize!r}. {suggest('', get_args(Quantization))}")
        if self.threads is not None and self.threads < 1:
            raise UsageError(f"--threads must be 1 or more, not {self.threads}.")
        on_cpu, on_cuda = device in ("auto", "cpu"), device.startswith(("auto", "cuda"))
        if (name == "cpu" and not on_cpu) or (name == "cuda-graph" and not on_cuda):
            raise UsageError(f"--backend {name} cannot run on --device {device}. Leave one of them out.")
        if self.quantize and not (name in ("auto", "cpu") and on_cpu):
            raise UsageError(
                f"--quantize {self.quantize} runs only on the CPU kernels. Leave out --backend and --device."
            )
        if self.compile and "cuda-graph" not in self.candidates():
            raise UsageError("--compile applies only to the cuda-graph back end, on a GPU. Leave it out.")

    def candidates(self) -> list[BackendName]:
        """The back ends that fit these options on this machine, fastest first."""
        if self.name != "auto":
            return [self.name]
        if self.quantize:
            return ["cpu"]
        if self.device.startswith("cuda") or (self.device == "auto" and _has_cuda()):
            return ["cuda-graph"]
        return ["cpu", "torch"] if self.device in ("auto", "cpu") else ["torch"]


def open_backend(options: BackendOptions, config: ModelConfig, weights: Mapping[str, np.ndarray]) -> Backend:
    """Build the first candidate that runs this model. Each imports only what it needs."""
    names = options.candidates()
    for name, fallback in zip(names, [*names[1:], None], strict=True):
        reason = _backend_class(name).unsupported(config)
        if reason is None:
            break
        if fallback is None:
            option = f"--quantize {options.quantize}" if options.quantize else f"--backend {name}"
            raise SlmError(f"{option} cannot run this model: {reason}. Leave that option out.")
        logger.warning(f"Using the {fallback} back end, because {reason}.")
    if name == "cpu":
        from slm_cli.decode.cpu.backend import CpuBackend

        return CpuBackend(config, weights, quantize=options.quantize, threads=options.threads)
    return _open_on_torch(name, options, config, weights)


def _backend_class(name: BackendName) -> type[Backend]:
    if name == "cpu":
        from slm_cli.decode.cpu.backend import CpuBackend

        return CpuBackend
    from slm_cli.decode.cuda_graph import GraphBackend
    from slm_cli.decode.torch_backend import TorchBackend

    return GraphBackend if name == "cuda-graph" else TorchBackend


def _open_on_torch(
    name: BackendName, options: BackendOptions, config: ModelConfig, weights: Mapping[str, np.ndarray]
) -> Backend:
    import torch

    from slm_cli.decode.cuda_graph import GraphBackend
    from slm_cli.decode.torch_backend import TorchBackend
    from slm_cli.model.device import inference_dtype, pick_device
    from slm_cli.model.transformer import Transformer

    device = options.device
    if device == "auto" and name != "torch":
        device = "cuda"
    elif device == "auto" and options.name == "auto":  # standing in for the CPU kernels
        device = "cpu"
    target = pick_device(device)
    model = Transformer.from_weights(config, weights, target, inference_dtype(target))
    if name == "cuda-graph":
        return GraphBackend(model, compile=options.compile)
    return TorchBackend(model, threads=min(options.threads or torch.get_num_threads(), usable_cpus()))


def _has_cuda() -> bool:
    try:  # torch takes seconds to import, so ask it only where there is a driver
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    import torch

    from slm_cli.model.device import cuda_build_advice

    if advice := cuda_build_advice():
        logger.warning(advice)
    return torch.cuda.is_available()
