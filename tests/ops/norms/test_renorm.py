import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import syncnorm
from tests.support.nets import assert_same_state
from tests.support.norms import fill_running_statistics
from tests.support.oracle import assert_close, compute_reference, create_random_tensor
from tests.support.split import randomize_parameters

X = create_random_tensor(8, 6, 5) * 2 + 1


def create_renorm(**options):
    return randomize_parameters(
        fill_running_statistics(syncnorm.SyncBatchRenorm(6, momentum=0.5, **options).double())
    )


def test_it_is_batch_norm_during_warm_up_and_has_its_state_dict():
    layer, plain = create_renorm(warmup_steps=2), nn.BatchNorm1d(6, momentum=0.5).double()
    plain.load_state_dict(layer.state_dict())
    agree = [torch.allclose(layer(X + step), plain(X + step)) for step in range(3)]
    assert agree == [True, True, False]
    assert_same_state(layer, plain)
    assert_close(layer.eval()(X), plain.eval()(X))


def test_without_clipping_training_gives_the_output_of_eval_mode():
    layer = create_renorm()
    layer.max_scale = layer.max_shift = 1e9
    expected = layer.eval()(X)
    assert_close(layer.train()(X), expected)


def test_a_batch_of_padding_gives_zero_gradients_without_limits(kernels):
    layer = create_renorm(max_scale=torch.inf, max_shift=torch.inf)
    layer(X, mask=torch.zeros_like(X[:, 0], dtype=torch.bool)).sum().backward()
    assert not layer.weight.grad.any() and not layer.bias.grad.any()


@pytest.mark.parametrize("option", [{"max_scale": 0.5}, {"max_shift": None}, {"warmup_steps": -1}])
def test_bad_options(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        create_renorm(**option)


def compile_fresh(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True, **options)


CHECKPOINTS = {
    "reentrant": lambda block: lambda x: checkpoint(block, x, use_reentrant=True),
    "non-reentrant": lambda block: lambda x: checkpoint(block, x, use_reentrant=False),
    "nested": lambda block: CHECKPOINTS["non-reentrant"](
        lambda x: CHECKPOINTS["non-reentrant"](block)(x.sin()).sin()
    ),
    "nested reentrant": lambda block: CHECKPOINTS["reentrant"](
        lambda x: CHECKPOINTS["reentrant"](block)(x.sin()).sin()
    ),
    "around compiled": lambda block: CHECKPOINTS["non-reentrant"](compile_fresh(block)),
    "inside compiled": lambda block: compile_fresh(CHECKPOINTS["non-reentrant"](block)),
}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1, 0)])
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_recomputation_uses_the_buffers_that_its_forward_saw(kind, order):
    """The layer runs twice in each of three forwards, all before the first backward."""
    if "compiled" in kind:
        order = order[:3]  # a compiled graph frees what it saved
    if kind == "inside compiled":
        order = (0,)  # as with PyTorch's layer, a later forward would change what the graph saved

    def compute_gradients(layer, call):
        xs = [(X + step).requires_grad_() for step in set(order)]
        losses = [call(x).sin().sum() for x in xs]
        for index in order:
            losses[index].backward(retain_graph="compiled" not in kind)
        return [x.grad for x in xs] + [layer.weight.grad]

    layer, twin = create_renorm(), create_renorm()

    def expected(x):
        x = x.sin() if "nested" in kind else x
        y = compute_reference(twin, compute_reference(twin, x).tanh())
        return y.sin() if "nested" in kind else y

    actual = compute_gradients(layer, CHECKPOINTS[kind](lambda x: layer(layer(x).tanh())))
    torch.testing.assert_close(actual, compute_gradients(twin, expected))
    assert_same_state(layer, twin)


def test_compiled_without_tracking_it_is_batch_norm():
    layer = create_renorm()
    layer.track_running_stats = False
    expected = torch.nn.functional.batch_norm(X, None, None, layer.weight, layer.bias, True)
    assert_close(compile_fresh(layer)(X), expected)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_compiled_graph_that_recomputes_only_the_second_call(dynamic):
    def call_twice(x):
        return checkpoint(layer, 3 * layer(x).sin(), use_reentrant=False).sin().sum()

    layer, twin, x = create_renorm(), create_renorm(), X.clone().requires_grad_()
    expected = compute_reference(twin, 3 * compute_reference(twin, x).sin()).sin().sum()
    loss = compile_fresh(call_twice, dynamic=dynamic)(x)
    assert_close(*torch.autograd.grad(loss, x), *torch.autograd.grad(expected, x))


def test_a_schedule_of_the_limits_compiles_nothing():
    layer, twin = create_renorm(), create_renorm()
    call = compile_fresh(layer)
    for step in range(3):
        for each in (layer, twin):
            each.max_scale, each.max_shift = 1 + step / 10, step / 10
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert_close(call(X + step), twin(X + step))
