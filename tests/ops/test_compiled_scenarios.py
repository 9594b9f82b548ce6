"""Compiled code under random combinations of norm, mask, checkpoint, shapes and ranks.

`SCENARIOS=300 pytest -m slow` draws more of them.
"""

import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import syncnorm
from tests import emulator
from tests.support.compiled import Scenario

FIRST, COUNT = int(os.environ.get("SEED") or 100), int(os.environ.get("SCENARIOS", 20))
ATEN = {"SYNCNORM_KERNELS": "aten"}
PRE_ACTIVATION = [("batch", "batch", None, False)] * 2
KNOWN = {
    "an empty rank recomputes in another order": Scenario(
        0, PRE_ACTIVATION, 0, [(0, 6)], None, "inside", None, (True, True), False
    ),
    "dynamic shapes meet an eager rank": Scenario(
        0,
        [("batch", "whiten", "silu", True)],
        0,
        [(2, 4)],
        None,
        "inside",
        True,
        (True, False),
        False,
    ),
    "two forwards before one backward": Scenario(
        0,
        [("ghost", "average", None, True)],
        0,
        [(2, 4)] * 2,
        None,
        "inside",
        None,
        (True, True),
        True,
    ),
}


def create_seed_parameters(count, first=FIRST):
    return [pytest.param(seed, marks=pytest.mark.slow) for seed in range(first, first + count)]


def get_scenario(case):
    return KNOWN[case] if case in KNOWN else Scenario.draw(case)


def check_on_the_cpu(ranks, case, backend):
    scenario = get_scenario(case)
    print(scenario)
    scenario.verify(ranks.run(2, lambda rank: scenario.run(rank, backend=backend), timeout=380))


def check_on_gpus(device_ranks, case, backend):
    scenario, env = get_scenario(case), {"SYNCNORM_KERNELS": "aten"}
    print(scenario)
    scenario.verify(
        device_ranks.run(2, lambda *placement: scenario.run(*placement, backend), env=env)
    )


@pytest.mark.parametrize("case", [*list(KNOWN)[1:], *create_seed_parameters(COUNT)])
def test_on_the_cpu(ranks, case):
    check_on_the_cpu(ranks, case, "aot_eager")


@pytest.mark.parametrize("case", [*list(KNOWN)[:2], *create_seed_parameters(COUNT)])
def test_on_emulated_gpus(device_ranks, case):
    check_on_gpus(device_ranks, case, "aot_eager")


@pytest.mark.parametrize("case", create_seed_parameters(COUNT // 10))
def test_on_the_cpu_through_inductor(ranks, case):
    check_on_the_cpu(ranks, case, "inductor")


@pytest.mark.slow
@pytest.mark.parametrize("case", [next(iter(KNOWN)), *create_seed_parameters(COUNT // 10)])
def test_on_emulated_gpus_through_inductor(device_ranks, case):
    check_on_gpus(device_ranks, case, "inductor")


def create_model_and_input(device):
    torch.compiler.reset()
    model = syncnorm.convert(torch.nn.Sequential(torch.nn.BatchNorm1d(3))).to(device)
    return model, torch.randn(4, 3).to(device).requires_grad_()


def test_ranks_that_all_stop_compiling_continue(device_ranks):
    def run_rank(rank, device):
        model, x = create_model_and_input(device)
        torch.compile(model, backend="eager")(x)
        DistributedDataParallel(model)(x).sum().backward()
        checkpoint(lambda x: model(model(x)), x, use_reentrant=True).sum().backward()
        return int(model[0].num_batches_tracked)

    assert device_ranks.run(2, run_rank, env=ATEN) == [4, 4]


@pytest.mark.parametrize("was_compiled", [True, False])
def test_eager_rank_under_ddp_raises_before_any_collective(device_ranks, was_compiled):
    """Rank 1 is past its recompile limit, or has never compiled."""

    def run_rank(rank, device):
        model, x = create_model_and_input(device)
        run_checkpointed, context = DistributedDataParallel(model), model[0]._sync_context
        if was_compiled:
            torch.compile(model, backend="eager")(x)
        else:
            model(x)
        if rank == 0:
            transport = context.get_group_transport(device)
            transport.exclude_from_comparison(context.get_collective_key("forward", "width 3"))
            model.forward = lambda x: x  # replaces the graph, whose collective would block
        with (
            mock.patch.dict(os.environ, SYNCNORM_TIMEOUT="5"),
            warnings.catch_warnings(action="ignore"),
            emulator.count_calls() as counts,
            pytest.raises(syncnorm.SyncNormError) as raised,
        ):
            run_checkpointed(x)
        assert counts.collectives == 0
        assert rank == 0 or raised.match(r"eagerly under DDP.*recompile_limit")
        dist.barrier(device_ids=[device.index])
        return int(model[0].num_batches_tracked)

    assert device_ranks.run(2, run_rank, env=ATEN) == [1, 1]


def test_eager_rank_raises_before_repeating_a_collective_in_a_checkpoint(device_ranks):
    """A compiled rank has saved the statistics of both calls, so it would not join."""

    def run_rank(rank, device):
        model, x = create_model_and_input(device)
        torch.compile(model, backend="eager")(x)
        y = checkpoint(lambda x: model(model(x)), x, use_reentrant=True)
        if rank == 1:
            with (
                mock.patch.dict(os.environ, SYNCNORM_TIMEOUT="2"),
                warnings.catch_warnings(action="ignore"),
                pytest.raises(syncnorm.SyncNormError, match="use_reentrant=False"),
            ):
                y.sum().backward()
        dist.barrier(device_ids=[device.index])

    device_ranks.run(2, run_rank, env=ATEN)
