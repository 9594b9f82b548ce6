"""The synchronized layers for batch norm and batch renormalization."""

from abc import ABCMeta
from collections.abc import Iterator
from numbers import Integral, Real
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from syncnorm.backends.interface import Running
from syncnorm.nn.activations import parse_activation
from syncnorm.nn.context import ModuleContext, get_module_context
from syncnorm.nn.layer import State, SyncLayer
from syncnorm.nn.replacement import detect_converter_without_tensors, watch_for_converters
from syncnorm.ops import validation
from syncnorm.ops.norms import BATCH, Ghost, Norm, Renorm
from syncnorm.ops.statistics_modes import POOLED, StatisticsMode, get_statistics_mode
from syncnorm.torch_internals.modules import BatchNormBase, get_norm_tensors


class SyncBatchNormBase(SyncLayer, BatchNormBase):
    """What `convert` mixes in. The public class would make a 1d layer an instance of 2d and 3d."""

    _kind = "batch norm"
    _norm_options: ClassVar[tuple[str, ...]] = ("ghost_batch",)
    _added_attributes = ("sync_in_eval",)
    ghost_batch: int | None = None
    sync_in_eval = False  # it has an effect whenever the layer has no running statistics

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        activation: str | nn.Module | None = None,
        statistics: str = "pooled",
        ghost_batch: int | None = None,
        sync_in_eval: bool = False,
    ) -> None:
        context = ModuleContext(self._kind, process_group, get_statistics_mode(statistics))
        context.activation = parse_activation(activation)
        validation.check_options(context, eps, momentum)
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device=device, dtype=dtype
        )
        if not bias:
            self.register_parameter("bias", None)
        if sync_in_eval and track_running_stats:
            raise ValueError(
                "`sync_in_eval` is for layers with `track_running_stats=False`. One that has "
                "running statistics uses those in eval mode."
            )
        self.ghost_batch, self.sync_in_eval = ghost_batch, sync_in_eval
        self._attach(context)

    @property
    def statistics(self) -> str:
        """The value of the argument `statistics`."""
        return self._sync_context.statistics_mode.name

    def reset_running_stats(self) -> None:
        """A frozen layer keeps its statistics, since `update_bn` could not measure them again."""
        context = get_module_context(self)
        if context is None or context.history.frozen is None:
            super().reset_running_stats()

    def reset_parameters(self) -> None:
        BatchNormBase.reset_running_stats(self)  # also for a frozen layer
        super().reset_parameters()

    def extra_repr(self) -> str:
        statistics_mode, text = self._sync_context.statistics_mode, super().extra_repr()
        if statistics_mode is not POOLED:
            text += f", statistics={statistics_mode.name!r}"
        if self.ghost_batch:
            text += f", ghost_batch={self.ghost_batch}"
        if self.sync_in_eval and self.running_mean is None:
            text += ", sync_in_eval=True"
        return text

    def _update_norm(self, **changed: Any) -> None:
        super()._update_norm(**changed)
        watch_for_converters(self)

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        if not is_compiling():  # PyTorch's converter calls this once it has built the replacement
            detect_converter_without_tensors(self)
        return super().named_children()

    def _create_norm(self, ghost_batch: int | None) -> Norm:
        check_ghost_batch(ghost_batch, self._sync_context.statistics_mode)
        return BATCH if ghost_batch is None else Ghost(int(ghost_batch))

    def _get_state(self) -> State:
        weight, bias, mean, var, counter = get_norm_tensors(self, is_dynamo_compiling())
        training = self.training
        if mean is None or var is None or (training and not self.track_running_stats):
            return weight, bias, None, training or self.sync_in_eval
        running = Running(mean, var, counter if training else None, self.momentum)
        return weight, bias, running, training

    def _check_shape(self, x: Tensor, per_channel: Tensor | None) -> None:
        try:
            self._check_input_dim(x)
        except ValueError as error:
            advice = "Reshape it, or use syncnorm.SyncBatchNorm, which takes any (N, C, ...)"
            reason = f"{error}, of shape {tuple(x.shape)}. {advice}"
            raise ValueError(self._sync_context.format_error(reason)) from None
        expected = self.num_features if per_channel is None else per_channel.numel()
        validation.check_channels(self._sync_context, x, expected)

    def _check_input_dim(self, input: Tensor) -> None:
        """A built layer takes any number of dimensions. A converted one keeps its check."""

    def _replicate_for_data_parallel(self) -> Any:
        replica = super()._replicate_for_data_parallel()
        pools = self.training or (self.sync_in_eval and self.running_mean is None)
        replica._sync_context = self._sync_context.copy_for_torch_replica(pools)
        return replica


class StandsInForTorch(SyncBatchNormBase):
    """While `syncnorm.patch` is in effect, this class has `nn.SyncBatchNorm` among its bases.

    Nearly all of our batch norms derive from it. The exceptions are layers that syncnorm
    converted implicitly: the model's code must still see those as unsynchronized.
    """


# It takes the input of all three classes, and code that looks for batch norms tests for those.
# It is no `nn.SyncBatchNorm`, because DDP rejects those on the CPU. `ABCMeta` lets converted layers
# be instances of it without deriving from all three.
class SyncBatchNorm(
    StandsInForTorch, nn.BatchNorm2d, nn.BatchNorm1d, nn.BatchNorm3d, metaclass=ABCMeta
):
    """Batch norm over the batches of all ranks: `activation(norm(input) + residual)`.

    It takes the arguments of `torch.nn.SyncBatchNorm` and has its state dict. Input is (N, C, ...)
    in float64, float32, bfloat16 or float16; ranks may hold different sizes, or nothing. In eval
    mode, with one rank or with no group, it is ordinary batch norm and exchanges nothing.

    Statistics are merged in float64 from counts, means and squared deviations. Running statistics
    stay in float32 or wider whatever the module is cast to, and a batch whose statistics are not
    finite does not enter them. Weight and bias get this rank's gradient, for DDP to average.
    A batch that is empty on all ranks changes nothing, and one with a single value is an error.

    A deep copy shares the original's process group, and a pickle stores only the group's ranks.
    A loaded layer uses the group with exactly those ranks, or is unsynchronized where
    `torch.distributed` is not running. Otherwise it raises until `convert` gives it a group.

    It derives from `nn.BatchNorm1d`, `2d` and `3d`. So a subclass that also lists one of those must
    list this class first, and a metaclass must derive from `abc.ABCMeta`.

    Args:
        num_features: The number of channels, C.
        eps: Added to the variance.
        momentum: The weight of a batch in the running statistics; None averages all batches.
        affine: Whether to learn a weight and a bias.
        track_running_stats: Without them, eval mode uses the statistics of this rank's batch.
        process_group: The ranks to pool over. None is the default group at the time of the call.
        device: Of parameters and buffers.
        dtype: Of the parameters.
        bias: False learns a weight only.
        activation: "relu", "relu6", "leaky_relu", "silu" (or "swish"), "hardswish", "gelu",
            "gelu_tanh", "mish", or the matching `nn` module. It runs inside the kernels. In 16 bits
            the result is rounded once, so it can differ from the unfused one in the last place.
        statistics: "pooled" is batch norm on the whole batch. "detached" treats the pooled
            statistics as constants, which is not batch norm's gradient. "neighbor" uses those of
            the next rank that holds at least two values.
        ghost_batch: Normalize each run of this many consecutive samples of the joined batch alone.
            The running statistics follow the average of the runs' means and unbiased variances.
            Inside `local`, the last run may be short. Ranks first exchange their sizes, and a
            message holds every run, so use `subgroups` if there are very many.
        sync_in_eval: For a layer without running statistics: pool in eval mode too.
    """


class SyncBatchRenorm(SyncBatchNorm):
    """Batch renormalization (Ioffe, 2017) on the statistics of all ranks.

    In training it computes `(norm(input) * r + d) * weight + bias`. With the batch's mean and
    deviation m and s, and the running ones M and S from before this call, `r = s / S` and
    `d = (m - M) / S`. Both are clipped, and constants to autograd. Where neither is clipped,
    training and eval mode give the same output. The buffers and eval mode are batch norm's,
    and `revert` makes the layer an ordinary batch norm.

    For sb3-contrib's CrossQ, assign this class to `sb3_contrib.crossq.policies.BatchRenorm1d`
    before you create or load the agent. That library's own layer uses the unbiased variance and
    other buffer names, so its results differ slightly and its checkpoints do not load.

    Args:
        num_features: The number of channels, C.
        eps: Added to both variances.
        momentum: The weight of a batch in the running statistics; None averages all batches.
        affine: Whether to learn a weight and a bias.
        process_group: The ranks to pool over. None is the default group at the time of the call.
        device: Of parameters and buffers.
        dtype: Of the parameters.
        max_scale: r stays between its inverse and it. A schedule may assign this attribute.
        max_shift: d stays within plus or minus this. It may be assigned too.
        warmup_steps: Until the buffers have counted this many batches, r is 1 and d is 0.
        activation: As for `SyncBatchNorm`.
    """

    _kind = "batch renorm"
    _norm_options = ("max_scale", "max_shift", "warmup_steps", "ghost_batch")
    max_scale, max_shift, warmup_steps = 3.0, 5.0, 0

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.01,
        affine: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        max_scale: float = 3.0,
        max_shift: float = 5.0,
        warmup_steps: int = 0,
        activation: str | nn.Module | None = None,
    ) -> None:
        super().__init__(
            num_features,
            eps,
            momentum,
            affine,
            process_group=process_group,
            device=device,
            dtype=dtype,
            activation=activation,
        )
        self.max_scale, self.max_shift, self.warmup_steps = max_scale, max_shift, warmup_steps

    def extra_repr(self) -> str:
        limits = f"max_scale={self.max_scale}, max_shift={self.max_shift}"
        return f"{super().extra_repr()}, {limits}, warmup_steps={self.warmup_steps}"

    def _create_norm(self, ghost_batch: int | None, **options: Any) -> Norm:
        for name, lowest in (("max_scale", 1), ("max_shift", 0), ("warmup_steps", 0)):
            if not (isinstance(options[name], Real) and options[name] >= lowest):
                reason = f"`{name}` must be a number of {lowest} or more, not {options[name]!r}"
                raise ValueError(self._sync_context.format_error(reason))
        if ghost_batch is not None:
            raise ValueError(self._sync_context.format_error("it does not take a `ghost_batch`"))
        return Renorm(**options)


def check_ghost_batch(size: object, statistics_mode: StatisticsMode) -> None:
    if size is None:
        return
    if isinstance(size, bool) or not isinstance(size, Integral) or int(size) < 1:
        raise ValueError(f"`ghost_batch` must be a positive number of samples, not {size!r}.")
    if not statistics_mode.pools_all:
        raise ValueError(
            f"ghost_batch={size} is incompatible with statistics={statistics_mode.name!r}."
        )
