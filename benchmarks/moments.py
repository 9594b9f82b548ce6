"""A synchronized update of running moments against Stable-Baselines3's unsynchronized one."""

import functools

import numpy as np
import torch.distributed as dist
from stable_baselines3.common.running_mean_std import RunningMeanStd

import syncnorm
from benchmarks.timing import time_contenders

CASES = [
    ((4096, 64), "float32"),
    ((4096, 64), "float64"),
    ((4096,), "float32"),
    ((16, 64), "float32"),
    ((32, 4, 84, 84), "uint8"),
]


def measure_cases() -> list[dict]:
    """Call on every rank of a group. Each rank updates with a NumPy batch of the case's shape."""
    generator, rows = np.random.default_rng(dist.get_rank()), []
    for shape, dtype in CASES:
        batch = generator.uniform(0, 255, shape).astype(dtype)
        contenders = {
            "syncnorm": syncnorm.RunningMoments(shape[1:]),
            "stable-baselines3": RunningMeanStd(shape=shape[1:]),
        }
        calls = {name: functools.partial(each.update, batch) for name, each in contenders.items()}
        rows.append({"case": f"{shape} {dtype}", **time_contenders(calls, seconds=1.0)})
    return rows
