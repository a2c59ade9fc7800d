"""The constants of attention, as the CPU and Triton kernels take them.

The torch model works them out for itself, so that it stays an independent reference for the kernels.
"""

import numpy as np

from slm_cli.arch.config import ModelConfig


def rope_frequencies(config: ModelConfig) -> np.ndarray:
    """Radians per position for each pair of channels: [head_dim / 2], in float64."""
    return config.rope_theta ** -(np.arange(0, config.head_dim, 2) / config.head_dim)


def attention_scale(config: ModelConfig) -> float:
    """What multiplies the product of a query and a key."""
    return config.head_dim**-0.5


def attention_windows(config: ModelConfig) -> list[int]:
    """For each layer, how many positions a token sees, its own included. So far, the whole context."""
    return [config.block_size] * config.n_layer
