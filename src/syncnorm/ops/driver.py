"""The order of one call, for every backend: reduce locally, exchange, merge and apply.

Forward is `reduce`, an all-gather and `apply`. Backward is `reduce_gradients`, an all-reduce and
`compute_input_gradient`. The steps are those of a `PreparedNorm`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from syncnorm.backends.interface import PreparedNorm, Running, Tensors
from syncnorm.backends.operands import TENSORS, Operands
from syncnorm.errors import SyncNormError
from syncnorm.messages import get_float64_device, merge_messages, sum_messages
from syncnorm.ops.call import BACKWARD, Call, find_original_result, record_result
from syncnorm.ops.context import CacheEntry, NormContext
from syncnorm.ops.general import GeneralNorm, Shard, Statistics, merge_gathered
from syncnorm.transports.base import CollectiveKey
from syncnorm.transports.device import DeviceTransport


class ForwardResult(NamedTuple):
    """What backward needs from forward, besides the saved tensors."""

    entry: CacheEntry | None  # whose prepared norm has computed `state`; None for a `GeneralNorm`
    state: Any
    detail: str  # of the collective keys
    sequence_number: int = 0  # of the forward collective
    flags: int = 0
    error_counts: Tensor | None = None  # None on the CPU, where errors are raised at once

    def get_statistics(self, call: Call) -> Statistics:
        """`state` as a `GeneralNorm` takes it."""
        entry, statistics = self.entry, self.state
        if entry is not None and entry.prepared is not None:
            values, previous_running = entry.prepared.export_state(self.state)
            shard = Shard(entry.position, values, values)
            return Statistics(call.norm, [shard], previous_running, entry.eps)
        assert isinstance(statistics, Statistics)
        return statistics


def run_forward(
    context: NormContext,
    call: Call,
    entry: CacheEntry | None,
    inputs: Sequence[Operands],
    running: Running | None,
    eps: float,
    records_graph: bool,
    normalizes: bool = True,
) -> tuple[Any, ForwardResult]:
    """The output, or for several shards a tuple of them, and the state for backward.

    Args:
        context: The layer's or the function's context.
        call: The configuration.
        entry: Has a prepared norm that accepts `inputs`. With None, a `GeneralNorm` runs.
        inputs: The validated operands of each shard.
        running: The running statistics, if there are any.
        eps: Added to the variance.
        records_graph: Whether autograd will call backward.
        normalizes: As for `GeneralNorm`.
    """
    tensors, transport, original = inputs[0][:TENSORS], call.transport, None
    if call.original is not None and call.uses_batch_statistics:
        original, is_reusable = find_original_result(context, call, inputs[0].x)
        if is_reusable:
            statistics = original.get_statistics(call)
            if original.entry is not entry:
                original = original._replace(entry=None, state=statistics)
            if call.in_checkpoint:
                record_result(context, inputs[0].x, records_graph, original)
            return GeneralNorm(call, inputs, normalizes=normalizes).normalize(statistics), original
        entry = None

    prepared: Any
    if entry is not None:
        prepared, detail = entry.prepared, entry.detail
    else:
        prepared = GeneralNorm(call, inputs, running, eps, normalizes)
        detail = prepared.locate_shards(context) if call.uses_batch_statistics else ""
        if original is not None:
            prepared.previous_running = original.get_statistics(call).previous_running

    saves_state = records_graph or call.in_checkpoint
    gathered, sequence_number, error_counts = None, 0, None
    if transport is not None:
        key = context.get_collective_key(call.direction, detail)
        message = prepared.reduce(tensors, key.tag, not saves_state)
        combine = merge_messages if call.statistics_mode.pools_all and message.is_cpu else None
        number = call.grad_mode if original is None else original.sequence_number
        gathered = transport.all_gather(key, message, combine, number)
        sequence_number = transport.sequence_number
    elif call.uses_batch_statistics:
        gathered = prepared.reduce(tensors, 0, False)
    if gathered is not None:
        error_counts = _begin_update(context, gathered, call.updates and call.deferred is None)
    outputs, flags, state = prepared.apply(
        tensors, gathered, running, call.updates, error_counts, saves_state
    )
    if flags:
        context.check_flags(flags)

    result = ForwardResult(entry, state, detail, sequence_number, flags, error_counts)
    if call.in_checkpoint and call.uses_batch_statistics:
        record_result(context, inputs[0].x, records_graph, result)
    return outputs, result


def run_backward(
    context: NormContext,
    call: Call,
    result: ForwardResult,
    prepared: PreparedNorm,
    saved: Tensors,
    grad: Any,
    needs_input: bool,
    needs_residual: bool,
    needs_reduction: bool,
) -> tuple[Any, Any, Any, Any]:
    """The gradients of x, weight, bias and residual. Those that are not needed may be None.

    `needs_reduction` runs `reduce_gradients` even if the statistics are constants. Every rank of
    a differentiable call joins the collective, whichever gradients it needs.
    """
    state, transport = result.state, call.transport
    received = grad_x = grad_weight = grad_bias = grad_residual = None
    expected_tag, differentiable = 0, call.differentiable
    if differentiable and transport is not None:
        key = context.get_collective_key(BACKWARD, result.detail)
        message, grad_weight, grad_bias, grad = prepared.reduce_gradients(
            saved, grad, state, key.tag
        )
        received, expected_tag = exchange_gradients(call, key, message, result.sequence_number)
    elif differentiable or needs_reduction:
        message, grad_weight, grad_bias, grad = prepared.reduce_gradients(saved, grad, state, 0)
        received = message if differentiable else None
    if needs_input or needs_residual:
        grad_x, grad_residual = prepared.compute_input_gradient(
            saved, grad, state, received, expected_tag, result.error_counts
        )
    return grad_x, grad_weight, grad_bias, grad_residual


def exchange_gradients(
    call: Call, key: CollectiveKey, message: Tensor, sequence_number: int
) -> tuple[Tensor, int]:
    """The `messages` and the `expected_tag` of `PreparedNorm.compute_input_gradient`."""
    transport = call.transport
    assert transport is not None
    if not call.statistics_mode.pools_all:
        return transport.all_gather(key, message, None, sequence_number), key.tag
    if isinstance(transport, DeviceTransport) and not message.is_cpu:
        transport.all_reduce_in_place(key, message, sequence_number)
        return message, transport.size * key.tag
    received = transport.all_reduce(key, message, sequence_number)
    return received if received.is_cpu else sum_messages(received), key.tag


def drop_transport(context: NormContext, call: Call, needs_input: bool) -> Call:
    """`call` for a backward after the flag PEER_WITHOUT_GRAD, which can run no collective."""
    if needs_input and call.differentiable:
        raise SyncNormError(
            context.format_error(
                "the gradient of its input needs terms from every rank, but another rank "
                "recorded no graph here (it ran under no_grad, or nothing required a gradient). "
                "If that rank was validating, call `model.eval()` there first. Otherwise make "
                "the input require a gradient on all ranks, and run backward on all"
            )
        )
    return call._replace(transport=None)


def update_running(context: NormContext, gathered: Tensor, running: Running, eps: float) -> None:
    """Merge messages that `Call.deferred` has collected, and update `running` with the result."""
    device, dtype = running.mean.device, running.mean.dtype
    gathered = gathered.to(get_float64_device(device))
    error_counts = _begin_update(context, gathered, True)
    if flags := merge_gathered(gathered, device, dtype, running, eps, error_counts)[1]:
        context.check_flags(flags)


def _begin_update(context: NormContext, gathered: Tensor, updates: bool) -> Tensor | None:
    """Count the call. Returns the error counts of an accelerator, after raising earlier errors."""
    if not gathered.is_cpu:
        return context.poll_error_counts(gathered.device)
    context.error_counts.skipping.call_count += updates
    return None
