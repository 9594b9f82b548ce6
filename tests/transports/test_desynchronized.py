"""Ranks at different layers get one clear error, and ranks in step never do."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import syncnorm
from syncnorm import SyncNormError
from syncnorm.transports.headers import DESYNCHRONIZED_ADVICE
from tests.support.oracle import assert_close
from tests.transports.clusters import on_every_route
from tests.transports.training import (
    WIDTH,
    Trainer,
    create_batch,
    create_converted_model,
    create_direct_model,
    get_buffer_values,
)

pytestmark = on_every_route
either_way = pytest.mark.parametrize("build", [create_converted_model, create_direct_model])
# In the cluster of two hosts, the first shares a host with rank 0 and the second does not.
ODD_AND_OTHERS = {1: "ranks 0, 2", 2: "ranks 0, 1"}


def assert_rejected(model, action, *arguments):
    """The lines of the error that `action` must raise, leaving `model` as it was."""
    before = get_buffer_values(model)
    with pytest.raises(SyncNormError, match="out of step") as caught:
        action(*arguments)
    assert get_buffer_values(model) == before
    assert DESYNCHRONIZED_ADVICE in str(caught.value)
    return [line.strip() for line in str(caught.value).splitlines()]


def describe_call(name, direction="forward", width=WIDTH):
    return f"batch norm 'norms.{name}' ({direction}, width {width})"


@either_way
@pytest.mark.parametrize(("detour", "width"), [("second", WIDTH), ("wide", 3000)])
def test_swapped_layers_are_named_on_every_rank(ranks, cluster, build, detour, width):
    def run_rank(rank):
        model = build()
        for odd, others in ODD_AND_OTHERS.items():  # in the very first step, and in a later one
            order = (detour, "first") if rank == odd else ("first", detour)
            lines = assert_rejected(model, model, create_batch(rank), *order)
            assert f"rank {odd}: {describe_call(detour, width=width)}" in lines
            assert f"{others}: {describe_call('first')}" in lines
            model(create_batch(rank), "first", detour)
        return get_buffer_values(model)

    first, *others = cluster.run(ranks, run_rank)
    assert others == [first, first]
    assert first["norms.first.num_batches_tracked"] == 2


@either_way
def test_a_skipped_layer_is_named(ranks, cluster, build):
    def run_rank(rank):
        model = build()
        y = model(create_batch(rank), "first")
        return assert_rejected(model, y.sum().backward if rank == 1 else lambda: model(y, "second"))

    for lines in cluster.run(ranks, run_rank):
        assert f"rank 1: {describe_call('first', 'backward')}" in lines
        assert f"ranks 0, 2: {describe_call('second')}" in lines


@either_way
def test_an_extra_forward_meets_the_others_backward_unless_it_is_local(ranks, cluster, build):
    def run_rank(rank):
        model = build()
        y = model(create_batch(rank), "first")
        if rank == 2:
            with syncnorm.local(model):
                model(create_batch(rank), "second", "first")
        y.sum().backward()

        y = model(create_batch(rank), "first")
        return assert_rejected(
            model, (lambda: model(y, "first")) if rank == 2 else y.sum().backward
        )

    for lines in cluster.run(ranks, run_rank):
        assert f"rank 2: {describe_call('first')}" in lines
        assert f"ranks 0, 1: {describe_call('first', 'backward')}" in lines


def test_paths_under_ddp_are_those_of_the_model(ranks, cluster):
    def run_rank(rank):
        model = DistributedDataParallel(create_direct_model())
        return assert_rejected(model, model, create_batch(rank), "second" if rank == 0 else "first")

    for lines in cluster.run(ranks, run_rank):
        assert f"rank 0: {describe_call('second')}" in lines


@either_way
def test_twin_models_may_take_turns_but_not_be_confused(ranks, cluster, build):
    def run_rank(rank):
        student = build()
        teacher = copy.deepcopy(student)
        for model in (student, teacher, teacher, student):
            model(create_batch(rank), "first", "second").square().sum().backward()
        both = nn.ModuleList([student, teacher])
        return assert_rejected(both, teacher if rank == 1 else student, create_batch(rank), "first")

    for lines in cluster.run(ranks, run_rank):
        assert f"ranks 0, 2: {describe_call('first')}, the one first used in exchange 1" in lines
        assert f"rank 1: {describe_call('first')}, the one first used in exchange 5" in lines


@either_way
def test_one_rank_may_build_copy_and_reload_layers(ranks, cluster, build):
    def rebuild_model(model):
        fresh = build()
        fresh.load_state_dict(model.state_dict())
        return fresh

    def run_rank(rank):
        if rank == 0:
            build(), syncnorm.SyncBatchNorm(WIDTH)
        model, untouched = build(), build()
        renewals = [copy.deepcopy, rebuild_model, lambda model: pickle.loads(pickle.dumps(model))]
        for step in range(7):
            if step % 3 == rank:
                model = renewals[step // 2 % 3](model)
            for each in (model, untouched):
                each(create_batch(rank, step), "first", "second").square().sum().backward()
        assert get_buffer_values(model) == get_buffer_values(untouched)
        return get_buffer_values(model)

    first, *others = cluster.run(ranks, run_rank)
    assert others == [first, first]


def test_a_rank_alone_in_eval_mode_waits_for_nobody(ranks, cluster):
    def run_rank(rank):
        if rank == 0:
            layer = syncnorm.SyncBatchNorm(WIDTH, track_running_stats=False).double().eval()
            plain = nn.BatchNorm1d(WIDTH, track_running_stats=False).double().eval()
            assert_close(layer(create_batch(0)), plain(create_batch(0)))
        Trainer(rank, cluster.size).step()

    cluster.run(ranks, run_rank)


def test_only_one_ranks_input_requires_a_gradient(ranks, cluster):
    def run_rank(rank):
        shares = [create_batch(peer) for peer in range(cluster.size)]
        nn.BatchNorm1d(WIDTH).double()(torch.cat(shares)).pow(3).sum().backward()
        x = create_batch(rank).detach().requires_grad_(rank == 2)
        syncnorm.SyncBatchNorm(WIDTH).double()(x).pow(3).sum().backward()
        if rank == 2:
            assert_close(x.grad, shares[2].grad)

        y = syncnorm.SyncBatchNorm(WIDTH, affine=False).double()(x)  # no backward on the others
        if rank == 2:
            with pytest.raises(SyncNormError, match="another rank recorded no graph"):
                y.sum().backward()

    cluster.run(ranks, run_rank)


def test_messages_never_pair_with_the_users(ranks, cluster):
    def run_rank(rank):
        trainer = Trainer(rank, cluster.size)
        for _ in range(2):  # across the handshake, and across a plain exchange
            total = torch.full((3 + 2 * WIDTH,), rank + 1.0, dtype=torch.float64)
            received = [total.clone() for _ in range(3)]
            if rank == 0:
                pending = [dist.all_reduce(total, async_op=True)]
                pending += [dist.irecv(buffer, 2, tag=tag) for tag, buffer in enumerate(received)]
            trainer.step()
            if rank == 0:
                for request in pending:
                    request.wait()
                assert torch.cat(received).eq(3).all()
            else:
                dist.all_reduce(total)
            for tag, buffer in enumerate(received if rank == 2 else []):
                dist.send(buffer, 0, tag=tag)
            assert total.eq(6).all()
        group = dist.new_group()  # syncnorm's own group has not used up a name
        dist.barrier(group)

    cluster.run(ranks, run_rank)


def test_messages_never_pair_with_ddps(ranks, cluster):
    def create_deep_model():
        torch.manual_seed(0)
        blocks = [(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Tanh()) for _ in range(4)]
        return nn.Sequential(*(layer for block in blocks for layer in block)).double()

    def run_rank(rank):
        whole = create_deep_model()
        # A bucket for each parameter, so that reductions are under way between the exchanges.
        model = DistributedDataParallel(syncnorm.convert(create_deep_model()), bucket_cap_mb=1e-6)
        for step in range(3):
            shares = [create_batch(peer, step) for peer in range(cluster.size)]
            (whole(torch.cat(shares)).pow(3).sum() / cluster.size).backward()
            model(create_batch(rank, step)).pow(3).sum().backward()
        for ours, expected in zip(model.parameters(), whole.parameters(), strict=True):
            assert_close(ours.grad, expected.grad)

    cluster.run(ranks, run_rank)


def test_nothing_learned_in_a_failed_first_exchange_is_kept(ranks, cluster):
    def run_rank(rank):
        model = nn.Sequential(syncnorm.SyncBatchNorm(WIDTH)).double()
        assert_rejected(
            model, model[0] if rank == 0 else model, create_batch(rank)
        )  # rank 0 finds no path
        for step in range(2):
            model(create_batch(rank, step)).square().sum().backward()
        return get_buffer_values(model)

    first, *others = cluster.run(ranks, run_rank)
    assert others == [first, first]
    assert first["0.num_batches_tracked"] == 2


def test_backward_passes_of_different_forward_calls_do_not_pair(ranks, cluster):
    def run_rank(rank):
        model = create_converted_model()
        for _ in range(3):  # a later call takes the fast path
            losses = [model(create_batch(rank, step), "first").square().sum() for step in range(2)]
            with pytest.raises(SyncNormError, match="belong to different forward calls"):
                losses[rank == 1].backward(retain_graph=True)
            sum(losses).backward()

    cluster.run(ranks, run_rank)
