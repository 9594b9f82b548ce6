"""Ranks spread over simulated hosts, and what the tests of faults do on them."""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import syncnorm
from syncnorm.transports.base import CollectiveKey
from syncnorm.transports.lookup import get_transport


@contextlib.contextmanager
def simulate_backend(backend):
    """Groups report that backend, and have the store that PyTorch gives MPI, whose `set` raises."""
    placeholder = dist.Store()
    with (
        mock.patch.object(dist, "get_backend", return_value=backend),
        mock.patch.object(dist.ProcessGroup, "get_group_store", return_value=placeholder),
    ):
        yield


class Cluster(NamedTuple):
    """`hosts` has a letter for each rank. Ranks with the same letter are on the same host."""

    hosts: str
    shared_memory: bool = True
    mpi: bool = False

    @property
    def size(self):
        return len(self.hosts)

    @property
    def route(self):
        """How `describe` must begin on rank 0."""
        if self.mpi:
            return "the group's own backend (mpi)"
        if not self.shared_memory:
            return "gloo"
        return "shared memory, " if len(set(self.hosts)) == 1 else "shared memory within"

    def run(self, ranks, run_rank, **options):
        return self._start(ranks.run, run_rank, **options)

    def collect_outcomes(self, ranks, run_rank, **options):
        return self._start(ranks.collect_outcomes, run_rank, **options)

    def _start(self, start, run_rank, env=None, **options):
        def run_on_host(rank, *others):
            with (
                mock.patch("socket.gethostname", return_value=self.hosts[rank]),
                simulate_backend("mpi") if self.mpi else contextlib.nullcontext(),
            ):
                return run_rank(rank, *others)

        env = {"SYNCNORM_SHM": str(int(self.shared_memory)), **(env or {})}
        return start(self.size, run_on_host, env=env, **options)


THREE_RANK_CLUSTERS = {
    "shared memory": Cluster("aaa"),
    "gloo": Cluster("aaa", shared_memory=False),
    "two hosts": Cluster("aab"),
}
on_every_route = pytest.mark.parametrize(
    "cluster", THREE_RANK_CLUSTERS.values(), ids=THREE_RANK_CLUSTERS
)


def get_world_transport():
    return get_transport(None, torch.device("cpu"))


def run_checked_exchange(transport=None):
    """One exchange, checked. Returns the transport."""
    transport = transport or get_world_transport()
    message = torch.full((3,), float(transport.rank), dtype=torch.float64)
    rows = transport.all_gather(CollectiveKey("greeting", "forward", "width 3"), message)
    assert rows[:, 0].tolist() == list(range(transport.size))
    return transport


def count_python_calls(function):
    """The minimum over many calls, since one that waits long for its peer makes more."""
    counts, package = [], os.path.dirname(syncnorm.__file__)
    for _ in range(30):
        events = []
        sys.setprofile(lambda frame, event, _, events=events: events.append((event, frame.f_code)))
        function()
        sys.setprofile(None)
        files = [code.co_filename for event, code in events if event == "call"]
        counts.append(sum(file.startswith((package, *torch.__path__)) for file in files))
    return min(counts)


def kill_this_process():
    os.kill(os.getpid(), signal.SIGKILL)


def wait_for_files(*paths, timeout=60):
    """A way to wait for other ranks that needs no group."""
    deadline = time.monotonic() + timeout
    while not all(path.exists() for path in paths):
        assert time.monotonic() < deadline, f"{paths} did not appear"
        time.sleep(0.01)


def wait_for_all_ranks(directory):
    """After this no rank needs another to finish `init_process_group`."""
    (directory / f"started-{dist.get_rank()}").touch()
    wait_for_files(*(directory / f"started-{rank}" for rank in range(dist.get_world_size())))


def list_open_segments(pid="self"):
    """The descriptors through which a process holds segments, with the segments' names."""
    found = {}
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "syncnorm-" in (target := os.readlink(path)) and target.startswith("/memfd:"):
                found[path] = target.split()[0]
    return found
