"""The shared-memory segment: how it is found, who can see it, and how ranks wait in it."""

import errno
import os
import signal
import stat
import threading
import time
import warnings
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from syncnorm import SyncNormError, SyncNormWarning, errors
from syncnorm.transports.base import CollectiveKey
from syncnorm.transports.hosts import HostTransport
from tests.support.processes import RankDied
from tests.transports.clusters import (
    count_python_calls,
    kill_this_process,
    list_open_segments,
    run_checked_exchange,
    wait_for_files,
)

FAILURES = {
    "cannot be created": (
        "syncnorm.transports.handshake._create_memory_file",
        OSError(errno.ENOSYS, "no such call"),
    ),
    "cannot be seen": ("os.readlink", PermissionError(errno.EACCES, "hidden")),
    "is full": ("os.posix_fallocate", OSError(errno.ENOSPC, "no space")),
    "cannot be locked": ("fcntl.lockf", OSError(errno.ENOLCK, "no locks")),
    "has no compiler": ("syncnorm.transports.segment.compile_function", ImportError("no Numba")),
}


@pytest.mark.parametrize("affected_ranks", [(0, 1, 2), (0,), (2,)], ids=str)
@pytest.mark.parametrize("failure_name", FAILURES)
def test_ranks_without_a_segment_fall_back_with_one_warning(ranks, failure_name, affected_ranks):
    target, error = FAILURES[failure_name]

    def fail(*arguments, readlink=os.readlink):
        if str(arguments[0]).startswith("/proc/self"):
            return readlink(*arguments)
        raise error

    def run_rank(rank):
        with (
            mock.patch(target, fail) if rank in affected_ranks else nullcontext(),
            mock.patch.object(errors, "_warned", {}),
            warnings.catch_warnings(record=True) as recorded,
        ):
            warnings.simplefilter("always")
            for _ in range(2):  # as a second group would
                transport = run_checked_exchange(
                    run_checked_exchange(HostTransport(dist.group.WORLD))
                )
        return transport.describe(), [(w.category, str(w.message)) for w in recorded]

    for rank, (route, recorded) in enumerate(ranks.run(3, run_rank)):
        if rank in affected_ranks:
            [(category, text)] = recorded
            assert category is SyncNormWarning
            assert "falls back to gloo" in text
            assert error.args[-1] in text
            assert route.startswith("gloo, because shared memory is unavailable")
        else:
            assert not recorded
            assert route.startswith("shared memory within each of 2 hosts")


def test_the_warning_as_an_error_does_not_break_off_the_handshake(ranks):
    def run_rank(rank):
        if rank == 1:
            with (
                mock.patch("os.posix_fallocate", side_effect=OSError(errno.ENOSPC, "no space")),
                mock.patch.object(errors, "_warned", {}),
            ):
                with pytest.raises(SyncNormWarning):
                    run_checked_exchange()
                return run_checked_exchange().describe()
        return run_checked_exchange().describe()

    assert all(route.startswith("gloo") for route in ranks.run(2, run_rank, timeout=60))


def test_shared_memory_may_be_off_on_one_rank(ranks):
    def run_rank(rank):
        os.environ["SYNCNORM_SHM"] = str(rank)
        return run_checked_exchange().describe()

    off, *others = ranks.run(3, run_rank)
    assert off == "gloo, because SYNCNORM_SHM turns shared memory off"
    assert all(route.startswith("shared memory within") for route in others)


def test_the_segment_is_private_and_goes_with_its_processes(ranks, tmp_path):
    def run_rank(rank):
        before = set(list_open_segments().values())
        run_checked_exchange()
        held = {path: name for path, name in list_open_segments().items() if name not in before}
        for path in held:
            status = path.stat()
            assert (stat.S_IMODE(status.st_mode), status.st_uid) == (0o600, os.getuid())
            assert status.st_nlink == 0  # it is in no directory, so the kernel frees it
            assert not os.get_inheritable(int(path.name))
        [name] = set(held.values())
        (tmp_path / str(rank)).write_text(name)
        wait_for_files(tmp_path / "0", tmp_path / "1")
        kill_this_process()

    assert [type(outcome) for outcome in ranks.collect_outcomes(2, run_rank)] == [
        RankDied,
        RankDied,
    ]
    name = (tmp_path / "0").read_text()
    assert name == (tmp_path / "1").read_text()
    assert not list(Path("/dev/shm").glob("*syncnorm*"))
    assert name not in list_open_segments().values()


def test_destroying_the_group_releases_the_segment(ranks):
    def run_rank(rank):
        before = set(list_open_segments().values())
        run_checked_exchange()
        [name] = set(list_open_segments().values()) - before
        dist.barrier()
        dist.destroy_process_group()
        assert name not in list_open_segments().values()
        assert name not in Path("/proc/self/maps").read_text()

    ranks.run(2, run_rank)


def test_a_repeated_all_gather_is_one_python_call(ranks):
    def run_rank(rank):
        key, message = CollectiveKey("layer", "forward", "width 1"), torch.ones(5).double()
        return count_python_calls(partial(run_checked_exchange().all_gather, key, message))

    assert ranks.run(2, run_rank) == [1, 1]


def wait_until_posted(transport):
    """Returns once another thread of this rank has posted its second message."""
    while transport._segment._get_field(transport.rank, 2).value != 2:
        time.sleep(0.001)


def test_a_long_wait_frees_the_interpreter_and_the_core(ranks, tmp_path):
    def run_rank(rank):
        transport = run_checked_exchange()
        if rank == 1:
            wait_for_files(tmp_path / "another thread ran")
            time.sleep(1)
            run_checked_exchange()
            return None

        def run_meanwhile():
            wait_until_posted(transport)
            (tmp_path / "another thread ran").touch()

        threading.Thread(target=run_meanwhile).start()
        wall, busy = time.monotonic(), time.thread_time()
        with mock.patch("syncnorm.transports.segment.POLL_SECONDS", 1000.0):  # never back to Python
            run_checked_exchange()
        return time.monotonic() - wall, time.thread_time() - busy

    (wall, busy), _ = ranks.run(2, run_rank)
    assert busy < wall / 10


@pytest.mark.parametrize("after", [0.03, 0.3], ids=["in the first poll", "later"])
def test_ctrl_c_ends_the_wait_and_leaves_no_half_exchange(ranks, tmp_path, after):
    def run_rank(rank):
        transport = run_checked_exchange()
        if rank == 1:
            wait_for_files(tmp_path / "interrupted")
            with pytest.raises(SyncNormError, match="lost rank 0"):
                run_checked_exchange()
            return

        def interrupt():
            wait_until_posted(transport)
            time.sleep(after)
            os.kill(os.getpid(), signal.SIGINT)

        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            run_checked_exchange()
        signal.signal(signal.SIGINT, previous)
        (tmp_path / "interrupted").touch()
        with pytest.raises(SyncNormError, match=r"any more: .* ended in KeyboardInterrupt"):
            run_checked_exchange()

    ranks.run(2, run_rank)
