"""One layer on accelerators, against its definition in float64 on the joined data."""

import contextlib
import copy
import itertools
import math
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import syncnorm
from syncnorm.backends.activations import RELU, Activation
from syncnorm.nn.layer import forward_with_activation
from tests.backends.recording import Recording
from tests.gpu.scenario import (
    get_local_rows,
    get_rank_and_size,
    mark_essential,
    mark_triton_in_ci,
    run_in_one_process,
    run_on_ranks,
    sum_over_ranks,
)
from tests.support.oracle import (
    assert_close,
    create_random_tensor,
    to_channels_last,
    to_float64_leaf,
)
from tests.support.split import Split, create_batches, create_loss_weights, randomize_parameters

CHANNELS = 5
parametrize_momentum = pytest.mark.parametrize("momentum", [0.1, None])


def create_split(
    sizes, dtype=torch.float32, layout=torch.Tensor.contiguous, spatial=(2, 3), **options
):
    """`sizes` are the numbers of samples of rank 0 and of every other rank."""
    first, others = sizes
    counts = [first, *[others] * (get_rank_and_size()[1] - 1)]
    inputs = create_batches(*((count, CHANNELS, *spatial) for count in counts), dtype=dtype)
    return Split(list(map(layout, inputs)), **options)


def check_split(device, split, context=contextlib.nullcontext, wrap=lambda layer: layer):
    """This rank's part of `split`, on the device. Returns what all ranks must have in common."""
    rank = get_rank_and_size()[0]

    def to_device(tensors):
        return tensors and (None if tensors[rank] is None else tensors[rank].to(device))

    layer, x, residual = (
        split.create_layer().to(device),
        to_device(split.inputs),
        to_device(split.residuals),
    )
    leaves = [each.requires_grad_() for each in (x, residual) if each is not None]
    weights = create_loss_weights(x, rank).to(device)
    with context():
        y = wrap(layer)(x, to_device(split.masks), residual)
        loss = (y * weights).sum()
        for _ in range(split.order - 1):
            (slope,) = torch.autograd.grad(loss, x, create_graph=True)
            loss = loss + ((slope + weights) ** 2).sum()
        loss.backward()

    expected = split.compute_expected()[rank]
    assert y.dtype == x.dtype
    assert_close(y, expected["y"])
    for leaf, name in zip(leaves, ("x", "residual"), strict=False):
        assert_close(leaf.grad, expected[name])
    for name, parameter in layer.named_parameters():
        coarser = max(x.dtype, parameter.dtype, key=lambda dtype: torch.finfo(dtype).eps)
        assert_close(parameter.grad, expected[name], coarser, math.sqrt(x.numel() / CHANNELS + 1))
    for name, buffer in layer.named_buffers():
        assert_close(buffer, expected[name], torch.promote_types(x.dtype, torch.float32))
    assert layer.skipped_updates == 0
    pooled = split.options.get("statistics") != "neighbor"
    return [buffer.tolist() for buffer in layer.buffers()] if pooled else None


@run_on_ranks
@mark_essential
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_dtypes_and_layouts(device, dtype):
    def slice_channels(x):
        return torch.cat([x, x], 1)[:, :CHANNELS]

    cases = [
        (to_channels_last, (2, 3)),
        (to_channels_last, (4,)),
        (torch.clone, ()),
        (slice_channels, (2, 3)),
    ]
    return [check_split(device, create_split((3, 4), dtype, *case)) for case in cases]


@run_on_ranks
@mark_triton_in_ci
@pytest.mark.parametrize("is_training", [True, False])
def test_the_last_norm_of_a_residual_block(device, is_training):
    """As `fuse=True` calls it: backward reads the output in place of the residual."""
    reference_model = randomize_parameters(nn.BatchNorm2d(CHANNELS).double()).train(is_training)
    layer = syncnorm.convert(copy.deepcopy(reference_model)).to(device, torch.float32)
    activation = Activation(RELU, saves_output=True)
    for step_index in range(2):
        row_count, local_rows = get_local_rows(step_index)
        shape = row_count, CHANNELS, 2, 3
        *inputs, grad = (create_random_tensor(*shape, seed=seed).float() for seed in range(3))
        x, residual = (each[local_rows].to(device).requires_grad_() for each in inputs)
        y = forward_with_activation(layer, x, activation, None, residual)
        y.backward(grad[local_rows].to(device))

        x64, residual64 = map(to_float64_leaf, inputs)
        expected = (reference_model(x64) + residual64).relu()
        expected.backward(grad.double())
        assert_close(y, expected[local_rows])
        assert_close(x.grad, x64.grad[local_rows])
        assert_close(residual.grad, residual64.grad[local_rows])
    for actual, expected in zip(layer.parameters(), reference_model.parameters(), strict=True):
        assert_close(sum_over_ranks(actual.grad), expected.grad, scale=math.sqrt(6 * row_count))
    return check_buffers(layer, reference_model)


@run_on_ranks
@mark_triton_in_ci
@pytest.mark.parametrize("statistics_mode", ["pooled", "detached", "neighbor"])
@pytest.mark.parametrize("sizes", [(2, 3), (0, 3), (3, 0)])
def test_every_statistics_mode_with_empty_ranks(device, statistics_mode, sizes):
    return check_split(
        device, create_split(sizes, options={"statistics": statistics_mode, "momentum": None})
    )


@run_on_ranks
@mark_essential
@pytest.mark.parametrize("masked_rank", [0, 1])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_a_mask_on_one_rank_only(device, masked_rank, activation):
    split = create_split((3, 2), layout=to_channels_last, options={"activation": activation})
    split.residuals = [create_random_tensor(*x.shape, seed=7, dtype=x.dtype) for x in split.inputs]
    split.masks = [None] * len(split.inputs)
    x = split.inputs[masked_rank]
    split.masks[masked_rank] = mask = x[:, 0] > masked_rank - 0.5
    x.masked_fill_(~mask[:, None], math.nan)
    return check_split(device, split)


def add_padding(split):
    """With NaN for padding. Rank 1 holds nothing else."""
    split.masks = [(x[:, 0] > peer - 0.5) & (peer != 1) for peer, x in enumerate(split.inputs)]
    for x, mask in zip(split.inputs, split.masks, strict=True):
        x.masked_fill_(~mask[:, None], math.nan)
    return split


def check_masks(device):
    cases = [
        create_split(
            (4, 2), torch.bfloat16, to_channels_last, (9,), options={"activation": "relu"}
        ),
        create_split((4, 2), options={"statistics": "detached", "momentum": None}),
        create_split((4, 2), torch.float64, order=3),
    ]
    results = [check_split(device, add_padding(split)) for split in cases]
    layer = randomize_parameters(syncnorm.SyncBatchNorm(CHANNELS, activation="silu")).to(device)
    x = torch.full((2, CHANNELS, 3), math.nan).to(device).requires_grad_()
    for training in (True, False):  # no rank has a real value
        y = layer.train(training)(x, x[:, 0] > 0)
        grads = torch.autograd.grad(y, [x, *layer.parameters()], torch.ones_like(y))
        assert not any(each.any() for each in (y, *grads, layer.running_mean))
    assert layer.num_batches_tracked == layer.skipped_updates == 0
    return results


@run_on_ranks
def test_masks(device):
    return check_masks(device)


@run_in_one_process
def test_masks_without_peers(device):
    check_masks(device)


@run_on_ranks
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"affine": False}),
        (torch.float32, {"bias": False}),
        (torch.float32, {"track_running_stats": False}),
        (torch.float32, {"activation": "relu"}),
        (torch.float32, {"activation": "gelu"}),
        (torch.float32, {"dtype": torch.float64}),
        (torch.float32, {"dtype": torch.bfloat16}),
        (torch.bfloat16, {"dtype": torch.bfloat16}),
        (torch.float16, {"dtype": torch.bfloat16}),
    ],
)
def test_options(device, dtype, options):
    def check_sizes(sizes):
        split = create_split(sizes, dtype, to_channels_last, options=options)
        return check_split(device, split)

    return check_sizes((2, 3)), check_sizes((0, 3))


@run_on_ranks
def test_one_value_on_each_rank(device):
    return check_split(device, create_split((1, 1), torch.float64, spatial=()))


@run_on_ranks
@pytest.mark.parametrize("order", [2, 3])
@pytest.mark.parametrize("sizes", [(2, 3), (0, 3)])
def test_higher_derivatives(device, order, sizes):
    return check_split(device, create_split(sizes, torch.float64, order=order))


@run_on_ranks
def test_one_rank_under_a_dispatch_mode(device):
    context = Recording if get_rank_and_size()[0] == 1 else contextlib.nullcontext
    return check_split(device, create_split((2, 3)), context)


@run_on_ranks
@pytest.mark.parametrize("first_rank", ["plain", "masked", "create_graph"])
@pytest.mark.parametrize("has_local_weights", [False, True])
def test_a_zero_weight_and_weights_that_are_data(device, first_rank, has_local_weights):
    rank, size = get_rank_and_size()
    xs = create_batches(*[(3, CHANNELS, 4)] * size, dtype=torch.float32)
    weights = [
        create_random_tensor(CHANNELS, seed=peer * has_local_weights).float()
        for peer in range(size)
    ]
    for peer, weight in enumerate(weights):
        weight[peer * has_local_weights % CHANNELS] = 0
    x64, weights64 = (
        [to_float64_leaf(x) for x in xs],
        [to_float64_leaf(weight) for weight in weights],
    )
    reference_model = F.batch_norm(torch.cat(x64), None, None, training=True).split(3)
    ys = [u * weight[:, None] for u, weight in zip(reference_model, weights64, strict=True)]
    torch.autograd.backward(ys, [create_loss_weights(y, peer).float() for peer, y in enumerate(ys)])

    x, weight = xs[rank].to(device).requires_grad_(), weights[rank].to(device).requires_grad_()
    path = None if rank else first_rank
    mask = torch.ones_like(x[:, 0], dtype=torch.bool) if path == "masked" else None
    if has_local_weights:
        y = syncnorm.functional.batch_norm(x, None, None, weight, training=True, mask=mask)
    else:
        layer = syncnorm.SyncBatchNorm(CHANNELS).to(device)
        layer.weight = weight = nn.Parameter(weight)
        y = layer(x, mask)
    grad = create_loss_weights(ys[rank], rank).float().to(device)
    grads = torch.autograd.grad(y, (x, weight), grad, create_graph=path == "create_graph")
    expected = ys[rank], x64[rank].grad, weights64[rank].grad
    for actual, expected_value in zip((y, *grads), expected, strict=True):
        assert_close(actual, expected_value)


@run_on_ranks
def test_parameters_that_differ_between_ranks_do_no_worse_than_in_pytorchs_layer(device):
    rank, size = get_rank_and_size()
    xs = create_batches(*[(3, CHANNELS, 4)] * size, dtype=torch.float64)
    weights = [create_random_tensor(CHANNELS, seed=peer) for peer in range(size)]
    x64 = [to_float64_leaf(x) for x in xs]
    reference_model = F.batch_norm(torch.cat(x64), None, None, training=True).split(3)
    ys = [u * weight[:, None] for u, weight in zip(reference_model, weights, strict=True)]
    torch.autograd.backward(ys, [create_loss_weights(y, peer) for peer, y in enumerate(ys)])
    errors = []
    for kind in (syncnorm.SyncBatchNorm, nn.SyncBatchNorm):
        layer, x = kind(CHANNELS).to(device, torch.float64), xs[rank].to(device).requires_grad_()
        layer.weight = nn.Parameter(weights[rank].to(device))
        (y := layer(x)).backward(create_loss_weights(ys[rank], rank).to(device))
        assert_close(y, ys[rank])
        errors.append((x.grad.cpu() - x64[rank].grad).abs())
    assert (errors[0] <= errors[1] + 1e-10).all()


def create_layers(device, momentum, **options):
    layer = randomize_parameters(syncnorm.SyncBatchNorm(CHANNELS, momentum=momentum, **options))
    reference_model = nn.BatchNorm2d(CHANNELS, momentum=momentum, dtype=torch.float64)
    reference_model.load_state_dict(layer.state_dict())
    return layer.to(device), reference_model


def create_batch(rows, seed):
    """Input and output gradient."""
    x, grad = create_random_tensor(2, rows, CHANNELS, 2, 3, seed=seed, dtype=torch.float32)
    return x * 2 + 1, grad


def check_buffers(layer, reference_model):
    for actual, expected in zip(layer.buffers(), reference_model.buffers(), strict=True):
        assert_close(actual, expected, torch.float32)
    return [buffer.tolist() for buffer in layer.buffers()]


def check_many_forwards(device, momentum):
    layer, reference_model = create_layers(device, momentum)
    pending = []
    for step, training in enumerate([True, False, True, True, False]):
        rows, local_rows = get_local_rows(step)
        x, grad = create_batch(rows, step)
        x64, local_x = to_float64_leaf(x), x[local_rows].to(device).requires_grad_()
        expected = reference_model.train(training)(x64)
        expected.backward(grad.double())
        y = layer.train(training)(local_x)
        assert_close(y, expected[local_rows])
        pending.append((y, grad[local_rows].to(device), local_x, x64.grad[local_rows]))
    for y, grad, local_x, expected in pending:
        y.backward(grad)
        assert_close(local_x.grad, expected)
    for actual, expected_value in zip(
        layer.parameters(), reference_model.parameters(), strict=True
    ):
        assert_close(sum_over_ranks(actual.grad), expected_value.grad, scale=10)
    return check_buffers(layer, reference_model)


def check_non_finite_batches(device, momentum):
    layer, reference_model = create_layers(device, momentum)
    for step, non_finite_value in enumerate(
        [None, None, math.inf, None, math.nan, -math.inf, 1e30, None]
    ):
        rows, local_rows = get_local_rows(step)
        x = create_batch(rows, step)[0]
        if non_finite_value is None:
            reference_model(x.double())
        else:
            x[-1, 0, 0, 0] = non_finite_value
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", syncnorm.SyncNormWarning)
            y = layer(x[local_rows].to(device))
        assert y[:, 1:].isfinite().all()
        assert y[:, 0].isfinite().all() == (non_finite_value is None) or non_finite_value == 1e30
    assert layer(x[:0].to(device)).shape == x[:0].shape  # all ranks are empty
    assert layer.skipped_updates == 4
    return check_buffers(layer, reference_model)


@run_on_ranks
@parametrize_momentum
def test_forwards_in_both_modes_before_their_backwards(device, momentum):
    return check_many_forwards(device, momentum)


@run_in_one_process
@parametrize_momentum
def test_forwards_in_both_modes_without_peers(device, momentum):
    check_many_forwards(device, momentum)


@run_on_ranks
@parametrize_momentum
def test_non_finite_batches_leave_the_buffers_unchanged(device, momentum):
    return check_non_finite_batches(device, momentum)


@run_in_one_process
@parametrize_momentum
def test_non_finite_batches_without_peers(device, momentum):
    check_non_finite_batches(device, momentum)


@run_in_one_process
@pytest.mark.parametrize("statistics_mode", ["pooled", "detached", "neighbor"])
def test_without_peers(device, statistics_mode):
    for dtype, activation in itertools.product((torch.float32, torch.bfloat16), (None, "relu")):
        options = {"statistics": statistics_mode, "activation": activation, "dtype": dtype}
        check_split(device, create_split((3, 0), dtype, to_channels_last, options=options))
    check_split(
        device,
        create_split((3, 0), torch.float64, options={"statistics": statistics_mode}, order=2),
    )


@run_in_one_process
@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_padding_that_overflows_float16_reaches_no_gradient(device, activation):
    layer = syncnorm.SyncBatchNorm(2, momentum=1.0, activation=activation).to(device)
    mask = (torch.arange(6) < 4).to(device)
    for training in (True, False):  # a zero lies 80,000 deviations from this constant
        x = torch.full((6, 2), 255.0).half().to(device).requires_grad_()
        layer.train(training)(x, mask).sum().backward()
        assert x.grad.isfinite().all() and layer.weight.grad.isfinite().all()


@run_on_ranks
def test_one_value_in_all_raises_some_steps_later(device):
    layer = syncnorm.SyncBatchNorm(CHANNELS).to(device)
    x = create_random_tensor(int(get_rank_and_size()[0] == 1), CHANNELS).float().to(device)
    with pytest.raises(ValueError, match="more than 1 value"):
        for _ in range(20):
            layer(x)
            torch.accelerator.synchronize(device)  # so that all ranks learn it in the same step
    assert (layer.running_var == 1).all() and layer.num_batches_tracked == 0
    assert layer.skipped_updates == 0


@run_on_ranks
def test_a_large_mean_costs_no_more_than_in_pytorchs_layer(device):
    rows, local_rows = get_local_rows(0)
    x = (create_random_tensor(rows, CHANNELS, 20, 20) + 1e4).float()
    expected = F.batch_norm(x.double(), None, None, training=True)[local_rows]
    actual, expected_value = (
        (kind(CHANNELS).to(device)(x[local_rows].to(device)).cpu() - expected).abs().max()
        for kind in (syncnorm.SyncBatchNorm, nn.SyncBatchNorm)
    )
    assert actual <= expected_value
