"""Tokenizers in the folders that transformers saves, against AutoTokenizer."""

import json
import logging

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from slm_cli.errors import SlmError
from slm_cli.text.chat import Chat, ChatTemplate
from slm_cli.text.vocabularies import hf_tokenizer, load_tokenizer, restore_tokenizer
from tests.text.conftest import LINES, ZEPHYR, hub_file, llama_folder
from tests.text.families import gemma_like

CHAT = [
    {"role": "user", "content": "Add 12345 to it's <tool>sum"},
    {"role": "assistant", "content": "def f(x):\n\n  pass"},
    {"role": "user", "content": "naïve?"},
]
CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write(folder, **files):
    for name, value in files.items():
        (folder / f"{name}.json").write_text(json.dumps(value))


def assert_as_in_transformers(folder):
    theirs, loaded = AutoTokenizer.from_pretrained(folder), load_tokenizer(folder)
    restored = restore_tokenizer(json.loads(json.dumps(loaded.describe())), loaded.data)
    for ours in (loaded, restored):
        assert (ours.size, ours.eos_id) == (len(theirs), theirs.eos_token_id)
        for text in [turn["content"] for turn in CHAT]:
            assert [*ours.document_start, *ours.encode(text)] == theirs(text).input_ids
        prompt = theirs.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
        assert ChatTemplate(ours).prompt_ids(Chat(CHAT)) == prompt
    return loaded


def chatml_files(first_id, older):
    """Two control tokens and an ordinary one, in the files of transformers 4.34 or of before."""
    names = ["<|im_start|>", "<|im_end|>", "<tool>"]
    config = {"eos_token": "<|im_end|>", "chat_template": CHATML}
    if older:
        special = {"eos_token": config.pop("eos_token"), "additional_special_tokens": names[:1]}
        added = {name: token for token, name in enumerate(names, first_id)}
        return config, {"special_tokens_map": special, "added_tokens": added}
    config["added_tokens_decoder"] = {
        token: {"content": name, "special": name != "<tool>", "normalized": False}
        for token, name in enumerate(names, first_id)
    }
    return config, {}


@pytest.mark.parametrize("older", [False, True])
@pytest.mark.parametrize("options", [{}, {"legacy": True}, {"add_prefix_space": False}], ids=str)
def test_a_sentencepiece_folder_keeps_added_tokens_end_token_and_template(tmp_path, llama2, older, options):
    config, others = chatml_files(llama2.size, older)
    llama_folder(tmp_path, llama2, **{"eos_token": None} | config | options)
    write(tmp_path, **others)
    tokenizer = assert_as_in_transformers(tmp_path)
    assert (tokenizer.bos_id, tokenizer.stop_ids, tokenizer.digest) == (1, (1001,), llama2.digest)
    assert 1001 not in tokenizer.encode("<|im_end|>")
    assert load_tokenizer(tmp_path / "tokenizer.model").describe() == tokenizer.describe()


@pytest.mark.parametrize("older", [False, True])
@pytest.mark.parametrize("tokenizer_class", ["GPT2Tokenizer", "Qwen2Tokenizer"])
def test_vocab_and_merges_keep_added_tokens_end_token_and_template(
    tmp_path, byte_level, older, tokenizer_class
):
    tokenizers.Tokenizer.from_str(byte_level.data.decode()).model.save(str(tmp_path))
    config, others = chatml_files(byte_level.size, older)
    config |= {"tokenizer_class": tokenizer_class, "bos_token": "<|turn|>"}
    write(tmp_path, tokenizer_config=config, **others)
    assert assert_as_in_transformers(tmp_path).stop_ids == (byte_level.size + 1,)


def with_bos_post_processor(tokenizer):
    library = tokenizers.Tokenizer.from_str(tokenizer.data.decode())
    library.post_processor = tokenizers.processors.TemplateProcessing("<|turn|> $A", None, [("<|turn|>", 1)])
    return library.to_str().encode()


@pytest.mark.parametrize("post_processor", [False, True])
def test_a_start_token_that_only_the_config_names(tmp_path, byte_level, post_processor):
    """As in Llama 3, whose template writes `bos_token`, and whose tokenizer.json may or may not add it."""
    data = with_bos_post_processor(byte_level) if post_processor else byte_level.data
    (tmp_path / "tokenizer.json").write_bytes(data)
    config = {"bos_token": "<|turn|>", "eos_token": "<|endoftext|>", "pad_token": "<pad>"}
    write(tmp_path, tokenizer_config=config | {"tokenizer_class": "PreTrainedTokenizerFast"})
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}" + ZEPHYR)
    tokenizer = assert_as_in_transformers(tmp_path)
    assert ChatTemplate(tokenizer).prompt_ids(Chat(CHAT))[0] == 1
    assert tokenizer.template_tokens == config and tokenizer.pad_id == byte_level.size


@pytest.mark.parametrize("wanted", [False, True])
def test_add_bos_token_overrules_the_post_processor(tmp_path, byte_level, wanted):
    (tmp_path / "tokenizer.json").write_bytes(
        byte_level.data if wanted else with_bos_post_processor(byte_level)
    )
    write(tmp_path, tokenizer_config={"bos_token": "<|turn|>", "add_bos_token": wanted})
    assert load_tokenizer(tmp_path).document_start == ((1,) if wanted else ())


def test_stop_ids_and_a_template_from_the_other_files(tmp_path, byte_level):
    (tmp_path / "tokenizer.json").write_bytes(byte_level.data)
    write(tmp_path, generation_config={"eos_token_id": [1, 0]}, chat_template={"chat_template": "apart"})
    tokenizer = load_tokenizer(tmp_path)
    assert (tokenizer.eos_id, tokenizer.stop_ids, tokenizer.chat_template) == (0, (0, 1), "apart")


def test_added_tokens_keep_their_ids_and_need_a_row_in_the_model(tmp_path, llama2):
    added = {token: {"content": f"<{token}>", "special": True} for token in (1003, 1008)}
    llama_folder(tmp_path, llama2, added_tokens_decoder=added)
    assert load_tokenizer(tmp_path).controls["<1008>"] == 1008
    write(tmp_path, config={"model_type": "llama", "vocab_size": 1008})
    tokenizer = load_tokenizer(tmp_path)
    assert (tokenizer.size, tokenizer.controls["<1003>"]) == (1004, 1003)


def test_an_ordinary_token_used_for_padding_stays_text(tmp_path, byte_level):
    (tmp_path / "tokenizer.json").write_bytes(byte_level.data)
    write(tmp_path, tokenizer_config={"pad_token": "!"})
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.decode([tokenizer.pad_id]) == "!"


def test_a_damaged_config_is_named_and_not_the_vocabulary(tmp_path, byte_level):
    (tmp_path / "tokenizer.json").write_bytes(byte_level.data)
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "</s>",}')
    with pytest.raises(SlmError, match=r"tokenizer_config\.json is damaged"):
        load_tokenizer(tmp_path)


def test_a_fault_of_ours_is_not_blamed_on_the_file(tmp_path, byte_level, monkeypatch):
    (tmp_path / "tokenizer.json").write_bytes(byte_level.data)
    monkeypatch.setattr(tokenizers, "Tokenizer", object)  # as after a change of its interface
    with pytest.raises(AttributeError):
        load_tokenizer(tmp_path)


def test_a_description_of_version_1_restores_as_it_was(byte_level):
    stored = {"version": 1, "kind": "hf", "size": byte_level.size, "digest": byte_level.digest}
    stored |= {"bos_id": None, "eos_id": 0, "stop_ids": [0], "chat_template": None}
    tokenizer = restore_tokenizer(stored, byte_level.data)
    assert tokenizer.describe() == stored
    assert tokenizer.template_tokens == {"bos_token": "", "eos_token": "<|endoftext|>"}


def ascii_bpe(pre_tokenizer):
    """With no unknown token and no byte fallback, so that the library skips all other characters."""
    library = tokenizers.Tokenizer(tokenizers.models.BPE())
    library.normalizer, library.pre_tokenizer = tokenizers.normalizers.Lowercase(), pre_tokenizer
    if isinstance(pre_tokenizer, tokenizers.pre_tokenizers.ByteLevel):
        library.decoder = tokenizers.decoders.ByteLevel()
    library.train_from_iterator(LINES, tokenizers.trainers.BpeTrainer(vocab_size=200, show_progress=False))
    return hf_tokenizer(library.to_str().encode())


@pytest.mark.parametrize("kind", ["ByteLevel", "Whitespace", "Metaspace"])
def test_text_is_never_dropped_in_silence(caplog, kind):
    tokenizer = ascii_bpe(getattr(tokenizers.pre_tokenizers, kind)())
    with caplog.at_level(logging.WARNING):
        tokenizer.encode("UPPER case and spaces")
        assert not caplog.text
        for _ in range(2):
            tokenizer.encode("one stray é in a text that is long enough")
    assert caplog.text.count("'é'") == 1
    for encode in (tokenizer.encode, lambda text: tokenizer.encode_joined([text, text])):
        with pytest.raises(SlmError, match=r"no token for .*'и'.* would drop"):
            encode("привет, мир")
    stored = {key: value for key, value in tokenizer.describe().items() if key != "refuses_dropped_text"}
    assert restore_tokenizer(stored | {"version": 1}, tokenizer.data).encode("aя") == tokenizer.encode("a")


@pytest.fixture(scope="module")
def partial_bytes():
    tokenizer = ascii_bpe(tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False))
    return tokenizer.with_settings(refuses_dropped_text=False)


@given(st.characters(codec="utf-8"))
def test_a_character_is_called_dropped_exactly_when_it_does_not_come_back(partial_bytes, character):
    comes_back = partial_bytes.decode(partial_bytes.encode(character)) == character.lower()
    assert bool(partial_bytes.dropped_characters(character)) != comes_back


def test_unknown_text_with_no_token_for_it_gets_a_message():
    library = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, unk_token="<unk>"))
    with pytest.raises(SlmError, match="not in the tokenizer's vocabulary"):
        hf_tokenizer(library.to_str().encode()).encode("b")


@pytest.mark.hub
def test_a_hub_id_names_a_tokenizer():
    hub_file(repo := "HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    tokenizer = load_tokenizer(repo)
    assert (tokenizer.bos_id, tokenizer.template_bos_id, tokenizer.eos_id, tokenizer.pad_id) == (
        None,
        1,
        2,
        2,
    )
    assert tokenizer.dropped_characters("a\x04 \x05é猫") == {"\x04"}


def test_gemma_s_folder_fits_its_text_model_and_stops_after_a_turn(tmp_path):
    """Its tokenizer.json ends in a token that the embedding lacks, and a config may name only <eos>."""
    gemma = gemma_like()
    (tmp_path / "tokenizer.json").write_bytes(gemma.data)
    config = {"eos_token": "<eos>", "image_token": "<image_soft_token>", "chat_template": gemma.chat_template}
    write(
        tmp_path, tokenizer_config=config, config={"model_type": "gemma3_text", "vocab_size": gemma.size - 1}
    )
    loaded = load_tokenizer(tmp_path)
    for tokenizer in (loaded, restore_tokenizer(loaded.describe(), loaded.data)):
        assert tokenizer.size == gemma.size - 1
        assert (
            max(tokenizer.controls.values())
            == tokenizer.definition()["added_tokens"][-1]["id"]
            == gemma.size - 2
        )
        assert [tokenizer.token_name(token) for token in tokenizer.stop_ids] == ["<eos>", "<end_of_turn>"]
        indented = tokenizer.encode("if x:\n    pass")
        assert tokenizer.token_id("▁▁▁▁") in indented and tokenizer.decode(indented) == "if x:\n    pass"
