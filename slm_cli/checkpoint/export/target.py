"""Choosing a layout that computes exactly what a model does."""

from collections.abc import Sequence
from dataclasses import replace

from slm_cli.arch.config import ModelConfig
from slm_cli.checkpoint.layouts import Layout
from slm_cli.checkpoint.open import Checkpoint
from slm_cli.errors import SlmError

# Zero biases and a copied head change the tensors but not the function.
_HARMLESS = {"norm_bias": True, "qkv_bias": True, "bias": True, "tied": False}


def fit(checkpoint: Checkpoint, layouts: Sequence[Layout], target: str) -> tuple[Layout, ModelConfig]:
    """The first layout that can hold the model, and the model's config as it will be there."""
    layout = min(layouts, key=lambda layout: len(_obstacles(layout, checkpoint.config)))
    if obstacles := _obstacles(layout, checkpoint.config):
        raise SlmError(
            f"{checkpoint.source} cannot be written for {target} without changing what it computes: "
            f"{'; '.join(obstacles)}. Write a .safetensors or .pt file without --to."
        )
    biased = checkpoint.config.bias or checkpoint.config.qkv_bias  # Llama has one switch for both
    return layout, replace(checkpoint.config, **{"bias": biased, "qkv_bias": biased, **layout.traits})  # type: ignore[arg-type]


def _obstacles(layout: Layout, config: ModelConfig) -> list[str]:
    found = [
        f"{name} is {getattr(config, name)}, and {layout.name} has {value}"
        for name, value in layout.traits.items()
        if value not in (getattr(config, name), _HARMLESS.get(name))
    ]
    if "activation" not in layout.traits and not config.activation.startswith("gelu"):
        found.append(f"activation is {config.activation}, and {layout.name} has gelu")
    if config.n_kv_head != config.n_head and not layout.grouped:
        found.append(f"n_kv_head differs from n_head, and {layout.name} has no grouped attention")
    if config.q_dim != config.n_embd and not layout.any_head_dim:
        found.append(f"head_dim is not n_embd / n_head, which {layout.name} needs")
    return found
