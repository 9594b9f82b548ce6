"""Means, gathers and `whole_batch` under DDP give the loss and gradients of one process."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import syncnorm
from syncnorm import functional

if not dist.is_initialized():
    dist.init_process_group("gloo")
x, labels = torch.randn(8, 4, dtype=torch.float64), torch.randint(3, (8,))
is_real = torch.arange(8) % 3 > 0
local = slice(0, 6) if dist.get_rank() == 0 else slice(6, 8)


class Centering(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


def compute_decorrelation_loss(features):
    return (features.T @ features / len(features) - torch.eye(3)).square().sum()


plain = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), Centering(), nn.Linear(4, 3)).double()
model = syncnorm.convert(copy.deepcopy(plain), whole_batch=[Centering])
wrapped = nn.parallel.DistributedDataParallel(model)

logits = wrapped(x[local])
losses = F.cross_entropy(logits, labels[local], reduction="none")
loss = functional.mean(losses, mask=is_real[local])
loss = loss + functional.mean((logits @ functional.gather(logits).T).logsumexp(1))
loss = loss + syncnorm.whole_batch(compute_decorrelation_loss)(logits)
loss.backward()

logits = plain(x)
expected = F.cross_entropy(logits[is_real], labels[is_real])
expected = expected + (logits @ logits.T).logsumexp(1).mean() + compute_decorrelation_loss(logits)
expected.backward()
torch.testing.assert_close(loss, expected)
torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, plain)))

assert functional.sum(labels[local] == 1) == (labels == 1).sum()
assert functional.amax(x[local]) == x.max()
whitened = (x - x.mean()) / (x.var() + 1e-8).sqrt()
torch.testing.assert_close(functional.whiten(x[local]), whitened[local])
