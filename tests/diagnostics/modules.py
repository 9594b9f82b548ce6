"""Modules that compute batch statistics without a batch norm layer, and some that only seem to."""

import torch
from torch import nn
from torch.nn import functional as F


class CallsTheFunction(nn.Module):
    """A conditional batch norm, as GANs write it."""

    def __init__(self, channels):
        super().__init__()
        self.gain = nn.Linear(channels, channels)

    def forward(self, x):
        return F.batch_norm(x, None, None, training=self.training) * (1 + self.gain(x))


class LocalMeanSubtraction(nn.Module):
    """The difference first shows in the output of `after`, which is not to blame."""

    def __init__(self, channels):
        super().__init__()
        self.after = nn.Linear(channels, channels)

    def forward(self, x):
        return self.after(self.subtract_mean(x))

    def subtract_mean(self, x):
        return x - x.mean(dim=0)


class UsesItsChildsTensors(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.norm = nn.BatchNorm1d(channels)

    def forward(self, x):
        norm = self.norm
        return F.batch_norm(x, norm.running_mean, norm.running_var, norm.weight, norm.bias, True)


class ChannelsFirstLayerNorm(nn.Module):
    def forward(self, x):
        return (x - x.mean(1, keepdim=True)) / torch.std(x, 1, keepdim=True)


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


def wrap_between_norms(module, width=4):
    """`module` at path "3.0", between two norms."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        first = (nn.Linear(3, width), nn.BatchNorm1d(width), nn.ReLU(inplace=True))
        last = (nn.Linear(width, width), nn.BatchNorm1d(width), nn.Linear(width, 2))
    return nn.Sequential(*first, nn.Sequential(module), *last)
