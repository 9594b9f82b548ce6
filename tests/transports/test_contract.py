"""What every transport must do."""

import os
import time

import pytest
import torch
import torch.distributed as dist

from syncnorm import SyncNormError
from syncnorm.transports.base import CollectiveKey
from syncnorm.transports.between_hosts import GLOO_FRAME_CAPACITY
from syncnorm.transports.group_collectives import FRAME_CAPACITY
from syncnorm.transports.lookup import get_transport
from syncnorm.transports.segment import CAPACITY
from tests.support.oracle import create_random_tensor
from tests.support.threads import run_on_threads
from tests.transports.clusters import (
    Cluster,
    get_world_transport,
    run_checked_exchange,
    wait_for_files,
)

CLUSTERS = {
    "threads": None,
    "shared memory": Cluster("aaa"),
    "gloo": Cluster("aaa", shared_memory=False),
    "unequal hosts": Cluster("aaab"),
    "interleaved hosts": Cluster("abaab"),
    "four hosts": Cluster("abcda"),
    "the group itself": Cluster("aaa", mpi=True),
}
AROUND_LIMITS = [
    limit + gap for limit in (FRAME_CAPACITY, GLOO_FRAME_CAPACITY, CAPACITY) for gap in (-1, 0, 1)
]
LENGTHS = [0, 1, 7, 515, *AROUND_LIMITS, 2 * CAPACITY, 3 * CAPACITY + 5, 2]


@pytest.fixture(params=CLUSTERS.values(), ids=CLUSTERS)
def on_each_rank(request, ranks):
    """Runs `work(transport)`, after proving that messages take the route that is meant."""
    cluster = request.param

    def run(run_rank):
        def run_on_process(rank):
            transport = run_checked_exchange()
            assert rank or transport.describe().startswith(cluster.route)
            return run_rank(transport)

        if cluster is None:
            return run_on_threads(3, lambda rank, transport: run_rank(transport))
        return cluster.run(ranks, run_on_process)

    return run


def create_key(name="layer", direction="forward"):
    return CollectiveKey(name, direction, "any width")


def sum_rows(rows):
    return rows.sum(0)


def get_bytes(tensor):
    return tensor.numpy().tobytes()


def test_rows_come_in_rank_order_bit_for_bit(on_each_rank):
    def create_random_bits(rank, length):
        generator = torch.Generator().manual_seed(rank + length)
        words = torch.randint(-(2**63), 2**63 - 1, (length,), generator=generator)
        words[:2] = torch.tensor([-(2**63), 0x7FF0000000000001])[:length]  # -0, a signalling NaN
        return words.view(torch.float64)

    def run_rank(transport):
        sender, results = create_key(), []
        for length in LENGTHS:
            message = create_random_bits(transport.rank, length)
            results.append(transport.all_gather(sender, message))
            assert get_bytes(message) == get_bytes(create_random_bits(transport.rank, length))
            message.zero_()
        for length, rows in zip(LENGTHS, results, strict=True):  # late: none may be overwritten
            assert (rows.shape, rows.dtype) == ((transport.size, length), torch.float64)
            assert get_bytes(rows) == b"".join(
                get_bytes(create_random_bits(r, length)) for r in range(transport.size)
            )

    on_each_rank(run_rank)


def test_combined_rows_count_each_rank_once_and_are_the_same_everywhere(on_each_rank):
    def run_rank(transport):
        sender, results = create_key(), []
        for length in LENGTHS:
            sent = torch.stack(
                [create_random_tensor(length, seed=r) for r in range(transport.size)]
            )
            rows = transport.all_gather(sender, sent[transport.rank], sum_rows)
            assert 1 <= len(rows) <= transport.size
            torch.testing.assert_close(sum_rows(rows), sum_rows(sent), rtol=0, atol=1e-13)
            results.append(get_bytes(rows))
        return results

    first, *others = on_each_rank(run_rank)
    assert all(results == first for results in others)


@pytest.mark.parametrize("combine", [None, sum_rows])
def test_any_one_rank_desynchronized_is_named_on_all_and_the_group_lives_on(on_each_rank, combine):
    mismatches = [
        (create_key("other"), 5, r"other \(forward"),
        (create_key(direction="backward"), 5, r"layer \(backward"),
        (create_key(), 2 * CAPACITY, f"layer .*, sending {2 * CAPACITY} values"),
        (create_key("é" * 600 + ".end"), 0, r"\.\.\.é+\.end \(forward"),
    ]

    def run_rank(transport):
        for deviating_rank in range(transport.size):
            for sender, length, pattern in mismatches:
                if transport.rank != deviating_rank:
                    sender, length = create_key(), 5
                with pytest.raises(
                    SyncNormError, match=f"(?s)out of step.*{deviating_rank}: {pattern}"
                ):
                    transport.all_gather(sender, create_random_tensor(length), combine)
            run_checked_exchange(transport)

    on_each_rank(run_rank)


def test_a_key_is_told_from_its_twin_but_may_be_renewed(on_each_rank):
    def run_rank(transport):
        last, message = transport.rank == transport.size - 1, create_random_tensor(4)
        one, twin = create_key(), create_key()
        for sender in (one, twin, one, twin):
            transport.all_gather(sender, message)
        one = create_key() if last else one
        transport.all_gather(one, message)
        with pytest.raises(SyncNormError, match="the one first used in exchange"):
            transport.all_gather(one if last else twin, message)

    on_each_rank(run_rank)


def test_a_backward_pairs_only_with_that_of_the_same_forward(on_each_rank):
    def run_rank(transport):
        backward, message, numbers = (
            create_key(direction="backward"),
            create_random_tensor(4),
            [],
        )
        for _ in range(2):
            transport.all_gather(create_key(), message)
            numbers.append(transport.sequence_number)
        for _ in range(2):  # with a new key, and with a known one
            with pytest.raises(SyncNormError, match="belong to different forward calls"):
                transport.all_gather(backward, message, None, numbers[transport.rank == 1])
            transport.all_gather(backward, message, None, numbers[0])
        transport.all_gather(backward, message, None, numbers[1] * (transport.rank == 1))  # unknown
        return transport.sequence_number

    assert len(set(on_each_rank(run_rank))) == 1


def test_a_key_is_numbered_only_by_an_exchange_that_succeeds(on_each_rank):
    def run_rank(transport):
        sender = create_key()
        with pytest.raises(SyncNormError, match="out of step"):
            transport.all_gather(sender, create_random_tensor(transport.rank))
        assert sender.first_sequence_number == 0
        transport.all_gather(sender, create_random_tensor(1))
        assert sender.first_sequence_number == transport.sequence_number

    on_each_rank(run_rank)


def test_matrices_and_float32_keep_their_shape_and_dtype(on_each_rank):
    def add_matrices(rows):
        assert rows.shape[1:] == (2, 5)
        return rows.sum(0)

    def run_rank(transport):
        for dtype in (torch.float64, torch.float32):
            sent = torch.arange(10 * transport.size, dtype=dtype).view(-1, 2, 5)
            rows = transport.all_gather(create_key(), sent[transport.rank])
            torch.testing.assert_close(rows, sent, rtol=0, atol=0)
            rows = transport.all_gather(create_key(), sent[transport.rank], add_matrices)
            torch.testing.assert_close(add_matrices(rows), sent.sum(0), rtol=0, atol=0)

    on_each_rank(run_rank)


def test_the_rank_that_came_last_is_known(on_each_rank, tmp_path):
    def run_rank(transport):
        late = transport.size - 1
        for delay in (0.25, 1, 4):  # a busy machine may hold up another rank for longer
            if transport.rank == late:
                wait_for_files(*(tmp_path / f"{delay}-{rank}" for rank in range(late)))
                time.sleep(delay)
            (tmp_path / f"{delay}-{transport.rank}").touch()
            if run_checked_exchange(transport).last_rank in (late, None):
                break
        assert transport.waited > 0 or transport.rank == late
        assert transport.last_rank == (None if "own backend" in transport.describe() else late)

    on_each_rank(run_rank)


@pytest.mark.parametrize("cluster", [Cluster("aaaaaa"), Cluster("aabbbb")], ids=["one", "two"])
def test_more_ranks_than_cores(ranks, cluster):
    def run_rank(rank):
        transport, cores, sender = run_checked_exchange(), os.sched_getaffinity(0), create_key()
        os.sched_setaffinity(0, {min(cores)})
        try:
            for step in range(100):
                rows = transport.all_gather(sender, torch.tensor([step + rank]).double())
                assert rows.flatten().tolist() == list(range(step, step + cluster.size))
        finally:
            os.sched_setaffinity(0, cores)

    cluster.run(ranks, run_rank)


def test_overlapping_subgroups_keep_apart_and_name_ranks_as_the_world_does(ranks, route):
    def run_rank(rank):
        groups = {members: dist.new_group(list(members)) for members in [(0, 2), (1, 2)]}
        for members, group in groups.items():
            if rank in members:
                transport = run_checked_exchange(get_transport(group, torch.device("cpu")))
                assert tuple(transport.ranks) == members
                with pytest.raises(SyncNormError, match="rank 2: layer 2"):
                    transport.all_gather(create_key(f"layer {rank}"), create_random_tensor(1))
        assert run_checked_exchange() is get_world_transport()

    ranks.run(3, run_rank, env=route)


def test_a_notice_from_any_ranks_reaches_all_once(on_each_rank):
    def run_rank(transport):
        sender, counts = create_key(), []
        for posting_ranks in ([0], [], [1], range(transport.size), []):
            if transport.rank in posting_ranks:
                transport.post_notice()
            message = torch.tensor([transport.rank], dtype=torch.float64)
            assert transport.all_gather(sender, message)[:, 0].tolist() == [*range(transport.size)]
            counts.append(transport.notice_count)
        assert counts == [1, 1, 2, 3, 3]

    on_each_rank(run_rank)
