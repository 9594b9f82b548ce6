"""The files of a release that are no pickles: state dicts, distributed checkpoints and JSON.

`write_fixtures.py` says how to run this. The inputs are fixed, so the tests know what each file
must hold.
"""

import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import syncnorm
from syncnorm.integrations import trl

STORED = Path(__file__).parent / "stored"
X = torch.arange(36, dtype=torch.float64).sin().view(6, 3, 2) * 2 + 1
ROWS = X.transpose(1, 2).reshape(-1, 3)
ROWS_WITH_NAN = torch.cat([ROWS, torch.tensor([[torch.nan, 5, 7]])])
ACCELERATOR = SimpleNamespace(use_distributed=False, num_processes=1, is_main_process=True)


def create_layers(release):
    """Each kind of module that has a state dict in `release`, with an input for it."""
    layers = {
        "converted": (syncnorm.convert(nn.BatchNorm1d(3)), X),
        "built": (syncnorm.SyncBatchNorm(3, momentum=None, activation="relu"), X),
        "observations": (syncnorm.RunningNorm(3), ROWS_WITH_NAN),
        "rewards": (syncnorm.RunningNorm(sync=False), ROWS[:, 0]),
    }
    if release != "0.1.0":
        layers |= {
            "renorm": (syncnorm.SyncBatchRenorm(3), X),
            "ghost": (syncnorm.SyncBatchNorm(3, ghost_batch=2), X),
            "group": (syncnorm.SyncGroupNorm(1, 3), X),
            "instance": (syncnorm.SyncInstanceNorm(3, affine=True, track_running_stats=True), X),
            "columns": (syncnorm.RunningNorm(3, per_feature=True), ROWS_WITH_NAN),
            "channels": (syncnorm.RunningNorm(3, feature_dim=1), X),
        }
    return layers


def create_model(release):
    return nn.ModuleDict(
        {name: layer for name, (layer, _) in create_layers(release).items()}
    ).double()


def compute_outputs(model, release):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*left out 1 sample")
        return {name: model[name](x).detach() for name, (_, x) in create_layers(release).items()}


def get_moments(model):
    """The `RunningMoments` of each `RunningNorm`, by the norm's name."""
    return {name: each.moments for name, each in model.items() if hasattr(each, "moments")}


def write_files(release):
    directory = STORED / release / "files"
    directory.mkdir()
    torch.manual_seed(0)
    model = create_model(release)
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    compute_outputs(model, release)
    torch.save(model.state_dict(), directory / "state.pt")
    safetensors.torch.save_file(model.state_dict(), directory / "state.safetensors")
    dcp.save({"model": model}, checkpoint_id=directory / "distributed")
    for name, moments in get_moments(model).items():
        moments.save_json(directory / f"{name}.json")
    rewards = trl.RunningMoments(ACCELERATOR)
    rewards.update(ROWS)
    rewards.save_to_json(directory / "trl.json")
    syncnorm.sync_moments(model)
    torch.save(compute_outputs(model.eval(), release), directory / "outputs.pt")


if __name__ == "__main__":
    write_files(sys.argv[1])
