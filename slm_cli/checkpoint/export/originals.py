"""The entries of a .pt file that the original SmolGPT, CyberSLM or MiniGPT code loads."""

import math
from typing import Any

import numpy as np

from slm_cli.arch.config import ModelConfig
from slm_cli.arch.zoo import PRESETS
from slm_cli.checkpoint import minigpt
from slm_cli.checkpoint.export.target import fit
from slm_cli.checkpoint.layouts import CYBERSLM, MINIGPT, SMOLGPT, Layout
from slm_cli.checkpoint.open import CARRIED_TOKENIZER, Checkpoint
from slm_cli.checkpoint.weights import exported
from slm_cli.errors import SlmError
from slm_cli.text.simple import Words
from slm_cli.text.tokenizer import Tokenizer

ORIGINALS = {layout.name: layout for layout in (SMOLGPT, CYBERSLM, MINIGPT)}


def original_entries(
    checkpoint: Checkpoint, layout: Layout, tokenizer: Tokenizer | None, dtype: np.dtype | None
) -> tuple[dict[str, Any], ModelConfig]:
    """What to save, and the config that it has."""
    _, config = fit(checkpoint, [layout], f"the original {layout.name} code")
    if layout is SMOLGPT and not config.tied:
        raise SlmError(f"{checkpoint.source} has an untied head, which SmolGPT's code lacks. Leave out --to.")
    if layout is MINIGPT:
        config = _canonical_minigpt(checkpoint, config, tokenizer)
    state = {name: plan.make() for name, plan in exported(checkpoint.weights, layout, config, dtype).items()}
    state.setdefault("lm_head.weight", state[layout.theirs("embed.weight")[0]])
    theirs = {names.split()[0]: getattr(config, ours) for ours, names in layout.keys.items()}
    step = checkpoint.step or 0
    if layout is MINIGPT:
        state["lm_head.weight"] = state["lm_head.weight"].copy()  # never one storage with the embedding
        mask = np.tril(np.ones((1, 1, config.block_size, config.block_size), np.float32))
        state |= {f"blocks.{layer}.attention.causal_mask": mask for layer in range(config.n_layer)}
        return {
            "schema": minigpt.SCHEMA,
            "tokenizer": minigpt.tokenizer_entry(minigpt.WORDS),
            "config": theirs,
            "weight_policy": minigpt.WEIGHT_POLICY,
            "model_state": state,
            "completed_updates": step,
        }, config
    entries: dict[str, Any] = {"config": theirs, "step": step}
    if layout is SMOLGPT:
        entries["model_state_dict"] = state
    else:
        entries["model_state"] = state
        entries |= {loss: checkpoint.info.get(loss) or math.nan for loss in ("train_loss", "val_loss")}
        if config.rope_theta.is_integer():
            theirs["rope_base"] = int(config.rope_theta)
    if tokenizer:
        entries[CARRIED_TOKENIZER] = tokenizer.describe() | {"data": np.frombuffer(tokenizer.data, np.uint8)}
    return entries, config


def _canonical_minigpt(
    checkpoint: Checkpoint, config: ModelConfig, tokenizer: Tokenizer | None
) -> ModelConfig:
    """Its loader takes one size and one word list, and an untied head."""
    canonical = PRESETS["minigpt"]
    sizes = (*MINIGPT.keys, "ffn_dim")
    differences = [
        f"{name} is {getattr(config, name)}, not {getattr(canonical, name)}"
        for name in sizes
        if getattr(config, name) != getattr(canonical, name)
    ]
    if tokenizer and not (isinstance(tokenizer, Words) and tokenizer.tokens == minigpt.WORDS):
        differences.append(f"its vocabulary is not {' '.join(minigpt.WORDS)}")
    if differences:
        raise SlmError(
            f"MiniGPT's loader opens only its one model, and in {checkpoint.source} "
            f"{'; '.join(differences)}. Leave out --to."
        )
    return canonical
