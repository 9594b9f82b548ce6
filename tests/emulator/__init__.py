"""Runs the CUDA build of PyTorch on two emulated GPUs. See docs/internals/emulator.md.

    python -m tests.emulator python train.py

The functions here are for code that already runs on the emulator, such as the function that a
test passes to the `device_ranks` fixture.
"""

import contextlib
import ctypes
import dataclasses
import os
from collections import Counter


def is_active():
    """Whether this process runs on the emulator."""
    return hasattr(ctypes.CDLL(None), "emu_set_logging")


@contextlib.contextmanager
def record_events():
    """Yields a list that holds the block's calls to CUDA and NCCL, in order, once the block ends.

    The entries are "K <kernel>", "NCCL <collective>", "SYNC <what the host waited for>",
    "memcpy <direction>", "memset", and the names of some other calls.
    """
    runtime, events = ctypes.CDLL(None), []
    runtime.emu_get_log.restype = ctypes.c_char_p
    runtime.emu_set_logging(1)
    try:
        yield events
    finally:
        runtime.emu_set_logging(0)
        events += runtime.emu_get_log().decode().splitlines()


@dataclasses.dataclass
class CallCounts:
    """A block's calls to the device. `copies` are transfers and fills that need no kernel."""

    launches: Counter = dataclasses.field(default_factory=Counter)
    copies: Counter = dataclasses.field(default_factory=Counter)
    host_waits: Counter = dataclasses.field(default_factory=Counter)
    collectives: int = 0


@contextlib.contextmanager
def count_calls():
    """Yields `CallCounts` that are filled in when the block ends."""
    counts = CallCounts()
    try:
        with record_events() as events:
            yield counts
    finally:
        for event in events:
            kind, _, name = event.partition(" ")
            if kind == "K":
                counts.launches[name] += 1
            elif kind in ("memcpy", "memset"):
                counts.copies[event] += 1
            elif kind == "SYNC":
                counts.host_waits[name] += 1
            elif kind == "NCCL":
                counts.collectives += 1


@contextlib.contextmanager
def use_exact_allocations():
    """Gives each new tensor an allocation of its own, so that any access outside it is caught.

    Otherwise PyTorch suballocates tensors, and only its segments' bounds are checked.
    A CUDA graph cannot be captured inside this block.
    """
    import torch

    torch.cuda.init()
    torch.cuda.memory.caching_allocator_enable(False)
    try:
        yield
    finally:
        torch.cuda.memory.caching_allocator_enable(True)


def stop_executing():
    """From now on this process runs only host code, so that the host's time can be measured.

    Kernels and collectives return at once, and all values on the device are meaningless.
    """
    ctypes.CDLL(os.environ["EMU_VALUES"]).unwrap_operators()
    ctypes.CDLL(None).emu_stop_executing()
