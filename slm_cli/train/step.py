"""One optimizer step, by gradient accumulation over a batch that is split among ranks and micro-batches."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from slm_cli.arch.config import IGNORED
from slm_cli.data.prefix_tree import Group, documents_by_row, split_groups
from slm_cli.data.windows import Batch
from slm_cli.errors import SlmError, is_out_of_memory
from slm_cli.model.arrays import to_device
from slm_cli.model.transformer import Transformer
from slm_cli.train.distributed import World
from slm_cli.train.flat import FlatBatch, max_nodes
from slm_cli.train.hardware import seed_generators
from slm_cli.train.hyperparameters import Hyperparameters
from slm_cli.train.memory import balanced_micro_batch
from slm_cli.train.muon import Scalar
from slm_cli.train.optim import Optimizer
from slm_cli.train.tables import use_sparse_gradients
from slm_cli.train.tasks import AnyBatch, MicroBatch, Task

log = logging.getLogger(__name__)

T = TypeVar("T")


class _TaskLoss(nn.Module):
    """The task's loss as a module's forward pass, which is what DDP wraps."""

    def __init__(self, model: Transformer, task: Task) -> None:
        super().__init__()
        self.model, self.task = model, task

    def forward(self, batch: AnyBatch) -> Tensor:
        return self.task.loss(self.model, batch)


class TrainStep:
    _allows_sparse_gradients = True

    def __init__(
        self,
        model: Transformer,
        task: Task,
        optimizer: Optimizer,
        world: World,
        micro_batch_size: int,
        *,
        may_shrink: bool = True,
        static_shapes: bool = False,
        is_flat: bool = False,
    ) -> None:
        """With `may_shrink`, running out of memory halves the micro-batch.

        `static_shapes` pads every micro-batch to full size, so that a compiled model is not compiled again.
        With `is_flat`, a micro-batch is a prefix tree of up to as many tokens as its rows would have.
        """
        self.model, self.task, self.optimizer, self.world = model, task, optimizer, world
        self._may_shrink, self._static_shapes = may_shrink, static_shapes
        self.is_flat = is_flat
        self._ddp: nn.parallel.DistributedDataParallel | None = None
        self.micro_batch_size = self._balanced_size(micro_batch_size)
        if self._allows_sparse_gradients and world.device.type == "cpu":
            use_sparse_gradients(model)

    @property
    def hparams(self) -> Hyperparameters:
        return self.optimizer.hparams

    def set_hyperparameters(self, hparams: Hyperparameters) -> None:
        """Before the first real step, for the same batch and optimizer."""
        self.optimizer.hparams = hparams

    def dry_run(self, batch: Batch, steps: int = 1) -> None:
        """Do all the work of some steps, and wait for it, but change nothing: no loss is below -inf."""
        loss_scale = self.optimizer.loss_scale.clone()
        for _ in range(steps):
            loss = self(1, batch, -math.inf)
            self.optimizer.loss_scale.copy_(loss_scale)  # a skipped step halves it
        loss.item()

    def __call__(self, step: int, batch: Batch, max_loss: float) -> Tensor:
        """Train on `batch`. Returns its mean loss on the device, or NaN if the step had to be skipped."""

        def backward() -> Tensor:
            self._seed_dropout(step)
            return self.backward(self.micro_batches(batch), self.task.count(batch))

        loss = self.world.all_reduce_sum(self._retry_on_oom(backward))
        return self.update(loss, self.hparams.lr_at(step), self.hparams.momentum_at(step), max_loss)

    def backward(self, micro_batches: Sequence[AnyBatch], count: int | Tensor) -> Tensor:
        """Accumulate the gradients of this rank's part of the mean loss, and return that part."""
        total = torch.zeros((), device=self.world.device)
        for micro_batch in micro_batches:
            is_last = micro_batch is micro_batches[-1]
            with self._ddp.no_sync() if self._ddp and not is_last else nullcontext():
                summed = self._ddp(micro_batch) if self._ddp else self.task.loss(self.model, micro_batch)
                loss = summed / count
                self.optimizer.scale(loss * self.world.size).backward()  # DDP takes the mean over ranks
            total += loss.detach()
        return total

    def update(self, loss: Tensor, lr: Scalar, momentum: Scalar, max_loss: Scalar) -> Tensor:
        applied = self.optimizer.step(lr, momentum, is_loss_valid=loss < max_loss)
        self.optimizer.zero_grad()
        return torch.where(applied, loss, math.nan)

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Batch]) -> dict[str, float]:
        """The mean over all of `batches` of the loss, and of the task's other scores."""

        def summed_scores(batch: Batch) -> dict[str, Tensor]:
            parts = [self.task.scores(self.model, part) for part in self.micro_batches(batch)]
            return {name: torch.stack([part[name] for part in parts]).sum() for name in parts[0]}

        self.model.eval()
        totals: dict[str, float] = defaultdict(float)
        count = 0
        for batch in batches:
            for name, score in self._retry_on_oom(partial(summed_scores, batch)).items():
                totals[name] += self.world.all_reduce_sum(score).item()
            count += self.task.count(batch)
        self.model.train()
        return {name: total / count for name, total in totals.items()}

    def parallelize(self, batch: Batch) -> None:
        """Wrap the model in DDP.

        One rank cannot redo a step alone, so from here on the micro-batch is fixed. All ranks first try
        `batch` for size, and take the smallest micro-batch that any of them needed.
        """
        # Stand-ins for DDP's buckets, and for the gradients that outlast a micro-batch.
        reserved_for_ddp = [torch.empty_like(p) for p in self.optimizer.parameters.values() for _ in range(2)]
        self._retry_on_oom(lambda: self.backward(self.micro_batches(batch), self.task.count(batch)))
        del reserved_for_ddp
        self.optimizer.zero_grad()
        self.micro_batch_size = self._balanced_size(self.world.all_reduce_min(self.micro_batch_size))
        self._may_shrink = False
        module = _TaskLoss(self.model, self.task)
        self._ddp = nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True)

    def micro_batches(self, batch: Batch) -> Sequence[AnyBatch]:
        return self.flat_batches(batch) if self.is_flat else self.dense_batches(batch)

    def flat_batches(self, batch: Batch) -> list[FlatBatch]:
        """This rank's documents. Ranks may differ in their number of passes, as only the last exchanges."""
        groups = self.task.groups(batch, self.world.shard(len(batch.inputs)))
        return self.split(groups) or [FlatBatch([])]

    def split(self, groups: Sequence[Group]) -> list[FlatBatch]:
        limit = max_nodes(self.micro_batch_size * self.hparams.context, self.world.device)
        return list(map(FlatBatch, split_groups(groups, limit)))

    def dense_batches(self, batch: Batch) -> list[MicroBatch]:
        """This rank's rows, on the device. A rank that has too few gets padding."""
        shard, context = self.world.shard(len(batch.inputs)), self.hparams.context
        rows = np.arange(len(batch.inputs))[shard]
        is_long = (batch.targets[rows, context:] != IGNORED).any(axis=1)
        result = [self._long_row(batch, row) for row in rows[is_long]]
        rows, size = rows[~is_long], self.micro_batch_size
        for start in range(0, shard.stop - shard.start - len(result), size):
            part = np.s_[rows[start : start + size], :context]
            inputs = self._to_device(batch.inputs[part], padding=0)
            targets = self._to_device(batch.targets[part], padding=IGNORED)
            documents = None if batch.documents is None else self._to_device(batch.documents[part], padding=0)
            result.append(MicroBatch(inputs, targets, documents))
        return result

    def _long_row(self, batch: Batch, row: int) -> MicroBatch:
        """A conversation that exceeds the context is alone in its row, and so needs no mask."""
        ((document,),) = documents_by_row(batch, slice(row, row + 1))
        length = len(document.inputs)
        # Each shape is compiled anew, so there are only a few.
        width = min(2 ** math.ceil(math.log2(length)), self.model.config.block_size)
        padding = (0, width - length if self._static_shapes else 0)
        inputs = np.pad(document.inputs, padding)
        targets = np.pad(document.targets, padding, constant_values=IGNORED)
        return MicroBatch(
            to_device(inputs[None], self.world.device), to_device(targets[None], self.world.device)
        )

    def _to_device(self, rows: np.ndarray, padding: int) -> Tensor:
        least_rows = self.micro_batch_size if self._static_shapes else 1
        if len(rows) < least_rows:
            rows = np.pad(rows, ((0, least_rows - len(rows)), (0, 0)), constant_values=padding)
        return to_device(torch.from_numpy(rows), self.world.device)

    def _seed_dropout(self, step: int) -> None:
        """Dropout is a function of the seed and the step, so a checkpoint needs no random state."""
        if self.model.config.dropout:
            entropy = np.random.SeedSequence([self.hparams.seed, step, self.world.rank])
            seed_generators(int(entropy.generate_state(1)[0]), self.world.device)

    def _balanced_size(self, limit: int) -> int:
        return balanced_micro_batch(math.ceil(self.hparams.batch_size / self.world.size), limit)

    def _retry_on_oom(self, work: Callable[[], T]) -> T:
        """Run `work`, again after each way of freeing memory, until it fits."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            # Outside the handler, the traceback and the activations that it holds are gone.
            self.optimizer.zero_grad()
            self._free_memory()

    def _free_memory(self) -> None:
        size = self.micro_batch_size
        if size == 1:
            raise SlmError(
                "Out of memory with train.micro_batch at 1. Set train.activation_checkpointing=true, "
                "or use a shorter train.context or a smaller model."
            )
        if not self._may_shrink:
            raise SlmError(f"Out of memory with train.micro_batch at {size}. Set it lower.")
        self.micro_batch_size = self._balanced_size(size // 2)
        log.warning("Out of memory: lowering the micro-batch to %d; the batch stays.", self.micro_batch_size)
