"""The exchange of compiled code on accelerators: PyTorch's functional collectives.

Inductor can fuse all that lies around them, and a CUDA graph can hold it, since no Python runs.
The state of a context is an input of the graph, so layers with equal metadata share a graph.
Inductor makes kernels of each message that is built, so tensors are joined only to be sent.
"""

import operator
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_compiling

from syncnorm import messages
from syncnorm.backends import reference
from syncnorm.backends.interface import Running
from syncnorm.backends.operands import Operands, broadcast_to_input
from syncnorm.errors import SyncNormError
from syncnorm.messages import Moments, has_float64
from syncnorm.ops import differentiable, traced
from syncnorm.ops.call import BACKWARD, Call, read_tools
from syncnorm.ops.context import NormContext
from syncnorm.ops.norms import Norm, Position
from syncnorm.ops.statistics_modes import POOLED, StatisticsMode
from syncnorm.torch_internals.autograd import get_open_checkpoints, is_in_backward
from syncnorm.torch_internals.compiler import (
    assume_constant_result,
    create_untraced_property,
    functional_all_gather,
    functional_all_reduce,
    is_reading_graph_inputs,
    mark_static_address,
)
from syncnorm.torch_internals.ddp import is_training_under_ddp
from syncnorm.transports.comparison import DDP_ADVICE
from syncnorm.transports.device import PEER_GROUP_PREFIX, DeviceTransport


class GraphInputs(NamedTuple):
    """A `Call` as a graph takes it."""

    tags: Tensor  # those of forward and of backward
    error_counts: Tensor
    group_name: str  # empty without peers
    rank: int
    size: int
    updates: bool
    excluded: bool


class _TracedMetadata(NamedTuple):
    """What is known of a call when it is traced."""

    device: torch.device
    width: int
    samples: int | None  # None for `composite.all_sum`
    has_running: bool


def get_norm_inputs(
    context: NormContext, operands: Operands, running: Running | None
) -> GraphInputs | None:
    """None if this call needs Python between its operations."""
    x, norm = operands.x, context.norm
    if (
        not _may_be_in_graph(x)
        or norm.reads_running
        or type(norm).locate_shards is not Norm.locate_shards
    ):
        return None
    # Sizes in a collective key must be constants. That of batch norm has no sample count.
    samples = operator.index(x.shape[0]) if norm.per_sample else 0
    metadata = x.device, operator.index(x.shape[1]), samples, running is not None
    inputs: GraphInputs | None = getattr(context, _register_inputs_property(*metadata))
    return inputs


def get_sum_inputs(context: NormContext, vector: Tensor) -> GraphInputs | None:
    if not _may_be_in_graph(vector):
        return None
    name = _register_inputs_property(vector.device, operator.index(len(vector)), None, False)
    inputs: GraphInputs | None = getattr(context, name)
    return inputs


def get_rank_and_size(context: NormContext, device: torch.device) -> tuple[int, int]:
    """This rank and the size of the context's group, in compiled code too."""
    if not is_compiling():
        return _get_rank_and_size(context, device)
    rank_and_size: tuple[int, int] = getattr(context, _register_rank_property(device))
    return rank_and_size


def check_eager_call(context: NormContext, call: Call) -> None:
    """For an eager call of a layer that has been in a compiled graph, before any collective."""
    if (error := context.pending_error) is not None:
        context.pending_error = None
        raise error
    if call.transport is not None and is_training_under_ddp():
        context.check_peers_are_eager("under DDP", DDP_ADVICE)


def compute_statistics(
    context: NormContext,
    inputs: GraphInputs,
    operands: Operands,
    running: Running | None,
    eps: float,
) -> tuple["GraphRoute", list[Tensor]]:
    """`traced.compute_statistics` in compilable operators. Returns the route and table."""
    x, norm, statistics_mode = operands.x, context.norm, context.statistics_mode
    position = Position(x.shape[0], 0, x.shape[0])
    with torch.no_grad():
        local_moments = _compute_moments(operands, inputs.excluded)
        if norm.per_sample:
            local_moments = messages.get_moments(
                norm.merge(messages.pack(0, 0, *local_moments), position)
            )
        pooled, is_synchronized = local_moments, torch.ones((), dtype=torch.bool, device=x.device)
        if inputs.size > 1:
            order_token, tag = traced.get_token(traced.FORWARD_TOKEN, x.device), inputs.tags[0]
            message = _pack_forward_message(_order_after(order_token, tag), local_moments)
            gathered = torch.ops.syncnorm.all_gather_once(message, inputs.size, inputs.group_name)
            is_synchronized = _check_tags(order_token, gathered, tag)
            pooled = _merge_ranks(
                messages.get_moments(statistics_mode.select_moments(gathered, inputs.rank))
            )
        skipped = reference.update_if_safe(
            running if inputs.updates else None, pooled, is_synchronized
        )
        _count_errors(inputs, skipped, is_synchronized & (pooled.count.max() == 1), is_synchronized)
        count, mean, invstd = *pooled[:2], reference.compute_invstd(pooled, is_synchronized, eps)
        if norm.per_sample:
            statistics = norm.expand(messages.pack(0, 0, count, mean, invstd), x.shape[1], position)
            count, mean, invstd = messages.get_moments(statistics)
        source_count, source_mean = statistics_mode.select_source((count, mean), local_moments[:2])
        table = differentiable.create_table_rows(mean, source_mean, invstd, x)
    order_token = traced.get_token(traced.BACKWARD_TOKEN, x.device)
    return GraphRoute(inputs, order_token, statistics_mode, norm, invstd, source_count), table


def compute_sum(inputs: GraphInputs, vector: Tensor) -> tuple["GraphRoute", Tensor]:
    """`traced.compute_sum` in operations that can be compiled."""
    result = vector.detach()
    if inputs.size > 1:
        order_token, tag = traced.get_token(traced.FORWARD_TOKEN, vector.device), inputs.tags[0]
        values = torch.zeros_like(result) if inputs.excluded else result
        message = messages.pack_values(_order_after(order_token, tag), values)
        message = torch.ops.syncnorm.all_reduce_once(message, inputs.group_name)
        is_synchronized = _check_tags(order_token, message, tag * inputs.size)
        _count_errors(inputs, False, False, is_synchronized)
        result = torch.where(is_synchronized, message[messages.HEADER_SIZE :], float("nan"))
    return GraphRoute(inputs, traced.get_token(traced.BACKWARD_TOKEN, vector.device)), result


class GraphRoute(NamedTuple):
    """A `differentiable.Route` of functional collectives. It has no higher derivatives."""

    inputs: GraphInputs
    token: Tensor
    statistics_mode: StatisticsMode = POOLED
    norm: Norm | None = None  # this and the rest are None for `composite.all_sum`
    invstd: Any = None
    source_count: Any = None

    def exchange(self, vector: Tensor, direction: str) -> Tensor:
        inputs, norm, values = self.inputs, self.norm, vector.double()
        if norm is None:
            return self._add_over_ranks(messages.pack_values(0, values))[messages.HEADER_SIZE :]
        unit, per_value = differentiable.get_message_units(self.invstd, self.source_count)
        position = Position(vector.shape[0], 0, vector.shape[0])
        if inputs.size > 1 or norm.per_sample:
            message = norm.sum_gradients(messages.pack_values(0, values * unit), position)
            message = self._add_over_ranks(
                self.statistics_mode.pack_gradients(message, self.source_count)
            )
            expanded = norm.expand(message, vector.shape[-1] // 2, position)
            values = expanded[..., messages.HEADER_SIZE :]
        else:
            values = values * unit
        return (values * per_value).to(vector.dtype)

    def raise_vmap_error(self) -> NoReturn:
        raise SyncNormError("`vmap` cannot run through statistics that are synchronized.")

    def _add_over_ranks(self, message: Tensor) -> Tensor:
        """Backward cannot mutate the error counts, so a tag mismatch shows only as NaN."""
        inputs, tag = self.inputs, self.inputs.tags[1]
        if inputs.size == 1:
            return message
        slots = torch.arange(message.shape[-1], device=message.device)
        if inputs.excluded and self.norm is not None:
            message = torch.where(slots < messages.HEADER_SIZE, message, 0)
        message = torch.where(slots == messages.TAG, _order_after(self.token, tag), message)
        if self.statistics_mode.pools_all:
            message = _all_reduce(message, inputs.group_name)
            is_synchronized = _check_tags(self.token, message, tag * inputs.size)
        else:
            gathered = _all_gather(message, inputs.size, inputs.group_name)
            is_synchronized = _check_tags(self.token, gathered, tag)
            message = self.statistics_mode.select_gradients(gathered, inputs.rank).sum(0)
        message = torch.zeros_like(message) if inputs.excluded else message
        return torch.where(is_synchronized, message, float("nan"))


def _order_after(token: Tensor, tag: Tensor) -> Tensor:
    """Return `tag` in a way that makes the compiler wait for `token`.

    That also keeps it from merging two equal exchanges into one, as it would on an empty rank.
    """
    return tag + (token[0] < 0)


def _check_tags(token: Tensor, received: Tensor, tag: Tensor) -> Tensor:
    """Whether all tags are `tag`. It changes `token`, so the next exchange follows this one."""
    tags = received[..., messages.TAG]
    token.copy_(tags.flatten()[:1] > 0)
    return (tags == tag).all()


def _compute_moments(operands: Operands, excluded: bool) -> Moments:
    x, mask = differentiable.upcast_input(operands), operands.mask
    if excluded:
        mask = torch.zeros_like(x[:, 0], dtype=torch.bool)
    if mask is not None or x.numel() == 0 or (operands.per_sample and x.dim() == 2):
        return reference.compute_two_pass_moments(operands._replace(x=x, mask=mask))
    # One pass suffices around a value of the channel, which cancels a large mean.
    first = x[(slice(None) if operands.per_sample else 0, slice(None), *[0] * (x.dim() - 2))]
    dims = [*([] if operands.per_sample else [0]), *range(2, x.dim())]
    var, mean = torch.var_mean(x - broadcast_to_input(first, x), dims, correction=0)
    count = x.new_full((), x.numel() // first.numel(), dtype=torch.float64)
    return Moments(count, first.double() + mean, var * count.expand(var.shape))


def _pack_forward_message(tag: Tensor, local_moments: Moments) -> Tensor:
    """`messages.pack`, which would take a kernel for each header field."""
    slots = torch.arange(messages.HEADER_SIZE, device=tag.device)
    header = torch.where(
        slots == messages.TAG, tag, (slots == messages.COUNT) * local_moments.count
    )
    return torch.cat(
        [header.expand(*local_moments.mean.shape[:-1], -1), local_moments.mean, local_moments.m2],
        -1,
    )


def _merge_ranks(gathered: Moments) -> Moments:
    """`messages.merge_all` as sums, which make a small kernel for any number of ranks."""
    count = gathered.count.sum(0)
    mean = (gathered.count * gathered.mean).sum(0) / count.clamp(min=1)
    return Moments(
        count, mean, (gathered.m2 + gathered.count * (gathered.mean - mean).square()).sum(0)
    )


def _count_errors(
    inputs: GraphInputs, skipped: Tensor | bool, one_value: Tensor | bool, is_synchronized: Tensor
) -> None:
    slots = torch.arange(messages.COUNTED_FLAGS, device=is_synchronized.device)
    flags = (
        ((slots == 0) & skipped) | ((slots == 1) & one_value) | ((slots == 2) & ~is_synchronized)
    )
    inputs.error_counts.add_(flags)


def _all_gather(message: Tensor, size: int, group_name: str) -> Any:
    if group_name.startswith(PEER_GROUP_PREFIX):
        return torch.ops.syncnorm.peer_collective(message, group_name, False)
    return functional_all_gather(message.contiguous(), size, group_name).view(size, *message.shape)


def _all_reduce(message: Tensor, group_name: str) -> Any:
    if group_name.startswith(PEER_GROUP_PREFIX):
        return torch.ops.syncnorm.peer_collective(message, group_name, True)
    return functional_all_reduce(message, group_name)


traced.define_once("all_gather_once(Tensor message, int size, str group) -> Tensor", _all_gather)
traced.define_once("all_reduce_once(Tensor message, str group) -> Tensor", _all_reduce)


def _may_be_in_graph(x: Tensor) -> bool:
    return is_compiling() and not (x.is_cpu or x.is_meta)


_properties: dict[Hashable, str] = {}
_cached_inputs: weakref.WeakKeyDictionary[NormContext, dict[Any, GraphInputs]] = (
    weakref.WeakKeyDictionary()
)


@assume_constant_result
def _register_inputs_property(*metadata: Any) -> str:
    return _register_property(_get_inputs, _TracedMetadata(*metadata))


@assume_constant_result
def _register_rank_property(device: torch.device) -> str:
    return _register_property(_get_rank_and_size, device)


def _register_property(getter: Callable[[NormContext, Any], Any], argument: Hashable) -> str:
    """The name of a property of every context, which a graph evaluates on each call."""
    if (getter, argument) not in _properties:
        name = _properties[getter, argument] = f"graph_input_{len(_properties)}"
        setattr(
            NormContext, name, create_untraced_property(lambda context: getter(context, argument))
        )
    return _properties[getter, argument]


def _get_rank_and_size(context: NormContext, device: torch.device) -> tuple[int, int]:
    transport = context.get_group_transport(device)
    return (0, 1) if transport is None else (transport.rank, transport.size)


def _get_inputs(context: NormContext, metadata: _TracedMetadata) -> GraphInputs | None:
    # A checkpoint around the graph runs it again, and only Python can then skip the exchange.
    if is_in_backward() or get_open_checkpoints() or not has_float64(metadata.device):
        return None
    call = read_tools(context, metadata, True, metadata.has_running, dry_run=True)
    transport = call.transport
    if call.observers or call.deferred is not None:
        return None
    if transport is not None and not (
        isinstance(transport, DeviceTransport) and transport.group_name
    ):
        return None
    # Dynamo evaluates this property twice per call, and each poll counts as a call.
    context.error_counts.skipping.call_count -= 0.5
    try:
        context.poll_error_counts(metadata.device)
    except (SyncNormError, ValueError) as error:
        context.pending_error = error
    # Dynamo would discard an exception in a guard, so the error waits for the read of the inputs.
    if context.pending_error is not None and is_reading_graph_inputs():
        raise context.pending_error
    cached = _cached_inputs.setdefault(context, {})
    if (metadata, call) not in cached:
        cached[metadata, call] = _create_inputs(context, metadata, call, transport)
    return cached[metadata, call]


def _create_inputs(
    context: NormContext, metadata: _TracedMetadata, call: Call, transport: DeviceTransport | None
) -> GraphInputs:
    values, group = [0, 0], ("", 0, 1)
    context.was_in_graph = True
    if transport is not None:
        if metadata.samples is None:
            detail = traced.describe_sum(metadata.width)
        else:
            detail = call.describe_message(
                metadata.width, Position(metadata.samples, 0, metadata.samples)
            )
        keys = [context.get_collective_key(each, detail) for each in (call.direction, BACKWARD)]
        transport.exclude_from_comparison(keys[0])
        values = [key.tag for key in keys]
        group = transport.group_name, transport.rank, transport.size
    with torch.inference_mode(False):
        tags = torch.empty(2, dtype=torch.float64, device=metadata.device)
        for slot, value in zip(tags, values, strict=True):
            slot.fill_(value)  # unlike a copy from the host, this waits for nothing
    counts = context.error_counts.get_device_counts(metadata.device).counts
    mark_static_address(tags)
    mark_static_address(counts)
    return GraphInputs(tags, counts, *group, call.updates, call.excluded)
