"""The cases of the GPU benchmark, and the workload that each contender runs for a case."""

import copy
import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torchvision
from torch import nn

import syncnorm
from tests import emulator

IS_DRY_RUN = emulator.is_active()

SYNCHRONIZED, UNSYNCHRONIZED = "nn.SyncBatchNorm", "nn.BatchNorm2d"
UNFUSED, FUSED, COPY = "unfused", "fused", "copy"
CONVERTERS: dict[str, Callable[[nn.Module], nn.Module]] = {
    SYNCHRONIZED: nn.SyncBatchNorm.convert_sync_batchnorm,
    UNSYNCHRONIZED: lambda model: model,
    UNFUSED: syncnorm.convert,
    FUSED: functools.partial(syncnorm.convert, fuse=True),
}
CONTENDERS = (*CONVERTERS, COPY)

# Channels x height x width of ResNet-50's layers.
LAYERS = ("64x112x112", "256x56x56", "512x28x28", "1024x14x14", "2048x7x7")
MODELS = {
    "resnet50": torchvision.models.resnet50,
    "efficientnet_b0": torchvision.models.efficientnet_b0,
    "deeplabv3": functools.partial(
        torchvision.models.segmentation.deeplabv3_resnet50, weights_backbone=None
    ),
}
if IS_DRY_RUN:  # On the emulator, Inductor compiles only a model of this size within --timeout.
    MODELS["basic_block"] = lambda: nn.Sequential(
        nn.Conv2d(3, 32, 1, stride=8),
        torchvision.models.resnet.BasicBlock(32, 32),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )
IMAGE_SIZE = 32 if IS_DRY_RUN else 224
IMAGE_COUNTS = (2, 8, 32, 128)
LAYOUTS = {"channels_last": torch.channels_last, "contiguous": torch.contiguous_format}
DTYPES = ("bfloat16", "float16", "float32")


class Part(NamedTuple):
    is_layer: bool
    is_captured: bool
    is_compiled: bool
    title: str


PARTS = {
    "layers": Part(True, True, False, "Norm and ReLU, device time in a CUDA graph"),
    "eager": Part(False, False, False, "Training steps, eager"),
    "graph": Part(False, True, False, "Training steps, in a CUDA graph"),
    "layers-eager": Part(True, False, False, "Norm and ReLU, eager"),
    "layers-compiled": Part(True, True, True, "Norm and ReLU, compiled, in a CUDA graph"),
    "compiled": Part(False, False, True, "Training steps, compiled"),
}


class Case(NamedTuple):
    part: str
    subject: str
    image_count: int
    layout: str
    dtype: str

    def __str__(self) -> str:
        return f"{self.subject}, {self.image_count} images, {self.layout}, {self.dtype}"

    @property
    def is_layer(self) -> bool:
        return self.subject not in MODELS

    @property
    def input_shape(self) -> tuple[int, ...]:
        if not self.is_layer:
            return self.image_count, 3, IMAGE_SIZE, IMAGE_SIZE
        return self.image_count, *map(int, self.subject.split("x"))

    @property
    def input_bytes(self) -> int:
        return math.prod(self.input_shape) * getattr(torch, self.dtype).itemsize


def list_default_settings(part: str) -> list[tuple[int, str, str]]:
    """The (image_count, layout, dtype) combinations that fit a part's time, by importance."""
    if IS_DRY_RUN:
        # An emulated convolution keeps its layout, while Inductor expects a contiguous result.
        return [(2, "contiguous" if part == "compiled" else "channels_last", "bfloat16")]
    if part == "layers":
        formats = itertools.product(DTYPES, LAYOUTS)
        return [(count, layout, dtype) for dtype, layout in formats for count in IMAGE_COUNTS]
    if PARTS[part].is_compiled:
        return [(8, "channels_last", "bfloat16")]
    every_format = itertools.product([8], LAYOUTS, DTYPES)
    every_count = itertools.product(IMAGE_COUNTS, ["channels_last"], ["bfloat16"])
    return list(dict.fromkeys([(2, "channels_last", "bfloat16"), *every_format, *every_count]))


class Workload(NamedTuple):
    run_steps: Callable[[int], None]  # takes a number of steps, at most `step_count`
    step_count: int  # the number of steps in one timed sample


def create_workload(case: Case, contender: str) -> Workload:
    create = _create_layer_workload if case.is_layer else _create_model_workload
    return create(case, contender)


def _prepare_model(model: nn.Module, case: Case, contender: str) -> Callable:
    model = CONVERTERS[contender](model).to("cuda", memory_format=LAYOUTS[case.layout])
    return torch.compile(model, dynamic=False) if PARTS[case.part].is_compiled else model


def _create_layer_workload(case: Case, contender: str) -> Workload:
    """All forward passes and then all backward passes, each step on its own random tensors.

    In a CUDA graph, the inputs alone are larger than the L2 cache, so every step starts uncached.
    """
    step_count = 2 if IS_DRY_RUN else 8
    if PARTS[case.part].is_captured and not IS_DRY_RUN:
        cache_bytes = torch.cuda.get_device_properties().L2_cache_size
        step_count = max(2, math.ceil(1.25 * cache_bytes / case.input_bytes))
    image_count, *image_shape = case.input_shape
    options = {"dtype": getattr(torch, case.dtype), "memory_format": LAYOUTS[case.layout]}
    values = torch.empty(2 * step_count * image_count, *image_shape, device="cuda", **options)
    tensors = values.normal_().split(image_count)
    inputs = [tensor.detach().requires_grad_() for tensor in tensors[:step_count]]
    output_gradients = tensors[step_count:]

    def run_copies(count: int) -> None:
        [tensor.clone() for tensor in tensors[:count]]  # The list keeps the destinations distinct.

    if contender == COPY:
        return Workload(run_copies, step_count)
    layers = nn.Sequential(nn.BatchNorm2d(image_shape[0]), nn.ReLU(inplace=True))
    model = _prepare_model(layers, case, contender)
    parameters = list(model.parameters())

    def run_steps(count: int) -> None:
        outputs = [model(input) for input in inputs[:count]]
        for input, output, gradient in zip(inputs, outputs, output_gradients, strict=False):
            torch.autograd.grad(output, [input, *parameters], gradient)

    return Workload(run_steps, step_count)


@functools.cache
def _get_model_template(name: str) -> nn.Module:
    with torch.device("cuda"):
        return MODELS[name]()


def _create_model_workload(case: Case, contender: str) -> Workload:
    """Forward, cross entropy, backward and SGD with momentum. 16-bit dtypes use autocast."""
    model = _prepare_model(copy.deepcopy(_get_model_template(case.subject)), case, contender)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5, momentum=0.9)
    images = torch.randn(case.input_shape, device="cuda").to(memory_format=LAYOUTS[case.layout])
    is_segmentation, dtype = case.subject == "deeplabv3", getattr(torch, case.dtype)
    target_shape = images[:, 0].shape if is_segmentation else (case.image_count,)
    targets = torch.randint(21, target_shape, device="cuda")

    def run_steps(count: int) -> None:
        for _ in range(count):
            with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
                logits = model(images)["out"] if is_segmentation else model(images)
                loss = nn.functional.cross_entropy(logits, targets)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return Workload(run_steps, 1)
