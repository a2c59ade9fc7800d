"""The training device: its precision, speed and memory."""

import logging
import time
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from slm_cli.arch.config import ModelConfig
from slm_cli.arch.tensors import MATRIX_ROLES, tensor_table
from slm_cli.machine import usable_memory
from slm_cli.model.device import has_fast_bf16

log = logging.getLogger(__name__)

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

# Dense 16-bit TFLOP/s from NVIDIA's data sheets. The first name found in the card's name counts.
_PEAKS = {
    "H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "B200": 2250, "A100": 312,
    "L40S": 362, "V100": 125,
}  # fmt: skip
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
        if self.device.type == "mps":
            return "MPS"
        return (
            "CPU (1 thread)" if torch.get_num_threads() == 1 else f"CPU ({torch.get_num_threads()} threads)"
        )

    @property
    def memory(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.mem_get_info(self.device)[0] + torch.cuda.memory_reserved(self.device)
        return torch.mps.recommended_max_memory() if self.device.type == "mps" else usable_memory()

    def loss_chunk_size(self, config: ModelConfig) -> int:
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


def for_model(hardware: Hardware, config: ModelConfig, precision: str) -> Hardware:
    """`hardware`, unless the model is one that bf16 would ruin. `precision` is the recipe's."""
    if not config.needs_fp32 or hardware.precision == "fp32":
        return hardware
    if precision == "auto":
        return find_hardware(hardware.device, "fp32")
    if precision == "bf16":
        log.warning("Models of this family lose much of their accuracy in bf16. Remove train.precision.")
    return hardware


def restoring_generators(device: torch.device) -> AbstractContextManager[None]:
    """A block after which torch's random generators are as they were."""
    if device.type == "cpu":
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng([device], device_type=device.type)


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed the CPU and this device. `torch.manual_seed` would reseed every other GPU too."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def flops_per_token(config: ModelConfig, context: int) -> int:
    """Forward and backward, counting attention as PaLM's MFU does."""
    weights = sum(spec.size for spec in tensor_table(config).values() if spec.role in MATRIX_ROLES)
    return 6 * (weights + config.vocab_size * config.n_embd) + 12 * config.n_layer * config.q_dim * context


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
