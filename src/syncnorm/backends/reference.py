"""The backend in PyTorch operators. It specifies the others, and runs on any device."""

import math

import torch
from torch import Tensor

from syncnorm import messages
from syncnorm.backends.activations import activate, compute_activation_gradient
from syncnorm.backends.interface import Backend, Running
from syncnorm.backends.operands import (
    Operands,
    as_float64,
    broadcast_to_input,
    subtract_mean,
    sum_by_channel,
    zero_padding,
)
from syncnorm.messages import Moments, get_float64_device, has_float64


class ReferenceBackend(Backend):
    """Computes in float64, or in float32 around a split mean on a device that has no float64."""

    name = "reference"

    def compute_moments(self, operands: Operands, tag: int, without_grad: bool) -> Tensor:
        return compute_moments(operands._replace(x=upcast(operands.x)), tag, without_grad)

    def merge_moments(
        self, gathered: Tensor, eps: float, running: Running | None, error_counts: Tensor | None
    ) -> Tensor:
        merged = messages.merge_messages(gathered)
        pooled = count, mean, _ = messages.get_moments(merged)
        is_synchronized = ~merged[..., messages.TAG].isnan().any()
        non_finite = update_if_safe(running, pooled, is_synchronized)
        one_value = is_synchronized & (count.max() == 1)
        if error_counts is not None:
            error_counts += torch.stack([non_finite, one_value, ~is_synchronized])
        flags = (
            non_finite * messages.NON_FINITE
            + one_value * messages.ONE_VALUE
            + ~is_synchronized * messages.DESYNCHRONIZED
            + merged[..., messages.RANKS_WITHOUT_GRAD].any() * messages.PEER_WITHOUT_GRAD
        )
        return messages.pack(flags, 0, count, mean, compute_invstd(pooled, is_synchronized, eps))

    def convert_running_statistics(self, mean: Tensor, var: Tensor, eps: float) -> Tensor:
        return messages.pack(0, 0, 0, as_float64(mean), 1 / (as_float64(var) + eps).sqrt())

    def normalize(self, operands: Operands, statistics: Tensor) -> Tensor:
        z = _compute_preactivation(operands, statistics)
        return _cast_like_input(activate(z, operands.activation), operands)

    def reduce_gradients(
        self, operands: Operands, grad: Tensor, statistics: Tensor, tag: int
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        mean, invstd = messages.split_values(statistics)
        grad = _compute_preactivation_gradient(operands, grad, statistics)
        deviations = zero_padding(subtract_mean(upcast(operands.x), mean), operands.mask)
        total, product = _compute_sums(grad, operands), _compute_sums(grad * deviations, operands)
        scale, product = _compute_scale(operands, statistics), product * invstd
        message = messages.pack(tag, 0, 0, -scale * total, -scale * invstd * product / 2)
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
        grad = _compute_preactivation_gradient(operands, grad, statistics)
        grad_x = grad * broadcast_to_input(_compute_scale(operands, statistics), grad)
        if gathered is not None:
            count = messages.get_count(source).clamp(min=1)
            total = sum_checked_messages(gathered, error_counts) / count
            grad_mean, grad_var = messages.split_values(total)
            deviations = subtract_mean(upcast(operands.x), messages.split_values(source)[0])
            grad_x += broadcast_to_input(grad_mean, grad) + deviations * broadcast_to_input(
                2 * grad_var, grad
            )
        grad_residual = None if operands.residual is None else _cast_like_input(grad, operands)
        return _cast_like_input(grad_x, operands), grad_residual


def compute_moments(operands: Operands, tag: float | Tensor, without_grad: bool) -> Tensor:
    """The forward message of `compute_two_pass_moments`."""
    return messages.pack(tag, without_grad, *compute_two_pass_moments(operands))


def compute_two_pass_moments(operands: Operands) -> Moments:
    """Float64 moments that are summed in the dtype of `x`. The operands need not be dense."""
    x, mask, per_sample = operands.x, operands.mask, operands.per_sample
    if mask is None:
        positions = math.prod(x.shape[2:]) * (1 if per_sample else x.shape[0])
        count = torch.full((), positions, dtype=torch.float64, device=get_float64_device(x.device))
    else:
        count = as_float64(sum_by_channel(mask.unsqueeze(1).long(), per_sample))
    divisor = count.clamp(min=1)
    # A second pass, around a rough mean, avoids the cancellation of a large mean.
    rough_mean = _compute_sums(zero_padding(x, mask), operands) / divisor
    deviations = zero_padding(subtract_mean(x, rough_mean), mask)
    error = _compute_sums(deviations, operands) / divisor
    m2 = _compute_sums(deviations * deviations, operands) - count * error * error
    return Moments(count, rough_mean + error, m2.clamp(min=0))


def compute_invstd(pooled: Moments, is_synchronized: Tensor, eps: float) -> Tensor:
    """NaN where the variance is not finite, and everywhere unless `is_synchronized`."""
    count, _, m2 = pooled
    invstd = 1 / (m2 / count.clamp(min=1) + eps).sqrt()
    invstd = torch.where(count > 0, invstd, 0)  # no values and no eps must not give 0 * inf
    return torch.where(is_synchronized & m2.isfinite(), invstd, float("nan"))


def update_if_safe(running: Running | None, pooled: Moments, is_synchronized: Tensor) -> Tensor:
    """The guarded update of `merge_moments`. Returns whether it was skipped as not finite."""
    if running is None:
        return torch.zeros_like(is_synchronized)
    mean, var = _compute_running_values(*pooled)
    finite = (_fits_dtype(mean, running.mean) & _fits_dtype(var, running.var)).all()
    _update_running(running, mean, var, is_synchronized & finite & (pooled.count.max() > 1))
    return is_synchronized & ~finite


def sum_checked_messages(gathered: Tensor, error_counts: Tensor | None) -> Tensor:
    """The sum of backward messages. If their tags differ it is NaN, and that is counted."""
    total = messages.sum_messages(gathered)
    desynchronized = total[..., messages.TAG].isnan().any()
    if error_counts is not None:
        error_counts[messages.COUNTED_FLAGS - 1] += desynchronized
    return torch.where(desynchronized, torch.nan, total)


def _compute_scale(operands: Operands, statistics: Tensor) -> Tensor:
    invstd = messages.split_values(statistics)[1]
    return invstd if operands.weight is None else invstd * as_float64(operands.weight)


def upcast(x: Tensor) -> Tensor:
    return x.double() if has_float64(x.device) else x.float()


def _compute_sums(x: Tensor, operands: Operands) -> Tensor:
    return as_float64(sum_by_channel(x, operands.per_sample))


def _compute_preactivation(operands: Operands, statistics: Tensor) -> Tensor:
    """`norm(x) + residual`, in the dtype of `upcast`."""
    x = zero_padding(upcast(operands.x), operands.mask)
    z = subtract_mean(x, messages.split_values(statistics)[0]) * broadcast_to_input(
        _compute_scale(operands, statistics), x
    )
    if operands.bias is not None:
        z = z + broadcast_to_input(operands.bias, x)
    if operands.residual is not None:
        z = z + zero_padding(operands.residual, operands.mask)
    return z


def _compute_preactivation_gradient(operands: Operands, grad: Tensor, statistics: Tensor) -> Tensor:
    grad = upcast(grad)
    if operands.activation.kind:
        z = _compute_preactivation(operands, statistics)
        grad = compute_activation_gradient(grad, z, operands.activation)
    return zero_padding(grad, operands.mask)


def _cast_like_input(upcast_values: Tensor, operands: Operands) -> Tensor:
    return torch.empty_like(operands.x).copy_(zero_padding(upcast_values, operands.mask))


def _cast_like(vector: Tensor, parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else vector.to(parameter.dtype).to(parameter.device, copy=True)


def _compute_running_values(count: Tensor, mean: Tensor, m2: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the unbiased variance. Several are averaged, over those with two values."""
    var = m2 / (count - 1).clamp(min=1)
    if mean.dim() == 1:
        return mean, var
    share = (count > 1).double() / (count > 1).sum().clamp(min=1)
    return (mean * share).sum(0), (var * share).sum(0)


def _fits_dtype(vector: Tensor, buffer: Tensor) -> Tensor:
    return vector.abs() <= torch.finfo(buffer.dtype).max


def _update_running(running: Running, mean: Tensor, var: Tensor, safe: Tensor) -> None:
    counter = running.counter
    factor: float | Tensor = running.momentum or 0.0
    if counter is not None:
        if running.momentum is None:
            factor = 1 / (as_float64(counter) + 1)
        counter += safe.to(counter.device)
    for buffer, value in ((running.mean, mean), (running.var, var)):
        old = as_float64(buffer)
        buffer.copy_(torch.where(safe, (1 - factor) * old + factor * value, old).to(buffer.dtype))
