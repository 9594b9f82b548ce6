"""`merge_running_stats`, and the checks and accessors that the tools for statistics share."""

import hashlib
import math
from collections.abc import Iterable
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from syncnorm.conversion.listed import ListedModule
from syncnorm.errors import SyncNormError, escape_unprintable
from syncnorm.messages import Moments
from syncnorm.nn.context import get_module_context
from syncnorm.nn.layer import SyncLayer
from syncnorm.running.moments import RunningMoments
from syncnorm.sync.collectives import CPU, get_host_transport, merge_moments_across_ranks
from syncnorm.sync.paths import named_modules
from syncnorm.torch_internals.modules import BatchNormBase, InstanceNormBase
from syncnorm.transports.base import CollectiveKey
from syncnorm.transports.lookup import get_world_rank

_MAX_LISTED_LAYERS = 4
_MERGE_TOOL = "merge_running_stats"
_NEGLIGIBLE_WEIGHT = 1e-100  # of a rank that has counted no batch; it matters only if no rank has


def merge_running_stats[Model: nn.Module](
    model: Model, process_group: Any = None, *, weight: float = 1.0
) -> Model:
    """Merge each layer's running statistics over the ranks, in place, and return the model.

    It is for layers that were not synchronized, or only within subgroups. The variance includes
    that between the ranks' means, and the batch counter becomes the largest of any rank. A rank
    on which a layer has counted no batch is excluded. Instance and ghost norms track an average
    of variances, so theirs are averaged. Frozen layers and running moments stay as they are. All
    ranks must call it; it makes one exchange.

    Args:
        model: Any module, or a bare layer.
        process_group: The ranks to merge over. None is the default group.
        weight: This rank's batch size, if ranks differ in it. For a layer with `momentum=None`
            it is multiplied by the batches that the layer has counted.

    Raises:
        SyncNormError: The ranks' layers differ, or statistics are not finite. Nothing has changed.
    """
    if not isinstance(weight, Real) or not 0 <= weight < math.inf:
        raise ValueError(f"`weight` must be a finite number that is not negative, not {weight!r}.")
    modules = list(named_modules(model))
    layers: dict[str, Any] = {
        path: module
        for path, module in modules
        if get_mean_and_var(module)
        and not (isinstance(module, RunningMoments) or is_frozen(module))
    }
    check_not_local(_MERGE_TOOL, model)
    if (transport := get_host_transport(_MERGE_TOOL, process_group)) is None:
        return model
    check_not_listed(_MERGE_TOOL, modules)

    counters = [getattr(layer, "num_batches_tracked", None) for layer in layers.values()]
    batches = [1 if counter is None else int(counter) for counter in counters]
    parts = [
        _pack_statistics(layer, count, weight)
        for layer, count in zip(layers.values(), batches, strict=True)
    ]
    merged, batches = merge_moments_across_ranks(
        transport, create_collective_key(_MERGE_TOOL, layers), parts, batches
    )
    statistics = {
        path: _unpack_statistics(layer, moments)
        for (path, layer), moments in zip(layers.items(), merged, strict=True)
    }
    suggested_fix = "`syncnorm.check(model)` names the rank; `syncnorm.recalibrate` replaces them."
    store_statistics(_MERGE_TOOL, layers, statistics, suggested_fix)
    for counter, max_count in zip(counters, batches, strict=True):
        if counter is not None:
            counter.fill_(max_count)
    return model


def _pack_statistics(layer: Any, batches: int, weight: float) -> Moments:
    if isinstance(layer, InstanceNormBase):  # it counts no batches
        batches = 1
    # A moving average reflects its latest batches only, so the count does not weight it.
    averages_all = getattr(layer, "momentum", 0.0) is None
    count = max(weight * (batches if averages_all else min(batches, 1)), _NEGLIGIBLE_WEIGHT)
    mean, var = (
        buffer.to(CPU).double().flatten() for buffer in (layer.running_mean, layer.running_var)
    )
    if _averages_variances(layer):  # sent as further means, so that the merge averages them
        mean, var = torch.cat([mean, var]), mean.new_zeros(2 * len(mean))
    return Moments(mean.new_tensor(count), mean, var * count)


def _unpack_statistics(layer: Any, merged: Moments) -> tuple[Tensor, Tensor]:
    if _averages_variances(layer):
        mean, var = merged.mean.chunk(2)
        return mean, var
    return merged.mean, merged.m2 / merged.count


def _averages_variances(layer: Any) -> bool:
    context = get_module_context(layer)
    return isinstance(layer, InstanceNormBase) or (context is not None and context.norm.per_sample)


def is_frozen(module: nn.Module) -> bool:
    context = get_module_context(module)
    return context is not None and context.history.frozen is not None


def is_local(model: nn.Module) -> bool:
    """Whether `model` is inside `syncnorm.local`."""
    return any(
        context.modes.local
        for context in map(get_module_context, model.modules())
        if context is not None
    )


def check_not_local(tool: str, model: nn.Module) -> None:
    if is_local(model):
        raise SyncNormError(
            f"On rank {get_world_rank()}, `{tool}` was called inside `syncnorm.local`, where no "
            "statistics change. Call it outside the block, on all ranks."
        )


def check_converted(tool: str, modules: Iterable[tuple[str, nn.Module]]) -> None:
    paths = [
        path
        for path, module in modules
        if isinstance(module, BatchNormBase)
        and module.training
        and not isinstance(module, SyncLayer)
    ]
    if paths:
        raise SyncNormError(
            f"On rank {get_world_rank()}, `{tool}` cannot reach {name_layers(paths)}, which "
            "syncnorm has not converted. Call `syncnorm.convert(model)` first, also in a single "
            "process. If a norm is served only by `whole_batch=`, pass a part of the model without "
            "it."
        )


def create_sample_norm_error(tool: str, paths: list[str], consequence: str) -> SyncNormError:
    return SyncNormError(
        f"On rank {get_world_rank()}, `{tool}` cannot reach the group or instance norms "
        f"{name_layers(paths)}, so {consequence}. Convert them with "
        "`convert(model, sample_group=subgroups(1))`, build them as `SyncGroupNorm` or "
        "`SyncInstanceNorm`, or pass a part of the model without them."
    )


def check_not_listed(tool: str, modules: Iterable[tuple[str, nn.Module]]) -> None:
    """For tools that need to know each module's running statistics."""
    if paths := [path for path, module in modules if isinstance(module, ListedModule)]:
        raise SyncNormError(
            f"On rank {get_world_rank()}, `{tool}` cannot tell which tensors are the running "
            f"statistics of {name_layers(paths)}, converted with `also=`. Let such a module call a "
            "layer, such as `nn.BatchNorm2d(affine=False)`, instead of `F.batch_norm`."
        )


def get_mean_and_var(module: nn.Module) -> tuple[Tensor, Tensor] | None:
    """The statistics of running moments or of a norm of any class, if they have values yet."""
    if isinstance(module, RunningMoments):
        mean, var = module.mean, module.var
    else:
        buffers = dict(module.named_buffers(recurse=False))
        if "running_mean" not in buffers or "running_var" not in buffers:
            return None
        mean, var = buffers["running_mean"], buffers["running_var"]
    return None if any(is_lazy(value) or value.is_meta for value in (mean, var)) else (mean, var)


def create_collective_key(tool: str, layers: dict[str, Any]) -> CollectiveKey:
    """A key that differs between ranks whose layers differ in path, order or width."""
    layout = [(path, layer.running_mean.numel()) for path, layer in layers.items()]
    digest = hashlib.sha256(repr(layout).encode()).hexdigest()[:8]
    return CollectiveKey(tool, "merge", f"{len(layout)} layers with layout {digest}")


def store_statistics(
    tool: str,
    layers: dict[str, Any],
    statistics: dict[str, tuple[Tensor, Tensor]],
    suggested_fix: str,
) -> None:
    """Give the layers at these paths a new mean and variance, if all of them are finite."""
    writes = []
    for path, (mean, var) in statistics.items():
        for buffer, values in ((layers[path].running_mean, mean), (layers[path].running_var, var)):
            writes.append((path, buffer, values.to(buffer.dtype).view(buffer.shape)))
    corrupted = dict.fromkeys(path for path, _, values in writes if not values.isfinite().all())
    if corrupted:
        raise SyncNormError(
            f"On rank {get_world_rank()}, `{tool}` found statistics that are not finite for "
            f"{name_layers(corrupted)}, so no layer was changed. {suggested_fix}"
        )
    with torch.no_grad():
        for _, buffer, values in writes:
            buffer.copy_(values)


def name_layers(paths: Iterable[str]) -> str:
    """For example "'bn1', 'bn2', 'bn3', 'bn4' and 16 more"."""
    names = [f"'{escape_unprintable(path)}'" if path else "the model" for path in paths]
    remaining_count = len(names) - _MAX_LISTED_LAYERS
    return ", ".join(names[:_MAX_LISTED_LAYERS]) + (
        f" and {remaining_count} more" if remaining_count > 0 else ""
    )
