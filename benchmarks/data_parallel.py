"""How the time of `syncnorm.DataParallel` on two replicas grows with the number of layers."""

import functools
from collections.abc import Iterator

import torch
from torch import nn

import syncnorm
from benchmarks.cases import create_forward_backward
from benchmarks.timing import time_contenders


def measure_cases() -> Iterator[dict]:
    x, contenders = torch.randn(8, 16, 8, 8), {}
    for depth in (20, 200):
        layers = nn.Sequential(*(nn.BatchNorm2d(16) for _ in range(depth)))
        model = syncnorm.DataParallel(layers, ["cpu", "cpu"])
        contenders[f"{depth} layers"] = create_forward_backward(model, x)
        contenders[f"{depth} layers forward"] = functools.partial(model, x)
    yield {"case": str(tuple(x.shape))} | time_contenders(contenders, 4)
