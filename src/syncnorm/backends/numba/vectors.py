"""A SIMD value for Numba: 16 lanes of float32, float64 or bool, with arithmetic and comparisons.

LLVM splits it into whatever registers the CPU has. Writing the loops on vectors, rather than hoping
that they vectorize, keeps short runs (7 x 7 maps, 24 channels) out of scalar remainder loops.
No operation is reordered or contracted unless the code says `fma`.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from syncnorm.numba_support.machine import primitive, unpack_tuple

LANES = 16
INDEX = ir.IntType(32)


def get_vector_type(element: Any) -> Any:
    return ir.VectorType(element, LANES)


class Vector(types.Type):
    def __init__(self, name: str, element: Any) -> None:
        self.element = element
        self.llvm = get_vector_type(element)
        super().__init__(name)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, kind.llvm)


SINGLES = Vector("Singles", ir.FloatType())
DOUBLES = Vector("Doubles", ir.DoubleType())
FLAGS = Vector("Flags", ir.IntType(1))


def splat(builder: Any, scalar: Any) -> Any:
    undefined = get_vector_type(scalar.type)(ir.Undefined)
    first = builder.insert_element(undefined, scalar, INDEX(0))
    return builder.shuffle_vector(first, undefined, get_vector_type(INDEX)(None))


def convert_vector(builder: Any, value: Any, kind: Vector) -> Any:
    """A number or a vector of floats, as a vector of `kind`."""
    if not isinstance(value.type, ir.VectorType):
        value = splat(builder, value)
    if value.type == kind.llvm:
        return value
    if isinstance(value.type.element, ir.IntType):
        return builder.sitofp(value, kind.llvm)
    return (builder.fpext if kind == DOUBLES else builder.fptrunc)(value, kind.llvm)


def call_llvm(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    function = builder.module.globals.get(name) or ir.Function(builder.module, kind, name)
    return builder.call(function, values)


def get_intrinsic_suffix(vector: Any) -> str:
    """How LLVM spells a vector type in the names of its intrinsics."""
    return f"v{LANES}{vector.element.intrinsic_name}"


def mask_lanes_below(builder: Any, count: Any) -> Any:
    """Flags that are set in the first `count` lanes."""
    full = count.type(LANES)
    count = builder.trunc(builder.select(builder.icmp_signed("<", count, full), count, full), INDEX)
    return builder.icmp_signed(
        "<", get_vector_type(INDEX)(list(range(LANES))), splat(builder, count)
    )


def _get_result_type(*operands: Any) -> Vector:
    """Numbers adapt to the vectors beside them, and singles to doubles."""
    return DOUBLES if DOUBLES in operands else SINGLES


def _define_operator(emit: Any, *functions: Any, result: Vector | None = None) -> None:
    def typer(left: Any, right: Any) -> Vector | None:
        if isinstance(left, Vector) or isinstance(right, Vector):
            return result or _get_result_type(left, right)
        return None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = _get_result_type(*signature.args)
        return emit(builder, *(convert_vector(builder, value, kind) for value in values))

    for function in functions:
        type_callable(function)(lambda context: typer)
        for operands in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
            lower_builtin(function, *operands)(lower)


def _create_comparison(symbol: str) -> Any:
    return lambda builder, left, right: builder.fcmp_ordered(symbol, left, right)


_define_operator(ir.IRBuilder.fadd, operator.add, operator.iadd)
_define_operator(ir.IRBuilder.fsub, operator.sub, operator.isub)
_define_operator(ir.IRBuilder.fmul, operator.mul, operator.imul)
_define_operator(ir.IRBuilder.fdiv, operator.truediv)
_define_operator(_create_comparison("<"), operator.lt, result=FLAGS)
_define_operator(_create_comparison("<="), operator.le, result=FLAGS)
_define_operator(_create_comparison(">"), operator.gt, result=FLAGS)
_define_operator(_create_comparison(">="), operator.ge, result=FLAGS)


@primitive(lambda value: DOUBLES(value))
def as_doubles(builder: Any, signature: Any, value: Any) -> Any:
    """A vector or a number, as doubles."""
    return convert_vector(builder, value, DOUBLES)


@primitive(lambda vector: SINGLES(vector))
def as_singles(builder: Any, signature: Any, vector: Any) -> Any:
    return convert_vector(builder, vector, SINGLES)


@primitive(lambda vector: vector(vector))
def zeros_like(builder: Any, signature: Any, vector: Any) -> Any:
    return vector.type(None)


@primitive(lambda a, b, c: _get_result_type(a, b, c)(a, b, c))
def fma(builder: Any, signature: Any, *values: Any) -> Any:
    """a * b + c, rounded once where the CPU can."""
    kind = signature.return_type
    operands = [convert_vector(builder, value, kind) for value in values]
    return call_llvm(
        builder, f"llvm.fmuladd.{get_intrinsic_suffix(kind.llvm)}", kind.llvm, *operands
    )


@primitive(lambda x, coefficients: x(x, types.UniTuple(types.float64, len(coefficients))))
def evaluate_polynomial(builder: Any, signature: Any, x: Any, coefficients: Any) -> Any:
    """Horner's rule, with the constant term first in the tuple."""
    kind = signature.return_type
    terms = [convert_vector(builder, each, kind) for each in unpack_tuple(builder, coefficients)]
    result = terms.pop()
    for term in reversed(terms):
        result = call_llvm(
            builder, f"llvm.fmuladd.{get_intrinsic_suffix(kind.llvm)}", kind.llvm, result, x, term
        )
    return result


@primitive(lambda x, low, high: x(x, types.float64, types.float64))
def clamp(builder: Any, signature: Any, x: Any, *bounds: Any) -> Any:
    """NaN stays NaN."""
    for symbol, number in zip("<>", bounds, strict=True):
        bound = convert_vector(builder, number, signature.return_type)
        x = builder.select(builder.fcmp_ordered(symbol, x, bound), bound, x)
    return x


@primitive(lambda flags, yes, no: _get_result_type(yes, no)(flags, yes, no))
def where(builder: Any, signature: Any, flags: Any, *choices: Any) -> Any:
    kind = signature.return_type
    return builder.select(flags, *(convert_vector(builder, choice, kind) for choice in choices))


@primitive(lambda vector: vector(vector))
def sqrt(builder: Any, signature: Any, vector: Any) -> Any:
    return call_llvm(builder, f"llvm.sqrt.{get_intrinsic_suffix(vector.type)}", vector.type, vector)


@primitive(lambda vector: vector(vector))
def absolute(builder: Any, signature: Any, vector: Any) -> Any:
    return call_llvm(builder, f"llvm.fabs.{get_intrinsic_suffix(vector.type)}", vector.type, vector)


@primitive(lambda vector: types.boolean(vector))
def is_double(builder: Any, signature: Any, vector: Any) -> Any:
    """Whether a vector holds doubles. A constant, so a branch on it costs nothing."""
    return ir.IntType(1)(signature.args[0] == DOUBLES)


@primitive(lambda vector: vector(vector))
def shift_to_exponent(builder: Any, signature: Any, vector: Any) -> Any:
    """Shift the lowest bits of each lane into its exponent field."""
    bits, mantissa = (64, 52) if signature.return_type == DOUBLES else (32, 23)
    integers = get_vector_type(ir.IntType(bits))
    shifted = builder.shl(builder.bitcast(vector, integers), integers([mantissa] * LANES))
    return builder.bitcast(shifted, vector.type)


@primitive(lambda vector: DOUBLES(DOUBLES))
def floor_to_power_of_two(builder: Any, signature: Any, vector: Any) -> Any:
    """Each lane without its sign and its mantissa."""
    integers = get_vector_type(ir.IntType(64))
    exponent = builder.and_(builder.bitcast(vector, integers), integers([0x7FF << 52] * LANES))
    return builder.bitcast(exponent, vector.type)


@primitive(lambda vector: types.float64(DOUBLES))
def sum_lanes(builder: Any, signature: Any, vector: Any) -> Any:
    """The sum of the lanes, added in halves."""
    while width := vector.type.count // 2:
        lanes = (range(width), range(width, 2 * width))
        orders = [ir.VectorType(INDEX, width)(list(half)) for half in lanes]
        vector = builder.fadd(*(builder.shuffle_vector(vector, vector, order) for order in orders))
    return builder.extract_element(vector, INDEX(0))


@primitive(lambda vector: types.float32(SINGLES))
def get_first_lane(builder: Any, signature: Any, vector: Any) -> Any:
    return builder.extract_element(vector, INDEX(0))


@primitive(lambda flags: types.boolean(FLAGS))
def all_lanes(builder: Any, signature: Any, flags: Any) -> Any:
    bits = ir.IntType(LANES)
    return builder.icmp_unsigned("==", builder.bitcast(flags, bits), bits(-1))


@primitive(lambda flags: types.boolean(FLAGS))
def any_lane(builder: Any, signature: Any, flags: Any) -> Any:
    bits = ir.IntType(LANES)
    return builder.icmp_unsigned("!=", builder.bitcast(flags, bits), bits(0))


@primitive(lambda count: FLAGS(types.int64))
def mask_first_lanes(builder: Any, signature: Any, count: Any) -> Any:
    return mask_lanes_below(builder, count)
