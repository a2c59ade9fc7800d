"""An exponential moving average (EMA) of the weights. Over many epochs it often validates better."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from slm_cli.model.arrays import to_tensor

_UPDATES_PER_SPAN = 32  # neighbouring steps are so alike that averaging every one would only cost time


class WeightAverage:
    def __init__(self, parameters: Mapping[str, Tensor], span: float) -> None:
        """`span` is the average's time constant, in steps."""
        self._parameters = parameters
        self._span = span
        self._every = max(1, int(span / _UPDATES_PER_SPAN))
        self.weights = {name: parameter.detach().clone() for name, parameter in parameters.items()}

    @torch.no_grad()
    def update(self, step: int) -> None:
        if step % self._every == 0:
            # Until a whole span has passed this is a plain mean, which leaves out the initial weights.
            weight = min(1.0, self._every / min(step, self._span))
            torch._foreach_lerp_(list(self.weights.values()), list(self._parameters.values()), weight)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """The model holds the average for a block. It is copied in place, as a CUDA graph knows addresses."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def state_dict(self) -> dict[str, Tensor]:
        """The keys are the stored format, and never change."""
        return {f"{name}.average": tensor for name, tensor in self.weights.items()}

    def load_state_dict(self, stored: Mapping[str, np.ndarray]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(to_tensor(stored[name]))

    @torch.no_grad()
    def _swap(self) -> None:
        for name, parameter in self._parameters.items():
            own = parameter.clone()
            parameter.copy_(self.weights[name])
            self.weights[name].copy_(own)
