"""Fusion, masks and statistics modes, alone and together."""

import math

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

import syncnorm
from tests.support.oracle import ACTIVATIONS, assert_close, create_random_tensor, to_channels_last
from tests.support.split import Split, create_batches, randomize_parameters
from tests.support.threads import collect_thread_outcomes

STATISTICS_MODES = ["pooled", "detached", "neighbor"]


def pad_inputs(inputs, lengths, value):
    masks = [
        torch.arange(x.shape[2]) < torch.tensor(n)[:, None]
        for x, n in zip(inputs, lengths, strict=True)
    ]
    return [
        x.masked_fill(~mask[:, None], value) for x, mask in zip(inputs, masks, strict=True)
    ], masks


@st.composite
def draw_combinations(draw):
    channels = draw(st.integers(1, 20))
    lengths = draw(st.lists(st.lists(st.integers(0, 19), max_size=3), min_size=1, max_size=4))
    totals = [sum(row) for row in lengths]
    assume(max(totals) > 5 and not any(1 < total <= 5 for total in totals))
    inputs, masks = create_batches(*[(len(row), channels, 19) for row in lengths]), None
    if draw(st.booleans()):
        inputs, masks = pad_inputs(inputs, lengths, math.nan)
    residuals = [x * 0.5 + 1 for x in inputs] if draw(st.booleans()) else None
    options = {
        "activation": draw(st.sampled_from(list(ACTIVATIONS))),
        "statistics": draw(st.sampled_from(STATISTICS_MODES)),
    }
    inputs = [to_channels_last(x) if draw(st.booleans()) else x for x in inputs]
    return Split(inputs, options, masks, residuals, order=draw(st.sampled_from([1, 2])))


@settings(max_examples=120)
@given(draw_combinations())
def test_any_combination(kernels, split):
    split.check_on_threads()


@pytest.mark.parametrize("statistics_mode", STATISTICS_MODES)
def test_statistics_modes_on_real_processes(ranks, route, statistics_mode):
    inputs = create_batches((2, 3, 4), (0, 3, 4), (1, 3, 1), (3, 3, 5))
    split = Split(inputs, {"statistics": statistics_mode, "activation": "silu"}, order=2)
    split.verify(ranks.run(4, split.run, env=route))


def test_neighbor_tracks_the_next_rank():
    inputs = [torch.tensor([[0.0], [2.0]]) + 10 * rank for rank in range(3)]
    results = Split(inputs, {"statistics": "neighbor", "momentum": 1.0}).check_on_threads()
    assert [result["running_mean"].item() for result in results] == [11, 21, 1]


def test_neighbor_needs_one_rank_with_two_values():
    split = Split(create_batches((1, 3), (0, 3), (1, 3)), {"statistics": "neighbor"})
    for error in collect_thread_outcomes(3, split.run):
        assert isinstance(error, ValueError) and "more than 1 value" in str(error)


@pytest.mark.parametrize("value", [0, 1e6, math.nan])
def test_padding_does_not_count(kernels, value):
    inputs, masks = pad_inputs(create_batches((2, 3, 10), (2, 3, 10)), [[10, 3], [6, 0]], value)
    for result, mask in zip(Split(inputs, masks=masks).check_on_threads(), masks, strict=True):
        assert not result["y"].movedim(1, -1)[~mask].any()
        assert not result["x"].movedim(1, -1)[~mask].any()


@pytest.mark.parametrize("create_graph", [False, True])
def test_padding_in_eval_mode(kernels, create_graph):
    (x,), (mask,) = pad_inputs(create_batches((2, 3, 10)), [[7, 2]], math.nan)
    layer = randomize_parameters(syncnorm.SyncBatchNorm(3, activation="silu").double()).eval()
    plain = randomize_parameters(nn.BatchNorm1d(3).double()).eval()
    y = layer(x.requires_grad_(), mask)
    expected = nn.functional.silu(plain(x.nan_to_num())) * mask[:, None]
    assert_close(y, expected)
    actual = torch.autograd.grad(y.sum(), [x, layer.weight], create_graph=create_graph)
    expected_grads = torch.autograd.grad(expected.sum(), [x, plain.weight])
    for grad, expected_grad in zip(actual, expected_grads, strict=True):
        assert_close(grad, expected_grad)


@pytest.mark.parametrize("shape", [(2, 1, 4, 5), (2, 1, 1, 5), (1, 1, 4, 1), (1, 4, 5), (5,)])
def test_masks_broadcast(shape):
    x, mask = create_random_tensor(2, 3, 4, 5), create_random_tensor(*shape, seed=3) > -0.3
    layer = syncnorm.SyncBatchNorm(3)
    assert torch.equal(layer(x, mask), layer(x, mask.expand(2, 1, 4, 5)[:, 0].contiguous()))


@pytest.mark.parametrize(
    "activation",
    ["swish", nn.ReLU(True), nn.ReLU6(), nn.LeakyReLU(-0.3), nn.SiLU(), nn.Hardswish()],
    ids=str,
)
@pytest.mark.parametrize("eps", [1e-12, 0.7])
def test_activations_as_modules(activation, eps):
    x = (create_random_tensor(6, 5, 7) * 0.01).requires_grad_()
    fused = randomize_parameters(syncnorm.SyncBatchNorm(5, eps, activation=activation).double())
    after = nn.SiLU() if activation == "swish" else activation
    y, expected = fused(x), after(randomize_parameters(nn.BatchNorm1d(5, eps).double())(x))
    assert_close(y, expected)
    assert_close(*(torch.autograd.grad(out, x, x.detach().cos())[0] for out in (y, expected)))
    assert list(fused.children()) == []


def test_backward_keeps_only_the_input_and_leaves_the_gradient_unchanged():
    x, saved = torch.randn(4, 3, 9, requires_grad=True), []
    layer = syncnorm.SyncBatchNorm(3, activation="silu")
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = layer(x)
    assert [t.data_ptr() for t in saved if t.numel() > 3] == [x.data_ptr()]
    grad = torch.ones_like(y)
    y.backward(grad)
    assert (grad == 1).all()


@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize("create_graph", [False, True])
def test_residual_broadcasts_promotes_and_may_be_the_input(activation, create_graph):
    x = create_random_tensor(4, 3, 5).float().requires_grad_()
    shift = create_random_tensor(3, 1).requires_grad_()
    layer = syncnorm.SyncBatchNorm(3, activation=activation)
    for residual in (x, x.sin(), shift):
        y = layer(x, residual=residual)
        expected = ACTIVATIONS[activation](nn.BatchNorm1d(3).double()(x.double()) + residual)
        assert y.dtype == residual.dtype
        leaves = [x, shift] if residual is shift else [x]
        grads = [
            torch.autograd.grad((out * x.detach().cos()).sum(), leaves, None, True, create_graph)
            for out in (y, expected)
        ]
        for grad, expected in zip(*grads, strict=True):
            assert_close(grad, expected, torch.float32)


@pytest.mark.parametrize(
    ("option", "listed"),
    [
        ({"activation": "tanh"}, "hardswish"),
        ({"activation": nn.ELU()}, "nn.SiLU"),
        ({"activation": torch.relu}, "relu6"),
        ({"statistics": "mean"}, "neighbor"),
    ],
)
def test_unknown_names_are_rejected_with_the_list(option, listed):
    with pytest.raises(ValueError, match=listed):
        syncnorm.SyncBatchNorm(3, **option)
