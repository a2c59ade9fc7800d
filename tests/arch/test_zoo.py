import pytest
from hypothesis import given
from hypothesis import strategies as st

from slm_cli.arch.tensors import count_parameters, parameters_by_component
from slm_cli.arch.zoo import PRESETS, family, preset
from slm_cli.settings import ConfigError


@pytest.mark.parametrize(
    ("name", "overrides", "total"),
    [
        ("smolgpt", {}, 98_511_616),
        ("cyberslm", {}, 33_531_264),
        ("minigpt", {}, 520),
        ("minigpt", {"tied": True}, 500),
        ("gpt2", {}, 124_439_808),
    ],
)
def test_published_sizes(name, overrides, total):
    assert count_parameters(preset(name, **overrides)) == total


def test_components_of_cyberslm():
    expected = {"embedding": 12_288_000, "norms": 9600, "attention": 7_077_888, "feed-forward": 14_155_776}
    assert parameters_by_component(PRESETS["cyberslm"]) == expected


def test_unsaid_sizes_keep_the_presets_proportions():
    config = preset("smolgpt", n_embd=256)
    assert (config.n_head, config.n_kv_head, config.head_dim, config.ffn_dim) == (4, 1, 64, 864)
    assert preset("gpt2", n_embd=128, n_head=4).n_kv_head == 4


@given(st.sampled_from(sorted(PRESETS)), st.integers(1, 12), st.integers(1, 40))
def test_any_width_that_the_heads_divide_makes_a_model_of_the_same_family(name, heads, half):
    config = preset(name, n_embd=heads * 2 * half, n_head=heads)
    assert (config.q_dim, family(config)) == (config.n_embd, name)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"n_embd": 4, "n_head": 3}, r"n_embd \(4\) must be a multiple of model.n_head \(3\)"),
        ({"n_kv_head": 3}, "multiple of model.n_kv_head"),
        ({"n_embd": 24, "n_head": 8}, "even head size"),
        ({"n_layer": 0}, "model.n_layer must be a whole number of at least 1"),
        ({"n_layer": 10**9}, "at most 10,000"),
        ({"n_layer": True}, "model.n_layer"),
        ({"rope_theta": "nan"}, "model.rope_theta"),
        ({"dropout": 1}, "below 1"),
        ({"n_layers": 2}, "Did you mean n_layer"),
    ],
)
def test_bad_settings_are_named(overrides, message):
    with pytest.raises(ConfigError, match=message):
        preset("smolgpt", **overrides)
