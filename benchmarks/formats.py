"""A training step of the four models in channels-last, and under bfloat16 autocast."""

import itertools
from collections.abc import Iterator

import torch

from benchmarks.cases import MODELS, create_native_and_converted, create_training_step_on
from benchmarks.timing import time_contenders


def time_channels_last(name: str) -> dict:
    x = torch.randn(4, 3, 224, 224).contiguous(memory_format=torch.channels_last)
    steps = {
        contender_name: create_training_step_on(
            model.to(memory_format=torch.channels_last), itertools.repeat(x)
        )
        for contender_name, model in create_native_and_converted(name).items()
    }
    case = {"case": f"{name}, 4 images, channels last", "kind": "channels last"}
    return case | time_contenders(steps, 4)


def time_autocast(name: str) -> dict:
    """Without oneDNN's bfloat16 kernels a step takes ten times as long, so the case is smaller."""
    is_fast = torch.ops.mkldnn._is_mkldnn_bf16_supported()
    images, pixels, rounds = (4, 224, 7) if is_fast else (2, 64, 3)
    batches = itertools.repeat(torch.randn(images, 3, pixels, pixels))
    steps = {
        contender_name: create_training_step_on(model, batches, autocast=True)
        for contender_name, model in create_native_and_converted(name).items()
    }
    case = {"case": f"{name}, {images} images of {pixels} pixels, autocast", "kind": "autocast"}
    if not is_fast:
        case["note"] = (
            "This CPU has no bfloat16 instructions. The autocast cases are small, and PyTorch's "
            "slow convolutions take most of their time, so their ratios say little about the norm."
        )
    return case | time_contenders(steps, 4, rounds)


def measure_cases() -> Iterator[dict]:
    for name in MODELS:
        yield time_channels_last(name)
        yield time_autocast(name)
