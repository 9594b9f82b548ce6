"""DistributedDataParallel on CPUs: torchrun --standalone --nproc-per-node 2 examples/ddp.py"""

import torch
import torch.distributed as dist
from torch import nn

import syncnorm

dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 16, bias=False), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 1))
syncnorm.convert(model)  # the only change
model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

for _ in range(50):
    x = torch.randn(16, 4).chunk(world_size)[rank]  # this rank's share of a batch of 16
    loss = nn.functional.mse_loss(model(x), x.norm(dim=1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

if rank == 0:  # the same number on 1, 2 or 4 ranks, up to rounding
    print(f"result {model.module.eval()(torch.ones(1, 4)).item():.6f}")
dist.destroy_process_group()
