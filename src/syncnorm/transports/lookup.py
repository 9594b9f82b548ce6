"""Resolves what a user passes as `process_group` to a transport, at the time of the call."""

import importlib.util
import multiprocessing
import os
import sys
import weakref
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from syncnorm.errors import SyncNormError
from syncnorm.torch_internals.runtime import (
    c10d,
    data_loader_worker,
    get_backend_name,
    get_default_group,
    get_live_groups,
    is_destroyed,
    is_reconfigurable,
    register_reconfigure_hook,
)
from syncnorm.transports.base import (
    CPU,
    WORKER_PROCESS_MESSAGE,
    CollectiveKey,
    Combine,
    StoredGroup,
    Transport,
    format_ranks,
)
from syncnorm.transports.comparison import ComparingTransport
from syncnorm.transports.device import DeviceTransport
from syncnorm.transports.group_collectives import GroupTransport
from syncnorm.transports.headers import Signature
from syncnorm.transports.rendezvous import has_usable_store

_NEW_GROUP_ADVICE = "Give it a group with `syncnorm.convert(model, process_group=...)`"
_CONFIG_KEY = "syncnorm_has_peers"


class _FakeTransport(GroupTransport):
    """For PyTorch's `fake` backend. It acts as if every rank had sent this rank's message."""

    def describe(self) -> str:
        return "none, because the fake backend has no peers"

    def _gather(
        self, key: CollectiveKey, signature: Signature, message: Tensor, combine: Combine | None
    ) -> Tensor | None:
        return message.repeat(self.size, 1)


class _GroupTransports:
    """The transports of one process group. The constructor connects nothing."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.by_device: dict[torch.device, Transport | None] = {}
        # Other groups can change their members, or bypass their store and backends.
        self.is_fixed = (
            type(group) is dist.ProcessGroup
            and group in get_live_groups()
            and not is_reconfigurable(group)
        )
        self.host: GroupTransport
        if group in get_live_groups() and dist.get_backend(group) == "fake":
            self.host = _FakeTransport(group)
        elif self.is_fixed and has_usable_store(group):
            self.host = ComparingTransport(group)
            register_reconfigure_hook(_close_reconfigured_group)
        else:
            self.host = GroupTransport(group)
        comparer = self.host if isinstance(self.host, ComparingTransport) else None
        self.device = DeviceTransport(group, comparer)

    def select(self, group: dist.ProcessGroup, device: torch.device) -> Transport | None:
        if self.host.size == 1:
            return None
        if device.type == "cpu":
            return self.host
        if isinstance(self.host, _FakeTransport):
            return self.device
        if device.type == "meta":
            return None  # shape inference has no values to merge
        # Gloo and MPI copy device tensors to the host anyway. A Python subclass may serve a device
        # without a backend for it.
        name = get_backend_name(group, device)
        if name in ("gloo", "mpi") or (name is None and type(group) is dist.ProcessGroup):
            return self.host
        self.host.device = device
        if (choice := os.environ.get("SYNCNORM_TRANSPORT", "")) not in ("", "peer"):
            raise SyncNormError(f"SYNCNORM_TRANSPORT={choice!a} must be 'peer' or unset")
        if choice and device.type == "cuda" and device.index is None:  # one transport per GPU
            return get_transport(group, torch.device("cuda", torch.cuda.current_device()))
        return create_peer_transport(group, device) if choice and self.is_fixed else self.device


# By the id of the group, so that the group can still be freed.
_transports: dict[int, _GroupTransports] = {}
_inherited: dict[int, object] = {}  # the groups and transports of the process that forked this one


def get_transport(group: Any, device: torch.device) -> Transport | None:
    """The transport for tensors on `device`, or None if this rank has no peers.

    The errors say what is wrong with the group; callers add whose group it is.
    """
    if group is None:
        try:  # `get_default_group`, inlined to save two Python calls per layer call
            group = c10d._world._default_pg
        except AttributeError:
            group = get_default_group()
        if group is None:
            if "horovod.torch" in sys.modules or data_loader_worker._worker_info is not None:
                return _get_transport_without_world(None, device)
            return None
    if (transports := _transports.get(id(group))) is not None and (
        group in c10d._pg_group_ranks
        if transports.is_fixed
        else (group.rank(), group.size()) == (transports.host.rank, transports.host.size)
        and not is_destroyed(group)
    ):
        try:
            return transports.by_device[device]
        except KeyError:
            return transports.by_device.setdefault(device, transports.select(group, device))
    if isinstance(group, Transport):
        return group if group.size > 1 else None
    if _is_mesh(group) or (isinstance(group, StoredGroup) and get_default_group() is not None):
        return get_transport(_resolve_group(group), device)
    if not isinstance(group, dist.ProcessGroup):
        return _get_transport_without_world(group, device)
    if is_destroyed(group):
        raise _create_destroyed_error()
    transports = _open_transports(group, transports)
    return transports.by_device.setdefault(device, transports.select(group, device))


def create_peer_transport(group: dist.ProcessGroup, device: torch.device) -> Any:
    if device.type != "cuda" or torch.version.hip or not importlib.util.find_spec("triton"):
        raise SyncNormError("SYNCNORM_TRANSPORT=peer needs an NVIDIA GPU and Triton")
    from syncnorm.transports.peer import PeerTransport

    return PeerTransport(group, cast(Transport, get_transport(group, CPU)), device)


def get_world_rank(group: Any = None) -> int:
    """This process's rank in the world; or in `group`, if there is no default group."""
    for candidate in (get_default_group(), group):
        if isinstance(candidate, dist.ProcessGroup):
            return int(candidate.rank())
    transport = _get_horovod_transport(None)
    return transport.rank if transport else 0


def _get_horovod_transport(group: Any) -> Transport | None:
    if "horovod.torch" not in sys.modules:
        return None
    from syncnorm.transports import horovod

    return horovod.get_transport(group)


def _get_transport_without_world(group: Any, device: torch.device) -> Transport | None:
    """For None, a `StoredGroup` or a Horovod process set, when PyTorch has no default group."""
    if device.type == "meta":
        return None
    if data_loader_worker._worker_info is not None and _get_process_config().get(_CONFIG_KEY):
        raise SyncNormError(WORKER_PROCESS_MESSAGE)
    if isinstance(group, StoredGroup) and not group.ranks:
        raise _create_destroyed_error()
    return _get_horovod_transport(group)


def _open_transports(
    group: dist.ProcessGroup, outdated: _GroupTransports | None
) -> _GroupTransports:
    if id(group) in _inherited and group.size() > 1:
        raise SyncNormError(WORKER_PROCESS_MESSAGE)
    # Release the connections of destroyed groups that an old model or DDP wrapper keeps alive.
    for group_id, transports in list(_transports.items()):
        is_registered = transports.host.group in get_live_groups()
        if transports is outdated or (transports.is_fixed and not is_registered):
            _transports.pop(group_id, None)
    if outdated is None:
        weakref.finalize(group, _transports.pop, id(group), None)
    # `setdefault` is atomic, so threads that race here all get the same transports.
    return _transports.setdefault(id(group), _GroupTransports(group))


def _close_reconfigured_group(group: dist.ProcessGroup) -> None:
    """Gloo reconfigures any group, but the shared memory of a fixed one keeps its old members."""
    if (transports := _transports.get(id(group))) is not None and transports.is_fixed:
        transports.host.close("it was reconfigured, but created without `enable_reconfigure=True`")


def _reset_after_fork() -> None:
    # Keep them referenced: tearing down gloo would wait for threads that a child lacks.
    for group in get_live_groups():
        _inherited.setdefault(id(group), group)
    for group_id, transports in _transports.items():
        _inherited[group_id] = transports.host.group, transports
        transports.host.reset_after_fork()  # an autograd graph may still hold them
    _transports.clear()


class _HasPeers:
    """Tells a spawned child whether this process had peers: it is pickled as that bool."""

    def __bool__(self) -> bool:
        return False  # a forked child has the groups themselves

    def __reduce__(self) -> tuple[Any, ...]:
        world = get_default_group()
        has_world = world.size() > 1 if world is not None else _get_horovod_transport(None)
        has_group = any(each.host.size > 1 and not each.is_fixed for each in _transports.values())
        return bool, (bool(has_world or has_group),)


def _get_process_config() -> dict[str, Any]:
    """The dictionary that `multiprocessing` passes to each child, with any start method."""
    return multiprocessing.current_process()._config  # type: ignore[attr-defined]


def _announce_to_child_processes() -> None:
    config = _get_process_config()
    if data_loader_worker._worker_info is None and not isinstance(
        config.get(_CONFIG_KEY), _HasPeers
    ):
        config[_CONFIG_KEY] = _HasPeers()


def check_group(group: Any) -> None:
    """Raise if `group` cannot be a `process_group`. Every new layer and function call runs this."""
    _announce_to_child_processes()  # a spawned rank has replaced the config of its import
    if group is None or isinstance(group, Transport | StoredGroup):
        return
    if dist.is_available() and isinstance(group, dist.ProcessGroup):
        return
    if _is_mesh(group):
        _check_mesh(group)
    elif isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise _create_membership_error("process group")
    elif not hasattr(group, "process_set_id"):  # Horovod's
        raise TypeError(f"process_group must be a process group or None, not {group!r}.")


def get_group_ranks(group: Any) -> tuple[int, ...]:
    """The world ranks of an explicit group. Empty for a destroyed or unregistered group."""
    if _is_mesh(group):
        return tuple(group.mesh.tolist())
    if group in get_live_groups():
        return tuple(get_live_groups()[group])
    return tuple(getattr(group, "ranks", None) or ())


def _resolve_group(group: Any) -> dist.ProcessGroup:
    """The process group of a mesh or of a `StoredGroup`."""
    if _is_mesh(group):
        _check_mesh(group)
        try:
            mesh_group: dist.ProcessGroup = group.get_group()
        except (RuntimeError, ValueError):
            raise _create_destroyed_error() from None
        return mesh_group
    if not group.ranks:
        raise _create_destroyed_error()
    for candidate, ranks in list(get_live_groups().items()):
        if tuple(ranks) == group.ranks:
            return candidate
    raise SyncNormError(
        f"it was saved with a process group of {format_ranks(group.ranks)}, "
        f"and this rank is in no such group. {_NEW_GROUP_ADVICE}"
    )


def _create_destroyed_error() -> SyncNormError:
    return SyncNormError(
        f"its process group was destroyed, or could not be saved with it. {_NEW_GROUP_ADVICE}"
    )


def _is_mesh(group: Any) -> bool:
    return dist.is_available() and isinstance(group, dist.DeviceMesh)


def _check_mesh(mesh: Any) -> None:
    if mesh.ndim != 1:
        choices = [f'`mesh["{name}"]`' for name in mesh.mesh_dim_names or ()]
        example = " or ".join(choices) or '`mesh["name"]`, after giving it `mesh_dim_names`'
        raise ValueError(
            f"process_group is a DeviceMesh of {mesh.ndim} dimensions. Pass the one dimension "
            f"whose ranks share statistics: {example}."
        )
    if mesh.get_coordinate() is None:
        raise _create_membership_error("DeviceMesh")


def _create_membership_error(kind: str) -> ValueError:
    rank = dist.get_rank() if dist.is_initialized() else 0
    return ValueError(
        f"Rank {rank} is not a member of the {kind} it was given. "
        "Pass each rank the group that it is in, as `syncnorm.subgroups(size)` returns it."
    )


_announce_to_child_processes()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
