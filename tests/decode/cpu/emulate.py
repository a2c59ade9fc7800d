"""A pytest plugin that runs the kernels as they are built for a newer x86 CPU, on one that has only AVX2.

EMULATE=avx512bw,avx512vnni pytest -p tests.decode.cpu.emulate tests/decode/cpu/test_backend.py

The kernels take that CPU's widths, layouts and tiles. Only its instructions are replaced, by their meaning.
"""

import os
from unittest import mock

from llvmlite import ir
from numba.core.registry import cpu_target

from slm_cli.decode.cpu import backend

codegen = cpu_target.target_context.codegen()
triple, cpu, features = codegen.magic_tuple()
claimed = [name for name in features.split(",") if "avx512" not in name and "vnni" not in name]
claimed += [f"+{name}" for name in os.environ["EMULATE"].split(",")]
with mock.patch.object(codegen, "magic_tuple", lambda: (triple, cpu, ",".join(claimed))):
    from slm_cli.decode.cpu.kernels import build, dot, simd
build.FEATURES = features

AVX2_NAMES = {"pmaddubs.w": "pmadd.ub.sw", "pshuf.b": "pshuf.b", "pmaddw.d": "pmadd.wd"}


def emulated_call(b, name, result, *args):
    instruction = name.removeprefix("llvm.x86.avx512.").rpartition(".")[0]
    if instruction in ("vpdpbusd", "vpdpwssd"):
        sums, first, second = args
        bits = 8 if instruction == "vpdpbusd" else 16
        count = simd.LANES * 32 // bits
        narrow, wide = ir.VectorType(ir.IntType(bits), count), ir.VectorType(simd.I32, count)
        widen_first = b.zext if instruction == "vpdpbusd" else b.sext
        products = b.mul(widen_first(b.bitcast(first, narrow), wide), b.sext(b.bitcast(second, narrow), wide))
        for start in range(32 // bits):
            sums = b.add(sums, simd.shuffle(b, products, range(start, count, 32 // bits)))
        return sums
    if instruction in AVX2_NAMES:
        half = ir.VectorType(result.element, result.count // 2)
        pieces = zip(*(simd.halves(b, arg) for arg in args), strict=True)
        low, high = (simd.call(b, f"llvm.x86.avx2.{AVX2_NAMES[instruction]}", half, *each) for each in pieces)
        return b.shuffle_vector(low, high, ir.VectorType(simd.I32, result.count)(list(range(result.count))))
    return simd.call(b, name, result, *args)


backend._MAX_COMPILERS = 1  # another process would compile for the real CPU
dot.call, dot._pinned = emulated_call, lambda b, sums: sums


def pytest_report_header():
    return f"emulating {simd.LANES} lanes, {'without' if dot.SUMS_IN_INT16 else 'with'} VNNI"
