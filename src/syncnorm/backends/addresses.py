"""The one check of whether a kernel may read and write a tensor through its address."""

from collections.abc import Sequence
from operator import attrgetter, itemgetter, le
from typing import Any

from torch import Tensor, UntypedStorage, channels_last

from syncnorm.torch_internals.tensors import create_metadata_guard, has_memory

_is_nested, _get_storage_offset = attrgetter("is_nested"), Tensor.storage_offset
_get_storage, _get_storage_bytes = Tensor.untyped_storage, UntypedStorage.nbytes


def is_addressable(tensor: Tensor | None) -> bool:
    """Whether the values lie at `data_ptr()`, just as dtype, shape and strides say."""
    return tensor is None or (has_memory(tensor) and not tensor.is_neg() and fits_storage(tensor))


def fits_storage(tensor: Tensor) -> bool:
    """False if the storage was freed or shrunk, as FSDP does. `tensor` must have memory."""
    first = tensor.storage_offset()
    if tensor.is_contiguous() or tensor.is_contiguous(memory_format=channels_last):
        end = first + tensor.numel()
    else:
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        end = first + 1 + sum((size - 1) * stride for size, stride in steps)
    return not tensor.numel() or int(end) * tensor.itemsize <= tensor.untyped_storage().nbytes()


def get_tensor_metadata(tensor: Any) -> tuple[Any, ...] | None:
    """A quick `is_addressable` for repeated calls, which compares dtype, device and layout too.

    A tensor that has the metadata of a dense, addressable one is dense and addressable. Anything
    but a strided tensor raises AttributeError or RuntimeError.
    """
    if tensor is None:
        return None
    end = tensor.storage_offset() * tensor.itemsize + tensor.nbytes
    readable = has_memory(tensor) and end <= tensor.untyped_storage().nbytes()
    return tensor.shape, tensor.dtype, tensor.device, tensor.stride(), tensor.is_neg(), readable


class MetadataGuard:
    """Compares tensors with the metadata of earlier ones, faster than `get_tensor_metadata`.

    Each call of a layer runs `match` twice, so all of its loops run in C.
    """

    def __init__(self, tensors: Sequence[Tensor | None]) -> None:
        first_indices: dict[int, int] = {}
        self._types = list(map(type, tensors))
        # A tensor may be passed twice, as in `layer(x, residual=x)`. The guard takes it only once.
        self._repeats = [
            (index, first_index)
            for index, tensor in enumerate(tensors)
            if tensor is not None
            and (first_index := first_indices.setdefault(id(tensor), index)) != index
        ]
        indices = list(first_indices.values())
        # With one index, `itemgetter` would not return a sequence.
        selection = indices if len(indices) > 1 else [slice(indices[0], indices[0] + 1)]
        self._select_distinct = itemgetter(*selection)
        distinct = self._select_distinct(tensors)
        self._sizes = [tensor.nbytes for tensor in distinct]
        self._guard = create_metadata_guard(*distinct)

    def match(self, tensors: Sequence[Any]) -> bool:
        """True only if all metadata is equal. A change of autocast also makes it false."""
        if [*map(type, tensors)] != self._types:
            return False
        for index, first_index in self._repeats:
            if tensors[index] is not tensors[first_index]:
                return False
        distinct = self._select_distinct(tensors)
        try:
            if any(map(_is_nested, distinct)) or not self._guard(*distinct):
                return False
            if any(map(_get_storage_offset, distinct)):
                return all(map(fits_storage, distinct))
            return all(map(le, self._sizes, map(_get_storage_bytes, map(_get_storage, distinct))))
        except (AttributeError, RuntimeError, TypeError):
            return False
