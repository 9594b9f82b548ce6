"""One layer on a split batch, and its definition in float64 to compare with."""

import math
from dataclasses import dataclass, field

import torch

import syncnorm
from tests.support.oracle import (
    assert_close,
    compute_reference,
    create_random_tensor,
    select_unmasked,
    to_float64_leaf,
)
from tests.support.threads import run_on_threads


def randomize_parameters(layer):
    with torch.no_grad():
        for seed, parameter in enumerate(layer.parameters()):
            parameter.copy_(create_random_tensor(*parameter.shape, seed=90 + seed) / 2 + 1)
    return layer


def create_loss_weights(x, rank):
    """A plain sum has no input gradient, and would hide errors."""
    return create_random_tensor(*x.shape, seed=50 + rank, dtype=x.dtype)


@dataclass
class Split:
    """`inputs[r]` is rank r's batch. `order=2` adds a penalty on the input gradient to the loss."""

    inputs: list
    options: dict = field(default_factory=dict)
    masks: list | None = None
    residuals: list | None = None
    order: int = 1

    def create_layer(self, group=None):
        dtype = torch.promote_types(self.inputs[0].dtype, torch.float32)
        options = {"dtype": dtype, **self.options, "process_group": group}
        return randomize_parameters(syncnorm.SyncBatchNorm(self.inputs[0].shape[1], **options))

    def run(self, rank, group=None, wrap=lambda layer: layer):
        layer = self.create_layer(group)
        x = self.inputs[rank].detach().requires_grad_()
        residual = self.residuals and self.residuals[rank].detach().requires_grad_()
        y = wrap(layer)(x, self.masks and self.masks[rank], residual)
        self.compute_loss([y], [x], [rank]).backward()
        grads = {name: parameter.grad for name, parameter in layer.named_parameters()}
        residual_grad = None if residual is None else residual.grad
        buffers = dict(layer.named_buffers())
        return {"y": y.detach(), "x": x.grad, "residual": residual_grad, **grads, **buffers}

    def compute_loss(self, outputs, leaves, ranks):
        weights = [create_loss_weights(self.inputs[rank], rank) for rank in ranks]
        loss = sum((y * w).sum() for y, w in zip(outputs, weights, strict=True))
        for _ in range(self.order - 1):
            input_grads = torch.autograd.grad(loss, leaves, create_graph=True)
            loss = loss + sum(
                ((s + w) ** 2).sum() for s, w in zip(input_grads, weights, strict=True)
            )
        return loss

    def compute_expected(self):
        size, statistics_mode = len(self.inputs), self.options.get("statistics", "pooled")
        masks = self.masks or [None] * size
        xs = [to_float64_leaf(x) for x in self.inputs]
        residuals = [to_float64_leaf(residual) for residual in self.residuals or [None] * size]
        values = [select_unmasked(x, mask) for x, mask in zip(xs, masks, strict=True)]
        layers = [self.create_layer().double() for _ in xs]  # each rank has its own gradients
        outputs, results = [], []
        for rank, layer in enumerate(layers):
            used = torch.cat(values)
            if statistics_mode == "neighbor":
                used = next(v for v in values[rank + 1 :] + values[: rank + 1] if len(v) > 1)
            used = used.detach() if statistics_mode == "detached" else used
            outputs.append(compute_reference(layer, xs[rank], masks[rank], residuals[rank], used))
            results.append(dict(layer.named_buffers()))
        self.compute_loss(outputs, xs, range(size)).backward()
        for result, y, x, residual, layer in zip(
            results, outputs, xs, residuals, layers, strict=True
        ):
            result.update({name: parameter.grad for name, parameter in layer.named_parameters()})
            result.update(y=y, x=x.grad, residual=None if residual is None else residual.grad)
        return results

    def verify(self, results):
        dtype = self.inputs[0].dtype
        for x, actual, expected in zip(self.inputs, results, self.compute_expected(), strict=True):
            assert actual.keys() == expected.keys()
            assert actual["y"].dtype == dtype
            for name, expected_value in expected.items():
                if expected_value is None:
                    assert actual[name] is None
                elif name == "num_batches_tracked":
                    assert actual[name] == expected_value
                elif name in ("weight", "bias"):
                    coarser = max(dtype, actual[name].dtype, key=lambda d: torch.finfo(d).eps)
                    terms = math.sqrt(x.numel() / x.shape[1] + 1)
                    assert_close(actual[name], expected_value, coarser, terms)
                else:
                    assert_close(actual[name], expected_value)
        if self.options.get("statistics") != "neighbor":
            for name in {"running_mean", "running_var"} & results[0].keys():
                assert all(torch.equal(result[name], results[0][name]) for result in results)

    def check_on_threads(self):
        results = run_on_threads(len(self.inputs), self.run)
        self.verify(results)
        return results


def create_batches(*shapes, dtype=torch.float64):
    """A batch for each rank, each around a mean of its own."""
    return [
        (create_random_tensor(*shape, seed=rank) + rank).to(dtype)
        for rank, shape in enumerate(shapes)
    ]
