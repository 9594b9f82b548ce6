"""The memory through which the programs of one launch hand partial results to the last of them.

Each program stores its result in the scratch buffer and increments a semaphore. The program that
arrives last merges the results and resets the semaphore. No program waits for another, and every
launch leaves its semaphores at zero, so an exception between two launches does no harm.
"""

import threading

import torch
import triton
import triton.language as tl
from torch import Tensor

SCRATCH_SIZE = 2**18  # float64 values, for the default stream
SEMAPHORES_PER_STREAM = 2**11
SEMAPHORE_POOL_SIZE = 2**18

type Buffers = tuple[int | Tensor, int | Tensor]  # semaphores and scratch, as addresses or tensors


class Workspace:
    """The semaphores and scratch buffer of one device. Launches that may overlap share neither.

    Launches on one stream run in order, so each stream has one range of the semaphore pool. A graph
    can be replayed on any stream, so each captured launch keeps a range of its own.
    """

    def __init__(self, device: torch.device) -> None:
        self.semaphores = torch.zeros(SEMAPHORE_POOL_SIZE, dtype=torch.int32, device=device)
        self._scratch = torch.empty(SCRATCH_SIZE, dtype=torch.float64, device=device)
        self._default_buffers = self.semaphores.data_ptr(), self._scratch.data_ptr()
        self._stream_semaphores: dict[int, int | None] = {0: self.semaphores.data_ptr()}
        self._used_count = SEMAPHORES_PER_STREAM
        self._lock = threading.Lock()

    def get_default_buffers(self, semaphore_count: int, scratch_size: int) -> Buffers | None:
        """The buffers of the default stream, which cannot be captured, if they are large enough."""
        fits = semaphore_count <= SEMAPHORES_PER_STREAM and scratch_size <= SCRATCH_SIZE
        return self._default_buffers if fits else None

    def reserve_buffers(self, semaphore_count: int, scratch_size: int, stream: int) -> Buffers:
        """Buffers for one launch on the current `stream`. Keep them until it has been issued."""
        semaphores: int | Tensor | None = None
        if torch.cuda.is_current_stream_capturing():
            semaphores = self._take_semaphores(semaphore_count)
        elif semaphore_count <= SEMAPHORES_PER_STREAM:
            if stream not in self._stream_semaphores:
                self._stream_semaphores[stream] = self._take_semaphores(SEMAPHORES_PER_STREAM)
            semaphores = self._stream_semaphores[stream]
        if semaphores is None:  # this costs a launch
            semaphores = self.semaphores.new_zeros(semaphore_count)
        return semaphores, self._scratch.new_empty(scratch_size) if scratch_size else 0

    def _take_semaphores(self, count: int) -> int | None:
        """The address of `count` unused semaphores, or None if the pool has too few."""
        with self._lock:
            if self._used_count + count > SEMAPHORE_POOL_SIZE:
                return None
            self._used_count += count
            return self.semaphores.data_ptr() + self.semaphores.itemsize * (
                self._used_count - count
            )


@triton.jit
def is_last_program(semaphore: tl.tensor, program_count: tl.tensor) -> tl.tensor:
    """Publish this program's stores, and return whether all `program_count` programs have done so.

    The last program must read the others' results with `load_published`.
    """
    tl.debug_barrier()
    is_last = program_count == 1
    if program_count > 1:
        is_last = tl.atomic_add(semaphore, 1, sem="acq_rel", scope="gpu") == program_count - 1
        tl.store(semaphore, 0, is_last)
    return is_last


@triton.jit
def load_published(pointers: tl.tensor, is_valid: tl.tensor) -> tl.tensor:
    """Load past the L1 cache, which is not coherent between multiprocessors."""
    return tl.load(pointers, is_valid, other=0.0, cache_modifier=".cg")
