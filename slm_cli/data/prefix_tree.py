"""A batch of packed conversations as one row of tokens, with no padding and every shared prefix once.

Conversations that start alike, with a system prompt or as the two sides of a preference pair, have the same
states up to where they differ. So they form a tree, whose nodes are laid out depth first. A node is then an
ancestor of exactly the nodes from itself to the end of its subtree.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from slm_cli.arch.config import IGNORED
from slm_cli.arch.lookups import LOOK_BACK
from slm_cli.data.windows import Batch, Int64s


class Document(NamedTuple):
    """One conversation or window of text, up to its last target."""

    inputs: Int64s
    targets: Int64s


Group = Sequence[Document]
"""Documents that must be in the same micro-batch: one by itself, or a preference pair."""


class PrefixTree(NamedTuple):
    # For each node:
    ids: Int64s
    positions: Int64s
    subtree_ends: Int64s
    earlier_ids: Int64s  # [LOOK_BACK, nodes]: its ancestors' ids, and 0 before the start
    # For each target:
    target_nodes: Int64s
    target_ids: Int64s
    target_documents: Int64s


def documents_by_row(batch: Batch, rows: slice = slice(None)) -> Iterator[list[Document]]:
    """Padding has no targets, and so is left out."""
    for row in range(len(batch.inputs))[rows]:
        numbers = np.zeros(1) if batch.documents is None else batch.documents[row]
        starts = np.flatnonzero(np.diff(numbers)) + 1
        pieces = zip(np.split(batch.inputs[row], starts), np.split(batch.targets[row], starts), strict=True)
        documents = []
        for inputs, targets in pieces:
            if len(places := np.flatnonzero(targets != IGNORED)):
                length = places[-1] + 1
                documents.append(Document(inputs[:length], targets[:length]))
        yield documents


def split_groups(groups: Sequence[Group], max_nodes: int) -> list[list[Group]]:
    """Sorted, so that shared prefixes meet, and cut into equal parts of about `max_nodes` at most."""
    groups = sorted(groups, key=lambda group: group[0].inputs.tobytes())
    sizes, previous = np.zeros(len(groups)), np.empty(0, np.int64)
    for index, group in enumerate(groups):
        for document in group:
            sizes[index] += len(document.inputs) - _shared_length(previous, document.inputs)
            previous = document.inputs
    count = math.ceil(sizes.sum() / max_nodes)
    midpoints = np.cumsum(sizes) - sizes / 2
    part_of = np.minimum(midpoints * count // max(sizes.sum(), 1), count - 1)
    return [[groups[index] for index in np.flatnonzero(part_of == part)] for part in np.unique(part_of)]


def build_tree(documents: Sequence[Document], share_prefixes: bool = True) -> PrefixTree:
    """Each document shares what it can with the one before it."""
    capacity = sum(len(document.inputs) for document in documents)
    ids, positions, subtree_ends = np.zeros((3, capacity), np.int64)
    earlier_ids = np.zeros((LOOK_BACK, capacity), np.int64)
    targets = []
    nodes, path = 0, np.empty(0, np.int64)  # `path` has the node of each token of the latest document
    for number, document in enumerate(documents):
        length = len(document.inputs)
        shared = _shared_length(ids[path], document.inputs) if share_prefixes else 0
        path = np.concatenate([path[:shared], nodes + np.arange(length - shared)])
        nodes += length - shared
        ids[path], positions[path], subtree_ends[path] = document.inputs, np.arange(length), nodes
        for back in range(1, LOOK_BACK + 1):
            earlier_ids[back - 1, path[back:]] = document.inputs[:-back]
        places = np.flatnonzero(document.targets != IGNORED)
        targets.append(np.stack([path[places], document.targets[places], np.full(len(places), number)]))
    per_node = (values[..., :nodes] for values in (ids, positions, subtree_ends, earlier_ids))
    return PrefixTree(*per_node, *np.concatenate(targets, axis=1))


def _shared_length(first: Int64s, second: Int64s) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
