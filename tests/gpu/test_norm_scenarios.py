"""The other norms and the functions on accelerators, against float64 on the joined data."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import syncnorm
from tests.gpu.scenario import (
    get_local_rows,
    get_rank_and_size,
    mark_essential,
    run_in_one_process,
    run_on_ranks,
    sum_over_ranks,
)
from tests.gpu.test_layer_scenarios import CHANNELS, check_buffers, create_batch, create_layers
from tests.support.oracle import (
    assert_close,
    compute_reference,
    compute_reference_whitening,
    create_random_tensor,
    to_channels_last,
    to_float64_leaf,
)
from tests.support.split import randomize_parameters


def check_split(device, forward, reference, step=0):
    rows, local_rows = get_local_rows(step)
    x, grad = create_batch(rows, step)
    x64, local_x = to_float64_leaf(x), x[local_rows].to(device).requires_grad_()
    y, expected = forward(local_x), reference(x64)
    y.backward(grad[local_rows].to(device))
    expected.backward(grad.double())
    assert_close(y, expected[local_rows])
    assert_close(local_x.grad, x64.grad[local_rows])


@run_on_ranks
@mark_essential
@pytest.mark.parametrize("last", [False, True])
def test_group_and_instance_norm_over_parts_of_the_same_samples(device, last):
    rank, size = get_rank_and_size()
    x, grad = create_random_tensor(2, 2, 4, 3 * size - 1, 3, dtype=torch.float32)
    local_rows = (slice(None), slice(None), slice(3 * rank, 3 * rank + 3))
    for layer, reference_model in (
        (syncnorm.SyncGroupNorm(2, 4), nn.GroupNorm(2, 4)),
        (syncnorm.SyncInstanceNorm(4, affine=True), nn.InstanceNorm2d(4, affine=True)),
    ):
        x64, local_x = (
            to_float64_leaf(x),
            (to_channels_last(x[local_rows]) if last else x[local_rows]).to(device),
        )
        expected = randomize_parameters(reference_model).double()(x64)
        expected.backward(grad.double())
        y = randomize_parameters(layer).to(device)(local_x.requires_grad_())
        y.backward(grad[local_rows].to(device))
        assert_close(y, expected[local_rows])
        assert_close(local_x.grad, x64.grad[local_rows])
        assert_close(sum_over_ranks(layer.weight.grad), reference_model.weight.grad, scale=6)


@run_in_one_process
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_group_and_instance_norm_without_peers(device, dtype):
    x, residual, grad = create_random_tensor(3, 2, 4, 5, 3, dtype=dtype)
    for layer, reference_model in (
        (syncnorm.SyncGroupNorm(2, 4), nn.GroupNorm(2, 4)),
        (syncnorm.SyncInstanceNorm(4), nn.InstanceNorm2d(4)),
    ):
        x64, local_x = to_float64_leaf(x), to_channels_last(x).to(device).requires_grad_()
        expected = randomize_parameters(reference_model).double()(x64) + residual.double()
        expected.backward(grad.double())
        y = randomize_parameters(layer).to(device)(local_x, residual=residual.to(device))
        y.backward(grad.to(device))
        assert (y.dtype, y.stride()) == (dtype, local_x.stride())
        assert_close(y, expected)
        assert_close(local_x.grad, x64.grad)
        for actual, expected_value in zip(
            layer.parameters(), reference_model.parameters(), strict=True
        ):
            assert_close(actual.grad, expected_value.grad, scale=6)


@run_on_ranks
def test_batch_renorm(device):
    layer = syncnorm.SyncBatchRenorm(CHANNELS, device=device)
    reference_layer = syncnorm.SyncBatchRenorm(CHANNELS).double()
    check_split(device, layer, lambda x: compute_reference(reference_layer, x))
    assert_close(layer.running_var, reference_layer.running_var)
    return layer.running_var.tolist()


@run_on_ranks
def test_ghost_batches(device):
    layer = syncnorm.convert(nn.BatchNorm2d(CHANNELS), ghost_batch=1).to(device)
    check_split(device, layer, F.instance_norm, step=1)
    return layer.running_var.tolist()


@run_on_ranks
def test_masked(device):
    layer, rows_and_mine = syncnorm.convert(nn.BatchNorm2d(CHANNELS)).to(device), get_local_rows(0)
    mask = create_batch(rows_and_mine[0], 5)[1][:, 0] > -0.5
    reference_layer = syncnorm.SyncBatchNorm(CHANNELS).double()
    with syncnorm.masked(layer, mask[rows_and_mine[1]].to(device)):
        check_split(device, layer, lambda x: compute_reference(reference_layer, x, mask))


@run_on_ranks
def test_accumulating(device):
    layer, reference_model = create_layers(device, 0.1)
    with syncnorm.accumulating(layer):
        for step in range(2):
            check_split(device, layer, copy.deepcopy(reference_model), step)
    reference_model(
        torch.cat([create_batch(get_local_rows(step)[0], step)[0] for step in range(2)]).double()
    )
    return check_buffers(layer, reference_model)


@run_on_ranks
def test_whiten(device):
    whiten = syncnorm.functional.whiten
    check_split(
        device,
        lambda x: whiten(x, (0, 2)),
        lambda x: compute_reference_whitening(x, (0, 2)),
        step=1,
    )


@run_in_one_process
@pytest.mark.parametrize("tool", ["accumulating", "monitor"])
def test_a_checkpoint_is_recomputed_after_a_tools_block(device, tool):
    model = nn.Sequential(syncnorm.SyncGroupNorm(1, 4), syncnorm.SyncBatchNorm(4), nn.Tanh())
    reference_layer = nn.Sequential(nn.GroupNorm(1, 4), nn.BatchNorm1d(4), nn.Tanh()).double()
    x64 = to_float64_leaf(create_random_tensor(6, 4, 5))
    x = x64.detach().to(device).requires_grad_()
    with getattr(syncnorm, tool)(model.double().to(device)):
        y = checkpoint(model, x, use_reentrant=False)
    y.sin().sum().backward()
    reference_layer(x64).sin().sum().backward()
    assert_close(x.grad, x64.grad)
    check_buffers(model[1], reference_layer[1])
