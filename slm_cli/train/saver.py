"""Writes a run's checkpoints without holding up a GPU."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from slm_cli.checkpoint.native import save_native
from slm_cli.train.folder import RUN_VERSION, RunFolder
from slm_cli.train.plan import Plan


class Saver:
    """In the `background`, tensors are copied to the host and written while training goes on.

    On a CPU there is no idle core to gain, so they are written at once from where they lie.
    """

    def __init__(self, folder: RunFolder, plan: Plan, background: bool) -> None:
        self.folder, self.plan = folder, plan
        self._writer = ThreadPoolExecutor(1) if background else None
        self._writing: Future[None] | None = None
        self._copies: dict[str, Tensor] = {}

    def save(
        self,
        step: int,
        info: dict[str, Any],
        weights: Mapping[str, Tensor],
        state: Mapping[str, Tensor],
        best: bool,
    ) -> None:
        """Write `best` if asked, and then `latest` if there is `state`."""
        self.wait()
        write = partial(
            save_native,
            config=self.plan.config,
            weights=self._on_host(weights),
            tokenizer=self.plan.data.tokenizer,
            step=step,
            info={"run_version": RUN_VERSION, **info, **self.plan.record()},
        )
        job = partial(self._write, write, self._on_host(state), best)
        if self._writer:
            self._writing = self._writer.submit(job)
        else:
            job()

    def wait(self) -> None:
        """Return once the last save is on disk, or raise what went wrong with it."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _write(self, write: Callable[..., None], state: Mapping[str, np.ndarray], best: bool) -> None:
        if best:
            write(self.folder.best)
        if state:
            self.folder.save_latest(partial(write, state=state))

    def _on_host(self, tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
        if not self._writer:
            return {name: tensor.detach().numpy() for name, tensor in tensors.items()}
        for name, tensor in tensors.items():
            if name not in self._copies:
                self._copies[name] = torch.empty(tensor.shape, pin_memory=tensor.is_cuda)
            self._copies[name].copy_(tensor.detach(), non_blocking=tensor.is_cuda)
        if any(tensor.is_cuda for tensor in tensors.values()):
            torch.cuda.synchronize()
        return {name: self._copies[name].numpy() for name in tensors}
