"""Each rank checks its own results against the whole batch; these tests read its warnings."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

KERNELS = "syncnorm falls back to its slower reference kernels: the numba kernels are unavailable"
GLOO = "syncnorm falls back to gloo"


def collect_rank_warnings(directory, *conditions):
    script = Path(__file__).with_name("degraded_rank.py")
    environment = {name: v for name, v in os.environ.items() if not name.startswith("SYNCNORM_")}
    environment.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")

    def run_rank(rank):
        command = [sys.executable, script, str(rank), directory / "store", conditions[rank]]
        return json.loads(subprocess.check_output(command, env=environment, timeout=150))

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(run_rank, range(2)))


def test_without_a_working_numba(tmp_path):
    missing, disabled = collect_rank_warnings(tmp_path, "numba missing", "numba disabled")
    for messages, cause in ((missing, "ModuleNotFoundError"), (disabled, "NUMBA_DISABLE_JIT")):
        about_gloo, about_kernels = sorted(messages)
        assert about_gloo.startswith(GLOO) and cause in about_gloo
        assert about_kernels.startswith(KERNELS) and cause in about_kernels


def test_a_program_may_replace_print_and_the_environment(tmp_path):
    conditions = "replaced before the import", "replaced after the import"
    assert collect_rank_warnings(tmp_path, *conditions) == [[], []]


@pytest.mark.skipif(sys.platform != "linux", reason="it takes away what only Linux has")
def test_without_shared_memory_on_one_rank(tmp_path):
    (messages,), by_the_healthy_rank = collect_rank_warnings(tmp_path, "not linux", "none")
    assert messages.startswith(GLOO) and "Linux" in messages
    assert by_the_healthy_rank == []
