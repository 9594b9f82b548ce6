"""The private names for process groups, the profiler, and the memory of this process."""

import functools
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]
from torch.utils.data._utils import worker

EXTENSION_FILE = torch._C.__file__  # the shared library that links to PyTorch's OpenMP runtime
is_profiler_running: Callable[[], bool] = torch.autograd._profiler_enabled

# Takes (shape, strides, dtype), and half the time of `torch.empty`.
empty_strided_cpu: Callable[..., torch.Tensor] = _empty_strided_cpu
c10d: Any = getattr(dist, "distributed_c10d", None)  # None in a build without `torch.distributed`
data_loader_worker: Any = worker  # its `_worker_info` is None outside a DataLoader worker

_ENVIRON = os.environ
# None if the program replaced `os.environ` before this import.
_ENVIRON_BYTES = getattr(_ENVIRON, "_data", None)
_encoded_names: dict[str, bytes | str] = {}


def get_environment_value(name: str) -> object:
    """A value that changes whenever `os.environ[name]` does.

    Layers read a variable at every call. For one that is not set, `os.environ.get` raises and
    catches two exceptions, which is measurable in a small layer.
    """
    if _ENVIRON_BYTES is None or os.environ is not _ENVIRON:  # a program may replace `os.environ`
        return os.environ.get(name)
    key = _encoded_names.get(name)
    if key is None:
        key = _encoded_names[name] = _ENVIRON.encodekey(name)
    return _ENVIRON_BYTES.get(key)


def get_capture_query(device: torch.device) -> Callable[[], bool]:
    """A function that returns whether the current stream of `device` is capturing a graph."""
    if device.type == "cuda":  # the public function is this one behind a Python call
        return torch._C._cuda_isCurrentStreamCapturing
    return getattr(torch.get_device_module(device), "is_current_stream_capturing", bool)


def get_default_group() -> Any:
    """The default process group, or None."""
    return c10d and c10d._world.default_pg


def get_live_groups() -> Mapping[Any, Iterable[int]]:
    """The groups that `torch.distributed` has created and not destroyed, with their world ranks."""
    return c10d._world.pg_group_ranks if c10d else {}


def is_destroyed(group: dist.ProcessGroup) -> bool:
    """`torch.distributed` sets `group_desc` on the groups it creates. Constructors do not."""
    return group not in get_live_groups() and bool(group.group_desc)


def get_group_backend(group: dist.ProcessGroup, device: torch.device) -> Any:
    """The backend object that `group` has registered for `device`, or None."""
    try:
        return group._get_backend(device)
    except RuntimeError:
        return None


def get_backend_name(group: dist.ProcessGroup, device: torch.device) -> str | None:
    """Such as "gloo", "nccl" or "nccl2"; or None if `group` has no backend for `device`."""
    backend = get_group_backend(group, device)
    return None if backend is None else str(backend.name())


def get_group_timeout(group: dist.ProcessGroup) -> timedelta:
    """The timeout that `group` was created with, or else PyTorch's default."""
    timeout: timedelta = _get_backend_option(group, "_timeout") or dist.default_pg_timeout
    return timeout


def is_reconfigurable(group: dist.ProcessGroup) -> bool:
    """Whether `group` was created with `enable_reconfigure=True`, so its members can change."""
    return bool(_get_backend_option(group, "enable_reconfigure"))


@functools.cache
def register_reconfigure_hook(hook: Callable[[dist.ProcessGroup], None]) -> None:
    """Call `hook` after `reconfigure` on any group. PyTorch's hooks run for every collective."""
    method = getattr(dist.ProcessGroup, "reconfigure", None)
    if method is None:  # an older PyTorch
        return

    @functools.wraps(method)
    def reconfigure(group: dist.ProcessGroup, *arguments: Any, **options: Any) -> Any:
        work = method(group, *arguments, **options)
        hook(group)
        return work

    setattr(dist.ProcessGroup, "reconfigure", reconfigure)  # noqa: B010


def _get_backend_option(group: dist.ProcessGroup, name: str) -> Any:
    for device in sorted(group._device_types, key=lambda device: device.type != "cpu"):
        try:
            return getattr(group._get_backend(device).options, name)
        except (AttributeError, RuntimeError):  # a backend need not have options
            continue
    return None


def count_storage_references(storage: torch.UntypedStorage) -> tuple[int, int]:
    """The reference counts of a storage in C++ (one for each tensor) and in Python."""
    return torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)


def count_collectives(group: Any) -> int:
    """A number that grows with each collective on `group`; 0 if its backend does not count them."""
    try:
        return 0 if group is None else int(group._get_sequence_number_for_group())
    except RuntimeError:
        return 0
