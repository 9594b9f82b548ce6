"""A portable pickle loads without syncnorm, and `convert` synchronizes it again."""

import pickle

import torch
from torch import nn

import syncnorm

x = torch.randn(8, 3) * 3 + 5
policy = nn.Sequential(syncnorm.RunningNorm(3, clip=5), nn.BatchNorm1d(3))
syncnorm.convert(policy, portable=True)(x)
pickled = pickle.dumps(policy.eval())
assert b"syncnorm" not in pickled

loaded = pickle.loads(pickled)
assert type(loaded[1]) is nn.BatchNorm1d
torch.testing.assert_close(loaded(x), policy(x))
assert torch.equal(loaded[0].inverse(x), policy[0].inverse(x))
assert loaded[0].moments.count == 8 and loaded[0].clip == 5

policy.train()(x * 9)
loaded.load_state_dict(policy.state_dict())
torch.testing.assert_close(loaded(x), policy.eval()(x))

syncnorm.convert(loaded).train()(x)
assert loaded[0].moments.count == 24 and isinstance(loaded[1], syncnorm.SyncBatchNorm)
