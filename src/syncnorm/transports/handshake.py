"""How the ranks of a group find out which of them share memory.

The handshake uses only the group's store, so it cannot pair with a collective of the user's.
"""

import ctypes
import os
import secrets
import socket
import sys
from typing import TYPE_CHECKING, NamedTuple

from syncnorm.numba_support import import_numba
from syncnorm.transports.base import hash_text
from syncnorm.transports.rendezvous import Rendezvous

if TYPE_CHECKING:
    from syncnorm.transports.segment import Segment

UNAVAILABLE_MESSAGE = "shared memory is unavailable"
FALSE_VALUES = ("0", "false", "no", "off")
_MFD_CLOEXEC = 1


class Topology(NamedTuple):
    """Which ranks share memory."""

    hosts: list[list[int]]  # the group ranks of each host; the first is its leader
    segment: "Segment | None"  # that of this rank's host
    no_segment_reason: str


class _SegmentAddress(NamedTuple):
    """A segment that one rank has created. The ranks of a host all open the first one."""

    host_id: int | None  # None if this rank cannot use shared memory
    name: str
    pid: int
    descriptor: int


def load_shared_memory() -> str:
    """Compile the all-gather. Returns why this process cannot use shared memory, or ""."""
    if os.environ.get("SYNCNORM_SHM", "").strip().lower() in FALSE_VALUES:
        return "SYNCNORM_SHM turns shared memory off"
    try:
        if not sys.platform.startswith("linux"):
            raise OSError("it needs Linux")
        import_numba()
        from syncnorm.transports import segment

        segment.compile_gather()
    except Exception as error:  # a broken Numba can fail in any way
        return _describe_error(error)
    return ""


def discover_topology(peers: Rendezvous, rank: int, load_error: str) -> Topology:
    """Group the ranks into hosts, by letting them open each other's shared memory.

    `load_error` is the result of `load_shared_memory`. A rank with one counts as a separate host.
    """
    name, descriptor, reason = f"syncnorm-{secrets.token_hex(8)}", -1, load_error
    try:
        descriptor = -1 if load_error else _create_memory_file(name)
    except OSError as error:
        reason = _describe_error(error)
    try:
        local = _SegmentAddress(None if reason else _get_host_id(), name, os.getpid(), descriptor)
        addresses = [_SegmentAddress(*address) for address in peers.join(local)]
        neighbors = [each for each in addresses if not reason and each.host_id == local.host_id]
        segment = None
        if len(neighbors) > 1:
            segment, reason = _open_segment(neighbors[0], len(neighbors), rank)
        peers.gather("opened", None)  # the creator's descriptor is needed until here
    finally:
        if descriptor >= 0:
            os.close(descriptor)
    if segment is not None:
        try:
            segment.acquire_liveness_lock()
        except OSError as error:
            segment, reason = None, _describe_error(error)

    segment_name = neighbors[0].name if segment else f"alone-{rank}"
    hosts: dict[str, list[int]] = {}
    for member, member_segment_name in enumerate(peers.gather("segment", segment_name)):
        hosts.setdefault(member_segment_name, []).append(member)
    if segment is None or len(hosts[segment_name]) == 1:
        reason = reason or "no other rank shares this one's memory"
        return Topology(list(hosts.values()), None, reason)
    segment.set_members(hosts[segment_name])
    return Topology(list(hosts.values()), segment, "")


def _create_memory_file(name: str) -> int:
    """Call libc's `memfd_create`, since conda-forge builds Python without `os.memfd_create`.

    glibc has had it since 2.27, and PyTorch's wheels need 2.28.
    """
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.fchmod(descriptor, 0o600)
    return descriptor


def _open_segment(
    address: _SegmentAddress, capacity: int, rank: int
) -> tuple["Segment | None", str]:
    from syncnorm.transports.segment import Segment

    try:
        return Segment(address.name, address.pid, address.descriptor, capacity, rank), ""
    except OSError as error:
        return None, _describe_error(error)


def _describe_error(error: Exception) -> str:
    # Without the path, so that every group of a process gives the same warning, once.
    detail = getattr(error, "strerror", None) or error
    return f"{UNAVAILABLE_MESSAGE} ({type(error).__name__}: {detail})"


def _get_host_id() -> int:
    """Equal for ranks that can probably see each other in /proc. Opening the segment proves it."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot_file:
            machine = boot_file.read().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        machine = ""
    return hash_text(f"{socket.gethostname()} {machine} {os.getuid()}")
