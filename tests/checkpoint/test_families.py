"""A family is one record: adding one needs no other change."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import transformers

from slm_cli.arch.config import ModelConfig
from slm_cli.checkpoint.config import choose_family, write_transformers_config
from slm_cli.checkpoint.families import FAMILIES
from slm_cli.checkpoint.open import open_checkpoint
from slm_cli.errors import SlmError
from tests.checkpoint.foreign import our_logits, stock, stock_logits
from tests.models import small_config


def test_one_more_record_opens_one_more_class_of_transformers(tmp_path, monkeypatch):
    (model := stock("qwen2")).save_pretrained(tmp_path)
    with pytest.raises(SlmError, match="model_type 'qwen2'"):
        open_checkpoint(tmp_path)

    llama = FAMILIES["llama"]
    biases = {"qkv_bias": True, "bias": False}
    class_of_its_own = replace(llama.transformers, class_name="Qwen2ForCausalLM")
    qwen2 = replace(llama, name="qwen2", fixed={**llama.fixed, **biases}, transformers=class_of_its_own)
    monkeypatch.setitem(FAMILIES, "qwen2", qwen2)
    np.testing.assert_allclose(our_logits(tmp_path), stock_logits(model), atol=1e-4, rtol=0)
    written = write_transformers_config(qwen2, open_checkpoint(tmp_path).config)
    assert isinstance(transformers.AutoConfig.for_model(**written), transformers.Qwen2Config)


def test_a_setting_that_no_family_knows_is_never_exported_away():
    @dataclass(frozen=True)
    class Experimental(ModelConfig):
        logit_cap: float = 0.0

        def __post_init__(self):
            pass

    settings, llama = small_config("cyberslm").to_dict(), FAMILIES["llama"]
    assert choose_family("model", Experimental(**settings), [llama], "transformers")[0] is llama
    with pytest.raises(SlmError, match=r"logit_cap is 30\.0"):
        choose_family("model", Experimental(**settings, logit_cap=30.0), [llama], "transformers")
