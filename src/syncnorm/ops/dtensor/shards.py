"""From DTensors to this rank's parts of them, and back."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from syncnorm.backends.interface import Running
from syncnorm.errors import SyncNormError
from syncnorm.sync.context import SyncContext

REPLICATED = -1


def get_shard_range(size: int, parts: Sequence[int], indices: Sequence[int]) -> tuple[int, int]:
    """Start and length of one shard, if `torch.chunk` divides `size` by each of `parts` in turn."""
    start = 0
    for count, index in zip(parts, indices, strict=True):
        chunk = (size + count - 1) // count
        skipped = min(index * chunk, size)
        start, size = start + skipped, min(chunk, size - skipped)
    return start, size


class Sharding:
    """How the input of one call lies on its mesh. Partial sums are added up first."""

    def __init__(self, context: SyncContext, x: DTensor) -> None:
        mesh = x.device_mesh
        if (coordinate := mesh.get_coordinate()) is None:
            reason = "its input is a DTensor on a mesh that this rank is not in"
            raise SyncNormError(
                context.format_error(f"{reason}. Call it on the ranks of the mesh only")
            )
        placements = [Replicate() if each.is_partial() else each for each in x.placements]
        for each in placements:
            if type(each) is not Shard and type(each) is not Replicate:
                reason = f"its input has the placement {each!r}"
                advice = "Redistribute it to `Shard` or `Replicate` first"
                raise SyncNormError(context.format_error(f"{reason}. {advice}"))
        if any(each.is_partial() for each in x.placements):
            x = x.redistribute(mesh, placements)
        self.context, self.x, self.mesh, self.coordinate = context, x, mesh, coordinate
        self.local = x.to_local()
        # For each dimension of the mesh, the dimension of the input that it divides.
        self.dims = tuple(
            each.dim % x.dim() if isinstance(each, Shard) else REPLICATED for each in placements
        )

    def get_mesh_dims(self, dims: Sequence[int]) -> tuple[int, ...]:
        """The dimensions of the mesh that divide any of `dims` among two or more ranks."""
        return tuple(
            index
            for index, dim in enumerate(self.dims)
            if dim in dims and self.mesh.size(index) > 1
        )

    def get_shard_range(self, dim: int) -> tuple[int, int]:
        """Where this rank's part of the input starts in `dim`, and its length."""
        dividing = self.get_mesh_dims([dim])
        size, local_size = self.x.shape[dim], self.local.shape[dim]
        parts = [self.mesh.size(index) for index in dividing]
        start, length = get_shard_range(size, parts, [self.coordinate[index] for index in dividing])
        if length != local_size:
            raise SyncNormError(
                self.context.format_error(
                    f"its shard holds {local_size} of the {size} entries of dimension {dim}, where "
                    f"{length} are expected, so its offset is unknown. "
                    "Divide the data as `torch.chunk` does"
                )
            )
        return start, length

    def get_local_part(self, tensor: Any, dims: Sequence[int]) -> Any:
        """The part of another argument that goes with the local input. A `Tensor` is unsharded.

        `dims` names the input's dimension for each of the tensor's. The gradient is added up over
        the ranks that use the same part, and gets the placements of the tensor.
        """
        if tensor is None:
            return None
        index_by_dim = {
            dim: index for index, dim in enumerate(dims) if tensor.shape[index] == self.x.shape[dim]
        }
        summed = [Replicate() if dim == REPLICATED else Partial() for dim in self.dims]
        if isinstance(tensor, DTensor) and tensor.device_mesh != self.mesh:
            tensor = tensor.full_tensor()
        if isinstance(tensor, DTensor) and not _is_replicated(tensor):
            expected = [
                Shard(index_by_dim[dim]) if dim in index_by_dim else Replicate()
                for dim in self.dims
            ]
            grads = [a if a.is_shard() else b for a, b in zip(expected, summed, strict=True)]
            return tensor.redistribute(self.mesh, expected).to_local(grad_placements=grads)

        is_local = not is_compiling() and self.context.modes.local
        if tensor.requires_grad and torch.is_grad_enabled() and not is_local:
            replicated = [Replicate()] * len(self.dims)
            if not isinstance(tensor, DTensor):
                tensor = DTensor.from_local(tensor, self.mesh, replicated, run_check=False)
            tensor = tensor.redistribute(self.mesh, replicated)  # its backward does the adding
        if isinstance(tensor, DTensor):
            tensor = tensor.to_local(grad_placements=summed)
        for dim, index in index_by_dim.items():
            if self.get_mesh_dims([dim]):
                tensor = tensor.narrow(index, *self.get_shard_range(dim))
        return tensor

    def wrap_like_input(self, local: Tensor) -> DTensor:
        """A result of the input's shape, with its placements."""
        x = self.x
        order = list(range(x.dim()))
        # The strides of a DTensor must be the same on all ranks, and those of a shard may not be.
        if x.dim() > 2 and x.stride(1) == 1 and not x.is_contiguous():
            order = [0, *order[2:], 1]
        back = [order.index(dim) for dim in range(x.dim())]
        strides = get_contiguous_strides([x.shape[dim] for dim in order])
        local = local.permute(order).contiguous().permute(back)
        return self.create_dtensor(local, x.placements, x.shape, [strides[index] for index in back])

    def create_dtensor(
        self, local: Tensor, placements: Sequence[Any], shape: torch.Size, strides: Sequence[int]
    ) -> DTensor:
        """The DTensor of which `local` is this rank's part."""
        if local.requires_grad and not is_compiling():
            local.register_hook(
                functools.partial(_check_second_derivatives, self.context, self.mesh)
            )
        result = DTensor.from_local(
            local, self.mesh, placements, run_check=False, shape=shape, stride=tuple(strides)
        )
        # `from_local` would redistribute a gradient by itself, and silently cut its graph.
        return result.redistribute(self.mesh, placements)


def _check_second_derivatives(context: SyncContext, mesh: Any, grad: Tensor | None) -> None:
    """In PyTorch 2.11, the backward of `to_local` silently cuts the graph of a gradient."""
    if not torch.is_grad_enabled():
        return
    seed = torch.ones(1, device=mesh.device_type, requires_grad=True)
    whole = DTensor.from_local(seed, mesh, [Replicate()] * mesh.ndim, run_check=False)
    if torch.autograd.grad(whole.to_local(), whole, seed, create_graph=True)[0].grad_fn is None:
        reason = f"in PyTorch {torch.__version__}, its DTensor input has no second derivatives"
        raise SyncNormError(
            context.format_error(f"{reason}. Upgrade PyTorch, or do not pass a DTensor")
        )


def get_contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step = step * max(size, 1)
    return tuple(reversed(strides))


def gather_running(running: Running) -> Running:
    """`running` without DTensors. Each shares its buffer's memory, unless that is sharded."""
    with torch.no_grad():
        mean, var, counter = (_get_full_tensor(buffer) for buffer in running[:3])
    return Running(mean, var, counter, running.momentum)


def store_shards(running: Running, whole: Running) -> None:
    """After an update of `gather_running(running)`, copy it to the sharded buffers."""
    with torch.no_grad():
        for buffer, values in zip(running[:2], whole[:2], strict=True):
            if isinstance(buffer, DTensor) and not _is_replicated(buffer):
                mesh = buffer.device_mesh
                new = DTensor.from_local(values, mesh, [Replicate()] * mesh.ndim, run_check=False)
                buffer.copy_(new.redistribute(mesh, buffer.placements))


def _get_full_tensor(buffer: Any) -> Any:
    if not isinstance(buffer, DTensor):
        return buffer
    return buffer.to_local() if _is_replicated(buffer) else buffer.full_tensor()


def _is_replicated(tensor: DTensor) -> bool:
    return all(each.is_replicate() for each in tensor.placements)
