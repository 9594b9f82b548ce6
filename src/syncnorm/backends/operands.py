"""One rank's arguments of a norm, and operations between its data and per-channel values."""

from typing import Final, NamedTuple

import torch
from torch import Tensor

from syncnorm.backends.activations import NO_ACTIVATION, Activation
from syncnorm.messages import get_float64_device

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
TENSORS: Final = 5  # how many of the fields, from the first, are tensors


class Operands(NamedTuple):
    """`x` is (N, C, ...), and `residual` has its shape and dtype.

    `weight` and `bias` hold a value for each channel, in any floating dtype and stride. `mask` is
    boolean and shaped like `x` without the channel dimension. With `per_sample`, each of the N
    samples has separate statistics.

    Kernels take only `make_dense()` operands, and the sizes below describe only those.
    """

    x: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    residual: Tensor | None = None
    mask: Tensor | None = None
    activation: Activation = NO_ACTIVATION
    per_sample: bool = False

    def make_dense(self) -> "Operands":
        """With `x` and `residual` both contiguous or both channels-last, and `mask` contiguous."""
        x, residual, mask = self.x, self.residual, self.mask
        if not x.is_contiguous():
            if x.stride(1) != 1:
                x = x.contiguous()
            elif not x.movedim(1, -1).is_contiguous():
                x = x.movedim(1, -1).contiguous().movedim(-1, 1)
        residual = None if residual is None else match_layout(x, residual)
        mask = None if mask is None else mask.contiguous()
        return Operands(x, self.weight, self.bias, residual, mask, self.activation, self.per_sample)

    def is_dense(self) -> bool:
        x, residual, mask = self.x, self.residual, self.mask
        return (
            (
                x.is_contiguous()
                or x.is_contiguous(memory_format=torch.channels_last)  # quicker than the next
                or x.movedim(1, -1).is_contiguous()
            )
            and (residual is None or _has_same_layout(x, residual))
            and (mask is None or mask.is_contiguous())
        )

    def records_graph(self) -> bool:
        """Whether autograd records a graph for this call."""
        x, weight, bias, residual = self.x, self.weight, self.bias, self.residual
        return torch.is_grad_enabled() and (
            x.requires_grad
            or (weight is not None and weight.requires_grad)
            or (bias is not None and bias.requires_grad)
            or (residual is not None and residual.requires_grad)
        )

    @property
    def saves_output(self) -> bool:
        """Whether `Activation.saves_output` applies to these operands."""
        return self.activation.saves_output and self.residual is not None and self.mask is None

    def get_saved_tensors(self, output: Tensor) -> tuple[Tensor | None, ...]:
        """The five tensors for backward. A residual that is only added is None there.

        With `saves_output`, the output replaces the residual. Every backend saves the same tensors,
        since a checkpoint may recompute a call on another one.
        """
        x, weight, bias, residual, mask, activation, _ = self
        if residual is not None and mask is None:
            residual = output if activation.saves_output else residual if activation.kind else None
        return x, weight, bias, residual, mask

    @property
    def block(self) -> tuple[int, int, int]:
        """How `x`, or with `per_sample` each sample of it, lies in memory.

        That is a contiguous (outer, channels, inner) array: (N, C, positions) for contiguous input,
        and (N * positions, C, 1) for channels-last. The mask is (outer, inner) in both layouts.
        """
        x = self.x
        samples, channels = x.shape[:2]
        if not (values := x.numel()):
            return 0, channels, 1
        outer, positions = 1 if self.per_sample else samples, values // (samples * channels)
        if x.is_contiguous():
            return outer, channels, positions
        return outer * positions, channels, 1

    @property
    def channels(self) -> int:
        return self.x.shape[1]

    @property
    def inner(self) -> int:
        return self.block[2]


def match_layout(x: Tensor, other: Tensor) -> Tensor:
    """`other` with the dtype and layout of the dense tensor `x`; a copy only if it has to be."""
    return other if _has_same_layout(x, other) else torch.empty_like(x).copy_(other)


def _has_same_layout(x: Tensor, other: Tensor) -> bool:
    return other.dtype is x.dtype and (
        other.stride() == x.stride()
        # Strides of dimensions of size one are irrelevant.
        or (other if x.is_contiguous() else other.movedim(1, -1)).is_contiguous()
    )


def get_compute_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def as_float64(values: Tensor) -> Tensor:
    return (values if values.is_cpu else values.to(get_float64_device(values.device))).double()


def broadcast_to_input(values: Tensor, x: Tensor) -> Tensor:
    """Per-channel `values` in the dtype of `x`, ready to broadcast against it."""
    return values.to(x.dtype).to(x.device).reshape(*values.shape, *[1] * (x.dim() - 2))


def sum_by_channel(x: Tensor, per_sample: bool = False) -> Tensor:
    dims = [*([] if per_sample else [0]), *range(2, x.dim())]
    return x.sum(dims) if dims else x


def subtract_mean(x: Tensor, mean: Tensor) -> Tensor:
    """`x - mean` for a float64 mean. A float32 `x` gets the digits that float32 would drop too."""
    if x.dtype == torch.float64:
        return x - broadcast_to_input(mean, x)
    high = mean.detach().float()
    return x - broadcast_to_input(high, x) - broadcast_to_input(mean - high, x)


def zero_padding(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else torch.where(mask.unsqueeze(1), x, 0)
