"""What Inductor makes of a compiled step on CUDA: its graphs, and its order of collectives."""

import contextlib
import copy
import warnings

import pytest
import torch
from torch import nn

import syncnorm
from tests import emulator
from tests.support.oracle import assert_close, create_random_tensor, to_float64_leaf


class Branches(nn.Module):
    """Two norms that do not depend on each other, on inputs whose sizes differ between ranks."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.BatchNorm1d(3), nn.BatchNorm1d(5, momentum=None)

    def forward(self, first, second):
        return self.first(first).sin().sum() + self.second(second).sin().sum()


def record_last_step(rank, device, create_context=contextlib.nullcontext):
    """Checks four steps with CUDA graphs against one process, and returns the last one's calls."""
    warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # Inductor's first graph is.
    torch.compiler.reset()
    whole = Branches().double()
    model = syncnorm.convert(copy.deepcopy(whole)).to(device)
    forward = torch.compile(model, mode="reduce-overhead")
    with create_context(model):
        for seed in range(4):
            inputs = [
                to_float64_leaf(create_random_tensor(2, channels, 202, seed=seed))
                for channels in (3, 5)
            ]
            expected = torch.autograd.grad(whole(*inputs), inputs)
            # Each rank has the long part of one input and the short part of the other.
            lengths = [(200, 2), (2, 200)]
            own = [x.split(n, 2)[rank].to(device) for x, n in zip(inputs, lengths, strict=True)]
            own = [x.detach().requires_grad_() for x in own]
            with emulator.record_events() as events:
                grads = torch.autograd.grad(forward(*own), own)
            for grad, whole_grad, n in zip(grads, expected, lengths, strict=True):
                assert_close(grad, whole_grad.split(n, 2)[rank])
    return events


@pytest.mark.slow
def test_one_cuda_graph_holds_each_pass_and_ranks_exchange_in_one_order(device_ranks):
    """The layers' messages differ in size, so the emulator stops if their order differs."""
    for events in device_ranks.run(2, record_last_step):
        assert events.count("graphLaunch") == 2
        assert not [event for event in events if event.startswith(("NCCL", "SYNC"))]


@pytest.mark.slow
def test_a_monitored_step_is_right_under_cuda_graphs(device_ranks):
    def run_rank(rank, device):
        monitors = []

        def create_context(model):
            monitors.append(syncnorm.monitor(model, every=1))
            return monitors[0]

        record_last_step(rank, device, create_context)
        return monitors[0].metrics()["syncnorm/gap/first"]

    assert all(gap > 0 for gap in device_ranks.run(2, run_rank))


@pytest.mark.slow
def test_a_rank_that_needs_no_input_gradient_keeps_its_backward_exchange(device_ranks):
    def run_rank(rank, device):
        torch.compiler.reset()
        x = torch.randn(4 * rank, 3, 5).to(device).requires_grad_(rank == 0)
        loss = torch.compile(syncnorm.SyncBatchNorm(3).to(device), fullgraph=True)(x).sum()
        with emulator.count_calls() as counts:
            loss.backward()
        return counts.collectives

    assert device_ranks.run(2, run_rank) == [1, 1]


def test_our_operators_are_marked_as_unsafe_for_cuda_graphs():
    for operator in (torch.ops.syncnorm.measure, torch.ops.syncnorm.exchange):
        assert torch.Tag.cudagraph_unsafe in operator.default.tags
