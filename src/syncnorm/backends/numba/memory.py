"""Load and store vectors in any of the four dtypes.

`load` and `store` touch `count` elements, or a whole vector if `count` is larger, and never the
memory past them. The other lanes load as zero.
"""

import math
import platform
from typing import Any

from llvmlite import ir
from numba import types

from syncnorm.backends.numba.vectors import (
    DOUBLES,
    FLAGS,
    INDEX,
    LANES,
    SINGLES,
    as_doubles,
    call_llvm,
    convert_vector,
    get_first_lane,
    get_intrinsic_suffix,
    get_vector_type,
    mask_lanes_below,
    splat,
    where,
)
from syncnorm.numba_support.compiling import get_cpu_features, inlined, subroutine
from syncnorm.numba_support.machine import primitive

FLOAT64, FLOAT32, BFLOAT16, FLOAT16, BOOL = range(5)

# Numba has no 16-bit floats on the CPU, so two integer types stand for them in pointer types.
_ELEMENTS = [types.float64, types.float32, types.uint16, types.int16, types.uint8]
_STORED = [ir.DoubleType(), ir.FloatType(), ir.IntType(16), ir.IntType(16), ir.IntType(8)]
_LOADED = [DOUBLES, SINGLES, SINGLES, SINGLES, FLAGS]


# Without F16C, LLVM calls conversion routines that the process may not have, and it crashes.
CONVERTS_FLOAT16 = "+f16c" in get_cpu_features() or platform.machine().lower() in (
    "aarch64",
    "arm64",
)


def _get_dtype(array_type: Any) -> int:
    return _ELEMENTS.index(array_type.dtype)


def _create_integers(value: int) -> Any:
    return get_vector_type(INDEX)([value] * LANES)


def _decode(builder: Any, stored: Any, dtype: int) -> Any:
    if dtype == BFLOAT16:
        bits = builder.shl(builder.zext(stored, get_vector_type(INDEX)), _create_integers(16))
        return builder.bitcast(bits, SINGLES.llvm)
    if dtype == FLOAT16 and not CONVERTS_FLOAT16:
        return SINGLES.llvm(None)  # never reached: `backend` keeps float16 away from such a CPU
    if dtype == FLOAT16:
        return builder.fpext(builder.bitcast(stored, get_vector_type(ir.HalfType())), SINGLES.llvm)
    if dtype == BOOL:
        return builder.icmp_unsigned("!=", stored, stored.type(None))
    return stored


def _encode(builder: Any, vector: Any, dtype: int) -> Any:
    vector = convert_vector(builder, vector, _LOADED[dtype])
    stored = get_vector_type(_STORED[dtype])
    if dtype == BFLOAT16:  # round to nearest, ties to even; see `canonicalize_nan`
        bits = builder.bitcast(vector, get_vector_type(INDEX))
        odd = builder.and_(builder.lshr(bits, _create_integers(16)), _create_integers(1))
        rounded = builder.add(builder.add(bits, _create_integers(0x7FFF)), odd)
        return builder.trunc(builder.lshr(rounded, _create_integers(16)), stored)
    if dtype == FLOAT16 and not CONVERTS_FLOAT16:
        return stored(None)
    if dtype == FLOAT16:
        return builder.bitcast(builder.fptrunc(vector, get_vector_type(ir.HalfType())), stored)
    return vector


def _get_vector_pointer(builder: Any, array: Any, index: Any, dtype: int) -> Any:
    return builder.bitcast(
        builder.gep(array, [index]), get_vector_type(_STORED[dtype]).as_pointer()
    )


@primitive(
    lambda address, dtype: types.CPointer(_ELEMENTS[dtype.literal_value])(types.int64, dtype)
)
def as_array(builder: Any, signature: Any, address: Any, dtype: Any) -> Any:
    """The array at an address. `dtype` must be a constant."""
    return builder.inttoptr(address, _STORED[_get_dtype(signature.return_type)].as_pointer())


@primitive(lambda array, index, count: _LOADED[_get_dtype(array)](array, types.int64, types.int64))
def load(builder: Any, signature: Any, array: Any, index: Any, count: Any) -> Any:
    """Doubles from float64, flags from bool, singles from the rest."""
    dtype = _get_dtype(signature.args[0])
    pointer, stored = (
        _get_vector_pointer(builder, array, index, dtype),
        get_vector_type(_STORED[dtype]),
    )
    # Masked access is slow before AVX-512, so whole vectors branch around it.
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), True) as (yes, no):
        with yes:
            whole = builder.load(pointer, align=1), builder.block
        with no:
            name = f"llvm.masked.load.{get_intrinsic_suffix(stored)}.p0"
            arguments = pointer, INDEX(1), mask_lanes_below(builder, count), stored(None)
            part = call_llvm(builder, name, stored, *arguments), builder.block
    loaded = builder.phi(stored)
    loaded.add_incoming(*whole)
    loaded.add_incoming(*part)
    return _decode(builder, loaded, dtype)


@primitive(lambda array, index, count, vector: types.void(array, types.int64, types.int64, vector))
def store(builder: Any, signature: Any, array: Any, index: Any, count: Any, vector: Any) -> None:
    dtype = _get_dtype(signature.args[0])
    pointer, stored = (
        _get_vector_pointer(builder, array, index, dtype),
        _encode(builder, vector, dtype),
    )
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), True) as (yes, no):
        with yes:
            builder.store(stored, pointer, align=1)
        with no:
            name = f"llvm.masked.store.{get_intrinsic_suffix(stored.type)}.p0"
            call_llvm(
                builder,
                name,
                ir.VoidType(),
                stored,
                pointer,
                INDEX(1),
                mask_lanes_below(builder, count),
            )


@primitive(lambda array, index: types.void(array, types.int64))
def prefetch(builder: Any, signature: Any, array: Any, index: Any) -> None:
    """Bring an element into the second-level cache. It need not exist: this never faults.

    A fetch into the first level would hold one of the few slots that the loads themselves need.
    """
    pointer = builder.bitcast(builder.gep(array, [index]), ir.IntType(8).as_pointer())
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, INDEX(0), INDEX(2), INDEX(1))


@primitive(lambda array, index: _LOADED[_get_dtype(array)](array, types.int64))
def broadcast(builder: Any, signature: Any, array: Any, index: Any) -> Any:
    """One element in every lane."""
    element = builder.load(builder.gep(array, [index]))
    return _decode(builder, splat(builder, element), _get_dtype(signature.args[0]))


@inlined
def canonicalize_nan(vector: Any) -> Any:
    """`vector`, with every NaN replaced by the canonical one.

    Storing as bfloat16 could round a NaN with low bits set into a number. Arithmetic on bfloat16
    data makes no such NaN, so the loops need no check as long as their tables have none.
    """
    return where(vector <= math.inf, vector, math.nan)


@inlined
def read_element(address: int, dtype: int, index: int) -> float:
    """One value from an array whose dtype is known only at run time."""
    if dtype == FLOAT32:
        return as_array(address, FLOAT32)[index]
    if dtype == FLOAT64:
        return as_array(address, FLOAT64)[index]
    if dtype == BFLOAT16:
        return get_first_lane(broadcast(as_array(address, BFLOAT16), index))
    return get_first_lane(broadcast(as_array(address, FLOAT16), index))


@subroutine
def load_any(address: int, dtype: int, index: int, count: int) -> Any:
    """Doubles from an array whose dtype is known only at run time."""
    if dtype == FLOAT32:
        return as_doubles(load(as_array(address, FLOAT32), index, count))
    if dtype == FLOAT64:
        return load(as_array(address, FLOAT64), index, count)
    if dtype == BFLOAT16:
        return as_doubles(load(as_array(address, BFLOAT16), index, count))
    return as_doubles(load(as_array(address, FLOAT16), index, count))


@inlined
def read_vector(typed_address: int, index: int, count: int, default: float) -> Any:
    """Doubles from a per-channel tensor, passed as `address * 4 + dtype`, or as 0 for none."""
    return (
        load_any(typed_address >> 2, typed_address & 3, index, count)
        if typed_address
        else as_doubles(default)
    )


@subroutine
def write_vector(typed_address: int, index: int, count: int, vector: Any) -> None:
    address, dtype = typed_address >> 2, typed_address & 3
    if not typed_address:
        return
    if dtype == FLOAT32:
        store(as_array(address, FLOAT32), index, count, vector)
    elif dtype == FLOAT64:
        store(as_array(address, FLOAT64), index, count, vector)
    elif dtype == BFLOAT16:
        store(as_array(address, BFLOAT16), index, count, canonicalize_nan(vector))
    else:
        store(as_array(address, FLOAT16), index, count, vector)
