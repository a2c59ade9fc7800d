"""The hand-written gradients, against autograd on the plain formulas."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from slm_cli.model.cpu_ops import CausalAttention, RmsNorm
from slm_cli.model.loss import summed_loss

TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2e-2}
dtypes = st.sampled_from(list(TOLERANCES))


def leaves(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes]


def assert_same(ours, reference, inputs, dtype):
    (upstream,) = leaves(reference.shape)
    results = [
        (out.float(), *torch.autograd.grad(out.float(), inputs, upstream)) for out in (ours, reference)
    ]
    for got, wanted in zip(*results, strict=True):
        assert (got - wanted).norm() <= TOLERANCES[dtype] * (wanted.norm() + 1)


@given(st.integers(8, 70), st.sampled_from([1.0, 0.003]), dtypes)
def test_rms_norm(width, size, dtype):
    x, weight = inputs = leaves((3, 5, width), (width,))
    ours = RmsNorm.apply((x * size).to(dtype), weight, 1e-5)
    assert_same(ours, F.rms_norm(x * size, (width,), weight, 1e-5), inputs, dtype)


@given(st.integers(1, 150), st.integers(1, 4), st.integers(1, 3), dtypes)
@example(530, 2, 1, torch.float32)  # too long to keep its probabilities
def test_causal_attention(length, group, kv_heads, dtype):
    inputs = leaves(*[(2, heads, length, 8) for heads in (group * kv_heads, kv_heads, kv_heads)])
    ours = CausalAttention.apply(*(x.to(dtype) for x in inputs))
    assert_same(ours, F.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True), inputs, dtype)


@given(st.integers(2, 130), st.integers(1, 20), dtypes)
def test_chunked_loss(vocab_size, rows, dtype):
    hidden, head = inputs = leaves((2, 9, 8), (vocab_size, 8))
    targets = torch.arange(18).view(2, 9) * 7 % vocab_size
    targets[0, 2:6] = -100
    ours = summed_loss(hidden.to(dtype), head, targets, rows)
    assert_same(ours, F.cross_entropy((hidden @ head.T).mT, targets, reduction="sum"), inputs, dtype)
    with torch.no_grad():
        assert summed_loss(hidden.to(dtype), head, targets, rows).item() == pytest.approx(ours.item())


def test_fp16_holds_the_head_gradient_of_many_large_states():
    head = torch.zeros(4, 2, requires_grad=True)
    summed_loss(torch.full((1, 4096, 2), 200.0).half(), head, torch.zeros(1, 4096).long(), 4096).backward()
    assert head.grad[0, 0].item() == pytest.approx(-0.75 * 200 * 4096, rel=1e-2)
