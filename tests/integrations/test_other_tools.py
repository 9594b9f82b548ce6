"""Tools that look for norms by their class, and tools that replace them."""

import copy

import pytest
import torch
from timm.layers import convert_sync_batchnorm, freeze_batch_norm_2d
from torch import nn
from torchvision.ops._utils import split_normalization_params

import syncnorm
from tests.support.nets import create_small_cnn
from tests.support.oracle import assert_close, create_random_tensor
from tests.support.threads import run_on_threads

X = create_random_tensor(6, 3, 6, 6)
PUBLIC_NORMS = tuple(cls for name, cls in vars(nn).items() if "Norm" in name)
BATCH_NORMS = {
    "built": lambda: syncnorm.SyncBatchNorm(3),
    "built with an activation": lambda: syncnorm.SyncBatchNorm(3, activation="relu"),
    "renorm": lambda: syncnorm.SyncBatchRenorm(3),
    "converted": lambda: syncnorm.convert(nn.BatchNorm2d(3)),
    "converted from PyTorch's": lambda: syncnorm.convert(nn.SyncBatchNorm(3)),
}
SAMPLE_NORMS = {
    "group": lambda: syncnorm.SyncGroupNorm(1, 3),
    "instance": lambda: syncnorm.SyncInstanceNorm(3, affine=True),
}


@pytest.mark.parametrize("name", BATCH_NORMS | SAMPLE_NORMS)
def test_weight_decay_rules_find_the_layer(name):
    layer = (BATCH_NORMS | SAMPLE_NORMS)[name]()
    assert isinstance(layer, PUBLIC_NORMS)
    exempt, decayed = split_normalization_params(layer, list(PUBLIC_NORMS))
    assert len(exempt) == 2 and not decayed


def test_ddp_accepts_every_layer_on_the_cpu(ranks):
    def run_rank(rank):
        layers = [build() for build in (BATCH_NORMS | SAMPLE_NORMS).values()]
        return type(nn.parallel.DistributedDataParallel(nn.Sequential(*layers)).module)

    assert ranks.run(2, run_rank) == [nn.Sequential] * 2


@pytest.mark.parametrize("name", BATCH_NORMS)
@pytest.mark.torchscript
def test_fvcore_precise_batch_norm(name):
    from fvcore.nn import get_bn_modules, update_bn_stats

    layer, plain = BATCH_NORMS[name]().double(), nn.BatchNorm2d(3).double()
    assert isinstance(layer, syncnorm.SyncBatchNorm) and get_bn_modules(layer) == [layer]
    for each in (layer, plain):
        update_bn_stats(each, X.chunk(2), 2)
    assert_close(layer.running_var, plain.running_var)


def test_a_converted_layer_has_only_the_dimensions_that_it_had():
    (group,) = run_on_threads(1, lambda rank, group: group)
    model = syncnorm.convert(
        nn.Sequential(nn.BatchNorm1d(3), nn.InstanceNorm1d(3)), sample_group=group
    )
    assert isinstance(model[0], syncnorm.SyncBatchNorm) and isinstance(model[0], nn.BatchNorm1d)
    assert isinstance(model[1], syncnorm.SyncInstanceNorm) and isinstance(
        model[1], nn.InstanceNorm1d
    )
    others = nn.BatchNorm2d, nn.BatchNorm3d, nn.InstanceNorm2d, syncnorm.SyncBatchRenorm
    assert not any(isinstance(layer, others) for layer in model)


@pytest.mark.parametrize(
    "converter", [nn.SyncBatchNorm.convert_sync_batchnorm, convert_sync_batchnorm]
)
def test_other_converters_keep_a_layers_own_activation(converter):
    model = nn.Sequential(syncnorm.SyncBatchNorm(3, activation=nn.LeakyReLU(0.3))).double()
    expected, keys = model(X), list(model.state_dict())
    assert converter(model)[0].activation == "leaky_relu" and list(model.state_dict()) == keys
    assert_close(model(X), expected)
    assert_close(copy.deepcopy(syncnorm.convert(model))(X), expected)


@pytest.mark.parametrize(("affine", "tracked"), [(True, False), (False, True), (False, False)])
def test_the_converter_keeps_the_activation_of_that_layer_alone(affine, tracked):
    def build(**options):
        return syncnorm.SyncBatchNorm(3, affine=affine, track_running_stats=tracked, **options)

    model = nn.Sequential(build(activation=nn.LeakyReLU(0.3)), build()).double()
    expected, converter = model(X), nn.SyncBatchNorm.convert_sync_batchnorm
    if affine or tracked:
        assert_close(converter(model[0])(X), model[0](X))
    assert_close(converter(model)(X), expected)


@pytest.mark.parametrize(
    "layer",
    [
        syncnorm.SyncBatchRenorm(3),
        syncnorm.SyncBatchNorm(3, ghost_batch=2),
        syncnorm.SyncBatchNorm(3, statistics="detached"),
    ],
)
def test_torch_converter_keeps_the_options(layer):
    model, x = nn.Sequential(copy.deepcopy(layer)).double(), X[:4].clone().requires_grad_()
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model))
    assert repr(converted) == repr(model)
    actual, expected = converted(x), model(x)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(y, x, x.cos())[0] for y in (actual, expected)))


@pytest.mark.parametrize("tool", [freeze_batch_norm_2d, lambda m: m.__setitem__(0, nn.Identity())])
def test_replacement_without_the_activation_raises(tool):
    model = nn.Sequential(layer := syncnorm.SyncBatchNorm(3, activation="relu"))
    with pytest.raises(syncnorm.SyncNormError, match=r"activation='relu'.*fuse=True"):
        tool(model)
    assert model[0] is layer
    model[0] = None
    model[0] = nn.Identity()


def test_timm_cannot_freeze_a_bare_layer_with_an_activation():
    from timm.layers.norm_act import freeze_batch_norm_2d

    with pytest.raises(syncnorm.SyncNormError, match=r"activation='relu'.*fuse=True"):
        freeze_batch_norm_2d(syncnorm.SyncBatchNorm(3, activation="relu"))
    layer = syncnorm.SyncBatchNorm(3).eval()
    torch.testing.assert_close(freeze_batch_norm_2d(layer)(X.float()), layer(X.float()))


def test_replacement_that_keeps_the_activation_is_accepted():
    layer = syncnorm.SyncBatchNorm(3, activation="relu")
    for new in (layer, nn.Sequential(layer), nn.Sequential(nn.BatchNorm2d(3), nn.ReLU())):
        model = nn.Sequential(layer)
        model[0] = new
        assert model(X.float()).min() == 0


@pytest.mark.torchscript
def test_operation_counters_count_a_reverted_copy_as_the_plain_model():
    from fvcore.nn import FlopCountAnalysis

    def count_operations(model):
        return FlopCountAnalysis(model, X).unsupported_ops_warnings(False).by_module()

    model = syncnorm.convert(create_small_cnn(), fuse=True)
    assert count_operations(syncnorm.revert(copy.deepcopy(model))) == count_operations(
        create_small_cnn()
    )
    # fvcore traces the model, so it also counts a converted one in eval mode.
    assert count_operations(model.eval()) == count_operations(create_small_cnn().eval())
