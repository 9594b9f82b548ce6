"""`recalibrate`: precise batch norm, from the inputs that the layers see on some batches."""

import contextlib
import functools
import itertools
import math
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from syncnorm import messages
from syncnorm.conversion.convertible import check_convertible
from syncnorm.conversion.listed import WholeBatchModule
from syncnorm.conversion.revert import convert_temporarily, revert_if_temporary
from syncnorm.errors import SyncNormError, SyncNormWarning
from syncnorm.messages import Moments, merge
from syncnorm.nn.layer import SyncLayer
from syncnorm.ops.norms import BATCH
from syncnorm.ops.statistics_modes import POOLED
from syncnorm.sync.collectives import (
    CPU,
    gather_numbers,
    get_host_transport,
    merge_moments_across_ranks,
)
from syncnorm.sync.modes import Modes, Observer, joined
from syncnorm.sync.paths import named_modules
from syncnorm.torch_internals.modules import BatchNormBase
from syncnorm.training.context_managers import bypass_ddp
from syncnorm.training.even_batches import even_batches
from syncnorm.training.statistics import (
    check_not_listed,
    check_not_local,
    create_collective_key,
    is_frozen,
    name_layers,
    store_statistics,
)
from syncnorm.transports.base import CollectiveKey, Transport
from syncnorm.transports.lookup import get_transport, get_world_rank

_TOOL = "recalibrate"
_TERMINAL_INTERVAL, _LOG_INTERVAL = 0.1, 10.0  # seconds between two lines of progress
_lock = threading.Lock()
_recorded_modules: set[nn.Module] = set()  # the modules of all models that are being recorded


def recalibrate[Model: nn.Module](
    model: Model,
    batches: Iterable[Any],
    process_group: Any = None,
    *,
    forward: Callable[[Model, Any], object] | None = None,
    empty: Callable[[Any], Any] | None = None,
    repeat: bool = False,
    progress: bool = True,
) -> Model:
    """Set each layer's running statistics to those of all the values it sees on all ranks.

    The model runs without gradients: its batch norm layers, unconverted ones too, synchronized and
    on batch statistics, and everything else in eval mode. So the result is that of one process on
    the joined batches. Frozen layers, modes, momenta and batch counters stay as they are, and
    after an exception so do the statistics. All ranks must call it. It returns the model.

    Renormalization and ghost batches are off meanwhile. Group and instance norms keep their
    statistics. So does a layer that no value reaches, such as an auxiliary head's, with a warning.
    The modules that were converted with `whole_batch=` join the batch, also in eval mode.

    Args:
        model: Any module, a DDP wrapper or a bare layer.
        batches: This rank's data: tensors, or tuples that start with the input. Ranks may differ
            in the number and size of their batches; one that runs out is given empty ones.
        process_group: The ranks to merge over. The default is the group that all layers share, or
            else the default group. With subgroups, pass `group.WORLD` to get one result everywhere.
        forward: Called as `forward(model, batch)`, for batches of any other kind.
        empty: As for `even_batches`.
        repeat: As for `even_batches`, for a model that cannot take an empty batch.
        progress: Whether the first rank counts the batches on standard error.
    """
    modules = list(named_modules(model))
    check_convertible(modules)
    check_not_listed(_TOOL, modules)
    check_not_local(_TOOL, model)
    if isinstance(batches, Tensor):
        raise TypeError("Expected an iterable of batches, got one tensor. Pass `tensor.split(n)`.")
    layers: dict[str, Any] = {path: module for path, module in modules if _is_measured(module)}
    group = _get_shared_group(layers.values()) if process_group is None else process_group
    transport = get_host_transport(_TOOL, group)
    if not layers:
        return model

    inputs = batches if forward else map(_get_input, batches)
    steps = even_batches(inputs, group, count=lambda batch: 1, empty=empty, repeat=repeat)
    progress = progress and (transport is None or transport.rank == 0)
    run_model, has_batches = forward or _call_model, False
    group_size = 1 if transport is None else transport.size
    with _record_moments(model, layers, group, group_size) as recorded, torch.no_grad():
        # No variable holds the iterator, so an exception closes it and ends a repeated step.
        for batch in _report_progress(steps, batches) if progress else steps:
            with _propagate_failure(transport, group, _get_device(model)):
                run_model(model, batch)
            has_batches = True
    if not has_batches:
        raise ValueError("`recalibrate` got no batch on any rank. Is the iterator exhausted?")
    _store_recorded_moments(
        {path: m for path, m in layers.items() if m.running_mean is not None}, recorded, transport
    )
    return model


def _is_measured(module: nn.Module) -> bool:
    """Turning `track_running_stats` off while keeping the buffers is a way of freezing them."""
    if not isinstance(module, BatchNormBase) or is_frozen(module):
        return False
    return module.track_running_stats or module.running_mean is None


def _get_shared_group(layers: Iterable[Any]) -> Any:
    groups = [layer.process_group for layer in layers if hasattr(layer, "process_group")]
    return groups[0] if groups and all(group == groups[0] for group in groups) else None


def _get_input(batch: Any) -> Tensor:
    first = batch[0] if isinstance(batch, tuple | list) and batch else batch
    if not isinstance(first, Tensor):
        raise TypeError(
            f"On rank {get_world_rank()}, `recalibrate` expected a tensor or a tuple that starts "
            f"with one, got {type(batch).__name__}. Pass `forward=lambda model, batch: ...`."
        )
    return first


def _get_device(model: nn.Module) -> torch.device:
    first = next(itertools.chain(model.parameters(), model.buffers()), None)
    return CPU if first is None else first.device


def _call_model(model: nn.Module, x: Tensor) -> None:
    model(x.to(_get_device(model)))


@contextlib.contextmanager
def _propagate_failure(
    transport: Transport | None, group: Any, device: torch.device
) -> Iterator[None]:
    """After an error on this rank, make an exchange that matches no other rank's, so all raise."""
    try:
        yield
    except SyncNormError:
        raise
    except Exception as error:
        with contextlib.suppress(SyncNormError):
            # Peers that wait on a device would not join, and this rank would hang.
            if transport is not None and get_transport(group, device) is transport:
                collective_key = CollectiveKey(
                    _TOOL, "failed", f"the model raised {type(error).__name__}"
                )
                gather_numbers(transport, collective_key, 0)
        raise


def _store_recorded_moments(
    layers: dict[str, Any], recorded: dict[str, Moments], transport: Transport | None
) -> None:
    reached = {path: layer for path, layer in layers.items() if path in recorded}
    if mismatched := [
        p for p, m in reached.items() if m.running_mean.numel() != len(recorded[p].mean)
    ]:
        raise SyncNormError(
            f"`recalibrate` changed nothing: in {name_layers(mismatched)}, the channels that are "
            "normalized are not those of the buffers. Exclude such layers with `syncnorm.freeze`."
        )
    merged, _ = merge_moments_across_ranks(
        transport, create_collective_key(_TOOL, reached), [recorded[p] for p in reached]
    )
    statistics = {
        path: (moments.mean, moments.m2 / (moments.count - 1))
        for path, moments in zip(reached, merged, strict=True)
        if moments.count[0] > 1
    }
    unreached = [path for path in layers if path not in statistics]
    if unreached and not statistics:
        raise ValueError(
            f"`recalibrate` changed nothing: fewer than 2 values per channel reached "
            f"{name_layers(unreached)}. Pass nonempty batches, and let `forward` call its `model`."
        )
    if unreached:
        warnings.warn(
            f"`recalibrate` keeps the old statistics of {name_layers(unreached)}, which fewer "
            "than 2 values per channel reached. All other modules run in eval mode.",
            SyncNormWarning,
            stacklevel=3,
        )
    store_statistics(
        _TOOL, layers, statistics, "Look for inf or NaN in the batches, or for an overflow."
    )


def _report_progress(items: Iterable[Any], sized: Any) -> Iterator[Any]:
    """Count finished `items` on standard error. `len(sized)` is the total, until exceeded."""
    total_count = -1
    with contextlib.suppress(TypeError, NotImplementedError):
        total_count = len(sized)
    is_terminal = sys.stderr.isatty()
    done_count, printed_count, print_time = 0, 0, -math.inf

    def print_progress() -> None:
        total = f" of {total_count}" if done_count <= total_count else ""
        line = f"{_TOOL}: batch {done_count}{total}"
        text = f"\r{line}\x1b[K" if is_terminal else f"{line}\n"
        print(text, end="", file=sys.stderr, flush=True)

    try:
        for item in items:
            yield item
            done_count += 1
            if time.monotonic() - print_time >= (
                _TERMINAL_INTERVAL if is_terminal else _LOG_INTERVAL
            ):
                print_progress()
                printed_count, print_time = done_count, time.monotonic()
    finally:
        if done_count > printed_count:
            print_progress()
        if is_terminal and done_count:
            print(file=sys.stderr)


@contextlib.contextmanager
def _record_moments(
    model: nn.Module, layers: dict[str, Any], group: Any, group_size: int
) -> Iterator[dict[str, Moments]]:
    """Yield a table that fills with the moments of this rank's values at each of `layers`.

    These run as ordinary synchronized batch norm over `group`, and update nothing. All else is in
    eval mode. There, group and instance norms still synchronize over their own ranks, and the
    modules in `whole_batch=` are made to join the batch as they do in training.
    """
    recorded: dict[str, Moments] = {}

    def record_message(path: str, message: Tensor, gathered_messages: Tensor) -> None:
        moments = messages.get_moments(message.clone())
        if joined.active:  # all ranks record these same values, which must count only once
            moments = Moments(moments.count / group_size, moments.mean, moments.m2 / group_size)
        recorded[path] = merge(recorded[path], moments) if path in recorded else moments

    with _lock_modules(model), bypass_ddp(model), contextlib.ExitStack() as cleanup:

        def override_attributes(target: object, **values: Any) -> None:
            for name, value in values.items():
                cleanup.callback(setattr, target, name, getattr(target, name))
                setattr(target, name, value)

        for layer in layers.values():
            if not isinstance(layer, SyncLayer):
                convert_temporarily(layer)
                cleanup.callback(revert_if_temporary, layer)
        for module in model.modules():
            override_attributes(module, training=False)  # A model may have overridden `eval()`.
            if isinstance(module, nn.DataParallel):  # its replicas would not record
                override_attributes(module, device_ids=[])
            if isinstance(module, WholeBatchModule):
                override_attributes(module, _sync_in_eval=True)
                override_attributes(module._sync_context, group=group)
        for path, layer in layers.items():
            override_attributes(layer, training=True)
            override_attributes(
                layer._sync_context, group=group, statistics_mode=POOLED, norm=BATCH
            )
            override_attributes(layer._sync_context.modes, updates_paused=True)
            cleanup.enter_context(
                _add_observer(layer._sync_context.modes, functools.partial(record_message, path))
            )
        yield recorded


@contextlib.contextmanager
def _lock_modules(model: nn.Module) -> Iterator[None]:
    """Two recordings that overlap would each restore what the other had set."""
    modules = set(model.modules())
    with _lock:
        if not _recorded_modules.isdisjoint(modules):
            raise SyncNormError(
                "`recalibrate` is already running on this model, or on a part of it. Wait for it "
                "to return, or recalibrate a `copy.deepcopy` that was made before."
            )
        _recorded_modules.update(modules)
    try:
        yield
    finally:
        with _lock:
            _recorded_modules.difference_update(modules)


@contextlib.contextmanager
def _add_observer(modes: Modes, observer: Observer) -> Iterator[None]:
    """Other observers stay, since a monitor may open or close meanwhile."""
    modes.observers += (observer,)
    try:
        yield
    finally:
        modes.observers = tuple(other for other in modes.observers if other is not observer)
