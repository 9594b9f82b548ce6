"""Cross entropy as a quotient of two sums over all ranks: of the losses and of the weights."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from syncnorm.backends.operands import get_compute_dtype
from syncnorm.ops import reductions
from syncnorm.ops.context import NormContext

_REDUCTION_SUM = 2  # ATen's code for `reduction="sum"`


def compute_cross_entropy(
    context: NormContext,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
) -> Tensor:
    reductions.check_not_in_replica(context)
    reductions.check_dtype(context, logits, allow_integers=False)
    reductions.check_local_tensor(context, target)
    if not 0 <= label_smoothing <= 1:
        problem = f"`label_smoothing` must be between 0 and 1, not {label_smoothing!r}"
        raise ValueError(context.format_error(problem))

    compute_dtype = get_compute_dtype(logits)
    is_autocast = not logits.is_meta and torch.is_autocast_enabled(logits.device.type)
    dtype = compute_dtype if is_autocast else logits.dtype
    if target.is_floating_point():
        dtype = torch.promote_types(dtype, target.dtype)
        sums = _sum_soft_losses(logits.to(dtype), target, weight, ignore_index, label_smoothing)
    elif dtype == compute_dtype and _has_class_indices(logits, target):
        log_probabilities = logits.log_softmax(1, dtype=dtype)
        weight = _cast_weight(weight, dtype)
        sums = _sum_with_nll_kernel(
            log_probabilities, target, weight, ignore_index, label_smoothing
        )
    else:
        sums = _sum_unreduced_losses(
            logits.to(dtype), target, weight, ignore_index, label_smoothing
        )
    return reductions.divide_global_sums(context, *sums, dtype)


def _has_class_indices(logits: Tensor, target: Tensor) -> bool:
    """Whether the shapes are valid for ATen's kernels. `F.cross_entropy` checks all others."""
    if logits.dim() < 2 or target.dtype != torch.int64 or logits.numel() == 0:
        return False
    return target.shape == (logits.shape[0], *logits.shape[2:])


def _sum_with_nll_kernel(
    log_probabilities: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
) -> tuple[Tensor, Tensor]:
    """The kernel behind `F.nll_loss` also returns the total weight, so no extra pass is needed."""
    kernel = torch.ops.aten.nll_loss_forward
    if target.dim() > 1:
        kernel = torch.ops.aten.nll_loss2d_forward
    if target.dim() not in (1, 3):
        log_probabilities = log_probabilities.flatten(2).unsqueeze(2)
        target = target.flatten(1).unsqueeze(1)
    loss_sum, weight_sum = kernel(log_probabilities, target, weight, _REDUCTION_SUM, ignore_index)
    if label_smoothing:
        if weight is not None:
            log_probabilities = log_probabilities * weight.view(-1, *[1] * (target.dim() - 1))
        class_sums = log_probabilities.sum(1).masked_fill(target == ignore_index, 0)
        uniform_loss_sum = -class_sums.sum() / log_probabilities.shape[1]
        loss_sum = (1 - label_smoothing) * loss_sum + label_smoothing * uniform_loss_sum
    return loss_sum, weight_sum


def _sum_soft_losses(
    logits: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, label_smoothing: float
) -> tuple[Tensor, Tensor]:
    """For class probabilities, PyTorch divides by the number of targets, whatever `weight` is."""
    if logits.dtype == torch.float16 and weight is not None:  # one weighted loss may overflow
        logits = logits.float()
    losses = F.cross_entropy(
        logits,
        target,
        _cast_weight(weight, logits.dtype),
        ignore_index=ignore_index,
        reduction="none" if logits.dtype == torch.float16 else "sum",  # the sum would overflow
        label_smoothing=label_smoothing,
    )
    loss_sum = losses.sum(dtype=get_compute_dtype(losses))
    target_count = math.prod([logits.shape[0], *logits.shape[2:]]) if logits.dim() > 1 else 1
    return loss_sum, torch.ones_like(loss_sum, dtype=torch.int64) * target_count


def _sum_unreduced_losses(
    logits: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, label_smoothing: float
) -> tuple[Tensor, Tensor]:
    """For unusual shapes, and for 16 bits, in which the kernel's total weight is inexact."""
    dtype = get_compute_dtype(logits)
    if logits.dtype == torch.float16 and label_smoothing:  # the sum over the classes may overflow
        logits = logits.to(dtype)
    losses = F.cross_entropy(
        logits,
        target,
        _cast_weight(weight, logits.dtype) if label_smoothing else None,
        ignore_index=ignore_index,
        reduction="none",
        label_smoothing=label_smoothing,
    )
    # The indices are flat, because indexing with a 0-dimensional tensor waits for the device.
    indices = target.long().flatten()
    is_counted = indices != ignore_index
    if weight is None:
        return losses.sum(dtype=dtype), is_counted.sum()
    class_weights = weight.to(dtype).view(logits.shape[min(1, logits.dim() - 1)])
    target_weights = torch.where(is_counted, class_weights[torch.where(is_counted, indices, 0)], 0)
    if not label_smoothing:  # weighting in `dtype` cannot overflow, and needs no copy of `logits`
        losses = losses.flatten() * target_weights
    return losses.sum(dtype=dtype), target_weights.sum()


def _cast_weight(weight: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if weight is None else weight.to(dtype)
