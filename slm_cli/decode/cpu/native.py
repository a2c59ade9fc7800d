"""Kernels as machine code: compiled on first use, kept in the user's cache, loaded without Numba.

Numba's own cache misses edits to the functions that a kernel calls, and importing Numba to read it
takes longer than loading a model. So the cache here is named after everything that the code depends on.
"""

import logging
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from subprocess import DEVNULL

import llvmlite
import llvmlite.binding as llvm
import xxhash

from slm_cli.errors import SlmError
from slm_cli.files import atomic, cache_dir

log = logging.getLogger(__name__)

_lock = threading.Lock()
_addresses: dict[str, int] = {}


def kernel(name: str, *variant: str) -> int:
    """The address of the kernel that `kernels.<name>(*variant)` describes."""
    symbol = _symbol(name, *variant)
    if symbol in _addresses:  # without the lock, which a forked child may find held for ever
        return _addresses[symbol]
    with _lock:
        if symbol not in _addresses:
            code = _machine_code(name, variant, symbol)
            _linker().add_object_file(llvm.ObjectFileRef.from_data(code))
            _linker().finalize_object()
            _addresses[symbol] = _linker().get_function_address(symbol)
        return _addresses[symbol]


def compile_together(kernels: Sequence[tuple[str, ...]], processes: int) -> None:
    """Fill the cache with several processes, since Numba uses one core. Name the slowest kernels first.

    This only saves time: `kernel` compiles whatever is still missing when it is asked for.
    """
    missing = [
        each for each in kernels if not (_symbol(*each) in _addresses or _path(_symbol(*each)).exists())
    ]
    own, *shares = (missing[first::processes] for first in range(processes))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    with ExitStack() as helpers:
        for share in filter(None, shares):
            command = [sys.executable, "-P", "-m", __name__, *map(" ".join, share)]
            with suppress(OSError):
                helper = subprocess.Popen(
                    command, env=environment, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL
                )
                helpers.enter_context(helper)
        for each in own:
            kernel(*each)


def has_wide_vectors() -> bool:
    """Whether this CPU unpacks bf12 faster than it reads it, and multiplies int16 faster than floats."""
    features = os.environ.get("NUMBA_CPU_FEATURES", llvm.get_host_cpu_features().flatten())
    return "+avx2" in features.split(",")


@cache
def _fingerprint() -> str:
    here = Path(__file__).parent
    sources = [here / "layout.py", Path(__file__), *sorted(here.glob("kernels/*.py"))]
    settings = [os.environ.get(f"NUMBA_{name}") for name in ("CPU_NAME", "CPU_FEATURES", "ENABLE_AVX", "OPT")]
    target = llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    facts = [llvmlite.__version__, target, settings, [source.read_bytes() for source in sources]]
    return xxhash.xxh3_64_hexdigest(repr(facts).encode())


def _symbol(name: str, *variant: str) -> str:
    return "_".join(["slm", *name.split("."), *variant])


def _path(symbol: str) -> Path:
    return cache_dir() / "kernels" / _fingerprint() / f"{symbol}.bin"


def _machine_code(name: str, variant: tuple[str, ...], symbol: str) -> bytes:
    """A cached file is a digest and then the code. One that is missing or damaged is compiled again."""
    path = _path(symbol)
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:8] == xxhash.xxh3_64_digest(stored[8:]):
            return stored[8:]
    _say_once(
        logging.INFO, "Compiling CPU kernels for this kind of model. Only the first run waits for that."
    )
    from slm_cli.decode.cpu.kernels.build import assemble, lower

    code = assemble(lower(name, variant, symbol))
    try:
        with atomic(path) as draft:
            draft.write_bytes(xxhash.xxh3_64_digest(code) + code)
    except SlmError:
        advice = "so every run compiles them. Set SLM_CACHE to a folder that can be written."
        _say_once(logging.WARNING, f"Cannot keep the CPU kernels in {path.parent}, {advice}")
    return code


@cache
def _say_once(level: int, message: str) -> None:
    log.log(level, "%s", message)


@cache
def _linker() -> llvm.ExecutionEngine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        kernel(*argument.split())
