"""Rank 0 loads a normalizer and DDP copies it; a distributed checkpoint brings it back."""

import warnings

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

import syncnorm
from syncnorm.integrations.checkpoint import UpgradingPlanner

warnings.filterwarnings("ignore", ".*TypedStorage")
if not dist.is_initialized():
    dist.init_process_group("gloo")
rank, x = dist.get_rank(), torch.randn(16, 3, dtype=torch.float64) * 3 + 5
stored = {"count": 8, "mean": x[:8].mean(0).tolist(), "var": x[:8].var(0, correction=0).tolist()}


def create_policy():
    return nn.Sequential(syncnorm.RunningNorm(3), nn.Linear(3, 2).double())


def load_on_rank_0(policy):
    if rank == 0:
        policy[0].moments.load_state_dict(syncnorm.RunningMoments.from_dict(stored).state_dict())


for load_first in (True, False):
    policy = create_policy()
    if load_first:
        load_on_rank_0(policy)
    wrapped = nn.parallel.DistributedDataParallel(policy)
    if not load_first:
        load_on_rank_0(policy)
    wrapped(x[8:].split([3, 5])[rank]).sum().backward()
    torch.testing.assert_close(policy[0].moments.var, x.var(0, correction=0))

dcp.save(get_model_state_dict(wrapped), checkpoint_id="checkpoint")
for planner in (None, UpgradingPlanner()):
    resumed = create_policy()
    state = get_model_state_dict(resumed)
    dcp.load(state, checkpoint_id="checkpoint", planner=planner)
    set_model_state_dict(resumed, state)
    assert resumed[0].moments.to_dict() == policy[0].moments.to_dict()
