"""Ranks as real processes. They start once, and each case gets a fresh gloo group."""

import contextlib
import multiprocessing
import os
import tempfile
import time
import tomllib
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import cloudpickle
import torch
import torch.distributed as dist

_SETTINGS = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
WARNING_FILTERS = _SETTINGS["tool"]["pytest"]["ini_options"]["filterwarnings"]

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "numba", "pytest", "hypothesis"])


class RankDied(Exception):
    """The outcome of a rank whose process ended during the case."""


class RankPool:
    def __init__(self):
        self._workers = {}

    def run(self, size, run_rank, **options):
        """What `run_rank(rank)` returns on each rank. Raises if any rank does."""
        outcomes = self.collect_outcomes(size, run_rank, **options)
        errors = [outcome for outcome in outcomes if isinstance(outcome, BaseException)]
        if errors:  # the cause, rather than the peers that lost it
            raise min(errors, key=lambda error: " lost " in str(error))
        return outcomes

    def collect_outcomes(
        self, size, run_rank, *, env=None, timeout=120, group_timeout=100, start_group=True
    ):
        """What `run_rank(rank)` returns or raises on each rank. Warnings are errors there.

        `run_rank` may be a closure. With `start_group=False` it also gets a function to start one.
        """
        with tempfile.TemporaryDirectory() as directory:
            for rank in range(size):
                case = (run_rank, rank, size, directory, env or {}, group_timeout, start_group)
                self._get_pipe(rank).send_bytes(cloudpickle.dumps(case))
            pending = {self._get_pipe(rank): rank for rank in range(size)}
            results, deadline = {}, time.monotonic() + timeout
            try:
                while pending:
                    ready = wait(list(pending), max(0, deadline - time.monotonic()))
                    assert ready, f"ranks {sorted(pending.values())} hang; the others: {results}"
                    for pipe in ready:
                        rank = pending.pop(pipe)
                        results[rank] = self._receive(rank)
            except BaseException:
                self.close()
                raise
            for rank in range(size):  # only now may groups go, so none vanishes under a peer
                if rank in self._workers:
                    self._get_pipe(rank).send_bytes(b"")
                    self._get_pipe(rank).recv_bytes()
        return [results[rank] for rank in range(size)]

    def close(self):
        for rank in list(self._workers):
            self._kill_rank(rank)

    def _get_pipe(self, rank):
        if rank not in self._workers:
            parent_pipe, child_pipe = _CONTEXT.Pipe()
            process = _CONTEXT.Process(target=_serve, args=(child_pipe,))
            process.start()
            child_pipe.close()
            self._workers[rank] = process, parent_pipe
        return self._workers[rank][1]

    def _receive(self, rank):
        try:
            return cloudpickle.loads(self._get_pipe(rank).recv_bytes())
        except (EOFError, ConnectionError):
            return RankDied(f"rank {rank} ended with {self._kill_rank(rank)}")

    def _kill_rank(self, rank):
        process, pipe = self._workers.pop(rank)
        process.kill()
        process.join()
        pipe.close()
        return process.exitcode


def _serve(pipe):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with contextlib.suppress(EOFError):
        while True:
            case, environment = pipe.recv_bytes(), dict(os.environ)
            try:
                outcome = cloudpickle.dumps(_run_case(*cloudpickle.loads(case)))
            except BaseException as error:
                error.add_note(traceback.format_exc())
                outcome = cloudpickle.dumps(error)
            pipe.send_bytes(outcome)
            pipe.recv_bytes()
            if dist.is_initialized():
                dist.destroy_process_group()
            os.environ.clear()
            os.environ.update(environment)
            pipe.send_bytes(b"")


def _run_case(run_rank, rank, size, directory, env, group_timeout, start_group):
    def initialize_group(name="store"):
        store = dist.FileStore(os.path.join(directory, name), size)
        timeout = timedelta(seconds=group_timeout)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)

    os.environ.update(env)
    torch.manual_seed(0)
    with warnings.catch_warnings():
        for warning_filter in WARNING_FILTERS:
            warnings.filterwarnings(*warning_filter.split(":"))
        if not start_group:
            return run_rank(rank, initialize_group)
        initialize_group()
        return run_rank(rank)
