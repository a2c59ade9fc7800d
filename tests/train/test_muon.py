"""Muon against the algorithm written out plainly, one matrix at a time and in double precision."""

import math

import pytest
import torch

from slm_cli.arch.tensors import tensor_table
from tests.train.steps import batch, gradients, train_step

NEWTON_SCHULZ = (
    (7.3851, -20.1776, 14.2126),
    (4.0205, -3.3280, 0.7128),
    (2.9333, -2.1196, 0.4406),
    (2.0588, -1.4098, 0.3707),
)


def reference_update(gradient, momentum_buffer, momentum):
    momentum_buffer.mul_(momentum).add_((1 - momentum) * gradient)
    nesterov = (1 - momentum) * gradient + momentum * momentum_buffer
    unit_rows = torch.nn.functional.normalize(nesterov, dim=1)
    u, singular_values, vt = torch.linalg.svd(unit_rows, full_matrices=False)
    x = singular_values / (1.02 * (singular_values**2).norm()).sqrt()
    for a, b, c in NEWTON_SCHULZ:
        x = a * x + b * x**3 + c * x**5
    return 0.2 * math.sqrt(max(gradient.shape)) * (u * x) @ vt


@pytest.mark.parametrize("name", ["smolgpt", "cyberslm"])
def test_muon_follows_a_plain_reference(name):
    lr, weight_decay = 0.01, 2.0
    subject = train_step(name, lr=lr, weight_decay=weight_decay, decay_fraction=0)
    model = subject.model
    table = {
        name: spec for name, spec in tensor_table(model.config).items() if spec.role in ("matrix", "residual")
    }
    momentum_buffers = {name: torch.zeros(spec.shape, dtype=torch.float64) for name, spec in table.items()}
    for step, momentum in ((1, 0.8), (2, 0.8), (3, 0.8)):
        clip = min(1, 1 / gradients(subject).norm().item())
        wanted = {}
        for name, spec in table.items():
            parameter = model.get_parameter(name)
            gradient = clip * parameter.grad.double()
            pieces = zip(gradient.split(spec.parts), momentum_buffers[name].split(spec.parts), strict=True)
            update = torch.cat([reference_update(*piece, momentum) for piece in pieces])
            wanted[name] = parameter.detach() * (1 - lr * weight_decay) - lr * update
        model.zero_grad()
        subject(step, batch(), math.inf)
        for name, weights in wanted.items():
            torch.testing.assert_close(model.get_parameter(name).double(), weights, atol=2e-5, rtol=0)


def test_the_momentum_warms_up():
    hparams = train_step().hparams
    assert [hparams.momentum_at(step) for step in (1, 300, 600, 1200, 10**6)] == [0.8, 0.8, 0.9, 0.95, 0.95]
