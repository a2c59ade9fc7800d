"""Our models as the stock classes of transformers."""

from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from slm_cli.checkpoint.config import write_transformers_config
from slm_cli.checkpoint.families import FAMILIES, NATIVE
from slm_cli.checkpoint.weights import Weights, export_tensors
from slm_cli.model.arrays import to_tensor
from slm_cli.model.transformer import Transformer


def as_transformers(model: Transformer) -> PreTrainedModel:
    """A copy of a SmolGPT or a CyberSLM, without special tokens."""
    config = model.config
    family = FAMILIES["apertus" if config.qk_norm else "llama"]
    settings = write_transformers_config(family, config) | dict.fromkeys(
        ("bos_token_id", "eos_token_id", "pad_token_id")
    )
    peer = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings))
    plans = export_tensors(
        Weights("benchmark", NATIVE.layout, config, model.weights()), family.layout, config, None
    )
    state = {name: to_tensor(plan.make()) for name, plan in plans.items()}
    peer.load_state_dict(state | {"lm_head.weight": model.head_weight})
    return peer.eval()
