"""`verify` fails a local mean loss, and passes it inside `whole_batch`."""

import torch
from torch import nn

import syncnorm

model = syncnorm.convert(nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)))
batch = torch.randn(8, 3), torch.randint(2, (8,))
criterion = nn.CrossEntropyLoss()


def compute_loss(model, batch):
    return criterion(model(batch[0]), batch[1])


result = syncnorm.verify(model, batch, loss=compute_loss)
assert result.verdict == "FAILED" and result.cure and not result.to_dict()["ok"]
criterion = syncnorm.whole_batch(criterion)
assert syncnorm.verify(model, batch, loss=compute_loss).verdict == "PASSED"
assert syncnorm.verify(syncnorm.SyncGroupNorm(2, 4), torch.randn(2, 4, 6, 6), split_dim=2)
