"""A GGUF file for llama.cpp."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import xxhash
from gguf import GGML_QUANT_SIZES, GGML_QUANT_VERSION, GGMLQuantizationType, GGUFWriter, LlamaFileType, quants

from slm_cli.arch.config import ModelConfig
from slm_cli.checkpoint.containers.arrays import (
    FLOATS,
    LazyTensor,
    as_stored,
    cast,
    dtype_named,
    max_abs,
    raw_bytes,
    release,
)
from slm_cli.checkpoint.containers.gguf import read_gguf
from slm_cli.checkpoint.errors import DamagedCheckpoint, ReadBackFailed
from slm_cli.checkpoint.export.gguf_vocabulary import Vocabulary, add_vocabulary, gguf_vocabulary
from slm_cli.checkpoint.families import Family
from slm_cli.checkpoint.gguf_config import (
    choose_gguf_family,
    rope_tensors,
    write_gguf_config,
    write_gguf_sampling,
)
from slm_cli.checkpoint.weights import Checkpoint, export_tensors
from slm_cli.errors import listed

log = logging.getLogger(__name__)

_TENSOR_TYPES = {
    "fp32": GGMLQuantizationType.F32,
    "fp16": GGMLQuantizationType.F16,
    "bf16": GGMLQuantizationType.BF16,
    "q8_0": GGMLQuantizationType.Q8_0,
}
_FILE_TYPES = {
    "fp32": LlamaFileType.ALL_F32,
    "fp16": LlamaFileType.MOSTLY_F16,
    "bf16": LlamaFileType.MOSTLY_BF16,
    "q8_0": LlamaFileType.MOSTLY_Q8_0,
}
# Q8_0 stores each block of 32 values as int8, with one fp16 scale.
_Q8_BLOCK_VALUES, _Q8_BLOCK_BYTES = GGML_QUANT_SIZES[GGMLQuantizationType.Q8_0]


def export_gguf(path: Path, checkpoint: Checkpoint, dtype: str | None) -> None:
    family, config = choose_gguf_family(checkpoint.source, checkpoint.config)
    write_gguf(path, checkpoint, dtype, family, config, gguf_vocabulary(checkpoint.tokenizer))


def write_gguf(
    path: Path,
    checkpoint: Checkpoint,
    dtype: str | None,
    family: Family,
    config: ModelConfig,
    vocabulary: Vocabulary,
) -> None:
    """Write one tensor at a time, then read them all back."""
    assert family.gguf
    # Padding rows are dropped, since llama.cpp would sample them.
    config = replace(config, vocab_size=checkpoint.tokenizer.size)
    stored = checkpoint.weights.dtype("embed.weight")
    dtype = dtype or next(name for name, kind in FLOATS.items() if kind == stored.name)

    writer = GGUFWriter(path, family.gguf.architecture)
    writer.add_name(path.stem)
    writer.add_file_type(_FILE_TYPES[dtype])
    writer.add_quantization_version(GGML_QUANT_VERSION)
    write_gguf_config(writer, family, config)
    write_gguf_sampling(writer, checkpoint.info)
    add_vocabulary(writer, vocabulary)

    tensors = export_tensors(checkpoint.weights, family.gguf.layout, config, None)
    tensors |= {name: LazyTensor.of(name, array) for name, array in rope_tensors(config).items()}
    kinds = {name: _kind(name, tensor, dtype) for name, tensor in tensors.items()}
    if dtype == "q8_0" and (kept := [name for name, kind in kinds.items() if kind == "fp16"]):
        log.warning("Q8_0 needs rows of a multiple of 32 values, so these are fp16: %s.", listed(kept, 3))
    encoded = {name: _encoded(name, tensor, kinds[name]) for name, tensor in tensors.items()}
    for name, tensor in encoded.items():
        writer.add_tensor_info(name, tensor.shape, tensor.dtype, tensor.nbytes, _TENSOR_TYPES[kinds[name]])
    digests = {}
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, tensor in encoded.items():
            data = np.asarray(raw_bytes(tensor.make()))
            digests[name] = xxhash.xxh3_64_digest(data.data)
            writer.write_tensor_data(data)
            release(data)
    finally:
        writer.close()
    _read_back(path, digests)


def _kind(name: str, tensor: LazyTensor, dtype: str) -> str:
    """llama.cpp wants norms, biases and the position table in fp32."""
    if len(tensor.shape) == 1 or name.startswith("position_embd"):
        return "fp32"
    return "fp16" if dtype == "q8_0" and tensor.shape[1] % _Q8_BLOCK_VALUES else dtype


def _encoded(name: str, tensor: LazyTensor, kind: str) -> LazyTensor:
    """The tensor as the file holds it. A quantised one is rows of bytes."""

    def make() -> np.ndarray:
        array = tensor.make()
        result = _quantize(name, array) if kind == "q8_0" else cast(name, array, dtype_named(kind))
        if result is not array:
            release(array)
        return result

    if kind != "q8_0":
        return LazyTensor(tensor.shape, dtype_named(kind), make)
    rows, columns = tensor.shape
    return LazyTensor((rows, columns // _Q8_BLOCK_VALUES * _Q8_BLOCK_BYTES), np.dtype("uint8"), make)


def _quantize(name: str, matrix: np.ndarray) -> np.ndarray:
    largest_scale = np.array(max_abs(matrix) / 127, np.float32)
    cast(name, largest_scale, np.dtype("float16"))  # refuses one that overflows, which the package does not
    return quants.quantize(matrix, GGMLQuantizationType.Q8_0)


def _read_back(path: Path, digests: dict[str, bytes]) -> None:
    try:
        tensors = read_gguf(path).tensors
    except DamagedCheckpoint:
        raise ReadBackFailed(path, "the header") from None
    for name, digest in digests.items():
        if name not in tensors or xxhash.xxh3_64_digest(raw_bytes(as_stored(tensors[name]))) != digest:
            raise ReadBackFailed(path, name)
        release(as_stored(tensors[name]))
