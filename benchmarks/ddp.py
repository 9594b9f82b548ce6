"""A training step of the four models under DDP with its default options."""

from collections.abc import Iterator

from torch.nn.parallel import DistributedDataParallel

from benchmarks.cases import MODELS, create_native_and_converted, create_training_step
from benchmarks.timing import time_contenders


def measure_cases() -> Iterator[dict]:
    for name in MODELS:
        steps = {
            contender_name: create_training_step(DistributedDataParallel(model), 4)
            for contender_name, model in create_native_and_converted(name).items()
        }
        for step in steps.values():
            step()  # DDP rebuilds its buckets in the second step
        yield {"case": f"{name}, 4 images"} | time_contenders(steps, 4, 5)
