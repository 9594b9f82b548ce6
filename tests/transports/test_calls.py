"""Exchanges from signal handlers and threads, under the profiler, and on a DeviceMesh."""

import os
import pickle
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import syncnorm
from syncnorm import SyncNormError, errors
from syncnorm.transports.base import ChainedTransport, CollectiveKey
from syncnorm.transports.lookup import get_group_ranks
from tests.support.oracle import assert_close
from tests.transports.clusters import get_world_transport, run_checked_exchange, wait_for_files
from tests.transports.training import WIDTH, Trainer, create_batch


def test_a_signal_handler_that_exchanges_is_rejected_and_the_wait_goes_on(ranks, tmp_path):
    def run_rank(rank):
        trainer, moments, refusals = Trainer(rank, 2), syncnorm.RunningMoments(), []
        for _ in range(2):
            trainer.step()

        def handler(*_):
            with pytest.raises(SyncNormError) as caught:
                moments.sync()
            refusals.append(str(caught.value))
            (tmp_path / "handled").touch()

        if rank == 1:
            wait_for_files(tmp_path / "handled")
            return trainer.step()
        previous = signal.signal(signal.SIGUSR1, handler)
        with mock.patch(  # while the layer waits
            "syncnorm.transports.waiting.Wait.check_deadline",
            lambda wait: refusals or signal.raise_signal(signal.SIGUSR1),
        ):
            trainer.step()
        signal.signal(signal.SIGUSR1, previous)
        return refusals

    [text], _ = ranks.run(2, run_rank)
    assert "in the exchange of batch norm 'norm' (forward, width 4)" in text
    assert "signal handler" in text


def test_threads_may_make_the_first_exchange_at_once(ranks, route):
    def run_rank(rank):
        barrier = threading.Barrier(4)

        def make_first_call(_):
            barrier.wait()
            return run_checked_exchange()

        with ThreadPoolExecutor(4) as pool:
            [transport] = set(pool.map(make_first_call, range(4)))
        assert sum(each.name == "syncnorm-watcher" for each in threading.enumerate()) == 1
        return transport.sequence_number

    assert ranks.run(2, run_rank, env=route) == [4, 4]


def test_threads_warn_once(monkeypatch):
    monkeypatch.setattr(errors, "_warned", {})
    with warnings.catch_warnings(record=True) as recorded, ThreadPoolExecutor(8) as pool:
        warnings.simplefilter("always")
        list(pool.map(errors.warn_once, ["again"] * 64))
    assert len(recorded) == 1


def test_a_key_from_an_earlier_release_matches_a_new_one():
    new, old = (
        CollectiveKey("tool", "forward", "width 1"),
        CollectiveKey("tool", "forward", "width 1"),
    )
    old.tag = new.tag << 16  # until release 0.2, a tag had 52 bits
    assert pickle.loads(pickle.dumps(old)).tag == new.tag


@pytest.mark.parametrize("on_device", [(False, False), (True, False), (False, True)], ids=str)
def test_a_chain_is_on_the_device_if_either_link_is(on_device):
    """Only then do callers check the tags of its rows."""
    links = [mock.Mock(rank=0, size=2, on_device=each) for each in on_device]
    assert ChainedTransport(*links).on_device == any(on_device)


def test_names_reach_messages_escaped():
    assert errors.escape_unprintable("é 层\n\x1b[31m\u202e\udc80") == r"é 层\n\x1b[31m\u202e\udc80"
    assert CollectiveKey("a\nb", "forward", "width 1").text == r"a\nb (forward, width 1)"


def test_the_profiler_shows_each_exchange_under_its_layers_name(ranks, route):
    def run_rank(rank):
        trainer = Trainer(rank, 2)
        with mock.patch("torch.profiler.record_function", side_effect=AssertionError):
            for _ in range(2):
                trainer.step()
        if rank == 1:  # ranks need not agree on profiling
            return trainer.step()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Profiler clears events")
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
                trainer.step()
            return [each.name for each in trace.events() if "syncnorm exchange" in each.name]

    names, _ = ranks.run(2, run_rank, env=route)
    layer = "syncnorm exchange: batch norm 'norm'"
    assert names == [f"{layer} (forward, width 4)", f"{layer} (backward, width 4)"]


def test_only_the_private_gloo_groups_threads_are_batch_threads(ranks):
    def get_thread_policies():
        threads = [int(path.name) for path in Path("/proc/self/task").iterdir()]
        found = {}
        for thread in threads:
            try:
                name = Path(f"/proc/self/task/{thread}/comm").read_text()
                found[thread] = name, os.sched_getscheduler(thread)
            except OSError:  # it has ended
                continue
        return found

    def run_rank(rank):
        before = get_thread_policies()
        run_checked_exchange()
        after = get_thread_policies()
        assert all(after[thread][1] == before[thread][1] for thread in before.keys() & after.keys())
        new = [after[thread] for thread in after.keys() - before.keys()]
        assert {policy for name, policy in new if "gloo" in name} == {os.SCHED_BATCH}
        assert get_world_transport().describe().startswith("gloo")

    ranks.run(2, run_rank, env={"SYNCNORM_SHM": "0"})


def test_one_dimension_of_a_device_mesh_is_a_group(ranks):
    def run_rank(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))
        with pytest.raises(
            ValueError, match=r'2 dimensions.*`mesh\["data"\]` or `mesh\["model"\]`'
        ):
            syncnorm.SyncBatchNorm(WIDTH, process_group=mesh)
        peers = (rank % 2, rank % 2 + 2)
        assert get_group_ranks(mesh["data"]) == peers
        layer = syncnorm.SyncBatchNorm(WIDTH, momentum=1.0, process_group=mesh["data"]).double()
        layer(create_batch(rank))
        assert_close(
            layer.running_mean, torch.cat([create_batch(p) for p in peers]).detach().mean(0)
        )
        dist.barrier()
        dist.destroy_process_group(mesh.get_group("data"))
        with pytest.raises(SyncNormError, match="its process group was destroyed"):
            layer(create_batch(rank))

    ranks.run(4, run_rank)
