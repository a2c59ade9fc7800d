"""Hub models, through the real client and a stand-in for the hub."""

import json

import huggingface_hub
import pytest

from slm_cli.checkpoint.open import open_checkpoint, open_tokenizer
from tests.checkpoint.foreign import stock
from tests.data.hub_server import Hub


@pytest.fixture
def hub(tmp_path, monkeypatch, byte_level):
    stock("llama", vocab_size=byte_level.size, eos_token_id=1).save_pretrained(folder := tmp_path / "model")
    files = {file.name: file.read_bytes() for file in folder.iterdir()} | {"tokenizer.json": byte_level.data}
    server = Hub({"me/model": files})
    address = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", address)
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    yield server
    server.close()


def test_a_hub_id_gives_the_model_s_tokenizer_without_its_weights(hub):
    tokenizer = open_tokenizer("me/model")
    assert tokenizer.stop_ids == (0, 1) and "model.safetensors" not in hub.downloads
    assert open_checkpoint("me/model").tokenizer.describe() == tokenizer.describe()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": 16384, "intermediate_size": 65536, "num_hidden_layers": 80}, "limit is 20B"),
    ],
)
def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(slm, hub, change, cause):
    files = hub.repos["me/model"]
    files["config.json"] = json.dumps(json.loads(files["config.json"]) | change).encode()
    assert cause in slm("generate", "--ckpt", "me/model", "--prompt", "a", status=1).err
    assert cause in slm("convert", "me/model", "out.gguf", status=1).err
    assert hub.downloads == ["config.json"]


def test_a_gated_model_says_to_ask_for_access(slm, hub):
    hub.gated.add("me/model")
    error = slm("generate", "--ckpt", "me/model", "--prompt", "a", status=1).err
    assert "Ask for access" in error and "Check the name" not in error
    assert "Check the name" in slm("generate", "--ckpt", "me/mistyped", "--prompt", "a", status=1).err
