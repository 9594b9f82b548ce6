"""Any norm on one input that is cut into parts, against its definition on the whole in float64."""

import copy
import math
from dataclasses import dataclass

import torch
from torch import nn

import syncnorm
from tests.support.oracle import (
    assert_close,
    compute_reference,
    create_random_tensor,
    to_float64_leaf,
)
from tests.support.split import randomize_parameters
from tests.support.threads import run_on_threads


@dataclass
class NormCase:
    """Rank r holds `sizes[r]` of `x` along `dim`. `order=2` adds a penalty on the gradient."""

    layer: nn.Module
    x: torch.Tensor
    dim: int
    sizes: tuple
    mask: torch.Tensor | None = None
    residual: torch.Tensor | None = None
    order: int = 1
    layout: object = torch.Tensor.contiguous

    def __post_init__(self):
        self.layer = randomize_parameters(
            self.layer.to(torch.promote_types(self.x.dtype, torch.float32))
        )
        self.weights = create_random_tensor(*self.x.shape, seed=50, dtype=self.x.dtype)

    def get_local_part(self, tensor, rank):
        if tensor is None:
            return None
        dim = self.dim - (self.dim > 0 and tensor.dim() < self.x.dim())
        return tensor.detach().split(self.sizes, dim)[rank]

    def run_step(self, layer, call, x, mask, residual, weights):
        x.requires_grad_()
        y = call(x, mask, residual if residual is None else residual.requires_grad_())
        loss = (y * weights).sum()
        if self.order == 2:
            (slope,) = torch.autograd.grad(loss, x, create_graph=True)
            loss = loss + ((slope + weights) ** 2).sum()
        loss.backward()
        data = {"y": y, "x": x.grad, **({} if residual is None else {"residual": residual.grad})}
        grads = {name: parameter.grad for name, parameter in layer.named_parameters()}
        groups = data, grads, dict(layer.named_buffers())
        return [{name: t.detach().cpu() for name, t in group.items()} for group in groups]

    def run(self, rank, group=None, wrap=lambda layer: layer, device="cpu"):
        layer = copy.deepcopy(self.layer).to(device)
        layer.process_group = group
        x, *others = (
            self.get_local_part(t, rank) for t in (self.x, self.mask, self.residual, self.weights)
        )
        tensors = [None if t is None else t.to(device) for t in (self.layout(x), *others)]
        return self.run_step(layer, wrap(layer), *tensors)

    def verify(self, results):
        layer, dtype = copy.deepcopy(self.layer).double(), self.x.dtype
        tensors = (
            to_float64_leaf(self.x),
            self.mask,
            to_float64_leaf(self.residual),
            self.weights.double(),
        )
        data, grads, buffers = self.run_step(
            layer, lambda *a: compute_reference(layer, *a), *tensors
        )
        terms = math.sqrt(self.x.numel() / self.x.shape[1])
        for name, expected in data.items():
            assert all(result[0][name].dtype == dtype for result in results)
            assert_close(torch.cat([result[0][name] for result in results], self.dim), expected)
        for name, expected in grads.items():
            assert_close(sum(result[1][name] for result in results), expected, dtype, terms)
        for name, expected in buffers.items():
            assert all(torch.equal(result[2][name], results[0][2][name]) for result in results)
            assert_close(results[0][2][name], expected, self.get_layer_dtype())

    def get_layer_dtype(self):
        return torch.promote_types(self.x.dtype, torch.float32)

    def check_on_threads(self, **options):
        self.verify(run_on_threads(len(self.sizes), lambda *rank: self.run(*rank, **options)))


def fill_running_statistics(layer):
    """With running statistics that clip some of renorm's corrections and not others."""
    layer.running_mean.copy_(torch.linspace(-8, 2, layer.num_features))
    layer.running_var.copy_(torch.logspace(-1.5, 2, layer.num_features))
    return layer


# Each makes a layer of 6 channels, and says along which dimension ranks split (12, 6, 12, 3).
NORMS = {
    "group": (lambda **options: syncnorm.SyncGroupNorm(2, 6, **options), 2),
    "instance": (lambda **options: syncnorm.SyncInstanceNorm(6, **options), 2),
    "tracking instance": (
        lambda **options: syncnorm.SyncInstanceNorm(6, 1e-5, 0.1, True, True, **options),
        2,
    ),
    "renorm": (
        lambda **options: fill_running_statistics(syncnorm.SyncBatchRenorm(6, **options)),
        0,
    ),
    "ghost": (lambda **options: syncnorm.SyncBatchNorm(6, ghost_batch=4, **options), 0),
}


def create_norm_case(name, sizes=(5, 0, 7), dtype=torch.float64, fused=False, **options):
    """`fused` adds an activation, a residual, and a mask that leaves a sample out whole."""
    make, dim = NORMS[name]
    x = (
        create_random_tensor(12, 6, 12, 3)
        + torch.arange(12.0)[:, None] / 4
        + create_random_tensor(12, 6, 1, 1)
    )
    if fused:
        mask = create_random_tensor(12, 12, 3, seed=1) > -0.5
        mask[1] = False
        x = x.masked_fill(~mask.unsqueeze(1), math.nan)
        options.update(mask=mask, residual=create_random_tensor(12, 6, 12, 3, seed=2, dtype=dtype))
    return NormCase(make(activation="silu" if fused else None), x.to(dtype), dim, sizes, **options)
