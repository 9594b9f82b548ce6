"""Whole jobs on awkward machines. Mounts are made in namespaces that end with each rank."""

import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

import syncnorm
from tests.transports.job import FATAL_STEP
from tests.transports.launching import read_finished_reports, read_report, run_job


def create_prefix(script, *namespaces):
    """A prefix that runs `script` and then the rank, in new namespaces of these kinds."""
    options = [f"--{kind}" for kind in ("map-root-user", "mount", *namespaces)]
    return lambda rank: ["unshare", *options, "sh", "-ec", f'{script}; exec "$@"', "sh"]


def get_routes(reports):
    return {report["route"].split(",")[0] for report in reports}


@pytest.fixture
def shared_namespace():
    """Ranks in different user namespaces cannot see each other's segments, so they share one."""
    holders = []

    def enter(script):
        command = [*create_prefix(script)(0), "sh", "-c", "echo ready; read line"]
        holders.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert holders[-1].stdout.readline() == b"ready\n"
        options = ["--user", "--mount", "--preserve-credentials", "--wd"]
        return lambda rank: ["nsenter", f"--target={holders[-1].pid}", *options]

    yield enter
    for holder in holders:
        holder.communicate()


@pytest.mark.parametrize(
    "script",
    [
        "mount -t tmpfs -o size=4k tmpfs /dev/shm; head -c 4096 /dev/zero > /dev/shm/filler",
        "mount -t tmpfs -o ro tmpfs /dev/shm",
    ],
    ids=["full", "read-only"],
)
def test_dev_shm_is_not_needed(tmp_path, shared_namespace, script):
    assert run_job(tmp_path, 2, prefix=shared_namespace(script)) == [0, 0]
    assert get_routes(read_finished_reports(tmp_path, 2)) == {"shared memory"}


def assert_fell_back(report, cause):
    [warning] = report["warnings"]
    assert "falls back to gloo" in warning
    assert cause in warning
    assert report["route"].startswith("gloo")


def test_no_room_for_the_segment(tmp_path):
    assert run_job(tmp_path, 2, prefix=lambda rank: ["prlimit", "--fsize=65536"]) == [0, 0]
    for report in read_finished_reports(tmp_path, 2):
        assert_fell_back(report, "File too large")


def test_ranks_that_may_not_open_each_others_memory(tmp_path):
    assert run_job(tmp_path, 2, prefix=create_prefix("true")) == [0, 0]
    assert_fell_back(read_finished_reports(tmp_path, 2)[1], "Permission denied")


def test_ranks_in_containers_of_their_own(tmp_path):
    prefix = create_prefix("true", "pid", "fork", "kill-child", "mount-proc")
    assert run_job(tmp_path, 2, prefix=prefix) == [0, 0]
    for report in read_finished_reports(tmp_path, 2):
        assert report["route"] == "gloo, because no other rank shares this one's memory"


def test_a_read_only_install_with_no_writable_cache(tmp_path, shared_namespace):
    install, source = tmp_path / "install", Path(syncnorm.__file__).parent
    shutil.copytree(source, install / "syncnorm", ignore=shutil.ignore_patterns("__pycache__"))
    directory = shlex.quote(str(install))
    prefix = shared_namespace(
        f"mount --bind {directory} {directory}; mount -o remount,bind,ro {directory}"
    )
    names = ("PYTHONPATH", "HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR")
    env = dict.fromkeys(names, str(install))
    assert run_job(tmp_path, 2, prefix=prefix, env=lambda rank: env) == [0, 0]
    reports = read_finished_reports(tmp_path, 2)
    assert get_routes(reports) == {"shared memory"}
    assert all(r["source"].startswith(str(install)) and not r["warnings"] for r in reports)
    assert not list(install.rglob("*.nbi"))


def test_four_ranks_fill_an_empty_kernel_cache_and_then_trust_it(tmp_path):
    cache = tmp_path / "cache"
    env = {"NUMBA_CACHE_DIR": str(cache), "SYNCNORM_KERNELS": "numba"}
    entries = []
    for _ in range(2):
        assert run_job(tmp_path, 4, env=lambda rank: env) == [0] * 4
        assert get_routes(read_finished_reports(tmp_path, 4)) == {"shared memory"}
        entries.append({path: path.stat().st_mtime_ns for path in cache.rglob("*.nb[ic]")})
    assert entries[0]
    assert entries[1] == entries[0]


def test_forked_data_loader_workers(tmp_path):
    assert run_job(tmp_path, 3, "aab", "workers") == [0, 0, 0]
    assert read_finished_reports(tmp_path, 3)[0]["route"].startswith("shared memory within")


@pytest.mark.parametrize("hosts", ["aa", "ab"], ids=["shared memory", "gloo"])
@pytest.mark.parametrize("failure_mode", ["killed with workers", "store killed"])
def test_a_survivor_exits_cleanly(tmp_path, hosts, failure_mode):
    victim = 0 if failure_mode == "store killed" else 1
    codes = run_job(tmp_path, 2, hosts, failure_mode)
    assert (codes[victim], codes[1 - victim]) == (-signal.SIGKILL, 0)
    report = read_report(tmp_path, 1 - victim)
    assert f"lost rank {victim}" in report["error"]
    assert report["updates"] == FATAL_STEP
