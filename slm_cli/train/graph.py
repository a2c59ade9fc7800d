"""A whole training step (forward, backward, clipping, Muon, AdamW) replayed from one CUDA graph.

A small step spends most of its time launching kernels, and a replay launches them all at once. A graph has
fixed addresses and arguments, so whatever changes from step to step is copied into static tensors first.
"""

import logging
import math

import torch
from torch import Tensor

from slm_cli.data.windows import Batch
from slm_cli.errors import first_line, is_out_of_memory
from slm_cli.model.arrays import to_device
from slm_cli.model.cuda_graph import Step, capture
from slm_cli.train.hyperparameters import Hyperparameters
from slm_cli.train.step import TrainStep
from slm_cli.train.tasks import MicroBatch

log = logging.getLogger(__name__)


class GraphedStep(TrainStep):
    """Captures at its first step. If that fails, or memory runs out later, it goes on as a `TrainStep`."""

    _allows_sparse_gradients = False  # a graph's shapes are fixed
    _replay: Step | None = None
    _has_given_up = False
    # The graph's inputs, made at capture.
    _micro_batches: list[MicroBatch]
    _scalars: Tensor  # the learning rate, the momentum, the count of targets and the largest valid loss

    def __call__(self, step: int, batch: Batch, max_loss: float) -> Tensor:
        if self._replay is None and not self._has_given_up:
            self._capture(batch)
        if self._replay is None:
            return super().__call__(step, batch, max_loss)
        for static, fresh in zip(self._micro_batches, self.dense_batches(batch), strict=True):
            for target, source in zip(static, fresh, strict=True):
                if target is not None and source is not None:
                    target.copy_(source)
        self._set_scalars(
            self.hparams.lr_at(step), self.hparams.momentum_at(step), self.task.count(batch), max_loss
        )
        self._seed_dropout(step)  # a replay reads the generator's present seed
        return self._replay().clone()

    def set_hyperparameters(self, hparams: Hyperparameters) -> None:
        super().set_hyperparameters(hparams)
        self._replay = None  # it holds the old weight decay

    def _capture(self, batch: Batch) -> None:
        loss_scale = self.optimizer.loss_scale.clone()
        try:
            self._micro_batches = [
                MicroBatch._make(tensor if tensor is None else tensor.clone() for tensor in micro_batch)
                for micro_batch in self.dense_batches(batch)
            ]
            self._scalars = torch.empty(4, device=self.world.device)
            # No loss is below -inf, so the warm-up steps are skipped ones, and change no weight or moment.
            self._set_scalars(lr=0.0, momentum=0.0, count=self.task.count(batch), max_loss=-math.inf)
            self._replay = capture(self._static_step)
        except RuntimeError as error:
            cause = "out of memory" if is_out_of_memory(error) else first_line(error)
            log.warning("The step could not be captured as a CUDA graph (%s). Going on without one.", cause)
            self._has_given_up = True
        self.optimizer.zero_grad()
        self.optimizer.loss_scale.copy_(loss_scale)  # each skipped step halved it

    def _static_step(self) -> Tensor:
        lr, momentum, count, max_loss = self._scalars
        return self.update(self.backward(self._micro_batches, count), lr, momentum, max_loss)

    def _set_scalars(self, lr: float, momentum: float, count: int, max_loss: float) -> None:
        # A new host tensor each time: the host runs ahead of the device, and would overwrite a shared one.
        self._scalars.copy_(to_device(torch.tensor([lr, momentum, count, max_loss]), self.world.device))

    def _free_memory(self) -> None:
        """The graph's private memory goes first, since a smaller micro-batch would not shrink it."""
        if self._replay is None:
            super()._free_memory()
            return
        self._replay = None
        self._has_given_up = True
        log.warning("Out of memory beside the CUDA graph. Going on without one.")
