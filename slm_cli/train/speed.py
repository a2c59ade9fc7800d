"""Rough predictions of a step's time, for what must be chosen before any step has run."""

from typing import NamedTuple

import torch

from slm_cli.arch.config import ModelConfig
from slm_cli.train.hardware import TYPICAL_MFU, Hardware, flops_per_token

# A GPU, fitted to an H100 (docs/performance.md).
_LAUNCH_SECONDS = 0.008
_LAUNCH_SECONDS_PER_LAYER = 0.0016
_KERNEL_LATENCY_PER_LAYER = 0.0004  # the part of the device's time that does not shrink with the batch
_EAGER_MFU = 0.14
_COMPILED_SHARE = 0.56  # of the eager kernels' time

# A CPU core multiplies matrices near its peak. Norms, activations and the softmax come on top.
_CPU_MATMUL_EFFICIENCY = 0.9
_CPU_SECONDS_PER_CHANNEL = 1e-7  # for each token and layer
_CPU_SECONDS_PER_LOGIT = 2e-9
_CPU_SCALING = 0.8  # n threads do that elementwise work n ** 0.8 times as fast as one
_MPS_AS_THREADS = 32


class GpuPass(NamedTuple):
    """Seconds for one micro-batch. Without a graph, the slower of the host and the device sets the pace."""

    launching: float
    eager: float
    compiled: float
    at_typical_mfu: float


def gpu_pass(config: ModelConfig, context: int, tokens: int, hardware: Hardware) -> GpuPass:
    at_peak = tokens * flops_per_token(config, context) / hardware.peak_flops
    eager = _KERNEL_LATENCY_PER_LAYER * config.n_layer + at_peak / _EAGER_MFU
    launching = _LAUNCH_SECONDS + _LAUNCH_SECONDS_PER_LAYER * config.n_layer
    return GpuPass(launching, eager, _COMPILED_SHARE * eager, at_peak / TYPICAL_MFU)


def tokens_per_second(
    config: ModelConfig, context: int, batch_tokens: int, hardware: Hardware, ranks: int
) -> float:
    """Over all the ranks. Each has a GPU of its own, or its share of the CPU's threads."""
    if hardware.device.type == "cuda":
        tokens = max(1, batch_tokens // ranks)
        seconds = gpu_pass(config, context, tokens, hardware)
        if seconds.at_typical_mfu > seconds.launching:  # large enough to fill the device
            return batch_tokens / seconds.at_typical_mfu
        return batch_tokens / max(seconds.compiled, seconds.launching if ranks > 1 else 0)
    threads = _MPS_AS_THREADS if hardware.device.type == "mps" else torch.get_num_threads()
    matmuls = flops_per_token(config, context) / (_CPU_MATMUL_EFFICIENCY * hardware.peak_flops)
    elementwise = (
        _CPU_SECONDS_PER_CHANNEL * config.n_layer * config.n_embd + _CPU_SECONDS_PER_LOGIT * config.vocab_size
    )
    return ranks / (matmuls + elementwise / threads**_CPU_SCALING)
