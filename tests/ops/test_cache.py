"""A repeated call skips validation. Any change between two calls must still be detected."""

import contextlib
import copy
import functools
import os
import signal
import time
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import syncnorm
from syncnorm.backends.activations import RELU, Activation
from syncnorm.nn.layer import forward_with_activation
from syncnorm.ops import pipeline
from syncnorm.ops.context import CacheEntry
from tests.support.oracle import create_random_tensor, to_channels_last
from tests.support.split import randomize_parameters

X = create_random_tensor(4, 6, 5, dtype=torch.float32)


@pytest.fixture(autouse=True)
def unset_backend(monkeypatch):
    monkeypatch.delenv("SYNCNORM_KERNELS", raising=False)


def run_step(layer, x, **options):
    x = x.detach().requires_grad_()
    layer.zero_grad()
    y = layer(x, **options)
    y.backward(create_random_tensor(*y.shape, seed=5, dtype=y.dtype))
    return copy.deepcopy(
        [y.detach(), x.grad, [p.grad for p in layer.parameters()], *layer.buffers()]
    )


def has_prepared_norm(layer):
    return any(entry.prepared for entry in layer._sync_context.cache.values())


def run_general_step(layer, x, **options):
    with mock.patch.object(pipeline, "_prepare", return_value=None):
        actual = run_step(layer, x, **options)
    assert not has_prepared_norm(layer)
    return actual


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def create_used_layer(**options):
    layer = randomize_parameters(syncnorm.SyncBatchNorm(6, **options))
    run_step(layer, X)
    assert len(layer._sync_context.cache) == 1
    return layer


def create_data_change(name, change):
    def apply(layer):
        tensor = getattr(layer, name)
        tensor.data = change(tensor.data)

    return apply


CHANGES = {
    "nothing": lambda layer: None,
    "eval": nn.Module.eval,
    "double": nn.Module.double,
    "through half": lambda layer: layer.half().bfloat16(),
    "eps": lambda layer: setattr(layer, "eps", 0.5),
    "momentum": lambda layer: setattr(layer, "momentum", None),
    "no tracking": lambda layer: setattr(layer, "track_running_stats", False),
    "no bias": lambda layer: setattr(layer, "bias", None),
    "detached": lambda layer: syncnorm.convert(layer, statistics="detached"),
    "neighbor": lambda layer: syncnorm.convert(layer, statistics="neighbor"),
    "frozen weight": lambda layer: layer.weight.requires_grad_(False),
    "new weight": create_data_change("weight", torch.cos),
    "new buffer": create_data_change("running_var", torch.exp),
    "new counter": create_data_change("num_batches_tracked", lambda counter: counter + 7),
    "a view at the same address": create_data_change("weight", lambda weight: weight[:1].expand(6)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_layer_matches_general_norm(change):
    layer = create_used_layer(activation="silu")
    CHANGES[change](layer)
    twin = copy.deepcopy(layer)
    if change == "a view at the same address":
        CHANGES[change](twin)  # copying a parameter makes it dense
    assert_same_bits(run_step(layer, X), run_general_step(twin, X))


@pytest.mark.parametrize(
    ("x", "options"),
    [
        (to_channels_last(X), {}),
        (X[:3], {}),
        (X.bfloat16(), {}),
        (X.repeat(1, 1, 2)[..., ::2], {}),
        (X, {"mask": X[:, 0] > 0}),
        (X, {"mask": X[:1, :1] > 0}),
        (X, {"residual": X.cos()}),
        (X, {"residual": to_channels_last(X.cos())}),
    ],
)
@pytest.mark.parametrize("activation", [None, "relu"])
def test_changed_input_matches_general_norm(activation, x, options):
    layer = create_used_layer(activation=activation)
    twin = copy.deepcopy(layer)
    for _ in range(2):
        assert_same_bits(run_step(layer, x, **options), run_general_step(twin, x, **options))


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, to_channels_last])
@pytest.mark.parametrize(
    ("dtype", "masked"), [(torch.float32, False), (torch.float64, True), (torch.bfloat16, False)]
)
def test_large_input_gives_the_bits_of_general_norm(dtype, masked, layout):
    """Backward keeps SiLU's gradient in its result, over runs that are not whole vectors."""
    x = layout(create_random_tensor(5, 37, 49, dtype=dtype))
    options = {"mask": x[:, 0] > -1} if masked else {}
    layer = randomize_parameters(syncnorm.SyncBatchNorm(37, activation="silu"))
    twin = copy.deepcopy(layer)
    for _ in range(2):
        assert_same_bits(run_step(layer, x, **options), run_general_step(twin, x, **options))


def test_a_repeated_call_is_not_checked_again():
    layer, grad = create_used_layer(), X.cos()
    for autocast in (False, True):
        unchecked = mock.patch.object(CacheEntry, "match_gradient", None)
        for checks in (contextlib.nullcontext(), contextlib.nullcontext(), unchecked):
            with torch.autocast("cpu", enabled=autocast):
                y = layer(X.clone().requires_grad_())
            entries = list(layer._sync_context.cache.values())
            with checks:
                y.backward(grad)
        with torch.autocast("cpu", enabled=autocast):
            layer(X.clone().requires_grad_())
        assert list(layer._sync_context.cache.values()) == entries


@pytest.mark.filterwarnings("ignore:.*(nested|Sparse)")
def test_bad_input_is_still_rejected():
    layer = create_used_layer()
    nested = torch.nested.nested_tensor(list(X))
    for bad in (X.tolist(), X.long(), X[:, :5], X.to_sparse(), nested, X.to("meta")):
        with pytest.raises((TypeError, ValueError), match="On rank 0"):
            layer(bad)
    layer(X, residual=X.cos())
    with pytest.raises((TypeError, ValueError, RuntimeError)):
        layer(X, residual=nested)
    layer.num_batches_tracked -= 1
    layer.bias.data = layer.bias.data[:5]
    with pytest.raises(ValueError, match="one value per channel"):
        layer(X)
    assert layer.num_batches_tracked == 1


def test_a_lazy_zero_tensor_is_not_read_through_its_address():
    leaf = X.clone().requires_grad_()
    (zeros,) = torch.autograd.grad(leaf.sgn().sum(), leaf)
    assert zeros.data_ptr() == 0
    layer = create_used_layer()
    torch.testing.assert_close(layer(zeros), layer(torch.zeros_like(X)))
    layer(X, residual=X)
    torch.testing.assert_close(layer(X, residual=zeros), layer(X))


def test_channels_last_of_any_rank_is_cached():
    layer = create_used_layer()
    layer(to_channels_last(X))
    assert len(layer._sync_context.cache) == 2


def test_changed_backend_variable_takes_effect(monkeypatch):
    layer = create_used_layer()
    monkeypatch.setenv("SYNCNORM_KERNELS", "fast")
    with pytest.raises(syncnorm.SyncNormError, match="no backend"):
        layer(X)


def test_saved_tensor_hook_may_change_the_layout():
    layer = create_used_layer()
    expected = run_step(layer, X)[:3]
    with torch.autograd.graph.saved_tensors_hooks(
        lambda saved: to_channels_last(saved) if saved.dim() == 3 else saved.clone(),
        lambda packed: packed,
    ):
        torch.testing.assert_close(run_step(layer, X)[:3], expected)


def test_cache_is_bounded_and_holds_no_tensor():
    layer = create_used_layer()
    for length in range(2, 100):
        x = torch.randn(2, 6, length, requires_grad=True)
        layer(x).sum().backward()
    assert 0 < len(layer._sync_context.cache) <= 16
    reference = weakref.ref(x)
    del x
    assert reference() is None


@pytest.mark.filterwarnings("ignore:.*fork")
def test_multithreaded_prepared_norm_works_in_forked_child():
    layer, x = syncnorm.SyncBatchNorm(9).eval(), torch.ones(9, 9, 999)
    torch.set_num_threads(3)
    try:
        expected = layer(x)[-1, -1, -1].item()
        if (child := os.fork()) == 0:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            os._exit(layer(x)[-1, -1, -1].item() != expected)
        assert os.waitpid(child, 0)[1] == 0
    finally:
        torch.set_num_threads(1)


def test_ranks_agree_whichever_prepared_norm_each_uses(ranks):
    """Rank 1 is late for some collectives, so that rank 0 leaves the compiled wait."""

    def run_rank(rank):
        x, actual = X.chunk(2)[rank], []
        for run in (run_step, run_general_step if rank else run_step, run_general_step):
            layer = randomize_parameters(syncnorm.SyncBatchNorm(6))
            for delay in (0, 0, 0.2, 0):
                time.sleep(delay * rank)
                last = run(layer, x)
            actual.append(last)
        assert_same_bits(actual[1:], actual[:-1])
        return layer._sync_context.get_transport(x.device).sequence_number

    assert ranks.run(2, run_rank) == [24, 24]


def test_an_interrupt_before_anything_is_sent_changes_nothing(ranks):
    def run_rank(rank):
        layer, x = syncnorm.SyncBatchNorm(5000), torch.randn(2, 5000)
        layer(x)
        if rank == 0:
            interrupted = mock.Mock(side_effect=KeyboardInterrupt)
            (entry,) = layer._sync_context.cache.values()
            with (
                mock.patch.object(entry.prepared, "_reduce", interrupted),
                pytest.raises(KeyboardInterrupt),
            ):
                layer(x)
        layer(x)
        return layer._sync_context.get_transport(x.device).sequence_number

    assert ranks.run(2, run_rank) == [2, 2]


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("parameters", ["both", "none", "no bias", "frozen weight"])
def test_renorm_gives_the_results_of_general_norm(parameters, create_graph):
    """The first step is a warm-up, and in the others some channels are clipped."""
    options = {"max_scale": 1.2, "max_shift": 0.4, "warmup_steps": 1, "activation": "silu"}
    layer = randomize_parameters(
        syncnorm.SyncBatchRenorm(37, affine=parameters != "none", **options)
    )
    if parameters == "no bias":
        layer.bias = None
    if parameters == "frozen weight":
        layer.weight.requires_grad_(False)
    layer, twin = layer.double(), copy.deepcopy(layer).double()

    def run_renorm_step(layer, seed):
        x = create_random_tensor(3, 37, 5, seed=seed).requires_grad_()
        y, leaves = layer(x), [x, *(p for p in layer.parameters() if p.requires_grad)]
        actual = torch.autograd.grad(y.sin().sum(), leaves, create_graph=create_graph)
        if create_graph:
            actual += torch.autograd.grad(sum(each.square().sum() for each in actual), leaves)
        return y, actual, layer.state_dict()

    for seed in range(3):
        with mock.patch.object(pipeline, "_prepare", return_value=None):
            expected = run_renorm_step(twin, seed)
        torch.testing.assert_close(run_renorm_step(layer, seed), expected, rtol=1e-12, atol=1e-12)
    assert has_prepared_norm(layer) and not has_prepared_norm(twin)


@pytest.mark.parametrize("momentum", [float("inf"), float("nan"), "0.1"])
def test_a_bad_momentum_is_rejected_after_the_first_call(momentum):
    layer = create_used_layer()
    before, layer.momentum = copy.deepcopy(layer.state_dict()), momentum
    with pytest.raises(ValueError, match="`momentum` must be a finite number"):
        layer(X.clone().requires_grad_())
    assert_same_bits(layer.state_dict(), before)


@pytest.mark.parametrize("activation", [None, "relu"])
def test_input_as_its_own_residual_hits_the_cache(activation):
    layer, x = create_used_layer(activation=activation), X.clone().requires_grad_()
    expected = torch.autograd.grad(layer(x, residual=x.clone()), x, X.cos())
    for _ in range(2):
        layer(x, residual=x).backward(X.cos())
    with (
        mock.patch.object(pipeline, "_validate", None),
        mock.patch.object(CacheEntry, "match_gradient", None),
    ):
        assert_same_bits(torch.autograd.grad(layer(x, residual=x), x, X.cos()), expected)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("is_dense", [True, False])
def test_relu_after_residual_saves_the_output(kernels, is_dense, training, create_graph):
    layer = randomize_parameters(syncnorm.SyncBatchNorm(6)).double().train(training)
    x, residual = (create_random_tensor(4, 6, 10, seed=seed).requires_grad_() for seed in (1, 2))
    leaves, step = [x, residual, *layer.parameters()], 1 if is_dense else 2

    def compute_gradients(y):
        gradients = torch.autograd.grad(y.sin().sum(), leaves, create_graph=create_graph)
        if create_graph:
            gradients += torch.autograd.grad(sum(each.square().sum() for each in gradients), leaves)
        return y, gradients

    expected = compute_gradients((layer(x[..., ::step]) + residual[..., ::step]).relu())
    for _ in range(3):
        activation = Activation(RELU, saves_output=True)
        y = forward_with_activation(layer, x[..., ::step], activation, None, residual[..., ::step])
        assert y.grad_fn.saved_tensors[3].data_ptr() == y.data_ptr()
        torch.testing.assert_close(compute_gradients(y), expected)


@pytest.mark.parametrize("trained", ["weight", "bias", "residual", "x"])
@pytest.mark.parametrize("wrapper", ["data_parallel", "checkpoint"])
def test_saved_output_with_one_trained_tensor(wrapper, trained):
    """The other three are frozen. Renorm's corrections mix the gradients of weight and bias."""

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = randomize_parameters(syncnorm.SyncBatchRenorm(6)).double()

        def forward(self, x, residual):
            activation = Activation(RELU, saves_output=True)
            return forward_with_activation(self.norm, x, activation, None, residual)

    block = Block()
    unfused = copy.deepcopy(block.norm)
    x, residual = (create_random_tensor(5, 6, 10, seed=seed) for seed in (1, 2))

    def compute_gradient(layer, forward):
        tensors = {"weight": layer.weight, "bias": layer.bias, "residual": residual, "x": x}
        for name, tensor in tensors.items():
            tensor.requires_grad_(name == trained)
        y = forward(x, residual)
        return y, torch.autograd.grad(y.sin().sum(), tensors[trained]), layer.running_var

    if wrapper == "data_parallel":
        fused = syncnorm.DataParallel(block, ["cpu", "cpu"])
    else:
        fused = functools.partial(checkpoint, block, use_reentrant=False)
    for _ in range(3):  # the later steps hit the cache
        expected = compute_gradient(unfused, lambda x, residual: (unfused(x) + residual).relu())
        torch.testing.assert_close(compute_gradient(block.norm, fused), expected)
