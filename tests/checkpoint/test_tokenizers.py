"""Which tokenizer a checkpoint gets, and what `--tokenizer` may name."""

import json

import pytest
import tokenizers
import torch

from slm_cli.checkpoint.open import open_checkpoint, open_tokenizer
from slm_cli.errors import SlmError
from slm_cli.text.vocabularies import load_tokenizer
from tests.checkpoint.foreign import foreign, native_file, saved, stock
from tests.runs import column
from tests.text.conftest import LINES, ZEPHYR, llama_folder


@pytest.fixture
def model(tmp_path, llama2):
    added = {"1000": {"content": "<|end|>", "special": True}}
    folder = llama_folder(tmp_path / "hf", llama2, added_tokens_decoder=added, chat_template=ZEPHYR)
    stock("llama", vocab_size=1024, eos_token_id=[2, 1000]).save_pretrained(folder)
    return folder


def test_every_way_to_name_a_model_s_tokenizer_gives_the_same(slm, tmp_path, model):
    own = open_checkpoint(model).tokenizer
    assert (own.bos_id, own.stop_ids, own.chat_template) == (1, (2, 1000), ZEPHYR)
    (run := tmp_path / "run").mkdir()
    slm("convert", model, run / "best.safetensors")
    slm("convert", model, tmp_path / "model.pt")
    for name in (model, model / "tokenizer.model", run, run / "best.safetensors", tmp_path / "model.pt"):
        assert open_tokenizer(name).describe() == own.describe()
        assert open_checkpoint(model, tokenizer=str(name)).tokenizer.describe() == own.describe()


def test_prepare_and_train_agree_on_a_model_s_tokenizer(slm, tmp_path, model):
    (text := tmp_path / "text.txt").write_text("\n".join(LINES[:300]))
    slm("prepare", text, "--tokenizer", model, "--out", tmp_path / "prepared")
    own = open_checkpoint(model).tokenizer.describe()
    assert json.loads((tmp_path / "prepared/slm-data.json").read_text())["tokenizer"] == own
    wrong = ("--init-from", model, "--tokenizer", "bytes", "--data", text, "--out", tmp_path / "run")
    assert "its own tokenizer" in slm("train", "tiny", *wrong, status=1).err


def test_another_tokenizer_is_refused_for_a_model_that_has_its_own(tmp_path, model, cyberslm):
    (other := tmp_path / "other.model").write_bytes(cyberslm.data)  # of the very same size
    for name in (str(other), "bytes"):
        with pytest.raises(SlmError, match=r"its own tokenizer.*Leave out --tokenizer"):
            _ = open_checkpoint(model, tokenizer=name).tokenizer


def test_a_copy_of_the_vocabulary_alone_keeps_the_model_s_settings(tmp_path, model, llama2):
    (copy := tmp_path / "copy.model").write_bytes(llama2.data)
    own = open_checkpoint(model).tokenizer
    assert open_checkpoint(model, tokenizer=str(copy)).tokenizer.describe() == own.describe()


def test_the_same_vocabulary_with_another_template_is_taken(tmp_path, model, llama2):
    instruct = llama_folder(tmp_path / "instruct", llama2, chat_template="other")
    assert open_checkpoint(model, tokenizer=str(instruct)).tokenizer.chat_template == "other"


def test_a_model_that_lost_its_tokenizer_takes_the_one_given(tmp_path, model, llama2):
    (model / "tokenizer.model").write_bytes(b"")
    (copy := tmp_path / "copy.model").write_bytes(llama2.data)
    tokenizer = open_checkpoint(model, tokenizer=str(copy)).tokenizer
    assert (tokenizer.digest, tokenizer.bos_id) == (llama2.digest, 1)


def test_a_far_smaller_tokenizer_is_refused_or_remarked_on(tmp_path, caplog):
    stock("llama", vocab_size=2000).save_pretrained(folder := tmp_path / "checkpoint-5")
    assert open_checkpoint(folder, tokenizer="bytes").tokenizer.size == 257 and "only part" in caplog.text
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(2000)}, unk_token="w0")
    tokenizers.Tokenizer(words).save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(SlmError, match="its own tokenizer"):
        _ = open_checkpoint(folder, tokenizer="bytes").tokenizer


def test_a_folder_with_no_tokenizer(tmp_path):
    with pytest.raises(SlmError, match="holds no tokenizer"):
        open_tokenizer(tmp_path)
    native_file(tmp_path / "latest.safetensors")
    assert open_tokenizer(tmp_path).describe() == load_tokenizer("bytes").describe()


@pytest.mark.parametrize("family", ["llama2c", "transformers"])
def test_eval_train_and_generate_frame_documents_as_the_model_s_own_code(slm, tmp_path, llama2, family):
    reference = stock("llama", vocab_size=1000)
    folder = tmp_path / "model"
    if family == "llama2c":
        entries, _, _ = foreign("llama2c")
        state = entries["model"]
        for name in ("tok_embeddings.weight", "output.weight"):
            state[name] = state[name].repeat(4, 1)[:1000]
        reference.load_state_dict(
            {
                name: tensor.repeat(4, 1)[:1000] if "embed" in name or "lm_head" in name else tensor
                for name, tensor in stock("llama").state_dict().items()
            }
        )
        ckpt = saved(folder / "ckpt.pt", entries)
        (folder / "tokenizer.model").write_bytes(llama2.data)
    else:
        reference.save_pretrained(ckpt := llama_folder(folder, llama2))
    texts = ["the first argument", "import os", "a parser"]
    first, *others = ([1, *llama2.processor.encode(text)] for text in texts)
    end = [] if family == "llama2c" else [2]
    ids = torch.tensor([first + [token for document in others for token in end + document]])
    expected = reference(ids, labels=ids).loss.item()

    (rows := tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    on_cpu = (f"--ckpt={ckpt}", "--device=cpu", "--backend=torch", "--json")
    assert json.loads(slm("eval", *on_cpu, "--data", rows).out)["loss"] == pytest.approx(expected, abs=1e-4)
    written = json.loads(slm("generate", *on_cpu, "--prompt", texts[0], "--max-new-tokens=1").out)
    assert written["prompt_ids"] == first
    (book := tmp_path / "book.txt").write_text("\n".join(LINES[:100]))
    settings = (f"--set=data.val_source={rows}", "--set=train.steps=1", "--set=train.precision=fp32")
    slm("train", "tiny", "--init-from", ckpt, "--data", book, "--out", tmp_path / "run", *settings)
    assert column(tmp_path / "run", "val_loss")[0] == pytest.approx(expected, abs=1e-4)
