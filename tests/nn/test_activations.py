import pickle

import pytest
import torch
from torch import nn

import syncnorm
from tests.support.oracle import ACTIVATIONS, assert_close, create_random_tensor

MODULES = {"gelu": nn.GELU(), "gelu_tanh": nn.GELU("tanh"), "mish": nn.Mish()}


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("by_name", [True, False])
def test_an_activation_survives_pickling_and_revert(name, by_name):
    x = create_random_tensor(6, 3, 5)
    expected = ACTIVATIONS[name](nn.BatchNorm1d(3).double()(x))
    layer = syncnorm.SyncBatchNorm(3, activation=name if by_name else MODULES[name]).double()
    layer = pickle.loads(pickle.dumps(layer))
    assert layer.activation == name
    assert_close(layer(x), expected)
    assert_close(syncnorm.revert(nn.Sequential(layer))(x), expected)


@pytest.mark.parametrize("name", MODULES)
def test_following_module_is_fused_and_restored(name):
    model = nn.Sequential(nn.BatchNorm1d(3), MODULES[name]).double()
    x = create_random_tensor(6, 3, 5)
    expected = model(x)
    model = syncnorm.convert(model, fuse=True)
    assert model[0].activation == name
    assert_close(model(x), expected)
    assert repr(syncnorm.revert(model)[1]) == repr(MODULES[name])


def test_unknown_gelu_approximation_raises():
    with pytest.raises(ValueError, match="Cannot fuse"):
        syncnorm.SyncBatchNorm(3, activation=nn.GELU("sigmoid"))


def test_a_lone_layer_without_tensors_keeps_its_activation_through_the_converter():
    layer = syncnorm.SyncBatchNorm(3, affine=False, track_running_stats=False, activation="relu")
    x = torch.randn(8, 3)
    torch.testing.assert_close(nn.SyncBatchNorm.convert_sync_batchnorm(layer)(x), layer(x))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
@pytest.mark.parametrize("samples", [4, 0])
@pytest.mark.parametrize(
    "build",
    [
        lambda: syncnorm.SyncBatchNorm(4, activation="silu"),
        lambda: syncnorm.SyncGroupNorm(2, 4, activation="silu"),
        lambda: syncnorm.SyncInstanceNorm(4, activation="silu"),
    ],
)
def test_a_reverted_layer_takes_the_masks_that_it_took_before(build, samples, dtype):
    x, mask = create_random_tensor(4, 4, 5), (create_random_tensor(4, 5, seed=1) > -1).to(dtype)
    expected = build().double()(x, mask)
    plain = syncnorm.revert(build().double())
    assert_close(plain(x[:samples], mask[:samples]), expected[:samples])
