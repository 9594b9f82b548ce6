"""A small model whose every step can be checked against one process."""

import copy
from collections import OrderedDict

import torch
from torch import nn

import syncnorm
from tests.support.oracle import assert_close, create_random_tensor

WIDTH = 4


class Branches(nn.Module):
    """Runs the layers that the caller names. `first` and `second` have the same width."""

    def __init__(self, norm):
        super().__init__()
        layers = {"first": norm(WIDTH), "second": norm(WIDTH), "wide": norm(3000)}
        self.norms = nn.ModuleDict(layers)

    def forward(self, x, *names):
        for name in names:
            layer = self.norms[name]
            x = layer(x.repeat(1, layer.num_features // WIDTH))[:, :WIDTH]
        return x


def create_converted_model():
    return syncnorm.convert(Branches(nn.BatchNorm1d).double())


def create_direct_model():
    return Branches(syncnorm.SyncBatchNorm).double()


def create_batch(rank, step=0):
    return (create_random_tensor(2 + rank, WIDTH, seed=100 * step + rank) + rank).requires_grad_()


def get_buffer_values(model):
    return {name: buffer.tolist() for name, buffer in model.named_buffers()}


def create_small_model():
    return nn.Sequential(OrderedDict(norm=nn.BatchNorm1d(WIDTH), act=nn.Tanh())).double()


class Trainer:
    """Runs `model` on this rank's share, and beside it a plain copy on the whole batch."""

    def __init__(self, rank, size):
        self.rank, self.size, self.steps = rank, size, 0
        self.whole = create_small_model()
        self.model = syncnorm.convert(create_small_model())
        self._earlier = self.whole

    def step(self, model=None):
        self.steps += 1
        shares = [create_batch(rank, self.steps) for rank in range(self.size)]
        weights = [create_random_tensor(*x.shape, seed=rank) for rank, x in enumerate(shares)]
        self._earlier = copy.deepcopy(self.whole)
        expected = self.whole(torch.cat(shares))
        expected.backward(torch.cat(weights))

        x = create_batch(self.rank, self.steps)
        y = (self.model if model is None else model)(x)
        assert_close(y, expected.split([len(share) for share in shares])[self.rank])
        y.backward(weights[self.rank])
        assert_close(x.grad, shares[self.rank].grad)

    def check_update_count(self):
        """Checks that the buffers are those of so many whole steps, even if the last broke off."""
        norm = self.model.norm
        count = int(norm.num_batches_tracked)
        expected = (self.whole if count == self.steps else self._earlier).norm
        assert count == expected.num_batches_tracked
        assert_close(norm.running_mean, expected.running_mean)
        assert_close(norm.running_var, expected.running_var)
        return count
