"""Every family of models that slm opens. A new family is one more record, listed here."""

from slm_cli.checkpoint.families.base import NATIVE, Family, Layout
from slm_cli.checkpoint.families.gemma import GEMMA3
from slm_cli.checkpoint.families.huggingface import APERTUS, GPT2, LLAMA, MISTRAL, QWEN2, QWEN3
from slm_cli.checkpoint.families.minigpt import MINIGPT
from slm_cli.checkpoint.families.neox import GPT_NEOX
from slm_cli.checkpoint.families.scripts import CYBERSLM, LLAMA2C, NANOGPT, SMOLGPT

__all__ = ["FAMILIES", "NATIVE", "TRANSFORMERS_FAMILIES", "Family", "Layout"]

# Where two fit a file's tensors or an export equally well, the earlier is taken.
FAMILIES = {
    family.name: family
    for family in (
        *(SMOLGPT, CYBERSLM, MINIGPT, NANOGPT, LLAMA2C),
        *(GPT2, LLAMA, MISTRAL, QWEN2, QWEN3, GEMMA3, GPT_NEOX, APERTUS),
    )
}
TRANSFORMERS_FAMILIES = [family for family in FAMILIES.values() if family.transformers]
