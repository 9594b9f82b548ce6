"""MobileNetV2 under `torch.compile` with Inductor, converted against unconverted."""

import torch

from benchmarks.cases import create_native_and_converted, create_training_step
from benchmarks.timing import time_contenders


def measure_cases() -> list[dict]:
    steps = {
        name: create_training_step(torch.compile(model, fullgraph=True), 4)
        for name, model in create_native_and_converted("mobilenet_v2").items()
    }
    return [{"case": "mobilenet_v2, 4 images"} | time_contenders(steps, 15)]
