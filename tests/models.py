"""Small models in which every tensor matters."""

import numpy as np

from slm_cli.arch.tensors import tensor_table
from slm_cli.arch.zoo import preset


def small_config(name, **overrides):
    """Eight query heads, on two KV heads where the preset groups them, expose a wrong permutation."""
    sizes = {"vocab_size": 257, "n_layer": 2, "n_embd": 64, "n_head": 8, "block_size": 48}
    if name == "sprint":
        sizes |= {"n_kv_head": 2, "ngram_rows": 1001}
    return preset(name, **sizes | overrides)


def random_weights(config, seed=0):
    """Fresh presets have unit gains and zero biases, and SmolGPT's blocks do nothing, which hides errors."""
    rng = np.random.default_rng(seed)
    weights = {}
    for name, spec in tensor_table(config).items():
        noise = rng.standard_normal(spec.shape, dtype=np.float32)
        scale = spec.shape[-1] ** -0.5 if len(spec.shape) == 2 else 0.2
        weights[name] = noise * scale + np.float32(spec.role == "gain")
    return weights
