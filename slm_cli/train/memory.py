"""How much memory a step takes, and the micro-batch that fits."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from slm_cli.arch.adapters import count_adapter_parameters
from slm_cli.arch.config import ModelConfig
from slm_cli.arch.tensors import (
    GATED_ACTIVATIONS,
    MATRIX_ROLES,
    count_parameters,
    count_table_parameters,
    tensor_table,
)
from slm_cli.errors import SlmError, is_out_of_memory
from slm_cli.model.device import MAX_INNER_SIZE
from slm_cli.numbers import short_bytes, short_count
from slm_cli.recipe import TrainSection
from slm_cli.train.hardware import Hardware

log = logging.getLogger(__name__)

_MICRO_TOKENS = {"cuda": 65_536, "mps": 8192, "cpu": 1024}  # beyond these, a pass gets no faster
_FP32_BYTES, _FROZEN_BYTES = 4, 2


def estimate_memory(config: ModelConfig, train: TrainSection, hardware: Hardware, tokens: int) -> int:
    """Peak bytes on the device for a micro-batch of `tokens`."""
    value_bytes, is_cuda = hardware.dtype.itemsize, hardware.device.type == "cuda"
    # Weights, gradients and two moments in fp32, and the weights again if the arithmetic has 16 bits.
    parameter_bytes = 4 * _FP32_BYTES + (value_bytes if value_bytes < _FP32_BYTES else 0)
    tables = count_table_parameters(config)
    state = (count_parameters(config) - tables) * parameter_bytes
    # A lookup table has no moments. Off the CPU it has a dense gradient, and another while that accumulates.
    # On a CPU that room goes to the moving average and to the copy made while it is swapped in.
    state += tables * 3 * _FP32_BYTES
    # The fused loss has its own copy of the head, a sum of the head's gradients, and one chunk's gradient.
    head = 3 * _FP32_BYTES * config.vocab_size * config.n_embd
    if train.lora_rank:
        adapters = count_adapter_parameters(config, train.lora_rank)
        state, head = _FROZEN_BYTES * count_parameters(config) + adapters * parameter_bytes, 0
    # Logits and their gradient, and the log-probabilities in fp32.
    logit_bytes = 2 * (value_bytes if is_cuda else _FP32_BYTES) + _FP32_BYTES
    logits = min(tokens, hardware.loss_chunk_size(config)) * config.vocab_size * logit_bytes

    per_block = _saved_activations(config) if is_cuda else _unfused_activations(config)
    per_layer = config.n_embd if train.activation_checkpointing else per_block
    # The backward pass works on one more block's worth.
    activations = per_block + config.n_layer * per_layer
    return state + head + logits + tokens * activations * value_bytes


def _saved_activations(config: ModelConfig) -> int:
    """The values that one block keeps of each token for its backward pass."""
    norms = 4 * config.n_embd  # the input and output of both
    qkv = config.q_dim + 2 * config.kv_dim
    # As projected, Q and K again once rotated, and the output.
    attention = qkv + (config.q_dim + config.kv_dim) + config.q_dim
    # The activation's input and output, and a gate if there is one.
    feed_forward = (3 if config.activation in GATED_ACTIVATIONS else 2) * config.ffn_dim
    return norms + attention + feed_forward


def _unfused_activations(config: ModelConfig) -> int:
    """Off CUDA about twice as much is in use, counting unfused steps and the allocator's gaps."""
    return 10 * config.n_embd + 4 * (config.q_dim + 2 * config.kv_dim) + 4 * config.ffn_dim


def choose_micro_batch(config: ModelConfig, train: TrainSection, hardware: Hardware, context: int) -> int:
    """The most sequences to put through the model at once."""
    if train.micro_batch != "auto":
        sequences = limit_micro_batch(train.micro_batch, config, hardware, context)
        if sequences < train.micro_batch:
            log.info("%s takes a micro-batch of at most %d; the batch stays.", hardware.name, sequences)
        return sequences
    tokens = _MICRO_TOKENS[hardware.device.type] * max(1, 512 // config.n_embd)
    if hardware.device.type == "cpu":
        tokens *= max(1, torch.get_num_threads() // 4)
    sequences, most = max(1, tokens // context), room(hardware)
    while sequences > 1 and estimate_memory(config, train, hardware, sequences * context) > most:
        sequences //= 2
    return limit_micro_batch(sequences, config, hardware, context)


def room(hardware: Hardware) -> float:
    """The bytes that a step may plan to use."""
    return 0.8 * hardware.memory


def balanced_micro_batch(rows: int, limit: int) -> int:
    """The size that splits `rows` into the fewest micro-batches of at most `limit`, as equal as can be."""
    passes = math.ceil(rows / limit)
    return math.ceil(rows / passes)


def limit_micro_batch(sequences: int, config: ModelConfig, hardware: Hardware, context: int) -> int:
    """At most `sequences`, and few enough that the device gets every matrix product right.

    A weight's gradient is a product whose inner size is the number of tokens in the micro-batch.
    """
    limit = MAX_INNER_SIZE.get(hardware.device.type)
    if limit is None:
        return sequences
    matrices = [spec for spec in tensor_table(config).values() if spec.role in MATRIX_ROLES]
    widest = max(max(spec.shape) for spec in matrices)
    if max(context, widest) > limit:
        raise SlmError(
            f"{hardware.name} can give wrong gradients when the context ({context:,}) or the widest layer "
            f"({widest:,}) is above {limit:,}. Lower train.context or the model's width, or add --device cpu."
        )
    return min(sequences, limit // context)


def check_fits(config: ModelConfig, train: TrainSection, hardware: Hardware) -> None:
    """Refuse at once a model whose weights, gradients and momentum alone are too large."""
    parameters = count_parameters(config)
    least = _FP32_BYTES * (3 * parameters - 2 * count_table_parameters(config))
    remedy = "Lower model.n_layer or model.n_embd"
    if train.lora_rank:
        least, remedy = _FROZEN_BYTES * parameters, "Start from a smaller model"
    elif train.init_from:
        remedy = "Train adapters alone, with --set train.lora_rank=16"
    if least > hardware.memory:
        raise SlmError(
            f"Training {short_count(parameters)} parameters needs over {short_bytes(least)}, and "
            f"{hardware.name} has {short_bytes(hardware.memory)}. {remedy}."
        )


@contextmanager
def reporting_memory() -> Iterator[None]:
    """For running out where a smaller micro-batch would not help."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise SlmError(
            "Out of memory for the model and its optimizer. Close other programs and repeat the command, "
            "or lower model.n_layer or model.n_embd. When fine-tuning, set train.lora_rank=16."
        ) from error
