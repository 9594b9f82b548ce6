"""The all-gather between hosts, on a private gloo group.

Only the first rank of each host, its leader, is in that group. It gets its host's messages through
shared memory, and passes the result back the same way.
"""

import contextlib
import os
import threading
import time
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from syncnorm.transports.base import Combine
from syncnorm.transports.group_collectives import gather_frames
from syncnorm.transports.headers import Signature
from syncnorm.transports.rendezvous import Rendezvous, is_disconnected
from syncnorm.transports.waiting import Wait, WaitingRanks, WatchedWait

if TYPE_CHECKING:
    from syncnorm.transports.segment import Segment

# Gloo does not detect a dead peer while it connects, so it gets short attempts with checks between.
CONNECT_TIMEOUTS = (4.0, 8.0, 16.0, 32.0, 64.0, 128.0)
GLOO_FRAME_CAPACITY = 2048 + 3  # values: a message of 1,024 channels needs one collective
_MISMATCH_SIGNATURE = (0, 0, 0)  # no key has tag 0
_UNUSED_TAG = 1


class GlooLinks:
    """One rank's part in the all-gather between hosts.

    `hosts` has the group ranks of each host. `backend` is the leaders' group, and None on other
    ranks.
    """

    def __init__(self, backend: Any, rank: int, hosts: list[list[int]]) -> None:
        self._backend, self._rank, self._hosts = backend, rank, hosts
        self._size, self._max_host_size = sum(map(len, hosts)), max(map(len, hosts))
        self._other_leaders = [members[0] for members in hosts if members[0] != rank]
        self._row_indices = np.empty(self._size, np.int64)  # of each rank, among the padded hosts
        for index, members in enumerate(hosts):
            self._row_indices[members] = index * self._max_host_size + np.arange(len(members))

    def gather(
        self,
        segment: "Segment | None",
        host_rows: Tensor | None,
        signature: Signature,
        combine: Combine | None,
        wait: Wait,
    ) -> tuple[Tensor | None, int | None]:
        """The messages of all hosts, and the rank that arrived last.

        `host_rows` has the messages of this host, or is None if their signatures differ. In that
        case, or if the hosts' signatures differ, all ranks get None in place of the messages.
        """
        rows, last_rank = None, self._rank if segment is None else segment.get_arrival()[1]
        if self._backend is not None:
            rows, last_rank = self._gather_leaders(host_rows, signature, combine, wait, last_rank)
        if segment is None or host_rows is None:
            return rows, last_rank

        # The leader sends the result to its host, with a wrong signature if the hosts disagreed.
        shape = (self._size if combine is None else 1, host_rows.shape[1])
        result = host_rows.new_zeros(shape) if rows is None else rows
        if self._backend is not None and rows is None:
            signature = _MISMATCH_SIGNATURE
        message = torch.cat([result.flatten(), host_rows.new_tensor([last_rank])])
        if (received := segment.gather(signature, message, lambda: wait)) is None:
            return None, None
        return received[0, :-1].view(shape), int(received[0, -1])

    def close(self) -> None:
        """Close the connections, which gloo does when a receive times out."""
        backend, self._backend = self._backend, None
        for peer in set(range(backend.size())) - {backend.rank()} if backend else ():
            with contextlib.suppress(RuntimeError):
                work = backend.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
                work.wait(timedelta(milliseconds=1))

    def _gather_leaders(
        self,
        host_rows: Tensor | None,
        signature: Signature,
        combine: Combine | None,
        wait: Wait,
        last_rank: int,
    ) -> tuple[Tensor | None, int]:
        """With `combine` each leader sends one row. Otherwise it pads to the largest host."""
        if host_rows is None:
            signature, values = _MISMATCH_SIGNATURE, np.empty((0, 0))
        elif combine is not None or self._max_host_size == 1:
            values = (host_rows if len(host_rows) == 1 else combine(host_rows)[None]).numpy()  # type: ignore[misc]
        else:
            values = np.pad(host_rows.numpy(), ((0, self._max_host_size - len(host_rows)), (0, 0)))
        gathered, arrivals = gather_frames(
            partial(self._all_gather, wait),
            GLOO_FRAME_CAPACITY,
            (*signature, *values.shape),
            (time.time_ns(), last_rank),
            values.ravel(),
        )
        last_rank = max(arrivals.tolist())[1]
        if gathered is None or host_rows is None:
            return None, last_rank
        gathered = gathered.reshape(len(gathered) * len(values), values.shape[1])
        if self._max_host_size == 1:
            return torch.from_numpy(gathered), last_rank
        if combine is None:
            return torch.from_numpy(gathered[self._row_indices]), last_rank
        return combine(torch.from_numpy(gathered))[None], last_rank

    def _all_gather(self, wait: Wait, vector: Tensor) -> Tensor:
        output = vector.new_empty(len(self._hosts) * len(vector))
        options = dist.distributed_c10d.AllgatherOptions()
        options.timeout = timedelta(0, max(wait.timeout - wait.get_elapsed_seconds(), 0) + 0.01)
        wait.missing_ranks = self._other_leaders if len(self._other_leaders) == 1 else ()
        try:
            with WatchedWait(wait):
                self._backend._allgather_base(output, vector, options).wait()
        except RuntimeError as error:
            if wait.get_elapsed_seconds() < wait.timeout:  # a timeout closes all connections
                wait.missing_ranks = [
                    members[0]
                    for index, members in enumerate(self._hosts)
                    if members[0] != self._rank and is_disconnected(self._backend, index)
                ]
            raise wait.create_failure_error() from error
        return output.view(len(self._hosts), -1)


def connect_hosts(
    peers: Rendezvous, rank: int, hosts: list[list[int]], wait: Wait, *, retry: bool
) -> tuple[GlooLinks, WaitingRanks] | str:
    """Connect the leaders. All ranks call this together, and all get gloo's error if it fails."""
    waiting_ranks = WaitingRanks(peers.store, rank, sum(map(len, hosts)))
    leaders = [members[0] for members in hosts]
    for attempt, seconds in enumerate(CONNECT_TIMEOUTS if retry else CONNECT_TIMEOUTS[:1]):
        backend, error_message = None, ""
        if rank in leaders:
            store = dist.PrefixStore(f"gloo/{attempt}", peers.store)
            timeout = timedelta(seconds=min(seconds, wait.timeout))
            arguments = store, leaders.index(rank), len(leaders), timeout
            # Gloo can take several times its timeout to fail.
            backend, error_message = _create_gloo_backend(arguments, None if retry else seconds + 1)
        errors: list[str] = [*filter(None, peers.gather(f"connected/{attempt}", error_message))]
        if not errors:
            return GlooLinks(backend, rank, hosts), waiting_ranks
        if wait.get_elapsed_seconds() >= wait.timeout:
            break
    return errors[0]


def _create_gloo_backend(arguments: tuple[Any, ...], timeout: float | None) -> tuple[Any, str]:
    """Create the backend on a new thread, whose scheduling policy gloo's threads inherit.

    Under SCHED_BATCH a thread that wakes does not preempt a running one. Without it, gloo's I/O
    thread interrupts a rank's computation whenever a peer's message arrives early.
    """
    results: list[tuple[Any, str]] = []

    def create_backend() -> None:
        with contextlib.suppress(OSError, AttributeError):  # only Linux has the policy
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # 0: this thread
        try:
            results.append((dist.ProcessGroupGloo(*arguments), ""))
        except Exception as error:
            results.append((None, str(error) or type(error).__name__))

    thread = threading.Thread(target=create_backend, name="syncnorm-connect")
    thread.start()
    thread.join(timeout)
    return results[0] if results else (None, "it timed out")
