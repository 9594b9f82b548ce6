"""The contract of the CUDA backends. `test_contracts.py` runs this file on the emulator."""

import functools
import math
from unittest import mock

import pytest
import torch

import syncnorm
from syncnorm import messages
from syncnorm.backends.operands import Operands, match_layout
from syncnorm.backends.triton import launches, tiling
from tests.backends.contract import layouts
from tests.backends.cuda_contract import CudaContract, run_all_steps
from tests.backends.recording import Recording
from tests.support.norms import NormCase, fill_running_statistics
from tests.support.oracle import assert_close, create_random_tensor, to_channels_last

HOST_TRAFFIC = {"_local_scalar_dense", "lift_fresh", "nonzero", "masked_select", "index", "equal"}


class OnDevice(CudaContract):
    device = torch.device("cuda", 1)  # which is not the current one
    serves_per_sample = True

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
    def test_a_gradient_in_another_layout_is_summed_in_float32(self, dtype):
        """The sums exceed what float16 can hold."""
        x = to_channels_last(create_random_tensor(2, 8, 24, 24, dtype=dtype))
        grad = (create_random_tensor(2, 8, 24, 24, seed=1) * 30 + 100).to(dtype)
        weight = self.to_device(torch.ones(8))
        operands = Operands(self.to_device(x), weight, weight)
        results = run_all_steps(
            self.load_backend(dtype), operands, match_layout(operands.x, self.to_device(grad))
        )
        var, mean = torch.var_mean(x.double(), (0, 2, 3), correction=0, keepdim=True)
        products = grad.double() * (x - mean) / (var + 1e-5).sqrt()
        assert_close(results[4], products.sum((0, 2, 3)), scale=100 * 34)
        assert_close(results[5], grad.double().sum((0, 2, 3)))


class TestAten(OnDevice):
    name = "aten"

    @layouts
    @pytest.mark.parametrize("per_sample", [False, True])
    @pytest.mark.parametrize("masked", [False, True])
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_no_host_traffic_and_no_large_float64(self, dtype, masked, per_sample, layout):
        x, weight = (
            self.to_device(layout(create_random_tensor(4, 3, 50, dtype=dtype))),
            self.to_device(torch.ones(3)),
        )
        mask = x[:, 0] > 0 if masked else None
        operands = Operands(x, weight, weight, mask=mask, per_sample=per_sample).make_dense()
        arguments = (
            self.load_backend(),
            operands,
            x,
            self.create_running(3, None),
            self.create_error_counts(),
        )
        with Recording() as recording:
            run_all_steps(*arguments)
        assert not HOST_TRAFFIC & set(recording.names)
        large = {result.dtype for result in recording.results if result.numel() >= x.numel()}
        assert torch.float64 not in large


class TestTriton(OnDevice):
    name = "triton"
    serves_extreme_gradients = True

    @pytest.fixture
    def force_split_count(self, monkeypatch):
        def set_split_count(split_count):
            describe = functools.partial(launches.describe_operands, split_count=split_count)
            monkeypatch.setattr(launches, "describe_operands", describe)

        return set_split_count

    def check_layer(self, case):
        """A layer in one process uses the prepared norm."""
        with mock.patch.object(
            type(self.load_backend()), "compute_moments", side_effect=AssertionError
        ):
            case.verify([case.run(0, device=self.device)])

    def test_more_splits_than_one_merge_loads(self, force_split_count):
        tile = tiling.choose_tile(17, 1, 4)
        force_split_count(tile.merge_rows + 3)
        shape = (tile.merge_rows + 5) * tile.rows, 17
        self.check_passes(create_random_tensor(*shape, dtype=torch.float32))

    @layouts
    def test_one_program_sums_many_tiles_after_an_outlier(self, layout, force_split_count):
        force_split_count(1)
        x = (create_random_tensor(3, 2, 5000) + 1e4).float()
        x[0, :, 0] = torch.tensor([0, 1e7])
        self.check_passes(layout(x))

    @pytest.mark.parametrize("first_tile", ["zeros", "padding"])
    def test_a_first_tile_unlike_the_others_costs_no_digits(self, first_tile, force_split_count):
        force_split_count(1)
        rows = tiling.choose_tile(17, 1, 4).rows
        x = (create_random_tensor(500 * rows, 17) + 1e4).float()
        x[:rows] = 0
        mask = torch.arange(len(x)) >= rows if first_tile == "padding" else None
        message = self.load_backend().compute_moments(
            Operands(self.to_device(x), mask=self.to_device(mask)), 0, False
        )
        values = x.double() if mask is None else x[mask].double()
        m2 = messages.split_values(message)[1].cpu()
        torch.testing.assert_close(m2, values.var(0) * (len(values) - 1), rtol=1e-5, atol=0)

    def test_constant_channel_whose_sum_overflows(self):
        x = torch.full((3, 2, 700), 1e36)
        mean, m2 = messages.split_values(self.compute_messages(x)[0].cpu())
        assert mean.tolist() == x[0, :, 0].tolist() and m2.tolist() == [0, 0]

    def test_empty_first_ranks_cost_float64_no_digits(self):
        x = create_random_tensor(8, 3) + 1e9
        rows = self.compute_messages(*[x[:0]] * 33, x[:3], x[3:])
        invstd = messages.split_values(self.load_backend().merge_moments(rows, 0.0, None, None))[
            1
        ].cpu()
        expected = (x - 1e9).var(0, correction=0).rsqrt()
        torch.testing.assert_close(invstd, expected, rtol=1e-6, atol=0)

    @layouts
    @pytest.mark.parametrize("split_count", [1, 3])
    @pytest.mark.parametrize("is_masked", [False, True])
    @pytest.mark.parametrize("norm", ["batch", "group", "instance", "renorm"])
    def test_prepared_norms(self, norm, is_masked, split_count, layout, force_split_count):
        """35 groups of two channels take two rounds of the merge of groups."""
        force_split_count(split_count)
        options = {"activation": "silu" if is_masked else "relu"}
        layer = {
            "batch": syncnorm.SyncBatchNorm(70, momentum=None, **options),
            "group": syncnorm.SyncGroupNorm(35, 70, **options),
            "instance": syncnorm.SyncInstanceNorm(70, affine=True, **options),
            "renorm": fill_running_statistics(syncnorm.SyncBatchRenorm(70, **options)),
        }[norm]
        x, residual = (create_random_tensor(3, 70, 13, 12, seed=seed).float() for seed in (0, 1))
        mask = x[:, 0] > -0.5 if is_masked else None
        self.check_layer(NormCase(layer, x + 3, 0, (3,), mask, layout(residual), layout=layout))

    def test_more_channels_than_one_program_updates(self):
        x = create_random_tensor(5, 1100, dtype=torch.float32)
        self.check_layer(NormCase(syncnorm.SyncBatchNorm(1100), x, 0, (5,)))

    def test_every_launch_leaves_its_semaphores_at_zero(self, force_split_count):
        force_split_count(3)
        x = create_random_tensor(200, 600, dtype=torch.float32)
        x[-1, -1] = math.inf
        running, operands = self.create_running(600), Operands(self.to_device(x))
        run_all_steps(self.load_backend(), operands, operands.x, running)
        assert running.counter == 0 and not running.mean.any()
        assert not launches.get_workspace(self.device.index).semaphores.any()
