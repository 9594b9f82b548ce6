"""Start `job.py` in fresh interpreters, and leave none of them behind."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from tests.transports.job import STEPS

JOB = ["-m", "tests.transports.job"]
_ROOT = Path(__file__).parents[2]


def run_all(commands, timeout=150):
    """The exit codes of (command, environment) pairs that run side by side."""
    common = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    processes, deadline = [], time.monotonic() + timeout
    try:
        for command, env in commands:
            processes.append(
                subprocess.Popen(command, env={**common, **env}, cwd=_ROOT, start_new_session=True)
            )
        return [process.wait(max(0, deadline - time.monotonic())) for process in processes]
    finally:
        for process in (process for process in processes if process.poll() is None):
            process.terminate()  # torchrun passes this on to its workers
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def run_job(directory, size, hosts="real", failure_mode="none", **options):
    return run_ranks([*JOB, str(directory), hosts, failure_mode], size, **options)


def run_ranks(arguments, size, prefix=lambda rank: [], env=lambda rank: {}):
    """Rank 0 hosts the store, as it does without torchrun. Returns the exit codes."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(size)}
    command = [sys.executable, *arguments]
    return run_all(
        ([*prefix(rank), *command], {**rendezvous, "RANK": str(rank), **env(rank)})
        for rank in range(size)
    )


def read_report(directory, rank):
    return json.loads((directory / f"{rank}.json").read_text())


def read_finished_reports(directory, size):
    """The reports of a job that must have run to its end, with the same bits on all ranks."""
    reports = [read_report(directory, rank) for rank in range(size)]
    for report in reports:
        assert (report["error"], report["updates"]) == (None, STEPS)
        assert report["buffers"] == reports[0]["buffers"]
    return reports
