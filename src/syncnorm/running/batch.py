"""Validate the arguments of `update`, and compute the moments of this rank's batch.

Non-finite samples are excluded. The batch is viewed as an (outer, features, inner) tensor, as the
backends expect, and its mask as (outer, inner).
"""

import math
from collections.abc import Callable
from ctypes import addressof, c_char
from typing import Any

import numpy as np
import torch
from torch import Tensor

from syncnorm.backends.addresses import fits_storage, is_addressable
from syncnorm.backends.interface import Backend
from syncnorm.backends.operands import Operands
from syncnorm.backends.selection import REFERENCE, VARIABLE, get_backend
from syncnorm.messages import HEADER_SIZE, get_float64_device
from syncnorm.running.host_moments import MAX_VALUE, get_empty_moments
from syncnorm.running.kernels import load_kernels
from syncnorm.running.validation import strip_trailing_ones
from syncnorm.sync.context import SyncContext
from syncnorm.torch_internals.runtime import get_environment_value
from syncnorm.torch_internals.tensors import has_memory

type Kernel = Callable[[int, int], None]  # takes the addresses of a batch and of its message

# From this index, a backend's message is a record with no skipped samples, and m2 for the variance.
_RECORD_START = HEADER_SIZE - 2
_MAX_CACHED_KERNELS = 16  # The batch size may differ at every step.
_TORCH_DTYPES = {np.dtype(name) for name in ("bool", "float16", "float32", "float64")}


class BatchReducer:
    """Computes batch moments for one module. Validation runs only if the kernel lookup misses."""

    def __init__(self, context: SyncContext, shape: tuple[int, ...], per_feature: bool) -> None:
        self._context, self._shape, self._per_feature = context, shape, per_feature
        self._width = math.prod(shape)
        self._kernels: dict[tuple[object, ...], Kernel] = {}

    def compute_record(self, values: Any, mask: object, feature_dim: int | None) -> np.ndarray:
        """The moments as a new record. Only a batch with non-finite values is read twice."""
        key = None
        if mask is None and (address := _get_dense_address(values)):
            settings = feature_dim, torch.get_num_threads(), get_environment_value(VARIABLE)
            if kernel := self._kernels.get(key := (values.shape, values.dtype, settings)):
                message = np.empty(HEADER_SIZE + 2 * self._width)
                kernel(address, addressof(c_char.from_buffer(message)))
                if load_kernels().convert_m2(record := message[_RECORD_START:]):
                    return record
        x, flags = _reshape_samples(self._context, self._shape, feature_dim, values, mask)
        if not x.numel():
            return get_empty_moments(self._width, self._per_feature).pack_record()
        if self._per_feature:
            return _compute_feature_record(*_upcast(x, flags))
        backend: Any = _find_float64_backend(x)
        if backend is None:
            x, flags = _upcast(x, flags)
            # An accelerator's backend may be no more accurate than PyTorch's batch norm.
            backend = get_backend(x.device, x.dtype) if x.is_cpu else REFERENCE
        elif key is not None and x.data_ptr() == address:  # `values` needed no conversion
            if len(self._kernels) >= _MAX_CACHED_KERNELS:
                self._kernels.clear()
            self._kernels[key] = backend.prepare_moments(_create_operands(x, None))
        record = _reduce_samples(backend, x, flags)
        if not load_kernels().convert_m2(record):
            is_finite, total_count = (x.double().abs() < MAX_VALUE).all(1), record[1]
            record = _reduce_samples(backend, x, is_finite if flags is None else is_finite & flags)
            load_kernels().convert_m2(record)
            record[0] = total_count - record[1]
        if not record[1]:
            record[2 + self._width :] = 1
        return record


def _get_dense_address(values: object) -> int:
    """The address of a nonempty, contiguous CPU array or tensor, and 0 for anything else."""
    if type(values) is np.ndarray and values.flags.carray and values.dtype.kind == "f":
        return values.size and addressof(c_char.from_buffer(values))  # faster than `ctypes.data`
    if type(values) is not Tensor or not values.is_cpu or values.is_nested:
        return 0
    return values.data_ptr() if is_addressable(values) and values.is_contiguous() else 0


def _reshape_samples(
    context: SyncContext,
    shape: tuple[int, ...],
    feature_dim: int | None,
    values: object,
    mask: object,
) -> tuple[Tensor, Tensor | None]:
    """An (outer, features, inner) tensor, and a boolean (outer, inner) mask on its device."""
    x = convert_to_tensor(context, values, "values")
    if x.shape == (0,):  # `[]` cannot show its other dimensions
        x, feature_dim = x.reshape(0, *shape), None
    leading, trailing = split_sample_shape(context, shape, feature_dim, x)
    outer, features, inner = math.prod(leading), math.prod(shape), math.prod(trailing)
    # The values along trailing ones of `shape` are samples too. They share their flag in the mask.
    repeat_count = math.prod(x.shape[len(leading) : len(leading) + len(shape)]) // features
    x = x.reshape(outer, features, repeat_count * inner)
    if mask is None:
        return x, None
    flags = convert_to_tensor(context, mask, "mask")
    check_mask_shape(context, leading + trailing, flags)
    if flags.dtype != torch.bool and ((flags != 0) & (flags != 1)).any():
        reason = "`mask` holds values other than 0 and 1. Samples cannot be weighted"
        raise ValueError(context.format_error(reason))
    flags = flags.bool().to(x.device).reshape(outer, inner)
    return x, flags if repeat_count == 1 else flags.repeat(1, repeat_count)


def split_sample_shape(
    context: SyncContext, shape: tuple[int, ...], feature_dim: int | None, x: Tensor
) -> tuple[torch.Size, torch.Size]:
    """The sizes of `x` before and after its features.

    Trailing ones in `shape` match any size, as in broadcasting: (3, 1, 1) matches (N, 3, H, W).
    """
    if feature_dim is None:
        start = x.dim() - len(shape)
    else:
        start = feature_dim if feature_dim >= 0 else x.dim() + feature_dim
    end = start + len(shape)
    sizes = x.shape[start:end]
    if start < 0 or (sizes != shape and not _is_broadcastable(shape, sizes)):
        dims = "last dimensions" if feature_dim is None else f"dimensions from {feature_dim} on"
        raise ValueError(
            context.format_error(
                f"expected values whose {dims} are {shape}, but got shape {tuple(x.shape)}. "
                "Change `shape`, or set `feature_dim` to the dimension at which the features start"
            )
        )
    return x.shape[:start], x.shape[end:]


def _is_broadcastable(shape: tuple[int, ...], sizes: torch.Size) -> bool:
    exact_sizes = strip_trailing_ones(shape)
    return len(sizes) == len(shape) and sizes[: len(exact_sizes)] == exact_sizes


def check_mask_shape(context: SyncContext, expected: tuple[int, ...], mask: Tensor) -> None:
    if mask.shape != expected:
        raise ValueError(
            context.format_error(
                f"expected a mask of shape {tuple(expected)}, with one flag for each sample, "
                f"but got shape {tuple(mask.shape)}"
            )
        )


def convert_to_tensor(context: SyncContext, value: object, argument_name: str) -> Tensor:
    """A detached tensor with dense real values."""
    try:
        return _convert_value(value)
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        error_type = TypeError if isinstance(error, TypeError) else ValueError
        rule = (
            f"the {argument_name} must be a tensor, an array or equally long lists of real numbers"
        )
        raise error_type(context.format_error(f"{rule}: {str(error).rstrip('.')}")) from None


def _convert_value(value: object) -> Tensor:
    if isinstance(value, Tensor):
        if value.is_complex() or value.is_quantized:
            raise TypeError(f"got {value.dtype}")
        if value.is_meta or value.is_nested or not has_memory(value):
            raise TypeError("got a tensor with no dense values (sparse, nested, meta or a wrapper)")
        if not fits_storage(value):
            raise ValueError("got a tensor whose storage was freed or shrunk")
        tensor = value if type(value) is Tensor else value.as_subclass(Tensor)
        return tensor.detach().resolve_neg()
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError("got a masked array. Pass its data, and mark the valid samples in `mask`")
    # NumPy cannot read tensors that are on a device, in an autograd graph or in bfloat16.
    if isinstance(value, list | tuple) and _contains_tensors(value):
        return torch.stack([_convert_value(item).cpu().double() for item in value])
    array = np.asarray(value)
    has_big_integers = array.dtype == object and all(type(v) in (int, float) for v in array.flat)
    if array.dtype.kind not in "biuf" and not has_big_integers:
        raise TypeError(f"got {type(value).__name__} of dtype {array.dtype}")
    if array.dtype not in _TORCH_DTYPES:
        with np.errstate(over="ignore"):  # a long double that overflows is excluded as infinite
            array = array.astype(np.float64)
    if not array.flags.carray or min(array.strides, default=0) < 0:
        array = array.copy()
    return torch.from_numpy(array)


def _contains_tensors(value: object) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, Tensor)


def _compute_feature_record(x: Tensor, mask: Tensor | None) -> np.ndarray:
    """The moments of each feature's finite values, with a count for each feature."""
    unmasked = torch.ones_like(x, dtype=torch.bool) if mask is None else mask[:, None].expand_as(x)
    valid, dims = unmasked & (x.abs() < MAX_VALUE), (0, 2)
    count = valid.sum(dims, keepdim=True)
    divisor = count.clamp(min=1)
    # Summing around one of the values gives a constant feature a variance of exactly zero.
    center = torch.where(count > 0, x.where(valid, -torch.inf).amax(dims, keepdim=True), 0)
    mean = center + (x - center).where(valid, 0).sum(dims, keepdim=True) / divisor
    var = (x - mean).where(valid, 0).square().sum(dims, keepdim=True) / divisor
    skipped = unmasked.sum(dims, keepdim=True) - count
    fields = skipped.double(), count.double(), mean, var.where(count > 0, 1)
    return torch.stack(fields).flatten().cpu().numpy()


def _find_float64_backend(x: Tensor) -> Backend | None:
    """The backend that sums `x` in float64 without copying it, if there is one."""
    is_supported = x.is_cpu and x.dtype in (torch.float32, torch.float64)  # 16 bits use float32
    backend = get_backend(x.device, x.dtype) if is_supported else None
    return backend if backend is not None and backend.name == "numba" else None


def _create_operands(x: Tensor, mask: Tensor | None) -> Operands:
    if x.shape[1] == 1:  # as one long row, scalars fill the vector registers
        x, mask = x.reshape(1, 1, -1), None if mask is None else mask.reshape(1, -1)
    return Operands(x if x.shape[2] > 1 else x.contiguous(), mask=mask).make_dense()


def _reduce_samples(backend: Backend, x: Tensor, mask: Tensor | None) -> np.ndarray:
    return (
        backend.compute_moments(_create_operands(x, mask), 0, False).cpu().numpy()[_RECORD_START:]
    )


def _upcast(x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    x = x.to(get_float64_device(x.device)).double()
    return x, None if mask is None else mask.to(x.device)
