"""`torch.func`, forward-mode differentiation, and modes that watch operators."""

import pytest
import torch
from torch import func, nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import syncnorm
from tests.support.nets import assert_same_state, create_small_cnn
from tests.support.oracle import assert_close, create_random_tensor

X = create_random_tensor(4, 3, 6, 6)


def test_grad_across_ranks(ranks):
    def run_rank(rank):
        model = syncnorm.convert(create_small_cnn(), fuse=True)

        def loss(parameters, x):
            return func.functional_call(model, parameters, x).sin().sum()

        return model, *func.grad(loss, (0, 1))(dict(model.named_parameters()), X.chunk(2)[rank])

    (model, first, first_x), (_, second, second_x) = ranks.run(2, run_rank)
    whole, x = create_small_cnn(), X.clone().requires_grad_()
    whole(x).sin().sum().backward()
    assert_close(torch.cat([first_x, second_x]), x.grad)
    assert_same_state(model, whole)
    for name, parameter in whole.named_parameters():
        assert_close(first[name] + second[name], parameter.grad)


def test_grad_of_grad_across_ranks(ranks):
    def compute_penalty(model, x):
        return func.grad(lambda x: model(x).sin().sum())(x).square().sum()

    def run_rank(rank):
        model = syncnorm.convert(create_small_cnn())
        return func.grad(lambda x: compute_penalty(model, x))(X.chunk(2)[rank])

    whole = create_small_cnn(track_running_stats=False)
    assert_close(
        torch.cat(ranks.run(2, run_rank)), func.grad(lambda x: compute_penalty(whole, x))(X)
    )


TRANSFORMS = {
    "vmap": lambda model: func.vmap(model)(torch.stack([X, X.cos()])),
    "jvp": lambda model: func.jvp(model, (X,), (X.cos(),))[1],
    "jacrev": lambda model: func.jacrev(model)(X),
    "per-sample gradients": lambda model: func.vmap(func.grad(lambda x: model(x[None]).sum()))(X),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize(("training", "tracking"), [(False, True), (False, False), (True, False)])
def test_transforms_work_where_nothing_is_exchanged_or_stored(name, training, tracking):
    model, plain = (
        create_small_cnn(track_running_stats=tracking).train(training) for _ in range(2)
    )
    assert_close(TRANSFORMS[name](syncnorm.convert(model, fuse=True)), TRANSFORMS[name](plain))


def test_dual_numbers_in_eval_mode():
    with forward_ad.dual_level(), torch.no_grad():
        dual = forward_ad.make_dual(X, X.cos())
        models = syncnorm.convert(create_small_cnn()), create_small_cnn()
        assert_close(*(forward_ad.unpack_dual(model.eval()(dual)).tangent for model in models))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_that_cannot_work_raise(ranks, name):
    def run_rank(rank):
        model = syncnorm.convert(create_small_cnn())
        with pytest.raises(syncnorm.SyncNormError, match=r"batch norm '\d'.*eval mode"):
            TRANSFORMS[name](model)
        return model[1].num_batches_tracked.item()

    assert ranks.run(2, run_rank) == [name == "jacrev"] * 2  # its forward is an ordinary one


@pytest.mark.torchscript
def test_jit_trace_in_training_mode_needs_local():
    model = syncnorm.convert(create_small_cnn())
    with pytest.raises(syncnorm.SyncNormError, match=r"batch norm '1'.*local"):
        torch.jit.trace(model, X)
    with syncnorm.local(model):
        assert_close(torch.jit.trace(model, X)(X.cos()), create_small_cnn()(X.cos()))


def test_counting_operations_on_one_rank_only(ranks):
    def run_rank(rank):
        model, x = syncnorm.convert(create_small_cnn()), X.chunk(2)[rank].clone().requires_grad_()
        with FlopCounterMode(display=False) if rank else torch.enable_grad():
            model(x).sin().sum().backward()
        return x.grad

    x = X.clone().requires_grad_()
    create_small_cnn()(x).sin().sum().backward()
    assert_close(torch.cat(ranks.run(2, run_rank)), x.grad)


def test_a_recorded_graph_holds_the_layer():
    layer = syncnorm.SyncBatchNorm(3).double()
    assert_close(make_fx(layer)(X)(X.cos()), nn.BatchNorm2d(3).double()(X.cos()))


def test_fake_tensors():
    with FakeTensorMode():
        layer = syncnorm.SyncBatchNorm(3)
        layer(torch.empty(4, 3, 5, requires_grad=True)).sum().backward()
    assert layer.weight.grad.shape == (3,)
