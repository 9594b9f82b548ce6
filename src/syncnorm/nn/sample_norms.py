"""The synchronized group norm and instance norm, for samples that are split over ranks."""

from abc import ABCMeta
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from syncnorm.backends.interface import Running
from syncnorm.nn.activations import parse_activation
from syncnorm.nn.context import ModuleContext
from syncnorm.nn.layer import State, SyncLayer
from syncnorm.ops import validation
from syncnorm.ops.norms import Group, Instance, Norm
from syncnorm.torch_internals.modules import InstanceNormBase, get_norm_tensors

_INSTANCE = Instance()


class SyncGroupNorm(SyncLayer, nn.GroupNorm):
    """Group norm for samples that are split over ranks: `activation(norm(input) + residual)`.

    Every rank of the group holds a part of the **same** N samples, such as some frames of a video
    or a slab of a volume. The parts may differ in size, or be empty. It pools in train and eval
    mode. Do not use it where ranks hold different samples: `nn.GroupNorm` is right there.

    Args:
        num_groups: The channels are divided into this many runs, each with its own statistics.
        num_channels: The number of channels, C.
        eps: Added to the variance.
        affine: Whether to learn a weight and a bias. They get this rank's gradient.
        process_group: The ranks that share the samples. None is the default group.
        device: Of the parameters.
        dtype: Of the parameters.
        bias: False learns a weight only.
        activation: As for `SyncBatchNorm`.
    """

    _kind = "group norm"
    _norm_options = ("num_groups",)

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        activation: str | nn.Module | None = None,
    ) -> None:
        context = ModuleContext(self._kind, process_group)
        context.activation = parse_activation(activation)
        validation.check_options(context, eps, None)
        self._create_norm(num_groups)  # checks it before PyTorch divides by it
        super().__init__(num_groups, num_channels, eps, affine, device=device, dtype=dtype)
        if not bias:
            self.register_parameter("bias", None)
        self._attach(context)

    def _create_norm(self, num_groups: int) -> Norm:
        if not num_groups > 0:
            raise ValueError(f"`num_groups` must be positive, not {num_groups!r}.")
        return Group(num_groups)

    def _get_state(self) -> State:
        return self.weight, self.bias, None, True

    def _check_shape(self, x: Tensor, per_channel: Tensor | None) -> None:
        if per_channel is not None:
            validation.check_channels(self._sync_context, x, per_channel.numel())
        if x.shape[1] % self.num_groups:
            reason = f"{self.num_groups} groups do not divide the channels of {tuple(x.shape)}"
            raise ValueError(self._sync_context.format_error(f"{reason}. Check `num_groups`"))


class SyncInstanceNormBase(SyncLayer, InstanceNormBase):
    """What `convert` mixes in. The public class would make a 1d layer an instance of 2d and 3d."""

    _kind = "instance norm"

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        process_group: Any = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        activation: str | nn.Module | None = None,
    ) -> None:
        context = ModuleContext(self._kind, process_group)
        context.activation = parse_activation(activation)
        validation.check_options(context, eps, momentum)
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device=device, dtype=dtype
        )
        if not bias:
            self.register_parameter("bias", None)
        self._attach(context)

    def forward(
        self, input: Tensor, mask: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """As for `SyncBatchNorm`. A converted layer takes one sample without N, as it did."""
        if isinstance(input, Tensor) and input.dim() == self._get_no_batch_dim():
            mask = None if mask is None else mask[None]
            return super().forward(input[None], mask, residual)[0]
        return super().forward(input, mask, residual)

    def _create_norm(self) -> Norm:
        return _INSTANCE

    def _get_state(self) -> State:
        weight, bias, mean, var, _ = get_norm_tensors(self, is_compiling())
        pooled = self.training or not self.track_running_stats
        if mean is None or var is None:
            return weight, bias, None, True
        return weight, bias, Running(mean, var, None, self.momentum), pooled  # it counts no batches

    def _check_shape(self, x: Tensor, per_channel: Tensor | None) -> None:
        try:
            self._check_input_dim(x)
        except ValueError as error:
            raise ValueError(
                self._sync_context.format_error(f"{error}, of shape {tuple(x.shape)}")
            ) from None
        if per_channel is not None:
            validation.check_channels(self._sync_context, x, per_channel.numel())

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 3:
            raise ValueError("expected (N, C, ...) with at least one further dimension, got input")

    def _get_no_batch_dim(self) -> int | None:
        return None


# It takes the input of all three classes, and code that looks for instance norms tests for those.
class SyncInstanceNorm(  # type: ignore[misc]
    SyncInstanceNormBase, nn.InstanceNorm2d, nn.InstanceNorm1d, nn.InstanceNorm3d, metaclass=ABCMeta
):
    """Instance norm for samples that are split over ranks: `activation(norm(input) + residual)`.

    Every rank of the group holds a part of the **same** N samples, shaped (N, C, ...). The parts
    may differ in size, or be empty. It pools in train and eval mode, unless running statistics
    take over in the latter. Where ranks hold different samples, use PyTorch's layer.

    Args:
        num_features: The number of channels, C.
        eps: Added to the variance.
        momentum: The weight of a batch in the running statistics.
        affine: Whether to learn a weight and a bias. They get this rank's gradient.
        track_running_stats: Follow the average of the samples' statistics, for eval mode.
        process_group: The ranks that share the samples. None is the default group.
        device: Of parameters and buffers.
        dtype: Of the parameters.
        bias: False learns a weight only.
        activation: As for `SyncBatchNorm`.
    """
