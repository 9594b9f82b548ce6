"""The custom operators through which traced code reaches the eager code of an exchange.

A `ForwardResult` travels from forward to backward through the graph, as tensors.

Inductor orders independent operations by their shapes, which may differ between ranks. Two
constraints keep the collectives in program order: every forward collective reads and mutates one
token, and every backward collective another; and a checkpoint never recomputes a collective.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_compiling

from syncnorm import messages
from syncnorm.backends.interface import Running
from syncnorm.backends.operands import Operands, as_float64, get_compute_dtype
from syncnorm.backends.reference import sum_checked_messages
from syncnorm.errors import SyncNormError
from syncnorm.messages import get_float64_device
from syncnorm.ops import differentiable, masks, validation
from syncnorm.ops.call import (
    BACKWARD,
    SECOND,
    Call,
    create_missing_record_error,
    find_original_result,
    get_grad_mode,
    record_result,
    resolve_call,
)
from syncnorm.ops.context import NormContext
from syncnorm.ops.driver import ForwardResult, drop_transport, exchange_gradients, run_forward
from syncnorm.ops.general import Shard, Statistics
from syncnorm.ops.norms import Position
from syncnorm.ops.recomputation import NotRecorded
from syncnorm.torch_internals.autograd import are_operators_intercepted, is_batched_gradient
from syncnorm.torch_internals.compiler import (
    assume_constant_result,
    disable_recomputation,
    mark_static_address,
)
from syncnorm.torch_internals.tensors import has_memory

FORWARD_TOKEN, BACKWARD_TOKEN = "forward", "backward"
_INTEGERS = 5 + len(Position._fields)

# Not `torch.library.custom_op`: its first call imports Dynamo, and every call costs more.
_library = torch.library.Library("syncnorm", "DEF")


class _Tokens:
    """Holds the tokens as attributes, so that Dynamo makes them inputs of the graph."""


_tokens = _Tokens()


def get_token(kind: str, device: torch.device) -> Tensor:
    """A tensor of one value, which is never negative. Its only use is to order operations."""
    if not is_compiling():  # `FakeTensorMode` rejects a tensor that was created outside it
        return torch.zeros(1, device="cpu")
    existing: Tensor = getattr(_tokens, _register_token(kind, device))
    return existing


@assume_constant_result
def _register_token(kind: str, device: torch.device) -> str:
    name = f"{kind}_{device.type}_{device.index}"
    if not hasattr(_tokens, name):
        with torch.inference_mode(False):
            created = torch.zeros(1, device="cpu" if device.type == "meta" else device)
        mark_static_address(created)
        setattr(_tokens, name, created)
    return name


type Decoded = tuple[NormContext, Call, ForwardResult]


class OperatorRoute(NamedTuple):
    """A `differentiable.Route` through the operator `syncnorm::exchange`."""

    statistics: Tensor | None  # this and the next are None for `composite.all_sum`
    source: Tensor | None
    integers: Tensor
    needs_input: bool  # whether this rank's input needs a gradient
    token: Tensor | None
    decoded: Decoded | None = None  # the objects that the tensors encode, if they are available

    def exchange(self, vector: Tensor, direction: str) -> Tensor:
        if not is_compiling() and is_batched_gradient(vector):
            self.raise_vmap_error()
        factors = None
        if self.statistics is not None and self.source is not None:
            # Outside the operator, a compiler fuses these small operations into one.
            factors = differentiable.get_message_factors(self.statistics, self.source, direction)
        if not (is_compiling() or are_operators_intercepted()) and has_memory(vector):
            decoded = self.decoded or _decode(*self[:3], vector.device)
            return _run_exchange(decoded, vector, factors, direction, self.needs_input)
        order_token = get_token(BACKWARD_TOKEN, vector.device) if self.token is None else self.token
        result: Tensor = torch.ops.syncnorm.exchange(
            vector, factors, direction, *self[:4], order_token
        )
        return result

    def raise_vmap_error(self) -> NoReturn:
        _raise_vmap_error(self.integers)


def create_route(
    context: NormContext, call: Call, result: ForwardResult, needs_input: bool
) -> OperatorRoute:
    """The route of a call that ran eagerly, for a backward that is differentiated."""
    ((_, statistics, source),), decoded = result.state.shards, (context, call, result)
    return OperatorRoute(statistics, source, _encode(*decoded), needs_input, None, decoded)


def compute_statistics(
    context: NormContext, operands: Operands, running: Running | None, eps: float
) -> tuple[OperatorRoute, Tensor, Tensor]:
    """Compute the pooled statistics. Returns the route, their table and the norm's corrections."""
    x = operands.x
    statistics, source, integers, table, corrections = torch.ops.syncnorm.measure_once(
        x.detach(),
        operands.mask,
        *(running or (None, None, None, None)),
        eps,
        operands.per_sample,
        context.norm.reads_running and running is not None,
        get_grad_mode(x),
        operands.records_graph(),
        _get_handle(context),
        get_token(FORWARD_TOKEN, x.device),
    )
    route = OperatorRoute(statistics, source, integers, x.requires_grad, _get_backward_token(x))
    return route, table, corrections


def compute_sum(context: NormContext, vector: Tensor) -> tuple[OperatorRoute, Tensor]:
    """The value of `composite.all_sum`, and the route of its gradient."""
    records_graph = vector.requires_grad and torch.is_grad_enabled()
    order_token = get_token(FORWARD_TOKEN, vector.device)
    result, integers = torch.ops.syncnorm.total_once(
        vector.detach(), records_graph, _get_handle(context), order_token
    )
    return OperatorRoute(None, None, integers, True, _get_backward_token(vector)), result


def get_mask(context: NormContext, x: Tensor) -> Tensor:
    """`get_recorded_mask` at each run of the graph. No mask comes out as one that is all true."""
    mask: Tensor = torch.ops.syncnorm.mask_for_once(x, context.handle)
    return mask


def get_recorded_mask(context: NormContext, x: Tensor) -> Tensor | None:
    """The mask of `syncnorm.masked`, or in a recomputation the one that its forward had."""
    mask = masks.get_current_mask(context, x)
    copied = [] if mask is None else [mask.clone()]  # the user may refill it before backward
    try:
        return next(iter(context.records.masks.remember(copied, [])), None)
    except NotRecorded:
        raise create_missing_record_error(context) from None


def create_transform_error(context: NormContext, transform: str) -> SyncNormError:
    return SyncNormError(
        context.format_error(
            f"{transform} cannot run through statistics that are synchronized or tracked. "
            "Use eval mode, or `torch.func.grad` or `vjp`"
        )
    )


def define_operator(
    schema: str, run: Callable[..., Any], run_fake: Callable[..., Any], *tags: Any
) -> None:
    """Define an operator that runs Python, and beside it `NAME_once` as `define_once` does."""
    # A CUDA graph would replay the operator's kernels without its Python.
    name = _library.define(schema, tags=(*tags, torch.Tag.cudagraph_unsafe))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"syncnorm::{name}", run_fake, lib=_library)
    define_once(schema.replace("(", "_once(", 1), getattr(torch.ops.syncnorm, name).default)


def define_once(schema: str, run: Callable[..., Any]) -> None:
    """Define an operator that stands for those that `run` calls, and is never recomputed."""

    def run_once(*arguments: Any) -> Any:
        with disable_recomputation():
            return run(*arguments)

    _library.impl(_library.define(schema), run_once, "CompositeImplicitAutograd")


def _get_handle(context: NormContext) -> Tensor:
    """`FakeTensorMode` rejects a tensor that was created outside it."""
    return context.handle if is_compiling() else torch.tensor([context.key], device="cpu")


def _get_backward_token(x: Tensor) -> Tensor | None:
    return get_token(BACKWARD_TOKEN, x.device) if is_compiling() else None


def _raise_vmap_error(starts_with_key: Tensor) -> NoReturn:
    context = NormContext.find_by_key(starts_with_key.tolist()[0])
    raise create_transform_error(context, "`vmap` (and so `jacrev`)")


def _encode(context: NormContext, call: Call, result: ForwardResult) -> Tensor:
    """The integers that backward needs from a call with at most one shard."""
    position = Position(0, 0, 0) if result.state is None else result.state.shards[0].position
    flags = call.transport is not None, call.excluded, result.flags
    return torch.tensor([context.key, result.sequence_number, *flags, *position], device="cpu")


def _decode(
    statistics: Tensor | None, source: Tensor | None, integers: Tensor, device: torch.device
) -> Decoded:
    key, sequence_number, has_transport, excluded, flags, *position = integers.tolist()
    context = NormContext.find_by_key(key)
    transport = context.get_group_transport(device) if has_transport else None
    call = Call(
        context.norm, context.statistics_mode, True, True, transport, excluded=bool(excluded)
    )
    if statistics is None or source is None:
        return context, call, ForwardResult(None, None, "", sequence_number, flags)
    shard = Shard(Position(*position), statistics, source)
    state = Statistics(call.norm, [shard])
    detail = call.describe_message(shard.channels, shard.position)
    return context, call, ForwardResult(None, state, detail, sequence_number, flags)


def _measure(
    x: Tensor,
    mask: Tensor | None,
    mean: Tensor | None,
    var: Tensor | None,
    counter: Tensor | None,
    momentum: float | None,
    eps: float,
    per_sample: bool,
    corrects: bool,
    grad_mode: int,
    records_graph: bool,
    handle: Tensor,
    token: Tensor,
) -> tuple[Tensor, ...]:
    context = NormContext.find_by_key(int(handle))
    validation.check_storage(context, (x, mask, mean, var, counter))
    validation.check_options(context, eps, momentum)
    running = None if mean is None or var is None else Running(mean, var, counter, momentum)
    call = resolve_call(context, x, True, running is not None, grad_mode)
    inputs = [Operands(x, mask=mask, per_sample=per_sample)]
    result = run_forward(
        context, call, None, inputs, running, eps, records_graph, normalizes=False
    )[1]
    _, statistics, source = result.state.shards[0]
    corrections = torch.stack(result.state.corrections[0]) if corrects else statistics.new_empty(0)
    table = differentiable.create_table(statistics, source, x)
    if call.in_checkpoint or call.original is not None:  # the graph may overwrite a recorded tensor
        statistics = statistics.clone()
    return statistics, source.clone(), _encode(context, call, result), table, corrections


def _fake_measure(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    per_sample, corrects = arguments[6:8]
    leading, channels = x.shape[:1] if per_sample else (), x.shape[1]
    shape = (*leading, messages.HEADER_SIZE + 2 * channels)
    statistics = x.new_empty(shape, dtype=torch.float64, device=get_float64_device(x.device))
    return (
        statistics,
        torch.empty_like(statistics),
        _allocate_integers(x),
        x.new_empty((differentiable.TABLE_ROWS, *leading, channels), dtype=get_compute_dtype(x)),
        statistics.new_empty((2, *leading, channels) if corrects else 0),
    )


def _allocate_integers(like: Tensor) -> Tensor:
    return like.new_empty(_INTEGERS, dtype=torch.int64, device="cpu")


def _sum(
    vector: Tensor, records_graph: bool, handle: Tensor, token: Tensor
) -> tuple[Tensor, Tensor]:
    context = NormContext.find_by_key(int(handle))
    call = resolve_call(context, vector, True, False)
    recorded, is_reusable = find_original_result(context, call, vector)
    if not is_reusable:
        if call.transport is not None and not vector.is_cpu:
            context.poll_error_counts(vector.device)  # raises if an earlier call was desynchronized
        sent = torch.zeros_like(vector) if call.excluded else vector
        recorded = _sum_over_ranks(
            context, call, call.direction, sent, not (records_graph or call.in_checkpoint)
        )
    if call.in_checkpoint:
        record_result(context, vector, records_graph, recorded)
    return recorded[0].clone(), _encode(context, call, recorded[1])


def describe_sum(length: int) -> str:
    """The `detail` of the collective keys of a sum."""
    return f"{length} values"


def _sum_over_ranks(
    context: NormContext,
    call: Call,
    direction: str,
    vector: Tensor,
    without_grad: bool = False,
    sequence_number: int = 0,
) -> tuple[Tensor, ForwardResult]:
    if (transport := call.transport) is None:
        return vector, ForwardResult(None, None, "")
    key = context.get_collective_key(direction, describe_sum(len(vector)))
    message = messages.pack_values(key.tag, vector)
    if without_grad:
        message[messages.RANKS_WITHOUT_GRAD].fill_(1)
    received = transport.all_reduce(key, message, sequence_number)
    has_peer_without_grad = received.is_cpu and received[:, messages.RANKS_WITHOUT_GRAD].any()
    flags = messages.PEER_WITHOUT_GRAD if has_peer_without_grad else 0
    result = ForwardResult(None, None, "", transport.sequence_number, flags)
    return _sum_values(context, call, received), result


def _sum_values(context: NormContext, call: Call, received: Tensor) -> Tensor:
    """The sum of the values of stacked messages. On a device it is NaN if their tags differ."""
    if call.transport is None or not call.transport.on_device:
        return received[..., messages.HEADER_SIZE :].sum(0)
    error_counts = (
        None if received.is_cpu else context.error_counts.get_device_counts(received.device).counts
    )
    return sum_checked_messages(received, error_counts)[..., messages.HEADER_SIZE :]


def _exchange(
    vector: Tensor,
    factors: Tensor | None,
    direction: str,
    statistics: Tensor | None,
    source: Tensor | None,
    integers: Tensor,
    needs_input: bool,
    token: Tensor,
) -> Tensor:
    decoded = _decode(statistics, source, integers, vector.device)
    return _run_exchange(decoded, vector, factors, direction, needs_input)


def _run_exchange(
    decoded: Decoded, vector: Tensor, factors: Tensor | None, direction: str, needs_input: bool
) -> Tensor:
    context, call, result = decoded
    if result.flags & messages.PEER_WITHOUT_GRAD:
        call = drop_transport(context, call, needs_input)
    if factors is not None:
        (change,) = exchange_changes(context, call, result, [vector], direction, [factors])
        return change.contiguous()
    # The backward of a sum. An excluded rank sends its gradient, and receives none.
    sent = torch.zeros_like(vector) if call.excluded and direction == SECOND else vector
    total = _sum_over_ranks(context, call, direction, sent, False, result.sequence_number)[0]
    return torch.zeros_like(total) if call.excluded and direction == BACKWARD else total.clone()


def exchange_changes(
    context: NormContext,
    call: Call,
    result: ForwardResult,
    vectors: Sequence[Tensor],
    direction: str,
    factors: Sequence[Tensor] = (),
) -> list[Tensor]:
    """The backward collective as a linear map on each shard's vector of `differentiable.py`.

    `factors` holds each shard's `get_message_factors`, if the caller has computed them.
    """
    statistics: Statistics = result.state
    factors = factors or [
        differentiable.get_message_factors(shard.statistics, shard.source, direction)
        for shard in statistics.shards
    ]
    key = None if call.transport is None else context.get_collective_key(direction, result.detail)
    tag = 0 if key is None else key.tag
    local_messages = [
        messages.pack_values(tag, as_float64(vector) * factor[0])
        for vector, factor in zip(vectors, factors, strict=True)
    ]
    received = statistics.pack_gradients(call, local_messages, direction, tag)
    if key is not None:
        received, tag = exchange_gradients(call, key, received, result.sequence_number)
    shards = zip(
        statistics.unpack_gradients(call, received, direction, tag), factors, vectors, strict=True
    )
    return [
        (_sum_values(context, call, each) * factor[1]).to(vector.dtype).to(vector.device)
        for each, factor, vector in shards
    ]


def _get_mask(x: Tensor, handle: Tensor) -> Tensor:
    mask = get_recorded_mask(NormContext.find_by_key(int(handle)), x)
    result = _allocate_mask(x, handle)
    return result.fill_(True) if mask is None else result.copy_(mask)


def _allocate_mask(x: Tensor, handle: Tensor) -> Tensor:
    return x.new_empty((x.shape[0], *x.shape[2:]), dtype=torch.bool)


define_operator(
    "measure(Tensor x, Tensor? mask, Tensor(a!)? mean, Tensor(b!)? var, Tensor(c!)? counter, "
    "float? momentum, float eps, bool per_sample, bool corrects, int grad_mode, "
    "bool records_graph, Tensor handle, Tensor(d!) token) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _measure,
    _fake_measure,
    torch.Tag.flexible_layout,  # or Inductor copies its channels-last data into the traced layout
)
define_operator(
    "total(Tensor vector, bool records_graph, Tensor handle, Tensor(a!) token) -> (Tensor, Tensor)",
    _sum,
    lambda vector, *others: (vector.new_empty(vector.shape), _allocate_integers(vector)),
)
define_operator(
    "exchange(Tensor vector, Tensor? factors, str direction, Tensor? statistics, Tensor? source, "
    "Tensor integers, bool needs_input, Tensor(a!) token) -> Tensor",
    _exchange,
    lambda vector, *others: vector.new_empty(vector.shape),
)
define_operator("mask_for(Tensor x, Tensor handle) -> Tensor", _get_mask, _allocate_mask)
for _name in ("measure", "measure_once", "total", "total_once"):
    _library.impl(_name, lambda *arguments: _raise_vmap_error(arguments[-2]), "FuncTorchBatched")
