"""The contract of a backend. Each backend's test module subclasses `BackendContract`."""

import math

import pytest
import torch
from torch.nn import functional as F

from syncnorm import messages
from syncnorm.backends import activations, selection
from syncnorm.backends.interface import Running
from syncnorm.backends.operands import Operands, match_layout
from tests.support.oracle import (
    ACTIVATIONS,
    DTYPES,
    assert_close,
    create_random_tensor,
    scatter_unmasked,
    select_unmasked,
    to_channels_last,
    to_float64_leaf,
)

TAG = 2**52 + 12345
EPS = 1e-5
layouts = pytest.mark.parametrize("layout", [torch.Tensor.contiguous, to_channels_last])


def create_activation(name):
    kind = getattr(activations, (name or "identity").upper())
    return activations.Activation(kind, 0.01)


def normalize_values(values, weight, bias):
    """Batch norm of (positions, C) values, also of one or none, which PyTorch's refuses."""
    if len(values) > 1:
        return F.batch_norm(values, None, None, weight, bias, True, 0.0, EPS)
    return values * 0 if weight is None else values * 0 * weight + bias


class BackendContract:
    name: str
    device = torch.device("cpu")
    serves_per_sample = False
    serves_extreme_gradients = False

    def load_backend(self, dtype=torch.float32):
        return selection.load(self.name, self.device, dtype)

    def to_device(self, tensor):
        return None if tensor is None else tensor.to(self.device)

    def compute_messages(self, *parts, without_grad=False):
        backend = self.load_backend(parts[0].dtype)
        return torch.stack(
            [backend.compute_moments(Operands(self.to_device(x)), TAG, without_grad) for x in parts]
        )

    def create_running(self, channels, momentum=0.1, dtype=torch.float32):
        mean = torch.zeros(channels, dtype=dtype, device=self.device)
        return Running(mean, torch.ones_like(mean), self.to_device(torch.tensor(0)), momentum)

    def create_error_counts(self):
        return torch.zeros(messages.COUNTED_FLAGS, dtype=torch.int64, device=self.device)

    def require_per_sample(self):
        if not self.serves_per_sample:
            pytest.skip("this backend has no statistics for each sample")

    def check_passes(
        self,
        x,
        *,
        affine=torch.float32,
        residual=None,
        mask=None,
        activation=None,
        per_sample=False,
    ):
        """Run the four passes on one rank and compare with autograd in float64."""
        if per_sample:
            self.require_per_sample()
        backend, channels = self.load_backend(x.dtype), x.shape[1]
        weight = bias = None
        if affine:
            weight = (1 + create_random_tensor(channels, seed=1) / 2).to(affine)
            bias = create_random_tensor(channels, seed=2, dtype=affine)
        grad = create_random_tensor(*x.shape, seed=3, dtype=x.dtype)
        if mask is not None:
            grad = grad.masked_fill(~mask.unsqueeze(1), torch.nan)
        given = map(self.to_device, (x, weight, bias, residual, mask))
        operands = Operands(*given, create_activation(activation), per_sample).make_dense()
        dense_grad = match_layout(operands.x, self.to_device(grad))
        kept = dense_grad.clone()

        statistics = backend.merge_moments(
            backend.compute_moments(operands, TAG, False)[None], EPS, None, None
        )
        y = backend.normalize(operands, statistics)
        message, grad_weight, grad_bias = backend.reduce_gradients(
            operands, dense_grad, statistics, TAG
        )
        grad_x, grad_residual = backend.compute_input_gradient(
            operands, dense_grad, statistics, statistics, message[None], None
        )

        x64, weight64, bias64, residual64 = map(to_float64_leaf, (x, weight, bias, residual))
        values = select_unmasked(x64, mask)
        counts = [len(values)]
        if per_sample:
            real = torch.ones_like(x[:, 0], dtype=torch.bool) if mask is None else mask
            counts = real.reshape(len(x), -1).sum(1).tolist()
        z = torch.cat([normalize_values(part, weight64, bias64) for part in values.split(counts)])
        if residual is not None:
            z = z + select_unmasked(residual64, mask)
        expected = ACTIVATIONS[activation](z)
        expected.backward(select_unmasked(grad.double(), mask))

        assert message.shape[:-1] == statistics.shape[:-1] == x.shape[: int(per_sample)]
        assert (message[..., messages.TAG] == TAG).all()
        assert statistics[..., messages.COUNT].flatten().tolist() == counts
        assert y.dtype == grad_x.dtype == x.dtype
        assert y.stride() == grad_x.stride() == torch.empty_like(operands.x).stride()
        torch.testing.assert_close(dense_grad, kept, rtol=0, atol=0, equal_nan=True)
        assert_close(y, scatter_unmasked(expected, x, mask))
        assert_close(grad_x, x64.grad)
        if affine:
            assert grad_weight.dtype == grad_bias.dtype == affine
            narrower = min(affine, x.dtype, key=lambda dtype: -torch.finfo(dtype).eps)
            assert_close(grad_weight, weight64.grad, narrower, math.sqrt(len(values)))
            assert_close(grad_bias, bias64.grad, narrower, math.sqrt(len(values)))
        else:
            assert grad_weight is grad_bias is None
        if residual is None:
            assert grad_residual is None
        else:
            assert_close(grad_residual, residual64.grad)

    @layouts
    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("shape", [(7, 5), (3, 1, 9), (2, 35, 7, 7), (2, 3, 2, 3, 16)])
    def test_passes(self, shape, dtype, layout):
        x = layout((create_random_tensor(*shape) * 2 + 1).to(dtype))
        self.check_passes(x, affine=torch.promote_types(dtype, torch.float32))

    @layouts
    @pytest.mark.parametrize("shape", [(1, 2, 9001), (300, 17, 3), (5, 1030)])
    def test_long_dimensions(self, shape, layout):
        self.check_passes(layout(create_random_tensor(*shape, dtype=torch.float32)))

    @pytest.mark.parametrize("affine", [None, *DTYPES])
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_parameters_of_any_dtype(self, dtype, affine):
        self.check_passes(create_random_tensor(4, 19, 5, dtype=dtype), affine=affine)

    @layouts
    @pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
    @pytest.mark.parametrize("activation", ACTIVATIONS)
    def test_activation_and_residual(self, activation, dtype, layout):
        x = layout(create_random_tensor(3, 18, 21, dtype=dtype))
        residual = (create_random_tensor(3, 18, 21, seed=4) * 3).to(dtype)
        affine = torch.promote_types(dtype, torch.float32)
        self.check_passes(x, affine=affine, residual=residual, activation=activation)

    @layouts
    @pytest.mark.parametrize("activation", [None, "silu"])
    @pytest.mark.parametrize("padding", [0.0, 1e6, math.nan])
    def test_padding(self, padding, activation, layout):
        mask = torch.arange(37) < torch.tensor([[0], [37], [3], [20]])
        x, residual = (
            create_random_tensor(4, 19, 37, seed=seed).float().masked_fill(~mask[:, None], padding)
            for seed in (0, 4)
        )
        self.check_passes(layout(x), mask=mask, residual=residual, activation=activation)

    @layouts
    @pytest.mark.parametrize("outlier_at", [None, 0, 700, -1])
    def test_large_mean_and_outliers(self, outlier_at, layout):
        x = (create_random_tensor(2, 3, 1500) + 1e4).float()
        if outlier_at is not None:
            x[0 if outlier_at >= 0 else -1, :, outlier_at] = torch.tensor([0.0, 1e7, 1.1e4])
        self.check_passes(layout(x))

    @pytest.mark.parametrize("activation", ACTIVATIONS)
    def test_special_values_pass_through_activations(self, activation):
        x = torch.tensor([math.nan, math.inf, -math.inf, -200, 200, 0, 1]).reshape(1, 1, -1)
        backend = self.load_backend()
        statistics = backend.convert_running_statistics(*self.create_running(1)[:2], 0.0)
        operands = Operands(
            self.to_device(x), activation=create_activation(activation)
        ).make_dense()
        y = backend.normalize(operands, statistics)
        expected = ACTIVATIONS[activation](x.double()).float()
        torch.testing.assert_close(y.cpu(), expected, equal_nan=True)

    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("activation", [name for name in ACTIVATIONS if name])
    def test_activations_over_their_range(self, activation, dtype):
        backend = self.load_backend(dtype)
        far = torch.tensor([30, 90, 800, 6e4])
        x = torch.cat([torch.linspace(-14, 14, 1001), far, -far]).to(dtype).reshape(1, 1, -1)
        statistics = backend.convert_running_statistics(*self.create_running(1)[:2], 0.0)
        operands = Operands(self.to_device(x), activation=create_activation(activation))
        grad = torch.ones_like(operands.x)
        x64 = to_float64_leaf(x)
        expected = ACTIVATIONS[activation](x64)
        expected.sum().backward()
        grad_x, _ = backend.compute_input_gradient(
            operands, grad, statistics, statistics, None, None
        )
        assert_close(backend.normalize(operands, statistics), expected)
        assert_close(grad_x, x64.grad)

    def test_an_unknown_activation_is_rejected(self):
        backend, x = self.load_backend(), self.to_device(torch.ones(2, 1, 3))
        statistics = backend.convert_running_statistics(*self.create_running(1)[:2], 0.0)
        operands = Operands(x, activation=activations.Activation(99))
        with pytest.raises(Exception, match=r"99|no activation"):
            backend.normalize(operands, statistics)
        with pytest.raises(Exception, match=r"99|no activation"):
            backend.reduce_gradients(operands, x, statistics, TAG)

    @layouts
    @pytest.mark.parametrize(
        ("size", "grad_size"),
        [(1e15, 1e-15), (1e-15, 1e15), (1e15, 1e30), (1e-15, 1e-30), (1e4, 1e-32)],
    )
    def test_backward_neither_underflows_nor_overflows(self, size, grad_size, layout):
        if not self.serves_extreme_gradients:
            pytest.skip("this backend has the range of PyTorch's own kernels")
        backend, weight = self.load_backend(), torch.ones(17)
        x, grad = (layout(create_random_tensor(5, 17, 50, seed=seed)) + 1 for seed in (0, 1))
        x, grad = (x * size).float(), (grad * grad_size).float()
        operands, dense_grad = (
            Operands(self.to_device(x), self.to_device(weight)),
            self.to_device(grad),
        )
        statistics = backend.merge_moments(
            backend.compute_moments(operands, TAG, False)[None], 0.0, None, None
        )
        message, grad_weight, _ = backend.reduce_gradients(operands, dense_grad, statistics, TAG)
        grad_x, _ = backend.compute_input_gradient(
            operands, dense_grad, statistics, statistics, message[None], None
        )
        x64, weight64 = to_float64_leaf(x), to_float64_leaf(weight)
        F.batch_norm(x64, None, None, weight64, None, True, 0.0, 1e-300).backward(grad.double())
        assert_close(grad_x, x64.grad, scale=grad_size / size)
        assert_close(grad_weight, weight64.grad, scale=grad_size * math.sqrt(250))

    @layouts
    def test_no_real_values_give_zeros(self, layout):
        backend = self.load_backend()
        weight = self.to_device(torch.ones(3))
        padding = self.to_device(layout(torch.full((2, 3, 4), math.nan)))
        for operands in (
            Operands(padding[:0], weight, weight),
            Operands(padding[:, :, :0], weight, weight),
            Operands(padding, weight, weight, mask=padding[:, 0] > 0),
        ):
            message = backend.compute_moments(operands, TAG, True)
            assert message.tolist() == [TAG, 1] + [0] * 7
            statistics = backend.merge_moments(message[None], 0.0, None, None)
            message, *sums = backend.reduce_gradients(operands, operands.x, statistics, 0)
            grad_x, _ = backend.compute_input_gradient(
                operands, operands.x, statistics, statistics, message[None], None
            )
            y = backend.normalize(operands, statistics)
            assert y.shape == grad_x.shape == operands.x.shape
            assert not any(result.any() for result in (y, grad_x, message, *sums))

    @layouts
    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("shape", [(3, 1, 9), (2, 35, 7, 7), (3, 2, 1100), (5, 18, 4)])
    def test_per_sample(self, shape, dtype, layout):
        offsets = torch.arange(shape[0]).reshape(-1, *[1] * (len(shape) - 1))
        x = layout((create_random_tensor(*shape) + offsets).to(dtype))
        self.check_passes(x, affine=torch.promote_types(dtype, torch.float32), per_sample=True)

    @layouts
    def test_per_sample_with_padding_residual_and_activation(self, layout):
        mask = torch.arange(37) < torch.tensor([[0], [37], [9], [20]])
        x, residual = (
            create_random_tensor(4, 19, 37, seed=seed).float().masked_fill(~mask[:, None], math.nan)
            for seed in (0, 4)
        )
        options = {"mask": mask, "residual": residual, "activation": "silu", "per_sample": True}
        self.check_passes(layout(x), **options)

    @pytest.mark.parametrize("shape", [(6, 19), (3, 5, 0), (0, 5, 3)])
    def test_per_sample_moments_of_one_value_or_none(self, shape):
        self.require_per_sample()
        x = create_random_tensor(*shape).float()
        message = (
            self.load_backend()
            .compute_moments(Operands(self.to_device(x), per_sample=True), TAG, True)
            .cpu()
        )
        count, mean, m2 = messages.get_moments(message)
        assert message.shape == (shape[0], messages.HEADER_SIZE + 2 * shape[1])
        assert (count == math.prod(shape[2:])).all() and not m2.any()
        assert torch.equal(mean, (x if x.dim() == 2 else x.sum(2)).double())

    @pytest.mark.parametrize("corruption", [None, "tag", "infinity"])
    def test_per_sample_on_several_ranks(self, corruption):
        """Three ranks hold parts of the same samples, of which the last has one real value."""
        self.require_per_sample()
        backend, running, error_counts = (
            self.load_backend(),
            self.create_running(20),
            self.create_error_counts(),
        )
        x, grad = (create_random_tensor(4, 20, 9, seed=seed).float() for seed in (0, 1))
        mask = torch.arange(9) < torch.tensor([[9], [9], [9], [1]])
        if corruption == "infinity":
            x[1, 17, 0] = math.inf
        cuts = [slice(0, 2), slice(2, 2), slice(2, 9)]
        ranks = [
            Operands(
                self.to_device(x[..., cut]), mask=self.to_device(mask[:, cut]), per_sample=True
            ).make_dense()
            for cut in cuts
        ]
        rows = torch.stack([backend.compute_moments(operands, TAG, False) for operands in ranks])
        rows[2, 3, messages.TAG] += corruption == "tag"
        statistics = backend.merge_moments(rows, EPS, running, error_counts)
        flagged = backend.merge_moments(rows, EPS, self.create_running(20), None)
        flags = {None: 0, "tag": messages.DESYNCHRONIZED, "infinity": messages.NON_FINITE}[
            corruption
        ]
        assert flagged[:, messages.FLAGS].tolist() == [flags] * 4
        assert error_counts.tolist() == [corruption == "infinity", 0, corruption == "tag"]
        if corruption:
            assert running.counter == 0 and not running.mean.any()
            return

        x64, mean, var = to_float64_leaf(x[:3]), torch.zeros(20).double(), torch.ones(20).double()
        expected = F.instance_norm(x64, mean, var, eps=EPS)
        expected.backward(grad[:3].double())
        assert_close(running.mean, mean)
        assert_close(running.var, var)
        grads = [self.to_device(grad[..., cut].contiguous()) for cut in cuts]
        pairs = list(zip(ranks, grads, strict=True))
        rows = torch.stack([backend.reduce_gradients(*pair, statistics, TAG)[0] for pair in pairs])
        for pair, cut in zip(pairs, cuts, strict=True):
            grad_x, _ = backend.compute_input_gradient(*pair, statistics, statistics, rows, None)
            assert_close(backend.normalize(pair[0], statistics)[:3], expected[..., cut])
            assert_close(grad_x[:3], x64.grad[..., cut])

    def test_constant_channel_has_no_variance(self):
        message = self.compute_messages(torch.full((5, 2, 7), 0.1))[0]
        assert messages.split_values(message)[1].tolist() == [0, 0]

    @pytest.mark.parametrize("momentum", [0.3, None])
    @pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
    def test_merge_of_uneven_messages_and_updates(self, dtype, momentum):
        running = self.create_running(20, momentum, dtype)
        whole = torch.nn.BatchNorm1d(20, EPS, momentum, dtype=torch.float64)
        for step in range(3):
            x = create_random_tensor(12, 20, seed=step) + torch.arange(12)[:, None]
            rows = self.compute_messages(*x.split([0, 1, 6, 0, 5]))
            statistics = self.load_backend().merge_moments(rows, EPS, running, None).cpu()
            whole(x)
            assert statistics[: messages.HEADER_SIZE].tolist() == [0, 0, 12]
            assert_close(messages.split_values(statistics)[0], x.mean(0))
            assert_close(
                messages.split_values(statistics)[1], (x.var(0, correction=0) + EPS).rsqrt()
            )
        assert_close(running.mean, whole.running_mean)
        assert_close(running.var, whole.running_var)
        assert running.counter == 3

    @pytest.mark.parametrize(
        ("values", "second_stamp", "flags", "counted"),
        [
            ([], TAG, 0, [0, 0, 0]),
            ([1.0], TAG, messages.ONE_VALUE, [0, 1, 0]),
            ([1.0, math.inf], TAG, messages.NON_FINITE, [1, 0, 0]),
            ([math.nan, 1.0], TAG, messages.NON_FINITE, [1, 0, 0]),
            ([1e30, -1e30], TAG, messages.NON_FINITE, [1, 0, 0]),
            ([1.0, 2.0], TAG + 1, messages.DESYNCHRONIZED, [0, 0, 1]),
            ([1.0, 2.0], math.nan, messages.DESYNCHRONIZED, [0, 0, 1]),
        ],
    )
    def test_merge_protects_the_buffers(self, values, second_stamp, flags, counted):
        x = create_random_tensor(len(values), 18)
        x[:, 17] = torch.tensor(values)
        rows = self.compute_messages(x[:1], x[1:])
        rows[1, messages.TAG] = second_stamp
        running, error_counts = self.create_running(18), self.create_error_counts()
        statistics = self.load_backend().merge_moments(rows, EPS, running, error_counts).cpu()
        flagged = self.load_backend().merge_moments(rows, EPS, running, None).cpu()
        assert self.load_backend().read_flags(flagged) == flags
        assert error_counts.tolist() == counted
        assert (running.mean == 0).all() and (running.var == 1).all() and running.counter == 0
        spoiled = flags == messages.DESYNCHRONIZED or not all(map(math.isfinite, values))
        assert statistics[-1].isnan() == spoiled

    def test_merge_flags_a_rank_without_a_graph(self):
        x = create_random_tensor(3, 2)
        rows = torch.cat([self.compute_messages(x), self.compute_messages(x, without_grad=True)])
        statistics = self.load_backend().merge_moments(rows, EPS, None, None)
        assert statistics[messages.FLAGS] == messages.PEER_WITHOUT_GRAD

    @layouts
    def test_running_statistics_are_constants(self, layout):
        backend = self.load_backend()
        x, grad = (layout(create_random_tensor(2, 5, 6, seed=seed).float()) for seed in (0, 1))
        mean, var = create_random_tensor(5, seed=2).float(), create_random_tensor(5, seed=3).exp()
        buffer = self.to_device(mean.clone())
        statistics = backend.convert_running_statistics(buffer, self.to_device(var), EPS)
        buffer.zero_()
        operands = Operands(self.to_device(x)).make_dense()
        x64 = to_float64_leaf(x)
        expected = F.batch_norm(x64, mean.double(), var, eps=EPS)
        expected.backward(grad.double())
        assert_close(backend.normalize(operands, statistics), expected)
        grad_x, _ = backend.compute_input_gradient(
            operands, self.to_device(grad), statistics, statistics, None, None
        )
        assert_close(grad_x, x64.grad)

    @layouts
    def test_gradient_messages_flow_through_the_source_statistics(self, layout):
        backend = self.load_backend()
        x, other, grad = (
            layout(create_random_tensor(4, 3, 5, seed=s).float() + s) for s in range(3)
        )
        source, used = (
            backend.merge_moments(self.compute_messages(part), EPS, None, None)
            for part in (x, other)
        )
        rows = create_random_tensor(3, messages.HEADER_SIZE + 6)
        rows[:, : messages.HEADER_SIZE] = torch.tensor([TAG, 0, 0], dtype=torch.float64)
        arguments = (Operands(self.to_device(x)), self.to_device(grad), used, source)

        x64 = to_float64_leaf(x)
        grad_mean, grad_var = messages.split_values(rows.sum(0))
        var, mean = torch.var_mean(x64, (0, 2), correction=0)
        direct = (x64 * grad * messages.split_values(used.cpu())[1][:, None]).sum()
        (direct + mean @ grad_mean + var @ grad_var).backward()
        error_counts = self.create_error_counts()
        assert_close(
            backend.compute_input_gradient(*arguments, self.to_device(rows), error_counts)[0],
            x64.grad,
        )

        rows[2, messages.TAG] += 1
        assert (
            backend.compute_input_gradient(*arguments, self.to_device(rows), error_counts)[0]
            .isnan()
            .all()
        )
        assert error_counts.tolist() == [0, 0, 1]
