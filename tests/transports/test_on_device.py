"""Groups with only a device backend, on the emulated GPUs."""

import os
import time
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import syncnorm
from benchmarks.gpu.mirror import MirrorGroup
from syncnorm import SyncNormError, errors
from syncnorm.sync.context import SyncContext
from syncnorm.transports import between_hosts, waiting
from syncnorm.transports.base import CollectiveKey
from syncnorm.transports.group_collectives import FRAME_CAPACITY
from syncnorm.transports.lookup import get_transport
from tests import emulator
from tests.support.oracle import assert_close, create_random_tensor
from tests.support.processes import RankDied
from tests.transports.clusters import (
    count_python_calls,
    get_world_transport,
    kill_this_process,
    list_open_segments,
    run_checked_exchange,
    wait_for_files,
)

# The hosts of two ranks, and the environment in which they compare keys with each other.
COMPARING = {"one host": ("aa", {}), "across hosts": ("ab", {"SYNCNORM_COMPARE": "all"})}
wherever_compared = pytest.mark.parametrize(("hosts", "env"), COMPARING.values(), ids=COMPARING)


def simulate_hosts(hosts, run_rank):
    def run_on_host(rank, device):
        with mock.patch("socket.gethostname", return_value=hosts[rank]):
            return run_rank(rank, device)

    return run_on_host


def exchange_on_device(device, name="layer", width=3, forward_sequence_number=0):
    """One exchange, checked. Returns the transport."""
    transport = get_transport(None, device)
    message = torch.full((width,), float(transport.rank), device=device)
    rows = transport.all_gather(
        CollectiveKey(name, "forward", "any width"), message, None, forward_sequence_number
    )
    assert rows.cpu()[:, 0].tolist() == list(range(transport.size))
    return transport


def patch_gloo(side_effect):
    gloo = mock.Mock(side_effect=side_effect)
    return mock.patch.object(between_hosts, "dist", mock.Mock(wraps=dist, ProcessGroupGloo=gloo))


@wherever_compared
def test_ranks_desynchronized_launch_nothing_and_go_on(device_ranks, hosts, env):
    def run_rank(rank, device):
        mismatches = {
            r"rank 0: layer \(.*rank 1: other \(": {"name": "other" if rank else "layer"},
            "rank 0: .*sending 12 bytes.*rank 1: .*sending 36 bytes": {"width": 3 + 6 * rank},
            "belong to different forward calls": {"forward_sequence_number": 1 + rank},
        }
        for text, mismatch in mismatches.items():
            with (
                emulator.count_calls() as counts,
                pytest.raises(SyncNormError, match=f"(?s){text}"),
            ):
                exchange_on_device(device, **mismatch)
            assert counts.collectives == 0
            transport = exchange_on_device(device)
        assert transport.describe().endswith("layers are compared among all ranks")
        return transport.sequence_number

    first, second = device_ranks.run(2, simulate_hosts(hosts, run_rank), env=env)
    assert first == second >= 3


def test_layers_of_different_widths_are_named_and_keep_their_buffers(device_ranks):
    def run_rank(rank, device):
        norms = {"narrow": torch.nn.BatchNorm1d(3), "wide": torch.nn.BatchNorm1d(40)}
        layer = list(syncnorm.convert(torch.nn.ModuleDict(norms)).to(device).values())[rank]
        with pytest.raises(SyncNormError, match=r"(?s)rank 0: .*'narrow'.*rank 1: .*'wide'"):
            layer(torch.randn(4, layer.num_features).to(device))
        assert layer.num_batches_tracked.item() == 0

    device_ranks.run(2, run_rank)


def test_comparing_does_not_wait_for_the_device(device_ranks):
    def run_rank(rank, device):
        transport, message = get_transport(None, device), torch.zeros(2, 5, device=device)
        with emulator.count_calls() as counts:
            rows = transport.all_gather(CollectiveKey("layer", "forward", "width 5"), message)
        assert (rows.shape, rows.dtype, rows.device) == ((2, 2, 5), message.dtype, device)
        assert transport.on_device and transport.is_comparing and transport.last_rank in (0, 1)
        return counts.host_waits.total(), counts.launches.total(), counts.collectives

    assert device_ranks.run(2, run_rank) == [(0, 0, 1)] * 2


@wherever_compared
@pytest.mark.parametrize("earlier", [0, 1], ids=["at first", "later"])
def test_a_late_peer_is_warned_of_and_timed_out(device_ranks, hosts, env, earlier, tmp_path):
    def run_rank(rank, device):
        for _ in range(earlier):
            exchange_on_device(device)
        if rank == 1:
            return wait_for_files(tmp_path / "failed")
        os.environ["SYNCNORM_TIMEOUT"] = "0.8"
        with (
            mock.patch.object(waiting, "WARNING_DELAY_SECONDS", 0.1),
            pytest.warns(syncnorm.SyncNormWarning, match="has waited .* for rank 1"),
            pytest.raises(SyncNormError, match=r"layer .* timed out .* for rank 1"),
        ):
            exchange_on_device(device)
        return (tmp_path / "failed").touch()

    device_ranks.run(2, simulate_hosts(hosts, run_rank), env=env)


def test_a_dead_peer_is_noticed_before_anything_is_launched(device_ranks):
    def run_rank(rank, device):
        exchange_on_device(device)
        if rank == 2:
            kill_this_process()
        with emulator.count_calls() as counts, pytest.raises(SyncNormError, match="lost rank"):
            exchange_on_device(device)
        return counts.collectives

    *survivors, victim = device_ranks.collect_outcomes(3, run_rank)
    assert isinstance(victim, RankDied)
    assert survivors == [0, 0]


def create_twins(device):
    """Two models whose layers have the same names."""
    return [syncnorm.convert(torch.nn.Sequential(torch.nn.BatchNorm1d(3))).to(device) for _ in "ab"]


@pytest.mark.parametrize("earlier", [0, 1], ids=["at first", "later"])
@pytest.mark.parametrize("replaying", [(0,), (1, 2)], ids=str)
@pytest.mark.parametrize("delay", [0, 0.3], ids=["early", "late"])
@pytest.mark.parametrize("next_name", ["layer", "other", "host"])
def test_an_eager_rank_pairs_with_a_peers_graph(device_ranks, earlier, replaying, delay, next_name):
    def run_rank(rank, device):
        transport, key = get_transport(None, device), CollectiveKey("layer", "forward", "width 3")
        message = torch.full((3,), float(rank), device=device)
        for _ in range(earlier):
            transport.all_gather(key, message)
        if rank in replaying:
            time.sleep(delay)
            transport.exclude_from_comparison(key)
        for _ in range(2):
            if rank in replaying:  # the collective alone, as a graph runs it
                rows = torch.empty(3, 3, device=device)
                transport._all_gather(dist.group.WORLD, rows, message, transport._gather_options)
            else:
                rows = transport.all_gather(key, message)
            assert rows.cpu()[:, 0].tolist() == [0, 1, 2]
            run_checked_exchange() if next_name == "host" else exchange_on_device(device, next_name)
        with pytest.raises(SyncNormError, match="out of step"):
            exchange_on_device(device, f"at {rank}")
        return exchange_on_device(device, "last").sequence_number

    assert len(set(device_ranks.run(3, run_rank))) == 1


@wherever_compared
@pytest.mark.parametrize("graph", ["captured", "compiled"])
def test_eager_calls_are_compared_after_a_twin_layer_is_in_a_graph(device_ranks, hosts, env, graph):
    def run_rank(rank, device):
        (in_graph, _), twins = create_twins(device), create_twins(device)
        x = torch.full((2, 3), 2.0 * rank, device=device)
        if graph == "compiled":
            torch.compile(in_graph, backend="aot_eager", fullgraph=True)(x)
        else:
            with torch.cuda.graph(cuda_graph := torch.cuda.CUDAGraph()):
                in_graph(x)
            cuda_graph.replay()
        assert in_graph[0].running_mean.tolist() == pytest.approx([0.1] * 3)
        for model in twins:
            model(x)
        with pytest.raises(SyncNormError, match="the one first used in exchange"):
            twins[rank](x)

    device_ranks.run(2, simulate_hosts(hosts, run_rank), env={**env, "SYNCNORM_KERNELS": "aten"})


def test_a_compiled_rank_and_an_eager_rank_get_the_gradients_of_the_whole_batch(device_ranks):
    def run_rank(rank, device):
        first, second = create_twins(device)
        forward = torch.compile(first, backend="aot_eager", fullgraph=True) if rank else first
        whole = torch.nn.Sequential(
            torch.nn.BatchNorm1d(3), torch.nn.Tanh(), torch.nn.BatchNorm1d(3)
        )
        for step in range(2):
            inputs = create_random_tensor(8, 3, seed=step).requires_grad_()
            whole.double()(inputs).sin().sum().backward()
            x = inputs.detach().chunk(2)[rank].float().to(device).requires_grad_()
            second(forward(x).tanh()).sin().sum().backward()
            expected = inputs.grad.chunk(2)[rank].float()
            torch.testing.assert_close(x.grad.cpu(), expected, rtol=1e-4, atol=1e-5)

    device_ranks.run(2, run_rank, env={"SYNCNORM_KERNELS": "aten"})


def test_a_graph_captured_without_warm_up_counts_every_skipped_update(device_ranks):
    def run_rank(rank, device):
        layer, x = (
            syncnorm.SyncBatchNorm(3).to(device),
            torch.full((4, 3), torch.nan, device=device),
        )
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            layer(x)
        for _ in range(2):
            graph.replay()
        return layer.skipped_updates

    assert device_ranks.run(2, run_rank, env={"SYNCNORM_KERNELS": "aten"}) == [2, 2]


def test_a_notice_reaches_all_ranks_in_a_comparison(device_ranks):
    def run_rank(rank, device):
        transport, host = get_transport(None, device), get_world_transport()
        key, counts = CollectiveKey("layer", "forward", "width 3"), []
        for step in range(3):
            if (step, rank) == (1, 0):
                host.post_notice()
            checked_count = host.get_checked_count()
            transport.all_gather(key, torch.ones(3, device=device))
            assert host.get_checked_count() > checked_count
            counts.append(host.notice_count)
        return counts

    assert device_ranks.run(2, run_rank) == [[0, 1, 1]] * 2


def test_comparisons_and_host_exchanges_share_one_segment(device_ranks):
    def run_rank(rank, device):
        before = set(list_open_segments().values())
        exchange_on_device(device)
        run_checked_exchange()
        return len(set(list_open_segments().values()) - before)

    assert device_ranks.run(2, run_rank) == [1, 1]


def test_repeated_device_calls_make_few_python_calls(device_ranks):
    def run_rank(rank, device):
        context, message = SyncContext("layer"), torch.ones(5, dtype=torch.float64, device=device)
        transport, key = (
            get_transport(None, device),
            context.get_collective_key("forward", "width 1"),
        )
        calls = [
            partial(context.get_group_transport, device),
            partial(transport.all_gather, key, message),
            partial(transport.all_reduce_in_place, key, message),
            partial(context.get_collective_key, "forward", "width 1"),
            partial(context.poll_error_counts, device),
        ]
        return list(map(count_python_calls, calls))

    assert device_ranks.run(2, run_rank) == [[2, 2, 2, 1, 1]] * 2


def test_one_rank_can_turn_the_comparison_off_and_a_bad_value_is_rejected(device_ranks):
    def run_rank(rank, device):
        os.environ["SYNCNORM_COMPARE"] = "everything"
        with pytest.raises(SyncNormError, match="SYNCNORM_COMPARE=everything is not one of"):
            exchange_on_device(device)
        os.environ["SYNCNORM_COMPARE"] = "off" if rank else ""
        return exchange_on_device(device).describe()

    assert all(text.endswith("layers are not compared") for text in device_ranks.run(2, run_rank))


def test_by_default_each_host_compares_by_itself_and_needs_no_gloo(device_ranks):
    def run_rank(rank, device):
        with patch_gloo(AssertionError):
            comparing = exchange_on_device(device).is_comparing
            between_hosts.dist.ProcessGroupGloo.assert_not_called()
        if rank != 1:
            with pytest.raises(SyncNormError, match=r"rank 0: at 0 .*\n  rank 2: at 2 "):
                exchange_on_device(device, f"at {rank}")
        return comparing

    assert device_ranks.run(3, simulate_hosts("aba", run_rank)) == [True, False, True]


def test_a_host_exchange_and_a_device_exchange_are_desynchronized(device_ranks):
    def run_rank(rank, device):
        exchange_on_device(device)
        for odd in range(3):
            with pytest.raises(SyncNormError, match=f"rank {odd}: greeting"):
                run_checked_exchange() if rank == odd else exchange_on_device(device)
            assert exchange_on_device(device).is_comparing
        return run_checked_exchange().sequence_number

    assert device_ranks.run(3, run_rank) == [1, 1, 1]


def test_a_host_that_is_desynchronized_with_itself_does_not_involve_the_others(device_ranks):
    def run_rank(rank, device):
        for _ in range(2):  # before and after the hosts are connected
            exchange_on_device(device)
            if rank < 2:
                with pytest.raises(SyncNormError, match=r"rank 0: greeting.*\n  rank 1: layer"):
                    exchange_on_device(device) if rank else run_checked_exchange()
            transport = run_checked_exchange()
        return transport.sequence_number

    assert device_ranks.run(3, simulate_hosts("aab", run_rank)) == [2, 2, 2]


@pytest.mark.parametrize("failure", ["refuses", "hangs"])
def test_where_gloo_cannot_connect_host_messages_use_the_group(device_ranks, failure, tmp_path):
    def fail(*arguments):
        if failure == "hangs":
            wait_for_files(tmp_path / "done")
        raise RuntimeError("no route")

    def run_rank(rank, device):
        with patch_gloo(fail), mock.patch.object(between_hosts, "CONNECT_TIMEOUTS", (0.05, 60)):
            transport = run_checked_exchange()
            assert between_hosts.dist.ProcessGroupGloo.call_count == (rank != 1)
        (tmp_path / "done").touch()
        assert transport.describe().startswith("the group's own backend (nccl), because gloo")

        collective_key = CollectiveKey("tool", "forward", "any width")
        for length in (0, FRAME_CAPACITY, FRAME_CAPACITY + 1):
            sent = torch.stack([create_random_tensor(length, seed=peer) for peer in range(3)])
            assert torch.equal(transport.all_gather(collective_key, sent[rank]), sent)
        with pytest.raises(SyncNormError, match=r"rank 2: tool .*, sending 5000 values"):
            transport.all_gather(collective_key, create_random_tensor(5000 if rank == 2 else 1))

        moments = syncnorm.RunningMoments()
        for batch in syncnorm.even_batches(create_random_tensor(3, 2, 4)[rank, : rank + 1]):
            moments.update(batch.to(device))
        assert moments.count == 20
        model = syncnorm.convert(torch.nn.BatchNorm1d(4).double()).to(device)
        syncnorm.recalibrate(
            model, [create_random_tensor(3, 5, 4)[rank].to(device)], progress=False
        )
        assert_close(model.running_mean.cpu(), create_random_tensor(3, 5, 4).mean((0, 1)))
        assert syncnorm.check(model) == []

    device_ranks.run(3, simulate_hosts("aab", run_rank))


def test_comparing_across_hosts_without_gloo_warns_and_goes_on(device_ranks):
    def run_rank(rank, device):
        with patch_gloo(RuntimeError("no route")), mock.patch.object(errors, "_warned", {}):
            with pytest.warns(syncnorm.SyncNormWarning, match="SYNCNORM_COMPARE=all needs gloo"):
                exchange_on_device(device)
            exchange_on_device(device)

    device_ranks.run(2, simulate_hosts("ab", run_rank), env={"SYNCNORM_COMPARE": "all"})


def test_subgroups_set_up_neither_shared_memory_nor_gloo(device_ranks):
    def run_rank(rank, device):
        sizes = [syncnorm.subgroups(size).size() for size in (1, 2, "host")]
        return sizes, get_world_transport().describe()

    assert device_ranks.run(2, run_rank) == [([1, 2, 2], "not connected yet")] * 2


def test_a_python_group_exchanges_device_tensors_through_its_own_collectives(device_ranks):
    def run_rank(rank, device):
        group = MirrorGroup(dist.HashStore(), 0, 4, None)
        layer = syncnorm.SyncBatchNorm(3, momentum=1.0, process_group=group).to(device)
        inputs = create_random_tensor(5, 3).float()
        with emulator.count_calls() as counts:
            layer(inputs.to(device).requires_grad_()).sin().sum().backward()
        torch.testing.assert_close(layer.running_var.cpu(), inputs.repeat(4, 1).var(0))
        return counts.collectives

    assert device_ranks.run(1, run_rank, env={"SYNCNORM_KERNELS": "aten"}) == [0]
