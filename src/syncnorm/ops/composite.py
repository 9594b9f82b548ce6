"""The composite form, in PyTorch operators, for compilers, exporters and transforms.

The collective between those operators is one of:

- none, for exporters, `vmap` and `jvp`, which support no custom operator;
- functional collectives, in compiled code on accelerators (`graph.py`);
- custom operators that run Python, everywhere else (`traced.py`).
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import functional as F

from syncnorm import messages
from syncnorm.backends import reference
from syncnorm.backends.interface import Running, copy_running
from syncnorm.backends.operands import (
    TENSORS,
    Operands,
    as_float64,
    get_compute_dtype,
    zero_padding,
)
from syncnorm.errors import SyncNormError
from syncnorm.ops import differentiable, graph, masks, traced, validation
from syncnorm.ops.call import read_tools
from syncnorm.ops.context import NormContext
from syncnorm.ops.dtensor import create_placeholder, is_dtensor
from syncnorm.torch_internals.autograd import (
    is_forward_ad_active,
    is_func_transform_active,
    is_jit_tracing,
)
from syncnorm.torch_internals.compiler import is_exporting


def normalize(
    context: NormContext, operands: Operands, running: Running | None, eps: float, pooled: bool
) -> Tensor:
    """`pipeline.normalize` for checked operands."""
    if not pooled and running is not None:
        return apply_running_statistics(operands, running, eps)
    if not pooled or needs_native_operators(context, operands.x, running):
        return _apply_local_statistics(context, operands, running, eps)

    validation.check_no_dtensor(context, (*operands[:TENSORS], *(running or ())[:3]))
    route: differentiable.Route
    table: differentiable.Table
    if (inputs := graph.get_norm_inputs(context, operands, running)) is not None:
        route, table = graph.compute_statistics(context, inputs, operands, running, eps)
    else:
        route, table, corrections = traced.compute_statistics(context, operands, running, eps)
        if context.norm.reads_running and running is not None:
            # They come from the operator, so that a schedule of the norm's limits compiles nothing.
            operands = differentiable.apply_corrections(operands, corrections[0], corrections[1])
    change = None
    if context.statistics_mode.differentiable and operands.records_graph():
        change = differentiable.create_change(
            differentiable.compute_contribution(operands, table), route, operands
        )
    return differentiable.compute_output(operands, table, change)


def all_sum(context: NormContext, vector: Tensor) -> Tensor:
    """The sum of all ranks' float64 vectors. Each rank gets the gradient of all ranks' losses.

    It works on every path, and has derivatives of any order. Without peers it is `vector`. A rank
    that `even_batches` excludes adds zeros and gets a zero gradient. On a device, ranks that are
    desynchronized get NaN.
    """
    if needs_native_operators(context, vector, None):
        return vector
    route: differentiable.Route
    if (inputs := graph.get_sum_inputs(context, vector)) is not None:
        route, total = graph.compute_sum(inputs, vector)
    else:
        route, total = traced.compute_sum(context, vector)
    if vector.requires_grad and torch.is_grad_enabled():
        # Inductor would fold `total + zeros`, and give `total` the sum's mark for recomputation.
        total = differentiable.create_change(vector, route) - total.neg()
    return total


def all_gather(context: NormContext, vector: Tensor) -> Tensor:
    """`all_sum` with a row for each rank of the group. Ranks that do not exchange leave zeros."""
    rank, size = graph.get_rank_and_size(context, vector.device)
    rows = F.pad(vector[None], (0, 0, rank, size - rank - 1))
    return all_sum(context, rows.flatten()).view(rows.shape)


def get_block_mask(context: NormContext, x: Tensor) -> Tensor | None:
    """The mask of `syncnorm.masked`, for a call that has no `Call` to hold it."""
    if not masks.may_have_mask(context):
        return None
    if is_compiling() and (not is_exporting() or is_dynamo_compiling()):
        return traced.get_mask(context, create_placeholder(x) if is_dtensor(x) else x.detach())
    return traced.get_recorded_mask(context, x)


def needs_native_operators(context: NormContext, x: Tensor, running: Running | None) -> bool:
    """Whether a transform is active and the call has no peers. Raises if it is unsupported."""
    if is_exporting():  # it would keep forward and silently drop backward
        reason = "a layer in training mode, or one that pools in eval mode, cannot be exported"
        advice = "Call `model.eval()` first, or export `syncnorm.revert(copy.deepcopy(model))`"
        raise SyncNormError(context.format_error(f"{reason}. {advice}"))
    if not is_compiling() and (
        is_func_transform_active() or is_forward_ad_active() or is_jit_tracing()
    ):
        call = read_tools(context, x, True, running is not None, dry_run=True)
        if call.transport is None and (running is None or call.local):
            return True
        if is_forward_ad_active():
            raise traced.create_transform_error(context, "forward-mode differentiation")
        if is_jit_tracing():
            reason = "`torch.jit.trace` cannot record the synchronization or the running update"
            advice = "Trace in eval mode, or inside `with syncnorm.local(model)`"
            raise SyncNormError(context.format_error(f"{reason}. {advice}"))
    return False


def apply_running_statistics(operands: Operands, running: Running, eps: float) -> Tensor:
    """Eval mode. It uses the native operator where it can, since exporters know how to fold it.

    That operator's backward is avoided on the CPU and in compiled code: the CPU kernel misreads
    the strides of dimensions of size 1, and its result has other strides than the compiler expects.
    """
    x, weight, bias, _, mask, *_ = operands
    dtype, (mean, var) = get_compute_dtype(x), running[:2]
    is_export = is_exporting() or (not is_compiling() and is_jit_tracing())
    if torch.is_grad_enabled() and not is_export:
        # Copy the buffers, since a training forward may update them before this call's backward.
        mean, var = torch.stack([mean, var]).unbind()
        if x.is_cpu or is_compiling():
            mean, invstd = as_float64(mean), (as_float64(var) + eps).rsqrt()
            table = differentiable.create_table_rows(mean, mean, invstd, x)
            return differentiable.compute_output(operands, table, None)
    if weight is None and bias is not None and not x.is_cpu:
        weight = torch.ones_like(bias)  # CUDA's kernel computes a bias's gradient only with one
    # A cast to the same dtype would be a redundant node in an exported graph.
    vectors: list[Any] = [
        t if t is None or t.dtype == dtype else t.to(dtype) for t in (mean, var, weight, bias)
    ]
    mean, var, weight, bias = vectors
    z = F.batch_norm(zero_padding(x, mask), mean, var, weight, bias, eps=eps)
    return differentiable.apply_epilogue(z, operands)


def _apply_local_statistics(
    context: NormContext, operands: Operands, running: Running | None, eps: float
) -> Tensor:
    """For a call that exchanges and stores nothing. Autograd follows the statistics too."""
    x, norm, mask = differentiable.upcast_input(operands), context.norm, operands.mask
    if mask is None:  # with a mask, the count is computed and no size is fixed in the trace
        mask = torch.ones_like(x[:, 0], dtype=torch.bool)
    local = not is_compiling() and read_tools(context, x, False, False, dry_run=True).local
    (position,) = norm.locate_shards(context, None, [x.shape[0]], local)
    message = reference.compute_moments(operands._replace(x=x, mask=mask), 0, False)
    count, mean, m2 = messages.get_moments(norm.merge(message, position))
    statistics = messages.pack(0, 0, count, mean, (m2 / count.clamp(min=1) + eps).rsqrt())
    statistics = norm.expand(statistics, x.shape[1], position)
    if not context.statistics_mode.differentiable:
        statistics = statistics.detach()
    if norm.reads_running and running is not None:
        r, d = norm.compute_corrections(statistics.detach(), copy_running(running), eps)
        operands = differentiable.apply_corrections(operands, r, d)
    return differentiable.compute_output(
        operands, differentiable.create_table(statistics, statistics, x), None
    )
