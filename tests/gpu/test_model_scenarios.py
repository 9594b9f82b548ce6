"""Training whole models on accelerators, against one process in float64."""

import copy
import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import syncnorm
from tests.gpu import workers
from tests.gpu.scenario import (
    gather_as_float64,
    get_local_rows,
    get_rank_and_size,
    mark_essential,
    require_nccl,
    run_in_one_process,
    run_on_ranks,
    sum_over_ranks,
)
from tests.support.oracle import assert_close, create_random_tensor

CHANNELS = 3


def create_models(device, **options):
    """A converted model and its unconverted copy. In float64, so that TF32 hides nothing."""
    reference_model = nn.Sequential(
        nn.Conv2d(CHANNELS, 4, 3, padding=1, bias=False),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.Conv2d(4, CHANNELS, 1, bias=False),
        nn.BatchNorm2d(CHANNELS, momentum=None),
    ).double()
    return syncnorm.convert(copy.deepcopy(reference_model), **options).to(device), reference_model


def create_batch(rows, seed):
    """Input and output gradient."""
    x, grad = create_random_tensor(2, rows, CHANNELS, 4, 3, seed=seed)
    return x * 2 + 1, grad


def check_state(model, reference_model):
    for actual, expected_value in zip(
        model.state_dict().values(), reference_model.state_dict().values(), strict=True
    ):
        assert_close(actual, expected_value, torch.float64)
    return [tensor.tolist() for tensor in model.state_dict().values()]


def check_training(device, forward, model, reference_model, shares):
    for step, (rows, local_rows) in enumerate(shares):
        x, grad = create_batch(rows, step)
        y, expected = forward(x[local_rows].to(device).requires_grad_()), reference_model(x)
        y.backward(grad[local_rows].to(device))
        expected.backward(grad)
        assert_close(y, expected[local_rows])
    for actual, expected_value in zip(
        model.parameters(), reference_model.parameters(), strict=True
    ):
        assert_close(sum_over_ranks(actual.grad), expected_value.grad)
    return check_state(model, reference_model)


@run_on_ranks
@mark_essential
@pytest.mark.parametrize("fuse", [False, True])
def test_ddp(device, fuse):
    model, reference_model = create_models(device, fuse=fuse)
    parallel, size = DistributedDataParallel(model), get_rank_and_size()[1]
    optimizers = [
        torch.optim.SGD(each.parameters(), 0.01, 0.9) for each in (model, reference_model)
    ]
    for step in range(3):
        rows, local_rows = get_local_rows(step)
        x, grad = create_batch(rows, step)
        parallel(x[local_rows].to(device)).backward(grad[local_rows].to(device) * size)
        reference_model(x).backward(grad)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return check_state(model, reference_model)


@run_on_ranks
@pytest.mark.slow
def test_fsdp(device):
    from torch.distributed.fsdp import fully_shard

    require_nccl()
    (model, reference_model), size = create_models(device, fuse=True), get_rank_and_size()[1]
    mesh = dist.init_device_mesh(device.type, (size,))
    for module in (model[1], model):  # the first frees its weight between forward and backward
        fully_shard(module, mesh=mesh)
    for step in range(3):
        rows, local_rows = get_local_rows(step)
        x, grad = create_batch(rows, step)
        model(x[local_rows].to(device)).backward(grad[local_rows].to(device) * size)
        reference_model(x).backward(grad)
    for actual, expected_value in zip(
        model.parameters(), reference_model.parameters(), strict=True
    ):
        assert_close(actual.grad.full_tensor(), expected_value.grad)
    for actual, expected_value in zip(model.buffers(), reference_model.buffers(), strict=True):
        assert_close(actual, expected_value, torch.float64)


@run_on_ranks
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_with_a_scaler_and_overflows(device, dtype):
    """The norm is compared on the 16-bit tensors that it really got."""
    rank = get_rank_and_size()[0]
    # With 1 x 1 kernels, some convolutions give gradients whose strides make DDP warn.
    first, last = nn.Conv2d(CHANNELS, 4, 3, padding=1), nn.Conv2d(4, CHANNELS, 3, padding=1)
    model = syncnorm.convert(nn.Sequential(first, nn.BatchNorm2d(4), last)).to(device)
    norm, reference_model, recorded = model[1], nn.BatchNorm2d(4, dtype=torch.float64), []

    def record_tensors(module, inputs, output):
        recorded[:] = inputs[0], output
        for tensor in recorded:
            tensor.retain_grad()

    norm.register_forward_hook(record_tensors)
    parallel, optimizer = DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0.01)
    scaler = torch.amp.GradScaler(device.type, init_scale=4.0)
    for step, overflow in enumerate([None, "forward", None, "backward", None]):
        x, grad = (each.float() for each in create_batch(2, 10 * step + rank))
        if overflow and rank == 1:
            (x if overflow == "forward" else grad)[0, 0, 0, 0] = math.inf
        before, scale = norm.weight.tolist(), scaler.get_scale()
        with torch.no_grad():
            reference_model.weight.copy_(norm.weight.cpu())
            reference_model.bias.copy_(norm.bias.cpu())
        with torch.autocast(device.type, dtype), warnings.catch_warnings():
            warnings.simplefilter("ignore", syncnorm.SyncNormWarning)
            loss = (
                parallel(x.to(device, memory_format=torch.channels_last)) * grad.to(device)
            ).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        assert recorded[0].dtype == recorded[1].dtype == dtype
        assert (norm.weight.tolist() == before) == bool(overflow) == (scaler.get_scale() < scale)
        if overflow != "forward":
            x64 = gather_as_float64(recorded[0]).requires_grad_()
            expected = reference_model(x64)
            assert_close(gather_as_float64(recorded[1]), expected, dtype)
        if not overflow:
            expected.backward(gather_as_float64(recorded[1].grad))
            assert_close(gather_as_float64(recorded[0].grad), x64.grad, dtype, scale)
    for actual, expected_value in zip(norm.buffers(), reference_model.buffers(), strict=True):
        assert_close(actual, expected_value, torch.float32)
    assert norm.skipped_updates == 1
    return [tensor.tolist() for tensor in model.state_dict().values()]


def check_checkpointing(device, reentrant):
    model, reference_model = create_models(device, fuse=True)

    def forward(x):
        return checkpoint(model, x, use_reentrant=reentrant)

    return check_training(device, forward, model, reference_model, map(get_local_rows, range(3)))


@run_on_ranks
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    return check_checkpointing(device, reentrant)


@run_in_one_process
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_without_peers(device, reentrant):
    check_checkpointing(device, reentrant)


@run_in_one_process
def test_data_parallel_over_all_devices(device):
    model, reference_model = create_models(device)
    devices = [workers.get_device(index) for index in range(workers.get_world_size())]
    shares = [(rows, slice(None)) for rows in (2 * len(devices) + 1, len(devices))]
    # PyTorch 2.11 warns of any parameter whose gradient comes from another device.
    warnings.filterwarnings("ignore", "The AccumulateGrad node's stream")
    check_training(device, syncnorm.DataParallel(model, devices), model, reference_model, shares)
