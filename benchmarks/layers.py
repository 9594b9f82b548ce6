"""One synchronized layer, forward plus backward, against PyTorch's unsynchronized one."""

import itertools
from collections.abc import Iterator

import torch
from torch import nn

from benchmarks.cases import create_forward_backward, generate_layer_inputs
from benchmarks.peers import Fairscale
from benchmarks.timing import time_contenders
from syncnorm import SyncBatchNorm


class _SameTraffic(torch.autograd.Function):
    """Reads and writes what the four passes do, in PyTorch's simplest operators on warm memory."""

    @staticmethod
    def forward(ctx, x, weight, bias, results):
        ctx.save_for_backward(x, weight)
        ctx.results, values = results, _flatten_memory(x)
        values.sum()
        torch.neg(values, out=_flatten_memory(results[0]))
        return results[0].detach()

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        values, grad = _flatten_memory(x), _flatten_memory(grad)
        torch.dot(values, grad)
        torch.add(values, grad, out=_flatten_memory(ctx.results[1]))
        return ctx.results[1], torch.empty_like(weight), torch.empty_like(weight), None


def _flatten_memory(x: torch.Tensor) -> torch.Tensor:
    return x.as_strided((x.numel(),), (1,))


class Floor(nn.BatchNorm2d):
    """What a layer written in Python costs if it computes nothing and waits for no rank."""

    def __init__(self, x: torch.Tensor) -> None:
        super().__init__(x.shape[1])
        self.results = torch.zeros_like(x), torch.zeros_like(x)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _SameTraffic.apply(x, self.weight, self.bias, self.results)


def create_contenders(x: torch.Tensor) -> dict:
    channels, narrow = x.shape[1], x.bfloat16()
    mask = torch.rand(x[:, 0].shape) < 0.8
    return {
        "torch": create_forward_backward(nn.BatchNorm2d(channels), x),
        "syncnorm": create_forward_backward(SyncBatchNorm(channels), x),
        "fairscale": create_forward_backward(Fairscale(channels), x),
        "masked": create_forward_backward(SyncBatchNorm(channels), x, mask),
        "floor": create_forward_backward(Floor(x), x),
        "four clones": lambda: [x.clone().shape for _ in range(4)],
        "torch relu": create_forward_backward(
            nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU(True)), x
        ),
        "syncnorm relu": create_forward_backward(SyncBatchNorm(channels, activation="relu"), x),
        "torch silu": create_forward_backward(
            nn.Sequential(nn.BatchNorm2d(channels), nn.SiLU()), x
        ),
        "syncnorm silu": create_forward_backward(SyncBatchNorm(channels, activation="silu"), x),
        "torch bfloat16": create_forward_backward(nn.BatchNorm2d(channels), narrow),
        "syncnorm bfloat16": create_forward_backward(SyncBatchNorm(channels), narrow),
    }


def measure_cases() -> Iterator[dict]:
    for case, x in generate_layer_inputs():
        yield case | time_contenders(create_contenders(x), 0.3, brief={"fairscale"})
    for shape in itertools.product((32, 128, 512, 2048), (128, 512, 2048)):
        x = torch.randn(shape)
        flat = {
            "torch flat": create_forward_backward(nn.BatchNorm1d(shape[1]), x),
            "syncnorm flat": create_forward_backward(SyncBatchNorm(shape[1]), x),
        }
        yield {"case": str(shape)} | time_contenders(flat, 0.2)
