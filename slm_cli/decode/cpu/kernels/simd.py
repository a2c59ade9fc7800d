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

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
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


def broadcast(b: ir.IRBuilder, value: ir.Value, lanes: int = LANES) -> ir.Value:
    return shuffle(b, b.insert_element(ir.VectorType(value.type, 1)(None), value, I32(0)), [0] * lanes)


def offset(b: ir.IRBuilder, pointer: ir.Value, size: ir.Value | int) -> ir.Value:
    """The address `size` bytes on from a pointer of any type."""
    return b.gep(b.bitcast(pointer, I8.as_pointer()), [I64(size) if isinstance(size, int) else size])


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
as_shorts, as_ints = _caster(types.int16, I16), _caster(types.int32, I32)
as_doubles = _caster(types.float64, ir.DoubleType())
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


def float_call(b: ir.IRBuilder, name: str, *args: ir.Value) -> ir.Value:
    """One of LLVM's functions of floats, on vectors of any length."""
    return call(b, f"llvm.{name}.v{args[0].type.count}f32", args[0].type, *args)


def larger(b: ir.IRBuilder, x: ir.Value, low: ir.Value) -> ir.Value:
    """This and `_smaller` keep a NaN in x, so that broken weights show in the logits."""
    return b.select(b.fcmp_ordered(">", low, x), low, x)


def _smaller(b: ir.IRBuilder, x: ir.Value, high: ir.Value) -> ir.Value:
    return b.select(b.fcmp_ordered("<", high, x), high, x)


def multiply_add(b: ir.IRBuilder, x: ir.Value, y: ir.Value, z: ir.Value) -> ir.Value:
    """x * y + z. Whether it rounds once is not left to LLVM, which might choose anew in each loop."""
    if has("fma") or ARM:
        return float_call(b, "fma", x, y, z)
    return b.fadd(b.fmul(x, y), z)


absolute = primitive(vector)(lambda b, x: float_call(b, "fabs", x))
sqrt = primitive(vector)(lambda b, x: float_call(b, "sqrt", x))
maximum, minimum = primitive(vector)(larger), primitive(vector)(_smaller)
fma = primitive(vector)(multiply_add)


@primitive(vector)
def first_lanes(b: ir.IRBuilder, x: ir.Value, count: ir.Value, other: ir.Value) -> ir.Value:
    """The first `count` lanes of x, and the rest from `other`."""
    return b.select(_lane_mask(b, count), x, other)


@primitive(vector)
def if_at_least(
    b: ir.IRBuilder, x: ir.Value, limit: ir.Value, then: ir.Value, otherwise: ir.Value
) -> ir.Value:
    return b.select(b.fcmp_ordered(">=", x, limit), then, otherwise)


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


def halves(b: ir.IRBuilder, x: ir.Value) -> tuple[ir.Value, ir.Value]:
    half = x.type.count // 2
    return shuffle(b, x, range(half)), shuffle(b, x, range(half, 2 * half))


def fold(b: ir.IRBuilder, combine: Callable[..., ir.Value], x: ir.Value, lanes: int = 1) -> ir.Value:
    """A horizontal reduction down to that many lanes, as a tree in a fixed order."""
    while x.type.count > lanes:
        x = combine(b, *halves(b, x))
    return x


def _reduction(combine: Callable[..., ir.Value]) -> Any:
    return primitive(types.float32)(lambda b, x: b.extract_element(fold(b, combine, x), I32(0)))


reduce_sum = _reduction(ir.IRBuilder.fadd)
reduce_max = _reduction(larger)

_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
"""Adding this to a small float rounds it, and leaves the integer in the low bits."""


def rounded(b: ir.IRBuilder, x: ir.Value, factor: ir.Value) -> ir.Value:
    """The integers nearest to x * factor."""
    integers = ir.VectorType(I32, x.type.count)
    bits = b.bitcast(multiply_add(b, x, factor, x.type(_ROUNDER)), integers)
    return b.sub(bits, integers(_ROUNDER_BITS))


store_rounded = primitive(types.void)(lambda b, pointer, x, factor: write(b, pointer, rounded(b, x, factor)))

LOG2_E = math.log2(math.e)
# A minimax polynomial for 2**r on [-1/2, 1/2], highest power first.
_EXP2_COEFFICIENTS = (0.00132647274, 0.00967151297, 0.0555073375, 0.240222421, 0.693146978, 1.0)
_EXPONENT_BIAS = 127
SMALLEST_POWER = -40.0
"""Below this `exp2` is zero, so that not even a square is a slow denormal."""


@primitive(vector)
def exp2(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """2**x to about two ulps, for x up to 127.

    x is split into a whole number n, which goes into the exponent, and a rest r for the polynomial.
    """
    shifted = b.fadd(x, FLOATS(_ROUNDER + _EXPONENT_BIAS))
    rest = b.fsub(x, b.fsub(shifted, FLOATS(_ROUNDER + _EXPONENT_BIAS)))
    series = FLOATS(_EXP2_COEFFICIENTS[0])
    for coefficient in _EXP2_COEFFICIENTS[1:]:
        series = multiply_add(b, series, rest, FLOATS(coefficient))
    power = b.bitcast(b.shl(b.bitcast(shifted, INTS), INTS(23)), FLOATS)
    return b.select(b.fcmp_ordered("<", x, FLOATS(SMALLEST_POWER)), FLOATS(0.0), b.fmul(series, power))


@inline
def exp(x: Vector) -> Vector:
    """e**x, which stops growing at 2**80."""
    return exp2(minimum(x * LOG2_E, 80.0))


def emit_prefetch(b: ir.IRBuilder, pointer: ir.Value) -> None:
    address = b.bitcast(pointer, I8.as_pointer())
    for_reading, into_every_level, as_data = I32(0), I32(3), I32(1)
    call(b, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, into_every_level, as_data)


prefetch = primitive(types.void)(emit_prefetch)


def stack_vectors(b: ir.IRBuilder, kind: ir.Type, count: int) -> list[ir.Value]:
    """Aligned variables that stay in memory, for sums that are too many for the registers.

    Left to itself, LLVM shuffles those between registers and stack slots that straddle cache lines.
    """
    first = cgutils.alloca_once(b, kind, count)
    first.align = 64
    b.asm(ir.FunctionType(ir.VoidType(), [first.type]), "", "r", [first], side_effect=True)
    return [b.gep(first, [I64(index)]) for index in range(count)]
