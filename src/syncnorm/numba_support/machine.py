"""Pointers, atomics and C calls for compiled code. Addresses are plain integers.

Numba has none of these, so they are written as LLVM instructions. The types `Any` below are
Numba's and llvmlite's, which have no annotations.
"""

import inspect
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

_WORD = ir.IntType(64)

malloc = types.ExternalFunction("malloc", types.int64(types.int64))
calloc = types.ExternalFunction("calloc", types.int64(types.int64, types.int64))
free = types.ExternalFunction("free", types.void(types.int64))
memcpy = types.ExternalFunction("memcpy", types.int64(types.int64, types.int64, types.int64))
sched_yield = types.ExternalFunction("sched_yield", types.int32())
usleep = types.ExternalFunction("usleep", types.int32(types.int32))
clock_gettime = types.ExternalFunction("clock_gettime", types.int32(types.int32, types.int64))


def primitive(signature_of: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, signature, *values)` into a function that compiled code can call.

    `signature_of` maps the argument types to a Numba signature, and its parameters name them.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            result = emit(builder, signature, *values)
            return context.get_dummy_value() if result is None else result

        def define(typing_context: Any, *arguments: Any) -> Any:
            signature = signature_of(*arguments)
            return signature and (signature, generate)

        # Numba reads the arity of an intrinsic from its Python signature.
        python_signature = inspect.signature(signature_of)
        first = inspect.Parameter("typing_context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        parameters = [first, *python_signature.parameters.values()]
        vars(define)["__signature__"] = python_signature.replace(parameters=parameters)
        define.__name__, define.__doc__ = emit.__name__, emit.__doc__
        return intrinsic(prefer_literal=True)(define)

    return decorate


def unpack_tuple(builder: Any, values: Any) -> list[Any]:
    """The members of a tuple, as LLVM values."""
    return [builder.extract_value(values, index) for index in range(len(values.type.elements))]


@primitive(lambda address: types.CPointer(types.int64)(types.int64))
def words(builder: Any, signature: Any, address: Any) -> Any:
    """The int64 array at an address."""
    return builder.inttoptr(address, _WORD.as_pointer())


@primitive(lambda address: types.CPointer(types.float64)(types.int64))
def doubles(builder: Any, signature: Any, address: Any) -> Any:
    """The float64 array at an address."""
    return builder.inttoptr(address, ir.DoubleType().as_pointer())


@primitive(lambda count: types.int64(count) if isinstance(count, types.IntegerLiteral) else None)
def allocate_stack_words(builder: Any, signature: Any, count: Any) -> Any:
    """The address of a constant number of zeroed words in the calling function's frame."""
    block = ir.ArrayType(_WORD, signature.args[0].literal_value)
    with builder.goto_entry_block():  # anywhere else, a loop would make the stack grow
        memory = builder.alloca(block)
    builder.store(block(None), memory)
    return builder.ptrtoint(memory, _WORD)


@primitive(lambda condition: types.boolean(types.boolean))
def unlikely(builder: Any, signature: Any, condition: Any) -> Any:
    """`condition`, with a hint that keeps LLVM from computing its branch in every iteration."""
    flag = ir.IntType(1)
    kind = ir.FunctionType(flag, [flag, flag])
    expect = builder.module.declare_intrinsic("llvm.expect", [flag], kind)
    return builder.call(expect, [condition, flag(0)])


@primitive(lambda address: types.int64(types.int64))
def load_acquire(builder: Any, signature: Any, address: Any) -> Any:
    return builder.load_atomic(builder.inttoptr(address, _WORD.as_pointer()), "acquire", 8)


@primitive(lambda address, value: types.void(types.int64, types.int64))
def store_release(builder: Any, signature: Any, address: Any, value: Any) -> None:
    builder.store_atomic(value, builder.inttoptr(address, _WORD.as_pointer()), "release", 8)


@primitive(lambda address: types.int64(types.int64))
def fetch_and_increment(builder: Any, signature: Any, address: Any) -> Any:
    """Add one to a word atomically, and return what it was."""
    word = builder.inttoptr(address, _WORD.as_pointer())
    return builder.atomic_rmw("add", word, _WORD(1), "monotonic")


@primitive(lambda function, arguments: types.int64(types.int64, _get_c_types(arguments)))
def call(builder: Any, signature: Any, function: Any, arguments: Any) -> Any:
    """Call the C function at an address. The result means something only if it returns an int."""
    values = unpack_tuple(builder, arguments)
    kind = ir.FunctionType(_WORD, [value.type for value in values])
    return builder.call(builder.inttoptr(function, kind.as_pointer()), values)


def _get_c_types(arguments: Any) -> Any:
    return types.Tuple([each if each == types.float64 else types.int64 for each in arguments])
