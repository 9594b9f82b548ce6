"""One small training problem, and its result in one process, for every framework to match."""

import torch
from torch import nn

from tests.support.nets import create_small_cnn
from tests.support.oracle import create_random_tensor

STEPS, BATCH, RATE = 3, 8, 0.1
# The halves of a batch lie apart, so that statistics of one half are far from those of the whole.
IMAGES = create_random_tensor(STEPS, BATCH, 3, 6, 6) + torch.arange(BATCH).view(-1, 1, 1, 1) / 2
TARGETS = create_random_tensor(STEPS, BATCH, 2, seed=1)


def create_batches(rank=None):
    """The half of every batch that `rank` holds, or all of it."""
    share = slice(None) if rank is None else slice(rank * BATCH // 2, (rank + 1) * BATCH // 2)
    return list(zip(IMAGES[:, share], TARGETS[:, share], strict=True))


def create_optimizer(model):
    return torch.optim.SGD(model.parameters(), RATE)


def train_model(
    model, data, optimizer=None, backward=torch.Tensor.backward, after_step=lambda: None
):
    optimizer = optimizer or create_optimizer(model)
    for images, targets in data:
        optimizer.zero_grad()
        backward(nn.functional.mse_loss(model(images).double(), targets))
        optimizer.step()
        after_step()
    return model


def train_single_process(**options):
    return train_model(create_small_cnn(**options), create_batches())


def assert_states_equal(states, expected):
    """Each of `states` is `expected` up to float64 rounding, and they hold the same bits."""
    for state in states:
        torch.testing.assert_close(state, expected, rtol=1e-10, atol=1e-10)
        torch.testing.assert_close(state, states[0], rtol=0, atol=0)


def get_module_types(model):
    return {name: type(module) for name, module in model.named_modules()}


def get_launcher_environment(rank):
    """The variables that a launcher would have set. The pool has started the group already."""
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "OMP_NUM_THREADS": "1",
    }
