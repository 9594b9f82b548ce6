import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import syncnorm
from syncnorm import SyncNormError, subgroups
from tests.support.networks import create_images, create_network, wrap_in_ddp
from tests.support.oracle import assert_close


def test_each_group_equals_its_own_whole(ranks, route):
    batches = [create_images(rank, [2 + rank])[0] for rank in range(4)]

    def step(model, x):
        x = x.clone().requires_grad_()
        y = model(x)
        y.sin().sum().backward()
        return y.detach(), x.grad, model[5].running_var

    def run_rank(rank):
        group = subgroups(2)
        assert dist.get_process_group_ranks(group) == [[0, 1], [2, 3]][rank // 2]
        model = syncnorm.convert(create_network(), group)
        return step(pickle.loads(pickle.dumps(model)), batches[rank])

    results = ranks.run(4, run_rank, env=route)
    for first in (0, 2):
        y, grad, var = step(create_network(), torch.cat(batches[first : first + 2]))
        ys, grads, variances = zip(*results[first : first + 2], strict=True)
        assert_close(torch.cat(ys), y)
        assert_close(torch.cat(grads), grad)
        assert_close(torch.stack(variances), var.expand(2, -1))


def test_by_host_with_hosts_that_are_unequal_and_interleaved(ranks):
    def run_rank(rank):
        assert subgroups("host") is dist.group.WORLD
        with mock.patch("socket.gethostname", return_value="abaa"[rank]):
            group = subgroups("host")
        layer = syncnorm.SyncBatchNorm(1, momentum=1, process_group=group)
        layer(torch.full((2, 1), 3.0 * rank))
        return dist.get_process_group_ranks(group), layer.running_mean.item()

    large, small = ([0, 2, 3], 5), ([1], 3)
    assert ranks.run(4, run_rank) == [large, small, large, large]


def test_sizes_must_divide_the_world_and_agree(ranks):
    def run_rank(rank):
        for size in (3, 0, -2, 8):
            with pytest.raises(ValueError, match=r"world of 4. Use one of \[1, 2, 4\]"):
                subgroups(size)
        with pytest.raises(SyncNormError, match=r"(?s)rank 0: .*size 3.*ranks 1-3: .*size 2"):
            subgroups(2 if rank else 3)
        assert subgroups(4) is dist.group.WORLD
        assert subgroups(1).size() == 1
        pair = subgroups(2)
        assert subgroups(2) is pair
        dist.destroy_process_group(pair)
        assert subgroups(2) is not pair
        dist.barrier(subgroups(2))

    ranks.run(4, run_rank)


def test_the_tools_on_a_model_with_subgroups(ranks):
    def run_rank(rank):
        model = syncnorm.convert(create_network(), subgroups(2))
        (x,) = create_images(rank, [4])
        wrapper = wrap_in_ddp(model)
        codes = [{finding.code for finding in syncnorm.check(wrapper)}]
        syncnorm.recalibrate(model, [x], progress=False)
        codes.append(syncnorm.check(model))
        own = model[1].running_mean.clone()
        merged = syncnorm.merge_running_stats(model)[1].running_mean.clone()
        syncnorm.recalibrate(model, [x], dist.group.WORLD, progress=False)
        return codes, own, merged, model[1].running_mean

    inputs = [create_network()[0](create_images(rank, [4])[0]) for rank in range(4)]
    for rank, (codes, own, merged, everyone) in enumerate(ranks.run(4, run_rank)):
        assert codes == [{"buffer-broadcast-hangs", "buffer-broadcast-overwrites"}, []]
        assert_close(own, torch.cat(inputs[rank // 2 * 2 :][:2]).mean((0, 2, 3)))
        assert_close(merged, torch.cat(inputs).mean((0, 2, 3)))
        assert_close(everyone, merged)


def test_single_process_has_no_subgroup():
    assert subgroups(1) is None
    assert subgroups("host") is None
    with pytest.raises(ValueError, match=r"\[1\].*started yet"):
        subgroups(2)


@pytest.mark.parametrize(
    ("size", "error"), [("node", ValueError), (2.0, TypeError), (True, TypeError)]
)
def test_a_size_of_the_wrong_kind(size, error):
    with pytest.raises(error, match='number of ranks or "host"'):
        subgroups(size)
