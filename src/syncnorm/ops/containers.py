"""Traverse, rebuild and copy nested containers.

The containers are tuples, lists, mappings, dataclasses, and the classes that are registered as
nodes of PyTorch's pytrees. Anything else is a leaf, and so is a `PackedSequence`.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from enum import Enum
from numbers import Number
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from syncnorm.torch_internals.tensors import flatten_pytree_node

type IsLeaf = Callable[[Any], bool] | None  # selects containers that are not traversed
type Rebuild = Callable[[list[Any]], Any]

PLAIN_VALUES = (str, bytes, Number, np.generic, PathLike, Enum, type(None))


def iterate_leaves(batch: Any, name: str = "", is_leaf: IsLeaf = None) -> Iterator[tuple[str, Any]]:
    """Each leaf with the expression that reaches it, such as `output['logits'][0]`."""
    if (container := open_container(batch, is_leaf)) is None:
        yield name, batch
        return
    for key, item in zip(container.keys, container.items, strict=True):
        yield from iterate_leaves(item, name + key, is_leaf)


def map_leaves(function: Callable[[Any], Any], batch: Any, is_leaf: IsLeaf = None) -> Any:
    """New containers of the same classes, which hold `function(leaf)` in place of each leaf."""
    if (container := open_container(batch, is_leaf)) is None:
        return function(batch)
    return container.rebuild([map_leaves(function, item, is_leaf) for item in container.items])


def flatten(batch: Any, is_leaf: IsLeaf = None) -> tuple[list[Any], Rebuild]:
    """The leaves, and a function that puts a list of new leaves into the same structure."""

    def rebuild(leaves: list[Any]) -> Any:
        remaining = iter(leaves)
        return map_leaves(lambda _: next(remaining), batch, is_leaf)

    return [leaf for _, leaf in iterate_leaves(batch, "", is_leaf)], rebuild


def deep_copy[T](value: T, memo: dict[int, Any] | None = None, *, compact: bool = False) -> T:
    """`copy.deepcopy`, which also takes tensors that have a graph, and detaches their copies.

    A copy of a view normally includes the whole storage, which may be a data set. With `compact`,
    each copy holds only its own elements, and shares memory with no other.
    """
    with _TensorCloningMode(compact):
        return copy.deepcopy(value, memo)


class _TensorCloningMode(TorchFunctionMode):
    def __init__(self, compact: bool) -> None:
        super().__init__()
        self._compact = compact

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.__deepcopy__ or (args[0].is_leaf and not self._compact):
            return func(*args, **(kwargs or {}))
        tensor, memo = args
        clone = tensor.detach().clone().requires_grad_(self._compact and tensor.requires_grad)
        if type(tensor) is Tensor:  # a subclass passes its attributes on by itself
            vars(clone).update(deep_copy(vars(tensor), memo, compact=self._compact))
        return clone


class Container(NamedTuple):
    keys: list[str]  # how Python code reaches each item: "[0]", "['labels']" or ".logits"
    items: list[Any]
    rebuild: Rebuild


def open_container(node: Any, is_leaf: IsLeaf = None) -> Container | None:
    """The direct children of `node`, or None for a leaf."""
    if isinstance(node, Tensor | PackedSequence) or (is_leaf is not None and is_leaf(node)):
        return None
    if isinstance(node, Mapping):
        keys = [f"[{key!r}]" for key in node]
        return Container(keys, list(node.values()), lambda items: _rebuild_mapping(node, items))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        names = [field.name for field in dataclasses.fields(node) if hasattr(node, field.name)]
        keys, items = [f".{name}" for name in names], [getattr(node, name) for name in names]
        return Container(keys, items, lambda items: _rebuild_dataclass(node, names, items))
    if isinstance(node, list | tuple):
        items, rebuild = list(node), getattr(type(node), "_make", type(node))
    elif (registered := flatten_pytree_node(node)) is not None:
        items, rebuild = registered
    else:
        return None
    return Container([f"[{index}]" for index in range(len(items))], items, rebuild)


def _rebuild_mapping(node: Mapping[Any, Any], items: list[Any]) -> Any:
    contents = dict(zip(node, items, strict=True))
    if not isinstance(node, MutableMapping):
        kind: Any = type(node)
        return kind(contents)
    # A shallow copy is safe only for dicts: another mapping may share its store with the copy.
    # The memo keeps `deepcopy` from copying the values, which are about to be replaced.
    memo = {id(value): value for value in node.values()}
    rebuilt = copy.copy(node) if isinstance(node, dict) else deep_copy(node, memo)
    for key, item in contents.items():
        rebuilt[key] = item
    return rebuilt


def _rebuild_dataclass(node: Any, names: list[str], items: list[Any]) -> Any:
    rebuilt = copy.copy(node)
    for name, item in zip(names, items, strict=True):
        object.__setattr__(rebuilt, name, item)  # the dataclass may be frozen
    return rebuilt
