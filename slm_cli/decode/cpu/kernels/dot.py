"""Integer dot products, by the best instruction that the CPU has. Every sum is exact.

x86 multiplies unsigned bytes by signed ones, so there int8 weights are stored with 128 added, and a sum
starts from minus 128 times the sum of its inputs.
"""

from llvmlite import ir

from slm_cli.decode.cpu.kernels.simd import I8, I16, I32, INTS, LANES, call, has, shuffle

BYTES, SHORTS = ir.VectorType(I8, 4 * LANES), ir.VectorType(I16, 2 * LANES)

_VNNI = has("avx512vnni") if LANES == 16 else LANES == 8 and has("avxvnni")
_BITS = 32 * LANES

SUMS_IN_INT16 = has("ssse3") and not _VNNI
"""Whether bytes are summed by `add_byte_pairs`, a segment at a time, and not by `add_quads`."""

WEIGHT_BIAS = 128 if has("ssse3") or _VNNI else 0

SEGMENTS = 4
"""A group's steps are cut into this many segments. In one, half of a lane sums eight products."""

# Scales keep the sums from overflowing. By Cauchy-Schwarz, a sum is at most the product of the norms of its
# weights and its inputs, so those norms are limited, with a little left over for rounding. After a rotation,
# that costs hardly any more precision than limiting each value does.
INT8_WEIGHT_NORM, INT8_INPUT_NORM = 200, 160  # of eight values, where their sum has 16 bits
INT16_WEIGHT_NORM, INT16_INPUT_NORM = 65400, 32760  # of a group, whose sum must fit in 32 bits


def _x86(b: ir.IRBuilder, names: tuple[str, str, str], result: ir.Type, *args: ir.Value) -> ir.Value:
    """An instruction by its names for registers of 128, 256 and 512 bits."""
    return call(b, "llvm.x86." + names[(4, 8, 16).index(LANES)], result, *args)


def multiply_byte_pairs(b: ir.IRBuilder, unsigned: ir.Value, signed: ir.Value) -> ir.Value:
    """The 16-bit sums of neighbouring products. They saturate, which the inputs' scale must rule out."""
    names = "ssse3.pmadd.ub.sw.128", "avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512"
    return _x86(b, names, SHORTS, b.bitcast(unsigned, BYTES), b.bitcast(signed, BYTES))


def look_up_bytes(b: ir.IRBuilder, table: list[int], indices: ir.Value) -> ir.Value:
    """table[index] for each byte, from a table of sixteen."""
    names = "ssse3.pshuf.b.128", "avx2.pshuf.b", "avx512.pshuf.b.512"
    return _x86(b, names, BYTES, BYTES(table * (LANES // 4)), b.bitcast(indices, BYTES))


def add_pairs(b: ir.IRBuilder, sums: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
    """In each lane, sums + the dot product of two pairs of int16."""
    if _VNNI:
        return call(
            b, f"llvm.x86.avx512.vpdpwssd.{_BITS}", INTS, sums, b.bitcast(x, INTS), b.bitcast(y, INTS)
        )
    x, y = b.bitcast(x, SHORTS), b.bitcast(y, SHORTS)
    if has("sse2"):
        products = _x86(b, ("sse2.pmadd.wd", "avx2.pmadd.wd", "avx512.pmaddw.d.512"), INTS, x, y)
        return _pinned(b, b.add(sums, products))
    return _add_products(b, sums, x, y)


def add_byte_pairs(b: ir.IRBuilder, sums: ir.Value, weights: ir.Value, inputs: ir.Value) -> ir.Value:
    """In each half of a lane, sums + the dot product of two bytes with two, modulo 2**16."""
    products = multiply_byte_pairs(b, weights, inputs)
    return _pinned(b, b.bitcast(b.add(b.bitcast(sums, SHORTS), products), INTS))


def add_quads(b: ir.IRBuilder, sums: ir.Value, weights: ir.Value, inputs: ir.Value) -> ir.Value:
    """In each lane, sums + the dot product of four bytes with four."""
    if _VNNI:
        return call(b, f"llvm.x86.avx512.vpdpbusd.{_BITS}", INTS, sums, weights, inputs)
    weights, inputs = b.bitcast(weights, BYTES), b.bitcast(inputs, BYTES)
    if has("dotprod"):
        return call(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", INTS, sums, weights, inputs)
    return _add_products(b, sums, weights, inputs)


def _pinned(b: ir.IRBuilder, sums: ir.Value) -> ir.Value:
    """An optimisation barrier. LLVM would regroup a chain of sums as a tree, and run out of registers."""
    return b.asm(ir.FunctionType(INTS, [INTS]), "", "=v,0", [sums], side_effect=True)


def _add_products(b: ir.IRBuilder, sums: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
    """Portable IR: widen, multiply, and add neighbours until one is left for each lane."""
    wide = ir.VectorType(I32, x.type.count)
    terms = b.mul(b.sext(x, wide), b.sext(y, wide))
    while terms.type.count > LANES:
        terms = b.add(*(shuffle(b, terms, range(first, terms.type.count, 2)) for first in (0, 1)))
    return b.add(sums, terms)
