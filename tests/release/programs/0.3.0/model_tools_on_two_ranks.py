"""Recalibrate, freeze, merge and validate on one rank; pool split samples and a data set."""

import copy

import torch
import torch.distributed as dist
from torch import nn

import syncnorm

if not dist.is_initialized():
    dist.init_process_group("gloo")
rank, x = dist.get_rank(), torch.randn(8, 4, 6, dtype=torch.float64) * 2 + 1
local = x.split([5, 3])[rank]
plain = nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.ReLU()).double()

model = syncnorm.convert(copy.deepcopy(plain), syncnorm.subgroups("host"), fuse=True)
syncnorm.recalibrate(model, local.split(2), progress=False)
torch.testing.assert_close(model[1].running_var, plain[0](x).var((0, 2)))

state = copy.deepcopy(model.state_dict())
if rank == 0:
    with syncnorm.local(model):
        torch.testing.assert_close(model(local), copy.deepcopy(plain)(local))
    model.eval()(x)
syncnorm.freeze(model).train()(local)
torch.testing.assert_close(model.state_dict(), state)
assert syncnorm.unfreeze(model)[1].training and type(syncnorm.revert(model)[1]) is nn.BatchNorm1d

plain[1].running_mean.fill_(rank)
assert syncnorm.merge_running_stats(plain)[1].running_mean.tolist() == [0.5] * 4

norm = nn.GroupNorm(2, 4).double()
expected = norm(x).chunk(2, dim=2)[rank]
syncnorm.convert(norm, sample_group=dist.group.WORLD)
torch.testing.assert_close(norm(x.chunk(2, dim=2)[rank]), expected)

channels = syncnorm.RunningMoments(4, feature_dim=1)
for sample in local.split(1):
    channels.update(sample, sync=False)
channels.sync()
channels.save_json("channels.json")
torch.testing.assert_close(syncnorm.RunningMoments.load_json("channels.json").mean, x.mean((0, 2)))
