"""The walker of nested batches, and the deep copy."""

from collections import UserDict, deque, namedtuple
from dataclasses import dataclass

import torch
from torch import nn

from syncnorm.ops.containers import deep_copy, flatten, iterate_leaves, map_leaves

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Sample:
    image: object


def create_nested_batch(a, b, c, d):
    return {"pair": Pair(a, [b]), "sample": Sample(c), "other": UserDict(queue=deque([d]))}


def test_leaves_are_named_and_rebuilt_in_one_order():
    batch = create_nested_batch(1, 2, 3, 4)
    assert dict(iterate_leaves(batch, "x")) == {
        "x['pair'][0]": 1,
        "x['pair'][1][0]": 2,
        "x['sample'].image": 3,
        "x['other']['queue'][0]": 4,
    }
    leaves, rebuild = flatten(batch)
    assert rebuild([-create_leaf for create_leaf in leaves]) == create_nested_batch(-1, -2, -3, -4)
    assert map_leaves(str, batch) == create_nested_batch(*"1234") and batch == create_nested_batch(
        1, 2, 3, 4
    )
    assert flatten(batch, lambda node: isinstance(node, Pair))[0] == [Pair(1, [2]), 3, 4]


def test_rebuilding_keeps_the_graph_of_any_mapping():
    x = torch.ones(2, requires_grad=True)
    map_leaves(torch.sum, UserDict(y=2 * x))["y"].backward()
    assert x.grad.tolist() == [2, 2]


def test_a_deep_copy_keeps_views_unless_it_is_compact():
    model = nn.Linear(2, 2)
    model.table = torch.zeros(100)
    model.view, model.feature = model.table[:2], model(torch.ones(2))
    copied = deep_copy(model)
    copied.table += 1
    assert copied.view.tolist() == [1, 1] and not model.table.any()
    assert torch.equal(copied.feature, model.feature) and not copied.feature.requires_grad
    assert deep_copy(model.view, compact=True).untyped_storage().nbytes() == 8
