"""The kernel contract on the last GPU, which with several is not the current one."""

import contextlib

import pytest
import torch

import syncnorm
from syncnorm import messages
from syncnorm.backends.operands import Operands
from tests import emulator
from tests.backends import on_device
from tests.backends.contract import BackendContract, layouts
from tests.backends.cuda_contract import run_all_steps
from tests.gpu import workers
from tests.support.norms import NormCase
from tests.support.oracle import assert_close, create_random_tensor


class OnLastDevice:
    @pytest.fixture(autouse=True)
    def choose_device(self):
        self.device = workers.get_device(-1)
        with emulator.use_exact_allocations() if emulator.is_active() else contextlib.nullcontext():
            yield


class AtScale(OnLastDevice):
    """Sizes at which many blocks run at once. The emulator gets smaller ones."""

    @layouts
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    @pytest.mark.parametrize("shape", [(8, 3, 224, 224), (8, 64, 56, 56), (4, 2048, 7, 7)])
    def test_real_layers(self, shape, dtype, layout):
        if emulator.is_active():
            shape = [min(size, 8) for size in shape]
        x = layout(create_random_tensor(*shape, dtype=dtype))
        self.check_passes(x, residual=x, mask=x[:, 0] > -1, activation="silu")
        self.check_passes(x)
        operands = Operands(self.to_device(x))
        first, *others = (
            run_all_steps(self.load_backend(dtype), operands, operands.x) for _ in range(3)
        )
        for other in others:
            torch.testing.assert_close(other, first, rtol=0, atol=0)

    @pytest.mark.parametrize("last", [False, True])
    def test_offsets_beyond_32_bits(self, last):
        if (
            emulator.is_active()
            or torch.cuda.get_device_properties(self.device).total_memory < 2**35
        ):
            pytest.skip("needs a real GPU with 32 GiB of memory")
        copies = 2**13 + 1
        image = create_random_tensor(1, 64, 64, 64, dtype=torch.bfloat16)
        layout = torch.channels_last if last else torch.contiguous_format
        x = self.to_device(image).expand(copies, -1, -1, -1).contiguous(memory_format=layout)
        x[-1] += 64  # lies past 2**31, and shows in the mean
        forward, statistics, y, *_ = run_all_steps(self.load_backend(x.dtype), Operands(x), x)
        first, final = x[0].double(), x[-1].double()
        expected = (first * (copies - 1) + final).mean((1, 2)) / copies
        assert_close(messages.split_values(forward)[0], expected, x.dtype, scale=0.1)
        mean, invstd = (half[:, None, None] for half in messages.split_values(statistics))
        assert_close(y[-1], (final - mean) * invstd)


class TestReference(OnLastDevice, BackendContract):
    name = "reference"


class TestAten(AtScale, on_device.TestAten):
    pass


class TestTriton(AtScale, on_device.TestTriton):
    @layouts
    @pytest.mark.parametrize("norm", ["batch", "group", "instance", "renorm"])
    def test_layers_of_real_size(self, norm, layout):
        shape = (2, 64, 8, 8) if emulator.is_active() else (4, 64, 112, 112)
        x = create_random_tensor(*shape, dtype=torch.float32) + 100
        self.check_layer(NormCase(create_layer(norm, 64), x, 0, shape[:1], layout=layout))

    @layouts
    @pytest.mark.parametrize("is_captured", [False, True])
    @pytest.mark.parametrize("norm", ["batch", "group", "renorm"])
    def test_concurrent_steps_repeat_bit_for_bit(self, norm, is_captured, layout):
        """Three streams each alternate between two inputs, so a stale partial result shows."""
        if emulator.is_active():
            pytest.skip("the emulator runs blocks and streams in turn")
        with torch.cuda.device(self.device):
            steps = [create_checked_step(norm, layout, seed) for seed in range(6)]
            runs = [capture_graph(step).replay if is_captured else step for step, _ in steps]
            streams = [torch.cuda.default_stream(), torch.cuda.Stream(), torch.cuda.Stream()]
            torch.cuda.synchronize()
            for index, run in enumerate(runs * (1000 if is_captured else 100)):
                with torch.cuda.stream(streams[index % len(streams)]):
                    run()
            torch.cuda.synchronize()
        assert [mismatch_count.item() for _, mismatch_count in steps] == [0] * len(steps)


def create_layer(norm, channel_count):
    return {
        "batch": syncnorm.SyncBatchNorm(channel_count),
        "group": syncnorm.SyncGroupNorm(8, channel_count),
        "instance": syncnorm.SyncInstanceNorm(channel_count, affine=True),
        "renorm": syncnorm.SyncBatchRenorm(channel_count),
    }[norm]


def create_checked_step(norm, layout, seed):
    """A training step, and the device's count of its results that differ from the first step's."""
    shape = (2, 8, 32)[seed % 3], 320, 28, 28
    x, grad = (layout(torch.randn(shape, device="cuda").bfloat16() + seed) for _ in range(2))
    layer, mismatch_count = create_layer(norm, shape[1]).cuda(), torch.zeros((), device="cuda")
    initial_buffers = [buffer.clone() for buffer in layer.buffers()]

    def compute_results():
        for buffer, initial in zip(layer.buffers(), initial_buffers, strict=True):
            buffer.copy_(initial)
        y = layer(x.requires_grad_())
        gradients = torch.autograd.grad(y, [x, *layer.parameters()], grad)
        return [y.detach(), *gradients, *layer.buffers()]

    expected = [result.clone() for result in compute_results()]

    def run_step():
        for result, expected_result in zip(compute_results(), expected, strict=True):
            mismatch_count.add_((result != expected_result).any())

    return run_step, mismatch_count


def capture_graph(function):
    """All graphs are captured on the same stream, so its workspace cannot serve them."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph
