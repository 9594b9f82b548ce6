"""One process with two threads, in training and in eval mode."""

import functools
from collections.abc import Iterator

import torch
from torch import nn

from benchmarks.cases import create_forward_backward, generate_layer_inputs
from benchmarks.timing import time_contenders
from syncnorm import SyncBatchNorm


def measure_cases() -> Iterator[dict]:
    torch.set_num_threads(2)
    for case, x in generate_layer_inputs():
        contenders = {}
        for name, build in (("torch", nn.BatchNorm2d), ("syncnorm", SyncBatchNorm)):
            contenders[name] = create_forward_backward(build(x.shape[1]), x)
            contenders[f"{name} eval"] = create_forward_backward(build(x.shape[1]).eval(), x)
            frozen = build(x.shape[1]).eval().requires_grad_(False)
            contenders[f"{name} inference"] = functools.partial(frozen, x)
        yield case | time_contenders(contenders, 0.2)
