"""Hugging Face's config.json, read and written."""

from collections.abc import Iterator, Mapping
from typing import Any

from slm_cli.arch.config import ModelConfig
from slm_cli.checkpoint.layouts import APERTUS, GPT2, HF_LAYOUTS, Layout
from slm_cli.checkpoint.problems import UnknownModel
from slm_cli.errors import SlmError

_CLASSES = {
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "apertus": "ApertusForCausalLM",
}
_ACTIVATIONS = {  # the first name of each is the one written
    "gelu_tanh": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu_tanh"),
    "gelu": ("gelu",),
    "swiglu": ("silu", "swish", "swiglu"),
    "relu2": ("relu2", "relu^2", "relu_squared", "squared_relu"),
}
_ACTIVATION_KEYS = ("activation", "activation_function", "hidden_act", "act_fn")
# fmt: off
_LLAMA_DEFAULTS = {
    "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
    "num_attention_heads": 32, "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 10_000,
    "tie_word_embeddings": False, "hidden_act": "silu",
}
_DEFAULTS: dict[str, dict[str, Any]] = {  # what transformers takes for a key that is left out
    "gpt2": {
        "vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12,
        "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True, "activation_function": "gelu_new",
    },
    "llama": _LLAMA_DEFAULTS,
    "qwen3": _LLAMA_DEFAULTS | {"head_dim": 128, "max_position_embeddings": 32768},
    "apertus": {"hidden_act": "xielu", "rope_scaling": {"rope_type": "llama3"}, "tie_word_embeddings": False},
}
# fmt: on


def read_hf_config(origin: object, stored: Mapping[str, Any]) -> tuple[Layout, dict[str, Any]]:
    """The layout, and the config with transformers' defaults and what follows from it in our own names."""
    layout = next((layout for layout in HF_LAYOUTS if layout.name == stored["model_type"]), None)
    config = {**(_DEFAULTS[layout.name] if layout else {}), **stored}
    if "rope_parameters" in stored and "rope_scaling" not in stored:
        config["rope_scaling"] = None
    features = list(_unsupported(config))
    if layout is None:
        raise UnknownModel(
            f"{origin}: slm does not run model_type {stored['model_type']!r}"
            f"{''.join(f', nor {feature}' for feature in features)}. It runs {', '.join(_CLASSES)}."
        )
    key = _activation_key(layout)
    choices = ("gelu", "gelu_tanh") if layout is GPT2 else (layout.traits["activation"],)
    activation = next((ours for ours in choices if config[key] in _ACTIVATIONS[str(ours)]), None)
    if activation is None:
        features.append(f"the activation {key} = {config[key]!r}")
    if bool(config.get("attention_bias")) != bool(config.get("mlp_bias")):
        features.append("only one of attention_bias and mlp_bias")
    _refuse(origin, features, "transformers")
    if isinstance(rope := config.get("rope_parameters"), dict):
        config["rope_theta"] = rope.get("rope_theta", config.get("rope_theta"))
    biases = dict.fromkeys(("qkv_bias", "bias"), layout is GPT2 or bool(config.get("attention_bias")))
    return layout, config | biases | {"activation": activation}


def check_features(origin: object, layout: Layout, config: Mapping[Any, Any]) -> None:
    """A fork of a script keeps its tensor names, and says what it changed in words borrowed from here."""
    spellings = _ACTIVATIONS.get(str(layout.traits.get("activation")), ())
    activations = [
        f"the activation {key} = {name!r}"
        for key in _ACTIVATION_KEYS
        if isinstance(name := config.get(key), str) and name.lower() not in spellings
    ]
    _refuse(origin, [*_unsupported(config), *activations], "the code that trained it")


def _refuse(origin: object, features: list[str], runner: str) -> None:
    if features:
        raise SlmError(
            f"{origin} asks for {' and '.join(features)}, which slm cannot compute exactly. "
            f"Run this model with {runner}."
        )


def _activation_key(layout: Layout) -> str:
    return "activation_function" if layout is GPT2 else "hidden_act"


def _unsupported(config: Mapping[str, Any]) -> Iterator[str]:
    for key in ("rope_scaling", "rope_parameters"):
        if rope := config.get(key):
            unscaled = "default" if key == "rope_parameters" else "untyped"
            kind = rope.get("rope_type", rope.get("type", unscaled)) if isinstance(rope, dict) else rope
            if kind != "default":
                yield f"RoPE scaling (rope_scaling with rope_type {kind!r})"
            elif rope.get("partial_rotary_factor", 1) not in (1, None):
                yield "partial_rotary_factor"
    if config.get("partial_rotary_factor") not in (1, None):
        yield "partial_rotary_factor"
    window = config.get("use_sliding_window", config.get("sliding_window"))
    if window or "sliding" in str(config.get("layer_types")):
        yield "a sliding window (sliding_window, use_sliding_window or layer_types)"
    if not config.get("scale_attn_weights", True):
        yield "scale_attn_weights = false"
    flags = (
        "scale_attn_by_inverse_layer_idx",
        "add_cross_attention",
        "quantization_config",
        "rope_interleaved",
        "use_scaled_rope",
    )
    yield from (flag for flag in flags if config.get(flag))


def write_hf_config(layout: Layout, config: ModelConfig) -> dict[str, Any]:
    written: dict[str, Any] = {"architectures": [_CLASSES[layout.name]], "model_type": layout.name}
    written |= {theirs: getattr(config, ours) for ours, theirs in layout.keys.items()}
    written[_activation_key(layout)] = _ACTIVATIONS[config.activation][0]
    if layout is GPT2:
        return written | dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), config.dropout)
    # transformers 4 and 5 read different keys, and each silently takes a default for one that is missing.
    written["rope_scaling"] = None
    written["rope_parameters"] = {"rope_type": "default", "rope_theta": config.rope_theta}
    return (
        written | {"attention_bias": config.bias} | ({} if layout is APERTUS else {"mlp_bias": config.bias})
    )
