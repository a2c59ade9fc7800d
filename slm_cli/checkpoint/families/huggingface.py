"""GPT-2, and Llama and its relatives, as classes of transformers and with their side in llama.cpp."""

import math
from dataclasses import replace
from typing import Any

from slm_cli.arch.config import ModelConfig
from slm_cli.checkpoint.families.attention_keys import (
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
    LEARNED_POSITIONS_AND_LAYER_NORM,
    LLAMA_BLOCK,
    NO_BIAS,
    RELU2_BLOCK,
    Family,
    GgufFormat,
    Layout,
    Settings,
    TheirConfig,
    TransformersFormat,
    same_names,
)
from slm_cli.text.pipeline import QWEN_PATTERN

# llama.cpp has one set of names for every architecture.
GGUF_LAYOUT = Layout(
    "blk.",
    top={"embed": "token_embd", "positions": "position_embd", "final_norm": "output_norm", "head": "output"},
    block={
        "attn_norm": "attn_norm",
        "attn.qkv": "attn_q attn_k attn_v",
        "attn.q_norm": "attn_q_norm",
        "attn.k_norm": "attn_k_norm",
        "attn.out": "attn_output",
        "ffn_norm": "ffn_norm",
        "ffn.up": "ffn_gate ffn_up",
        "ffn.down": "ffn_down",
    },
)


def with_modules(layout: Layout, modules: dict[str, str]) -> Layout:
    return replace(layout, block={**layout.block, **modules})


GGUF_FUSED_LAYOUT = with_modules(GGUF_LAYOUT, {"attn.qkv": "attn_qkv", "ffn.up": "ffn_up"})


def _write_gpt2_dropout(config: ModelConfig) -> dict[str, Any]:
    return dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), config.dropout)


GPT2 = Family(
    name="gpt2",
    title="GPT-2",
    layout=Layout(
        "h.",
        top={"embed": "wte", "positions": "wpe", "final_norm": "ln_f", "head": "lm_head"},
        block={
            "attn_norm": "ln_1",
            "attn.qkv": "attn.c_attn",
            "attn.out": "attn.c_proj",
            "ffn_norm": "ln_2",
            "ffn.up": "mlp.c_fc",
            "ffn.down": "mlp.c_proj",
        },
        body_prefix="transformer.",
        transposed=True,
    ),
    fixed=LEARNED_POSITIONS_AND_LAYER_NORM | {"norm_bias": True, "qkv_bias": True, "bias": True},
    activations=("gelu", "gelu_tanh"),
    config_keys=same_names("vocab_size n_embd n_head n_layer")
    | {
        "block_size": "n_positions",
        "ffn_dim": "n_inner",
        "norm_eps": "layer_norm_epsilon",
        "tied": "tie_word_embeddings",
    },
    defaults={"tied": True, "norm_eps": 1e-5},
    required=("n_head", "activation"),
    preset="gpt2",
    transformers=TransformersFormat(
        "GPT2LMHeadModel",
        defaults={
            "vocab_size": 50257,
            "n_positions": 1024,
            "n_embd": 768,
            "n_layer": 12,
            "n_head": 12,
            "layer_norm_epsilon": 1e-5,
            "tie_word_embeddings": True,
            "activation_function": "gelu_new",
        },
        activation_key="activation_function",
        read_settings=lambda _: {},
        write_settings=_write_gpt2_dropout,
    ),
    gguf=GgufFormat("gpt2", GGUF_FUSED_LAYOUT),
)


def _read_rope(theirs: TheirConfig) -> dict[str, Any]:
    return read_rope(rope_entry(theirs.get("rope_parameters"), theirs.get("rope_scaling")), theirs)


def _read_llama(theirs: TheirConfig) -> Settings:
    return _read_rope(theirs) | dict.fromkeys(("qkv_bias", "bias"), bool(theirs.get("attention_bias")))


def _write_attention(config: ModelConfig) -> dict[str, Any]:
    return write_rope(config) | {"attention_bias": config.bias}


_LLAMA_CLASS = TransformersFormat(
    "LlamaForCausalLM",
    defaults={
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000,
        "tie_word_embeddings": False,
        "hidden_act": "silu",
    },
    activation_key="hidden_act",
    read_settings=_read_llama,
    write_settings=lambda config: _write_attention(config) | {"mlp_bias": config.bias},
    own_keys=ROPE_KEYS,
)

LLAMA = Family(
    name="llama",
    title="Llama",
    layout=Layout(
        "layers.",
        top={"embed": "embed_tokens", "final_norm": "norm", "head": "lm_head"},
        block={
            "attn_norm": "input_layernorm",
            "attn.qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
            "attn.out": "self_attn.o_proj",
            "ffn_norm": "post_attention_layernorm",
            "ffn.up": "mlp.gate_proj mlp.up_proj",
            "ffn.down": "mlp.down_proj",
        },
        body_prefix="model.",
    ),
    fixed=LLAMA_BLOCK,
    options=ROPE_SCALING,
    grouped_query=True,
    free_head_dim=True,
    config_keys=same_names("vocab_size head_dim")
    | {
        "n_embd": "hidden_size",
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
        "n_kv_head": "num_key_value_heads",
        "ffn_dim": "intermediate_size",
        "block_size": "max_position_embeddings",
        "norm_eps": "rms_norm_eps",
        "rope_theta": "rope_theta",
        "tied": "tie_word_embeddings",
    },
    defaults={"tied": True},
    required=("n_head", "rope_theta", "block_size", "norm_eps"),
    transformers=_LLAMA_CLASS,
    gguf=GgufFormat("llama", replace(GGUF_LAYOUT, interleaved_rope=True), has_rope_freqs=True),
)


def _read_mistral(theirs: TheirConfig) -> Settings:
    return _read_rope(theirs) | {"sliding_window": whole_number(theirs, "sliding_window")}


MISTRAL = replace(
    LLAMA,
    name="mistral",
    title="Mistral",
    fixed=LLAMA_BLOCK | NO_BIAS,
    options=(*ROPE_SCALING, "sliding_window"),
    transformers=replace(
        _LLAMA_CLASS,
        class_name="MistralForCausalLM",
        defaults={
            **_LLAMA_CLASS.defaults,
            "intermediate_size": 14336,
            "num_key_value_heads": 8,
            "max_position_embeddings": 131_072,
            "sliding_window": 4096,
        },
        read_settings=_read_mistral,
        write_settings=lambda config: write_rope(config) | {"sliding_window": config.sliding_window or None},
        own_keys=(*ROPE_KEYS, "sliding_window"),
    ),
)


def _read_qwen(theirs: TheirConfig) -> Settings:
    """Published configs give a window and switch it off."""
    window = whole_number(theirs, "sliding_window") if theirs.get("use_sliding_window") else 0
    first_local = whole_number(theirs, "max_window_layers")
    return {**_read_rope(theirs), **read_windows(theirs, window, lambda layer: layer >= first_local)}


def _write_qwen(config: ModelConfig) -> dict[str, Any]:
    return write_rope(config) | {
        "use_sliding_window": config.sliding_window > 0,
        "sliding_window": config.sliding_window or None,
        "max_window_layers": len(config.global_layers) if config.sliding_window else config.n_layer,
        "layer_types": layer_types(config),
    }


_QWEN_CLASS = replace(
    _LLAMA_CLASS,
    class_name="Qwen2ForCausalLM",
    defaults={
        **_LLAMA_CLASS.defaults,
        "vocab_size": 151_936,
        "intermediate_size": 22016,
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
        "max_window_layers": 28,
    },
    read_settings=_read_qwen,
    write_settings=_write_qwen,
    own_keys=(*ROPE_KEYS, *WINDOW_KEYS),
)

QWEN2 = replace(
    LLAMA,
    name="qwen2",
    title="Qwen2",
    fixed=LLAMA_BLOCK | {"qkv_bias": True, "bias": False},
    options=(*ROPE_SCALING, "sliding_window", "global_layers"),
    transformers=replace(
        _QWEN_CLASS,
        own_keys=(*_QWEN_CLASS.own_keys, "attention_bias"),  # the class has its biases whatever this says
        forced_pattern=QWEN_PATTERN,
    ),
    gguf=GgufFormat("qwen2", GGUF_LAYOUT, free_head_dim=False),
)

QWEN3 = replace(
    QWEN2,
    name="qwen3",
    title="Qwen3",
    layout=with_modules(LLAMA.layout, {"attn.q_norm": "self_attn.q_norm", "attn.k_norm": "self_attn.k_norm"}),
    fixed=LLAMA_BLOCK | NO_BIAS | {"qk_norm": True},
    transformers=replace(
        _QWEN_CLASS, class_name="Qwen3ForCausalLM", defaults={**_QWEN_CLASS.defaults, "head_dim": 128}
    ),
    gguf=GgufFormat("qwen3", GGUF_LAYOUT),
)


# llama.cpp's Apertus has only xIELU, which is relu(x)² when softplus(alpha_p) = 1 and the rest is 0.
_RELU2_AS_XIELU = {
    "xielu.alpha_p": math.log(math.e - 1),
    "xielu.alpha_n": -100.0,
    "xielu.beta": 0.0,
    "xielu.eps": -1e-6,
}


# Only with the activation relu2, which makes it SmolGPT's block. The published models have xIELU.
APERTUS = replace(
    LLAMA,
    name="apertus",
    title="Apertus with relu2",
    layout=with_modules(
        QWEN3.layout,
        {"attn_norm": "attention_layernorm", "ffn_norm": "feedforward_layernorm", "ffn.up": "mlp.up_proj"},
    ),
    fixed=RELU2_BLOCK | NO_BIAS,
    transformers=replace(
        _LLAMA_CLASS,
        class_name="ApertusForCausalLM",
        defaults={
            "hidden_act": "xielu",
            "rope_scaling": {"rope_type": "llama3"},
            "tie_word_embeddings": False,
        },
        write_settings=_write_attention,
        export_note=(
            "This is Apertus with hidden_act relu2, which GGUF converters ignore: write GGUF with slm."
        ),
    ),
    gguf=GgufFormat(
        "apertus",
        with_modules(GGUF_LAYOUT, {"ffn.up": "ffn_up"}),
        fixed={"tied": False},
        has_rope_freqs=True,
        layer_constants=_RELU2_AS_XIELU,
    ),
)
