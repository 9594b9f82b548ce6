"""Statistics that one rank loads under DDP reach the others, as in plain PyTorch."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel as DDP

import syncnorm
from syncnorm.transports.lookup import get_transport
from tests import emulator
from tests.support.oracle import assert_close, create_random_tensor

X = create_random_tensor(3, 8, 3) * 2 + 5
LAYERS = {
    "training": lambda: syncnorm.SyncBatchNorm(3),
    "frozen": lambda: syncnorm.freeze(syncnorm.SyncBatchNorm(3)),
    "renorm": lambda: syncnorm.SyncBatchRenorm(3),
    "running moments": lambda: syncnorm.RunningNorm(3),
}


def create_model(name):
    torch.manual_seed(0)
    return nn.Sequential(LAYERS[name](), nn.Linear(3, 2)).double()


def run_step(model, x):
    y = model(x)
    y.square().sum().backward()
    return y.detach()


def create_checkpoint(name):
    model = syncnorm.unfreeze(create_model(name))
    model(X[0] * 3)
    return model.state_dict()


def load_state(model, state):
    model.load_state_dict(state)


def copy_state(model, state):
    for name, buffer in model.named_buffers():
        buffer.copy_(state[name])


@pytest.mark.parametrize(
    ("name", "load"),
    [*((name, load_state) for name in LAYERS), ("training", copy_state), ("frozen", copy_state)],
)
def test_statistics_loaded_on_rank_0_reach_all_ranks(ranks, name, load):
    checkpoint = create_checkpoint(name)

    def train_and_load(rank):
        ddp = DDP(model := create_model(name))
        run_step(ddp, X[0].chunk(2)[rank])
        with mock.patch.object(dist, "broadcast", wraps=dist.broadcast) as broadcast:
            run_step(ddp, X[1].chunk(2)[rank])
            assert not broadcast.called and not ddp.modules_buffers
            if rank == 0:
                load(model, checkpoint)
            y = run_step(ddp, X[2].chunk(2)[rank])
            state, call_count = (
                {k: v.clone() for k, v in model.state_dict().items()},
                broadcast.call_count,
            )
            run_step(ddp, X[1].chunk(2)[rank])
            assert broadcast.call_count == call_count > 0
        return y, state

    outputs, states = zip(*ranks.run(2, train_and_load, group_timeout=30), strict=True)
    expected = create_model(name)
    expected.load_state_dict(checkpoint)
    assert_close(torch.cat(outputs), expected(X[2]))
    for state in states:
        torch.testing.assert_close(state, expected.state_dict())


@pytest.mark.parametrize("has_unused_layer", [False, True])
def test_join_with_accumulation_and_layers_that_exchange_nothing(ranks, has_unused_layer):
    def train_unevenly(rank):
        model = create_model("frozen")
        if has_unused_layer:
            model[0] = nn.Identity()
            model[1].unused = syncnorm.SyncBatchNorm(3, affine=False)
        ddp = DDP(model)
        with ddp.join():
            for _ in range(1 + 2 * rank):
                with ddp.no_sync():
                    run_step(ddp, X[0])
                run_step(ddp, X[1])
        return model[1].weight.grad is not None

    assert ranks.run(2, train_unevenly, group_timeout=20) == [True, True]


def test_statistics_may_be_unfrozen_under_ddp_while_parameters_stay_fixed(ranks):
    def unfreeze_statistics(rank):
        ddp = DDP(model := create_model("frozen"))
        run_step(ddp, X[0])
        syncnorm.unfreeze(model)[0].requires_grad_(False)
        run_step(ddp, X[1].chunk(2)[rank])
        return model[0].running_mean

    for mean in ranks.run(2, unfreeze_statistics):
        assert_close(mean, 0.1 * X[1].mean(0))


def test_ordinary_step_exchanges_only_for_its_layer(ranks):
    def count_exchanges(rank):
        ddp = DDP(create_model("training"))
        run_step(ddp, X[rank])
        transport = get_transport(None, torch.device("cpu"))
        before = transport.sequence_number
        ddp(X[rank])
        return transport.sequence_number - before

    assert ranks.run(2, count_exchanges) == [1, 1]


def test_ordinary_gpu_step_has_no_extra_collective_or_host_wait(device_ranks):
    def train_and_load(rank, device):
        model, x = create_model("training").float().to(device), X[rank].float().to(device)
        ddp = DDP(model)
        for _ in range(11):  # DDP times its first ten steps, and waits for the device to do so
            run_step(ddp, x)
        counts, host = [], get_transport(None, torch.device("cpu"))
        sequence_number = host.sequence_number
        for module in (model, ddp):
            with emulator.count_calls() as forward_counts:
                y = module(x)
            counts.append((forward_counts.collectives, forward_counts.host_waits.total()))
        assert host.sequence_number == sequence_number
        y.sum().backward()
        if rank == 0:
            model.load_state_dict(create_model("training").state_dict())
        run_step(ddp, x)
        return counts, model[0].num_batches_tracked.item()

    assert device_ranks.run(2, train_and_load) == [([(1, 0), (1, 0)], 1)] * 2


class ShardedNorm(nn.Module):
    """It normalizes its input as a DTensor that is sharded by batch."""

    def __init__(self, mesh):
        super().__init__()
        self.norm, self.scale = syncnorm.SyncBatchNorm(3, affine=False), nn.Parameter(torch.ones(3))
        self.mesh = mesh

    def forward(self, x):
        return self.norm(DTensor.from_local(x, self.mesh, [Shard(0)])).to_local() * self.scale


def test_dtensor_pools_over_its_mesh_and_the_ddp_group(ranks):
    def normalize_shard(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))
        x = X[0].chunk(4)[rank]
        with pytest.raises(syncnorm.SyncNormError, match="or DDP's, has ranks outside the mesh"):
            DDP(ShardedNorm(mesh["model"]).double())(x)
        ddp = DDP(ShardedNorm(mesh["model"]).double(), process_group=mesh["data"].get_group())
        return run_step(ddp, x)

    expected = nn.BatchNorm1d(3).double()(X[0])
    assert_close(torch.cat(ranks.run(4, normalize_shard, group_timeout=60)), expected)
