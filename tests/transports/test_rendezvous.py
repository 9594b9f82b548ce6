"""Meeting through the store: its cost, and groups whose store is a placeholder."""

import collections
import threading
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch.distributed as dist

import syncnorm
from syncnorm.transports import handshake, rendezvous, waiting
from syncnorm.transports.base import CollectiveKey
from tests.support.threads import run_on_threads
from tests.transports.clusters import Cluster, run_checked_exchange, simulate_backend
from tests.transports.training import Trainer

LABEL = CollectiveKey("test", "forward", "width 1")


class CountingStore(dist.Store):
    """Counts each thread's calls. A call with many keys is one request to a real store."""

    def __init__(self):
        super().__init__()
        self.calls, self._values = collections.Counter(), {}

    def _count(self):
        self.calls[threading.get_ident()] += 1

    def set(self, key, value):
        self._count()
        self._values[key] = value.encode() if isinstance(value, str) else value

    def get(self, key):
        self._count()
        return self._values[key]

    def multi_get(self, keys):
        self._count()
        return [self._values[key] for key in keys]

    def check(self, keys):
        self._count()
        return all(key in self._values for key in keys)


def create_mock_group(store, rank, size):
    return SimpleNamespace(rank=lambda: rank, size=lambda: size, get_group_store=lambda: store)


@pytest.fixture
def without_gloo():
    with mock.patch.object(rendezvous, "get_group_backend", return_value=None):
        yield


@pytest.mark.parametrize("size", [4, 48])
def test_store_calls_grow_with_the_ranks_and_not_with_their_square(without_gloo, size):
    """Half of the ranks are late, so that the others also find out who is missing."""
    store, polls = CountingStore(), collections.Counter()

    def sleep_and_count(seconds):
        polls[threading.get_ident()] += 1
        time.sleep(seconds)

    def run_rank(rank, _):
        time.sleep(3 * waiting.POLL_SECONDS * (rank % 2))
        wait = waiting.Wait(LABEL, rank, range(size), 100)
        with rendezvous.open_rendezvous(
            create_mock_group(store, rank, size), "test", wait
        ) as peers:
            assert len(handshake.discover_topology(peers, rank, "no shared memory").hosts) == size
        calls = store.calls[threading.get_ident()]
        looks = polls[threading.get_ident()] + 3  # one for each gather needs no sleep
        assert calls <= looks * (8 + size * (rank == 0))

    clock = SimpleNamespace(monotonic=time.monotonic, sleep=sleep_and_count)
    with mock.patch.object(rendezvous, "time", clock):
        run_on_threads(size, run_rank)


def test_naming_the_missing_ranks_takes_one_call():
    store = CountingStore()
    ranks = [waiting.WaitingRanks(store, rank, 40) for rank in range(40)]
    for rank in ranks[:-2]:
        rank.register(7)
    store.calls.clear()
    assert ranks[0].find_missing(7) == [38, 39]
    assert store.calls.total() == 1


def test_a_store_serves_groups_of_different_sizes_in_turn(without_gloo):
    store = dist.HashStore()
    for life, size in enumerate((2, 4, 4, 3)):

        def run_rank(rank, _, size=size, life=life):
            time.sleep(0.02 * (rank == 0))  # the others find the earlier session first
            wait = waiting.Wait(LABEL, rank, range(size), 100)
            with rendezvous.open_rendezvous(
                create_mock_group(store, rank, size), "test", wait
            ) as peers:
                return peers.join([life, rank])

        assert run_on_threads(size, run_rank) == [[[life, rank] for rank in range(size)]] * size


def test_an_mpi_group_works_without_its_store(ranks):
    def run_rank(rank):
        with pytest.raises(RuntimeError):
            dist.group.WORLD.get_group_store().set("key", "value")
        trainer = Trainer(rank, 2)
        trainer.step()
        assert syncnorm.check(trainer.model) == []
        assert syncnorm.subgroups(2) is dist.group.WORLD
        assert syncnorm.subgroups("host").size() == 1
        return trainer.check_update_count()

    assert Cluster("ab", mpi=True).run(ranks, run_rank) == [1, 1]


def test_another_backend_without_a_store_uses_its_collectives(ranks):
    def run_rank(rank):
        with simulate_backend("other"):
            return run_checked_exchange().describe()

    assert all(
        route.startswith("the group's own backend (other)") for route in ranks.run(2, run_rank)
    )
