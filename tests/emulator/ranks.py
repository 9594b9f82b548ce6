"""Ranks as real processes, each on an emulated GPU.

The emulator must be loaded when a process starts, so the test's own process cannot fork such
ranks. It starts one server on the emulator instead, and the server keeps an ordinary `RankPool`.
"""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import tempfile
from datetime import timedelta
from multiprocessing import Pipe
from multiprocessing.connection import Connection

import cloudpickle
import pytest
import torch
import torch.distributed as dist

from tests.emulator import build
from tests.support.processes import RankPool


def create_environment_or_skip():
    """The emulator's environment. Without an emulator the test is skipped, but in CI it fails."""
    try:
        return build.create_environment()
    except build.Unavailable as reason:
        report = pytest.fail if os.environ.get("CI") else pytest.skip
        report(f"The CUDA emulator cannot run here: {reason}")


class DeviceRanks:
    """`run(2, work)` calls `work(rank, device)` in two processes, inside an NCCL group.

    The processes are kept from one call to the next. They use the emulator, unless `environment`
    gives them other variables to start with.
    """

    run = RankPool.run

    def __init__(self, environment=None):
        self._environment = environment or create_environment_or_skip()
        self._server = None

    def collect_outcomes(
        self, size, work, *, backend="nccl", group_timeout=100, timeout=300, env=None
    ):
        """What `work(rank, device)` returns or raises on each rank. Return CPU tensors only.

        With `backend=None` there is no process group. A kernel that the emulator cannot run ends
        its rank, whose outcome is then `RankDied`.
        """
        if self._server is None:
            self._start()
        with tempfile.TemporaryDirectory() as directory:
            case = (cloudpickle.dumps(work), size, backend, group_timeout, directory)
            try:
                self._pipe.send((size, case, {"timeout": timeout, "env": env}))
                reply = cloudpickle.loads(self._pipe.recv_bytes())
            except BaseException:
                self.close()
                raise
        if isinstance(reply, BaseException):
            raise reply
        return reply

    def close(self):
        if self._server is not None:
            os.killpg(self._server.pid, signal.SIGKILL)  # The ranks are in the server's group.
            self._server.wait()
            self._pipe.close()
            self._server = None

    def _start(self):
        self._pipe, server_pipe = Pipe()
        program = f"from tests.emulator import ranks; ranks.serve_requests({server_pipe.fileno()})"
        self._server = subprocess.Popen(
            [sys.executable, "-c", program],
            cwd=build.SOURCE_DIRECTORY.parents[1],
            env=self._environment,
            pass_fds=[server_pipe.fileno()],
            start_new_session=True,
        )
        server_pipe.close()


def serve_requests(descriptor):
    """The server's loop. It ends when the test's process closes the pipe."""
    with contextlib.closing(RankPool()) as pool, contextlib.suppress(EOFError):
        pipe = Connection(descriptor)
        while True:
            size, case, options = pipe.recv()
            work = functools.partial(_run_on_device, *case)
            try:
                reply = pool.collect_outcomes(size, work, start_group=False, **options)
            except Exception as error:
                reply = error
            pipe.send_bytes(cloudpickle.dumps(reply))


def _run_on_device(work, size, backend, group_timeout, directory, rank, _):
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    if backend is not None:
        store = dist.FileStore(os.path.join(directory, "store"), size)
        timeout = timedelta(seconds=group_timeout)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    return cloudpickle.loads(work)(rank, device)
