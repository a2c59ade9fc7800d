"""Exports against the programs that they are for."""

import io
import json
import shutil
import subprocess
import unicodedata

import gguf
import numpy as np
import pytest
import sentencepiece
import torch
import transformers

from slm_cli.arch.zoo import PRESETS
from slm_cli.checkpoint.open import open_checkpoint
from slm_cli.decode.backend import Span
from slm_cli.decode.torch_backend import TorchBackend
from slm_cli.model.transformer import Transformer
from slm_cli.text.chat import Chat, ChatTemplate
from slm_cli.text.simple import Chars
from slm_cli.text.templates import default_template
from slm_cli.text.vocabularies import load_tokenizer, sentencepiece_tokenizer, word_tokenizer
from tests.checkpoint.foreign import IDS, native_file, our_logits, stock_logits
from tests.text.conftest import LINES, MISTRAL, ZEPHYR, llama_folder

TEXTS = ["Hello  world, it's 2027!\n\n\tdef f(x):\r\n", "naïve 你好 🙂 x²", *LINES[::40]]
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello."},
    {"role": "user", "content": "And now?"},
]
VOCABULARIES = ["bytes", "trained", "cyberslm", "byte_level", pytest.param("gpt2", marks=pytest.mark.hub)]
MODELS = [
    *((name, {}) for name in PRESETS if name != "sprint"),
    ("cyberslm", {"n_kv_head": 2, "tied": False, "head_dim": 16, "rope_theta": 300}),
    ("cyberslm", {"n_kv_head": 2, "qkv_bias": True}),
    ("cyberslm", {"qk_norm": True}),
    ("gpt2", {"norm_bias": False, "qkv_bias": False, "bias": False, "ffn_dim": 96}),
]


@pytest.fixture
def export(slm, tmp_path):
    def run(ending, name="smolgpt", tokenizer=None, *options, status=0, **overrides):
        source = native_file(tmp_path / "source.safetensors", name, tokenizer, **overrides)
        run.err = slm("convert", source, tmp_path / f"out{ending}", *options, status=status).err
        return source, tmp_path / f"out{ending}"

    return run


@pytest.fixture
def chatty(request):
    """A vocabulary with a chat template."""
    name = request.param
    tokenizer = load_tokenizer(name) if name == "bytes" else request.getfixturevalue(name)
    return tokenizer.with_settings(chat_template=default_template(tokenizer))


def llama(path):
    """With a float32 cache and no flash attention, which is as exact as llama.cpp gets."""
    llama_cpp = pytest.importorskip("llama_cpp")
    options = {
        "n_ctx": 48,
        "type_k": 0,
        "type_v": 0,
        "flash_attn": False,
        "n_threads": 1,
        "n_threads_batch": 1,
    }
    return llama_cpp.Llama(str(path), logits_all=True, verbose=False, **options)


def llama_logits(path, ids=IDS):
    model = llama(path)
    model.eval(ids)
    return np.array(model.scores[: len(ids)])


@pytest.mark.parametrize(("name", "overrides"), MODELS, ids=str)
def test_logits_match_transformers_cached_and_uncached(export, name, overrides):
    source, folder = export("", name, **overrides)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    expected = stock_logits(model)
    np.testing.assert_allclose(our_logits(source), expected, atol=1e-4, rtol=0)
    np.testing.assert_allclose(our_logits(folder), expected, atol=1e-4, rtol=0)

    checkpoint = open_checkpoint(source)
    backend = TorchBackend(Transformer.from_weights(checkpoint.config, checkpoint.weights))
    backend.reserve(1, len(IDS))
    spans = [Span(0, 0, IDS[:8], 8), *(Span(0, at, IDS[at : at + 1]) for at in range(8, len(IDS)))]
    cached = np.concatenate([backend.forward([span]).copy() for span in spans])
    np.testing.assert_allclose(cached, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("name", "overrides"), MODELS, ids=str)
def test_logits_match_llama_cpp(export, name, overrides):
    source, path = export(".gguf", name, **overrides)
    tolerance = 1e-2 if name in ("gpt2", "minigpt") else 1e-4  # its GELU is a float16 table
    np.testing.assert_allclose(llama_logits(path), our_logits(source), atol=tolerance, rtol=0)
    assert ("erf" in export.err) == (name == "minigpt")


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp16", 0.02), ("bf16", 0.1), ("q8_0", 0.2)])
def test_gguf_types(export, dtype, tolerance):
    source, path = export(".gguf", "cyberslm", None, "--dtype", dtype, ffn_dim=72)
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    assert (types["token_embd.weight"], types["output_norm.weight"]) == (
        dtype.upper().replace("FP", "F"),
        "F32",
    )
    assert ("ffn_down" in export.err) == (dtype == "q8_0")
    np.testing.assert_allclose(llama_logits(path), our_logits(source), atol=tolerance, rtol=0)


def test_q8_0_is_within_half_a_step_of_each_weight(export):
    source, path = export(".gguf", "cyberslm", None, "--dtype", "q8_0")
    weights = open_checkpoint(source).weights["blocks.1.attn.out.weight"]
    (tensor,) = (each for each in gguf.GGUFReader(path).tensors if each.name == "blk.1.attn_output.weight")
    error = np.abs(gguf.dequantize(tensor.data, tensor.tensor_type) - weights)
    assert tensor.tensor_type.name == "Q8_0" and 0 < error.max() < 0.6 * np.abs(weights).max() / 127


@pytest.mark.parametrize("chatty", [*VOCABULARIES, "metaspace"], indirect=True)
def test_transformers_gives_our_ids_and_chat_prompt(export, chatty):
    _, folder = export("", "cyberslm", chatty, n_embd=16, n_layer=1)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    start = [] if chatty.bos_id is None else [chatty.bos_id]
    for text in TEXTS:
        assert theirs(text).input_ids == start + chatty.encode(text)
        if chatty.kind != "hf":
            assert theirs.decode(chatty.encode(text)) == chatty.decode(chatty.encode(text))
    prompt = ChatTemplate(chatty).prompt_ids(Chat(CHAT))
    assert theirs.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False) == prompt
    assert "control token" in export.err

    reopened = open_checkpoint(folder).tokenizer
    assert (reopened.bos_id, reopened.stop_ids) == (chatty.bos_id, chatty.stop_ids)
    assert ChatTemplate(reopened).prompt_ids(Chat(CHAT)) == prompt


@pytest.mark.parametrize("through_folder", [False, True])
@pytest.mark.parametrize("chatty", VOCABULARIES, indirect=True)
def test_llama_cpp_gives_our_ids_and_chat_prompt(slm, export, tmp_path, chatty, through_folder):
    _, path = export("" if through_folder else ".gguf", "cyberslm", chatty, n_embd=16, n_layer=1)
    if through_folder:
        export.err = slm("convert", path, path := tmp_path / "second.gguf").err
    model = llama(path)
    normalises = chatty.encode("²") == chatty.encode("2")
    assert ("NFKC" in export.err) == normalises
    start = [] if chatty.bos_id is None else [chatty.bos_id]
    for text in TEXTS:
        given = unicodedata.normalize("NFKC", text) if normalises else text
        assert model.tokenize(given.encode()) == start + chatty.encode(text)
    assert model.token_eos() == chatty.eos_id

    from llama_cpp.llama_chat_format import Jinja2ChatFormatter

    eos, bos = (
        model.detokenize([token], special=True).decode() for token in (model.token_eos(), model.token_bos())
    )
    text = Jinja2ChatFormatter(model.metadata["tokenizer.chat_template"], eos, bos)(messages=CHAT).prompt
    ids = model.tokenize(text.encode(), add_bos=False, special=True)
    assert ids == ChatTemplate(chatty).prompt_ids(Chat(CHAT))


@pytest.mark.parametrize("tokenizer", [word_tokenizer(["猫", "b", "bc"]), Chars.of("\n abc猫")], ids=str)
def test_listed_vocabularies(export, tokenizer):
    text = "bc 猫 b"
    ids = tokenizer.encode(text)
    folder = export("", "minigpt", tokenizer)[1]
    assert open_checkpoint(folder).tokenizer.decode(ids) == text
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    assert (theirs(text).input_ids, theirs.decode(ids)) == (ids, text)
    source, path = export(".gguf", "minigpt", tokenizer)
    assert "llama.cpp" in export.err
    if tokenizer.kind == "chars":
        assert llama(path).tokenize(text.encode()) == ids
        np.testing.assert_allclose(llama_logits(path, ids), our_logits(source, ids), atol=1e-2)


def test_padding_rows_are_never_sampled(export):
    source, folder = export("", "gpt2", vocab_size=320)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.manual_seed(0)
    drawn = model.generate(torch.tensor([[1]] * 8), do_sample=True, top_k=0, max_new_tokens=10)
    assert drawn.max() < 257
    logits = llama_logits(export(".gguf", "gpt2", vocab_size=320)[1])
    np.testing.assert_allclose(logits, our_logits(source)[:, :257], atol=1e-2)


def test_the_config_suits_transformers_4_and_5(export):
    config = json.loads((export("")[1] / "config.json").read_text())
    assert config["rope_theta"] == config["rope_parameters"]["rope_theta"] == 100_000
    assert config["rope_scaling"] is None


@pytest.mark.parametrize("ending", ["", ".gguf"])
@pytest.mark.parametrize(("name", "overrides"), [("smolgpt", {"qk_norm": False}), ("gpt2", {"n_kv_head": 2})])
def test_another_function_is_never_written(export, ending, name, overrides):
    _, path = export(ending, name, status=1, **overrides)
    assert "without changing what it computes" in export.err and not path.exists()


def default_sentencepiece(model_type):
    sentencepiece.SentencePieceTrainer.Train(
        sentence_iterator=iter(LINES[:600]), model_writer=(model := io.BytesIO()), model_type=model_type,
        vocab_size=300, minloglevel=2,
    )  # fmt: skip
    return sentencepiece_tokenizer(model.getvalue())


def test_another_tokenisation_is_never_written(export):
    _, path = export("", "smolgpt", default_sentencepiece("unigram"), status=1)
    assert "unigram" in export.err and not path.exists()
    squeezes_spaces = default_sentencepiece("bpe")
    _, path = export(".gguf", "smolgpt", squeezes_spaces, status=1)
    assert "differently" in export.err and not path.exists()
    theirs = transformers.AutoTokenizer.from_pretrained(export("", "smolgpt", squeezes_spaces)[1])
    assert theirs(TEXTS[0]).input_ids == squeezes_spaces.encode(TEXTS[0])


def test_a_model_s_own_pad_token_is_kept(export, tmp_path, byte_level, trained):
    (tmp_path / "tokenizer.json").write_bytes(byte_level.data)
    (tmp_path / "tokenizer_config.json").write_text('{"pad_token": "<pad>", "unk_token": "<|turn|>"}')
    for tokenizer, pad_id in ((load_tokenizer(tmp_path / "tokenizer.json"), byte_level.size), (trained, 0)):
        folder = export("", "cyberslm", tokenizer, "--force", n_embd=16, n_layer=1)[1]
        theirs = transformers.AutoTokenizer.from_pretrained(folder)
        assert (theirs.pad_token, theirs.pad_token_id) == ("<pad>", pad_id) and theirs.eos_token_id != pad_id
        assert theirs.unk_token == tokenizer.special_tokens.get("unk_token")
        assert transformers.GenerationConfig.from_pretrained(folder).pad_token_id == pad_id
        path = export(".gguf", "cyberslm", tokenizer, "--force", n_embd=16, n_layer=1)[1]
        assert gguf.GGUFReader(path).fields["tokenizer.ggml.padding_token_id"].contents() == pad_id


def llama_cpp_ids(path, text):
    program = shutil.which("llama-tokenize") or pytest.skip("needs llama.cpp's llama-tokenize")
    command = [program, "-m", path, "--ids", "--no-bos", "--no-escape", "--log-disable", "--stdin"]
    return json.loads(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)


@pytest.mark.parametrize("resaved", [False, True], ids=["tokenizer.model", "tokenizer.json"])
def test_llama_s_tokenizer_gives_the_same_ids_in_llama_cpp_or_is_refused(export, tmp_path, llama2, resaved):
    def tokenizer(legacy, template=ZEPHYR):
        folder = llama_folder(tmp_path / "llama", llama2, legacy=legacy, chat_template=template)
        if resaved:
            shutil.rmtree(tmp_path / "resaved", ignore_errors=True)
            transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder := tmp_path / "resaved")
        return load_tokenizer(folder)

    _, path = export(".gguf", "cyberslm", tokenizer(legacy=False), status=1, n_embd=16, n_layer=1)
    assert "not after a control token" in export.err and not path.exists()
    assert "--to ollama" in export.err

    # Without a template there is no text after a control token, and Mistral's has the space itself.
    for template in (None, MISTRAL):
        ours = tokenizer(legacy=False, template=template)
        export(".gguf", "cyberslm", ours, "--force", n_embd=16, n_layer=1)
        theirs = open_checkpoint(path).tokenizer
        assert [theirs.encode(text) for text in TEXTS[:2]] == [ours.encode(text) for text in TEXTS[:2]]
    assert ChatTemplate(theirs).prompt_ids(Chat(CHAT)) == ChatTemplate(ours).prompt_ids(Chat(CHAT))
    if shutil.which("llama-tokenize"):
        text = ChatTemplate(theirs).render(CHAT, {}, add_generation_prompt=True)
        assert llama_cpp_ids(path, text) == ChatTemplate(ours).prompt_ids(Chat(CHAT))

    legacy = tokenizer(legacy=True)
    export(".gguf", "cyberslm", legacy, "--force", n_embd=16, n_layer=1)
    assert "start token before conversations" in export.err
    text = "".join(f"<|{turn['role']}|>\n{turn['content']}</s>\n" for turn in CHAT) + "<|assistant|>\n"
    assert llama_cpp_ids(path, text) == ChatTemplate(legacy).prompt_ids(Chat(CHAT))


def test_the_tokens_added_to_a_sentencepiece_model_are_exported(export, tmp_path, llama2):
    added = {
        "1000": {"content": "<|im_end|>", "special": True},
        "1001": {"content": "<tool>", "special": False},
    }
    folder = llama_folder(tmp_path / "llama", llama2, legacy=True, added_tokens_decoder=added)
    tokenizer = load_tokenizer(folder)
    ids = [*tokenizer.encode("if<tool>else"), 1000]
    assert 1001 in ids
    theirs = transformers.AutoTokenizer.from_pretrained(export("", "cyberslm", tokenizer, n_embd=16)[1])
    assert theirs("if<tool>else<|im_end|>").input_ids == [1, *ids]
    assert (
        llama_cpp_ids(export(".gguf", "cyberslm", tokenizer, n_embd=16)[1], "if<tool>else<|im_end|>") == ids
    )
