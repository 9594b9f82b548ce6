"""The definition of a batch: count its samples, slice it, and concatenate parts.

A batch is any nesting of containers. Its *fields* hold the samples: tensors, NumPy arrays and
batches of PyTorch Geometric along one dimension, and lists with one item for each sample. The
first field sets the number of samples. Every other leaf is a *constant*, and so is a parameter.
"""

from collections.abc import Callable, Collection, Iterator, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from syncnorm.ops.containers import PLAIN_VALUES, deep_copy, open_container
from syncnorm.ops.sample_lists import (
    History,
    describe_batch,
    find_sample_lists,
    get_length,
    is_graph_batch,
)

type Key = int | str  # a position, or the name of an argument, a key or a field


class Batch:
    """The interpretation of one process's batch.

    Args:
        value: The batch. For the arguments of a call, pass `pack_arguments(args, kwargs)`.
        dim: The dimension of the samples. With any but 0, no list holds samples.
        history: One dict for all calls of a call site. It resolves ambiguous lists.

    Attributes:
        sample_count: The length of the first field; 0 if there is none.
        fields: By path, the tensors, arrays, graphs and lists that have `sample_count` samples.
        constants: By path, all other leaves.
        ambiguous_paths: The lists whose sizes fit two interpretations, of which one was guessed.
    """

    def __init__(self, value: Any, dim: int = 0, history: History | None = None) -> None:
        self.value, self.dim = value, dim
        lists = find_sample_lists([describe_batch(value, dim)], {} if history is None else history)
        self.ambiguous_paths = [] if dim else lists.ambiguous_paths
        self._list_paths = set() if dim else set(lists.paths)
        entries = dict(iterate_entries(value, self._list_paths))
        array_lengths = {path: get_length(entry, dim) for path, entry in entries.items()}
        lengths = array_lengths | {path: len(entries[path]) for path in self._list_paths}
        self.sample_count = next((each for each in lengths.values() if each is not None), 0)
        self.fields = {p: x for p, x in entries.items() if lengths[p] == self.sample_count}
        self.constants = {p: x for p, x in entries.items() if p not in self.fields}

    def map_entries(self, function: Callable[[str, Any], Any]) -> Any:
        """The same structure with `function(path, entry)` for each field and constant."""
        return map_entries(function, self.value, self._list_paths)

    def slice_samples(self, start: int, stop: int) -> Any:
        """The same structure with samples `start` to `stop`. Dense tensors are views."""
        return self.map_entries(
            lambda path, x: slice_field(x, start, stop, self.dim) if path in self.fields else x
        )


def pack_arguments(args: Sequence[Any], kwargs: dict[str, Any]) -> dict[Key, Any]:
    """The arguments of a call as one batch, keyed by position or name."""
    return dict([*enumerate(args), *kwargs.items()])


def unpack_arguments(arguments: dict[Key, Any]) -> tuple[list[Any], dict[str, Any]]:
    args = [value for key, value in arguments.items() if isinstance(key, int)]
    return args, {key: value for key, value in arguments.items() if isinstance(key, str)}


def iterate_entries(
    value: Any, list_paths: Collection[str], path: str = ""
) -> Iterator[tuple[str, Any]]:
    """Each leaf with its path. The lists at `list_paths` count as leaves."""
    if path in list_paths or (container := open_container(value)) is None:
        yield path, value
        return
    for key, item in zip(container.keys, container.items, strict=True):
        yield from iterate_entries(item, list_paths, path + key)


def map_entries(
    function: Callable[[str, Any], Any], value: Any, list_paths: Collection[str], path: str = ""
) -> Any:
    """New containers with `function(path, entry)` in place of each of `iterate_entries`."""
    if path in list_paths or (container := open_container(value)) is None:
        return function(path, value)
    pairs = zip(container.keys, container.items, strict=True)
    return container.rebuild([map_entries(function, x, list_paths, path + key) for key, x in pairs])


def slice_field(field: Any, start: int, stop: int, dim: int = 0) -> Any:
    if isinstance(field, Tensor) and field.is_nested:
        raise TypeError("A nested tensor cannot be split into samples. Pad it, or pass a list.")
    if isinstance(field, Tensor) and field.layout != torch.strided:
        indices = torch.arange(start, stop, device=field.device)
        part = field.to_sparse_coo().index_select(dim, indices)
        return part.coalesce().to_sparse(layout=field.layout)
    if isinstance(field, Tensor):
        return field.narrow(dim, start, stop - start)
    if isinstance(field, np.ndarray):
        return field.take(np.arange(start, stop), dim)
    if is_graph_batch(field):
        return type(field).from_data_list(field.to_data_list()[start:stop])
    return field[start:stop]


def concatenate_batches(
    parts: Sequence[Any], sample_counts: Sequence[int], history: History | None = None
) -> tuple[Any, list[str]]:
    """Join `parts`, which have `sample_counts` samples. Also returns the ambiguous lists' paths.

    Tensors, arrays and lists of samples are concatenated, and scalar tensors are stacked. Any other
    leaf must be equal in all parts if it is a number or a string, and is taken from the first.
    """
    roots = [describe_batch(part, 0) for part in parts]
    lists = find_sample_lists(roots, {} if history is None else history, tuple(sample_counts))
    list_paths = set(lists.paths)
    entries = [dict(iterate_entries(part, list_paths)) for part in parts]
    for other in entries[1:]:
        if paths := sorted(other.keys() ^ entries[0].keys()):
            raise ValueError(f"Cannot concatenate batches: only some have an entry {paths[0]}.")

    def concatenate(path: str, first: Any) -> Any:
        values = [each[path] for each in entries]
        if path in list_paths:
            return type(first)(item for value in values for item in value)
        if isinstance(first, PackedSequence) and len(values) > 1:
            raise TypeError("Cannot concatenate a PackedSequence. Return it padded.")
        if isinstance(first, Tensor):
            return torch.cat([torch.atleast_1d(value) for value in values])
        if isinstance(first, np.ndarray):
            return np.concatenate([np.atleast_1d(value) for value in values])
        if isinstance(first, PLAIN_VALUES) and len(set(map(repr, values))) > 1:
            raise ValueError(
                f"Cannot concatenate batches: entry {path or 'value'} differs between them "
                f"({values}). Return it as a tensor."
            )
        return first

    return map_entries(concatenate, parts[0], list_paths), lists.ambiguous_paths


def count_samples(batch: Any, history: History | None = None) -> int:
    """The length of the first field, or of an object that is not a container."""
    parsed = Batch(batch, history=history)
    for path in parsed.ambiguous_paths:
        is_first = next(iter(parsed.fields), path).startswith(path)
        other = Batch(batch, history={**(history or {}), path: path not in parsed.fields})
        if is_first and other.fields and other.sample_count != parsed.sample_count:
            raise TypeError(
                f"batch{path} has either {parsed.sample_count} or {other.sample_count} samples, "
                "depending on whether its items are samples. Pass `count=`, a function from a "
                "batch to that number"
            )
    if parsed.fields:
        return parsed.sample_count
    if isinstance(batch, Sized) and open_container(batch) is None and not hasattr(batch, "ndim"):
        return len(batch)
    if _is_tuple_of_values(batch):
        return len(batch)
    raise TypeError(
        f"cannot tell how many samples a batch of type {type(batch).__name__} holds. "
        "Pass `count=`, a function from a batch to that number"
    )


def without_samples(batch: Any, history: History | None = None) -> Any:
    """The same structure with length 0 for every tensor, array and list of samples."""

    def create_empty(_: str, entry: Any) -> Any:
        if isinstance(entry, Tensor):
            empty = entry.new_empty(0, *entry.shape[1:]) if entry.ndim else entry.detach().clone()
            return empty.requires_grad_(entry.requires_grad)
        if isinstance(entry, np.ndarray):
            return (entry[:0] if entry.ndim else entry).copy()
        if type(entry) in (list, tuple):
            return type(entry)()
        if isinstance(entry, PLAIN_VALUES):
            return entry
        raise TypeError(
            f"cannot make an empty {type(entry).__name__}. Pass `empty=`, a function from a batch "
            "to one like it with no samples, or `repeat=True` to run a real batch with weight zero"
        )

    # A loader's batch rarely holds options, so an ambiguous tuple of numbers has samples.
    parsed = Batch(batch, history=history)
    entries = dict(iterate_entries(batch, parsed.ambiguous_paths))
    tuples = [path for path in parsed.ambiguous_paths if _is_tuple_of_values(entries.get(path))]
    return map_entries(create_empty, batch, {*parsed.fields, *tuples})


def compact_copy[T](batch: T) -> T:
    """A deep copy in which no tensor shares storage with `batch` or with another tensor."""
    return deep_copy(batch, compact=True)


def _is_tuple_of_values(value: Any) -> bool:
    return type(value) is tuple and all(isinstance(item, PLAIN_VALUES) for item in value)
