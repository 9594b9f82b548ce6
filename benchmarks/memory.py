"""Bytes kept for backward by blocks of convolution, norm and SiLU."""

import torch
from torch import nn
from torchvision.ops import Conv2dNormActivation

import syncnorm


def count_saved_bytes(model: nn.Module, x: torch.Tensor) -> int:
    saved_storages = {}

    def record_storage(tensor: torch.Tensor) -> torch.Tensor:
        saved_storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        model(x)
    return sum(storage.nbytes() for storage in saved_storages.values())


def measure_cases() -> list[dict]:
    row = {"case": "8 blocks on (4, 64, 56, 56)"}
    for name, fuse in (("unfused", False), ("fused", True)):
        blocks = [Conv2dNormActivation(64, 64, activation_layer=nn.SiLU) for _ in range(8)]
        model = syncnorm.convert(nn.Sequential(*blocks), fuse=fuse)
        row[name] = count_saved_bytes(model, torch.randn(4, 64, 56, 56))
    return [row]
