"""Join the arguments of a call over all ranks, and check that the remaining ones are equal.

The hosts first gather the structure of the arguments, from which all find the same lists of
samples. Then they gather the items of those lists without their tensors, and a fingerprint of each
constant. The tensors travel last. Every error is derived from gathered data, so all ranks raise it.
"""

import io
import math
import pickle
import zlib
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn.utils.rnn import PackedSequence

from syncnorm.errors import SyncNormError
from syncnorm.ops import gather
from syncnorm.ops.batches import Key, iterate_entries, map_entries
from syncnorm.ops.containers import PLAIN_VALUES, flatten
from syncnorm.ops.context import NormContext
from syncnorm.ops.dtensor import is_dtensor
from syncnorm.ops.reductions import check_local_tensor
from syncnorm.ops.sample_lists import History, Node, describe_batch, find_sample_lists
from syncnorm.sync.collectives import gather_bytes

type _BufferKey = tuple[str, bool, torch.dtype]  # device type, requires_grad and dtype

_FINGERPRINT_ELEMENTS = 4096  # of a larger tensor, only a sum and a strided subset reach the host
_SCALAR_TOLERANCE = 1e-6  # relative: devices of different types may round a shared scalar apart
_INTEGER_DTYPES = {1: torch.uint8, 2: torch.int16}  # by element size; int32 for all larger ones


class JoinedArguments(NamedTuple):
    arguments: dict[Key, Any]
    fields: dict[str, Any]  # by name, each joined tensor and list. The first defines the samples.
    sizes: dict[str, list[int]]  # by name, each rank's share of the field; 0 for a repeated batch
    local_sample_count: int
    constants: list[Any]
    devices: set[torch.device]


class _Contents(NamedTuple):
    """What a rank sends in the second exchange. Each dict is keyed by the entry's name."""

    lists: dict[str, bytes]
    constants: dict[str, Any]
    unverified_tensors: dict[str, Any]  # fingerprints of tensors that may turn out to be constants


def join_arguments(
    context: NormContext,
    peers: gather.Peers,
    arguments: dict[Key, Any],
    dim: int,
    shared: Collection[Key] | None,
    sample_lists: Collection[Key] | None,
    history: History,
) -> JoinedArguments:
    """Join `arguments`. `shared` and `sample_lists` are None if they are to be inferred.

    `history` holds what earlier calls resolved: by name, whether a list or tensor has samples.
    """
    names = {key: f"argument {key!r}" for key in arguments}
    batch = {key: value for key, value in arguments.items() if key not in (shared or ())}
    children = tuple(describe_batch(value, dim, names[key]) for key, value in batch.items())
    message = Node("", "record", None, None, children), peers.call.excluded, history
    roots, are_repeats, histories = zip(*_gather_objects(context, peers, message), strict=True)
    previous: History = histories[0]  # ranks that reach the call through different code may differ
    overrides: History = {}
    if sample_lists is not None:
        for key, child in zip(batch, children, strict=True):
            choices = dict.fromkeys(_iterate_list_paths(child), key in sample_lists)
            previous |= choices
            # A selected tuple may group several lists of samples, so there the sizes still decide.
            if key not in sample_lists or child.kind == "list":
                overrides |= choices
    current = dict(previous)
    lists = find_sample_lists(roots, current, overrides=overrides)
    if lists.ambiguous_paths:
        raise _create_ambiguous_list_error(context, lists.ambiguous_paths[0])

    list_paths = set(lists.paths)
    fields, constants = {}, {}
    for key, value in arguments.items():
        for name, entry in iterate_entries(value, list_paths, names[key]):
            if key in batch and (name in list_paths or _is_joinable(context, name, entry, dim)):
                fields[name] = entry
            elif key in batch and _has_unjoinable_samples(entry):
                problem = f"{name} is a {type(entry).__name__}, which cannot be joined"
                advice = f"Pass tensors, or `shared=[{key!r}]` if it is the same on all ranks"
                raise TypeError(context.format_error(f"{problem}. {advice}"))
            else:
                constants[name] = entry
    if not fields and not any(isinstance(x, nn.Parameter) for x in constants.values()):
        problem = "no argument holds samples, so there is nothing to join"
        advice = "Pass the batch as tensors, or in tuples, lists, mappings or dataclasses of them"
        raise TypeError(context.format_error(f"{problem}. {advice}"))

    tensors = {name: x for name, x in fields.items() if name not in list_paths}
    packer = _ListPacker(context)
    unverified = [] if shared is not None else [name for name in tensors if name not in previous]
    local_contents = _Contents(
        {name: packer.pack(name, x) for name, x in fields.items() if name in list_paths},
        {name: _compute_fingerprint(constant) for name, constant in constants.items()},
        {name: _compute_fingerprint(tensors[name]) for name in unverified},
    )
    messages = _gather_objects(context, peers, (local_contents, list(packer.tensors)))
    contents = [each for each, _ in messages]
    _check_constants(context, peers, [each.constants for each in contents])
    for name in lists.paths:
        is_equal = len({each.lists[name] for each in contents}) == 1
        if is_equal and fields[name] and name not in previous and name not in packer.with_tensors:
            raise _create_ambiguous_list_error(context, name)

    buffers = packer.create_buffers({key for _, keys in messages for key in keys})
    joined = gather.join_tensors(context, peers, tensors, dim) if tensors else []
    values = {name: each.tensor for name, each in zip(tensors, joined, strict=True)}
    sizes = {name: each.sizes for name, each in zip(tensors, joined, strict=True)}
    if lists.paths:
        parts = _join_lists(context, peers, buffers, contents, are_repeats)
        for name in lists.paths:
            values[name] = type(fields[name])(item for part in parts for item in part[name])
            sizes[name] = [len(part[name]) for part in parts]
    values = {name: values[name] for name in fields}
    sizes = {name: sizes[name] for name in fields}
    if unverified and not any(are_repeats):
        _check_tensors_hold_samples(context, tensors, sizes, contents, current)
    history.update(current if sample_lists is None else {k: True for k in current if k in tensors})

    for key, value in batch.items():
        # An argument without samples stays the same object, since the function may modify it.
        if any(name in fields for name, _ in iterate_entries(value, list_paths, names[key])):
            arguments[key] = map_entries(values.get, value, list_paths, names[key])
    first = next(iter(fields.values()), ())
    sample_count = first.shape[dim] if isinstance(first, Tensor) else len(first)
    devices = {x.device for x in (*tensors.values(), *buffers.values())}
    return JoinedArguments(arguments, values, sizes, sample_count, [*constants.values()], devices)


class _ListPacker:
    """Pickles lists of samples, and collects their tensors in one flat buffer for each dtype."""

    def __init__(self, context: NormContext) -> None:
        self.context = context
        self.tensors: dict[_BufferKey, list[Tensor]] = {}
        self.with_tensors: set[str] = set()  # the names of the lists that contain any

    def pack(self, name: str, items: Any) -> bytes:
        def extract_tensor(value: Any) -> tuple[_BufferKey, tuple[int, ...]] | None:
            if not isinstance(value, Tensor):
                return None
            check_local_tensor(self.context, value)
            key = value.device.type, value.requires_grad, value.dtype
            self.tensors.setdefault(key, []).append(value.as_subclass(Tensor).flatten())
            self.with_tensors.add(name)
            return key, tuple(value.shape)

        pickler = pickle.Pickler(stream := io.BytesIO())
        pickler.persistent_id = extract_tensor  # type: ignore[method-assign]
        try:
            pickler.dump(list(items))
        except (pickle.PicklingError, AttributeError) as error:
            raise TypeError(self.context.format_error(f"{name} cannot be sent: {error}")) from error
        return stream.getvalue()

    def create_buffers(self, keys: set[_BufferKey]) -> dict[_BufferKey, Tensor]:
        """A buffer for each of the `keys` of all ranks, in the same order on all."""
        buffers = {}
        for key in sorted(keys, key=repr):
            device_type, _, dtype = key
            parts = self.tensors.get(key) or [torch.empty(0, dtype=dtype, device=device_type)]
            with torch.autocast(device_type, enabled=False):
                buffers[key] = torch.cat(parts)
        return buffers


def _join_lists(
    context: NormContext,
    peers: gather.Peers,
    buffers: dict[_BufferKey, Tensor],
    contents: list[_Contents],
    are_repeats: tuple[bool, ...],
) -> list[dict[str, list[Any]]]:
    """Each rank's lists of samples. Those of a repeated batch are empty, unless all repeat."""
    named_buffers = {f"list data {key}": buffer for key, buffer in buffers.items()}
    joined = gather.join_tensors(context, peers, named_buffers, 0) if buffers else []
    joined_buffers = {key: each.tensor for key, each in zip(buffers, joined, strict=True)}
    included = [not is_repeat or all(are_repeats) for is_repeat in are_repeats]
    references: list[tuple[_BufferKey, tuple[int, ...]]] = []

    def unpack_lists(load_tensor: Any) -> Iterator[dict[str, list[Any]]]:
        for each, is_included in zip(contents, included, strict=True):
            unpicklers = {name: pickle.Unpickler(io.BytesIO(x)) for name, x in each.lists.items()}
            for unpickler in unpicklers.values():
                unpickler.persistent_load = load_tensor  # type: ignore[method-assign]
            yield {name: x.load() if is_included else [] for name, x in unpicklers.items()}

    # A first pass collects the shapes, because one `split` has a linear backward and slices do not.
    list(unpack_lists(references.append))
    chunks = {
        key: iter(buffer.split([math.prod(shape) for k, shape in references if k == key]))
        for key, buffer in joined_buffers.items()
    }
    return list(unpack_lists(lambda ref: next(chunks[ref[0]]).view(ref[1]).clone()))


def _gather_objects(context: NormContext, peers: gather.Peers, message: Any) -> list[Any]:
    """Every rank's `message`, through pickle as in PyTorch's object collectives."""
    return list(
        map(pickle.loads, gather_bytes(peers.hosts, context.get_name(), pickle.dumps(message)))
    )


def _iterate_list_paths(node: Node) -> Iterator[str]:
    if node.kind in ("list", "tuple"):
        yield node.path
    for child in node.children:
        yield from _iterate_list_paths(child)


def _create_ambiguous_list_error(context: NormContext, name: str) -> ValueError:
    problem = f"the sizes of {name} do not show whether it has one item for each sample"
    advice = (
        "List the arguments that do in `sample_lists=[...]`, by position or name, or pass "
        "`sample_lists=[]` if there are none"
    )
    return ValueError(context.format_error(f"{problem}. {advice}"))


def _is_joinable(context: NormContext, name: str, entry: Any, dim: int) -> bool:
    if not isinstance(entry, Tensor) or not entry.dim() or isinstance(entry, nn.Parameter):
        return False
    gather.check_joinable(context, name, entry, dim)
    return True


def _has_unjoinable_samples(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | PackedSequence | Distribution):
        return True
    if isinstance(leaf, Tensor) or callable(leaf):  # a module's tensors are its state
        return False
    attributes, _ = flatten(getattr(leaf, "__dict__", None))
    return any(isinstance(each, Tensor) and each.dim() for each in attributes)


def _compute_fingerprint(value: Any) -> Any:
    """A float or a string that is equal for equal values. Other objects give only their class."""
    if isinstance(value, Tensor) and not (is_dtensor(value) or value.is_meta or value.is_sparse):
        if not value.dim():
            return _compute_fingerprint(value.item())
        flat = value.detach().as_subclass(Tensor).resolve_conj().resolve_neg().flatten().clone()
        words = flat.view(_INTEGER_DTYPES.get(flat.element_size(), torch.int32))
        subset = words[:: len(words) // _FINGERPRINT_ELEMENTS + 1].long()
        checksum = zlib.crc32(torch.cat([subset, words.sum()[None]]).cpu().numpy().tobytes())
        return f"a tensor of shape {tuple(value.shape)} with checksum {checksum:08x}"
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return f"an array of shape {value.shape} with checksum {zlib.crc32(value.tobytes()):08x}"
    if isinstance(value, float | np.floating) and math.isfinite(value):
        return float(value)
    if isinstance(value, (*PLAIN_VALUES, torch.dtype, range, slice)):
        return repr(value)
    return f"a {type(value).__name__}"


def _check_constants(
    context: NormContext, peers: gather.Peers, fingerprints: list[dict[str, Any]]
) -> None:
    for rank, other in zip(peers.hosts.ranks, fingerprints, strict=True):
        for name in fingerprints[0] | other:
            expected, actual = (
                each.get(name, "no such value") for each in (fingerprints[0], other)
            )
            if isinstance(expected, float) and isinstance(actual, float):
                if math.isclose(expected, actual, rel_tol=_SCALAR_TOLERANCE):
                    continue
            elif expected == actual:
                continue
            raise SyncNormError(
                context.format_error(
                    f"{name} is not joined, so it must be equal on all ranks, but rank "
                    f"{peers.hosts.ranks[0]} has {expected} and rank {rank} has {actual}. Compute "
                    "it inside the function from the joined batch, or pool it first, as with "
                    "`functional.sum` for a count"
                )
            )


def _check_tensors_hold_samples(
    context: NormContext,
    tensors: dict[str, Tensor],
    sizes: dict[str, list[int]],
    contents: list[_Contents],
    history: History,
) -> None:
    """At its first use, raise for a tensor that is equal on all ranks and resembles a constant."""
    fingerprints = [each.unverified_tensors for each in contents]
    equal = {n for n, x in fingerprints[0].items() if all(x == f.get(n) for f in fingerprints)}
    differing = next((name for name in sizes if name not in equal), None)
    reference = differing or next(iter(sizes))
    for name in fingerprints[0]:
        tensor = tensors[name]
        if name in equal and tensor.numel():
            # Labels and masks may be equal by chance, but a vector of distinct floats is not.
            is_weight = tensor.dim() == 1 and tensor.is_floating_point() and differing is not None
            if sizes[name] != sizes[reference] or (is_weight and (tensor != tensor[0]).any()):
                problem = (
                    f"{name} of shape {tuple(tensor.shape)} is equal on all ranks, beside "
                    f"{sizes[reference]} samples in {reference}, so it seems to hold no samples"
                )
                advice = "List it in `shared=[...]`, or pass `shared=[]` to join it all the same"
                raise ValueError(context.format_error(f"{problem}. {advice}"))
        if differing is not None:
            history[name] = True
