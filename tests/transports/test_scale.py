"""Groups of many ranks: the size of a leader's messages, and the fake backend."""

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import syncnorm
from syncnorm.transports.base import format_ranks
from tests.support.oracle import assert_close, create_random_tensor
from tests.transports.clusters import Cluster, run_checked_exchange


def test_a_leader_sends_one_merged_message_for_its_host(ranks):
    def run_rank(rank):
        layer, x = syncnorm.SyncBatchNorm(2048), torch.randn(2, 2048, requires_grad=True)
        layer(x).square().sum().backward()  # a first use may exchange headers too
        links, sizes = run_checked_exchange()._links, []
        all_gather = links._all_gather
        links._all_gather = lambda wait, sent: sizes.append(len(sent)) or all_gather(wait, sent)
        layer(x).square().sum().backward()
        return sum(sizes)

    leader, member, _, other_leader = Cluster("aaab").run(ranks, run_rank)
    assert member == 0
    assert leader == other_leader
    assert 2 * 4096 < leader < 2 * 4200  # two values for each channel, in both directions


def test_the_fake_backend_acts_as_if_every_rank_had_this_batch(ranks):
    def run_rank(rank, start):
        dist.init_process_group("fake", store=FakeStore(), rank=5, world_size=16)
        layer, x = syncnorm.SyncBatchNorm(3, momentum=1.0).double(), create_random_tensor(4, 3)
        layer(x.requires_grad_()).square().sum().backward()
        assert_close(layer.running_var, x.detach().repeat(16, 1).var(0))

    ranks.run(1, run_rank, start_group=False)


def test_long_lists_of_ranks_are_short_to_read():
    assert format_ranks([3]) == "rank 3"
    assert format_ranks([9, 0, 1, *range(3, 8)]) == "ranks 0, 1, 3-7, 9"
