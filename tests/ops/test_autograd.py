import copy
import re

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import syncnorm
from tests.support.nets import assert_same_state, create_small_cnn
from tests.support.oracle import assert_close, create_random_tensor, to_channels_last
from tests.support.split import Split, create_batches, create_loss_weights, randomize_parameters
from tests.support.threads import collect_thread_outcomes, run_on_threads


@pytest.mark.parametrize("order", [2, 3])
@pytest.mark.parametrize("statistics_mode", ["pooled", "neighbor"])
def test_higher_derivatives_across_ranks(kernels, statistics_mode, order):
    inputs = create_batches((2, 3, 4), (0, 3, 4), (3, 3, 5))
    Split(
        inputs, {"statistics": statistics_mode, "activation": "silu"}, order=order
    ).check_on_threads()


def test_second_derivatives_in_float32_around_a_large_mean():
    inputs = [(x + 1e4).float() for x in create_batches((2, 3, 40), (3, 3, 50))]
    Split(inputs, order=2).check_on_threads()


@pytest.mark.parametrize("training", [True, False])
def test_against_finite_differences(training):
    layer = randomize_parameters(syncnorm.SyncBatchNorm(2, activation="silu").double()).train(
        training
    )
    inputs = [create_random_tensor(3, 2, 2, seed=seed).requires_grad_() for seed in (0, 1)]

    def function(x, residual):
        return layer(x, residual=residual)

    assert torch.autograd.gradcheck(function, inputs, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, inputs)


def test_forwards_in_both_modes_before_one_backward(kernels):
    xs = [create_random_tensor(6, 3, seed=seed) + seed for seed in range(4)]

    def compute_loss(layer, x, step, part):
        y = layer.train(step % 2 == 0)(x[part]).relu_()  # in place
        return (y * create_loss_weights(x, step)[part]).sum()

    def run_rank(rank, group):
        layer = randomize_parameters(syncnorm.SyncBatchNorm(3, process_group=group).double())
        leaves = [x.clone().requires_grad_() for x in xs]
        sum(
            compute_loss(layer, x, i, slice(rank, None, 2)) for i, x in enumerate(leaves)
        ).backward()
        return [x.grad for x in leaves]

    first, second = run_on_threads(2, run_rank)
    whole = randomize_parameters(nn.BatchNorm1d(3).double())
    for step, x in enumerate(xs):
        compute_loss(whole, x.requires_grad_(), step, slice(None)).backward()
        assert_close(first[step] + second[step], x.grad)


@pytest.mark.parametrize(
    "arrange",
    [to_channels_last, lambda g: g[:1, :1].expand_as(g), lambda g: g.mT.contiguous().mT],
    ids=["channels last", "expanded", "transposed"],
)
@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, to_channels_last])
def test_the_gradient_may_have_any_layout(layout, arrange):
    x, grad = (
        layout(create_random_tensor(2, 3, 4, 5)).requires_grad_(),
        arrange(create_random_tensor(2, 3, 4, 5, seed=1)),
    )
    layers = syncnorm.SyncBatchNorm(3).double(), nn.BatchNorm2d(3).double()
    assert_close(*(torch.autograd.grad(layer(x), x, grad)[0] for layer in layers))


def test_a_gradient_of_zeros_that_has_no_memory():
    x = torch.randn(4, 3, requires_grad=True)
    syncnorm.SyncBatchNorm(3)(x).sgn().sum().backward()
    assert not x.grad.any()


def test_only_one_ranks_input_requires_a_gradient(ranks, route):
    split = Split(create_batches((2, 3, 4), (3, 3, 4)))

    def run_rank(rank):
        x = split.inputs[rank].requires_grad_(rank == 0)
        split.create_layer()(x).backward(create_loss_weights(x, rank))
        return x.grad

    assert_close(ranks.run(2, run_rank, env=route)[0], split.compute_expected()[0]["x"])


def test_a_rank_with_no_graph_is_an_error_only_if_its_terms_are_needed():
    def run_rank(rank, group, input_gradient):
        layer = syncnorm.SyncBatchNorm(3, process_group=group)
        with torch.set_grad_enabled(rank == 0):
            y = layer(torch.randn(4, 3, requires_grad=input_gradient))
        if y.requires_grad:
            y.sum().backward()
        return layer.bias.grad

    assert run_on_threads(2, lambda *place: run_rank(*place, False))[0].tolist() == [4, 4, 4]
    error, _ = collect_thread_outcomes(2, lambda *place: run_rank(*place, True))
    assert isinstance(error, syncnorm.SyncNormError) and "under no_grad" in str(error)


def test_a_rank_that_has_nothing_to_differentiate_is_named_in_backward():
    def run_rank(rank, group):
        layer = syncnorm.SyncBatchNorm(3, affine=False, process_group=group)
        y = layer(torch.randn(4, 3, requires_grad=rank == 0))
        if y.requires_grad:
            y.sum().backward()

    error, _ = collect_thread_outcomes(2, run_rank)
    assert isinstance(error, syncnorm.SyncNormError) and "recorded no graph" in str(error)


def test_a_rank_that_validates_without_eval_changes_no_statistics(ranks, route):
    def run_rank(rank):
        model, x = syncnorm.convert(create_small_cnn()), create_random_tensor(2, 3, 6, 6, seed=rank)
        model(x).sum().backward()
        before = copy.deepcopy(model)
        with torch.set_grad_enabled(rank == 1), pytest.raises(syncnorm.SyncNormError) as error:
            model(x + 100)
        assert_same_state(model, before)
        return str(error.value)

    for text in ranks.run(2, run_rank, env=route):
        assert re.search("rank 0: .*under no_grad", text) and "model.eval()" in text


def test_two_forwards_and_one_backward_under_ddp(ranks, route):
    real, fake = create_random_tensor(4, 3, 6, 6), create_random_tensor(4, 3, 6, 6, seed=1) + 1

    def step(model, part):
        (model(real[part]).square().mean() - model(fake[part]).sin().mean()).backward()

    def run_rank(rank):
        model = syncnorm.convert(create_small_cnn())
        step(DistributedDataParallel(model), slice(rank, None, 2))
        return model, [parameter.grad for parameter in model.parameters()]

    whole = create_small_cnn()
    step(whole, slice(None))
    for model, grads in ranks.run(2, run_rank, env=route):
        assert model[1].num_batches_tracked == 2
        assert_same_state(model, whole)
        for grad, parameter in zip(grads, whole.parameters(), strict=True):
            assert_close(grad, parameter.grad)


@pytest.mark.parametrize(
    "reentrant", [[True], [False], [True, False], [False, False], [True, True]], ids=str
)
@pytest.mark.parametrize("own_forward", [False, True])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_checkpointing_updates_once(reentrant, own_forward):
    x = create_random_tensor(6, 3, 6, 6)

    def wrap(function, kinds):
        if not kinds:
            return function
        return lambda x: checkpoint(wrap(function, kinds[1:]), x, use_reentrant=kinds[0])

    models = [create_small_cnn(own_forward, momentum=None) for _ in range(3)]

    def run_rank(rank, group):
        own = x.chunk(2)[rank].clone().requires_grad_()
        wrap(syncnorm.convert(models[rank], group), reentrant)(own).sin().sum().backward()
        return own.grad

    grads = run_on_threads(2, run_rank)
    models[2](x.requires_grad_()).sin().sum().backward()
    assert_close(torch.cat(grads), x.grad)
    assert_same_state(models[0], models[2])
