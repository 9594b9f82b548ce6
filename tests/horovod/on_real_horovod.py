"""Run each scenario on real Horovod ranks: `make test-horovod`. The ordinary run skips this name.

`horovodrun` listens on every interface, so this starts its rendezvous itself, on loopback.
"""

import os
import subprocess
import sys
import threading

import pytest
from horovod.runner.common.util.hosts import get_host_assignments, parse_hosts
from horovod.runner.gloo_run import create_slot_env_vars
from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer

RANKS = {
    "split_equals_whole": 2,
    "training_equals_one_process": 2,
    "running_moments_and_tools": 2,
    "desynchronized": 2,
    "absent_peer": 2,
    "dead_peer": 2,
    "a_torch_group_comes_first": 2,
    "process_sets": 4,
    "one_rank_is_plain": 1,
}
LIMIT = 400  # seconds; the first scenario compiles the kernels


@pytest.fixture
def rendezvous():
    with RendezvousHTTPServer(("127.0.0.1", 0), RendezvousHandler, 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.timeout(LIMIT)
@pytest.mark.parametrize("scenario", RANKS)
def test_scenario(scenario, rendezvous, tmp_path):
    size = RANKS[scenario]
    slots = get_host_assignments(parse_hosts(f"127.0.0.1:{size}"), size)
    rendezvous.init(slots)
    shared = {
        **os.environ,
        "HOROVOD_CONTROLLER": "gloo",
        "HOROVOD_CPU_OPERATIONS": "gloo",
        "HOROVOD_GLOO_IFACE": "lo",
        "HOROVOD_GLOO_RENDEZVOUS_ADDR": "127.0.0.1",
        "HOROVOD_GLOO_RENDEZVOUS_PORT": str(rendezvous.server_port),
        "HOROVOD_GLOO_TIMEOUT_SECONDS": "120",
        "GLOO_SOCKET_IFNAME": "lo",
        "SCRATCH": str(tmp_path),
    }
    command = [sys.executable, "-m", "tests.horovod.scenarios", scenario]
    ranks = [subprocess.Popen(command, env=shared | create_slot_env_vars(slot)) for slot in slots]
    try:
        assert [rank.wait() for rank in ranks] == [0] * size
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
