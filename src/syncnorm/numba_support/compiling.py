"""Compile functions with Numba, once in a process, and keep their machine code on disk.

Numba's own disk cache is not used. It loads machine code unchecked, so a damaged file
crashes the process. And it has an index without a lock, which ranks that compile at once can
corrupt. So each function gets one file of its own, which starts with a checksum.
"""

import contextlib
import functools
import hashlib
import inspect
import os
import pickle
import uuid
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple, cast

import llvmlite
import numba
import numpy as np
from numba import types
from numba.core import serialize
from numba.core.caching import CompileResultCacheImpl
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

_cpu_context = cpu_target.target_context
_TYPES = {int: types.int64, float: types.float64, np.ndarray: types.float64[::1], None: types.void}
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class _Compiled(NamedTuple):
    for_python: Any  # callable only if it was compiled for Python
    address: int  # of a C function
    owner: object  # the machine code is freed with this object


def once[Function: Callable[..., Any]](function: Function) -> Function:
    """`functools.cache`, except that threads which ask at the same time all get one result.

    With two results, the machine code of one would be freed while its address is still in use.
    """
    cached = functools.cache(function)

    @functools.cache
    @functools.wraps(function)
    def locked(*arguments: Any) -> Any:
        # Numba holds this lock while it compiles, so a lock of our own could deadlock with it.
        with global_compiler_lock:
            return cached(*arguments)

    return cast(Function, locked)


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorate a function that only compiled code calls, and that is always inlined."""
    return numba.njit(forceinline=True, **_get_options(for_python=False, for_c=False))(function)


def subroutine[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorate a function that only compiled code calls."""
    return numba.njit(**_get_options(for_python=False, for_c=False))(function)


@functools.cache
def compile_function[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function of annotated ints and floats for Python. It runs without the GIL."""
    return cast(Function, _compile(function, "", True).for_python)


@functools.cache
def get_function_address(function: Callable[..., Any]) -> int:
    """The same function as `compile_function`, for compiled code to call."""
    return _compile(function, "", True).address


def compile_callback(function: Callable[..., Any], variant: str = "") -> int:
    """Compile a C function. `variant` must tell apart closures over different constants."""
    return _compile(function, variant, False).address


def get_cpu_features() -> list[str]:
    """What Numba compiles for, as LLVM writes it: "+avx2", "-f16c"."""
    return str(_cpu_context.codegen().magic_tuple()[2]).split(",")


def _get_options(*, for_python: bool, for_c: bool) -> dict[str, Any]:
    """Nothing here allocates arrays or raises. Leaving out what is unused shortens compilation."""
    wrappers = {"no_cpython_wrapper": not for_python, "no_cfunc_wrapper": not for_c}
    return {"error_model": "numpy", "_nrt": False, **wrappers}


@once
def _compile(function: Any, variant: str, for_python: bool) -> _Compiled:
    if numba.config.DISABLE_JIT:
        raise RuntimeError("NUMBA_DISABLE_JIT is set")
    python_signature = inspect.signature(function)
    arguments = [_TYPES[parameter.annotation] for parameter in python_signature.parameters.values()]
    signature = _TYPES[python_signature.return_annotation](*arguments)
    # Numba names the file after the function, so this copy's name identifies the machine code.
    named = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    fingerprint = _compute_fingerprint(Path(function.__code__.co_filename).parent)
    named.__qualname__ = f"{function.__name__}_{variant}_{int(for_python)}_{fingerprint}"
    result = _load_or_compile(named, signature, for_python)
    address = result.library.get_pointer_to_function(result.fndesc.llvm_cfunc_wrapper_name)
    if not address:
        raise LookupError("the compiled function has no address")
    return _Compiled(result.entry_point, int(address), result)  # it skips the dispatch on types


def _load_or_compile(function: Callable[..., Any], signature: Any, for_python: bool) -> Any:
    """Numba's `CompileResult`."""

    def run_compiler() -> Any:
        options = _get_options(for_python=for_python, for_c=True)
        dispatcher = numba.njit(signature, nogil=True, **options)(function)
        return dispatcher.overloads[dispatcher.signatures[0]]

    try:
        entry = CompileResultCacheImpl(function)  # it knows NUMBA_CACHE_DIR and the default paths
    except RuntimeError:  # there is no writable cache directory
        return run_compiler()
    path = Path(entry.locator.get_cache_path(), f"{entry.filename_base}.nbc")
    if (payload := _read_cache_file(path)) is not None:
        _cpu_context.refresh()
        return entry.rebuild(_cpu_context, pickle.loads(payload))
    result = run_compiler()
    if entry.check_cachable(result):
        _write_cache_file(path, serialize.dumps(entry.reduce(result)))
    return result


@functools.cache
def _compute_fingerprint(directory: Path) -> str:
    """A hash of the compiler, the CPU, and all source that a function in `directory` may inline."""
    versions = numba.__version__, llvmlite.__version__, np.__version__
    digest = hashlib.sha256(repr((versions, _cpu_context.codegen().magic_tuple())).encode())
    native, package = Path(__file__).parent, Path(__file__).parents[1]
    shared = [native / name for name in ("__init__.py", "compiling.py", "machine.py")]
    shared += [package / "messages.py", package / "backends" / "activations.py"]
    for path in sorted({*directory.glob("*.py"), *shared}):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def _compute_checksum(path: Path, payload: bytes) -> bytes:
    """It covers the name too, so that one function's file cannot pass for another's."""
    return hashlib.sha256(path.name.encode() + payload).digest()


def _read_cache_file(path: Path) -> bytes | None:
    """The payload, or None if the file is missing or damaged."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    payload = content[_CHECKSUM_BYTES:]
    return payload if content[:_CHECKSUM_BYTES] == _compute_checksum(path, payload) else None


def _write_cache_file(path: Path, payload: bytes) -> None:
    """Replace the file in one step, so that a reader never sees part of it."""
    temporary = path.with_suffix(f".{uuid.uuid4().hex[:12]}")
    try:
        temporary.write_bytes(_compute_checksum(path, payload) + payload)
        os.replace(temporary, path)
    except OSError:  # such as a full disk; the next process compiles again
        with contextlib.suppress(OSError):
            temporary.unlink()
