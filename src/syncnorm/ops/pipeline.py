"""The entry point of every norm: resolve the call, look it up in the cache, and dispatch it."""

from collections.abc import Callable
from math import inf
from typing import Any

import torch
from torch import Tensor, get_num_threads
from torch.accelerator import current_device_index
from torch.compiler import is_compiling
from torch.cuda import is_current_stream_capturing
from torch.overrides import handle_torch_function, has_torch_function_unary

from syncnorm.backends.addresses import is_addressable
from syncnorm.backends.interface import NormConfig, PreparedNorm, Running
from syncnorm.backends.operands import TENSORS, Operands
from syncnorm.backends.selection import VARIABLE, get_backend
from syncnorm.errors import SyncNormError
from syncnorm.ops import composite, eager, graph, validation
from syncnorm.ops.call import RECOMPUTED, Call, get_grad_mode, resolve_call
from syncnorm.ops.context import CacheEntry, NormContext
from syncnorm.ops.dtensor import is_dtensor
from syncnorm.ops.norms import Position
from syncnorm.ops.replicas import Replica, get_current_replica
from syncnorm.torch_internals.autograd import are_operators_intercepted
from syncnorm.torch_internals.runtime import get_environment_value

type Check = Callable[[Operands, Running | None], None]

_MAX_CACHE_ENTRIES = 16  # of one layer, whose shapes may differ at every step


def normalize(
    context: NormContext,
    operands: Operands,
    running: Running | None,
    eps: float,
    pooled: bool,
    check: Check | None = None,
    replica: Replica | None = None,
) -> Tensor:
    """`activation(norm(x) + residual)`, for the norm `context.norm`.

    Args:
        context: The caller's name, group, norm and statistics mode.
        operands: As the user passed them. If `mask` is None, that of `syncnorm.masked` applies.
        running: The running statistics, if there are any.
        eps: Added to the variance.
        pooled: Use the statistics of all ranks, and update `running` with them. If false, use
            `running`, or without it the statistics of the local input.
        check: The caller's validation, which gets an input that has passed `check_input`.
        replica: Inside `syncnorm.DataParallel`, the replica that makes the call.
    """
    x, replica = operands.x, replica if pooled else None
    if type(x) is not Tensor:
        validation.check_input(context, x)
    elif has_torch_function_unary(x) and not is_compiling():
        # An active `TorchFunctionMode` sees this as one call, and none of the operations inside.
        arguments = context, operands, running, eps, pooled, check, replica
        return handle_torch_function(normalize, (x,), *arguments)
    if is_compiling() or are_operators_intercepted() or (type(x) is not Tensor and is_dtensor(x)):
        return _normalize_composite(context, operands, running, eps, pooled, check, replica)

    has_running, accepts_mask = running is not None, operands.mask is None
    call = resolve_call(context, x, pooled, has_running, get_grad_mode(x), accepts_mask, replica)
    if call.mask is not None:
        operands = operands._replace(mask=call.mask)
    if call.norm.per_sample and call.uses_batch_statistics:
        operands = operands._replace(per_sample=True)
    if context.was_in_graph:
        graph.check_eager_call(context, call)

    entry = None if replica else _find_entry(context, call, operands, running, eps)
    if entry is None:
        operands = _validate(context, operands, running, eps, check, replica)
        if not all(map(is_addressable, _list_tensors(operands, running))):
            operands = _resolve_storage(context, operands, running)
            if not all(map(is_addressable, _list_tensors(operands, running))):
                pooled = call.pooled
                return _normalize_composite(context, operands, running, eps, pooled, None, replica)
        if replica is not None:
            return _normalize_replicas(context, call, operands, running, eps, replica)
        operands, entry = _create_entry(context, call, operands, running, eps)

    y: Tensor
    if (
        entry is None
        or entry.prepared is None
        or call.excluded
        or call.observers
        or call.deferred is not None
    ):
        if running is not None and not call.uses_batch_statistics and not x.is_cpu:
            return composite.apply_running_statistics(operands, running, eps)  # one launch
        y = eager.normalize(context, call, None, (operands,), running, eps)
    elif entry.device_index is None or entry.device_index == current_device_index():
        y = eager.normalize(context, call, entry, (operands,), running, eps)
    else:
        with torch.accelerator.device_index(entry.device_index):
            y = eager.normalize(context, call, entry, (operands,), running, eps)
    return y


def _find_entry(
    context: NormContext, call: Call, operands: Operands, running: Running | None, eps: float
) -> CacheEntry | None:
    """The entry of an earlier call with equal metadata. The arguments need not be validated."""
    try:
        entry = context.cache.get(_create_cache_key(call, operands, eps))
    except (AttributeError, RuntimeError, TypeError):
        return None
    if entry is None:
        return None
    if running is None:
        return entry if entry.guard.match(operands[:TENSORS]) else None
    # A schedule may change the momentum at every step, so it is validated and is not in the key.
    momentum = running.momentum
    if momentum is not None and not (type(momentum) is float and -inf < momentum < inf):
        validation.check_options(context, eps, momentum)
    return entry if entry.guard.match(operands[:TENSORS] + running[:3]) else None


def _create_entry(
    context: NormContext, call: Call, operands: Operands, running: Running | None, eps: float
) -> tuple[Operands, CacheEntry | None]:
    """Cache a validated call, unless a tensor is not dense. Also returns the operands to use."""
    vectors = (operands.weight, operands.bias, *(running or ())[:2])
    if operands.mask is not None:
        operands = operands._replace(mask=operands.mask.contiguous())
    if not (operands.is_dense() and all(each is None or each.is_contiguous() for each in vectors)):
        return operands, None
    # Validation may have expanded a mask or cast a residual, to metadata that has an entry.
    if (operands.mask is not None or operands.residual is not None) and (
        entry := _find_entry(context, call, operands, running, eps)
    ):
        return operands, entry
    if len(context.cache) >= _MAX_CACHE_ENTRIES:
        context.cache.clear()
    samples, channels = operands.x.shape[:2]
    detail = call.describe_message(channels, Position(samples, 0, samples))
    prepared = _prepare(call, operands, running, eps)
    entry = CacheEntry(prepared, _list_tensors(operands, running), detail, eps)
    # A backend cannot test a new kernel during a graph capture, but can at the next call.
    if prepared is not None or not (operands.x.is_cuda and is_current_stream_capturing()):
        context.cache[_create_cache_key(call, operands, eps)] = entry
    return operands, entry


def _prepare(
    call: Call, operands: Operands, running: Running | None, eps: float
) -> PreparedNorm | None:
    x, config = operands.x, NormConfig(float(eps), False, differentiable=False)
    if call.uses_batch_statistics:
        # `GeneralNorm` reports a single value without a read from the device, and pads no samples.
        is_degenerate = not len(x) if operands.per_sample else x.numel() == x.shape[1]
        message_count = 1 if call.transport is None else call.transport.size
        config = NormConfig(float(eps), True, message_count, call.differentiable)
        specific = call.norm.configure(config, x.shape[1], running is not None)
        if specific is None or is_degenerate or not call.statistics_mode.pools_all:
            return None
        config = specific
    activation = operands.activation._replace(saves_output=operands.saves_output)
    with torch.accelerator.device_index(x.device.index):
        backend = get_backend(x.device, x.dtype)
        return backend.prepare(operands._replace(activation=activation), running, config)


def _create_cache_key(call: Call, operands: Operands, eps: float) -> tuple[Any, ...]:
    """All that an entry depends on, except what its `guard` compares."""
    x, _, _, residual, mask, activation, _ = operands
    return (
        call[:4],  # the norm, the statistics mode, and which statistics it uses
        call.transport and call.transport.size,
        x.shape,
        x.stride(),
        x.dtype,
        x.requires_grad,
        mask is None,
        None if residual is None else residual is x,
        activation,
        eps,
        get_num_threads(),
        get_environment_value(VARIABLE),
    )


def _normalize_composite(
    context: NormContext,
    operands: Operands,
    running: Running | None,
    eps: float,
    pooled: bool,
    check: Check | None,
    replica: Replica | None,
) -> Tensor:
    """For a compiler or transform that must see every operation, and for tensors with no memory."""
    x = operands.x
    validation.check_input(context, x)
    if operands.mask is None:
        operands = operands._replace(mask=composite.get_block_mask(context, x))
    if is_dtensor(x):
        from syncnorm.ops.dtensor import operations

        if check is not None:
            check(operands, running)
        return operations.normalize(context, operands, running, eps, pooled, normalize)
    operands = _validate(context, operands, running, eps, check, replica)
    if context.norm.per_sample and (pooled or running is None):
        operands = operands._replace(per_sample=True)
    if not is_compiling():
        operands = _resolve_storage(context, operands, running)
    if replica is not None:
        raise _create_replica_error(context)
    return composite.normalize(context, operands, running, eps, pooled)


def _normalize_replicas(
    context: NormContext,
    call: Call,
    operands: Operands,
    running: Running | None,
    eps: float,
    replica: Replica,
) -> Tensor:
    if call.direction == RECOMPUTED or (replica.recomputing and context.norm.reads_running):
        raise _create_replica_error(context)
    return replica.run_on_all_shards(
        context, operands, lambda inputs: eager.normalize(context, call, None, inputs, running, eps)
    )


def _create_replica_error(context: NormContext) -> SyncNormError:
    return SyncNormError(
        context.format_error(
            "inside `syncnorm.DataParallel` it cannot be checkpointed, compiled or transformed, "
            "because the other replicas would not join the call. Apply that to layers without "
            "batch norm, or use one process per device"
        )
    )


def _validate(
    context: NormContext,
    operands: Operands,
    running: Running | None,
    eps: float,
    check: Check | None,
    replica: Replica | None,
) -> Operands:
    validation.check_input(context, operands.x)
    if check is not None:
        check(operands, running)
    return validation.validate_operands(context, operands, running, eps, replica is not None)


def _list_tensors(operands: Operands, running: Running | None) -> tuple[Tensor | None, ...]:
    return operands[:TENSORS] + (running or ())[:3]


def _resolve_storage(context: NormContext, operands: Operands, running: Running | None) -> Operands:
    validation.check_storage(context, _list_tensors(operands, running))
    return validation.resolve_negation(operands, running)


_HALF_DTYPES = (torch.float16, torch.bfloat16)


def batch_norm(
    context: NormContext,
    operands: Operands,
    mean: Tensor | None,
    var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    """`normalize` for the arguments of `F.batch_norm`.

    Unlike a layer's, these running statistics may be 16-bit, and have no batch counter.
    """
    replica = get_current_replica()
    if replica is not None and training and context.get_transport(operands.x.device) is not None:
        reason = "`syncnorm.DataParallel` pools within one process, but its group has other ranks"
        raise SyncNormError(context.format_error(f"{reason}. Use DDP with one device per process"))
    if mean is None and var is None and training:
        return normalize(context, operands, None, eps, True, replica=replica)
    if not (isinstance(mean, Tensor) and isinstance(var, Tensor)):
        reason = "`running_mean` and `running_var` must both be tensors"
        raise ValueError(context.format_error(f"{reason}, or with `training=True` both None"))
    if (mean.requires_grad or var.requires_grad) and torch.is_grad_enabled():
        reason = "it is not differentiable by `running_mean` or `running_var`"
        advice = "Detach them, or write `(input - mean) / (var + eps).sqrt()`"
        raise SyncNormError(context.format_error(f"{reason}. {advice}"))
    if momentum is None and training:
        reason = "`momentum` must be a number, since there is no batch counter to average by"
        raise TypeError(context.format_error(f"{reason}. Pass `1 / steps`"))
    upcast_mean, upcast_var = (t.float() if t.dtype in _HALF_DTYPES else t for t in (mean, var))
    if not training or (mean.dtype not in _HALF_DTYPES and var.dtype not in _HALF_DTYPES):
        running = Running(upcast_mean, upcast_var, None, momentum)
        return normalize(context, operands, running, eps, bool(training), replica=replica)

    running = Running(upcast_mean.clone(), upcast_var.clone(), None, momentum)
    y = normalize(context, operands, running, eps, True, replica=replica)
    with torch.no_grad():  # the update is skipped if it overflows the buffers' dtype
        new_mean, new_var = running.mean.to(mean.dtype), running.var.to(var.dtype)
        fits = (new_mean.isfinite() & new_var.isfinite()).all()
        mean.copy_(torch.where(fits, new_mean, mean))
        var.copy_(torch.where(fits, new_var, var))
    return y
