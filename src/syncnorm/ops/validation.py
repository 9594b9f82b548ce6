"""Check a call before anything changes. Kernels trust what passes here with raw addresses."""

import math
from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.compiler import is_compiling

from syncnorm.backends.addresses import fits_storage
from syncnorm.backends.interface import Running
from syncnorm.backends.operands import DTYPES, Operands
from syncnorm.errors import SyncNormError
from syncnorm.ops.context import NormContext
from syncnorm.ops.dtensor import is_dtensor
from syncnorm.sync.context import SyncContext
from syncnorm.torch_internals.autograd import is_jit_tracing
from syncnorm.torch_internals.compiler import assume_constant_result
from syncnorm.torch_internals.tensors import has_memory

RUNNING_DTYPES = (torch.float32, torch.float64)
Description = tuple[torch.Size, torch.dtype, torch.device] | None


def check_dense_float(context: SyncContext, x: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(context.format_error(f"expected a tensor, got {type(x).__name__}"))
    if x.dtype not in DTYPES:
        raise TypeError(
            context.format_error(
                f"expected float64, float32, bfloat16 or float16 input, got {x.dtype}. "
                "Convert it with `.float()`"
            )
        )
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(
            context.format_error("expected a dense tensor. Pad ragged input and pass a `mask`")
        )


def check_input(context: SyncContext, x: Tensor) -> None:
    check_dense_float(context, x)
    if x.dim() < 2:
        raise ValueError(
            context.format_error(
                f"expected input of shape (N, C, ...), got {tuple(x.shape)}. "
                "A single sample needs a batch dimension: `.unsqueeze(0)`"
            )
        )


def check_channels(context: SyncContext, x: Tensor, expected: int) -> None:
    if x.shape[1] == expected or not expected:
        return
    is_channels_last = x.dim() > 2 and x.shape[-1] == expected
    advice = (
        "Move them there with `.movedim(-1, 1)`" if is_channels_last else "Check `num_features`"
    )
    raise ValueError(
        context.format_error(
            f"expected {expected} channels in dimension 1, got input of shape {tuple(x.shape)}. "
            + advice
        )
    )


def create_device_error(
    context: SyncContext, x: Tensor, other: Tensor, name: str = "a parameter or buffer"
) -> ValueError:
    return ValueError(
        context.format_error(
            f"the input is on {x.device}, but {name} is on {other.device}. "
            f"Move it with `.to('{x.device}')`"
        )
    )


def validate_operands(
    context: SyncContext,
    operands: Operands,
    running: Running | None,
    eps: float,
    shared_buffers: bool,
) -> Operands:
    """Check a call whose input has passed `check_input`, and expand its mask and residual to fit.

    `shared_buffers` is true in a replica, whose buffers may lie on another device than its input.
    """
    x, weight, bias, residual, mask, *options = operands
    if mask is not None:
        mask = validate_mask(context, x, mask)
    if residual is not None:
        x, residual = _validate_residual(context, x, residual)
    if not is_compiling():
        check_options(context, eps, running and running.momentum)
        if is_jit_tracing():  # sizes are traced values there, and must not be compared
            return Operands(x, weight, bias, residual, mask, *options)  # type: ignore[arg-type]
    if x.shape[1] == 0:
        raise ValueError(context.format_error(f"input of shape {tuple(x.shape)} has no channels"))
    for parameter in (weight, bias):
        if parameter is not None:
            _check_vector(context, x.shape[1], parameter, DTYPES, x)
    if running is not None:
        reference = running.mean if shared_buffers else x
        check_running(
            context, running, context.whole_channels or x.shape[1], reference, shared_buffers
        )
    return Operands(x, weight, bias, residual, mask, *options)  # type: ignore[arg-type]


def check_running(
    context: SyncContext, running: Running, channels: int, reference: Tensor, shared_buffers: bool
) -> None:
    for buffer in running[:2]:
        _check_vector(context, channels, buffer, RUNNING_DTYPES, reference)
    if (counter := running.counter) is not None:
        if counter.dtype != torch.int64 or counter.numel() != 1:
            reason = f"its batch counter is {counter.dtype} of shape {tuple(counter.shape)}"
            raise ValueError(context.format_error(f"{reason}. Make it one int64"))
        if counter.device != reference.device and not shared_buffers:
            raise create_device_error(context, reference, counter)


def check_options(context: SyncContext, eps: Any, momentum: Any) -> None:
    if not (_is_number(eps) and 0 <= eps < math.inf):
        raise ValueError(
            context.format_error(f"`eps` must be a finite number of 0 or more, not {eps!r}")
        )
    if momentum is not None and not (_is_number(momentum) and abs(momentum) < math.inf):
        reason = f"`momentum` must be a finite number or None, not {momentum!r}"
        raise ValueError(context.format_error(reason))


def check_storage(context: SyncContext, tensors: Iterable[Tensor | None]) -> None:
    for tensor in tensors:
        if (
            tensor is not None
            and not is_jit_tracing()
            and has_memory(tensor)
            and not fits_storage(tensor)
        ):
            raise SyncNormError(
                context.format_error(
                    f"a tensor of shape {tuple(tensor.shape)} has a storage of only "
                    f"{tensor.untyped_storage().nbytes()} bytes, so something has freed it. "
                    "With FSDP, compute the loss from the outputs of the sharded module "
                    "rather than from values taken by a hook"
                )
            )


def check_no_dtensor(context: SyncContext, tensors: Iterable[Tensor | None]) -> None:
    """Unless the input is a DTensor, no other argument may be one."""
    if any(is_dtensor(tensor) for tensor in tensors):
        reason = "`input` is a Tensor, but a parameter, buffer, mask or residual is a DTensor"
        raise TypeError(
            context.format_error(f"{reason}. Convert `input` with `DTensor.from_local`")
        )


def resolve_negation(operands: Operands, running: Running | None) -> Operands:
    """Kernels cannot see a lazy negation, so apply it. Buffers change, and operands are copied."""
    for buffer in (running or ())[:2]:
        if buffer.is_neg():
            buffer.data = buffer.resolve_neg()
    return Operands._make(
        each.resolve_neg() if isinstance(each, Tensor) and each.is_neg() else each
        for each in operands
    )


def describe_tensor(tensor: Tensor | None) -> Description:
    return None if tensor is None else (tensor.shape, tensor.dtype, tensor.device)


def restore_saved_tensors(
    context: SyncContext, saved: Sequence[Any], descriptions: Sequence[Description]
) -> tuple[Any, ...]:
    """Saved tensors in the dtypes and on the devices that forward saw, whatever hooks did.

    Each description starts with the shape, dtype and device. Any further entries are ignored.
    """
    check_storage(context, saved)
    restored = []
    for tensor, expected in zip(saved, descriptions, strict=True):
        if expected is not None and describe_tensor(tensor) != expected[:3]:
            shape, dtype, device = expected[:3]
            if tensor.shape != shape:
                raise SyncNormError(
                    context.format_error(
                        f"a tensor that had shape {tuple(shape)} in forward has shape "
                        f"{tuple(tensor.shape)} in backward. Look for an assignment to `.data`, "
                        "or for a hook on saved tensors"
                    )
                )
            with torch.enable_grad():  # backward may have to differentiate by it
                tensor = tensor.to(device, dtype)
        restored.append(tensor)
    return tuple(restored)


def check_gradient(context: SyncContext, x: Tensor, grad: Tensor) -> None:
    check_storage(context, [grad])
    if grad.shape != x.shape or grad.device != x.device:
        raise SyncNormError(
            context.format_error(
                f"an output of shape {tuple(x.shape)} on {x.device} got a gradient of shape "
                f"{tuple(grad.shape)} on {grad.device}. Look for a hook that changes it"
            )
        )


def _is_number(value: Any) -> bool:
    return isinstance(value, float | Real) or (isinstance(value, Tensor) and value.numel() == 1)


def _check_vector(
    context: SyncContext,
    channels: int,
    vector: Tensor,
    dtypes: tuple[torch.dtype, ...],
    reference: Tensor,
) -> None:
    if not isinstance(vector, Tensor) or vector.dtype not in dtypes:
        actual = vector.dtype if isinstance(vector, Tensor) else type(vector).__name__
        reason = f"a parameter or buffer is {actual}. Cast the model with `.float()`"
        raise TypeError(context.format_error(reason))
    if vector.shape != (channels,):
        raise ValueError(
            context.format_error(
                f"the input has {channels} channels, but a parameter or buffer has shape "
                f"{tuple(vector.shape)}. Give each one value per channel"
            )
        )
    if vector.device != reference.device:
        raise create_device_error(context, reference, vector)


def to_boolean_mask(mask: Tensor, format_error: Callable[[str], str]) -> Tensor:
    """A mask of zeros and ones as a boolean one. That waits for its device, to check its values.

    `format_error` builds the full error message from a reason.
    """
    if not isinstance(mask, Tensor):
        raise TypeError(
            format_error(f"the mask must be a boolean tensor, not {type(mask).__name__}")
        )
    if mask.dtype == torch.bool:
        return mask
    is_binary = ((mask == 0) | (mask == 1)).all()
    if is_compiling():  # Dynamo turns this statement into an operator
        assert is_binary, "syncnorm got a mask with values other than 0 and 1"
    elif has_memory(is_binary) and not (mask.is_meta or is_jit_tracing() or is_binary):
        reason = "the mask holds values other than 0 and 1"
        advice = "Pass a boolean one, true for real values, and not one that is added to scores"
        raise ValueError(format_error(f"{reason}. {advice}"))
    return mask != 0


def check_elementwise_mask(context: SyncContext, x: Tensor, mask: Tensor) -> Tensor:
    """`mask` as a boolean tensor that broadcasts to the shape of `x`."""
    mask = _validate_mask_type(context, x, mask)
    if not _is_broadcastable(mask, tuple(x.shape)):
        reason = f"a mask of shape {tuple(mask.shape)} does not broadcast to {tuple(x.shape)}"
        raise ValueError(
            context.format_error(f"{reason}. Add the dimensions that it lacks: `[..., None]`")
        )
    check_mask_alignment(context, mask, tuple(x.shape))
    return mask


def validate_mask(context: SyncContext, x: Tensor, mask: Tensor) -> Tensor:
    """`mask` as a boolean tensor with the shape of `x` less its channels."""
    mask, expected = _validate_mask_type(context, x, mask), (x.shape[0], *x.shape[2:])
    squeezed = mask.squeeze(1) if mask.dim() == x.dim() else mask
    if not _is_broadcastable(squeezed, expected):
        raise ValueError(
            context.format_error(
                f"a mask of shape {tuple(mask.shape)} does not fit input of shape "
                f"{tuple(x.shape)}. Give it shape {expected}, or one that broadcasts to "
                f"{(expected[0], 1, *expected[1:])}"
            )
        )
    check_mask_alignment(context, squeezed, expected)
    return squeezed.expand(expected)


def check_mask_alignment(context: SyncContext, mask: Tensor, shape: tuple[int, ...]) -> None:
    """A mask broadcasts over the last dimensions. Raise if it may be meant for the first ones."""
    if mask.dim() >= len(shape) or mask.numel() < 2:
        return
    key = id(context) if is_compiling() else context, mask.dim(), len(shape)
    if any(size != 1 and size != other for size, other in zip(mask.shape, shape, strict=False)):
        _update_alignment(*key, True)
    elif not _update_alignment(*key, False):
        reason = f"a mask of shape {tuple(mask.shape)} fits both the first and the last dimensions"
        advice = "Pass `mask[..., None]` for the first, or `mask[None]` for the last"
        raise ValueError(context.format_error(f"{reason} of {shape}. {advice}"))


_aligned_masks: WeakKeyDictionary[SyncContext, set[tuple[int, int]]] = WeakKeyDictionary()


@assume_constant_result
def _update_alignment(context: SyncContext | int, mask_ndim: int, ndim: int, is_last: bool) -> bool:
    """Whether this call or an earlier one had a mask that fits only the last dimensions."""
    context = NormContext.find_by_id(context) if isinstance(context, int) else context
    aligned = _aligned_masks.setdefault(context, set())
    if is_last:
        aligned.add((mask_ndim, ndim))
    return (mask_ndim, ndim) in aligned


def _validate_mask_type(context: SyncContext, x: Tensor, mask: Tensor) -> Tensor:
    mask = to_boolean_mask(mask, context.format_error)
    if mask.device != x.device:
        raise create_device_error(context, x, mask, "the mask")
    return mask


def _validate_residual(context: SyncContext, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """`x` and `residual` in the shape and dtype that their sum would have."""
    if not isinstance(residual, Tensor) or residual.dtype not in DTYPES:
        actual = residual.dtype if isinstance(residual, Tensor) else type(residual).__name__
        raise TypeError(
            context.format_error(f"residual must be a floating-point tensor, got {actual}")
        )
    if residual.device != x.device:
        raise create_device_error(context, x, residual, "the residual")
    if residual.dtype != x.dtype:
        dtype = torch.result_type(x, residual)
        x, residual = x.to(dtype), residual.to(dtype)
    if residual.shape == x.shape:
        return x, residual
    if not _is_broadcastable(residual, tuple(x.shape)):
        raise ValueError(
            context.format_error(
                f"a residual of shape {tuple(residual.shape)} cannot be added to an output of "
                f"shape {tuple(x.shape)}. Give it the shape of the input"
            )
        )
    return x, residual.expand(x.shape)


def _is_broadcastable(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    return tensor.dim() <= len(shape) and all(
        size == expected_size or size == 1 for size, expected_size in sizes
    )
