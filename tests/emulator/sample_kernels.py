"""Triton kernels for the tests of the emulator itself."""

import triton
import triton.language as tl


@triton.jit
def reverse_values(values, scratch, count, BARRIER: tl.constexpr):
    """Reverses 128 values by way of `scratch`, so that warps read what other warps write."""
    index = tl.arange(0, 128)
    tl.store(scratch + index, tl.load(values + index), index < count)
    if BARRIER:
        tl.debug_barrier()
    tl.store(values + index, tl.load(scratch + 127 - index))


@triton.jit
def compute_sine(values):
    index = tl.arange(0, 128)
    tl.store(values + index, tl.sin(tl.load(values + index)))
