"""A training step of whole models on two ranks, without DDP, whose traffic would dominate."""

import copy
import itertools
import os
from collections.abc import Callable, Iterator
from unittest import mock

import torch
import torch.distributed as dist
import torchvision
from torch import nn

import syncnorm
from benchmarks.cases import IMAGES, MODELS, create_training_step
from benchmarks.peers import Fairscale
from benchmarks.timing import time_contenders
from syncnorm.transports.base import CollectiveKey
from syncnorm.transports.lookup import get_transport


def add_bare_exchanges(model: nn.Module) -> nn.Module:
    """The floor: PyTorch's own layers, and ranks that wait for each other at each, both ways."""
    message, collective_key = (
        torch.zeros(1, dtype=torch.float64),
        CollectiveKey("floor", "both ways", "empty"),
    )
    transport = get_transport(None, message.device)

    def all_gather(*_: object) -> None:
        transport.all_gather(collective_key, message)

    def exchange_after_forward(layer: nn.Module, inputs: object, y: torch.Tensor) -> None:
        all_gather()
        y.grad_fn.register_prehook(all_gather)

    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.register_forward_hook(exchange_after_forward)
    return model


def create_gloo_group() -> dist.ProcessGroup:
    group = dist.new_group()
    with mock.patch.dict(os.environ, SYNCNORM_SHM="0"):  # read at a group's first exchange
        syncnorm.SyncBatchNorm(1, process_group=group)(torch.randn(2, 1))
    return group


def create_converters() -> dict[str, Callable[[nn.Module], nn.Module]]:
    over_gloo = create_gloo_group()
    return {
        "torch": lambda model: model,
        "floor": add_bare_exchanges,
        "syncnorm": syncnorm.convert,
        "fused": lambda model: syncnorm.convert(model, fuse=True),
        "gloo": lambda model: syncnorm.convert(model, over_gloo),
        "fairscale": Fairscale.convert_sync_batchnorm,
    }


def measure_cases() -> Iterator[dict]:
    converters = create_converters()
    for name, images in itertools.product(MODELS, IMAGES):
        model = torchvision.models.get_model(name)
        steps = {
            variant: create_training_step(prepare(copy.deepcopy(model)), images)
            for variant, prepare in converters.items()
        }
        # A longer step varies less, so it needs fewer rounds.
        times = time_contenders(steps, 5, 3 if images == max(IMAGES) else 5, brief={"floor"})
        yield {"case": f"{name}, {images} images", "model": name} | times
