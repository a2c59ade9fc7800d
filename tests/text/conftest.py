import argparse
import io
import json
from pathlib import Path

import pytest
import sentencepiece
import tokenizers

from slm_cli import hub
from slm_cli.data.sources import Source
from slm_cli.data.vocabulary import train_tokenizer
from slm_cli.errors import SlmError
from slm_cli.text.vocabularies import hf_tokenizer, load_tokenizer, sentencepiece_tokenizer

LINES = [line for line in Path(argparse.__file__).read_text().splitlines() if line]
ZEPHYR = (
    "{% for m in messages %}{{ '<|' + m.role + '|>\\n' + m.content + eos_token + '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"
)
MISTRAL = (  # as its third version does, this moves the system message to the last turn
    "{% set has_system = messages[0].role == 'system' %}{{ bos_token }}"
    "{% for m in messages[has_system | int:] %}{% if m.role == 'user' %} [INST] "
    "{% if has_system and loop.last %}{{ messages[0].content + '\\n\\n' }}{% endif %}{{ m.content }} [/INST]"
    "{% elif m.role == 'assistant' %} {{ m.content | trim + eos_token }}"
    "{% else %}{{ raise_exception('Roles must alternate') }}{% endif %}{% endfor %}"
)


def llama_folder(folder, vocabulary, **config):
    """A SentencePiece model with the tokenizer_config.json of a Llama, and no tokenizer.json."""
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.model").write_bytes(vocabulary.data)
    usual = {
        "tokenizer_class": "LlamaTokenizer",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "add_bos_token": True,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | config))
    return folder


def hub_file(repo, name):
    try:
        return hub.download(repo, name) or pytest.skip(f"the hub lacks {name} of {repo}")
    except SlmError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def trained():
    return train_tokenizer([Source(argparse.__file__)], 1200)


@pytest.fixture(scope="session")
def cyberslm():
    """A model with the original CyberSLM settings: NFKC, and a space before each text."""
    sentencepiece.SentencePieceTrainer.Train(
        sentence_iterator=iter(LINES),
        model_writer=(model := io.BytesIO()),
        model_type="bpe", vocab_size=1000, normalization_rule_name="nfkc", byte_fallback=True,
        allow_whitespace_only_pieces=True, remove_extra_whitespaces=False, minloglevel=2,
        pad_id=0, unk_id=1, bos_id=2, eos_id=3, bos_piece="<bos>", eos_piece="<eos>",
    )  # fmt: skip
    return sentencepiece_tokenizer(model.getvalue()).with_settings(bos_id=2)


@pytest.fixture(scope="session")
def llama2():
    """A model with the settings of Llama 2's."""
    sentencepiece.SentencePieceTrainer.Train(
        sentence_iterator=iter(LINES),
        model_writer=(model := io.BytesIO()),
        model_type="bpe", vocab_size=1000, normalization_rule_name="identity", byte_fallback=True,
        allow_whitespace_only_pieces=True, remove_extra_whitespaces=False, minloglevel=2,
    )  # fmt: skip
    return sentencepiece_tokenizer(model.getvalue())


@pytest.fixture(scope="session")
def byte_level():
    model = tokenizers.ByteLevelBPETokenizer()
    model.train_from_iterator(LINES, 800, show_progress=False, special_tokens=["<|endoftext|>", "<|turn|>"])
    return hf_tokenizer(model.to_str().encode())


@pytest.fixture(scope="session")
def metaspace():
    """A tokenizer.json in the manner of Llama 2's."""
    model = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True))
    model.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    model.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    special = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=900, special_tokens=special, show_progress=False)
    model.train_from_iterator(LINES, trainer)
    definition = json.loads(model.to_str())
    del definition["added_tokens"][2:]
    return hf_tokenizer(json.dumps(definition).encode())


@pytest.fixture(scope="session")
def gpt2():
    hub_file("openai-community/gpt2", "merges.txt")
    return load_tokenizer("gpt2")


@pytest.fixture(
    scope="session",
    params=[
        "bytes",
        "trained",
        "cyberslm",
        "byte_level",
        "metaspace",
        pytest.param("gpt2", marks=pytest.mark.hub),
    ],
)
def tokenizer(request):
    return load_tokenizer("bytes") if request.param == "bytes" else request.getfixturevalue(request.param)
