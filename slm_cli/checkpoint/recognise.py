"""Which model another program's state dict is: its family from the names, then its config."""

import logging
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from slm_cli.arch.config import ModelConfig
from slm_cli.arch.zoo import PRESETS
from slm_cli.checkpoint.config import StoredConfig, find_config, read_transformers_config
from slm_cli.checkpoint.containers.arrays import same_values
from slm_cli.checkpoint.containers.raw import RawCheckpoint, renamed, strip_wrappers, without_wrappers
from slm_cli.checkpoint.errors import UnknownModel
from slm_cli.checkpoint.families import FAMILIES, Family, Layout
from slm_cli.checkpoint.families.base import Settings, Tensors
from slm_cli.checkpoint.locate import Location
from slm_cli.errors import SlmError
from slm_cli.files import read_json
from slm_cli.settings import ConfigError

log = logging.getLogger(__name__)

# Masks, position ids and RoPE tables, which follow from the config.
_BUFFER = re.compile(
    r"(?<![^.])((attn|attention)\.(masked_)?bias|(causal_|attn_)?mask|tril|position_ids|embed_positions"
    r"|inv_freq|freqs_(cos|sin|cis)|(rope_)?(cos|sin)(_cached?)?)$"
)
# Architectures that share many names with ours but compute something else, by a name that gives them away.
_LOOKALIKES = {
    "nanochat": r"transformer\.h\.0\.attn\.c_q\.",
    "modded-nanogpt": r"skip_weights|value_embeds|blocks\.\d+\.lambdas|^scalars$",
    "litgpt": r"transformer\.h\.0\.norm_1\.",
    "CyberSLM 2": r"blocks\.0\.attn\.wq\.",
}
_MODULES_WITH_BIAS = {
    "norm_bias": ("attn_norm", "ffn_norm"),
    "qkv_bias": ("attn.qkv",),
    "bias": ("attn.out", "ffn.up"),
}
_SHOWN_BY = {"vocab_size": "embed.weight", "n_embd": "embed.weight", "block_size": "positions.weight"}


class Match(NamedTuple):
    family: Family
    tensors: dict[str, np.ndarray]  # under the family's own names, without buffers
    prefix: str  # what the model was called inside a larger module, as in Lightning's `model.`


def is_buffer(name: str) -> bool:
    return bool(_BUFFER.search(name))


def match_family(raw: RawCheckpoint, location: Location) -> Match:
    """The family whose block names most of the tensors, under whatever wrappers they were saved in."""
    state = without_wrappers(raw.path, raw.tensors)
    tensors = {name: array for name, array in state.items() if not is_buffer(name)}
    prefixes = {name: _commonest_prefix(family.layout, tensors) for name, family in FAMILIES.items()}
    most = max(count for _, count in prefixes.values())
    lookalike = _lookalike(raw)
    if not most or most < len(tensors) / 3 or lookalike:
        if location.transformers_config:  # refusing it by its model_type says more
            read_transformers_config(str(location.folder.find("config.json")), location.transformers_config)
        hint = f" (it looks like {lookalike}'s)" if lookalike else ""
        raise UnknownModel(
            f"{raw.path} has an architecture that slm does not know{hint}. It runs "
            f"{', '.join(family.title for family in FAMILIES.values())}; "
            "`slm inspect-ckpt --tensors` shows what is there."
        )
    best = [FAMILIES[name] for name, (_, count) in prefixes.items() if count == most]
    family = next((family for family in best if _is_oriented_as(family.layout, tensors)), best[0])

    layout, (prefix, _) = family.layout, prefixes[family.name]
    has_body_prefix = f".{prefix}".endswith(f".{layout.body_prefix}")
    outer = prefix.removesuffix(layout.body_prefix) if has_body_prefix else prefix
    names = {name: name.removeprefix(outer) for name in tensors}
    names = {old: layout.head if new == layout.head_alias else new for old, new in names.items()}
    if not has_body_prefix:
        names = {old: new if new == layout.head else layout.body_prefix + new for old, new in names.items()}
    return Match(family, renamed(raw.path, tensors, names), outer)


def _commonest_prefix(layout: Layout, names: Iterable[str]) -> tuple[str, int]:
    """What most often comes before this layout's block tensors, and how often."""
    modules = "|".join(re.escape(name) for names in layout.block.values() for name in names.split())
    pattern = re.compile(rf"(?<![^.]){re.escape(layout.block_prefix)}\d+\.({modules})\.(weight|bias)$")
    counts = Counter(name[: match.start()] for name in names if (match := pattern.search(name)))
    return counts.most_common(1)[0] if counts else ("", 0)


def _is_oriented_as(layout: Layout, tensors: Tensors) -> bool:
    """Two layouts may differ only in transposing. A fused QKV matrix, which is never square, shows which."""
    parts = layout.block["attn.qkv"].split()
    if len(parts) > 1:
        return True
    shapes = [array.shape for name, array in tensors.items() if name.endswith(f"{parts[0]}.weight")]
    wide = sum(len(shape) == 2 and shape[0] < shape[1] for shape in shapes)
    return layout.transposed == (wide > len(shapes) / 2)


def _lookalike(raw: RawCheckpoint) -> str | None:
    names = "\n".join(map(strip_wrappers, raw.tensors))
    found = [name for name, pattern in _LOOKALIKES.items() if re.search(pattern, names, re.MULTILINE)]
    if found and "code" in raw.entries:  # it saves its own source, and has borrowed the others' names
        return "modded-nanogpt"
    return found[0] if found else None


def stored_config(family: Family, raw: RawCheckpoint, location: Location) -> StoredConfig:
    """The config inside the file, completed if need be by the first JSON file beside it that has one."""
    inside = find_config(family, str(raw.path), raw.entries)
    if set(family.required) <= {*inside.settings, *family.defaults}:
        return inside
    for path in filter(None, map(location.folder.find, _config_file_names(location))):
        beside = find_config(family, str(path), read_json(path))
        if beside.settings:
            if not beside.is_from_transformers:
                log.info("Using the config %s.", path)
            return StoredConfig(beside.family, {**beside.settings, **inside.settings}, beside.theirs)
    return inside


def _config_file_names(location: Location) -> Iterator[str]:
    if location.file:
        stem = location.file.stem
        yield from (
            f"{stem}.json",
            f"{stem}_config.json",
            f"{stem}.config.json",
            f"{location.file.name}.json",
        )
        yield "sft_config.json"
    yield "config.json"


def infer_config(
    source: str, family: Family, tensors: Tensors, stated: Settings, given: Settings
) -> ModelConfig:
    """From the shapes, what the file states, a preset with those shapes, and what was given with `--set`.

    What is said wins over the shapes, so that a disagreement shows up as misshapen tensors.
    """
    measured = measure_shapes(family, tensors)
    known = {**family.defaults, **measured, **stated, **family.fixed, **given}
    if "n_head" in given and not {"head_dim", "n_kv_head"} & {*given, *measured}:
        known.pop("head_dim", None)  # these followed from the number of heads that is being corrected
        known.pop("n_kv_head", None)
    for name, tensor in _SHOWN_BY.items():
        if name not in known and (lost := family.layout.names(tensor)):
            raise UnknownModel(f"{source}: {lost[0]} is missing or is no matrix. Use a complete checkpoint.")

    q_dim = known.pop("q_dim", known["n_embd"])
    kv_dim = known.pop("kv_dim", q_dim)
    if "head_dim" in known:
        known.setdefault("n_head", max(1, q_dim // known["head_dim"]))
    if missing := [name for name in family.required if name not in known]:
        known |= _from_preset(source, family, measured, missing)
    if "head_dim" not in known and q_dim % known["n_head"]:
        raise SlmError(
            f"{source}: a width of {q_dim} does not split into {known['n_head']} heads. Check n_head."
        )
    known.setdefault("head_dim", q_dim // known["n_head"])
    known.setdefault("n_kv_head", max(1, kv_dim // known["head_dim"]))
    known.setdefault("n_layer", 1)
    known.setdefault("ffn_dim", 4 * known["n_embd"])
    try:
        return ModelConfig(**known)
    except ConfigError as error:
        raise SlmError(f"{source} does not describe a model: {error}") from None


def measure_shapes(family: Family, tensors: Tensors) -> dict[str, Any]:
    """What the shapes tell. A majority vote decides, so that one odd tensor is reported and not believed."""
    layout = family.layout
    pattern = re.compile(rf"{re.escape(layout.body_prefix + layout.block_prefix)}(\d{{1,6}})\.")
    layers = sorted({int(match[1]) for name in tensors if (match := pattern.match(name))})

    def sizes(ours: str, axis: int, parts: slice = slice(None)) -> list[int]:
        """Along one axis of our [out, in], for that tensor in every layer."""
        in_block = ours.rpartition(".")[0] in layout.block
        wanted = [f"blocks.{layer}.{ours}" for layer in layers] if in_block else [ours]
        arrays = [tensors[name] for each in wanted for name in layout.names(each)[parts] if name in tensors]
        if layout.transposed and in_block:
            arrays = [array.T for array in arrays]
        return [array.shape[axis] for array in arrays if array.ndim > axis and array.size]

    query, key_and_value = slice(0, 1), slice(1, 3)
    votes = {
        "n_layer": [layers[-1] + 1] if layers else [],
        "vocab_size": sizes("embed.weight", 0) + sizes("head.weight", 0),
        "n_embd": sizes("attn_norm.weight", 0) + sizes("ffn_norm.weight", 0) + sizes("embed.weight", 1),
        "block_size": sizes("positions.weight", 0),
        "ffn_dim": sizes("ffn.up.weight", 0) + sizes("ffn.down.weight", 1),
        "head_dim": sizes("attn.q_norm.weight", 0) + sizes("attn.k_norm.weight", 0),
        "kv_dim": sizes("attn.qkv.weight", 0, key_and_value),
    }
    if family.free_head_dim:
        votes["q_dim"] = sizes("attn.qkv.weight", 0, query) + sizes("attn.out.weight", 1)
    measured: dict[str, Any] = {name: statistics.mode(found) for name, found in votes.items() if found}
    for setting, modules in _MODULES_WITH_BIAS.items():
        measured[setting] = any(sizes(f"{module}.bias", 0) for module in modules)
    if layout.embedding in tensors and layout.head in tensors:
        measured["tied"] = same_values(tensors[layout.embedding], tensors[layout.head])
    return measured


def _from_preset(source: str, family: Family, measured: Settings, missing: list[str]) -> dict[str, Any]:
    preset = PRESETS[family.preset] if family.preset else None
    if preset and all(getattr(preset, key) == measured[key] for key in measured.keys() - {"tied"}):
        taken = {key: getattr(preset, key) for key in missing}
        values = ", ".join(f"{key}={value}" for key, value in taken.items())
        log.info(
            "%s has the shapes of the %s preset, so it takes that preset's %s.", source, family.preset, values
        )
        return taken
    options = " ".join(f"--set model.{key}=..." for key in missing)
    raise UnknownModel(
        f"{source} is a {family.name} state dict that matches no preset, and its shapes do not give "
        f"{', '.join(missing)}. Add {options}, or put its config beside it as config.json."
    )


def without_tied_head(
    source: str, layout: Layout, tensors: Tensors, raw: RawCheckpoint
) -> dict[str, np.ndarray]:
    """A tied matrix may be stored under both of its names, or by safetensors' `save_model` under either."""
    kept = dict(tensors)
    if layout.head not in kept or (layout.embedding not in kept and raw.format != "safetensors"):
        return kept
    head = kept.pop(layout.head)
    if not same_values(kept.setdefault(layout.embedding, head), head):
        raise SlmError(
            f"{source} says that its head is tied, but {layout.head} differs from {layout.embedding}. "
            "To use both, add --set model.tied=false."
        )
    return kept
