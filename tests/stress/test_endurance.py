"""Many checked exchanges on four ranks, with random widths and delays."""

import random
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist

import syncnorm
from syncnorm.transports.base import CollectiveKey
from syncnorm.transports.segment import CAPACITY
from tests.stress.footprint import Footprint
from tests.transports.clusters import Cluster, run_checked_exchange

WIDEST, OFFSETS = 3 * CAPACITY, 4096
# The numbers of exchanges in a quick and in a full run.
RUNS = {
    "shared memory": (Cluster("aaaa"), 10_000, 1_000_000),
    "gloo": (Cluster("aaaa", shared_memory=False), 150, 4_000),
    "two hosts": (Cluster("abaa"), 300, 10_000),
}


def sum_rows(rows):
    return rows.sum(0)


def exchange_many(transport, count, seed):
    """Each message is a new slice of a table that all ranks know, so a stale one would show."""
    shape = (transport.size, WIDEST + OFFSETS)
    table = np.random.default_rng(seed).integers(2**40, size=shape).astype(float)  # sums are exact
    local, total = table[transport.rank], table.sum(0)
    shared, private = random.Random(seed), random.Random(f"{seed} {transport.rank}")
    keys = [CollectiveKey(f"layer {index}", "forward", "any width") for index in range(8)]
    for step in range(count):
        start = shared.randrange(OFFSETS)
        part = slice(start, start + int((WIDEST if step % 8 == 0 else 1024) ** shared.random()))
        collective_key, message = shared.choice(keys), torch.from_numpy(local[part])
        if private.random() < 0.001:  # from a spin to beyond a poll, long ones being rare
            time.sleep(1e-5 * 15_000 ** (private.random() ** 4))
        if shared.random() < 0.25:
            right = (
                sum_rows(transport.all_gather(collective_key, message, sum_rows).numpy())
                == total[part]
            ).all()
        else:
            right = (
                transport.all_gather(collective_key, message).numpy().tobytes()
                == table[:, part].tobytes()
            )
        assert right, f"wrong value in exchange {step}"


@pytest.mark.parametrize("route", RUNS)
def test_every_value_is_right_and_nothing_grows(ranks, route, full, seed):
    cluster, *counts = RUNS[route]
    count = counts[full]

    def run_rank(rank):
        transport = run_checked_exchange()
        assert rank or transport.describe().startswith(cluster.route)
        for warm_up in range(2):
            exchange_many(transport, count // 40, seed + 1 + warm_up)
        before, sequence_number = Footprint.now(), transport.sequence_number
        exchange_many(transport, count, seed)
        after = Footprint.now()
        after.assert_flat_since(before)
        return transport.sequence_number - sequence_number, after.memory - before.memory

    done, growth = zip(*cluster.run(ranks, run_rank, timeout=900 if full else 120), strict=True)
    assert set(done) == {count}
    print(f"\n{route}: {count:,} exchanges, memory grew by at most {max(growth) // 1024} KiB")


def test_layers_with_delayed_ranks(ranks, full, seed):
    """Long delays end the compiled wait, so that some ranks finish the round from Python."""
    steps = 200_000 if full else 2_000

    def run_rank(rank):
        widths = (1, 17, 256, CAPACITY // 2 + 9)
        layers = [syncnorm.SyncBatchNorm(width, momentum=1.0).double() for width in widths]
        inputs = [torch.empty(2, width, dtype=torch.float64) for width in widths]
        shared, private = random.Random(seed), random.Random(f"{seed} {rank}")
        for step in range(steps):
            if step == steps // 4:
                before = Footprint.now()
            (index,) = shared.choices(range(4), (9, 9, 9, 1))
            if private.random() < 200 / steps:
                time.sleep(1e-5 * 15_000 ** private.random())
            layers[index](inputs[index].fill_(step + 12 * rank))
            assert (layers[index].running_mean == step + 18).all(), f"wrong value in step {step}"
        Footprint.now().assert_flat_since(before)

    Cluster("aaaa").run(ranks, run_rank, timeout=900 if full else 120)


def test_groups_come_and_go_without_a_trace(ranks, full):
    def run_rank(rank, start):
        for life in range(60 if full else 4):
            start(f"store-{life}")
            run_checked_exchange()
            dist.barrier()
            dist.destroy_process_group()
            if life == 1:
                before = Footprint.now()
        Footprint.now().assert_flat_since(before)

    Cluster("aabb").run(ranks, run_rank, start_group=False)
