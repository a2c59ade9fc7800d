"""The training device: its precision, speed and memory, and the micro-batch that fits it."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from slm_cli.arch.config import ModelConfig
from slm_cli.arch.tensors import count_parameters, tensor_table
from slm_cli.errors import SlmError, is_out_of_memory
from slm_cli.machine import usable_memory
from slm_cli.model.device import MAX_INNER_SIZE, has_fast_bf16
from slm_cli.numbers import short_bytes, short_count
from slm_cli.recipe import TrainSection

log = logging.getLogger(__name__)

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

# Dense 16-bit TFLOP/s from NVIDIA's data sheets. The first name found in the card's name counts.
_PEAKS = {
    "H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "B200": 2250, "A100": 312,
    "L40S": 362, "V100": 125,
}  # fmt: skip
_MICRO_TOKENS = {"cuda": 65_536, "mps": 8192, "cpu": 1024}  # beyond these, a pass gets no faster
_MATMUL_SIZE = {"cuda": 4096, "mps": 2048, "cpu": 512}
TYPICAL_MFU = 0.4  # for estimates made before the first step


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str
    peak_flops: float

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def name(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return f"CPU ({torch.get_num_threads()} threads)" if self.device.type == "cpu" else "MPS"

    @property
    def memory(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.mem_get_info(self.device)[0] + torch.cuda.memory_reserved(self.device)
        return torch.mps.recommended_max_memory() if self.device.type == "mps" else usable_memory()

    def loss_rows(self, config: ModelConfig) -> int:
        """How many positions' logits exist at once. Fewer than this starve the matrix units."""
        return 8192 if self.device.type == "cuda" else max(256, (1 << 21) // config.vocab_size)


def find_hardware(device: torch.device, precision: str) -> Hardware:
    if precision == "auto":
        precision = "bf16" if has_fast_bf16(device) else "fp16" if device.type == "cuda" else "fp32"
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
        listed = next((peak * 1e12 for card, peak in _PEAKS.items() if card in name), None)
        if listed and precision != "fp32":
            return Hardware(device, precision, listed)
    return Hardware(device, precision, _measure_matmul(device, DTYPES[precision]))


@contextmanager
def torch_settings(hardware: Hardware) -> Iterator[None]:
    """Allow TF32 beside 16-bit arithmetic. That setting and the random generators are restored afterwards."""
    device = hardware.device
    precision = torch.get_float32_matmul_precision() if device.type == "cuda" else None
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cuda"):
        if precision:
            torch.set_float32_matmul_precision("highest" if hardware.precision == "fp32" else "high")
        try:
            yield
        finally:
            if precision:
                torch.set_float32_matmul_precision(precision)


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed the CPU and this device. `torch.manual_seed` would reseed every other GPU too."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def flops_per_token(config: ModelConfig, context: int) -> int:
    """Forward and backward, counting attention as PaLM's MFU does."""
    weights = sum(spec.size for spec in tensor_table(config).values() if spec.role in ("matrix", "residual"))
    return 6 * (weights + config.vocab_size * config.n_embd) + 12 * config.n_layer * config.q_dim * context


def estimate_memory(config: ModelConfig, train: TrainSection, hardware: Hardware, tokens: int) -> int:
    """Peak bytes on the device for a micro-batch of `tokens`."""
    value_bytes, is_cuda = hardware.dtype.itemsize, hardware.device.type == "cuda"
    half_precision_copy = 2 if value_bytes == 2 else 0
    state = count_parameters(config) * (16 + half_precision_copy)  # fp32 weights, gradients and two moments
    head = 12 * config.vocab_size * config.n_embd  # the loss's own copy of the head, and its gradients
    logits = min(tokens, hardware.loss_rows(config)) * config.vocab_size * (8 if is_cuda else 12)

    per_block = _saved_activations(config) if is_cuda else _unfused_activations(config)
    per_layer = config.n_embd if train.activation_checkpointing else per_block
    activations = (
        per_block + config.n_layer * per_layer
    )  # one more block's worth is in use in the backward pass
    return state + head + logits + tokens * activations * value_bytes


def _saved_activations(config: ModelConfig) -> int:
    """The values that one block keeps of each token for its backward pass."""
    norms = 4 * config.n_embd  # the input and output of both
    qkv = config.q_dim + 2 * config.kv_dim
    attention = (
        qkv + (config.q_dim + config.kv_dim) + config.q_dim
    )  # as projected, Q and K rotated, the output
    feed_forward = (3 if config.activation == "swiglu" else 2) * config.ffn_dim  # around the activation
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
    sequences, room = max(1, tokens // context), 0.8 * hardware.memory
    while sequences > 1 and estimate_memory(config, train, hardware, sequences * context) > room:
        sequences //= 2
    return limit_micro_batch(sequences, config, hardware, context)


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
    matrices = [spec for spec in tensor_table(config).values() if spec.role in ("matrix", "residual")]
    widest = max(max(spec.shape) for spec in matrices)
    if max(context, widest) > limit:
        raise SlmError(
            f"{hardware.name} can give wrong gradients when the context ({context:,}) or the widest layer "
            f"({widest:,}) is above {limit:,}. Lower train.context or the model's width, or add --device cpu."
        )
    return min(sequences, limit // context)


def check_fits(config: ModelConfig, hardware: Hardware) -> None:
    """Refuse at once a model whose weights, gradients and momentum alone are too large."""
    parameters = count_parameters(config)
    if 12 * parameters > hardware.memory:
        raise SlmError(
            f"Training {short_count(parameters)} parameters needs over {short_bytes(12 * parameters)}, and "
            f"{hardware.name} has {short_bytes(hardware.memory)}. Lower model.n_layer or model.n_embd."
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
            "or lower model.n_layer or model.n_embd."
        ) from error


def _measure_matmul(device: torch.device, dtype: torch.dtype) -> float:
    """The device's FLOP/s on a square matrix product."""
    is_emulated = device.type == "cpu" and dtype != torch.float32 and not has_fast_bf16(device)
    size = 64 if is_emulated else _MATMUL_SIZE[device.type]
    square = torch.rand(size, size, dtype=dtype, device=device, generator=torch.Generator(device))
    times = []
    for _ in range(8):
        start = time.perf_counter()
        (square @ square)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)
