"""Diagnostics on functions whose globals are still the proxies of `lazy import`."""

import sys

import pytest
from torch import nn

from syncnorm import check, convert, summary, verify
from tests.support.oracle import create_random_tensor

pytestmark = pytest.mark.skipif(sys.version_info < (3, 15), reason="`lazy import` needs 3.15")

SOURCE = """
lazy import missing_optional_package
lazy import torch.distributed as dist
lazy from syncnorm import functional
lazy from torch.distributed import get_world_size

def compute_global_mean(model, x):
    if x is None:
        missing_optional_package.log()
    return functional.mean(model(x).exp())

def compute_scaled_sum(model, x):
    return model(x).exp().sum() * (get_world_size() if dist.is_initialized() else 1)

def compute_local_mean(model, x):
    return model(x).exp().mean()
"""


@pytest.mark.parametrize(
    ("function_name", "verdict"),
    [
        ("compute_global_mean", "PASSED"),
        ("compute_scaled_sum", "PASSED"),
        ("compute_local_mean", "FAILED"),
    ],
)
def test_verify_resolves_lazy_imports(function_name, verdict):
    exec(SOURCE, namespace := {"__name__": "lazy_module"})
    model = convert(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))).double()
    result = verify(model, create_random_tensor(8, 3), loss=namespace[function_name])
    assert str(result).startswith(verdict), result


def test_lazily_imported_functional_is_recognized():
    source = """
lazy from syncnorm import functional
def forward(self, x):
    return x - functional.mean(x, 0)
"""
    exec(source, namespace := {"__name__": "lazy_module"})
    module = type("Centering", (nn.Module,), {"forward": namespace["forward"]})()
    assert check(module) == []
    assert summary(module)[0].rule == "syncnorm.functional"
