"""Small models in which every tensor matters."""

import numpy as np

from slm_cli.arch.tensors import tensor_table
from slm_cli.arch.zoo import preset

# The kinds of block that no preset has, each as a preset and its changes. Windows end inside the context.
FAMILY_BLOCKS = {
    "gemma3": (
        "cyberslm",
        {"activation": "geglu", "qk_norm": True, "norm_offset": True, "embed_scale": True, "post_norms": True}
        | {"sliding_window": 7, "global_layers": [1], "rope_local_theta": 50.0, "query_scalar": 24}
        | {"rope_scaling": "linear", "rope_factor": 2.0, "n_kv_head": 2},
    ),
    "gpt_neox": ("gpt2", {"positions": "rope", "rope_dim": 4, "parallel_residual": True, "tied": False}),
    "mistral": (
        "cyberslm",
        {"sliding_window": 7, "rope_scaling": "yarn", "rope_factor": 4.0, "rope_original_context": 12},
    ),
}


def small_config(name, **overrides):
    """Eight query heads, on two KV heads where the preset groups them, expose a wrong permutation."""
    sizes = {"vocab_size": 257, "n_layer": 2, "n_embd": 64, "n_head": 8, "block_size": 48}
    if name in FAMILY_BLOCKS:
        name, changes = FAMILY_BLOCKS[name]
        sizes |= changes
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
        weights[name] = noise * scale + np.float32(spec.role == "gain" and not config.norm_offset)
    return weights
