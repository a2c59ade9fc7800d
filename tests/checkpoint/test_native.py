import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from slm_cli.checkpoint import native
from slm_cli.checkpoint.containers.arrays import FLOATS, dtype_named, is_finite
from slm_cli.checkpoint.errors import DamagedCheckpoint
from slm_cli.checkpoint.native import load_native, save_native
from slm_cli.checkpoint.open import open_checkpoint
from slm_cli.errors import SlmError
from slm_cli.text.vocabularies import load_tokenizer, word_tokenizer
from tests.checkpoint.foreign import native_file, our_logits
from tests.models import random_weights, small_config

VERSION_1 = Path(__file__).parent / "files" / "version-1.safetensors"
CONFIG = small_config("smolgpt")


def test_round_trip_and_other_readers(tmp_path):
    weights, path = random_weights(CONFIG), tmp_path / "a.safetensors"
    state = {"odd": np.arange(3, dtype=np.uint8), "count": np.array(5), "half": np.ones((2, 3), "f2").T}
    tokenizer = load_tokenizer("bytes").with_settings(chat_template="{{ messages }}")
    save_native(path, CONFIG, weights, tokenizer, step=3, info={"best": None}, state=state)
    loaded = load_native(path)
    assert (loaded.config, loaded.step, loaded.info) == (CONFIG, 3, {"best": None})
    assert loaded.tokenizer.describe() == tokenizer.describe()
    np.testing.assert_equal((dict(loaded.weights), loaded.state), (weights, state))
    np.testing.assert_equal(safetensors.numpy.load_file(path)["embed.weight"], weights["embed.weight"])


def test_a_file_of_version_1_keeps_opening():
    """Never regenerate this file or its numbers: users have files like it."""
    checkpoint = open_checkpoint(VERSION_1)
    assert (checkpoint.step, checkpoint.tokenizer.encode("b a")) == (7, [1, 0])
    np.testing.assert_allclose(
        our_logits(VERSION_1, [1, 0, 2])[-1], [-0.287793, 0.898621, -0.077775], atol=1e-5
    )
    assert load_native(VERSION_1).state["moment"].tolist() == [1, 2]


def test_any_flipped_bit_or_truncation_is_detected(tmp_path):
    intact, path = VERSION_1.read_bytes(), tmp_path / "a.safetensors"
    for at in range(0, len(intact), 5):
        for data in (intact[:at] + bytes([intact[at] ^ 1 << at % 8]) + intact[at + 1 :], intact[:at]):
            path.unlink(missing_ok=True)
            path.write_bytes(data)
            with pytest.raises(DamagedCheckpoint):
                load_native(path)


def test_a_newer_version_is_refused_but_not_called_damaged(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(native, "describe", lambda *args, real=native.describe: real(*args) | {"version": 9})
        path = native_file(tmp_path / "a.safetensors")
    with pytest.raises(SlmError, match=r"version 9.*Upgrade") as raised:
        open_checkpoint(path)
    assert not isinstance(raised.value, DamagedCheckpoint)


def test_poisoned_weights_never_replace_a_file(tmp_path):
    path, weights = native_file(tmp_path / "a.safetensors"), random_weights(CONFIG)
    weights["final_norm.weight"][3] = np.nan
    with pytest.raises(SlmError, match=r"final_norm\.weight"):
        save_native(path, CONFIG, weights, load_tokenizer("bytes"))
    assert load_native(path).step == 7 and list(tmp_path.iterdir()) == [path]


@given(st.sampled_from(list(FLOATS)).map(dtype_named), st.lists(st.floats(width=32), max_size=5))
def test_the_fast_finite_check_agrees_with_numpy(dtype, values):
    with np.errstate(all="ignore"):
        for array in (np.array(values, "f4").astype(dtype), (-np.array(values, "f4")).astype(dtype)):
            assert is_finite(array) == np.isfinite(array).all()


def test_a_run_folder_means_its_best_checkpoint(tmp_path):
    native_file(tmp_path / "latest.safetensors", n_layer=1)
    assert open_checkpoint(tmp_path).config.n_layer == 1
    native_file(tmp_path / "best.safetensors", n_layer=3)
    assert open_checkpoint(tmp_path).config.n_layer == 3


def test_a_tokenizer_of_the_same_size_is_refused(slm, tmp_path):
    path = native_file(tmp_path / "a.safetensors", tokenizer=word_tokenizer([f"w{n}" for n in range(257)]))
    error = slm("convert", path, tmp_path / "hf", "--tokenizer", "bytes", status=1).err
    assert "bound by its hash" in error and not (tmp_path / "hf").exists()
    assert json.loads(slm("inspect-ckpt", path, "--json").out)["tokenizer"]["kind"] == "words"
