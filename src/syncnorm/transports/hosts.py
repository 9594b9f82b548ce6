"""Host messages of a fixed, registered group: shared memory within a host, gloo between hosts.

This is an optimization of `GroupTransport`, whose route remains for hosts that gloo cannot connect.
Its messages never pair with the user's collectives, and it detects late and dead peers by name.
"""

import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from syncnorm.errors import SyncNormError, warn_once
from syncnorm.torch_internals.runtime import (
    empty_strided_cpu,
    get_backend_name,
    is_profiler_running,
)
from syncnorm.transports import handshake
from syncnorm.transports.base import CPU, Arrival, CollectiveKey, Combine
from syncnorm.transports.between_hosts import GlooLinks, connect_hosts
from syncnorm.transports.checked import CheckedTransport
from syncnorm.transports.group_collectives import GroupTransport, describe_backend
from syncnorm.transports.headers import Signature
from syncnorm.transports.rendezvous import Rendezvous, open_rendezvous
from syncnorm.transports.waiting import POLL_SECONDS, Wait, WaitingRanks

if TYPE_CHECKING:
    from syncnorm.transports.segment import Segment


class HostTransport(GroupTransport):
    """The constructor connects nothing. The first exchange does."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(group)
        self._registry.is_process_per_rank = True
        self._hosts: list[list[int]] = []  # the group ranks of each host, after the handshake
        self._segment: Segment | None = None
        self._direct_capacity = -1  # the longest message for the fast path, if there is one host
        self._links: GlooLinks | None = None
        self._waiting_ranks: WaitingRanks | None = None
        self._no_segment_reason = self._gloo_error = ""
        self._comparison_scopes: set[str] = set()  # the ranks' values of SYNCNORM_COMPARE
        self._cross_host_count = 0

    def describe(self) -> str:
        if self._gloo_error:
            return f"{describe_backend(self.group)}, because gloo could not connect the hosts"
        if len(self._hosts) == 1:
            return f"shared memory, because all {self.size} ranks opened one segment"
        if self._links is None:
            return "not connected yet"
        if self._no_segment_reason:
            return f"gloo, because {self._no_segment_reason}"
        return f"shared memory within each of {len(self._hosts)} hosts, and gloo between them"

    def all_gather(
        self,
        collective_key: CollectiveKey,
        message: Tensor,
        combine: Combine | None = None,
        forward_sequence_number: int = 0,
    ) -> Tensor:
        """On one host, a repeated call costs one allocation and one compiled call."""
        with self._lock:
            try:
                if (
                    collective_key.registry is self._registry
                    and (length := message.numel()) <= self._direct_capacity
                    and (segment := self._segment) is not None
                    and self._active_key is None
                    and not self._has_notice
                    and message.dtype is torch.float64
                    and message.is_cpu
                    and (ndim := message.ndim) <= 2
                    and message.is_contiguous()
                    and not is_profiler_running()
                ):
                    shape: tuple[int, ...] = self.size, length
                    strides: tuple[int, ...] = length, 1
                    if ndim == 2:  # a vector for each sample
                        shape = self.size, *message.shape
                        strides = length, shape[2], 1
                    rows = empty_strided_cpu(shape, strides, torch.float64)
                    try:
                        self._active_key = collective_key
                        round_number = segment.gather_round(
                            segment.state_address, collective_key.tag,
                            collective_key.first_sequence_number, forward_sequence_number,
                            message.data_ptr(), length, rows.data_ptr(), 0, 0.0, POLL_SECONDS,
                        )  # fmt: skip
                    except BaseException as error:  # the round may or may not have finished
                        self.close(f"an earlier exchange ended in {type(error).__name__}")
                        raise
                    finally:
                        self._active_key = None
                    if round_number > 0:
                        self.sequence_number += 1
                        return rows
                return super().all_gather(collective_key, message, combine, forward_sequence_number)
            except BaseException as error:
                self._close_if_message_is_posted(error)
                raise

    def close(self, reason: str) -> None:
        CheckedTransport.close(self, reason)

    def get_arrival(self) -> Arrival:
        if self._segment is not None and len(self._hosts) == 1:
            return self._segment.get_arrival()
        return self._latest_arrival

    def _connect(self, key: CollectiveKey) -> None:
        if not self._hosts:
            self._run_handshake(key, is_for_comparison=False)
        # Warn after the handshake, so that a filter that makes this an error cannot abort it.
        if self._lacks_shared_memory() and not self._gloo_error:
            warn_once(f"syncnorm falls back to gloo, which is slower: {self._no_segment_reason}.")

    def _lacks_shared_memory(self) -> bool:
        return self._no_segment_reason.startswith(handshake.UNAVAILABLE_MESSAGE)

    def _run_handshake(self, key: CollectiveKey, *, is_for_comparison: bool) -> None:
        """Find out which ranks share memory. Connect the hosts if a message must cross them."""
        load_error = handshake.load_shared_memory()  # before the timeout starts, as it may compile
        wait = self._create_wait(key)
        with open_rendezvous(self.group, "keys" if is_for_comparison else "host", wait) as peers:
            topology = handshake.discover_topology(peers, self.rank, load_error)
            scopes = set(peers.gather("scope", get_comparison_scope()))
            if len(topology.hosts) > 1 and (scopes == {"all"} or not is_for_comparison):
                self._connect_hosts(peers, topology.hosts, wait, is_optional=is_for_comparison)
        self._hosts, self._segment, self._no_segment_reason = topology
        self._comparison_scopes = scopes
        if self._segment is not None and len(self._hosts) == 1:
            self._direct_capacity = self._segment.capacity

    def _connect_hosts(
        self, peers: Rendezvous, hosts: list[list[int]], wait: Wait, *, is_optional: bool = False
    ) -> None:
        # On a cluster that is set up for NCCL alone, gloo often cannot connect.
        is_required = not is_optional and get_backend_name(self.group, CPU) is not None
        result = connect_hosts(peers, self.rank, hosts, wait, retry=is_required)
        if not isinstance(result, str):
            self._links, self._waiting_ranks = result
        elif not is_optional:
            self._gloo_error = result

    def _gather(
        self, key: CollectiveKey, signature: Signature, message: Tensor, combine: Combine | None
    ) -> Tensor | None:
        if len(self._hosts) == 1 or self._excludes_other_hosts(signature[0]):
            return self._gather_in_host(
                signature, message, functools.partial(self._create_wait, key)
            )
        number = self._cross_host_count + 1
        wait = Wait(key, self.rank, self.ranks, self._timeout, number, self._waiting_ranks)
        # Gather here even if the user's group is used next, which is slow to detect a dead peer.
        host_rows = self._gather_in_host(signature, message, lambda: wait)
        if host_rows is None and self._is_mismatch_within_host():
            return None
        self._cross_host_count = number
        if self._links is None and not self._gloo_error:  # the handshake was for a comparison
            with open_rendezvous(self.group, "leaders", wait) as peers:
                peers.join(None)
                self._connect_hosts(peers, self._hosts, wait)
        if self._links is not None:
            rows, last_rank = self._links.gather(self._segment, host_rows, signature, combine, wait)
        elif get_backend_name(self.group, CPU) is None:
            rows, last_rank = self._gather_over_group(signature, message, wait), None
        else:
            raise SyncNormError(
                f"{wait.subject} found its peers, but gloo could not connect them. Set "
                "GLOO_SOCKET_IFNAME to an interface on which the hosts reach each other. "
                f"{self._gloo_error}"
            )
        self._latest_arrival = wait.get_elapsed_seconds(), last_rank
        return rows

    def _is_mismatch_within_host(self) -> bool:
        """Whether a rank of this host has posted a message that other hosts do not expect."""
        tags = () if self._segment is None else self._segment.get_tags()
        return any(map(self._excludes_other_hosts, tags))

    def _gather_in_host(
        self, signature: Signature, message: Tensor, create_wait: Callable[[], Wait]
    ) -> Tensor | None:
        if self._segment is None:
            return message.detach()[None]
        return self._segment.gather(signature, message, create_wait)

    def _create_wait(self, key: CollectiveKey) -> Wait:
        return Wait(key, self.rank, self.ranks, self._timeout)

    def _close_if_message_is_posted(self, error: BaseException) -> None:
        """An interrupt can leave a message posted, which would pair with a later exchange."""
        is_idle = self._active_key is None and not self._close_reason
        if is_idle and self._segment is not None and self._segment.withdraw_message():
            self.close(f"an earlier exchange ended in {type(error).__name__}")

    def _disconnect(self) -> None:
        segment, self._segment = self._segment, None
        if segment is not None:
            segment.withdraw_message()
            segment.close()
        if self._links is not None:
            self._links.close()


def get_comparison_scope() -> str:
    """The value of SYNCNORM_COMPARE, normalized but not validated."""
    text = os.environ.get("SYNCNORM_COMPARE", "").strip().lower() or "host"
    return "off" if text in handshake.FALSE_VALUES else text
