"""Bad input and bad values: a clear error or a skipped update, and never spoiled buffers."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import syncnorm
from tests.support.nets import assert_same_state, create_small_cnn
from tests.support.oracle import assert_close, create_random_tensor

X = torch.ones(2, 3, 4, 4)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ([torch.ones(2, 5, 4, 4)], ValueError, r"3 channels.*\(2, 5, 4, 4\)"),
        ([torch.ones(2, 4, 4, 3)], ValueError, "movedim"),
        ([torch.ones(3)], ValueError, r"\(N, C, ...\)"),
        ([torch.ones(2, 3, 4)], ValueError, "expected 4D"),
        ([X.long()], TypeError, "torch.int64"),
        ([X.cfloat()], TypeError, "complex"),
        ([X.to_sparse()], TypeError, "dense"),
        ([X.numpy()], TypeError, "ndarray"),
        ([X.to("meta")], ValueError, "is on meta"),
        ([torch.ones(1, 3, 1, 1)], ValueError, "more than 1 value"),
        ([X, X[:, 0] + 2], ValueError, "boolean"),
        ([X, X[:, 0].tolist()], TypeError, "boolean"),
        ([X, X > 0], ValueError, r"mask of shape \(2, 3, 4, 4\)"),
        ([X, (X[:, 0] > 0).to("meta")], ValueError, "mask is on meta"),
        ([X, X[:, 0].flatten().cumsum(0).view(2, 4, 4) == 1], ValueError, "more than 1 value"),
        ([X, None, X[:, :2]], ValueError, "residual of shape"),
        ([X, None, 1.0], TypeError, "residual"),
    ],
)
def test_bad_input(arguments, error, words):
    model = syncnorm.convert(nn.ModuleDict({"norm": nn.BatchNorm2d(3)}))
    with pytest.raises(error, match=f"On rank 0, batch norm 'norm': .*{words}"):
        model["norm"](*arguments)
    assert_same_state(model["norm"], nn.BatchNorm2d(3))


@pytest.mark.parametrize("name", ["bias", "running_var"])
def test_a_tensor_of_the_wrong_size_never_reaches_a_kernel(name):
    layer = syncnorm.SyncBatchNorm(3)
    getattr(layer, name).data = torch.ones(2)
    with pytest.raises(ValueError, match=r"has shape \(2,\)"):
        layer(X)


def test_the_width_is_checked_when_there_are_no_tensors():
    with pytest.raises(ValueError, match="expected 2 channels"):
        syncnorm.SyncBatchNorm(2, affine=False, track_running_stats=False)(X)


def test_one_value_over_all_ranks(ranks, route):
    def run_rank(rank):
        layer = syncnorm.SyncBatchNorm(8)
        with pytest.raises(ValueError, match=f"rank {rank}.*more than 1 value per channel"):
            layer(torch.ones(1 - rank, 8))
        assert_same_state(layer, nn.BatchNorm1d(8))
        return layer(torch.full((1, 8), float(rank))).mean().item()  # the ranks are still in step

    assert ranks.run(2, run_rank, env=route) == pytest.approx([-1, 1], abs=1e-4)


@pytest.mark.parametrize("own_forward", [False, True])
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_one_overflow_does_not_corrupt_the_statistics(ranks, route, bad, own_forward):
    steps = [create_random_tensor(4, 3, 6, 6, seed=step) for step in range(5)]
    steps[2][3, 0, 0, 0] = bad

    def run_rank(rank):
        model = syncnorm.convert(create_small_cnn(own_forward, momentum=None), fuse=True)
        finite = [bool(model(x.chunk(2)[rank]).isfinite().all()) for x in steps]
        return model, finite, model[1].skipped_updates

    whole = create_small_cnn(own_forward, momentum=None)
    for step in (0, 1, 3, 4):
        whole(steps[step])
    for model, finite, skipped in ranks.run(2, run_rank, env=route):
        assert finite == [True, True, False, True, True] and skipped == 1
        assert_same_state(model, whole)


@pytest.mark.parametrize("own_forward", [False, True])
def test_single_rank_inside_local(ranks, route, own_forward):
    x = create_random_tensor(4, 3, 6, 6)

    def run_rank(rank):
        model = DistributedDataParallel(syncnorm.convert(create_small_cnn(own_forward)))
        for _ in range(2):
            model(x.chunk(2)[rank]).sum().backward()
            if rank == 0:
                before = copy.deepcopy(model.module)
                with syncnorm.local(model):
                    with syncnorm.local(model):
                        model(x).sum().backward()
                    assert_close(model(x), create_small_cnn(own_forward)(x))
                assert_same_state(model.module, before)
        return model.module

    whole = create_small_cnn(own_forward)
    whole(x), whole(x)
    for model in ranks.run(2, run_rank, env=route, timeout=60):
        assert_same_state(model, whole)


def test_eval_without_running_statistics_runs_no_collective(ranks):
    x = create_random_tensor(4, 3, 6, 6)

    def run_rank(rank):
        model = syncnorm.convert(create_small_cnn(track_running_stats=False)).eval()
        return None if rank else model(x).detach()

    y, _ = ranks.run(2, run_rank, env={"SYNCNORM_TIMEOUT": "5"})
    assert_close(y, create_small_cnn(track_running_stats=False)(x))


def test_local_ends_on_an_exception():
    layer = syncnorm.SyncBatchNorm(3)
    with pytest.raises(KeyError), syncnorm.local(layer):
        raise KeyError
    layer(X)
    assert layer.num_batches_tracked == 1


@pytest.mark.parametrize(("group", "error"), [("world", TypeError), (-100, ValueError)])
def test_a_non_group_is_rejected(group, error):
    with pytest.raises(error, match="group"):
        syncnorm.SyncBatchNorm(3, process_group=group)
