"""Peers that are late, stay away or die."""

import io
import os
import threading
import time
import warnings
import weakref
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import syncnorm
from syncnorm import SyncNormError, SyncNormWarning
from syncnorm.transports import between_hosts, handshake, rendezvous, waiting
from syncnorm.transports.base import CollectiveKey
from syncnorm.transports.threads import ThreadGroup, ThreadTransport
from tests.support.processes import RankDied
from tests.support.threads import collect_thread_outcomes
from tests.transports.clusters import (
    THREE_RANK_CLUSTERS,
    Cluster,
    kill_this_process,
    on_every_route,
    run_checked_exchange,
    wait_for_all_ranks,
    wait_for_files,
)
from tests.transports.training import Trainer, create_batch

LAYER = "batch norm 'norm' (forward, width 4)"
first_or_later = pytest.mark.parametrize("steps", [0, 1], ids=["at first", "later"])


def create_trained_trainer(steps, rank, directory):
    trainer = Trainer(rank, dist.get_world_size())
    with syncnorm.local(trainer.model):  # loads the kernels, so that no rank is late by accident
        trainer.model(create_batch(rank)).sum().backward()
    handshake.load_shared_memory()
    for _ in range(steps):
        trainer.step()
    wait_for_all_ranks(directory)
    return trainer


def get_next_step_error(trainer):
    """The error, which must leave a model that can be saved."""
    steps = trainer.steps
    with pytest.raises(SyncNormError) as caught:
        trainer.step()
    assert trainer.check_update_count() == steps
    torch.save(trainer.model.state_dict(), io.BytesIO())
    assert str(caught.value).startswith(f"On rank {trainer.rank}, {LAYER}")
    return str(caught.value)


def collect_late_warnings(ranks, cluster, directory, steps, late):
    def run_rank(rank):
        trainer, recorded = create_trained_trainer(steps, rank, directory), []

        def record_warning(message, category, *others):
            recorded.append((category, str(message)))
            (directory / f"warned-{rank}").touch()

        warnings.simplefilter("always")
        warnings.showwarning = record_warning
        if rank == late:
            wait_for_files(*(directory / f"warned-{r}" for r in range(cluster.size) if r != late))
            time.sleep(0.3)  # room for a second warning
        with (
            mock.patch.object(waiting, "WARNING_DELAY_SECONDS", 0.8)
            if rank != late
            else nullcontext()
        ):
            trainer.step()
        return recorded

    recorded = cluster.run(ranks, run_rank)
    assert not recorded.pop(late)
    return recorded


@on_every_route
@first_or_later
def test_one_warning_names_layer_and_rank_and_the_step_goes_on(ranks, cluster, tmp_path, steps):
    assert waiting.WARNING_DELAY_SECONDS == 60
    for [(category, text)] in collect_late_warnings(ranks, cluster, tmp_path, steps, late=1):
        assert category is SyncNormWarning
        assert f"{LAYER} has waited" in text
        assert " s for rank 1, and will give up after 100 s" in text


def test_the_warning_names_a_rank_that_is_only_heard_from_through_others(ranks, tmp_path):
    for [(_, text)] in collect_late_warnings(ranks, Cluster("abcdee"), tmp_path, 1, late=5):
        assert " s for rank 5, " in text


@on_every_route
@first_or_later
def test_a_timeout_names_layer_and_rank(ranks, cluster, tmp_path, steps):
    def run_rank(rank):
        trainer = create_trained_trainer(steps, rank, tmp_path)
        if rank == 2:
            wait_for_files(tmp_path / "failed-0", tmp_path / "failed-1")
            # Half of an exchange must not serve a latecomer.
            return get_next_step_error(trainer) if steps else ""
        os.environ["SYNCNORM_TIMEOUT"] = "0.7"
        text = get_next_step_error(trainer)
        (tmp_path / f"failed-{rank}").touch()
        if steps:
            with pytest.raises(SyncNormError, match="cannot use its group any more"):
                trainer.model(create_batch(rank))
        with syncnorm.local(trainer.model):
            trainer.model(create_batch(rank))
        return text

    *texts, latecomer = cluster.run(ranks, run_rank)
    timed_out = ["timed out after 0.7 s of waiting for rank 2." in text for text in texts]
    assert any(timed_out)  # whoever gives up first is lost to the other
    for late, text in zip(timed_out, texts, strict=True):
        assert late or " lost rank " in text
    assert not steps or " lost rank" in latecomer
    assert any("as pipeline stages do, pass `process_group=`" in text for text in texts)


def test_a_rank_that_timed_out_first_is_not_blamed(ranks, route, tmp_path):
    def run_rank(rank):
        trainer = create_trained_trainer(0, rank, tmp_path)
        if rank == 2:
            return wait_for_files(tmp_path / "failed-0")
        os.environ["SYNCNORM_TIMEOUT"] = "0.7" if rank else "2.5"
        text = get_next_step_error(trainer)
        (tmp_path / f"failed-{rank}").touch()
        wait_for_files(tmp_path / "failed-0")
        return text

    assert "of waiting for rank 2." in ranks.run(3, run_rank, env=route)[0]


def test_the_default_timeout_is_the_groups(ranks, route, tmp_path):
    def run_rank(rank):
        run_checked_exchange()
        if rank == 1:
            return wait_for_files(tmp_path / "failed")
        with pytest.raises(SyncNormError, match="timed out after 2 s of waiting for rank 1"):
            run_checked_exchange()
        return (tmp_path / "failed").touch()

    ranks.run(
        2, lambda rank: run_checked_exchange().size
    )  # two seconds are too few to start a process
    ranks.run(2, run_rank, env=route, group_timeout=2)


@pytest.mark.parametrize("text", ["0", "-1", "nan", "soon"])
def test_a_bad_timeout_is_rejected(monkeypatch, text):
    monkeypatch.setenv("SYNCNORM_TIMEOUT", text)
    with pytest.raises(SyncNormError, match=f"SYNCNORM_TIMEOUT={text} is not a positive number"):
        run_checked_exchange(ThreadTransport(ThreadGroup(2), 0))


@on_every_route
@first_or_later
def test_a_killed_peer_is_an_error_long_before_the_timeout(ranks, cluster, tmp_path, steps):
    def run_rank(rank):
        trainer = create_trained_trainer(steps, rank, tmp_path)
        if rank == 1:
            time.sleep(0.2)
            kill_this_process()
        return get_next_step_error(trainer)

    first, victim, last = cluster.collect_outcomes(ranks, run_rank, timeout=45)
    assert isinstance(victim, RankDied)
    assert " lost rank" in first
    assert " lost rank" in last
    assert " lost rank 1," in first + last


def test_a_peer_killed_while_gloo_connects(ranks):
    def run_rank(rank):
        class DyingBackend(dist.ProcessGroupGloo):
            def __init__(self, *arguments):
                kill_this_process()

        with (
            mock.patch.object(between_hosts, "CONNECT_TIMEOUTS", (0.3, 0.3)),
            mock.patch.object(dist, "ProcessGroupGloo", DyingBackend)
            if rank == 1
            else nullcontext(),
        ):
            run_checked_exchange()

    error, victim = ranks.collect_outcomes(2, run_rank, env={"SYNCNORM_SHM": "0"}, timeout=45)
    assert isinstance(victim, RankDied)
    assert isinstance(error, SyncNormError)
    assert " lost rank 1," in str(error)


def test_a_peer_that_is_slow_to_connect_is_waited_for(ranks):
    def run_rank(rank):
        connect, delays = dist.ProcessGroupGloo, iter([0.6 * rank])

        def delayed(*arguments):
            time.sleep(next(delays, 0))
            return connect(*arguments)

        dist.barrier()
        with (
            mock.patch.object(between_hosts, "CONNECT_TIMEOUTS", (0.2, 30)),
            mock.patch.object(
                between_hosts, "dist", mock.Mock(wraps=dist, ProcessGroupGloo=delayed)
            ),
        ):
            run_checked_exchange()

    ranks.run(2, run_rank, env={"SYNCNORM_SHM": "0"})


def test_hosts_that_cannot_connect_say_what_to_set(ranks):
    def run_rank(rank):
        refusal = RuntimeError("no route")
        broken = mock.Mock(wraps=dist, ProcessGroupGloo=mock.Mock(side_effect=refusal))
        with (
            mock.patch.object(between_hosts, "dist", broken),
            pytest.raises(SyncNormError, match=r"Set GLOO_SOCKET_IFNAME .* no route"),
        ):
            run_checked_exchange()

    THREE_RANK_CLUSTERS["two hosts"].run(ranks, run_rank)


def test_a_peer_that_gives_up_in_the_handshake_is_missed(ranks):
    def run_rank(rank):
        if rank == 1:
            with (
                mock.patch.object(handshake, "_open_segment", side_effect=KeyboardInterrupt),
                pytest.raises(KeyboardInterrupt),
            ):
                run_checked_exchange()
        else:
            # Slow to look, so that the peer has come and gone in between.
            delayed = mock.Mock(wraps=time, sleep=lambda _: time.sleep(0.4))
            with (
                mock.patch.object(rendezvous, "time", delayed),
                pytest.raises(SyncNormError, match="lost rank 1"),
            ):
                run_checked_exchange()
        dist.barrier()
        run_checked_exchange()

    ranks.run(2, run_rank, timeout=45)


@pytest.mark.parametrize(
    "env",
    [{}, {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}, {"TORCH_GLOO_LAZY_INIT": "1"}],
    ids=["plain", "debugged", "connected lazily"],
)
def test_looking_for_dead_peers_does_not_disturb_the_users_group(ranks, route, env):
    def run_rank(rank, start):
        level = dist.get_debug_level()
        dist.set_debug_level_from_env()
        try:
            start()
            time.sleep(0.3 * rank)
            with mock.patch.object(rendezvous, "_FIRST_PROBE_SECONDS", 0.15):
                run_checked_exchange()
            total = torch.ones(1)
            dist.all_reduce(total)
            return total.item()
        finally:
            dist.set_debug_level(level)

    assert ranks.run(2, run_rank, env={**route, **env}, start_group=False, timeout=45) == [2, 2]


def test_the_watcher_lets_go_of_a_wait_that_has_ended():
    wait = waiting.Wait(CollectiveKey("layer", "forward", "width 1"), 0, range(2), 100)
    seen, freed = threading.Event(), threading.Event()
    wait.warn_if_due = seen.set
    weakref.finalize(wait, freed.set)
    with waiting.WatchedWait(wait):
        assert seen.wait(60)
    del wait
    assert freed.wait(60)


def test_threads_time_out_and_miss_a_thread_that_has_left():
    with pytest.raises(SyncNormError, match=r"timed out after 0\.1 s of waiting for ranks 1, 2"):
        run_checked_exchange(ThreadTransport(ThreadGroup(3, timeout=0.1), 0))
    error, _ = collect_thread_outcomes(
        2, lambda rank, transport: rank or run_checked_exchange(transport)
    )
    assert isinstance(error, SyncNormError)
    assert "lost rank 1" in str(error)
