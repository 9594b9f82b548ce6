"""The zoo's models as users build them: in float32, and with their dropout."""

import pytest
import torch
from torch import nn

import syncnorm
from tests.integrations.zoo import ZOO
from tests.support.oracle import create_random_tensor

QUICK = "timm mobilenetv3"


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == QUICK else pytest.mark.slow) for name in ZOO]
)
def test_converted_model_passes_and_one_layer_left_out_is_found(name):
    build, shape = ZOO[name]
    torch.manual_seed(0)
    model, x = syncnorm.convert(build()), create_random_tensor(4, *shape).float()
    assert syncnorm.check(model) == []
    assert (result := syncnorm.verify(model, x)), result
    if name == QUICK:
        path, last = [(p, m) for p, m in model.named_modules() if isinstance(m, nn.BatchNorm2d)][-1]
        syncnorm.revert(last)
        assert syncnorm.verify(model, x).module == path
