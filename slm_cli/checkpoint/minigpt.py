"""MiniGPT's checkpoint schema, version 1, which binds its word list and its untied head."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from slm_cli.checkpoint.containers.contents import Contents
from slm_cli.checkpoint.recognise import unwrapped
from slm_cli.checkpoint.values import identity
from slm_cli.errors import SlmError

SCHEMA = {"name": "mini-gpt-training-checkpoint", "version": 1}
WEIGHT_POLICY = {"token_embedding_lm_head": "untied"}
WORDS = ["我", "喜欢", "AI", "学习", "猫"]
_PAIR = ("token_embedding.weight", "lm_head.weight")
_TOKENIZER = {"version": "mini-gpt-v1", "policy": "whitespace-delimited;no-specials;no-pad;no-unk"}


def tokenizer_entry(words: Sequence[str]) -> dict[str, Any]:
    entry = {**_TOKENIZER, "ordered_tokens": list(words)}
    return entry | {"sha256": _sha256(entry)}


def _sha256(entry: Mapping[str, Any]) -> str:
    fields = {key: entry[key] for key in ("version", "ordered_tokens", "policy")}
    text = json.dumps(fields, ensure_ascii=False, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def checked_words(contents: Contents) -> list[str] | None:
    """The word list of a checkpoint that keeps the schema's promises; None for a file with no schema."""
    entries = contents.entries
    if not {"schema", "weight_policy", "completed_updates"} & entries.keys():
        return None

    def refuse(cause: str) -> NoReturn:
        raise SlmError(
            f"{contents.path} is no valid MiniGPT checkpoint: {cause}. Save it again with MiniGPT."
        )

    if entries.get("schema") != SCHEMA:
        refuse(f"its schema is {entries.get('schema')!r}, and slm reads only {SCHEMA!r}")
    if entries.get("weight_policy") != WEIGHT_POLICY:
        refuse(f"its weight_policy is {entries.get('weight_policy')!r}, and the schema needs an untied head")
    pair = [identity(a) for name, a in contents.tensors.items() if unwrapped(name).endswith(_PAIR)]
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
    return list(words)
