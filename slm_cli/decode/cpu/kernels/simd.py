"""A vector of floats as a Numba type, as wide as the CPU's registers.

Numba's own vectoriser widens to 64 bits and chooses its own order of summation, so kernels spell
their vectors out. The IR is portable; a target's instruction appears only behind a feature test.
"""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Annotated, Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, lower_cast, models, register_model

TRIPLE, CPU, FEATURES = cpu_target.target_context.codegen().magic_tuple()


def has(feature: str) -> bool:
    return f"+{feature}" in FEATURES.split(",")


ARM = TRIPLE.startswith(("aarch64", "arm64"))
LANES = 16 if has("avx512bw") else 8 if has("avx2") else 4
REGISTERS = 32 if LANES == 16 or ARM else 16

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
FLOATS, INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(I32, LANES)

# A kernel's annotations are its C signature.
Bytes = Annotated[Any, types.CPointer(types.uint8)]
Floats = Annotated[Any, types.CPointer(types.float32)]
Words = Annotated[Any, types.CPointer(types.int64)]
Vector = Any
Kernel = Callable[..., None]

# No exceptions and no allocation: either would need Numba's run time.
OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "forceinline": True}
_HELPER: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
inline = njit(**OPTIONS, **_HELPER)


@inline
def ceil_div(x: int, y: int) -> int:
    return (x + y - 1) // y


class VectorType(types.Type):
    pass


vector = VectorType("vector")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


@lower_cast(types.Float, VectorType)
def _from_scalar(context: Any, b: ir.IRBuilder, source: Any, target: Any, value: ir.Value) -> ir.Value:
    return broadcast(b, context.cast(b, value, source, types.float32))


def primitive(result: Any, function: Any = None, first: Any = types.Any) -> Callable[[Any], Any]:
    """Make `emit(builder, *values)` callable from Numba code, as `function` if the first type fits.

    Integers arrive as 64 bits, and floats as vectors. A `result` of None means the first argument's type.
    """

    def widen(kind: Any) -> Any:
        if isinstance(kind, types.Integer):
            return types.int64
        return vector if isinstance(kind, types.Float) else kind

    def register(emit: Callable[..., Any]) -> Any:
        stub = function or (lambda *args: None)

        class Template(AbstractTemplate):
            key = stub

            def generic(self, args: Any, keywords: Any) -> Any:
                if function is None or isinstance(args[0], first):
                    return (result or args[0])(*map(widen, args))

        def lower(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
            value = emit(b, *args)
            return context.get_dummy_value() if result is types.void else value

        infer_global(stub, types.Function(Template))
        lower_builtin(stub, *([first] if function else []), types.VarArg(types.Any))(lower)
        return stub

    return register


def call(b: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), args)


def shuffle(b: ir.IRBuilder, value: ir.Value, lanes: Iterable[int]) -> ir.Value:
    order = list(lanes)
    return b.shuffle_vector(value, value, ir.VectorType(I32, len(order))(order))


def broadcast(b: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return shuffle(b, b.insert_element(ir.VectorType(value.type, 1)(None), value, I32(0)), [0] * LANES)


def read(b: ir.IRBuilder, pointer: ir.Value, kind: ir.Type) -> ir.Value:
    return b.load(b.bitcast(pointer, kind.as_pointer()), align=1)


def write(b: ir.IRBuilder, pointer: ir.Value, value: ir.Value) -> None:
    b.store(value, b.bitcast(pointer, value.type.as_pointer()), align=1)


def _lane_mask(b: ir.IRBuilder, count: ir.Value) -> ir.Value:
    return b.icmp_signed("<", INTS(list(range(LANES))), broadcast(b, b.trunc(count, I32)))


def _caster(item: Any, element: ir.Type) -> Any:
    """A primitive that makes a pointer from an address or from another pointer."""
    kind = element.as_pointer()
    return primitive(types.CPointer(item))(
        lambda b, x: b.inttoptr(x, kind) if x.type == I64 else b.bitcast(x, kind)
    )


as_bytes, as_halves = _caster(types.uint8, I8), _caster(types.uint16, I16)
as_floats, as_words = _caster(types.float32, ir.FloatType()), _caster(types.int64, I64)

# Operators need a vector, or a pointer, on their left.
primitive(None, operator.add, types.CPointer)(lambda b, pointer, count: b.gep(pointer, [count]))
primitive(vector, operator.add, VectorType)(ir.IRBuilder.fadd)
primitive(vector, operator.sub, VectorType)(ir.IRBuilder.fsub)
primitive(vector, operator.mul, VectorType)(ir.IRBuilder.fmul)
primitive(vector, operator.truediv, VectorType)(ir.IRBuilder.fdiv)

splat = primitive(vector)(lambda b, value: value)
load = primitive(vector)(lambda b, pointer: read(b, pointer, FLOATS))
store = primitive(types.void)(write)
absolute = primitive(vector)(lambda b, x: call(b, f"llvm.fabs.v{LANES}f32", FLOATS, x))
sqrt = primitive(vector)(lambda b, x: call(b, f"llvm.sqrt.v{LANES}f32", FLOATS, x))


def _maximum(b: ir.IRBuilder, x: ir.Value, low: ir.Value) -> ir.Value:
    """This and `clamped` keep a NaN in x, so that broken weights show in the logits."""
    return b.select(b.fcmp_ordered(">", low, x), low, x)


def clamped(b: ir.IRBuilder, x: ir.Value, limit: float) -> ir.Value:
    x = _maximum(b, x, FLOATS(-limit))
    return b.select(b.fcmp_ordered("<", FLOATS(limit), x), FLOATS(limit), x)


maximum = primitive(vector)(_maximum)


def multiply_add(b: ir.IRBuilder, x: ir.Value, y: ir.Value, z: ir.Value) -> ir.Value:
    """x * y + z. Whether it rounds once is not left to LLVM, which might choose anew in each loop."""
    if has("fma") or ARM:
        return call(b, f"llvm.fma.v{LANES}f32", FLOATS, x, y, z)
    return b.fadd(b.fmul(x, y), z)


fma = primitive(vector)(multiply_add)


@primitive(vector)
def first_lanes(b: ir.IRBuilder, x: ir.Value, count: ir.Value, other: ir.Value) -> ir.Value:
    """The first `count` lanes of x, and the rest from `other`."""
    return b.select(_lane_mask(b, count), x, other)


@primitive(types.void)
def store_first(b: ir.IRBuilder, pointer: ir.Value, x: ir.Value, count: ir.Value) -> None:
    """Store at most `count` lanes, leaving alone what follows them, which may be another thread's."""
    with b.if_else(b.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, partial):
        with whole:
            write(b, pointer, x)
        with partial:
            for lane in range(LANES - 1):
                with b.if_then(b.icmp_signed(">", count, I64(lane))):
                    b.store(b.extract_element(x, I32(lane)), b.gep(pointer, [I64(lane)]))


def _reduction(combine: Callable[..., ir.Value]) -> Any:
    """A horizontal reduction, as a tree in a fixed order."""

    def emit(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
        while (half := x.type.count // 2) > 0:
            x = combine(b, shuffle(b, x, range(half)), shuffle(b, x, range(half, 2 * half)))
        return b.extract_element(x, I32(0))

    return primitive(types.float32)(emit)


reduce_sum = _reduction(ir.IRBuilder.fadd)
reduce_max = _reduction(_maximum)

ROUNDER = 1.5 * 2**23
"""Adding this to a small float rounds it, and leaves the integer in the low bits."""


def rounded(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Integers whose low 16 bits are those of x, rounded to the nearest."""
    return b.bitcast(b.fadd(x, FLOATS(ROUNDER)), INTS)


@primitive(vector)
def exp(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """e**x to about an ulp. It stops at e**60, and is zero below e**-60, short of slow denormals.

    Cody-Waite range reduction writes x as n ln 2 + r. A Taylor series gives e**r, and n goes in the exponent.
    """
    vanishes = b.fcmp_ordered("<", x, FLOATS(-60.0))
    x = clamped(b, x, 60.0)
    shifted = multiply_add(b, x, FLOATS(math.log2(math.e)), FLOATS(ROUNDER))
    n = b.fsub(shifted, FLOATS(ROUNDER))
    for piece in (-0.693359375, 2.12194440e-4):  # -ln 2, of which the first piece multiplies exactly
        x = multiply_add(b, n, FLOATS(piece), x)
    series = FLOATS(1 / 5040)
    for factorial in (720, 120, 24, 6, 2, 1, 1):
        series = multiply_add(b, series, x, FLOATS(1 / factorial))
    power = b.add(b.shl(b.bitcast(shifted, INTS), INTS(23)), INTS(127 << 23))
    return b.select(vanishes, FLOATS(0.0), b.fmul(series, b.bitcast(power, FLOATS)))


def emit_prefetch(b: ir.IRBuilder, pointer: ir.Value) -> None:
    address = b.bitcast(pointer, I8.as_pointer())
    for_reading, into_every_level, as_data = I32(0), I32(3), I32(1)
    call(b, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, into_every_level, as_data)


prefetch = primitive(types.void)(emit_prefetch)
