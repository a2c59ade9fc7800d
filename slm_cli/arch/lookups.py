"""The lookup tables of the sprint preset: which layers have them, and which rows a token selects.

A table's row is chosen by a token and the two before it. Where a sequence has no such token, id 0 stands in.
"""

from typing import Any

from slm_cli.arch.config import ModelConfig

LOOK_BACK = 2

# A polynomial rolling hash. Its products fit in 63 bits, so Python, torch and Triton all agree on it.
# Trained tables depend on these numbers, so they never change.
HASH_MULTIPLIER = 1_327_217_885
HASH_MODULUS = 2**31 - 1
HASH_SHIFT = 15


def ngram_rows(token: Any, previous: Any, before_previous: Any, rows: int) -> tuple[Any, Any]:
    """The rows of the bigram and of the trigram that end at `token`. Ids are ints or int64 tensors."""
    unigram = _extend_hash(0, token)
    bigram = _extend_hash(unigram, previous)
    trigram = _extend_hash(bigram, before_previous)
    return _row(bigram, rows), _row(trigram, rows)


def _extend_hash(hashed: Any, token: Any) -> Any:
    return (hashed + token + 1) * HASH_MULTIPLIER % HASH_MODULUS


def _row(hashed: Any, rows: int) -> Any:
    """The hash is linear, so without the xorshift whole ranges of n-grams would collide in step."""
    return (hashed ^ (hashed >> HASH_SHIFT)) % rows


def looks_back(config: ModelConfig) -> bool:
    """Whether the model reads earlier tokens' ids, which a KV cache must then keep too."""
    return config.ngram_rows > 0 or config.qkv_embeddings


def has_qkv_embeddings(config: ModelConfig, layer: int) -> bool:
    """Every second layer does, counting from the last. In all layers, they learn more slowly."""
    return config.qkv_embeddings and (config.n_layer - 1 - layer) % 2 == 0
