"""The shapes, models and steps that the parts share."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator

import torch
import torchvision
from torch import nn

import syncnorm

MODELS = ("resnet18", "resnet50", "mobilenet_v2", "efficientnet_b0")
IMAGES = (2, 4, 8)
LAYOUTS = {"contiguous": torch.contiguous_format, "channels last": torch.channels_last}


@functools.cache
def list_layer_shapes() -> list[tuple[int, ...]]:
    """Every distinct (C, H, W) that a norm sees in ResNet-50 and MobileNetV2 at 224 pixels."""
    shapes = set()
    with torch.device("meta"):
        for model in (torchvision.models.resnet50(), torchvision.models.mobilenet_v2()):
            for layer in model.modules():
                if isinstance(layer, nn.BatchNorm2d):
                    layer.register_forward_pre_hook(lambda _, x: shapes.add(tuple(x[0].shape[1:])))
            model(torch.empty(2, 3, 224, 224))
    return sorted(shapes)


def generate_layer_inputs() -> Iterator[tuple[dict, torch.Tensor]]:
    for shape, images, layout in itertools.product(list_layer_shapes(), IMAGES, LAYOUTS):
        x = torch.randn(images, *shape).contiguous(memory_format=LAYOUTS[layout])
        yield {"case": f"{tuple(x.shape)} {layout}", "layout": layout, "bytes": x.nbytes}, x


def create_forward_backward(layer: nn.Module, x: torch.Tensor, *others: torch.Tensor) -> Callable:
    x, grad = x.detach().requires_grad_(), torch.randn_like(x)
    leaves = (x, *layer.parameters())
    return lambda: torch.autograd.grad(layer(x, *others), leaves, grad)


def create_training_step(model: nn.Module, images: int) -> Callable:
    """A step on the same batch of 224 pixels at each call."""
    return create_training_step_on(model, itertools.repeat(torch.randn(images, 3, 224, 224)))


def create_training_step_on(
    model: nn.Module, batches: Iterator[torch.Tensor], autocast: bool = False
) -> Callable:
    """Forward, backward and SGD on the next of `batches`, optionally under bfloat16 autocast."""
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)

    def run_step() -> None:
        x = next(batches)
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = nn.functional.cross_entropy(model(x), torch.arange(len(x)))
        loss.backward()
        optimizer.step()

    return run_step


def create_native_and_converted(name: str) -> dict[str, nn.Module]:
    model = torchvision.models.get_model(name)
    return {"torch": model, "syncnorm": syncnorm.convert(copy.deepcopy(model))}
