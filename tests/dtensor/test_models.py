"""Converted models that take DTensors, and meshes in the place of groups."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_module
from torch.nn import functional as F

import syncnorm
from syncnorm import SyncNormError, functional
from tests.dtensor.cases import BATCH, CHANNEL, ROW, R, create_mesh, gather_tensor, shard_tensor
from tests.support.oracle import assert_close, create_random_tensor

X, GRAD = create_random_tensor(5, 4, 3), create_random_tensor(5, 4, 3, seed=1)


class WithActivation(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).tanh()


class Calling(nn.Module):
    def forward(self, x):
        return F.batch_norm(x.sin(), None, None, training=True)


def create_norms():
    layers = nn.GroupNorm(2, 4), nn.InstanceNorm1d(4, affine=True), WithActivation(4, momentum=None)
    return nn.Sequential(nn.BatchNorm1d(4), nn.SiLU(), *layers, Calling()).double()


def convert_copy(plain, mesh):
    return syncnorm.convert(copy.deepcopy(plain), sample_group=mesh, also=[Calling], fuse=True)


def assert_matches_eager(model, plain, mesh, placements):
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, plain)]
    for step in range(2):
        y, expected = model(shard_tensor(X + step, mesh, placements)), plain(X + step)
        assert y.placements == tuple(placements)
        assert_close(gather_tensor(y), expected)
        (y * shard_tensor(GRAD, mesh, placements)).sum().backward()
        (expected * GRAD).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for name, expected in plain.state_dict().items():
        assert_close(gather_tensor(model.state_dict()[name]), expected, torch.float64)
    with torch.no_grad():
        assert_close(
            gather_tensor(model.eval()(shard_tensor(X, mesh, placements))), plain.eval()(X)
        )


def test_training(ranks):
    def run_rank(rank):
        mesh = create_mesh(2)
        wrappers = [
            lambda model: model,
            lambda model: distribute_module(model, mesh),
            lambda model: fully_shard(model, mesh=mesh),
        ]
        for wrap in wrappers:
            for placement in (R, BATCH, CHANNEL, ROW):
                plain = create_norms()
                assert_matches_eager(wrap(convert_copy(plain, mesh)), plain, mesh, [placement])

        plain = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(3, 3))
        model = syncnorm.convert(distribute_module(copy.deepcopy(plain.double()), mesh))
        assert_matches_eager(model, plain, mesh, [R])

    ranks.run(2, run_rank, timeout=400)


def test_a_convolutional_network_on_batch_shards(ranks):
    x = create_random_tensor(5, 2, 4, 4)

    def run_rank(rank):
        mesh = create_mesh(2)
        layers = nn.Conv2d(2, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU(inplace=True)
        plain = nn.Sequential(*layers, nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2)).double()
        model = distribute_module(syncnorm.convert(copy.deepcopy(plain)), mesh)
        y, expected = model(shard_tensor(x, mesh, [BATCH])), plain(x)
        assert y.placements == (BATCH,)
        assert_close(gather_tensor(y), expected)
        (y * shard_tensor(x, mesh, [BATCH])).sum().backward()
        (expected * x).sum().backward()
        for compute_actual, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            assert_close(gather_tensor(compute_actual.grad), theirs.grad)

    ranks.run(2, run_rank, timeout=400)


def test_a_group_with_ranks_outside_the_mesh(ranks):
    """Ranks hold different batches in one dimension, and DTensors in the other."""

    def run_rank(rank):
        mesh = create_mesh(2, 2)
        half = mesh["outer"].get_local_rank()
        x = shard_tensor(X.split([2, 3])[half], mesh["inner"], [ROW]).requires_grad_()
        layer, exact = syncnorm.SyncBatchNorm(4).double(), X.clone().requires_grad_()
        alone = F.batch_norm(X.split([2, 3])[half], None, None, training=True)
        assert_close(gather_tensor(layer(x)), alone)

        y = syncnorm.convert(layer, mesh["outer"])(x)
        y.backward(shard_tensor(GRAD.split([2, 3])[half], mesh["inner"], [ROW]))
        F.batch_norm(exact, None, None, training=True).backward(GRAD)
        assert_close(gather_tensor(x.grad), exact.grad.split([2, 3])[half])
        with pytest.raises(SyncNormError, match="ranks outside the mesh"):
            syncnorm.convert(layer, torch.distributed.group.WORLD)(x)

    ranks.run(4, run_rank, timeout=400)


def test_a_mesh_is_a_group_everywhere(ranks):
    def run_rank(rank):
        mesh, x = create_mesh(2), X.split([1, 4])[rank]
        mean, var = X.mean((0, 2)), X.var((0, 2))
        for layer in (
            syncnorm.SyncBatchNorm(4, momentum=1.0, process_group=mesh),
            syncnorm.SyncBatchRenorm(4, momentum=1.0, process_group=mesh),
            syncnorm.convert(nn.BatchNorm1d(4, momentum=1.0), mesh),
        ):
            for each in (layer.double(), copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
                each.reset_running_stats()
                each(x)
                assert_close(each.running_var, var)
        for layer, plain in (
            (syncnorm.SyncGroupNorm(2, 4, process_group=mesh), nn.GroupNorm(2, 4)),
            (syncnorm.SyncInstanceNorm(4, process_group=mesh), nn.InstanceNorm1d(4)),
            (syncnorm.convert(nn.GroupNorm(2, 4), sample_group=mesh), nn.GroupNorm(2, 4)),
        ):
            expected = plain.double()(X).split([1, 2], 2)[rank]
            assert_close(layer.double()(X.split([1, 2], 2)[rank]), expected)

        assert_close(functional.var_mean(x, (0, 2), process_group=mesh)[1], mean)
        whitened = functional.whiten(x, (0, 2), correction=0, eps=1e-5, process_group=mesh)
        y = functional.batch_norm(x, None, None, training=True, process_group=mesh)
        assert_close(y, whitened)
        assert_close(y, F.batch_norm(X, None, None, training=True).split([1, 4])[rank])

        values = x.movedim(1, -1).reshape(-1, 4)
        moments, norm = (
            kind(4, process_group=mesh) for kind in (syncnorm.RunningMoments, syncnorm.RunningNorm)
        )
        moments.update(values)
        norm(values)
        assert_close(moments.mean, mean)
        assert_close(norm.moments.mean, mean)

        plain = nn.BatchNorm1d(4).double()
        syncnorm.recalibrate(plain, [x], mesh, progress=False)
        assert_close(plain.running_var, var)
        plain.running_mean.fill_(rank)
        plain.num_batches_tracked.fill_(1)
        syncnorm.merge_running_stats(plain, mesh)
        assert plain.running_mean.tolist() == [0.5] * 4
        assert not syncnorm.check(syncnorm.convert(plain, mesh), process_group=mesh)
        assert len(list(syncnorm.even_batches([x] * (rank + 1), mesh))) == 2

    ranks.run(2, run_rank)
