"""Split the world into groups."""

import socket
import weakref
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist

from syncnorm.errors import SyncNormError
from syncnorm.torch_internals.runtime import (
    get_default_group,
    get_group_timeout,
    get_live_groups,
)
from syncnorm.transports.base import CollectiveKey, Transport, format_ranks, hash_text
from syncnorm.transports.hosts import HostTransport
from syncnorm.transports.lookup import get_transport
from syncnorm.transports.rendezvous import open_rendezvous
from syncnorm.transports.waiting import Wait

# For each world, this rank's group by `size`. Groups hold sockets, so they are made once.
_cached_groups: "weakref.WeakKeyDictionary[Any, dict[int | str, weakref.ref[Any]]]" = (
    weakref.WeakKeyDictionary()
)


class _Request(NamedTuple):
    size: int | str
    host: int  # a hash of the host's name
    has_group: bool  # whether the group from an earlier call is still alive


def subgroups(size: int | Literal["host"]) -> Any:
    """This rank's group of `size` neighboring ranks, to pass as `process_group`.

    Every rank must call it, with the same `size`. Asking again returns the same group. Under
    Horovod the result is a process set. A process that is alone gets None.

    Args:
        size: A divisor of the world size; or "host", for the ranks with this rank's host name.

    Raises:
        ValueError: `size` does not divide the world size. It lists the sizes that do.
    """
    if size != "host" and (isinstance(size, bool) or not isinstance(size, int)):
        kind = ValueError if isinstance(size, str) else TypeError
        raise kind(f'The size of subgroups must be a number of ranks or "host", not {size!r}.')
    world, transport = get_default_group(), get_transport(None, torch.device("cpu"))
    if transport is None:
        _check_divides(size, 1)
        return world

    reference = None if world is None else _cached_groups.get(world, {}).get(size)
    group = reference and reference()
    host = hash_text(socket.gethostname())
    requests = _gather_requests(world, transport, _Request(size, host, group in get_live_groups()))
    _check_divides(size, transport.size)
    members: dict[int, list[int]] = {}
    for rank, request in enumerate(requests):
        members.setdefault(request.host if size == "host" else rank // size, []).append(rank)
    parts = list(members.values())
    if world is None:
        from syncnorm.transports.horovod import create_process_sets

        return create_process_sets(parts)
    if len(parts) == 1:
        return world
    if not all(request.has_group for request in requests):
        group, _ = dist.new_subgroups_by_enumeration(parts, timeout=get_group_timeout(world))
        _cached_groups.setdefault(world, {})[size] = weakref.ref(group)
    return group


def _gather_requests(world: Any, transport: Transport, local: _Request) -> list[_Request]:
    """Every rank's request. Ranks that asked for different sizes would hang in `new_group`.

    If possible they use the store, so that no shared memory or gloo has to be set up for them.
    """
    key = CollectiveKey("subgroups", "split", f"size {local.size}")
    if isinstance(transport, HostTransport):
        wait = Wait(key, transport.rank, transport.ranks, get_group_timeout(world).total_seconds())
        with open_rendezvous(world, "subgroups", wait) as peers:
            requests = [_Request(*request) for request in peers.join(local)]
        _check_same_size(requests)
        return requests
    message = torch.tensor([local.host, local.has_group], dtype=torch.float64, device="cpu")
    rows = transport.all_gather(key, message).tolist()
    return [_Request(local.size, int(host), bool(has_group)) for host, has_group in rows]


def _check_same_size(requests: list[_Request]) -> None:
    ranks: dict[int | str, list[int]] = {}
    for rank, request in enumerate(requests):
        ranks.setdefault(request.size, []).append(rank)
    if len(ranks) > 1:
        lines = "".join(f"\n  {format_ranks(each)}: size {size}" for size, each in ranks.items())
        raise SyncNormError(f"Every rank must call `subgroups` with the same size, but got:{lines}")


def _check_divides(size: int | str, world_size: int) -> None:
    divisors = [number for number in range(1, world_size + 1) if world_size % number == 0]
    if size != "host" and size not in divisors:
        hint = " Is the process group started yet?" * (world_size == 1)
        raise ValueError(
            f"Groups of {size} do not divide a world of {world_size}. "
            f'Use one of {divisors}, or "host".{hint}'
        )
