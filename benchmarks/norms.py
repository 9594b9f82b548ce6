"""Group norm, instance norm and batch renormalization, on the layer's cases of 2 MB and more."""

import math
from collections.abc import Iterator

from torch import nn

import syncnorm
from benchmarks.cases import create_forward_backward, generate_layer_inputs
from benchmarks.timing import time_contenders


def create_layers(channels: int) -> dict[str, nn.Module]:
    """PyTorch's layers get this rank's shard, and do not synchronize."""
    groups = math.gcd(32, channels)
    return {
        "torch group": nn.GroupNorm(groups, channels),
        "group": syncnorm.SyncGroupNorm(groups, channels),
        "torch group silu": nn.Sequential(nn.GroupNorm(groups, channels), nn.SiLU()),
        "group silu": syncnorm.SyncGroupNorm(groups, channels, activation="silu"),
        "torch instance": nn.InstanceNorm2d(channels, affine=True),
        "instance": syncnorm.SyncInstanceNorm(channels, affine=True),
        "torch instance silu": nn.Sequential(nn.InstanceNorm2d(channels, affine=True), nn.SiLU()),
        "instance silu": syncnorm.SyncInstanceNorm(channels, affine=True, activation="silu"),
        "batch": syncnorm.SyncBatchNorm(channels),
        "renorm": syncnorm.SyncBatchRenorm(channels),
    }


def measure_cases() -> Iterator[dict]:
    for case, x in generate_layer_inputs():
        if x.nbytes >= 2 * 2**20:
            steps = {
                name: create_forward_backward(layer, x)
                for name, layer in create_layers(x.shape[1]).items()
            }
            yield case | time_contenders(steps, 0.3, 5)
