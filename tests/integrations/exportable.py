"""Every way a synchronized layer gets into a model, in float32 with statistics worth exporting."""

import torch
from timm.layers import BatchNormAct2d
from torch import nn

import syncnorm
from tests.support.oracle import create_random_tensor
from tests.support.split import randomize_parameters


def create_images(count=4):
    return create_random_tensor(count, 3, 8, 8, seed=count, dtype=torch.float32) + 1


def _wrap_in_convolutions(norm, after=None):
    return nn.Sequential(nn.Conv2d(3, 4, 3), norm, after or nn.Identity(), nn.Conv2d(4, 2, 3))


def _create_plain_layers():
    return _wrap_in_convolutions(nn.BatchNorm2d(4), nn.ReLU())


_BUILDERS = {
    "converted": lambda: syncnorm.convert(_create_plain_layers()),
    "fused": lambda: syncnorm.convert(_create_plain_layers(), fuse=True),
    "timm": lambda: syncnorm.convert(_wrap_in_convolutions(BatchNormAct2d(4))),
    "timm fused": lambda: syncnorm.convert(_wrap_in_convolutions(BatchNormAct2d(4)), fuse=True),
    "direct": lambda: _wrap_in_convolutions(syncnorm.SyncBatchNorm(4), nn.ReLU()),
    "direct with activation": lambda: _wrap_in_convolutions(
        syncnorm.SyncBatchNorm(4, activation="relu")
    ),
}
KINDS = list(_BUILDERS)


def _create_with_statistics(build):
    torch.manual_seed(0)
    model = build()
    randomize_parameters(model[1])
    model[1].running_mean.copy_(create_random_tensor(4, seed=1) / 4)
    model[1].running_var.copy_(create_random_tensor(4, seed=2).exp())
    return model.eval()


def create_model(kind):
    return _create_with_statistics(_BUILDERS[kind])


def create_plain_model():
    """The function that every kind computes, in PyTorch's own layers."""
    return _create_with_statistics(_create_plain_layers)
