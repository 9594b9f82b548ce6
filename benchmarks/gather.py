"""`functional.gather` with its backward, against the bare collectives, on 2 MB a rank."""

from collections.abc import Iterator

import torch
import torch.distributed as dist

from benchmarks.timing import time_contenders
from syncnorm import functional

_WIDTH = 1024
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class BareGather(torch.autograd.Function):
    """The least that a correct gather does. It checks nothing, and needs ranks of equal size."""

    @staticmethod
    def forward(ctx, x):
        joined = x.new_empty(dist.get_world_size() * len(x), _WIDTH)
        _all_gather(joined, x)
        return joined

    @staticmethod
    def backward(ctx, grad):
        local_gradient = grad.new_empty(len(grad) // dist.get_world_size(), _WIDTH)
        _reduce_scatter(local_gradient, grad)
        return local_gradient


def measure_cases() -> Iterator[dict]:
    for kind, sizes in (("even", [512, 512]), ("uneven", [512, 384])):
        contenders = {
            "syncnorm": _create_step(functional.gather, sizes),
            "bare": _create_step(BareGather.apply, [max(sizes)] * 2),
        }
        yield {"case": f"{sizes[0]} + {sizes[1]} rows", "kind": kind} | time_contenders(
            contenders, 4
        )


def _create_step(gather, sizes):
    x = torch.randn(sizes[dist.get_rank()], _WIDTH, requires_grad=True)
    grad = torch.randn(sum(sizes), _WIDTH)
    return lambda: torch.autograd.grad(gather(x), x, grad)
