"""Other people's configs, read and written through the families' records."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, fields, replace
from typing import Any

from slm_cli.arch.config import ModelConfig, parse_settings
from slm_cli.arch.zoo import portability_note
from slm_cli.checkpoint.containers.raw import nested_dicts
from slm_cli.checkpoint.errors import UnknownModel
from slm_cli.checkpoint.families import FAMILIES, TRANSFORMERS_FAMILIES, Family
from slm_cli.checkpoint.families.base import Settings, TheirConfig, UnsupportedFeature
from slm_cli.errors import SlmError
from slm_cli.settings import ConfigError

_ACTIVATION_NAMES = {  # ours -> what other configs call it; the first is the one written
    "gelu_tanh": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu_tanh"),
    "gelu": ("gelu",),
    "swiglu": ("silu", "swish", "swiglu"),
    "geglu": ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "geglu"),
    "relu2": ("relu2", "relu^2", "relu_squared", "squared_relu"),
}
_ACTIVATION_KEYS = ("activation", "activation_function", "hidden_act", "act_fn")
_COMMON_KEYS = (  # understood in any config: ours, then theirs
    ("rope_theta", "rope_base"),
    *((name, name) for name in ("n_head", "n_kv_head", "block_size", "rope_theta", "norm_eps")),
)
_UNSUPPORTED_FLAGS = (
    "scale_attn_by_inverse_layer_idx",
    "add_cross_attention",
    "quantization_config",
    "rope_interleaved",
    "use_scaled_rope",
    "use_bidirectional_attention",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "attention_chunk_size",
    "clip_qkv",
    "alibi",
    "no_rope_layers",
    "use_mrope",
    "per_layer_config",
)
_NEUTRAL_VALUES = {  # any other value of these changes the function
    "scale_attn_weights": True,
    "is_causal": True,
    "partial_rotary_factor": 1,
    "embedding_multiplier": 1,
    "residual_multiplier": 1,
    "logits_scaling": 1,
    "logit_scale": 1,
}
# A target may insist on these values: zero biases and a copied head change the tensors but not the function.
_HARMLESS = {"norm_bias": True, "qkv_bias": True, "bias": True, "tied": False}
# Every target either holds these settings, is checked for them, or is not changed by them.
_ACCOUNTED_FOR = {
    *("vocab_size", "n_layer", "n_embd", "n_head", "n_kv_head", "head_dim", "ffn_dim", "block_size"),
    *("rope_theta", "activation", "dropout", "residual_init", *_HARMLESS),
}


@dataclass(frozen=True)
class StoredConfig:
    """What a file says about its model."""

    family: Family
    settings: Settings = field(default_factory=dict)
    theirs: TheirConfig = field(default_factory=dict)

    @property
    def is_from_transformers(self) -> bool:
        return "model_type" in self.theirs


def find_config(family: Family, origin: str, root: TheirConfig) -> StoredConfig:
    """The dict in `root` that gives the most settings: `config`, `model_args`, `hyper_parameters`..."""
    candidates = list(nested_dicts(root))
    if family.transformers:
        for _, theirs in candidates:
            if "model_type" in theirs:
                return read_transformers_config(origin, theirs)
    elif "architectures" in root:  # the config.json of a Hugging Face model in the same folder
        return StoredConfig(family)
    key_path, theirs = max(
        candidates, key=lambda found: (len(_translate(family, found[1])), "model_args" in found[0])
    )
    settings = _translate(family, theirs)
    if not settings:
        return StoredConfig(family)

    # A fork of a script keeps its tensor names, and says what it changed in words borrowed from transformers.
    features = list(_unsupported_features(family, theirs))
    own_activation = _ACTIVATION_NAMES.get(family.fixed.get("activation", ""), ())
    for key in _ACTIVATION_KEYS:
        if isinstance(theirs.get(key), str) and theirs[key].lower() not in own_activation:
            features.append(f"the activation {key} = {theirs[key]!r}")
    refuse_features(origin, features, "the code that trained it")
    implied = family.implied_settings(key_path, theirs) if family.implied_settings else {}
    return StoredConfig(family, _parse(origin, {**implied, **settings}), theirs)


def read_transformers_config(origin: str, stored: TheirConfig) -> StoredConfig:
    """A config.json. Its `model_type` names the family, since many of them share their tensor names."""
    family = FAMILIES.get(str(stored["model_type"]))
    if family is None or family.transformers is None:
        known = ", ".join(family.name for family in TRANSFORMERS_FAMILIES)
        raise UnknownModel(
            f"{origin}: slm does not run model_type {stored['model_type']!r}. It runs {known}."
        )
    theirs = {**family.transformers.defaults, **stored}
    if "rope_parameters" in stored and "rope_scaling" not in stored:  # transformers 5 has only the first
        theirs["rope_scaling"] = None

    features = list(_unsupported_features(family, theirs))
    key = family.transformers.activation_key
    choices = family.activations or (family.fixed["activation"],)
    activation = next((ours for ours in choices if theirs[key] in _ACTIVATION_NAMES[ours]), None)
    if activation is None:
        features.append(f"the activation {key} = {theirs[key]!r}")
    has_bias_switch = "attention_bias" not in family.transformers.own_keys
    if has_bias_switch and bool(theirs.get("attention_bias")) != bool(theirs.get("mlp_bias")):
        features.append("only one of attention_bias and mlp_bias")
    settings = _translate(family, theirs) | {"activation": activation}
    try:
        settings |= family.transformers.read_settings(theirs)
    except UnsupportedFeature as feature:
        features.append(str(feature))
    except ConfigError as error:
        raise _bad_config(origin, error) from None
    refuse_features(origin, features, "transformers")
    return StoredConfig(family, _parse(origin, settings), theirs)


def _translate(family: Family, theirs: TheirConfig) -> dict[str, Any]:
    own_keys = [(ours, key) for ours, keys in family.config_keys.items() for key in keys.split()]
    return {ours: theirs[key] for ours, key in (*_COMMON_KEYS, *own_keys) if theirs.get(key) is not None}


def _parse(origin: str, settings: Settings) -> dict[str, Any]:
    try:
        return parse_settings(settings)
    except ConfigError as error:
        raise _bad_config(origin, error) from None


def _bad_config(origin: str, error: ConfigError) -> SlmError:
    return SlmError(f"{origin} has a bad config: {error} Mend it there.")


def _unsupported_features(family: Family, theirs: TheirConfig) -> Iterator[str]:
    """What a config asks for that would change the function. A key that the family translates is exempt."""
    translated = " ".join(family.config_keys.values()).split()
    if family.transformers and "model_type" in theirs:
        translated += family.transformers.own_keys
    config = {key: value for key, value in theirs.items() if key not in translated}
    for key, kind_if_unnamed in (("rope_scaling", "untyped"), ("rope_parameters", "default")):
        if rope := config.get(key):
            kind = (
                rope.get("rope_type", rope.get("type", kind_if_unnamed)) if isinstance(rope, dict) else rope
            )
            if kind != "default":
                yield f"RoPE scaling (rope_scaling with rope_type {kind!r})"
            elif isinstance(rope, dict) and rope.get("partial_rotary_factor") not in (1, None):
                yield "partial_rotary_factor"
    window = config.get("use_sliding_window", config.get("sliding_window"))
    if window or "sliding" in str(config.get("layer_types")):
        yield "a sliding window (sliding_window, use_sliding_window or layer_types)"
    for key, neutral in _NEUTRAL_VALUES.items():
        if config.get(key) not in (None, neutral):
            yield f"{key} = {json.dumps(config[key], default=str)}"
    yield from (flag for flag in _UNSUPPORTED_FLAGS if config.get(flag))


def refuse_features(origin: str, features: list[str], runner: str) -> None:
    if features:
        raise SlmError(
            f"{origin} asks for {' and '.join(features)}, which slm cannot compute exactly. "
            f"Run this model with {runner}."
        )


def write_config(family: Family, config: ModelConfig) -> dict[str, Any]:
    """The settings that the family's own config has, under its names."""
    return {keys.split()[0]: getattr(config, ours) for ours, keys in family.config_keys.items()}


def write_transformers_config(family: Family, config: ModelConfig) -> dict[str, Any]:
    assert family.transformers
    return {
        "architectures": [family.transformers.class_name],
        "model_type": family.name,
        **write_config(family, config),
        family.transformers.activation_key: _ACTIVATION_NAMES[config.activation][0],
        **family.transformers.write_settings(config),
    }


def choose_family(
    source: str,
    config: ModelConfig,
    candidates: list[Family],
    target: str,
    target_obstacles: Callable[[Family, ModelConfig], Iterable[str]] = lambda *_: (),
) -> tuple[Family, ModelConfig]:
    """A family that computes exactly what a model does, and the model's config as it is there.

    Of several, it is the first that needs the fewest biases of zero added.
    """
    if note := portability_note(config):
        raise SlmError(
            f"{source} cannot be written for {target}: {note}. Write a .safetensors or .pt file without "
            "--to, or train with model.preset=smolgpt for a model that exports."
        )

    def obstacles_to(family: Family) -> list[str]:
        return [*_obstacles(family, config), *target_obstacles(family, config)]

    def misfit(family: Family) -> tuple[int, int]:
        added = sum(value != getattr(config, name) for name, value in _imposed(family, config).items())
        return len(obstacles_to(family)), added

    family = min(candidates, key=misfit)
    if obstacles := obstacles_to(family):
        raise SlmError(
            f"{source} cannot be written for {target} without changing what it computes: "
            f"{'; '.join(obstacles)}. Write a .safetensors or .pt file without --to."
        )
    return family, replace(config, **_imposed(family, config))


def _imposed(family: Family, config: ModelConfig) -> dict[str, Any]:
    has_bias = config.bias or config.qkv_bias  # Llama has one switch for both
    return {"bias": has_bias, "qkv_bias": has_bias, **family.fixed}


def _obstacles(family: Family, config: ModelConfig) -> list[str]:
    # A setting that the family has never heard of, such as a researcher's new flag, must be at its default.
    known = {*_ACCOUNTED_FOR, *family.config_keys, *family.options}
    unknown = {setting.name: setting.default for setting in fields(config) if setting.name not in known}
    found = [
        f"{name} is {getattr(config, name)}, and {family.name} has {value}"
        for name, value in (unknown | dict(family.fixed)).items()
        if value != getattr(config, name) and (name, value) not in _HARMLESS.items()
    ]
    if family.activations and config.activation not in family.activations:
        found.append(f"activation is {config.activation}, and {family.name} has {family.activations[0]}")
    if "rope_local_theta" in family.options and config.sliding_window and not config.rope_local_theta:
        found.append(f"rope_local_theta is not set, which {family.name} needs beside a sliding window")
    if config.n_kv_head != config.n_head and not family.grouped_query:
        found.append(f"n_kv_head differs from n_head, and {family.name} has no grouped attention")
    if config.q_dim != config.n_embd and not family.free_head_dim:
        found.append(f"head_dim is not n_embd / n_head, which {family.name} needs")
    return found
