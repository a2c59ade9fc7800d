# mypy: allow-untyped-defs, allow-incomplete-defs
"""Kernel launches as data, and what the kernels need to know about the GPU.

From compute capability 9.0, each kernel starts while the one before it still runs (programmatic dependent
launch, PDL): it fetches its weights, and only then waits for its input. That is safe under one rule:

    Before `wait_for_input`, a kernel reads only what no kernel of the same replay writes, and writes
    nothing. Every kernel that is launched with `launch_pdl` calls `wait_for_input`.
"""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any, NamedTuple, Self

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from slm_cli.machine import usable_cpus

# A pass runs one token in each row. These are the columns of its int32 `inputs`.
TOKEN, POSITION, SLOT, INPUT_COLUMNS = (tl.constexpr(column) for column in range(4))
NO_SLOT = -1  # marks a row of padding, which must leave the cache and the samplers alone


class Gpu(NamedTuple):
    capability: int  # 90 for compute capability 9.0
    shared_memory: int  # the most bytes that one block may have

    @classmethod
    def of(cls, device: torch.device) -> Self:
        if device.type != "cuda":
            return cls(80, 163 << 10)  # the interpreter has no limits, but no PDL either
        major, minor = torch.cuda.get_device_capability(device)
        properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
        return cls(10 * major + minor, properties["max_shared_mem"])

    @property
    def has_pdl(self) -> bool:
        return self.capability >= 90


@triton.jit
def wait_for_input(PDL: tl.constexpr):
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


class Launch:
    """A kernel with its grid and arguments. With `pdl`, the kernel must have a parameter named PDL."""

    def __init__(
        self, kernel: Any, grid: tuple[int, ...], *args: object, pdl: bool | None = None, **options: object
    ) -> None:
        self.kernel, self.grid, self.args, self.options = kernel, grid, args, options
        options["enable_fp_fusion"] = True  # the default until Triton 3.10, which 3.9 warns of
        if pdl is not None:  # one switch sets both the launch attribute and the wait, so they cannot differ
            options["PDL"] = pdl
            if pdl:
                options["launch_pdl"] = True

    def run(self) -> None:
        self.kernel[self.grid](*self.args, **self.options)

    def compile(self) -> Any:
        return self.kernel.warmup(*self.args, grid=self.grid, **self.options)

    @property
    def variant(self) -> tuple[object, ...]:
        """Equal for launches that share their machine code, such as the same step of two layers."""
        args = [arg.dtype if isinstance(arg, torch.Tensor) else arg for arg in self.args]
        return self.kernel.fn, *args, *self.options.items()


def compile_in_parallel(launches: Iterable[Launch], device: torch.device) -> None:
    """Fill Triton's caches. A kernel that fails here is compiled again, and raises, when it is launched."""

    def compile(launch: Launch) -> None:
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            launch.compile()

    with ThreadPoolExecutor(min(8, usable_cpus())) as pool:
        for launch in {launch.variant: launch for launch in launches}.values():
            pool.submit(compile, launch)
