"""MiniGPT, whose checkpoint schema, version 1, binds its word list and its untied head."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from slm_cli.arch.config import ModelConfig
from slm_cli.arch.zoo import PRESETS
from slm_cli.checkpoint.containers.arrays import storage_key
from slm_cli.checkpoint.containers.raw import RawCheckpoint, strip_wrappers
from slm_cli.checkpoint.families.base import (
    LEARNED_POSITIONS_AND_LAYER_NORM,
    Family,
    Layout,
    Schema,
    ScriptExport,
    ScriptFormat,
)
from slm_cli.checkpoint.families.scripts import GPT_CONFIG_KEYS
from slm_cli.errors import SlmError
from slm_cli.text.simple import Words
from slm_cli.text.tokenizer import Tokenizer

SCHEMA = {"name": "mini-gpt-training-checkpoint", "version": 1}
WEIGHT_POLICY = {"token_embedding_lm_head": "untied"}
WORDS = ["我", "喜欢", "AI", "学习", "猫"]
_EMBEDDING_AND_HEAD = ("token_embedding.weight", "lm_head.weight")
_TOKENIZER = {"version": "mini-gpt-v1", "policy": "whitespace-delimited;no-specials;no-pad;no-unk"}


def tokenizer_entry(words: Sequence[str]) -> dict[str, Any]:
    entry = {**_TOKENIZER, "ordered_tokens": list(words)}
    return entry | {"sha256": _sha256(entry)}


def _sha256(entry: Mapping[str, Any]) -> str:
    fields = {key: entry[key] for key in ("version", "ordered_tokens", "policy")}
    text = json.dumps(fields, ensure_ascii=False, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _read_schema(raw: RawCheckpoint) -> Schema | None:
    """Refuses a checkpoint that breaks the schema's promises. None for a file with no schema."""
    entries = raw.entries
    if not {"schema", "weight_policy", "completed_updates"} & entries.keys():
        return None

    def refuse(cause: str) -> NoReturn:
        raise SlmError(f"{raw.path} is no valid MiniGPT checkpoint: {cause}. Save it again with MiniGPT.")

    if entries.get("schema") != SCHEMA:
        refuse(f"its schema is {entries.get('schema')!r}, and slm reads only {SCHEMA!r}")
    if entries.get("weight_policy") != WEIGHT_POLICY:
        refuse(f"its weight_policy is {entries.get('weight_policy')!r}, and the schema needs an untied head")
    pair = [
        storage_key(a)
        for name, a in raw.tensors.items()
        if strip_wrappers(name).endswith(_EMBEDDING_AND_HEAD)
    ]
    if len(set(pair)) < len(pair):
        refuse("its weight_policy says untied, but its head and its embedding are one tensor")
    entry = entries.get("tokenizer")
    if not isinstance(entry, dict) or entry.keys() != tokenizer_entry([]).keys():
        refuse("its tokenizer entry must hold exactly version, ordered_tokens, policy and sha256")
    words = entry["ordered_tokens"]
    texts = [entry[key] for key in ("version", "policy", "sha256")]
    if not isinstance(words, list | tuple) or not all(isinstance(text, str) for text in (*words, *texts)):
        refuse("its tokenizer entry holds something other than text")
    if entry["sha256"] != _sha256(entry):
        refuse("its tokenizer fails its SHA-256 check")
    if entry["policy"] != _TOKENIZER["policy"]:
        refuse(f"its tokenizer policy {entry['policy']!r} is unknown")
    if not words or len(set(words)) < len(words) or any(word.split() != [word] for word in words):
        refuse("its tokenizer must list each word once, without spaces")
    return Schema({"tied": False}, Words.of(words))


def _require_canonical(source: str, config: ModelConfig, tokenizer: Tokenizer | None) -> ModelConfig:
    """Its loader takes one size and one word list, and an untied head."""
    canonical = PRESETS["minigpt"]
    differences = [
        f"{name} is {getattr(config, name)}, not {getattr(canonical, name)}"
        for name in (*GPT_CONFIG_KEYS, "ffn_dim")
        if getattr(config, name) != getattr(canonical, name)
    ]
    if tokenizer and not (isinstance(tokenizer, Words) and tokenizer.tokens == WORDS):
        differences.append(f"its vocabulary is not {' '.join(WORDS)}")
    if differences:
        raise SlmError(
            f"MiniGPT's loader opens only its one model, and in {source} {'; '.join(differences)}. "
            "Leave out --to."
        )
    return canonical


def _entries(export: ScriptExport) -> dict[str, Any]:
    state, config = dict(export.state_dict), export.config
    state["lm_head.weight"] = state["lm_head.weight"].copy()  # never one storage with the embedding
    mask = np.tril(np.ones((1, 1, config.block_size, config.block_size), np.float32))  # its loader is strict
    state |= {f"blocks.{layer}.attention.causal_mask": mask for layer in range(config.n_layer)}
    return {
        "schema": SCHEMA,
        "tokenizer": tokenizer_entry(WORDS),
        "config": export.their_config,
        "weight_policy": WEIGHT_POLICY,
        "model_state": state,
        "completed_updates": export.step,
    }


MINIGPT = Family(
    name="minigpt",
    title="MiniGPT",
    layout=Layout(
        "blocks.",
        top={
            "embed": "token_embedding",
            "positions": "position_embedding",
            "final_norm": "final_norm",
            "head": "lm_head",
        },
        block={
            "attn_norm": "ln1",
            "attn.qkv": "attention.qkv",
            "attn.out": "attention.output_projection",
            "ffn_norm": "ln2",
            "ffn.up": "feed_forward.net.0",
            "ffn.down": "feed_forward.net.2",
        },
    ),
    fixed=LEARNED_POSITIONS_AND_LAYER_NORM
    | {"activation": "gelu", "norm_eps": 1e-5, "norm_bias": True, "qkv_bias": False, "bias": True},
    config_keys=GPT_CONFIG_KEYS,
    defaults={"tied": False, "residual_init": "normal"},
    required=("n_head",),
    preset="minigpt",
    read_schema=_read_schema,
    script=ScriptFormat(_entries, fit_config=_require_canonical, ignores_other_entries=False),
)
