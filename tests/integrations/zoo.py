"""Architectures from torchvision and timm, and the checks that each must pass."""

import copy
from functools import partial

import timm
import torch
import torchvision
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import syncnorm
from tests.integrations.training import get_module_types
from tests.support.oracle import create_random_tensor

IMAGE = (3, 64, 64)


class Detector(nn.Module):
    """A detector's own loss is a mean over one rank's boxes. Its heads' outputs are per image."""

    def __init__(self, name):
        super().__init__()
        self.model = torchvision.models.get_model(name, weights_backbone=None, num_classes=3)

    def forward(self, x):
        features = list(self.model.backbone(x).values())
        return (self.model.rpn.head if hasattr(self.model, "rpn") else self.model.head)(features)


def _describe_torchvision(name, shape=IMAGE, **options):
    return partial(torchvision.models.get_model, name, num_classes=3, **options), shape


def _describe_timm(name, shape=IMAGE, **options):
    return partial(timm.create_model, name, num_classes=3, **options), shape


def _describe_segmenter(name):
    return _describe_torchvision(name, weights_backbone=None)


def _describe_detector(name):
    return partial(Detector, name), IMAGE


ZOO = {
    "resnet18": _describe_torchvision("resnet18"),
    "resnext50": _describe_torchvision("resnext50_32x4d"),
    "densenet121": _describe_torchvision("densenet121"),
    "vgg11_bn": _describe_torchvision("vgg11_bn", (3, 32, 32)),
    "googlenet": _describe_torchvision("googlenet", init_weights=True),
    "mobilenet_v2": _describe_torchvision("mobilenet_v2"),
    "shufflenet_v2": _describe_torchvision("shufflenet_v2_x0_5"),
    "mnasnet": _describe_torchvision("mnasnet0_5"),
    "efficientnet_b0": _describe_torchvision("efficientnet_b0"),
    "regnet_y": _describe_torchvision("regnet_y_400mf"),
    "r2plus1d_18 (video)": _describe_torchvision("r2plus1d_18", (3, 4, 16, 16)),
    "lraspp (segmentation)": _describe_segmenter("lraspp_mobilenet_v3_large"),
    "deeplabv3 (segmentation)": _describe_segmenter("deeplabv3_mobilenet_v3_large"),
    "ssdlite (detection)": _describe_detector("ssdlite320_mobilenet_v3_large"),
    "faster_rcnn (detection)": _describe_detector("fasterrcnn_mobilenet_v3_large_320_fpn"),
    "retinanet (detection)": _describe_detector("retinanet_resnet50_fpn"),
    "timm mobilenetv3": _describe_timm("mobilenetv3_small_050"),
    "timm efficientnetv2": _describe_timm("tf_efficientnetv2_b0"),
    "timm resnest": _describe_timm("resnest14d"),
    "timm regnetz": _describe_timm("regnetz_b16"),
    "timm ghostnet": _describe_timm("ghostnet_050", drop_rate=0.0),
    "timm repvgg": _describe_timm("repvgg_a0"),
    "timm hrnet": _describe_timm("hrnet_w18_small"),
    "timm dpn": _describe_timm("dpn48b"),
    "timm cspdarknet": _describe_timm("cs3darknet_focus_m"),
    "timm mobilevit": _describe_timm("mobilevit_xxs"),
    "timm levit": _describe_timm("levit_128s", img_size=64),
    "timm efficientvit": _describe_timm("efficientvit_b0"),
    "timm fastvit": _describe_timm("fastvit_t8"),
}
PRETRAINED = {
    "timm resnet18, pretrained": (partial(timm.create_model, "resnet18.a1_in1k", True), IMAGE)
}


def build_model(name):
    """The model in float64, with nothing random in its forward, and a batch of four."""
    build, shape = {**ZOO, **PRETRAINED}[name]
    torch.manual_seed(0)
    model = build().double()
    for module in model.modules():
        if isinstance(module, nn.Dropout | nn.Dropout2d | torchvision.ops.StochasticDepth):
            module.p = 0.0
        if name in ZOO and isinstance(module, nn.modules.batchnorm._BatchNorm):
            nn.init.uniform_(module.weight, 0.5, 1.5)  # a weight of zero would hide its branch
            nn.init.uniform_(module.bias, -0.5, 0.5)
            module.momentum = None  # so that one step leaves statistics that fit
    return model, create_random_tensor(4, *shape)


def compute_outputs(model, x):
    return [leaf for leaf in tree_leaves(model(x)) if isinstance(leaf, Tensor)]


def compute_digest(tensor):
    """Four random projections stand for a large tensor between processes."""
    if tensor.numel() <= 4096:
        return tensor
    rows = tensor.reshape(len(tensor), -1)
    return rows @ create_random_tensor(rows.shape[1], 4)


def run_training_step(model, x, share):
    """Outputs, gradients and buffers after one step on `x[share]`."""
    ys = compute_outputs(model.train(), x[share])
    sum((y * create_random_tensor(len(x), *y.shape[1:])[share]).sum() for y in ys).backward()
    gradients = {
        n: compute_digest(p.grad) for n, p in model.named_parameters() if p.grad is not None
    }
    return [y.detach() for y in ys], gradients, {n: b.clone() for n, b in model.named_buffers()}


def assert_near(actual, expected, scale=None):
    """Within 1e-8 of the largest value: deep networks amplify float64's rounding."""
    scale = scale or max(float(leaf.abs().max()) for leaf in tree_leaves(expected))
    assert scale > 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-8 * scale)


def check_architecture(ranks, name):
    shares = [slice(0, 3), slice(3, 4)]

    def run_rank(rank):
        model, x = build_model(name)
        return [
            run_training_step(syncnorm.convert(copy.deepcopy(model), fuse=fuse), x, shares[rank])
            for fuse in (False, True)
        ]

    model, x = build_model(name)
    ys, gradients, buffers = run_training_step(model, x, slice(None))
    for first, second in zip(*ranks.run(2, run_rank), strict=True):
        assert_near([torch.cat(pair) for pair in zip(first[0], second[0], strict=True)], ys)
        assert_near({n: first[1][n] + second[1][n] for n in first[1]}, gradients)
        torch.testing.assert_close(first[2], buffers, rtol=1e-8, atol=1e-10)
        torch.testing.assert_close(first[2], second[2], rtol=0, atol=0)

    original, keys = get_module_types(model), list(model.state_dict())
    norms = [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    with torch.no_grad():
        expected = compute_outputs(model.eval(), x)
        for fuse in (False, True):
            syncnorm.convert(model, fuse=fuse)
            assert norms and all(isinstance(norm, syncnorm.SyncBatchNorm) for norm in norms)
            assert list(model.state_dict()) == keys
            assert_near(compute_outputs(model, x), expected)
            assert get_module_types(syncnorm.revert(model)) == original
            torch.testing.assert_close(compute_outputs(model, x), expected, rtol=0, atol=0)
