"""Pointers and vectors of float32 for Numba, whose own vectoriser keeps no sum in registers across a loop.

A `Vector(n)` is LLVM's `<n x float>`, which becomes AVX2, AVX-512 or NEON registers. Arithmetic mixes
vectors and numbers. Sums have a fixed order, and NaN is passed on. Nothing here checks a bound.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from llvmlite import binding, ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import (
    NativeValue,
    lower_builtin,
    models,
    register_jitable,
    register_model,
    type_callable,
    unbox,
)

Floats: TypeAlias = Any  # A pointer: `p[i]` is a number, and `p + i` a pointer.
Lanes: TypeAlias = Any  # A vector type, such as `EIGHT`: a size that is fixed at compile time.
Values: TypeAlias = Any  # A vector.

LN2 = math.log(2)
ROUNDER = 1.5 * 2**23 + 127  # Adding it rounds to an integer n, and leaves n + 127 in the lowest bits.
AVX512 = bool(binding.get_host_cpu_features().get("avx512f"))
FLOAT, INT = ir.FloatType(), ir.IntType(32)
OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

Function = TypeVar("Function", bound=Callable[..., Any])


def routine(function: Function) -> Function:
    """A function for kernels to call."""
    register_jitable(**OPTIONS)(function)
    return function


def inlined(function: Function) -> Function:
    register_jitable(forceinline=True, **OPTIONS)(function)
    return function


def intrinsic(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` takes a typing context and the arguments' types, and gives a signature and what emits it."""
    compiled: Callable[..., Any] = extending.intrinsic(function)
    return compiled


class Pointer(types.CPointer):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(types.float32)
        self.name = "kbench.Pointer"


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, size: int) -> None:
        self.size = size
        super().__init__(f"kbench.Vector({size})")


POINTER, EIGHT, SIXTEEN, THIRTY_TWO = Pointer(), Vector(8), Vector(16), Vector(32)


class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(FLOAT, vector.size))


class _PointerModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, pointer: Pointer) -> None:
        super().__init__(manager, pointer, FLOAT.as_pointer())


def _from_address(_: Pointer, address: Any, c: Any) -> Any:
    return NativeValue(c.builder.inttoptr(c.pyapi.long_as_ulonglong(address), FLOAT.as_pointer()))


register_model(Vector)(_VectorModel)
register_model(Pointer)(_PointerModel)
unbox(Pointer)(_from_address)


def _pick(builder: Any, a: Any, b: Any, indices: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(INT, len(indices)), indices))


def _eights(builder: Any, vector: Any) -> list[Any]:
    return [_pick(builder, vector, vector, list(range(i, i + 8))) for i in range(0, vector.type.count, 8)]


def _broadcast(context: Any, builder: Any, value: Any, given: Any, size: int) -> Any:
    if isinstance(given, Vector):
        return value
    number = context.cast(builder, value, given, types.float32)
    first = builder.insert_element(ir.Constant(ir.VectorType(FLOAT, size), None), number, INT(0))
    return _pick(builder, first, first, [0] * size)


def _elementwise(function: Callable[..., Any], emit: Callable[[Any, Any, Any], Any]) -> None:
    def result(a: Any, b: Any) -> Any:
        vectors = {x for x in (a, b) if not isinstance(x, types.Number)}
        return next(iter(vectors)) if len(vectors) == 1 and Vector in map(type, vectors) else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        size = signature.return_type.size
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(_broadcast(context, builder, *pair, size) for pair in pairs))

    type_callable(function)(lambda _: result)
    for pair in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
        lower_builtin(function, *pair)(lower)


def at_least(x: Values, bound: Any) -> Values:
    raise NotImplementedError("only in compiled code")


def at_most(x: Values, bound: Any) -> Values:
    raise NotImplementedError("only in compiled code")


_FUSE = ("contract",)  # A product and a sum may become one instruction, but nothing is reordered.
for _function in operator.add, operator.iadd:
    _elementwise(_function, lambda builder, a, b: builder.fadd(a, b, flags=_FUSE))
_elementwise(operator.sub, lambda builder, a, b: builder.fsub(a, b, flags=_FUSE))
_elementwise(operator.mul, lambda builder, a, b: builder.fmul(a, b, flags=_FUSE))
_elementwise(operator.truediv, lambda builder, a, b: builder.fdiv(a, b))
_elementwise(at_least, lambda builder, a, b: builder.select(builder.fcmp_ordered(">", b, a), b, a))
_elementwise(at_most, lambda builder, a, b: builder.select(builder.fcmp_ordered("<", b, a), b, a))


def _type_offset(_: Any) -> Any:
    return lambda a, b: a if a == POINTER and isinstance(b, types.Integer) else None


def _offset(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [values[1]])


type_callable(operator.add)(_type_offset)
lower_builtin(operator.add, Pointer, types.Integer)(_offset)


@intrinsic
def size(_: Any, lanes: Lanes) -> Any:
    return types.int64(lanes), lambda *_: ir.IntType(64)(lanes.instance_type.size)


@intrinsic
def zeros(_: Any, lanes: Lanes) -> Any:
    vector = lanes.instance_type
    return vector(lanes), lambda *_: ir.Constant(ir.VectorType(FLOAT, vector.size), None)


@intrinsic
def load(_: Any, source: Floats, lanes: Lanes) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = context.get_value_type(signature.return_type)
        return builder.load(builder.bitcast(values[0], vector.as_pointer()), align=4)

    return lanes.instance_type(source, lanes), emit


@intrinsic
def store(_: Any, target: Floats, vector: Values) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[1], builder.bitcast(values[0], values[1].type.as_pointer()), align=4)
        return context.get_dummy_value()

    return types.none(target, vector), emit


@intrinsic
def partial_dot(_: Any, a: Values, b: Values) -> Any:
    """Eight numbers whose sum is a · b."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(_eights(builder, values[0]), _eights(builder, values[1]), strict=True)
        result, *rest = (builder.fmul(x, y, flags=_FUSE) for x, y in pairs)
        for product in rest:
            result = builder.fadd(product, result, flags=_FUSE)
        return result

    return EIGHT(a, b), emit


@intrinsic
def total(_: Any, eight: Values) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        x = values[0]
        for half in 4, 2, 1:
            x = builder.fadd(*(_pick(builder, x, x, list(range(i, i + half))) for i in (0, half)))
        return builder.extract_element(x, INT(0))

    return types.float32(eight), emit


@intrinsic
def row_sums(_: Any, square: Floats) -> Any:
    """The sums of the rows of an 8 × 8 matrix: a third of the work of eight sums taken one by one."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = builder.bitcast(values[0], ir.VectorType(FLOAT, 8).as_pointer())
        rows = [builder.load(builder.gep(first, [INT(i)]), align=4) for i in range(8)]
        neighbours = [0, 2, 8, 10, 4, 6, 12, 14], [1, 3, 9, 11, 5, 7, 13, 15]
        halves = [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]
        for left, right in neighbours, neighbours, halves:
            pairs = zip(rows[::2], rows[1::2], strict=True)
            rows = [builder.fadd(_pick(builder, a, b, left), _pick(builder, a, b, right)) for a, b in pairs]
        return rows[0]

    return EIGHT(square), emit


@intrinsic
def _shift_to_exponent(_: Any, vector: Values) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        integers = ir.VectorType(INT, vector.size)
        shifted = builder.shl(builder.bitcast(values[0], integers), ir.Constant(integers, [23] * vector.size))
        return builder.bitcast(shifted, values[0].type)

    return vector(vector), emit


@intrinsic
def inverse_root(_: Any, number: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        root = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(FLOAT, [FLOAT]), "llvm.sqrt.f32"
        )
        return builder.fdiv(FLOAT(1), builder.call(root, values))

    return types.float32(types.float32), emit


@inlined
def dot(a: Values, b: Values) -> Any:
    return total(partial_dot(a, b))


@inlined
def add_to(target: Floats, vector: Values, lanes: Lanes) -> None:
    store(target, load(target, lanes) + vector)


@inlined
def exp(x: Values) -> Values:
    """2ⁿ · exp(r), with a Taylor series for |r| ≤ ½ ln 2. Good to 3e-7, and constant past ±87."""
    x = at_most(at_least(x, -87.0), 87.0)
    rounded = x * (1 / LN2) + ROUNDER
    n = rounded - ROUNDER
    r = x - n * 0.693359375 - n * (LN2 - 0.693359375)
    series = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720))))))
    return series * _shift_to_exponent(rounded)


@inlined
def sigmoid(x: Values) -> Values:
    """exp(−x) is 2ⁿ · p(r) / p(−r), by Padé, so that one division serves for both quotients."""
    power = at_most(at_least(x * (-1 / LN2), -125.0), 125.0)
    rounded = power + ROUNDER
    r = power - (rounded - ROUNDER)
    square = r * r
    even, odd = 1 + square * (LN2**2 / 10), LN2 / 2 + square * (LN2**3 / 120)
    below = even - r * odd
    return below / (below + (even + r * odd) * _shift_to_exponent(rounded))


@inlined
def softplus(x: Values) -> Values:
    """max(x, 0) + ln(1 + y) for y = exp(−|x|), by the series of 2 artanh(y / (2 + y))."""
    y = exp(at_most(x, x * -1))
    s = y / (2 + y)
    z = s * s
    series = 2 + z * (2 / 3 + z * (2 / 5 + z * (2 / 7 + z * (2 / 9 + z * (2 / 11 + z * (2 / 13))))))
    return at_least(x, 0) + s * series


@routine
def copy(source: Floats, target: Floats, count: int) -> None:
    for i in range(0, count, 8):
        store(target + i, load(source + i, EIGHT))


@routine
def fill(target: Floats, value: float, count: int) -> None:
    for i in range(0, count, 8):
        store(target + i, zeros(EIGHT) + value)
