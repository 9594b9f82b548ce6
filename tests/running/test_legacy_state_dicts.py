"""Checkpoints with the keys of release 0.1.0, through loaders that look keys up themselves.

That release wrote `stored/distributed-0.1.0` as `dcp.save({"model": policy(), "step": 7})`.
"""

from collections import OrderedDict

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)

from syncnorm import RunningNorm
from syncnorm.integrations.checkpoint import UpgradingPlanner
from tests.running.checks import STORED, assert_summarizes

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

OLD = STORED / "distributed-0.1.0"
ROWS = [[1, 10], [2, 30], [6, 20], [7, 60]]  # and one row that was skipped


def create_policy(**options):
    return nn.Sequential(RunningNorm(2, **options), nn.Linear(2, 1))


def assert_is_restored(model):
    assert_summarizes(model[0].moments, ROWS)
    assert model[0].moments.skipped == 1 and model[1].bias == 2


@pytest.fixture
def old_state(tmp_path):
    dcp_to_torch_save(OLD, tmp_path / "plain.pt")
    return torch.load(tmp_path / "plain.pt")["model"]


def test_planner_reads_old_keys_and_new_ones(tmp_path):
    state = {"model": create_policy(sync=False), "step": 0}
    state["model"](torch.ones(3, 2))  # with unsent samples, the state dict is not the buffers
    dcp.load(state, checkpoint_id=OLD, planner=UpgradingPlanner())
    assert_is_restored(state["model"])
    assert state["step"] == 7 and state["model"][0].moments.unsent == 0

    dcp.save(state, checkpoint_id=tmp_path)
    dcp.load(
        {"model": (model := create_policy())}, checkpoint_id=tmp_path, planner=UpgradingPlanner()
    )
    assert_is_restored(model)

    model = create_policy(per_feature=True)
    dcp.load({"model": model}, checkpoint_id=OLD, planner=UpgradingPlanner())
    assert model[0].moments.count.tolist() == [4, 4]


@pytest.mark.slow
def test_planner_on_a_sharded_model(ranks):
    def run_on_rank(rank):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        model = fully_shard(create_policy(), mesh=init_device_mesh("cpu", (2,)))
        state = get_model_state_dict(model)
        dcp.load({"model": state}, checkpoint_id=OLD, planner=UpgradingPlanner())
        set_model_state_dict(model, state)
        model[0].moments.update([[rank, rank]])
        assert_summarizes(model[0].moments, [*ROWS, [0, 0], [1, 1]])
        assert model[1].bias.full_tensor() == 2

    ranks.run(2, run_on_rank)


def test_planner_can_be_reused():
    planner, models = UpgradingPlanner(), [create_policy(), create_policy()]
    for model in models:
        dcp.load({"model": model.state_dict()}, checkpoint_id=OLD, planner=planner)
        assert_is_restored(model)
        model[0].moments.reset_parameters()
    assert models[0][0].moments.count == 0  # the second load did not write to the first model


def test_default_planner_reports_missing_keys():
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        dcp.load({"model": create_policy()}, checkpoint_id=OLD)


@pytest.mark.parametrize("strict", [True, False])
def test_old_keys_that_are_laid_over_a_state_dict_win(old_state, strict):
    first, second = create_policy(), create_policy()
    first.load_state_dict({**first.state_dict(), **old_state}, strict)
    options = StateDictOptions(full_state_dict=True, strict=strict)
    set_model_state_dict(second, old_state, options=options)
    assert_is_restored(first)
    assert_is_restored(second)


def test_single_legacy_key_beside_current_ones_is_unexpected():
    model = create_policy()
    with pytest.raises(RuntimeError, match=r"Unexpected key.*0\.moments\.count"):
        model.load_state_dict({**model.state_dict(), "0.moments.count": torch.tensor(3)})


def test_state_dict_is_pytorchs_own():
    assert type(create_policy().state_dict()) is OrderedDict
    assert not hasattr(nn.Module.state_dict, "__wrapped__")
    assert not hasattr(dcp.DefaultLoadPlanner.create_local_plan, "__wrapped__")
