"""The families of transformers, each held against its stock class with every tensor random."""

import json
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from slm_cli.arch.attention import rope_divisors
from slm_cli.arch.config import ModelConfig
from slm_cli.checkpoint import gguf_config
from slm_cli.checkpoint.config import choose_family, read_transformers_config, write_transformers_config
from slm_cli.checkpoint.families import FAMILIES
from slm_cli.checkpoint.native import describe, save_native
from slm_cli.checkpoint.open import open_checkpoint
from slm_cli.decode.backend import Span
from slm_cli.decode.cpu.backend import CpuBackend
from slm_cli.decode.cuda_graph import GraphBackend
from slm_cli.decode.torch_backend import TorchBackend
from slm_cli.errors import SlmError
from slm_cli.model.transformer import Transformer
from slm_cli.text.pipeline import QWEN_PATTERN, byte_level_bpe
from slm_cli.text.subword import HuggingFace
from slm_cli.text.vocabularies import load_tokenizer
from tests.checkpoint.foreign import native_file, our_logits, stock, stock_logits
from tests.checkpoint.test_exports import llama_logits
from tests.models import FAMILY_BLOCKS, small_config

IDS = np.random.default_rng(1).integers(0, 257, 48).tolist()  # past every window and original context
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 3.0}
BETAS = {"beta_fast": 4.0, "beta_slow": 0.1}
ORIGINAL = {"original_max_position_embeddings": 16}
GEMMA = {"head_dim": 16, "sliding_window": 7, "num_hidden_layers": 3, "sliding_window_pattern": 2}

# Each in the spelling of transformers 4, as the published files are.
CASES = {
    "llama3": ("llama", {"rope_theta": 50.0, "head_dim": 32, "rope_scaling": LLAMA3 | ORIGINAL}),
    "linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 2.5}}),
    "yarn": ("qwen2", {"rope_theta": 50.0, "rope_scaling": YARN | ORIGINAL}),
    "yarn-mscale": ("qwen3", {"head_dim": 16, "rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
    "yarn-betas": ("llama", {"rope_scaling": YARN | BETAS | {"attention_factor": 0.8}}),
    "qwen2": ("qwen2", {"sliding_window": 7, "use_sliding_window": False, "max_window_layers": 1}),
    "qwen2-window": ("qwen2", {"sliding_window": 7, "use_sliding_window": True, "max_window_layers": 1}),
    "mistral": ("mistral", {"sliding_window": 7, "head_dim": 16, "tie_word_embeddings": False}),
    "gemma3": ("gemma3_text", GEMMA | {"query_pre_attn_scalar": 24, "rope_local_base_freq": 50.0}),
    "gemma3-scaled": ("gemma3_text", GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "pythia": ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 50, "tie_word_embeddings": False}),
    "neox-serial": ("gpt_neox", {"use_parallel_residual": False, "hidden_act": "gelu_fast"}),
}  # fmt: skip


def close(found, expected, tolerance=2e-4):
    np.testing.assert_allclose(found, expected, atol=tolerance, rtol=0)


def edit_config(folder, changes, without=()):
    stored = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps({k: v for k, v in stored.items() if k not in without} | changes)
    )


def qwen_bytes():
    """A vocabulary of bytes that splits text as Qwen's does."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    definition = byte_level_bpe({byte: id for id, byte in enumerate(alphabet)}, [], pattern=QWEN_PATTERN)
    return HuggingFace(json.dumps(definition).encode(), len(alphabet))


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A case's sharded folder as transformers 5 saves it, and its logits."""

    @cache
    def make(case):
        model_type, settings = json.loads(json.dumps(CASES[case]))  # transformers changes the dicts
        model, folder = stock(model_type, **settings), tmp_path_factory.mktemp(case)
        model.save_pretrained(folder, max_shard_size="100KB")
        return folder, stock_logits(model, IDS)

    return make


@pytest.mark.parametrize("case", CASES)
def test_every_back_end_gives_the_logits_of_transformers(published, case):
    folder, expected = published(case)
    close(our_logits(folder, IDS), expected)
    checkpoint = open_checkpoint(folder)
    model = Transformer.from_weights(checkpoint.config, checkpoint.weights)
    spans = [Span(1, 0, IDS[:20], 20), Span(1, 20, IDS[20:44], 24)]
    spans += [Span(1, at, [IDS[at]]) for at in range(44, 48)]
    for backend in (
        TorchBackend(model),
        GraphBackend(model),
        CpuBackend(checkpoint.config, checkpoint.weights),
    ):
        backend.reserve(2, len(IDS))
        close(np.concatenate([backend.forward([span]).copy() for span in spans]), expected)


@pytest.mark.parametrize("case", CASES)
def test_the_spelling_of_transformers_4_gives_the_same_config(published, case):
    folder, _ = published(case)
    saved = json.loads((folder / "config.json").read_text())
    older = {key: value for key, value in saved.items() if key not in ("rope_parameters", "layer_types")}
    found, expected = (
        read_transformers_config(case, each).settings for each in (older | CASES[case][1], saved)
    )
    assert found == expected


@pytest.mark.parametrize("case", CASES)
def test_an_export_from_our_own_format_is_the_same_class_and_function(slm, published, case, tmp_path):
    folder, expected = published(case)
    vocabulary = load_tokenizer("bytes")
    if CASES[case][0] == "qwen2":
        vocabulary = qwen_bytes()
    checkpoint = open_checkpoint(folder)
    save_native(tmp_path / "own.safetensors", checkpoint.config, dict(checkpoint.weights), vocabulary)
    slm("convert", tmp_path / "own.safetensors", tmp_path / "out")
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert model.config.model_type == CASES[case][0] and not any(report.values())
    close(stock_logits(model, IDS), expected, 1e-5)
    # transformers 4 reads the other keys.
    edit_config(tmp_path / "out", {}, without=("rope_parameters", "layer_types"))
    close(our_logits(tmp_path / "out", IDS), expected)


@pytest.mark.parametrize("window", [0, 7])
def test_another_tokenizer_is_not_exported_into_the_hands_of_qwens(slm, tmp_path, byte_level, window):
    source = native_file(
        tmp_path / "own.safetensors", "cyberslm", byte_level, qkv_bias=True, sliding_window=window
    )
    notices = slm("convert", source, tmp_path / "out").err
    assert ("PreTrainedTokenizerFast" in notices) == bool(window)  # only Qwen2 has both biases and a window
    loader = transformers.PreTrainedTokenizerFast if window else transformers.AutoTokenizer
    text = "def f(self):\n\n    return 2027"
    assert loader.from_pretrained(tmp_path / "out")(text).input_ids == byte_level.encode(text)


@pytest.mark.parametrize("case", CASES)
def test_gguf_gives_the_same_logits_in_llama_cpp_and_read_back(slm, published, case, tmp_path):
    (folder, expected), path = published(case), tmp_path / "out.gguf"
    notices = slm("convert", folder, path, "--tokenizer", "bytes", status=int(case == "yarn-betas")).err
    if case == "yarn-betas":
        assert "beta_fast" in notices
        return
    config = open_checkpoint(path).config
    assert (config.block_size == 7) == (case in ("mistral", "qwen2-window")) == ("sliding window" in notices)
    ids = IDS[: config.block_size]
    close(our_logits(path, ids), expected[: len(ids)], 5e-3 if case == "pythia" else 2e-4)
    tolerance = 2e-2 if config.activation.startswith("ge") else 2e-4  # its GELU is a float16 table
    close(llama_logits(path, ids), expected[: len(ids)], tolerance)


@given(
    st.sampled_from([4, 16, 64, 128]), st.sampled_from([1e3, 5e5]), st.floats(2, 64), st.integers(16, 9000)
)
def test_llama3_scaling_is_recovered_from_its_divisors(head_dim, theta, factor, context):
    plain = small_config("cyberslm", head_dim=head_dim, rope_theta=theta)
    scaling = {"rope_scaling": "llama3", "rope_factor": factor, "rope_fast_turns": 4}
    divisors = gguf_config.rope_tensors(replace(plain, **scaling, rope_original_context=context))
    recovered = gguf_config._with_llama3_scaling(plain, *(array.astype(float) for array in divisors.values()))
    np.testing.assert_allclose(rope_divisors(recovered), *divisors.values(), rtol=2e-3)


def test_the_published_llama3_scaling_is_recovered_exactly():
    for head_dim, factor in ((64, 32), (128, 32), (128, 8)):
        plain = small_config("cyberslm", head_dim=head_dim, rope_theta=5e5)
        scaled = replace(
            plain, rope_scaling="llama3", rope_factor=factor, rope_fast_turns=4, rope_original_context=8192
        )
        [divisors] = gguf_config.rope_tensors(scaled).values()
        assert gguf_config._with_llama3_scaling(plain, divisors.astype(float)) == scaled


@pytest.mark.parametrize(
    ("model_type", "changes", "named"),
    [
        ("llama", {"rope_scaling": {"rope_type": "longrope", "factor": 2}}, "longrope"),
        ("llama", {"rope_scaling": {"factor": 2}}, "no rope_type"),
        ("llama", {"rope_scaling": YARN | {"truncate": False}}, "truncate"),
        ("llama", {"rope_scaling": YARN | {"mrope_section": [2, 1, 1]}}, "mrope_section"),
        ("llama", {"rope_scaling": YARN | {"factor": "many"}}, "bad config.*factor"),
        ("llama", {"is_causal": False}, "is_causal = false"),
        ("qwen2", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("qwen2", {"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ("qwen2", {"layer_types": ["full_attention"]}, "its 2 layers"),
        ("qwen2", {"layer_types": ["sliding_attention"] * 2}, "no sliding window"),
        ("mistral", {"layer_types": ["sliding_attention", "full_attention"]}, "layer_types"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"hidden_activation": "gelu"}, "hidden_activation"),
        ("gemma3_text", {"rope_parameters": {"sliding_attention": YARN}}, "RoPE scaling in the layers"),
        ("gpt_neox", {"attention_bias": False}, "attention_bias"),
        ("gpt_neox", {"rotary_pct": 0.0}, "rotary_pct"),
    ],
    ids=str,
)
def test_what_would_change_the_function_is_refused_by_name(model_type, changes, named):
    with pytest.raises(SlmError, match=named):
        read_transformers_config("config.json", {"model_type": model_type, "num_hidden_layers": 2} | changes)


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2", "qwen3", "gemma3_text", "gpt_neox"])
def test_a_key_that_is_left_out_has_the_default_of_transformers(name):
    spelled_out = transformers.AutoConfig.for_model(name).to_dict()
    terse, full = (
        read_transformers_config(name, theirs).settings for theirs in ({"model_type": name}, spelled_out)
    )
    derived = {"n_kv_head": terse["n_head"], "head_dim": terse["n_embd"] // terse["n_head"]}
    assert derived | terse == derived | full


@pytest.mark.parametrize("name", FAMILY_BLOCKS)
def test_only_a_model_with_later_settings_needs_a_later_slm(name, tmp_path):
    assert describe(small_config("cyberslm", qkv_bias=True), None, None, None)["version"] == 1
    assert describe(small_config("cyberslm", activation="geglu"), None, None, None)["version"] > 1
    config = open_checkpoint(native_file(tmp_path / "model.safetensors", name)).config
    assert config == small_config(name) and describe(config, None, None, None)["version"] > 1


def test_one_more_record_opens_one_more_class_of_transformers(tmp_path, monkeypatch):
    (model := stock("ministral", head_dim=8, sliding_window=7)).save_pretrained(tmp_path)
    with pytest.raises(SlmError, match="model_type 'ministral'"):
        open_checkpoint(tmp_path)

    mistral = FAMILIES["mistral"]
    its_class = replace(mistral.transformers, own_keys=(*mistral.transformers.own_keys, "layer_types"))
    monkeypatch.setitem(
        FAMILIES, "ministral", ministral := replace(mistral, name="ministral", transformers=its_class)
    )
    close(our_logits(tmp_path), stock_logits(model))
    written = write_transformers_config(ministral, open_checkpoint(tmp_path).config)
    assert isinstance(transformers.AutoConfig.for_model(**written), transformers.MinistralConfig)


def test_a_setting_that_no_family_knows_is_never_exported_away():
    @dataclass(frozen=True)
    class Experimental(ModelConfig):
        logit_cap: float = 0.0

        def __post_init__(self):
            pass

    settings, llama = vars(small_config("cyberslm")), FAMILIES["llama"]
    assert choose_family("model", Experimental(**settings), [llama], "transformers")[0] is llama
    with pytest.raises(SlmError, match=r"logit_cap is 30\.0"):
        choose_family("model", Experimental(**settings, logit_cap=30.0), [llama], "transformers")
