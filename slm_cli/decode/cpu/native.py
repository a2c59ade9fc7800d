"""Kernels as machine code: compiled on first use, kept in the user's cache, loaded without Numba.

Numba's own cache misses edits to the functions that a kernel calls, and importing Numba to read it
takes longer than loading a model. So the cache here is named after everything that the code depends on.
"""

import logging
import os
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import xxhash

from slm_cli.errors import SlmError
from slm_cli.files import atomic, cache_dir

log = logging.getLogger(__name__)

_lock = threading.Lock()
_addresses: dict[str, int] = {}


def kernel(name: str, *variant: object) -> int:
    """The address of the kernel that `kernels.<name>(*variant)` describes."""
    symbol = "_".join(["slm", *name.split("."), *map(str, variant)])
    if symbol in _addresses:  # without the lock, which a forked child may find held for ever
        return _addresses[symbol]
    with _lock:
        if symbol not in _addresses:
            code = _machine_code(name, variant, symbol)
            _linker().add_object_file(llvm.ObjectFileRef.from_data(code))
            _linker().finalize_object()
            _addresses[symbol] = _linker().get_function_address(symbol)
        return _addresses[symbol]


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


def _machine_code(name: str, variant: tuple[object, ...], symbol: str) -> bytes:
    """A cached file is a digest and then the code. One that is missing or damaged is compiled again."""
    path = cache_dir() / "kernels" / _fingerprint() / f"{symbol}.bin"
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
