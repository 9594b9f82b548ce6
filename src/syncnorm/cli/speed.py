"""Test and time each backend and the peer-memory transport, against PyTorch's layers."""

import contextlib
import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from syncnorm.backends import aten, selection
from syncnorm.cli.self_test import run_self_test
from syncnorm.errors import SyncNormError
from syncnorm.nn.batch_norm import SyncBatchNorm
from syncnorm.training.context_managers import local
from syncnorm.transports.base import Transport
from syncnorm.transports.device import DeviceTransport
from syncnorm.transports.lookup import create_peer_transport, get_transport

type Gather = Callable[[Any], list[Any]]  # returns every rank's value, in rank order

UNSYNCHRONIZED, SYNCHRONIZED, PEER = "nn.BatchNorm2d", "nn.SyncBatchNorm", "peer memory"
SHAPES = ((4, 64, 112, 112), (4, 512, 28, 28), (4, 2048, 7, 7))  # from ResNet-50
ROUNDS, STEPS = 5, 10
_SWITCH_THRESHOLD = 0.95  # of the default's time; a smaller gain may be noise


def compare_backends(device: torch.device, dtype: str, gather: Gather) -> dict[str, Any]:
    """All ranks call this together and get the same result. A time is that of the slowest rank."""
    with _force_backend(""):
        default = selection.get_backend(device, getattr(torch, dtype)).name
    backends = [*(["numba"] if device.type == "cpu" else ["aten", "triton"]), "reference"]
    errors = {name: _test_backend(name, device, dtype, gather) for name in backends}
    transports: dict[str, Transport] = {}
    if isinstance(current := get_transport(None, device), DeviceTransport):
        # The backends' rows use the group's own collectives, whatever SYNCNORM_TRANSPORT is.
        transports = dict.fromkeys(backends, getattr(current, "fallback", current))
        try:
            transports[PEER] = peer = create_peer_transport(current.group, device)
            peer.connect()
            errors[PEER] = None
        except SyncNormError as error:
            errors[PEER] = str(error)
    baselines = [UNSYNCHRONIZED]
    if device.type != "cpu" and aten.has_primitives(device):
        baselines.append(SYNCHRONIZED)

    groups = {name: transports.get(name) for name in (*baselines, *errors) if not errors.get(name)}
    times: dict[str, list[float]] = {name: [] for name in groups}
    for shape in SHAPES:
        by_rank = gather(_time_layers(groups, shape, device, getattr(torch, dtype)))
        for name, values in times.items():
            slowest = map(max, zip(*(rank[name] for rank in by_rank), strict=True))
            values.append(round(1e6 * statistics.median(slowest), 1))
    means = {name: statistics.geometric_mean(values) for name, values in times.items()}
    return {
        "shapes": SHAPES,
        "us": times,
        "not_timed": {name: error for name, error in errors.items() if error},
        "advice": format_advice(means, default, baselines[-1]),
    }


def format_advice(times: dict[str, float], default: str, baseline: str) -> str:
    """`times` has PyTorch's layers, and the backends and the transport that passed their tests."""
    backends = times.keys() - {UNSYNCHRONIZED, SYNCHRONIZED, PEER}
    if not backends:
        return "no backend passed its test"
    best = min(sorted(backends), key=times.__getitem__)
    if default in backends and times[best] > _SWITCH_THRESHOLD * times[default]:
        best = default
    variable = selection.VARIABLE
    choice = f"leave {variable} unset" if best == default else f"set {variable}={best}"
    advice = f"{choice}: {best} takes {times[best] / times[baseline]:.2f} of the time of {baseline}"
    if PEER in times and default in times:
        ratio, variable = times[PEER] / times[default], "SYNCNORM_TRANSPORT"
        choice = f"set {variable}=peer" if ratio <= _SWITCH_THRESHOLD else f"leave {variable} unset"
        advice += f"\n{choice}: {PEER} takes {ratio:.2f} of the time with NCCL"
    return advice


def _time_layers(
    groups: dict[str, Any], shape: tuple[int, ...], device: torch.device, dtype: torch.dtype
) -> dict[str, list[float]]:
    """Seconds for one forward and backward in each round. `groups` has each layer's group."""
    layout = torch.channels_last
    x, grad = (torch.randn(shape).to(device, dtype, memory_format=layout) for _ in range(2))
    names, upcast = list(groups), torch.promote_types(dtype, torch.float32)
    layers = {n: _create_layer(n, shape[1], groups[n]).to(device, upcast) for n in names}
    times: dict[str, list[float]] = {name: [] for name in names}
    for round_index in range(1 + ROUNDS):
        first = round_index % len(names)  # The order rotates, so that none is always timed first.
        for name in names[first:] + names[:first]:
            with _force_backend("" if name in (UNSYNCHRONIZED, SYNCHRONIZED, PEER) else name):
                times[name].append(_time_step(layers[name], x.requires_grad_(), grad))
    return {name: seconds[1:] for name, seconds in times.items()}  # the first round compiles


@contextlib.contextmanager
def _force_backend(name: str) -> Iterator[None]:
    """An empty name selects the default backend."""
    previous = os.environ.get(selection.VARIABLE, "")
    os.environ[selection.VARIABLE] = name
    try:
        yield
    finally:
        os.environ[selection.VARIABLE] = previous


def _test_backend(name: str, device: torch.device, dtype: str, gather: Gather) -> str | None:
    """The first rank's error, if the backend fails on any rank."""
    error_message = None
    with _force_backend(name):
        try:  # first without peers, which would otherwise wait for a rank that fails
            selection.load(name, device, getattr(torch, dtype))
            layer = SyncBatchNorm(2, activation="relu", device=device)
            x = torch.ones(2, 2, dtype=getattr(torch, dtype), device=device, requires_grad=True)
            with local(layer):
                layer(x).sum().backward()
        except Exception as error:
            error_message = f"unavailable ({type(error).__name__}: {error})"
        if not any(errors := gather(error_message)):
            result = run_self_test(device, dtype)
            errors = gather(None if result["ok"] else "FAILED: split does not equal whole")
    return next(filter(None, errors), None)


def _create_layer(name: str, channel_count: int, transport: Transport | None) -> nn.Module:
    if name not in (UNSYNCHRONIZED, SYNCHRONIZED):
        return SyncBatchNorm(channel_count, activation="relu", process_group=transport)
    norm_class = nn.BatchNorm2d if name == UNSYNCHRONIZED else nn.SyncBatchNorm
    return nn.Sequential(norm_class(channel_count), nn.ReLU(inplace=True))


def _time_step(layer: nn.Module, x: Tensor, grad: Tensor) -> float:
    inputs = [x, *layer.parameters()]
    torch.autograd.grad(layer(x), inputs, grad)  # This step synchronizes the ranks.
    _synchronize_device(x.device)
    start = time.perf_counter()
    for _ in range(STEPS):
        torch.autograd.grad(layer(x), inputs, grad)
    _synchronize_device(x.device)
    return (time.perf_counter() - start) / STEPS


def _synchronize_device(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
