"""Gemma 3's text models."""

from dataclasses import replace
from typing import Any

from slm_cli.arch.config import ModelConfig
from slm_cli.checkpoint.families.attention_keys import (
    GLOBAL,
    LOCAL,
    ROPE_KEYS,
    ROPE_SCALING,
    WINDOW_KEYS,
    layer_types,
    read_rope,
    read_windows,
    rope_entry,
    whole_number,
    write_rope,
)
from slm_cli.checkpoint.families.base import (
    NO_BIAS,
    ROPE_AND_RMS_NORM,
    GgufFormat,
    Settings,
    TheirConfig,
    TransformersFormat,
    UnsupportedFeature,
)
from slm_cli.checkpoint.families.huggingface import GGUF_LAYOUT, LLAMA, QWEN3, with_modules

_USUAL_PERIOD = 6  # five local layers, and then a global one
_ATTENTION_SETTINGS = ("sliding_window", "global_layers", "rope_local_theta", "query_scalar")


def _read(theirs: TheirConfig) -> Settings:
    by_kind = rope_entry(theirs.get("rope_parameters"))  # transformers 5 has an entry for each kind of layer
    if unknown := sorted(by_kind.keys() - {LOCAL, GLOBAL, "rope_type"}):
        raise UnsupportedFeature(f"rope_parameters with {unknown[0]} outside {GLOBAL} and {LOCAL}")
    settings = read_rope(rope_entry(by_kind.get(GLOBAL), theirs.get("rope_scaling")), theirs)
    local_rope = read_rope(rope_entry(by_kind.get(LOCAL)), theirs)
    if "rope_scaling" in local_rope:
        raise UnsupportedFeature("RoPE scaling in the layers with a sliding window")

    period = whole_number(theirs, "sliding_window_pattern") or _USUAL_PERIOD
    window = whole_number(theirs, "sliding_window")
    settings |= read_windows(theirs, window, lambda layer: (layer + 1) % period != 0)
    local_theta = local_rope.get("rope_theta", theirs["rope_local_base_freq"])
    settings["rope_local_theta"] = local_theta if settings["sliding_window"] else 0
    return settings | {"query_scalar": theirs["query_pre_attn_scalar"]}


def _write(config: ModelConfig) -> dict[str, Any]:
    rope, local_theta = write_rope(config), config.rope_local_theta or config.rope_theta
    local_rope = {"rope_type": "default", "rope_theta": local_theta}
    written = {
        "rope_scaling": rope["rope_scaling"],
        "rope_local_base_freq": local_theta,
        "rope_parameters": {GLOBAL: rope["rope_parameters"], LOCAL: local_rope},
        "sliding_window": config.sliding_window or config.block_size,
        "layer_types": layer_types(config),
        "query_pre_attn_scalar": config.query_scalar or config.head_dim,
    }
    if config.global_period:  # before 4.53, transformers knew only this
        written["sliding_window_pattern"] = config.global_period
    return written


GEMMA3 = replace(
    LLAMA,
    name="gemma3_text",
    title="Gemma 3",
    layout=with_modules(
        QWEN3.layout,
        {
            "attn_post_norm": "post_attention_layernorm",
            "ffn_norm": "pre_feedforward_layernorm",
            "ffn_post_norm": "post_feedforward_layernorm",
        },
    ),
    fixed=ROPE_AND_RMS_NORM
    | NO_BIAS
    | {"activation": "geglu", "qk_norm": True, "norm_offset": True, "embed_scale": True, "post_norms": True},
    options=(*ROPE_SCALING, *_ATTENTION_SETTINGS),
    required=(*LLAMA.required, *_ATTENTION_SETTINGS),
    transformers=TransformersFormat(
        "Gemma3ForCausalLM",
        defaults={
            "vocab_size": 262_208,
            "hidden_size": 2304,
            "intermediate_size": 9216,
            "num_hidden_layers": 26,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "max_position_embeddings": 131_072,
            "rms_norm_eps": 1e-6,
            "rope_theta": 1_000_000,
            "rope_local_base_freq": 10_000,
            "sliding_window": 4096,
            "query_pre_attn_scalar": 256,
            "tie_word_embeddings": True,
            "hidden_activation": "gelu_pytorch_tanh",
        },
        activation_key="hidden_activation",
        read_settings=_read,
        write_settings=_write,
        own_keys=(*ROPE_KEYS, *WINDOW_KEYS),
    ),
    gguf=GgufFormat(
        "gemma3",
        replace(
            with_modules(
                GGUF_LAYOUT, {"attn_post_norm": "post_attention_norm", "ffn_post_norm": "post_ffw_norm"}
            ),
            gains_include_offset=True,
        ),
        fixed={"query_scalar": 0},  # `export_tensors` moves any other scale into the queries' norm
    ),
)
