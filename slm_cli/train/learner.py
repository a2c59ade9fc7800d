"""One optimizer step, and one validation, over a batch that is split among ranks and micro-batches."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from slm_cli.arch.config import IGNORED
from slm_cli.data.training import Batch
from slm_cli.errors import SlmError
from slm_cli.train.hardware import is_out_of_memory
from slm_cli.train.objective import Objective
from slm_cli.train.optimizer import Optimizer
from slm_cli.train.world import World

log = logging.getLogger(__name__)


class Learner:
    def __init__(
        self,
        objective: Objective,
        optimizer: Optimizer,
        world: World,
        micro_batch: int,
        *,
        may_shrink: bool = True,
        fixed_shapes: bool = False,
    ) -> None:
        """`fixed_shapes` pads every micro-batch to full size, which spares a compiled model new graphs."""
        self.objective, self.optimizer, self.world = objective, optimizer, world
        self.may_shrink, self.fixed_shapes = may_shrink, fixed_shapes
        self.replicated: nn.parallel.DistributedDataParallel | None = None
        self._fit(micro_batch)

    def replicate(self, batch: Batch) -> None:
        """Wrap the model in DDP. One rank cannot redo a step alone, so all first try `batch` for size."""
        spare = [torch.empty_like(p) for p in self.objective.parameters() for _ in range(2)]
        self._within_memory(lambda: self._gradients(batch))
        del spare  # stood for DDP's buckets and for gradients that outlast a micro-batch
        self.objective.zero_grad()
        self._fit(-self.world.highest(-self.micro_batch)[0])
        self.may_shrink = False
        self.replicated = nn.parallel.DistributedDataParallel(self.objective, gradient_as_bucket_view=True)

    def step(self, step: int, batch: Batch, ceiling: float) -> Tensor:
        """Train on the whole of `batch`. Returns its mean loss, or NaN if the step had to be skipped."""
        loss = self.world.sum(self._within_memory(lambda: self._gradients(batch, step)))
        applied = self.optimizer.step(step, sane=loss < ceiling)
        self.objective.zero_grad()
        return torch.where(applied, loss, math.nan)

    @torch.no_grad()
    def validate(self, batches: Iterable[Batch]) -> float:
        """The mean loss over all the targets."""
        self.objective.eval()
        total, count = 0.0, 0
        for batch in batches:
            total += self.world.sum(self._within_memory(partial(self._loss, batch))).item()
            count += _count_targets(batch)
        self.objective.train()
        return total / count

    def _loss(self, batch: Batch) -> Tensor:
        return torch.stack([self.objective(*part) for part in self._split(batch)]).sum()

    def _gradients(self, batch: Batch, step: int = 0) -> Tensor:
        if self.objective.model.config.dropout:  # a function of the step, so there is no stream to save
            entropy = np.random.SeedSequence([self.optimizer.tuning.seed, step, self.world.rank])
            torch.manual_seed(int(entropy.generate_state(1)[0]))
        count, parts = _count_targets(batch), list(self._split(batch))
        total = torch.zeros((), device=self.world.device)
        for part in parts:
            with self.replicated.no_sync() if self.replicated and part is not parts[-1] else nullcontext():
                loss = (self.replicated or self.objective)(*part) / count
                self.optimizer.scale(loss * self.world.size).backward()  # DDP takes the mean over ranks
            total += loss.detach()
        return total

    def _split(self, batch: Batch) -> Iterator[list[Tensor]]:
        """This rank's micro-batches. Every rank gets as many, if need be of rows that count for nothing."""
        mine = self.world.share(len(batch.inputs))
        columns = ((batch.inputs, 0), (batch.targets, IGNORED), (batch.documents, 0))
        for start in range(mine.start, mine.stop, self.micro_batch):
            rows = slice(start, min(start + self.micro_batch, mine.stop))
            yield [self._send(array[rows], filler) for array, filler in columns if array is not None]

    def _send(self, rows: np.ndarray, filler: int) -> Tensor:
        if (missing := (self.micro_batch if self.fixed_shapes else 1) - len(rows)) > 0:
            rows = np.pad(rows, ((0, missing), (0, 0)), constant_values=filler)
        tensor, device = torch.from_numpy(rows), self.world.device
        return (
            tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
        )

    def _fit(self, limit: int) -> None:
        """Use the fewest passes of at most `limit` sequences, made as equal as they can be."""
        share = -(-self.optimizer.tuning.sequences // self.world.size)
        self.micro_batch = -(-share // -(-share // limit))

    def _within_memory(self, work: Callable[[], Tensor]) -> Tensor:
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            # Out here the traceback, and the activations that it holds, are gone.
            self.objective.zero_grad()
            if self.micro_batch == 1:
                raise SlmError(
                    "Out of memory with train.micro_batch at 1. Set train.activation_checkpointing=true, "
                    "or use a shorter model.block_size or a smaller model."
                )
            if not self.may_shrink:
                raise SlmError(f"Out of memory with train.micro_batch at {self.micro_batch}. Set it lower.")
            self._fit(self.micro_batch // 2)
            log.warning("Out of memory: lowering the micro-batch to %d; the batch stays.", self.micro_batch)


def _count_targets(batch: Batch) -> int:
    return max(1, int(np.count_nonzero(batch.targets != IGNORED)))
