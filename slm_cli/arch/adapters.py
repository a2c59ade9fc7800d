"""LoRA (Hu et al., 2021) in terms of the tensor table: each matrix W of a block becomes W + scale · B A."""

from dataclasses import dataclass

from slm_cli.arch.config import ModelConfig
from slm_cli.arch.tensors import MATRIX_ROLES, TensorSpec, tensor_table


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


def adapted_matrices(config: ModelConfig) -> dict[str, TensorSpec]:
    """Every matrix inside the blocks. The embedding and the head have no adapters."""
    return {name: spec for name, spec in tensor_table(config).items() if spec.role in MATRIX_ROLES}


def factor_names(matrix: str) -> tuple[str, str]:
    """The names of a matrix's A and B. They are the stored format, and never change."""
    module = matrix.removesuffix(".weight")
    return f"{module}.lora_a", f"{module}.lora_b"


def adapter_table(config: ModelConfig, rank: int) -> dict[str, TensorSpec]:
    """The tensors that train. The parts of a fused matrix share one A, and each has its own rows of B."""
    table = {}
    for name, spec in adapted_matrices(config).items():
        (outputs, inputs), (a, b) = spec.shape, factor_names(name)
        table[a] = TensorSpec((rank, inputs), "matrix", "adapters", (rank,))
        table[b] = TensorSpec((outputs, rank), "matrix", "adapters", spec.parts)
    return table


def count_adapter_parameters(config: ModelConfig, rank: int) -> int:
    return sum(spec.size for spec in adapter_table(config, rank).values())
