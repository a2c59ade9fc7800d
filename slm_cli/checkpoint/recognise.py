"""Which layout a state dict has, under whatever wrappers it was saved in."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from slm_cli.checkpoint.containers.contents import Contents
from slm_cli.checkpoint.layouts import GPT2, NANOGPT, READABLE, Layout
from slm_cli.checkpoint.problems import UnknownModel
from slm_cli.errors import SlmError

Value = TypeVar("Value")

_WRAPPER = re.compile(r"(?<![^.])(?:_orig_mod|module)\.")
# Masks, position ids and RoPE tables, which follow from the config.
_BUFFER = re.compile(
    r"(?<![^.])((attn|attention)\.(masked_)?bias|(causal_|attn_)?mask|tril|position_ids|embed_positions"
    r"|inv_freq|freqs_(cos|sin|cis)|(rope_)?(cos|sin)(_cached?)?)$"
)
_STRANGERS = {
    "nanochat": r"transformer\.h\.0\.attn\.c_q\.",
    "modded-nanogpt": r"skip_weights|value_embeds|blocks\.\d+\.lambdas|^scalars$",
    "litgpt": r"transformer\.h\.0\.norm_1\.",
    "CyberSLM 2": r"blocks\.0\.attn\.wq\.",
}


@dataclass(frozen=True)
class Recognised:
    layout: Layout
    tensors: dict[str, np.ndarray]  # under the layout's own names, without buffers
    prefix: str  # what the model was called inside a larger module, as in Lightning's `model.`


def wrappers(names: Iterable[str]) -> list[str]:
    """The prefixes that torch.compile and DistributedDataParallel left in these names."""
    return list(dict.fromkeys(found for name in names for found in _WRAPPER.findall(name)))


def unwrapped(name: str) -> str:
    return _WRAPPER.sub("", name)


def without_wrappers(source: object, state: Mapping[str, Value]) -> dict[str, Value]:
    return _renamed(
        source, state, {name: unwrapped(name) if isinstance(name, str) else name for name in state}
    )


def _renamed(source: object, state: Mapping[str, Value], names: Mapping[str, str]) -> dict[str, Value]:
    origins: dict[str, str] = {}
    for old, new in names.items():
        if origins.setdefault(new, old) != old:
            raise SlmError(
                f"{source}: {origins[new]} and {old} collide as {new} once their prefixes are stripped. "
                "Save only one of them."
            )
    return {new: state[old] for old, new in names.items()}


def is_buffer(name: str) -> bool:
    return bool(_BUFFER.search(name))


def recognise(contents: Contents) -> Recognised:
    state = without_wrappers(contents.path, contents.tensors)
    tensors = {name: array for name, array in state.items() if not is_buffer(name)}
    layout, (prefix, count) = max(
        ((layout, _best_prefix(layout, tensors)) for layout in READABLE), key=lambda match: match[1][1]
    )
    if count < len(tensors) / 3 or not count or any(_strangers(contents)):
        kind = "".join(f" (it looks like {name}'s)" for name in _strangers(contents)[:1])
        raise UnknownModel(
            f"{contents.path} has an architecture that slm does not know{kind}. It runs SmolGPT, CyberSLM, "
            "MiniGPT, nanoGPT, llama2.c, GPT-2, Llama and Qwen3; "
            "`slm inspect-ckpt --tensors` shows what is there."
        )
    if layout is NANOGPT and _stores_inputs_first(tensors):
        layout = GPT2
    has_body = f".{prefix}".endswith(f".{layout.body}")
    outer = prefix.removesuffix(layout.body) if has_body else prefix
    names = {name: name.removeprefix(outer) for name in tensors}
    if not has_body:
        head = layout.theirs("head.weight")
        names = {old: new if new in head else layout.body + new for old, new in names.items()}
    return Recognised(layout, _renamed(contents.path, tensors, names), outer)


def _best_prefix(layout: Layout, names: Iterable[str]) -> tuple[str, int]:
    """What most often comes before this layout's block tensors, and how often."""
    modules = "|".join(re.escape(name) for names in layout.modules.values() for name in names.split())
    pattern = re.compile(rf"(?<![^.]){re.escape(layout.block)}\d+\.({modules})\.(weight|bias)$")
    counts = Counter(name[: match.start()] for name in names if (match := pattern.search(name)))
    return counts.most_common(1)[0] if counts else ("", 0)


def _stores_inputs_first(tensors: Mapping[str, np.ndarray]) -> bool:
    """GPT-2 and nanoGPT share their names; the QKV matrix, which is never square, tells them apart."""
    shapes = [array.shape for name, array in tensors.items() if name.endswith("c_attn.weight")]
    return sum(shape < shape[::-1] for shape in shapes) > len(shapes) / 2


def _strangers(contents: Contents) -> list[str]:
    names = "\n".join(map(unwrapped, contents.tensors))
    found = [name for name, pattern in _STRANGERS.items() if re.search(pattern, names, re.MULTILINE)]
    return ["modded-nanogpt"] if found and "code" in contents.entries else found
