"""A batch run as a prefix tree has the loss and gradients of its conversations run one by one."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from slm_cli.arch.adapters import Lora, adapted_matrices, factor_names
from slm_cli.data.prefix_tree import Document, build_tree, split_groups
from slm_cli.model import frozen, layers, tree_attention
from slm_cli.model.lora import lora_model
from slm_cli.model.transformer import Transformer
from slm_cli.train import flat as flat_module
from slm_cli.train.flat import FlatBatch
from slm_cli.train.tasks import DirectPreference, LanguageModelling, MicroBatch, pair_key
from tests.models import FAMILY_BLOCKS, random_weights, small_config
from tests.train.steps import distance, train_step
from tests.train.tuning import packed

BLOCKS = ["smolgpt", "gpt2", "sprint", *FAMILY_BLOCKS]
RNG = np.random.default_rng(0)
SYSTEM, QUESTION = RNG.integers(257, size=9).tolist(), RNG.integers(257, size=4).tolist()


def ending(length):
    return RNG.integers(257, size=length).tolist()


PAIRS = [
    [([*SYSTEM, *QUESTION, 5, *ending(6)], 13), ([*SYSTEM, *QUESTION, 5, *ending(2)], 13)],
    [(ending(20), 3), (ending(9), 1)],
    [([*SYSTEM, *ending(8)], 12), ([*SYSTEM, *ending(12)], 11)],
]


@pytest.fixture(autouse=True)
def _several_blocks_and_slices(monkeypatch):
    monkeypatch.setattr(tree_attention, "_BLOCK_QUERIES", 8)
    monkeypatch.setattr(frozen, "_SLICE_VALUES", 5000)


def logprob(model, ids, prompt):
    ids = torch.tensor(ids)
    logits = model(ids[None, :-1]).logits[0]
    return -F.cross_entropy(logits[prompt - 1 :], ids[prompt:], reduction="sum")


def flat(task):
    return FlatBatch(task.groups(packed(PAIRS), slice(None)))


def gradients(loss, parameters):
    return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, list(parameters))])


def assert_same(loss, wanted, model):
    assert loss.item() == pytest.approx(wanted.item(), rel=1e-5)
    assert distance(gradients(loss, model.parameters()), gradients(wanted, model.parameters())) < 1e-4


def build(name):
    config = small_config(name)
    return Transformer.from_weights(config, random_weights(config))


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("block_sparse_devices", [("cpu",), ()], ids=["in blocks", "masked, as on a GPU"])
def test_language_modelling_is_as_if_each_conversation_were_alone(monkeypatch, name, block_sparse_devices):
    monkeypatch.setattr(flat_module, "_BLOCK_SPARSE_DEVICES", block_sparse_devices)
    model, task = build(name), LanguageModelling(torch.float32, 16)
    wanted = -sum(logprob(model, *document) for pair in PAIRS for document in pair)
    assert_same(task.loss(model, flat(task)), wanted, model)


@pytest.mark.parametrize("static_shapes", [False, True])
def test_dense_steps_give_a_long_conversation_a_pass_of_its_own(static_shapes):
    subject = train_step(micro_batch=2)  # its context is 12
    subject._static_shapes = static_shapes
    rows = [[(ending(5), 2), (ending(8), 3)], [(ending(41), 30)], [(ending(13), 1)], [(ending(7), 4)]]
    parts = subject.micro_batches(packed(rows))
    shapes = [(1, 48), (2, 12), (2, 12)] if static_shapes else [(1, 40), (2, 12), (1, 12)]
    assert [part.inputs.shape for part in parts] == shapes
    wanted = -sum(logprob(subject.model, *document) for row in rows for document in row)
    assert_same(sum(subject.task.loss(subject.model, part) for part in parts), wanted, subject.model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_lora_in_16_bits_has_nearly_the_same_gradients(dtype):
    config, results = small_config("gpt2"), []
    for each in (torch.float32, dtype):
        torch.manual_seed(0)
        model, task = (
            lora_model(config, random_weights(config), Lora(4, 8), each),
            LanguageModelling(each, 16),
        )
        results.append(
            gradients(task.loss(model, flat(task)), (p for p in model.parameters() if p.requires_grad))
        )
    assert distance(*results) < 0.05


def test_an_edited_attention_is_run_and_not_bypassed(monkeypatch):
    forward = layers.Attention.forward
    monkeypatch.setattr(
        layers.Attention,
        "forward",
        lambda self, x, rope, mask, _, *rest: 2 * forward(self, x, rope, mask, None, *rest),
    )
    model, task = build("smolgpt"), LanguageModelling(torch.float32, 16)
    wanted = -sum(logprob(model, *document) for pair in PAIRS for document in pair)
    assert_same(task.loss(model, flat(task)), wanted, model)


def test_dpo_has_the_loss_and_gradients_of_its_definition():
    model, task = build("cyberslm"), DirectPreference(torch.float32, 16, beta=0.3)
    batch = flat(task)
    policy = torch.stack([logprob(model, *document) for pair in PAIRS for document in pair]).view(3, 2)
    rises = torch.tensor([[2.0, -1.0], [0.5, 4.0], [1.0, 0.0]])
    task.reference = dict(zip(map(pair_key, batch.groups), (policy - rises).tolist(), strict=True))
    rewards = 0.3 * (policy - (policy - rises).detach())
    scores = task.scores(model, batch)
    assert scores["accuracy"] == 2
    assert_same(scores["loss"], -(rewards[:, 0] - rewards[:, 1]).sigmoid().log().sum(), model)


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("is_flat", [True, False])
def test_lora_has_the_gradients_of_the_merged_model(name, is_flat):
    config, lora = small_config(name), Lora(rank=3, alpha=6)
    weights = {key: array.astype(np.float16) for key, array in random_weights(config).items()}
    model, merged = (
        lora_model(config, weights, lora, torch.float32),
        Transformer.from_weights(config, weights),
    )
    factors = []
    for matrix in adapted_matrices(config):
        a, b = map(model.get_parameter, factor_names(matrix))
        b.data = torch.randn(b.shape, generator=torch.Generator().manual_seed(len(factors))) / 10
        module = merged.get_submodule(matrix.removesuffix(".weight"))
        module.weight = (module._parameters.pop("weight").detach()) + 2 * b @ a
        factors += [a, b]
    assert {p for p in model.parameters() if p.requires_grad} == set(factors)
    assert all(p.itemsize == 2 for p in model.parameters() if p.ndim == 2 and not p.requires_grad)

    task = LanguageModelling(torch.float32, 16)
    loss = task.loss(model, flat(task) if is_flat else MicroBatch(*map(torch.from_numpy, packed(PAIRS))))
    wanted = -sum(logprob(merged, *document) for pair in PAIRS for document in pair)
    assert loss.item() == pytest.approx(wanted.item(), rel=1e-5)
    assert distance(gradients(loss, factors), gradients(wanted, factors)) < 1e-4


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=12), st.integers(1, 30)
)
def test_a_tree_holds_each_prefix_once_and_each_target_sees_its_own_past(sequences, limit):
    groups = [[Document(np.array(ids), np.array(ids) + 10)] for ids in sequences]
    (whole,) = split_groups(groups, 1000)
    prefixes = {tuple(ids[:end]) for ids in sequences for end in range(1, len(ids) + 1)}
    assert len(build_tree([document for (document,) in whole]).ids) == len(prefixes)

    pasts = []
    for part in split_groups(groups, limit):
        tree = build_tree([document for (document,) in part])
        sees = tree_attention.visible(tree.subtree_ends, tree.target_nodes, np.arange(len(tree.ids)))
        pasts += [tree.ids[row].tolist() for row in sees]
        assert tree.positions[tree.target_nodes].tolist() == (sees.sum(1) - 1).tolist()
    assert sorted(pasts) == sorted(ids[:end] for ids in sequences for end in range(1, len(ids) + 1))
