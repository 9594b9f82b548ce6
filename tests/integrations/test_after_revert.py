"""Tools that accept only PyTorch's own classes."""

import io

import pytest
import torch
from torch.ao import quantization
from torch.ao.quantization import quantize_fx
from torch.fx.experimental import optimization

import syncnorm
from tests.integrations.exportable import KINDS, create_images, create_model, create_plain_model

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.ao.quantization is deprecated",
    "ignore:Please use quant_min and quant_max",
    "ignore:torch.quantize_per_tensor.* are deprecated",
)
WITH_STOCK_LAYERS = pytest.mark.parametrize("kind", ["converted", "fused", "direct"])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.torchscript
def test_torchscript(kind):
    stored = io.BytesIO()
    torch.jit.save(torch.jit.script(syncnorm.revert(create_model(kind))), stored)
    scripted, plain = torch.jit.load(io.BytesIO(stored.getvalue())), create_plain_model()
    for training in (False, True, False):
        torch.testing.assert_close(
            scripted.train(training)(create_images()), plain.train(training)(create_images())
        )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.torchscript
def test_torchscript_before_revert_suggests_revert(kind):
    with pytest.raises(syncnorm.SyncNormError, match=r"syncnorm\.revert"):
        torch.jit.script(create_model(kind))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.torchscript
def test_freezing_folds_the_norm_into_the_convolution(kind):
    frozen = torch.jit.freeze(torch.jit.script(syncnorm.revert(create_model(kind))))
    assert "batch_norm" not in str(frozen.graph)
    torch.testing.assert_close(frozen(create_images()), create_plain_model()(create_images()))


@WITH_STOCK_LAYERS
@pytest.mark.parametrize(
    "fold",
    [lambda model: quantization.fuse_modules(model, ["0", "1", "2"]), optimization.fuse],
    ids=["fuse_modules", "fx"],
)
def test_conv_bn_fusion(kind, fold):
    folded = fold(syncnorm.revert(create_model(kind)))
    assert not any("running_var" in name for name in folded.state_dict())
    torch.testing.assert_close(folded(create_images()), create_plain_model()(create_images()))


def test_a_layer_built_with_an_activation_is_not_one_that_fuse_modules_knows():
    with pytest.raises(AssertionError, match=r"did not find fuser method.*PlainBatchNorm"):
        quantization.fuse_modules(
            syncnorm.revert(create_model("direct with activation")), ["0", "1"]
        )


def quantize_eagerly(model):
    model = quantization.QuantWrapper(quantization.fuse_modules(model, ["0", "1", "2"]))
    model.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    model = quantization.prepare(model)
    model(create_images(16))
    return quantization.convert(model)


def quantize_with_fx(model):
    mapping = quantization.get_default_qconfig_mapping(torch.backends.quantized.engine)
    model = quantize_fx.prepare_fx(model, mapping, (create_images(),))
    model(create_images(16))
    return quantize_fx.convert_fx(model)


@WITH_STOCK_LAYERS
@pytest.mark.parametrize("quantize", [quantize_eagerly, quantize_with_fx])
def test_quantization_gives_the_integers_of_the_plain_model(kind, quantize):
    quantized = quantize(syncnorm.revert(create_model(kind)))
    assert any(
        isinstance(m, torch.ao.nn.intrinsic.quantized.ConvReLU2d) for m in quantized.modules()
    )
    assert torch.equal(quantized(create_images()), quantize(create_plain_model())(create_images()))
