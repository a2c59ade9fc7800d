"""RoPE and sliding windows in a config.json, as transformers 4 and 5 each spell them.

Both spellings are written, since each version silently takes a default for a key that it does not find.
"""

from collections.abc import Callable
from typing import Any

from slm_cli.arch.attention import is_local, yarn_attention_factor
from slm_cli.arch.config import ModelConfig, parse_settings
from slm_cli.checkpoint.families.base import Settings, TheirConfig, UnsupportedFeature
from slm_cli.settings import Natural, Positive, parse_value

ROPE_KEYS = ("rope_scaling", "rope_parameters")
WINDOW_KEYS = ("sliding_window", "use_sliding_window", "layer_types")
LOCAL, GLOBAL = "sliding_attention", "full_attention"

_RAMP = {"rope_factor": "factor", "rope_original_context": "original_max_position_embeddings"}
_SCALING_KEYS = {  # for each rope_type: our setting -> their key
    "default": {},
    "linear": {"rope_factor": "factor"},
    "llama3": _RAMP | {"rope_slow_turns": "low_freq_factor", "rope_fast_turns": "high_freq_factor"},
    "yarn": _RAMP
    | {
        "rope_slow_turns": "beta_slow",
        "rope_fast_turns": "beta_fast",
        "rope_attention_factor": "attention_factor",
    },
}
_REQUIRED_KEYS = {"linear": ("factor",), "llama3": ("factor", "low_freq_factor", "high_freq_factor")}
# Beside those above, a RoPE entry may hold these keys, and these with the value that changes nothing.
_OTHER_KEYS = {"rope_type", "type", "rope_theta", "mscale", "mscale_all_dim", "finetuned"}
_OTHER_KEYS |= {key for keys in _SCALING_KEYS.values() for key in keys.values()}
_NEUTRAL = {"truncate": True, "partial_rotary_factor": 1, "extrapolation_factor": 1, "attn_factor": 1}

ROPE_SCALING = ("rope_scaling", *_SCALING_KEYS["yarn"])
"""The settings that `read_rope` gives, beside `rope_theta`."""


def rope_entry(*entries: object) -> dict[str, Any]:
    """One dict from version 5's `rope_parameters` and then version 4's `rope_scaling`, which wins."""
    merged: dict[str, Any] = {}
    for entry in filter(None, entries):
        if not isinstance(entry, dict):
            raise UnsupportedFeature(f"RoPE scaling {entry!r}")
        merged |= {key: value for key, value in entry.items() if value is not None}
        merged["rope_type"] = entry.get("rope_type", entry.get("type", "default"))
    return merged


def read_rope(rope: TheirConfig, theirs: TheirConfig) -> dict[str, Any]:
    """The settings in a `rope_entry` of the config `theirs`."""
    kind = str(rope.get("rope_type", "default"))
    if kind not in _SCALING_KEYS:
        raise UnsupportedFeature(f"RoPE scaling with rope_type {kind!r}")
    if kind == "default" and rope.get("factor", 1) != 1:
        raise UnsupportedFeature("RoPE scaling with a factor but no rope_type")
    for key, value in rope.items():
        if key not in _OTHER_KEYS and _NEUTRAL.get(key) != value:
            raise UnsupportedFeature(f"RoPE with {key} = {value!r}")
    if missing := [key for key in _REQUIRED_KEYS.get(kind, ()) if key not in rope]:
        raise UnsupportedFeature(f"RoPE scaling with rope_type {kind!r} but no {', '.join(missing)}")

    keys = _SCALING_KEYS[kind] | {"rope_theta": "rope_theta"}
    settings = parse_settings({ours: rope[key] for ours, key in keys.items() if key in rope})
    if kind != "default":
        settings["rope_scaling"] = kind
    if kind in ("llama3", "yarn"):
        context = whole_number(theirs, "max_position_embeddings")
        original = whole_number(theirs, "original_max_position_embeddings")  # wins there, in transformers
        original = original or settings.get("rope_original_context") or context
        settings["rope_original_context"] = original
        settings.setdefault("rope_factor", context / max(original, 1))
    if kind == "yarn" and rope.get("mscale") and rope.get("mscale_all_dim"):
        numerator, denominator = (
            yarn_attention_factor(settings["rope_factor"], parse_value(key, Positive, rope[key]))
            for key in ("mscale", "mscale_all_dim")
        )
        settings.setdefault("rope_attention_factor", numerator / denominator)
    return settings


def write_rope(config: ModelConfig) -> dict[str, Any]:
    kind = "default" if config.rope_scaling == "none" else config.rope_scaling
    values = {key: getattr(config, ours) for ours, key in _SCALING_KEYS[kind].items()}
    scaling = {"rope_type": kind} | {key: value for key, value in values.items() if value}
    return {
        "rope_scaling": None if kind == "default" else scaling,
        "rope_parameters": scaling | {"rope_theta": config.rope_theta},
    }


def read_windows(theirs: TheirConfig, window: int, is_local_by_default: Callable[[int], bool]) -> Settings:
    """`layer_types` says which layers have the window. Older configs leave that to a rule of the family's."""
    layers = range(parse_settings({"n_layer": theirs.get("num_hidden_layers")})["n_layer"])
    kinds = theirs.get("layer_types")
    if kinds is None:
        kinds = [LOCAL if window and is_local_by_default(layer) else GLOBAL for layer in layers]
    if not isinstance(kinds, list) or len(kinds) != len(layers):
        raise UnsupportedFeature(f"layer_types that do not list its {len(layers)} layers")
    if unknown := [kind for kind in kinds if kind not in (LOCAL, GLOBAL)]:
        raise UnsupportedFeature(f"layer_types with {unknown[0]!r}")
    if LOCAL not in kinds:
        return {"sliding_window": 0, "global_layers": []}
    if not window:
        raise UnsupportedFeature(f"layer_types with {LOCAL!r} but no sliding window")
    return {"sliding_window": window, "global_layers": [layer for layer in layers if kinds[layer] == GLOBAL]}


def layer_types(config: ModelConfig) -> list[str]:
    return [LOCAL if is_local(config, layer) else GLOBAL for layer in range(config.n_layer)]


def whole_number(theirs: TheirConfig, key: str) -> int:
    """0 if it is null or absent."""
    return parse_value(key, Natural, theirs.get(key) or 0)
