"""CUDA's state without a Python frame, and IPC handles. These exist only in CUDA builds."""

from collections.abc import Callable
from typing import Any

import torch

get_current_device: Callable[[], int] = torch._C._cuda_getDevice
is_capturing: Callable[[], bool] = torch._C._cuda_isCurrentStreamCapturing


def export_storage(storage: torch.UntypedStorage) -> tuple[Any, ...]:
    """A picklable handle for `open_storage`. The caller must keep `storage` alive from now on.

    PyTorch's reference count is released at once. It allows one consumer, and warns at exit.
    """
    _, handle, byte_count, offset, counter_name, counter_offset, *_ = storage._share_cuda_()
    torch.UntypedStorage._release_ipc_counter_cuda(counter_name, counter_offset)
    return handle, byte_count, offset


def open_storage(handle: tuple[Any, ...]) -> torch.UntypedStorage:
    """Map another process's storage for the current device, which enables peer access to it."""
    no_bookkeeping = b"/syncnorm-no-counter", 0, b"", False
    return torch.UntypedStorage._new_shared_cuda(get_current_device(), *handle, *no_bookkeeping)
