"""Decide which lists of a batch have one item for each sample.

A list either has one item for each sample (boxes, dicts of targets, lengths, images), or groups
fields that each hold all samples (views, feature levels), or is an option (an output size). The
decision uses only metadata, so that every rank reaches it from the same gathered `Node`s.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from syncnorm.ops.containers import open_container

type Lengths = tuple[int | None, ...]  # one entry for each rank
type History = dict[str, bool]  # by path: whether an earlier call's list had one item per sample

_IMAGE_CHANNEL_COUNTS = (1, 3)


class Node(NamedTuple):
    """The metadata of a leaf or a container. It can be pickled, whatever the container's class."""

    path: str
    kind: str  # "array", "list", "tuple", "record" (any other container), "value" or "constant"
    length: int | None  # the size of an array along the batch dimension, or a list's item count
    signature: Any  # equal for the items of a homogeneous list; None matches every signature
    children: tuple["Node", ...] = ()
    is_image: bool = False


class SampleLists(NamedTuple):
    paths: list[str]
    ambiguous_paths: list[str]  # lists whose sizes fit both interpretations, in `paths` or not


class _Decision(NamedTuple):
    has_samples: bool
    is_certain: bool = True  # if not, the interpretation of an earlier call takes precedence
    is_ambiguous: bool = False


def is_graph_batch(leaf: Any) -> bool:
    """Whether `leaf` is a `Batch` of PyTorch Geometric."""
    return hasattr(type(leaf), "to_data_list")


def get_length(leaf: Any, dim: int) -> int | None:
    """The size of a tensor, an array or a batch of graphs along `dim`; None for other leaves."""
    if isinstance(leaf, Tensor) and leaf.is_nested:
        return leaf.size(0)
    if isinstance(leaf, Tensor | np.ndarray) and not isinstance(leaf, nn.Parameter):
        return leaf.shape[dim] if -leaf.ndim <= dim < leaf.ndim else None
    return leaf.num_graphs if is_graph_batch(leaf) else None


def describe_batch(value: Any, dim: int, path: str = "") -> Node:
    if (container := open_container(value)) is not None:
        pairs = zip(container.keys, container.items, strict=True)
        children = tuple(describe_batch(item, dim, path + key) for key, item in pairs)
        if type(value) not in (list, tuple):
            return Node(path, "record", None, "record", children)
        signature = frozenset(child.signature for child in children) - {None}
        return Node(path, type(value).__name__, len(value), signature or None, children)
    if (length := get_length(value, dim)) is not None:
        ndim = getattr(value, "ndim", 0)
        is_float = isinstance(value, Tensor) and value.is_floating_point()
        is_image = ndim == 3 and dim == 0 and length in _IMAGE_CHANNEL_COUNTS
        return Node(path, "array", length, (ndim, is_float) if length else None, (), is_image)
    if callable(value) or isinstance(value, nn.Parameter):
        return Node(path, "constant", None, path)  # a unique signature: no list of samples has one
    category = "text" if isinstance(value, str) else "scalar"
    return Node(path, "value", None, None if value is None else category)


def find_sample_lists(
    roots: Sequence[Node],
    history: History,
    sample_counts: Lengths | None = None,
    overrides: History | None = None,
) -> SampleLists:
    """The lists with one item for each sample, and those for which that is only a guess.

    Args:
        roots: The description of each rank's batch.
        history: Resolves ambiguous lists, and is updated with the unambiguous ones.
        sample_counts: Each rank's number of samples, if known.
        overrides: The caller's explicit choices, which take precedence over all sizes.
    """
    result = SampleLists([], [])
    field_lengths: list[Lengths] = []  # of the arrays and sample lists, in traversal order
    value_lists: list[Sequence[Node]] = []

    def record_decision(nodes: Sequence[Node], decision: _Decision) -> bool:
        path, has_samples = nodes[0].path, decision.has_samples
        if overrides and path in overrides:
            has_samples = overrides[path]
        elif not decision.is_certain and path in history:
            has_samples = history[path]
        elif decision.is_ambiguous:
            result.ambiguous_paths.append(path)
        else:
            history[path] = has_samples
        if has_samples:
            result.paths.append(path)
            field_lengths.append(_get_lengths(nodes))
        return has_samples

    def visit(groups: list[Sequence[Node]], known_counts: set[Lengths]) -> None:
        entries = [entry for nodes in groups for entry in _iterate_entries(nodes)]
        lists = [nodes for nodes in entries if nodes[0].kind != "array"]
        arrays = {_get_lengths(nodes) for nodes in entries if nodes[0].kind == "array"}
        array_lengths = {sample_counts} if sample_counts else known_counts | arrays
        for nodes in entries:
            if nodes[0].kind == "array":
                field_lengths.append(_get_lengths(nodes))
            elif not any(map(_get_item_lengths, nodes)):
                value_lists.append(nodes)
            elif not record_decision(nodes, _classify_list(nodes, array_lengths, lists)):
                visit(_zip_children(nodes), array_lengths)

    visit([roots], set())
    has_sample_lists = bool(result.paths)
    for nodes in value_lists:
        lengths = _get_lengths(nodes)
        expected = sample_counts or next(iter(field_lengths), lengths)
        # A short tuple of numbers is usually an option, such as an output size.
        is_short_tuple = nodes[0].kind == "tuple" and 0 < len(nodes[0].children) <= 4
        is_numeric = nodes[0].signature == {"scalar"}
        is_option = is_short_tuple and is_numeric and not has_sample_lists
        if len(set(lengths)) > 1 or lengths != expected:
            record_decision(nodes, _Decision(lengths == expected))
        else:
            # In the replicas' results, a list of scalars may as well hold the terms of a loss.
            may_be_terms = sample_counts is not None and len(nodes) > 1 and is_numeric
            record_decision(nodes, _Decision(not is_option, False, is_option or may_be_terms))
    return result


def _classify_list(
    nodes: Sequence[Node], array_lengths: set[Lengths], siblings: list[Sequence[Node]]
) -> _Decision:
    """Classify a homogeneous list that contains arrays. `nodes` has its node on each rank."""
    lengths, is_tuple = _get_lengths(nodes), nodes[0].kind == "tuple"
    if len(set(lengths)) > 1:
        return _Decision(True)
    item_lengths = [_get_item_lengths(node) for node in nodes]
    is_ragged = any(len(each) > 1 for each in item_lengths)
    row_counts = tuple(min(each, default=0) for each in item_lengths)
    has_images = _has_images(nodes)
    peers = [each for each in siblings if _get_lengths(each) == lengths]
    has_records = any(child.kind == "record" for child in nodes[0].children)
    # The default collation returns `[input, target]`, which resembles a list of two samples.
    may_be_collated = not nodes[0].path and len(nodes[0].children) <= 2 and not has_records

    if lengths in array_lengths:
        if is_ragged:
            return _Decision(True)
        # Each item may hold all samples, or all their tokens in one flattened dimension.
        item_count = len(nodes[0].children)
        is_typical = has_images or has_records  # of a list of samples
        may_be_tokens = not is_typical and 1 < item_count <= row_counts[0]
        may_be_fields = len(set(row_counts)) == 1 and (
            row_counts[0] == item_count or (may_be_tokens and row_counts[0] % item_count == 0)
        )
        if may_be_fields or (is_tuple and not is_typical):
            return _Decision(is_typical, False, True)
        return _Decision(True, False)
    if not is_ragged and row_counts in array_lengths:
        return _Decision(False)
    if len(peers) > 1 and any(map(_has_images, peers)):  # a detector's images and targets
        return _Decision(True, False)
    if is_ragged and (has_records or not is_tuple):
        if array_lengths or may_be_collated:
            return _Decision(False, False, True)
        return _Decision(True)
    if has_images:
        return _Decision(not is_tuple, False, is_tuple or may_be_collated)
    if any(len(_get_item_lengths(node)) > 1 for each in peers for node in each) and len(peers) > 1:
        return _Decision(True, False)  # another list of the same length is ragged
    # Only lists are being joined, and the items of each are equally long. Predictions and targets
    # come in lists of equal length; views come as two or more plain tensors.
    may_be_samples = len(peers) > 1 or has_records or lengths[0] == 1
    is_unconstrained = len(nodes) > 1 and not array_lengths and not is_tuple
    return _Decision(False, False, is_unconstrained and may_be_samples)


def _iterate_entries(nodes: Sequence[Node]) -> Iterator[Sequence[Node]]:
    """The arrays and homogeneous lists that are not inside another homogeneous list."""
    if nodes[0].kind == "array" or _is_homogeneous(nodes):
        yield nodes
    else:
        for children in _zip_children(nodes):
            yield from _iterate_entries(children)


def _is_homogeneous(nodes: Sequence[Node]) -> bool:
    if any(node.kind not in ("list", "tuple") for node in nodes):
        return False
    if len(set(_get_lengths(nodes))) > 1:  # only the number of samples may differ between ranks
        return True
    first = nodes[0]
    if not first.path and first.kind == "tuple" and first.signature != {"text"}:
        return False  # a tuple at the root groups the fields of the batch
    has_constants = any(child.kind == "constant" for child in first.children)
    return not has_constants and all(len(node.signature or ()) <= 1 for node in nodes)


def _zip_children(nodes: Sequence[Node]) -> list[Sequence[Node]]:
    """For each child that all ranks have, its node on each rank."""
    by_path = [{child.path: child for child in node.children} for node in nodes]
    common_paths = [path for path in by_path[0] if all(path in each for each in by_path)]
    return [[each[path] for each in by_path] for path in common_paths]


def _get_lengths(nodes: Sequence[Node]) -> Lengths:
    return tuple(node.length for node in nodes)


def _get_item_lengths(node: Node) -> set[int]:
    """The lengths of the arrays, and of the homogeneous lists of arrays, in the items of `node`."""
    lengths: set[int] = set()
    for child in node.children:
        inner_lengths = _get_item_lengths(child)
        if child.kind == "array" or (inner_lengths and _is_homogeneous([child])):
            lengths.add(child.length or 0)
        else:
            lengths |= inner_lengths
    return lengths


def _has_images(nodes: Sequence[Node]) -> bool:
    return all(child.is_image for node in nodes for child in node.children)
