"""Run a command as a user would, with a timeout."""

import os
import signal
import subprocess
import sys

TORCHRUN = [
    "-mtorch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]


def run_python(*arguments, directory, timeout=170, **variables):
    """The finished process, with its output as text."""
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **variables}
    command = [sys.executable, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        command, env=environment, cwd=directory, start_new_session=True, **pipes
    ) as job:
        try:
            output, errors = job.communicate(timeout=timeout)
        except BaseException:
            os.killpg(job.pid, signal.SIGTERM)  # the launcher ends its ranks
            raise
    return subprocess.CompletedProcess(command, job.returncode, output, errors)
