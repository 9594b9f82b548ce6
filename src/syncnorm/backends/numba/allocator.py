"""Memory for large results, such that writing them causes few page faults.

The first write to a fresh page takes many times longer than the pass itself, and `malloc` often
gives the pages of a freed tensor back to the system. So the storages of the latest results are
cached, and one is used again once nothing else refers to it. They are ordinary storages from
PyTorch's allocator, whose settings stay as they are.

A storage is cached only once its shape has come up in more than one step or layer. When the
shape changes at every call, holding on to dead results would only keep `malloc` from handing out
memory that is still in the CPU's cache.
"""

import ctypes
import functools
import itertools
import mmap
import threading
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from syncnorm.torch_internals.runtime import count_storage_references, empty_strided_cpu

type Metadata = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # shape, strides and dtype

_MIN_REUSED_BYTES = 2**20
_MAX_CACHED_BYTES = 2**26  # bytes in all, used or not; glibc's own heap may keep as many
_MAX_CACHED_STORAGES = 8
# A step of one layer requests at most this many results of one shape: the output and two gradients.
_RESULTS_OF_ONE_STEP = 3
_HUGE_PAGE = 2**21
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)
if _ADVICE is not None:
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class _CachedStorage:
    """The storage of a result. The tensor here is private: results are further tensors on it."""

    def __init__(self, tensor: Tensor, metadata: Metadata) -> None:
        self.tensor, self.metadata, self.storage = tensor, metadata, tensor.untyped_storage()
        self.address, self.nbytes = tensor.data_ptr(), tensor.nbytes
        self.internal_references = count_storage_references(self.storage)

    def is_unused(self) -> bool:
        """A storage that `share_memory_` or `numpy` has changed counts as used permanently."""
        return (
            count_storage_references(self.storage) == self.internal_references
            and self.storage.resizable()
            and self.storage.data_ptr() == self.address
        )


_cached_storages: list[_CachedStorage] = []  # the oldest first
_lock = threading.Lock()


def get_allocator(x: Tensor) -> Callable[[], Tensor]:
    """A function that allocates a tensor with the shape, strides and dtype of the dense `x`."""
    metadata = tuple(x.shape), x.stride(), x.dtype
    if (size := x.nbytes) < _MIN_REUSED_BYTES:
        return functools.partial(empty_strided_cpu, *metadata)
    if size > _MAX_CACHED_BYTES // 2:
        return functools.partial(_allocate, metadata)
    return _create_allocator(metadata, size)


@functools.lru_cache(64)
def _create_allocator(metadata: Metadata, size: int) -> Callable[[], Tensor]:
    """Layers with results of equal metadata share an allocator, which counts their requests."""
    return functools.partial(_reuse_or_allocate, metadata, size, itertools.count())


def _reuse_or_allocate(metadata: Metadata, size: int, requests: Iterator[int]) -> Tensor:
    if next(requests) < _RESULTS_OF_ONE_STEP:
        return _allocate(metadata)
    # Never wait for the lock: a signal handler or a forked child could find it held permanently.
    if torch.is_inference_mode_enabled() or not _lock.acquire(False):
        return _allocate(metadata)
    try:
        # A result that its user has resized may have grown past the limit.
        _cached_storages[:] = [
            each for each in _cached_storages if each.storage.nbytes() == each.nbytes
        ]
        for entry in reversed(_cached_storages):
            if entry.metadata == metadata and entry.is_unused():
                _cached_storages.remove(entry)
                break
        else:
            free_bytes = _MAX_CACHED_BYTES - size
            while (
                len(_cached_storages) >= _MAX_CACHED_STORAGES
                or sum(each.nbytes for each in _cached_storages) > free_bytes
            ):
                del _cached_storages[0]
            entry = _CachedStorage(_allocate(metadata), metadata)
        _cached_storages.append(entry)
        return entry.tensor.data  # a new tensor that is no view, with its own version counter
    finally:
        _lock.release()


def _allocate(metadata: Metadata) -> Tensor:
    """Allocate, and ask Linux for huge pages wherever one fits. A failed `madvise` is harmless."""
    result = empty_strided_cpu(*metadata)
    address = result.data_ptr()
    start, end = (address + _HUGE_PAGE - 1) & -_HUGE_PAGE, (address + result.nbytes) & -_HUGE_PAGE
    if _ADVICE is not None and start < end:
        _madvise(start, end - start, _ADVICE)
    return result
