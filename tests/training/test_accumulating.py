import copy
import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import syncnorm
from tests.support.nets import NormThenTanh, assert_same_state
from tests.support.norms import NORMS
from tests.support.oracle import assert_close, create_random_tensor
from tests.support.threads import run_on_threads

X = create_random_tensor(16, 6, 4, 3) + torch.arange(16.0).view(-1, 1, 1, 1)


@pytest.mark.parametrize("momentum", [0.3, None])
@pytest.mark.parametrize("norm", [nn.BatchNorm2d, NormThenTanh])
def test_micro_batches_on_two_ranks_make_the_update_of_one_batch(kernels, norm, momentum):
    plain = norm(6, momentum=momentum).double()

    def run_on_rank(rank, group):
        layer = syncnorm.convert(copy.deepcopy(plain), group)
        layer(X.cos().chunk(2)[rank])  # leaves a plan behind
        with syncnorm.accumulating(layer):
            for batch in X.split([3, 8, 5]):
                x = batch.tensor_split([3])[rank].requires_grad_()
                with syncnorm.accumulating(layer):
                    y = checkpoint(layer, x, use_reentrant=False)
                y.sin().sum().backward()
            assert layer.num_batches_tracked == 1
        return layer, y

    results = run_on_threads(2, run_on_rank)
    assert_close(torch.cat([y for _, y in results]), copy.deepcopy(plain)(X[-5:]))
    plain(X.cos())
    plain(X)
    for layer, _ in results:
        assert_same_state(layer, plain)


@pytest.mark.parametrize("name", ["tracking instance", "renorm", "ghost"])
def test_other_norms(name):
    layer, whole = (NORMS[name][0]().double() for _ in range(2))
    with syncnorm.accumulating(layer):
        for batch in X.split([4, 12]):
            layer(batch)
    whole(X)
    assert_same_state(layer, whole)


def test_replicas():
    layer, plain = syncnorm.SyncBatchNorm(6).double(), nn.BatchNorm2d(6).double()
    with syncnorm.accumulating(syncnorm.DataParallel(layer, ["cpu"] * 3)) as model:
        for batch in X.split(8):
            model(batch)
    plain(X)
    assert_same_state(layer, plain)


def test_exception_or_a_nan_leaves_the_old_statistics():
    layer = syncnorm.SyncBatchNorm(6).double()
    with pytest.raises(KeyError), syncnorm.accumulating(layer):
        layer(X)
        raise KeyError
    with syncnorm.accumulating(layer):
        layer(X)
        layer(X * math.nan)
    with syncnorm.accumulating(layer):
        layer.eval()(X)
    assert_same_state(layer, nn.BatchNorm2d(6))
    assert layer.skipped_updates == 1
    layer.train()(X)
    assert layer.num_batches_tracked == 1


def test_micro_batch_that_raises_enters_no_statistics(kernels):
    layer, plain = syncnorm.SyncBatchNorm(6).double(), nn.BatchNorm2d(6).double()
    with syncnorm.accumulating(layer):
        layer(X)
        with pytest.raises(ValueError, match="more than 1 value"):
            layer(X, X[:, 0] == X[0, 0, 0, 0])
    plain(X)
    assert_same_state(layer, plain)


@pytest.mark.parametrize(("domain", "momentum"), [(1, 0.1), (0, 0.5)])
def test_forward_with_other_buffers_or_another_momentum_raises(domain, momentum):
    class TwoDomains(nn.BatchNorm2d):
        def forward(self, x):
            buffers = [(self.running_mean, self.running_var), other][domain]
            return nn.functional.batch_norm(x, *buffers, training=True, momentum=momentum)

    layer, other = syncnorm.convert(TwoDomains(6)), (torch.zeros(6), torch.ones(6))
    with pytest.raises(syncnorm.SyncNormError, match="other ones"), syncnorm.accumulating(layer):
        layer(X.float())
    assert_same_state(layer, nn.BatchNorm2d(6))


def test_listed_module_that_starts_training_inside_the_block_raises():
    class Calling(nn.Module):
        def forward(self, x):
            return nn.functional.batch_norm(x, *buffers, training=self.training)

    module, buffers = syncnorm.convert(Calling(), also=[Calling]), (torch.zeros(6), torch.ones(6))
    with syncnorm.accumulating(module.eval()):
        module(X.float())
        with pytest.raises(syncnorm.SyncNormError, match="cannot defer"):
            module.train()(X.float())
    assert not buffers[0].any()


def test_model_that_is_not_converted_raises():
    with pytest.raises(syncnorm.SyncNormError, match=r"'0'.*convert"):
        syncnorm.accumulating(nn.Sequential(nn.BatchNorm1d(2))).__enter__()


def test_block_inside_a_compiled_step():
    layer, plain = syncnorm.SyncBatchNorm(6).double(), nn.BatchNorm2d(6).double()

    def step(x):
        with syncnorm.accumulating(layer):
            return [layer(part) for part in x.split(8)]

    torch.compiler.reset()
    for x in (X, X.cos()):
        torch.compile(step, backend="aot_eager")(x)
        plain(x)
        assert_same_state(layer, plain)


@pytest.mark.parametrize("called_again", [False, True])
def test_layer_that_is_pruned_inside_the_block(called_again):
    layer = syncnorm.SyncBatchNorm(6, affine=False)
    with (
        pytest.raises((ValueError, syncnorm.SyncNormError), match="channels"),
        syncnorm.accumulating(layer),
    ):
        layer(torch.randn(4, 6))
        layer.running_mean, layer.running_var = torch.zeros(2), torch.ones(2)
        if called_again:
            layer(torch.randn(4, 2))
    assert not layer.running_mean.any() and layer.num_batches_tracked == 0


def test_unconverted_instance_norm_with_running_statistics_raises():
    model = nn.Sequential(nn.InstanceNorm1d(2), nn.InstanceNorm1d(2, track_running_stats=True))
    error = pytest.raises(syncnorm.SyncNormError, match="norms '1', so each micro-batch")
    with error, syncnorm.accumulating(model):
        pass
