"""torch.compile and activation checkpointing, each applied to the model block by block."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from slm_cli.errors import first_line, is_out_of_memory
from slm_cli.model.transformer import Transformer
from slm_cli.train.tasks import Task


def compile_blocks(model: Transformer, task: Task, backend: str | Callable[..., Any] = "inductor") -> None:
    """Regional compilation: the blocks share one graph, so depth adds nothing to the wait."""
    compiler = partial(torch.compile, backend=backend, fullgraph=True, dynamic=False)
    for block in model.blocks:
        block.forward = compiler(block.forward)
    task.compile(compiler)


def compiler_settings() -> AbstractContextManager[Any]:
    """What compiled blocks need while they run. `torch.compiler.config` lacks the first setting."""
    return torch._dynamo.config.patch(
        optimize_ddp=False,  # a block is already about one of DDP's buckets
        recompile_limit=64,  # each halving of the micro-batch is a new shape
    )


def compiler_error(device: torch.device) -> str | None:
    """Why torch.compile does not work here, or None if it does."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:  # what a missing C++ compiler, header or Triton raises is not documented
        if is_out_of_memory(error):
            raise
        return first_line(error)
    return None


def checkpoint_activations(model: Transformer) -> None:
    """Keep only each block's input, and compute the rest again in the backward pass."""
    from torch.utils.checkpoint import checkpoint

    for block in model.blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
