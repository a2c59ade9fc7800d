"""The record that describes a family of models. Import and export read the same one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from slm_cli.arch.config import ModelConfig
from slm_cli.checkpoint.containers.raw import KeyPath, RawCheckpoint
from slm_cli.text.tokenizer import Tokenizer

Settings = Mapping[str, Any]
"""Some fields of ModelConfig, under our names."""

TheirConfig = Mapping[Any, Any]
"""A config as the family's own code wrote it."""

Tensors = Mapping[str, np.ndarray]


class UnsupportedFeature(Exception):
    """A config asks for something that slm does not compute. The text names it, as in "RoPE with ..."."""


@dataclass(frozen=True)
class Layout:
    """How a kind of file names and arranges our tensors.

    The tables map our modules to theirs. Several names, with spaces between, are the parts of one of our
    fused tensors: Q, K and V, or gate and up.
    """

    block_prefix: str  # what comes before a layer's number
    top: Mapping[str, str]  # the modules outside the blocks
    block: Mapping[str, str]
    body_prefix: str = ""  # of everything but the head; some files leave it out
    transposed: bool = False  # a block's matrices are [in, out], as in GPT-2's Conv1D
    interleaved_rope: bool = False  # RoPE pairs channels 2i and 2i + 1, where ours pairs i and i + d/2
    qkv_by_head: bool = False  # the fused rows go Q, K, V for one head and then for the next
    gains_include_offset: bool = False  # under `norm_offset` a norm holds 1 + weight, as fp32
    head_alias: str = ""  # another name that a file may give the head's tensor

    def names(self, ours: str) -> list[str]:
        """Their names for one of our tensors; none if they have no such tensor."""
        module, _, kind = ours.rpartition(".")
        if module.startswith("blocks."):
            _, layer, module = module.split(".", 2)
            prefix, names = f"{self.body_prefix}{self.block_prefix}{layer}.", self.block.get(module, "")
        else:
            prefix, names = "" if module == "head" else self.body_prefix, self.top.get(module, "")
        return [f"{prefix}{name}.{kind}" for name in names.split()]

    @property
    def embedding(self) -> str:
        return self.names("embed.weight")[0]

    @property
    def head(self) -> str:
        return self.names("head.weight")[0]


@dataclass(frozen=True)
class TransformersFormat:
    """The family as a class of transformers, whose `model_type` is the family's name."""

    class_name: str
    defaults: TheirConfig  # what that class takes for a key that config.json leaves out
    activation_key: str
    read_settings: Callable[[TheirConfig], Settings]  # those that `Family.config_keys` cannot express
    write_settings: Callable[[ModelConfig], dict[str, Any]]  # likewise, in the other direction
    own_keys: tuple[str, ...] = ()  # keys that `read_settings` understands, which other families refuse
    forced_pattern: str = ""  # by which transformers 5 splits this class's text, whatever tokenizer.json says
    export_note: str = ""


@dataclass(frozen=True)
class GgufFormat:
    """The family as an architecture of llama.cpp."""

    architecture: str
    layout: Layout
    fixed: Settings = field(default_factory=dict)  # what llama.cpp needs beyond `Family.fixed`
    free_head_dim: bool = True  # if `Family.free_head_dim` holds there too
    has_rope_freqs: bool = False  # it reads the tensor that holds Llama 3's RoPE scaling
    layer_constants: Mapping[str, float] = field(default_factory=dict)  # metadata, repeated for each layer


class ScriptExport(NamedTuple):
    """What goes into a .pt file for a family's own training script."""

    config: ModelConfig
    their_config: dict[str, Any]
    state_dict: dict[str, np.ndarray]
    step: int
    info: Mapping[str, Any]


@dataclass(frozen=True)
class ScriptFormat:
    """The .pt file that the family's original code loads, which `convert --to NAME` writes."""

    entries: Callable[[ScriptExport], dict[str, Any]]
    # Given a model's name, config and tokenizer: the config that their loader will see, or a refusal.
    fit_config: Callable[[str, ModelConfig, Tokenizer | None], ModelConfig] | None = None
    ignores_other_entries: bool = True  # so that our tokenizer can travel in the file
    needs_sentencepiece_file: bool = False


class Schema(NamedTuple):
    """What a file promises in entries of its family's own."""

    settings: Settings
    tokenizer: Tokenizer | None


@dataclass(frozen=True)
class Family:
    """Everything that slm knows about one family of models."""

    name: str
    title: str  # as messages list it
    layout: Layout

    # The function that the family computes.
    fixed: Settings = field(default_factory=dict)  # what its code always does
    activations: tuple[str, ...] = ()  # what its config may choose from, unless `fixed` has the activation
    options: tuple[str, ...] = ()  # further settings that it has, beyond those of `config_keys`
    grouped_query: bool = False  # there may be fewer key/value heads than query heads
    free_head_dim: bool = False  # the heads need not add up to the width

    # Its config.
    config_keys: Mapping[str, str] = field(default_factory=dict)  # ours -> theirs; the first is written
    defaults: Settings = field(default_factory=dict)  # what holds unless the shapes or a config say otherwise
    required: tuple[str, ...] = ("n_head", "rope_theta", "block_size")  # what must be said somewhere
    preset: str | None = None  # gives `required` to a bare state dict that has exactly its shapes
    # What the family's code takes when one particular config, found at that place, leaves a setting out.
    implied_settings: Callable[[KeyPath, TheirConfig], Settings] | None = None
    read_schema: Callable[[RawCheckpoint], Schema | None] | None = None

    # How it starts and stops, where no tokenizer_config.json says so.
    apply_special_tokens: Callable[[Tokenizer, TheirConfig], Tokenizer] | None = None

    # The programs that it can be written for.
    transformers: TransformersFormat | None = None
    gguf: GgufFormat | None = None
    script: ScriptFormat | None = None


def same_names(names: str) -> dict[str, str]:
    return {name: name for name in names.split()}


# Groups of settings that several families fix.
ROPE_AND_RMS_NORM = {"norm": "rms", "norm_bias": False, "positions": "rope"}
LEARNED_POSITIONS_AND_LAYER_NORM = {"norm": "layer", "positions": "learned", "qk_norm": False}
NO_BIAS = {"qkv_bias": False, "bias": False}
LLAMA_BLOCK = ROPE_AND_RMS_NORM | {"activation": "swiglu", "qk_norm": False}
RELU2_BLOCK = ROPE_AND_RMS_NORM | {"activation": "relu2", "qk_norm": True}

NATIVE = Family(
    name="slm",
    title="slm",
    layout=Layout(
        "blocks.",
        top=same_names("embed positions embed_norm ngrams final_norm head"),
        block=same_names(
            "qkv_embed.match qkv_embed.value attn_norm attn.qkv attn.out attn.q_norm attn.k_norm "
            "attn_post_norm ffn_norm ffn.up ffn.down ffn_post_norm"
        ),
    ),
)
