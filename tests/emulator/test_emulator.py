"""The emulator's own results, error detection and call counts."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests import emulator
from tests.emulator import build, ranks
from tests.support.processes import RankDied

OPTIONS = {"enable_fp_fusion": False}  # Triton 3.9 warns unless this is given.


def test_mixed_devices_raise_and_new_memory_is_nan(device_ranks):
    def mix_devices(rank, device):
        tensor = torch.ones(2, device=device)
        for other_device in ("cpu", f"cuda:{1 - rank}"):
            with pytest.raises(RuntimeError, match="same device"):
                tensor + torch.ones(2, device=other_device)
        with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
            dist.all_reduce(torch.ones(2))
        dist.all_reduce(tensor)
        assert tensor.tolist() == [2, 2]
        with emulator.use_exact_allocations():
            assert torch.empty(3, device=device).isnan().all()

    device_ranks.run(2, mix_devices)


def test_split_communicators_have_their_own_members(device_ranks):
    def reduce_in_subgroups(rank, device):
        group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1]])
        ranks = torch.empty(group.size(), device=device)
        dist.all_gather(list(ranks.split(1)), torch.full((1,), float(rank), device=device), group)
        return ranks.tolist()

    assert device_ranks.run(3, reduce_in_subgroups) == [[0, 2], [1], [0, 2]]


def test_launches_and_host_waits_are_counted(device_ranks):
    def count_calls(rank, device):
        x = torch.ones(10, device=device)
        with emulator.count_calls() as counts:
            (x + x).view(2, 5).sum().item()
        assert (counts.launches.total(), counts.host_waits.total()) == (2, 1)
        with emulator.count_calls() as counts:
            x[x > 0]
        assert counts.host_waits.total() == 1

    device_ranks.run(1, count_calls, backend=None)


def test_a_graph_runs_when_it_is_replayed_and_not_when_it_is_captured(device_ranks):
    def replay_graph(rank, device):
        x, graph = torch.zeros(1, device=device), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            x += 1
        graph.replay(), graph.replay()
        return x.item()

    assert device_ranks.run(1, replay_graph, backend=None) == [2]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_sync_batch_norm_matches_cpu_batch_norm(device_ranks, layout):
    x, grad = torch.randn(2, 7, 3, 4, 4, generator=torch.Generator().manual_seed(0))

    def run_step(layer, x, grad):
        x = x.clone(memory_format=layout).requires_grad_()
        y = layer(x)
        y.backward(grad)
        return y.detach().cpu(), x.grad.cpu(), layer.running_var.cpu()

    def run_shard(rank, device):
        rows = slice(0, 2) if rank == 0 else slice(2, None)
        return run_step(nn.SyncBatchNorm(3).to(device), x[rows].to(device), grad[rows].to(device))

    ys, grads, variances = zip(*device_ranks.run(2, run_shard), strict=True)
    expected = run_step(nn.BatchNorm2d(3), x, grad)
    torch.testing.assert_close((torch.cat(ys), torch.cat(grads), variances[1]), expected)


def run_reversal(device, barrier, scratch_size=128):
    from tests.emulator.sample_kernels import reverse_values

    with emulator.use_exact_allocations():
        values = torch.arange(128.0, device=device)
        reverse_values[(1,)](
            values, torch.empty(scratch_size, device=device), 128, barrier, **OPTIONS
        )
    return values.cpu()


@pytest.mark.parametrize("reverse", [0, 1])
def test_missing_barrier_corrupts_output_in_both_warp_orders(device_ranks, reverse):
    def reverse_twice(rank, device):
        return run_reversal(device, barrier=True), run_reversal(device, barrier=False)

    ((synchronized, racing),) = device_ranks.run(
        1, reverse_twice, backend=None, env={"EMU_REVERSE": str(reverse)}
    )
    assert synchronized.tolist() == list(range(127, -1, -1))
    early, late = racing.chunk(2)[:: -1 if reverse else 1]
    assert early.isnan().all() and not late.isnan().any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_sine_of_large_arguments_matches_cpu(device_ranks, dtype):
    """CUDA's library reduces such an argument with tables, long integers and a called function."""
    x = torch.logspace(-3, 30, 128, dtype=dtype)

    def evaluate_sine(rank, device):
        from tests.emulator.sample_kernels import compute_sine

        compute_sine[(1,)](values := x.to(device), **OPTIONS)
        return values.cpu()

    torch.testing.assert_close(device_ranks.run(1, evaluate_sine, backend=None)[0], x.sin())


FATAL_CALLS = {
    "outside any allocation": lambda rank, device: run_reversal(device, True, scratch_size=127),
    "NCCL calls differ": lambda rank, device: dist.all_reduce(torch.ones(1 + rank, device=device)),
    "UNEMULATED": lambda rank, device: torch.cuda._sleep(1),
}


@pytest.mark.parametrize("message", FATAL_CALLS)
def test_fatal_error_aborts_the_rank_with_a_message(device_ranks, tmp_path, message):
    def trigger_error(rank, device):
        with open(tmp_path / str(rank), "w") as errors:
            os.dup2(errors.fileno(), 2)
        FATAL_CALLS[message](rank, device)

    assert all(
        isinstance(outcome, RankDied) for outcome in device_ranks.collect_outcomes(2, trigger_error)
    )
    assert message in (tmp_path / "0").read_text()


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip), ("true", pytest.fail)])
def test_without_the_emulator_tests_are_skipped_except_in_ci(monkeypatch, tmp_path, ci, outcome):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setattr(emulator, "is_active", lambda: False)
    monkeypatch.setattr(build, "CUDA", tmp_path)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="it needs") as raised:
        ranks.DeviceRanks()
    assert raised.type is outcome.Exception
