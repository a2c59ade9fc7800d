"""What training minimises. The trainer knows a loss only through `Task`."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from slm_cli.arch.config import IGNORED
from slm_cli.data.training import Batch
from slm_cli.model.fingerprint import changed_definitions
from slm_cli.model.loss import ChunkLoss, chunk_loss, summed_loss
from slm_cli.model.transformer import Transformer, causal_mask

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]


class MicroBatch(NamedTuple):
    """Some rows of a `Batch`, on the device."""

    inputs: Tensor
    targets: Tensor
    documents: Tensor | None = None


class Task(Protocol):
    """The loss of a step is the sum of `loss` over its micro-batches, divided by `count`."""

    def count(self, batch: Batch) -> int:
        """How many terms the loss has. It is taken on the host, before the batch is split."""

    def loss(self, model: Transformer, batch: MicroBatch) -> Tensor:
        """The sum of the terms in these rows. It must not wait for the device."""

    def compile(self, compiler: Compiler) -> None:
        """Compile the task's own arithmetic. The model's blocks are compiled already."""


class LanguageModelling:
    """Next-token cross-entropy, over the targets that are not IGNORED."""

    def __init__(self, dtype: torch.dtype, loss_chunk_size: int) -> None:
        """`dtype` is that of the arithmetic. The logits of `loss_chunk_size` positions exist at once."""
        self._dtype, self._loss_chunk_size = dtype, loss_chunk_size
        self._chunk_loss: ChunkLoss = chunk_loss
        # The fused loss restates `Transformer.logits`, so it stands in only while nobody has changed that.
        self._is_fused = "transformer.Transformer" not in changed_definitions()

    def count(self, batch: Batch) -> int:
        return max(1, int(np.count_nonzero(batch.targets != IGNORED)))

    def loss(self, model: Transformer, batch: MicroBatch) -> Tensor:
        positions = mask = None
        if (documents := batch.documents) is not None:
            # Sequence packing: a block-diagonal mask keeps conversations apart. Each starts at position 0.
            same_document = documents[:, None, :, None] == documents[:, None, None, :]
            mask = causal_mask(batch.inputs) & same_document
            positions = mask[:, 0].sum(-1) - 1
        hidden = model.hidden(batch.inputs, positions, mask, dtype=self._dtype)
        if not self._is_fused:
            logits = model.logits(hidden).flatten(0, 1).float()
            return F.cross_entropy(logits, batch.targets.flatten(), ignore_index=IGNORED, reduction="sum")
        return summed_loss(hidden, model.head_weight, batch.targets, self._loss_chunk_size, self._chunk_loss)

    def compile(self, compiler: Compiler) -> None:
        self._chunk_loss = compiler(chunk_loss)
