"""Each test shows why a workaround exists. When one fails, the workaround that it names can go."""

import copy
import inspect
import pickle
import sys

import pytest
import torch
from timm import layers
from torch import nn
from torch.distributed import distributed_c10d


def test_deep_copiers_wrappers_still_forward_deepcopy():
    class Inner(nn.Identity):
        def __deepcopy__(self, memo):
            return Inner()

    assert type(copy.deepcopy(torch.compile(Inner(), backend="eager"))) is Inner


def test_senders_torch_distributed_still_uses_the_plain_pickler():
    assert distributed_c10d._pickler is pickle.Pickler


def test_hide_from_fx_the_tracer_still_goes_by_the_name_of_the_python_module():
    class Own(nn.BatchNorm1d):
        pass

    layer, tracer = Own(1), torch.fx.Tracer()
    assert not tracer.is_leaf_module(layer, "")
    layer.__module__ = nn.BatchNorm1d.__module__
    assert tracer.is_leaf_module(layer, "")


def test_recompile_graph_a_graph_still_writes_its_forward_into_its_class():
    graph = torch.fx.symbolic_trace(nn.ReLU())
    graph.__class__ = subclass = type("Subclass", (type(graph),), {})
    graph.recompile()
    assert "forward" in vars(subclass)


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
def test_is_direct_traced_call_dynamo_still_cannot_trace_frame_inspection():
    def look(x):
        return x + len(inspect.currentframe().f_back.f_code.co_name)

    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(look, backend="eager", fullgraph=True)(torch.ones(1))


def test_stands_in_for_torch_pytorchs_class_still_takes_no_virtual_subclasses():
    assert type(nn.SyncBatchNorm) is type


def test_replacing_function_timm_still_binds_its_converter_on_import(monkeypatch):
    original = layers.convert_sync_batchnorm
    monkeypatch.setattr(sys.modules[original.__module__], "convert_sync_batchnorm", None)
    assert layers.convert_sync_batchnorm is original
