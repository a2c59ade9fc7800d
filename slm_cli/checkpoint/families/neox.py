"""GPT-NeoX, which is Pythia's architecture."""

import math
from typing import Any

from slm_cli.arch.config import ModelConfig
from slm_cli.checkpoint.families.attention_keys import (
    ROPE_KEYS,
    ROPE_SCALING,
    read_rope,
    rope_entry,
    whole_number,
    write_rope,
)
from slm_cli.checkpoint.families.base import (
    Family,
    GgufFormat,
    Layout,
    Settings,
    TheirConfig,
    TransformersFormat,
    UnsupportedFeature,
)
from slm_cli.checkpoint.families.huggingface import GGUF_FUSED_LAYOUT, LLAMA
from slm_cli.settings import Fraction, parse_value


def _read(theirs: TheirConfig) -> Settings:
    rope = rope_entry(theirs.get("rope_parameters"), theirs.get("rope_scaling"))
    fraction = rope.pop("partial_rotary_factor", theirs["rotary_pct"])
    if theirs.get("partial_rotary_factor") not in (None, fraction):  # transformers 4 and 5 would disagree
        raise UnsupportedFeature("a partial_rotary_factor that differs from rotary_pct")
    head_dim = whole_number(theirs, "hidden_size") // max(whole_number(theirs, "num_attention_heads"), 1)
    rope_dim = int(head_dim * parse_value("rotary_pct", Fraction, fraction))
    if not rope_dim or rope_dim % 2:
        raise UnsupportedFeature(f"RoPE on {rope_dim} channels of each head (rotary_pct = {fraction})")
    return read_rope(rope, theirs) | {"rope_dim": rope_dim}


def _write(config: ModelConfig) -> dict[str, Any]:
    fraction = config.rotated_dim / config.head_dim
    if int(config.head_dim * fraction) < config.rotated_dim:  # transformers rounds that product down
        fraction = math.nextafter(fraction, 1)
    rope = write_rope(config)
    rope["rope_parameters"]["partial_rotary_factor"] = fraction
    return rope | {"rotary_pct": fraction}


GPT_NEOX = Family(
    name="gpt_neox",
    title="GPT-NeoX",
    layout=Layout(
        "layers.",
        top={"embed": "embed_in", "final_norm": "final_layer_norm", "head": "embed_out"},
        block={
            "attn_norm": "input_layernorm",
            "attn.qkv": "attention.query_key_value",
            "attn.out": "attention.dense",
            "ffn_norm": "post_attention_layernorm",
            "ffn.up": "mlp.dense_h_to_4h",
            "ffn.down": "mlp.dense_4h_to_h",
        },
        body_prefix="gpt_neox.",
        qkv_by_head=True,
        head_alias="lm_head.weight",
    ),
    fixed={"norm": "layer", "positions": "rope", "qk_norm": False}
    | {"norm_bias": True, "qkv_bias": True, "bias": True},
    activations=("gelu", "gelu_tanh"),
    options=(*ROPE_SCALING, "rope_dim"),
    config_keys={
        **{ours: key for ours, key in LLAMA.config_keys.items() if ours not in ("head_dim", "n_kv_head")},
        "norm_eps": "layer_norm_eps",
        "rope_theta": "rotary_emb_base",
        "parallel_residual": "use_parallel_residual",
    },
    defaults={"tied": False, "norm_eps": 1e-5},
    required=("n_head", "rope_theta", "block_size", "rope_dim", "parallel_residual", "activation"),
    transformers=TransformersFormat(
        "GPTNeoXForCausalLM",
        defaults={
            "vocab_size": 50432,
            "hidden_size": 6144,
            "intermediate_size": 24576,
            "num_hidden_layers": 44,
            "num_attention_heads": 64,
            "max_position_embeddings": 2048,
            "layer_norm_eps": 1e-5,
            "rotary_emb_base": 10_000,
            "rotary_pct": 0.25,
            "use_parallel_residual": True,
            "attention_bias": True,
            "mlp_bias": True,  # it has no such key, and always has those biases
            "tie_word_embeddings": False,
            "hidden_act": "gelu",
        },
        activation_key="hidden_act",
        read_settings=_read,
        write_settings=_write,
        own_keys=(*ROPE_KEYS, "partial_rotary_factor"),
    ),
    gguf=GgufFormat("gptneox", GGUF_FUSED_LAYOUT, fixed={"tied": False}),
)
