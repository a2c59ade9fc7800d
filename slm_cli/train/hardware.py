"""How to run on this device: precision, compilation and micro-batch, and what they will cost."""

import ctypes
import logging
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from slm_cli.arch.config import ModelConfig
from slm_cli.arch.tensors import count_parameters, tensor_table
from slm_cli.errors import SlmError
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
_COMPILE_REPAID_AFTER = {"cuda": 10, "cpu": 900}  # seconds of arithmetic at the peak rate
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
        torch.set_float32_matmul_precision("highest" if precision == "fp32" else "high")
        name = torch.cuda.get_device_name(device)
        listed = next((peak * 1e12 for card, peak in _PEAKS.items() if card in name), None)
        if listed and precision != "fp32":
            return Hardware(device, precision, listed)
    return Hardware(device, precision, _measure_matmul(device, DTYPES[precision]))


def flops_per_token(config: ModelConfig, context: int) -> int:
    """Forward and backward, counting attention as PaLM's MFU does."""
    weights = sum(spec.size for spec in tensor_table(config).values() if spec.role in ("matrix", "residual"))
    return 6 * (weights + config.vocab_size * config.n_embd) + 12 * config.n_layer * config.q_dim * context


def estimate_memory(config: ModelConfig, train: TrainSection, hardware: Hardware, tokens: int) -> int:
    """Peak bytes on the device for a micro-batch of `tokens`."""
    width, head = hardware.dtype.itemsize, config.vocab_size * config.n_embd
    half_precision_copy = 2 if width == 2 else 0
    state = count_parameters(config) * (16 + half_precision_copy)  # fp32 weights, gradients and two moments
    loss = 12 * head + min(tokens, hardware.loss_rows(config)) * config.vocab_size * 12
    block = 10 * config.n_embd + 4 * (config.q_dim + 2 * config.kv_dim) + 4 * config.ffn_dim
    kept = block + config.n_layer * (config.n_embd if train.activation_checkpointing else block)
    return state + loss + tokens * kept * width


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


def choose_compile(train: TrainSection, hardware: Hardware, flops: float) -> bool:
    """Under "auto", compile when a run of `flops` is long enough to repay it and a compiler works."""
    kind = hardware.device.type
    repaid = kind in _COMPILE_REPAID_AFTER and flops / hardware.peak_flops > _COMPILE_REPAID_AFTER[kind]
    if not (repaid if train.compile == "auto" else train.compile):
        return False
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=hardware.device))
    except Exception as error:  # what a missing C++ compiler, header or Triton raises is not documented
        cause = f"torch.compile does not work here ({str(error).strip().partition(chr(10))[0]})"
        if train.compile is True:
            raise SlmError(f"{cause}. Set train.compile=false.") from error
        log.warning("%s; running eagerly.", cause)
        return False
    return True


def is_out_of_memory(error: Exception) -> bool:
    """Only CUDA has a class for it."""
    phrases = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(p in str(error) for p in phrases)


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


def keep_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the system, only to fault it in again next step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_threshold, 2**30)


def _measure_matmul(device: torch.device, dtype: torch.dtype) -> float:
    size = {"cuda": 4096, "mps": 2048, "cpu": 512 if has_fast_bf16(device) or dtype.itemsize == 4 else 64}
    square = torch.rand(size[device.type], size[device.type], dtype=dtype, device=device)
    times = []
    for _ in range(8):
        start = time.perf_counter()
        (square @ square)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * len(square) ** 3 / min(times)
