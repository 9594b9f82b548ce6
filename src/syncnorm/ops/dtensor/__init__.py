"""DTensor input: run the pipeline on the local shard, with the ranks that the placements name.

The modules of this package import `torch.distributed.tensor`, which takes long. So they load only
once the functions below have recognized a DTensor.
"""

import sys
from typing import Any

import torch
from torch import Tensor


def is_dtensor(tensor: Any) -> bool:
    if type(tensor) is Tensor or (module := sys.modules.get("torch.distributed.tensor")) is None:
        return False
    return isinstance(tensor, module.DTensor)


def create_placeholder(tensor: Any, dtype: torch.dtype | None = None) -> Any:
    """A `Tensor` with the shape and device of `tensor`, whose storage has a single element."""
    if not isinstance(tensor, Tensor):
        return tensor
    return torch.empty((), dtype=dtype or tensor.dtype, device=tensor.device).expand(tensor.shape)
