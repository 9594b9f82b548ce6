"""Input whose shape changes at every step and differs between ranks, as in detection."""

import itertools
import random
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.cases import LAYOUTS, create_native_and_converted, create_training_step_on
from benchmarks.timing import time_contenders
from syncnorm import SyncBatchNorm

CHANNELS = 64


def shuffle_by_rank(sizes: list) -> list:
    return random.Random(dist.get_rank()).sample(sizes, len(sizes))


def create_layer_step(layer: nn.Module, layout: str) -> Callable:
    """Forward and backward on the next of 1,024 shapes, which hold 0.5 to 2 MB."""
    sizes = shuffle_by_rank(list(itertools.product(range(32, 64), repeat=2)))
    values, gradients = torch.randn(2, 2 * CHANNELS * 64 * 64)

    def view_as_images(memory: torch.Tensor, height: int, width: int) -> torch.Tensor:
        memory = memory[: 2 * CHANNELS * height * width]
        if layout == "contiguous":
            return memory.view(2, CHANNELS, height, width)
        return memory.view(2, height, width, CHANNELS).permute(0, 3, 1, 2)

    pairs = [
        (view_as_images(values, *size).requires_grad_(), view_as_images(gradients, *size))
        for size in sizes
    ]
    inputs, parameters = itertools.cycle(pairs), tuple(layer.parameters())

    def run_step() -> None:
        x, grad = next(inputs)
        torch.autograd.grad(layer(x), (x, *parameters), grad)

    return run_step


def generate_images(transposed: bool) -> Iterator[torch.Tensor]:
    """Pairs of images with about the area of 224 by 224 pixels."""
    for height in itertools.cycle(shuffle_by_rank(list(range(160, 224)))):
        size = (height, 224 * 224 // height)
        yield torch.randn(2, 3, *(size[::-1] if transposed else size))


def create_model_steps(name: str) -> dict[str, Callable]:
    """One side gets transposed images. Otherwise it would reuse the other's convolution plans."""
    return {
        contender_name: create_training_step_on(
            model, generate_images(transposed=contender_name == "torch")
        )
        for contender_name, model in create_native_and_converted(name).items()
    }


def measure_cases() -> Iterator[dict]:
    for layout in LAYOUTS:
        steps = {
            "torch": create_layer_step(nn.BatchNorm2d(CHANNELS), layout),
            "syncnorm": create_layer_step(SyncBatchNorm(CHANNELS), layout),
        }
        yield {"case": f"one layer, {layout}", "kind": "layer"} | time_contenders(steps, 2)
    for name in ("resnet18", "mobilenet_v2"):
        yield {"case": f"{name}, 2 images", "kind": "model"} | time_contenders(
            create_model_steps(name), 5
        )
