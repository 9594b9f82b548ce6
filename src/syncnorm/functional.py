"""Functions that pool over ranks, and are differentiable across them.

Every rank of the group must make the same calls in the same order, and run backward through them.
Inside `syncnorm.local` they use this rank's values alone.

Backward gives each rank the gradient of the sum of all ranks' losses. So a loss that every rank
computes alike from the results, averaged by DDP, has exactly the gradient of one process.
"""

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from syncnorm.backends.operands import Operands
from syncnorm.nn.layer import as_base_tensor, is_wrapping_subclass, through_subclass
from syncnorm.ops import gather as joining
from syncnorm.ops import pipeline, reductions, validation
from syncnorm.ops.context import NormContext
from syncnorm.ops.cross_entropy import compute_cross_entropy
from syncnorm.ops.dtensor import is_dtensor
from syncnorm.ops.function_context import get_function_context

__all__ = [
    "amax",
    "amin",
    "batch_norm",
    "cross_entropy",
    "gather",
    "mean",
    "sum",
    "var_mean",
    "whiten",
]


def sum(
    input: Tensor,
    dim: int | Sequence[int] | None = None,
    *,
    keepdim: bool = False,
    mask: Tensor | None = None,
    process_group: Any = None,
    name: str | None = None,
) -> Tensor:
    """`torch.sum` over the values of all ranks. Every rank gets the same result.

    Integers and booleans give an exact int64. Under autocast on an accelerator, 16-bit values give
    a float32, as they do in PyTorch.

    Args:
        input: Ranks may differ in the sizes of the reduced dimensions, and only in those.
        dim: The dimensions to reduce, beside the ranks. None is all of them.
        keepdim: Keep the reduced dimensions, with size one.
        mask: True or 1 for real values; it broadcasts to the shape of `input`. Padding may hold
            anything, and gets a gradient of zero.
        process_group: The ranks to pool over. None is the default group.
        name: Names the call in errors. Ranks that meet with different names get an error.
    """
    context, dims, mask = _prepare_reduction("sum", input, dim, mask, process_group, name)
    result = reductions.compute_sum(context, as_base_tensor(input), dims, mask)
    return result if keepdim else result.squeeze(dims)


def mean(
    input: Tensor,
    dim: int | Sequence[int] | None = None,
    *,
    keepdim: bool = False,
    mask: Tensor | None = None,
    process_group: Any = None,
    name: str | None = None,
) -> Tensor:
    """`torch.mean` over the values of all ranks, however many each holds.

        loss = functional.mean((prediction - depth).abs(), mask=depth > 0)

    Pass the unreduced values: a mean of each rank's mean would weight the ranks alike. The mean
    of no values is NaN, with a gradient of zero. The arguments are those of `sum`.
    """
    context, dims, mask = _prepare_reduction("mean", input, dim, mask, process_group, name)
    result = reductions.compute_mean(context, as_base_tensor(input), dims, mask)
    return result if keepdim else result.squeeze(dims)


def amax(
    input: Tensor,
    dim: int | Sequence[int] | None = None,
    *,
    keepdim: bool = False,
    mask: Tensor | None = None,
    process_group: Any = None,
    name: str | None = None,
) -> Tensor:
    """`torch.amax` over the values of all ranks. Equal maxima share the gradient evenly.

    The maximum of no values is `-inf`, or the smallest integer of the dtype. An infinite result
    has a gradient of zero. The arguments are those of `sum`.
    """
    context, dims, mask = _prepare_reduction("amax", input, dim, mask, process_group, name)
    result = reductions.compute_extreme(context, as_base_tensor(input), dims, mask, is_maximum=True)
    return result if keepdim else result.squeeze(dims)


def amin(
    input: Tensor,
    dim: int | Sequence[int] | None = None,
    *,
    keepdim: bool = False,
    mask: Tensor | None = None,
    process_group: Any = None,
    name: str | None = None,
) -> Tensor:
    """`torch.amin` over the values of all ranks. Equal minima share the gradient evenly.

    The minimum of no values is `inf`, or the largest integer of the dtype. An infinite result
    has a gradient of zero. The arguments are those of `sum`.
    """
    context, dims, mask = _prepare_reduction("amin", input, dim, mask, process_group, name)
    result = reductions.compute_extreme(
        context, as_base_tensor(input), dims, mask, is_maximum=False
    )
    return result if keepdim else result.squeeze(dims)


def gather(
    input: Tensor,
    dim: int = 0,
    *,
    mask: Tensor | None = None,
    process_group: Any = None,
    name: str | None = None,
) -> Tensor:
    """The tensors of all ranks, joined along `dim` in rank order, as a new contiguous tensor.

    Gradients flow back to the rank that each part came from. The hosts wait for each other, to
    learn the sizes, but not for a device. So `torch.compile` breaks its graph at this call, and a
    CUDA graph cannot capture it.

    Args:
        input: Of any dtype. Ranks may differ in its size along `dim`, and only in that.
        dim: The dimension to join along.
        mask: A vector with an entry for each index along `dim`, true or 1 for those to send. The
            host must count them, so it waits for the device that holds the mask.
        process_group: The ranks to join. None is the default group.
        name: As for `sum`.
    """
    context = get_function_context("gather", name, process_group)
    return joining.run_outside_graph(joining.gather_tensor, context, input, dim, mask)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    process_group: Any = None,
    name: str | None = None,
) -> Tensor:
    """`torch.nn.functional.cross_entropy`, with its mean taken over the targets of all ranks.

    Each rank sends two numbers: the sum of its losses, and the total weight of its targets. If no
    rank has a target, the result is NaN with a gradient of zero, as in PyTorch. Sums are in at
    least float32. The result has the dtype of `input`, or at least float32 under autocast.

    Args:
        input: Logits of shape (N, C, ...) or (C,). Ranks may hold different sizes, or nothing.
        target: Class indices, or class probabilities with the shape of `input`.
        weight: One weight for each class.
        ignore_index: Class indices with this value add nothing to the loss or to its divisor.
        label_smoothing: The share of each target that is spread over all classes, from 0 to 1.
        process_group: The ranks to pool over. None is the default group.
        name: As for `sum`.
    """
    context = get_function_context("cross_entropy", name, process_group)
    options = ignore_index, _specialize_float(label_smoothing)
    return compute_cross_entropy(
        context, as_base_tensor(input), as_base_tensor(target), weight, *options
    )


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    mask: Tensor | None = None,
    process_group: Any = None,
    name: str | None = None,
) -> Tensor:
    """`torch.nn.functional.batch_norm` on the batches of all ranks.

    Args:
        input: Shaped (N, C, ...). Ranks may hold different sizes, or nothing.
        running_mean: Updated in place in training, unless the new values would not be finite.
        running_var: Likewise. Both may have any floating dtype, or in training be None.
        weight: One value for each channel. It may differ between ranks, and gets this rank's
            gradient.
        bias: Likewise.
        training: Use the statistics of all ranks. If false, nothing is exchanged.
        momentum: The weight of this batch in the running statistics.
        eps: Added to the variance.
        mask: True or 1 for real values; shaped like `input` without its channels.
        process_group: The ranks to pool over. None is the default group.
        name: Names the call in errors. Ranks that meet with different names get an error.
    """
    context = get_function_context("batch_norm", name, process_group)
    momentum, eps = _specialize_float(momentum), _specialize_float(eps)
    arguments = context, (weight, bias, mask), (running_mean, running_var, training, momentum, eps)
    if is_wrapping_subclass(input):
        return through_subclass(_run_batch_norm, input, *arguments)
    return _run_batch_norm(input, *arguments)


def var_mean(
    input: Tensor,
    dim: int | Sequence[int] | None = None,
    *,
    correction: float = 1,
    keepdim: bool = False,
    mask: Tensor | None = None,
    process_group: Any = None,
    name: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`torch.var_mean` over the values of all ranks. Every rank gets the same variance and mean.

    They are merged in float64, and returned in the dtype of the input. Both are NaN if any value
    is not finite. Equal values have a variance of zero, with a finite gradient.

    Args:
        input: Ranks may differ in the sizes of the reduced dimensions, and only in those.
        dim: The dimensions to reduce, beside the ranks. None is all of them.
        correction: The variance divides by the count less this. If that is not positive, the
            variance is NaN. So is the mean of no values.
        keepdim: Keep the reduced dimensions, with size one.
        mask: True or 1 for real values; it broadcasts to the shape of `input`.
        process_group: The ranks to pool over. None is the default group.
        name: As for `batch_norm`.
    """
    context, dims, mask = _prepare_reduction("var_mean", input, dim, mask, process_group, name)
    correction = _specialize_float(correction)
    reductions.check_correction(context, correction)
    var, mean = _select_reductions(input).var_mean(
        context, as_base_tensor(input), dims, correction, mask
    )
    if not keepdim:
        # PyTorch 2.11's DTensor can squeeze only one dimension at a time.
        for reduced in reversed(dims):
            var, mean = var.squeeze(reduced), mean.squeeze(reduced)
    return var, mean


def whiten(
    input: Tensor,
    dim: int | Sequence[int] | None = None,
    *,
    correction: float = 1,
    eps: float = 1e-8,
    mask: Tensor | None = None,
    process_group: Any = None,
    name: str | None = None,
) -> Tensor:
    """`(input - mean) / sqrt(var + eps)`, with the mean and variance of `var_mean`.

    Padding comes out as zero. So do values that are too few to have a variance, such as the only
    value of all ranks. The arguments are those of `var_mean`.
    """
    context, dims, mask = _prepare_reduction("whiten", input, dim, mask, process_group, name)
    correction, eps = _specialize_float(correction), _specialize_float(eps)
    reductions.check_correction(context, correction)
    if not is_compiling():
        validation.check_options(context, eps, None)
    if is_wrapping_subclass(input):
        return through_subclass(_run_whiten, input, context, dims, correction, eps, mask)
    return _run_whiten(input, context, dims, correction, eps, mask)


def _prepare_reduction(
    function: str,
    x: Tensor,
    dim: int | Sequence[int] | None,
    mask: Tensor | None,
    group: Any,
    name: str | None,
) -> tuple[NormContext, list[int], Tensor | None]:
    """Validate a reduction. Returns its context, its sorted dimensions and a boolean mask."""
    context = get_function_context(function, name, group)
    if function in ("var_mean", "whiten"):
        validation.check_dense_float(context, x)
    else:
        reductions.check_dtype(context, x, allow_integers=function != "mean")
    reductions.check_not_in_replica(context)
    if mask is not None:
        mask = as_base_tensor(validation.check_elementwise_mask(context, x, mask))
    dims = reductions.normalize_dims(context, x, dim)
    if x.dim() - len(dims) > 1 and not is_dtensor(x):
        # Ranks compare the length of the flat message, which does not tell (2, 3) from (3, 2).
        shape = [operator.index(size) for index, size in enumerate(x.shape) if index not in dims]
        context = get_function_context(f"{function} to shape {shape}", name, group)
    return context, dims, mask


def _run_batch_norm(
    x: Tensor,
    context: NormContext,
    tensors: tuple[Tensor | None, Tensor | None, Tensor | None],
    options: tuple[Tensor | None, Tensor | None, bool, float, float],
) -> Tensor:
    weight, bias, mask = tensors
    operands = Operands(as_base_tensor(x), weight, bias, None, as_base_tensor(mask))
    return pipeline.batch_norm(context, operands, *options)


def _run_whiten(
    x: Tensor,
    context: NormContext,
    dims: list[int],
    correction: float,
    eps: float,
    mask: Tensor | None,
) -> Tensor:
    y: Tensor = _select_reductions(x).whiten(
        context, as_base_tensor(x), dims, correction, eps, mask
    )
    return y


def _specialize_float(option: float) -> float:
    """Make a compiled graph treat a float argument as a constant.

    With `dynamic=True` it would be an input, and Dynamo fails if two checkpoints use the same one.
    """
    if not (is_compiling() and isinstance(option, float)):
        return option
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # it is slow to import

    return guard_scalar(option)


def _select_reductions(x: Tensor) -> Any:
    if not is_dtensor(x):
        return reductions
    from syncnorm.ops.dtensor import operations

    return operations
