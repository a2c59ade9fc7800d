"""Steps that run a batch as prefix trees: without padding, and with the head only where there is a target.

The shapes differ from step to step, so such a step is neither compiled nor replayed from a graph.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from slm_cli.arch.config import IGNORED
from slm_cli.data.prefix_tree import Document, Group, build_tree
from slm_cli.model.arrays import to_device
from slm_cli.model.fingerprint import changed_definitions
from slm_cli.model.transformer import Transformer
from slm_cli.model.tree_attention import TreeAttention, visible

_NO_TARGETS = Document(np.zeros(1, np.int64), np.full(1, IGNORED))
_BLOCK_SPARSE_DEVICES = ("cpu",)  # a GPU is faster with its fused attention and a dense mask
_MAX_MASKED_NODES = 2048  # with a mask, the work grows with the square


def max_nodes(micro_batch_tokens: int, device: torch.device) -> int:
    """How large a tree should get. A single conversation or pair may exceed it."""
    is_block_sparse = device.type in _BLOCK_SPARSE_DEVICES
    return micro_batch_tokens if is_block_sparse else min(micro_batch_tokens, _MAX_MASKED_NODES)


class Targets(NamedTuple):
    """One row for each target of some documents."""

    hidden: Tensor  # the final state from which it is predicted
    ids: Tensor
    documents: Tensor  # which one it belongs to


class FlatBatch(NamedTuple):
    """A micro-batch, still on the host. It is empty on a rank that got none of a small batch."""

    groups: Sequence[Group]

    def targets(self, model: Transformer, dtype: torch.dtype) -> Targets:
        """Run the model's blocks, in `dtype`."""
        # Sharing a prefix, like a KV cache, is right only for the attention that it was written for.
        is_edited = bool(changed_definitions() - {"layers.FeedForward"})
        documents = [document for group in self.groups for document in group] or [_NO_TARGETS]
        tree, device = build_tree(documents, share_prefixes=not is_edited), model.head_weight.device
        ids, positions = to_device(tree.ids[None], device), to_device(tree.positions[None], device)
        mask = attention = None
        if device.type in _BLOCK_SPARSE_DEVICES and not is_edited:
            attention = TreeAttention(model.config, tree.positions, tree.subtree_ends)
        else:
            nodes = np.arange(len(tree.ids))
            mask = to_device(visible(tree.subtree_ends, nodes, nodes)[None, None], device)
        earlier_ids = [to_device(row[None], device) for row in tree.earlier_ids]
        hidden = model.hidden(ids, positions, mask, attention, dtype, earlier_ids)
        return Targets(
            hidden[0].index_select(0, to_device(tree.target_nodes, device)),
            to_device(tree.target_ids, device),
            to_device(tree.target_documents, device),
        )
