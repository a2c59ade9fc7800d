"""The processes of one run, and the collective operations between them."""

import gc
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from slm_cli.errors import SlmError
from slm_cli.machine import usable_cpus
from slm_cli.model.device import pick_device
from slm_cli.train.ranks import Ranks, read_ranks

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

    def shard(self, count: int) -> slice:
        """This rank's part of `count` things. The last ranks' parts may be short or empty."""
        each = math.ceil(count / self.size)
        return slice(self.rank * each, (self.rank + 1) * each)

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def all_gather(self, part: Tensor, count: int) -> Tensor:
        """Join each rank's `shard(count)` along the first axis."""
        if self.size == 1:
            return part
        mine = self.shard(count)
        padded = part.new_zeros(mine.stop - mine.start, *part.shape[1:])
        padded[: len(part)] = part
        whole = part.new_empty(len(padded) * self.size, *part.shape[1:])
        dist.all_gather(list(whole.chunk(self.size)), padded)
        return whole[:count]

    # The exchanges below travel between the CPUs, so none waits for a GPU to catch up.

    def all_reduce_max(self, *numbers: int) -> list[int]:
        if self.size == 1:
            return list(numbers)
        tensor = torch.tensor(numbers, dtype=torch.long)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def all_reduce_min(self, number: int) -> int:
        return -self.all_reduce_max(-number)[0]

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether any rank has it set."""
        return list(map(bool, self.all_reduce_max(*flags)))

    def barrier(self) -> None:
        self.all_reduce_max(0)

    def gather_objects(self, value: T) -> list[T]:
        """Every rank's `value`."""
        return [self.broadcast(value, source) for source in range(self.size)]

    def broadcast(self, value: T, source: int = 0) -> T:
        """The `value` of one rank, by default the main one."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, source, device=torch.device("cpu"))
        return box[0]


@contextmanager
def join_world(device_name: str) -> Iterator[World]:
    """Take this process's device and share of the cores, and connect to the other ranks, for a block."""
    ranks = read_ranks()
    device = _rank_device(pick_device(device_name), ranks)
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        threads = torch.get_num_threads()
        cores = max(1, usable_cpus() // ranks.local_world_size)  # torch counts the host's, not a container's
        if cores < threads and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(cores)
            stack.callback(torch.set_num_threads, threads)
        if ranks.world_size > 1:
            stack.enter_context(_process_group(device, ranks))
        yield World(device, ranks.rank, ranks.world_size)


def _rank_device(device: torch.device, ranks: Ranks) -> torch.device:
    if device.type == "mps" and ranks.world_size > 1:
        raise SlmError("MPS runs one process. Leave out --nproc, or add --device cpu.")
    if device.type != "cuda":
        return device
    if ranks.world_size > 1 or device.index is None:
        device = torch.device("cuda", ranks.local_rank)
    if device.index >= (found := torch.cuda.device_count()):
        raise SlmError(
            f"Each process needs a GPU of its own, and process {device.index} of this machine sees "
            f"{found}. Lower --nproc; under SLURM, ask for GPUs with --gpus-per-node."
        )
    return device


@contextmanager
def _process_group(device: torch.device, ranks: Ranks) -> Iterator[None]:
    from slm_cli.train.rendezvous import init_process_group

    init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", ranks)
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or "gloo" in str(error):
            raise SlmError(
                "Another process of this run has ended, or its machine is out of reach. "
                "The same command resumes the run from its last save."
            ) from error
        raise
    gc.collect()
    dist.destroy_process_group()  # not after a failure, when it would wait for the others
