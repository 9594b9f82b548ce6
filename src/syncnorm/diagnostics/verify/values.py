"""The tensors that `verify` handles: split the input, find those in any object, and compare."""

import copy
import math
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum
from types import ModuleType
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.rnn import PackedSequence, unpack_sequence

from syncnorm.ops.batches import Batch
from syncnorm.ops.containers import iterate_leaves, map_leaves
from syncnorm.ops.sample_lists import History, get_length, is_graph_batch

type Split = tuple[int, ...]  # the number of samples on each rank

_OPAQUE_TYPES = (str, bytes, Enum, type(None), torch.dtype, torch.device, nn.Module)
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


class InputBatch(Batch):
    """A batch with at least two different samples, from which each rank gets a copied slice."""

    def __init__(self, value: Any, dim: int = 0, history: History | None = None) -> None:
        # A tokenizer's output is a mapping, but not a dict.
        super().__init__(dict(value) if isinstance(value, Mapping) else value, dim, history)
        kind = type(value).__name__
        if isinstance(value, Iterable) and not isinstance(value, Sequence) and "" in self.constants:
            raise ValueError(f"verify takes one batch, not a {kind}. Pass `next(iter(loader))`.")
        if self.sample_count < 2:
            raise ValueError(
                f"verify needs a batch of at least 2 samples along dimension {dim}, but found "
                f"{self.sample_count} in this {kind}. For another layout, pass `torch.arange(n)` "
                "as the batch, and select the samples in `forward=` or `loss=`."
            )
        if all(
            isinstance(x, Tensor) and x.layout == torch.strided and (x == x.narrow(dim, 0, 1)).all()
            for x in self.fields.values()
        ):
            raise ValueError(
                "verify needs samples that differ, but these are all the same, so every part has "
                "the statistics of the whole. Pass real samples, or random ones."
            )

    def choose_splits(self, requested: Sequence[Sequence[int]] | None) -> list[Split]:
        """By default, a third of the samples on the second rank, and then only one."""
        total = self.sample_count
        if requested is None:
            # Strides and pooling rarely allow uneven parts of a sample.
            sizes = [total // 2] if self.dim else [min(max(2, total // 3), total // 2), 1]
            return list(dict.fromkeys((total - size, size) for size in sizes))

        def is_valid(split: Any) -> bool:
            has_counts = isinstance(split, Sequence) and all(isinstance(n, int) for n in split)
            return has_counts and len(split) > 1 and min(split) >= 0 and sum(split) == total

        if not (isinstance(requested, Sequence) and requested and all(map(is_valid, requested))):
            raise ValueError(
                "splits must list the samples on each of 2 or more ranks, adding up to the batch "
                f"of {total}, as in [({total - 1}, 1)]. Got {requested!r}."
            )
        return [tuple(split) for split in requested]

    def truncate(self, sample_count: int) -> Self:
        truncated = copy.copy(self)
        truncated.sample_count = sample_count
        return truncated

    def find_unsplit_classes(self) -> set[str]:
        """The classes of the constants that seem to hold samples."""
        return {
            type(constant).__name__
            for constant in self.constants.values()
            if not isinstance(constant, Tensor)
            for tensor in extract_tensors(constant, "").values()
            if get_length(tensor, self.dim) == self.sample_count
        }

    def copy_samples(self, start: int, stop: int, upcast: bool) -> tuple[Any, list[Tensor]]:
        """A copy of these samples, and the leaf tensors that collect the input's gradient."""
        inputs = []
        fields = {path for path, x in self.fields.items() if isinstance(x, Tensor)}
        paths = (path for path, _ in iterate_leaves(self.slice_samples(start, stop)))

        def copy_leaf(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                dtype = torch.float64 if upcast and leaf.is_floating_point() else leaf.dtype
                return leaf.detach().to(dtype, copy=True)
            if isinstance(leaf, np.ndarray):
                return leaf.astype(np.float64 if upcast and leaf.dtype.kind == "f" else leaf.dtype)
            return copy.copy(leaf).apply(copy_leaf) if is_graph_batch(leaf) else leaf

        def copy_input(leaf: Any) -> Any:
            if next(paths) not in fields or not leaf.requires_grad:
                return copy_leaf(leaf)
            inputs.append(copy_leaf(leaf).requires_grad_())
            return inputs[-1].clone()  # The model may change its input in place.

        return map_leaves(copy_input, self.slice_samples(start, stop)), inputs


def extract_tensors(value: Any, name: str) -> dict[str, Tensor]:
    """Each tensor, array and number in `value` as a dense tensor, with a name like `output[0]`."""
    return {path: x for path, x in iterate_contents(value, name) if isinstance(x, Tensor)}


def extract_attributes(module: nn.Module) -> dict[str, Tensor]:
    """The values of `module` other than parameters and buffers, in helper objects too."""
    tensors = {}
    for name, value in vars(module).items():
        # Integers count only at this level. Deeper ones may be the entries of a large vocabulary.
        if type(value) is int and abs(value) < 2**63:
            tensors[name] = torch.tensor(value, device="cpu")
        elif name not in _MODULE_ATTRIBUTES:
            tensors.update(_iterate_attribute(value, name, depth=2))
    return tensors


def match_names(whole: Iterable[str], ranks: Sequence[Iterable[str]]) -> dict[str, dict[int, str]]:
    """For the name of each tensor of the whole batch, the name of its part on each rank.

    The names are equal, except in a list whose entries the ranks have divided among them.
    """
    matches = {name: {r: name for r, names in enumerate(ranks) if name in names} for name in whole}
    entries = _group_list_entries((None, name) for name in matches)
    parts = _group_list_entries((r, name) for r, names in enumerate(ranks) for name in names)
    for pattern, names in entries.items():
        if len(names) == len(parts[pattern]):
            matches |= {n: dict([part]) for (_, n), part in zip(names, parts[pattern], strict=True)}
    return matches


def find_list_entries(names: Iterable[str], length: int) -> set[str]:
    """Those of `names` that are entries of a list of this length, as `output[2]` may be."""
    lists = _group_list_entries((None, name) for name in names).values()
    return {name for entries in lists if len(entries) == length for _, name in entries}


def _group_list_entries(names: Iterable[tuple[Any, str]]) -> dict[str, list[tuple[Any, str]]]:
    """Group (rank, name) pairs whose names differ in one index, such as `output[1][*].boxes`."""
    groups = defaultdict(list)
    for rank, name in names:
        for index in re.finditer(r"\[\d+\]", name):
            groups[f"{name[: index.start()]}[*]{name[index.end() :]}"].append((rank, name))
    return groups


def find_concatenation_dim(parts: Sequence[Tensor], shape: torch.Size) -> int | None:
    """The dimension along which `parts` add up to `shape`, if there is one."""
    if not parts or any(part.dim() != len(shape) for part in parts):
        return None
    for dim in range(len(shape)):
        others = {each[:dim] + each[dim + 1 :] for each in (shape, *(p.shape for p in parts))}
        if len(others) == 1 and sum(part.shape[dim] for part in parts) == shape[dim]:
            return dim
    return None


def concatenate_parts(parts: Sequence[Tensor], shape: torch.Size) -> Tensor | None:
    dim = find_concatenation_dim(parts, shape)
    return None if dim is None else torch.cat(list(parts), dim)


def compute_difference(first: Tensor | None, second: Tensor | None) -> float:
    """The largest absolute difference. It is infinite if shapes or non-finite values differ."""
    if first is None or second is None or first.shape != second.shape:
        return math.inf
    first, second = upcast_on_host(first), upcast_on_host(second)
    errors = first - second
    if math.isfinite(largest := _compute_max_abs(errors)):
        return largest
    is_equal = (first == second) | (first.isnan() & second.isnan())
    return _compute_max_abs(torch.where(is_equal, 0, errors.abs().nan_to_num(math.inf, math.inf)))


def compute_magnitude(tensor: Tensor) -> float:
    """The largest finite absolute value."""
    if math.isfinite(largest := _compute_max_abs(tensor := upcast_on_host(tensor))):
        return largest
    return _compute_max_abs(tensor.abs().nan_to_num(0, 0))


def upcast_on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().to(torch.complex128 if tensor.is_complex() else torch.float64)


def _compute_max_abs(tensor: Tensor) -> float:
    """The largest absolute value, or NaN. It makes no copy, since a gradient can be gigabytes."""
    if not tensor.numel():
        return 0.0
    low, high = (tensor.abs() if tensor.is_complex() else tensor).aminmax()
    return float(torch.maximum(-low, high).abs())


def iterate_contents(
    value: Any, name: str, parent_ids: frozenset[int] = frozenset()
) -> Iterator[tuple[str, Any]]:
    """Each tensor in `value`, and each object that cannot be opened. `parent_ids` ends cycles."""
    for path, leaf in iterate_leaves(value, name):
        if isinstance(leaf, PackedSequence):
            yield from iterate_contents(unpack_sequence(leaf), path, parent_ids)
        elif isinstance(leaf, Tensor) and leaf.is_nested:
            yield from iterate_contents(leaf.unbind(), path, parent_ids)
        elif isinstance(leaf, Tensor):
            yield path, leaf if leaf.layout == torch.strided else leaf.to_dense()
        elif isinstance(leaf, np.ndarray | np.generic | int | float):
            # The numbers in the attributes of an object are mostly its sizes and options.
            if (array := np.array(leaf)).dtype.kind in "biufc" and (array.ndim or not parent_ids):
                yield path, torch.from_numpy(array)
        elif isinstance(leaf, _OPAQUE_TYPES) or id(leaf) in parent_ids:
            continue
        elif attributes := _get_attributes(leaf):
            for key, item in attributes.items():
                yield from iterate_contents(item, f"{path}.{key}", parent_ids | {id(leaf)})
        elif not parent_ids:
            yield path, leaf


def _iterate_attribute(value: Any, name: str, depth: int) -> Iterator[tuple[str, Tensor]]:
    """The tensors, arrays and floats in `value`. `depth` is limited, as it may hold a trainer."""
    if isinstance(value, list | tuple | deque) and all(isinstance(x, float) for x in value):
        value = np.array(value)  # A long history is then compared in one operation.
    # The caches of a synchronized layer may differ between ranks.
    is_opaque = isinstance(value, _OPAQUE_TYPES) or type(value).__module__.startswith("syncnorm.")
    if isinstance(value, Tensor):
        if not (is_lazy(value) or value.is_nested or value.is_meta or value.is_quantized):
            yield name, value
    elif isinstance(value, float | bool | np.ndarray | np.generic):
        yield from extract_tensors(value, name).items()
    elif depth and isinstance(value, dict | list | tuple | deque):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _iterate_attribute(item, f"{name}[{key!r}]", depth - 1)
    elif depth and not is_opaque:
        for key, item in _get_attributes(value).items():
            yield from _iterate_attribute(item, f"{name}.{key}", depth - 1)


def _get_attributes(value: Any) -> dict[str, Any]:
    if isinstance(value, type | ModuleType):  # A class or a Python module holds no results.
        return {}
    slots = [name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ())]
    in_slots = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
    return in_slots | dict(getattr(value, "__dict__", {}))
