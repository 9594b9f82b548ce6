"""The list of buffers that `DistributedDataParallel` excludes from its broadcast.

PyTorch reads that list once, from an attribute of the root module, which a library of layers cannot
reach. It offers no hook before the broadcast either, so we wrap the methods that decide on it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

type Hook = Callable[[DistributedDataParallel], None]


def register_forward_hooks(before: Hook, after: Hook) -> None:
    """Call these in every wrapper, where it may broadcast buffers before and after a forward."""
    _prepend_hook("_check_sync_bufs_pre_fwd", before)
    _prepend_hook("_check_sync_bufs_post_fwd", after)


def _prepend_hook(method_name: str, hook: Hook) -> None:
    method = getattr(DistributedDataParallel, method_name)

    @functools.wraps(method)
    def call_with_hook(ddp: DistributedDataParallel) -> Any:
        hook(ddp)
        return method(ddp)

    # Unlike `torch.compiler.disable`, this does not import Dynamo before the first call.
    setattr(DistributedDataParallel, method_name, torch._disable_dynamo(call_with_hook))


def get_ignored_names(ddp: DistributedDataParallel) -> set[str]:
    """The wrapper's own, mutable set of the names that it ignores."""
    return ddp.parameters_to_ignore


def relist_buffers(ddp: DistributedDataParallel) -> None:
    """Make a change of `get_ignored_names` take effect in a wrapper that is already built."""
    ddp._assign_modules_buffers()


def is_join_enabled(ddp: DistributedDataParallel) -> bool:
    """Whether the wrapper has entered a `Join` context, after which every forward is collective."""
    return bool(ddp._join_config.enable)


def is_training_under_ddp() -> bool:
    """Whether the forward of a wrapper is running, and records a graph."""
    return torch.is_grad_enabled() and DistributedDataParallel._get_active_ddp_module() is not None
