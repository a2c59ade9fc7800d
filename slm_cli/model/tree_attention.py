"""Block-sparse attention over a prefix tree (`data/prefix_tree.py`), in which a node sees its ancestors.

Each block of queries meets only the keys that one of them can see, so the work follows the length of a
conversation and not that of the batch. As in FlashAttention, the backward pass computes the probabilities
again, which keeps memory linear.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from slm_cli.arch.attention import attention_window
from slm_cli.arch.config import ModelConfig

_BLOCK_QUERIES = 64


class _Block(NamedTuple):
    queries: slice
    keys: Tensor  # their indices
    is_hidden: Tensor  # [queries, 1, keys]


def visible(subtree_ends: np.ndarray, queries: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """[queries, keys]: whether the key is the query's own node or one of its ancestors."""
    return (keys <= queries[:, None]) & (queries[:, None] < subtree_ends[keys])


class TreeAttention:
    """An `AttentionImpl` for one row of nodes, on a CPU."""

    def __init__(self, config: ModelConfig, positions: np.ndarray, subtree_ends: np.ndarray) -> None:
        self._windows = [attention_window(config, layer) for layer in range(config.n_layer)]
        self._blocks = {window: _blocks(positions, subtree_ends, window) for window in set(self._windows)}

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # The query heads that share a KV head go as one matrix: [K, T, G, d].
        grouped = (q[0] * q.shape[-1] ** -0.5).unflatten(0, (k.shape[1], -1)).transpose(1, 2).contiguous()
        y = _BlockAttention.apply(grouped, k[0], v[0].contiguous(), self._blocks[self._windows[layer]])
        return y.transpose(0, 1).flatten(1, 2).transpose(0, 1)[None]


def _blocks(positions: np.ndarray, subtree_ends: np.ndarray, window: int) -> list[_Block]:
    blocks = []
    for start in range(0, len(positions), _BLOCK_QUERIES):
        stop = min(start + _BLOCK_QUERIES, len(positions))
        queries, keys = np.arange(start, stop), np.flatnonzero(subtree_ends[:stop] > start)
        sees = visible(subtree_ends, queries, keys) & (positions[keys] > positions[queries, None] - window)
        is_seen = sees.any(axis=0)
        is_hidden = np.ascontiguousarray(~sees[:, None, is_seen])
        blocks.append(
            _Block(slice(start, stop), torch.from_numpy(keys[is_seen]), torch.from_numpy(is_hidden))
        )
    return blocks


def _operands(block: _Block, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The block's queries [K, n·G, d], keys, values and attention probabilities, in fp32."""
    queries = q[:, block.queries].flatten(1, 2).float()
    keys, values = k.index_select(1, block.keys).float(), v.index_select(1, block.keys).float()
    scores = queries @ keys.mT
    scores.unflatten(1, (-1, q.shape[2])).masked_fill_(block.is_hidden, -torch.inf)
    return queries, keys, values, scores.softmax(-1)


class _BlockAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, blocks: list[_Block]) -> Tensor:
        ctx.blocks = blocks
        ctx.save_for_backward(q, k, v)
        y = torch.empty_like(q)
        for block in blocks:
            _, _, values, probabilities = _operands(block, q, k, v)
            y[:, block.queries] = (probabilities @ values).unflatten(1, (-1, q.shape[2]))
        return y

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = ctx.saved_tensors
        dq = torch.empty_like(q)
        dk, dv = (q.new_zeros(k.shape, dtype=torch.float32) for _ in range(2))
        for block in ctx.blocks:
            queries, keys, values, probabilities = _operands(block, q, k, v)
            dy = upstream[0][:, block.queries].flatten(1, 2).float()
            dv.index_add_(1, block.keys, probabilities.mT @ dy)
            # Softmax's backward pass: p · (dp - Σ p · dp).
            weighted = (dy @ values.mT).mul_(probabilities)
            d_scores = weighted.addcmul_(probabilities, weighted.sum(-1, keepdim=True), value=-1)
            dk.index_add_(1, block.keys, d_scores.mT @ queries)
            dq[:, block.queries] = (d_scores @ keys).unflatten(1, (-1, q.shape[2]))
        return dq, dk.to(k.dtype), dv.to(v.dtype), None
