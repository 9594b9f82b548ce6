"""Small models, the same on every call."""

import threading

import torch
from torch import nn
from torch.nn import functional as F

from tests.support.oracle import assert_close
from tests.support.split import randomize_parameters

_seeding = threading.Lock()


class NormThenTanh(nn.BatchNorm2d):
    """Written as model zoos write theirs: it counts batches and calls the function itself."""

    def forward(self, x):
        factor = self.momentum or 0.0
        if self.training:
            self.num_batches_tracked.add_(1)
            factor = self.momentum or 1 / float(self.num_batches_tracked)
        buffers = self.running_mean, self.running_var
        return F.batch_norm(
            x, *buffers, self.weight, self.bias, self.training, factor, self.eps
        ).tanh()


def create_small_cnn(own_forward=False, dtype=torch.float64, **options):
    norm = NormThenTanh if own_forward else nn.BatchNorm2d
    with _seeding, torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return nn.Sequential(
            nn.Conv2d(3, 4, 3, padding=1),
            randomize_parameters(norm(4, **options)),
            nn.ReLU(inplace=not own_forward),
            nn.Conv2d(4, 4, 3, padding=1),
            randomize_parameters(norm(4, **options)),
            nn.SiLU(),
            nn.AdaptiveAvgPool2d(2),
            nn.Flatten(),
            nn.Linear(16, 2),
        ).to(dtype)


def assert_same_state(model, expected, dtype=torch.float64):
    state, expected_state = model.state_dict(), expected.state_dict()
    assert list(state) == list(expected_state)
    for name in expected_state:
        assert_close(state[name], expected_state[name], dtype)
