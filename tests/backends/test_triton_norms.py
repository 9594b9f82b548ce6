"""The prepared norms of the Triton backend on emulated ranks, against float64."""

import copy
from unittest import mock

import pytest
import torch
from torch.nn import functional as F

import syncnorm
from tests import emulator
from tests.backends.test_self_test import KERNEL_NAMES, create_case, run_step
from tests.support.norms import NormCase, create_norm_case
from tests.support.oracle import (
    assert_close,
    create_random_tensor,
    to_channels_last,
    to_float64_leaf,
)

slow = pytest.mark.slow


def check_on_ranks(device_ranks, create, rank_count=2, **options):
    """Return the names of rank 0's Triton launches in a step that follows the self-test."""

    def run_rank(rank, device):
        create().run(rank, device=device)
        with emulator.count_calls() as counts:
            result = create().run(rank, device=device)
        return result, [name for name in counts.launches.elements() if name in KERNEL_NAMES]

    results, names = zip(*device_ranks.run(rank_count, run_rank, **options), strict=True)
    create().verify(results)
    return names[0]


@pytest.mark.parametrize("reverse", ["0", "1"])
@pytest.mark.parametrize("is_fused", [False, pytest.param(True, marks=slow)])
@pytest.mark.parametrize("name", ["group", "instance", "renorm"])
def test_other_norms(device_ranks, name, is_fused, reverse):
    def create():
        case = create_norm_case(name, (5, 7), torch.float32, is_fused, layout=to_channels_last)
        case.residual = to_channels_last(case.residual) if is_fused else None
        return case

    assert check_on_ranks(device_ranks, create, env={"EMU_REVERSE": reverse}) == KERNEL_NAMES


@slow
@pytest.mark.parametrize("sizes", [(12, 0), (5, 7)])
@pytest.mark.parametrize("name", ["group", "renorm"])
def test_contiguous_float64_with_an_empty_rank(device_ranks, name, sizes):
    names = check_on_ranks(device_ranks, lambda: create_norm_case(name, sizes, fused=True))
    assert names == KERNEL_NAMES


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_batch_norm(device_ranks, backend):
    assert check_on_ranks(device_ranks, create_case, backend=backend) == KERNEL_NAMES


@pytest.mark.parametrize("name", ["group", "renorm"])
def test_a_second_derivative_uses_the_exported_state(device_ranks, name):
    def create():
        return create_norm_case(name, (5, 7), torch.float32, order=2, layout=to_channels_last)

    assert check_on_ranks(device_ranks, create)[:2] == KERNEL_NAMES[:2]


@slow
@pytest.mark.parametrize("rank_count", [5, 70])
def test_ranks_with_different_tiles_update_the_buffers_to_the_same_bits(device_ranks, rank_count):
    def run_rank(rank, device):
        from syncnorm.backends.interface import NormConfig, Running
        from syncnorm.backends.operands import Operands
        from syncnorm.backends.selection import get_backend

        messages = create_random_tensor(rank_count, 3 + 2 * 40).abs().to(device)
        messages[:, :2], messages[:, 2] = 0, torch.arange(rank_count, device=device) + 2
        config, buffers = NormConfig(1e-5, message_count=rank_count), []
        for shape in (0, 40), (2, 40, 49), (1, 40, 1024):
            tensors = torch.ones(shape, device=device), None, None, None, None
            running = Running(*torch.ones(2, 40, dtype=torch.float64, device=device), None, 1.0)
            norm = get_backend(device, torch.float32).prepare(Operands(*tensors), running, config)
            norm.apply(tensors, messages, running, True, None, False)
            buffers.append([running.mean.tolist(), running.var.tolist()])
        assert buffers[0] == buffers[1] == buffers[2] != [[1.0] * 40] * 2

    device_ranks.run(1, run_rank, backend=None)


def test_unaligned_input_and_gradient_after_aligned_ones(device_ranks):
    def run_rank(rank, device):
        layer, x = create_case().layer.to(device), create_case().x.to(device)
        results = []
        for offset in (0, 1):
            shifted = x.new_empty(x.numel() + offset)[offset:].view_as(x).copy_(x)
            results.append(run_step(layer, shifted.requires_grad_()))
        assert torch.equal(*results)

    device_ranks.run(1, run_rank, backend=None)


def test_a_backward_at_another_layer_gives_nan_and_is_counted(device_ranks):
    def run_rank(rank, device):
        layers = torch.nn.ModuleList(create_case().layer for _ in range(2))
        layers = syncnorm.convert(layers).to(device)
        x = create_case().x.to(device).requires_grad_()
        outputs = [layer(x) for layer in layers]
        assert torch.autograd.grad(outputs[rank], x, x.detach())[0].isnan().all()
        with pytest.raises(syncnorm.SyncNormError, match="different layer"):
            for _ in range(10):
                with syncnorm.local(layers):
                    layers[rank](x)

    device_ranks.run(2, run_rank, env={"SYNCNORM_COMPARE": "off"})


def test_eval_mode_is_one_launch_and_keeps_its_statistics_for_backward(device_ranks):
    def run_rank(rank, device):
        layer = create_case().layer.to(device).eval()
        x = create_case().x.to(device).requires_grad_()
        layer(x)
        with emulator.count_calls() as counts:
            y = layer(x)
        x64, layer64 = to_float64_leaf(x), copy.deepcopy(layer).cpu().double()
        layer.train()(x)
        buffers = layer64.running_mean, layer64.running_var
        y64 = F.batch_norm(x64, *buffers, layer64.weight, layer64.bias).relu()
        grad = create_random_tensor(*x.shape, seed=1)
        actual = y, *torch.autograd.grad(y, [x, *layer.parameters()], grad.float().to(device))
        expected = y64, *torch.autograd.grad(y64, [x64, *layer64.parameters()], grad)
        assert counts.launches == {"normalize": 1}
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair)

    device_ranks.run(1, run_rank, backend=None)


@pytest.mark.parametrize("backend_name", ["aten", "triton"])
def test_a_capture_on_a_new_stream_launches_no_more_than_an_eager_step(device_ranks, backend_name):
    def run_rank(rank, device):
        layer, x = create_case().layer.to(device), create_case().x.to(device).requires_grad_()
        run_step(layer, x)
        with emulator.count_calls() as eager:
            run_step(layer, x)
        with torch.cuda.graph(torch.cuda.CUDAGraph()), emulator.count_calls() as captured:
            run_step(layer, x)
        assert captured.launches == eager.launches

    device_ranks.run(1, run_rank, backend=None, env={"SYNCNORM_KERNELS": backend_name})


def test_streams_and_captured_launches_share_no_semaphore(device_ranks):
    def run_rank(rank, device):
        from syncnorm.backends.triton import workspace

        buffers, size = workspace.Workspace(device), workspace.SEMAPHORES_PER_STREAM
        addresses = [buffers.reserve_buffers(size, 0, stream)[0] for stream in (0, 1, 2, 1)]
        assert (
            addresses.pop() == addresses[1] and addresses[0] == buffers.get_default_buffers(1, 1)[0]
        )
        assert buffers.get_default_buffers(size + 1, 1) is None
        with mock.patch("torch.cuda.is_current_stream_capturing", return_value=True):
            while isinstance(semaphores := buffers.reserve_buffers(size, 0, 1)[0], int):
                addresses.append(semaphores)
        assert semaphores.tolist() == [0] * size  # the pool is exhausted
        start = buffers.semaphores.data_ptr()
        assert addresses == list(range(start, start + buffers.semaphores.nbytes, 4 * size))

    device_ranks.run(1, run_rank, backend=None)


@slow
@pytest.mark.parametrize("backend_name", ["aten", "triton"])
def test_a_16_bit_output_that_goes_into_cat_gets_sums_in_float32(device_ranks, backend_name):
    """The gradient is then a contiguous slice, whose sums exceed what float16 can hold."""

    def create():
        x = create_random_tensor(4, 8, 24, 24, dtype=torch.float16)
        case = NormCase(syncnorm.SyncBatchNorm(8), x, 0, (2, 2), layout=to_channels_last)
        case.weights = (case.weights + 100).half()
        return case

    def concatenate_output(layer):
        return lambda x, *_: torch.cat([layer(x), x.detach().contiguous()], 1)[:, :8]

    def run_rank(rank, device):
        return create().run(rank, wrap=concatenate_output, device=device)

    results = device_ranks.run(2, run_rank, env={"SYNCNORM_KERNELS": backend_name})
    create().verify(results)
    expected = create().weights.double().sum((0, 2, 3))
    assert_close(sum(result[1]["bias"] for result in results), expected)
