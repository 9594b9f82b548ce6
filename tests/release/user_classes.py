"""Classes as a user would write them. Stored pickles name them, so they must stay in this file."""

import torch
from torch import nn
from torch.nn import functional as F

import syncnorm


class NormThenTanh(nn.BatchNorm2d):
    """A subclass that counts batches and calls the function itself."""

    def forward(self, x):
        if self.training:
            self.num_batches_tracked.add_(1)
        tensors = self.running_mean, self.running_var, self.weight, self.bias
        return F.batch_norm(x, *tensors, self.training, self.momentum, self.eps).tanh()


class TorchSyncSubclass(nn.SyncBatchNorm):
    def forward(self, x):
        return super().forward(x) + 1


class SyncnormSubclass(syncnorm.SyncBatchNorm):
    def forward(self, x):
        return super().forward(x) * 2


class MaskedResidual(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, x):
        return self.norm(x, x[:, 0] > -0.5, x.cos())


class FunctionalNorm(nn.Module):
    """No norm class at all, so it is converted through `also=`."""

    def __init__(self, channels):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(channels))
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("var", torch.ones(channels))

    def forward(self, x):
        return F.batch_norm(x, self.mean, self.var, self.gain, None, self.training)


class RenormSubclass(syncnorm.SyncBatchRenorm):
    def forward(self, x):
        return super().forward(x) * 2


class RunningNormSubclass(syncnorm.RunningNorm):
    def forward(self, x):
        return super().forward(x) + 1


class BatchCentering(nn.Module):
    """It reduces over the batch by itself, so it is converted through `whole_batch=`."""

    def forward(self, x, scale=1.0):
        return center_batch(x, scale)[0]


def center_batch(x, scale):
    return (x - x.mean(0)) * scale, x.mean(0)
