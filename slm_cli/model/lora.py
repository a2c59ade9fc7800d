"""The Transformer with a frozen 16-bit base and low-rank adapters. It is made by swapping modules."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slm_cli.arch.adapters import Lora, adapted_matrices
from slm_cli.arch.config import ModelConfig
from slm_cli.arch.tensors import tensor_table
from slm_cli.model.arrays import to_tensor
from slm_cli.model.frozen import project, project_back
from slm_cli.model.transformer import Transformer


class LoraLinear(nn.Module):
    """x Wᵀ + scale · x Aᵀ Bᵀ. B starts at zero, so the model starts as its base."""

    def __init__(self, weight: Tensor, bias: Tensor | None, lora: Lora) -> None:
        super().__init__()
        outputs, inputs = weight.shape
        self.weight, self.bias, self.scale = weight, bias, lora.scale
        bound = inputs**-0.5  # as torch and PEFT initialise a linear layer
        self.lora_a = nn.Parameter(torch.empty(lora.rank, inputs).uniform_(-bound, bound))
        self.lora_b = nn.Parameter(torch.zeros(outputs, lora.rank))

    def forward(self, x: Tensor) -> Tensor:
        rows, a, b = x.flatten(0, -2), (self.scale * self.lora_a).to(x.dtype), self.lora_b.to(x.dtype)
        if self.weight.dtype == x.dtype or torch.compiler.is_compiling():
            y = torch.addmm(F.linear(rows, self.weight.to(x.dtype)), F.linear(rows, a), b.T)
        else:
            y = _WidenedLora.apply(rows, self.weight, a, b)
        if self.bias is not None:
            y = y + self.bias.to(x.dtype)
        return y.unflatten(0, x.shape[:-1])


class _WidenedLora(torch.autograd.Function):
    """x Wᵀ + x Aᵀ Bᵀ in fp32, for a W of 16 bits. The low-rank products are added in place."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
        low_rank = x @ a.T
        ctx.save_for_backward(x, weight, a, b, low_rank)
        return project(x, weight).addmm_(low_rank, b.T)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, a, b, low_rank), dy = ctx.saved_tensors, upstream[0]
        d_low_rank = dy @ b
        dx = project_back(dy, weight).addmm_(d_low_rank, a) if ctx.needs_input_grad[0] else None
        return dx, None, d_low_rank.T @ x, (low_rank.T @ dy).T


class FrozenEmbedding(nn.Module):
    """Its rows come out in fp32, as those of a trained embedding do."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight).float()


def lora_model(
    config: ModelConfig, base: Mapping[str, np.ndarray], lora: Lora, dtype: torch.dtype
) -> Transformer:
    """Only its adapters require gradients. `dtype` is that of the arithmetic."""
    with torch.device("meta"):
        model = Transformer(config, initialise=False)
    table, matrices = tensor_table(config), adapted_matrices(config)
    for name in table:
        module, _, kind = name.rpartition(".")
        stored = to_tensor(base[name])
        frozen = stored.to(_frozen_dtype(stored, dtype), copy=True, memory_format=torch.contiguous_format)
        setattr(model.get_submodule(module), kind, nn.Parameter(frozen, requires_grad=False))
        if release := getattr(base, "release", None):  # a checkpoint can give back its mapped pages
            release(name)
    for name, spec in table.items():
        path = name.rpartition(".")[0]
        if name in matrices:
            bias = model.get_parameter(f"{path}.bias") if f"{path}.bias" in table else None
            model.set_submodule(path, LoraLinear(model.get_parameter(name), bias, lora))
        elif len(spec.shape) == 2 and spec.role != "head":
            model.set_submodule(path, FrozenEmbedding(model.get_parameter(name)))
    return model


def _frozen_dtype(stored: Tensor, arithmetic: torch.dtype) -> torch.dtype:
    """16 bits for a matrix, in whichever format loses least. Gains and biases are too few to matter."""
    if stored.ndim == 1:
        return torch.float32
    if arithmetic != torch.float32:
        return arithmetic
    if stored.itemsize == 2:
        return stored.dtype
    fits_fp16 = max(-stored.min().item(), stored.max().item()) <= torch.finfo(torch.float16).max
    return torch.float16 if fits_fp16 else torch.bfloat16
