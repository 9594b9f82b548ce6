"""Eager steps must not make the host wait, and must be fit for capture in a CUDA graph."""

import contextlib
import warnings

import pytest
import torch

from tests.gpu.scenario import (
    get_local_rows,
    mark_triton_in_ci,
    require_nccl,
    run_in_one_process,
    run_on_ranks,
)
from tests.gpu.test_layer_scenarios import (
    check_buffers,
    create_batch,
    create_layers,
    parametrize_momentum,
)
from tests.support.oracle import assert_close, to_float64_leaf


@contextlib.contextmanager
def forbid_host_waits(device):
    warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="synchroniz"):  # The debug mode must be active.
            torch.ones(1, device=device).item()
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def run_step(layer, x, grad, mask=None):
    x = x.detach().requires_grad_()
    y = layer(x, mask)
    return y.detach(), *torch.autograd.grad(y, [x, *layer.parameters()], grad)


def check_step(results, reference_model, x, grad, local_rows):
    x64 = to_float64_leaf(x)
    expected = reference_model(x64)
    expected.backward(grad.double())
    assert_close(results[0], expected[local_rows])
    assert_close(results[1], x64.grad[local_rows])


@run_on_ranks
@mark_triton_in_ci
@parametrize_momentum
def test_the_host_never_waits(device, momentum):
    require_nccl()
    layer, reference_model = create_layers(device, momentum)
    for step_index in range(24):  # Twelve steps have every case, and a copy of the error counts.
        rows, local_rows = get_local_rows(step_index)
        x, grad = create_batch(rows, step_index)
        local_tensors = [each[local_rows].to(device) for each in (x, grad)]
        mask = (
            torch.ones_like(local_tensors[0][:, 0], dtype=torch.bool)
            if step_index % 4 == 3
            else None
        )
        # The first call waits for the self-test.
        with forbid_host_waits(device) if step_index >= 12 else contextlib.nullcontext():
            results = run_step(layer, *local_tensors, mask)
        check_step(results, reference_model, x, grad, local_rows)
    return check_buffers(layer, reference_model)


def capture_step(run):
    """Calls `run` once, captures it in a CUDA graph, and returns a function that replays that."""
    torch.cuda.memory.caching_allocator_enable(True)  # CUDA graphs need it.
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        run()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        results = run()

    def replay():
        graph.replay()
        return results

    return replay


def check_replay(device, momentum):
    layer, reference_model = create_layers(device, momentum)
    rows, local_rows = get_local_rows(0)
    static = [tensor[local_rows].to(device) for tensor in create_batch(rows, 0)]
    replay = capture_step(lambda: run_step(layer, *static))
    reference_model(create_batch(rows, 0)[0].double())
    for seed in (1, 2):
        tensors = create_batch(rows, seed)
        for static_tensor, tensor in zip(static, tensors, strict=True):
            static_tensor.copy_(tensor[local_rows])
        check_step(replay(), reference_model, *tensors, local_rows)
    return check_buffers(layer, reference_model)


@run_on_ranks
@mark_triton_in_ci
@parametrize_momentum
def test_a_captured_step(device, momentum):
    require_nccl()
    return check_replay(device, momentum)


@run_in_one_process
def test_a_captured_step_without_peers(device):
    check_replay(device, 0.1)
