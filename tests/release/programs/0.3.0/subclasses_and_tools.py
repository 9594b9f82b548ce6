"""Subclasses, a module that calls the function itself, patched code, masks and verification."""

import abc
import copy

import torch
from torch import nn
from torch.nn import functional as F

import syncnorm

x = torch.randn(6, 3, 4, dtype=torch.float64) + 2


class Registered(abc.ABCMeta):
    pass


class Doubling(syncnorm.SyncBatchNorm, metaclass=Registered):
    def forward(self, x):
        return super().forward(x) * 2


class Whitening(nn.Module):
    def forward(self, x):
        return F.batch_norm(x, None, None, training=True)


assert isinstance(Doubling(3), nn.BatchNorm2d)
torch.testing.assert_close(Doubling(3).double()(x), Whitening()(x) * 2)

model = nn.Sequential(nn.Conv1d(3, 3, 1), Whitening()).double()
result = syncnorm.verify(model, x)
assert not result and result.module == "1" and not result.to_dict()["ok"]
assert syncnorm.verify(syncnorm.convert(model, also=[Whitening]), x)

with syncnorm.patch():
    patched = nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(nn.BatchNorm1d(3)).double())
assert isinstance(patched[0], syncnorm.SyncBatchNorm)

whole = copy.deepcopy(patched)
with syncnorm.masked(patched, torch.arange(6) < 4):
    torch.testing.assert_close(patched(x)[:4], whole(x[:4]))
whole(x)
with syncnorm.accumulating(patched):
    for part in x.split(2):
        patched(part)
torch.testing.assert_close(patched.state_dict(), whole.state_dict())
