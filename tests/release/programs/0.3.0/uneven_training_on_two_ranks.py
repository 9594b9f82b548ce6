"""Loaders of different lengths under DDP, with the tools around a training loop."""

import copy

import torch
import torch.distributed as dist
from torch import nn

import syncnorm

if not dist.is_initialized():
    dist.init_process_group("gloo")
rank, data = dist.get_rank(), torch.randn(3, 8, 3, dtype=torch.float64) + 2
plain = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 1)).double()
model = syncnorm.convert(copy.deepcopy(plain), fuse=True, portable=True)
wrapped = nn.parallel.DistributedDataParallel(model, forward_sync_buffers=False)
loader = [[data[0, :3], data[1, :3], data[2]], [data[0, 3:], data[1, 3:]]][rank]

optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
with syncnorm.monitor(model, every=1) as monitor:
    for batch, weight in syncnorm.even_batches(loader).weighted():
        optimizer.zero_grad()
        (wrapped(batch).square().sum() * weight).backward()
        optimizer.step()
assert monitor.metrics()["syncnorm/max_gap"] >= monitor.metrics()["syncnorm/gap/1"] > 0
assert not syncnorm.check(wrapped)
assert [layer.synchronized for layer in syncnorm.summary(model)] == [True]

optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
for batch in data:
    optimizer.zero_grad()
    plain(batch).square().mean().backward()
    optimizer.step()
torch.save(model, f"model{rank}.pt")
loaded = torch.load(f"model{rank}.pt", weights_only=False)
assert type(loaded[1]) is nn.BatchNorm1d
torch.testing.assert_close(loaded.state_dict(), plain.state_dict())

variance, mean = syncnorm.functional.var_mean(data[0].split([3, 5])[rank], 0)
torch.testing.assert_close((variance, mean), torch.var_mean(data[0], 0))
