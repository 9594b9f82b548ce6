"""The autograd function of eager mode, which is the same for every backend.

It saves the input, and no other tensor of that size except where an activation follows a residual.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from syncnorm.backends.activations import NO_ACTIVATION
from syncnorm.backends.addresses import get_tensor_metadata, is_addressable
from syncnorm.backends.interface import Running
from syncnorm.backends.operands import TENSORS, Operands
from syncnorm.messages import PEER_WITHOUT_GRAD
from syncnorm.ops import differentiable, traced, validation
from syncnorm.ops.call import SECOND, Call
from syncnorm.ops.context import CacheEntry, NormContext
from syncnorm.ops.driver import ForwardResult, drop_transport, run_backward, run_forward
from syncnorm.ops.general import GeneralNorm
from syncnorm.torch_internals.autograd import get_raw_apply, is_backward_intercepted

Gradients = list[Tensor | None]  # one for each tensor of each shard's operands
_X, _WEIGHT, _BIAS, _RESIDUAL = range(4)


def normalize(
    context: NormContext,
    call: Call,
    entry: CacheEntry | None,
    inputs: Sequence[Operands],
    running: Running | None,
    eps: float,
) -> Any:
    """`driver.run_forward`, with the output attached to the autograd graph."""
    tensors: Sequence[Tensor | None]
    if entry is not None:
        records_graph, tensors = entry.requires_grad and is_grad_enabled(), inputs[0][:TENSORS]
    else:
        records_graph = any(operands.records_graph() for operands in inputs)
        tensors = [tensor for operands in inputs for tensor in operands[:TENSORS]]
    outputs, result = run_forward(context, call, entry, inputs, running, eps, records_graph)
    return _apply(*tensors, (context, call, result, inputs, outputs)) if records_graph else outputs


class Normalize(torch.autograd.Function):
    """Attaches outputs that are already computed to the graph.

    All shards share one node, since the backward of one shard could not wait for another's.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        """The arguments are the operands' tensors, for autograd, and then one tuple of state."""
        context, call, result, inputs, outputs = arguments[-1]
        if (entry := result.entry) is not None:
            saved, metadata = inputs[0].get_saved_tensors(outputs), entry.saved_metadata
            if metadata is None:
                metadata = entry.saved_metadata = tuple(map(get_tensor_metadata, saved))
        else:
            pairs = zip(inputs, outputs if len(inputs) > 1 else [outputs], strict=True)
            saved = [tensor for operands, y in pairs for tensor in operands.get_saved_tensors(y)]
            metadata = [validation.describe_tensor(tensor) for tensor in saved]
        ctx.save_for_backward(*saved)
        ctx.state = context, call, result, metadata, inputs[0][TENSORS:]
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        if is_dynamo_compiling():
            # Dynamo may trace an eager backward, and free tensors whose addresses are in use.
            return torch.compiler.disable(Normalize.backward)(ctx, *grads)
        context, call, result, metadata, options = ctx.state
        saved, needed, entry, grad = ctx.saved_tensors, ctx.needs_input_grad, result.entry, None
        if result.flags & PEER_WITHOUT_GRAD:
            call = drop_transport(context, call, any(needed[:-1:TENSORS]))
        if entry is not None and not is_backward_intercepted():
            grad, guard = grads[0], entry.backward_guard
            if guard is None or not guard.match((*saved, grad)):
                grad = entry.match_gradient(saved, grad)
        if grad is None:
            saved = validation.restore_saved_tensors(context, saved, metadata)
            starts = range(0, len(saved), TENSORS)
            inputs = [Operands(*saved[start : start + TENSORS], *options) for start in starts]
            return *_run_general_backward(context, call, result, inputs, grads, needed), None

        has_residual = saved[_RESIDUAL] is not None
        needs_reduction = needed[_WEIGHT] or needed[_BIAS] or options[0].saves_output
        grad_x, grad_weight, grad_bias, grad_residual = run_backward(
            context,
            call,
            result,
            entry.prepared,
            saved,
            grad,
            needed[_X],
            needed[_RESIDUAL] and has_residual,
            needs_reduction,
        )
        if needed[_RESIDUAL] and not has_residual:  # it was only added
            grad_residual = grads[0]
        return grad_x, grad_weight, grad_bias, grad_residual, None, None


_apply = get_raw_apply(Normalize)


def _run_general_backward(
    context: NormContext,
    call: Call,
    result: ForwardResult,
    inputs: list[Operands],
    grads: Sequence[Tensor],
    needed: Sequence[bool],
) -> Gradients:
    """Backward for any saved tensors. `needed` has a flag for each of the gradients."""
    for operands, grad in zip(inputs, grads, strict=True):
        validation.check_gradient(context, operands.x, grad)
    if inputs[0].saves_output:  # apply ReLU's derivative, after which the residual is only added
        pairs = zip(grads, inputs, strict=True)
        grads = [torch.ops.aten.threshold_backward(grad, each.residual, 0) for grad, each in pairs]
        inputs = [each._replace(residual=None, activation=NO_ACTIVATION) for each in inputs]
    result = result._replace(entry=None, state=result.get_statistics(call))
    tensors = (*grads, *(tensor for operands in inputs for tensor in operands[:TENSORS]))
    if is_backward_intercepted() or not all(map(is_addressable, tensors)):
        gradients = _differentiate_composite(context, call, result, inputs, grads, needed[_X])
    else:
        needs = [any(needed[index:-1:TENSORS]) for index in (_X, _WEIGHT, _BIAS, _RESIDUAL)]
        columns = run_backward(
            context,
            call,
            result,
            GeneralNorm(call, inputs),
            (),
            grads[0] if len(grads) == 1 else grads,
            needs[_X],
            needs[_RESIDUAL] and inputs[0].residual is not None,
            needs[_WEIGHT] or needs[_BIAS],
        )
        gradients = [
            column[index] if isinstance(column, tuple) else column
            for index in range(len(inputs))
            for column in (*columns, None)
        ]
    for index, (operands, grad) in enumerate(zip(inputs, grads, strict=True)):
        if operands.residual is None:  # if there is one, it was only added
            gradients[index * TENSORS + _RESIDUAL] = grad
    return [each if is_needed else None for each, is_needed in zip(gradients, needed, strict=False)]


def _differentiate_composite(
    context: NormContext,
    call: Call,
    result: ForwardResult,
    inputs: Sequence[Operands],
    grads: Sequence[Tensor],
    needs_input: bool,
) -> Gradients:
    """Recompute the output in differentiable operations, and let autograd differentiate those."""
    create_graph, statistics = is_grad_enabled(), result.state
    with torch.enable_grad():
        inputs = [_create_variables(operands) for operands in inputs]
        tables = [
            differentiable.create_table(shard.statistics, shard.source, operands.x)
            for shard, operands in zip(statistics.shards, inputs, strict=True)
        ]
        changes: Sequence[Tensor | None] = [None] * len(inputs)
        if call.differentiable:
            sums = list(map(differentiable.compute_contribution, inputs, tables))
            if call.transport is None:
                zeros = [each - each.detach() for each in sums]
                changes = traced.exchange_changes(context, call, result, zeros, SECOND)
            else:
                route = traced.create_route(context, call, result, needs_input)
                changes = [differentiable.create_change(sums[0], route)]
        corrected = statistics.apply_corrections(inputs)
        outputs = list(map(differentiable.compute_output, corrected, tables, changes))
    tensors = [tensor for operands in inputs for tensor in operands[:TENSORS]]
    variables = {index: t for index, t in enumerate(tensors) if t is not None and t.requires_grad}
    gradients = torch.autograd.grad(
        outputs, list(variables.values()), grads, create_graph=create_graph
    )
    by_index = dict(zip(variables, gradients, strict=True))
    return [by_index.get(index) for index in range(len(tensors))]


def _create_variables(operands: Operands) -> Operands:
    """Views to differentiate by, so that a residual computed from `x` does not count for both.

    `x` always requires a gradient, because that makes this rank join the collective.
    """
    x, *others = (None if t is None else t.view_as(t) for t in operands[:TENSORS])
    assert x is not None
    x = x if x.requires_grad else x.detach().requires_grad_()
    return Operands._make((x, *others, *operands[TENSORS:]))
