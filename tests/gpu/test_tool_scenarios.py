"""The whole-model tools and running moments, on a group whose only backend is the accelerator's."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import syncnorm
from tests.gpu.scenario import get_local_rows, get_rank_and_size, run_on_ranks
from tests.gpu.test_model_scenarios import check_state, check_training, create_batch, create_models
from tests.support.oracle import assert_close, create_random_tensor


@run_on_ranks
def test_running_moments(device):
    moments, norm = syncnorm.RunningMoments(3).to(device), syncnorm.RunningNorm(3).to(device)
    recorded = []
    for step in range(3):
        rows, local_rows = get_local_rows(step)
        recorded.append((create_random_tensor(rows, 3, seed=step) + 100).float())
        moments.update(recorded[-1][local_rows].to(device), sync=False)
        y = norm(recorded[-1][local_rows].to(device))
    syncnorm.sync_moments(moments)
    var, mean = torch.var_mean(torch.cat(recorded).double(), 0, correction=0)
    assert moments.count == sum(map(len, recorded)) and y.device == device
    assert_close(moments.mean, mean, torch.float32)
    assert_close(moments.var, var, torch.float32)
    assert_close(y, ((recorded[-1] - mean) / var.sqrt())[local_rows])
    return moments.mean.tolist(), moments.var.tolist()


@run_on_ranks
def test_recalibrate(device):
    model, reference_model = create_models(device)
    rows, local_rows = get_local_rows(0)
    x = create_batch(rows, 0)[0]
    syncnorm.recalibrate(model, [x[local_rows].to(device)], progress=False)
    values = reference_model[0](x)
    assert_close(model[1].running_mean, values.mean((0, 2, 3)))
    assert_close(model[1].running_var, values.var((0, 2, 3)))
    return model[1].running_var.tolist()


@run_on_ranks
def test_merge_running_stats(device):
    rank, size = get_rank_and_size()
    layer = nn.BatchNorm1d(2, device=device)
    layer.running_mean.fill_(rank)
    layer.num_batches_tracked.fill_(1 + rank)
    syncnorm.merge_running_stats(layer)
    assert_close(layer.running_mean, torch.full((2,), (size - 1) / 2))
    assert_close(layer.running_var, torch.full((2,), 1 + (size**2 - 1) / 12))
    assert layer.num_batches_tracked == size


@run_on_ranks
def test_check(device):
    model, _ = create_models(device)
    assert not syncnorm.check(model)
    model[1].running_mean += get_rank_and_size()[0]
    assert syncnorm.check(model)


@run_on_ranks
def test_summary_verify_and_monitor(device):
    model, reference_model = create_models(device)
    assert [layer.path for layer in syncnorm.summary(model)] == ["1", "4"]
    assert syncnorm.verify(model, create_batch(4, 0)[0].to(device))
    with syncnorm.monitor(model, every=1) as monitor:
        state = check_training(device, model, model, reference_model, [get_local_rows(0)])
    assert monitor.metrics()["syncnorm/gap/1"] > 0
    return state


@run_on_ranks
def test_freeze_local_and_revert(device):
    model, reference_model = create_models(device, fuse=True)
    x = create_batch(3, get_rank_and_size()[0])[0]
    with syncnorm.local(model):
        assert_close(model(x.to(device)), copy.deepcopy(reference_model)(x))
    assert_close(syncnorm.freeze(model)(x.to(device)), copy.deepcopy(reference_model).eval()(x))
    check_training(device, syncnorm.unfreeze(model), model, reference_model, [get_local_rows(0)])
    assert_close(syncnorm.revert(model).eval()(x.to(device)), reference_model.eval()(x))
    return check_state(model, reference_model)


@run_on_ranks
@pytest.mark.parametrize("repeat", [False, True])
def test_even_batches(device, repeat):
    rank, size = get_rank_and_size()
    model, reference_model = create_models(device)
    loader = [create_batch(2, 10 * step + rank)[0].to(device) for step in range(1 + (rank > 0))]
    for x in syncnorm.even_batches(loader, repeat=repeat):
        model(x).square().sum().backward()
    for step in range(2):
        reference_model(
            torch.cat([create_batch(2, 10 * step + peer)[0] for peer in range(step, size)])
        )
    return check_state(model, reference_model)


@run_on_ranks
def test_subgroups(device):
    size = dist.get_world_size()
    model, reference_model = create_models(device, process_group=syncnorm.subgroups(size))
    check_training(device, model, model, reference_model, [get_local_rows(0)])
    model, reference_model = create_models(device, process_group=syncnorm.subgroups(1))
    x = create_batch(3, get_rank_and_size()[0])[0]
    assert_close(model(x.to(device)), reference_model(x))
