"""What a run saves, and writing it without holding up a GPU."""

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from slm_cli.checkpoint.native import save_native
from slm_cli.train.averaging import WeightAverage
from slm_cli.train.baseline import Baseline
from slm_cli.train.execution import DeviceSettings
from slm_cli.train.folder import RUN_VERSION, RunFolder
from slm_cli.train.plan import Plan
from slm_cli.train.step import TrainStep
from slm_cli.train.validation import describe_validation

Best = Literal["weights", "average"]

# Each field's key in a saved run. The keys are the stored format, and never change.
_STORED_KEYS = {
    "step": "step",
    "elapsed_seconds": "seconds",
    "train_loss": "train_loss",
    "val_loss": "val_loss",
    "initial_val_loss": "first_val_loss",
    "best_val_loss": "best_val_loss",
    "skipped_steps": "skipped",
    "skips_in_a_row": "skipped_in_a_row",
    "running_loss": "unlogged_loss",
    "running_steps": "unlogged_steps",
}


@dataclass
class TrainState:
    """Where a run stands. Batches and dropout follow from the step, so this and the tensors are all."""

    step: int = 0
    elapsed_seconds: float = 0.0
    train_loss: float | None = None
    val_loss: float | None = None
    initial_val_loss: float = 0.0
    best_val_loss: float | None = None
    skipped_steps: int = 0
    skips_in_a_row: int = 0
    running_loss: float = 0.0  # summed over the steps since the last row of metrics
    running_steps: int = 0

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{name: stored[key] for name, key in _STORED_KEYS.items()})

    def to_stored(self) -> dict[str, Any]:
        return {key: getattr(self, name) for name, key in _STORED_KEYS.items()}


class Checkpointer:
    """In the `background`, tensors are copied to the host and written while training goes on.

    On a CPU there is no idle core to gain, so they are written at once from where they lie.
    """

    def __init__(
        self,
        folder: RunFolder,
        plan: Plan,
        baseline: Baseline,
        device: DeviceSettings,
        background: bool,
    ) -> None:
        self._folder, self._plan, self._baseline_state = folder, plan, baseline.state_dict()
        self._constant_info = {
            "compiled": device.compile,
            "precision": device.precision,
            "validation": describe_validation(plan),
            **plan.record,
            **baseline.info(),
        }
        self._writer = ThreadPoolExecutor(1) if background else None
        self._writing: Future[None] | None = None
        self._host_buffers: dict[str, Tensor] = {}

    def save(
        self,
        state: TrainState,
        train_step: TrainStep,
        average: WeightAverage | None,
        *,
        as_latest: bool,
        best: Best | None,
    ) -> None:
        """`best` says what has just validated best, if anything. `latest` holds all that a resume needs."""
        self.wait()  # the last save may still be reading the host buffers
        info = {
            "run_version": RUN_VERSION,
            **state.to_stored(),
            "micro_batch": train_step.micro_batch_size,
            "flat": train_step.is_flat,
            "device": train_step.world.device.type,
            "ranks": train_step.world.size,
            **self._constant_info,
        }
        write = partial(
            save_native, config=self._plan.config, tokenizer=self._plan.data.tokenizer, step=state.step
        )
        is_lora = self._plan.hparams.lora is not None  # whose frozen weights are in the folder already
        weights = self._on_host(
            train_step.optimizer.parameters if is_lora else dict(train_step.model.named_parameters())
        )
        averages = self._on_host(average.state_dict()) if average else {}
        jobs = []
        if best:
            best_weights, best_info = weights, info
            if average and best == "average":
                best_weights = weights | dict(zip(average.weights, averages.values(), strict=True))
                best_info = info | {"val_loss": state.best_val_loss, "is_average": True}
            jobs.append(partial(self._folder.save_best, partial(write, weights=best_weights, info=best_info)))
        if as_latest:
            resume_state = self._on_host(train_step.optimizer.state_dict()) | averages | self._baseline_state
            jobs.append(
                partial(
                    self._folder.save_latest, partial(write, weights=weights, info=info, state=resume_state)
                )
            )

        def write_all() -> None:
            for job in jobs:
                job()

        if self._writer:
            self._writing = self._writer.submit(write_all)
        else:
            write_all()

    def wait(self) -> None:
        """Return once the last save is on disk, or raise what went wrong with it."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _on_host(self, tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
        if not self._writer:
            return {name: tensor.detach().numpy() for name, tensor in tensors.items()}
        for name, tensor in tensors.items():
            if name not in self._host_buffers:
                self._host_buffers[name] = torch.empty(tensor.shape, pin_memory=tensor.is_cuda)
            self._host_buffers[name].copy_(tensor.detach(), non_blocking=tensor.is_cuda)
        if any(tensor.is_cuda for tensor in tensors.values()):
            torch.cuda.synchronize()
        return {name: self._host_buffers[name].numpy() for name in tensors}
