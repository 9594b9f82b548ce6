"""A small model and uneven data that the tools' tests share."""

import torch
from torch import nn

from tests.support.oracle import create_random_tensor


def create_network(**options):
    """Two norms, at paths "1" and "5", with the same float64 weights every time."""
    model = nn.Sequential(
        nn.Conv2d(2, 3, 1),
        nn.BatchNorm2d(3, **options),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(12, 4),
        nn.BatchNorm1d(4, **options),
    ).double()
    with torch.no_grad():
        for seed, parameter in enumerate(model.parameters()):
            parameter.copy_(create_random_tensor(*parameter.shape, seed=seed))
    return model


def create_images(rank, sizes):
    """A batch of each size. Ranks and batches lie apart, so that a wrong weighting shows."""
    return [
        create_random_tensor(size, 2, 2, 2, seed=100 * rank + step) + 3 * rank + step
        for step, size in enumerate(sizes)
    ]


def join_batches(loaders):
    """The batches that one process would see."""
    steps = range(max(map(len, loaders)))
    return [torch.cat([loader[step] for loader in loaders if step < len(loader)]) for step in steps]


def clone_state(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)


def wrap_in_ddp(model, broadcast=None):
    """`broadcast=False` in the spelling of the installed PyTorch."""
    wrapper = nn.parallel.DistributedDataParallel(model)
    if broadcast is not None:
        wrapper.broadcast_buffers = broadcast
    return wrapper
