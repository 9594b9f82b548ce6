"""`syncnorm.functional` on DTensors."""

import contextlib
import itertools

import pytest
import torch
from torch.nn import functional as F

import syncnorm
from syncnorm import SyncNormError, functional, whole_batch
from tests.dtensor.cases import (
    BATCH,
    CHANNEL,
    OLD_DTENSOR,
    ROW,
    R,
    compile_fresh,
    create_mesh,
    gather_tensor,
    shard_tensor,
)
from tests.support.oracle import assert_close, create_random_tensor, to_float64_leaf

X, GRAD = create_random_tensor(3, 3, 5), create_random_tensor(3, 3, 5, seed=1)
MASK = torch.tensor([True, False, True, True, True])


def compute_actual(x, dim):
    var, mean = functional.var_mean(x, dim, keepdim=True, mask=MASK)
    y = functional.whiten((x - mean) * var.sqrt() + x.sin(), dim)
    return functional.batch_norm(y.tanh(), None, None, training=True)


def compute_expected(x, dim):
    var, mean = torch.var_mean(x[..., MASK], dim, keepdim=True)
    y = (x - mean) * var.sqrt() + x.sin()
    var, mean = torch.var_mean(y, dim, keepdim=True)
    return F.batch_norm(((y - mean) / (var + 1e-8).sqrt()).tanh(), None, None, training=True)


def check(mesh, placements, dim, function=compute_actual, second_order=False):
    given, exact = shard_tensor(X, mesh, placements).requires_grad_(), to_float64_leaf(X)
    y, z = function(given, dim), compute_expected(exact, dim)
    actual = []
    for output, x, grad in ((y, given, shard_tensor(GRAD, mesh, placements)), (z, exact, GRAD)):
        if second_order:
            (output,) = torch.autograd.grad(output, x, grad, create_graph=True)
        actual += torch.autograd.grad(output, x, grad)
    assert y.placements == tuple(placements)
    assert_close(gather_tensor(y), z)
    assert_close(gather_tensor(actual[0]), actual[1])


def test_one_dimension(ranks):
    def run_rank(rank):
        mesh = create_mesh(2)
        for placement, dim in itertools.product((R, BATCH, CHANNEL, ROW), (None, (0, 2))):
            check(mesh, [placement], dim)
        for placement in (BATCH, CHANNEL):
            refused = pytest.raises(SyncNormError, match="has no second derivatives")
            with refused if OLD_DTENSOR else contextlib.nullcontext():
                check(mesh, [placement], (0, 2), second_order=True)
        var, _ = functional.var_mean(shard_tensor(X, mesh, [ROW]), 0)
        assert var.placements == (CHANNEL,)
        assert_close(gather_tensor(var), X.var(0))

        running = [
            shard_tensor(each.half(), mesh, [BATCH]) for each in (torch.zeros(3), torch.ones(3))
        ]
        functional.batch_norm(shard_tensor(X, mesh, [ROW]), *running, training=True, momentum=1.0)
        assert_close(gather_tensor(running[1]), X.var((0, 2)))

    ranks.run(2, run_rank, timeout=400)


def test_two_dimensions(ranks):
    def run_rank(rank):
        mesh = create_mesh(2, 2)
        for placements in ((BATCH, ROW), (CHANNEL, BATCH), (BATCH, BATCH)):
            check(mesh, placements, (0, 2))

    ranks.run(4, run_rank, timeout=400)


@pytest.mark.slow
def test_compile(ranks):
    ranks.run(
        2,
        lambda rank: check(create_mesh(2), [BATCH], (0, 2), compile_fresh(compute_actual)),
        timeout=400,
    )


def test_compile_with_a_given_group(ranks):
    def run_rank(rank):
        mesh = create_mesh(2)
        whiten = compile_fresh(lambda x, group: functional.whiten(x, (0, 2), process_group=group))
        var, mean = torch.var_mean(X, (0, 2), keepdim=True)
        y = whiten(shard_tensor(X, mesh, [BATCH]), mesh.get_group())
        assert_close(gather_tensor(y), (X - mean) / (var + 1e-8).sqrt())

    ranks.run(2, run_rank, timeout=400)


def test_inside_whole_batch_a_shard_is_not_taken_for_the_whole(ranks):
    def run_rank(rank):
        mesh = create_mesh(2)
        replicated, divided = shard_tensor(X, mesh, [R]), shard_tensor(X, mesh, [ROW])
        assert_close(
            whole_batch(lambda _: functional.var_mean(replicated)[0].to_local())(X), X.var()
        )
        with pytest.raises(SyncNormError, match="sharded DTensor, but inside `whole_batch`"):
            whole_batch(lambda _: functional.var_mean(divided))(X)

    ranks.run(2, run_rank, timeout=400)


def test_inside_local_no_shards_statistics_are_reported_as_global(ranks):
    def run_rank(rank):
        divided = shard_tensor(X, create_mesh(2), [ROW])
        with syncnorm.local(syncnorm.SyncBatchNorm(2)):
            with pytest.raises(SyncNormError, match="a different result"):
                functional.var_mean(divided)
            var, _ = functional.var_mean(divided, 0)
        assert_close(gather_tensor(var), X.var(0))

    ranks.run(2, run_rank, timeout=400)
