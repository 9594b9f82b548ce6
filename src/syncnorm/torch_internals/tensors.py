"""Whether a kernel may use a tensor's address, and the registered containers of tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import SUPPORTED_NODES

_has_storage = torch._C._has_storage
_is_lazy_zero = Tensor._is_zerotensor
# This class is written in C++, so it does not import Dynamo.
_TensorGuards: Any = torch._C._dynamo.guards.TensorGuards
_NO_DISPATCH = torch.Tensor.__torch_dispatch__


def has_memory(tensor: Tensor) -> bool:
    """Whether `data_ptr()` leads to the tensor's values: not so for wrappers and lazy zeros."""
    return (
        type(tensor).__torch_dispatch__ is _NO_DISPATCH
        and _has_storage(tensor)
        and not _is_lazy_zero(tensor)
    )


def create_metadata_guard(*tensors: Tensor) -> Callable[..., bool]:
    """A fast predicate for whether other tensors have the metadata of `tensors`.

    It compares type, dispatch keys, dtype, device, shape, strides and `requires_grad`. It is false
    for a tensor that is given twice, and aborts the process on a nested one.
    """
    guards = _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    check: Callable[..., bool] = guards.check
    return check


def flatten_pytree_node(node: object) -> tuple[list[Any], Callable[[list[Any]], Any]] | None:
    """The items of a registered container, and a function that packs other items alike."""
    if (methods := SUPPORTED_NODES.get(type(node))) is None:
        return None
    items, context = methods.flatten_fn(node)
    return list(items), lambda others: methods.unflatten_fn(others, context)
