"""The Walsh-Hadamard transform of a group, which int8 applies to both weights and inputs, as QuaRot does.

It is a rotation, times 8, so dot products only grow 64-fold. But it spreads an outlier over the whole group,
which would otherwise get a scale so coarse that the other values round to nothing.
"""

from llvmlite import ir
from numba import types

from slm_cli.decode.cpu.kernels.simd import (
    FLOATS,
    LANES,
    Floats,
    inline,
    multiply_add,
    offset,
    primitive,
    read,
    shuffle,
    write,
)
from slm_cli.decode.cpu.layout import GROUP

_RADIX = 8  # vectors that are combined in registers; two such passes cover a group


def _across_vectors(b: ir.IRBuilder, vectors: list[ir.Value]) -> list[ir.Value]:
    """One butterfly for each bit of an index: a vector meets the one whose index differs in that bit."""
    for bit in _bits(len(vectors)):
        vectors = [
            b.fsub(vectors[index ^ bit], own) if index & bit else b.fadd(own, vectors[index ^ bit])
            for index, own in enumerate(vectors)
        ]
    return vectors


def _within_vector(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """The same between lanes."""
    for bit in _bits(LANES):
        partners = shuffle(b, x, [lane ^ bit for lane in range(LANES)])
        x = multiply_add(b, x, FLOATS([-1.0 if lane & bit else 1.0 for lane in range(LANES)]), partners)
    return x


def _bits(count: int) -> list[int]:
    return [1 << power for power in range(count.bit_length() - 1)]


def emit_rotation(b: ir.IRBuilder, group: ir.Value) -> None:
    """Transform the GROUP floats at a pointer, in place."""
    places = [offset(b, group, 4 * start) for start in range(0, GROUP, LANES)]
    vectors = _across_vectors(b, [_within_vector(b, read(b, place, FLOATS)) for place in places])
    for place, value in zip(places, vectors, strict=True):
        write(b, place, value)


rotate_group = primitive(types.void)(emit_rotation)


@primitive(types.void)
def _combine(b: ir.IRBuilder, first: ir.Value, step: ir.Value) -> None:
    """The transform of _RADIX vectors that lie `step` floats apart."""
    places = [offset(b, first, b.mul(step, step.type(4 * index))) for index in range(_RADIX)]
    vectors = _across_vectors(b, [read(b, place, FLOATS) for place in places])
    for place, value in zip(places, vectors, strict=True):
        write(b, place, value)


@inline
def rotate_lanes(vectors: Floats) -> None:
    """The same transform for LANES groups at once, each of them one lane of GROUP vectors."""
    for index in range(_RADIX):
        _combine(vectors + index * _RADIX * LANES, LANES)
    for index in range(_RADIX):
        _combine(vectors + index * LANES, _RADIX * LANES)
