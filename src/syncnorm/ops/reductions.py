"""Sums, means, extremes and variances over any dimensions and all ranks.

Each function reduces this rank's values, exchanges one short vector, and merges. The results keep
the reduced dimensions, with size one. Float constants are written where they are used, because
`torch.compile(dynamic=True)` makes a module-level float an input of the graph and then fails on it.
"""

import math
from collections.abc import Sequence
from numbers import Real
from typing import cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from syncnorm import messages
from syncnorm.backends import reference
from syncnorm.backends.operands import (
    Operands,
    as_float64,
    broadcast_to_input,
    get_compute_dtype,
    subtract_mean,
    zero_padding,
)
from syncnorm.errors import SyncNormError
from syncnorm.ops import composite, differentiable, traced, validation
from syncnorm.ops.context import NormContext
from syncnorm.ops.dtensor import is_dtensor
from syncnorm.ops.replicas import get_current_replica
from syncnorm.sync.modes import joined, repeating

_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def check_local_tensor(context: NormContext, x: Tensor) -> None:
    """Raise unless `x` is a dense tensor that holds this rank's values."""
    if not isinstance(x, Tensor):
        raise TypeError(context.format_error(f"expected a tensor, got {type(x).__name__}"))
    if is_dtensor(x):
        problem = "got a DTensor, on which PyTorch's own functions already see all ranks"
        raise TypeError(context.format_error(f"{problem}. Use those, or pass `input.to_local()`"))
    if x.layout != torch.strided or x.is_nested or x.is_quantized:
        raise TypeError(context.format_error("expected a dense tensor. Pad ragged input"))


def check_dtype(context: NormContext, x: Tensor, *, allow_integers: bool) -> None:
    check_local_tensor(context, x)
    if not (allow_integers and x.dtype in _INTEGERS):
        validation.check_dense_float(context, x)


def check_correction(context: NormContext, correction: object) -> None:
    if not (isinstance(correction, Real) and abs(float(correction)) < float("inf")):
        raise TypeError(
            context.format_error(f"`correction` must be a finite number, not {correction!r}")
        )


def check_not_in_replica(context: NormContext) -> None:
    if get_current_replica() is not None:
        problem = "it cannot pool over the replicas of `syncnorm.DataParallel`"
        raise SyncNormError(
            context.format_error(f"{problem}. Call it on the gathered output, or use DDP")
        )


def normalize_dims(context: NormContext, x: Tensor, dim: int | Sequence[int] | None) -> list[int]:
    """The dimensions that `dim` selects, non-negative and in ascending order."""
    provided = list(dim) if isinstance(dim, Sequence) else [] if dim is None else [dim]
    if not all(isinstance(each, int) and not isinstance(each, bool) for each in provided):
        raise TypeError(
            context.format_error(f"`dim` must be None, an int or several ints, not {dim!r}")
        )
    size = max(x.dim(), 1)
    if not all(-size <= each < size for each in provided):
        problem = f"`dim={dim!r}` is out of range for input of shape {tuple(x.shape)}"
        raise IndexError(context.format_error(problem))
    dims = sorted({each % size for each in provided})
    if len(dims) < len(provided):
        raise ValueError(context.format_error(f"`dim={dim!r}` names a dimension twice"))
    return dims if dims and x.dim() else list(range(x.dim()))


def compute_sum(context: NormContext, x: Tensor, dims: list[int], mask: Tensor | None) -> Tensor:
    local = _sum_locally(x, dims, mask)
    if x.is_floating_point():
        # Autocast on an accelerator makes `torch.sum` return float32, as float16 would overflow.
        is_upcast = not (x.is_cpu or x.is_meta) and torch.is_autocast_enabled(x.device.type)
        return _reshape_like(
            composite.all_sum(context, _pack_message(local)),
            local,
            local.dtype if is_upcast else x.dtype,
        )
    upper, lower = (
        composite.all_sum(context, _pack_message(*_split_halves(local)))
        .view(2, local.numel())
        .unbind()
    )
    return _reshape_like(_merge_halves(upper, lower), local, torch.int64)


def compute_mean(context: NormContext, x: Tensor, dims: list[int], mask: Tensor | None) -> Tensor:
    local = _sum_locally(x, dims, mask)
    if mask is None:
        counts = torch.ones_like(local, dtype=torch.int64) * math.prod([x.shape[d] for d in dims])
    else:
        counts = _sum_locally(mask.expand(x.shape), dims, None)
    return divide_global_sums(context, local, counts, x.dtype)


def divide_global_sums(
    context: NormContext, local_sums: Tensor, local_counts: Tensor, dtype: torch.dtype
) -> Tensor:
    """The sum of all ranks' `local_sums`, divided by the sum of their `local_counts`."""
    message = _pack_message(local_sums, local_counts)
    sums, counts = composite.all_sum(context, message).view(2, local_sums.numel()).unbind()
    # Dividing by a count of zero would give NaN too, but would put it into the gradient as well.
    is_empty = counts == 0
    means = torch.where(
        is_empty, _get_undefined_value(), sums / torch.where(is_empty, 1, counts.detach())
    )
    return _reshape_like(means, local_sums, dtype)


def compute_extreme(
    context: NormContext, x: Tensor, dims: list[int], mask: Tensor | None, *, is_maximum: bool
) -> Tensor:
    """The maximum or the minimum. Where there is no value, it is the dtype's opposite extreme.

    A rank that takes no part leaves a row of zeros in `all_gather`. So each message ends with
    numbers that are never zero, which tell such a row from an extreme of zero.
    """
    reduce, identity = (
        torch.amax if is_maximum else torch.amin,
        _get_dtype_limit(x.dtype, not is_maximum),
    )
    values = x if mask is None else torch.where(mask, x, identity)
    if x.numel():
        local = reduce(values, dims, keepdim=True)
    else:  # PyTorch rejects this reduction. The sum has its shape, and leads backward to `x`.
        local = (_sum_locally(values, dims, None) + identity).to(x.dtype)
    if not x.is_floating_point():
        rows = composite.all_gather(
            context, _pack_message(*_split_halves(local), torch.ones_like(local))
        )
        upper, lower, present = rows.view(len(rows), 3, local.numel()).unbind(1)
        candidates = torch.where(present == 0, int(identity), _merge_halves(upper, lower))
        return _reshape_like(reduce(candidates, 0), local, x.dtype)

    # PyTorch shares the gradient evenly among equal extremes, so each rank says how many it has.
    rows = composite.all_gather(
        context, _pack_message(local, _sum_locally(values == local, dims, mask) + 1)
    )
    candidates, ties_plus_one = rows.view(len(rows), 2, local.numel()).unbind(1)
    candidates = torch.where(ties_plus_one == 0, identity, candidates)
    extreme = reduce(candidates.detach(), 0)
    is_extreme = (candidates == extreme) & extreme.isfinite()
    ties = torch.where(is_extreme, ties_plus_one.detach() - 1, 0)
    # The average of the equal extremes has the right gradient, but it may round or overflow.
    # So we return the exact extreme, plus a term that has that gradient and a value of zero.
    zeros = torch.where(is_extreme, candidates - candidates.detach(), 0)
    return _reshape_like(extreme + (zeros * ties / ties.sum(0).clamp(min=1)).sum(0), local, x.dtype)


def var_mean(
    context: NormContext, x: Tensor, dims: list[int], correction: float, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The variance and the mean, both with size one in `dims`."""
    count, mean, var = _compute_global_moments(context, _reshape_to_rows(x, dims, mask))
    undefined = _get_undefined_value()
    var, _ = _apply_correction(var, count, correction, undefined)
    mean = torch.where(count > 0, mean, undefined)
    shape = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    return var.to(x.dtype).to(x.device).reshape(shape), mean.to(x.dtype).to(x.device).reshape(shape)


def whiten(
    context: NormContext,
    x: Tensor,
    dims: list[int],
    correction: float,
    eps: float,
    mask: Tensor | None,
) -> Tensor:
    operands = _reshape_to_rows(x, dims, mask)
    count, mean, var = _compute_global_moments(context, operands)
    var, is_defined = _apply_correction(var, count, correction, 1)
    rows = differentiable.upcast_input(operands)
    y = subtract_mean(rows, mean) * broadcast_to_input((var + eps).rsqrt() * is_defined, rows)
    y = zero_padding(y, operands.mask).to(x.dtype)
    order = _get_permutation(x, dims)
    y = y.reshape([x.shape[dim] for dim in order])
    y = y.permute([order.index(dim) for dim in range(x.dim())])
    return y.contiguous() if x.is_contiguous() else y


def _get_undefined_value() -> float:
    """The statistic of too few values.

    Where all ranks of a group repeat a batch, the result counts for nothing, but NaN would spread.
    Inside `whole_batch` no batch counts as repeated, and all ranks must get the same result.
    """
    return 1.0 if repeating.active and not joined.active else float("nan")


def _sum_locally(x: Tensor, dims: list[int], mask: Tensor | None) -> Tensor:
    """Padding may hold NaN, so it is replaced rather than multiplied by zero."""
    values = x if mask is None else torch.where(mask, x, x.new_zeros(()))
    dtype = get_compute_dtype(x) if x.is_floating_point() else torch.int64
    return values.sum(dims, keepdim=True, dtype=dtype)


def _pack_message(*parts: Tensor) -> Tensor:
    return torch.cat([as_float64(part).flatten() for part in parts])


def _split_halves(integers: Tensor) -> tuple[Tensor, Tensor]:
    """The upper and the lower 32 bits.

    A float64 cannot hold every int64. It does hold each half, and its sum over a million ranks.
    """
    return integers.long() >> 32, integers.long() & 0xFFFFFFFF


def _merge_halves(upper: Tensor, lower: Tensor) -> Tensor:
    return (upper.long() << 32) + lower.long()


def _reshape_like(vector: Tensor, local: Tensor, dtype: torch.dtype) -> Tensor:
    return vector.to(dtype).to(local.device).reshape(local.shape)


def _get_dtype_limit(dtype: torch.dtype, upper: bool) -> float:
    """The largest or the smallest value of `dtype`."""
    if dtype.is_floating_point:
        return float("inf") if upper else float("-inf")
    if dtype == torch.bool:
        return upper
    return torch.iinfo(dtype).max if upper else torch.iinfo(dtype).min


def _apply_correction(
    var: Tensor, count: Tensor, correction: float, undefined: float
) -> tuple[Tensor, Tensor]:
    """The variance with its correction, and where there are enough values to have one."""
    is_defined = (count > correction) & (count > 0)
    divisor = torch.where(is_defined, count - correction, 1)
    return torch.where(is_defined, var * count / divisor, undefined), is_defined


def _get_permutation(x: Tensor, dims: list[int]) -> list[int]:
    return [*(dim for dim in range(x.dim()) if dim not in dims), *dims]


def _reshape_to_rows(x: Tensor, dims: list[int], mask: Tensor | None) -> Operands:
    """Reshape `x` to (results, 1, values). Each result is a sample, and so has its own count."""
    order = _get_permutation(x, dims)
    results = math.prod([size for dim, size in enumerate(x.shape) if dim not in dims])
    values = math.prod([x.shape[dim] for dim in dims])
    if mask is not None:
        mask = mask.expand(x.shape).permute(order).reshape(results, values)
    return Operands(x.permute(order).reshape(results, 1, values), mask=mask, per_sample=True)


def _compute_global_moments(
    context: NormContext, operands: Operands
) -> tuple[Tensor, Tensor, Tensor]:
    """Count, mean and uncorrected variance, as float64 columns with a value for each result."""
    if composite.needs_native_operators(context, operands.x, None):
        upcast = operands._replace(x=differentiable.upcast_input(operands))
        count, mean, m2 = messages.get_moments(reference.compute_moments(upcast, 0, False))
        return count, mean, m2 / count.clamp(min=1)

    if not is_compiling():
        operands = operands._replace(x=operands.x.resolve_neg())
    # Statistics hold 1 / sqrt(var + eps), so an eps of zero gives the variance back.
    route = traced.compute_statistics(context, operands, None, 0.0)[0]
    statistics = cast(Tensor, route.statistics)  # only the route of a plain sum has none
    count, (mean, invstd) = messages.get_count(statistics), messages.split_values(statistics)
    var = torch.where(count > 0, invstd.square().reciprocal(), 0)
    if operands.records_graph():
        # In standard deviations, float32 gradients neither underflow nor overflow.
        scale = torch.where(var > 0, invstd.clamp(max=1e18), 1)  # its square fits float32
        units = messages.pack(0, 0, count, mean, scale)
        table = differentiable.create_table(units, units, operands.x)
        contribution = differentiable.compute_contribution(operands, table)
        change = differentiable.create_change(
            contribution, route._replace(statistics=units, needs_input=True)
        )
        shift, squares = as_float64(change).chunk(2, -1)
        mean, var = mean + shift / scale, var + (squares - shift * shift) / scale / scale
    # On a device, desynchronized ranks show only as NaN in `invstd`.
    return count, torch.where(invstd.isnan(), float("nan"), mean), var
