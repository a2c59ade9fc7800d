"""The processes of one run, and the collective operations between them."""

import gc
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from slm_cli.errors import SlmError
from slm_cli.machine import usable_cpus
from slm_cli.model.device import pick_device
from slm_cli.train.ranks import read_ranks

T = TypeVar("T")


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
        each = math.ceil(count / self.size)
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
    ranks = read_ranks()
    device = pick_device(device_name)
    if device.type == "cuda":
        if ranks.world_size > 1 or device.index is None:
            device = torch.device("cuda", ranks.local_rank)
        if device.index >= (found := torch.cuda.device_count()):
            raise SlmError(
                f"Each process needs a GPU of its own, and process {device.index} of this machine sees "
                f"{found}. Lower --nproc; under SLURM, ask for GPUs with --gpus-per-node."
            )
        torch.cuda.set_device(device)
    if "OMP_NUM_THREADS" not in os.environ:  # torch counts the host's cores, not a container's
        cores = usable_cpus() // ranks.local_world_size
        torch.set_num_threads(max(1, min(cores, torch.get_num_threads())))
    if ranks.world_size == 1:
        yield World(device)
        return
    if device.type == "mps":
        raise SlmError("MPS runs one process. Leave out --nproc, or add --device cpu.")
    from slm_cli.train.rendezvous import init_process_group

    init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", ranks)
    try:
        yield World(device, ranks.rank, ranks.world_size)
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or "gloo" in str(error):
            raise SlmError("Another process of this run has ended. The same command resumes it.") from error
        raise
    gc.collect()
    dist.destroy_process_group()  # not after a failure, when it would wait for the others
