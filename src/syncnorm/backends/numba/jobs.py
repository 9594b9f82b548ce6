"""A job is one pass over a tensor, as a record in memory that several threads share.

Jobs run on PyTorch's own OpenMP threads. A pool of our own would compete with them for the cores.
"""

import contextlib
import ctypes
import os
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import from_dtype, types

from syncnorm.errors import warn_once
from syncnorm.numba_support.compiling import compile_callback, inlined, once, subroutine
from syncnorm.numba_support.machine import call, fetch_and_increment, primitive, words
from syncnorm.torch_internals.runtime import EXTENSION_FILE

_FIELDS = [
    "next_part",  # first, so that the address of the job is that of this counter
    *("loop", "openmp", "threads", "parts"),
    *("outer", "channels", "inner", "padded"),  # `padded` rounds channels up to whole vectors
    *("x", "residual", "mask", "grad", "out", "grad_residual"),  # addresses; 0 for none
    "table",  # rows of `padded` coefficients; see `tiles.py`
    "sums",  # for each part, two rows of `padded` float64 accumulators
    "through_statistics",  # whether the gradient flows through the mean and the variance
    "activation",
]
_JOB = from_dtype(np.dtype([*((name, "i8") for name in _FIELDS), ("slope", "f8")], align=True))
JOB_WORDS = len(_FIELDS) + 1


@primitive(lambda address: _JOB(types.int64))
def get_job(builder: Any, signature: Any, address: Any) -> Any:
    return builder.inttoptr(address, ir.ArrayType(ir.IntType(8), 8 * JOB_WORDS).as_pointer())


@inlined
def get_part_ranges(job: Any, part: int) -> tuple[int, int, int, int]:
    """The rows and the channels of one part, as two ranges."""
    outer, channels, parts = job.outer, job.channels, job.parts
    if job.inner > 1 and channels >= min(outer, 4 * parts):
        return 0, outer, channels * part // parts, channels * (part + 1) // parts
    return outer * part // parts, outer * (part + 1) // parts, 0, channels


@subroutine
def run_job(address: int) -> None:
    """Run all parts of a job. Parts are fixed by the job, so results do not depend on timing."""
    job = get_job(address)
    job.next_part = 0
    if job.parts > 1 and words(job.openmp)[0]:
        parallel, function = words(job.openmp)[0], words(job.openmp)[1]
        call(parallel, (function, address, job.threads, 0))
    else:
        for part in range(job.parts):
            call(job.loop, (address, part))


def run_worker(address: int) -> None:
    """The entry point of each OpenMP thread."""
    job = get_job(address)
    part = fetch_and_increment(address)
    while part < job.parts:
        call(job.loop, (address, part))
        part = fetch_and_increment(address)


# For a part with fewer elements than this, waking a thread costs more than it saves.
_GRAIN_SIZE = 16384
_ONE_THREAD = (0, 1, 1)
# The addresses of GOMP_parallel and of `run_worker`. Jobs point here, so it is never replaced.
_openmp = (ctypes.c_int64 * 2)()
_forked = False


def get_threading(elements: int) -> tuple[int, int, int]:
    """The address of `_openmp`, the number of threads, and into how many parts to cut a pass."""
    if elements < 2 * _GRAIN_SIZE:
        return _ONE_THREAD
    threads = torch.get_num_threads()
    if threads == 1 or _forked or not _find_openmp():
        return _ONE_THREAD
    return ctypes.addressof(_openmp), threads, min(threads, elements // _GRAIN_SIZE)


@once
def _find_openmp() -> bool:
    parallel = None
    # Looking a symbol up in a library also searches what the library is linked to.
    with contextlib.suppress(OSError, AttributeError):
        parallel = ctypes.CDLL(EXTENSION_FILE).GOMP_parallel
    if not parallel:
        warn_once("syncnorm's CPU kernels use one thread: this PyTorch exposes no OpenMP runtime.")
        return False
    _openmp[:] = [ctypes.cast(parallel, ctypes.c_void_p).value or 0, compile_callback(run_worker)]
    return True


def _disable_threads_after_fork() -> None:
    """OpenMP's threads do not survive a fork, and a child that asks for them waits forever."""
    global _forked
    _forked = True
    _openmp[0] = 0  # for norms that were prepared before the fork


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disable_threads_after_fork)
