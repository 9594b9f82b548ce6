"""A converted model's training step with `syncnorm.monitor` on, against the same step without."""

from collections.abc import Callable, Iterator

import torchvision

import syncnorm
from benchmarks.cases import create_training_step
from benchmarks.timing import time_contenders

EVERY = 25  # the monitor's default


def measure_cases() -> Iterator[dict]:
    """Most steps are not sampled, so a median would miss the cost. Both kinds are timed apart."""
    for name in ("mobilenet_v2", "resnet18"):
        steps = {
            "plain": _create_step(name, None),
            "sampled": _create_step(name, 1),
            "between samples": _create_step(name, 10**9),
        }
        for _ in range(16):  # a monitor samples most of its first calls
            steps["between samples"]()
        times = time_contenders(steps, 8)
        monitored = (times["sampled"] + (EVERY - 1) * times["between samples"]) / EVERY
        yield {"case": f"{name}, 2 images", "monitored": monitored} | times


def _create_step(name: str, every: int | None) -> Callable:
    model = syncnorm.convert(torchvision.models.get_model(name))
    if every is not None:
        syncnorm.monitor(model, every=every).start()
    return create_training_step(model, 2)
