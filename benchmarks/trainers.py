"""One training run, by slm or by the usual loop, each in a process of its own.

The usual loop is the same architecture in transformers under torch's AdamW, on the same batches.
"""

import math
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import torch

from slm_cli.cli.allocator import LEAN_MALLOC, keep_freed_memory
from slm_cli.model.transformer import Transformer
from slm_cli.recipe import Recipe, load_recipe
from slm_cli.train.callback import Callback
from slm_cli.train.hardware import DTYPES, find_hardware
from slm_cli.train.plan import Plan, make_plan
from slm_cli.train.run import train

Settings = dict[str, object]  # as given to --set


@dataclass
class Result:
    first_step: float = 0.0  # seconds until it ended, compiling included
    seconds: float = 0.0  # from then to the end of the run
    tokens_per_s: float = 0.0
    val_loss: float = math.nan
    memory: int = 0
    curve: list[tuple[float, float]] = field(default_factory=list)  # seconds and training loss


def isolated(trainer: Callable[..., Result], *args: object, lean: bool = False, **options: object) -> Result:
    """`lean` gives the process the allocator settings that `slm train` takes for a large model."""
    environment = mock.patch.dict(os.environ, LEAN_MALLOC if lean else {})
    with environment, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(trainer, *args, **options).result()


def text_run(
    data: str, preset: str, layers: int, width: int, tokens: int, context: int, pieces: int
) -> Settings:
    return {
        "model.preset": preset,
        "model.n_layer": layers,
        "model.n_embd": width,
        "model.block_size": context,
        "tokenizer.vocab_size": pieces,
        "data.source": data,
        "train.tokens": tokens,
        "train.eval_tokens": max(tokens // 30, 512),
        "train.eval_every": 10**9,  # only at the ends, like the usual loop
    }


def recipe_for(settings: Settings) -> Recipe:
    with tempfile.NamedTemporaryFile(suffix=".toml") as empty:
        return load_recipe(empty.name, [(*name.split("."), str(value)) for name, value in settings.items()])


def ours(settings: Settings, device: str) -> Result:
    began, moments = time.perf_counter(), []

    class Clock(Callback):
        def on_step(self, step: int) -> None:
            moments.append(time.perf_counter())

    keep_freed_memory()  # as the command does
    with tempfile.TemporaryDirectory() as out:
        rows = train(recipe_for(settings | {"train.out": out}), device, [Clock()]).rows
    training = [row for row in rows if "loss" in row]
    return Result(
        first_step=moments[0] - began,
        seconds=(moments[-2] - moments[0]) * (len(moments) - 1) / (len(moments) - 2),  # the last also saves
        tokens_per_s=float(np.median([row["tokens_per_s"] for row in training[1:]])),
        val_loss=rows[-1]["val_loss"],
        memory=_peak_memory(device),
        curve=[(row["seconds"] - rows[0]["seconds"], row["loss"]) for row in training],
    )


def usual(
    settings: Settings,
    device: str,
    *,
    lr: float,
    precision: str,
    compiled: bool = False,
    micro_batch: int = 0,
) -> Result:
    """AdamW with a warm-up of 5%, cosine decay, clipping and weight decay on the matrices."""
    from benchmarks.stock import as_transformers

    recipe = recipe_for(settings)
    plan, _ = make_plan(recipe, find_hardware(torch.device(device), precision))
    steps, micro_batch, began = (
        plan.hparams.steps,
        micro_batch or plan.hparams.batch_size,
        time.perf_counter(),
    )
    torch.manual_seed(plan.hparams.seed)
    model = as_transformers(Transformer(plan.config)).to(device).train()
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == matrix], "weight_decay": 0.1 * matrix}
        for matrix in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, lr, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda done: min((done + 1) / max(1, steps // 20), (1 + math.cos(math.pi * done / steps)) / 2),
    )

    def summed_loss(inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        with torch.autocast(inputs.device.type, DTYPES[precision], enabled=precision != "fp32"):
            logits = model(inputs, use_cache=False).logits
        return torch.nn.functional.cross_entropy(
            logits.flatten(0, 1).float(), targets.flatten(), reduction="sum"
        )

    loss_of, curve, log_every = (
        torch.compile(summed_loss) if compiled else summed_loss,
        [],
        max(1, steps // 50),
    )
    for step in range(steps):
        inputs, targets = (torch.from_numpy(array).to(device) for array in plan.batch(step + 1)[:2])
        total = 0
        for part in zip(inputs.split(micro_batch), targets.split(micro_batch), strict=True):
            loss = loss_of(*part) / targets.numel()
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % log_every == 0 or step == steps - 1:
            value = float(total)  # waits for the device
            curve.append((time.perf_counter() - began, value))
    first, seconds = curve[0][0], curve[-1][0] - curve[0][0]
    step_seconds = float(np.median(np.diff([moment for moment, _ in curve]))) / log_every
    memory, val_loss = _peak_memory(device), _validate(plan, summed_loss, device)
    curve = [(moment - first, value) for moment, value in curve]
    return Result(first, seconds, plan.hparams.batch_tokens / step_seconds, val_loss, memory, curve)


@torch.no_grad()
def _validate(plan: Plan, summed_loss: Callable[..., torch.Tensor], device: str) -> float:
    windows = plan.data.validation[0].windows
    batch = windows.take(windows.spread(plan.hparams.eval_sequences))
    inputs, targets = (torch.from_numpy(array).to(device) for array in batch[:2])
    total = sum(summed_loss(*part).item() for part in zip(inputs.split(4), targets.split(4), strict=True))
    return total / int((targets >= 0).sum())


def _peak_memory(device: str) -> int:
    if device.startswith("cuda"):
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
