"""What each rank runs under real Horovod: `python -m tests.horovod.scenarios NAME`."""

import os
import pickle
import sys
import time
import warnings
from unittest import mock

import horovod.torch as hvd
import pytest
import torch
import torch.distributed as dist
from torch import nn

import syncnorm
from syncnorm import SyncBatchNorm, SyncNormError
from syncnorm.transports.lookup import get_transport
from tests.support.networks import (
    assert_identical,
    clone_state,
    create_images,
    create_network,
    join_batches,
)
from tests.support.oracle import DTYPES, assert_close, create_random_tensor

CPU = torch.device("cpu")


def compare_with_whole(layer, sizes, place, dtype=torch.float64):
    own = slice(sum(sizes[:place]), sum(sizes[: place + 1]))
    x, grad = (create_random_tensor(sum(sizes), 3, 2, seed=seed, dtype=dtype) for seed in (0, 1))
    whole, all_x = nn.BatchNorm1d(3).double(), x.double().clone().requires_grad_()
    expected = whole(all_x)
    expected.backward(grad.double())
    own_x = x[own].clone().requires_grad_()
    y = layer(own_x)
    y.backward(grad[own])
    assert_close(y, expected[own])
    assert_close(own_x.grad, all_x.grad[own])
    assert_close(layer.running_var, whole.running_var)


def split_equals_whole(rank):
    assert "Horovod" in get_transport(None, CPU).describe()
    for dtype in DTYPES:
        for sizes in ([2, 5], [0, 4]):
            layer = SyncBatchNorm(3, dtype=torch.promote_types(dtype, torch.float32))
            with mock.patch.object(hvd, "allgather_async", wraps=hvd.allgather_async) as gathers:
                compare_with_whole(layer, sizes, rank, dtype)
            assert gathers.call_count == 2, "one collective each way"
            assert_identical(*hvd.allgather(layer.running_var[None]))
    with torch.inference_mode():
        assert SyncBatchNorm(1, eps=0)(torch.tensor([[2.0 * rank]])).item() == 2 * rank - 1


def training_equals_one_process(rank):
    def train(model, optimizer, steps):
        for x, weight in steps:
            optimizer.zero_grad()
            (model(x).sin().sum() * weight).backward()
            optimizer.step()
        return clone_state(model)

    loaders = [create_images(0, [4, 2, 3]), create_images(1, [3, 3, 5, 4, 2])]
    model, whole = syncnorm.convert(create_network()), create_network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    state = train(model, optimizer, syncnorm.even_batches(loaders[rank]).weighted())
    steps = [(x, 1 / len(x)) for x in join_batches(loaders)]
    expected = train(whole, torch.optim.SGD(whole.parameters(), lr=0.05), steps)
    torch.testing.assert_close(state, expected, rtol=1e-9, atol=1e-9)


def running_moments_and_tools(rank):
    moments = syncnorm.RunningMoments()
    moments.update([[0.0] * 2, [4.0] * 6][rank])
    assert (moments.count, moments.mean.item(), moments.var.item()) == (8, 3, 3)

    layer = nn.BatchNorm1d(1)
    layer.running_mean.fill_(10 * rank - 5)
    assert [f.code for f in syncnorm.check(layer)] == ["plain-batch-norm", "statistics-differ"]
    assert syncnorm.merge_running_stats(layer).running_var.item() == 26
    syncnorm.recalibrate(layer, [torch.tensor([[1.0], [3.0]])] * rank, progress=False)
    assert (layer.running_mean.item(), layer.running_var.item()) == (2, 2)
    with pytest.raises(SyncNormError, match="process_sets='dynamic'"):
        syncnorm.subgroups(1)


def desynchronized(rank):
    for width in (3, 7):
        model = syncnorm.convert(nn.ModuleDict({"a": SyncBatchNorm(3), "b": SyncBatchNorm(width)}))
        for layer in model.values():  # so that Horovod has cached its responses
            layer(torch.randn(4, layer.num_features))
        before, layer = clone_state(model), model["ab"[rank]]
        with pytest.raises(SyncNormError, match=r"(?s)rank 0: batch norm 'a'.*1: batch norm 'b'"):
            layer(torch.randn(4, layer.num_features))
        assert_identical(clone_state(model), before)
    y = model["a"](torch.randn(4, 3))
    with pytest.raises(SyncNormError, match=r"(?s)rank 0: .*backward.*rank 1: .*forward"):
        model["a"](y) if rank else y.sum().backward()
    compare_with_whole(SyncBatchNorm(3).double(), [2, 3], rank)


def process_sets(rank):
    os.environ["SYNCNORM_TIMEOUT"] = "60"
    pair = syncnorm.subgroups(2)
    assert pair.ranks == [[0, 1], [2, 3]][rank // 2]
    assert syncnorm.subgroups(2).process_set_id == pair.process_set_id
    assert syncnorm.subgroups("host").ranks == [0, 1, 2, 3]
    layer = SyncBatchNorm(3, process_group=pair).double()
    for each in (pickle.loads(pickle.dumps(layer)), layer):
        compare_with_whole(each, [2, 3 + rank // 2], rank % 2)

    ends = SyncBatchNorm(3, process_group=hvd.add_process_set([0, 3])).double()
    if rank in (0, 3):
        compare_with_whole(ends, [1, 3], rank // 3)
    else:
        with pytest.raises(SyncNormError, match="holds ranks 0, 3 and not this rank"):
            ends(torch.randn(4, 3))
    stored = pickle.loads(pickle.dumps(ends))
    hvd.remove_process_set(ends.process_group)
    with pytest.raises(SyncNormError, match="not registered"):
        ends(torch.randn(4, 3))
    with pytest.raises(SyncNormError, match="no such process set"):
        stored(torch.randn(4, 3))


def absent_peer(rank):
    marker = os.path.join(os.environ["SCRATCH"], "gave up")
    if rank == 0:
        os.environ["SYNCNORM_TIMEOUT"] = "1"
        layer = SyncBatchNorm(3)
        with pytest.raises(SyncNormError, match=r"batch norm.*timed out.*waiting for rank 1"):
            layer(torch.randn(4, 3))
        assert layer.num_batches_tracked == 0
        open(marker, "w").close()
    while not os.path.exists(marker):
        time.sleep(0.05)
    hvd.shutdown()
    hvd.init()
    os.environ["SYNCNORM_TIMEOUT"] = "60"
    compare_with_whole(SyncBatchNorm(3).double(), [2, 3], rank)


def dead_peer(rank):
    layer = SyncBatchNorm(3)
    layer(torch.randn(4, 3))
    hvd.barrier()
    if rank == 1:
        time.sleep(0.5)
        os._exit(0)
    before = clone_state(layer)
    with pytest.raises(SyncNormError, match=r"batch norm.* lost rank 1") as caught:
        layer(torch.randn(4, 3))
    assert isinstance(caught.value, hvd.HorovodInternalError)
    assert_identical(clone_state(layer), before)


def a_torch_group_comes_first(rank):
    store = dist.FileStore(os.path.join(os.environ["SCRATCH"], "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    compare_with_whole(SyncBatchNorm(3).double(), [2, 3], rank)
    assert "shared memory" in get_transport(None, CPU).describe()
    dist.barrier()
    dist.destroy_process_group()
    assert "Horovod" in get_transport(None, CPU).describe()


def one_rank_is_plain(rank):
    assert get_transport(None, CPU) is None
    compare_with_whole(SyncBatchNorm(3).double(), [4], 0)


if __name__ == "__main__":
    torch.set_num_threads(1)
    assert get_transport(None, CPU) is None, "Horovod is imported, but not initialized"
    scenario = globals()[sys.argv[1]]
    hvd.init(**{"process_sets": "dynamic"} if scenario is process_sets else {})
    warnings.simplefilter("error")
    scenario(hvd.rank())
    if scenario is not dead_peer:
        hvd.barrier()  # the first rank to exit shuts Horovod down for all
