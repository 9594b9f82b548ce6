"""The transport contract and the failure modes of the peer-memory transport, on emulated GPUs."""

import copy
import os
import signal
import sys
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import syncnorm
from syncnorm import SyncNormError
from syncnorm.transports.base import NEEDS_INPUT_GRADIENT, UNDER_NO_GRAD, CollectiveKey
from syncnorm.transports.lookup import get_transport
from tests import emulator
from tests.gpu import peer
from tests.support.oracle import create_random_tensor
from tests.support.processes import RankDied

SLOW = pytest.mark.slow


@pytest.fixture
def run_ranks(device_ranks):
    """Runs `function(rank, device)` with SYNCNORM_TRANSPORT=peer."""

    def run(size, function, run_all=device_ranks.run, **variables):
        env = {"SYNCNORM_TRANSPORT": "peer", "SYNCNORM_KERNELS": "aten", **variables}
        return run_all(size, function, env=env, group_timeout=60)

    return run


def create_key(name="layer", direction="forward"):
    return CollectiveKey(name, direction, "any width")


def gather_ranks(device, key=None, length=3, forward_number=0, group=None):
    """One all-gather whose result is checked. Returns the transport."""
    transport = get_transport(group, device)
    message = torch.full((length,), float(transport.rank), dtype=torch.float64, device=device)
    rows = transport.all_gather(key or create_key(), message, None, forward_number).cpu()
    transport.check_status()
    assert rows.tolist() == [[rank] * length for rank in range(transport.size)]
    return transport


def create_model(device, widths=(3, 3)):
    """Layers "a" and "b" after one step, so that the host does not wait in their later calls."""
    norms = {name: nn.BatchNorm1d(width) for name, width in zip("ab", widths, strict=True)}
    model = syncnorm.convert(nn.ModuleDict(norms)).to(device)
    for layer in model.values():
        run_step(layer, device)
    return model


def run_step(layer, device):
    x = torch.randn(4, layer.num_features).to(device).requires_grad_()
    y = layer(x)
    return y.detach(), *torch.autograd.grad(y, x, x.detach())


def get_buffers(model):
    return [buffer.tolist() for buffer in model.buffers()]


def wait_for_file(path):
    deadline = time.monotonic() + 60
    while not path.exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(("size", "reverse"), [(2, "1"), (3, "0")])
def test_gathers_keep_bits_and_sums_are_in_rank_order(run_ranks, size, reverse):
    run_ranks(size, lambda rank, device: peer.check_collectives(device), EMU_REVERSE=reverse)


def test_repeated_collective_is_one_launch_without_host_waits(run_ranks):
    def count_calls(rank, device):
        key, frames = create_key(), []
        transport = gather_ranks(device, key)
        message = torch.ones(2, 5, dtype=torch.float64, device=device)
        with emulator.count_calls() as counts:
            sys.setprofile(lambda frame, event, _: frames.append(event))
            rows = transport.all_gather(key, message)
            sys.setprofile(None)
            transport.all_reduce_in_place(key, message)
            total = transport.all_reduce(key, message)
        assert (rows.shape, total.tolist()) == ((2, 2, 5), [[[4] * 5] * 2])
        assert counts.launches == {"exchange_messages": 3} and frames.count("call") == 1
        assert not (counts.collectives or counts.host_waits or counts.copies)

    run_ranks(2, count_calls)


def test_large_and_float32_messages_use_the_group(run_ranks):
    def send_messages(rank, device):
        transport, key = gather_ranks(device), create_key()
        for length, dtype in [(peer.CAPACITY + 1, torch.float64), (5, torch.float32)]:
            sent = torch.arange(2 * length, dtype=dtype).view(2, -1)
            message = sent[rank].to(device)
            with emulator.count_calls() as counts:
                assert torch.equal(transport.all_gather(key, message).cpu(), sent)
                transport.all_reduce_in_place(key, message)
            assert torch.equal(message.cpu(), sent.sum(0)) and counts.collectives == 2
        gather_ranks(device, key)
        gathered = syncnorm.functional.gather(torch.full((1 + rank, 2), float(rank)).to(device))
        assert gathered[:, 0].tolist() == [0, 1, 1]

    run_ranks(2, send_messages)


@pytest.mark.parametrize("compiled_ranks", [(), (0,), pytest.param((0, 1), marks=SLOW)], ids=str)
def test_layer_matches_batch_norm_on_the_joined_batch(run_ranks, compiled_ranks):
    x, grad = create_random_tensor(2, 7, 3, 4)

    def compute_results(layer, x, grad):
        y = layer(x := x.clone().requires_grad_())
        return y.detach().cpu(), torch.autograd.grad(y, x, grad)[0].cpu()

    def run_shard(rank, device):
        torch.compiler.reset()
        layer = forward = syncnorm.SyncBatchNorm(3).double().to(device)
        if rank in compiled_ranks:
            forward = torch.compile(layer, fullgraph=True, backend="aot_eager")
        shard = [tensor.split([2, 5])[rank].to(device) for tensor in (x, grad)]
        compute_results(forward, *shard)
        with emulator.count_calls() as counts:
            results = compute_results(forward, *shard)
        assert (counts.launches["exchange_messages"], counts.collectives) == (2, 0)
        return *results, layer.running_var.cpu()

    ys, grads, variances = zip(*run_ranks(2, run_shard, SYNCNORM_KERNELS="triton"), strict=True)
    whole = nn.BatchNorm1d(3).double()
    whole(x)
    expected = *compute_results(whole, x, grad), whole.running_var
    torch.testing.assert_close((torch.cat(ys), torch.cat(grads), variances[0]), expected)
    assert torch.equal(*variances)


MISMATCHES = {
    "layer": ({"key": create_key("other")}, r"rank 2: (other|a collective) \("),
    "length": ({"length": 700}, "ranks 0, 1: .*sending 24 bytes.*rank 2: .*sending 5600 bytes"),
    "fallback": ({"length": peer.CAPACITY + 1}, "rank 2: .*sending 262152 bytes"),
    "grad mode": ({"forward_number": UNDER_NO_GRAD}, r"rank 2: .*under no_grad.*model\.eval"),
}


@pytest.mark.parametrize(("arguments", "pattern"), MISMATCHES.values(), ids=MISMATCHES)
def test_mismatch_raises_on_all_ranks_and_in_all_later_calls(run_ranks, arguments, pattern):
    def desynchronize(rank, device):
        key = create_key()
        gather_ranks(device, key)
        usual = {"key": key, "forward_number": NEEDS_INPUT_GRADIENT * rank}  # 0 matches any
        for _ in range(2):
            raises = pytest.raises(SyncNormError, match=f"(?s)out of step.*{pattern}")
            with emulator.count_calls() as counts, raises:
                gather_ranks(device, **usual | arguments if rank == 2 else usual)
            assert counts.collectives == 0

    run_ranks(3, desynchronize)


def test_backward_pairs_only_with_that_of_the_same_forward(run_ranks):
    def run_backwards(rank, device):
        layer, x = create_model(device).a, torch.randn(4, 3).to(device).requires_grad_()
        y = [layer(x), layer(x)][rank]
        assert torch.autograd.grad(y, x, x.detach())[0].isnan().all()
        with pytest.raises(SyncNormError, match="belong to different forward calls"):
            layer(x)

    run_ranks(2, run_backwards)


def test_layers_with_equal_names_differ_but_one_rank_may_copy_a_layer(run_ranks):
    def run_twins(rank, device):
        first, second = create_model(device), create_model(device)
        first = copy.deepcopy(first) if rank else first
        for _ in range(2):
            assert run_step(first.a, device)[1].isfinite().all()
        assert (first if rank else second).a(torch.randn(4, 3).to(device)).isnan().all()
        with pytest.raises(SyncNormError, match="the one first used in exchange"):
            run_step(first.a, device)

    run_ranks(2, run_twins)


def test_models_first_called_in_opposite_orders_raise(run_ranks):
    def run_models(rank, device):
        layers = [syncnorm.convert(nn.BatchNorm1d(3)).to(device) for _ in range(2)]
        with pytest.raises(SyncNormError, match="first call them in different orders"):
            for layer in layers[:: 1 - 2 * rank]:
                run_step(layer, device)

    run_ranks(2, run_models)


@pytest.mark.parametrize("backend", ["aten", "triton"])
@pytest.mark.parametrize("widths", [(3, 3), (3, 300)], ids=str)
def test_different_layers_keep_their_running_statistics(run_ranks, backend, widths):
    def run_different_layers(rank, device):
        model = create_model(device, widths)
        layer, expected = model["ab"[rank]], get_buffers(model)
        assert layer(torch.randn(4, layer.num_features).to(device)).isnan().all()
        with pytest.raises(SyncNormError, match=r"(?s)rank 0: .*'a'.*rank 1: .*'b'"):
            run_step(model.a, device)
        assert get_buffers(model) == expected

    run_ranks(2, run_different_layers, SYNCNORM_KERNELS=backend)


def test_replayed_graphs_of_different_layers_are_a_mismatch(run_ranks):
    def replay_different_layers(rank, device):
        model, x = create_model(device), torch.randn(4, 3).to(device)
        graphs, outputs = [torch.cuda.CUDAGraph() for _ in model], []
        for graph, layer in zip(graphs, model.values(), strict=True):
            with torch.cuda.graph(graph):
                outputs.append(layer(x))
            graph.replay()
        expected = get_buffers(model)
        assert outputs[rank].isfinite().all()
        for _ in range(2):  # The second replay must not wait for a peer.
            graphs[rank].replay()
        assert outputs[rank].isnan().all() and get_buffers(model) == expected
        with pytest.raises(SyncNormError, match=r"(?s)rank 0: .*'a'.*rank 1: .*'b'"):
            model.a(x)

    run_ranks(2, replay_different_layers)


def test_one_rank_may_replay_what_its_peer_runs_eagerly(run_ranks):
    def mix_modes(rank, device):
        model, graph = create_model(device), torch.cuda.CUDAGraph()
        x = torch.randn(4, 3).to(device).requires_grad_()

        def run_layer():
            return torch.autograd.grad(model.a(x), x, x.detach())

        if rank == 1:
            with torch.cuda.graph(graph):
                run_layer()
        for _ in range(3):
            graph.replay() if rank == 1 else run_layer()
        assert run_step(create_model(device).b, device)[1].isfinite().all()
        assert run_layer()[0].isfinite().all() and model.a.num_batches_tracked == 5
        return get_buffers(model)

    first, second = run_ranks(2, mix_modes)
    assert first == second


def test_new_stream_waits_for_the_previous_collective(run_ranks):
    def switch_streams(rank, device):
        key = create_key()
        gather_ranks(device, key)
        with torch.cuda.stream(torch.cuda.Stream()), emulator.record_events() as events:
            gather_ranks(device, key)
            gather_ranks(device, key)
        return [event for event in events if event in ("streamWait", "K exchange_messages")]

    expected = ["streamWait", "K exchange_messages", "K exchange_messages"]
    assert run_ranks(2, switch_streams) == [expected] * 2


def test_overlapping_launches_fail_on_all_ranks_without_a_timeout(run_ranks):
    def overlap_launches(rank, device):
        from syncnorm.transports import peer_kernel as kernel

        model = create_model(device)
        expected, transport = get_buffers(model), get_transport(None, device)
        if rank == 1:  # The state while a launch on another stream has started and not finished.
            transport._mailbox.words[kernel.STARTED.value] += kernel.PROGRAM_COUNT.value
        assert model.a(torch.randn(4, 3).to(device)).isnan().all()
        assert get_buffers(model) == expected
        with pytest.raises(SyncNormError, match="ran concurrently" if rank else "lost rank 1"):
            run_step(model.a, device)

    run_ranks(2, overlap_launches)


def test_ranks_may_first_run_a_compiled_layer_eagerly_in_different_steps(run_ranks):
    def alternate_modes(rank, device):
        from syncnorm.transports.peer import run_compiled_collective

        key, transport = create_key(), gather_ranks(device)
        message = torch.full((3,), float(key.tag), dtype=torch.float64, device=device)
        for eager_ranks in [(0,), (1,), (0, 1), (0, 1)]:
            if rank in eager_ranks:
                rows = transport.all_gather(key, message)
            else:
                rows = run_compiled_collective(message, transport.group_name, False)
            assert rows.tolist() == [[key.tag] * 3] * 2
        return key.first_sequence_number

    first, second = run_ranks(2, alternate_modes)
    assert first == second > 0


def test_device_without_an_index_has_the_transport_of_the_current_device(run_ranks):
    def compare_transports(rank, device):
        assert get_transport(None, torch.device("cuda")) is get_transport(None, device)

    run_ranks(2, compare_transports)


def test_late_ranks_get_correct_results(run_ranks):
    def delay_ranks(rank, device):
        key = create_key()
        for step in range(6):
            time.sleep(0.1 * (step % 3 == rank))
            gather_ranks(device, key, length=1 + 200 * step)

    run_ranks(3, delay_ranks)


def test_absent_rank_causes_a_timeout_and_is_told_when_it_arrives(run_ranks, tmp_path):
    def skip_step(rank, device):
        model = create_model(device)
        expected, transport = get_buffers(model), get_transport(None, device)
        if rank == 1:
            wait_for_file(tmp_path / "timed out")
        else:
            transport.timeout_ns = 300_000_000
        assert model.a(torch.randn(4, 3).to(device)).isnan().all()
        (tmp_path / "timed out").touch()
        pattern = "lost rank 0" if rank else r"'a' \(forward.* timed out after 0.3 s .* for rank 1"
        with pytest.raises(SyncNormError, match=pattern):
            run_step(model.b, device)
        with syncnorm.local(model), pytest.raises(SyncNormError, match=pattern):
            assert get_buffers(model) == expected
            for _ in range(20):  # The layer's own error count must not be reported as a mismatch.
                model.a(torch.randn(4, 3).to(device))

    run_ranks(2, skip_step)


def test_dead_rank_causes_a_timeout(run_ranks, device_ranks):
    def kill_rank(rank, device):
        transport = gather_ranks(device)
        dist.barrier(device_ids=[device.index])
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        transport.timeout_ns = 300_000_000
        gather_ranks(device)

    survivor, victim = run_ranks(2, kill_rank, device_ranks.collect_outcomes)
    assert isinstance(victim, RankDied) and isinstance(survivor, SyncNormError)
    assert "timed out after 0.3 s of waiting for rank 1" in str(survivor)


def test_overlapping_subgroups_are_independent_and_name_world_ranks(run_ranks):
    def use_subgroups(rank, device):
        groups = {members: dist.new_group(list(members)) for members in [(0, 2), (1, 2)]}
        for members, group in groups.items():
            if rank in members:
                assert tuple(gather_ranks(device, group=group).ranks) == members
                with pytest.raises(SyncNormError, match=r"rank 2: .*sending 24 bytes"):
                    gather_ranks(device, length=1 + rank, group=group)
        assert gather_ranks(device).size == 3

    run_ranks(3, use_subgroups)


def test_sequence_number_wraps_without_matching_stale_data(run_ranks):
    def wrap_sequence_number(rank, device):
        from syncnorm.transports import peer_kernel as kernel

        key, transport = create_key(), gather_ranks(device)
        for period in (1, 2):  # Each period repeats the flags of the previous one.
            peer.set_sequence_number(transport._mailbox, period * 2**32 - 2)
            for step, length in enumerate((700, 700, 3, 3)):
                message = torch.full((length,), 10.0 * period + step, dtype=torch.float64)
                rows = transport.all_gather(key, message.to(device))
                assert torch.equal(rows.cpu(), message.expand(2, -1))
            data = transport._mailbox.words[kernel.SLOTS.value :].view(4, -1)[
                :, kernel.DATA.value :
            ]
            dist.barrier(device_ids=[device.index])
            assert not data.cpu().any()
            dist.barrier(device_ids=[device.index])

    run_ranks(2, wrap_sequence_number)


@pytest.mark.parametrize(
    ("cause", "pattern"),
    [
        ("host", "the group spans 2 hosts"),
        pytest.param(
            "access", "rank 1 could not open its peers' memory: .*peer access", marks=SLOW
        ),
        ("export", "rank 1 could not create a mailbox: not supported"),
        ("launch", "rank 0 could not validate the kernel: its results differ"),
        ("kernel", "rank 0 could not validate the kernel: its results differ"),
    ],
)
def test_failed_setup_raises_on_all_ranks_with_the_reason(run_ranks, device_ranks, cause, pattern):
    if cause == "access":
        device_ranks.close()  # PyTorch does not reopen a segment that an earlier test has mapped.

    def fail_setup(rank, device):
        from syncnorm.torch_internals import cuda
        from syncnorm.transports import peer as transport_module

        mailbox_class = transport_module.Mailbox
        launch = mock.Mock(side_effect=OSError) if rank else mailbox_class.launch
        patches = {
            "launch": mock.patch.object(mailbox_class, "launch", launch),
            "host": mock.patch("syncnorm.transports.peer.socket", gethostname=lambda: rank),
            "access": mock.patch.dict(os.environ, EMU_NO_PEER_ACCESS=str(rank)),
            "export": mock.patch.object(
                cuda,
                "export_storage",
                side_effect=OSError("not supported") if rank else cuda.export_storage,
            ),
            "kernel": mock.patch.dict(os.environ, EMU_BROKEN_TRITON="1"),
        }
        layer = syncnorm.SyncBatchNorm(3).to(device)
        timeout_ns = 10**8 if cause == "launch" else transport_module.VALIDATION_TIMEOUT_NS
        for _ in range(2):
            with (
                patches[cause],
                mock.patch.object(transport_module, "VALIDATION_TIMEOUT_NS", timeout_ns),
                pytest.raises(SyncNormError, match=f"Unset SYNC.*{pattern}"),
            ):
                run_step(layer, device)
        assert layer.num_batches_tracked == 0

    run_ranks(2, fail_setup)


def test_first_use_in_a_capture_raises(run_ranks):
    def capture_first(rank, device):
        message = torch.ones(3, dtype=torch.float64, device=device)
        raises = pytest.raises(SyncNormError, match="needs a step before a graph capture")
        with torch.cuda.graph(torch.cuda.CUDAGraph()), raises:
            get_transport(None, device).all_gather(create_key(), message + 1)
        gather_ranks(device)

    run_ranks(2, capture_first)


@pytest.mark.parametrize("has_exchanged_on_host", [False, True])
def test_ranks_with_different_settings_raise(run_ranks, has_exchanged_on_host):
    def use_different_settings(rank, device):
        if has_exchanged_on_host:
            syncnorm.functional.sum(torch.ones(1))
        os.environ["SYNCNORM_TRANSPORT"] = "nvlink"
        with pytest.raises(SyncNormError, match="SYNCNORM_TRANSPORT='nvlink'"):
            get_transport(None, device)
        os.environ["SYNCNORM_TRANSPORT"] = "peer" if rank else ""
        with pytest.raises(SyncNormError, match="rank 1: SYNCNORM_TRANSPORT=peer"):
            run_step(syncnorm.SyncBatchNorm(3).to(device), device)

    run_ranks(2, use_different_settings)
