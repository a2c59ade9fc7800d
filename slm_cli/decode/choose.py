"""Which back end runs a checkpoint: the fastest that computes what the torch model does."""

import ctypes
import itertools
import logging
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple, Self, get_args

import numpy as np

from slm_cli.arch.config import ModelConfig
from slm_cli.arch.tensors import count_parameters
from slm_cli.decode import fused
from slm_cli.decode.backend import Backend
from slm_cli.decode.settings import BackendName, Quantization, Sampling
from slm_cli.errors import SlmError, UsageError, suggest
from slm_cli.machine import usable_cpus

logger = logging.getLogger(__name__)


_BACKENDS = {
    "cpu": ("cpu.backend", "CpuBackend"),
    "triton": ("triton.backend", "TritonBackend"),
    "cuda-graph": ("cuda_graph", "GraphBackend"),
    "torch": ("torch_backend", "TorchBackend"),
}
_CUDA_START_SECONDS = 4  # importing torch, starting CUDA and loading the kernels


class Workload(NamedTuple):
    """The size of a job that is known before the model is loaded."""

    prompt_tokens: int  # of all prompts together, at most
    completions: int
    max_new_tokens: int

    @classmethod
    def of(cls, prompts: Sequence[str], sampling: Sampling) -> Self:
        most_tokens = sum(len(prompt.encode(errors="replace")) for prompt in prompts)  # one for each byte
        return cls(most_tokens, len(prompts) * sampling.num_samples, sampling.max_new_tokens)

    def cpu_seconds(self, config: ModelConfig, itemsize: int, threads: int) -> float:
        """A cautious estimate for the CPU kernels, by rates that a slow server core reaches."""
        parameters = count_parameters(config)
        weight_bytes, new_tokens = parameters * itemsize, self.completions * self.max_new_tokens
        steps = self.max_new_tokens * math.ceil(self.completions / Backend.max_slots)
        loading = weight_bytes / 1e9
        memory_bound = steps * weight_bytes / (8e9 * min(threads, 4))
        compute_bound = (self.prompt_tokens + new_tokens) * 2 * parameters / (50e9 * min(threads, 8))
        sampling = new_tokens * 2e-4
        return loading + max(memory_bound, compute_bound) + sampling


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
        if name == "triton" and not (on_cuda or (on_cpu and _interprets_triton())):
            raise UsageError(
                f"--backend triton cannot run on --device {device}. Leave one of them out, or set "
                "TRITON_INTERPRET=1 to try its kernels, slowly, on the CPU."
            )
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
            return ["cuda-graph"] if self.compile else ["triton", "cuda-graph"]
        return ["cpu", "torch"] if self.device in ("auto", "cpu") else ["torch"]


def open_backend(
    options: BackendOptions,
    config: ModelConfig,
    weights: Mapping[str, np.ndarray],
    workload: Workload | None = None,
) -> Backend:
    """Build the first candidate that runs this model. Each imports only what it needs."""
    name = "cpu" if _ends_before_cuda_starts(options, config, weights, workload) else _choose(options, config)
    if name == "cpu":
        return _backend_class(name)(config, weights, quantize=options.quantize, threads=options.threads)
    return _open_on_torch(name, options, config, weights)


def _ends_before_cuda_starts(
    options: BackendOptions, config: ModelConfig, weights: Mapping[str, np.ndarray], workload: Workload | None
) -> bool:
    if workload is None or (options.name, options.device) != ("auto", "auto") or options.compile:
        return False
    threads = min(options.threads or usable_cpus(), usable_cpus())
    seconds = workload.cpu_seconds(config, weights["final_norm.weight"].itemsize, threads)
    return seconds < _CUDA_START_SECONDS and not fused.unsupported(config)


def _choose(options: BackendOptions, config: ModelConfig) -> BackendName:
    names = options.candidates()
    for name, fallback in itertools.pairwise(names):
        if not (reason := _unsupported(name, config)):
            return name
        logger.warning(f"Using the {fallback} back end, because {reason}.")
    if reason := _unsupported(names[-1], config):
        option = f"--quantize {options.quantize}" if options.quantize else f"--backend {names[-1]}"
        raise SlmError(f"{option} cannot run this model: {reason}. Leave that option out.")
    return names[-1]


def _unsupported(name: BackendName, config: ModelConfig) -> str | None:
    try:
        return _backend_class(name).unsupported(config)
    except Exception as error:  # a release of Triton that does not suit can fail in any way
        if name != "triton":  # the one that is optional: torch brings it only on Linux
            raise
        return f"Triton cannot be imported ({error})"


def _backend_class(name: BackendName) -> Any:
    module, kind = _BACKENDS[name]
    return getattr(import_module(f"slm_cli.decode.{module}"), kind)


def _open_on_torch(
    name: BackendName, options: BackendOptions, config: ModelConfig, weights: Mapping[str, np.ndarray]
) -> Backend:
    import torch

    from slm_cli.decode.torch_backend import limited_threads
    from slm_cli.model.device import inference_dtype, pick_device
    from slm_cli.model.transformer import Transformer

    device = options.device
    if device == "auto" and name != "torch":
        device = "cpu" if name == "triton" and _interprets_triton() else "cuda"
    elif device == "auto" and options.name == "auto":  # torch stands in for the CPU kernels
        device = "cpu"
    target = pick_device(device)
    threads = min(options.threads or torch.get_num_threads(), usable_cpus())
    with limited_threads(threads):  # for a GPU back end, converting the weights is the CPU's only large job
        model = Transformer.from_weights(config, weights, target, inference_dtype(target, config))
    if name == "torch":
        return _backend_class(name)(model, threads=threads)
    return _backend_class(name)(model, compile=True) if options.compile else _backend_class(name)(model)


def _interprets_triton() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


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
