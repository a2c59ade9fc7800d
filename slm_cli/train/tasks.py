"""What training minimises. The trainer knows a loss only through `Task`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor

from slm_cli.arch.config import IGNORED
from slm_cli.data.prefix_tree import Group, documents_by_row
from slm_cli.data.windows import Batch
from slm_cli.model.arrays import to_device
from slm_cli.model.fingerprint import changed_definitions
from slm_cli.model.loss import ChunkLoss, chunk_loss, summed_loss, target_logprobs
from slm_cli.model.transformer import Transformer, causal_mask
from slm_cli.train.flat import FlatBatch

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]


class MicroBatch(NamedTuple):
    """Some rows of a `Batch`, on the device."""

    inputs: Tensor
    targets: Tensor
    documents: Tensor | None = None


AnyBatch = MicroBatch | FlatBatch


class Task(Protocol):
    """The loss of a step is the sum of `loss` over its micro-batches, divided by `count`."""

    def count(self, batch: Batch) -> int:
        """How many terms the loss has. It is taken on the host, before the batch is split."""

    def groups(self, batch: Batch, rows: slice) -> list[Group]:
        """The documents of these rows, grouped by what a term of the loss needs at once."""

    def loss(self, model: Transformer, batch: AnyBatch) -> Tensor:
        """The sum of the terms in these rows. It must not wait for the device."""

    def scores(self, model: Transformer, batch: AnyBatch) -> dict[str, Tensor]:
        """What validation reports, summed like the loss, which is the first."""

    def compile(self, compiler: Compiler) -> None:
        """Compile the task's own arithmetic. The model's blocks are compiled already."""


class _HeadTask:
    """What the tasks share: the log-probabilities of targets, with the head fused in."""

    def __init__(self, dtype: torch.dtype, loss_chunk_size: int) -> None:
        """`dtype` is that of the arithmetic. The logits of `loss_chunk_size` positions exist at once."""
        self.dtype, self._loss_chunk_size = dtype, loss_chunk_size
        self._chunk_loss: ChunkLoss = chunk_loss
        # The fused loss restates `Transformer.logits`, so it stands in only while nobody has changed that.
        self._is_fused = "transformer.Transformer" not in changed_definitions()

    def compile(self, compiler: Compiler) -> None:
        self._chunk_loss = compiler(chunk_loss)

    def _logprobs(self, model: Transformer, hidden: Tensor, targets: Tensor) -> Tensor:
        """[N], from `hidden` [N, D]. It is 0 where the target is IGNORED."""
        if not self._is_fused:
            logits = model.logits(hidden[None])[0].float()
            return -F.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="none")
        valid, head = targets != IGNORED, model.head_weight
        return target_logprobs(hidden, head, targets * valid, self._loss_chunk_size, self._chunk_loss) * valid


class LanguageModelling(_HeadTask):
    """Next-token cross-entropy, over the targets that are not IGNORED."""

    def count(self, batch: Batch) -> int:
        return max(1, int(np.count_nonzero(batch.targets != IGNORED)))

    def groups(self, batch: Batch, rows: slice) -> list[Group]:
        return [[document] for row in documents_by_row(batch, rows) for document in row]

    def loss(self, model: Transformer, batch: AnyBatch) -> Tensor:
        if isinstance(batch, FlatBatch):
            hidden, targets, _ = batch.targets(model, self.dtype)
            hidden, targets = hidden[None], targets[None]
        else:
            hidden, targets = self._hidden(model, batch), batch.targets
        if self._is_fused and model.head_weight.requires_grad:
            return summed_loss(hidden, model.head_weight, targets, self._loss_chunk_size, self._chunk_loss)
        return -self._logprobs(model, hidden.flatten(0, 1), targets.flatten()).sum()

    def scores(self, model: Transformer, batch: AnyBatch) -> dict[str, Tensor]:
        return {"loss": self.loss(model, batch)}

    def _hidden(self, model: Transformer, batch: MicroBatch) -> Tensor:
        positions = mask = None
        if (documents := batch.documents) is not None:
            # Sequence packing: a block-diagonal mask keeps conversations apart. Each starts at position 0.
            same_document = documents[:, None, :, None] == documents[:, None, None, :]
            mask = causal_mask(batch.inputs) & same_document
            positions = mask[:, 0].sum(-1) - 1
        return model.hidden(batch.inputs, positions, mask, dtype=self.dtype)


PairLogprobs = Mapping[int, tuple[float, float]]
"""By `pair_key`: the log-probabilities of a pair's chosen and rejected replies."""


def pair_key(pair: Group) -> int:
    """A digest of its tokens, which stays the same when more of a stream is read."""
    return xxhash.xxh3_64_intdigest(np.concatenate([array for document in pair for array in document]).data)


class DirectPreference(_HeadTask):
    """DPO (Rafailov et al., 2023). Each row of a batch is one pair: the chosen reply, then the rejected.

    A reply's reward is beta times how much its log-probability has risen from the reference model's. The
    loss is -log sigmoid of the margin between the two rewards.
    """

    def __init__(self, dtype: torch.dtype, loss_chunk_size: int, beta: float) -> None:
        super().__init__(dtype, loss_chunk_size)
        self._beta = beta
        self.reference: PairLogprobs = {}

    def count(self, batch: Batch) -> int:
        return len(batch.inputs)

    def groups(self, batch: Batch, rows: slice) -> list[Group]:
        return list(documents_by_row(batch, rows))

    def loss(self, model: Transformer, batch: AnyBatch) -> Tensor:
        return self.scores(model, batch)["loss"]

    def scores(self, model: Transformer, batch: AnyBatch) -> dict[str, Tensor]:
        assert isinstance(batch, FlatBatch)
        policy = self.pair_logprobs(model, batch)
        reference = np.array([self.reference[pair_key(pair)] for pair in batch.groups], np.float32)
        chosen, rejected = (policy - to_device(reference.reshape(-1, 2), policy.device)).unbind(1)
        margins = self._beta * (chosen - rejected)
        wins = (margins.sign() + 1) / 2  # a tie, as before training, counts as half
        return {"loss": -F.logsigmoid(margins).sum(), "accuracy": wins.sum()}

    def pair_logprobs(self, model: Transformer, batch: FlatBatch) -> Tensor:
        """[pairs, 2]: the summed log-probabilities of each pair's two replies."""
        hidden, targets, documents = batch.targets(model, self.dtype)
        logprobs = self._logprobs(model, hidden, targets)
        return logprobs.new_zeros(2 * len(batch.groups)).index_add(0, documents, logprobs).view(-1, 2)
