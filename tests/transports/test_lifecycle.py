"""Groups that end and start again, processes that fork, and jobs that exit."""

import os
import signal
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import syncnorm
from syncnorm import SyncNormError
from syncnorm.transports.hosts import HostTransport
from tests.transports.clusters import (
    list_open_segments,
    on_every_route,
    run_checked_exchange,
    wait_for_files,
)
from tests.transports.job import FATAL_STEP
from tests.transports.launching import JOB, read_finished_reports, read_report, run_all, run_job
from tests.transports.training import Trainer, create_batch


@on_every_route
def test_a_model_goes_on_in_a_new_group_after_a_timeout(ranks, cluster, tmp_path):
    def run_rank(rank, start):
        trainer = Trainer(rank, cluster.size)
        start()
        trainer.step()
        if rank == 0:
            os.environ["SYNCNORM_TIMEOUT"] = "0.1"
            with pytest.raises(SyncNormError, match="timed out"):
                trainer.model(create_batch(rank))
            del os.environ["SYNCNORM_TIMEOUT"]
        dist.barrier()  # the user's own group is unharmed
        dist.destroy_process_group()
        start("another store")
        trainer.step()
        return trainer.check_update_count()

    assert cluster.run(ranks, run_rank, start_group=False) == [2, 2, 2]


@on_every_route
def test_groups_on_one_store_ignore_what_earlier_ones_left(ranks, cluster, tmp_path):
    def run_rank(rank, start):
        store = dist.FileStore(str(tmp_path / "store"), cluster.size)
        trainer, old_groups, held = Trainer(rank, cluster.size), [], []
        earlier = set(list_open_segments().values())
        for life in range(3):
            dist.init_process_group("gloo", store=store, rank=rank, world_size=cluster.size)
            old_groups.append(dist.group.WORLD)  # as a DDP wrapper would
            trainer.step()
            held.append(len(set(list_open_segments().values()) - earlier))
            dist.barrier()
            dist.destroy_process_group()
            if rank == 0:  # gloo itself would try the addresses of its last life
                for key in store.list_keys():
                    if "syncnorm" not in key:
                        store.delete_key(key)
                assert any("syncnorm" in key for key in store.list_keys())
                (tmp_path / str(life)).touch()
            wait_for_files(tmp_path / str(life))
        assert len(set(held)) == 1
        return trainer.check_update_count()

    assert cluster.run(ranks, run_rank, start_group=False) == [3, 3, 3]


@on_every_route
def test_stale_records_do_not_stand_in_for_a_rank(ranks, cluster):
    def run_rank(rank):
        run_checked_exchange()
        successor = HostTransport(dist.group.WORLD)
        if rank == 0:
            os.environ["SYNCNORM_TIMEOUT"] = "0.2"
            with pytest.raises(SyncNormError, match=r"timed out .* for ranks 1, 2"):
                run_checked_exchange(successor)
            del os.environ["SYNCNORM_TIMEOUT"]
        dist.barrier()
        return run_checked_exchange(successor).describe()

    assert cluster.run(ranks, run_rank)[0].startswith(cluster.route)


@on_every_route
def test_forked_workers_neither_disturb_their_rank_nor_pose_as_it(ranks, cluster):
    def run_rank(rank):
        trainer = Trainer(rank, cluster.size)
        pending = syncnorm.SyncBatchNorm(4).double()(create_batch(rank)).sum()

        def run_in_worker(indices):
            with pytest.raises(SyncNormError, match="forked child"):
                trainer.model(create_batch(rank))
            with pytest.raises(SyncNormError, match="forked child"):
                pending.backward()
            with syncnorm.local(trainer.model):
                return trainer.model(create_batch(rank)).detach().tolist()

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*is multi-threaded")  # Python 3.12, of any fork
            options = {"collate_fn": run_in_worker, "multiprocessing_context": "fork"}
            for _ in DataLoader(range(2), num_workers=1, **options):
                trainer.step()
        pending.backward()
        trainer.step()
        return trainer.check_update_count()

    ranks.close()  # once a process has compiled, PyTorch 2.11 refuses backward in its forks
    assert cluster.run(ranks, run_rank) == [3, 3, 3]


@pytest.mark.parametrize(
    "start_method", ["forkserver", pytest.param("spawn", marks=pytest.mark.slow)]
)
def test_a_worker_that_is_not_forked_does_not_normalize_alone(ranks, start_method):
    def run_rank(rank):
        if rank == 0:
            options = {"num_workers": 1, "multiprocessing_context": start_method}
            layer = syncnorm.SyncBatchNorm(4)
            loader = DataLoader([torch.ones(2, 4)], batch_size=None, collate_fn=layer, **options)
            with pytest.raises(SyncNormError, match="DataLoader worker, which is not a rank"):
                list(loader)

    ranks.run(2, run_rank)


def test_survivors_of_a_kill_save_and_exit_cleanly(tmp_path):
    """Rank 0 loses its peer through shared memory, and rank 2 through gloo."""
    assert run_job(tmp_path, 3, "aab", "killed") == [0, -signal.SIGKILL, 0]
    for rank in (0, 2):
        assert "batch norm 'norm' (forward, width 4) lost" in read_report(tmp_path, rank)["error"]
        assert torch.load(tmp_path / f"{rank}.pt")["norm.num_batches_tracked"] == FATAL_STEP


def test_torchrun_restarts_a_job_whose_rank_was_killed(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, *rendezvous, "--max-restarts=1", *JOB, str(tmp_path), "aab", "killed"]
    # On a store that outlives the attempt, `init_process_group` itself may read stale addresses.
    assert run_all([(command, {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"})]) == [0]
    reports = read_finished_reports(tmp_path, 3)
    assert [report["attempt"] for report in reports] == [1, 1, 1]
    assert reports[0]["route"].startswith("shared memory within")
