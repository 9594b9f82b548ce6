"""`pipeline.normalize`, `var_mean` and `whiten` for a DTensor."""

import math
import operator
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.distributed.tensor import DTensor, Replicate, Shard

from syncnorm.backends.interface import Running
from syncnorm.backends.operands import Operands
from syncnorm.errors import SyncNormError
from syncnorm.ops import reductions, validation
from syncnorm.ops.context import NormContext
from syncnorm.ops.dtensor import create_placeholder
from syncnorm.ops.dtensor.context import Layout, get_sharded_context
from syncnorm.ops.dtensor.shards import (
    REPLICATED,
    Sharding,
    gather_running,
    get_contiguous_strides,
    store_shards,
)


def normalize(
    context: NormContext,
    operands: Operands,
    running: Running | None,
    eps: float,
    pooled: bool,
    normalize_local: Callable[..., Tensor],
) -> Tensor:
    """Without running statistics it pools in eval mode too: a DTensor stands for the whole.

    `normalize_local` is `pipeline.normalize`, which gets the local shard.
    """
    x, weight, bias, residual, mask, *_ = operands
    shapes = Operands(
        create_placeholder(x),
        weight,
        bias,
        create_placeholder(residual, x.dtype),
        create_placeholder(mask),
    )
    validation.validate_operands(context, shapes, running, eps, False)
    sharding = Sharding(context, x)  # type: ignore[arg-type]
    local, (start, channels) = _get_local_operands(sharding, operands), sharding.get_shard_range(1)
    whole = None if running is None else gather_running(running)

    if whole is not None and not pooled:
        mean, var = (_pad_to_one_channel(each.narrow(0, start, channels), 0) for each in whole[:2])
        y = normalize_local(context, local, Running(mean, var, None, whole.momentum), eps, False)
    else:
        sharded_context = get_sharded_context(
            context, sharding.mesh, _get_layout(context, sharding, whole is not None)
        )
        y = normalize_local(sharded_context, local, whole, eps, True)
        if running is not None and whole is not None:
            store_shards(running, whole)
    return sharding.wrap_like_input(y if channels else y[:, :0])


def _get_layout(context: NormContext, sharding: Sharding, has_running: bool) -> Layout:
    norm, shape = context.norm, sharding.x.shape
    if (
        not is_compiling()
        and context.modes.updates_paused
        and sharding.get_mesh_dims([REPLICATED, 1])
    ):
        reason = "`recalibrate` would count values twice if they are replicated or channel shards"
        raise SyncNormError(context.format_error(f"{reason}. Shard the input by batch or position"))
    # Group and instance norm need the other samples only for their running statistics.
    across_samples = has_running or not norm.splits_samples
    pooled = sharding.get_mesh_dims([*[0] * across_samples, *range(2, len(shape))])
    samples = channels = 0
    if (
        norm.per_sample
        and across_samples
        and (sharding.get_mesh_dims([0]) or not norm.splits_samples)
    ):
        sharding.get_shard_range(0)  # raises unless the shards have the expected offsets
        samples = operator.index(shape[0])
    if samples or sharding.get_mesh_dims([1]):
        channels = operator.index(shape[1])
    return Layout(sharding.dims, pooled, channels, samples, has_running)


def _get_local_operands(sharding: Sharding, operands: Operands) -> Operands:
    _, weight, bias, residual, mask, activation, _ = operands
    dims = list(range(sharding.x.dim()))
    if residual is not None:
        residual = sharding.get_local_part(residual, dims[len(dims) - residual.dim() :])
        residual = _pad_to_one_channel(residual, residual.dim() - len(dims) + 1)
    if mask is not None:
        if mask.dim() == len(dims):
            mask = mask.squeeze(1)
        mask = sharding.get_local_part(mask, [0, *dims[2:]][len(dims) - 1 - mask.dim() :])
    weight, bias = (
        _pad_to_one_channel(sharding.get_local_part(each, [1]), 0) for each in (weight, bias)
    )
    return Operands(
        _pad_to_one_channel(sharding.local, 1), weight, bias, residual, mask, activation
    )


def _pad_to_one_channel(tensor: Any, dim: int) -> Any:
    """Kernels need a channel, and a rank that holds none must still join every exchange."""
    if tensor is None or dim < 0 or tensor.shape[dim]:
        return tensor
    shape = [1 if index == dim else size for index, size in enumerate(tensor.shape)]
    return torch.cat([tensor, tensor.new_ones(shape)], dim)


def var_mean(
    context: NormContext, x: Any, dims: list[int], correction: float, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    sharding, context, mask = _prepare_local_call(context, x, dims, mask)
    if sharding.get_mesh_dims(dims) and context.modes.local:
        reason = "inside `local`, each shard would have a different result, which no DTensor holds"
        raise SyncNormError(context.format_error(f"{reason}. Pass `input.to_local()`"))
    local = torch.stack(reductions.var_mean(context, sharding.local, dims, correction, mask))
    both = _replicate_over(sharding, dims, local)
    return both[0], both[1]


def whiten(
    context: NormContext,
    x: Any,
    dims: list[int],
    correction: float,
    eps: float,
    mask: Tensor | None,
) -> Tensor:
    sharding, context, mask = _prepare_local_call(context, x, dims, mask)
    return sharding.wrap_like_input(
        reductions.whiten(context, sharding.local, dims, correction, eps, mask)
    )


def _prepare_local_call(
    context: NormContext, x: DTensor, dims: list[int], mask: Tensor | None
) -> tuple[Sharding, NormContext, Tensor | None]:
    sharding = Sharding(context, x)
    if mask is not None:
        mask = sharding.get_local_part(mask, list(range(x.dim() - mask.dim(), x.dim())))
    layout = Layout(sharding.dims, sharding.get_mesh_dims(dims))
    return sharding, get_sharded_context(context, sharding.mesh, layout), mask


def _replicate_over(sharding: Sharding, dims: list[int], local: Tensor) -> Tensor:
    """The stacked results as a DTensor.

    A replicated result has one gradient, which every rank holds, but the backward exchange adds
    those of all ranks. So the results are summed over the ranks, and only the first has any.
    """
    mesh, pooled = sharding.mesh, [index for index, d in enumerate(sharding.dims) if d in dims]
    is_first = all(sharding.coordinate[index] == 0 for index in pooled)
    local = torch.where(local.new_full((), is_first, dtype=torch.bool), local, 0)[None]
    sizes = [1 if dim in dims else size for dim, size in enumerate(sharding.x.shape)]
    shape = torch.Size([math.prod([mesh.size(index) for index in pooled]), 2, *sizes])
    placements = [
        Replicate() if dim == REPLICATED else Shard(0 if dim in dims else dim + 2)
        for dim in sharding.dims
    ]
    stacked = sharding.create_dtensor(local, placements, shape, get_contiguous_strides(shape))
    result_placements = [
        Replicate() if d == REPLICATED or d in dims else Shard(d + 1) for d in sharding.dims
    ]
    return cast(DTensor, stacked.sum(0)).redistribute(mesh, result_placements)
