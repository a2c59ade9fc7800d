"""The constants of attention: each layer's window, the scale of the scores, and RoPE's frequencies."""

import math
from typing import Any

import numpy as np

from slm_cli.arch.config import ModelConfig


def attention_scale(config: ModelConfig) -> float:
    """What multiplies the product of a query and a key."""
    return (config.query_scalar or config.head_dim) ** -0.5


def is_local(config: ModelConfig, layer: int) -> bool:
    """Whether the layer has the sliding window."""
    return config.sliding_window > 0 and layer not in config.global_layers


def attention_window(config: ModelConfig, layer: int) -> int:
    """How many positions a token sees, its own included."""
    return min(config.sliding_window, config.block_size) if is_local(config, layer) else config.block_size


def has_local_rope(config: ModelConfig, layer: int) -> bool:
    """Whether the layer rotates by `rope_local_theta`, without scaling."""
    return config.rope_local_theta > 0 and is_local(config, layer)


def rope_frequencies(config: ModelConfig, local: bool = False) -> np.ndarray:
    """Radians per position for each pair of rotated channels, in float64."""
    pairs = np.arange(config.rotated_dim // 2)
    theta = config.rope_local_theta if local else config.rope_theta
    frequencies = theta ** -(2 * pairs / config.rotated_dim)
    return frequencies if local else scale_frequencies(config, frequencies, pairs)


def rope_divisors(config: ModelConfig) -> np.ndarray:
    """By how much the scaling slows each pair of channels."""
    unscaled = config.rope_theta ** -(np.arange(0, config.rotated_dim, 2) / config.rotated_dim)
    return unscaled / rope_frequencies(config)


def scale_frequencies(config: ModelConfig, frequencies: Any, pairs: Any) -> Any:
    """Apply `rope_scaling` to the frequencies of the pairs numbered `pairs`, as NumPy arrays or tensors.

    Linear scaling (position interpolation) slows every pair by `rope_factor`. Llama 3 and YaRN slow only
    the pairs that turn few times within the original context, keep those that turn often, and blend the
    two in between: Llama 3 linearly in the number of turns, and YaRN linearly in the pair's number.
    """
    if config.rope_scaling == "none":
        return frequencies
    slowed = frequencies / config.rope_factor
    if config.rope_scaling == "linear":
        return slowed
    if config.rope_scaling == "llama3":
        turns = frequencies * (config.rope_original_context / math.tau)
        kept = (turns - config.rope_slow_turns) / (config.rope_fast_turns - config.rope_slow_turns)
    else:
        first = max(math.floor(_pair_with_turns(config, config.rope_fast_turns)), 0)
        last = min(math.ceil(_pair_with_turns(config, config.rope_slow_turns)), config.rotated_dim - 1)
        kept = 1 - (pairs - first) / (last - first or 1e-3)
    kept = kept.clip(0, 1)
    return kept * frequencies + (1 - kept) * slowed


def _pair_with_turns(config: ModelConfig, turns: float) -> float:
    """The number, not a whole one, of the pair that turns this often within the original context."""
    inverse_frequency = config.rope_original_context / (turns * math.tau)
    return config.rotated_dim / 2 * math.log(inverse_frequency, config.rope_theta)


def rope_amplitude(config: ModelConfig, local: bool = False) -> float:
    """What multiplies the cosines and sines. YaRN sharpens attention, which a longer context would blur."""
    if local or config.rope_scaling != "yarn":
        return 1.0
    return config.rope_attention_factor or yarn_attention_factor(config.rope_factor)


def yarn_attention_factor(rope_factor: float, mscale: float = 1.0) -> float:
    return 1 + 0.1 * mscale * math.log(max(rope_factor, 1))
