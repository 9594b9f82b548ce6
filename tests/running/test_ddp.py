"""DDP's broadcast leaves out the buffers that syncnorm keeps equal, with no flag."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import syncnorm
from syncnorm import RunningNorm
from syncnorm.conversion.ddp import get_broadcast_buffers
from tests.running.checks import assert_summarizes
from tests.support.oracle import assert_close, create_random_tensor

X = create_random_tensor(3, 8, 3) * 2 + 5
STATISTICS = {"2.running_mean", "2.running_var", "2.num_batches_tracked"}


def network():
    torch.manual_seed(0)
    return nn.Sequential(RunningNorm(3), nn.Linear(3, 4), nn.BatchNorm1d(4)).double()


def step(model, x):
    model.train()(x).square().mean().backward()


def part(x, rank):
    return x.split([3, 5])[rank]


def converted_after_wrapping(model):
    ddp = DDP(model)
    syncnorm.convert(model)
    return ddp


WRAPPINGS = {
    "plain": lambda model: DDP(syncnorm.convert(model)),
    "converted after wrapping": converted_after_wrapping,
    "explicit group": lambda model: DDP(syncnorm.convert(model, dist.new_group([0, 1]))),
    "copied": lambda model: copy.deepcopy(DDP(syncnorm.convert(model))),
    "compiled inside": lambda model: DDP(torch.compile(syncnorm.convert(model), backend="eager")),
    "compiled outside": lambda model: torch.compile(DDP(syncnorm.convert(model)), backend="eager"),
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_rank_evaluates_alone_before_and_between_steps(ranks, wrapping):
    def run_on_rank(rank):
        warnings.filterwarnings("ignore", ".*not a leaf Tensor")  # Dynamo's, after a graph break
        model, whole = network(), network()
        wrapped = WRAPPINGS[wrapping](model)
        for x in X[:2]:
            if rank == 0:
                with torch.no_grad():
                    assert_close(wrapped.eval()(x), whole.eval()(x))
            dist.barrier()
            step(wrapped, part(x, rank))
            whole[0].moments.process_group = syncnorm.subgroups(1)
            step(whole, x)
        with torch.no_grad():
            assert_close(wrapped.eval()(X[2]), whole.eval()(X[2]))
        assert not wrapped.modules_buffers and not get_broadcast_buffers(wrapped)
        assert not syncnorm.check(wrapped.train())

    ranks.run(2, run_on_rank, group_timeout=30)


def test_what_rank_0_loads_before_the_first_step_reaches_the_others(ranks):
    trained = network()
    trained(X[0])

    def run_on_rank(rank):
        before, after = syncnorm.convert(network()), syncnorm.convert(network())
        if rank == 0:
            before.load_state_dict(trained.state_dict())
        DDP(before)
        torch.testing.assert_close(before.state_dict(), trained.state_dict(), rtol=0, atol=0)
        ddp = DDP(after)
        if rank == 0:
            after.load_state_dict(trained.state_dict())
        step(ddp, part(X[1], rank))
        return after.state_dict()

    states = ranks.run(2, run_on_rank)
    trained(X[1])
    for state in states:
        torch.testing.assert_close(state, trained.state_dict())


@pytest.mark.parametrize("fixed_by", ["freeze", "eval", "sync=False"])
def test_first_step_also_copies_statistics_that_it_does_not_exchange(ranks, fixed_by):
    trained = network()
    trained(X[0])

    def run_on_rank(rank):
        model = syncnorm.convert(network())
        ddp = DDP(syncnorm.freeze(model) if fixed_by == "freeze" else model)
        model[2].eval()
        model[0].train(fixed_by == "sync=False").syncs = False
        if rank == 0:
            model.load_state_dict(trained.state_dict())
            with torch.no_grad():
                ddp(X[1])  # alone
        dist.barrier()
        assert_close(ddp(X[1]), copy.deepcopy(trained).eval()(X[1]))

    ranks.run(2, run_on_rank, group_timeout=30)


def test_change_on_one_rank_alone_starts_no_broadcast(ranks):
    def run_on_rank(rank):
        model = syncnorm.convert(network())
        step(ddp := DDP(model), part(X[0], rank))
        if rank == 0:
            syncnorm.convert(model, dist.group.WORLD)  # the same ranks as before
        step(ddp, part(X[1], rank))
        return model.state_dict()

    torch.testing.assert_close(*ranks.run(2, run_on_rank, group_timeout=30), rtol=0, atol=0)


def test_list_follows_convert_and_revert(ranks):
    def run_on_rank(rank):
        model = network()
        ddp = DDP(model)
        assert set(get_broadcast_buffers(ddp)) == STATISTICS
        step(ddp, part(X[0], rank))  # the plain layer's statistics now differ
        syncnorm.convert(model)
        assert not get_broadcast_buffers(ddp)
        step(ddp, part(X[1], rank))
        assert not ddp.modules_buffers
        means = [model[2].running_mean.clone()]
        syncnorm.revert(model)
        step(ddp, part(X[2], rank))
        assert set(get_broadcast_buffers(ddp)) == set(ddp.named_module_buffers) == STATISTICS
        ddp.eval()(X[0])
        return [*means, model[2].running_mean]

    torch.testing.assert_close(*ranks.run(2, run_on_rank), rtol=0, atol=0)


@pytest.mark.parametrize("differing", ["subgroups", "neighbor"])
def test_buffers_that_can_differ_are_still_broadcast(ranks, differing):
    def run_on_rank(rank):
        model = network()
        if differing == "subgroups":
            syncnorm.convert(model, syncnorm.subgroups(1))
        else:
            syncnorm.convert(model, statistics="neighbor")
        model.append(syncnorm.SyncBatchNorm(4).double())
        model[3].register_buffer("own", torch.zeros(()))
        ddp = DDP(model)
        model[3].own += rank + 1
        step(ddp, part(X[0], rank))
        assert (
            set(get_broadcast_buffers(ddp))
            == set(ddp.named_module_buffers)
            == {*STATISTICS, "3.own"}
        )
        assert model[3].own == 1

    ranks.run(2, run_on_rank)


def test_moments_of_a_subgroup_survive_construction_and_a_compiled_forward(ranks):
    def run_on_rank(rank):
        model = network()[:2]
        model[0].moments.process_group = syncnorm.subgroups(1)
        model(X[rank])
        ddp = DDP(torch.compile(model, backend="eager")).eval()
        expected = copy.deepcopy(model)(X[2])
        assert torch.equal(ddp(X[2]), expected)
        assert_summarizes(model[0].moments, X[rank])

    ranks.run(2, run_on_rank)
