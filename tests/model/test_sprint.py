"""The sprint preset against a plain statement of it, in the torch model and on each back end."""

import json

import numpy as np
import pytest
import torch
from safetensors import safe_open

from slm_cli.arch.config import SPRINT_SETTINGS
from slm_cli.arch.lookups import ngram_rows
from slm_cli.arch.zoo import preset
from slm_cli.checkpoint.native import save_native
from slm_cli.decode.backend import Span
from slm_cli.decode.cpu.backend import CpuBackend
from slm_cli.decode.cuda_graph import GraphBackend
from slm_cli.decode.engine import Engine
from slm_cli.decode.settings import Sampling
from slm_cli.decode.torch_backend import TorchBackend
from slm_cli.model.transformer import Transformer
from slm_cli.text.vocabularies import load_tokenizer
from slm_cli.train.tasks import LanguageModelling, MicroBatch
from tests.models import random_weights, small_config

CONFIG = small_config("sprint", n_layer=3)
WEIGHTS = random_weights(CONFIG)
BYTES = load_tokenizer("bytes")
BACKENDS = {
    "torch": lambda: TorchBackend(build()),
    "cuda-graph": lambda: GraphBackend(build()),
    "cpu": lambda: CpuBackend(CONFIG, WEIGHTS, threads=2),
    "int8": lambda: CpuBackend(CONFIG, WEIGHTS, quantize="int8"),
}


def build():
    return Transformer.from_weights(CONFIG, WEIGHTS)


def some_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(1, 257, count).tolist()


def reference(tokens):
    """Logits in float64, one token and one head at a time: 8 heads of 8 channels, on 2 KV heads."""
    w = {name.removesuffix(".weight"): tensor.astype(np.float64) for name, tensor in WEIGHTS.items()}

    def norm(x, name):
        return x / np.sqrt(np.mean(x * x) + 1e-5) * w[name]

    def rotate(x, position):
        turned = (x[:4] + 1j * x[4:]) * np.exp(1j * position * 1e5 ** -(np.arange(4) / 4))
        return np.concatenate([turned.real, turned.imag])

    def hashed(*ids):
        total = sum((id + 1) * 1_327_217_885 ** (len(ids) - place) for place, id in enumerate(ids))
        total %= 2**31 - 1
        return w["ngrams"][(total ^ total // 2**15) % 1001]

    logits, past = [], {}
    for position, token in enumerate(tokens):
        second_last, last = [0, 0, *tokens[:position]][-2:]
        x = norm(w["embed"][token], "embed_norm") + hashed(token, last) + hashed(token, last, second_last)
        for layer in range(3):
            b, outputs = f"blocks.{layer}.", []
            heads = (w[b + "attn.qkv"] @ norm(x, b + "attn_norm")).reshape(12, 8)
            for head in range(8):
                q, k, v = heads[head], heads[8 + head // 4], heads[10 + head // 4]
                if layer != 1:
                    match, value = (
                        w[f"{b}qkv_embed.{name}"].reshape(-1, 2, 8) for name in ("match", "value")
                    )
                    q, k = q + match[token, head // 4], k + match[last, head // 4]
                    v = v + value[token, head // 4]
                seen = past.setdefault((layer, head), [])
                seen.append((rotate(norm(k, b + "attn.k_norm"), position), v))
                keys, values = map(np.array, zip(*seen, strict=True))
                shares = np.exp(keys @ rotate(norm(q, b + "attn.q_norm"), position) / 8**0.5)
                outputs.append(shares @ values / shares.sum())
            x = x + w[b + "attn.out"] @ np.concatenate(outputs)
            x = x + w[b + "ffn.down"] @ np.maximum(w[b + "ffn.up"] @ norm(x, b + "ffn_norm"), 0) ** 2
        logits.append(w["head"] @ norm(x, "final_norm"))
    return np.array(logits)


@pytest.mark.parametrize("length", [1, 2, 20])
def test_the_model_is_the_reference(length):
    tokens = some_tokens(length)
    np.testing.assert_allclose(
        build()(torch.tensor([tokens])).logits[0].detach(), reference(tokens), atol=1e-4
    )


def test_ngrams_spread_over_the_table_and_do_not_overflow():
    token, previous = torch.cartesian_prod(torch.arange(256), torch.arange(256)).T
    for rows in ngram_rows(token, previous, previous, 65536):
        assert len(rows.unique()) > 0.6 * 65536  # a random choice would fill 63%
    large = [2**24 - 1, 2**24 - 2, 2**24 - 3]
    assert ngram_rows(*torch.tensor(large), 10**6) == ngram_rows(*large, 10**6)


def test_packed_conversations_stay_apart():
    parts = [some_tokens(length, length) for length in (5, 1, 2, 6)]
    tokens, targets = [token for part in parts for token in part], some_tokens(14)
    documents = [index for index, part in enumerate(parts) for _ in part]
    batch = MicroBatch(*(torch.tensor([row]) for row in (tokens, targets, documents)))
    alone = torch.tensor(np.concatenate([reference(part) for part in parts]))
    expected = torch.nn.functional.cross_entropy(alone, torch.tensor(targets), reduction="sum").item()
    assert LanguageModelling(torch.float32, 64).loss(build(), batch).item() == pytest.approx(
        expected, abs=1e-3
    )


def test_padding_is_not_looked_back_at():
    ids, keep = torch.tensor([[9, 9, 5, 6, 7]]), torch.tensor([[0, 0, 1, 1, 1]])
    np.testing.assert_allclose(
        build()(ids, attention_mask=keep).logits[0, 2:].detach(), reference([5, 6, 7]), atol=1e-4
    )


@pytest.mark.parametrize("kind", BACKENDS)
def test_chunks_copies_growth_and_reuse_of_slots(kind):
    backend, held = BACKENDS[kind](), {}

    def check(*spans):
        for slot, start, tokens in spans:
            held[slot] = held.get(slot, [])[:start] + tokens
        found = backend.forward([Span(slot, start, tokens, len(tokens)) for slot, start, tokens in spans])
        expected = np.concatenate([reference(held[slot])[start:] for slot, start, _ in spans])
        np.testing.assert_allclose(found, expected, atol=0.25 if kind == "int8" else 1e-4)

    backend.reserve(2, 12)
    check((0, 0, some_tokens(5)), (1, 0, [7]))
    check((1, 1, some_tokens(2, 1)), (0, 5, some_tokens(3, 2)))
    backend.reserve(3, 300)
    check((0, 8, [3]), (1, 3, [4]))
    backend.copy(0, 2, 6)
    held[2] = held[0][:6]
    check((2, 6, [5]), (0, 9, [6]))
    check((0, 4, [8]))  # back to a prefix
    check((1, 0, [9]), (2, 1, [10]))  # a new sequence where another was


@pytest.mark.parametrize("kind", ["cuda-graph", "cpu"])
def test_generation_past_the_context_is_the_same_on_each_back_end(kind):
    prompts = ["The same long opening, and then " + ending for ending in ("one", "another")]
    sampling = Sampling(temperature=0, max_new_tokens=60, ignore_eos=True)
    ours, theirs = (Engine(BACKENDS[name](), BYTES).generate(prompts, sampling) for name in (kind, "torch"))
    assert [one.token_ids for one in ours] == [one.token_ids for one in theirs]


def test_a_new_model_attends_to_what_followed_the_same_token():
    torch.manual_seed(0)
    model = Transformer(preset("sprint", vocab_size=50, n_layer=1, n_embd=128))
    [weights] = model.attention_weights(torch.tensor([[1, 2, 3, 4, 5, 6, 7, 3]]))
    assert weights[0, :, -1].argmax(-1).tolist() == [3, 3]


def test_an_untrained_table_of_zeros_survives_int8():
    weights = Transformer(CONFIG).weights()
    found = []
    for quantize in (None, "int8"):
        backend = CpuBackend(CONFIG, weights, quantize=quantize)
        backend.reserve(1, 8)
        found.append(backend.forward([Span(0, 0, some_tokens(8), 8)]))
    np.testing.assert_allclose(*found, atol=0.02, equal_nan=False)


@pytest.fixture
def saved(tmp_path):
    save_native(tmp_path / "m.safetensors", CONFIG, WEIGHTS, BYTES)
    return tmp_path / "m.safetensors"


def test_only_models_that_use_the_settings_store_them(saved):
    def stored():
        with safe_open(saved, "np") as file:
            description = json.loads(file.metadata()["slm"])
        return description["version"], description["config"].keys() & SPRINT_SETTINGS

    assert stored() == (2, set(SPRINT_SETTINGS))
    save_native(saved, small_config("smolgpt"), random_weights(small_config("smolgpt")), BYTES)
    assert stored() == (1, set())


def test_it_is_counted_inspected_and_copied(slm, saved):
    tables = 196_608 * 384 + 6 * 16384 * 384
    blocks = 6 * (4 * 384 * 384 + 2 * 384 * 768 + 2 * 384 + 2 * 64)
    assert f"{tables + blocks + 2 * 16384 * 384 + 2 * 384:,}" in slm("count-params", "sprint").out
    slm("convert", saved, saved.with_suffix(".pt"))
    report = json.loads(slm("inspect-ckpt", saved.with_suffix(".pt"), "--json").out)
    assert (report["architecture"], report["problems"]) == ("sprint", [])


@pytest.mark.parametrize("target", [("hf", "--to=hf"), ("m.gguf",), ("m.pt", "--to=smolgpt")])
def test_export_is_refused_with_the_reason(slm, saved, target):
    assert (
        "only slm can run this model"
        in slm("convert", saved, saved.parent / target[0], *target[1:], status=1).err
    )
    assert list(saved.parent.iterdir()) == [saved]
