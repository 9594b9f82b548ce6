"""No kernel gets the address of a tensor whose values are not there. A crash would end the rank."""

import itertools
import os

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import syncnorm
from tests.ops import tensor_changes
from tests.support.oracle import assert_close, create_random_tensor
from tests.support.split import randomize_parameters
from tests.support.threads import collect_thread_outcomes

X, GRAD = (create_random_tensor(4, 6, 5, seed=seed) for seed in (0, 1))
MASK = X[:, 0] > -0.5
PLACES = ["x", "weight", "bias", "running_mean", "running_var", "residual", "grad"]
first_or_repeated = pytest.mark.parametrize("repeated", [False, True])


def negate_lazily(tensor):
    return torch._neg_view(-tensor.detach())


def run_step(layer, change=lambda name, tensor: tensor):
    for name in ("weight", "bias"):
        setattr(layer, name, nn.Parameter(change(name, getattr(layer, name))))
    for name in ("running_mean", "running_var"):
        setattr(layer, name, change(name, getattr(layer, name)))
    x, residual = (change(name, X.clone()).requires_grad_() for name in ("x", "residual"))
    y = layer(x, MASK, residual)
    leaves = (x, residual, layer.weight, layer.bias)
    return [y, *torch.autograd.grad(y, leaves, change("grad", GRAD.clone())), *layer.buffers()]


def create_layers(repeated, training=True):
    pair = [
        randomize_parameters(syncnorm.SyncBatchNorm(6, activation="silu").double())
        for _ in range(2)
    ]
    for layer in pair:
        layer.train(training)
        for _ in range(repeated):
            run_step(layer)
    return pair


@first_or_repeated
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("place", PLACES)
def test_lazy_negation(place, training, repeated):
    layer, twin = create_layers(repeated, training)
    actual = run_step(layer, lambda name, t: negate_lazily(t) if name == place else t)
    torch.testing.assert_close(actual, run_step(twin))


def test_a_storage_that_is_freed_or_shrunk_is_rejected(ranks):
    def run_rank(rank):
        for repeated, place, keep in itertools.product((0, 1), PLACES, (0, 8)):
            layer, _ = create_layers(repeated)

            def change(name, tensor, place=place, keep=keep):
                if name == place:
                    tensor.untyped_storage().resize_(keep)
                return tensor

            with pytest.raises(RuntimeError, match=r"batch norm.* storage of only"):
                run_step(layer, change)
            assert layer.num_batches_tracked == repeated + (place == "grad")

    ranks.run(1, run_rank)


@pytest.mark.parametrize("statistics", ["pooled", "neighbor"])  # with a plan, and without
def test_what_changes_between_forward_and_backward(ranks, statistics):
    def run_rank(rank):
        def compute_gradient(run_before_backward=lambda x: None):
            x = X.clone().requires_grad_()
            y = layer(x, MASK)
            run_before_backward(x)
            return torch.autograd.grad(y, x, GRAD)[0]

        layer = randomize_parameters(syncnorm.SyncBatchNorm(6, statistics=statistics).double())
        expected = compute_gradient()
        with saved_tensors_hooks(lambda t: t, tensor_changes.wrap):
            assert_close(compute_gradient().a, expected)
        with saved_tensors_hooks(lambda t: t.bfloat16(), lambda t: t.float()):
            assert_close(compute_gradient(), expected, torch.bfloat16)
        with pytest.raises(syncnorm.SyncNormError, match=r"\(4, 9, 5\) in backward"):
            compute_gradient(lambda x: setattr(x, "data", torch.ones(4, 9, 5).double()))
        with pytest.raises(syncnorm.SyncNormError, match="storage of only 0 bytes"):
            compute_gradient(lambda x: layer.weight.untyped_storage().resize_(0))

    ranks.run(1, run_rank)


def test_fsdp_with_a_loss_on_a_feature_that_a_hook_took(ranks):
    def run_rank(rank):
        model = syncnorm.convert(nn.Sequential(nn.BatchNorm1d(6), nn.Conv1d(6, 2, 1))).double()
        features = []
        model[0].register_forward_hook(lambda layer, inputs, y: features.append(y))
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)), reshard_after_forward=True)
        model(X.chunk(2)[rank])
        with pytest.raises(syncnorm.SyncNormError, match="FSDP"):
            features[0].sin().sum().backward()

    ranks.run(2, run_rank)


@pytest.mark.parametrize("options", [{"eps": -1}, {"eps": None}, {"momentum": "0.1"}])
@pytest.mark.parametrize("kind", ["BatchNorm", "BatchRenorm", "InstanceNorm"])
def test_invalid_options_raise(kind, options):
    ((name, value),) = options.items()
    make = getattr(syncnorm, f"Sync{kind}")
    with pytest.raises(ValueError, match=f"`{name}` must be"):
        make(6, **options)
    layer = make(6).double()
    setattr(layer, name, value)
    if name == "eps" or kind != "InstanceNorm":
        with pytest.raises(ValueError, match=f"`{name}` must be"):
            layer(X)


@pytest.mark.parametrize("options", [{}, {"statistics": "neighbor"}, {"ghost_batch": 4}])
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_backward_does_not_pair_with_that_of_another_forward(options, create_graph):
    def run_rank(rank, group):
        layer = syncnorm.SyncBatchNorm(6, process_group=group, **options).double()
        xs = [(X + step).requires_grad_() for step in range(2)]
        outputs = [layer(x) for x in xs]
        torch.autograd.grad(outputs[rank], xs[rank], GRAD, create_graph=create_graph)

    for outcome in collect_thread_outcomes(2, run_rank):
        assert isinstance(outcome, syncnorm.SyncNormError) and "out of step" in str(outcome)


def test_a_search_for_changes_that_crash_or_give_wrong_results(ranks):
    """In a child process, where dying by a signal fails the test. `make stress` searches longer."""
    cases = 20_000 if os.environ.get("STRESS") == "full" else 400
    seed = int(os.environ.get("SEED") or 0)
    compared, refused = ranks.run(
        1, lambda rank: tensor_changes.run_random_search(seed, cases), timeout=900
    )[0]
    assert compared > cases / 2 and refused > 0
