"""A foreign checkpoint's config: from its shapes, what it states, a matching preset and `--set`."""

import logging
import re
import statistics
from collections.abc import Mapping
from typing import Any

import numpy as np

from slm_cli.arch.config import ModelConfig
from slm_cli.arch.zoo import PRESETS
from slm_cli.checkpoint.layouts import NANOGPT, Layout
from slm_cli.checkpoint.problems import UnknownModel
from slm_cli.checkpoint.values import same_values
from slm_cli.errors import SlmError
from slm_cli.settings import ConfigError

log = logging.getLogger(__name__)

Tensors = Mapping[str, np.ndarray]
_BIASES = {"norm_bias": ("attn_norm", "ffn_norm"), "qkv_bias": ("attn.qkv",), "bias": ("attn.out", "ffn.up")}
_SHOWN_BY = {"vocab_size": "embed.weight", "n_embd": "embed.weight", "block_size": "positions.weight"}


def infer_config(
    source: str, layout: Layout, tensors: Tensors, stated: Mapping[str, Any], given: Mapping[str, Any]
) -> ModelConfig:
    """What is said wins over the shapes, so that a disagreement shows up as misshapen tensors."""
    measured = _measure(layout, tensors)
    known = {**layout.usual, **measured, **stated, **layout.traits, **given}
    widths = known.pop("q_dim", None), known.pop("kv_dim", None)
    if "n_head" in given and not {"head_dim", "n_kv_head"} & {*given, *measured}:
        known = {name: value for name, value in known.items() if name not in ("head_dim", "n_kv_head")}
    for name, tensor in _SHOWN_BY.items():
        if name not in known and (lost := layout.theirs(tensor)):
            raise UnknownModel(f"{source}: {lost[0]} is missing or is no matrix. Use a complete checkpoint.")
    q_dim = widths[0] or known["n_embd"]
    if "head_dim" in known:
        known.setdefault("n_head", max(1, q_dim // known["head_dim"]))
    if missing := [name for name in layout.needs if name not in known]:
        known |= _from_preset(source, layout, measured, missing)
    if "head_dim" not in known and q_dim % known["n_head"]:
        raise SlmError(
            f"{source}: a width of {q_dim} does not split into {known['n_head']} heads. Check n_head."
        )
    known.setdefault("head_dim", q_dim // known["n_head"])
    known.setdefault("n_kv_head", max(1, (widths[1] or q_dim) // known["head_dim"]))
    known.setdefault("n_layer", 1)
    known.setdefault("ffn_dim", 4 * known["n_embd"])
    try:
        return ModelConfig(**known)
    except ConfigError as error:
        raise SlmError(f"{source} does not describe a model: {error}") from None


def _measure(layout: Layout, tensors: Tensors) -> dict[str, Any]:
    """What the shapes tell. Tensors vote, so that one odd tensor is reported and not believed."""
    pattern = re.compile(rf"{re.escape(layout.body + layout.block)}(\d{{1,6}})\.")
    layers = sorted({int(match[1]) for name in tensors if (match := pattern.match(name))})

    def sizes(ours: str, axis: int, pieces: slice = slice(None)) -> list[int]:
        in_block = ours.rpartition(".")[0] in layout.modules
        wanted = [f"blocks.{layer}.{ours}" for layer in layers] if in_block else [ours]
        arrays = [tensors[name] for each in wanted for name in layout.theirs(each)[pieces] if name in tensors]
        step = -1 if layout.transposed and in_block else 1
        return [array.shape[::step][axis] for array in arrays if array.ndim > axis and array.size]

    votes = {
        "n_layer": [layer + 1 for layer in layers[-1:]],
        "vocab_size": sizes("embed.weight", 0) + sizes("head.weight", 0),
        "n_embd": sizes("attn_norm.weight", 0) + sizes("ffn_norm.weight", 0) + sizes("embed.weight", 1),
        "block_size": sizes("positions.weight", 0),
        "ffn_dim": sizes("ffn.up.weight", 0) + sizes("ffn.down.weight", 1),
        "head_dim": sizes("attn.q_norm.weight", 0) + sizes("attn.k_norm.weight", 0),
        "kv_dim": sizes("attn.qkv.weight", 0, slice(1, 3)),
    }
    if layout.any_head_dim:
        votes["q_dim"] = sizes("attn.qkv.weight", 0, slice(1)) + sizes("attn.out.weight", 1)
    measured: dict[str, Any] = {name: statistics.mode(found) for name, found in votes.items() if found}
    measured |= {
        name: any(sizes(f"{module}.bias", 0) for module in modules) for name, modules in _BIASES.items()
    }
    embed, head = (tensors.get(layout.theirs(name)[0]) for name in ("embed.weight", "head.weight"))
    if embed is not None and head is not None:
        measured["tied"] = same_values(embed, head)
    return measured


def _from_preset(
    source: str, layout: Layout, measured: Mapping[str, Any], missing: list[str]
) -> dict[str, Any]:
    name = "gpt2" if layout is NANOGPT else layout.name
    if name in PRESETS and all(
        getattr(PRESETS[name], key) == measured[key] for key in measured.keys() - {"tied"}
    ):
        taken = {key: getattr(PRESETS[name], key) for key in missing}
        values = ", ".join(f"{key}={value}" for key, value in taken.items())
        log.info("%s has the shapes of the %s preset, so it takes that preset's %s.", source, name, values)
        return taken
    options = " ".join(f"--set model.{key}=..." for key in missing)
    raise UnknownModel(
        f"{source} is a {layout.name} state dict that matches no preset, and its shapes do not give "
        f"{', '.join(missing)}. Add {options}, or put its config beside it as config.json."
    )


def without_tied_head(
    source: str, layout: Layout, config: ModelConfig, tensors: Tensors
) -> dict[str, np.ndarray]:
    """Files may store a tied matrix under both of its names."""
    embed, head = layout.theirs("embed.weight")[0], layout.theirs("head.weight")[0]
    kept = dict(tensors)
    if config.tied and head in kept and embed in kept and not same_values(kept[embed], kept.pop(head)):
        raise SlmError(
            f"{source} says that its head is tied, but {head} differs from {embed}. "
            "To use both, add --set model.tied=false."
        )
    return kept
