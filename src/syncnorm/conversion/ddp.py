"""Exclude the buffers that syncnorm maintains from DDP's broadcast before each forward.

A layer that pools over all of DDP's ranks has equal buffers on all of them, and running moments
are equal within their own group. For these the broadcast costs time, hangs a rank that evaluates
alone, and would overwrite the moments of a subgroup. The excluded names follow from the model
alone, so the ranks agree on them without communication.

They are broadcast only in a training step that follows a load or a write on some rank. That rank
tells the others through a notice in the first layer's exchange. If the host reads no exchange of
the step, or an output depends on the buffers, the ranks exchange two numbers on the host instead.
"""

import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from syncnorm.errors import SyncNormError
from syncnorm.nn.context import get_module_context
from syncnorm.nn.layer import RUNNING_BUFFERS, SyncLayer
from syncnorm.running.buffers import BUFFER_NAMES as _MOMENTS_BUFFERS
from syncnorm.running.moments import RunningMoments
from syncnorm.running.norm import RunningNorm
from syncnorm.torch_internals.ddp import (
    get_ignored_names,
    is_join_enabled,
    register_forward_hooks,
    relist_buffers,
)
from syncnorm.torch_internals.modules import get_tensor_tables
from syncnorm.transports.base import CollectiveKey, Transport
from syncnorm.transports.lookup import get_group_ranks, get_transport


@functools.cache
def install_ddp_hooks() -> None:
    """Apply this module to every DDP wrapper, including those that exist already."""
    register_forward_hooks(
        lambda ddp: _get_state(ddp).prepare_forward(ddp),
        lambda ddp: _get_state(ddp).finish_forward(ddp),
    )
    register_module_module_registration_hook(_prepare_wrapping)


def get_broadcast_buffers(ddp: DistributedDataParallel) -> dict[str, Tensor]:
    """The buffers that `ddp` still sends before a forward, by name. This changes nothing."""
    if not ddp.broadcast_buffers:
        return {}
    ignored_by_user = get_ignored_names(ddp) - _get_state(ddp).excluded_names
    excluded = ignored_by_user | {name for name, _ in _find_maintained_buffers(ddp, ddp.module)}
    return {name: each for name, each in ddp.module.named_buffers() if name not in excluded}


class _WrapperState:
    """The buffers that are excluded from one wrapper's broadcast, and their recent changes."""

    def __init__(self, frozen_parameters: Sequence[Tensor] = ()) -> None:
        self.excluded_names: set[str] = set()
        self._modules: list[nn.Module] | None = None  # those that `convert` may change
        self._settings: list[object] = []
        self._frozen_parameters = frozen_parameters  # DDP's reducer omits them
        # For each module whose excluded buffers are equal on all of DDP's ranks: their names.
        self._replicated: dict[Any, list[str]] = {}
        self._updating_layers: list[nn.Module] = []
        self._collective_key = CollectiveKey("DDP", "forward", "check for loaded statistics")
        self._version_sum = 0  # of the buffers, after the latest forward
        self._write_count = 0  # the versions that were added between forwards
        self._is_modified = self._is_accumulating = False
        # During a forward that may deliver a notice: the transport, and its two counters before.
        self._notice_state: tuple[Any, int, int] | None = None

    def prepare_forward(self, ddp: DistributedDataParallel) -> None:
        """Follow loads, `convert`, `revert` and changes of group, which may follow wrapping."""
        if self._modules is None:
            modules = ddp.module.modules()
            self._modules = [m for m in modules if get_tensor_tables(m)[1] or get_module_context(m)]
        if torch.is_grad_enabled() and any(each.requires_grad for each in self._frozen_parameters):
            raise SyncNormError(
                "A batch norm layer was frozen when DDP was built and has been unfrozen since, so "
                "DDP would not average its gradients. Wrap the model in DDP again."
            )
        settings = [_get_settings(module) for module in self._modules]
        if settings != self._settings:
            self._settings, self._is_modified = settings, True
            self._update_excluded_buffers(ddp)
        previous_sum, self._version_sum = self._version_sum, self._sum_versions()
        self._write_count += self._version_sum - previous_sum
        self._notice_state = None
        # Like DDP's broadcast, the check covers only the first of accumulated batches.
        if uses_join := is_join_enabled(ddp):
            # A rank that has joined runs this hook but no forward, and knows only this flag.
            is_due = ddp.require_forward_param_sync
        elif is_due := self._runs_on_all_ranks(ddp):
            is_due = not self._is_accumulating
            self._is_accumulating = not ddp.require_backward_grad_sync
        if not (is_due and self._replicated):
            return
        transport: Any = get_transport(ddp.process_group, torch.device("cpu"))
        if transport is None:
            return
        if uses_join or any(map(_reads_buffers, self._replicated)):
            self._broadcast_if_modified(ddp, transport)
            return
        if self._is_modified or self._write_count:
            transport.post_notice()
        self._notice_state = transport, transport.get_checked_count(), transport.notice_count

    def finish_forward(self, ddp: DistributedDataParallel) -> None:
        """Rank 0's buffers now hold its loaded values and this step's update."""
        if self._notice_state is not None:
            (transport, checked_count, notice_count), self._notice_state = self._notice_state, None
            was_checked = transport.get_checked_count() != checked_count
            if not was_checked or transport.notice_count != notice_count:
                self._broadcast_if_modified(ddp, transport)
        self._version_sum = self._sum_versions()

    def _broadcast_if_modified(self, ddp: DistributedDataParallel, transport: Transport) -> None:
        """Equal numbers of writes on all ranks, as `accumulating` makes, need no broadcast."""
        changes = [self._is_modified, self._write_count]
        message = torch.tensor(changes, dtype=torch.float64, device="cpu")
        flags, write_counts = transport.all_gather(self._collective_key, message).T.tolist()
        self._is_modified, self._write_count = False, 0
        if any(flags) or len(set(write_counts)) > 1:
            for module, names in self._replicated.items():
                for buffer in filter(torch.is_tensor, map(get_tensor_tables(module)[1].get, names)):
                    dist.broadcast(buffer.data, group=ddp.process_group, group_src=0)

    def _sum_versions(self) -> int:
        """Running moments are omitted, since another thread may be updating them."""
        total = 0
        for module in self._replicated:
            if isinstance(module, SyncLayer):
                for buffer in get_tensor_tables(module)[1].values():
                    total += 0 if buffer is None or buffer.is_inference() else buffer._version
        return total

    def _update_excluded_buffers(self, ddp: DistributedDataParallel) -> None:
        for context in filter(None, map(get_module_context, ddp.module.modules())):
            pools_batch = not (context.norm.splits_samples or context.history.frozen is not None)
            context.ddp_reference = weakref.ref(ddp) if pools_batch else None
        if not ddp.broadcast_buffers:
            return
        ignored = get_ignored_names(ddp)
        ignored -= self.excluded_names
        buffers = _find_maintained_buffers(ddp, ddp.module)
        owners = {name: module for name, module in buffers if name not in ignored}
        self.excluded_names = set(owners)
        ignored |= self.excluded_names
        relist_buffers(ddp)
        self._replicated = {}
        for name, module in owners.items():
            if _spans_ddp_group(ddp, module):
                self._replicated.setdefault(module, []).append(name.rpartition(".")[2])
        modules = ddp.module.modules()
        self._updating_layers = [m for m in modules if _get_updated_module(m) in self._replicated]

    def _runs_on_all_ranks(self, ddp: DistributedDataParallel) -> bool:
        """Whether this forward begins a training step, or one of its layers communicates."""
        modes = [module._sync_context.modes for module in self._replicated]
        if not ddp.training or any(each.local or each.alone for each in modes):
            return False
        is_step = ddp.module.training and torch.is_grad_enabled()
        return is_step or any(layer.training for layer in self._updating_layers)


_states: weakref.WeakKeyDictionary[nn.Module, _WrapperState] = weakref.WeakKeyDictionary()


def _get_state(ddp: DistributedDataParallel) -> _WrapperState:
    if (state := _states.get(ddp)) is None:
        state = _states[ddp] = _WrapperState()
    return state


def _prepare_wrapping(parent: nn.Module, name: str, model: nn.Module | None) -> None:
    """Exclude the moments of subgroups from the broadcast at construction too."""
    if isinstance(parent, DistributedDataParallel) and name == "module" and model is not None:
        _states.setdefault(parent, _WrapperState(list(_find_frozen_parameters(model))))
        get_ignored_names(parent).update(
            buffer_name
            for buffer_name, module in _find_maintained_buffers(parent, model)
            if not _spans_ddp_group(parent, module)
        )


def _find_frozen_parameters(model: nn.Module) -> Iterator[Tensor]:
    """The parameters that `unfreeze` would make require a gradient."""
    for module in model.modules():
        if (context := get_module_context(module)) and (flags := context.history.frozen):
            for name, parameter in module.named_parameters():
                if flags.get(name) and not parameter.requires_grad:
                    yield parameter


def _find_maintained_buffers(
    ddp: DistributedDataParallel, model: nn.Module
) -> Iterator[tuple[str, nn.Module]]:
    """Each buffer that needs no broadcast: its name in `model`, and the module that holds it.

    Further buffers of a subclass, and those of a module in `also=`, are written by unknown code.
    """
    for path, module in model.named_modules():
        if (context := get_module_context(module)) is None:
            continue
        names: tuple[str, ...] = ()
        if isinstance(module, RunningMoments):
            names = _MOMENTS_BUFFERS
        elif (
            isinstance(module, SyncLayer)
            and context.statistics_mode.pools_all
            and _spans_ddp_group(ddp, module)
        ):
            names = () if context.history.temporary else RUNNING_BUFFERS
        for name, _ in module.named_buffers(recurse=False):
            if name in names:
                yield f"{path}.{name}".lstrip("."), module


def _get_settings(module: nn.Module) -> object:
    """A value that changes when `module` is loaded, converted, reverted, frozen or regrouped."""
    if (context := module.__dict__.get("_sync_context")) is None:
        return None
    history = context.history
    flags = history.temporary is None, history.frozen is None
    return context.group, context.statistics_mode, context.load_count, flags


def _spans_ddp_group(ddp: DistributedDataParallel, module: Any) -> bool:
    """Whether the group of `module` has all the ranks of `ddp`."""
    group = module.process_group
    return group is None or set(get_group_ranks(group)) >= set(get_group_ranks(ddp.process_group))


def _reads_buffers(module: Any) -> bool:
    """Whether the output of a forward may depend on the buffers of `module`."""
    is_training_layer = isinstance(module, SyncLayer) and module.training
    return not is_training_layer or module._sync_context.norm.reads_running


def _get_updated_module(layer: nn.Module) -> nn.Module | None:
    """The module whose buffers `layer` updates through a collective when it trains, if any."""
    if isinstance(layer, SyncLayer):
        return layer
    return layer.moments if isinstance(layer, RunningNorm) and layer.syncs else None
