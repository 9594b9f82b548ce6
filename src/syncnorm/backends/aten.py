"""The `aten` backend: native operators, for accelerators that do not run the Triton kernels.

Two of PyTorch's batch-norm primitives reduce, and the rest is elementwise. The per-channel steps
are the reference's, rewritten for few launches: each operator in them is one.

The primitives take (outer, channels, inner) blocks, and pick their channels-last kernels if `inner`
is one. They see `per_sample` input as one sample of N * C channels.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from syncnorm.backends import reference
from syncnorm.backends.activations import IDENTITY, RELU, activate, compute_activation_gradient
from syncnorm.backends.interface import Backend, Running
from syncnorm.backends.operands import DTYPES, Operands, get_compute_dtype, sum_by_channel
from syncnorm.errors import SyncNormError
from syncnorm.messages import (
    COUNTED_FLAGS,
    DESYNCHRONIZED,
    HEADER_SIZE,
    NON_FINITE,
    ONE_VALUE,
    PEER_WITHOUT_GRAD,
    TAG,
    has_float64,
)

# With an eps of zero, a variance of zero and an infinite one would have the same inverse deviation.
_SMALLEST_EPS = 2.0**-120
_select = torch.ops.aten.threshold_backward.grad_input
_squared_difference = torch.ops.aten.mse_loss.default  # with a reduction of 0, which means none


def load(device: torch.device, dtype: torch.dtype) -> Backend:
    if dtype not in DTYPES:
        raise SyncNormError(f"PyTorch's batch-norm primitives take {list(DTYPES)}")
    if not has_float64(device):
        raise SyncNormError(f"{device} has no float64")
    if not has_primitives(device):
        raise SyncNormError(f"PyTorch has no batch-norm primitives on {device.type}")
    return AtenBackend()


def supports_device(device: torch.device) -> bool:
    """Whether `device` is an accelerator that can run these kernels."""
    accelerator = torch.accelerator.current_accelerator()
    known = device.type == "cuda" or (accelerator is not None and device.type == accelerator.type)
    return known and has_float64(device) and has_primitives(device)


@torch.no_grad()
def has_primitives(device: torch.device) -> bool:
    """Runs the real passes in both layouts, since a device may reject only some arguments."""
    if device.type == "cuda":  # ROCm too
        return True
    backend = AtenBackend()
    try:
        for inner in (1, 2):
            x = torch.ones(2, 2, inner, dtype=torch.float32, device=device)
            operands = Operands(x, x[0, :, 0], x[0, :, 0])
            running = Running(x.new_zeros(2), x.new_ones(2), None, 0.1)
            statistics = backend.merge_moments(
                backend.compute_moments(operands, 0, False).repeat(2, 1), 1, running, None
            )
            y = backend.normalize(operands, statistics)
            message = backend.reduce_gradients(operands, y, statistics, 0)[0]
            backend.compute_input_gradient(operands, y, statistics, statistics, message[None], None)
    except RuntimeError:  # NotImplementedError is one
        return False
    return True


class AtenBackend(reference.ReferenceBackend):
    """Passes over the data run in the working dtype, and per-channel steps in float64."""

    name = "aten"

    @torch.no_grad()  # the one pass that callers run outside an autograd function
    def compute_moments(self, operands: Operands, tag: int, without_grad: bool) -> Tensor:
        x, mask, per_sample = operands.x, operands.mask, operands.per_sample
        outer, _, inner = operands.block
        shape, positions = x.shape[0 if per_sample else 1 : 2], outer * inner
        # Filling with the count also prepares the product of count and variance.
        message = x.new_full(
            (*shape[:-1], HEADER_SIZE + 2 * shape[-1]), positions, dtype=torch.float64
        )
        tags, ranks_without_grad, count, mean, m2 = _split_fields(message)
        tags.fill_(tag)
        ranks_without_grad.fill_(without_grad)
        if not x.numel():
            return message
        divisor: Tensor | int = positions
        if mask is None and positions < 2**31:  # the primitive counts in 32 bits
            rough_mean, invstd = torch.batch_norm_stats(
                _as_block(x, operands, x.dtype), _SMALLEST_EPS
            )
            if x.dtype != rough_mean.dtype:  # float32 has digits to spare for 16-bit values
                mean.copy_(_reshape_result(rough_mean, shape))
                m2.div_(_reshape_result(invstd, shape).square_())
                return message
        else:
            if mask is not None:
                flat = mask.reshape(*shape[:-1], -1)
                torch.sum(flat, -1, keepdim=True, dtype=torch.float64, out=count)
                divisor = count.clamp(min=1)
                upcast_values = torch.empty_like(x, dtype=get_compute_dtype(x))
                x = _zero_unless(mask.unsqueeze(1), x, out=upcast_values)
            x = x.to(get_compute_dtype(x))
            rough_mean = torch.div(sum_by_channel(x, per_sample), divisor, out=x.new_empty(shape))
        # A second pass, around the rough mean, avoids the cancellation of a large mean.
        rough_mean = _reshape_result(rough_mean, shape)
        deviations = _zero_padding(x - _expand_to_input(rough_mean, x), mask, in_place=True)
        total, squares = _compute_sums(deviations, x, rough_mean, operands)
        error = torch.div(total, divisor, out=mean)
        torch.addcmul(squares, error, total, value=-1, out=m2).clamp_(min=0)
        mean += rough_mean
        return message

    def merge_moments(
        self, gathered: Tensor, eps: float, running: Running | None, error_counts: Tensor | None
    ) -> Tensor:
        """With `error_counts`, the flags field is not written."""
        allocate = gathered.new_zeros if running is None else gathered.new_empty
        error_flags = allocate(COUNTED_FLAGS, dtype=torch.bool)
        non_finite, one_value, desynchronized = error_flags.unbind()
        tags, _, counts, means, m2s = _split_fields(gathered)
        torch.any(_find_differing_tags(tags), out=desynchronized)

        statistics = gathered.sum(0)  # from here on it is turned into the result, in place
        flags, without_grad, count, mean, m2 = _split_fields(statistics)
        divisor = count.clamp(min=1)
        if gathered.shape[0] > 1:
            torch.sum(means * (counts / divisor), 0, out=mean)
            torch.sum(torch.addcmul(m2s, _squared_difference(means, mean, 0), counts), 0, out=m2)
        # A count of NaN is neither one nor more than one, so differing tags set no other flag.
        count.masked_fill_(desynchronized, math.nan)
        largest = count[0] if gathered.dim() == 2 else count.max()
        torch.eq(largest, 1, out=one_value)
        # With no values this is infinite, so that the inverse deviation is zero.
        var_and_eps = m2.nan_to_num_(math.nan, math.nan).add(divisor, alpha=eps).div_(count)
        if not eps:
            var_and_eps.masked_fill_(count == 0, math.inf)

        if running is not None:
            m2.div_(count.sub(1).clamp_(min=1))
            batch = (
                statistics[HEADER_SIZE:]
                if gathered.dim() == 2
                else _average_samples(statistics[:, HEADER_SIZE:], count)
            )
            limit = min(torch.finfo(running.mean.dtype).max, torch.finfo(running.var.dtype).max)
            finite = torch.linalg.vector_norm(batch, math.inf).le(limit)
            torch.eq(finite, desynchronized, out=non_finite)  # true if neither is set
            _update_running(running, batch, largest.gt(1).logical_and_(finite))
        if error_counts is not None:
            error_counts.add_(error_flags)
        else:
            flags.copy_(
                non_finite * NON_FINITE + one_value * ONE_VALUE + desynchronized * DESYNCHRONIZED
            )
            flags.add_(without_grad.any(), alpha=PEER_WITHOUT_GRAD)
            without_grad.zero_()
        torch.rsqrt(var_and_eps, out=m2)
        return statistics

    def normalize(self, operands: Operands, statistics: Tensor) -> Tensor:
        mean, invstd = _split_fields(statistics)[HEADER_SIZE:]
        z = _compute_preactivation(operands, mean, _compute_scale(operands, invstd))
        return _as_result(activate(z, operands.activation), operands)

    def reduce_gradients(
        self, operands: Operands, grad: Tensor, statistics: Tensor, tag: int
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        mean, invstd = _split_fields(statistics)[HEADER_SIZE:]
        x, scale = operands.x, _compute_scale(operands, invstd)
        dz = _compute_preactivation_gradient(operands, grad, mean, scale)
        dz = _zero_padding(dz, operands.mask)
        center = mean.to(scale.dtype).contiguous()
        total, product = _compute_sums(dz, _zero_padding(x, operands.mask), center, operands)
        if x.dtype is torch.float32:  # the digits of the mean that `center` has dropped
            product = torch.addcmul(product, center - mean, total)
        product = torch.mul(product, invstd, out=torch.empty_like(scale))

        message = torch.zeros_like(statistics)
        tags, _, _, grad_mean, grad_var = _split_fields(message)
        tags.fill_(tag)
        grad_mean.addcmul_(scale, total, value=-1)
        grad_var.addcmul_(scale, product * invstd, value=-0.5)
        if operands.per_sample:
            total, product = total.sum(0), product.sum(0)
        return message, _cast_like(product, operands.weight), _cast_like(total, operands.bias)

    def compute_input_gradient(
        self,
        operands: Operands,
        grad: Tensor,
        statistics: Tensor,
        source: Tensor,
        gathered: Tensor | None,
        error_counts: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        _, _, count, mean, invstd = _split_fields(statistics)
        x, scale = operands.x, _compute_scale(operands, invstd)
        dz = _compute_preactivation_gradient(operands, grad, mean, scale)
        grad_x = torch.empty_like(x)
        if gathered is None:
            torch.mul(dz, _expand_to_input(scale, x), out=grad_x)
        else:
            if source is not statistics:
                _, _, count, mean, _ = _split_fields(source)
            desynchronized = _count_desynchronized(gathered, error_counts)
            divisor = count.clamp(min=1).masked_fill_(desynchronized, math.nan)
            total = gathered[0] if gathered.shape[0] == 1 else gathered.sum(0)
            per_value = torch.div(total, divisor, out=scale.new_empty(total.shape))
            grad_mean, grad_var = _split_fields(per_value)[HEADER_SIZE:]
            through_statistics = _apply_affine(x, mean, grad_var, grad_mean, factor=2)
            torch.addcmul(through_statistics, dz, _expand_to_input(scale, x), out=grad_x)
        grad_residual = None if operands.residual is None else _as_result(dz, operands, copy=True)
        return _zero_padding(grad_x, operands.mask, in_place=True), grad_residual


def _apply_affine(
    x: Tensor,
    mean: Tensor,
    slope: Tensor,
    offset: Tensor | None,
    factor: int = 1,
    out: Tensor | None = None,
) -> Tensor:
    """`(x - mean) * slope * factor + offset`, computed in the dtype of `slope`.

    Input of that dtype is centered first, so that a large mean costs it no digits.
    """
    if x.dtype is slope.dtype:
        center = mean.to(x.dtype)
        x = out = torch.sub(x, _expand_to_input(center, x), out=out)
        mean = mean - center
    offset = slope.new_zeros(()) if offset is None else offset
    offset = torch.addcmul(offset, mean, slope, value=-factor, out=torch.empty_like(slope))
    return torch.addcmul(
        _expand_to_input(offset, x), x, _expand_to_input(slope, x), value=factor, out=out
    )


def _compute_scale(operands: Operands, invstd: Tensor) -> Tensor:
    weight = operands.weight
    scale = invstd.new_empty(invstd.shape, dtype=get_compute_dtype(operands.x))
    return scale.copy_(invstd) if weight is None else torch.mul(invstd, weight, out=scale)


def _compute_preactivation(operands: Operands, mean: Tensor, scale: Tensor) -> Tensor:
    """In the layout of `x`. It is rounded to 16 bits at once only if that changes no result."""
    x, _, bias, residual, _, (kind, *_), _ = operands
    final = residual is None and kind in (IDENTITY, RELU)
    z = torch.empty_like(x, dtype=x.dtype if final else scale.dtype)
    _apply_affine(x, mean, scale, bias, out=z)
    return z if residual is None else z.add_(residual)


def _compute_preactivation_gradient(
    operands: Operands, grad: Tensor, mean: Tensor, scale: Tensor
) -> Tensor:
    if operands.activation.kind == RELU:
        z = _compute_preactivation(operands, mean, scale)
        grad = torch.ops.aten.threshold_backward(grad, z, 0)
    elif operands.activation.kind:
        z = _compute_preactivation(operands, mean, scale)
        grad = compute_activation_gradient(grad.to(z.dtype), z, operands.activation)
    return grad


def _compute_sums(
    grad: Tensor, x: Tensor, center: Tensor, operands: Operands
) -> tuple[Tensor, Tensor]:
    """For each channel, the sums of `grad` and of `grad * (x - center)`, in the working dtype."""
    if not x.numel():  # the primitive rejects empty input
        return torch.zeros_like(center), torch.zeros_like(center)
    # Only the channels-last kernel sums 16-bit values in float32, and only if both blocks lie so.
    keeps_digits = operands.inner == 1 and not operands.per_sample and grad.dtype is x.dtype
    dtype, flat = x.dtype if keeps_digits else center.dtype, center.flatten()
    grad, x = _as_block(grad, operands, dtype), _as_block(x, operands, dtype)
    # Neither sum depends on the inverse deviation, so `center` is passed as a placeholder.
    total, product, _, _ = torch.batch_norm_backward_reduce(
        grad, x, flat, flat, None, True, False, False
    )
    return _reshape_result(total, center.shape), _reshape_result(product, center.shape)


def _as_block(data: Tensor, operands: Operands, dtype: torch.dtype) -> Tensor:
    """A view if `data` has the dtype and the layout that the block needs, or else a copy."""
    outer, channels, inner = operands.block
    if operands.per_sample:
        outer, channels, inner = 1, len(data) * channels, outer * inner
        data = data.to(dtype, memory_format=torch.contiguous_format).contiguous()
    else:
        dense = data.stride() == operands.x.stride()
        data = data.to(dtype) if dense else torch.empty_like(operands.x, dtype=dtype).copy_(data)
    return data.as_strided((outer, channels, inner), (channels * inner, inner, 1))


def _reshape_result(vector: Tensor, shape: torch.Size) -> Tensor:
    """A primitive's result, with a row for each sample if the operands are `per_sample`."""
    return vector if len(shape) == 1 else vector.view(shape)


def _expand_to_input(values: Tensor, x: Tensor) -> Tensor:
    return values.view(*values.shape, *[1] * (x.dim() - 2))


def _zero_padding(data: Tensor, mask: Tensor | None, in_place: bool = False) -> Tensor:
    if mask is None:
        return data
    return _zero_unless(mask.unsqueeze(1), data, out=data if in_place else torch.empty_like(data))


def _as_result(data: Tensor, operands: Operands, copy: bool = False) -> Tensor:
    if copy or data.dtype is not operands.x.dtype:
        data = torch.empty_like(operands.x).copy_(data)
    return _zero_padding(data, operands.mask, in_place=True)


def _cast_like(vector: Tensor, parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else vector.to(parameter.dtype)


def _split_fields(vectors: Tensor) -> Sequence[Tensor]:
    """Views of the three header fields and of the two per-channel parts, from a single operator."""
    channels = (vectors.shape[-1] - HEADER_SIZE) // 2
    return vectors.split_with_sizes((1, 1, 1, channels, channels), -1)


def _zero_unless(condition: Tensor, values: Tensor, out: Tensor) -> Tensor:
    """Like `torch.where(condition, values, 0)`, which would spend a launch on making the zero."""
    _select(values, condition, 0, grad_input=out)
    return out


def _count_desynchronized(gathered: Tensor, error_counts: Tensor | None) -> Tensor:
    """Whether the tags of backward messages differ. If they do, that is counted."""
    differ = _find_differing_tags(gathered.select(-1, TAG))
    desynchronized = differ[0] if differ.shape[0] == 1 else differ.any()
    if error_counts is not None:
        error_counts[COUNTED_FLAGS - 1].add_(desynchronized)
    return desynchronized


def _find_differing_tags(tags: Tensor) -> Tensor:
    """Which tags are not the first one. A tag of NaN differs even from itself."""
    tags = tags if tags.dim() == 1 else tags.flatten()
    return tags.ne(tags if tags.shape[0] <= 1 else tags[0])


def _average_samples(of_samples: Tensor, count: Tensor) -> Tensor:
    """Over the samples that have two values or more."""
    enough = count > 1
    return of_samples.mul(enough).sum(0).div_(enough.sum().clamp_(min=1))


def _update_running(running: Running, batch: Tensor, safe: Tensor) -> None:
    """`batch` holds the means and then the unbiased variances.

    The steps are in float64, so that the buffers round as on a rank with another backend.
    """
    mean, var, counter, momentum = running
    steps = batch - torch.cat([mean, var])
    _zero_unless(safe, steps, out=steps)
    if counter is not None:
        counter += safe
        if momentum is None:
            steps, momentum = steps.div_(counter.clamp(min=1)), 1.0
    for buffer, step in zip((mean, var), steps.chunk(2), strict=True):
        buffer.add_(step, alpha=momentum or 0.0)
