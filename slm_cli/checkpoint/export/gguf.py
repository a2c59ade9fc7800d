"""A GGUF file for llama.cpp."""

import logging
import math
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
import xxhash
from gguf import GGML_QUANT_SIZES, GGML_QUANT_VERSION, GGMLQuantizationType, GGUFWriter, LlamaFileType, quants

from slm_cli.checkpoint.containers.arrays import (
    FLOATS,
    LazyTensor,
    cast,
    dtype_named,
    map_file,
    max_abs,
    raw_bytes,
    release,
)
from slm_cli.checkpoint.errors import ReadBackFailed, listed
from slm_cli.checkpoint.export.gguf_vocabulary import add_vocabulary
from slm_cli.checkpoint.gguf_config import choose_gguf_family, rope_tensors, write_gguf_config
from slm_cli.checkpoint.weights import Checkpoint, export_tensors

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


def write_gguf(path: Path, checkpoint: Checkpoint, dtype: str | None) -> None:
    """Write one tensor at a time, then read them all back."""
    family, config = choose_gguf_family(checkpoint.source, checkpoint.config)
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
    add_vocabulary(writer, checkpoint.tokenizer)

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
    _read_back(path, encoded, digests, writer.data_alignment)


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


def _read_back(path: Path, tensors: dict[str, LazyTensor], digests: dict[str, bytes], alignment: int) -> None:
    """From the end of the file, where the tensors lie in order. The package's reader takes seconds."""
    data = map_file(path)
    start = len(data)
    for name, tensor in reversed(tensors.items()):
        start -= math.ceil(tensor.nbytes / alignment) * alignment
        written = data[start : start + tensor.nbytes]
        if start < 0 or xxhash.xxh3_64_digest(written.data) != digests[name]:
            raise ReadBackFailed(path, name)
        release(written)
    magic, _version, tensor_count = struct.unpack_from("<4sIQ", data.data)
    if (magic, tensor_count) != (b"GGUF", len(tensors)):
        raise ReadBackFailed(path, "the header")
