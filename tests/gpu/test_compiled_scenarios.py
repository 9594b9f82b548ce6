"""Compiled steps, against float64 on the joined data."""

import copy
import math
import os
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import syncnorm
from tests.gpu.scenario import (
    get_local_rows,
    get_rank_and_size,
    require_nccl,
    run_in_one_process,
    run_on_ranks,
)
from tests.gpu.test_graph_scenarios import check_step, run_step
from tests.gpu.test_layer_scenarios import (
    check_buffers,
    check_split,
    create_batch,
    create_layers,
    create_split,
)
from tests.gpu.test_model_scenarios import check_training, create_models
from tests.support.oracle import assert_close, create_random_tensor, to_float64_leaf


def mark_slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


def compile_module(module, mode=None, **options):
    """Compiles with Inductor, or runs the graph as it was traced where `conftest.py` says so."""
    if os.environ.get("SCENARIO_WITHOUT_INDUCTOR"):
        return torch.compile(module, fullgraph=True, backend="aot_eager", **options)
    torch.cuda.memory.caching_allocator_enable(True)  # CUDA graphs need it.
    # Inductor sets up its pool of memory by capturing a graph with nothing in it.
    warnings.filterwarnings("ignore", "The CUDA Graph is empty")
    return torch.compile(module, fullgraph=True, mode=mode, **options)


def check_compiled_model(device, mode):
    model, reference_model = create_models(device, fuse=True)
    forward = compile_module(model, mode=mode)
    for each in model.parameters():  # a CUDA graph's own results do not outlive its next run
        each.grad = torch.zeros_like(each)
    return check_training(device, forward, model, reference_model, [get_local_rows(0)] * 4)


@run_on_ranks
@pytest.mark.parametrize("mode", [None, mark_slow("reduce-overhead")])
def test_a_compiled_model(device, mode):
    if mode:
        require_nccl()
    return check_compiled_model(device, mode)


@run_in_one_process
def test_a_compiled_model_without_peers(device):
    check_compiled_model(device, "reduce-overhead")


@run_on_ranks
@pytest.mark.parametrize(
    "case", ["empty first rank", "masks", *map(mark_slow, ["detached", "neighbor"])]
)
def test_a_compiled_rank_meets_eager_ones(device, case):
    statistics_mode = case if case in ("detached", "neighbor") else "pooled"
    split = create_split((0 if "empty" in case else 2, 3), options={"statistics": statistics_mode})
    if case == "masks":
        split.masks = [x[:, 0] > peer - 0.5 for peer, x in enumerate(split.inputs)]
    first = get_rank_and_size()[0] == 0
    check_split(device, split, wrap=lambda layer: compile_module(layer) if first else layer)


@run_on_ranks
@pytest.mark.parametrize("where", ["inside", "outside", mark_slow("outside, reentrant")])
def test_compiled_with_checkpointing(device, where):
    model, reference_model = create_models(device)
    inner = model if where == "inside" else compile_module(model)

    def forward(x):
        return checkpoint(inner, x, use_reentrant="reentrant" in where)

    outer = compile_module(forward) if where == "inside" else forward
    return check_training(device, outer, model, reference_model, [get_local_rows(0)] * 2)


@run_on_ranks
def test_blocks_share_a_graph_whose_shapes_vary(device):
    reference_model = nn.Sequential(
        *(nn.Sequential(nn.BatchNorm2d(3), nn.Tanh()) for _ in range(3))
    ).double()
    model = syncnorm.convert(copy.deepcopy(reference_model)).to(device)
    blocks = nn.Sequential(*(compile_module(block, dynamic=True) for block in model))
    with torch._dynamo.config.patch(recompile_limit=1):
        rank, size = get_rank_and_size()
        shares = [(n * size, slice(n * rank, n * rank + n)) for n in (5, 6, 7)]
        return check_training(device, blocks, model, reference_model, shares)


@run_on_ranks
def test_a_compiled_layer_keeps_its_guards(device):
    require_nccl()
    rank = get_rank_and_size()[0]
    model = syncnorm.convert(nn.ModuleList(nn.BatchNorm1d(3) for _ in "ab")).to(device)
    forwards, x = [compile_module(layer) for layer in model], torch.randn(4, 3).to(device)
    bad = x.clone()
    bad[0, 0] = math.inf if rank == 1 else 0
    with torch.no_grad():
        assert not any(forward(bad)[:, 0].isfinite().any() for forward in forwards)
        with pytest.raises(syncnorm.SyncNormError, match="different layer in an earlier step"):
            for _ in range(20):  # Later calls fetch the error counts from the device.
                assert forwards[rank % 2](x).isnan().all()
    assert not any(layer.running_mean.any() or layer.num_batches_tracked for layer in model)
    assert [layer.skipped_updates for layer in model] == [1, 1]


@run_on_ranks
@pytest.mark.slow
def test_a_compiled_layer_repeats_accumulates_and_stays_local(device):
    (rank, size), (layer, reference_model) = get_rank_and_size(), create_layers(device, 0.1)
    forward = compile_module(layer)
    loader = [create_batch(2, 10 * number + rank)[0].to(device) for number in range(1 + (rank > 0))]
    for number, x in enumerate(syncnorm.even_batches(loader, repeat=True)):
        results = run_step(forward, x, create_batch(2, 10 * number + rank)[1].to(device))
        parts = [create_batch(2, 10 * number + peer) for peer in range(number, size)]
        own = 2 * (rank - number)
        if own < 0:
            others = torch.cat([part[0] for part in parts]).double()
            reference_model(others)
            scale = (
                reference_model.weight
                / (others.var((0, 2, 3), correction=0) + reference_model.eps).sqrt()
            )
            assert_close(results[1], create_batch(2, 10 * number + rank)[1] * scale[:, None, None])
        else:
            check_step(
                results,
                reference_model,
                *map(torch.cat, zip(*parts, strict=True)),
                slice(own, own + 2),
            )
    with torch.no_grad():
        with syncnorm.local(layer):
            assert_close(
                forward(loader[0]), copy.deepcopy(reference_model)(loader[0].cpu().double())
            )
        with syncnorm.accumulating(layer):
            forward(loader[0])
            forward(loader[0])
        reference_model(torch.cat([create_batch(2, peer)[0] for peer in range(size)] * 2).double())
    return check_buffers(layer, reference_model)


@run_on_ranks
def test_compiled_group_norm(device):
    rank, size = get_rank_and_size()
    x, grad = create_random_tensor(2, 2, 4, 3 * size)
    x64, local_rows = to_float64_leaf(x), (..., slice(3 * rank, 3 * rank + 3))
    expected, own = F.group_norm(x64, 2), x[local_rows].to(device).requires_grad_()
    expected.backward(grad)
    y = compile_module(syncnorm.SyncGroupNorm(2, 4, device=device, dtype=x.dtype))(own)
    y.backward(grad[local_rows].to(device))
    assert_close(y, expected[local_rows])
    assert_close(own.grad, x64.grad[local_rows])
