"""Opening GGUF files. Those tests that need llama.cpp's programs or llama-cpp-python are skipped without."""

import json
import random
import shutil
import subprocess
import tracemalloc

import gguf
import numpy as np
import pytest
import transformers
from gguf import GGMLQuantizationType as Type
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from slm_cli.arch.tensors import count_parameters
from slm_cli.checkpoint.containers.arrays import to_fp16
from slm_cli.checkpoint.containers.gguf import read_gguf
from slm_cli.checkpoint.convert import convert
from slm_cli.checkpoint.export.gguf_vocabulary import add_vocabulary, gguf_vocabulary
from slm_cli.checkpoint.open import open_checkpoint, open_tokenizer
from slm_cli.errors import SlmError
from slm_cli.text.chat import Chat, ChatTemplate
from slm_cli.text.simple import Chars
from slm_cli.text.vocabularies import load_tokenizer, word_tokenizer
from tests.checkpoint.foreign import IDS, native_file, our_logits, stock, stock_logits
from tests.checkpoint.test_exports import CHAT, llama, llama_logits
from tests.checkpoint.test_fuzz import ROUNDS, mutated, replace_file, survives
from tests.models import FAMILY_BLOCKS
from tests.text.families import CHATML, gemma_like, llama3_like, pythia_like, qwen_like

PIECES = [
    " ",
    "  ",
    " " * 9,
    "\n",
    "\n" * 5,
    "\t",
    "\r\n",
    "Hello",
    " self",
    "'s",
    "12345",
    "é",
    "你好",
    "🙂",
    "<b>",
]
TEXT = st.lists(st.sampled_from([*PIECES, "<think>"])).map("".join)
FAMILY_TOKENIZERS = {"gemma": gemma_like, "llama3": llama3_like, "pythia": pythia_like, "qwen": qwen_like}


def program(name):
    return shutil.which(name) or pytest.skip(f"needs llama.cpp's {name}")


def exported(folder, name="cyberslm", tokenizer=None, **overrides):
    source = native_file(folder / "source.safetensors", name, tokenizer, **overrides)
    convert(str(source), folder / "model.gguf", force=True)
    return folder / "model.gguf"


def rewritten(source, path, metadata=None, kind=None, tensors=None, **options):
    """Through the package's own reader and writer. None removes an entry or a tensor."""
    reader = gguf.GGUFReader(source)
    entries = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    entries |= metadata or {}
    writer = gguf.GGUFWriter(path, entries.pop("general.architecture"), **options)
    for key, value in entries.items():
        if value is not None:
            is_count = type(value) is int
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            )
    for name, array in ({tensor.name: tensor.data for tensor in reader.tensors} | (tensors or {})).items():
        if array is not None and kind and array.ndim == 2:
            writer.add_tensor(name, gguf.quantize(array, kind), raw_dtype=kind)
        elif array is not None:
            writer.add_tensor(name, np.array(array))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    tokenizer = load_tokenizer("bytes").with_settings(chat_template=CHATML)
    return exported(
        tmp_path_factory.mktemp("plain"), tokenizer=tokenizer, n_kv_head=2, ffn_dim=96, block_size=128
    )


@pytest.mark.parametrize("name", ["smolgpt", "cyberslm", "gpt2", *FAMILY_BLOCKS])
def test_our_exports_open_as_the_model_that_they_were_made_from(tmp_path, name):
    path, source = exported(tmp_path, name), tmp_path / "source.safetensors"
    config = open_checkpoint(path).config
    assert count_parameters(config) == count_parameters(open_checkpoint(source).config)
    ids = IDS[: config.block_size]
    np.testing.assert_allclose(our_logits(path, ids), our_logits(source, ids), atol=1e-4)


def test_the_header_reads_as_the_package_reads_it(plain, tmp_path):
    extra = {"general.tags": ["é", ""], "x.grid": [[1, 2], [3]], "x.flags": [True], "general.alignment": 32}
    path = rewritten(plain, tmp_path / "more.gguf", extra)
    raw, reader = read_gguf(path), gguf.GGUFReader(path)
    theirs = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    assert raw.entries == theirs | extra
    assert all(np.array_equal(raw.tensors[tensor.name], tensor.data) for tensor in reader.tensors)


@pytest.mark.parametrize("kind", [Type.Q8_0, Type.Q4_1, Type.Q5_0, Type.BF16], ids=lambda kind: kind.name)
def test_quantised_weights_are_the_package_s_values(plain, tmp_path, kind):
    path = rewritten(plain, tmp_path / "small.gguf", kind=kind)
    expanded = {
        tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type)
        for tensor in gguf.GGUFReader(path).tensors
    }
    expected = open_checkpoint(rewritten(plain, tmp_path / "expanded.gguf", tensors=expanded)).weights
    for name, array in open_checkpoint(path).weights.items():
        np.testing.assert_allclose(array.astype(np.float32), expected[name], rtol=2**-11, atol=2**-25)


@given(
    arrays(
        np.float32, 9, elements=st.floats(-65504, 65504, width=32) | st.floats(-(2**-13), 2**-13, width=32)
    )
)
def test_rounding_to_fp16_is_as_close_as_numpy_s(values):
    to_fp16(values.copy(), out := np.empty(9, np.float16))
    errors = [np.abs(rounded.astype(float) - values) for rounded in (out, values.astype(np.float16))]
    assert (errors[0] <= errors[1] + 2**-36).all() and (np.signbit(out) == np.signbit(values)).all()


def test_every_command_takes_a_quantised_file(slm, plain, tmp_path):
    path = rewritten(plain, tmp_path / "small.gguf", {"general.sampling.temp": 0.0}, Type.Q4_0)
    (corpus := tmp_path / "corpus.txt").write_text(" ".join(str(number**2) for number in range(1500)))
    report = json.loads(slm("inspect-ckpt", path, "--verify", "--tensors", "--json").out)
    assert report["dtypes"] == {"Q4_0": 15, "float32": 5} and not report["problems"]
    assert json.loads(slm("count-params", path, "--json").out)["total"] == report["parameters"]

    slm("convert", path, copy := tmp_path / "copy.safetensors")
    for command in (
        ("generate", "--prompt=a", "--max-new-tokens=8"),
        ("chat", "--prompt=a", "--max-new-tokens=8"),
    ):
        assert slm(*command, "--ckpt", path).out == slm(*command, "--ckpt", copy, "--temperature=0").out
    losses = [
        json.loads(slm("eval", "--ckpt", each, "--data", corpus, "--json").out)["loss"]
        for each in (path, copy)
    ]
    assert losses[0] == losses[1]

    slm("convert", path, tmp_path / "folder")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "folder")
    np.testing.assert_allclose(stock_logits(model), our_logits(path), atol=1e-4)
    slm("convert", copy, tmp_path / "again.gguf")
    assert read_gguf(tmp_path / "again.gguf").entries["general.sampling.temp"] == 0

    run = tmp_path / "run"
    slm("train", "tiny", "--init-from", path, "--data", corpus, "--out", run, "--set=train.steps=3")
    assert open_checkpoint(run).tokenizer.chat_template == CHATML
    assert 0 < np.abs(our_logits(run / "latest.safetensors") - our_logits(path)).mean() < 0.3
    assert "would be lost" in slm("convert", path, path, "--force", status=1).err


def test_a_split_file_opens_from_any_part_or_its_folder(plain, tmp_path):
    rewritten(plain, tmp_path / "model.gguf", split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    for path in (first, third, tmp_path):
        np.testing.assert_array_equal(our_logits(path), our_logits(plain))
    second.rename(tmp_path / "renamed.gguf")
    with pytest.raises(SlmError, match=f"{second.name} is missing"):
        open_checkpoint(first)
    with pytest.raises(SlmError, match="found by their names"):
        open_checkpoint(tmp_path / "renamed.gguf")
    shutil.copy(third, second)
    with pytest.raises(SlmError, match="not part 2 of 3"):
        open_checkpoint(first)


@pytest.mark.parametrize(
    ("metadata", "named"),
    [
        ({"general.architecture": "phi3"}, "architecture 'phi3'"),
        ({"general.type": "adapter"}, "'adapter'"),
        ({"llama.expert_count": 8}, "llama.expert_count"),
        ({"llama.attention.causal": False}, "attention.causal"),
        ({"llama.attention.scale": 0.5}, "attention.scale"),
        ({"llama.rope.scaling.type": "longrope"}, "longrope"),
        ({"llama.feed_forward_length": [96, 64]}, "feed_forward_length"),
        ({"llama.block_count": None}, "block_count"),
        ({"llama.block_count": 1}, "unexpected: blk.1"),
        ({"tokenizer.ggml.model": "t5"}, "'t5'.*--tokenizer"),
        ({"tokenizer.ggml.pre": "falcon"}, "'falcon'.*--tokenizer"),
        ({"tokenizer.ggml.pre": None}, "no pre-tokenizer.*--tokenizer"),
        ({"tokenizer.ggml.normalizer.lowercase": True}, "lowercase.*--tokenizer"),
        ({"tokenizer.ggml.merges": ["a b"]}, "damaged.*does not load"),
        ({"tokenizer.ggml.tokens": ["a"] * 257}, "damaged.*twice"),
        ({"tokenizer.ggml.token_type": [1]}, "damaged.*types"),
        ({"tokenizer.chat_template": 3}, "damaged.*chat_template"),
    ],
    ids=str,
)
def test_metadata_that_slm_cannot_follow_is_refused_by_name(plain, tmp_path, metadata, named):
    path = rewritten(plain, tmp_path / "odd.gguf", metadata)
    with pytest.raises(SlmError, match=f"odd.gguf.*{named}"):
        _ = open_checkpoint(path).tokenizer
    if "--tokenizer" in named:
        assert open_checkpoint(path, tokenizer="bytes").tokenizer.kind == "bytes"


def test_files_that_cannot_be_read_say_why(plain, tmp_path):
    path, data = tmp_path / "bad.gguf", rewritten(plain, tmp_path / "q8.gguf", kind=Type.Q8_0).read_bytes()
    type_at = data.index(b"token_embd.weight") + len("token_embd.weight") + 4 + 2 * 8
    scale_at = gguf.GGUFReader(tmp_path / "q8.gguf").tensors[0].data_offset
    for content, named in (
        (data[:-100], "truncated"),
        (data[:300], "truncated"),
        (data[:4] + b"\1" + data[5:], "version 1"),
        (data[:4] + b"\0\0\0\3" + data[8:], "big-endian"),
        (data[:type_at] + b"\xc8" + data[type_at + 1 :], "type number 200"),
        (data[:type_at] + bytes([Type.Q8_K]) + data[type_at + 1 :], "Q8_K.*cannot dequantise"),
        (data[:type_at] + bytes([Type.Q4_0]) + data[type_at + 1 :], "wrong size or place"),
        (data[:scale_at] + b"\xff\x7f" + data[scale_at + 2 :], "token_embd.weight holds NaN"),
        (b"tjgg" + data[4:], "before GGUF"),
    ):
        path.unlink(missing_ok=True)
        path.write_bytes(content)
        with pytest.raises(SlmError, match=f"bad.gguf.*{named}"):
            dict(open_checkpoint(path).weights)


def test_damaged_headers_end_in_a_result_or_one_error(tmp_path):
    rng = random.Random(0)
    for name, tokenizer in (("gemma3", Chars.of("ab")), ("cyberslm", None)):
        sizes = {"n_embd": 32, "n_head": 2, "ffn_dim": 32}
        path = rewritten(exported(tmp_path, name, tokenizer, **sizes), tmp_path / "q.gguf", kind=Type.Q8_0)
        data, header_size = path.read_bytes(), gguf.GGUFReader(path).data_offset
        tracemalloc.start()
        for _ in range(ROUNDS):
            replace_file(path, mutated(data, rng, header_size))
            survives(path)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 50e6


@pytest.fixture(params=[*FAMILY_TOKENIZERS, "trained", "llama2", "metaspace", "byte_level"])
def both_ways(request, tmp_path):
    """A tokenizer, and the path of a GGUF file that holds it."""
    make = FAMILY_TOKENIZERS.get(request.param)
    tokenizer = make() if make else request.getfixturevalue(request.param)
    return tokenizer, exported(tmp_path, tokenizer=tokenizer, n_embd=16, n_layer=1)


def test_a_tokenizer_comes_back_from_gguf_and_goes_on_to_transformers(slm, both_ways, tmp_path):
    ours, path = both_ways
    slm("convert", path, tmp_path / "own.safetensors")
    slm("convert", path, tmp_path / "folder")
    reopened = open_checkpoint(tmp_path / "own.safetensors").tokenizer
    in_transformers = transformers.AutoTokenizer.from_pretrained(tmp_path / "folder")
    assert (reopened.size, reopened.bos_id, reopened.stop_ids) == (ours.size, ours.bos_id, ours.stop_ids)
    if ours.chat_template:
        assert ChatTemplate(reopened).prompt_ids(Chat(CHAT)) == ChatTemplate(ours).prompt_ids(Chat(CHAT))

    @given(TEXT.map("x".__add__))
    def check(text):
        ids = ours.encode(text)
        assert reopened.encode(text) == in_transformers.encode(text, add_special_tokens=False) == ids
        assert reopened.decode(ids) == ours.decode(ids) == text

    check()


def test_llama_cpp_reads_the_same_ids_and_text_from_a_file(both_ways):
    model, ours = llama(both_ways[1]), open_tokenizer(both_ways[1])

    @given(st.lists(TEXT, max_size=2).map("▁".join))
    def check(text):
        assert model.tokenize(text.encode()) == [*ours.document_start, *ours.encode(text)]
        assert model.detokenize(ours.encode(text)).decode().endswith(ours.decode(ours.encode(text)))

    check()


def test_listed_vocabularies_come_back_or_are_asked_for(tmp_path):
    characters = Chars.of("\n ab猫")
    assert (
        open_checkpoint(exported(tmp_path, "gpt2", characters)).tokenizer.describe() == characters.describe()
    )
    with pytest.raises(SlmError, match="holds no tokenizer"):
        _ = open_checkpoint(exported(tmp_path, "gpt2", word_tokenizer(["a", "b"]))).tokenizer


def vocabulary_file(path, vocabulary):
    writer = gguf.GGUFWriter(path, "llama")
    add_vocabulary(writer, vocabulary)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def test_what_llama_cpp_s_converter_leaves_unsaid_is_read_as_llama_cpp_reads_it(tmp_path, caplog):
    unsaid = dict.fromkeys(("eos_token_ids", "eot_token_id", "add_bos_token"))
    ours = llama3_like()
    vocabulary = gguf_vocabulary(ours) | unsaid
    vocabulary["tokens"] += [f"[PAD{ours.size}]", f"[PAD{ours.size + 1}]"]
    vocabulary["token_type"] += [gguf.TokenType.USER_DEFINED.value, gguf.TokenType.UNUSED.value]
    theirs = open_tokenizer(vocabulary_file(tmp_path / "llama3.gguf", vocabulary))
    assert (theirs.size, theirs.bos_id, theirs.stop_ids) == (ours.size, ours.bos_id, ours.stop_ids)
    assert len(theirs.encode("Hello")) == 1

    # Gemma's runs of spaces are user-defined tokens with real spaces, and its <unk> is a control token.
    ours = gemma_like()
    vocabulary = gguf_vocabulary(ours) | unsaid
    for name in ("▁▁", "▁▁▁", "▁▁▁▁", "<end_of_turn>", "<unk>"):
        token = ours.token_id(name)
        vocabulary["tokens"][token] = name.replace("▁", " ")
        vocabulary["token_type"][token] = 3 if name == "<unk>" else 4
    theirs = open_tokenizer(vocabulary_file(tmp_path / "gemma.gguf", vocabulary))
    assert (theirs.bos_id, theirs.stop_ids) == (ours.bos_id, ours.stop_ids)
    assert theirs.encode("if      self:\n\n  a") == ours.encode("if      self:\n\n  a")

    assert "no scores" not in caplog.text
    open_tokenizer(vocabulary_file(tmp_path / "flat.gguf", vocabulary | {"scores": [-1000.0] * ours.size}))
    assert "no scores" in caplog.text


@pytest.mark.parametrize(
    ("model_type", "quantisation"),
    [
        ("llama", "Q2_K"),
        ("mistral", "Q3_K_M"),
        ("qwen2", "Q4_K_M"),
        ("qwen3", "Q5_K_M"),
        ("gemma3_text", "Q6_K"),
        ("gpt_neox", "IQ4_XS"),
        ("gpt2", "IQ4_NL"),
    ],
)
def test_files_from_llama_quantize_give_the_logits_of_llama_cpp(slm, tmp_path, model_type, quantisation):
    def quantize(source, kind):
        path = tmp_path / f"{kind}.gguf"
        subprocess.run(
            [quantizer, "--allow-requantize", source, path, kind, "1"], check=True, capture_output=True
        )
        return path

    quantizer, splitter = program("llama-quantize"), program("llama-gguf-split")
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 32}  # K-quants need rows of 256
    model = stock(model_type, **({"n_embd": 256} if model_type == "gpt2" else sizes))
    for parameter in model.parameters():
        parameter.data /= 3 if parameter.ndim == 2 else 1
    model.save_pretrained(tmp_path / "folder")
    slm("convert", tmp_path / "folder", tmp_path / "full.gguf", "--tokenizer", "bytes")
    small = quantize(tmp_path / "full.gguf", quantisation)
    subprocess.run(
        [splitter, "--split-max-tensors", "9", small, tmp_path / "part"], check=True, capture_output=True
    )
    logits = our_logits(next(tmp_path.glob("part-00001-*")))
    # llama.cpp rounds the activations too, unless its weights are first expanded again.
    np.testing.assert_allclose(logits, llama_logits(quantize(small, "F32")), atol=1e-2)
    np.testing.assert_allclose(logits, llama_logits(small), atol=0.4)
