"""A state dict holds the buffers: average through it, keep it live, edit it and save it."""

import copy
from collections import OrderedDict

import safetensors.torch
import torch
from torch import nn

import syncnorm

x = torch.randn(8, 3, dtype=torch.float64) * 3 + 5
policy = nn.Sequential(syncnorm.RunningNorm(3), nn.Linear(3, 2).double())
average = copy.deepcopy(policy).eval()
live, averaged = policy.state_dict(), average.state_dict()
assert list(live) == [*dict(policy.named_buffers()), *dict(policy.named_parameters())]
assert len(live) == 7

policy(x)
for average_tensor, live_tensor in zip(averaged.values(), live.values(), strict=True):
    average_tensor.lerp_(live_tensor, 0.5)
assert average[0].moments.count == 4
torch.testing.assert_close(average[0].moments.mean, x.mean(0) / 2)

torch.save(live, "policy.pt")
saved = torch.load("policy.pt", weights_only=True)
assert type(saved) is OrderedDict and list(saved) == list(live)
torch.testing.assert_close(saved["0.moments.running_mean"], x.mean(0))
assert syncnorm.RunningMoments.from_dict(saved).count == 8

best = copy.deepcopy(policy.state_dict())
policy(x * 9)
best["0.moments.running_var"] = torch.full((3,), 4.0)
policy.load_state_dict(best)
assert policy[0].moments.count == 8 and policy[0].moments.std.tolist() == [2] * 3

safetensors.torch.save_model(policy, "policy.safetensors")
safetensors.torch.load_model(average, "policy.safetensors")
assert torch.equal(average(x), policy.eval()(x))
assert torch.equal(torch.func.functional_call(average, policy.state_dict(), x), policy(x))
