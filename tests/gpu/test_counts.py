"""The launches of a layer's step, counted on the emulator. The host must never wait."""

import pytest
import torch
from torch import nn

import syncnorm
from syncnorm.sync.error_counts import COPY_INTERVAL_CALLS
from tests import emulator

CHANNELS = 8
NORMS = {
    "batch": lambda **options: syncnorm.SyncBatchNorm(CHANNELS, **options),
    "cumulative": lambda **options: syncnorm.SyncBatchNorm(CHANNELS, momentum=None, **options),
    "group": lambda **options: syncnorm.SyncGroupNorm(2, CHANNELS, **options),
    "instance": lambda **options: syncnorm.SyncInstanceNorm(CHANNELS, affine=True, **options),
    "renorm": lambda **options: syncnorm.SyncBatchRenorm(CHANNELS, **options),
}
slow = pytest.mark.slow


def count_launches(device_ranks, create_model, rank_count=2, extra_input=None, backend_name=""):
    """The most launches and host waits in a forward and backward pass, on any rank."""

    def run_rank(rank, device):
        model = create_model().to(device)
        x, residual, grad = (
            torch.randn(2, CHANNELS, 4, 4).to(device, memory_format=torch.channels_last)
            for _ in range(3)
        )
        keywords = {"mask": {"mask": x[:, 0] > -1}, "residual": {"residual": residual}}
        leaves = [x.requires_grad_(), *model.parameters()]
        leaves += [residual.requires_grad_()] if extra_input == "residual" else []
        step_counts = []
        for _ in range(
            2 + COPY_INTERVAL_CALLS
        ):  # one of these steps copies the error counts to the host
            with emulator.count_calls() as counts:
                torch.autograd.grad(model(x, **keywords.get(extra_input, {})), leaves, grad)
            step_counts.append((counts.launches.total(), counts.host_waits.total()))
        return step_counts[2:]  # the first steps connect the ranks and run the self-test

    options = {
        "env": {"SYNCNORM_KERNELS": backend_name},
        "backend": "nccl" if rank_count > 1 else None,
    }
    step_counts = [
        step for steps in device_ranks.run(rank_count, run_rank, **options) for step in steps
    ]
    return tuple(map(max, zip(*step_counts, strict=True)))


@pytest.mark.parametrize("rank_count", [1, 2, pytest.param(9, marks=slow)])
def test_a_fused_step_has_four_launches(device_ranks, rank_count):
    def create_model():
        return NORMS["batch"](activation="relu")

    assert count_launches(device_ranks, create_model, rank_count) == (4, 0)


@pytest.mark.parametrize(
    ("norm", "activation", "extra_input"),
    [
        ("batch", "relu", "residual"),
        ("cumulative", "relu", None),
        pytest.param("batch", "relu", "mask", marks=slow),
        pytest.param("batch", "silu", "residual", marks=slow),
        *(pytest.param(norm, "relu", None, marks=slow) for norm in ("group", "instance", "renorm")),
    ],
)
def test_other_fused_steps_have_four_launches(device_ranks, norm, activation, extra_input):
    def create_model():
        return NORMS[norm](activation=activation)

    assert count_launches(device_ranks, create_model, extra_input=extra_input) == (4, 0)


def test_a_separate_relu_adds_two_launches(device_ranks):
    assert count_launches(device_ranks, lambda: nn.Sequential(NORMS["batch"](), nn.ReLU())) == (
        6,
        0,
    )


@pytest.mark.parametrize("extra_input", [None, "mask"])
@pytest.mark.parametrize("norm", NORMS)
def test_the_host_never_waits_with_aten(device_ranks, norm, extra_input):
    launch_count, wait_count = count_launches(device_ranks, NORMS[norm], 2, extra_input, "aten")
    assert launch_count > 0 and wait_count == 0


def test_the_count_includes_the_launches_and_waits_of_pytorchs_layer(device_ranks):
    launch_count, wait_count = count_launches(device_ranks, lambda: nn.SyncBatchNorm(CHANNELS))
    assert launch_count > 6 and wait_count > 0
