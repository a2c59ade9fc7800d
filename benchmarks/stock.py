"""Our models as the stock classes of transformers."""

from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from slm_cli.checkpoint.hf_config import write_hf_config
from slm_cli.checkpoint.layouts import APERTUS, LLAMA, NATIVE
from slm_cli.checkpoint.weights import Weights, exported
from slm_cli.model.arrays import to_tensor
from slm_cli.model.transformer import Transformer


def as_transformers(model: Transformer) -> PreTrainedModel:
    """A copy of a SmolGPT or a CyberSLM, without special tokens."""
    config = model.config
    layout = APERTUS if config.qk_norm else LLAMA
    settings = write_hf_config(layout, config) | dict.fromkeys(
        ("bos_token_id", "eos_token_id", "pad_token_id")
    )
    peer = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings))
    plans = exported(Weights("benchmark", NATIVE, config, model.weights()), layout, config, None)
    state = {name: to_tensor(plan.make()) for name, plan in plans.items()}
    peer.load_state_dict(state | {"lm_head.weight": model.head_weight})
    return peer.eval()
