import pytest
import torch
import torch.nn.functional as F

from slm_cli.arch.tensors import tensor_table
from slm_cli.arch.zoo import PRESETS, preset
from slm_cli.model.transformer import Transformer
from tests.models import random_weights, small_config


def build(name, **overrides):
    config = small_config(name, **overrides)
    return Transformer.from_weights(config, random_weights(config))


def some_ids(*shape):
    return torch.randint(0, 257, shape, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize("overrides", [{}, {"qk_norm": True, "tied": False}])
def test_the_table_lists_exactly_the_parameters(name, overrides):
    config = small_config(name, **overrides)
    built = {key: tuple(tensor.shape) for key, tensor in Transformer(config).state_dict().items()}
    assert built == {key: spec.shape for key, spec in tensor_table(config).items()}


@pytest.mark.parametrize(
    ("name", "std"), [("smolgpt", 0), ("cyberslm", 0.01), ("minigpt", 0.02), ("gpt2", 0.01)]
)
def test_initialisation(name, std):
    torch.manual_seed(0)
    model = Transformer(small_config(name))
    block = model.blocks[1]
    for output in (block.attn.out, block.ffn.down):
        assert output.weight.std().item() == pytest.approx(std, rel=0.05)
        assert output.bias is None or not output.bias.any()
    for matrix in (model.embed, block.attn.qkv, block.ffn.up):
        assert matrix.weight.std().item() == pytest.approx(0.02, rel=0.05)
    assert (block.attn_norm.weight == 1).all()


@pytest.mark.parametrize("name", PRESETS)
def test_the_future_cannot_change_the_past(name):
    model, ids = build(name), some_ids(1, 12).repeat(2, 1)
    ids[1, 7] += 1
    first, second = model(ids).logits
    torch.testing.assert_close(first[:7], second[:7])
    assert (first[7:] - second[7:]).abs().amax(-1).min() > 1e-3


def test_padding_on_either_side_changes_nothing():
    model, ids = build("cyberslm"), some_ids(1, 6)
    padded = torch.cat([F.pad(ids, (0, 3)), F.pad(ids, (3, 0))])
    mask = torch.tensor([[1] * 6 + [0] * 3, [0] * 3 + [1] * 6])
    alone = model(ids).logits[0]
    logits = model(padded, attention_mask=mask).logits
    torch.testing.assert_close(logits[0, :6], alone)
    torch.testing.assert_close(logits[1, 3:], alone)
    torch.testing.assert_close(model.next_token_logits(padded, mask), alone[-1].expand(2, -1))
    assert logits.isfinite().all()


def test_attention_weights_are_those_that_the_model_uses():
    model, ids = build("smolgpt"), some_ids(2, 5)
    mask = torch.tensor([[1, 1, 1, 1, 1], [1, 0, 1, 1, 1]])
    seen, attention = {}, model.blocks[1].attn
    attention.qkv.register_forward_hook(lambda _, __, out: seen.setdefault("qkv", out))
    attention.out.register_forward_pre_hook(lambda _, args: seen.setdefault("mixed", args[0]))
    model(ids, attention_mask=mask)
    weights = model.attention_weights(ids, mask)[1]
    values = seen["qkv"][..., -16:].unflatten(-1, (2, 8)).transpose(1, 2).repeat_interleave(4, 1)
    torch.testing.assert_close((weights @ values).transpose(1, 2).flatten(2), seen["mixed"])
    assert not weights.triu(1).any()
    assert not weights[1, :, 2:, 1].any()


def test_a_loss_comes_only_with_targets():
    model, ids = build("minigpt"), some_ids(2, 4)
    logits, loss = model(ids, ids.flip(1))
    assert loss.item() == pytest.approx(
        -logits.log_softmax(-1).gather(2, ids.flip(1)[..., None]).mean().item()
    )
    assert model(ids).loss is None


@pytest.mark.parametrize(
    ("ids", "targets", "error", "message"),
    [
        ([0, 1], None, ValueError, "shape"),
        ([[]], None, ValueError, "1 to 2 tokens, not 0"),
        ([[0, 1, 2]], None, ValueError, "1 to 2 tokens, not 3"),
        ([[0.0, 1.0]], None, TypeError, "torch.long"),
        ([[0, 5]], None, ValueError, r"ids must lie in 0\.\.4"),
        ([[0, 1]], [[1]], ValueError, "targets must have the shape"),
        ([[0, 1]], [[1.0, 2.0]], TypeError, "targets must be torch.long"),
        ([[0, 1]], [[1, -1]], ValueError, "targets must lie"),
    ],
)
def test_bad_input_is_readable(ids, targets, error, message):
    with pytest.raises(error, match=message):
        Transformer(preset("minigpt"))(torch.tensor(ids), targets and torch.tensor(targets))
