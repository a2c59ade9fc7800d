"""A GGUF file for llama.cpp."""

import logging
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import xxhash
from gguf import GGML_QUANT_VERSION, GGMLQuantizationType, GGUFWriter, LlamaFileType

from slm_cli.arch.config import ModelConfig
from slm_cli.checkpoint.containers.mapped import map_file, release
from slm_cli.checkpoint.export.gguf_vocabulary import add_vocabulary
from slm_cli.checkpoint.export.target import fit
from slm_cli.checkpoint.layouts import GGUF_LAYOUTS
from slm_cli.checkpoint.open import Checkpoint
from slm_cli.checkpoint.problems import ReadBackFailed, listed
from slm_cli.checkpoint.values import FLOATS, Planned, cast, dtype_named, raw_bytes
from slm_cli.checkpoint.weights import exported

log = logging.getLogger(__name__)

_TYPES = {
    "fp32": (GGMLQuantizationType.F32, LlamaFileType.ALL_F32),
    "fp16": (GGMLQuantizationType.F16, LlamaFileType.MOSTLY_F16),
    "bf16": (GGMLQuantizationType.BF16, LlamaFileType.MOSTLY_BF16),
    "q8_0": (GGMLQuantizationType.Q8_0, LlamaFileType.MOSTLY_Q8_0),
}
_Q8_BLOCK = np.dtype([("scale", "f2"), ("values", "i1", 32)])
# Apertus's xIELU is relu(x)² when softplus(alpha_p) = 1, softplus(alpha_n) = 0 and beta = 0.
_RELU2_AS_XIELU = {"alpha_p": math.log(math.e - 1), "alpha_n": -100.0, "beta": 0.0, "eps": -1e-6}


def write_gguf(path: Path, checkpoint: Checkpoint, dtype: str | None) -> None:
    """Write one tensor at a time, then read them all back."""
    layout, config = fit(checkpoint, GGUF_LAYOUTS, "llama.cpp")
    config = replace(config, vocab_size=checkpoint.tokenizer.size)  # llama.cpp would sample padding rows
    stored = checkpoint.weights.dtype("embed.weight")
    dtype = dtype or next(name for name, kind in FLOATS.items() if kind == stored.name)
    writer = GGUFWriter(path, layout.name)
    writer.add_name(path.stem)
    writer.add_file_type(_TYPES[dtype][1])
    writer.add_quantization_version(GGML_QUANT_VERSION)
    _add_config(writer, config)
    add_vocabulary(writer, checkpoint.tokenizer)

    tensors = exported(checkpoint.weights, layout, config, None)
    kinds = {name: _kind(name, plan, dtype) for name, plan in tensors.items()}
    if dtype == "q8_0" and (kept := [name for name, kind in kinds.items() if kind == "fp16"]):
        log.warning("Q8_0 needs rows of a multiple of 32 values, so these are fp16: %s.", listed(kept, 3))
    plans = {name: _stored_as(name, plan, kinds[name]) for name, plan in tensors.items()}
    for name, plan in plans.items():
        writer.add_tensor_info(name, tensors[name].shape, plan.dtype, plan.nbytes, _TYPES[kinds[name]][0])
    digests = []
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for plan in plans.values():
            data = np.asarray(raw_bytes(plan.make()))
            digests.append(xxhash.xxh3_64_digest(data.data))
            writer.write_tensor_data(data)
            release(data)
    finally:
        writer.close()
    _read_back(path, plans, digests, writer.data_alignment)


def _add_config(writer: GGUFWriter, config: ModelConfig) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.block_size)
    writer.add_embedding_length(config.n_embd)
    writer.add_block_count(config.n_layer)
    writer.add_feed_forward_length(config.ffn_dim)
    writer.add_head_count(config.n_head)
    if config.positions == "learned":
        writer.add_layer_norm_eps(config.norm_eps)
    else:
        writer.add_head_count_kv(config.n_kv_head)
        writer.add_key_length(config.head_dim)
        writer.add_value_length(config.head_dim)
        writer.add_rope_dimension_count(config.head_dim)
        writer.add_rope_freq_base(config.rope_theta)
        writer.add_layer_norm_rms_eps(config.norm_eps)
    if config.activation == "relu2":
        for key, value in _RELU2_AS_XIELU.items():
            writer.add_array(f"xielu.{key}", [value] * config.n_layer)
    if config.activation.startswith("gelu"):
        log.info("On a CPU, llama.cpp rounds GELU to fp16, so its logits are close to slm's but not equal.")
    if config.activation == "gelu":
        log.warning(
            "llama.cpp has only the tanh GELU, which differs from this model's erf form by up to 5e-4."
        )


def _kind(name: str, plan: Planned, dtype: str) -> str:
    if len(plan.shape) == 1 or name.startswith("position_embd"):
        return "fp32"
    return "fp16" if dtype == "q8_0" and plan.shape[1] % 32 else dtype


def _stored_as(name: str, plan: Planned, kind: str) -> Planned:
    def make() -> np.ndarray:
        array = plan.make()
        result = _q8_0(name, array) if kind == "q8_0" else cast(name, array, dtype_named(kind))
        if result is not array:
            release(array)
        return result

    if kind == "q8_0":
        return Planned((math.prod(plan.shape) // 32,), _Q8_BLOCK, make)
    return Planned(plan.shape, dtype_named(kind), make)


def _q8_0(name: str, matrix: np.ndarray) -> np.ndarray:
    """Each 32 values as int8 times one scale, in pieces that stay in the cache."""
    groups = matrix.reshape(-1, 32)
    blocks = np.empty(len(groups), _Q8_BLOCK)
    for start in range(0, len(groups), 4096):
        values, out = groups[start : start + 4096].astype(np.float32), blocks[start : start + 4096]
        peaks = np.abs(values).reshape(-1)
        while len(peaks) > len(values):  # halving is far quicker than a maximum along a short axis
            peaks = np.maximum(peaks[::2], peaks[1::2])
        scale = peaks / 127
        out["scale"] = cast(name, scale, np.dtype("float16"))
        values *= 1 / np.maximum(scale, 1e-30)[:, None]
        out["values"] = np.rint(values, out=values)
    return blocks


def _read_back(path: Path, plans: dict[str, Planned], digests: list[bytes], alignment: int) -> None:
    """From the end of the file, where the tensors lie in order. The package's reader takes seconds."""
    data = map_file(path)
    end = len(data)
    for (name, plan), digest in reversed(list(zip(plans.items(), digests, strict=True))):
        end -= plan.nbytes + -plan.nbytes % alignment
        if end < 0 or xxhash.xxh3_64_digest((tensor := data[end : end + plan.nbytes]).data) != digest:
            raise ReadBackFailed(path, name)
        release(tensor)
    if data[:4].tobytes() != b"GGUF" or data[8:16].view("<u8")[0] != len(plans):
        raise ReadBackFailed(path, "the header")
