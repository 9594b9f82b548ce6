"""One training step on a split batch, against PyTorch's layer in float64 on the whole."""

import hashlib
import math
from typing import Any

import torch
from torch import Tensor, nn

from syncnorm.nn.batch_norm import SyncBatchNorm
from syncnorm.sync.collectives import CPU, get_host_transport
from syncnorm.training.data_parallel import DataParallel
from syncnorm.transports.base import CollectiveKey, Transport

# The error allowed, relative to the largest expected value. For 16-bit types it is one unit in
# the last place.
TOLERANCES = {"float32": 1e-5, "float64": 1e-10, "bfloat16": 2**-7, "float16": 2**-10}

_CHANNEL_COUNT, _SPATIAL_SHAPE = 19, (5, 3)  # odd, to leave a remainder after any vector width
_SAMPLE_COUNTS = (5, 2, 0, 1)  # by rank, repeated cyclically
_REPLICA_COUNT = 3


def run_self_test(device: torch.device, dtype: str) -> dict[str, Any]:
    """Split over the ranks; or, with one rank, over replicas in this process."""
    transport = get_host_transport("doctor", None)
    errors: dict[str, float] = {}
    fingerprint = hashlib.sha256()
    for layout in (torch.contiguous_format, torch.channels_last):
        actual, expected = _run_split_and_whole_step(
            transport, device, getattr(torch, dtype), layout
        )
        for name, values in actual.items():
            errors[name] = max(
                errors.get(name, 0.0), _compute_relative_error(values, expected[name])
            )
        fingerprint.update(actual["running statistics"].numpy().tobytes())
    return {
        "ok": max(errors.values()) <= TOLERANCES[dtype],
        "split": f"{transport.size} ranks" if transport else f"{_REPLICA_COUNT} replicas",
        "tolerance": TOLERANCES[dtype],
        "errors": {name: error if error < math.inf else None for name, error in errors.items()},
        "fingerprint": fingerprint.hexdigest(),
    }


def _run_split_and_whole_step(
    transport: Transport | None,
    device: torch.device,
    dtype: torch.dtype,
    layout: torch.memory_format,
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    rank, size = (transport.rank, transport.size) if transport else (0, 1)
    sample_counts = [_SAMPLE_COUNTS[peer % len(_SAMPLE_COUNTS)] for peer in range(size)]
    local_slice = slice(sum(sample_counts[:rank]), sum(sample_counts[: rank + 1]))
    generator = torch.Generator().manual_seed(0)
    x, grad = torch.randn(
        2, sum(sample_counts), _CHANNEL_COUNT, *_SPATIAL_SHAPE, generator=generator
    )
    # The sample means differ widely, so local statistics would give a large error.
    x, grad = (x + 3.0 * (torch.arange(len(x)) % 7).view(-1, 1, 1, 1)).to(dtype), grad.to(dtype)

    whole = nn.BatchNorm2d(_CHANNEL_COUNT, dtype=torch.float64)
    with torch.no_grad():
        for parameter in whole.parameters():
            parameter.copy_(torch.randn(_CHANNEL_COUNT, generator=generator))
    split = SyncBatchNorm(
        _CHANNEL_COUNT, device=device, dtype=torch.promote_types(dtype, torch.float32)
    )
    split.load_state_dict(whole.state_dict())
    model = split if transport else DataParallel(split, [device] * _REPLICA_COUNT)

    expected = _run_training_step(whole, whole, x.double(), grad.double())
    local_input = x[local_slice].to(device).contiguous(memory_format=layout)
    actual = _run_training_step(model, split, local_input, grad[local_slice].to(device))
    for name in ("output", "input gradient"):
        expected[name] = expected[name][local_slice]
    if transport is not None:
        collective_key = CollectiveKey("doctor", "self-test", "parameter gradients")
        terms = transport.all_gather(collective_key, actual["parameter gradients"])
        actual["parameter gradients"] = terms.sum(0)
    return actual, expected


def _run_training_step(model: nn.Module, layer: Any, x: Tensor, grad: Tensor) -> dict[str, Tensor]:
    x = x.clone().requires_grad_()
    y = model(x)
    grad_x, *parameter_grads = torch.autograd.grad(y, (x, layer.weight, layer.bias), grad)
    results = {
        "output": y,
        "input gradient": grad_x,
        "parameter gradients": torch.cat(parameter_grads),
        "running statistics": torch.cat([layer.running_mean, layer.running_var]),
    }
    return {name: values.detach().to(CPU).double() for name, values in results.items()}


def _compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    if not expected.numel():
        return 0.0
    error = float((actual - expected).abs().max() / expected.abs().max())
    return math.inf if math.isnan(error) else error
