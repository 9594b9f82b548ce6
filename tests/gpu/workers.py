"""Worker processes on this machine's GPUs, for `make test-gpu` and the GPU benchmarks.

Unlike the pools of the ordinary tests, these need no package but PyTorch.
"""

import contextlib
import multiprocessing
import os
import signal
import tempfile
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from tests import emulator

NO_GPU = "PyTorch finds no CUDA device. Run this on a GPU machine, or add DEVICE=emulated."


def get_world_size():
    """A rank for each GPU, or two ranks that share the only one."""
    return max(2, torch.cuda.device_count())


def get_device(rank):
    return torch.device("cuda", rank % torch.cuda.device_count())


def describe_machine():
    name = "EMULATED GPU" if emulator.is_active() else torch.cuda.get_device_name()
    return f"{torch.cuda.device_count()} x {name}, torch {torch.__version__}"


class Workers:
    """A process for each rank, kept between calls. One worker alone has no process group.

    The ranks use NCCL. If they share a GPU and NCCL refuses that, they use gloo, and `nccl_error`
    holds NCCL's error.
    """

    def __init__(self, size, environment=None, timeout=300):
        self.size, self.timeout = size, timeout
        self.backend, self.nccl_error = "nccl" if size > 1 else None, None
        self._environment = environment or {}
        self._executors, self._connected = [], False
        self._cleanup = contextlib.ExitStack()

    def run(self, function, *arguments):
        """Every rank's `function(device, *arguments)`. After a failure the ranks restart."""
        try:
            if not self._executors:
                self._start()
            return self._run_on_all(self.timeout, _call_with_device, function, arguments)
        except BaseException:
            self.close()
            raise

    def describe(self):
        if not self._connected:
            return "no ranks were connected"
        text = f"{self.size} ranks through {self.backend}"
        if self.size > torch.cuda.device_count():
            text += ", on one GPU"
        return f"{text} (NCCL failed: {self.nccl_error!r})" if self.nccl_error else text

    def close(self):
        self._cleanup.close()
        self._executors = []

    def _start(self):
        directory = self._cleanup.enter_context(tempfile.TemporaryDirectory())
        with mock.patch.dict(os.environ, self._environment):
            for _ in range(self.size):
                executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
                self._executors.append(self._cleanup.enter_context(executor))
                self._cleanup.callback(_kill_process, executor.submit(os.getpid).result())
        gpus = self._run_on_all(self.timeout, _choose_device)[0]
        if self.backend is None:
            return
        try:
            self._run_on_all(
                60, _join_group, self.size, self.backend, Path(directory) / "store", self.timeout
            )
        except Exception as error:
            if self.backend != "nccl" or gpus >= self.size:
                raise
            self.close()
            self.backend, self.nccl_error = "gloo", error
            self._start()
        self._connected = True

    def _run_on_all(self, timeout, function, *arguments):
        calls = [
            executor.submit(function, rank, *arguments)
            for rank, executor in enumerate(self._executors)
        ]
        done, pending = wait(calls, timeout, FIRST_EXCEPTION)
        for call in done:
            call.result()  # Raise the cause, rather than the timeout of a peer that waits for it.
        if pending:
            raise TimeoutError(f"{len(pending)} of the ranks did not respond within {timeout} s")
        return [call.result() for call in calls]


def _kill_process(pid):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def _choose_device(rank):
    torch.set_num_threads(1)
    torch.cuda.set_device(get_device(rank))
    return torch.cuda.device_count()


def _join_group(rank, size, backend, store, timeout):
    # All ranks are on this host, whose name need not resolve.
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    if size > torch.cuda.device_count():
        # NCCL refuses two ranks on one GPU, unless it takes them for ranks on different hosts.
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_NET="Socket")
    dist.init_process_group(backend, store.as_uri(), timedelta(seconds=timeout), size, rank)
    total = torch.ones(1, device=get_device(rank))
    dist.all_reduce(total)  # NCCL connects only at the first collective.
    assert total.item() == size


def _call_with_device(rank, function, arguments):
    return function(get_device(rank), *arguments)
