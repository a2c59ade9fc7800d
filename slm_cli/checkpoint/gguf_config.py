"""A model's config as the metadata of a GGUF file, in both directions.

A key such as `block_count` is stored after the architecture's name, as `llama.block_count`.
"""

import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np

from slm_cli.arch.attention import rope_amplitude, rope_divisors, rope_frequencies, yarn_attention_factor
from slm_cli.arch.config import ModelConfig, parse_settings
from slm_cli.checkpoint.config import choose_family, refuse_features
from slm_cli.checkpoint.errors import UnknownModel
from slm_cli.checkpoint.families import FAMILIES, Family
from slm_cli.checkpoint.families.base import Settings, UnsupportedFeature
from slm_cli.checkpoint.recognise import measure_shapes
from slm_cli.errors import SlmError
from slm_cli.settings import ConfigError, Count, Natural, Positive, Range, parse_value

if TYPE_CHECKING:
    from gguf import GGUFWriter

log = logging.getLogger(__name__)

ROPE_FREQS = "rope_freqs.weight"
"""Llama 3's RoPE scaling is stored as this tensor: what divides each pair's frequency."""

_SIZE_KEYS = {
    "block_size": "context_length",
    "n_embd": "embedding_length",
    "n_layer": "block_count",
    "ffn_dim": "feed_forward_length",
    "n_head": "attention.head_count",
}
_EPS_KEYS = {"rms": "attention.layer_norm_rms_epsilon", "layer": "attention.layer_norm_epsilon"}
_LOCAL_THETA_KEYS = ("rope.freq_base_swa", "rope.local.freq_base")  # llama.cpp's, then Ollama's
_USUAL_THETA, _USUAL_PERIOD = 10_000.0, 6  # what llama.cpp takes when a file does not say
_LARGEST_GEMMA_LAYERS = 62  # with this many, llama.cpp scales attention by n_embd / n_head, not by head_dim
_YARN_TURNS = (1.0, 32.0)  # llama.cpp reads no others from a file

# Keys that change nothing: whatever their value, and at this value.
_IGNORED = (
    "vocab_size", "rope.scaling.finetuned", "rope.scaling.original_context_length", "tensor_data_layout",
    "attention.sliding_window", "attention.sliding_window_pattern", *_EPS_KEYS.values(), *_LOCAL_THETA_KEYS,
)  # fmt: skip
_NEUTRAL = {
    "expert_count": 0,
    "expert_used_count": 0,
    "attention.causal": True,
    "attn_logit_softcapping": 0,
    "final_logit_softcapping": 0,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_log_multiplier": 0,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_beta_slow": _YARN_TURNS[0],
    "rope.scaling.yarn_beta_fast": _YARN_TURNS[1],
}
_TopK = Annotated[int, Range(0, 2**31 - 1)]
_SAMPLING_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}


def choose_gguf_family(source: str, config: ModelConfig) -> tuple[Family, ModelConfig]:
    """The family to write a model as, and its config as llama.cpp will run it."""
    if config.sliding_window and not config.rope_local_theta:
        # Of these architectures only Gemma's has a window. Up to the window's length, it changes nothing.
        if config.sliding_window < config.block_size:
            log.warning(
                "llama.cpp has no sliding window for this architecture, so the file's context is the "
                f"window, {config.sliding_window:,} tokens, instead of {config.block_size:,}."
            )
        context = min(config.sliding_window, config.block_size)
        config = replace(config, block_size=context, sliding_window=0, global_layers=())
    candidates = [family for family in FAMILIES.values() if family.gguf]
    family, config = choose_family(source, config, candidates, "llama.cpp", _obstacles)
    assert family.gguf
    return family, replace(config, **family.gguf.fixed)


def _obstacles(family: Family, config: ModelConfig) -> Iterator[str]:
    """What the family has in transformers, but not in llama.cpp."""
    assert family.gguf
    name = family.gguf.architecture
    if config.rope_scaling == "llama3" and not family.gguf.has_rope_freqs:
        yield f"rope_scaling is llama3, which {name} lacks"
    if config.rope_scaling == "yarn" and (config.rope_slow_turns, config.rope_fast_turns) != _YARN_TURNS:
        yield "YaRN there has only beta_slow 1 and beta_fast 32"
    if config.rope_attention_factor and config.rope_local_theta:
        yield "YaRN's attention_factor would reach the layers with a sliding window too"
    if config.q_dim != config.n_embd and not family.gguf.free_head_dim:
        yield f"head_dim is not n_embd / n_head, which {name} needs"
    if name == "gemma3" and config.n_layer == _LARGEST_GEMMA_LAYERS and config.q_dim != config.n_embd:
        yield f"it would scale the attention of {config.n_layer} layers as in Gemma 3 27B"
    if config.sliding_window and config.global_period is None:
        yield "its global_layers are not evenly spaced"


def write_gguf_config(writer: "GGUFWriter", family: Family, config: ModelConfig) -> None:
    assert family.gguf
    adders = {
        int: writer.add_uint32,
        float: writer.add_float32,
        bool: writer.add_bool,
        str: writer.add_string,
    }
    for key, value in _metadata(family, config).items():
        adders[type(value)](f"{family.gguf.architecture}.{key}", value)  # type: ignore[operator]
    for key, value in family.gguf.layer_constants.items():
        writer.add_array(key, [value] * config.n_layer)
    if config.activation in ("gelu", "gelu_tanh", "geglu"):
        log.info("On a CPU, llama.cpp rounds GELU to fp16, so its logits are close to slm's but not equal.")
    if config.activation == "gelu":
        log.warning(
            "llama.cpp has only the tanh GELU, which differs from this model's erf form by up to 5e-4."
        )


def _metadata(family: Family, config: ModelConfig) -> dict[str, Any]:
    metadata = {key: getattr(config, ours) for ours, key in _SIZE_KEYS.items()}
    metadata |= {"vocab_size": config.vocab_size, _EPS_KEYS[config.norm]: config.norm_eps}
    if config.positions == "rope":
        metadata |= {
            "attention.head_count_kv": config.n_kv_head,
            "attention.key_length": config.head_dim,
            "attention.value_length": config.head_dim,
            "rope.dimension_count": config.rotated_dim,
            "rope.freq_base": config.rope_theta,
        }
    if config.rope_scaling in ("linear", "yarn"):
        metadata |= {"rope.scaling.type": config.rope_scaling, "rope.scaling.factor": config.rope_factor}
    if config.rope_scaling == "yarn":
        metadata["rope.scaling.original_context_length"] = config.rope_original_context
    if config.rope_attention_factor:  # llama.cpp multiplies this by the usual one
        usual = yarn_attention_factor(config.rope_factor)
        metadata["rope.scaling.attn_factor"] = rope_amplitude(config) / usual
    if config.sliding_window:
        metadata["attention.sliding_window"] = config.sliding_window
        metadata |= dict.fromkeys(_LOCAL_THETA_KEYS, config.rope_local_theta)
        if config.global_layers != _global_layers(_USUAL_PERIOD, config.n_layer):
            metadata["attention.sliding_window_pattern"] = config.global_period
    if "parallel_residual" in family.config_keys:
        metadata["use_parallel_residual"] = config.parallel_residual
    return metadata


def rope_tensors(config: ModelConfig) -> dict[str, np.ndarray]:
    return {ROPE_FREQS: rope_divisors(config).astype(np.float32)} if config.rope_scaling == "llama3" else {}


def stated_sampling(info: Mapping[str, Any]) -> dict[str, float]:
    """The sampling settings that a model's author chose."""
    stated = info.get("sampling", {})
    return {
        name: parse_value(name, _TopK if name == "top_k" else float, stated[name])
        for name in _SAMPLING_KEYS
        if name in stated
    }


def write_gguf_sampling(writer: "GGUFWriter", info: Mapping[str, Any]) -> None:
    for name, value in stated_sampling(info).items():
        add = writer.add_int32 if name == "top_k" else writer.add_float32
        add(_SAMPLING_KEYS[name], value)  # type: ignore[arg-type]


def read_gguf_sampling(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """As entries of a checkpoint's `info`."""
    sampling = {ours: _as_written(metadata[key]) for ours, key in _SAMPLING_KEYS.items() if key in metadata}
    return {"sampling": sampling} if sampling else {}


def read_gguf_config(
    origin: str, metadata: Mapping[str, Any], tensors: Mapping[str, np.ndarray]
) -> tuple[Family, ModelConfig]:
    """The file's family, with its GGUF layout as `layout`, and its config. Only `ROPE_FREQS` is read."""
    architecture = str(metadata.get("general.architecture"))
    formats = {family.name: family.gguf for family in FAMILIES.values() if family.gguf}
    name = next((name for name, gguf in formats.items() if gguf.architecture == architecture), None)
    if name is None:
        known = ", ".join(dict.fromkeys(gguf.architecture for gguf in formats.values()))
        raise UnknownModel(f"{origin}: slm does not run the architecture {architecture!r}. It runs {known}.")
    family, prefix = replace(FAMILIES[name], layout=formats[name].layout), f"{architecture}."
    if family.layout.embedding not in tensors:
        raise SlmError(
            f"{origin} has no {family.layout.embedding}, so it is no whole model. Use a complete file."
        )
    unread = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    features = []
    try:
        config = ModelConfig(**_read_settings(family, unread, tensors))
        if ROPE_FREQS in tensors:
            config = _with_llama3_scaling(config, np.asarray(tensors[ROPE_FREQS], np.float64))
    except UnsupportedFeature as feature:
        refuse_features(origin, [str(feature)], "llama.cpp")
    except ConfigError as error:
        raise SlmError(f"{origin} does not describe a model: {error} Use a complete file.") from None
    for key, value in unread.items():
        if key not in _IGNORED and _NEUTRAL.get(key) != value:
            features.append(f"{prefix}{key} = {value!r}")
    for key, constant in formats[name].layer_constants.items():
        if metadata.get(key) != [float(np.float32(constant))] * config.n_layer:
            features.append(f"another {key} than {constant:g}")
    refuse_features(origin, features, "llama.cpp")
    return family, config


def _read_settings(family: Family, unread: dict[str, Any], tensors: Mapping[str, np.ndarray]) -> Settings:
    """Removes from `unread` the keys that it has heeded."""
    shapes = {name: tensor for name, tensor in tensors.items() if name != family.layout.head}
    measured = measure_shapes(family, shapes)
    settings: dict[str, Any] = {
        name: measured.get(name) for name in ("vocab_size", "norm_bias", "qkv_bias", "bias")
    }
    settings |= {ours: _take(unread, key, Count) for ours, key in _SIZE_KEYS.items()}
    # Where a family has a choice of GELU, the file does not say which, and llama.cpp runs the tanh form.
    settings |= {"activation": "gelu_tanh", **family.fixed, "tied": family.layout.head not in tensors}
    settings["norm_eps"] = _take(unread, _EPS_KEYS[family.fixed["norm"]], Positive)
    settings["n_kv_head"] = _take(unread, "attention.head_count_kv", Count, settings["n_head"])
    head_dim = _take(unread, "attention.key_length", Count, settings["n_embd"] // settings["n_head"])
    if _take(unread, "attention.value_length", Count, head_dim) != head_dim:
        raise UnsupportedFeature("keys and values of different sizes")
    settings["head_dim"] = head_dim
    if "parallel_residual" in family.config_keys:
        settings["parallel_residual"] = _take(unread, "use_parallel_residual", bool)
    if settings["positions"] == "rope":
        settings |= _read_rope(family, unread, settings)
    if "rope_local_theta" in family.options:
        settings |= _read_window(unread, parse_settings({"n_layer": settings["n_layer"]})["n_layer"])
        if settings["n_layer"] == _LARGEST_GEMMA_LAYERS:
            settings["query_scalar"] = settings["n_embd"] // settings["n_head"]
    return settings


def _read_rope(family: Family, unread: dict[str, Any], sizes: Settings) -> Settings:
    theta = _take(unread, "rope.global.freq_base", Positive, _USUAL_THETA)  # Ollama's name for Gemma's
    settings = {
        "rope_theta": _take(unread, "rope.freq_base", Positive, theta),
        "rope_dim": _take(unread, "rope.dimension_count", Count, sizes["head_dim"]),
    }
    if settings["rope_dim"] != sizes["head_dim"] and "rope_dim" not in family.options:
        raise UnsupportedFeature("RoPE on only a part of each head")
    kind = _take(unread, "rope.scaling.type", str, "linear")
    factor = _take(unread, "rope.scaling.factor", float, _take(unread, "rope.scale_linear", float, 1)) or 1
    if kind not in ("none", "linear", "yarn"):
        raise UnsupportedFeature(f"RoPE scaling of the type {kind!r}")
    if kind == "none" or factor == 1:
        return settings
    settings |= {"rope_scaling": kind, "rope_factor": factor}
    if kind == "yarn":
        key = "rope.scaling.original_context_length"
        settings["rope_original_context"] = _take(unread, key, Count, sizes["block_size"])
        if (multiplier := _take(unread, "rope.scaling.attn_factor", Positive, 1)) != 1:
            settings["rope_attention_factor"] = multiplier * yarn_attention_factor(factor)
    return settings


def _read_window(unread: dict[str, Any], n_layer: int) -> Settings:
    if not (window := _take(unread, "attention.sliding_window", Natural, 0)):
        return {}
    key = "attention.sliding_window_pattern"
    if isinstance(unread.get(key), list):  # for each layer, whether it has the window
        global_layers = tuple(layer for layer, is_local in enumerate(unread[key]) if not is_local)
    else:
        global_layers = _global_layers(_take(unread, key, Count, _USUAL_PERIOD), n_layer)
    theta = _take(unread, _LOCAL_THETA_KEYS[1], Positive, _USUAL_THETA)
    theta = _take(unread, _LOCAL_THETA_KEYS[0], Positive, theta)
    return {"sliding_window": window, "global_layers": global_layers, "rope_local_theta": theta}


def _global_layers(period: int, n_layer: int) -> tuple[int, ...]:
    return tuple(range(period - 1, n_layer, period))


def _take(unread: dict[str, Any], key: str, kind: Any, default: object = None) -> Any:
    """A key's value, checked. Without a default, the key must be there."""
    return parse_value(key, kind, _as_written(unread.pop(key, default)))


def _as_written(value: object) -> object:
    """A number as the fp32 that it was stored as prints: 1e-05, not 9.99999974e-06."""
    return float(str(np.float32(value))) if isinstance(value, float) else value


def _with_llama3_scaling(config: ModelConfig, divisors: np.ndarray) -> ModelConfig:
    """Recover the settings that gave these divisors, by inverting `arch.attention.scale_frequencies`."""
    unknown = UnsupportedFeature(f"RoPE frequencies ({ROPE_FREQS}) that are not Llama 3's")
    frequencies = rope_frequencies(config)
    is_plain = config.rope_scaling == "none" and config.rope_theta > 1
    if not (is_plain and divisors.shape == frequencies.shape and (divisors >= 1).all()):
        raise unknown
    factor = float(str(np.float32(divisors.max())))
    if factor == 1:
        return config
    if np.allclose(divisors, factor):
        return replace(config, rope_scaling="linear", rope_factor=factor)
    # The share that is kept rises from 0 to 1 along a line: that of the steepest step between two pairs.
    kept = (factor / divisors - 1) / (factor - 1)
    slopes = np.diff(kept) / np.diff(frequencies)
    pair = slopes.argmax()
    slow = frequencies[pair] - kept[pair] / slopes[pair]
    fast = slow + 1 / slopes[pair]
    if not 0 < slow < fast:
        raise unknown
    # Only turns / context matters. Published models count the slow end as one turn.
    context = max(1, round(math.tau / slow))
    slow_turns, fast_turns = (float(f"{end * context / math.tau:.5g}") for end in (slow, fast))
    config = replace(
        config,
        rope_scaling="llama3",
        rope_factor=factor,
        rope_original_context=context,
        rope_slow_turns=slow_turns,
        rope_fast_turns=fast_turns,
    )
    if not np.allclose(rope_divisors(config), divisors, rtol=2e-3):
        raise unknown
    return config
