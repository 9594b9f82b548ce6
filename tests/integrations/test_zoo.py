import copy

import pytest
import timm
import torch
from timm.utils import freeze, unfreeze
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import syncnorm
from tests.integrations import zoo
from tests.support.oracle import create_random_tensor


@pytest.mark.parametrize(
    "name", ["timm mobilenetv3", "lraspp (segmentation)", "ssdlite (detection)"]
)
def test_architecture(ranks, name):
    zoo.check_architecture(ranks, name)


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet"])
def test_timm_freezes_and_unfreezes_a_converted_model(name, fuse):
    torch.manual_seed(0)
    x, model = create_random_tensor(4, 3, 32, 32, dtype=torch.float32), timm.create_model(name)
    model(x)
    expected = model.eval()(x)
    freeze(syncnorm.convert(model, fuse=fuse))
    assert not any(isinstance(module, syncnorm.SyncBatchNorm) for module in model.modules())
    torch.testing.assert_close(model.train()(x), expected)
    unfreeze(model)
    torch.testing.assert_close(syncnorm.convert(model, fuse=fuse).eval()(x), expected)
    torch.testing.assert_close(syncnorm.revert(model)(x), expected)


EDITS = {
    "replaced": lambda model: model.__setitem__(0, nn.BatchNorm1d(3).double()),
    "wrapped": lambda model: model.__setitem__(0, checkpoint_wrapper(model[0])),
    "copied": lambda model: model.__setitem__(0, copy.deepcopy(model[0])),
    "moved": lambda model: model.insert(0, nn.Identity()),
    "removed": lambda model: model.__setitem__(0, nn.Identity()),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_fused_activation_runs_once_whatever_a_tool_does_to_its_norm(edit):
    plain = nn.Sequential(nn.BatchNorm1d(3), nn.SiLU()).double()
    fused = copy.deepcopy(syncnorm.convert(copy.deepcopy(plain), fuse=True))
    for model in (plain, fused):
        EDITS[edit](model)
    x = create_random_tensor(5, 3)
    torch.testing.assert_close(fused(x), plain(x))
    torch.testing.assert_close(syncnorm.revert(fused)(x), plain(x))
