"""A training step on four ranks that share two cores."""

import copy
import os
from collections.abc import Iterator

import torchvision

from benchmarks.cases import create_training_step
from benchmarks.models import create_converters
from benchmarks.timing import time_contenders


def measure_cases() -> Iterator[dict]:
    if hasattr(os, "sched_setaffinity"):
        two_cores = sorted(os.sched_getaffinity(0))[:2]
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), two_cores)
    converters = create_converters()
    for name in ("resnet18", "mobilenet_v2"):
        model = torchvision.models.get_model(name)
        steps = {
            variant: create_training_step(converters[variant](copy.deepcopy(model)), 2)
            for variant in ("torch", "syncnorm", "gloo", "fairscale")
        }
        yield {"case": f"{name}, 2 images"} | time_contenders(steps, 5, 5)
