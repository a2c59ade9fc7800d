"""The families that are one training script and the .pt files that it saves."""

import math
from dataclasses import replace
from typing import Any

from slm_cli.arch.config import ModelConfig
from slm_cli.arch.zoo import PRESETS
from slm_cli.checkpoint.containers.raw import KeyPath
from slm_cli.checkpoint.families.base import (
    LEARNED_POSITIONS_AND_LAYER_NORM,
    LLAMA_BLOCK,
    NO_BIAS,
    RELU2_BLOCK,
    Family,
    Layout,
    ScriptExport,
    ScriptFormat,
    Settings,
    TheirConfig,
    same_names,
)
from slm_cli.checkpoint.families.huggingface import GPT2
from slm_cli.errors import SlmError
from slm_cli.text.templates import CYBERSLM_TEMPLATE
from slm_cli.text.tokenizer import Tokenizer

GPT_CONFIG_KEYS = same_names("vocab_size block_size n_embd n_head n_layer")
_SMOLGPT_CONFIG_KEYS = GPT_CONFIG_KEYS | same_names("n_kv_head rope_theta") | {"ffn_dim": "hidden_dim"}


def _smolgpt_implied(key_path: KeyPath, theirs: TheirConfig) -> Settings:
    """Its loader fills in a partial `config` entry. One with other keys was written by other code."""
    if key_path == ("config",) and set(theirs) <= set(_SMOLGPT_CONFIG_KEYS.values()):
        return {"rope_theta": PRESETS["smolgpt"].rope_theta, "block_size": PRESETS["smolgpt"].block_size}
    return {}


def _require_tied_head(source: str, config: ModelConfig, _: Tokenizer | None) -> ModelConfig:
    if not config.tied:
        raise SlmError(f"{source} has an untied head, which SmolGPT's code lacks. Leave out --to.")
    return config


def _smolgpt_entries(export: ScriptExport) -> dict[str, Any]:
    return {"config": export.their_config, "step": export.step, "model_state_dict": export.state_dict}


SMOLGPT = Family(
    name="smolgpt",
    title="SmolGPT",
    layout=Layout(
        "blocks.",
        top={"embed": "token_emb", "final_norm": "norm_f", "head": "lm_head"},
        block={
            "attn_norm": "norm1",
            "attn.qkv": "attn.q_proj attn.k_proj attn.v_proj",
            "attn.q_norm": "attn.q_norm",
            "attn.k_norm": "attn.k_norm",
            "attn.out": "attn.o_proj",
            "ffn_norm": "norm2",
            "ffn.up": "ffn.c_fc",
            "ffn.down": "ffn.c_proj",
        },
    ),
    fixed=RELU2_BLOCK | NO_BIAS | {"norm_eps": 1e-5},
    grouped_query=True,
    config_keys=_SMOLGPT_CONFIG_KEYS,
    defaults={"tied": True, "residual_init": "zero"},
    preset="smolgpt",
    implied_settings=_smolgpt_implied,
    script=ScriptFormat(_smolgpt_entries, fit_config=_require_tied_head),
)


def _cyberslm_implied(_: KeyPath, theirs: TheirConfig) -> Settings:
    """Its fine-tuning config has no field for the RoPE base."""
    return {"rope_theta": PRESETS["cyberslm"].rope_theta} if "num_heads" in theirs else {}


def _cyberslm_special_tokens(tokenizer: Tokenizer, theirs: TheirConfig) -> Tokenizer:
    """Prompts start with BOS, and a fine-tuned model has CyberSLM's chat template."""
    if tokenizer.usual_bos_id is None:
        return tokenizer
    is_fine_tuned = "weight_tying" in theirs  # only the fine-tuning config spells it so
    template = CYBERSLM_TEMPLATE if is_fine_tuned else tokenizer.chat_template
    return tokenizer.with_settings(bos_id=tokenizer.usual_bos_id, chat_template=template)


def _cyberslm_entries(export: ScriptExport) -> dict[str, Any]:
    config = dict(export.their_config)
    if export.config.rope_theta.is_integer():  # its dataclass declares an int
        config["rope_base"] = int(export.config.rope_theta)
    losses = {name: export.info.get(name) or math.nan for name in ("train_loss", "val_loss")}
    return {"config": config, "step": export.step, "model_state": export.state_dict, **losses}


CYBERSLM = Family(
    name="cyberslm",
    title="CyberSLM",
    layout=Layout(
        "layers.",
        top={"embed": "embedding", "final_norm": "final_norm", "head": "lm_head"},
        block={
            "attn_norm": "attn_norm",
            "attn.qkv": "attn.q_proj attn.k_proj attn.v_proj",
            "attn.out": "attn.o_proj",
            "ffn_norm": "ffn_norm",
            "ffn.up": "ffn.gate_proj ffn.val_proj",
            "ffn.down": "ffn.out_proj",
        },
        interleaved_rope=True,
    ),
    fixed=LLAMA_BLOCK | NO_BIAS,
    config_keys=same_names("vocab_size head_dim norm_eps")
    | {  # where there are two, the second is the fine-tuning config's
        "block_size": "max_seq_len",
        "n_embd": "hidden_dim hidden_size",
        "n_layer": "num_layers",
        "n_head": "num_heads",
        "ffn_dim": "ffn_hidden_dim ffn_size",
        "rope_theta": "rope_base",
        "tied": "tie_weights weight_tying",
    },
    defaults={"tied": True, "norm_eps": 1e-6},
    preset="cyberslm",
    implied_settings=_cyberslm_implied,
    apply_special_tokens=_cyberslm_special_tokens,
    script=ScriptFormat(_cyberslm_entries, needs_sentencepiece_file=True),
)

NANOGPT = Family(
    name="nanogpt",
    title="nanoGPT",
    layout=replace(GPT2.layout, transposed=False),
    fixed=LEARNED_POSITIONS_AND_LAYER_NORM | {"activation": "gelu", "norm_eps": 1e-5},
    config_keys=GPT_CONFIG_KEYS,
    defaults={"tied": True},
    required=("n_head",),
    preset="gpt2",
)


def _llama2c_special_tokens(tokenizer: Tokenizer, _: TheirConfig) -> Tokenizer:
    """Its data has BOS before each story and no end token, so BOS also stops generation."""
    bos_id = tokenizer.usual_bos_id
    if bos_id is None:
        return tokenizer
    return tokenizer.with_settings(bos_id=bos_id, stop_ids=(bos_id, *tokenizer.stop_ids))


LLAMA2C = Family(
    name="llama2.c",
    title="llama2.c",
    layout=Layout(
        "layers.",
        top={"embed": "tok_embeddings", "final_norm": "norm", "head": "output"},
        block={
            "attn_norm": "attention_norm",
            "attn.qkv": "attention.wq attention.wk attention.wv",
            "attn.out": "attention.wo",
            "ffn_norm": "ffn_norm",
            "ffn.up": "feed_forward.w1 feed_forward.w3",
            "ffn.down": "feed_forward.w2",
        },
        interleaved_rope=True,
    ),
    fixed=LLAMA_BLOCK | NO_BIAS,
    grouped_query=True,
    config_keys=same_names("vocab_size norm_eps")
    | {
        "n_embd": "dim",
        "n_layer": "n_layers",
        "n_head": "n_heads",
        "n_kv_head": "n_kv_heads",
        "block_size": "max_seq_len",
    },
    defaults={"tied": True, "norm_eps": 1e-5, "rope_theta": 10_000},
    apply_special_tokens=_llama2c_special_tokens,
)
