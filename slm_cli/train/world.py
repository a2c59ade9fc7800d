"""The processes of one run, as torchrun or `--nproc` describes them in the environment."""

import gc
import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from slm_cli.errors import SlmError
from slm_cli.machine import usable_cpus
from slm_cli.model.device import pick_device

T = TypeVar("T")

_PATIENCE = timedelta(hours=12)  # machines that each prepare a large corpus arrive far apart


@dataclass(frozen=True)
class World:
    """With one process, every exchange returns its input."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def share(self, count: int) -> slice:
        """This rank's part of `count` things. The last ranks' parts may be short or empty."""
        each = -(-count // self.size)
        return slice(self.rank * each, (self.rank + 1) * each)

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, part: Tensor, count: int) -> Tensor:
        """Join each rank's `share(count)` along the first axis."""
        if self.size == 1:
            return part
        mine = self.share(count)
        padded = part.new_zeros(mine.stop - mine.start, *part.shape[1:])
        padded[: len(part)] = part
        whole = part.new_empty(len(padded) * self.size, *part.shape[1:])
        dist.all_gather(list(whole.chunk(self.size)), padded)
        return whole[:count]

    def highest(self, *numbers: int) -> list[int]:
        """Each number's maximum over the ranks. Travels between CPUs, so no GPU has to catch up."""
        if self.size == 1:
            return list(numbers)
        tensor = torch.tensor(numbers, dtype=torch.long)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def from_main(self, value: T) -> T:
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, device=torch.device("cpu"))
        return box[0]


@contextmanager
def join_world(device_name: str) -> Iterator[World]:
    device = pick_device(device_name)
    size = int(os.environ.get("WORLD_SIZE", 1))
    if device.type == "cuda":
        if size > 1 or device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        if device.index >= (found := torch.cuda.device_count()):
            raise SlmError(f"Each process needs a GPU of its own, and there are {found}. Lower --nproc.")
        torch.cuda.set_device(device)
    if "OMP_NUM_THREADS" not in os.environ:  # torch counts the host's cores, not a container's
        cores = usable_cpus() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        torch.set_num_threads(max(1, min(cores, torch.get_num_threads())))
    if size == 1:
        yield World(device)
        return
    if device.type == "mps":
        raise SlmError("MPS runs one process. Leave out --nproc, or add --device cpu.")
    # The group's threads abort the process if they outlive the interpreter, so nothing may keep the group.
    # This module would, as a default argument, were DDP left to import it later.
    importlib.import_module("torch.distributed.nn")
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
    try:
        yield World(device, dist.get_rank(), size)
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or "gloo" in str(error):
            raise SlmError("Another process of this run has ended. The same command resumes it.") from error
        raise
    gc.collect()
    dist.destroy_process_group()  # not after a failure, when it would wait for the others
