"""Ranks killed and stopped at random moments, from the handshake on."""

import itertools
import os
import random
import subprocess
import time

import pytest
import torch.distributed as dist

import syncnorm
from syncnorm import SyncNormError
from tests.stress.footprint import Footprint
from tests.support.processes import RankDied
from tests.transports.clusters import Cluster, wait_for_all_ranks
from tests.transports.training import Trainer, create_batch, get_buffer_values

CLUSTERS = {
    "shared memory": Cluster("aaaa"),
    "gloo": Cluster("aaaa", shared_memory=False),
    "two hosts": Cluster("abab"),
}
FULL_ROUNDS = 17  # on each route
NOTICED_WITHIN = 30  # seconds, on a busy machine; the group's timeout is 100

pytestmark = pytest.mark.parametrize("cluster", CLUSTERS.values(), ids=CLUSTERS)


def create_ready_trainer(rank, directory):
    trainer = Trainer(rank, dist.get_world_size())
    with syncnorm.local(trainer.model):
        trainer.model(create_batch(rank)).sum().backward()
    wait_for_all_ranks(directory)
    return trainer


def signal_self(script):
    """From outside, since a thread could only strike where the GIL is released."""
    return subprocess.Popen(["sh", "-c", script, "sh", str(os.getpid())])


def run_random_rounds(cluster, count, seed, tmp_path):
    chance = random.Random(f"{seed} {cluster}")
    for index in range(count):
        (directory := tmp_path / str(index)).mkdir()
        yield directory, chance.randrange(cluster.size), 0.002 * 150 ** chance.random(), chance


def test_kills_end_in_an_error_with_intact_buffers(ranks, cluster, full, seed, tmp_path):
    def kill_once(directory, victim, delay):
        def run_rank(rank):
            trainer = create_ready_trainer(rank, directory)
            start = time.monotonic()
            if rank == victim:
                killer = signal_self(f"sleep {delay:.4f}; kill -KILL $1")  # noqa: F841
            with pytest.raises(SyncNormError, match=r"batch norm 'norm' .* lost "):
                for _ in itertools.count():
                    trainer.step()
            waited = time.monotonic() - start - delay
            return trainer.check_update_count(), get_buffer_values(trainer.model), waited

        outcomes = cluster.collect_outcomes(ranks, run_rank)
        assert isinstance(outcomes.pop(victim), RankDied)
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        updates, states, waits = zip(*outcomes, strict=True)
        assert max(updates) - min(updates) <= 1  # the victim's last message may reach only some
        assert len(set(map(repr, states))) == len(set(updates))
        assert max(waits) < NOTICED_WITHIN
        return max(updates), max(waits)

    rounds = run_random_rounds(cluster, FULL_ROUNDS if full else 1, seed, tmp_path)
    steps, waits = zip(*(kill_once(*drawn[:3]) for drawn in rounds), strict=True)
    if full:  # the pool's processes have survived many groups by now, and must hold none of them
        left = ranks.run(4, lambda rank, start: Footprint.now().segments, start_group=False)
        assert left == [0] * 4
    print(f"\n{len(steps)} kills, {steps.count(0)} before the first update; ", end="")
    print(f"the slowest was noticed after {max(waits):.1f} s")


def test_stops_only_delay(ranks, cluster, full, seed, tmp_path):
    def stop_once(directory, victim, delay, chance):
        pause = chance.uniform(0.01, 0.4)

        def run_rank(rank):
            trainer = create_ready_trainer(rank, directory)
            script = f"sleep {delay:.4f}; kill -STOP $1; sleep {pause:.4f}; kill -CONT $1"
            stopper = signal_self(script) if rank == victim else None
            last = directory / "last step"
            # The victim announces the last step before it takes it, so every rank sees it in time.
            while not (last.exists() and last.read_text() == str(trainer.steps)):
                if stopper and stopper.poll() is not None:
                    assert stopper.returncode == 0
                    last.write_text(str(trainer.steps + 1))
                trainer.step()
            return trainer.check_update_count(), get_buffer_values(trainer.model)

        first, *others = cluster.run(ranks, run_rank)
        assert others == [first] * 3

    count = FULL_ROUNDS if full else 1
    for drawn in run_random_rounds(cluster, count, seed, tmp_path):
        stop_once(*drawn)
    print(f"\n{count} stops")
