"""Two hosts of unequal size, as network namespaces joined by a virtual cable. Needs root."""

import contextlib
import os
import signal
import subprocess

import pytest

from tests.transports.job import FATAL_STEP
from tests.transports.launching import JOB, read_finished_reports, read_report, run_ranks

HOST_OF_RANK = [0, 1, 0, 1, 0]
ADDRESSES = ["10.0.0.1", "10.0.0.2"]
CABLE = "cable"


def run_ip_command(words):
    subprocess.run(["ip", *words.split()], check=True)


@pytest.fixture(scope="module")
def hosts():
    names = [f"syncnorm-{os.getpid()}-{host}" for host in range(2)]
    with contextlib.ExitStack() as undo:
        for name in names:
            run_ip_command(f"netns add {name}")
            undo.callback(run_ip_command, f"netns delete {name}")
        run_ip_command(
            f"-n {names[0]} link add {CABLE} type veth peer name {CABLE} netns {names[1]}"
        )
        for name, address in zip(names, ADDRESSES, strict=True):
            run_ip_command(f"-n {name} address add {address}/24 dev {CABLE}")
            run_ip_command(f"-n {name} link set {CABLE} up")
            run_ip_command(f"-n {name} link set lo up")
        yield names


def run_on(hosts, arguments):
    def prefix(rank):
        name = hosts[HOST_OF_RANK[rank]]
        named = ["unshare", "--uts", "sh", "-ec", f'hostname {name}; exec "$@"', "sh"]
        return ["ip", "netns", "exec", name, *named]

    env = {"MASTER_ADDR": ADDRESSES[0], "GLOO_SOCKET_IFNAME": CABLE}
    return run_ranks(arguments, len(HOST_OF_RANK), prefix=prefix, env=lambda rank: env)


def test_training_across_hosts_equals_one_process(hosts, tmp_path):
    assert run_on(hosts, [*JOB, str(tmp_path), "real", "none"]) == [0] * 5
    for report in read_finished_reports(tmp_path, 5):
        assert report["route"] == "shared memory within each of 2 hosts, and gloo between them"
        assert not report["warnings"]


def test_both_hosts_notice_a_killed_rank(hosts, tmp_path):
    assert run_on(hosts, [*JOB, str(tmp_path), "real", "killed"]) == [0, -signal.SIGKILL, 0, 0, 0]
    for rank in (0, 2, 3, 4):
        report = read_report(tmp_path, rank)
        assert " lost rank" in report["error"]
        assert report["updates"] == FATAL_STEP


def test_a_cluster_on_which_gloo_cannot_connect(hosts, tmp_path):
    assert run_on(hosts, ["-m", "tests.stress.device_job", str(tmp_path)]) == [0] * 5
    for rank in range(5):
        report = read_report(tmp_path, rank)
        assert report["means"] == pytest.approx([2, 2])
        assert report["route"].startswith("the group's own backend (nccl), because gloo")
