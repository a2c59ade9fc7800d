"""One update of all the weights: gradient clipping, Muon and AdamW, and skipping a bad step.

Every decision is a tensor on the device, so the host never waits and a CUDA graph can replay the update.
AdamW is torch's function and not its class, whose first step imports the compiler, which takes longer than
a small run does.
"""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import get_total_norm
from torch.optim.adamw import adamw

from slm_cli.arch.tensors import MATRIX_ROLES, TABLE_ROLES, Role, TensorSpec
from slm_cli.model.arrays import to_tensor
from slm_cli.train.distributed import World
from slm_cli.train.hyperparameters import Hyperparameters
from slm_cli.train.muon import Muon, Scalar
from slm_cli.train.tables import RowwiseRmsProp

_BETAS = (0.9, 0.95)
_NORMED_EMBEDDING_BETAS = (0.8, 0.96)  # its steps are so large that old gradients go stale sooner
_EPSILON = 1e-10
# Dynamic loss scaling lifts fp16 gradients out of underflow. The scale halves at each overflow, and doubles
# again over 2,000 good steps.
_FP16_SCALE = 2.0**14
_FP16_GROWTH = 2 ** (1 / 2000)
# Before torch 2.13, the fused AdamW of these devices ignores `grad_scale` and `found_inf`.
_FUSED_ADAMW_IGNORES_SCALER = {"mps"}


class Optimizer:
    """Muon for the matrices inside the blocks, unless AdamW is asked for, and AdamW for the rest.

    Lookup tables always take row-wise RMSprop.
    """

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        specs: Mapping[str, TensorSpec],
        hparams: Hyperparameters,
        dtype: torch.dtype,
        world: World,
    ) -> None:
        """`parameters` are those that train, and `specs` gives each one's role."""
        self.parameters, self.hparams = parameters, hparams
        self.scales_loss = dtype == torch.float16
        self.loss_scale = torch.full((), _FP16_SCALE, device=world.device)

        matrices = {}
        tables: dict[Role, dict[str, Tensor]] = defaultdict(dict)
        self.adam_groups: dict[Role, list[str]] = defaultdict(list)
        for name, parameter in parameters.items():
            role = specs[name].role
            if role in MATRIX_ROLES and hparams.optimizer == "muon":
                matrices[name] = parameter
            elif role in TABLE_ROLES:
                tables[role][name] = parameter
            else:
                self.adam_groups[role].append(name)
        self.muon = Muon(matrices, specs, dtype if dtype == torch.bfloat16 else torch.float32, world)
        self.table_groups = {role: RowwiseRmsProp(group) for role, group in tables.items()}

        names = [name for group in self.adam_groups.values() for name in group]
        self.exp_avg = {name: torch.zeros_like(parameters[name]) for name in names}
        self.exp_avg_sq = {name: torch.zeros_like(parameters[name]) for name in names}
        # torch counts the steps of each parameter. Ours all agree, so one count is stored.
        self._adam_steps = {name: torch.zeros((), device=world.device) for name in names}
        self._any_adam_step = next(iter(self._adam_steps.values()), torch.zeros((), device=world.device))

    def state_dict(self) -> dict[str, Tensor]:
        """The keys are the stored format, and never change."""
        return {
            "updates": self._any_adam_step,
            "fp16_scale": self.loss_scale,
            **{f"{name}.mean": tensor for name, tensor in self.exp_avg.items()},
            **{f"{name}.square": tensor for name, tensor in self.exp_avg_sq.items()},
            **self.muon.state_dict(),
            **{
                key: tensor
                for group in self.table_groups.values()
                for key, tensor in group.state_dict().items()
            },
        }

    def load_state_dict(self, stored: Mapping[str, np.ndarray]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(to_tensor(stored[name]).view_as(tensor))
        for count in self._adam_steps.values():
            count.copy_(self._any_adam_step)

    def scale(self, loss: Tensor) -> Tensor:
        """The loss to take gradients of."""
        return loss * self.loss_scale if self.scales_loss else loss

    @torch.no_grad()
    def step(self, lr: Scalar, momentum: Scalar, is_loss_valid: Tensor) -> Tensor:
        """Apply the gradients if the loss is valid and they are finite. Returns whether they were applied."""
        for parameter in self.parameters.values():
            if parameter.grad is None:  # an edited model may leave one unused
                parameter.grad = torch.zeros_like(parameter)
            elif parameter.grad.is_sparse:
                parameter.grad = parameter.grad.coalesce()  # one sum for each row that was read
        gradients = self._gradients(list(self.parameters))
        norm = get_total_norm(gradients)
        apply = is_loss_valid & norm.isfinite()
        # One division both undoes the loss scale S and clips: g / max(S, ‖g‖ / grad_clip).
        grad_scale = self.loss_scale if self.scales_loss else torch.ones_like(norm)
        if self.hparams.grad_clip:
            grad_scale = torch.maximum(grad_scale, norm / self.hparams.grad_clip)

        if norm.device.type not in _FUSED_ADAMW_IGNORES_SCALER:
            self._update(lr, momentum, grad_scale, apply.float())
        elif apply:
            for gradient in gradients:
                gradient.div_(grad_scale)
            self._update(lr, momentum, torch.ones_like(norm), apply.float())
        if self.scales_loss:
            self.loss_scale *= torch.where(apply, _FP16_GROWTH, 0.5)
        return apply

    def zero_grad(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def _update(self, lr: Scalar, momentum: Scalar, grad_scale: Tensor, apply: Tensor) -> None:
        """Step along the gradients divided by `grad_scale`. `apply` is 1, or 0 to change nothing."""
        found_inf = 1 - apply
        for role, names in self.adam_groups.items():
            beta1, beta2 = _NORMED_EMBEDDING_BETAS if role == "normed_embedding" else _BETAS
            adamw(
                params=[self.parameters[name] for name in names],
                grads=self._gradients(names),
                exp_avgs=[self.exp_avg[name] for name in names],
                exp_avg_sqs=[self.exp_avg_sq[name] for name in names],
                max_exp_avg_sqs=[],
                state_steps=[self._adam_steps[name] for name in names],
                fused=True,
                grad_scale=grad_scale,
                found_inf=found_inf,
                lr=lr * self.hparams.lr_multiplier(role),
                beta1=beta1,
                beta2=beta2,
                weight_decay=self.hparams.weight_decay_for(role),
                eps=_EPSILON,
                amsgrad=False,
                maximize=False,
            )
        self.muon.step(lr, momentum, self.hparams.weight_decay, grad_scale, apply)
        for role, rmsprop in self.table_groups.items():
            table_lr, weight_decay = (
                lr * self.hparams.lr_multiplier(role),
                self.hparams.weight_decay_for(role),
            )
            rmsprop.step(table_lr, weight_decay, self._any_adam_step, grad_scale, apply)

    def _gradients(self, names: list[str]) -> list[Tensor]:
        """Of a sparse gradient, the rows that it has."""
        gradients = [gradient for name in names if (gradient := self.parameters[name].grad) is not None]
        return [gradient.values() if gradient.is_sparse else gradient for gradient in gradients]
