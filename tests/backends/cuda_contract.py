"""The contract, and further cases for what can go wrong in the backends that serve CUDA."""

import math

import pytest
import torch

from syncnorm import messages
from syncnorm.backends.interface import Running
from syncnorm.backends.operands import Operands
from syncnorm.backends.selection import REFERENCE
from tests.backends.contract import EPS, TAG, BackendContract, create_activation, layouts
from tests.support.oracle import assert_close, create_random_tensor


def run_all_steps(backend, operands, grad, running=None, error_counts=None):
    """Every result of one training step on one rank."""
    forward = backend.compute_moments(operands, TAG, False)
    statistics = backend.merge_moments(forward[None], EPS, running, error_counts)
    y = backend.normalize(operands, statistics)
    backward, *sums = backend.reduce_gradients(operands, grad, statistics, TAG)
    grads = backend.compute_input_gradient(
        operands, grad, statistics, statistics, backward[None], error_counts
    )
    return [forward, statistics, y, backward, *sums, *grads]


class CudaContract(BackendContract):
    def create_fused_operands(self, weight, bias, activation="relu"):
        x, residual, grad = (
            self.to_device(create_random_tensor(3, 5, 8, seed=s).float()) for s in range(3)
        )
        return Operands(
            x, weight, bias, residual, x[:, 0] > -1, create_activation(activation)
        ), grad

    @pytest.mark.parametrize("activation", [None, "relu"])
    def test_results_are_fresh_and_repeatable(self, activation):
        weight = self.to_device(create_random_tensor(5).float())
        operands, grad = self.create_fused_operands(weight, weight, activation)
        first, second = (run_all_steps(self.load_backend(), operands, grad) for _ in range(2))
        assert all(map(torch.equal, first, second))
        assert all(result._base is None for result in first)
        tensors = [*first, operands.x, operands.residual, grad, weight]
        assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == len(tensors)

    @pytest.mark.parametrize("rows", [0, 4])
    def test_moments_record_no_graph(self, rows):
        assert not self.compute_messages(
            create_random_tensor(rows, 3).float().requires_grad_()
        ).requires_grad

    def test_strided_parameters_and_buffers(self):
        table = self.to_device(create_random_tensor(5, 5).float().exp())
        outcomes = []
        for columns in (table.clone().T, table.T.contiguous()):
            running = Running(columns[2], columns[3], None, 0.5)
            results = run_all_steps(
                self.load_backend(), *self.create_fused_operands(columns[0], columns[1]), running
            )
            outcomes.append(
                [
                    *results,
                    columns,
                    self.load_backend().convert_running_statistics(*running[:2], EPS),
                ]
            )
        assert all(map(torch.equal, *outcomes))
        assert not torch.equal(outcomes[0][-2], table.T)

    @layouts
    def test_input_at_an_unaligned_address(self, layout):
        x = self.to_device(layout(create_random_tensor(4, 8, 16).float()))
        shifted = x.new_empty(x.numel() + 1).as_strided(x.shape, x.stride(), 1).copy_(x)
        self.check_passes(shifted, residual=shifted)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_variance_far_below_eps_keeps_its_digits(self, dtype):
        x = (create_random_tensor(6, 3, 50) * 1e-8).to(dtype)
        m2 = messages.split_values(self.compute_messages(x)[0])[1].cpu()
        torch.testing.assert_close(m2, x.double().var((0, 2)) * 299, rtol=1e-5, atol=0)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    @pytest.mark.parametrize("values", [[1e30, -1e30], [1, math.inf], [math.nan, 1]])
    def test_narrow_input_that_overflows_leaves_the_buffers_unchanged(self, values, dtype):
        rows, running = (
            self.compute_messages(torch.tensor(values, dtype=dtype)[:, None]),
            self.create_running(1),
        )
        assert (
            self.load_backend().merge_moments(rows, EPS, running, None)[messages.FLAGS]
            == messages.NON_FINITE
        )
        assert (running.mean, running.var, running.counter) == (0, 1, 0)

    @layouts
    def test_large_mean_under_a_mask(self, layout):
        mask = torch.arange(1500) >= torch.tensor([[1400], [7]])
        self.check_passes(layout((create_random_tensor(2, 3, 1500) + 1e4).float()), mask=mask)

    @layouts
    @pytest.mark.parametrize("activation", ["relu", "silu"])
    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
    def test_narrow_input_with_a_mask_and_no_residual(self, dtype, activation, layout):
        x = layout(create_random_tensor(4, 6, 24, dtype=dtype))
        self.check_passes(x, mask=x[:, 0] > -1, activation=activation)

    def test_zero_weight(self):
        backend, (operands, grad) = (
            self.load_backend(),
            self.create_fused_operands(self.to_device(torch.zeros(5)), None),
        )
        _, statistics, _, backward, _, _, grad_x, _ = run_all_steps(backend, operands, grad)
        assert not grad_x.any()
        backward[messages.HEADER_SIZE :] = 30  # from a rank whose weight is not zero
        arguments = (operands, grad, statistics, statistics, backward[None], None)
        assert_close(
            backend.compute_input_gradient(*arguments)[0],
            REFERENCE.compute_input_gradient(*arguments)[0],
        )

    @pytest.mark.parametrize("momentum", [0.1, None])
    @pytest.mark.parametrize(("ranks", "channels"), [(70, 3), (2, 600)])
    def test_many_rows_or_channels_in_full_precision(self, ranks, channels, momentum):
        rows = create_random_tensor(ranks, messages.HEADER_SIZE + 2 * channels).abs()
        rows[:, : messages.HEADER_SIZE] = torch.tensor(
            [2**53 - 1, 0, 2**33 + 1], dtype=torch.float64
        )
        outcomes = []
        for backend in (self.load_backend(), REFERENCE):
            running = self.create_running(channels, momentum, torch.float64)
            running.counter.fill_(2)
            outcomes.append(
                [backend.merge_moments(self.to_device(rows), 0.3, running, None), *running[:3]]
            )
        torch.testing.assert_close(*outcomes, rtol=1e-13, atol=0)
        for corrupted_index, flag in (
            (messages.TAG, messages.DESYNCHRONIZED),
            (-1, messages.NON_FINITE),
        ):
            broken, running = self.to_device(rows.clone()), self.create_running(channels, momentum)
            broken[-1, corrupted_index] = math.inf
            assert (
                self.load_backend().merge_moments(broken, EPS, running, None)[messages.FLAGS]
                == flag
            )
            assert not running.mean.any()

    @pytest.mark.parametrize("tag", [0, 1, 2**31 + 1, 2**53 - 1])
    def test_tags_keep_all_their_bits(self, tag):
        operands = Operands(self.to_device(torch.ones(2, 1))).make_dense()
        forward = self.load_backend().compute_moments(operands, tag, False)
        backward, _, _ = self.load_backend().reduce_gradients(operands, operands.x, forward, tag)
        assert forward[messages.TAG].item() == backward[messages.TAG].item() == tag

    def test_no_momentum_and_no_counter_leave_the_buffers(self):
        running = self.create_running(2, None)._replace(counter=None)
        self.load_backend().merge_moments(
            self.compute_messages(create_random_tensor(4, 2)), EPS, running, None
        )
        assert running.mean.tolist() == [0, 0] and running.var.tolist() == [1, 1]
