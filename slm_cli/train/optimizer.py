"""One update of all the weights: clipping, Muon and AdamW, and skipping a bad step.

Every decision is a tensor on the device, so the host never waits. `torch.optim` is not used because its
first step imports the compiler, which takes longer than a small run does.
"""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from slm_cli.arch.tensors import tensor_table
from slm_cli.model.arrays import to_tensor
from slm_cli.model.transformer import Transformer
from slm_cli.train.muon import Muon
from slm_cli.train.tuning import Tuning
from slm_cli.train.world import World

_BETAS = (0.9, 0.95)
_EPSILON = 1e-10
_FP16_SCALE = 2.0**14  # lifts fp16 gradients out of underflow; halved at each overflow
_FP16_REGROWTH = 2 ** (1 / 2000)
# Before torch 2.13, the fused AdamW of these devices ignores `grad_scale` and `found_inf`.
_UNSCALED_ON_HOST = {"mps"}


class Optimizer:
    def __init__(self, model: Transformer, tuning: Tuning, dtype: torch.dtype, world: World) -> None:
        self.tuning, self.scaled = tuning, dtype == torch.float16
        self.parameters = dict(model.named_parameters())
        table = tensor_table(model.config)
        matrices = {}
        self.groups: dict[tuple[float, float], list[str]] = defaultdict(list)  # by rate factor and decay
        for name, parameter in self.parameters.items():
            is_matrix = table[name].role in ("matrix", "residual")
            if is_matrix and tuning.optimizer == "muon":
                matrices[name] = parameter
            else:
                self.groups[tuning.rate_factor(table[name].role), tuning.weight_decay * is_matrix].append(
                    name
                )
        self.muon = Muon(matrices, table, dtype if dtype == torch.bfloat16 else torch.float32, world)
        adam = [name for names in self.groups.values() for name in names]
        self.means = {name: torch.zeros_like(self.parameters[name]) for name in adam}
        self.squares = {name: torch.zeros_like(self.parameters[name]) for name in adam}
        self.updates = torch.zeros((), device=world.device)
        self.fp16_scale = torch.full((), _FP16_SCALE, device=world.device)

    def state(self) -> dict[str, Tensor]:
        return {
            "updates": self.updates,
            "fp16_scale": self.fp16_scale,
            **{f"{name}.mean": mean for name, mean in self.means.items()},
            **{f"{name}.square": square for name, square in self.squares.items()},
            **self.muon.state(),
        }

    def restore(self, saved: Mapping[str, np.ndarray]) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(to_tensor(saved[name]).view_as(tensor))

    def scale(self, loss: Tensor) -> Tensor:
        """The loss to take gradients of."""
        return loss * self.fp16_scale if self.scaled else loss

    @torch.no_grad()
    def step(self, step: int, sane: Tensor) -> Tensor:
        """Apply the gradients if `sane` and they are finite, and return whether they were applied."""
        scale = self.fp16_scale if self.scaled else torch.ones_like(self.updates)
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(self._gradients(*self.parameters))))
        applied = sane & norm.isfinite()
        divisor = torch.maximum(scale, norm / self.tuning.grad_clip) if self.tuning.grad_clip else scale
        if norm.device.type not in _UNSCALED_ON_HOST:
            self._update(step, divisor, applied)
        elif applied:
            torch._foreach_div_(self._gradients(*self.parameters), divisor.item())
            self._update(step, torch.ones_like(divisor), applied)
        if self.scaled:
            self.fp16_scale *= torch.where(applied, _FP16_REGROWTH, 0.5)
        return applied

    def _update(self, step: int, divisor: Tensor, applied: Tensor) -> None:
        """Step along the gradients divided by `divisor`. Nothing changes unless `applied` is true."""
        tuning = self.tuning
        go, lr = applied.float(), tuning.rate(step)
        self.updates += go
        for (factor, weight_decay), names in self.groups.items():
            torch._fused_adamw_(
                [self.parameters[name] for name in names],
                self._gradients(*names),
                [self.means[name] for name in names],
                [self.squares[name] for name in names],
                [],
                [self.updates] * len(names),
                lr=lr * factor,
                beta1=_BETAS[0],
                beta2=_BETAS[1],
                weight_decay=weight_decay,
                eps=_EPSILON,
                amsgrad=False,
                maximize=False,
                grad_scale=divisor,
                found_inf=1 - go,
            )
        self.muon.step(lr, tuning.momentum(step), tuning.weight_decay, divisor, go)

    def _gradients(self, *names: str) -> list[Tensor]:
        return [gradient for name in names if (gradient := self.parameters[name].grad) is not None]
