"""State dicts, distributed checkpoints and JSON files of earlier releases still load whole."""

import json

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

from syncnorm import RunningMoments
from syncnorm.integrations import trl
from syncnorm.integrations.checkpoint import UpgradingPlanner
from tests.release import files

pytestmark = [
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
    pytest.mark.parametrize("release", sorted(path.name for path in files.STORED.iterdir())),
]
LOADERS = {
    "torch": lambda model, directory: model.load_state_dict(torch.load(directory / "state.pt")),
    "safetensors": lambda model, directory: safetensors.torch.load_model(
        model, directory / "state.safetensors"
    ),
    "distributed": lambda model, directory: dcp.load(
        {"model": model}, checkpoint_id=directory / "distributed"
    ),
    "distributed with our planner": lambda model, directory: dcp.load(
        {"model": model}, checkpoint_id=directory / "distributed", planner=UpgradingPlanner()
    ),
}


@pytest.mark.parametrize("loader", LOADERS)
def test_a_checkpoint_restores_every_layer(release, loader):
    directory, model = files.STORED / release / "files", files.create_model(release)
    if (release, loader) == ("0.1.0", "distributed"):  # its moments need `UpgradingPlanner`
        with pytest.raises(dcp.CheckpointException, match=r"Missing key.*running_mean"):
            LOADERS[loader](model, directory)
        return
    LOADERS[loader](model, directory)
    actual, expected = (
        files.compute_outputs(model.eval(), release),
        torch.load(directory / "outputs.pt"),
    )
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-10, equal_nan=True)
    for name, moments in files.get_moments(model).items():
        assert moments.to_dict() == json.loads((directory / f"{name}.json").read_text())


def test_json_files_are_read_and_written_as_they_were(release, tmp_path):
    directory = files.STORED / release / "files"
    for name in files.get_moments(files.create_model(release)):
        RunningMoments.load_json(directory / f"{name}.json").save_json(tmp_path / "again.json")
        assert (tmp_path / "again.json").read_text() == (directory / f"{name}.json").read_text()


def test_the_file_of_trl(release):
    file = files.STORED / release / "files" / "trl.json"
    rewards = trl.RunningMoments.load_from_json(files.ACCELERATOR, file)
    expected = files.ROWS.numel(), files.ROWS.mean().item(), files.ROWS.std().item()
    assert (rewards.count, rewards.mean, rewards.std) == pytest.approx(expected, rel=1e-12)
