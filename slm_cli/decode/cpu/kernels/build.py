"""From a kernel's source to an object file that runs without Numba."""

from importlib import import_module
from typing import get_type_hints

import llvmlite.binding as llvm
from numba import cfunc, types

from slm_cli.decode.cpu.kernels.simd import CPU, FEATURES, OPTIONS, TRIPLE


def lower(name: str, variant: tuple[object, ...], symbol: str) -> llvm.ModuleRef:
    """The optimised IR of what `module.factory(*variant)` returns, as the C function `symbol`."""
    module_name, factory = name.split(".")
    source = getattr(import_module(f"{__package__}.{module_name}"), factory)(*variant)
    hints = get_type_hints(source, include_extras=True)
    del hints["return"]
    arguments = [types.int64 if hint is int else hint.__metadata__[0] for hint in hints.values()]
    compiled = cfunc(types.void(*arguments), **OPTIONS)(source)
    module = llvm.parse_assembly(compiled.inspect_llvm())
    module.get_function(compiled.native_name).name = symbol
    # What is left of Numba's wrappers is dead, and would need Numba's run time in order to link.
    for value in (*module.functions, *module.global_variables):
        if value.name != symbol and not value.is_declaration:
            value.linkage = "internal"
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(_machine(), llvm.create_pipeline_tuning_options()))
    return module


def assemble(module: llvm.ModuleRef) -> bytes:
    code: bytes = _machine().emit_object(module)
    return code


def _machine() -> llvm.TargetMachine:
    return llvm.Target.from_triple(TRIPLE).create_target_machine(CPU, FEATURES, opt=2, jit=True)
